//! The teacher: all that training and evaluation know of a target.

mod live;
mod outputs;
mod state_file;
mod stored;
mod traits;

pub use live::LiveTeacher;
pub use outputs::{TeacherOutputs, TeacherPredictions};
pub use state_file::{LayerRows, StateFile, StateWriter};
pub use stored::{StoredSource, StoredTeacher};
pub use traits::{ReadAhead, Teacher};
