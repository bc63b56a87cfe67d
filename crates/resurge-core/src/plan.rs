//! Settings that have been checked, with defaults and overrides applied.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use crate::policy::{Ladder, Policy, ResolvedRule};
use crate::record::is_topic_name;
use crate::secrets::Secrets;
use crate::settings::{
    self, GiveUp, Guarantee, Handler, Layout, LetterHeaders, Ordering, Problem, Rate, Retry, Rule, Settings,
};
use crate::spring::{self, Tier};
use crate::time::Human;

/// The progress map has room for waits up to this long, and for these counts.
pub(crate) const WAIT_MAX: Duration = Duration::from_secs(180 * 86_400);
const ATTEMPTS_MAX: u32 = 1_000_000;
const IMMEDIATE_MAX: u32 = 15;
const CONCURRENCY_MAX: usize = 1_000_000;
const MEMORY_MIN: u64 = 4 << 20;
const PARKED_MAX: usize = 1_000_000_000;

/// A partition's progress map holds about twice as many records that run.
const BATCH_MAX: u32 = 1000;

/// When this many keys fail and none succeeds, it looks like an outage. A few bad records must not.
pub const OUTAGE_KEYS: usize = 10;

/// `dead_letter.limit` is a part of this many records.
pub const LIMIT_WINDOW: u64 = 1000;

/// What a consumer is to do.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The settings that it was made from.
    pub settings: Settings,
    /// The source topics, in the order of `settings.topics`.
    pub topics: Vec<TopicPlan>,
    /// Spring's retry topics that are read. Where topics go by index, these come after the sources.
    pub tiers: Vec<Tier>,
    /// The consumer groups: the one that owns the sources, and those of tiers.
    pub groups: Vec<String>,
    /// The rate limits, which topics refer to by index.
    pub rates: Vec<Rate>,
    /// What must not show in any output.
    pub secrets: Secrets,
    /// How long running calls get to finish when a partition moves.
    pub hand_over_timeout: Duration,
    /// The most records to park.
    pub max_parked: usize,
    /// How often a journal is looked at for trimming.
    pub trim_interval: Duration,
    /// `None` under at-least-once.
    pub transactions: Option<TransactionPlan>,
    /// The topic of operators' orders and members' reports.
    pub control_topic: Arc<str>,
}

/// How exactly-once is carried out.
#[derive(Clone, Debug)]
pub struct TransactionPlan {
    /// The transactional id, in which each process replaces [`TransactionPlan::RANDOM`].
    pub id: String,
    /// How often a transaction is committed.
    pub interval: Duration,
    /// How long the brokers let one stay open.
    pub timeout: Duration,
}

impl TransactionPlan {
    /// What makes a transactional id one process's own.
    pub const RANDOM: &str = "{random}";
}

/// A topic's journal.
#[derive(Clone, Debug)]
pub struct JournalPlan {
    /// The retry topic.
    pub topic: Arc<str>,
    /// The longest wait that stays in place.
    pub park_after: Duration,
}

/// What a consumer is to do with one topic.
#[derive(Clone, Debug)]
pub struct TopicPlan {
    /// The topic's name.
    pub name: Arc<str>,
    /// Its handler settings.
    pub handler: Handler,
    /// How long a call may take.
    pub timeout: Duration,
    /// Which of [`Plan::rates`] limits its calls.
    pub rate: Option<usize>,
    /// What happens to its failures.
    pub policy: Policy,
    /// The retention of the dead-letter topics created for it; `None` is for ever.
    pub dead_letter_retention: Option<Duration>,
    /// The most dead letters among its last [`LIMIT_WINDOW`] records.
    pub dead_letter_limit: Option<usize>,
    /// The most records in a call.
    pub batch: usize,
    /// Where its long waits are parked; `None` under the other layouts.
    pub journal: Option<JournalPlan>,
    /// Whether its layout is Spring's.
    pub is_tiered: bool,
    /// Which of [`Plan::tiers`] its retries go through.
    pub tiers: Range<usize>,
    /// Whether its dead letters get Spring's `kafka_dlt-*` headers.
    pub has_recoverer_headers: bool,
}

impl TopicPlan {
    /// Whether this is its source, its journal or one of its dead-letter topics.
    pub(crate) fn uses(&self, name: &str) -> bool {
        let letters = self.policy.ladders().map(|ladder| &ladder.dead_letter_topic);
        letters.chain(self.journal.iter().map(|it| &it.topic)).chain([&self.name]).any(|used| **used == *name)
    }
}

impl Plan {
    /// Checks `settings`, and reports the first that can't be used.
    pub fn new(settings: Settings) -> Result<Self, Problem> {
        check_top_level(&settings)?;
        settings::kafka::check(&settings.kafka)?;
        check_handler(&["handler"], &settings.handler, settings.ordering)?;
        check_retry(&["retry"], &settings.retry, &Retry::default())?;

        let mut rates = Vec::from_iter(settings.handler.rate);
        let topics = settings.topics.iter().map(|name| plan_topic(&settings, name, &mut rates));
        let mut topics = topics.collect::<Result<Vec<_>, _>>()?;
        topics.iter().try_for_each(|topic| check_journal_is_its_own(&settings, topic, &topics))?;

        spring::check(&settings, &topics)?;
        crate::share::check(&settings, &topics)?;
        let (tiers, groups) = spring::plan_tiers(&settings, &mut topics)?;

        // The broker waits max.poll.interval.ms for a hand-over, and the final commit needs part of that.
        let poll_interval = settings.kafka.get("max.poll.interval.ms").and_then(|value| value.expose().parse().ok());
        let hand_over_timeout =
            settings.shutdown_timeout.min(Duration::from_millis(poll_interval.unwrap_or(300_000)) / 2);
        Ok(Self {
            secrets: Secrets::of(&settings),
            max_parked: settings.retry.max_parked.unwrap_or(1_000_000),
            trim_interval: Duration::from_secs(10),
            transactions: plan_transactions(&settings)?,
            control_topic: name_control_topic(&settings, &topics, &tiers)?,
            settings,
            topics,
            tiers,
            groups,
            rates,
            hand_over_timeout,
        })
    }

    /// The index of a source topic.
    pub fn topic_index(&self, name: &str) -> Option<usize> {
        self.topics.iter().position(|topic| *topic.name == *name)
    }

    /// The most records that one process has room to index.
    pub fn slots_max(&self) -> u64 {
        self.settings.memory / 2 / crate::engine::SLOT_COST as u64
    }

    /// The index of a source topic or a tier.
    pub fn index_of(&self, name: &str) -> Option<usize> {
        self.topic_index(name)
            .or_else(|| Some(self.topics.len() + self.tiers.iter().position(|tier| *tier.name == *name)?))
    }

    /// The indexes of the sources and the tiers.
    pub fn read_topics(&self) -> Range<usize> {
        0..self.topics.len() + self.tiers.len()
    }

    /// The tier of this index, unless it is a source's.
    pub fn tier(&self, topic: usize) -> Option<&Tier> {
        self.tiers.get(topic.checked_sub(self.topics.len())?)
    }

    /// The indexes of a source's tiers, the drained ones included.
    pub fn tiers_of(&self, source: usize) -> impl Iterator<Item = usize> {
        self.read_topics().filter(move |&topic| self.tier(topic).is_some_and(|tier| tier.source == source))
    }

    /// The index of the source whose records a topic has.
    pub fn source_of(&self, topic: usize) -> usize {
        self.tier(topic).map_or(topic, |tier| tier.source)
    }

    /// Which of [`Plan::groups`] reads a topic.
    pub fn group_of(&self, topic: usize) -> usize {
        self.tier(topic).map_or(0, |tier| tier.group)
    }

    /// The topic whose partitions a consumer group owns for a source or a tier: that topic, or in a share group its
    /// retry topic, if it has one.
    pub fn owned_topic(&self, topic: usize) -> Option<&Arc<str>> {
        let Some(TopicPlan { name, journal, .. }) = self.topics.get(topic) else {
            return self.tier(topic).map(|tier| &tier.name);
        };
        if self.settings.is_share() { journal.as_ref().map(|journal| &journal.topic) } else { Some(name) }
    }
}

pub(crate) fn require(holds: bool, table: &[&str], key: &str, message: &str, help: &str) -> Result<(), Problem> {
    if holds { Ok(()) } else { Err(Problem::new(table, key, message, help)) }
}

const TOPIC_NAME_HELP: &str = "a topic name has 1 to 249 of the characters a-z, A-Z, 0-9, `.`, `_` and `-`";

fn check_top_level(settings: &Settings) -> Result<(), Problem> {
    let Settings { brokers, group, topics, concurrency, memory, .. } = settings;
    let missing = "this setting is required";
    require(!brokers.trim().is_empty(), &[], "brokers", missing, r#"write brokers = "localhost:9092""#)?;
    require(!group.trim().is_empty(), &[], "group", missing, r#"write group = "billing""#)?;
    require(group.len() <= 255, &[], "group", "the name is too long", "use 255 bytes at most")?;
    require(!topics.is_empty(), &[], "topics", "at least one topic is required", r#"write topics = ["orders"]"#)?;
    for (index, name) in topics.iter().enumerate() {
        let key = index.to_string();
        require(is_topic_name(name), &["topics"], &key, &format!("{name:?} is not a topic name"), TOPIC_NAME_HELP)?;
        require(!topics[..index].contains(name), &["topics"], &key, &format!("{name} is listed twice"), "remove one")?;
    }
    for name in settings.topic.keys() {
        let message = format!("{name:?} is not one of `topics`");
        require(topics.contains(name), &["topic"], name, &message, "add it there, or remove this table")?;
    }
    let help = format!("write a number from 1 to {CONCURRENCY_MAX}");
    require((1..=CONCURRENCY_MAX).contains(concurrency), &[], "concurrency", "out of range", &help)?;
    require(*memory >= MEMORY_MIN, &[], "memory", "too small for a fetch", r#"write "4MiB" or more"#)?;
    let probe = settings.outage.probe;
    require(probe >= Duration::from_millis(1), &["outage"], "probe", "too short", r#"write "1ms" or more"#)?;
    check_wait(&["outage"], "probe", Some(probe))?;
    check_wait(&["outage"], "limit", settings.outage.limit)?;
    check_wait(&[], "shutdown_timeout", Some(settings.shutdown_timeout))
}

fn plan_transactions(settings: &Settings) -> Result<Option<TransactionPlan>, Problem> {
    let Settings { guarantee, transactional_id, commit_interval, group, kafka, .. } = settings;
    if *guarantee != Guarantee::ExactlyOnce {
        let (message, help) = ("it is for transactions", r#"write guarantee = "exactly-once", or remove it"#);
        require(transactional_id.is_none(), &[], "transactional_id", message, help)?;
        return require(commit_interval.is_none(), &[], "commit_interval", message, help).map(|()| None);
    }
    let is_isolated = kafka.get("isolation.level").is_none_or(|it| it.expose().eq_ignore_ascii_case("read_committed"));
    let message = "a new owner would not wait for its predecessor's transaction, and would repeat its outputs";
    require(is_isolated, &["kafka"], "isolation.level", message, "remove it")?;

    let pattern = transactional_id.as_deref().unwrap_or("{group}-{random}");
    let is_known = !pattern.replace("{group}", "").replace(TransactionPlan::RANDOM, "").contains(['{', '}']);
    let help = "it may use {group} and {random}, and ${NAME} for a variable of the environment";
    require(is_known, &[], "transactional_id", "it has an unknown placeholder", help)?;
    let id = pattern.replace("{group}", group);
    let is_usable = !id.trim().is_empty() && id.len() <= 1000 && !id.contains(char::is_control);
    let help = r#"write up to 1,000 printable characters, such as "{group}-{random}""#;
    require(is_usable, &[], "transactional_id", "this is not a transactional id", help)?;

    let key = "transaction.timeout.ms";
    let millis = kafka.get(key).map_or(Some(10_000), |millis| millis.expose().parse().ok());
    require(millis >= Some(1000), &["kafka"], key, "out of range", "write 1000 or more milliseconds")?;
    let timeout = Duration::from_millis(millis.unwrap_or_default());
    for key in ["delivery.timeout.ms", "message.timeout.ms"] {
        let is_longer = kafka.get(key).and_then(|own| own.expose().parse().ok()) > millis;
        let message =
            format!("a write can't outlast its transaction, which the brokers abort after {}", Human(timeout));
        require(!is_longer, &["kafka"], key, &message, "remove it, or raise transaction.timeout.ms")?;
    }
    let interval = commit_interval.unwrap_or(Duration::from_millis(100));
    let message =
        format!("the brokers abort a transaction after {}, and its commit needs half of that", Human(timeout));
    require(
        interval <= timeout / 2,
        &[],
        "commit_interval",
        &message,
        "lower it, or raise transaction.timeout.ms under [kafka]",
    )?;
    Ok(Some(TransactionPlan { id, interval, timeout }))
}

fn check_wait(table: &[&str], key: &str, wait: Option<Duration>) -> Result<(), Problem> {
    require(wait.is_none_or(|wait| wait <= WAIT_MAX), table, key, "too long", r#"write "180d" or less"#)
}

fn check_handler(table: &[&str], handler: &Handler, ordering: Ordering) -> Result<(), Problem> {
    let both = handler.url.is_some() && handler.command.is_some();
    require(!both, table, "command", "a handler has a url or a command, not both", "remove one")?;
    let help = r#"write command = ["python3", "handler.py"]"#;
    require(handler.command.as_ref().is_none_or(|words| !words.is_empty()), table, "command", "it is empty", help)?;
    require(handler.timeout != Some(Duration::ZERO), table, "timeout", "every call would time out", r#"write "30s""#)?;
    check_wait(table, "timeout", handler.timeout)?;
    let (batch, help) = (handler.batch.unwrap_or(1), format!("write a number from 1 to {BATCH_MAX}"));
    require((1..=BATCH_MAX).contains(&batch), table, "batch", "out of range", &help)?;
    let message = "a batch comes from one partition, and this `ordering` runs one of its records at a time";
    let help = r#"write batch = 1, or ordering = "key""#;
    require(batch == 1 || ordering != Ordering::Partition, table, "batch", message, help)?;
    let flows = handler.rate.is_none_or(|rate| rate.calls > 0 && !rate.per.is_zero());
    require(flows, table, "rate", "no call could start", r#"write a rate such as "200/s""#)
}

/// Checks what `own` sets, where `base` fills the gaps.
fn check_retry(table: &[&str], own: &Retry, base: &Retry) -> Result<(), Problem> {
    let in_range =
        |key, holds: Option<bool>, help: &str| require(holds != Some(false), table, key, "out of range", help);
    let help = format!("it counts the first call too: write 1 (no retries) to {ATTEMPTS_MAX}");
    in_range("attempts", own.attempts.map(|attempts| (1..=ATTEMPTS_MAX).contains(&attempts)), &help)?;
    in_range("immediate", own.immediate.map(|count| count <= IMMEDIATE_MAX), &format!("write 0 to {IMMEDIATE_MAX}"))?;
    let help = "write 1.0 (a fixed delay) to 1000";
    in_range("multiplier", own.multiplier.map(|factor| (1.0..=1000.0).contains(&factor)), help)?;
    in_range("jitter", own.jitter.map(|part| (0.0..=1.0).contains(&part)), "write a fraction from 0.0 to 1.0")?;
    in_range("max_parked", own.max_parked.map(|count| count <= PARKED_MAX), &format!("write 0 to {PARKED_MAX}"))?;
    let is_common = own.max_parked.is_none() || table == ["retry"];
    require(is_common, table, "max_parked", "it limits the whole process", "set it under [retry]")?;
    for (key, wait) in
        [("initial", own.initial), ("max", own.max), ("deadline", own.deadline), ("park_after", own.park_after)]
    {
        check_wait(table, key, wait)?;
    }
    let is_tiered = own.layout.or(base.layout) == Some(Layout::Spring);
    let max = own.max.or(base.max).unwrap_or(if is_tiered { WAIT_MAX } else { Ladder::MAX_DEFAULT });
    let message = format!("the first delay is longer than `max`, which is {}", Human(max));
    require(own.initial.is_none_or(|initial| initial <= max), table, "initial", &message, "lower it, or raise `max`")
}

fn plan_topic(settings: &Settings, name: &str, rates: &mut Vec<Rate>) -> Result<TopicPlan, Problem> {
    let own = settings.topic.get(name).cloned().unwrap_or_default();
    check_handler(&["topic", name, "handler"], &own.handler, settings.ordering)?;
    check_retry(&["topic", name, "retry"], &own.retry, &settings.retry)?;
    let retry = Retry { layout: own.retry.layout.or(settings.retry.layout), ..own.retry.retry_or(&settings.retry) };
    let is_tiered = retry.layout == Some(Layout::Spring);
    let ladder = |retry: &Retry, topic| {
        Ladder::new(&if is_tiered { spring::with_defaults(retry) } else { retry.clone() }, topic)
    };

    let pattern = own.dead_letter.topic.as_deref().or(settings.dead_letter.topic.as_deref());
    let pattern = pattern.unwrap_or(if is_tiered { "{topic}-dlt" } else { "{topic}-{group}-dlt" });
    let table = table_of(name, "dead_letter", own.dead_letter.topic.is_some());
    let dead_letter_topic = name_topic(settings, name, pattern, &table, "topic")?;
    let limit = own.dead_letter.limit.or(settings.dead_letter.limit);

    let mut rules = Vec::new();
    for (list, listed) in [(&["topic", name, "rule"][..], &own.rule), (&["rule"], &settings.rule)] {
        for (index, rule) in listed.iter().enumerate() {
            let index = index.to_string();
            let table = [list, &[&index]].concat();
            let retry = check_rule(&table, rule, &retry)?;
            let topic = match &rule.dead_letter_topic {
                Some(pattern) => name_topic(settings, name, pattern, &table, "dead_letter_topic")?,
                None => dead_letter_topic.clone(),
            };
            rules.push(ResolvedRule { written: rule.clone(), ladder: ladder(&retry, topic) });
        }
    }
    // The program's rules on error types come before those of any file.
    rules.sort_by_key(|rule| rule.written.type_rule.is_none());

    let handler = own.handler.or(&settings.handler);
    let rate = match own.handler.rate {
        Some(rate) => {
            rates.push(rate);
            Some(rates.len() - 1)
        }
        None => settings.handler.rate.map(|_| 0),
    };
    Ok(TopicPlan {
        name: name.into(),
        timeout: handler.timeout.unwrap_or(Duration::from_secs(30)),
        batch: handler.batch.unwrap_or(1) as usize,
        journal: plan_journal(settings, name, &own.retry)?,
        is_tiered,
        tiers: 0..0,
        has_recoverer_headers: own.dead_letter.headers.or(settings.dead_letter.headers) == Some(LetterHeaders::Spring),
        dead_letter_limit: limit.map(|part| (part * LIMIT_WINDOW as f64).round() as usize),
        handler,
        rate,
        policy: Policy { rules, ladder: ladder(&retry, dead_letter_topic) },
        dead_letter_retention: own.dead_letter.retention.or(settings.dead_letter.retention),
    })
}

/// Where a key of `table` is written: in the topic's own table if it is set there, and else in the common one.
pub(crate) fn table_of<'a>(topic: &'a str, table: &'a str, is_own: bool) -> Vec<&'a str> {
    if is_own { vec!["topic", topic, table] } else { vec![table] }
}

fn plan_journal(settings: &Settings, source: &str, own: &Retry) -> Result<Option<JournalPlan>, Problem> {
    let common = &settings.retry;
    if own.layout.or(common.layout).is_some_and(|layout| layout != Layout::Journal) {
        return Ok(None);
    }
    let pattern = own.topic.as_deref().or(common.topic.as_deref()).unwrap_or("{topic}-{group}-retry");
    let topic = name_topic(settings, source, pattern, &table_of(source, "retry", own.topic.is_some()), "topic")?;
    Ok(Some(JournalPlan { topic, park_after: own.park_after.or(common.park_after).unwrap_or(Duration::from_secs(5)) }))
}

fn check_journal_is_its_own(settings: &Settings, topic: &TopicPlan, all: &[TopicPlan]) -> Result<(), Problem> {
    let Some(JournalPlan { topic: name, .. }) = &topic.journal else { return Ok(()) };
    let is_own = settings.topic.get(&*topic.name).is_some_and(|own| own.retry.topic.is_some());
    let table = table_of(&topic.name, "retry", is_own);
    let sharers = all.iter().filter(|other| other.journal.as_ref().is_some_and(|journal| journal.topic == *name));
    let message = format!("{name} would be the retry topic of several source topics");
    require(sharers.count() == 1, &table, "topic", &message, "put {topic} in its name")?;
    let mut ladders = all.iter().flat_map(|other| other.policy.ladders());
    let message = format!("{name} is also a dead-letter topic");
    require(ladders.all(|ladder| ladder.dead_letter_topic != *name), &table, "topic", &message, "name another topic")
}

fn name_control_topic(settings: &Settings, topics: &[TopicPlan], tiers: &[Tier]) -> Result<Arc<str>, Problem> {
    // A group may have any name. Two that come to share a topic do no harm, as each entry names its group.
    let legal = |letter: char| if letter.is_ascii_alphanumeric() || "._-".contains(letter) { letter } else { '_' };
    let group: String = settings.group.chars().take(200).map(legal).collect();
    let name = settings.admin.topic.as_deref().unwrap_or("{group}-control").replace("{group}", &group);
    let help = format!("{TOPIC_NAME_HELP}, and may use {{group}}");
    require(is_topic_name(&name), &["admin"], "topic", &format!("{name:?} is not a topic name"), &help)?;
    let is_used = topics.iter().any(|topic| topic.uses(&name)) || tiers.iter().any(|tier| *tier.name == name);
    let message = format!("{name} would be the control topic, and has another use");
    require(!is_used, &["admin"], "topic", &message, "name another topic in admin.topic")?;
    Ok(name.into())
}

/// Returns the retry settings that apply under `rule`.
fn check_rule(table: &[&str], rule: &Rule, base: &Retry) -> Result<Retry, Problem> {
    let (index, list) = table.split_last().expect("a rule's path ends in its index");
    let conditional = !rule.status.is_empty() || rule.error.is_some() || rule.type_rule.is_some();
    let help = r#"add status = [409] or error = "*ConflictException""#;
    require(conditional, list, index, "this rule has no condition", help)?;
    let known = rule.status.iter().all(|status| (200..=999).contains(status));
    require(known, table, "status", "not a final HTTP status", "write statuses from 200 to 999")?;

    let backoff = [table, &["backoff"]].concat();
    let Retry { layout, topic, park_after, drain, spring, .. } = &rule.backoff;
    for (key, is_set) in [
        ("layout", layout.is_some()),
        ("topic", topic.is_some()),
        ("park_after", park_after.is_some()),
        ("drain", !drain.is_empty()),
        ("spring", *spring != settings::Spring::default()),
    ] {
        require(!is_set, &backoff, key, "it applies to a whole topic", "set it under [retry]")?;
    }
    check_retry(&backoff, &rule.backoff, base)?;
    let base = rule.backoff.retry_or(base);
    check_retry(table, &rule.retry_or(&Retry::default()), &base)?;
    let retry = rule.retry_or(&base);
    let unused = rule.dead_letter_topic.is_some() && retry.give_up.is_some_and(|choice| choice != GiveUp::DeadLetter);
    let help = r#"add give_up = "dead-letter" to this rule, or remove the topic"#;
    require(!unused, table, "dead_letter_topic", "`give_up` sends nothing there", help)?;
    Ok(retry)
}

pub(crate) fn name_topic(
    settings: &Settings,
    source: &str,
    pattern: &str,
    table: &[&str],
    key: &str,
) -> Result<Arc<str>, Problem> {
    let name = pattern.replace("{topic}", source).replace("{group}", &settings.group);
    let help = format!("set {}.{key}; {TOPIC_NAME_HELP}, and may use {{topic}} and {{group}}", table.join("."));
    require(is_topic_name(&name), table, key, &format!("{name:?} is not a topic name"), &help)?;
    let message = format!("{name} is also a source topic, so what is written there would come back for ever");
    require(!settings.topics.contains(&name), table, key, &message, "name another topic")?;
    Ok(name.into())
}
