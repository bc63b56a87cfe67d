//! The topics that resurge writes to, and what they must be like.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::dead_letter::HEADER_BYTES_MAX;
use crate::plan::Plan;
use crate::settings::GiveUp;

/// The broker's default for `max.message.bytes`.
const MESSAGE_BYTES_DEFAULT: u64 = 1_048_588;

/// What Kafka says of a topic.
#[derive(Clone, Debug, Default)]
pub struct TopicFacts {
    /// Its id; 0 if it has none.
    pub id: u128,
    /// How many partitions it has.
    pub partitions: usize,
    /// How many replicas each has.
    pub replicas: usize,
    /// Its settings; empty where we may not read them.
    pub config: BTreeMap<String, String>,
}

impl TopicFacts {
    /// Its `max.message.bytes`, if known.
    pub fn message_bytes(&self) -> Option<u64> {
        self.config.get("max.message.bytes")?.parse().ok()
    }
}

/// A dead-letter topic that a plan needs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Needed {
    /// Its name.
    pub name: Arc<str>,
    /// The partitions to create it with.
    pub partitions: usize,
    /// The replicas to create it with.
    pub replicas: usize,
    source_message_bytes: u64,
    retention: Option<Duration>,
}

/// What is wrong with a topic that exists.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Flaw {
    /// It would lose records, so resurge doesn't start.
    Unsafe(String),
    /// It may refuse a record, which is then held.
    Tight(String),
}

/// The dead-letter topics of `plan`, given the facts of its source topics in their order.
pub fn needed(plan: &Plan, sources: &[TopicFacts]) -> Vec<Needed> {
    let mut needed = BTreeMap::new();
    for (topic, facts) in plan.topics.iter().zip(sources) {
        for ladder in topic.policy.ladders().filter(|ladder| ladder.give_up == GiveUp::DeadLetter) {
            let name = ladder.dead_letter_topic.clone();
            let retention = topic.dead_letter_retention;
            let empty = Needed { name: name.clone(), partitions: 1, replicas: 1, source_message_bytes: 0, retention };
            // A topic that several sources share must suit them all.
            let need = needed.entry(name).or_insert(empty);
            need.partitions = need.partitions.max(facts.partitions);
            need.replicas = need.replicas.max(facts.replicas);
            need.source_message_bytes =
                need.source_message_bytes.max(facts.message_bytes().unwrap_or(MESSAGE_BYTES_DEFAULT));
            need.retention = need.retention.zip(retention).map(|(one, other)| one.max(other));
        }
    }
    needed.into_values().collect()
}

impl Needed {
    /// Twice the source's limit and the headers, since our compression may do worse than the producer's did.
    fn message_bytes(&self) -> u64 {
        (2 * self.source_message_bytes + HEADER_BYTES_MAX as u64).min(i32::MAX as u64)
    }

    /// The settings to create it with.
    pub fn config(&self) -> Vec<(&'static str, String)> {
        vec![
            ("cleanup.policy", "delete".to_owned()),
            ("max.message.bytes", self.message_bytes().to_string()),
            ("retention.bytes", "-1".to_owned()),
            ("retention.ms", self.retention.map_or("-1".to_owned(), |retention| retention.as_millis().to_string())),
        ]
    }

    /// Checks the topic as it exists.
    pub fn check(&self, facts: &TopicFacts) -> Option<Flaw> {
        let name = &self.name;
        if facts.config.get("cleanup.policy").is_some_and(|policy| policy.contains("compact")) {
            return Some(Flaw::Unsafe(format!(
                "the dead-letter topic {name} is compacted, so dead letters with one key would erase each other; \
                 set its cleanup.policy to delete, or name another topic in dead_letter.topic"
            )));
        }
        let limit =
            facts.message_bytes().filter(|&limit| limit < self.source_message_bytes + HEADER_BYTES_MAX as u64)?;
        Some(Flaw::Tight(format!(
            "the dead-letter topic {name} takes {limit} bytes, which leaves no room for headers on its source's largest \
             records, and one that doesn't fit holds up its key; raise its max.message.bytes to {}",
            self.message_bytes()
        )))
    }
}
