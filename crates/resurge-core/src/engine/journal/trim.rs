//! Keeping the journal about as small as what is parked, so that a restore is quick.
//!
//! The entries between two claims are a *generation*. One with no live entry is trimmed. To empty one, the owner
//! claims again, and then appends its *stragglers* anew.

use std::collections::VecDeque;
use std::time::Duration;

use super::claims::Claim;
use super::index::{Index, NONE, NOWHERE, Slot, Stored, Turn};
use crate::engine::{Action, Engine, Ownership};
use crate::time::Time;

/// A journal may hold this many entries for each live one. Appending stragglers then adds a quarter to the writing.
const ENTRIES_PER_LIVE: usize = 5;

/// Claims alone are trimmed only once there are this many.
const IDLE_CLAIMS_MAX: i64 = 64;

/// A record that falls due within this long will be rewritten or done anyway.
const SOON: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Generations {
    /// The position of each one's claim, and its live entries.
    all: VecDeque<(i64, usize)>,
    live: usize,
    look_at: Time,
    /// Entries before this position are to be appended anew.
    straggling_before: i64,
    /// Those that are away, the first by position last.
    stragglers: Vec<u32>,
}

impl Generations {
    pub fn live(&self) -> usize {
        self.live
    }

    pub fn begin(&mut self, claim: i64) {
        self.all.push_back((claim, 0));
    }

    /// Counts the latest entry as live.
    pub fn count(&mut self, position: i64) {
        if self.all.is_empty() {
            self.begin(position);
        }
        self.all.back_mut().into_iter().for_each(|(_, live)| *live += 1);
        self.live += 1;
    }

    pub fn forget(&mut self, position: i64) {
        if position != NOWHERE {
            let generation = self.all.partition_point(|&(claim, _)| claim <= position) - 1;
            self.all[generation].1 -= 1;
            self.live -= 1;
        }
    }

    pub fn is_straggler(&self, slot: &Slot, due: Time, now: Time) -> bool {
        let is_soon = slot.turn == Turn::Head && due <= now + SOON;
        (0..self.straggling_before).contains(&slot.position)
            && matches!(slot.turn, Turn::Head | Turn::Behind)
            && slot.stored != Stored::Refused
            && !is_soon
    }

    pub fn next_straggler(&mut self, index: &Index, now: Time) -> Option<u32> {
        loop {
            let slot = *self.stragglers.last()?;
            if index.slots.get(slot as usize).is_some_and(|it| it.is_away() && self.is_straggler(it, it.due, now)) {
                return Some(slot);
            }
            self.stragglers.pop();
        }
    }

    /// Forgets the oldest generations that have no live entry, and gives the claim to trim up to.
    fn drop_dead(&mut self) -> Option<i64> {
        let dead = self.all.iter().take(self.all.len() - 1).take_while(|(_, live)| *live == 0).count();
        let entries = self.all[dead].0 - self.all[0].0;
        if entries <= dead as i64 && entries < IDLE_CLAIMS_MAX {
            return None;
        }
        self.all.drain(..dead);
        Some(self.all[0].0)
    }
}

impl Engine {
    pub(super) fn drive_trim(&mut self, ownership: Ownership) {
        let partition = self.partitions.expect(ownership);
        let journal = &mut partition.journal;
        let (Claim::Held(claim), Some(end), None) = (journal.claim, journal.tail.next, partition.leaving) else {
            return;
        };
        let generations = &mut journal.generations;
        self.actions.extend(generations.drop_dead().map(|position| Action::Trim(partition.id, position)));
        if generations.look_at == Time::default() {
            generations.look_at = self.now + self.plan.trim_interval;
        }
        if self.now < generations.look_at {
            return;
        }
        generations.look_at = self.now + self.plan.trim_interval;
        let entries = (end - generations.all[0].0) as usize - generations.all.len();
        if entries <= ENTRIES_PER_LIVE * generations.live {
            return;
        }
        // What came before the present claim has had a whole interval in which to end.
        generations.straggling_before = claim;
        generations.stragglers.clear();
        let mut loaded = Vec::new();
        for slot in journal.index.slots.keys() {
            let straggler = &journal.index.slots[slot];
            let due = if straggler.entry == NONE { straggler.due } else { partition.ledger[straggler.entry].due() };
            match straggler.entry {
                _ if !generations.is_straggler(straggler, due, self.now) => {}
                NONE => generations.stragglers.push(slot as u32),
                entry => loaded.push(entry),
            }
        }
        generations.stragglers.sort_by_cached_key(|&slot| -journal.index[slot].position);
        if end > claim + 1 {
            (journal.claim, journal.has_work) = (Claim::Due(self.now), true);
        }
        loaded.into_iter().for_each(|entry| partition.touch(entry));
    }
}
