//! The librdkafka properties of each client: our defaults, then the user's, then those that the promises rest on.

use rdkafka::ClientConfig;
use rdkafka::config::RDKafkaLogLevel;
use resurge_core::engine::WriteKind;
use resurge_core::settings::Settings;

use crate::Error;

/// The properties of the clients for one set of settings.
#[derive(Clone)]
pub struct Config {
    settings: Settings,
}

impl Config {
    /// Has librdkafka check the user's properties.
    pub fn new(settings: &Settings) -> Result<Self, Error> {
        let config = Self { settings: settings.clone() };
        config.with_defaults(&[]).create_native_config()?;
        Ok(config)
    }

    fn with_defaults(&self, defaults: &[(&str, &str)]) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("client.id", "resurge").set("socket.keepalive.enable", "true");
        // librdkafka's 10 s would let a broker that is back go unnoticed for long.
        config.set("reconnect.backoff.max.ms", "2000");
        // New partitions and recreated topics are noticed through this, every 5 minutes by default.
        config.set("topic.metadata.refresh.interval.ms", "10000");
        for (name, value) in defaults {
            config.set(*name, *value);
        }
        for (name, value) in &self.settings.kafka {
            config.set(name, value.expose());
        }
        config.set("bootstrap.servers", &self.settings.brokers);
        let debugs = self.settings.kafka.contains_key("debug");
        config.set_log_level(if debugs { RDKafkaLogLevel::Debug } else { RDKafkaLogLevel::Notice });
        config
    }

    /// The properties of the group member.
    pub fn consumer(&self) -> ClientConfig {
        let mut config = self.with_defaults(&[
            ("check.crcs", "true"),
            // The default of a second costs a factor of 13 on small records.
            ("fetch.queue.backoff.ms", "5"),
            // A resumed partition waits for the broker's long poll to end.
            ("fetch.wait.max.ms", "100"),
        ]);
        let is_classic = config.get("group.protocol").is_none_or(|protocol| !protocol.eq_ignore_ascii_case("consumer"));
        if is_classic && config.get("partition.assignment.strategy").is_none() {
            config.set("partition.assignment.strategy", "cooperative-sticky");
        }
        // librdkafka refuses a poll interval below the session timeout, which is 45 s by default.
        let poll_interval = config.get("max.poll.interval.ms").and_then(|millis| millis.parse::<u32>().ok());
        if is_classic && config.get("session.timeout.ms").is_none() {
            config.set("session.timeout.ms", poll_interval.map_or(45_000, |millis| millis.min(45_000)).to_string());
        }

        // The queue and the fetch that tops it up take about a quarter of the budget. librdkafka counts only values
        // against the queue's size, so the record count bounds its own few hundred bytes for each.
        let memory = self.settings.memory.min(1 << 30);
        let fetch_bytes = memory / 64;
        config.set("queued.max.messages.kbytes", (memory / 16 / 1000).to_string());
        config.set("queued.min.messages", (memory / 4096).to_string());
        config.set("fetch.max.bytes", fetch_bytes.to_string());
        // It limits nothing in a consumer, but must not exceed the fetch size.
        config.set("message.max.bytes", fetch_bytes.min(1_000_000).to_string());

        config.set("group.id", &self.settings.group).set("auto.offset.reset", "earliest");
        config.set("enable.auto.commit", "false").set("enable.auto.offset.store", "false");
        config.set("enable.partition.eof", "true");
        config
    }

    /// The properties of a producer whose batches stay under `batch_bytes`.
    pub fn producer(&self, kind: WriteKind, batch_bytes: u64) -> ClientConfig {
        let mut config = self.with_defaults(&[
            ("partitioner", "murmur2_random"),
            ("batch.size", &batch_bytes.to_string()),
            // A key's next record waits for this one's write.
            ("linger.ms", "1"),
            // The broker judges a record's size after compression, and librdkafka before.
            ("message.max.bytes", "1000000000"),
            // The engine sends a failed write again, and wants the broker's error rather than a timeout.
            ("retries", "2"),
            ("delivery.timeout.ms", "30000"),
            ("topic.metadata.propagation.max.ms", "3000"),
            // The engine bounds what is queued.
            ("queue.buffering.max.messages", "0"),
            ("queue.buffering.max.kbytes", "2147483647"),
        ]);
        config.set("enable.idempotence", "true");
        if kind == WriteKind::DeadLetter {
            // A record may have fitted its source only by being compressed.
            config.remove("compression.codec").set("compression.type", "zstd").set("message.max.bytes", "1000000000");
        }
        // The broker would create a dead-letter topic with its default retention.
        if kind == WriteKind::DeadLetter || !self.settings.create_topics {
            config.set("allow.auto.create.topics", "false");
        }
        config
    }

    pub(crate) fn admin(&self) -> ClientConfig {
        let mut config = self.with_defaults(&[]);
        config.set("allow.auto.create.topics", "false");
        config
    }
}
