//! Failure handling for Kafka consumers: classify each failure, retry at once or with backoff, and dead-letter what
//! can't succeed, without blocking other keys or breaking key order.
//!
//! ```no_run
#![doc = include_str!("../examples/payments.rs")]
//! ```
//!
//! Start with [`Consumer`]. [`Policy`] classifies errors by their type, and [`settings`] has the same settings as
//! `resurge.toml`. [`operate`] has what the operators' commands do.

mod classify;
mod config;
mod consumer;
mod error;
mod handle;
mod handler;
pub mod operate;
mod record;
mod runtime;
#[cfg(feature = "testing")]
pub mod testing;

pub use classify::{BoxError, Judged, OrVerdict, Policy, causes};
pub use config::{Config, ConfigError, TomlFile};
pub use consumer::Consumer;
pub use error::Error;
pub use handle::Handle;
pub use handler::{Answers, Emit, Handler};
pub use record::{Decode, Json, Raw, Record};
pub use resurge_core::alerts::{Alert, AlertKind};
pub use resurge_core::engine::{
    DeadLettered, Delayed, Extent, GuardStatus, Incident, LATENCY_BOUNDS, Latency, PartitionStatus, Recovered,
    Retrying, ShareStatus, Stall, Status,
};
pub use resurge_core::record::{Delivery, Header};
pub use resurge_core::secrets::{Secret, Secrets};
pub use resurge_core::settings::{self, GiveUp, GroupType, Guarantee, Layout, Ordering, Retry, Rule, Settings, Start};
pub use resurge_core::verdict::{Failure, Output, Reason, Verdict};
pub use resurge_core::{plan, policy, share, spring, time, topics, wire};
pub use resurge_kafka::EmbeddedBroker;
pub use runtime::Outage;

/// Compiles the manual's examples.
#[cfg(all(doctest, feature = "testing"))]
#[doc = include_str!("../../../README.md")]
#[doc = include_str!("../../../docs/library.md")]
struct Manual;
