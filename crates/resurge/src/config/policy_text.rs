//! The part of a configuration that the simulator rehearses.

use resurge_core::settings::Settings;
use serde::Deserialize;
use toml::de::{DeTable, DeValue, Deserializer};
use toml::{Table, Value};

const KEYS: [&str; 14] = [
    "group",
    "topics",
    "group_type",
    "guarantee",
    "commit_interval",
    "ordering",
    "concurrency",
    "memory",
    "shutdown_timeout",
    "retry",
    "dead_letter",
    "share",
    "outage",
    "rule",
];

/// Only what can't be an address or a secret is.
fn is_policy(path: &[&str]) -> bool {
    match path {
        ["topic", _, rest @ ..] => is_policy(rest),
        ["handler", key, ..] => ["timeout", "batch", "rate"].contains(key),
        ["kafka", "transaction.timeout.ms"] | ["kafka", "transaction", "timeout", "ms"] => true,
        _ => path.first().is_some_and(|key| KEYS.contains(key)),
    }
}

/// Takes out the values that are no part of the policy, unless `keeps` says otherwise of how they are written.
pub(super) fn sift(table: &mut DeTable<'_>, text: &str, path: &[&str], keeps: fn(&str) -> bool) {
    for (key, mut value) in std::mem::take(table) {
        let (path, written) = ([path, &[key.get_ref()]].concat(), &text[value.span()]);
        let is_kept = match value.get_mut() {
            _ if is_policy(&path) => true,
            DeValue::Table(inner) => {
                sift(inner, text, &path, keeps);
                !inner.is_empty()
            }
            _ => keeps(written),
        };
        is_kept.then(|| table.insert(key, value));
    }
}

/// A setting that a flag or a variable can override, if it is part of the policy.
fn value_of(settings: &Settings, path: &str) -> Option<Value> {
    match path {
        "group" => Some(settings.group.clone().into()),
        "topics" => Some(settings.topics.clone().into()),
        "concurrency" => Value::try_from(settings.concurrency).ok(),
        "group_type" => Value::try_from(settings.group_type).ok(),
        "guarantee" => Value::try_from(settings.guarantee).ok(),
        "ordering" => Value::try_from(settings.ordering).ok(),
        "memory" => Some(format!("{}B", settings.memory).into()),
        "handler.timeout" => Some(format!("{}ms", settings.handler.timeout?.as_millis()).into()),
        "retry.attempts" => Some(settings.retry.attempts?.into()),
        _ => None,
    }
}

/// The policy in `text`, with what `settings` has at the paths that are `overridden`.
pub(super) fn of<'a>(text: &str, settings: &Settings, overridden: impl Iterator<Item = &'a str>) -> Option<String> {
    let mut written = DeTable::parse(text).ok()?;
    sift(written.get_mut(), text, &[], |_| false);
    super::interpolate::table(written.get_mut(), &mut Vec::new()).ok()?;
    let mut table = Table::deserialize(Deserializer::from(written)).ok()?;
    for (path, value) in overridden.filter_map(|path| Some((path, value_of(settings, path)?))) {
        match path.split_once('.') {
            Some((outer, key)) => {
                table.entry(outer).or_insert(Table::new().into()).as_table_mut()?.insert(key.into(), value)
            }
            None => table.insert(path.into(), value),
        };
    }
    Some(table.to_string())
}
