//! A scenario as its file has it.

use std::time::Duration;

use resurge_core::settings::units::{duration, some_duration};
use resurge_core::verdict::Verdict;
use serde::{Deserialize, Serialize};

/// A cluster, its records, what goes wrong, and the consumers that meet it.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scenario {
    /// Its heading.
    pub title: String,
    /// What it sets up.
    #[serde(default)]
    pub summary: String,
    /// What to learn from it.
    #[serde(default)]
    pub takeaway: String,
    /// It decides jitter and latencies.
    #[serde(default)]
    pub seed: u64,
    /// How long it runs.
    #[serde(deserialize_with = "duration")]
    pub length: Duration,
    /// The brokers and the topic.
    #[serde(default)]
    pub cluster: Cluster,
    /// The processes of each consumer.
    #[serde(default)]
    pub members: Members,
    /// What is produced, and how the handler answers it.
    pub records: Vec<Records>,
    /// What goes wrong, and what operators do.
    #[serde(default)]
    pub fault: Vec<Fault>,
    /// One consumer, or two side by side. Each gets a cluster of its own.
    #[serde(default = "with_defaults")]
    pub consumer: Vec<Consumer>,
    /// The narration.
    #[serde(default)]
    pub step: Vec<Step>,
}

fn with_defaults() -> Vec<Consumer> {
    vec![Consumer::default()]
}

/// `[cluster]`.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Cluster {
    /// The source topic.
    pub topic: String,
    /// How many partitions it has.
    pub partitions: usize,
    /// The longest that a message travels.
    #[serde(deserialize_with = "duration")]
    pub latency: Duration,
    /// How long the broker waits for a silent member.
    #[serde(deserialize_with = "duration")]
    pub session_timeout: Duration,
    /// `max.poll.interval.ms`.
    #[serde(deserialize_with = "duration")]
    pub max_poll_interval: Duration,
    /// How long a share group's member may hold a record.
    #[serde(deserialize_with = "duration")]
    pub lock: Duration,
    /// After how many deliveries a share group archives a record.
    pub delivery_limit: u16,
}

impl Default for Cluster {
    fn default() -> Self {
        let facts = resurge_core::share::ShareFacts::DEFAULT;
        Self {
            topic: "orders".to_owned(),
            partitions: 1,
            latency: Duration::ZERO,
            session_timeout: Duration::from_secs(45),
            max_poll_interval: Duration::from_secs(300),
            lock: facts.lock,
            delivery_limit: facts.delivery_limit,
        }
    }
}

/// `[members]`.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Members {
    /// Their names.
    pub names: Vec<String>,
    /// How long after a death a process is started again.
    #[serde(deserialize_with = "duration")]
    pub restart_after: Duration,
}

impl Default for Members {
    fn default() -> Self {
        Self { names: vec!["w1".to_owned()], restart_after: Duration::from_secs(1) }
    }
}

/// `[[records]]`.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Records {
    /// When the first is produced.
    #[serde(deserialize_with = "duration")]
    pub at: Duration,
    /// The time between them.
    #[serde(deserialize_with = "duration")]
    pub every: Duration,
    /// How many there are. Default: one for each of `keys`, or one.
    pub count: Option<usize>,
    /// Their keys, in turn. With none, each has a key of its own.
    pub keys: Vec<String>,
    /// How the handler answers each one's calls, in turn. The last repeats.
    pub answers: Vec<Answer>,
    /// From this time on it answers `ok`.
    #[serde(deserialize_with = "some_duration")]
    pub until: Option<Duration>,
    /// How long a call takes.
    #[serde(deserialize_with = "duration")]
    pub takes: Duration,
    /// The wait that a failure asks for.
    #[serde(deserialize_with = "some_duration")]
    pub after: Option<Duration>,
    /// A failure's name, which rules match.
    pub error: String,
    /// Its HTTP status, which rules match too.
    pub status: Option<u16>,
    /// Whether a success emits a record.
    pub emits: bool,
}

impl Default for Records {
    fn default() -> Self {
        Self {
            at: Duration::ZERO,
            every: Duration::ZERO,
            count: None,
            keys: Vec::new(),
            answers: vec![Answer::Ok],
            until: None,
            takes: Duration::from_millis(100),
            after: None,
            error: "Error".to_owned(),
            status: None,
            emits: false,
        }
    }
}

impl Records {
    pub(super) fn count(&self) -> usize {
        self.count.unwrap_or(self.keys.len().max(1))
    }
}

/// What the handler does with a call: one of the verdicts, unless a rule says otherwise, or worse.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[expect(missing_docs, reason = "most are the verdicts of the same names")]
pub enum Answer {
    Ok,
    Transient,
    Retry,
    Unavailable,
    Later,
    Invalid,
    Stop,
    /// It never answers.
    Hang,
    /// It kills the process.
    Kill,
}

impl Answer {
    pub(super) fn verdict(self) -> Option<Verdict> {
        match self {
            Self::Ok => Some(Verdict::Ok),
            Self::Transient => Some(Verdict::Transient),
            Self::Retry => Some(Verdict::Retry),
            Self::Unavailable => Some(Verdict::Unavailable),
            Self::Later => Some(Verdict::Later),
            Self::Invalid => Some(Verdict::Invalid),
            Self::Stop => Some(Verdict::Stop),
            Self::Hang | Self::Kill => None,
        }
    }
}

/// `[[fault]]`.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fault {
    /// When it begins.
    #[serde(deserialize_with = "duration")]
    pub at: Duration,
    /// What it is.
    pub kind: FaultKind,
    /// How long it lasts, for the kinds that do.
    #[serde(default, deserialize_with = "some_duration")]
    pub lasts: Option<Duration>,
    /// Whom it befalls. Default: the first member.
    pub member: Option<String>,
    /// What the handler answers in an outage. Default: `retry`.
    pub answer: Option<Answer>,
}

/// A kind of fault, or of an operator's act.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum FaultKind {
    /// Every call fails.
    Outage,
    /// No request reaches the cluster.
    BrokersDown,
    /// A member stands still.
    Freeze,
    /// A member dies.
    Kill,
    /// A member stops in order, and starts again.
    Restart,
    /// Another producer takes a member's transactional id.
    Fence,
    /// The brokers forget the idle transactional ids.
    ExpireId,
    /// The next commit's answer is lost.
    CommitTimeout,
    /// From now on the handler takes every record.
    Fix,
    /// An operator sends the dead letters back.
    Redrive,
}

impl FaultKind {
    pub(super) fn lasts(self) -> bool {
        matches!(self, Self::Outage | Self::BrokersDown | Self::Freeze)
    }
}

/// `[[consumer]]`: resurge's engine, or a model of a consumer without it.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Consumer {
    /// Its heading.
    pub title: String,
    /// For the engine, the text of a `resurge.toml`, which needs no brokers, group, topics or handler.
    pub config: String,
    /// Set for a model.
    pub model: Option<Model>,
    /// How often the blocking model calls a record before it dead-letters it. Default: for ever.
    pub attempts: Option<u32>,
    /// How long it sleeps between them.
    #[serde(deserialize_with = "some_duration")]
    pub backoff: Option<Duration>,
}

impl Default for Consumer {
    fn default() -> Self {
        Self { title: "resurge".to_owned(), config: String::new(), model: None, attempts: None, backoff: None }
    }
}

/// An unprotected consumer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Model {
    /// A member of a consumer group that calls one record at a time, and sleeps between its attempts.
    Blocking,
    /// A member of a share group in explicit acknowledgement mode, which leaves retries to the broker.
    Share,
}

/// `[[step]]`.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Step {
    /// When.
    #[serde(deserialize_with = "duration")]
    pub at: Duration,
    /// Its heading.
    pub title: String,
    /// What to look at.
    #[serde(default)]
    pub text: String,
}
