//! The topics that the contestants read.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};

use crate::run::Job;

const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
#[command(next_help_heading = "The records")]
pub struct Shape {
    /// Bytes in a value [default: 100; for clean also 1024 and 102400]
    #[arg(long)]
    pub size: Option<usize>,
    /// Partitions in the topic
    #[arg(long, default_value_t = 12)]
    pub partitions: i32,
    /// Draw the keys by Zipf's law rather than uniformly
    #[arg(long)]
    pub zipf: bool,
    /// The producer's compression: none, lz4 or zstd
    #[arg(long, default_value = "none")]
    pub codec: String,
    /// Multiplies the number of records
    #[arg(long, default_value_t = 1.0)]
    pub scale: f64,
}

/// A filled topic and its dead-letter topic, deleted when dropped.
pub struct Topics {
    job: Job,
    partitions: i32,
    admin: AdminClient<DefaultClientContext>,
    /// How many records the most frequent key has.
    pub hottest: u64,
}

fn client(job: &Job) -> ClientConfig {
    ClientConfig::new().set("bootstrap.servers", &job.brokers).clone()
}

impl Topics {
    /// Draws from this many `keys`, or with `None` gives each record its own.
    pub fn fill(job: &Job, shape: &Shape, size: usize, keys: Option<usize>) -> Result<Self> {
        let mut topics =
            Self { job: job.clone(), partitions: shape.partitions, admin: client(job).create()?, hottest: 0 };
        [job.topic.clone(), job.dead_letter_topic(), job.output_topic()]
            .iter()
            .try_for_each(|name| topics.create(name))?;
        let mut config = client(job);
        config
            .set("compression.type", &shape.codec)
            .set("partitioner", "murmur2_random")
            .set("enable.idempotence", "true");
        let producer: BaseProducer =
            config.set("linger.ms", "20").set("queue.buffering.max.kbytes", "65536").create()?;

        // Random hexadecimal digits, which compress to about half.
        let mut rng = fastrand::Rng::with_seed(1);
        let text: Vec<u8> = (0..size + (4 << 20)).map(|_| rng.digit(16) as u8).collect();
        let mut counts = HashMap::<usize, u64>::new();
        for number in 0..job.records as usize {
            let rank = keys.map_or(number, |keys| {
                if shape.zipf { (keys as f64).powf(rng.f64()) as usize } else { rng.usize(..keys) }
            });
            *counts.entry(rank).or_default() += 1;
            let (key, start) = (format!("key-{rank}"), rng.usize(..4 << 20));
            let mut record = BaseRecord::to(&job.topic).key(&key).payload(&text[start..start + size]);
            while let Err((error, unsent)) = producer.send(record) {
                ensure!(error.rdkafka_error_code() == Some(rdkafka::types::RDKafkaErrorCode::QueueFull), error);
                producer.poll(Duration::from_millis(2));
                record = unsent;
            }
        }
        producer.flush(TIMEOUT)?;
        // A new topic's partitions may have no leader yet.
        let is_full =
            || [&job.topic, &job.dead_letter_topic()].map(|it| topics.count(it).ok()) == [Some(job.records), Some(0)];
        ensure!(testbed::process::wait_until(TIMEOUT, is_full), "the topic wasn't filled");
        topics.hottest = counts.into_values().max().unwrap_or(0);
        Ok(topics)
    }

    fn create(&self, name: &str) -> Result<()> {
        let new = NewTopic::new(name, self.partitions, TopicReplication::Fixed(1));
        let created = futures_executor::block_on(self.admin.create_topics([&new], &AdminOptions::new()))?;
        created.into_iter().try_for_each(|result| result.map(drop).map_err(|error| anyhow!("{error:?}")))
    }

    fn count(&self, topic: &str) -> Result<u64> {
        let end = |partition| Ok(self.admin.inner().fetch_watermarks(topic, partition, TIMEOUT)?.1 as u64);
        (0..self.partitions).map(end).sum()
    }

    /// Deletes the retry topic, the states and the group that a run leaves, so that the next run begins anew.
    pub fn reset(&self) -> Result<()> {
        let names = [self.job.retry_topic(), self.job.states_topic()];
        futures_executor::block_on(self.admin.delete_topics(&[&names[0], &names[1]], &AdminOptions::new()))?;
        futures_executor::block_on(self.admin.delete_groups(&[&self.job.topic], &AdminOptions::new()))?;
        let is_gone = || {
            self.admin
                .inner()
                .fetch_metadata(None, TIMEOUT)
                .is_ok_and(|all| all.topics().iter().all(|it| names.iter().all(|name| name != it.name())))
        };
        ensure!(testbed::process::wait_until(TIMEOUT, is_gone), "the retry topic wasn't deleted");
        Ok(())
    }

    pub fn dead_letters(&self) -> Result<u64> {
        self.count(&self.job.dead_letter_topic())
    }
}

impl Drop for Topics {
    fn drop(&mut self) {
        let names =
            [self.job.topic.as_str(), &self.job.dead_letter_topic(), &self.job.retry_topic(), &self.job.output_topic()];
        futures_executor::block_on(self.admin.delete_topics(&names, &AdminOptions::new())).ok();
    }
}

/// Every partition of the job's topic.
pub fn partitions(job: &Job, consumer: &BaseConsumer) -> Result<TopicPartitionList> {
    let count = consumer.fetch_metadata(Some(&job.topic), TIMEOUT)?.topics()[0].partitions().len();
    let mut list = TopicPartitionList::new();
    list.add_partition_range(&job.topic, 0, count as i32 - 1);
    Ok(list)
}

/// Checks that `group` has committed every record.
pub fn check_committed(job: &Job, group: &str) -> Result<()> {
    let consumer: BaseConsumer = client(job).set("group.id", group).create()?;
    let commits = consumer.committed_offsets(partitions(job, &consumer)?, TIMEOUT)?;
    let committed: i64 =
        commits.elements().iter().filter_map(|it| it.offset().to_raw()).map(|offset| offset.max(0)).sum();
    ensure!(committed as u64 == job.records, "{committed} of {} records were committed", job.records);
    Ok(())
}

/// Counts the committed outputs that are written from now on.
pub fn count_outputs(job: &Job) -> Result<impl FnOnce() -> Result<u64>> {
    let mut config = client(job);
    config.set("group.id", "counter").set("enable.auto.commit", "false").set("enable.partition.eof", "true");
    let consumer: BaseConsumer = config.set("fetch.queue.backoff.ms", "5").set("fetch.wait.max.ms", "50").create()?;
    let (topic, mut list) = (job.output_topic(), TopicPartitionList::new());
    for partition in 0..partitions(job, &consumer)?.count() as i32 {
        list.add_partition_offset(
            &topic,
            partition,
            Offset::Offset(consumer.fetch_watermarks(&topic, partition, TIMEOUT)?.1),
        )?;
    }
    Ok(move || {
        consumer.assign(&list)?;
        let (mut count, mut ended) = (0, BTreeSet::new());
        while ended.len() < list.count() {
            match consumer.poll(TIMEOUT).context("the outputs can't be read")? {
                Err(KafkaError::PartitionEOF(partition)) => _ = ended.insert(partition),
                message => count += message.map(|_| 1)?,
            }
        }
        Ok(count)
    })
}
