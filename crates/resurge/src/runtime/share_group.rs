//! What is checked and set before joining a share group.

use std::time::{Duration, Instant};

use resurge_core::plan::Plan;
use resurge_core::progress::ProgressMap;
use resurge_core::share::{self, Change, ShareFacts};
use resurge_core::time::{Human, Time};
use resurge_core::topics;
use resurge_kafka::{self as kafka, ErrorKind, Lookup};

use crate::{Config, Error};

/// How long a changed setting may take to show.
const PROPAGATION_LIMIT: Duration = Duration::from_secs(10);

pub(super) fn unsupported(cause: &str) -> Error {
    Error::Connect(format!(
        "these brokers have no share groups that resurge can use ({cause}); that takes Kafka 4.3 or later with the \
         feature share.version at 1 or more, which `kafka-features.sh describe` shows, or else remove `group_type`"
    ))
}

/// Gives the group the settings of `plan`, and returns what it then has.
pub(super) fn prepare(config: &Config, plan: &Plan, lookup: &Lookup) -> Result<ShareFacts, Error> {
    let group = &plan.settings.group;
    let read = || {
        lookup.group_config(group).map_err(|error| match error.kind {
            ErrorKind::Denied => Error::Connect(format!(
                "the brokers won't show the settings of the share group {group}, whose defaults skip records; grant \
                 this user Read and DescribeConfigs on it"
            )),
            ErrorKind::Unsupported | ErrorKind::InvalidRequest => unsupported(&error.text),
            _ => Error::Connect(format!("the settings of the share group {group} can't be read: {error}; try again")),
        })
    };
    let found = read()?;
    let facts = ShareFacts::read(&found).ok_or_else(|| unsupported("a group has no lock or delivery limit"))?;
    let facts = facts.with(&plan.settings.share);
    facts.check(plan).map_err(|problem| config.explain(&problem))?;
    check_retry_topics(plan, lookup)?;

    let changes = share::changes(&plan.settings, &found);
    if !changes.is_empty() {
        let config = changes.iter().map(|change| (change.name, &*change.value));
        lookup.alter_group(group, config).map_err(|error| refused(group, &changes, &error))?;
        tracing::info!(%group, settings = %list(&changes), "changed the share group's settings");
    }
    let start = Instant::now();
    while !changes.is_empty() && !share::changes(&plan.settings, &read()?).is_empty() {
        if start.elapsed() > PROPAGATION_LIMIT {
            let message = format!(
                "the share group {group} doesn't keep {}; give all its members the same [share] and `start`",
                list(&changes)
            );
            return Err(Error::Connect(message));
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    tracing::info!(lock = %Human(facts.lock), delivery_limit = facts.delivery_limit, "it is a share group");
    if plan.topics.iter().any(|topic| topic.journal.is_none()) {
        tracing::warn!(
            "with no retry topic, the broker archives a record that kills this process at every delivery, with no dead letter"
        );
    }
    Ok(facts)
}

fn list(changes: &[Change]) -> String {
    changes.iter().map(|change| format!("{}={}", change.name, change.value)).collect::<Vec<_>>().join(",")
}

fn refused(group: &str, changes: &[Change], error: &kafka::Error) -> Error {
    Error::Connect(match error.kind {
        ErrorKind::Denied => format!(
            "the share group {group} needs {0}, and the brokers won't let this user change it; grant AlterConfigs on the \
             group, or have `kafka-configs.sh --alter --entity-type groups` run for it with `--add-config {0}`",
            list(changes)
        ),
        _ => {
            let settings = changes.iter().map(|change| change.setting).filter(|name| name.starts_with("share."));
            let settings = Vec::from_iter(settings.filter(|name| *name != "share.isolation")).join(" or ");
            format!(
                "the brokers refuse {} for the share group {group}: {error}; change {settings}, or the brokers' bounds",
                list(changes)
            )
        }
    })
}

/// Refuses to leave records behind in a retry topic that this configuration doesn't read.
fn check_retry_topics(plan: &Plan, lookup: &Lookup) -> Result<(), Error> {
    let group = plan.settings.consumer_group();
    let commits = match lookup.all_commits(&group) {
        Err(kafka::Error { kind: ErrorKind::Denied, .. }) => {
            return Err(Error::Connect(format!(
                "the brokers deny access to the group {group}; grant this user Read on it"
            )));
        }
        other => other.unwrap_or_default(),
    };
    let is_read =
        |name: &str| (0..plan.topics.len()).any(|topic| plan.owned_topic(topic).is_some_and(|it| **it == *name));
    let stranded = commits.iter().filter(|(topic, ..)| !is_read(topic)).find(|(topic, partition, commit)| {
        let map = ProgressMap::decode(commit.offset, &commit.metadata, Time::MAX);
        map.is_ok_and(|map| map.parked.is_some() || lookup.end(topic, *partition).is_ok_and(|end| end > commit.offset))
    });
    stranded.map_or(Ok(()), |(topic, ..)| Err(Error::Topic(topics::stranded_requests(topic))))
}
