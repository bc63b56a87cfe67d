//! Moving lanes into the index, covering their records, and letting go of their payloads.

use super::index::{Cover, NONE, NOWHERE, Slot, Stored, Turn};
use super::sweep::HORIZON;
use crate::engine::entry::{Lane, Link, Phase};
use crate::engine::memory::Memory;
use crate::engine::partition::Partition;
use crate::progress::Standing;
use crate::time::Time;

impl Partition {
    /// Whether a wait can be parked now. While the journal can't be written, waits stay in place.
    pub fn can_park(&self) -> bool {
        self.journal.plan.is_some() && self.journal.error.is_none() && self.leaving.is_none()
    }

    pub fn has_slot(&self, index: u32) -> bool {
        matches!(self.ledger[index].link, Link::Slot(_))
    }

    /// Moves the lane that this entry heads into the index, unless it is there. Its records are then parked.
    pub fn park_lane(&mut self, head: u32) {
        if self.has_slot(head) {
            return;
        }
        self.ledger[head].lane.map(|lane| self.lanes.remove(&lane));
        let mut link = Link::Follower(head);
        while let Link::Follower(index) = link {
            link = self.ledger[index].link;
            self.enlist(index);
        }
    }

    /// As [`Partition::park_lane`], for a lane that may have records in place.
    pub(super) fn park_lane_of(&mut self, lane: Option<Lane>) {
        if lane.is_some_and(|lane| self.lanes.contains_key(&lane)) {
            let head = self.ledger.holes().find(|(_, entry)| entry.lane == lane).map(|(index, _)| index);
            self.park_lane(head.expect("a lane has a head"));
        }
    }

    /// Parks the records that wait in place, or are held, until after this time.
    pub fn park_waits(&mut self, after: Time) {
        let waits = self
            .ledger
            .holes()
            .filter(|(_, entry)| matches!(entry.phase, Phase::Waiting | Phase::Held) && entry.due() > after);
        let waits = waits.filter(|(_, entry)| !self.is_stand_in(entry.record.offset));
        waits.map(|(index, _)| index).collect::<Vec<_>>().into_iter().for_each(|index| self.park_lane(index));
    }

    /// Gives an entry a slot at the end of its lane, and returns whether it heads the lane.
    pub fn enlist(&mut self, index: u32) -> bool {
        let entry = &self.ledger[index];
        let slot = self.journal.index.insert(Slot::new(entry.record.offset, entry.lane));
        self.journal.index.enqueue(slot);
        self.attach(slot, index);
        self.touch(index);
        self.journal.index[slot].turn == Turn::Head
    }

    pub(super) fn attach(&mut self, slot: u32, index: u32) {
        self.ledger[index].link = Link::Slot(slot);
        self.journal.index[slot].entry = index;
    }

    /// Whether an entry that was just enlisted waits for an earlier hole of its lane.
    pub fn is_blocked(&self, index: u32) -> bool {
        matches!(self.ledger[index].link, Link::Slot(slot) if self.journal.index[slot].cover == Cover::Blocked)
    }

    pub fn has_follower(&self, index: u32) -> bool {
        match self.ledger[index].link {
            Link::Last => false,
            Link::Follower(_) => true,
            Link::Slot(slot) => self.journal.index[slot].next != NONE,
        }
    }

    /// Whether the journal has the entry as it stands; `None` if it has no slot.
    pub fn stored(&self, index: u32) -> Option<Stored> {
        let Link::Slot(slot) = self.ledger[index].link else { return None };
        let slot = &self.journal.index[slot];
        Some(slot.stored).filter(|&stored| slot.position != NOWHERE || stored != Stored::Queued)
    }

    /// The entry has changed, so its record is committed or written again.
    pub fn touch(&mut self, index: u32) {
        self.is_dirty |= self.ledger.is_hole(index);
        let Link::Slot(slot) = self.ledger[index].link else { return };
        match self.journal.index[slot].stored {
            // Each new try would abort a transaction.
            Stored::Refused if self.journal.is_transactional => {}
            Stored::Current | Stored::Refused => self.journal.queue(slot),
            Stored::Sent => self.journal.index[slot].stored = Stored::SentStale,
            Stored::Queued | Stored::SentStale => {}
        }
    }

    /// The record that heads its lane has ended. The next may start, though commits wait for the journal.
    pub fn finish_slot(&mut self, slot: u32, memory: &mut Memory) {
        let Slot { entry, next, .. } = self.journal.index[slot];
        if self.ledger.is_hole(entry) {
            self.ledger[entry].phase = Phase::Ended;
        } else {
            self.remove(entry, memory);
            self.journal.index[slot].entry = NONE;
        }
        self.journal.end(slot);
        if next != NONE {
            self.journal.index[next].turn = Turn::Head;
            match self.journal.index[next].entry {
                NONE => self.journal.index.put_on_agenda(next),
                entry => self.ready.push_back(entry),
            }
        }
    }

    /// The journal has all that it needs of an ended record, and of those before it.
    pub(super) fn release_slot(&mut self, slot: u32, memory: &mut Memory, now: Time) {
        let Slot { entry, next, position, cover, .. } = self.journal.index.remove(slot);
        if entry != NONE {
            self.remove(entry, memory);
        }
        self.journal.generations.forget(position);
        self.is_dirty = true;
        if cover != Cover::Covered && self.unblock(next) {
            self.settle_slot(next, memory, now);
        }
    }

    /// Commits cover all before this slot in its lane. Returns whether there is such a slot.
    fn unblock(&mut self, slot: u32) -> bool {
        if slot != NONE {
            let slot = &mut self.journal.index[slot];
            slot.cover = Cover::Next;
            self.followers -= usize::from(slot.entry != NONE && self.ledger.is_hole(slot.entry));
        }
        slot != NONE
    }

    /// As [`Partition::settle_slot`], for an entry that has begun to wait.
    pub fn settle(&mut self, index: u32, memory: &mut Memory, now: Time) {
        if let Link::Slot(slot) = self.ledger[index].link {
            self.settle_slot(slot, memory, now);
        }
    }

    /// Covers what can be covered from this slot on, and drops the payloads that memory is too short for.
    pub(super) fn settle_slot(&mut self, mut slot: u32, memory: &mut Memory, now: Time) {
        while slot != NONE {
            let Slot { next, cover, .. } = self.journal.index[slot];
            let is_newly_covered = cover == Cover::Next && self.cover(slot, memory);
            if is_newly_covered {
                self.unblock(next);
            }
            if !(self.unload(slot, memory, now) || is_newly_covered) {
                return;
            }
            slot = next;
        }
    }

    fn cover(&mut self, slot: u32, memory: &mut Memory) -> bool {
        let Slot { entry, stored, turn, .. } = self.journal.index[slot];
        if stored != Stored::Current || turn == Turn::Ended {
            return false;
        }
        if entry != NONE && self.ledger.is_hole(entry) {
            let cost = self.ledger[entry].cost();
            if self.is_active(slot) && !memory.may_load(self.journal.loaded, cost, 8) {
                return false;
            }
            self.discharge(entry, memory);
            self.ledger.detach(entry);
            self.charge(entry, memory);
            self.is_dirty = true;
        }
        self.journal.index[slot].cover = Cover::Covered;
        true
    }

    /// Whether a slot's entry is on its way to a call or to its end, and so must stay in memory.
    fn is_active(&self, slot: u32) -> bool {
        let Slot { entry, turn, .. } = self.journal.index[slot];
        turn == Turn::Head && !matches!(self.ledger[entry].phase, Phase::Waiting | Phase::Held)
    }

    fn unload(&mut self, slot: u32, memory: &mut Memory, now: Time) -> bool {
        let Slot { entry, stored, turn, cover, .. } = self.journal.index[slot];
        if entry == NONE || stored != Stored::Current || cover != Cover::Covered || self.is_active(slot) {
            return false;
        }
        let (due, cost, attempts) =
            (self.ledger[entry].due(), self.ledger[entry].cost(), self.ledger[entry].attempts());
        self.journal.index.latest_due = self.journal.index.latest_due.max(due);
        // What may stay for long gets only part of the room, so that there is always some for what falls due.
        let eighths = match turn {
            Turn::Head if due <= now + HORIZON => 8,
            Turn::Head => 1,
            _ if self.journal.index.latest_due <= now + HORIZON => 7,
            _ => 5,
        };
        if memory.may_keep(self.journal.loaded, eighths) {
            return false;
        }
        self.remove(entry, memory);
        let unloaded = &mut self.journal.index[slot];
        (unloaded.entry, unloaded.due) = (NONE, due);
        unloaded.describe(cost, attempts);
        if turn == Turn::Head {
            self.journal.index.put_on_agenda(slot);
        }
        true
    }
}

/// When a record of this standing is next looked at.
pub(super) fn due(standing: Option<Standing>) -> Time {
    if let Some(Standing::Due(due)) = standing { due } else { Time::default() }
}
