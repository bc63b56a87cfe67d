//! The part of a configuration that the simulator rehearses.

use serde::Deserialize;
use toml::de::{DeTable, Deserializer};
use toml::{Table, Value};

const KEYS: [&str; 17] = [
    "group",
    "topics",
    "group_type",
    "guarantee",
    "commit_interval",
    "ordering",
    "concurrency",
    "memory",
    "shutdown_timeout",
    "handler",
    "retry",
    "dead_letter",
    "share",
    "outage",
    "rule",
    "topic",
    "kafka",
];

/// Leaves only what can't be an address or a secret.
fn prune(table: &mut Table) {
    table.retain(|key, _| KEYS.contains(&key));
    for (name, keys) in [("handler", &["timeout", "batch", "rate"][..]), ("kafka", &["transaction.timeout.ms"])] {
        table
            .get_mut(name)
            .and_then(Value::as_table_mut)
            .into_iter()
            .for_each(|it| it.retain(|key, _| keys.contains(&key)));
    }
    table
        .get_mut("topic")
        .and_then(Value::as_table_mut)
        .into_iter()
        .flatten()
        .filter_map(|(_, it)| it.as_table_mut())
        .for_each(prune);
    table.retain(|_, value| value.as_table().is_none_or(|table| !table.is_empty()));
}

pub(super) fn of(text: &str) -> Option<String> {
    let mut written = DeTable::parse(text).ok()?;
    super::interpolate::table(written.get_mut(), &mut Vec::new()).ok()?;
    let mut table = Table::deserialize(Deserializer::from(written)).ok()?;
    prune(&mut table);
    Some(table.to_string())
}
