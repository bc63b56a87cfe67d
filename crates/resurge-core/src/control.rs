//! The control topic: operators' orders in one partition, and members' reports in the other.
//!
//! `docs/formats.md` describes them.

use std::cmp::Reverse;
use std::fmt;
use std::str::FromStr;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::engine::Status;
use crate::record::{Headers, Payload, is_topic_name};
use crate::secrets::Secrets;
use crate::time::{Time, Utc};

/// The partition of the orders.
pub const ORDERS: i32 = 0;

/// The partition of the reports.
pub const REPORTS: i32 = 1;

const VERSION: u32 = 1;

/// A report lists this many delayed records at most, which keeps it small with many partitions.
const REPORTED_DELAYS_MAX: usize = 100;

#[derive(Deserialize, Serialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    entry: T,
}

/// A record with this key, whose value is `entry` in JSON with the format's version.
pub(crate) fn encode(key: &str, entry: &impl Serialize) -> Payload {
    let value = serde_json::to_vec(&Versioned { version: VERSION, entry }).expect("its keys are strings");
    Payload::new(Some(key.as_bytes()), Some(&value), &Headers::default())
}

/// `None` if the record is another program's, or a later release's.
pub(crate) fn decode<T: DeserializeOwned>(payload: &Payload) -> Option<T> {
    let Versioned { version, entry } = serde_json::from_slice(payload.value()?).ok()?;
    (version == VERSION).then_some(entry)
}

/// Who has changed something, when, and why.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Audit {
    /// Such as `user@host`.
    pub by: String,
    /// In epoch milliseconds.
    pub at: u64,
    /// As they gave it.
    pub reason: Option<String>,
}

impl Audit {
    /// The same, fit to be stored and logged.
    pub fn without(mut self, secrets: &Secrets) -> Self {
        self.reason.iter_mut().for_each(|reason| secrets.clean(reason, reason.len()));
        self
    }
}

impl fmt::Display for Audit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "by {} at {}", self.by.escape_debug(), Utc(self.at as i64))?;
        self.reason.iter().try_for_each(|reason| write!(f, ": {reason:?}"))
    }
}

/// Where a record is, written `[TOPIC/]PARTITION@OFFSET`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct Position {
    /// Its topic; empty if that was left out.
    pub topic: String,
    /// Its partition.
    pub partition: i32,
    /// Its offset.
    pub offset: i64,
}

impl FromStr for Position {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let read = || {
            let (topic, rest) =
                text.trim().split_once('/').map_or((None, text.trim()), |(topic, rest)| (Some(topic), rest));
            let (partition, offset) = rest.split_once('@').filter(|_| topic.is_none_or(is_topic_name))?;
            let (partition, offset) = (partition.parse().ok()?, offset.parse().ok()?);
            (partition >= 0 && (0..i64::MAX).contains(&offset)).then(|| Self {
                topic: topic.unwrap_or_default().to_owned(),
                partition,
                offset,
            })
        };
        read().ok_or_else(|| format!("{text:?} is not a position; write [TOPIC/]PARTITION@OFFSET, such as orders/3@42"))
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { topic, partition, offset } = self;
        write!(f, "{}{}{partition}@{offset}", topic.escape_debug(), if topic.is_empty() { "" } else { "/" })
    }
}

/// Some of a group's partitions.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Scope {
    /// Their topics; empty for all.
    pub topics: Vec<String>,
    /// Their numbers; empty for all.
    pub partitions: Vec<i32>,
}

impl Scope {
    /// Whether it has this partition, or with `None` the whole topic.
    pub fn covers(&self, topic: &str, partition: Option<i32>) -> bool {
        (self.topics.is_empty() || self.topics.iter().any(|own| own == topic))
            && (self.partitions.is_empty() || partition.is_some_and(|number| self.partitions.contains(&number)))
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let partitions = Vec::from_iter(self.partitions.iter().map(i32::to_string)).join(", ");
        let topics = self.topics.join(", ");
        match (&*partitions, topics.escape_debug()) {
            ("", _) if self.topics.is_empty() => f.write_str("the whole group"),
            ("", topics) => write!(f, "{topics}"),
            (partitions, _) if self.topics.is_empty() => write!(f, "partition {partitions}"),
            (partitions, topics) => write!(f, "partition {partitions} of {topics}"),
        }
    }
}

/// One pending record. A recreated topic and a redrive both repeat positions, so a position alone doesn't tell it.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Target {
    /// Its position in the source.
    pub position: Position,
    /// Its timestamp there.
    pub timestamp: i64,
    /// The redrive that has sent it, if one has.
    pub run: Option<u64>,
    /// In a share group, the partition and the position of its request.
    pub request: Option<(i32, i64)>,
}

/// What an operator tells a group's members to do.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(tag = "command", rename_all = "kebab-case")]
pub enum Command {
    /// Start no call.
    Pause {
        /// Where.
        scope: Scope,
        /// Until when, in epoch milliseconds; `None` is until a resume.
        until: Option<u64>,
    },
    /// End the earlier pauses, and the one that `dead_letter.limit` has caused.
    Resume {
        /// Where.
        scope: Scope,
        /// Whether an outage is to end too, as it does at `outage.limit`.
        ends_outage: bool,
    },
    /// Give a record up.
    Skip {
        /// Which.
        target: Target,
        /// Whether the operator has a copy, so that it is dropped and not dead-lettered.
        is_saved: bool,
    },
    /// Pass over offsets that can't be fetched.
    SkipUnreadable {
        /// The first.
        position: Position,
        /// The one after the last.
        end: i64,
        /// The fingerprint of the topic's id.
        topic_id: u32,
    },
    /// End waits, and call held records again.
    RetryNow {
        /// Where.
        scope: Scope,
        /// Which record's; `None` for all.
        target: Option<Target>,
    },
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pause { scope, until: None } => write!(f, "pause {scope}"),
            Self::Pause { scope, until: Some(until) } => write!(f, "pause {scope} until {}", Utc(*until as i64)),
            Self::Resume { scope, ends_outage: false } => write!(f, "resume {scope}"),
            Self::Resume { scope, ends_outage: true } => write!(f, "resume {scope}, and end its outage"),
            Self::Skip { target, is_saved: false } => write!(f, "skip {}", target.position),
            Self::Skip { target, is_saved: true } => write!(f, "skip {}, saved to a file", target.position),
            Self::SkipUnreadable { position, end, .. } => {
                write!(f, "skip the corrupt batch from {position} to offset {}", end.saturating_sub(1))
            }
            Self::RetryNow { target: Some(target), .. } => write!(f, "retry {} now", target.position),
            Self::RetryNow { scope, target: None } => write!(f, "retry all that waits in {scope} now"),
        }
    }
}

/// A command, as it is stored.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Order {
    /// The group that it is for.
    pub group: String,
    /// What to do.
    #[serde(flatten)]
    pub command: Command,
    /// Who says so.
    #[serde(flatten)]
    pub audit: Audit,
}

impl Order {
    /// Its record. `nonce` makes its key its own, so that compaction keeps it.
    pub fn encode(&self, nonce: u64) -> Payload {
        encode(&format!("order {nonce:016x}"), self)
    }

    /// `None` if the record is no order of this release.
    pub fn decode(payload: &Payload) -> Option<Self> {
        decode(payload)
    }

    /// When it runs out, in epoch milliseconds. Only a timed pause does.
    pub fn end(&self) -> u64 {
        if let Command::Pause { until: Some(until), .. } = self.command { until } else { u64::MAX }
    }
}

impl fmt::Display for Order {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}", self.command, self.audit)
    }
}

/// The pauses and resumes that still matter, in their order.
#[derive(Clone, Debug, Default)]
pub struct Pauses(Vec<Order>);

impl Pauses {
    /// Takes the next order. Only a resume ends a pause early, so that one operator's short pause can't undo another's.
    pub fn apply(&mut self, order: &Order) {
        let (scope, is_pause) = match &order.command {
            Command::Pause { scope, .. } => (scope, true),
            Command::Resume { scope, .. } => (scope, false),
            _ => return,
        };
        self.0.retain(|earlier| match &earlier.command {
            _ if !is_pause && *scope == Scope::default() => false,
            Command::Pause { scope: own, .. } => own != scope || (is_pause && earlier.end() > order.end()),
            Command::Resume { scope: own, .. } => is_pause || own != scope,
            _ => false,
        });
        if is_pause || !self.0.is_empty() {
            self.0.push(order.clone());
        }
    }

    /// The order that pauses this partition now and for longest, or with `None` this whole topic.
    pub fn of(&self, topic: &str, partition: Option<i32>, now: Time) -> Option<&Order> {
        let resumes =
            |order: &&Order| matches!(&order.command, Command::Resume { scope, .. } if scope.covers(topic, partition));
        let pauses = |order: &&Order| {
            matches!(&order.command, Command::Pause { scope, .. } if scope.covers(topic, partition))
                && now.millis() < order.end()
        };
        self.0.iter().rev().take_while(|order| !resumes(order)).filter(pauses).min_by_key(|order| Reverse(order.end()))
    }
}

/// What a member says of itself every few seconds.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Report {
    /// Its group.
    pub group: String,
    /// Its host and process.
    pub member: String,
    /// When, in epoch milliseconds.
    pub at: u64,
    /// The position of the next order that it will read.
    pub next_order: i64,
    /// `None` once it has stopped.
    pub status: Option<Status>,
}

impl Report {
    /// Its record. That is keyed by a partition of the member's, so that compaction leaves few however many die.
    pub fn encode(mut self) -> Payload {
        let mut room = REPORTED_DELAYS_MAX;
        let partitions = self.status.as_mut().map_or(&mut [][..], |status| &mut status.partitions);
        let each = (REPORTED_DELAYS_MAX / partitions.iter().filter(|it| !it.delayed.is_empty()).count().max(1)).max(1);
        for partition in &mut *partitions {
            partition.delayed.truncate(each.min(room));
            room -= partition.delayed.len();
        }
        let first = partitions.first().map(|it| format!("{}/{}", it.topic, it.partition)).unwrap_or_default();
        encode(&format!("report {} {first}", self.group), &self)
    }

    /// `None` if the record is no report of this release.
    pub fn decode(payload: &Payload) -> Option<Self> {
        decode(payload)
    }
}
