//! A partition's journal, as its owner works it. ARCHITECTURE.md has the rules that this keeps.
//!
//! A lane is either wholly in place or wholly in the [`index`]. There a record has a *slot*, and an entry of the ledger
//! only while its payload is in memory. That entry is a hole of the progress map until the record is parked.

mod appends;
mod claims;
mod haste;
mod index;
mod pages;
mod parking;
mod redrives;
mod restore;
mod sealing;
mod sweep;
mod trim;

use std::collections::VecDeque;

use super::Engine;
use super::partition::Leaving;
use crate::plan::JournalPlan;
use crate::time::Time;
use appends::Outbox;
use claims::{Claim, Tail};
use index::Index;
pub(super) use index::Stored;
use restore::{Notes, Restore};
use sealing::Seal;
use sweep::Sweep;
use trim::Generations;

pub(super) struct Journal {
    /// `None` under `layout = "none"`, where the rest stays empty.
    pub plan: Option<JournalPlan>,
    pub index: Index,
    claim: Claim,
    tail: Tail,
    /// Until the first claim has been read back.
    restore: Option<Box<Restore>>,
    /// Restored slots that the source position hasn't passed, by offset.
    pub dormant: VecDeque<u32>,
    notes: Notes,
    /// How many parked records the restore has missed. That is a loss only if we are still the owner, since a later
    /// one may have trimmed them.
    pub missing: usize,
    /// Redriven slots that are yet to join their lanes.
    pub arrivals: Vec<u32>,
    outbox: Outbox,
    sweep: Sweep,
    generations: Generations,
    /// The memory that parked records take, beyond their slots.
    pub loaded: usize,
    /// Whether the engine counts it among those that share the memory for parked records.
    pub is_sharing: bool,
    /// Whether something has happened since it was last driven.
    pub has_work: bool,
    /// Why it can't be written, until it can again.
    pub error: Option<String>,

    is_transactional: bool,
    seal: Option<Seal>,
    /// Whether the next seal is to end with a new claim.
    should_claim: bool,
    /// Whether writes that aren't committed need its `done` in their transaction.
    pub is_owed: bool,
    /// Whether writes wait until it can take that.
    pub holds_writes: bool,
}

impl Journal {
    pub fn new(plan: Option<JournalPlan>, is_transactional: bool, now: Time) -> Self {
        Self {
            claim: if plan.is_some() { Claim::Due(now) } else { Claim::Unneeded },
            restore: plan.is_some().then(Box::default),
            has_work: plan.is_some(),
            plan,
            index: Index::new(now),
            tail: Tail::default(),
            dormant: VecDeque::new(),
            notes: Notes::default(),
            missing: 0,
            arrivals: Vec::new(),
            outbox: Outbox::default(),
            sweep: Sweep::default(),
            generations: Generations::default(),
            loaded: 0,
            is_sharing: false,
            error: None,
            is_transactional,
            seal: None,
            should_claim: false,
            is_owed: false,
            holds_writes: false,
        }
    }

    /// Whether what the journal holds is known. Until then nothing is called or committed.
    pub fn is_restored(&self) -> bool {
        self.restore.is_none()
    }

    /// How many records it has.
    pub fn parked(&self) -> usize {
        self.generations.live()
    }

    /// Whether it has yet to learn that a parked record has failed again or ended.
    pub fn is_behind(&self) -> bool {
        self.outbox.is_behind()
    }

    /// Whether it is behind, and has moved no further since this time.
    pub fn is_slow(&self, since: Time) -> bool {
        self.is_behind() && (self.tail.heard_at < since || !matches!(self.claim, Claim::Held(_)))
    }

    /// Whether writing has failed too often to be worth waiting for.
    pub fn is_failing(&self) -> bool {
        self.outbox.failures > 2 || (self.is_transactional && self.error.is_some())
    }

    /// Why it can't be read, until it can again.
    pub fn read_error(&self) -> Option<&str> {
        self.tail.error.as_deref().or(self.sweep.error.as_deref())
    }
}

impl Engine {
    /// Returns whether any journal had work.
    pub(super) fn drive_journals(&mut self) -> bool {
        let mut had_work = false;
        for slot in 0..self.partitions.slots.capacity() {
            let Some(partition) = self.partitions.slots.get_mut(slot).filter(|it| it.journal.has_work) else {
                continue;
            };
            partition.admit_redrives(&mut self.memory, self.now);
            (partition.journal.has_work, had_work) = (false, true);
            let is_sharing = !partition.journal.index.slots.is_empty();
            self.memory.sharers += usize::from(is_sharing);
            self.memory.sharers -= usize::from(std::mem::replace(&mut partition.journal.is_sharing, is_sharing));
            if partition.leaving != Some(Leaving::Lost) {
                let ownership = partition.ownership;
                self.drive_claim(ownership);
                if self.transactions.is_some() {
                    self.drive_sealing(ownership)
                } else {
                    self.drive_appends(ownership)
                }
                self.drive_trim(ownership);
                self.drive_sweep(ownership);
            }
        }
        had_work
    }
}
