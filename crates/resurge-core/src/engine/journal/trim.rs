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
const IDLE_CLAIMS_MAX: usize = 64;

/// A record that falls due within this long will be rewritten or done anyway.
const SOON: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Generations {
    all: VecDeque<Generation>,
    live: usize,
    look_at: Time,
    /// Entries before this position are to be appended anew.
    straggling_before: i64,
    /// Those that are away, the first by position last.
    stragglers: Vec<u32>,
}

struct Generation {
    claim: i64,
    /// Counted as they are read, since transaction markers take up positions too.
    entries: usize,
    live: usize,
}

impl Generations {
    pub fn live(&self) -> usize {
        self.live
    }

    pub fn begin(&mut self, claim: i64) {
        self.all.push_back(Generation { claim, entries: 0, live: 0 });
    }

    /// An entry has been read, whether or not it counts.
    pub fn count_entry(&mut self) {
        self.all.back_mut().into_iter().for_each(|generation| generation.entries += 1);
    }

    /// Counts the latest entry as live.
    pub fn count(&mut self, position: i64) {
        if self.all.is_empty() {
            self.begin(position);
        }
        self.all.back_mut().into_iter().for_each(|generation| generation.live += 1);
        self.live += 1;
    }

    pub fn forget(&mut self, position: i64) {
        if position != NOWHERE {
            let generation = self.all.partition_point(|generation| generation.claim <= position) - 1;
            self.all[generation].live -= 1;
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

    /// Forgets the oldest generations that have no live entry, and gives the claim to trim up to: `limit` at most.
    fn drop_dead(&mut self, limit: i64) -> Option<i64> {
        let pairs = self.all.iter().zip(self.all.iter().skip(1));
        let dead = pairs.take_while(|(generation, next)| generation.live == 0 && next.claim <= limit).count();
        if dead < IDLE_CLAIMS_MAX && self.all.iter().take(dead).all(|generation| generation.entries == 0) {
            return None;
        }
        self.all.drain(..dead);
        Some(self.all[0].claim)
    }
}

impl Engine {
    pub(super) fn drive_trim(&mut self, ownership: Ownership) {
        let partition = self.partitions.expect(ownership);
        let journal = &mut partition.journal;
        let (Claim::Held(claim), None) = (journal.claim, partition.leaving) else { return };
        let generations = &mut journal.generations;
        // Requests are live until a commit has passed them.
        let limit = if self.shares.is_some() { partition.committed.unwrap_or(0) } else { i64::MAX };
        self.actions.extend(generations.drop_dead(limit).map(|position| Action::Trim(partition.id, position)));
        if generations.look_at == Time::default() {
            generations.look_at = self.now + self.plan.trim_interval;
        }
        if self.now < generations.look_at {
            return;
        }
        generations.look_at = self.now + self.plan.trim_interval;
        let entries: usize = generations.all.iter().map(|generation| generation.entries).sum();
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
        match generations.all.back().is_some_and(|latest| latest.entries > 0) {
            true if journal.is_transactional => journal.should_claim = true,
            true => (journal.claim, journal.has_work) = (Claim::Due(self.now), true),
            false => {}
        }
        loaded.into_iter().for_each(|entry| partition.touch(entry));
    }
}
