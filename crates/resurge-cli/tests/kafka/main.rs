//! Tests on real Apache Kafka. `cargo xtask test` starts it; without it they fail.

mod chaos;
mod command_handler;
mod contract;
mod dead_letters;
mod drain;
mod http_handler;
mod library;
mod memory;
mod progress;
mod reading;
mod rebalancing;
mod security;
mod shutdown;
mod support;
