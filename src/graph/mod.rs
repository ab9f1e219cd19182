//! The typed graph: a recipe's parts, wired and checked before anything heavy starts. A run does nothing but
//! ask its plan's nodes for their outputs.

mod build;
mod checks;
mod estimate;
mod nodes;
mod parent;
mod plan;
mod states;
mod wiring;

pub use build::plan;
pub use checks::{check_data, check_inputs, warn_of_lr_jump};
pub use estimate::{Estimate, check_memory, estimate};
pub use nodes::files::Files;
pub use nodes::{Input, Models};
pub use plan::{Environment, Plan};
pub use states::{Teachers, choose_states_mode, prepare_teachers};
pub use wiring::Node;
