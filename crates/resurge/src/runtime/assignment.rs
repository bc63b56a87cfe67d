//! Looks up, on threads of their own, what the engine needs to know about its partitions.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use resurge_core::engine::{Assignment, PartitionId};
use resurge_core::plan::Plan;
use resurge_core::settings::Start;
use resurge_core::share::ShareFacts;
use resurge_core::topics::TopicFacts;
use resurge_kafka::{Error, ErrorKind, Lookup};
use tokio::sync::mpsc::UnboundedSender;

use super::Event;

const RETRY_DELAY: Duration = Duration::from_millis(500);
const DESCRIBE_INTERVAL: Duration = Duration::from_secs(2);
const ROUNDS_PER_RETENTION: u64 = 30;

/// A topic that is unknown for this many tries was deleted, and isn't just missing from one broker's view.
const UNKNOWN_TOPIC_TRIES: usize = 10;

#[derive(Clone)]
pub(super) struct Surveyor {
    /// By group.
    lookups: Arc<[Lookup]>,
    plan: Arc<Plan>,
    /// By source and tier, the latest facts of the topic whose partitions are owned.
    owned: Arc<Mutex<Vec<TopicFacts>>>,
    events: UnboundedSender<Event>,
}

impl Surveyor {
    pub fn new(
        lookups: Arc<[Lookup]>,
        plan: Arc<Plan>,
        owned: Vec<TopicFacts>,
        events: UnboundedSender<Event>,
    ) -> Self {
        let surveyor = Self { lookups, plan, owned: Arc::new(Mutex::new(owned)), events };
        let watcher = surveyor.clone();
        thread::spawn(move || watcher.watch_topics());
        surveyor
    }

    fn watch_topics(&self) {
        for round in (1..).take_while(|_| !self.events.is_closed()) {
            let are_reached = (0..self.plan.topics.len()).fold(true, |all, topic| self.describe(topic, round) & all);
            // Each further question would only wait for its timeout.
            if are_reached && self.plan.settings.is_share() {
                self.describe_share_group();
            } else if are_reached {
                self.describe_tiers();
                let ends = self.lookups.iter().filter_map(|lookup| lookup.ends(&lookup.assigned()).ok());
                self.events.send(Event::EndsDescribed(ends.flatten().collect())).ok();
            }
            thread::sleep(DESCRIBE_INTERVAL);
        }
    }

    /// Returns whether the brokers have answered.
    fn describe(&self, topic: usize, round: u64) -> bool {
        let (name, start) = (&self.plan.topics[topic].name, Instant::now());
        let source = self.lookups[0].describe(name);
        let send = |event| drop(self.events.send(event));
        send(Event::Reached(topic, start.elapsed(), source.as_ref().map(drop).map_err(Error::to_string)));
        let Ok(source) = source else { return false };
        if round.is_multiple_of(ROUNDS_PER_RETENTION)
            && let Ok(config) = self.lookups[0].topic_config(name)
        {
            send(Event::RetentionDescribed(topic, TopicFacts { config, ..TopicFacts::default() }.retention()));
        }
        if !self.plan.settings.is_share() {
            send(Event::Described(topic, source));
            return true;
        }
        send(Event::SourceDescribed(topic, source.id));
        if let Some(Ok(facts)) = self.plan.owned_topic(topic).map(|name| self.lookups[0].describe(name)) {
            send(Event::Described(topic, facts));
        }
        true
    }

    fn describe_tiers(&self) {
        for (topic, tier) in (self.plan.topics.len()..).zip(&self.plan.tiers) {
            self.lookups[0]
                .describe(&tier.name)
                .into_iter()
                .for_each(|facts| drop(self.events.send(Event::Described(topic, facts))));
        }
    }

    fn describe_share_group(&self) {
        if let Some(facts) =
            self.lookups[0].group_config(&self.plan.settings.group).ok().as_ref().and_then(ShareFacts::read)
        {
            self.events.send(Event::ShareDescribed(facts)).ok();
        }
    }

    /// Sends [`Event::Inquired`] for a source.
    pub fn inquire(&self, topic: usize) {
        let Self { lookups, plan, events, .. } = self.clone();
        thread::spawn(move || {
            let commits = lookups[0].describe(&plan.topics[topic].name).and_then(|facts| {
                let all = (0..facts.partitions as i32).map(|partition| PartitionId { topic, partition });
                Ok(lookups[0].commits(&Vec::from_iter(all))?.into_values().collect())
            });
            events.send(Event::Inquired(topic, commits.ok())).ok();
        });
    }

    /// Sends [`Event::Assignments`] for these partitions, trying for as long as the driver runs.
    pub fn survey(&self, partitions: &[PartitionId]) {
        let mut by_topic = BTreeMap::<usize, Vec<PartitionId>>::new();
        partitions.iter().for_each(|&id| by_topic.entry(id.topic).or_default().push(id));
        let surveyor = self.clone();
        thread::spawn(move || {
            for tries in (1..).take_while(|_| !surveyor.events.is_closed()) {
                let may_be_gone = tries >= UNKNOWN_TOPIC_TRIES;
                match by_topic.iter().map(|(&topic, ids)| surveyor.assignment(topic, ids, may_be_gone)).collect() {
                    Ok(assignments) => return drop(surveyor.events.send(Event::Assignments(assignments))),
                    Err(error) => {
                        tracing::warn!(%error, "can't read where the assigned partitions stand; trying again")
                    }
                }
                thread::sleep(RETRY_DELAY);
            }
        });
    }

    fn assignment(&self, topic: usize, ids: &[PartitionId], may_be_gone: bool) -> Result<Assignment, Error> {
        let lookup = &self.lookups[self.plan.group_of(topic)];
        let described = lookup.describe(self.plan.owned_topic(topic).expect("a partition of it is assigned"));
        let mut owned = self.owned.lock().unwrap_or_else(PoisonError::into_inner);
        let is_gone = match described {
            Ok(facts) => {
                owned[topic] = facts;
                false
            }
            Err(error) if error.kind == ErrorKind::UnknownTopic && may_be_gone => true,
            Err(error) => return Err(error),
        };
        let partitions: Vec<_> = ids.iter().map(|id| id.partition).collect();
        let partition_count =
            partitions.iter().map(|&number| number as usize + 1).fold(owned[topic].partitions, usize::max);
        let mut assignment =
            Assignment { topic, topic_id: owned[topic].id, partition_count, partitions, ..Assignment::default() };
        if is_gone {
            return Ok(assignment);
        }
        if self.plan.settings.start == Start::Earliest {
            assignment.commits = by_number(lookup.commits(ids)?);
            return Ok(assignment);
        }
        let all: Vec<_> = (0..partition_count as i32).map(|partition| PartitionId { topic, partition }).collect();
        let commits = lookup.commits(&all)?;
        let uncommitted: Vec<_> = ids.iter().copied().filter(|id| !commits.contains_key(id)).collect();
        (assignment.ends, assignment.commits) = (by_number(lookup.ends(&uncommitted)?), by_number(commits));
        Ok(assignment)
    }
}

fn by_number<T>(by_id: BTreeMap<PartitionId, T>) -> BTreeMap<i32, T> {
    by_id.into_iter().map(|(id, value)| (id.partition, value)).collect()
}
