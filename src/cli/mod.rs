//! The commands. Only this module prints.

mod browse;
mod cache;
mod commands;
mod data;
mod doctor;
mod generate;
mod job;
mod new;
mod output;
mod plan;
mod reproduce;
mod run;
mod sweep;
mod terminal;
mod threads;

pub use commands::main;
