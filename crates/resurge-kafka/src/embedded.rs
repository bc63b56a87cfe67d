//! librdkafka's mock cluster, for demonstrations.

use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka_sys as sys;

use crate::Error;

/// A broker inside this process, on loopback.
///
/// It keeps 5 MiB per partition and differs from Kafka in ways that matter, so it is for showing, not for testing.
pub struct EmbeddedBroker {
    /// It owns the cluster.
    producer: BaseProducer,
    brokers: String,
}

impl EmbeddedBroker {
    /// Starts it, with these topics of one partition each. It can't create others later.
    pub fn start(topics: &[&str]) -> Result<Self, Error> {
        let producer: BaseProducer = ClientConfig::new().set("test.mock.num.brokers", "1").create()?;
        let cluster = producer.client().mock_cluster().expect("the property made one");
        topics.iter().try_for_each(|topic| cluster.create_topic(topic, 1, 1))?;
        // SAFETY: the client is live, and owns the cluster. Questions about topics go to the controller.
        unsafe {
            sys::rd_kafka_mock_set_controller_id(sys::rd_kafka_handle_mock_cluster(producer.client().native_ptr()), 1)
        };
        let brokers = cluster.bootstrap_servers();
        drop(cluster);
        Ok(Self { producer, brokers })
    }

    /// Its address.
    pub fn brokers(&self) -> &str {
        &self.brokers
    }

    /// Writes keys and values to `topic`, and waits until they are stored.
    pub fn produce<'a>(&self, topic: &str, records: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<(), Error> {
        for (key, value) in records {
            self.producer.send(BaseRecord::to(topic).key(key).payload(value)).map_err(|(error, _)| error)?;
        }
        Ok(self.producer.flush(Duration::from_secs(10))?)
    }
}
