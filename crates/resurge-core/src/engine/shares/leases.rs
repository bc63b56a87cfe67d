//! Records under the broker's lock: each is acknowledged once it has ended, or has been parked, or is released.

use std::collections::BTreeMap;
use std::time::Duration;

use super::requests::StandIn;
use super::{Ack, Acquired, Poller, shares};
use crate::engine::entry::{Entry, Phase, Trouble};
use crate::engine::guard::Guard;
use crate::engine::journal::Journal;
use crate::engine::partition::{Leaving, Partition, Role};
use crate::engine::{Action, CallId, Engine, Notice, Ownership, WriteId, memory};
use crate::policy::History;
use crate::progress::Standing;
use crate::time::Time;
use crate::verdict::{Failure, Outcome, Reason};

/// How long a slow or failing record may keep its poller from the next batch, while there is room for more calls.
pub(super) const PATIENCE: Duration = Duration::from_millis(200);

/// How long pollers take to leave the group. Until then they would acquire what a process that stops releases.
const LEAVING_TIME: Duration = Duration::from_millis(300);

/// The records of one partition and one delivery count that one poll has acquired.
pub(in crate::engine) struct Lease {
    pub(super) poller: usize,
    pub delivery_count: u16,
    /// Whether its topic has a retry topic. If not, the broker does the retrying.
    parks: bool,
    /// Whether a record that isn't finished now has no other delivery to come, and nowhere to wait.
    pub is_last_chance: bool,
    /// The calls that earlier deliveries stand for.
    attempts: u32,
    pub(super) acquired_at: Time,
    /// When its latest call began.
    pub called_at: Time,
    /// From then on no call starts, and what isn't running is parked or released.
    closes_at: Time,
    /// With no retry topic, when the calls that still run are cancelled.
    lapses_at: Option<Time>,
    is_closed: bool,
    has_lapsed: bool,
    /// Whether a record may have come to rest since it was last looked through.
    is_stirred: bool,
    /// The entries that need no acknowledgement any more: those with a stand-in, and those that were released.
    pub(super) settled: BTreeMap<u32, Option<StandIn>>,
}

impl Lease {
    /// Released records are kept to probe with, since a poll for others would use up the same records' deliveries.
    #[inline]
    pub fn takes_calls(&self, guard: &Guard) -> bool {
        !self.is_closed || (!self.parks && guard.is_probing())
    }

    #[inline]
    pub fn trouble(&self) -> Option<Box<Trouble>> {
        let used = self.attempts.min(u8::MAX.into()) as u8;
        let history = History { attempts: self.attempts, immediates: used.min(15), backoffs: used, ..History::BLANK };
        (self.attempts > 0).then(|| Trouble::new((history, Standing::Due(Time::EPOCH))))
    }

    pub fn has_released(&self, entry: u32) -> bool {
        matches!(self.settled.get(&entry), Some(None))
    }

    pub(super) fn deadlines(&self) -> impl Iterator<Item = Time> {
        let open = [self.closes_at, self.called_at + PATIENCE].into_iter().filter(|_| !self.is_closed);
        open.chain(self.lapses_at.filter(|_| !self.has_lapsed))
    }
}

impl Partition {
    #[inline]
    pub fn lease(&self) -> Option<&Lease> {
        if let Role::Lease(lease) = &self.role { Some(lease) } else { None }
    }

    #[inline]
    pub fn lease_mut(&mut self) -> Option<&mut Lease> {
        if let Role::Lease(lease) = &mut self.role { Some(lease) } else { None }
    }

    /// A call or a write has ended, and its record may not have.
    pub fn stir(&mut self) {
        self.lease_mut().into_iter().for_each(|lease| lease.is_stirred = true);
    }

    /// Whether [`Engine::divert`] may have something else than a call in store for this entry.
    pub fn may_divert(&self, index: u32) -> bool {
        let entry = &self.ledger[index];
        match &self.role {
            Role::Source | Role::Tier(_) => false,
            Role::Inbox(_) => self.is_stand_in(entry.record.offset),
            Role::Lease(lease) => {
                !lease.parks && !lease.is_last_chance && entry.trouble.as_ref().is_some_and(|it| it.failures.is_some())
            }
        }
    }
}

impl Engine {
    /// Takes the one batch that a poller was asked for.
    pub fn handle_acquired(&mut self, poller: usize, batch: impl IntoIterator<Item = Acquired>) {
        let shares = shares!(self);
        (shares.pollers[poller].is_polling, shares.poll_error) = (false, None);
        for Acquired { partition: id, delivery_count, records, unreadable } in batch {
            let shares = shares!(self);
            let source = shares.source(&self.plan, id);
            let Poller { unsettled, subscribed, .. } = &mut shares.pollers[poller];
            *unsettled += records.len() + unreadable.len();
            // An order to leave that has crossed this batch is not carried out.
            if !subscribed.contains(&id.topic) {
                subscribed.push(id.topic);
            }
            for (offset, error) in unreadable {
                shares!(self).acknowledge(poller, (id, offset), Ack::Release, self.now);
                self.notify(Notice::Unreadable(source.clone(), offset, error));
            }
            if records.is_empty() {
                continue;
            }
            let lease = self.lease(poller, id.topic, delivery_count);
            if delivery_count > 1 {
                shares!(self).redelivered += records.len() as u64;
                let notice = Notice::Redelivered(source.clone(), records.len(), delivery_count);
                lease.parks.then(|| self.notify(notice));
            }
            let partition = self.partitions.insert(|ownership| {
                let mut partition = Partition::new(id, ownership, source, 0, Journal::new(None, false, self.now));
                partition.role = Role::Lease(Box::new(lease));
                partition
            });
            partition.held = records.iter().map(|record| memory::cost(&record.payload)).sum();
            (partition.backlog, partition.map_bits) = (records.into(), usize::MAX);
            (partition.is_confirmed, partition.is_in_use, partition.owned_since) = (true, false, self.now);
            partition.leaving = self.stopping.is_some().then_some(Leaving::InOrder);
            partition.schedule(&mut self.runnable);
            self.memory.records += partition.held;
        }
        // Before any call, so that redelivered records hold the calls back.
        self.drive_leases();
    }

    fn lease(&mut self, poller: usize, topic: usize, delivery_count: u16) -> Lease {
        let (shares, plan) = (shares!(self), &self.plan.topics[topic]);
        let (facts, parks) = (shares.facts.expect("nothing is polled before"), plan.journal.is_some());
        shares.lease_count += 1;
        shares.topics[topic].intake.acquired_at = self.now;
        let attempts_max = plan.policy.ladders().map(|ladder| ladder.attempts).min().unwrap_or(1);
        let open_for = match parks {
            // It may be what killed its last holder, and only the retry topic can find that out.
            true if delivery_count > 1 => Duration::ZERO,
            true => facts.lock / 2,
            false => facts.time_to_release(),
        };
        Lease {
            poller,
            delivery_count,
            parks,
            is_last_chance: !parks && delivery_count >= facts.delivery_limit,
            attempts: if parks { 0 } else { u32::from(delivery_count).min(attempts_max).saturating_sub(1) },
            acquired_at: self.now,
            called_at: self.now,
            closes_at: self.now + open_for,
            lapses_at: (!parks).then(|| self.now + facts.lock * 9 / 10),
            is_closed: false,
            has_lapsed: false,
            is_stirred: false,
            settled: BTreeMap::new(),
        }
    }

    /// A record has ended.
    #[inline]
    pub(in crate::engine) fn acknowledge_ended(&mut self, id: CallId) {
        let Partition { role: Role::Lease(lease), ledger, id: partition, .. } = self.partitions.expect(id.ownership)
        else {
            return;
        };
        let Entry { record, trouble, .. } = &ledger[id.entry];
        let ack = if trouble.as_ref().is_some_and(|it| it.given_up.is_some()) { Ack::Reject } else { Ack::Accept };
        let position = (*partition, record.offset);
        let poller = match if lease.settled.is_empty() { None } else { lease.settled.remove(&id.entry) } {
            None => Some(lease.poller),
            Some(stand_in) => stand_in.and_then(|stand_in| self.withdraw(stand_in)),
        };
        if let Some(poller) = poller {
            shares!(self).acknowledge(poller, position, ack, self.now);
        }
    }

    /// A call that was cancelled for its lock has timed out.
    pub(in crate::engine) fn end_leased_call(&mut self, id: CallId, outcome: Outcome) -> Outcome {
        let partition = self.partitions.expect(id.ownership);
        partition.stir();
        match outcome {
            Outcome::Cancelled if partition.lease().is_some_and(|lease| lease.has_lapsed) => {
                Failure::timeout(self.now.since(partition.ledger[id.entry].since)).into()
            }
            other => other,
        }
    }

    /// Deals with a record that is about to be called, if it isn't to be. Returns whether it did.
    pub(in crate::engine) fn divert(&mut self, id: CallId) -> bool {
        let partition = self.partitions.expect(id.ownership);
        if !partition.may_divert(id.entry) {
            return false;
        }
        if partition.lease().is_none() {
            partition.promote_stand_in(id.entry, self.now);
            return false;
        }
        let is_over = !self.guards[partition.id.topic].is_probing()
            && matches!(partition.ledger[id.entry].standing(), Some(Standing::Due(due)) if due <= self.now);
        if is_over {
            self.release(id);
            self.partitions.expect(id.ownership).forget(id.entry, &mut self.memory);
        }
        is_over
    }

    fn release(&mut self, id: CallId) {
        let Partition { role: Role::Lease(lease), ledger, id: partition, .. } = self.partitions.expect(id.ownership)
        else {
            return;
        };
        if lease.settled.insert(id.entry, None).is_none() {
            shares!(self).acknowledge(
                lease.poller,
                (*partition, ledger[id.entry].record.offset),
                Ack::Release,
                self.now,
            );
        }
    }

    /// Closes the leases that are due to, and ends those that are empty. Returns whether it looked through any.
    pub(super) fn drive_leases(&mut self) -> bool {
        let (mut has_moved, has_room) = (false, self.running < self.plan.settings.concurrency);
        for slot in 0..self.partitions.slots.capacity() {
            let Some(partition) = self.partitions.slots.get_mut(slot) else { continue };
            let (ownership, guard, is_writing) =
                (partition.ownership, &self.guards[partition.id.topic], partition.is_writing());
            let Partition { role: Role::Lease(lease), backlog, ready, running, leaving, ledger, .. } = partition else {
                continue;
            };
            let is_at_rest = *running == 0 && !is_writing;
            let holds_up = backlog.is_empty()
                && ready.is_empty()
                && (is_at_rest || (has_room && self.now >= lease.called_at + PATIENCE))
                && !guard.is_probing();
            if leaving.is_some() || (guard.is_paused_by_order && lease.parks) {
                lease.closes_at = lease.closes_at.min(if lease.parks { self.now } else { self.now + LEAVING_TIME });
            }
            if !lease.is_closed && (self.now >= lease.closes_at || (lease.parks && holds_up)) {
                (lease.is_closed, lease.is_stirred) = (true, true);
            }
            if !lease.has_lapsed && lease.lapses_at.is_some_and(|at| self.now >= at) {
                (lease.has_lapsed, lease.is_stirred) = (true, true);
                self.actions.extend((*running > 0).then_some(Action::Cancel(ownership)));
                self.warn_of_last_delivery(ownership);
                has_moved = true;
                continue;
            }
            let has_kept = !lease.parks && !lease.settled.is_empty() && *running == 0 && !is_writing;
            let must_drop = has_kept && (!guard.is_probing() || leaving.is_some()) && ledger.all().any(is_resting);
            if lease.is_closed && (std::mem::take(&mut lease.is_stirred) || must_drop) {
                self.settle(ownership);
                has_moved = true;
            }
            let partition = self.partitions.expect(ownership);
            if partition.ledger.is_empty() && partition.backlog.is_empty() {
                shares!(self).lease_count -= 1;
                self.disown(ownership);
            }
        }
        has_moved
    }

    fn warn_of_last_delivery(&mut self, ownership: Ownership) {
        let partition = self.partitions.expect(ownership);
        let writing = partition.ledger.all().filter(|(_, entry)| matches!(entry.phase, Phase::Writing(_)));
        let endangered = writing.filter(|_| partition.lease().is_some_and(|lease| lease.is_last_chance));
        let notices =
            Vec::from_iter(endangered.map(|(_, it)| Notice::LastDelivery(partition.source.clone(), it.record.offset)));
        notices.into_iter().for_each(|notice| self.notify(notice));
    }

    /// Finds a place for every record of a closed lease.
    fn settle(&mut self, ownership: Ownership) {
        self.release_suspects(|partition| partition.ownership == ownership);
        let partition = self.partitions.expect(ownership);
        while let Some(record) = partition.backlog.pop_front() {
            let entry =
                Entry { trouble: partition.lease().and_then(Lease::trouble), ..Entry::new(record, None, self.now) };
            partition.ready.push_back(partition.ledger.push(entry.record.offset, entry));
        }
        let (parks, topic) = (partition.lease().is_some_and(|lease| lease.parks), partition.id.topic);
        let ids = Vec::from_iter(partition.ledger.holes().map(|(entry, _)| CallId { ownership, entry }));
        let is_kept = !parks && self.guards[topic].is_probing() && self.stopping.is_none();
        if parks {
            self.park_all(ownership, &ids)
        } else {
            ids.into_iter().for_each(|id| self.give_back(id, is_kept))
        }

        let Partition { ledger, ready, .. } = self.partitions.expect(ownership);
        let is_in = |entry: u32, phase| ledger.get(entry).is_some_and(|it| it.phase == phase);
        ready.retain(|&entry| is_in(entry, Phase::Queued));
        self.guards[topic].doubted.retain(|id| id.ownership != ownership || is_in(id.entry, Phase::Doubted));
    }

    /// Parks what is at rest, and leaves a stand-in for each call and write that goes on.
    fn park_all(&mut self, ownership: Ownership, ids: &[CallId]) {
        let mut writes = BTreeMap::<u32, (Vec<WriteId>, bool)>::new();
        for (id, pending) in self.writes.pending.iter().filter(|(_, pending)| pending.record.ownership == ownership) {
            let (own, has_failed) = writes.entry(pending.record.entry).or_default();
            own.push(WriteId(id));
            *has_failed |= pending.error.is_some();
        }
        for &id in ids {
            let (own, has_failed) = writes.remove(&id.entry).unwrap_or_default();
            let phase = self.partitions.expect(ownership).ledger[id.entry].phase;
            if matches!(phase, Phase::Running | Phase::Writing(_)) && !has_failed {
                self.stand_in_for(id);
            } else {
                self.orphan_writes(own);
                self.request(id);
                self.partitions.expect(ownership).forget(id.entry, &mut self.memory);
            }
        }
    }

    /// With no retry topic, releases a record that is at rest, or gives it up if the broker would archive it.
    fn give_back(&mut self, id: CallId, is_kept: bool) {
        let partition = self.partitions.expect(id.ownership);
        if !is_resting((id.entry, &partition.ledger[id.entry])) {
            return;
        }
        if partition.lease().is_some_and(|lease| !lease.is_last_chance) {
            self.release(id);
            if !is_kept {
                self.partitions.expect(id.ownership).forget(id.entry, &mut self.memory);
            }
            return;
        }
        partition.discharge(id.entry, &mut self.memory);
        let earlier = partition.lease().map_or(0, |lease| lease.attempts);
        let trouble = partition.ledger[id.entry].troubled();
        if trouble.failures.is_some() {
            // Its call has used the delivery, if no attempt.
            trouble.history.attempts = trouble.history.attempts.max(earlier + 1);
        } else {
            let failure = Failure::new("DeliveryLimit", "its last delivery ended before it could be called").into();
            (trouble.failures, trouble.history.first_failure) = (Some((Clone::clone(&failure), failure)), self.now);
        }
        partition.charge(id.entry, &mut self.memory);
        self.give_up(id, Reason::Exhausted, None);
    }
}

fn is_resting((_, entry): (u32, &Entry)) -> bool {
    !matches!(entry.phase, Phase::Running | Phase::Writing(_))
}

impl Partition {
    /// Drops a lease's record, which is now another's to finish.
    fn forget(&mut self, index: u32, memory: &mut memory::Memory) {
        self.lease_mut().into_iter().for_each(|lease| _ = lease.settled.remove(&index));
        self.remove(index, memory);
    }
}
