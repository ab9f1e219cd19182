//! The commands. Only this module prints.

mod bundle;
mod cache;
mod clean;
mod commands;
mod compare;
mod data;
mod doctor;
mod eval;
mod export;
mod generate;
mod job;
mod list;
mod names;
mod new;
mod next;
mod output;
mod plan;
mod prompts;
mod record;
mod reproduce;
mod run;
mod selftest;
mod sweep;
mod table;
mod terminal;
mod threads;

pub use commands::main;
