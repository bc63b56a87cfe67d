//! Handing partitions over. A stop is a hand-over of them all.

use std::time::Duration;

use super::partition::{Leaving, Partition, Pause};
use super::{Action, Engine, Notice, PartitionId, StopCause};
use crate::time::Time;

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

impl Engine {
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
