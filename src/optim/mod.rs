//! Optimizers and schedules.

mod ema;
mod groups;
mod optimizer;
mod schedule;
#[cfg(test)]
mod tests;

pub use ema::{Ema, EmaConfig};
pub use groups::{Optimizers, ParamGroup};
pub use optimizer::{Optimizer, ParamState, Update};
pub use schedule::ScheduleConfig;

crate::parts::register_tables! {
    /// The optimizers. Every trained tensor has exactly one.
    pub struct OptimizerConfig: dyn Optimizer {
        muon::Muon,
        adamw::AdamW,
        sgd::Sgd,
    }
}
