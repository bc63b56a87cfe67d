//! `parked`: one process parks every record and is killed, and a second restores them and calls each when it is due.

use std::fs::File;
use std::io::{BufReader, BufWriter, Read, Write};
use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use resurge::{Consumer, Failure, Handler, Record, Status, Verdict};

use crate::run::{Job, Mark, Run, epoch_seconds, p99};

const WAIT_MS: std::ops::Range<u64> = 30_000..90_000;

/// Each record's due time, in milliseconds after `start`. They don't count against the budget.
struct Dues {
    start: f64,
    /// By partition and offset.
    millis: Vec<Vec<u32>>,
}

fn dues_path() -> PathBuf {
    testbed::work_dir().join("parked-dues")
}

fn consumer(job: &Job, handler: Handler) -> Consumer {
    let consumer = job.consumer(&job.topic).topic_handler(&job.topic, handler);
    consumer.kafka("session.timeout.ms", "3000").kafka("heartbeat.interval.ms", "300")
}

/// The budget is for what comes on top of this as it stands at the first status, when no record has been read.
fn peak_bytes() -> Option<u64> {
    testbed::process::peak_memory(std::process::id())
}

fn parked(status: &Status) -> u64 {
    status.partitions.iter().map(|partition| partition.parked as u64).sum()
}

/// Runs `consumer`, and looks at its status this often until `is_over`.
fn watch(consumer: Consumer, interval: Duration, mut is_over: impl FnMut(&Status) -> Result<bool>) -> Result<()> {
    let (handle, mut watched) = (consumer.handle(), Ok(()));
    let watch = async {
        loop {
            tokio::time::sleep(interval).await;
            let Some(status) = handle.status().await else { continue };
            if is_over(&status)? {
                return Ok(());
            }
        }
    };
    tokio::runtime::Runtime::new()?.block_on(consumer.run_until(async { watched = watch.await }))?;
    watched
}

/// Prints its run, and then kills its own process.
pub fn park(job: &Job) -> Result<()> {
    let dues: &Mutex<Dues> = Box::leak(Box::new(Mutex::new(Dues { start: epoch_seconds(), millis: Vec::new() })));
    let handler = Handler::new(move |record: Record| async move {
        let (wait, mut dues) = (fastrand::u64(WAIT_MS), dues.lock().expect("no call panics"));
        let (due, partition) = (((epoch_seconds() - dues.start) * 1000.0) as u64 + wait, record.partition() as usize);
        let (partitions, offset) = (dues.millis.len().max(partition + 1), record.offset() as usize);
        dues.millis.resize(partitions, Vec::new());
        let offsets = dues.millis[partition].len().max(offset + 1);
        dues.millis[partition].resize(offsets, 0);
        dues.millis[partition][offset] = due as u32;
        Err::<(), _>(Failure::new("NotYet", "").verdict(Verdict::Later).after(Duration::from_millis(wait)))
    });
    let (mut start, mut idle_bytes) = (None, None);
    watch(consumer(job, handler), Duration::from_millis(5), |status| {
        idle_bytes = idle_bytes.or_else(peak_bytes);
        start = start.or_else(|| (status.calls["later"] > 0).then(Mark::own));
        start.into_iter().for_each(|_| std::thread::sleep(Duration::from_millis(100)));
        if status.partitions.iter().filter_map(|partition| partition.committed).sum::<i64>() < job.records as i64 {
            return Ok(false);
        }
        ensure!(parked(status) == job.records && status.calls["later"] == job.records, "not all were parked, once");
        let run = Run::between(start.context("there are records")?, Mark::own(), job.records);
        let own_bytes = idle_bytes.unwrap_or(0) + job.records * size_of::<u32>() as u64;
        Run { peak_bytes: run.peak_bytes - own_bytes, ..run }.print()?;
        let (mut file, dues) = (BufWriter::new(File::create(dues_path())?), dues.lock().expect("no call panics"));
        file.write_all(&dues.start.to_le_bytes())?;
        for millis in &dues.millis {
            [millis.len() as u32].iter().chain(millis).try_for_each(|number| file.write_all(&number.to_le_bytes()))?;
        }
        file.flush()?;
        Ok(testbed::process::signal(std::process::id(), "KILL"))
    })
}

fn read_dues() -> Result<Dues> {
    let (mut file, mut start, mut millis) = (BufReader::new(File::open(dues_path())?), [0; 8], Vec::new());
    file.read_exact(&mut start)?;
    let mut numbers = std::iter::from_fn(|| {
        let mut bytes = [0; 4];
        file.read_exact(&mut bytes).ok().map(|()| u32::from_le_bytes(bytes))
    });
    while let Some(count) = numbers.next() {
        millis.push(numbers.by_ref().take(count as usize).collect());
    }
    Ok(Dues { start: f64::from_le_bytes(start), millis })
}

/// Its run's time is that of the restore, from the assignment until calls may start.
pub fn restore(job: &Job) -> Result<Run> {
    let dues: &Dues = Box::leak(Box::new(read_dues()?));
    let lateness: &Mutex<(f64, Vec<f64>)> = Box::leak(Box::default());
    let handler = Handler::new(move |record: Record| async move {
        let due = dues.start + f64::from(dues.millis[record.partition() as usize][record.offset() as usize]) / 1000.0;
        let (late, (earliest, sample)) = (epoch_seconds() - due, &mut *lateness.lock().expect("no call panics"));
        *earliest = earliest.min(late);
        sample.extend((record.offset() % 10 == 0).then_some(late));
        anyhow::Ok(())
    });
    let (mut assigned, mut restored, mut idle_bytes, start) = (None, None, None, Instant::now());
    watch(consumer(job, handler), Duration::from_millis(5), |status| {
        ensure!(start.elapsed() < Duration::from_secs(600), "{} records were handled", status.handled);
        idle_bytes = idle_bytes.or_else(peak_bytes);
        assigned = assigned.or_else(|| (!status.partitions.is_empty()).then(Mark::own));
        let is_restored = parked(status) == job.records && status.partitions.iter().all(|it| it.problem.is_none());
        restored = restored.or_else(|| is_restored.then(Mark::own));
        if restored.is_some() {
            // A status takes the engine's time, so it is asked for seldom from here on.
            std::thread::sleep(Duration::from_millis(500));
        }
        Ok(status.handled == job.records)
    })?;
    let (earliest, sample) = &mut *lateness.lock().expect("no call panics");
    ensure!(*earliest >= 0.0, "a call was {earliest} s early");
    let run = Run::between(
        assigned.context("it has ended")?,
        restored.context("some fell due before the restore")?,
        job.records,
    );
    let peak_bytes = peak_bytes().unwrap_or(0) - idle_bytes.unwrap_or(0);
    Ok(Run { p99_seconds: p99(sample), peak_bytes, ..run })
}

/// resurge's run, and that of a bare read of the same journal.
pub fn run(job: &Job) -> Result<(Run, Run)> {
    let printed = Command::new(std::env::current_exe()?).arg("park").args(job.arguments()).output()?;
    let parking: Run = serde_json::from_slice(&printed.stdout)
        .with_context(|| String::from_utf8_lossy(&printed.stderr).into_owned())?;
    let bare = Job { topic: job.retry_topic(), ..job.clone() }.run_part("bare")?.remove(0);
    let run = job.run_part("restore")?.remove(0);
    let setting =
        format!("parked at {:.0}/s in {} MiB", job.records as f64 / parking.seconds, parking.peak_bytes >> 20);
    Ok((Run { setting, peak_bytes: run.peak_bytes.max(parking.peak_bytes), ..run }, bare))
}
