//! Spring Kafka's retry topics and headers. `docs/spring.md` describes them.
//!
//! A *tier* is one of Spring's retry topics, and a *hop* is a record's copy in one.

mod headers;
mod hop;
mod strays;
mod tiers;

pub(crate) use headers::{Failed, HEADER_BYTES_MAX, is_added, redrive_headers};
pub use hop::{Hop, HopReader};
pub use strays::Stray;
pub use tiers::Tier;
pub(crate) use tiers::{check, plan_tiers, with_defaults};
