//! Share groups on real Kafka.

mod client;
mod outcomes;
mod refusals;

use std::collections::BTreeMap;

use crate::support::*;

/// The shortest lock that Kafka has, so that tests needn't wait.
const SHORT_LOCK: &str = "[share]\nlock = '1s'";

const LAYOUTS: [&str; 2] = ["layout = 'journal'", "layout = 'none'"];

impl Topic {
    fn share(&self, server: &Server, settings: &str) -> Member {
        self.run(server, &format!("{SHARE}\n{settings}"))
    }

    /// Records in one producer batch, which a poll takes whole.
    fn produce_batch(&self, count: usize) {
        self.produce_with(&[("linger.ms", "300")], (0..count).map(|number| (0, number.to_string(), Vec::new())));
    }
}

impl Member {
    fn share_status(&self, field: &str) -> serde_json::Value {
        self.status()["share"].pointer(&format!("/{field}")).cloned().unwrap_or_default()
    }
}

/// How often each offset was handled.
fn successes(server: &Server) -> BTreeMap<i64, usize> {
    let mut counts = BTreeMap::new();
    server.handled().into_iter().for_each(|(_, offset)| *counts.entry(offset).or_default() += 1);
    counts
}

fn delivery_counts(calls: &[Call]) -> Vec<u16> {
    calls.iter().map(|call| call.header("resurge-delivery-count").unwrap().parse().unwrap()).collect()
}
