//! The binary's commands on a full dead-letter topic, and `kcat` dumping it. Each is timed from its start to its exit.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::run::{Job, Mark, Run};

/// Fills the dead-letter topic as `storm` does, for the group that is named after the job's topic.
pub fn fill(job: &Job) -> Result<()> {
    let consumer = job.consumer(&job.topic).topic(&job.topic, |record: resurge::Record| async move {
        let message = format!("order {} has no price", record.offset());
        Err::<(), _>(
            resurge::Failure::new(["NoPrice", "Void"][record.partition() as usize % 2], message)
                .verdict(resurge::Verdict::Invalid),
        )
    });
    let (handle, records) = (consumer.handle(), job.records);
    let is_full = async move {
        while handle.status().await.is_none_or(|status| status.dead_letters["invalid"] < records) {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    Ok(tokio::runtime::Runtime::new()?.block_on(consumer.run_until(is_full))?)
}

/// Runs a program to its end, and gives what it printed.
fn time(job: &Job, command: &mut Command) -> Result<(Run, BufReader<File>)> {
    let path = testbed::work_dir().join("bench.out");
    let (start, mut child) = (Instant::now(), command.stdout(File::create(&path)?).stderr(Stdio::inherit()).spawn()?);
    let (first, mut peak_bytes) = (Mark::of(child.id()), 0);
    // A process that has ended keeps its CPU time until it is waited for, but not its peak memory.
    while let Some(peak) = testbed::process::peak_memory(child.id()) {
        peak_bytes = peak;
        std::thread::sleep(Duration::from_millis(5));
    }
    let run = Run {
        seconds: start.elapsed().as_secs_f64(),
        peak_bytes,
        ..Run::between(first, Mark::of(child.id()), job.records)
    };
    ensure!(child.wait()?.success(), "{command:?} failed");
    let printed = BufReader::new(File::open(&path)?);
    fs::remove_file(path)?;
    Ok((run, printed))
}

/// A command of the binary, about the group that `fill` has run.
pub fn resurge(job: &Job, command: &[&str]) -> Result<Command> {
    let config = testbed::work_dir().join("bench.toml");
    fs::write(
        &config,
        format!(
            "retry.topic = '{}'\ndead_letter.topic = '{}'\nmemory = '4GiB'",
            job.retry_topic(),
            job.dead_letter_topic()
        ),
    )?;
    let mut resurge = Command::new(std::env::current_exe()?.with_file_name("resurge"));
    resurge.args(command).args(["--log-level", "warn", "--brokers", &job.brokers]).arg("--config").arg(config);
    resurge.args(["--group", &job.topic, "--topic", &job.topic]);
    Ok(resurge)
}

/// `dlt summary`, `export` or `redrive`.
pub fn command(job: &Job, name: &str) -> Result<Run> {
    let mut command = resurge(job, &["dlt", name, "--json"])?;
    let (run, printed) = time(job, command.args((name == "redrive").then_some("--execute")))?;
    let count = match name {
        "export" => Some(printed.split(b'\n').count() as u64),
        _ => serde_json::from_reader::<_, serde_json::Value>(printed)?
            [if name == "summary" { "total" } else { "sent" }]
        .as_u64(),
    };
    ensure!(count == Some(job.records), "dlt {name} had {count:?} of {} dead letters", job.records);
    Ok(run)
}

/// With the key, the headers and the value, and with the setting that keeps it from pausing when its queue is full.
pub fn kcat(job: &Job) -> Result<Run> {
    let mut kcat = Command::new("kcat");
    kcat.args(["-C", "-e", "-q", "-b", &job.brokers, "-t", &job.dead_letter_topic(), "-f", "%p %o %T %k %h %s\\n"]);
    kcat.args([
        "-X",
        "fetch.wait.max.ms=10",
        "-X",
        "queued.min.messages=10000000",
        "-X",
        "queued.max.messages.kbytes=2097151",
    ]);
    let (run, printed) = time(job, &mut kcat).context("the dlt benchmark needs kcat (`apt-get install kcat`)")?;
    ensure!(printed.split(b'\n').count() as u64 == job.records, "kcat didn't print every dead letter");
    Ok(run)
}
