//! The topics that resurge writes to, and what they must be like.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::dead_letter::HEADER_BYTES_MAX;
use crate::engine::PartitionId;
use crate::plan::{Plan, TopicPlan};
use crate::policy::Ladder;
use crate::progress::{Parked, ProgressMap};
use crate::settings::GiveUp;
use crate::share::RETRY_PARTITIONS_MIN;
use crate::spring;
use crate::time::Human;

/// The broker's default for `max.message.bytes`.
const MESSAGE_BYTES_DEFAULT: u64 = 1_048_588;

/// A tier that resurge creates keeps a record for this long after it is due. Nothing trims a tier.
const TIER_RETENTION: Duration = Duration::from_secs(7 * 86_400);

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

    /// Whether the brokers stamp its records.
    pub fn is_append_time(&self) -> bool {
        self.config.get("message.timestamp.type").is_some_and(|kind| kind == "LogAppendTime")
    }

    /// After how long it deletes a record; `None` if it never does by time, or that isn't known.
    pub fn retention(&self) -> Option<Duration> {
        self.config.get("cleanup.policy").filter(|policy| policy.contains("delete"))?;
        self.config.get("retention.ms")?.parse().ok().map(Duration::from_millis)
    }
}

/// What a topic that resurge writes to is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It holds a source topic's journal.
    Retry,
    /// It takes dead letters.
    DeadLetter,
    /// It has operators' orders and members' reports.
    Control,
    /// It has the states of a dead-letter topic's records.
    States,
    /// It is one of Spring's retry topics.
    Tier,
}

impl Role {
    /// What a member must be allowed to do with such a topic, or for states, an operator.
    pub fn permissions(self) -> &'static [&'static str] {
        match self {
            Self::Retry => &["Read", "Write", "Delete", "DescribeConfigs"],
            Self::DeadLetter => &["Write", "DescribeConfigs"],
            Self::Control | Self::States | Self::Tier => &["Read", "Write", "DescribeConfigs"],
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["retry", "dead-letter", "control", "states", "retry"][*self as usize])
    }
}

/// A topic that a plan needs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Needed {
    /// Its name.
    pub name: Arc<str>,
    /// What it is for.
    pub role: Role,
    /// The partitions to create it with.
    pub partitions: usize,
    /// The replicas to create it with.
    pub replicas: usize,
    /// Whether it must have a partition for each of its source's.
    pub mirrors_source: bool,
    source_message_bytes: u64,
    header_bytes: u64,
    /// For a tier, how long its records wait.
    delay: Duration,
    retention: Option<Duration>,
}

/// What is wrong with a topic that exists.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Flaw {
    /// It would lose records, so resurge doesn't start.
    Unsafe(String),
    /// It may not do, which is a warning.
    Doubtful(String),
}

/// The retry and dead-letter topics of `plan`, given the facts of its source topics in their order.
pub fn needed(plan: &Plan, sources: &[TopicFacts]) -> Vec<Needed> {
    needed_under(plan, sources, |ladder| ladder.give_up == GiveUp::DeadLetter)
}

/// The topics that only operators' commands need: the control topic, the dead-letter topics that `give_up` sends
/// nothing to, and the topics of dead letters' states.
pub fn for_operators(plan: &Plan, sources: &[TopicFacts]) -> Vec<Needed> {
    let (mut letters, needed) = (needed_under(plan, sources, |_| true), needed(plan, sources));
    letters.retain(|topic| topic.role == Role::DeadLetter);
    let states = Vec::from_iter(letters.iter().map(|topic| Needed::states(&topic.name, topic.replicas)));
    letters.retain(|topic| needed.iter().all(|other| other.name != topic.name));
    [Needed::control(plan, sources)].into_iter().chain(letters).chain(states).collect()
}

fn needed_under(plan: &Plan, sources: &[TopicFacts], writes_letters: impl Fn(&&Ladder) -> bool) -> Vec<Needed> {
    let mut needed = BTreeMap::new();
    for (topic, facts) in plan.topics.iter().zip(sources) {
        let ladders = topic.policy.ladders().filter(&writes_letters);
        let letters = ladders.map(|ladder| (&ladder.dead_letter_topic, Role::DeadLetter, topic.dead_letter_retention));
        let tiers = &plan.tiers[topic.tiers.clone()];
        let delay_of =
            |name: &str| tiers.iter().find(|tier| *tier.name == *name).and_then(|tier| tier.delay).unwrap_or_default();
        let retries = tiers.iter().map(|tier| (&tier.name, Role::Tier, Some(delay_of(&tier.name) + TIER_RETENTION)));
        let springs =
            (usize::from(topic.is_tiered) + usize::from(topic.has_recoverer_headers)) * spring::HEADER_BYTES_MAX;
        for (name, role, retention) in
            letters.chain(retries).chain(topic.journal.iter().map(|it| (&it.topic, Role::Retry, None)))
        {
            let name = name.clone();
            let is_shared = role == Role::Retry && plan.settings.is_share();
            let empty = Needed {
                name: name.clone(),
                role,
                partitions: if is_shared { RETRY_PARTITIONS_MIN } else { 1 },
                replicas: 1,
                mirrors_source: role == Role::Retry && !is_shared,
                source_message_bytes: 0,
                header_bytes: 0,
                delay: delay_of(&name),
                retention,
            };
            // A topic that several sources share must suit them all.
            let need = needed.entry(name).or_insert(empty);
            need.partitions = need.partitions.max(facts.partitions);
            need.header_bytes =
                need.header_bytes.max((HEADER_BYTES_MAX + if role == Role::Retry { 0 } else { springs }) as u64);
            need.replicas = need.replicas.max(facts.replicas);
            need.source_message_bytes =
                need.source_message_bytes.max(facts.message_bytes().unwrap_or(MESSAGE_BYTES_DEFAULT));
            need.retention = need.retention.zip(retention).map(|(one, other)| one.max(other));
        }
    }
    needed.into_values().collect()
}

/// Says where a partition's parked records are, if its commit has them in a retry topic that `plan` doesn't read.
pub fn stranded(plan: &Plan, id: PartitionId, map: &ProgressMap) -> Option<String> {
    let TopicPlan { name, journal, .. } = plan.topics.get(id.topic)?;
    let Parked { count, topic } = map.parked.as_ref()?;
    journal.as_ref().is_none_or(|journal| journal.topic != *topic).then(|| {
        format!(
            "records of {name}/{} wait in the retry topic {topic} ({count} of them), which this configuration doesn't \
             read; finish them with `resurge run --drain`, under retry.layout = \"journal\" and retry.topic = \"{topic}\"",
            id.partition
        )
    })
}

/// Says that a share group's records wait in a retry topic which `plan` doesn't read.
pub fn stranded_requests(topic: &str) -> String {
    format!(
        "records of this group may wait in the retry topic {topic}, which this configuration doesn't read; finish them \
         with `resurge run --drain`, under retry.layout = \"journal\" and retry.topic = \"{topic}\""
    )
}

impl Needed {
    /// The control topic of `plan`.
    pub fn control(plan: &Plan, sources: &[TopicFacts]) -> Self {
        let replicas = sources.iter().map(|facts| facts.replicas).fold(1, usize::max);
        Self::own(plan.control_topic.clone(), Role::Control, 2, replicas)
    }

    /// The topic of the states of a dead-letter topic's records.
    pub fn states(letters: &str, replicas: usize) -> Self {
        Self::own(format!("{}-states", &letters[..letters.floor_char_boundary(240)]).into(), Role::States, 1, replicas)
    }

    fn own(name: Arc<str>, role: Role, partitions: usize, replicas: usize) -> Self {
        let (source_message_bytes, header_bytes, delay) = Default::default();
        Self {
            name,
            role,
            partitions,
            replicas,
            mirrors_source: false,
            source_message_bytes,
            header_bytes,
            delay,
            retention: None,
        }
    }

    /// Twice the source's limit and the headers, since our compression may do worse than the producer's did.
    fn message_bytes(&self) -> u64 {
        (2 * self.source_message_bytes + self.header_bytes).min(i32::MAX as u64)
    }

    /// The settings to create it with.
    pub fn config(&self) -> Vec<(&'static str, String)> {
        if self.role == Role::Control {
            return vec![("cleanup.policy", "compact".to_owned()), ("segment.ms", "3600000".to_owned())];
        }
        let mut config = vec![
            ("cleanup.policy", "delete".to_owned()),
            ("max.message.bytes", self.message_bytes().to_string()),
            ("retention.bytes", "-1".to_owned()),
            ("retention.ms", self.retention.map_or("-1".to_owned(), |retention| retention.as_millis().to_string())),
        ];
        config.retain(|(name, _)| self.role != Role::States || *name != "max.message.bytes");
        config
    }

    /// Whether the topic must be given more partitions.
    pub fn outgrows(&self, facts: &TopicFacts) -> bool {
        self.mirrors_source && facts.partitions < self.partitions
    }

    /// Checks the topic as it exists.
    pub fn check(&self, facts: &TopicFacts) -> Option<Flaw> {
        let Self { name, role, .. } = self;
        if matches!(role, Role::Control | Role::States) {
            return self.check_own(facts);
        }
        let (key, erased) =
            if *role == Role::DeadLetter { ("dead_letter", "dead letters") } else { ("retry", "parked records") };
        if facts.config.get("cleanup.policy").is_some_and(|policy| policy.contains("compact")) {
            return Some(Flaw::Unsafe(format!(
                "the {role} topic {name} is compacted, so {erased} with one key would erase each other; \
                 set its cleanup.policy to delete, or name another topic in {key}.topic"
            )));
        }
        if let Some(flaw) = self.check_journal(facts).filter(|_| *role == Role::Retry) {
            return Some(flaw);
        }
        if let Some(retention) = facts.retention().filter(|&retention| *role == Role::Tier && retention <= self.delay) {
            return Some(Flaw::Unsafe(format!(
                "the retry topic {name} keeps records for {}, and they wait there for {}; raise its retention.ms",
                Human(retention),
                Human(self.delay)
            )));
        }
        let limit = facts.message_bytes().filter(|&limit| limit < self.source_message_bytes + self.header_bytes)?;
        let text = |harm| {
            format!(
                "the {role} topic {name} takes {limit} bytes, which leaves no room for headers on its source's largest \
                 records, and one that doesn't fit {harm}; raise its max.message.bytes to {}",
                self.message_bytes()
            )
        };
        Some(match role {
            Role::Retry if !self.mirrors_source => Flaw::Unsafe(text("could be archived unseen")),
            _ => Flaw::Doubtful(text("holds up its key")),
        })
    }

    fn check_own(&self, facts: &TopicFacts) -> Option<Flaw> {
        let Self { name, role, partitions, .. } = self;
        let harm =
            if *role == Role::Control { "a pause would end by itself" } else { "dead letters would be open again" };
        let remedy = Vec::from_iter(self.config().iter().map(|(key, value)| format!("{key}={value}"))).join(", ");
        if facts.partitions < *partitions {
            return Some(Flaw::Unsafe(format!(
                "the {role} topic {name} has too few partitions; raise them to {partitions}"
            )));
        }
        facts
            .retention()
            .map(|_| Flaw::Doubtful(format!("the {role} topic {name} expires, so {harm}; give it {remedy}")))
    }

    fn check_journal(&self, facts: &TopicFacts) -> Option<Flaw> {
        let Self { name, partitions, .. } = self;
        let limit = |key: &'static str| Some((key, facts.config.get(key).filter(|value| !value.starts_with('-'))?));
        Some(if let Some((key, value)) = limit("retention.ms").or(limit("retention.bytes")) {
            Flaw::Unsafe(format!(
                "the retry topic {name} has {key}={value}, so parked records could expire; set retention.ms and \
                 retention.bytes to -1, since resurge trims this topic itself"
            ))
        } else if self.outgrows(facts) {
            Flaw::Unsafe(format!(
                "the retry topic {name} has too few partitions ({}), and needs one for each of its source's; raise them to {partitions}",
                facts.partitions
            ))
        } else if facts.config.is_empty() {
            Flaw::Doubtful(format!(
                "the settings of the retry topic {name} can't be read; make sure that it neither expires nor compacts, \
                 or grant this user DescribeConfigs on it"
            ))
        } else {
            return None;
        })
    }
}
