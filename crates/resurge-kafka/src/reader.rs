//! Reads chosen partitions from chosen offsets, outside any group.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::types::RDKafkaType;
use rdkafka_sys as sys;
use resurge_core::engine::PartitionId;

use crate::consumer::Shared;
use crate::native::{self, Queue, Topic, Wake, check};
use crate::{Error, Fetch, Fetcher, Lookup};

/// A consumer with no group. Dropping it may block briefly.
pub struct Reader {
    reading: BTreeSet<PartitionId>,
    /// By their index among the names. Declared before the client, so that they are dropped before it.
    topics: BTreeMap<usize, Topic>,
    fetcher: Fetcher,
    shared: Arc<Shared>,
}

impl Reader {
    /// A client for `topics`, which a [`PartitionId`] refers to by index. `wake` is called when it has something.
    pub fn new(config: &ClientConfig, topics: &[impl AsRef<str>], wake: Wake) -> Result<Self, Error> {
        let client = native::client(config, RDKafkaType::RD_KAFKA_CONSUMER, 0)?;
        let events = Queue::main(&client).waking(wake.clone());
        let shared = Shared::new(client, events, topics, wake);
        Ok(Self { reading: BTreeSet::new(), topics: BTreeMap::new(), fetcher: Fetcher::new(shared.clone()), shared })
    }

    /// Asks the brokers about topics and offsets.
    pub fn lookup(&self) -> Lookup {
        Lookup(self.shared.clone())
    }

    /// Reads a partition from `offset`, or from its first record. What was prefetched of it is dropped.
    pub fn read(&mut self, id: PartitionId, offset: Option<i64>) -> Result<(), Error> {
        if !self.topics.contains_key(&id.topic) {
            self.topics.insert(id.topic, Topic::new(&self.shared.client, &self.shared.topics[id.topic], None)?);
        }
        let (topic, offset) = (self.topics[&id.topic].ptr(), offset.unwrap_or(sys::RD_KAFKA_OFFSET_BEGINNING.into()));
        // SAFETY: the topic and the queue are live.
        unsafe {
            if !self.reading.insert(id) {
                return check(sys::rd_kafka_seek(topic, id.partition, offset, 0));
            }
            match sys::rd_kafka_consume_start_queue(topic, id.partition, offset, self.shared.records.ptr()) {
                0 => Ok(()),
                _ => check(sys::rd_kafka_last_error()),
            }
        }
    }

    /// Stops reading a partition.
    pub fn stop(&mut self, id: PartitionId) {
        if self.reading.remove(&id) {
            // SAFETY: the topic is live.
            unsafe { sys::rd_kafka_consume_stop(self.topics[&id.topic].ptr(), id.partition) };
        }
    }

    /// As [`Fetcher::poll`].
    pub fn poll(&mut self, deliver: impl FnMut(PartitionId, i64, Fetch<'_>)) -> bool {
        let has_records = self.fetcher.poll(deliver);
        while !has_records && let Some(event) = self.shared.events.poll(Duration::ZERO) {
            event.log();
        }
        has_records
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.reading.clone().into_iter().for_each(|id| self.stop(id));
    }
}
