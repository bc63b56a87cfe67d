//! A process's members of consumer groups: one for the sources, and one for each group of Spring's tiers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use resurge_core::engine::{Commit, CommitError, Engine, PartitionId};
use resurge_core::plan::Plan;
use resurge_kafka::{self as kafka, Consumer, Fetch, Fetcher, Lookup, Wake};
use tokio::sync::mpsc::UnboundedSender;

use super::Event;

pub(super) struct Groups {
    plan: Arc<Plan>,
    /// In the order of the plan's groups.
    members: Vec<(Consumer, Fetcher)>,
    /// How many groups are yet to answer the commit under way, and what has failed of it.
    unanswered: usize,
    failed: Vec<(PartitionId, CommitError)>,
}

impl Groups {
    pub fn new(config: &kafka::Config, plan: &Arc<Plan>, wake: &Wake) -> Result<Self, kafka::Error> {
        let member = |(group, name): (usize, &String)| {
            let name_of =
                |topic| plan.owned_topic(topic).filter(|_| plan.group_of(topic) == group).cloned().unwrap_or_default();
            let properties =
                if group == 0 { config.consumer() } else { config.tier_consumer(name, plan.groups.len() - 1) };
            let consumer = Consumer::new(&properties, &Vec::from_iter(plan.read_topics().map(name_of)), wake.clone())?;
            let fetcher = consumer.fetcher();
            Ok((consumer, fetcher))
        };
        let members = plan.groups.iter().enumerate().map(member).collect::<Result<_, kafka::Error>>()?;
        Ok(Self { plan: plan.clone(), members, unanswered: 0, failed: Vec::new() })
    }

    pub fn member(&self, group: usize) -> &Consumer {
        &self.members[group].0
    }

    pub fn reader_of(&self, id: PartitionId) -> &Consumer {
        self.member(self.plan.group_of(id.topic))
    }

    pub fn lookups(&self) -> Arc<[Lookup]> {
        self.members.iter().map(|(consumer, _)| consumer.lookup()).collect()
    }

    pub fn join(&mut self, events: &UnboundedSender<Event>) -> Result<(), kafka::Error> {
        self.members.iter_mut().enumerate().try_for_each(|(group, (consumer, _))| {
            let events = events.clone();
            consumer.join(move |event| drop(events.send(Event::Group(group, event))))
        })
    }

    /// Reports one batch of each member, and returns whether there was any.
    #[inline]
    pub fn fetch(&mut self, engine: &mut Engine) -> bool {
        let mut has_fetched = false;
        for (_, fetcher) in &mut self.members {
            has_fetched |= fetcher.poll(|id, log_start, fetch| match fetch {
                Fetch::Records(records) => engine.handle_fetched(id, log_start, records),
                Fetch::End(end) => engine.handle_end_reached(id, log_start, end),
                Fetch::Failed(error) => engine.handle_fetch_failed(id, error.text),
            });
        }
        has_fetched
    }

    /// Sends each group its part of a commit.
    pub fn commit(&mut self, mut commits: Vec<(PartitionId, Commit)>, engine: &mut Engine) {
        let plan = self.plan.clone();
        commits.sort_by_key(|(id, _)| plan.group_of(id.topic));
        let parts = commits.chunk_by(|(one, _), (other, _)| plan.group_of(one.topic) == plan.group_of(other.topic));
        self.unanswered = parts.clone().count();
        for part in parts {
            if let Err(error) = self.reader_of(part[0].0).commit(part) {
                self.take_answer(part.iter().map(|(id, _)| (*id, error.clone())), engine);
            }
        }
    }

    /// One group has answered its part of the commit, which has failed for these partitions.
    pub fn take_answer(&mut self, failed: impl IntoIterator<Item = (PartitionId, CommitError)>, engine: &mut Engine) {
        self.failed.extend(failed);
        self.unanswered -= 1;
        if self.unanswered == 0 {
            engine.handle_commit_ended(&std::mem::take(&mut self.failed));
        }
    }

    /// Leaves all groups at once, and waits for that up to `limit`.
    pub fn close(self, limit: Duration) {
        let start = Instant::now();
        for closed in Vec::from_iter(self.members.into_iter().filter_map(|(consumer, _)| consumer.close())) {
            closed.recv_timeout(limit.saturating_sub(start.elapsed())).ok();
        }
    }
}
