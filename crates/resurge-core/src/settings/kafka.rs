//! The `[kafka]` table: how it is read, and which properties would break a promise.

use std::collections::BTreeMap;

use serde::de::{Deserialize, Deserializer, Error};
use serde_json::Value;

use super::Problem;
use crate::secrets::Secret;

/// Reads strings, numbers and booleans alike, whether the dotted names are quoted or not.
pub(super) fn properties<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeMap<String, Secret>, D::Error> {
    let mut pending: Vec<_> = BTreeMap::<String, Value>::deserialize(deserializer)?.into_iter().collect();
    let mut properties = BTreeMap::new();
    while let Some((name, value)) = pending.pop() {
        let text = match value {
            Value::Object(table) => {
                pending.extend(table.into_iter().map(|(key, value)| (format!("{name}.{key}"), value)));
                continue;
            }
            Value::Array(_) => return Err(D::Error::custom(format!("write {name} as one string, with commas"))),
            Value::String(text) => text,
            other => other.to_string(),
        };
        if properties.insert(name.clone(), text.into()).is_some() {
            return Err(D::Error::custom(format!("{name} is set twice; remove one")));
        }
    }
    Ok(properties)
}

/// Names (with librdkafka's aliases), the values that are harmless, and what to do instead.
const RESERVED: &[(&[&str], &[&str], &str)] = &[
    (&["bootstrap.servers", "metadata.broker.list"], &[], "set `brokers` instead"),
    (&["group.id"], &[], "set `group` instead"),
    (&["auto.offset.reset"], &[], "set `start` instead; a position lost to retention resumes at the earliest record"),
    (
        &["enable.auto.commit", "auto.commit.enable", "enable.auto.offset.store"],
        &["false"],
        "remove it: it would commit records that are not finished",
    ),
    (&["acks", "request.required.acks"], &["all", "-1"], "remove it: a dead letter could be lost after its commit"),
    (&["enable.idempotence"], &["true"], "remove it: writes could be reordered"),
    (&["enable.partition.eof"], &["true"], "remove it: lag would not reach 0 behind a transaction marker"),
    (&["delivery.report.only.error"], &["false"], "remove it: every write must be confirmed"),
    (&["allow.auto.create.topics"], &["false"], "remove it, and see `create_topics`"),
    (&["transactional.id"], &[], r#"set guarantee = "exactly-once", and `transactional_id` if need be"#),
    (
        &["queued.min.messages", "queued.max.messages.kbytes", "fetch.max.bytes"],
        &[],
        "set `memory` instead, from which this is derived",
    ),
    (&["enabled_events", "log.queue", "test.mock.num.brokers"], &[], "remove it: resurge manages it"),
];

pub(crate) fn check(properties: &BTreeMap<String, Secret>) -> Result<(), Problem> {
    for (name, value) in properties {
        let bare = name.strip_prefix("topic.").unwrap_or(name);
        if let Some((_, harmless, help)) = RESERVED.iter().find(|(names, ..)| names.contains(&bare))
            && !harmless.iter().any(|harmless| harmless.eq_ignore_ascii_case(value.expose()))
        {
            return Err(Problem::new(&["kafka"], name, "resurge sets this property itself", *help));
        }
    }
    Ok(())
}
