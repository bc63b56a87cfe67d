//! Reading topic settings and creating topics.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_executor::block_on;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::types::RDKafkaErrorCode as Code;
use resurge_core::topics::Needed;

use crate::{Config, Error};

/// A client for the few moments in which topics are checked. Every method blocks, for a limited time.
pub struct Admin(AdminClient<DefaultClientContext>);

fn options() -> AdminOptions {
    let limit = Some(Duration::from_secs(15));
    AdminOptions::new().request_timeout(limit).operation_timeout(limit)
}

impl Admin {
    /// A client with the user's properties.
    pub fn new(config: &Config) -> Result<Self, Error> {
        Ok(Self(config.admin().create()?))
    }

    /// A topic's settings. They are empty where the broker doesn't give them, as when we may not read them.
    pub fn topic_config(&self, topic: &str) -> Result<BTreeMap<String, String>, Error> {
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
        let config = topic.config();
        let new = NewTopic::new(&topic.name, topic.partitions as i32, TopicReplication::Fixed(topic.replicas as i32));
        let new = config.iter().fold(new, |new, (name, value)| new.set(name, value));
        match block_on(self.0.create_topics([&new], &options()))?.pop() {
            Some(Err((_, Code::TopicAlreadyExists))) => Ok(false),
            Some(Err((_, code))) => Err(Error::of_code(code, code.to_string())),
            _ => Ok(true),
        }
    }
}
