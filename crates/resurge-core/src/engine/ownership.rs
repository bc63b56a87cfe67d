//! Taking partitions over, and starting afresh where a log or its topic has changed.

use std::sync::Arc;
use std::time::Duration;

use super::journal::Journal;
use super::partition::{Partition, Pause, Role};
use super::shares::{Inbox, longest_stand_in};
use super::{Action, Assignment, Commit, Engine, Notice, Ownership, PartitionId, Reading, StopCause};
use crate::plan::{TopicPlan, WAIT_MAX};
use crate::progress::{self, ProgressMap, Standing, Unusable};
use crate::record::Source;
use crate::settings::{Settings, Start};
use crate::spring::HopReader;
use crate::time::Time;
use crate::topics::stranded;

/// What is known of a topic whose partitions the consumer group owns.
pub(super) struct Topic {
    /// No inherited wait is longer, whatever its writer's clock said.
    pub longest_wait: Duration,
    pub partition_count: usize,
    /// What the requests for it carry.
    pub addressee: u64,
    pub is_append_time: bool,
    pub id: u128,
    /// Another id, which the latest description gave.
    rival: Option<u128>,
}

impl Topic {
    pub fn new(plan: &TopicPlan, settings: &Settings) -> Self {
        let stand_in = if settings.is_share() { longest_stand_in(plan) } else { Duration::ZERO };
        Self {
            longest_wait: plan.policy.longest_wait().max(stand_in) + Duration::from_millis(1),
            partition_count: 0,
            addressee: crate::journal::addressee(&plan.name, &settings.group),
            is_append_time: false,
            id: 0,
            rival: None,
        }
    }

    /// Returns whether it has more partitions than were known.
    pub fn describe(&mut self, id: u128, partition_count: usize) -> bool {
        (self.id, self.rival) = (id, None);
        (1..partition_count).contains(&std::mem::replace(&mut self.partition_count, partition_count))
    }

    /// Whether to believe a description. One with another id may be from a broker that lags, so it takes two in a row.
    fn believes(&mut self, id: u128) -> bool {
        let is_believed = id == self.id || self.rival == Some(id);
        self.rival = Some(id).filter(|_| !is_believed);
        is_believed
    }
}

impl Engine {
    /// The group has given us partitions. An [`Action::Assign`] follows.
    pub fn handle_assigned(&mut self, assignments: &[Assignment]) {
        let mut starts = Vec::new();
        for assignment in assignments {
            self.describe_topic(assignment.topic, assignment.topic_id, assignment.partition_count);
            let began = self.began(assignment);
            for &partition in &assignment.partitions {
                let id = PartitionId { topic: assignment.topic, partition };
                // While stopping, the assignment is accepted and never read.
                let start = if self.stopping.is_none() { self.take_over(id, assignment, began) } else { None };
                starts.push((id, start));
            }
        }
        self.shares.iter_mut().for_each(|shares| shares.has_joined = true);
        self.watch.group_error = None;
        self.redivide();
        self.commits.hurry();
        self.actions.push_back(Action::Assign(starts));
    }

    fn describe_topic(&mut self, topic: usize, id: u128, partition_count: usize) {
        let has_journal = self.plan.topics.get(topic).is_some_and(|topic| topic.journal.is_some());
        if self.topics[topic].describe(id, partition_count) && has_journal {
            self.ask_for_topics();
        }
        for tier in self.partitions.iter_mut().filter(|partition| partition.topic == topic) {
            if let Role::Tier(tier) = &mut tier.role {
                tier.reader = HopReader::new(&self.plan, topic, id);
            }
        }
    }

    /// With `start = "latest"`, how many partitions the topic had when the group began. Only those start at their end.
    fn began(&self, assignment: &Assignment) -> u32 {
        let recorded =
            |commit: &Commit| ProgressMap::decode(commit.offset, &commit.metadata, self.now).map(|map| map.began);
        match self.plan.settings.start {
            _ if self.shares.is_some() || self.plan.tier(assignment.topic).is_some() => 0,
            Start::Earliest => 0,
            Start::Latest if assignment.commits.is_empty() => assignment.partition_count as u32,
            Start::Latest => assignment.commits.values().filter_map(|commit| recorded(commit).ok()).max().unwrap_or(0),
        }
    }

    /// Returns the offset to fetch from.
    fn take_over(&mut self, id: PartitionId, assignment: &Assignment, began: u32) -> Option<i64> {
        let commit = assignment.commits.get(&id.partition);
        let map = commit.map(|commit| ProgressMap::decode(commit.offset, &commit.metadata, self.now));
        let sound = map.as_ref().and_then(|map| map.as_ref().ok());
        // It isn't owned, so that no commit of ours wipes out where they are.
        if let Some(message) = sound.and_then(|map| stranded(&self.plan, id, map)) {
            self.stop(StopCause::Journal(message));
            return None;
        }
        let guard = &mut self.guards[self.plan.source_of(id.topic)];
        guard.last_success =
            guard.last_success.max(sound.and_then(|map| map.last_success).map(|time| time.min(self.now)));
        let parked = sound.and_then(|map| map.parked.as_ref()).map_or(0, |parked| parked.count);
        let start = self.inherit(id, assignment, began, commit.zip(map));
        self.partitions.find(id).expect("it was just owned").journal.restore_for(start, parked);
        start
    }

    fn inherit(
        &mut self,
        id: PartitionId,
        assignment: &Assignment,
        began: u32,
        commit: Option<(&Commit, Result<ProgressMap, Unusable>)>,
    ) -> Option<i64> {
        // A hop's wait is its writer's, whatever our own policy is.
        let longest_wait = self.plan.tier(id.topic).map_or(self.topics[id.topic].longest_wait, |_| WAIT_MAX);
        let (now, latest) = (self.now, self.now + longest_wait);
        let partition = self.own(id, assignment.topic_id);
        partition.began = began;
        let Some((commit, map)) = commit else {
            let existed = id.partition.unsigned_abs() < began;
            partition.next_offset = assignment.ends.get(&id.partition).copied().filter(|_| existed);
            partition.is_dirty = true;
            return partition.next_offset;
        };
        let topic = progress::fingerprint(assignment.topic_id);
        let mut notice = None;
        match map {
            Ok(map) if map.topic != topic && map.topic != 0 && topic != 0 => {
                let notice = Notice::Rewound(partition.source.clone(), 0);
                self.notify(notice);
                return None;
            }
            Ok(mut map) => {
                for (history, standing) in map.holes.iter_mut().filter_map(|hole| hole.failed.as_mut()) {
                    history.first_failure = history.first_failure.min(now);
                    if let Standing::Due(due) = standing {
                        *due = (*due).min(latest);
                    }
                }
                partition.inherit(map);
            }
            Err(_) if commit.metadata.is_empty() => {}
            Err(cause) => notice = Some(Notice::MapUnusable(partition.source.clone(), cause)),
        }
        (partition.next_offset, partition.committed) = (Some(commit.offset), Some(commit.offset));
        partition.is_dirty = true;
        notice.into_iter().for_each(|notice| self.notify(notice));
        Some(commit.offset)
    }

    /// Begins a new ownership, and ends any earlier one of that partition.
    fn own(&mut self, id: PartitionId, topic_id: u128) -> &mut Partition {
        self.partitions.by_id.get(&id).copied().into_iter().for_each(|earlier| self.disown(earlier));
        let topic = self.plan.owned_topic(id.topic).expect("the group has a partition of it").clone();
        let source = Arc::new(Source::new(&self.plan.settings.group, topic, topic_id, id.partition));
        let plan = self.plan.topics.get(id.topic).and_then(|topic| topic.journal.clone());
        let journal = Journal::new(plan, self.transactions.is_some(), self.now);
        let tier = self.plan.tier(id.topic).map(|tier| (tier.source, self.tier_role(tier.source)));
        self.actions.extend(journal.plan.is_some().then_some(Action::Read(Reading::Tail, id, None)));
        let partition = self.partitions.insert(|ownership| Partition::new(id, ownership, source, topic_id, journal));
        if self.shares.is_some() {
            partition.role = Role::Inbox(Box::new(Inbox::new(&self.plan, id.topic, &self.topics[id.topic])));
        } else if let Some(tier) = tier {
            (partition.topic, partition.role) = tier;
        }
        (partition.owned_since, partition.has_skips) = (self.now, true);
        partition.is_paused_by_order = self.orders.pauses(&self.plan, id, self.now);
        partition.set_map_length(self.commits.map_length);
        partition
    }

    pub(super) fn disown(&mut self, ownership: Ownership) {
        let partition = self.partitions.remove(ownership);
        let id = partition.id;
        self.transactions.iter_mut().filter(|_| partition.is_in_transaction).for_each(|it| it.spoil());
        self.memory.records -= partition.held;
        self.memory.failures -= partition.failure_cost;
        self.memory.loaded -= partition.journal.loaded;
        self.memory.sharers -= usize::from(partition.journal.is_sharing);
        self.guards[partition.topic].running -= partition.running;
        self.release_suspects(|_| false);
        self.actions.extend((partition.running > 0).then_some(Action::Cancel(partition.ownership)));
        self.actions.extend(partition.journal.plan.is_some().then_some(Action::StopReading(Reading::Tail, id)));
        self.actions.extend(partition.journal.is_sweeping().then_some(Action::StopReading(Reading::Sweep, id)));
    }

    /// The log now ends before our position, so all that we hold of it describes records that are gone.
    ///
    /// It is read again once the topic has been described, which tells a truncation from a new topic.
    pub(super) fn rewind(&mut self, id: PartitionId, offset: i64) {
        let Some(&mut Partition { topic_id, .. }) = self.partitions.find(id) else { return };
        self.restart(id, topic_id, Some(offset), Pause::DESCRIPTION);
    }

    fn restart(&mut self, id: PartitionId, topic_id: u128, offset: Option<i64>, until: Time) {
        let Some(&mut Partition { began, .. }) = self.partitions.find(id) else { return };
        self.own(id, topic_id);
        let partition = self.partitions.find(id).expect("it was just owned");
        (partition.began, partition.next_offset, partition.is_dirty) = (began, offset, true);
        partition.journal.restore_for(offset, 0);
        partition.pause(Pause::until(until), &mut self.actions);
        let notice = Notice::Rewound(partition.source.clone(), offset.unwrap_or(0));
        self.notify(notice);
    }

    /// What Kafka says of a topic now. The driver asks every few seconds, since a new topic of the same name may have
    /// grown past our position unnoticed, and new partitions change our part of `handler.rate`.
    pub fn handle_topic_described(&mut self, topic: usize, topic_id: u128, partition_count: usize) {
        if !self.topics[topic].believes(topic_id) {
            return;
        }
        self.describe_topic(topic, topic_id, partition_count);
        let mut recreated = Vec::new();
        for partition in self.partitions.iter_mut().filter(|it| it.id.topic == topic && it.leaving.is_none()) {
            if partition.topic_id != topic_id && topic_id != 0 && partition.lease().is_none() {
                recreated.push(partition.id);
            } else if let Some(pause) = partition.pause.as_mut().filter(|pause| pause.until == Pause::DESCRIPTION) {
                pause.until = self.now;
            }
        }
        recreated.into_iter().for_each(|id| self.restart(id, topic_id, None, self.now));
        self.redivide();
    }

    pub(super) fn divide_memory(&mut self) {
        let slots = self.partitions.iter().map(|partition| partition.journal.index.slots.capacity()).sum();
        self.memory.divide_among(self.partitions.by_id.len(), slots);
    }

    pub(super) fn redivide(&mut self) {
        self.divide_memory();
        for (index, limiter) in self.limiters.iter_mut().enumerate() {
            let is_limited = |topic: &usize| self.plan.topics.get(*topic).is_some_and(|it| it.rate == Some(index));
            let owned = self.partitions.by_id.keys().map(|id| id.topic).filter(is_limited).count();
            let all =
                (0..self.plan.topics.len()).filter(is_limited).map(|topic| self.topics[topic].partition_count).sum();
            limiter.set_part(owned, all);
        }
    }
}
