//! librdkafka's mock cluster, for demonstrations.

use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{BaseProducer, BaseRecord, DefaultProducerContext, Producer};

use crate::Error;

/// A broker inside this process, on loopback.
///
/// It keeps 5 MiB per partition and differs from Kafka in ways that matter, so it is for showing, not for testing.
pub struct EmbeddedBroker {
    producer: BaseProducer,
    cluster: MockCluster<'static, DefaultProducerContext>,
}

impl EmbeddedBroker {
    /// Starts it, with these topics of one partition each. It can't create others later.
    pub fn start(topics: &[&str]) -> Result<Self, Error> {
        let cluster = MockCluster::new(1)?;
        topics.iter().try_for_each(|topic| cluster.create_topic(topic, 1, 1))?;
        Ok(Self {
            producer: ClientConfig::new().set("bootstrap.servers", cluster.bootstrap_servers()).create()?,
            cluster,
        })
    }

    /// Its address.
    pub fn brokers(&self) -> String {
        self.cluster.bootstrap_servers()
    }

    /// Writes keys and values to `topic`, and waits until they are stored.
    pub fn produce<'a>(&self, topic: &str, records: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<(), Error> {
        for (key, value) in records {
            self.producer.send(BaseRecord::to(topic).key(key).payload(value)).map_err(|(error, _)| error)?;
        }
        Ok(self.producer.flush(Duration::from_secs(10))?)
    }
}
