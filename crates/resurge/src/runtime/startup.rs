//! What is checked before joining the group, so that a mistake is an error at once and not a hang later.

use std::sync::Arc;
use std::time::{Duration, Instant};

use resurge_core::engine::PartitionId;
use resurge_core::plan::Plan;
use resurge_core::progress::ProgressMap;
use resurge_core::share::ShareFacts;
use resurge_core::time::Time;
use resurge_core::topics::{self, Flaw, Needed, Role, TopicFacts};
use resurge_kafka::{self as kafka, Admin, ErrorKind, Lookup, Wake};

use super::control::Control;
use super::groups::Groups;
use crate::{Config, Error};

const CONNECT_LIMIT: Duration = Duration::from_secs(10);

/// How long a topic that was just created may take to show on every broker.
pub(crate) const PROPAGATION_LIMIT: Duration = Duration::from_secs(3);

/// Larger batches gain no speed.
pub(crate) const BATCH_BYTES_MAX: u64 = 512 * 1024;

pub(super) struct Started {
    pub kafka: kafka::Config,
    pub groups: Groups,
    pub sources: Vec<TopicFacts>,
    /// By source and tier, the topic whose partitions a consumer group owns.
    pub owned: Vec<TopicFacts>,
    /// The sources, and the topics that are written to.
    pub found: Vec<(Arc<str>, TopicFacts)>,
    pub share: Option<ShareFacts>,
    /// A batch above a topic's limit fails whole, though each of its records would fit.
    pub batch_bytes: u64,
    pub control: Control,
}

/// What the brokers say of the source topics.
pub(crate) fn describe_sources(plan: &Plan, lookup: &Lookup, admin: &Admin) -> Result<Vec<TopicFacts>, Error> {
    let source = |name: &String| match inspect(lookup, admin, name, PROPAGATION_LIMIT) {
        Err(error) if error.kind == ErrorKind::UnknownTopic => {
            Err(Error::Topic(format!("the topic {name} does not exist; check its name, or create it")))
        }
        other => other.map_err(|error| unusable(name, "Read", &error)),
    };
    plan.settings.topics.iter().map(source).collect()
}

/// Blocks until Kafka is known to be usable.
pub(super) fn start(config: &Config, plan: &Arc<Plan>, wake: &Wake) -> Result<Started, Error> {
    let refused = |error| config.explain_properties(error);
    let kafka = kafka::Config::new(&plan.settings).map_err(refused)?;
    let groups = Groups::new(&kafka, plan, wake).map_err(refused)?;
    let lookup = groups.member(0).lookup();
    lookup.connect(&plan.topics[0].name, CONNECT_LIMIT).map_err(|error| unreachable(&plan.settings.brokers, &error))?;
    let admin = Admin::new(&kafka).map_err(refused)?;
    let sources = describe_sources(plan, &lookup, &admin)?;
    let share = match plan.settings.is_share() {
        true => Some(super::share_group::prepare(config, plan, &lookup)?),
        false => check_commits(&lookup, plan, &sources).map(|()| None)?,
    };

    super::strays::check(&kafka, plan, &lookup)?;

    let names = plan.topics.iter().map(|topic| topic.name.clone());
    let (mut batch_bytes, mut found) = (BATCH_BYTES_MAX, Vec::from_iter(names.zip(sources.clone())));
    for tier in plan.tiers.iter().filter(|tier| tier.delay.is_none()) {
        found.push((tier.name.clone(), describe_drained(&lookup, &admin, &tier.name)?));
    }
    for needed in &topics::needed(plan, &sources) {
        let facts = provide(&lookup, &admin, needed, plan.settings.create_topics)?;
        batch_bytes = batch_bytes.min(facts.message_bytes().map_or(u64::MAX, |limit| limit / 2).max(1));
        accept(needed, &facts)?;
        found.push((needed.name.clone(), facts));
    }
    let facts_of =
        |topic| found.iter().find(|(name, _)| plan.owned_topic(topic) == Some(name)).map(|(_, facts)| facts.clone());
    let owned = plan.read_topics().map(|topic| facts_of(topic).unwrap_or_default()).collect();
    let control = Control::open(&kafka, plan, &lookup, &admin, &sources)?;
    Ok(Started { kafka, groups, sources, owned, found, share, batch_bytes, control })
}

pub(crate) fn describe_drained(lookup: &Lookup, admin: &Admin, tier: &str) -> Result<TopicFacts, Error> {
    inspect(lookup, admin, tier, Duration::ZERO).map_err(|error| match error.kind {
        ErrorKind::UnknownTopic => {
            Error::Topic(format!("the topic {tier} does not exist; check retry.drain, or take it out"))
        }
        _ => unusable(tier, "Read", &error),
    })
}

/// Refuses a topic that would lose records, and warns of one that may not do.
pub(crate) fn accept(needed: &Needed, facts: &TopicFacts) -> Result<(), Error> {
    match needed.check(facts) {
        Some(Flaw::Unsafe(message)) => return Err(Error::Topic(message)),
        Some(Flaw::Doubtful(message)) => tracing::warn!("{message}"),
        None => {}
    }
    Ok(())
}

/// What can't be read now is checked at each take-over.
fn check_commits(lookup: &Lookup, plan: &Plan, sources: &[TopicFacts]) -> Result<(), Error> {
    let each = |(topic, facts): (usize, &TopicFacts)| {
        (0..facts.partitions as i32).map(move |partition| PartitionId { topic, partition })
    };
    let commits = match lookup.commits(&sources.iter().enumerate().flat_map(each).collect::<Vec<_>>()) {
        Err(kafka::Error { kind: ErrorKind::Denied, .. }) => {
            let group = &plan.settings.group;
            return Err(Error::Connect(format!(
                "the brokers deny access to the group {group}; grant this user Read on it"
            )));
        }
        other => other.unwrap_or_default(),
    };
    let stranded = commits.iter().find_map(|(&id, commit)| {
        topics::stranded(plan, id, &ProgressMap::decode(commit.offset, &commit.metadata, Time::MAX).ok()?)
    });
    stranded.map_or(Ok(()), |message| Err(Error::Topic(message)))
}

pub(crate) fn unreachable(brokers: &str, error: &kafka::Error) -> Error {
    let (what, remedy) = match error.kind {
        ErrorKind::Authentication => {
            ("refused our credentials", "sasl.username, sasl.password and sasl.mechanism under [kafka]")
        }
        ErrorKind::Tls => ("failed the TLS handshake", "ssl.ca.location and security.protocol under [kafka]"),
        _ => ("can't be reached", "`brokers`, that Kafka is running, and security.protocol under [kafka]"),
    };
    Error::Connect(format!("Kafka at {brokers} {what}: {error}; check {remedy}"))
}

pub(crate) fn unusable(topic: &str, permission: &str, error: &kafka::Error) -> Error {
    Error::Topic(match error.kind {
        ErrorKind::Denied => {
            format!("the brokers deny access to the topic {topic}; grant this user {permission} on it")
        }
        _ => format!(
            "the topic {topic} can't be checked: {error}; check that each broker's advertised address is reachable"
        ),
    })
}

/// A topic's facts, waiting up to `patience` for it to appear.
pub(crate) fn inspect(
    lookup: &Lookup,
    admin: &Admin,
    topic: &str,
    patience: Duration,
) -> Result<TopicFacts, kafka::Error> {
    let start = Instant::now();
    loop {
        match lookup.describe(topic) {
            Err(error) if error.kind == ErrorKind::UnknownTopic && start.elapsed() < patience => {
                std::thread::sleep(Duration::from_millis(50));
            }
            found => {
                return Ok(TopicFacts { config: found.clone().and_then(|_| admin.topic_config(topic))?, ..found? });
            }
        }
    }
}

pub(crate) fn provide(lookup: &Lookup, admin: &Admin, needed: &Needed, may_create: bool) -> Result<TopicFacts, Error> {
    let Needed { name, role, .. } = needed;
    let by_hand = || {
        let config: Vec<_> = needed.config().iter().map(|(name, value)| format!("{name}={value}")).collect();
        let otherwise = if *role == Role::Retry { r#", or set retry.layout = "none""# } else { "" };
        format!(
            "create it with {} partitions and {}{otherwise}; `resurge topics` lists all that is needed",
            needed.partitions,
            config.join(", ")
        )
    };
    let found = match inspect(lookup, admin, name, Duration::ZERO) {
        Err(error) if error.kind == ErrorKind::UnknownTopic => {
            if !may_create {
                let message =
                    format!("the {role} topic {name} does not exist, and create_topics is false; {}", by_hand());
                return Err(Error::Topic(message));
            }
            create(admin, needed).map_err(|error| {
                Error::Topic(format!(
                    "the {role} topic {name} can't be created: {error}; grant this user Create on it, or {}",
                    by_hand()
                ))
            })?;
            inspect(lookup, admin, name, 4 * PROPAGATION_LIMIT)
        }
        // If it can't be grown, the check that follows says what to do.
        Ok(facts) if may_create && needed.outgrows(&facts) && grow(admin, needed).is_ok() => {
            Ok(TopicFacts { partitions: needed.partitions, ..facts })
        }
        found => found,
    };
    let permissions = match role {
        Role::Retry => "Read, Write and Delete",
        Role::DeadLetter => "Write",
        Role::Control | Role::States | Role::Tier => "Read and Write",
    };
    found.map_err(|error| unusable(name, permissions, &error))
}

pub(super) fn create(admin: &Admin, needed: &Needed) -> Result<(), kafka::Error> {
    if admin.create(needed)? {
        tracing::info!(topic = %needed.name, partitions = needed.partitions, "created the {} topic", needed.role);
    }
    Ok(())
}

pub(super) fn grow(admin: &Admin, needed: &Needed) -> Result<(), kafka::Error> {
    if admin.grow(&needed.name, needed.partitions)? {
        tracing::info!(topic = %needed.name, partitions = needed.partitions, "grew the retry topic with its source");
    }
    Ok(())
}
