//! Tests on real Apache Kafka. `cargo xtask test` starts it; without it they fail.

mod batches;
mod chaos;
mod command_handler;
mod console;
mod contract;
mod crashes;
mod dead_letters;
mod drain;
mod http_handler;
mod ledger;
mod library;
mod memory;
mod operating;
mod outages;
mod parking;
mod progress;
mod reading;
mod rebalancing;
mod retry_topic;
mod security;
mod shares;
mod shutdown;
mod spring;
mod support;
mod transactions;
