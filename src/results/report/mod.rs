//! `report.html`: one page that needs no network, for a run or for a sweep.

mod chart;
mod pages;

pub use pages::{Part, write_run, write_sweep};
