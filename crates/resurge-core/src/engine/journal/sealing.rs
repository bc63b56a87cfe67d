//! A journal under exactly-once. Its entries and its claims are appended as a transaction is sealed.
//!
//! The group fences that transaction, so no zombie's claim can void a `done` that was committed with its outputs.

use std::collections::HashSet;

use foldhash::fast::FixedState;

use super::Journal;
use super::claims::Claim;
use super::index::{NONE, NOWHERE};
use crate::engine::partition::{Leaving, Partition};
use crate::engine::{Engine, Ownership};
use crate::time::Time;

/// How a journal stood before the open transaction's entries.
pub(super) struct Seal {
    claim: Claim,
    sequence: u64,
}

impl Journal {
    /// Whether the open transaction has entries for it.
    pub fn is_sealed(&self) -> bool {
        self.seal.is_some()
    }

    /// Whether a `done` can go into the open transaction. That needs the positions of all earlier entries.
    pub fn is_ready_to_seal(&self) -> bool {
        matches!(self.claim, Claim::Held(_)) && !self.outbox.is_sending() && self.error.is_none()
    }

    /// The ledger's entries whose `done` is in the open transaction or a committed one, so that its map covers them.
    pub fn sealed_as_done(&self) -> HashSet<u32, FixedState> {
        let slots = self.outbox.sent_as_done().filter(|_| self.is_transactional);
        slots.map(|slot| self.index[slot].entry).filter(|&entry| entry != NONE).collect()
    }

    /// How many records are parked for the first time by the open transaction, or by one that isn't read back yet.
    pub(super) fn sealed_as_new(&self) -> usize {
        self.outbox
            .sent_as_parked()
            .filter(|&slot| self.is_transactional && self.index[slot].position == NOWHERE)
            .count()
    }

    /// The transaction has committed.
    pub fn confirm_seal(&mut self, now: Time) {
        self.is_owed = false;
        if self.seal.take().is_some() {
            (self.error, self.tail.heard_at, self.has_work) = (None, now, true);
        }
    }

    /// The transaction has failed. No reader sees its entries, so the next ones take their numbers.
    pub fn unseal(&mut self) {
        if let Some(Seal { claim, sequence }) = self.seal.take() {
            if let Claim::Sent(_) = self.claim {
                self.claim = claim;
            }
            (self.outbox.sequence, self.outbox.ids, self.has_work) = (sequence, 0..0, true);
            self.unsend();
        }
        self.is_owed &= self.outbox.has_ended();
    }
}

impl Partition {
    /// Whether a record has a slot, or may get one before it ends.
    pub fn may_need_done(&self, index: u32) -> bool {
        self.has_slot(index) || !self.journal.dormant.is_empty()
    }

    pub fn has_entries_to_seal(&self) -> bool {
        let has_run = matches!(self.journal.claim, Claim::Held(_)) && self.journal.has_unsent();
        self.leaving != Some(Leaving::Lost) && self.position().is_some() && (has_run || self.has_claim_to_seal())
    }

    fn has_claim_to_seal(&self) -> bool {
        let Journal { claim, should_claim, error, outbox, .. } = &self.journal;
        // After a failure, a claim is what shows that the retry topic works again.
        let would_again = matches!(claim, Claim::Held(_)) && (*should_claim || error.is_some()) && !outbox.is_sending();
        self.leaving.is_none() && (would_again || matches!(claim, Claim::Due(_)))
    }
}

impl Engine {
    pub(in crate::engine) fn seal_journal(&mut self, ownership: Ownership) {
        self.release_unparked(ownership);
        let partition = self.partitions.expect(ownership);
        let (claims, Journal { claim, outbox, is_owed, .. }) = (partition.has_claim_to_seal(), &partition.journal);
        let (seal, first_id) = (Seal { claim: *claim, sequence: outbox.sequence }, self.append_count);
        match seal.claim {
            Claim::Held(claim) if !outbox.is_sending() => _ = self.send_run(ownership, claim),
            _ => assert!(!is_owed, "a record's writes were sent while its journal could take no `done`"),
        }
        if claims {
            self.send_claim(ownership);
        }
        let partition = self.partitions.expect(ownership);
        if self.append_count > first_id {
            (partition.journal.seal, partition.journal.outbox.ids) = (Some(seal), first_id..self.append_count);
            (partition.is_dirty, partition.is_in_transaction) = (true, true);
        }
    }

    /// In place of sending, has the transaction sealed soon if something waits for that.
    pub(super) fn drive_sealing(&mut self, ownership: Ownership) {
        self.release_unparked(ownership);
        let partition = self.partitions.expect(ownership);
        let is_awaited = partition.is_short
            || partition.leaving.is_some()
            || !partition.journal.is_restored()
            || self.isolation.is_active();
        if is_awaited && partition.journal.error.is_none() && partition.has_entries_to_seal() {
            self.commits.hurry();
        }
        if partition.journal.is_ready_to_seal() && std::mem::take(&mut partition.journal.holds_writes) {
            self.transactions.iter_mut().for_each(|transactions| transactions.should_review_held = true);
        }
    }
}
