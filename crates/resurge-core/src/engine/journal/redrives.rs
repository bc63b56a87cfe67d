//! A consumer group's redrives. Each is parked from the moment that its request is stored, and no commit speaks of it.

use std::collections::HashSet;

use foldhash::fast::FixedState;

use crate::engine::entry::Phase;
use crate::engine::memory::Memory;
use crate::engine::partition::Partition;
use crate::engine::{Engine, Ownership};
use crate::journal::Request;
use crate::record::Fetched;
use crate::time::Time;

impl Engine {
    pub(super) fn take_redrive(&mut self, ownership: Ownership, record: &Fetched, request: &Request<'_>) {
        let partition = self.partitions.expect(ownership);
        if request.parked.redrive.is_none() || request.addressee != self.topics[partition.id.topic].addressee {
            return;
        }
        if !partition.journal.is_restored() {
            return self.restore_parked(ownership, record, &request.parked);
        }
        let slot = self.add_slot(ownership, record, &request.parked);
        let partition = self.partitions.expect(ownership);
        partition.journal.arrivals.push(slot);
        (partition.journal.has_work, partition.is_dirty) = (true, true);
    }
}

impl Partition {
    /// Puts redriven records at the ends of their lanes.
    ///
    /// That moves a lane into the index. Under exactly-once it waits for a head whose writes were sent in place, since
    /// their transaction may have no room for a `done`.
    pub(super) fn admit_redrives(&mut self, memory: &mut Memory, now: Time) {
        if self.journal.arrivals.is_empty() {
            return;
        }
        let holes = self.ledger.holes().filter(|_| self.journal.is_transactional);
        let writing = holes.filter(|(index, it)| matches!(it.phase, Phase::Writing(_)) && !self.has_slot(*index));
        let busy: HashSet<_, FixedState> = writing.filter_map(|(_, entry)| entry.lane).collect();
        for slot in std::mem::take(&mut self.journal.arrivals) {
            match self.journal.index[slot].lane {
                Some(lane) if busy.contains(&lane) => self.journal.arrivals.push(slot),
                _ => self.wake(slot, memory, now),
            }
        }
    }
}
