//! Starting calls, and taking their outcomes.

use super::entry::{Link, Phase};
use super::partition::{Admission, Leaving};
use super::{Call, CallId, Engine, Notice, Ownership, Recovered};
use crate::policy::Suspicion;
use crate::progress::Standing;
use crate::time::Time;
use crate::verdict::{Failure, Outcome, Verdict};

pub(super) enum Turn {
    /// This record is to be called, and whether others may join it in a batch.
    Call(CallId, bool),
    /// A record was dealt with without a call, and the partition may have more.
    Again,
    /// The partition has nothing to start.
    Idle,
    /// The partition waits for its rate limit or its guard.
    Blocked,
}

impl Engine {
    /// The next call to start. There is none while an action waits, so that a record's end is told before its
    /// follower begins.
    #[inline(always)]
    pub fn poll_call(&mut self) -> Option<Call> {
        // The call is put together only here, where it can be written straight to the driver's queue.
        let (id, takes_others) = self.next_call()?;
        let topic = self.start(id);
        let rest = if takes_others { self.fill_batch(id, topic) } else { Vec::new() };
        let partition = self.partitions.expect(id.ownership);
        let delivery = partition.delivery(id.entry, partition.ledger[id.entry].attempts() + 1);
        Some(Call { id, topic, delivery, rest })
    }

    /// The record to call next, and whether others may join it in a batch.
    #[inline]
    fn next_call(&mut self) -> Option<(CallId, bool)> {
        while self.actions.is_empty() {
            let is_held = self.holds_calls();
            if self.isolation.is_active()
                && !is_held
                && let Some(id) = self.poll_isolation()
            {
                return Some((id, false));
            }
            let has_room = self.running + self.isolation.waiting() < self.plan.settings.concurrency && !is_held;
            let Some(ownership) = self.runnable.pop_front_if(|_| has_room && !self.isolation.excludes_others()) else {
                // Last, so that what a whole turn has changed is written together.
                if self.drive_guards() | self.drive_journals() | self.drive_shares() {
                    continue;
                }
                break;
            };
            match self.take_turn(ownership) {
                Turn::Call(id, takes_others) => {
                    self.runnable.push_back(ownership);
                    return Some((id, takes_others));
                }
                Turn::Again => self.runnable.push_front(ownership),
                Turn::Idle => self.rest(ownership),
                Turn::Blocked => {}
            }
        }
        None
    }

    #[inline]
    fn take_turn(&mut self, ownership: Ownership) -> Turn {
        let Some(partition) = self.partitions.owned(ownership) else { return Turn::Idle };
        if !partition.is_confirmed || partition.leaving.is_some() || partition.is_paused_by_order {
            return Turn::Idle;
        }
        let topic = partition.topic;
        if partition.lease().is_some_and(|lease| !lease.takes_calls(&self.guards[topic])) {
            return Turn::Idle;
        }
        let index = if self.guards[topic].admits(self.isolation.waiting()) {
            partition.next_ready(&Admission::new(&self.plan.settings, &self.key_hasher, self.now), &mut self.memory)
        } else if self.wants_probe(topic) {
            self.pick_probe(ownership)
        } else {
            self.guards[topic].blocked.push(ownership);
            return Turn::Blocked;
        };
        let Some(index) = index else { return Turn::Idle };
        let id = CallId { ownership, entry: index };
        let partition = self.partitions.expect(ownership);
        if self.orders.skip_of(partition, index).is_some() {
            self.skip(id);
            return Turn::Again;
        }
        let standing = partition.ledger[index].standing();
        if standing.is_some() && self.shares.is_some() && self.divert(id) {
            return Turn::Again;
        }
        // An inherited standing takes effect here, once the record heads its lane.
        match standing {
            Some(Standing::Due(due)) if due > self.now => _ = self.wait(id, due),
            Some(Standing::GivenUp { reason, rule }) => self.reach_cap(id, reason, rule),
            Some(Standing::Named { is_alone: false }) => self.suspect(id, Time::EPOCH),
            Some(Standing::Named { is_alone: true }) => {
                let failure = Failure::new("ProcessDied", "the process died while this was its only call");
                self.fail(id, failure.verdict(Verdict::Unavailable).death(), true);
            }
            _ => return self.call(id, topic),
        }
        Turn::Again
    }

    #[inline(always)]
    fn call(&mut self, id: CallId, topic: usize) -> Turn {
        let partition = self.partitions.expect(id.ownership);
        if let Some(limiter) = self.plan.topics[topic].rate.map(|index| &mut self.limiters[index]) {
            if !limiter.allows(self.now) {
                partition.ready.push_front(id.entry);
                limiter.block(id.ownership);
                return Turn::Blocked;
            }
            limiter.take(self.now);
        }
        let guard = &mut self.guards[topic];
        let is_probe = guard.is_probing();
        let trouble = partition.ledger[id.entry].trouble.as_ref();
        if is_probe {
            guard.probe(trouble.is_none_or(|it| it.history.is_blank()), self.now + self.plan.settings.outage.probe);
        }
        if partition.is_wary() || trouble.is_some_and(|trouble| trouble.history.suspicion.is_suspect) {
            self.isolate(id);
            return Turn::Again;
        }
        Turn::Call(id, self.plan.topics[topic].batch > 1 && !is_probe)
    }

    /// Counts a record as running, and returns its topic.
    #[inline(always)]
    fn start(&mut self, id: CallId) -> usize {
        let partition = self.partitions.expect(id.ownership);
        let topic = partition.topic;
        partition.enter(id.entry, Phase::Running, self.now);
        partition.running += 1;
        partition.lease_mut().into_iter().for_each(|lease| lease.called_at = self.now);
        self.guards[topic].running += 1;
        self.running += 1;
        topic
    }

    /// The partition has nothing to start. If that is for want of room, the records that wait in place are parked.
    #[inline]
    fn rest(&mut self, ownership: Ownership) {
        let Some(partition) = self.partitions.owned(ownership) else { return };
        partition.is_scheduled = false;
        partition.is_short = !partition.backlog.is_empty() || partition.pause.is_some_and(|pause| pause.refused > 0);
        if partition.is_short {
            if partition.has_waits_in_place && partition.can_park() && !self.guards[partition.topic].is_open() {
                partition.park_waits(Time::EPOCH);
                (partition.has_waits_in_place, partition.has_long_waits) = (false, false);
            }
            partition.journal.has_work |= partition.journal.has_unsent();
        }
    }

    /// Takes the one outcome that each call has.
    #[inline(always)]
    pub fn handle_call_ended(&mut self, id: CallId, outcome: Outcome) {
        self.running -= 1;
        let rest = if self.batches.is_empty() { None } else { self.batches.remove(&id) };
        let Some(partition) = self.partitions.owned(id.ownership) else {
            self.end_isolated(id);
            return;
        };
        partition.running -= 1;
        self.watch.latency.add(self.now.since_micros(partition.ledger[id.entry].since));
        let guard = &mut self.guards[partition.topic];
        (guard.running, guard.active_at) = (guard.running - 1, self.now);
        let is_lost = partition.leaving == Some(Leaving::Lost);
        let is_named = matches!(partition.ledger[id.entry].standing(), Some(Standing::Named { .. }));
        let was_alone = is_named && self.end_isolated(id);
        match (rest, outcome) {
            _ if is_lost => {}
            // The usual case is kept apart, since `end_call` is too large to be inlined.
            (None, Outcome::Handled(outputs)) if outputs.is_empty() => {
                self.succeed(id);
                self.finish_handled(id);
            }
            (None, outcome) => self.end_call(id, outcome, was_alone),
            (Some(rest), outcome) => self.end_batch(id, &rest, outcome),
        }
    }

    /// Acts on how one record's call went.
    pub(super) fn end_call(&mut self, id: CallId, outcome: Outcome, was_alone: bool) {
        let outcome = if self.shares.is_some() { self.end_leased_call(id, outcome) } else { outcome };
        match outcome.checked() {
            Outcome::Handled(outputs) => {
                self.succeed(id);
                if outputs.is_empty() { self.finish_handled(id) } else { self.emit(id, &outputs) }
            }
            Outcome::Failed(failure) => self.fail(id, *failure, was_alone),
            each @ Outcome::Each(_) => each.for_each(1).for_each(|outcome| self.end_call(id, outcome, was_alone)),
            Outcome::Cancelled => self.make_ready(id),
        }
    }

    #[inline]
    pub(super) fn succeed(&mut self, id: CallId) {
        self.counters.calls[Verdict::Ok as usize] += 1;
        let partition = self.partitions.expect(id.ownership);
        let (topic, entry) = (partition.topic, &mut partition.ledger[id.entry]);
        entry.trouble.iter_mut().for_each(|trouble| trouble.history.suspicion = Suspicion::NONE);
        if self.guards[topic].succeed(entry.since, self.now) {
            self.end_spell(topic);
        }
    }

    pub(super) fn make_ready(&mut self, id: CallId) {
        self.partitions.expect(id.ownership).make_ready(id.entry, self.now, &mut self.runnable);
    }

    #[inline]
    pub(super) fn finish_handled(&mut self, id: CallId) {
        self.counters.handled += 1;
        let partition = self.partitions.expect(id.ownership);
        if let Some(trouble) = partition.ledger[id.entry].trouble.as_ref().filter(|it| !it.history.is_blank()) {
            let delivery = partition.delivery(id.entry, trouble.history.attempts + 1);
            let after = self.now.since(trouble.history.first_failure);
            self.notify(Notice::Recovered(Recovered { delivery, after }));
        }
        self.finish(id);
    }

    #[inline]
    pub(super) fn finish(&mut self, id: CallId) {
        if self.shares.is_some() {
            self.acknowledge_ended(id);
        }
        let partition = self.partitions.expect(id.ownership);
        if let Link::Follower(_) = partition.ledger[id.entry].link {
            self.pace.note_step(partition.followers, self.now);
        }
        partition.finish(id.entry, &mut self.memory);
        partition.watch.has_moved = true;
        partition.schedule(&mut self.runnable);
        partition.resume_if_due(self.now, &self.memory, &mut self.actions);
    }
}
