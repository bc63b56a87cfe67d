//! Hops on their way into Spring's tiers. The model has one group, so a run with faults needs `groups = "shared"`.

use std::time::Duration;

use resurge_core::engine::{PartitionId, Write, WriteKind};
use resurge_core::record::{Fetched, Payload};
use resurge_core::spring::HopReader;

use super::{Handlers, World};
use crate::history::{Event, MemberId, Position};

impl<H: Handlers> World<H> {
    /// Makes a hop or a request readable, and returns whether the write was one.
    pub(super) fn store_forwarded(&mut self, member: MemberId, write: &Write, origin: Position) -> bool {
        if !matches!(write.kind, WriteKind::Hop | WriteKind::Request) {
            return false;
        }
        let (plan, payload) = (self.members[member].plan.clone(), write.payload.clone());
        let Some(topic) = plan.index_of(&write.topic) else {
            self.append_to_journal(
                PartitionId { partition: write.partition.unwrap_or(0), ..origin.partition },
                payload,
            );
            return true;
        };
        let by_key = payload.key().map_or(0, <[u8]>::len) % self.broker.partition_count(topic);
        let partition = PartitionId { topic, partition: write.partition.unwrap_or(by_key as i32) };
        let offset = self.append_hop(partition, payload.clone(), self.members[member].skew);
        let reader = HopReader::new(&plan, origin.partition.topic, 0);
        let own = reader.delivery(partition, &Fetched { offset, timestamp: 0, payload }, 1);
        self.record(Event::Forwarded(origin, Position { partition, offset }, own.record.payload));
        true
    }

    /// Adds a hop to a tier's partition, and returns its offset.
    pub(super) fn append_hop(&mut self, partition: PartitionId, hop: Payload, skew: Duration) -> i64 {
        self.wake_all();
        self.broker.log(partition).append((self.now + skew).millis() as i64, hop)
    }
}
