//! Taking partitions over, handing them over, and stopping.

use std::sync::Arc;
use std::time::Duration;

use super::journal::Journal;
use super::partition::{Leaving, Partition, Pause, Role};
use super::shares::{Inbox, longest_stand_in};
use super::{Action, Assignment, Commit, Engine, Notice, Ownership, PartitionId, Reading, StopCause};
use crate::plan::{TopicPlan, WAIT_MAX};
use crate::progress::{self, ProgressMap, Standing, Unusable};
use crate::record::Source;
use crate::settings::{Settings, Start};
use crate::spring::HopReader;
use crate::time::Time;
use crate::topics::stranded;

/// The least time that writes and the final commit get once the last call has ended.
const FLUSH_TIME_MIN: Duration = Duration::from_secs(1);

/// The time kept back from a hand-over's limit for leaving the group.
pub const LEAVE_TIME: Duration = Duration::from_secs(1);

/// How long the client gets to report a loss that a commit has already shown.
const LOSS_REPORT_TIME: Duration = Duration::from_secs(3);

/// A drain ends once nothing has waited for this long, since partitions may be assigned in several steps.
const DRAINED_TIME: Duration = Duration::from_secs(2);

/// A hand-over first lets calls finish, then flushes writes and commits, then lets go.
pub(super) struct HandOver {
    cancel_at: Time,
    /// When to stop waiting for writes and the commit; known once the calls have ended or were cancelled.
    flush_until: Option<Time>,
    /// Whether the group waits for an [`Action::Release`].
    releases: bool,
    is_stop: bool,
    /// Whether its commit has nothing to say but that the partitions are no longer in use.
    is_formality: bool,
}

impl HandOver {
    pub fn next_deadline(&self, now: Time) -> Option<Time> {
        Some(self.flush_until.unwrap_or(self.cancel_at)).filter(|&deadline| deadline > now)
    }
}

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

    fn redivide(&mut self) {
        self.divide_memory();
        for (index, limiter) in self.limiters.iter_mut().enumerate() {
            let is_limited = |topic: &usize| self.plan.topics.get(*topic).is_some_and(|it| it.rate == Some(index));
            let owned = self.partitions.by_id.keys().map(|id| id.topic).filter(is_limited).count();
            let all =
                (0..self.plan.topics.len()).filter(is_limited).map(|topic| self.topics[topic].partition_count).sum();
            limiter.set_part(owned, all);
        }
    }

    /// The group wants these partitions back. An [`Action::Release`] follows once their progress is committed.
    pub fn handle_revoked(&mut self, ids: &[PartitionId]) {
        self.hand_over(ids, Leaving::InOrder, self.plan.hand_over_timeout, true);
    }

    /// We have fallen out of this one of the plan's groups, and all our partitions there may be another's. An
    /// [`Action::Release`] follows.
    pub fn handle_lost(&mut self, group: usize) {
        self.rejoin_at[group] = None;
        self.hand_over(&self.owned_in(group), Leaving::Lost, Duration::ZERO, true);
    }

    fn owned_in(&self, group: usize) -> Vec<PartitionId> {
        self.partitions.by_id.keys().copied().filter(|id| self.plan.group_of(id.topic) == group).collect()
    }

    /// A transaction doesn't say which group has refused it.
    pub(super) fn fence_all(&mut self) {
        (0..self.plan.groups.len()).for_each(|group| self.fence(group));
    }

    /// A commit showed that we are out of the group. The client may rejoin without reporting a loss, and then its
    /// commits would be accepted again, so we drop everything now and make sure that it is assigned anew.
    pub(super) fn fence(&mut self, group: usize) {
        self.rejoin_at[group] = Some(self.now + LOSS_REPORT_TIME);
        self.hand_over(&self.owned_in(group), Leaving::Lost, Duration::ZERO, false);
    }

    /// Stops in order. An [`Action::Stop`] follows, by `shutdown_timeout` or, if calls ran until then, a second later.
    pub fn handle_stop_requested(&mut self) {
        self.stop(StopCause::Requested);
    }

    /// Whether it is stopping, by request or over a failure.
    pub fn is_stopping(&self) -> bool {
        self.stopping.is_some()
    }

    /// Stops without waiting for the running calls, which are cancelled.
    pub fn handle_stop_urged(&mut self) {
        self.stop(StopCause::Requested);
        self.hand_over(&[], Leaving::InOrder, Duration::ZERO, false);
    }

    pub(super) fn stop_if_drained(&mut self) {
        let is_drained = |it: &Partition| {
            it.has_caught_up() && it.ledger.is_empty() && it.journal.index.slots.is_empty() && !it.may_have_retries()
        };
        let owned = self.partitions.slots.len();
        let is_drained = self.plan.settings.drain && owned > 0 && self.partitions.iter().all(is_drained);
        self.drained_at = is_drained.then(|| self.drained_at.unwrap_or(self.now));
        let all = self.topics.iter().map(|topic| topic.partition_count).sum();
        if self.drained_at.is_some_and(|since| self.now >= since + DRAINED_TIME) {
            self.stop(StopCause::Drained(owned, all));
        }
    }

    pub(super) fn stop(&mut self, cause: StopCause) {
        if self.stopping.is_none() {
            self.stopping = Some(cause);
            let leases = self.partitions.iter_mut().filter(|partition| partition.lease().is_some());
            leases.for_each(|lease| lease.leaving = Some(Leaving::InOrder));
            self.hand_over(&self.partitions.ids(), Leaving::InOrder, self.plan.settings.shutdown_timeout, false);
        }
    }

    pub(super) fn hand_over(&mut self, ids: &[PartitionId], leaving: Leaving, timeout: Duration, releases: bool) {
        for &id in ids {
            let Some(partition) = self.partitions.find(id) else { continue };
            partition.pause(Pause::until(self.now), &mut self.actions);
            partition.is_dirty |= partition.has_stray_commit;
            if partition.leaving != Some(Leaving::Lost) {
                partition.leaving = Some(leaving);
            }
            partition.journal.has_work = true;
            let spoils = leaving == Leaving::Lost && partition.is_in_transaction;
            self.transactions.iter_mut().filter(|_| spoils).for_each(|transactions| transactions.spoil());
        }
        self.release_suspects(|partition| partition.leaving.is_some());
        let earlier = self.hand_over.take();
        let stop_flush = earlier.as_ref().filter(|it| it.is_stop).and_then(|it| it.flush_until);
        self.hand_over = Some(HandOver {
            cancel_at: earlier.as_ref().map_or(self.now + timeout, |it| it.cancel_at.min(self.now + timeout)),
            // Nothing that comes after a stop may put its end off, but a rebalance may not be able to wait for it.
            flush_until: stop_flush.map(|until| until.min(self.now + timeout.max(FLUSH_TIME_MIN))),
            is_stop: self.stopping.is_some(),
            is_formality: earlier.as_ref().is_some_and(|it| it.is_stop && it.is_formality),
            releases: releases || earlier.is_some_and(|earlier| earlier.releases),
        });
    }

    pub(super) fn drive_hand_over(&mut self) {
        for (group, rejoin_at) in self.rejoin_at.iter_mut().enumerate() {
            self.actions.extend(rejoin_at.take_if(|at| *at <= self.now).map(|_| Action::Rejoin(group)));
        }
        let Some(hand_over) = &mut self.hand_over else { return };
        let leaving = || self.partitions.iter().filter(|partition| partition.leaving.is_some());
        let is_running = leaving().any(|partition| partition.running > 0);
        let is_writing = |it: &Partition| it.is_writing() || (it.journal.is_behind() && !it.journal.is_failing());
        let is_settling = hand_over.is_stop && self.shares.as_ref().is_some_and(|shares| shares.is_settling());
        let is_busy =
            is_running || is_settling || leaving().any(|it| it.leaving == Some(Leaving::InOrder) && is_writing(it));
        if hand_over.flush_until.is_none() && (!is_running || self.now >= hand_over.cancel_at) {
            hand_over.is_formality =
                !(is_busy || self.commits.is_in_flight() || leaving().any(Partition::needs_commit));
            let limit = if hand_over.is_formality { self.now } else { hand_over.cancel_at.minus(LEAVE_TIME) };
            hand_over.flush_until = Some(limit.max(self.now + FLUSH_TIME_MIN));
            let running = leaving().filter(|partition| partition.running > 0);
            self.actions.extend(running.map(|partition| Action::Cancel(partition.ownership)));
        }
        let Some(flush_until) = hand_over.flush_until else { return };

        let mut is_dirty = false;
        for partition in self.partitions.iter_mut().filter(|partition| partition.leaving == Some(Leaving::InOrder)) {
            partition.is_dirty |= partition.running == 0 && std::mem::take(&mut partition.is_in_use);
            is_dirty |= partition.needs_commit();
        }
        let is_late = self.now >= flush_until;
        if !is_late && (is_busy || is_dirty) {
            if !is_busy {
                self.commits.hurry();
            }
            return;
        }
        // The broker would accept a commit that arrives after the next owner's, so ours must have ended first.
        // A member that stops just leaves, after which the broker refuses its commits.
        if self.commits.is_in_flight() && !(is_late && self.stopping.is_some()) {
            return;
        }
        // One that is left open would hold up its readers until it timed out.
        if !is_late && self.stopping.is_some() && self.transactions.as_ref().is_some_and(|it| it.is_aborting()) {
            return;
        }
        self.let_go();
    }

    fn let_go(&mut self) {
        let is_formality = self.hand_over.as_ref().is_some_and(|hand_over| hand_over.is_formality);
        let is_unsettled = |it: &Partition| {
            let is_dirty = it.journal.is_restored() && (it.is_dirty || self.commits.is_in_flight());
            it.journal.is_behind()
                || it.is_writing()
                || (is_dirty && (!is_formality || it.leaving == Some(Leaving::Lost)))
        };
        let leaving = self.partitions.iter().filter(|partition| partition.leaving.is_some());
        let leaving: Vec<_> = leaving.map(|it| (it.ownership, is_unsettled(it).then(|| it.source.clone()))).collect();
        for (ownership, unsettled) in leaving {
            unsettled.into_iter().for_each(|source| self.notify(Notice::Uncommitted(source)));
            self.disown(ownership);
        }
        let unparked = self.shares.iter().filter(|_| self.stopping.is_some()).flat_map(|it| it.outbox.sources());
        unparked.collect::<Vec<_>>().into_iter().for_each(|source| self.notify(Notice::Uncommitted(source)));
        self.redivide();
        if self.hand_over.take().is_some_and(|hand_over| hand_over.releases) {
            self.actions.push_back(Action::Release);
        }
        self.actions.extend(self.stopping.clone().map(Action::Stop));
    }
}
