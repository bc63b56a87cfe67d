use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rdkafka::admin::{AdminClient, AdminOptions, NewPartitions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::{Headers, OwnedMessage};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use resurge_core::engine::Commit;
use resurge_core::progress::ProgressMap;
use resurge_core::record::Payload;
use resurge_core::time::Time;
use testbed::{Cluster, Options};

use super::*;

/// The cluster that all tests share.
pub fn shared_cluster() -> Cluster {
    Cluster::find(&testbed::test_cluster_dir()).expect("these tests need Kafka: run them with `cargo xtask test`")
}

/// Held by a test that loads the machine, so that only one does at a time.
pub fn heavy() -> MutexGuard<'static, ()> {
    static HEAVY: Mutex<()> = Mutex::new(());
    HEAVY.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A cluster for one test, which may break it.
pub struct OwnCluster {
    pub cluster: Cluster,
    pub port: u16,
    _turn: Option<MutexGuard<'static, ()>>,
}

impl OwnCluster {
    /// With `proxied`, its clients can come through [`Proxy::start`].
    pub fn start(nodes: u16, proxied: bool) -> Self {
        Self::with(nodes, proxied, "")
    }

    pub fn with(nodes: u16, proxied: bool, properties: &'static str) -> Self {
        static PORT: AtomicU16 = AtomicU16::new(19200);
        let (turn, port) = ((nodes > 1).then(heavy), PORT.fetch_add(20, Ordering::Relaxed));
        let options = Options { nodes, proxy_port: proxied.then_some(port + 19), properties, ..Options::single(port) };
        Self {
            cluster: Cluster::start(&testbed::work_dir().join(format!("own-{port}")), &options).unwrap(),
            port,
            _turn: turn,
        }
    }
}

impl Drop for OwnCluster {
    fn drop(&mut self) {
        self.cluster.stop();
    }
}

/// A source topic, and a group of the same name.
pub struct Topic {
    pub brokers: String,
    pub name: String,
    pub dlt: String,
    pub retry: String,
    admin: AdminClient<DefaultClientContext>,
    reader: BaseConsumer,
}

impl Topic {
    pub fn new(partitions: i32) -> Self {
        Self::with(partitions, &[])
    }

    pub fn with(partitions: i32, config: &[(&str, &str)]) -> Self {
        Self::on(&shared_cluster(), partitions, config)
    }

    pub fn on(cluster: &Cluster, partitions: i32, config: &[(&str, &str)]) -> Self {
        let (brokers, name) = (cluster.brokers(), format!("t{:012x}", fastrand::u64(..1 << 48)));
        let mut client = ClientConfig::new();
        client
            .set("bootstrap.servers", &brokers)
            .set("allow.auto.create.topics", "false")
            .set("reconnect.backoff.max.ms", "500");
        let admin = client.create().unwrap();
        let reader = client.set("group.id", &name).set("enable.auto.commit", "false").create().unwrap();
        let topic = Self {
            dlt: format!("{name}-{name}-dlt"),
            retry: format!("{name}-{name}-retry"),
            brokers,
            name,
            admin,
            reader,
        };
        topic.create(&topic.name, partitions, config);
        topic
    }

    pub fn client(&self) -> ClientConfig {
        let mut client = ClientConfig::new();
        client.set("bootstrap.servers", &self.brokers).set("message.max.bytes", "20000000");
        client
    }

    pub fn create(&self, name: &str, partitions: i32, config: &[(&str, &str)]) {
        let new = NewTopic::new(name, partitions, TopicReplication::Fixed(-1));
        let new = config.iter().fold(new, |new, (key, value)| new.set(key, value));
        RUNTIME.block_on(self.admin.create_topics([&new], &AdminOptions::new())).unwrap().remove(0).unwrap();
        eventually("the topic shows", || self.partitions(name) == partitions);
    }

    pub fn create_retry_topic(&self, partitions: i32, config: &[(&str, &str)]) {
        self.create(
            &self.retry,
            partitions,
            &[&[("retention.ms", "-1"), ("max.message.bytes", "4000000")], config].concat(),
        );
    }

    /// How many records the retry topic holds.
    pub fn journal_size(&self) -> i64 {
        let size = |partition| {
            self.reader
                .fetch_watermarks(&self.retry, partition, millis(5000))
                .map_or(i64::from(i32::MAX), |(low, high)| high - low)
        };
        (0..self.partitions(&self.retry)).map(size).sum()
    }

    /// It may be back before anyone has seen it gone.
    pub fn delete_unseen(&self, name: &str) {
        RUNTIME.block_on(self.admin.delete_topics(&[name], &AdminOptions::new())).unwrap().remove(0).unwrap();
    }

    pub fn delete(&self, name: &str) {
        self.delete_unseen(name);
        eventually("the topic is gone", || self.partitions(name) == 0);
    }

    pub fn grow(&self, partitions: i32) {
        let more = NewPartitions::new(&self.name, partitions as usize);
        RUNTIME.block_on(self.admin.create_partitions([&more], &AdminOptions::new())).unwrap().remove(0).unwrap();
        eventually("the partitions show", || self.partitions(&self.name) == partitions);
    }

    pub fn delete_before(&self, offset: i64) {
        let mut list = TopicPartitionList::new();
        list.add_partition_offset(&self.name, 0, Offset::Offset(offset)).unwrap();
        RUNTIME.block_on(self.admin.delete_records(&list, &AdminOptions::new())).unwrap();
    }

    pub fn config(&self, name: &str, key: &str) -> String {
        let resource = rdkafka::admin::ResourceSpecifier::Topic(name);
        let configs = RUNTIME.block_on(self.admin.describe_configs([&resource], &AdminOptions::new())).unwrap();
        configs[0].as_ref().unwrap().get(key).unwrap().value.clone().unwrap()
    }

    /// Runs one of Kafka's Java tools.
    pub fn tool(&self, class: &str, arguments: &str) -> String {
        testbed::java::tool(class, &self.brokers, &arguments.split(' ').collect::<Vec<_>>()).unwrap()
    }

    pub fn partitions(&self, name: &str) -> i32 {
        let metadata = self.reader.fetch_metadata(Some(name), millis(2000));
        metadata.map_or(-1, |metadata| metadata.topics()[0].partitions().len() as i32)
    }

    /// Records with these keys, in turn over the partitions, each with its number as its value.
    pub fn produce(&self, keys: impl IntoIterator<Item = impl ToString>) {
        let partitions = self.partitions(&self.name);
        let number =
            |(number, key): (i32, _)| (number % partitions, ToString::to_string(&key), number.to_string().into_bytes());
        self.produce_with(&[], (0..).zip(keys).map(number));
    }

    /// Records as (partition, key, value), from a producer with these properties.
    pub fn produce_with(&self, properties: &[(&str, &str)], records: impl IntoIterator<Item = (i32, String, Vec<u8>)>) {
        let mut client = self.client();
        client.set("enable.idempotence", "true").set("queue.buffering.max.kbytes", "65536");
        let producer: BaseProducer =
            properties.iter().fold(&mut client, |client, (key, value)| client.set(*key, *value)).create().unwrap();
        for (partition, key, value) in records {
            let mut record = BaseRecord::to(&self.name).partition(partition).key(&key).payload(&value);
            while let Err((error, unsent)) = producer.send(record) {
                assert_eq!(error.rdkafka_error_code(), Some(rdkafka::types::RDKafkaErrorCode::QueueFull));
                producer.poll(millis(5));
                record = unsent;
            }
        }
        producer.flush(PATIENCE).unwrap();
    }

    /// Records that the safe client can't express.
    pub fn produce_exactly(&self, payloads: &[Payload]) {
        let mut settings = resurge::Settings::default();
        settings.brokers = self.brokers.clone();
        let config = resurge_kafka::Config::new(&settings).unwrap().producer(resurge_kafka::Purpose::Outputs, 100_000);
        let mut producer = resurge_kafka::Producer::new(&config, Arc::new(|| ())).unwrap();
        payloads.iter().for_each(|payload| {
            producer.send((&self.name.as_str().into(), None), payload, payload.headers(), 0).unwrap()
        });
        let mut confirmed = 0;
        eventually("the records are stored", || {
            producer.poll(|_, result| confirmed += result.map(|()| 1).unwrap());
            confirmed == payloads.len()
        });
    }

    pub fn ends(&self, name: &str) -> Vec<i64> {
        let end = |partition| self.reader.fetch_watermarks(name, partition, millis(5000)).map_or(-2, |(_, high)| high);
        (0..self.partitions(name)).map(end).collect()
    }

    /// The group's offset and metadata for each partition; -1 for none.
    pub fn commits(&self) -> Vec<(i64, String)> {
        let mut list = TopicPartitionList::new();
        list.add_partition_range(&self.name, 0, self.partitions(&self.name).max(1) - 1);
        let mut answer = None;
        // The coordinator may be moving.
        eventually("the commits can be read", || {
            answer = self.reader.committed_offsets(list.clone(), PATIENCE).ok();
            answer.is_some()
        });
        let list = answer.unwrap();
        list.elements().iter().map(|it| (it.offset().to_raw().unwrap().max(-1), it.metadata().to_owned())).collect()
    }

    pub fn committed(&self) -> Vec<i64> {
        self.commits().into_iter().map(|(offset, _)| offset).collect()
    }

    pub fn commit(&self, offset: i64, metadata: &str) {
        let mut list = TopicPartitionList::new();
        let mut element = list.add_partition(&self.name, 0);
        element.set_offset(Offset::Offset(offset)).unwrap();
        element.set_metadata(metadata);
        eventually("the commit succeeds", || self.reader.commit(&list, rdkafka::consumer::CommitMode::Sync).is_ok());
    }

    /// Every commit that the broker has stored for the group, as (epoch milliseconds, partition, commit).
    pub fn commit_log(&self) -> Vec<(u64, i32, Commit)> {
        let name = [&(self.name.len() as u16).to_be_bytes(), self.name.as_bytes()].concat();
        let prefix = [&[0, 1], &name[..], &name].concat();
        let parse = |message: &OwnedMessage| {
            let partition = i32::from_be_bytes(message.key()?.strip_prefix(&prefix[..])?.try_into().unwrap());
            // Version 4 has the offset, a leader epoch, the metadata after a varint of its length + 1, and the time.
            let (offset, rest) = message.payload()?.strip_prefix(&[0, 4]).unwrap().split_first_chunk()?;
            let (length, rest) = match rest[4..] {
                [low @ 128..=255, high, ref rest @ ..] => (usize::from(low & 127) | usize::from(high) << 7, rest),
                [length, ref rest @ ..] => (usize::from(length), rest),
                [] => unreachable!(),
            };
            let (metadata, rest) = rest.split_at(length - 1);
            let commit = Commit { offset: i64::from_be_bytes(*offset), metadata: metadata.to_vec() };
            Some((u64::from_be_bytes(*rest.first_chunk()?), partition, commit))
        };
        self.read("__consumer_offsets").iter().filter_map(parse).collect()
    }

    /// Whether every partition of every topic has all its replicas in sync.
    pub fn is_replicated(&self) -> bool {
        self.reader.fetch_metadata(None, millis(2000)).is_ok_and(|metadata| {
            let mut partitions = metadata.topics().iter().flat_map(|topic| topic.partitions());
            partitions.all(|partition| partition.isr().len() == partition.replicas().len())
        })
    }

    /// Partition 0's progress map, once there is one.
    pub fn progress(&self) -> Option<ProgressMap> {
        let (offset, metadata) = self.commits().remove(0);
        ProgressMap::decode(offset, metadata.as_bytes(), Time::default()).ok()
    }

    #[track_caller]
    pub fn wait_for_lag_0(&self) {
        eventually("the lag is 0", || self.committed() == self.ends(&self.name));
    }

    /// How many records the commits say are parked.
    pub fn parked(&self) -> u32 {
        let count = |(offset, metadata): (i64, String)| {
            ProgressMap::decode(offset, metadata.as_bytes(), Time::MAX).ok()?.parked
        };
        self.commits().into_iter().filter_map(count).map(|parked| parked.count).sum()
    }

    #[track_caller]
    pub fn wait_until_nothing_waits(&self) {
        eventually("the lag is 0, and nothing is parked", || {
            self.committed() == self.ends(&self.name) && self.parked() == 0
        });
    }

    /// All that a topic holds, partition by partition.
    pub fn read(&self, name: &str) -> Vec<OwnedMessage> {
        let mut client = self.client();
        client.set("group.id", "reader").set("enable.auto.commit", "false").set("enable.partition.eof", "true");
        let consumer: BaseConsumer =
            client.set("fetch.wait.max.ms", "10").set("fetch.queue.backoff.ms", "5").create().unwrap();
        let mut list = TopicPartitionList::new();
        let mut unread: BTreeSet<_> = (0..self.partitions(name)).collect();
        unread.iter().for_each(|&partition| list.add_partition_offset(name, partition, Offset::Beginning).unwrap());
        consumer.assign(&list).unwrap();
        let (mut messages, start) = (Vec::new(), Instant::now());
        while !unread.is_empty() {
            assert!(start.elapsed() < PATIENCE, "can't read {name}");
            match consumer.poll(millis(100)) {
                Some(Ok(message)) => messages.push(message.detach()),
                Some(Err(KafkaError::PartitionEOF(partition))) => drop(unread.remove(&partition)),
                _ => {}
            }
        }
        messages.sort_by_key(|message| (message.partition(), message.offset()));
        messages
    }

    /// What Kafka's Java client reads of a topic with `read_committed`: each record's key, value and headers.
    pub fn read_in_java(&self, name: &str) -> Vec<[String; 3]> {
        let mut java = testbed::java::kafka().unwrap();
        java.arg("-XX:TieredStopAtLevel=1").arg(testbed::root().join("testbed/ReadCommitted.java"));
        let printed = testbed::process::output(java.args([&self.brokers, name])).unwrap();
        printed.lines().map(|line| Vec::from_iter(line.split('\t').map(str::to_owned)).try_into().unwrap()).collect()
    }

    /// The dead letters, in the order of their source positions.
    pub fn dead_letters(&self) -> Vec<Letter> {
        let mut letters: Vec<_> = self.read(&self.dlt).into_iter().map(Letter).collect();
        letters.sort_by_key(Letter::position);
        letters
    }

    /// Waits until nothing does, and checks that every record from `first` on was handled or dead-lettered.
    #[track_caller]
    pub fn assert_no_loss(&self, first: i64, handled: impl Fn() -> Vec<(i32, i64)>) -> Vec<Letter> {
        self.wait_until_nothing_waits();
        let letters = self.dead_letters();
        let ended: BTreeSet<_> = handled().into_iter().chain(letters.iter().map(Letter::position)).collect();
        let stored = self.read(&self.name).into_iter().map(|message| (message.partition(), message.offset()));
        let lost: Vec<_> =
            stored.filter(|position| position.1 >= first && !ended.contains(position)).take(20).collect();
        assert!(lost.is_empty(), "lost: {lost:?}");
        letters
    }

    /// Waits until every record was handled or dead-lettered, and the share group has none left to deliver.
    #[track_caller]
    pub fn assert_share_drained(&self, handled: impl Fn() -> Vec<(i32, i64)>) -> Vec<Letter> {
        let mut lost: BTreeSet<_> = self.read(&self.name).iter().map(|it| (it.partition(), it.offset())).collect();
        testbed::process::wait_until(PATIENCE, || {
            sleep_ms(200);
            handled()
                .into_iter()
                .chain(self.dead_letters().iter().map(Letter::position))
                .for_each(|it| _ = lost.remove(&it));
            lost.is_empty()
        });
        assert!(lost.is_empty(), "{} are lost: {:?}", lost.len(), Vec::from_iter(lost.iter().take(20)));
        eventually("the lag is 0", || testbed::shares::is_share_drained(&self.brokers, &self.name).unwrap_or(false));
        self.dead_letters()
    }
}

#[derive(Debug)]
pub struct Letter(pub OwnedMessage);

impl Letter {
    /// The one header `resurge.NAME`.
    pub fn get(&self, name: &str) -> String {
        let named: Vec<_> =
            self.0.headers().unwrap().iter().filter(|header| header.key == format!("resurge.{name}")).collect();
        assert_eq!(named.len(), 1, "resurge.{name}");
        String::from_utf8(named[0].value.unwrap().to_vec()).unwrap()
    }

    pub fn position(&self) -> (i32, i64) {
        (self.get("partition").parse().unwrap(), self.get("offset").parse().unwrap())
    }
}

/// Each letter as `OFFSET REASON ATTEMPTS`.
pub fn summaries(letters: &[Letter]) -> Vec<String> {
    letters.iter().map(|letter| ["offset", "reason", "attempts"].map(|name| letter.get(name)).join(" ")).collect()
}
