//! The memory budget, and each partition's part in it.
//!
//! A third of the budget is for fetched records and a twelfth for writes and failures; the Kafka client and the allocator were
//! measured to need the rest. Half of the records' part goes to whoever comes first and half is divided evenly, so
//! that a stuck partition can't starve the others.

use crate::record::Payload;

/// What a record costs beyond its bytes: its place in the backlog or the ledger, and the allocator's share.
const RECORD_OVERHEAD: usize = 160;

/// Shares are never larger than for this many partitions, which leaves room for those assigned later.
const PARTITIONS_MIN: usize = 4;

pub(super) struct Memory {
    record_limit: usize,
    share: usize,
    /// The cost of all fetched, unfinished records.
    pub records: usize,
    /// The cost of the failures that unfinished records carry.
    pub failures: usize,
    /// The cost of all unconfirmed writes.
    pub writes: usize,
    /// The cost of those that the Kafka client has now, rather than waiting to be sent again.
    pub writes_in_flight: usize,
}

#[inline]
pub(super) fn cost(payload: &Payload) -> usize {
    payload.size() + RECORD_OVERHEAD
}

impl Memory {
    pub fn new(budget: u64) -> Self {
        Self {
            record_limit: usize::try_from(budget / 3).unwrap_or(usize::MAX / 2),
            share: 0,
            records: 0,
            failures: 0,
            writes: 0,
            writes_in_flight: 0,
        }
    }

    pub fn divide_among(&mut self, partitions: usize) {
        self.share = self.record_limit / 2 / partitions.max(PARTITIONS_MIN);
    }

    /// Whether a partition whose records cost `held` may take one more that costs `cost`.
    #[inline]
    pub fn has_room(&self, held: usize, cost: usize) -> bool {
        let total = self.records + cost;
        let is_own_share = held == 0 || held + cost <= self.share;
        // A record larger than the whole budget is still handled, alone.
        total <= self.record_limit / 2 || (is_own_share && total <= self.record_limit) || self.records == 0
    }

    /// Whether a paused partition has drained enough to be worth a new fetch, as pausing drops prefetched data.
    #[inline]
    pub fn has_drained(&self, held: usize, held_at_pause: usize) -> bool {
        held <= held_at_pause / 2 || self.records <= self.record_limit / 4
    }

    /// Whether writes set the pace. Records taken now would only pile up until their partitions were paused.
    pub fn writes_lag(&self) -> bool {
        self.writes_in_flight > self.record_limit / 4
    }

    /// Whether a partition whose writes and failures cost `own` must wait for them before it starts new records.
    #[inline]
    pub fn extras_are_full(&self, own: usize) -> bool {
        self.writes + self.failures > self.record_limit / 4 && own > self.share / 2
    }
}
