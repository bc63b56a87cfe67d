//! Writing the owner's entries, one run at a time, and acting on each once it has been read back.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use super::Journal;
use super::claims::Claim;
use super::index::{NOWHERE, Slot, Stored, Turn};
use crate::engine::memory::Memory;
use crate::engine::partition::Partition;
use crate::engine::{Action, Append, AppendId, Engine, Notice, Ownership, Timer, WriteError, WriteErrorKind};
use crate::journal::{Entry, Parked, Positions, Stamp};
use crate::record::Payload;
use crate::time::Time;

/// Runs that nothing waits for are this far apart, which makes them longer and spares the brokers.
const PACE: Duration = Duration::from_millis(50);

/// A run that waits for room looks again this often.
const ROOM_PACE: Duration = Duration::from_millis(5);

/// A run that has been on its way for this long no longer keeps other partitions waiting.
const STALL: Duration = Duration::from_secs(1);

/// A `done` lists this many records at most, which keeps it under the size of a dead letter's headers.
const DONE_LENGTH_MAX: usize = 256;

#[derive(Default)]
pub(super) struct Outbox {
    /// Slots that the journal doesn't have yet, by offset. They wait while `retry.max_parked` is reached.
    unparked: BTreeMap<i64, u32>,
    /// Slots that it has in an older state. An item is stale if its slot has ended since.
    changed: VecDeque<u32>,
    /// In the order of ending, which within a lane is that of the keys' records.
    ended: VecDeque<u32>,
    /// The run that is on its way, in the order of its entries.
    sent: VecDeque<Sent>,
    sent_cost: usize,
    /// The appends whose failure would matter.
    pub ids: Range<u64>,
    pub sequence: u64,
    /// The failures since an entry was last read back.
    pub failures: u32,
    /// When a run or a claim was last sent.
    pub sent_at: Time,
    has_timer: bool,
    /// When it next looks whether other partitions' runs have left it room.
    asks_at: Time,
}

enum Sent {
    Parked(u32),
    /// One that was never parked isn't listed in the entry, and only keeps its place in the order.
    Done(Vec<u32>),
}

impl Outbox {
    pub fn is_behind(&self) -> bool {
        !(self.sent.is_empty() && self.ended.is_empty() && self.changed.is_empty())
    }

    pub fn is_sending(&self) -> bool {
        !self.sent.is_empty()
    }

    pub fn has_ended(&self) -> bool {
        !self.ended.is_empty()
    }

    pub fn sent_as_parked(&self) -> impl Iterator<Item = u32> {
        self.sent.iter().filter_map(|sent| if let Sent::Parked(slot) = sent { Some(*slot) } else { None })
    }

    pub fn sent_as_done(&self) -> impl Iterator<Item = u32> {
        // They lead their run.
        self.sent
            .iter()
            .map_while(|sent| if let Sent::Done(slots) = sent { Some(slots) } else { None })
            .flatten()
            .copied()
    }
}

impl Journal {
    pub(super) fn queue(&mut self, slot: u32) {
        let queued = &mut self.index[slot];
        queued.stored = Stored::Queued;
        match queued.position {
            NOWHERE => drop(self.outbox.unparked.insert(queued.offset, slot)),
            _ => self.outbox.changed.push_back(slot),
        }
        self.has_work = true;
    }

    pub(super) fn end(&mut self, slot: u32) {
        let ended = &mut self.index[slot];
        ended.turn = Turn::Ended;
        if ended.position == NOWHERE {
            self.outbox.unparked.remove(&ended.offset);
        }
        self.outbox.ended.push_back(slot);
        self.has_work = true;
    }

    /// Whether a run could be sent now.
    pub fn has_unsent(&self) -> bool {
        !self.outbox.is_sending() && (self.outbox.is_behind() || !self.outbox.unparked.is_empty())
    }

    /// Since when something has been under way after which its partition can take new records.
    pub fn making_room_since(&self) -> Option<Time> {
        let is_busy = self.outbox.is_sending() || !matches!(self.claim, Claim::Held(_) | Claim::Unneeded);
        (is_busy && self.error.is_none()).then_some(self.outbox.sent_at)
    }

    /// A new claim has been read, so what of the last run hasn't counted by now never will.
    pub(super) fn unsend(&mut self) {
        self.outbox.sent_cost = 0;
        while let Some(sent) = self.outbox.sent.pop_back() {
            match sent {
                Sent::Done(slots) => slots.into_iter().rev().for_each(|slot| self.outbox.ended.push_front(slot)),
                Sent::Parked(slot) if self.index[slot].turn == Turn::Ended => {}
                Sent::Parked(slot) if self.index[slot].stored == Stored::Refused => {}
                Sent::Parked(slot) => self.queue(slot),
            }
        }
    }

    /// Takes what the next run is to hold: up to `room` records that aren't parked yet, and about `cost_max` in all.
    fn compose(&mut self, cost: impl Fn(u32) -> usize, room: usize, cost_max: usize) -> (Vec<u32>, usize) {
        let Self { outbox, index, .. } = self;
        let (mut parked, mut newly_parked) = (Vec::new(), 0);
        while !outbox.ended.is_empty() {
            let length = outbox.ended.len().min(DONE_LENGTH_MAX);
            outbox.sent.push_back(Sent::Done(outbox.ended.drain(..length).collect()));
        }
        while outbox.sent_cost <= cost_max {
            let slot = match outbox.changed.pop_front() {
                Some(slot) => {
                    let is_changed = |it: &&Slot| it.stored == Stored::Queued && it.position != NOWHERE;
                    if index.slots.get(slot as usize).filter(is_changed).is_none_or(|it| it.turn == Turn::Ended) {
                        continue;
                    }
                    slot
                }
                None if newly_parked < room
                    && let Some((_, slot)) = outbox.unparked.pop_first() =>
                {
                    newly_parked += 1;
                    slot
                }
                None => break,
            };
            index[slot].stored = Stored::Sent;
            outbox.sent_cost += cost(index[slot].entry);
            parked.push(slot);
        }
        (parked, newly_parked)
    }
}

impl Partition {
    fn append(&self, sent: &Sent, stamp: Stamp, now: Time) -> (Payload, Vec<u8>) {
        let slot = match sent {
            Sent::Parked(slot) => &self.journal.index[*slot],
            Sent::Done(slots) => {
                let positions = slots.iter().map(|&slot| self.journal.index[slot].position).filter(|&it| it != NOWHERE);
                return (
                    Payload::default(),
                    Entry::Done(stamp, Positions::new(positions, &mut String::new())).encode(now),
                );
            }
        };
        let entry = &self.ledger[slot.entry];
        let source = entry.other_source.as_ref().unwrap_or(&self.source);
        let parked = Parked {
            replaces: Some(slot.position).filter(|&position| position != NOWHERE),
            source: source.identity,
            offset: entry.record.offset,
            timestamp: entry.record.timestamp,
            redrive: source.redrive.as_ref().map(|redrive| redrive.with(&*redrive.first_error)),
            failed: entry.trouble.as_ref().map(|trouble| (trouble.history, trouble.standing)),
            errors: entry.trouble.as_ref().and_then(|trouble| trouble.errors()),
        };
        (entry.record.payload.clone(), Entry::Parked(stamp, parked).encode(now))
    }

    /// The next entry of the run that was sent has been read back at this position, and counts.
    pub(super) fn confirm(&mut self, position: i64, memory: &mut Memory, now: Time) {
        (self.journal.outbox.failures, self.journal.has_work) = (0, true);
        match self.journal.outbox.sent.pop_front() {
            Some(Sent::Done(slots)) => slots.into_iter().for_each(|slot| self.release_slot(slot, memory, now)),
            Some(Sent::Parked(slot)) => {
                let journal = &mut self.journal;
                journal.generations.forget(std::mem::replace(&mut journal.index[slot].position, position));
                journal.generations.count(position);
                self.is_dirty = true;
                match (journal.index[slot].turn, journal.index[slot].stored) {
                    (Turn::Ended, _) => {}
                    (_, Stored::Sent) => {
                        journal.index[slot].stored = Stored::Current;
                        self.settle_slot(slot, memory, now);
                    }
                    _ => journal.queue(slot),
                }
            }
            None => {}
        }
        if self.journal.outbox.sent.is_empty() {
            self.journal.outbox.sent_cost = 0;
        }
    }
}

impl Engine {
    /// Lets go of the ended records that the journal never had, once it has all that it needs of those before them.
    pub(super) fn release_unparked(&mut self, ownership: Ownership) {
        let partition = self.partitions.expect(ownership);
        while !partition.journal.outbox.is_sending()
            && let Some(&slot) = partition.journal.outbox.ended.front()
            && partition.journal.index[slot].position == NOWHERE
        {
            partition.journal.outbox.ended.pop_front();
            partition.release_slot(slot, &mut self.memory, self.now);
            partition.schedule(&mut self.runnable);
        }
    }

    pub(super) fn drive_appends(&mut self, ownership: Ownership) {
        self.release_unparked(ownership);
        let partition = self.partitions.expect(ownership);
        let (Claim::Held(claim), true) = (partition.journal.claim, partition.journal.has_unsent()) else { return };
        let outbox = &mut partition.journal.outbox;
        let is_awaited = partition.is_short || partition.leaving.is_some() || self.isolation.is_active();
        if self.now < outbox.sent_at + PACE && !is_awaited {
            if !std::mem::replace(&mut outbox.has_timer, true) {
                self.timers.push(Reverse((outbox.sent_at + PACE, Timer::Append(ownership))));
            }
        } else if !self.send_run(ownership, claim) {
            let outbox = &mut self.partitions.expect(ownership).journal.outbox;
            if outbox.asks_at <= self.now {
                outbox.asks_at = self.now + ROOM_PACE;
                self.timers.push(Reverse((outbox.asks_at, Timer::Append(ownership))));
            }
        }
    }

    /// Returns `false` if it is to wait until other partitions' runs have left it room.
    pub(super) fn send_run(&mut self, ownership: Ownership, claim: i64) -> bool {
        let journals = || self.partitions.iter().map(|partition| &partition.journal);
        let parked =
            |journal: &Journal| journal.parked().saturating_sub(journal.dormant.len()) + journal.outbox.sent.len();
        let limit = self.plan.slots_max().min(self.plan.max_parked as u64) as usize;
        let room = limit.saturating_sub(journals().map(parked).sum());
        let moving = journals().filter(|it| self.now < it.outbox.sent_at + STALL).map(|it| it.outbox.sent_cost).sum();
        let cost_max = self.memory.run_cost_max(moving);
        let partition = self.partitions.expect(ownership);
        let may_wait = !partition.journal.is_behind() && partition.leaving.is_none() && !self.isolation.is_active();
        if may_wait && self.memory.runs_are_full(moving) {
            return false;
        }
        let guard = &mut self.guards[partition.topic];
        let room = if partition.leaving.is_some() { 0 } else { room.min(guard.parking_room) };
        let Partition { journal, ledger, .. } = partition;
        let (mut parked, newly_parked) = journal.compose(|entry| ledger[entry].cost(), room, cost_max);
        guard.spend_parking_room(newly_parked);
        // Records that fall due together then lie together, and a sweep passes over the rest.
        parked.sort_by_cached_key(|&slot| ledger[journal.index[slot].entry].due());
        journal.outbox.sent.extend(parked.into_iter().map(Sent::Parked));

        let (first_id, mut appends) = (self.append_count, Vec::new());
        for (sent, number) in partition.journal.outbox.sent.iter().zip(0..) {
            let stamp = Stamp { claim, sequence: partition.journal.outbox.sequence + number };
            let (payload, entry) = partition.append(sent, stamp, self.now);
            appends.push(Append { id: AppendId(first_id + number), payload, entry });
        }
        if appends.is_empty() {
            return true;
        }
        self.append_count += appends.len() as u64;
        let outbox = &mut partition.journal.outbox;
        outbox.sequence += appends.len() as u64;
        (outbox.ids, outbox.sent_at, outbox.has_timer) = (first_id..self.append_count, self.now, false);
        partition.journal.tail.heard_at = self.now;
        self.actions.push_back(Action::Append(partition.id, appends));
        true
    }

    /// An append is stored. That settles a request, while an owner's entry counts only once it is read back.
    #[inline]
    pub fn handle_append_stored(&mut self, id: AppendId) {
        if self.is_request(id) {
            self.confirm_request(id);
        }
    }

    /// An append has failed.
    pub fn handle_append_failed(&mut self, id: AppendId, error: WriteError) {
        if self.is_request(id) {
            return self.fail_request(id, error);
        }
        let Some(partition) = self.partitions.iter_mut().find(|it| it.journal.outbox.ids.contains(&id.0)) else {
            return;
        };
        let (journal, ownership) = (&mut partition.journal, partition.ownership);
        let has_claim = matches!(journal.claim, Claim::Sent(_));
        let later = ((journal.outbox.ids.end - 1 - id.0) as usize).checked_sub(usize::from(has_claim));
        let failed = later.and_then(|later| journal.outbox.sent.iter().rev().nth(later));
        self.transactions.iter_mut().for_each(|transactions| transactions.spoil());
        match (error.kind, failed) {
            (WriteErrorKind::Aborted, _) if self.transactions.is_some() => {}
            (WriteErrorKind::TooLarge, Some(&Sent::Parked(slot))) => {
                journal.index[slot].stored = Stored::Refused;
                if self.transactions.is_none() {
                    (journal.claim, journal.has_work) = (Claim::Due(self.now), true);
                }
                let notice = Notice::TooLargeToPark(partition.source.clone(), journal.index[slot].offset);
                self.notify(notice);
            }
            _ => {
                if let Some(transactions) = &mut self.transactions {
                    transactions.blame_journal(journal, &error, self.now, self.rng.f64());
                    self.counters.write_failures += 1;
                    self.report_journal_error(ownership, error.text);
                } else {
                    self.claim_again_later(ownership, error.text);
                }
                if error.kind == WriteErrorKind::Missing {
                    self.ask_for_topics();
                }
            }
        }
    }
}
