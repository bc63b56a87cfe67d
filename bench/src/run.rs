//! One run of one contestant: what it is told, and what it reports.

use std::process::{Child, Command};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use clap::ValueEnum;
use resurge::Consumer;
use serde::{Deserialize, Serialize};

use crate::workloads::Workload;

#[derive(Clone, clap::Args)]
pub struct Job {
    pub workload: Workload,
    pub brokers: String,
    pub topic: String,
    pub records: u64,
    pub concurrency: usize,
    /// How long a call takes.
    pub call_millis: u64,
}

impl Job {
    pub fn arguments(&self) -> [String; 6] {
        let workload = self.workload.to_possible_value().expect("none is skipped").get_name().to_owned();
        [
            workload,
            self.brokers.clone(),
            self.topic.clone(),
            self.records.to_string(),
            self.concurrency.to_string(),
            self.call_millis.to_string(),
        ]
    }

    /// Where Spring puts dead letters, and so where everyone does.
    pub fn dead_letter_topic(&self) -> String {
        format!("{}-dlt", self.topic)
    }

    pub fn states_topic(&self) -> String {
        format!("{}-states", self.dead_letter_topic())
    }

    pub fn output_topic(&self) -> String {
        format!("{}-out", self.topic)
    }

    pub fn call_time(&self) -> Duration {
        Duration::from_millis(self.call_millis)
    }

    pub fn retry_topic(&self) -> String {
        format!("{}-journal", self.topic)
    }

    /// A member of `group`, with default settings apart from `concurrency` and the names of its topics.
    pub fn consumer(&self, group: &str) -> Consumer {
        Consumer::new(&self.brokers, group).concurrency(self.concurrency).settings(|settings| {
            (settings.dead_letter.topic, settings.retry.topic) =
                (Some(self.dead_letter_topic()), Some(self.retry_topic()));
        })
    }

    /// A part of this program, for a new process.
    pub fn part(&self, part: &str) -> Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg(part).args(self.arguments());
        Ok(command)
    }

    pub fn run_part(&self, part: &str) -> Result<Vec<Run>> {
        Run::of(&mut self.part(part)?)
    }
}

/// It is killed when dropped.
pub struct Process(pub Child);

impl Drop for Process {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Run {
    #[serde(default)]
    pub setting: String,
    pub records: u64,
    pub seconds: f64,
    pub cpu_seconds: f64,
    pub peak_bytes: u64,
    /// Of latency, or of lateness.
    #[serde(default)]
    pub p99_seconds: f64,
    /// The CPU time that it takes in a second with no records.
    #[serde(default)]
    pub idle_cores: f64,
}

/// Sorts `times`.
pub fn p99(times: &mut [f64]) -> f64 {
    times.sort_unstable_by(f64::total_cmp);
    times[times.len() * 99 / 100]
}

pub fn epoch_seconds() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

impl Run {
    /// The runs that `command` prints.
    pub fn of(command: &mut Command) -> Result<Vec<Self>> {
        let printed = testbed::process::output(command)?;
        printed.lines().map(|line| serde_json::from_str(line).with_context(|| line.to_owned())).collect()
    }

    pub fn print(&self) -> Result<()> {
        println!("{}", serde_json::to_string(self)?);
        Ok(())
    }

    pub fn between(start: Mark, end: Mark, records: u64) -> Self {
        let (seconds, cpu_seconds) = ((end.at - start.at).as_secs_f64(), end.cpu_seconds - start.cpu_seconds);
        Self { records, seconds, cpu_seconds, peak_bytes: end.peak_bytes, ..Self::default() }
    }
}

/// What a process has used by some moment.
#[derive(Clone, Copy)]
pub struct Mark {
    at: Instant,
    cpu_seconds: f64,
    pub peak_bytes: u64,
}

impl Mark {
    pub fn own() -> Self {
        Self::of(std::process::id())
    }

    pub fn of(pid: u32) -> Self {
        let at = Instant::now();
        let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).expect("the benchmarks need Linux");
        // User and system time, in hundredths of a second.
        let fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
        let ticks: f64 = fields.skip(11).take(2).filter_map(|ticks| ticks.parse::<f64>().ok()).sum();
        Self { at, cpu_seconds: ticks / 100.0, peak_bytes: testbed::process::peak_memory(pid).unwrap_or(0) }
    }
}

pub fn new_group() -> String {
    format!("bench-{:08x}", fastrand::u32(..))
}
