//! A group from outside: what Kafka holds of it, and its status.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use resurge_core::control::{ORDERS, Order, REPORTS, Report};
use resurge_core::engine::{Delayed, PartitionId};
use resurge_core::journal::{Contents, Refusal, Waiting};
use resurge_core::letters::Tally;
use resurge_core::overview::{DELAYED_LISTED, Evidence, Overview, describe, stranger};
use resurge_core::plan::Plan;
use resurge_core::progress::ProgressMap;
use resurge_core::time::Time;
use resurge_core::topics::TopicFacts;
use resurge_kafka::ErrorKind;

use super::cluster::{Cluster, Log};
use super::{DeadLetters, Progress, Selection, now};
use crate::runtime::startup;
use crate::{Config, Error};

/// So many of the latest reports are read, which has every member's for groups of up to 200.
const REPORTS_READ: i64 = 1000;

/// Status doesn't wait to count more dead letters than this.
const LETTERS_COUNTED_MAX: u64 = 2_000_000;

pub(super) type Commits = BTreeMap<PartitionId, (ProgressMap, Option<Time>)>;

/// A consumer group or a share group, as an operator sees it.
#[derive(Clone)]
pub struct Group {
    pub(super) cluster: Arc<Cluster>,
    pub(super) plan: Arc<Plan>,
    pub(crate) sources: Vec<TopicFacts>,
}

pub(super) fn refused(topic: &str, refusal: &Refusal) -> Error {
    Error::Topic(format!("the retry topic {topic} {refusal}"))
}

impl Group {
    /// Reaches the brokers, and checks that the source topics exist.
    pub fn connect(config: &Config) -> Result<Self, Error> {
        let plan = Arc::new(config.plan()?);
        Self::on(Arc::new(Cluster::connect(config, &plan.topics[0].name)?), plan)
    }

    pub(super) fn on(cluster: Arc<Cluster>, plan: Arc<Plan>) -> Result<Self, Error> {
        Ok(Self { sources: startup::describe_sources(&plan, cluster.lookup(), cluster.admin())?, cluster, plan })
    }

    /// Has `watcher` told how far long reads have come. Only the first is kept.
    pub fn on_progress(self, watcher: impl Fn(Progress<'_>) + Send + Sync + 'static) -> Self {
        self.cluster.watcher.set(Box::new(watcher)).ok();
        self
    }

    /// What the group is doing, why, and what to do next. It works with every member down.
    pub fn status(&self) -> Result<Overview, Error> {
        self.overview(|| self.count_letters().map(Some))
    }

    /// As [`Group::status`], for a caller that has counted the dead letters, such as with a [`Catalog`](super::Catalog).
    pub fn status_with(&self, dead_letters: Option<Tally>) -> Result<Overview, Error> {
        self.overview(|| Ok(dead_letters))
    }

    fn overview(&self, count_letters: impl FnOnce() -> Result<Option<Tally>, Error>) -> Result<Overview, Error> {
        let mut notes = Vec::new();
        let mut evidence = self.offsets()?;
        if let Err(error) = self.read_control(&mut evidence) {
            notes.push(format!("pauses and members' reports are unknown: {error}"));
        }
        // Reports age while the rest is read.
        let time = now();
        if !evidence.has_members(time) {
            self.read_parked(&mut evidence)
                .unwrap_or_else(|error| notes.push(format!("parked records are unknown: {error}")));
        }
        if evidence.has_unowned(&self.plan, time) {
            evidence.strangers = self.strangers();
        }
        let letters = count_letters().inspect_err(|error| notes.push(format!("dead letters aren't counted: {error}")));
        let mut overview = Overview::of(&self.plan, &evidence, letters.ok().flatten(), time);
        overview.notes.extend(notes);
        Ok(overview)
    }

    /// It only improves a diagnosis, so a group that can't be described has none.
    pub(super) fn strangers(&self) -> BTreeMap<usize, String> {
        let find = |group| stranger(&self.plan, group, &self.cluster.lookup().members(group).ok()?);
        self.plan.groups.iter().enumerate().filter_map(|(index, group)| Some((index, find(group)?))).collect()
    }

    fn count_letters(&self) -> Result<Tally, Error> {
        let (letters, mut tally) = (DeadLetters::of(self)?, Tally::default());
        if letters.size() > LETTERS_COUNTED_MAX {
            return Err(Error::Refused(format!(
                "there are about {}, which `resurge dlt summary` reads",
                letters.size()
            )));
        }
        letters.each(&Selection::default(), |letter| {
            tally.add(letter.state);
            Ok::<_, Error>(())
        })?;
        Ok(tally)
    }

    fn read_parked(&self, evidence: &mut Evidence) -> Result<(), Error> {
        for topic in 0..self.plan.topics.len() {
            let (name, time) = (&self.plan.topics[topic].name, now());
            let keep = |it: &Waiting<'_>| Some((it.failed.is_none(), it.partition, it.origin.offset, it.failed));
            for (partition, contents) in self.contents(topic, None, &evidence.commits, keep)? {
                let mut all = Vec::from_iter(contents.iter());
                all.sort_unstable();
                let delayed = all.iter().take(DELAYED_LISTED).map(|&&(_, partition, offset, failed)| {
                    let attempts = failed.map_or(0, |(history, _)| history.attempts);
                    let reason = format!("it is parked, and {}", describe(failed.map(|(_, standing)| standing), time));
                    Delayed::new(format!("{name}/{partition}@{offset}"), offset, attempts, reason)
                });
                evidence.parked.insert(PartitionId { topic, partition }, (all.len(), delayed.collect()));
            }
        }
        Ok(())
    }

    /// The bounds and the commits.
    fn offsets(&self) -> Result<Evidence, Error> {
        let mut evidence = Evidence { commits: self.commits()?, ..Evidence::default() };
        for topic in self.plan.read_topics() {
            let log = self.plan.owned_topic(topic).map(|name| self.cluster.log(name)).transpose()?.flatten();
            let stretches = log.iter().flat_map(Log::stretches);
            evidence.bounds.extend(stretches.map(|(partition, bounds)| (PartitionId { topic, partition }, bounds)));
        }
        Ok(evidence)
    }

    pub(super) fn evidence(&self) -> Result<Evidence, Error> {
        let mut evidence = self.offsets()?;
        self.read_control(&mut evidence).map(|()| evidence)
    }

    pub(super) fn commits(&self) -> Result<Commits, Error> {
        let mut commits = Commits::new();
        for (index, group) in self.plan.groups.iter().enumerate() {
            let all = self.cluster.lookup().all_commits(group).map_err(|error| match error.kind {
                ErrorKind::Denied => {
                    Error::Connect(format!("the brokers deny access to the group {group}; grant this user Read on it"))
                }
                _ => Error::Kafka(format!("the offsets of the group {group} can't be read: {error}; try again")),
            })?;
            commits.extend(all.into_iter().filter_map(|(name, partition, commit)| {
                let mut read = self.plan.read_topics().filter(|&topic| self.plan.group_of(topic) == index);
                let topic = read.find(|&topic| self.plan.owned_topic(topic).is_some_and(|own| **own == name))?;
                Some((PartitionId { topic, partition }, ProgressMap::of(&commit)))
            }));
        }
        Ok(commits)
    }

    /// Adds the orders and the reports.
    pub(super) fn read_control(&self, evidence: &mut Evidence) -> Result<(), Error> {
        let Some(log) = self.cluster.log(&self.plan.control_topic)? else { return Ok(()) };
        let stretches = log.stretches().map(|(partition, bounds)| match partition {
            ORDERS => (partition, bounds),
            _ => (partition, bounds.start.max(bounds.end - REPORTS_READ)..bounds.end),
        });
        let (group, mut latest) = (&self.plan.settings.group, BTreeMap::new());
        self.cluster.read_all(&log.name, stretches, |partition, record| match partition {
            ORDERS => evidence.orders.extend(Order::decode(&record.payload).filter(|order| order.group == *group)),
            REPORTS => latest.extend(
                Report::decode(&record.payload).filter(|it| it.group == *group).map(|it| (it.member.clone(), it)),
            ),
            _ => {}
        })?;
        evidence.reports = latest.into_values().collect();
        Ok(())
    }

    /// What waits in each partition of a source's retry topic, or in `only`. The `commits` must have been read before.
    pub(super) fn contents<T>(
        &self,
        topic: usize,
        only: Option<i32>,
        commits: &Commits,
        mut keep: impl FnMut(&Waiting<'_>) -> Option<T>,
    ) -> Result<BTreeMap<i32, Contents<T>>, Error> {
        let plan = &self.plan.topics[topic];
        let log = plan.journal.as_ref().map(|journal| self.cluster.log(&journal.topic)).transpose()?.flatten();
        let Some(log) = log else { return Ok(BTreeMap::new()) };
        let stretches = || log.stretches().filter(|(partition, _)| only.is_none_or(|only| only == *partition));
        let mut all =
            BTreeMap::from_iter(stretches().map(|(it, _)| (it, Contents::new(&self.plan.settings, &plan.name, it))));
        let _ = self.cluster.read(&log.name, stretches(), |partition, record| {
            let contents = all.get_mut(&partition).expect("it is read");
            contents.take(record, &mut keep).map(ControlFlow::Continue).map_err(|refusal| refused(&log.name, &refusal))
        })?;
        for (&partition, contents) in &mut all {
            contents.settle(0, commits.get(&PartitionId { topic, partition }).map(|(map, _)| map));
        }
        Ok(all)
    }
}
