//! Reading payloads back ahead of their due times, in one pass over the journal for as many as memory takes.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::Journal;
use super::claims::REREAD_DELAY;
use super::haste::RECALLED;
use super::index::{NONE, Slot, Turn};
use crate::engine::entry::{Entry, Phase, Trouble};
use crate::engine::memory::Memory;
use crate::engine::partition::Partition;
use crate::engine::{Action, CallId, Engine, Ownership, Reading, Timer};
use crate::journal::{self, Request};
use crate::progress::Standing;
use crate::record::{Fetched, Source};
use crate::time::Time;

/// A sweep begins this long before a record is due, at the latest.
const LEAD: Duration = Duration::from_secs(5);

/// With less than this to go, it begins however little room there is.
const IMMINENT: Duration = Duration::from_millis(250);

/// It takes along what falls due within this long.
pub(super) const HORIZON: Duration = Duration::from_secs(10);

/// A gap of about this many bytes is read through, which costs no more than a seek.
const SEEK_BYTES: usize = 256 * 1024;

#[derive(Default)]
pub(super) struct Sweep {
    /// By position.
    wanted: VecDeque<u32>,
    /// The memory that they will take.
    reserved: usize,
    /// The position that the reader gives next, while it runs.
    next: Option<i64>,
    /// The slot that was last read beyond the room, with its offset.
    forced: Option<(u32, i64)>,
    /// The slots that the next sweep is to take along. An item is stale if its slot has changed since.
    pub summoned: Vec<u32>,
    pub resume_at: Option<Time>,
    pub error: Option<String>,
}

impl Journal {
    /// Whether the Kafka client reads for a sweep.
    pub fn is_sweeping(&self) -> bool {
        self.sweep.next.is_some()
    }

    /// The heads that only the retry topic has, roughly the soonest first.
    pub fn away(&self) -> impl Iterator<Item = &Slot> {
        let wanted = self.sweep.wanted.iter().map(|&slot| &self.index[slot]);
        wanted.filter(|slot| slot.turn == Turn::Head).chain(self.index.away())
    }

    /// Adds a slot to the sweep, if it fits this many eighths of the room.
    fn want(&mut self, slot: u32, eighths: usize, memory: &Memory) -> bool {
        let fits = memory.may_load(self.loaded + self.sweep.reserved, self.index[slot].cost(), eighths);
        if fits {
            self.add_to_sweep(slot);
        }
        fits
    }

    fn add_to_sweep(&mut self, slot: u32) {
        self.index[slot].is_wanted = true;
        self.sweep.reserved += self.index[slot].cost();
        self.sweep.wanted.push_back(slot);
    }

    /// One record at a time is read whatever the room, so that no size and no crowd can keep it from its call.
    fn force(&mut self, slot: u32) {
        let is_there = |(slot, offset): (u32, i64)| {
            self.index.slots.get(slot as usize).is_some_and(|it| it.offset == offset && it.entry != NONE)
        };
        if self.sweep.wanted.is_empty() && !self.sweep.forced.is_some_and(is_there) {
            self.sweep.forced = Some((slot, self.index[slot].offset));
            self.add_to_sweep(slot);
        }
    }

    fn plan_sweep(&mut self, memory: &Memory, now: Time) {
        // A sweep for a few records costs as much as one for many, so it waits for room unless one is nearly due.
        let is_worthwhile = match self.index.first_needed().map(|slot| self.index[slot].due) {
            Some(due) if due <= now + IMMINENT => true,
            Some(due) if due <= now + LEAD => memory.may_load(self.loaded, 0, 6),
            // With few parked, they are all kept in memory, where status can show their errors.
            Some(_) => self.loaded == 0,
            None => false,
        };
        let mut untried = Vec::new();
        while is_worthwhile && let Some(slot) = self.index.first_needed() {
            let Slot { due, next, .. } = self.index[slot];
            if !self.want(slot, if due <= now + HORIZON { 8 } else { 1 }, memory) {
                if due <= now + IMMINENT {
                    self.force(slot);
                }
                break;
            }
            untried.extend((due == Time::default()).then_some(next));
        }
        for slot in std::mem::take(&mut self.sweep.summoned) {
            if self.index.slots.get(slot as usize).is_some_and(Slot::is_away) {
                self.add_to_sweep(slot);
            }
        }
        // These lanes are likely to drain, and would otherwise take a sweep for each record.
        for mut follower in untried {
            while follower != NONE && self.index[follower].is_away() && self.want(follower, 7, memory) {
                follower = self.index[follower].next;
            }
        }
        while let Some(slot) = self.generations.next_straggler(&self.index, now)
            && self.want(slot, 7, memory)
        {}
        let index = &self.index;
        self.sweep.wanted.make_contiguous().sort_by_cached_key(|&slot| index[slot].position);
    }
}

impl Engine {
    pub(super) fn drive_sweep(&mut self, ownership: Ownership) {
        let Partition { journal, id, leaving, .. } = self.partitions.expect(ownership);
        if !journal.is_restored() || leaving.is_some() || journal.sweep.resume_at.is_some_and(|at| at > self.now) {
            return;
        }
        let must_seek = journal.sweep.resume_at.take().is_some() | journal.sweep.wanted.is_empty();
        if journal.sweep.wanted.is_empty() {
            journal.plan_sweep(&self.memory, self.now);
        }
        let Some(first) = journal.sweep.wanted.front().map(|&slot| &journal.index[slot]) else {
            journal.sweep.error = None;
            self.actions.extend(journal.sweep.next.take().map(|_| Action::StopReading(Reading::Sweep, *id)));
            return;
        };
        let is_far = |next: i64| (first.position - next).max(0) as usize * first.cost() > SEEK_BYTES;
        if must_seek || journal.sweep.next.is_none_or(is_far) {
            journal.sweep.next = Some(first.position);
            self.actions.push_back(Action::Read(Reading::Sweep, *id, Some(first.position)));
        }
    }

    pub(super) fn end_sweep(&mut self, ownership: Ownership, end: i64) {
        let Journal { sweep, index, .. } = &mut self.partitions.expect(ownership).journal;
        // A new leader may show less for a moment. If it has lost them, the tail finds that out.
        if sweep.wanted.front().is_some_and(|&slot| index[slot].position >= end) {
            sweep.resume_at.get_or_insert(self.now + REREAD_DELAY);
        } else if !sweep.wanted.is_empty() && sweep.resume_at.is_none() {
            self.abandon(ownership, "a parked record is gone from it");
        }
    }

    pub(super) fn sweep(&mut self, ownership: Ownership, record: &Fetched) {
        let partition = self.partitions.expect(ownership);
        let Journal { sweep, index, has_work, .. } = &mut partition.journal;
        let Some(&slot) = sweep.wanted.front().filter(|_| sweep.resume_at.is_none()) else { return };
        (sweep.next, sweep.error, *has_work) = (Some(record.offset + 1), None, true);
        let Slot { position, offset, due, lane, turn, .. } = index[slot];
        if record.offset < position {
            return;
        }
        let parked = match journal::Entry::decode(&record.payload, self.now) {
            Ok(journal::Entry::Parked(_, parked) | journal::Entry::Request(Request { parked, .. }))
                if record.offset == position && parked.offset == offset =>
            {
                parked
            }
            _ => return self.abandon(ownership, "a parked record is gone from it"),
        };
        let failed = parked
            .failed
            .map(|(history, standing)| (history, if due == RECALLED { Standing::Due(due) } else { standing }));
        sweep.wanted.pop_front();
        sweep.reserved -= index[slot].cost();
        index[slot].is_wanted = false;

        let fetched = Fetched { offset, timestamp: parked.timestamp, payload: record.payload.without_last_header() };
        let mut entry = Entry::new(fetched, lane, self.now);
        entry.trouble =
            failed.map(|failed| Trouble::restored(failed, parked.errors, if due == RECALLED { self.now } else { due }));
        entry.trouble.iter_mut().for_each(|trouble| trouble.suspected_at = self.now);
        let Source { topic, partition: number, identity, .. } = &*partition.source;
        entry.other_source = (parked.source != *identity || parked.redrive.is_some())
            .then(|| Arc::new(Source::identified(parked.source, topic.clone(), *number, parked.redrive)));
        let entry = partition.ledger.insert_detached(entry);
        partition.attach(slot, entry);
        partition.charge(entry, &mut self.memory);
        if partition.journal.generations.is_straggler(&partition.journal.index[slot], due, self.now) {
            partition.touch(entry);
        }

        let id = CallId { ownership, entry };
        match turn {
            Turn::Head if due == Time::MAX => partition.enter(entry, Phase::Held, self.now),
            Turn::Head if due > self.now => {
                partition.enter(entry, Phase::Waiting, self.now);
                self.timers.push(Reverse((due, Timer::Retry(id))));
            }
            Turn::Head => self.make_ready(id),
            _ => {}
        }
    }
}
