//! `report.html`: one page that needs no network, for a run or for a sweep.

mod chart;
mod effects;
mod page;
mod run;
mod sweep;

pub use run::{Part, write_run};
pub use sweep::write_sweep;
