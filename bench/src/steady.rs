//! Records that arrive at a steady rate, and how long each healthy one takes from being sent to being called.
//!
//! The contestant is a process of its own. It prints `ready` once it has its partitions, and its run at the end.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rdkafka::ClientConfig;
use rdkafka::producer::{BaseRecord, DefaultProducerContext, Producer, ThreadedProducer};
use resurge::{Record, Start};

use crate::library::{Meter, flaky, wait_one_second};
use crate::run::{Job, Mark, Process, Run, epoch_seconds, new_group, p99};
use crate::workloads::{FLAKY_KEYS, Workload};

/// Records of this long come first and aren't timed, while connections are made and Java is compiled.
const WARM_UP_SECONDS: u64 = 10;

const IDLE_TIME: Duration = Duration::from_secs(10);

/// Sends `untimed` records and then the job's, whose values begin with the time. Each has 100 bytes.
pub fn produce(job: &Job, per_second: u64, untimed: u64) -> Result<()> {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", &job.brokers).set("linger.ms", "1").set("partitioner", "murmur2_random");
    let producer: ThreadedProducer<DefaultProducerContext> = config.create()?;
    let (start, mut rng, mut value) = (Instant::now(), fastrand::Rng::with_seed(1), [0; 100]);
    for number in 0..untimed + job.records {
        std::thread::sleep(Duration::from_millis(number * 1000 / per_second).saturating_sub(start.elapsed()));
        value[..8].copy_from_slice(&if number < untimed { 0.0 } else { epoch_seconds() }.to_le_bytes());
        let key = format!("key-{}", rng.usize(..FLAKY_KEYS));
        producer.send(BaseRecord::to(&job.topic).key(&key).payload(&value)).map_err(|(error, _)| error)?;
    }
    Ok(producer.flush(Duration::from_secs(60))?)
}

pub fn measure(job: &Job, per_second: u64, mut contestant: Command) -> Result<Run> {
    let mut process = Process(contestant.stdout(Stdio::piped()).spawn()?);
    let mut lines = BufReader::new(process.0.stdout.take().context("it is piped")?).lines();
    lines.next().context("it ended before it was ready")??;
    produce(job, per_second, WARM_UP_SECONDS * per_second)?;
    Ok(serde_json::from_str(&lines.next().context("it printed no run")??)?)
}

/// resurge's side.
pub fn consume(job: &Job) -> Result<Run> {
    let (latencies, has_failures): (&Mutex<Vec<f64>>, _) = (Box::leak(Box::default()), job.workload == Workload::Flaky);
    let meter = Meter::leaked(job);
    let handle = move |record: Record| async move {
        let sent = record.bytes().and_then(<[u8]>::first_chunk).map_or(0.0, |bytes| f64::from_le_bytes(*bytes));
        if sent > 0.0 && record.attempt() == 1 {
            latencies.lock().expect("no call panics").push(epoch_seconds() - sent);
            meter.count().ok();
        }
        if has_failures { flaky(&record) } else { Ok(()) }
    };
    let consumer = job.consumer(&new_group()).settings(wait_one_second).start(Start::Latest).topic(&job.topic, handle);
    let (runtime, handle) = (tokio::runtime::Runtime::new()?, consumer.handle());
    let running = runtime.spawn(consumer.run_until(std::future::pending()));
    let has_begun = |status: resurge::Status| {
        !status.partitions.is_empty() && status.partitions.iter().all(|it| it.problem.is_none())
    };
    let is_ready = || runtime.block_on(handle.status()).is_some_and(has_begun);
    ensure!(testbed::process::wait_until(Duration::from_secs(60), is_ready), "it got no partitions");
    println!("ready");
    runtime.block_on(meter.done.notified());
    let mut run = meter.run();
    if job.workload == Workload::Footprint {
        std::thread::sleep(Duration::from_secs(1));
        let start = Mark::own();
        std::thread::sleep(IDLE_TIME);
        let idle = Run::between(start, Mark::own(), 0);
        (run.idle_cores, run.peak_bytes) = (idle.cpu_seconds / idle.seconds, idle.peak_bytes);
    }
    handle.stop();
    runtime.block_on(running)??;
    let mut latencies = latencies.lock().expect("no call panics");
    ensure!(latencies.len() as u64 == job.records, "{} of {} records were called", latencies.len(), job.records);
    Ok(Run { p99_seconds: p99(&mut latencies), ..run })
}
