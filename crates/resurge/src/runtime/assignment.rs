//! Looks up, on threads of their own, what the engine needs to know about its partitions.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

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

/// A topic that is unknown for this many tries was deleted, and isn't just missing from one broker's view.
const UNKNOWN_TOPIC_TRIES: usize = 10;

#[derive(Clone)]
pub(super) struct Surveyor {
    lookup: Lookup,
    plan: Arc<Plan>,
    /// By source, the latest facts of the topic whose partitions are owned.
    owned: Arc<Mutex<Vec<TopicFacts>>>,
    events: UnboundedSender<Event>,
}

impl Surveyor {
    pub fn new(lookup: Lookup, plan: Arc<Plan>, owned: Vec<TopicFacts>, events: UnboundedSender<Event>) -> Self {
        let surveyor = Self { lookup, plan, owned: Arc::new(Mutex::new(owned)), events };
        let watcher = surveyor.clone();
        thread::spawn(move || watcher.watch_topics());
        surveyor
    }

    fn watch_topics(&self) {
        while !self.events.is_closed() {
            for topic in 0..self.plan.topics.len() {
                if let Some(Ok(facts)) = self.plan.owned_topic(topic).map(|name| self.lookup.describe(name)) {
                    self.events.send(Event::Described(topic, facts)).ok();
                }
            }
            if self.plan.settings.is_share() {
                self.describe_share_group();
            }
            thread::sleep(DESCRIBE_INTERVAL);
        }
    }

    fn describe_share_group(&self) {
        for (topic, plan) in self.plan.topics.iter().enumerate() {
            if let Ok(facts) = self.lookup.describe(&plan.name) {
                self.events.send(Event::SourceDescribed(topic, facts.id)).ok();
            }
        }
        if let Some(facts) =
            self.lookup.group_config(&self.plan.settings.group).ok().as_ref().and_then(ShareFacts::read)
        {
            self.events.send(Event::ShareDescribed(facts)).ok();
        }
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
        let described = self.lookup.describe(self.plan.owned_topic(topic).expect("a partition of it is assigned"));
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
            assignment.commits = by_number(self.lookup.commits(ids)?);
            return Ok(assignment);
        }
        let all: Vec<_> = (0..partition_count as i32).map(|partition| PartitionId { topic, partition }).collect();
        let commits = self.lookup.commits(&all)?;
        let uncommitted: Vec<_> = ids.iter().copied().filter(|id| !commits.contains_key(id)).collect();
        (assignment.ends, assignment.commits) = (by_number(self.lookup.ends(&uncommitted)?), by_number(commits));
        Ok(assignment)
    }
}

fn by_number<T>(by_id: BTreeMap<PartitionId, T>) -> BTreeMap<i32, T> {
    by_id.into_iter().map(|(id, value)| (id.partition, value)).collect()
}
