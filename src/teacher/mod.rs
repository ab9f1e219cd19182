//! The teacher: all that training and evaluation know of a target.

mod live;
mod outputs;
mod traits;

pub use live::LiveTeacher;
pub use outputs::{TeacherOutputs, TeacherPredictions};
pub use traits::Teacher;
