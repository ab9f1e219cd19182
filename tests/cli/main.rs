//! Tests of the real binary, on tiny models and with no network.

mod commands;
mod data;
mod docs;
mod drafts;
mod errors;
mod faults;
mod fractus;
mod hub;
mod hub_server;
mod imports;
mod limits;
mod pretraining;
mod ranks;
mod reproduce;
mod resume;
mod slurm;
mod stored;
mod support;
mod sweeps;
mod training;
mod voxtral;
