//! A share group's settings: which conflict, and which the brokers must have.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::plan::{Plan, TopicPlan, require};
use crate::settings::{GiveUp, Guarantee, Isolation, Ordering, Problem, Settings, Share, Start};
use crate::time::Human;

/// How many members of the share group a process runs at most. A member can't poll while it holds a record.
pub const POLLERS: usize = 4;

/// Any partition of a share group's retry topic takes any record, so this many processes can share the retries.
pub const RETRY_PARTITIONS_MIN: usize = 12;

const LOCK: &str = "share.record.lock.duration.ms";
const DELIVERY_LIMIT: &str = "share.delivery.count.limit";
const START: &str = "share.auto.offset.reset";
const ISOLATION: &str = "share.isolation.level";

/// What the brokers say of a share group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShareFacts {
    /// How long a member may hold a record.
    pub lock: Duration,
    /// After how many deliveries a record is archived.
    pub delivery_limit: u16,
}

/// A group setting that the brokers have otherwise than the configuration does.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    /// Kafka's name for it.
    pub name: &'static str,
    /// What it is to be.
    pub value: String,
    /// Our name for it.
    pub setting: &'static str,
}

impl ShareFacts {
    /// What Kafka gives a group that sets nothing.
    pub const DEFAULT: Self = Self { lock: Duration::from_secs(30), delivery_limit: 5 };

    /// Reads a group's settings. They are `None` on brokers that have no share groups, or no delivery limit for each.
    pub fn read(config: &BTreeMap<String, String>) -> Option<Self> {
        let lock = Duration::from_millis(config.get(LOCK)?.parse().ok()?);
        Some(Self { lock, delivery_limit: config.get(DELIVERY_LIMIT)?.parse().ok()? })
    }

    /// These facts, once `[share]` has been applied.
    pub fn with(self, share: &Share) -> Self {
        Self {
            lock: share.lock.unwrap_or(self.lock),
            delivery_limit: share.delivery_limit.unwrap_or(self.delivery_limit),
        }
    }

    /// How many pollers a process uses. When it dies, their polls wait on at the broker, and each may take what the one
    /// before it has lost. So one death costs a record up to this many deliveries, and must leave it another.
    pub fn pollers(&self) -> usize {
        POLLERS.min(usize::from(self.delivery_limit) - 1)
    }

    /// With no retry topic, for how long calls start and waits last. That leaves each call half of the lock, and the
    /// rest for its acknowledgement.
    pub fn time_to_release(&self) -> Duration {
        self.lock * 2 / 5
    }

    /// Checks what depends on the lock, which may be known only once the brokers have been asked.
    pub fn check(&self, plan: &Plan) -> Result<(), Problem> {
        plan.topics.iter().try_for_each(|topic| check_timeout(&plan.settings, topic, self.lock))
    }
}

/// What must change in a group that has the settings `config`.
///
/// The brokers' defaults would skip the backlog and deliver aborted records, so those two are always set.
pub fn changes(settings: &Settings, config: &BTreeMap<String, String>) -> Vec<Change> {
    let Share { lock, delivery_limit, isolation } = settings.share;
    let is_by_duration = config.get(START).is_some_and(|start| start.starts_with("by_duration"));
    let start = match settings.start {
        Start::Earliest => Some("earliest").filter(|_| !is_by_duration),
        Start::Latest => Some("latest"),
    };
    let isolation = if isolation == Some(Isolation::ReadUncommitted) { "read_uncommitted" } else { "read_committed" };
    let wanted = [
        (LOCK, lock.map(|lock| lock.as_millis().to_string()), "share.lock"),
        (DELIVERY_LIMIT, delivery_limit.map(|limit| limit.to_string()), "share.delivery_limit"),
        (START, start.map(str::to_owned), "start"),
        (ISOLATION, Some(isolation.to_owned()), "share.isolation"),
    ];
    let all = wanted.into_iter().filter_map(|(name, value, setting)| Some(Change { name, value: value?, setting }));
    all.filter(|change| config.get(change.name).is_none_or(|value| !value.eq_ignore_ascii_case(&change.value)))
        .collect()
}

pub(crate) fn check(settings: &Settings, topics: &[TopicPlan]) -> Result<(), Problem> {
    let Settings { share, ordering, guarantee, kafka, .. } = settings;
    if !settings.is_share() {
        let help = r#"write group_type = "share", or remove it"#;
        return require(*share == Share::default(), &[], "share", "it is for share groups", help);
    }
    let (message, help) =
        ("a share group hands records out in no order", r#"write ordering = "none", or pass --ordering none"#);
    require(*ordering == Ordering::None, &[], "ordering", message, help)?;
    let (message, help) = ("a share group's acknowledgements can't join a transaction", "remove it, or `group_type`");
    require(*guarantee == Guarantee::AtLeastOnce, &[], "guarantee", message, help)?;
    let is_lock = share.lock.is_none_or(|lock| (1000..=3_600_000).contains(&lock.as_millis()));
    require(is_lock, &["share"], "lock", "out of Kafka's range", r#"write "1s" to "1h""#)?;
    let is_limit = share.delivery_limit.is_none_or(|limit| (2..=25).contains(&limit));
    require(is_limit, &["share"], "delivery_limit", "out of Kafka's range", "write 2 to 25")?;
    for (key, help) in [("isolation.level", "set share.isolation instead"), ("share.acknowledgement.mode", "remove it")]
    {
        require(!kafka.contains_key(key), &["kafka"], key, "resurge sets this property itself", help)?;
    }
    let has_journal = topics.iter().any(|topic| topic.journal.is_some());
    let (message, help) = ("there is no retry topic to drain", r#"run it with layout = "journal""#);
    require(has_journal || !settings.drain, &["retry"], "layout", message, help)?;
    topics.iter().filter(|topic| topic.journal.is_none()).try_for_each(|topic| check_without_journal(settings, topic))
}

/// With no retry topic a record can be kept no longer than its lock, and members know nothing of each other.
fn check_without_journal(settings: &Settings, topic: &TopicPlan) -> Result<(), Problem> {
    let needs = |is_set: bool, table, key, what: &str| {
        let message = format!("in a share group {what} needs a retry topic");
        require(!is_set, &[table], key, &message, r#"remove it, or write layout = "journal""#)
    };
    let keeps = topic.policy.ladders().any(|ladder| matches!(ladder.give_up, GiveUp::Hold | GiveUp::Stop));
    needs(keeps, "retry", "give_up", "keeping a record that is given up")?;
    needs(topic.dead_letter_limit.is_some(), "dead_letter", "limit", "holding dead letters back")?;
    needs(topic.rate.is_some(), "handler", "rate", "dividing a rate among the members")?;
    settings.share.lock.map_or(Ok(()), |lock| check_timeout(settings, topic, lock))
}

fn check_timeout(settings: &Settings, topic: &TopicPlan, lock: Duration) -> Result<(), Problem> {
    let fits = topic.journal.is_some() || topic.handler.timeout.is_none_or(|timeout| timeout <= lock / 2);
    let is_own = settings.topic.get(&*topic.name).is_some_and(|own| own.handler.timeout.is_some());
    let table: &[&str] = if is_own { &["topic", &topic.name, "handler"] } else { &["handler"] };
    let message = format!("with no retry topic a call gets {}, half of the group's lock", Human(lock / 2));
    require(fits, table, "timeout", &message, r#"lower it, raise share.lock, or remove layout = "none""#)
}
