//! A long run with failures, outages and rebalances, in which one member's memory, descriptors and threads are watched.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use resurge::{Failure, Record, Verdict};
use testbed::process::{signal, wait_until};

use crate::data::{Shape, Topics, check_committed};
use crate::library::{flaky, wait_one_second};
use crate::run::{Job, Process, epoch_seconds};
use crate::steady::produce;
use crate::workloads::Workload;

const RECORDS_PER_SECOND: u64 = 2000;

/// A second member joins or leaves this often. Every other time it leaves by being killed.
const REBALANCE_SECONDS: u64 = 15;

/// Every call fails for the first 10 s of every two minutes.
const OUTAGE_SECONDS: (u64, u64) = (10, 120);

/// The run is told in this many parts. The first is for the buffers to fill.
const PARTS: usize = 6;

/// The last part's median may exceed the second's by this factor.
const GROWTH_MAX: f64 = 1.1;

const MEASURES: [&str; 3] = ["MiB", "descriptors", "threads"];

/// A member, until SIGTERM. Its retries are parked, so that the journal is written, read and trimmed.
pub fn member(job: &Job) -> Result<()> {
    let handle = async |record: Record| match epoch_seconds() as u64 % OUTAGE_SECONDS.1 < OUTAGE_SECONDS.0 {
        true => Err(Failure::new("Down", "the service is down").verdict(Verdict::Unavailable)),
        false => flaky(&record),
    };
    let consumer = job.consumer(&job.topic).settings(wait_one_second).kafka("session.timeout.ms", "6000");
    let consumer = consumer.settings(|settings| settings.retry.park_after = Some(Duration::from_millis(500)));
    Ok(tokio::runtime::Runtime::new()?.block_on(consumer.topic(&job.topic, handle).run())?)
}

fn sample(pid: u32) -> Result<[u64; 3]> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok());
    let (kibibytes, threads): (u64, _) = field("VmRSS:").zip(field("Threads:")).context("the member has died")?;
    Ok([kibibytes >> 10, fs::read_dir(format!("/proc/{pid}/fd"))?.count() as u64, threads])
}

pub fn run(brokers: String, shape: &Shape, minutes: u64) -> Result<()> {
    let (seconds, topic) = (60 * minutes, "soak".to_owned());
    let empty = Job { workload: Workload::Flaky, brokers, topic, records: 0, concurrency: 256, call_millis: 0 };
    let topics = Topics::fill(&empty, shape, 0, None)?;
    let job = Job { records: seconds * RECORDS_PER_SECOND, ..empty };
    let start_member = || Ok::<_, anyhow::Error>(Process(job.part("member")?.spawn()?));
    let (watched, mut other, mut samples) = (start_member()?, None::<Process>, Vec::new());
    let (sent, start) = (job.clone(), Instant::now());
    let producer = std::thread::spawn(move || produce(&sent, RECORDS_PER_SECOND, 0));
    for second in 1..=seconds {
        std::thread::sleep(Duration::from_secs(second).saturating_sub(start.elapsed()));
        samples.push(sample(watched.0.id())?);
        match (second % REBALANCE_SECONDS, second / REBALANCE_SECONDS % 4, &other) {
            (0, 2, Some(member)) => _ = signal(member.0.id(), "TERM"),
            (0, 0, _) => other = None,
            (0, ..) => other = Some(start_member()?),
            _ => {}
        }
    }
    producer.join().expect("it doesn't panic")?;
    wait_until(Duration::from_secs(60), || check_committed(&job, &job.topic).is_ok());
    check_committed(&job, &job.topic)?;
    let rebalances = seconds / REBALANCE_SECONDS;
    println!("{} records, {} dead letters, {rebalances} joins and leaves", job.records, topics.dead_letters()?);
    judge(&samples)
}

/// Prints each part's median and peak, and fails if any measure has grown.
fn judge(samples: &[[u64; 3]]) -> Result<()> {
    let mut grown = Vec::new();
    for (measure, name) in MEASURES.iter().enumerate() {
        let median_and_peak = |part: &[[u64; 3]]| {
            let mut values = Vec::from_iter(part.iter().map(|sample| sample[measure]));
            values.sort_unstable();
            (values[values.len() / 2], values[values.len() - 1])
        };
        let parts = Vec::from_iter(samples.chunks(samples.len() / PARTS).map(median_and_peak));
        let cells = String::from_iter(parts.iter().map(|(median, peak)| format!("{median:>6} ({peak})")));
        println!("{name:<12}{cells}");
        grown.extend((parts[PARTS - 1].0 as f64 > GROWTH_MAX * parts[1].0 as f64).then_some(*name));
    }
    ensure!(grown.is_empty(), "these have grown: {}", grown.join(", "));
    Ok(())
}
