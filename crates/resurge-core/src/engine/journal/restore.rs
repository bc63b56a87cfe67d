//! Rebuilding the index from the journal at a take-over, and joining it to what the source gives.

use std::collections::{HashMap, HashSet};
use std::hash::BuildHasher;

use foldhash::fast::FixedState;
use hashbrown::HashTable;

use super::index::{Cover, Index, Slot, Turn};
use super::trim::Generations;
use super::{Journal, parking};
use crate::engine::entry::{Trouble, lane_of};
use crate::engine::memory::{self, Memory};
use crate::engine::partition::Partition;
use crate::engine::{Engine, Ownership};
use crate::journal::{Parked, Read};
use crate::record::Fetched;
use crate::time::Time;

/// After the group's offsets were moved back there may be a note for every record, so only this many keep errors.
const NOTES_WITH_ERRORS_MAX: usize = 4096;

#[derive(Default)]
pub(super) struct Restore {
    by_position: HashTable<u32>,
    /// Slots that the source won't give: redriven ones, and those from a topic of this name that has been deleted.
    former: HashSet<u32, FixedState>,
    /// The offset that the source is read from.
    start: i64,
    /// How many parked records the commit spoke of.
    expected: u32,
    /// Whether the journal doesn't begin as trimming leaves it: with an earlier owner's claim.
    pub is_beheaded: bool,
    /// Whether it begins at position 0, and how many `parked` entries it has had.
    pub is_untrimmed: bool,
    parked_entries: usize,
}

/// For each dormant slot that the commit doesn't cover: the timestamp that tells its record, and its failures.
pub(super) type Notes = HashMap<u32, (i64, Option<Box<Trouble>>), FixedState>;

fn hash(position: i64) -> u64 {
    FixedState::default().hash_one(position)
}

impl Journal {
    /// Says what the partition was taken over from.
    pub fn restore_for(&mut self, start: Option<i64>, parked: u32) {
        if let Some(restore) = &mut self.restore {
            (restore.start, restore.expected) = (start.unwrap_or(0), parked);
        }
    }

    /// How many records a commit is to say that it has.
    pub fn parked_by_commit(&self) -> usize {
        self.restore.as_ref().map_or(self.parked() + self.sealed_as_new(), |restore| restore.expected as usize)
    }

    pub(super) fn restore_anew(&mut self, now: Time) {
        (self.index, self.notes, self.generations) = (Index::new(now), Notes::default(), Generations::default());
        if let Some(restore) = &mut self.restore {
            **restore = Restore { start: restore.start, expected: restore.expected, ..Restore::default() };
        }
    }

    fn cancel(&mut self, position: i64) {
        let Some(restore) = &mut self.restore else { return };
        let found = restore.by_position.find_entry(hash(position), |&slot| self.index[slot].position == position);
        if let Ok((slot, _)) = found.map(|found| found.remove()) {
            self.index.slots.remove(slot as usize);
            restore.former.remove(&slot);
            self.notes.remove(&slot);
            self.generations.forget(position);
        }
    }
}

impl Engine {
    pub(super) fn restore_entry(&mut self, ownership: Ownership, record: &Fetched, read: Read<'_>) {
        let journal = &mut self.partitions.expect(ownership).journal;
        match read {
            Read::Parked(_, parked) => {
                parked.replaces.into_iter().for_each(|position| journal.cancel(position));
                self.restore_parked(ownership, record, &parked);
            }
            Read::Done(_, positions) => positions.iter().for_each(|position| journal.cancel(position)),
            _ => {}
        }
    }

    /// Gives a dormant slot to a record that only the journal has.
    pub(super) fn add_slot(&mut self, ownership: Ownership, record: &Fetched, parked: &Parked<'_>) -> u32 {
        let Partition { journal, id, .. } = self.partitions.expect(ownership);
        let lane = lane_of(&record.payload, self.plan.settings.ordering, &self.key_hasher);
        let mut slot = Slot::new(parked.offset, lane);
        let latest = self.now + self.topics[id.topic].longest_wait;
        (slot.position, slot.due) =
            (record.offset, parking::due(parked.failed.map(|(_, standing)| standing)).min(latest));
        let attempts = parked.failed.map_or(0, |(history, _)| history.attempts);
        slot.describe(memory::cost(&record.payload) + parked.failed.map_or(0, |_| Trouble::COST_MIN), attempts);
        journal.generations.count(record.offset);
        journal.index.insert(slot)
    }

    pub(super) fn restore_parked(&mut self, ownership: Ownership, record: &Fetched, parked: &Parked<'_>) {
        let slot = self.add_slot(ownership, record, parked);
        let partition = self.partitions.expect(ownership);
        let is_finished = partition.was_finished(parked.offset);
        let Journal { restore: Some(restore), index, notes, .. } = &mut partition.journal else { return };
        restore.parked_entries += 1;
        restore.by_position.insert_unique(hash(record.offset), slot, |&slot| hash(index[slot].position));

        if parked.source != partition.source.identity || parked.redrive.is_some() {
            restore.former.insert(slot);
        } else if parked.offset >= restore.start && !is_finished {
            let errors = parked.errors.filter(|_| notes.len() < NOTES_WITH_ERRORS_MAX);
            let trouble = parked.failed.map(|failed| Trouble::restored(failed, errors, index[slot].due));
            notes.insert(slot, (parked.timestamp, trouble));
        }
    }

    /// Our first claim has been read, and with it all that earlier owners wrote.
    pub(super) fn end_restore(&mut self, ownership: Ownership) {
        let partition = self.partitions.expect(ownership);
        let Some(restore) = partition.journal.restore.take() else { return };
        let Restore { by_position, former, start, expected, is_beheaded, is_untrimmed, parked_entries } = *restore;
        drop(by_position);
        let index = &partition.journal.index;
        let mut slots: Vec<_> = index.slots.keys().map(|slot| slot as u32).collect();
        slots.sort_by_cached_key(|slot| {
            if former.contains(slot) { i64::MIN + index[*slot].offset } else { index[*slot].offset }
        });
        let missing = (expected as usize).saturating_sub(slots.len());
        for slot in slots {
            if former.contains(&slot) || partition.journal.index[slot].offset < start {
                partition.wake(slot, &mut self.memory, self.now);
            } else {
                partition.journal.dormant.push_back(slot);
            }
        }
        // An earlier owner's claim may be the first record of a recreated topic too.
        let is_recreated = is_untrimmed && parked_entries < expected as usize;
        partition.journal.missing = if is_beheaded || is_recreated { missing } else { 0 };
    }
}

impl Partition {
    /// The source position has reached `offset`, so every record that could come before these slots is in its lane.
    pub fn wake_dormant(&mut self, offset: i64, memory: &mut Memory, now: Time) {
        let is_passed = |slot: u32, index: &Index| index[slot].offset < offset;
        while let Some(slot) = self.journal.dormant.pop_front_if(|slot| is_passed(*slot, &self.journal.index)) {
            self.journal.notes.remove(&slot);
            self.wake(slot, memory, now);
        }
    }

    pub(super) fn wake(&mut self, slot: u32, memory: &mut Memory, now: Time) {
        // The source no longer has this record, but the map may know of a later failure than the journal does.
        let failed = self.inherited_hole(self.journal.index[slot].offset).and_then(|hole| hole.failed);
        let due = &mut self.journal.index[slot].due;
        *due = parking::due(failed.map(|(_, standing)| standing)).max(*due);
        self.join_lane(slot);
        if self.journal.index[slot].turn == Turn::Head {
            self.journal.index.put_on_agenda(slot);
        }
        self.settle_slot(slot, memory, now);
    }

    fn join_lane(&mut self, slot: u32) {
        self.park_lane_of(self.journal.index[slot].lane);
        self.journal.index.enqueue(slot);
        self.journal.has_work = true;
    }

    /// The dormant slot of a record that the source has just given, if it has one.
    pub fn take_twin(&mut self, record: &Fetched) -> Option<(u32, Option<Box<Trouble>>)> {
        let Journal { dormant, notes, index, .. } = &mut self.journal;
        let slot = dormant.pop_front_if(|slot| {
            // A truncated log repeats offsets.
            index[*slot].offset == record.offset && notes.get(slot).is_some_and(|note| note.0 == record.timestamp)
        })?;
        Some((slot, notes.remove(&slot)?.1))
    }

    /// Joins a new entry to its dormant slot, with whichever of their failures are later. Returns whether it is a head.
    pub fn reunite(
        &mut self,
        index: u32,
        (slot, parked): (u32, Option<Box<Trouble>>),
        memory: &mut Memory,
        now: Time,
    ) -> bool {
        self.join_lane(slot);
        self.attach(slot, index);
        let lateness = |trouble: &Trouble| (trouble.history.attempts, trouble.history.backoffs, trouble.standing);
        self.discharge(index, memory);
        let committed = std::mem::replace(&mut self.ledger[index].trouble, parked);
        if committed.as_deref().map(lateness) > self.ledger[index].trouble.as_deref().map(lateness) {
            let failures = self.ledger[index].trouble.take().and_then(|parked| parked.failures);
            self.ledger[index].trouble = committed.map(|committed| Box::new(Trouble { failures, ..*committed }));
            self.touch(index);
        }
        self.charge(index, memory);
        let Slot { turn, cover, .. } = self.journal.index[slot];
        self.followers += usize::from(cover == Cover::Blocked);
        self.settle_slot(slot, memory, now);
        turn == Turn::Head
    }
}
