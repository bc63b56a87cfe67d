//! Reading topic settings, and creating, growing and trimming topics.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::time::Duration;

use futures_executor::block_on;
use rdkafka::admin::{AdminClient, AdminOptions, NewPartitions, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::metadata::MetadataPartition;
use rdkafka::types::RDKafkaErrorCode as Code;
use rdkafka::{Offset, TopicPartitionList};
use resurge_core::topics::Needed;

use crate::{Config, Error};

/// A client for the few moments in which topics are checked. Every method blocks, for a limited time.
pub struct Admin(AdminClient<DefaultClientContext>);

const TIMEOUT: Duration = Duration::from_secs(15);

fn options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(TIMEOUT)).operation_timeout(Some(TIMEOUT))
}

impl Admin {
    /// A client with the user's properties.
    pub fn new(config: &Config) -> Result<Self, Error> {
        Ok(Self(config.admin().create()?))
    }

    /// Asks about these topics as a producer does, so that brokers which create topics when asked do that.
    pub fn mention<'a>(config: &Config, topics: impl IntoIterator<Item = &'a str>) -> Result<(), Error> {
        let admin = Self(config.admin().set("allow.auto.create.topics", "true").create()?);
        topics.into_iter().try_for_each(|topic| admin.connect(topic))
    }

    /// An admin request alone would sit for a second before the client connects.
    fn connect(&self, topic: &str) -> Result<(), Error> {
        Ok(self.0.inner().fetch_metadata(Some(topic), TIMEOUT).map(drop)?)
    }

    /// A topic's settings. They are empty where the broker doesn't give them, as when we may not read them.
    pub fn topic_config(&self, topic: &str) -> Result<BTreeMap<String, String>, Error> {
        self.connect(topic)?;
        let resources = match block_on(self.0.describe_configs([&ResourceSpecifier::Topic(topic)], &options())) {
            Err(error) if error.rdkafka_error_code() == Some(Code::UnsupportedFeature) => Vec::new(),
            Err(rdkafka::error::KafkaError::AdminOp(Code::UnsupportedFeature)) => Vec::new(),
            other => other?,
        };
        let entries = resources.into_iter().flatten().flat_map(|resource| resource.entries);
        Ok(entries.filter_map(|entry| Some((entry.name, entry.value?))).collect())
    }

    /// Creates the topic, and returns whether we did so and not another member.
    pub fn create(&self, topic: &Needed) -> Result<bool, Error> {
        self.connect(&topic.name)?;
        let config = topic.config();
        let new = NewTopic::new(&topic.name, topic.partitions as i32, TopicReplication::Fixed(topic.replicas as i32));
        let new = config.iter().fold(new, |new, (name, value)| new.set(name, value));
        match block_on(self.0.create_topics([&new], &options()))?.pop() {
            Some(Err((_, Code::TopicAlreadyExists))) => Ok(false),
            Some(Err((_, code))) => Err(Error::of_code(code, code.to_string())),
            _ => Ok(true),
        }
    }

    /// Gives the topic this many partitions, and returns whether it had fewer.
    pub fn grow(&self, topic: &str, partitions: usize) -> Result<bool, Error> {
        match block_on(self.0.create_partitions([&NewPartitions::new(topic, partitions)], &options()))?.pop() {
            Some(Err((_, Code::InvalidPartitions))) => Ok(false),
            Some(Err((_, code))) => Err(Error::of_code(code, code.to_string())),
            _ => Ok(true),
        }
    }

    /// Deletes the records before these offsets, each given with its topic and partition.
    ///
    /// A partition that has no leader is left for its next trim.
    pub fn trim<'a>(&self, offsets: impl IntoIterator<Item = (&'a str, i32, i64)>) -> Result<(), Error> {
        let (mut list, mut described) = (TopicPartitionList::new(), BTreeMap::new());
        for (topic, partition, offset) in offsets {
            // librdkafka looks for an unknown leader on our thread and on its own at once, without a lock.
            let metadata = match described.entry(topic) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(place) => place.insert(self.0.inner().fetch_metadata(Some(topic), TIMEOUT)?),
            };
            let is_led = |it: &MetadataPartition| metadata.brokers().iter().any(|broker| broker.id() == it.leader());
            if metadata.topics().iter().flat_map(|it| it.partitions()).any(|it| it.id() == partition && is_led(it)) {
                list.add_partition_offset(topic, partition, Offset::Offset(offset))?;
            }
        }
        if list.count() == 0 {
            return Ok(());
        }
        Ok(block_on(self.0.delete_records(&list, &options()))?.elements().iter().try_for_each(|it| it.error())?)
    }
}
