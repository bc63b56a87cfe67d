//! A model of what resurge relies on in Kafka. It has no clock and no network: [`crate::world`] adds those.

mod fetcher;
mod group;
mod log;
mod shares;
mod transactions;

use std::collections::BTreeMap;

use resurge_core::engine::PartitionId;

pub use fetcher::{Fetch, Fetcher};
pub use group::{Epoch, Group, Protocol, Step};
pub use log::Log;
pub use shares::{Holder, RecordState, ShareGroup};
use transactions::Coordinator;
pub use transactions::{Producer, Transaction};

/// The source topics, and the group that reads them.
#[derive(Debug)]
pub struct Broker {
    /// Every source partition.
    pub logs: BTreeMap<PartitionId, Log>,
    /// Each one's partition of its retry topic.
    pub journals: BTreeMap<PartitionId, Log>,
    /// The consumer group. Beside a share group it owns the journals.
    pub group: Group,
    /// The share group, which has no members unless that is the kind of group.
    pub shares: ShareGroup,
    coordinator: Coordinator,
}

impl Broker {
    /// A broker with topics of these partition counts.
    pub fn new(partition_counts: &[usize], protocol: Protocol) -> Self {
        let (logs, journals, coordinator, shares) = Default::default();
        let mut broker = Self { logs, journals, coordinator, shares, group: Group::new(protocol) };
        for (topic, &count) in partition_counts.iter().enumerate() {
            (0..count).for_each(|_| _ = broker.add_partition(topic));
        }
        broker
    }

    /// How many partitions `topic` has.
    pub fn partition_count(&self, topic: usize) -> usize {
        self.logs.keys().filter(|id| id.topic == topic).count()
    }

    /// Gives `topic` one more partition.
    pub fn add_partition(&mut self, topic: usize) -> PartitionId {
        let id = PartitionId { topic, partition: self.partition_count(topic) as i32 };
        self.logs.insert(id, Log::default());
        self.journals.insert(id, Log::default());
        self.group.add_partition(id);
        id
    }

    /// A partition's journal.
    pub fn journal(&mut self, id: PartitionId) -> &mut Log {
        self.journals.get_mut(&id).expect("the partition exists")
    }

    /// A partition's log.
    pub fn log(&mut self, id: PartitionId) -> &mut Log {
        self.logs.get_mut(&id).expect("the partition exists")
    }
}
