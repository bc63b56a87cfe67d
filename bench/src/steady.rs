//! The latency of healthy records, from being sent to being called, while they arrive at a steady rate.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rdkafka::ClientConfig;
use rdkafka::producer::{BaseRecord, DefaultProducerContext, ThreadedProducer};
use resurge::{Record, Start};

use crate::library::{flaky, wait_one_second};
use crate::run::{Job, Mark, Run, epoch_seconds, new_group, p99};
use crate::workloads::{FLAKY_KEYS, FLAKY_WAIT, Workload};

const RECORDS_PER_MILLISECOND: u64 = 20;

/// Records that are sent before the others, while connections are made.
const WARM_UP_RECORDS: u64 = 20_000;

fn produce(job: &Job) -> Result<()> {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", &job.brokers).set("linger.ms", "1").set("partitioner", "murmur2_random");
    let producer: ThreadedProducer<DefaultProducerContext> = config.create()?;
    let (start, mut rng, mut value) = (Instant::now(), fastrand::Rng::with_seed(1), [0; 100]);
    for number in 0..WARM_UP_RECORDS + job.records {
        std::thread::sleep(Duration::from_millis(number / RECORDS_PER_MILLISECOND).saturating_sub(start.elapsed()));
        value[..8].copy_from_slice(&if number < WARM_UP_RECORDS { 0.0 } else { epoch_seconds() }.to_le_bytes());
        let key = format!("key-{}", rng.usize(..FLAKY_KEYS));
        producer.send(BaseRecord::to(&job.topic).key(&key).payload(&value)).map_err(|(error, _)| error)?;
    }
    std::thread::sleep(3 * FLAKY_WAIT);
    Ok(())
}

pub fn run(job: &Job) -> Result<Run> {
    let (latencies, has_failures): (&Mutex<Vec<f64>>, _) = (Box::leak(Box::default()), job.workload == Workload::Flaky);
    let handle = move |record: Record| async move {
        let sent = record.bytes().and_then(<[u8]>::first_chunk).map_or(0.0, |bytes| f64::from_le_bytes(*bytes));
        if sent > 0.0 && record.attempt() == 1 {
            latencies.lock().expect("no call panics").push(epoch_seconds() - sent);
        }
        if has_failures { flaky(&record) } else { Ok(()) }
    };
    let consumer = job.consumer(&new_group()).settings(wait_one_second).start(Start::Latest).topic(&job.topic, handle);
    let (runtime, handle) = (tokio::runtime::Runtime::new()?, consumer.handle());
    let running = runtime.spawn(consumer.run_until(std::future::pending()));
    let has_begun = |status: resurge::Status| {
        !status.partitions.is_empty() && status.partitions.iter().all(|it| it.problem.is_none())
    };
    ensure!(testbed::process::wait_until(Duration::from_secs(60), || runtime
        .block_on(handle.status())
        .is_some_and(has_begun)));
    let start = Mark::own();
    produce(job)?;
    let run = Run::between(start, Mark::own(), job.records);
    handle.stop();
    runtime.block_on(running)??;
    let mut latencies = latencies.lock().expect("no call panics");
    ensure!(latencies.len() as u64 == job.records, "{} of {} records were called", latencies.len(), job.records);
    Ok(Run { p99_seconds: p99(&mut latencies), ..run })
}
