//! Tests of the real binary, on tiny models and with no network.
//!
//! Those that take more than about ten seconds are ignored, and begin with `slow_`. To run them:
//! `cargo test --test cli -- --ignored slow`

mod bounds;
mod bundles;
mod chains;
mod changing_inputs;
mod chats;
mod commands;
mod conclusions;
mod data;
mod docs;
mod drafts;
mod errors;
mod families;
mod faults;
mod formats;
mod fractus;
mod gains;
mod gguf;
mod held_out;
mod hub;
mod hub_server;
mod ids;
mod imports;
mod limits;
mod lost_work;
mod measures;
mod messages;
mod mixtures;
mod mock_server;
mod pretraining;
mod privacy;
mod ranks;
mod refusals;
mod reproduce;
mod resume;
mod reuse;
mod served;
mod slurm;
mod speech_files;
mod states;
mod stored;
mod support;
mod sweeps;
mod tables;
mod tasks;
mod tidying;
mod training;
mod variables;
mod voxtral;
mod voxtral_recipe;
mod warm_starts;
mod watching;
mod whisper;
