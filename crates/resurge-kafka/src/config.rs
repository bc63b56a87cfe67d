//! The librdkafka properties of each client: our defaults, then the user's, then those that the promises rest on.

use std::ffi::CStr;
use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::config::RDKafkaLogLevel;
use resurge_core::engine::Reading;
use resurge_core::settings::{CLIENT_ID, Settings};

use crate::Error;

/// What a producer writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Dead letters, and hops.
    DeadLetters,
    /// What handlers emit.
    Outputs,
    /// Journal entries.
    Journals,
}

impl Purpose {
    /// A record may have fitted its source only by being compressed. A journal is read often, and lz4 is quick.
    pub(crate) fn codec(self) -> Option<&'static CStr> {
        [Some(c"zstd"), None, Some(c"lz4")][self as usize]
    }
}

/// A sweep reads whole batches, so this much for a single record.
const JOURNAL_BATCH_BYTES: u64 = 64 * 1024;

/// What librdkafka refuses in a share consumer. It still applies to the other clients.
const NOT_FOR_SHARE_MEMBERS: [&str; 19] = [
    "allow.auto.create.topics",
    "auto.commit.enable",
    "consume.callback.max.messages",
    "enable.auto.commit",
    "enable.partition.eof",
    "fetch.error.backoff.ms",
    "fetch.queue.backoff.ms",
    "group.instance.id",
    "group.protocol",
    "group.protocol.type",
    "group.remote.assignor",
    "heartbeat.interval.ms",
    "isolation.level",
    "message.copy.max.bytes",
    "partition.assignment.strategy",
    "session.timeout.ms",
    "socket.max.fails",
    "statistics.interval.ms",
    "topic.blacklist",
];

/// What a scan keeps queued. Its fetches are a quarter of this, and many times that once they are decompressed.
const SCAN_BYTES: u64 = 4 << 20;

const TIER_QUEUE_BYTES_MIN: u64 = 64 * 1024;

fn outside_any_group(mut config: ClientConfig) -> ClientConfig {
    // What is written waits to be read back, so the user's tuning for the source doesn't apply.
    config.set("fetch.min.bytes", "1").set("fetch.error.backoff.ms", "100").set("isolation.level", "read_committed");
    // A follower would show an entry later than the leader, and a sweep asks for what the tail has seen.
    for name in ["client.rack", "group.protocol", "group.remote.assignor", "group.instance.id", "max.poll.interval.ms"]
    {
        config.remove(name);
    }
    config
}

/// The properties of the clients for one set of settings.
#[derive(Clone)]
pub struct Config {
    settings: Settings,
}

impl Config {
    /// Has librdkafka check the user's properties.
    pub fn new(settings: &Settings) -> Result<Self, Error> {
        // Left to librdkafka, OpenSSL would free its state at exit, under the threads of clients that are still closing.
        openssl_sys::init();
        let config = Self { settings: settings.clone() };
        config.with_defaults(&[]).create_native_config()?;
        Ok(config)
    }

    fn with_defaults(&self, defaults: &[(&str, &str)]) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("client.id", CLIENT_ID).set("socket.keepalive.enable", "true");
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

    /// The properties that every consumer has, for one whose queue takes about this many bytes.
    fn fetching(&self, queue_bytes: u64) -> ClientConfig {
        let mut config = self.with_defaults(&[
            ("check.crcs", "true"),
            // The default of a second costs a factor of 13 on small records.
            ("fetch.queue.backoff.ms", "5"),
            // A resumed partition waits for the broker's long poll to end.
            ("fetch.wait.max.ms", "100"),
        ]);
        // librdkafka counts only values against the queue's size, so the record count bounds its own few hundred
        // bytes for each.
        config.set("queued.max.messages.kbytes", (queue_bytes / 1000).to_string());
        config.set("queued.min.messages", (queue_bytes / 256).to_string());
        config.set("fetch.max.bytes", (queue_bytes / 4).to_string());
        // It limits nothing in a consumer, but must not exceed the fetch size.
        config.set("message.max.bytes", (queue_bytes / 4).min(1_000_000).to_string());

        config.set("auto.offset.reset", "earliest").set("enable.partition.eof", "true");
        config.set("enable.auto.commit", "false").set("enable.auto.offset.store", "false");
        config
    }

    fn memory(&self) -> u64 {
        self.settings.memory.min(1 << 30)
    }

    /// The properties of a reader of the retry topics.
    pub fn reader(&self, reading: Reading) -> ClientConfig {
        let mut config = outside_any_group(self.fetching(self.memory() / 32));
        config
            .set("fetch.queue.backoff.ms", "1")
            .set("fetch.wait.max.ms", if reading == Reading::Tail { "100" } else { "2" });
        if reading == Reading::Sweep {
            config
                .remove("fetch.message.max.bytes")
                .set("max.partition.fetch.bytes", (2 * JOURNAL_BATCH_BYTES).to_string());
        }
        config
    }

    /// The properties of a reader for operators' commands, which looks for more this often once it is at the end.
    pub fn scanner(&self, wait: Duration) -> ClientConfig {
        let mut config = self.fetching(SCAN_BYTES);
        config.set("fetch.wait.max.ms", wait.as_millis().to_string()).set("fetch.queue.backoff.ms", "1");
        outside_any_group(config)
    }

    /// The properties of the group member.
    pub fn consumer(&self) -> ClientConfig {
        // The queue and the fetch that tops it up were measured to take about a quarter of the budget.
        self.member(&self.settings.consumer_group(), self.memory() / 16)
    }

    /// The properties of the member of one of `count` groups that read only tiers.
    pub fn tier_consumer(&self, group: &str, count: usize) -> ClientConfig {
        self.member(group, (self.memory() / 32 / count as u64).max(TIER_QUEUE_BYTES_MIN))
    }

    fn member(&self, group: &str, queue_bytes: u64) -> ClientConfig {
        let mut config = self.fetching(queue_bytes);
        let is_classic = config.get("group.protocol").is_none_or(|protocol| !protocol.eq_ignore_ascii_case("consumer"));
        if is_classic && config.get("partition.assignment.strategy").is_none() {
            config.set("partition.assignment.strategy", "cooperative-sticky");
        }
        // librdkafka refuses a poll interval below the session timeout, which is 45 s by default.
        let poll_interval = config.get("max.poll.interval.ms").and_then(|millis| millis.parse::<u32>().ok());
        if is_classic && config.get("session.timeout.ms").is_none() {
            config.set("session.timeout.ms", poll_interval.map_or(45_000, |millis| millis.min(45_000)).to_string());
        }
        config.set("group.id", group);
        config
    }

    /// The properties of a member of the share group, which asks for about this many records at a time.
    pub fn share_member(&self, records: usize) -> ClientConfig {
        let records = records.to_string();
        let mut config =
            self.with_defaults(&[("check.crcs", "true"), ("fetch.wait.max.ms", "100"), ("max.poll.records", &records)]);
        NOT_FOR_SHARE_MEMBERS.iter().for_each(|name| _ = config.remove(name));
        config.set("group.id", &self.settings.group).set("share.acknowledgement.mode", "explicit");
        config.set("fetch.max.bytes", (self.memory() / 64).to_string());
        // Not polling is how it holds back, and the broker takes back what it holds for too long anyway.
        config.set("max.poll.interval.ms", "86400000");
        config
    }

    /// The properties of a producer whose batches stay under `batch_bytes`.
    pub fn producer(&self, purpose: Purpose, batch_bytes: u64) -> ClientConfig {
        let mut config = self.with_defaults(&[
            ("partitioner", "murmur2_random"),
            ("batch.size", &batch_bytes.to_string()),
            // A key's next record waits for this one's write.
            ("linger.ms", "1"),
            // The broker judges a record's size after compression, and librdkafka before.
            ("message.max.bytes", "1000000000"),
            // Each request allocates this much for every record that is queued for its partition, sent with it or not.
            ("message.copy.max.bytes", "256"),
            // The engine sends a failed write again, and wants the broker's error rather than a timeout.
            ("retries", "2"),
            ("delivery.timeout.ms", "30000"),
            ("topic.metadata.propagation.max.ms", "3000"),
            // The engine bounds what is queued.
            ("queue.buffering.max.messages", "0"),
            ("queue.buffering.max.kbytes", "2147483647"),
        ]);
        config.set("enable.idempotence", "true");
        if let Some(codec) = purpose.codec() {
            config.remove("compression.codec").set("compression.type", codec.to_string_lossy());
            config.set("message.max.bytes", "1000000000");
        }
        if purpose == Purpose::Journals {
            config.remove("queue.buffering.max.ms").set("linger.ms", "1");
            config.set("batch.size", batch_bytes.min(JOURNAL_BATCH_BYTES).to_string());
            config.set("batch.num.messages", (JOURNAL_BATCH_BYTES / 128).to_string());
        }
        // The broker would create a retry or dead-letter topic with its default retention.
        if purpose != Purpose::Outputs || !self.settings.create_topics {
            config.set("allow.auto.create.topics", "false");
        }
        config
    }

    /// The properties of the one producer that writes everything under exactly-once.
    pub fn transactional_producer(&self, id: &str, timeout: Duration, batch_bytes: u64) -> ClientConfig {
        let mut config = self.producer(Purpose::Outputs, batch_bytes);
        let defaults = [
            // A write must fail, and its transaction be aborted, before the brokers fence the producer for it.
            (&["delivery.timeout.ms", "message.timeout.ms"][..], (timeout / 2).as_millis()),
            // The coordinator refuses a transaction until it has completed the last, which takes a few milliseconds.
            (&["retry.backoff.ms"], 5),
            (&["retries", "message.send.max.retries"], 6),
        ];
        for (names, value) in defaults {
            names
                .iter()
                .filter(|name| !self.settings.kafka.contains_key(**name))
                .for_each(|name| _ = config.remove(name));
            if names.iter().all(|name| config.get(name).is_none()) {
                config.set(names[0], value.to_string());
            }
        }
        config.set("transactional.id", id).set("transaction.timeout.ms", timeout.as_millis().to_string());
        config
            .set("batch.size", batch_bytes.to_string())
            .set("batch.num.messages", (JOURNAL_BATCH_BYTES / 64).to_string());
        config.set("message.max.bytes", "1000000000").set("allow.auto.create.topics", "false");
        config
    }

    pub(crate) fn admin(&self) -> ClientConfig {
        let mut config = self.with_defaults(&[]);
        config.set("allow.auto.create.topics", "false");
        config
    }
}
