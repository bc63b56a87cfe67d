//! The settings as users write them. [`crate::plan::Plan`] checks them and fills in the defaults.

pub(crate) mod kafka;
mod spring;
pub mod units;

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::secrets::Secret;
use crate::verdict::Verdict;
pub use spring::{Groups, LetterHeaders, Reuse, Spring, Suffix};
pub use units::Rate;

/// The `client.id` of resurge's Kafka clients, unless the user sets one.
pub const CLIENT_ID: &str = "resurge";

/// Everything in `resurge.toml`. Limits are per process.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
#[non_exhaustive]
pub struct Settings {
    /// The bootstrap brokers, as `host:port,host:port`.
    pub brokers: String,
    /// The group.
    pub group: String,
    /// The source topics.
    pub topics: Vec<String>,
    /// The kind of group.
    pub group_type: GroupType,
    /// The delivery guarantee.
    pub guarantee: Guarantee,
    /// Under exactly-once, this process's transactional id, which may use `{group}` and `{random}`.
    pub transactional_id: Option<String>,
    /// Under exactly-once, how often a transaction is committed.
    #[serde(deserialize_with = "units::some_duration")]
    pub commit_interval: Option<Duration>,
    /// Which records must be handled one after another.
    pub ordering: Ordering,
    /// Where a new group begins.
    pub start: Start,
    /// The most calls at a time.
    pub concurrency: usize,
    /// The budget for records in memory, in bytes.
    #[serde(deserialize_with = "units::size")]
    pub memory: u64,
    /// How long running calls get to finish when the process stops or a partition moves.
    #[serde(deserialize_with = "units::duration")]
    pub shutdown_timeout: Duration,
    /// Whether to create missing retry and dead-letter topics, and let the broker create those emitted to. Never a source.
    pub create_topics: bool,
    /// How the handler is called.
    pub handler: Handler,
    /// How failures are retried.
    pub retry: Retry,
    /// Where records go that can't succeed.
    pub dead_letter: DeadLetter,
    /// The settings of a share group.
    pub share: Share,
    /// What happens when the handler fails for every record.
    pub outage: Outage,
    /// Rules that classify failures. The first match wins.
    pub rule: Vec<Rule>,
    /// Overrides for single topics.
    pub topic: BTreeMap<String, Topic>,
    /// The control topic, and the binary's endpoints for metrics and health.
    pub admin: Admin,
    /// Where the binary sends alerts.
    pub alert: Alert,
    /// librdkafka properties. Any that would break a promise is refused.
    #[serde(deserialize_with = "kafka::properties")]
    pub kafka: BTreeMap<String, Secret>,
    /// Take no new records, and stop once none waits. It is no key of the file.
    #[serde(skip)]
    pub drain: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            brokers: String::new(),
            group: String::new(),
            topics: Vec::new(),
            group_type: GroupType::Consumer,
            guarantee: Guarantee::AtLeastOnce,
            transactional_id: None,
            commit_interval: None,
            ordering: Ordering::Key,
            start: Start::Earliest,
            concurrency: 64,
            memory: 128 << 20,
            shutdown_timeout: Duration::from_secs(25),
            create_topics: true,
            handler: Handler::default(),
            retry: Retry::default(),
            dead_letter: DeadLetter::default(),
            share: Share::default(),
            outage: Outage::default(),
            rule: Vec::new(),
            topic: BTreeMap::new(),
            admin: Admin::default(),
            alert: Alert::default(),
            kafka: BTreeMap::new(),
            drain: false,
        }
    }
}

impl Settings {
    /// Whether `group` is a share group.
    pub fn is_share(&self) -> bool {
        self.group_type == GroupType::Share
    }

    /// The consumer group that owns partitions: `group`, or beside a share group the one on its retry topics.
    pub fn consumer_group(&self) -> String {
        format!("{}{}", self.group, if self.is_share() { "-retry" } else { "" })
    }
}

/// The kind of group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum GroupType {
    /// A consumer group, under the classic protocol or KIP-848.
    Consumer,
    /// A share group (KIP-932), which hands out single records under locks, in no order.
    Share,
}

/// The delivery guarantee.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Guarantee {
    /// A crash may repeat the calls since the last commit.
    AtLeastOnce,
    /// Outputs, retries, dead letters and offsets commit together. A crash may still repeat calls.
    ExactlyOnce,
}

/// Which records must be handled one after another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Ordering {
    /// Those of a partition with the same key. Null keys are unordered.
    Key,
    /// All those of a partition.
    Partition,
    /// None.
    None,
}

/// Where a new group begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Start {
    /// At each partition's first record.
    Earliest,
    /// At the end of each partition that exists then. Later partitions are read from their first record.
    Latest,
}

/// What happens to a record that can't succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum GiveUp {
    /// Copy it to the dead-letter topic.
    DeadLetter,
    /// Log it and drop it.
    Skip,
    /// Keep it pending, so that its key waits for an operator.
    Hold,
    /// Shut down in order and keep it pending.
    Stop,
}

/// Where records wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Layout {
    /// In place if the wait is short, and else in the retry topic.
    Journal,
    /// In place, with no retry topic.
    None,
    /// In the retry topics of Spring's `@RetryableTopic`, one for each delay. It brings Spring's defaults.
    Spring,
}

/// `[handler]`. The library reads `timeout`, `rate` and `batch`; the rest describes the binary's handlers.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
#[non_exhaustive]
pub struct Handler {
    /// The URL to POST each record to.
    pub url: Option<Secret>,
    /// The program, and its arguments, that reads records on stdin.
    pub command: Option<Vec<Secret>>,
    /// How long a call may take. Default: 30 s.
    #[serde(deserialize_with = "units::some_duration")]
    pub timeout: Option<Duration>,
    /// The most records in a call. Default: 1, or 100 for the library's batch handlers.
    pub batch: Option<u32>,
    /// The `Content-Type` when the record has no such header. Default: `application/octet-stream`.
    pub content_type: Option<String>,
    /// Headers added to every request. Their values are treated as secrets.
    pub headers: Option<BTreeMap<String, Secret>>,
    /// Speak HTTP/2 from the first byte. Without it, only TLS negotiates HTTP/2.
    pub http2: Option<bool>,
    /// PEM certificates to trust instead of the system's.
    pub ca_file: Option<PathBuf>,
    /// A PEM client certificate.
    pub cert_file: Option<PathBuf>,
    /// The client certificate's PEM key.
    pub key_file: Option<PathBuf>,
    /// The most calls for the whole group, split by owned partitions. Retries count.
    pub rate: Option<Rate>,
    /// A JSON Schema. A value that fails it is invalid.
    pub schema: Option<PathBuf>,
}

impl Handler {
    /// These settings, with `base` filling the gaps.
    pub(crate) fn or(&self, base: &Self) -> Self {
        let target = if self.url.is_some() || self.command.is_some() { self } else { base };
        Self {
            url: target.url.clone(),
            command: target.command.clone(),
            timeout: self.timeout.or(base.timeout),
            batch: self.batch.or(base.batch),
            content_type: self.content_type.clone().or(base.content_type.clone()),
            headers: self.headers.clone().or(base.headers.clone()),
            http2: self.http2.or(base.http2),
            ca_file: self.ca_file.clone().or(base.ca_file.clone()),
            cert_file: self.cert_file.clone().or(base.cert_file.clone()),
            key_file: self.key_file.clone().or(base.key_file.clone()),
            rate: self.rate.or(base.rate),
            schema: self.schema.clone().or(base.schema.clone()),
        }
    }
}

/// Declares a table that has the retry settings, with a builder method for each.
macro_rules! with_retry_settings {
    ($(#[$doc:meta])* $name:ident { $($own:tt)* }) => {
        with_retry_settings! { @expand $(#[$doc])* $name { $($own)* }
            /// The most handler calls, the first and the immediate ones included. Default: 10.
            attempts: u32,
            /// How many `transient` failures are retried at once. Default: 2.
            immediate: u32,
            /// The first delay. Default: 1 s.
            initial: Duration = "units::some_duration",
            /// What each delay is multiplied by. Default: 2.
            multiplier: f64,
            /// The longest delay. Default: 5 min.
            max: Duration = "units::some_duration",
            /// A delay `d` becomes uniform in `[d * (1 - jitter), d]`. Default: 0.5.
            jitter: f64,
            /// How long `unavailable` and `later` are retried, from the first failure. Default: 24 h.
            deadline: Duration = "units::some_duration",
            /// What happens at the cap. Default: dead-letter.
            give_up: GiveUp,
        }
    };
    (@expand $(#[$doc:meta])* $name:ident { $($own:tt)* }
        $($(#[$field_doc:meta])* $field:ident: $type:ty $(= $reader:literal)?,)*
    ) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Default, Deserialize)]
        #[serde(deny_unknown_fields, default)]
        #[non_exhaustive]
        pub struct $name {
            $($own)*
            $($(#[$field_doc])* $(#[serde(deserialize_with = $reader)])? pub $field: Option<$type>,)*
        }

        impl $name {
            $($(#[$field_doc])* pub fn $field(self, $field: $type) -> Self {
                Self { $field: Some($field), ..self }
            })*

            /// The retry settings made here, with `base` filling the gaps.
            pub(crate) fn retry_or(&self, base: &Retry) -> Retry {
                Retry { $($field: self.$field.or(base.$field),)* ..base.clone() }
            }
        }
    };
}

with_retry_settings! {
    /// `[retry]`. What is unset comes from the enclosing level, and at last from the default.
    Retry {
        /// Where records wait. Default: the journal.
        pub layout: Option<Layout>,
        /// The retry topic, in which `{topic}` and `{group}` are filled in. Default: `{topic}-{group}-retry`.
        pub topic: Option<String>,
        /// A longer wait is parked in the retry topic. Default: 5 s.
        #[serde(deserialize_with = "units::some_duration")]
        pub park_after: Option<Duration>,
        /// The most records that this process parks. Default: 1,000,000.
        pub max_parked: Option<usize>,
        /// Spring's retry topics that are read and never written, so that what waits there is finished.
        pub drain: Vec<String>,
        /// How Spring has named its retry topics and their groups.
        pub spring: Spring,
    }
}

impl Retry {
    /// Sets where records wait.
    pub fn layout(self, layout: Layout) -> Self {
        Self { layout: Some(layout), ..self }
    }

    /// Names the retry topic.
    pub fn topic(self, topic: impl Into<String>) -> Self {
        Self { topic: Some(topic.into()), ..self }
    }

    /// Sets the longest wait that stays in place.
    pub fn park_after(self, wait: Duration) -> Self {
        Self { park_after: Some(wait), ..self }
    }

    /// Sets the most records that this process parks.
    pub fn max_parked(self, records: usize) -> Self {
        Self { max_parked: Some(records), ..self }
    }

    /// Names Spring's retry topics to finish.
    pub fn drain(self, tiers: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { drain: tiers.into_iter().map(Into::into).collect(), ..self }
    }
}

with_retry_settings! {
    /// `[[rule]]`: conditions, which must all hold, and what then differs from `[retry]` and `[dead_letter]`.
    Rule {
        /// Matches these HTTP statuses.
        pub status: Vec<u16>,
        /// Matches the error's name, with or without its package. `*` stands for any text.
        pub error: Option<String>,
        /// Matches when the program's rule on error types of this number did.
        #[serde(skip)]
        pub type_rule: Option<usize>,
        /// The verdict.
        pub verdict: Option<Verdict>,
        /// The dead-letter topic, in which `{topic}` and `{group}` are filled in.
        pub dead_letter_topic: Option<String>,
        /// The retry settings as one table, like `[retry]`.
        pub backoff: Retry,
    }
}

impl Rule {
    /// Sets the verdict.
    pub fn verdict(self, verdict: Verdict) -> Self {
        Self { verdict: Some(verdict), ..self }
    }

    /// Sets the dead-letter topic.
    pub fn dead_letter_topic(self, topic: impl Into<String>) -> Self {
        Self { dead_letter_topic: Some(topic.into()), ..self }
    }
}

/// `[dead_letter]`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
#[non_exhaustive]
pub struct DeadLetter {
    /// The topic, in which `{topic}` and `{group}` are filled in. Default: `{topic}-{group}-dlt`.
    pub topic: Option<String>,
    /// The retention of a topic that resurge creates. Default: for ever.
    #[serde(deserialize_with = "units::some_duration")]
    pub retention: Option<Duration>,
    /// The part of a topic's last 1,000 records, from 0 to 1, above which it pauses rather than write another.
    #[serde(deserialize_with = "units::some_percentage")]
    pub limit: Option<f64>,
    /// Which headers a dead letter gets beside resurge's. Default: none.
    pub headers: Option<LetterHeaders>,
}

/// `[share]`: settings that the brokers keep for the whole group.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
#[non_exhaustive]
pub struct Share {
    /// How long a member may hold a record. Default: as the group has it.
    #[serde(deserialize_with = "units::some_duration")]
    pub lock: Option<Duration>,
    /// After how many deliveries the broker archives a record. Default: as the group has it.
    pub delivery_limit: Option<u16>,
    /// Which transactions' records are delivered. Default: only those that have committed.
    pub isolation: Option<Isolation>,
}

/// Which transactions' records a share group delivers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Isolation {
    /// Only those that have committed.
    #[serde(alias = "read_committed")]
    ReadCommitted,
    /// Open and aborted ones too.
    #[serde(alias = "read_uncommitted")]
    ReadUncommitted,
}

/// `[outage]`.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
#[non_exhaustive]
pub struct Outage {
    /// The time between calls in an outage.
    #[serde(deserialize_with = "units::duration")]
    pub probe: Duration,
    /// After this long, attempts and deadlines run again. Default: never.
    #[serde(deserialize_with = "units::some_duration")]
    pub limit: Option<Duration>,
}

impl Default for Outage {
    fn default() -> Self {
        Self { probe: Duration::from_secs(1), limit: None }
    }
}

/// `[topic.NAME]`: what differs for one topic.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
#[non_exhaustive]
pub struct Topic {
    /// Overrides `[handler]`, key by key.
    pub handler: Handler,
    /// Overrides `[retry]`, key by key.
    pub retry: Retry,
    /// Overrides `[dead_letter]`, key by key.
    pub dead_letter: DeadLetter,
    /// Rules that are tried before the common ones.
    pub rule: Vec<Rule>,
}

/// `[admin]`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
#[non_exhaustive]
pub struct Admin {
    /// Where the binary serves `/metrics`, `/status`, `/healthz` and `/readyz`.
    pub listen: Option<SocketAddr>,
    /// The control topic, which has operators' orders and members' reports. Default: `{group}-control`.
    pub topic: Option<String>,
}

/// `[alert]`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
#[non_exhaustive]
pub struct Alert {
    /// The URL that the binary POSTs alerts to, in a form that Slack accepts. It is treated as a secret.
    pub webhook: Option<Secret>,
}

/// A setting that can't be used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// The keys that lead to it, such as `retry`, `attempts`. An element of a list goes by its index.
    pub path: Vec<String>,
    /// What is wrong.
    pub message: String,
    /// What to write instead.
    pub help: String,
}

impl Problem {
    /// A problem with `key` in the table at `table`.
    pub fn new(table: &[&str], key: &str, message: impl Into<String>, help: impl Into<String>) -> Self {
        let path = table.iter().chain([&key]).map(|&part| part.to_owned()).collect();
        Self { path, message: message.into(), help: help.into() }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}; {}", self.path.join("."), self.message, self.help)
    }
}

impl std::error::Error for Problem {}
