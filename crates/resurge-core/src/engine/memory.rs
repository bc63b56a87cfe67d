//! The memory budget, and each partition's part in it.
//!
//! The index of parked records comes off the top, and takes half at most. Of the rest, a third is for fetched records
//! and the payloads of parked ones, a twelfth for writes and failures, and a sixth for a transaction's writes; the
//! Kafka clients and the allocator were measured to need what is left.
//! Half of the records' part goes to whoever comes first and half is divided evenly, so
//! that a stuck partition can't starve the others.

use crate::record::Payload;

/// What a record costs beyond its bytes: its place in the backlog or the ledger, and the allocator's share.
const RECORD_OVERHEAD: usize = 160;

/// What a parked record takes of the index: its slot, and its place among the lanes and on the agenda.
pub(crate) const SLOT_COST: usize = 64;

/// Shares are never larger than for this many partitions, which leaves room for those assigned later.
const PARTITIONS_MIN: usize = 4;

pub(super) struct Memory {
    budget: usize,
    record_limit: usize,
    share: usize,
    /// The cost of the index.
    pub slots: usize,
    /// The cost of the parked records that are in memory.
    pub loaded: usize,
    /// How many partitions have parked records.
    pub sharers: usize,
    /// The cost of all fetched, unfinished records.
    pub records: usize,
    /// The cost of the failures that unfinished records carry.
    pub failures: usize,
    /// The cost of all unconfirmed writes.
    pub writes: usize,
    /// The cost of those that the Kafka client has now, rather than waiting to be sent again.
    pub writes_in_flight: usize,
    /// The cost of the writes that are stored, and wait for their transaction to commit.
    pub kept: usize,
}

#[inline]
pub(super) fn cost(payload: &Payload) -> usize {
    payload.size() + RECORD_OVERHEAD
}

impl Memory {
    pub fn new(budget: u64) -> Self {
        let budget = usize::try_from(budget).unwrap_or(usize::MAX).min(usize::MAX / 16);
        Self {
            budget,
            record_limit: budget / 3,
            share: 0,
            slots: 0,
            loaded: 0,
            sharers: 0,
            records: 0,
            failures: 0,
            writes: 0,
            writes_in_flight: 0,
            kept: 0,
        }
    }

    pub fn divide_among(&mut self, partitions: usize, slots: usize) {
        self.slots = slots * SLOT_COST;
        self.record_limit = (self.budget - self.slots.min(self.budget / 2)) / 3;
        self.share = self.record_limit / 2 / partitions.max(PARTITIONS_MIN);
    }

    /// Whether a partition whose parked records take `own` may hold `cost` more, within some eighths of its room.
    pub fn may_load(&self, own: usize, cost: usize, eighths: usize) -> bool {
        let limit = self.record_limit / 4 * 3;
        own + cost <= limit / self.sharers.max(1) * eighths / 8 && self.loaded + cost <= limit
    }

    /// Whether it may keep what it has. Partitions are fetched in bursts, so one may use room that the others don't.
    pub fn may_keep(&self, own: usize, eighths: usize) -> bool {
        self.loaded <= self.record_limit / 16 * eighths || self.may_load(own, 0, eighths)
    }

    /// How much one run of journal entries may take, when others that take `others` are on their way.
    pub fn run_cost_max(&self, others: usize) -> usize {
        (self.record_limit / 8).saturating_sub(others).max(self.share / 4)
    }

    /// Whether runs that take this much leave no room for another. The Kafka clients hold each about three times.
    pub fn runs_are_full(&self, runs: usize) -> bool {
        runs > self.record_limit / 6
    }

    /// Whether a partition whose records cost `held` is close to being paused.
    pub fn is_short(&self, held: usize) -> bool {
        self.is_well_stocked() && held > self.share / 2
    }

    /// Whether enough has been fetched that more would soon pause a partition.
    pub fn is_well_stocked(&self) -> bool {
        self.records > self.record_limit / 4
    }

    /// Whether a partition whose records cost `held` may take one more that costs `cost`.
    #[inline]
    pub fn has_room(&self, held: usize, cost: usize) -> bool {
        let (records, limit) = (self.records + cost, self.record_limit);
        let is_spare = records + self.loaded.saturating_sub(limit / 4) <= limit / 2;
        let is_own_share = held == 0 || held + cost <= self.share;
        // A record larger than the whole budget is still handled, alone.
        is_spare || (is_own_share && records + self.loaded <= limit) || self.records == 0
    }

    /// Whether a paused partition has drained enough to be worth a new fetch, as pausing drops prefetched data.
    #[inline]
    pub fn has_drained(&self, held: usize, held_at_pause: usize) -> bool {
        held <= held_at_pause / 2 || self.records <= self.record_limit / 4
    }

    /// Whether a share group's records, which take `leased`, leave room for another batch.
    pub fn may_acquire(&self, leased: usize) -> bool {
        leased <= self.record_limit / 4 && !self.writes_lag()
    }

    /// Whether writes set the pace. Records taken now would only pile up until their partitions were paused.
    pub fn writes_lag(&self) -> bool {
        self.writes_in_flight > self.record_limit / 4
    }

    /// Whether so many writes are yet to be sent that more would make no better batch.
    pub fn has_writes_to_batch(&self) -> bool {
        self.writes > self.writes_in_flight + self.record_limit / 12
    }

    /// Whether a transaction must commit now, to make room.
    pub fn kept_are_full(&self) -> bool {
        self.kept > self.record_limit / 2
    }

    /// Whether a partition whose writes and failures cost `own` must wait for them before it starts new records.
    #[inline]
    pub fn extras_are_full(&self, own: usize) -> bool {
        self.writes + self.failures > self.record_limit / 4 && own > self.share / 2
    }
}
