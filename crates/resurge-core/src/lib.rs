//! Every decision and wire format of resurge, with no I/O, clock or threads.
//!
//! A driver feeds the [`engine::Engine`] what happened and carries out what it asks for. Programs use the
//! `resurge` crate, which is that driver for real Kafka.

pub mod alerts;
pub mod control;
pub mod dead_letter;
pub mod engine;
pub mod journal;
pub mod letters;
pub mod overview;
pub mod plan;
pub mod policy;
pub mod progress;
pub mod record;
pub mod secrets;
pub mod settings;
pub mod share;
pub mod spring;
pub mod time;
pub mod topics;
pub mod verdict;
pub mod wire;
