//! What each workload runs, and the targets that it is held to.

use std::time::Duration;

use anyhow::{Result, ensure};

use crate::data::{Shape, Topics};
use crate::report::{Measure, Report, Target};
use crate::run::{Job, Run};
use crate::{binary, spring};

/// How long a call takes in `io`.
pub const CALL_TIME: Duration = Duration::from_millis(10);

/// Spring waits for each dead letter, so it gets only this many.
const SPRING_STORM_RECORDS: u64 = 30_000;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Workload {
    /// An empty handler, in key order
    Clean,
    /// A 10 ms async handler, in key order
    Io,
    /// Every record is invalid
    Storm,
    /// The binary, to a trivial local server
    Http,
    /// The binary, to a Python child
    Command,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Contestant {
    Resurge,
    Spring,
    Bare,
    Bound,
    Wrk,
    ChildAlone,
}

impl Contestant {
    pub fn name(self) -> &'static str {
        ["resurge", "spring", "bare", "bound", "wrk", "child-alone"][self as usize]
    }
}

pub struct Case {
    workload: Workload,
    size: usize,
    concurrency: usize,
    records: u64,
    targets: Vec<Target>,
}

impl Workload {
    pub fn cases(self, shape: &Shape) -> Vec<Case> {
        use Contestant::*;
        use Measure::*;
        let case = |size: usize, concurrency, records: u64, targets: &[(Measure, Contestant, f64)]| {
            // About a gigabyte at most.
            let records = (records.min(1_000_000_000 / size.max(1) as u64) as f64 * shape.scale) as u64;
            let targets = targets.iter().map(|&(measure, against, ratio)| Target { measure, against, ratio }).collect();
            Case { workload: self, size, concurrency, records: records.max(2), targets }
        };
        let size = shape.size.unwrap_or(100);
        match self {
            Self::Clean => {
                let clean = |size| {
                    let lead = if size <= 100 { 2.0 } else { 1.0 };
                    case(
                        size,
                        256,
                        8_000_000,
                        &[(Throughput, Spring, lead), (Efficiency, Spring, lead), (Throughput, Bare, 0.7)],
                    )
                };
                shape.size.map_or(vec![100, 1024, 102_400], |size| vec![size]).into_iter().map(clean).collect()
            }
            Self::Io => {
                // The hottest of Zipf's keys has 6% of the records, and takes 10 ms for each.
                let share = if shape.zipf { 200 } else { 1 };
                let held = [(Throughput, Bound, 0.9), (Efficiency, Spring, 2.0), (Throughput, Spring, 1.0)];
                let free = [(Throughput, Spring, 2.0), (Efficiency, Spring, 2.0)];
                vec![
                    case(size, 4096, 2_000_000 / share, &held),
                    case(size, 65_536, 4_000_000 / share, if shape.zipf { &held } else { &free }),
                ]
            }
            Self::Storm => vec![case(size, 64, 1_000_000, &[(Throughput, Spring, 10.0), (Throughput, Bare, 0.7)])],
            Self::Http => vec![case(size, 64, 500_000, &[(Throughput, Wrk, 0.7)])],
            Self::Command => vec![case(size, 1024, 500_000, &[(Throughput, ChildAlone, 0.8)])],
        }
    }
}

impl Case {
    pub fn measure(self, brokers: &str, shape: &Shape, rounds: u32) -> Result<Report> {
        let (workload, records, concurrency) = (self.workload, self.records, self.concurrency);
        let job = Job {
            workload,
            brokers: brokers.to_owned(),
            topic: format!("bench-{}", fastrand::u16(..)),
            records,
            concurrency,
        };
        let mut report = Report::new(&job, shape, self.size, self.targets.clone());
        let topics = Topics::fill(&job, shape, self.size)?;
        // Not counted: it warms the broker's compiler and the page cache for everyone.
        self.run(Contestant::Resurge, &job, shape, &topics)?;
        for _ in 0..rounds {
            for contestant in report.contestants() {
                let before = topics.dead_letters()?;
                let runs = self.run(contestant, &job, shape, &topics)?;
                let (written, ended) = (topics.dead_letters()? - before, runs.iter().map(|run| run.records).sum());
                let is_right = if workload == Workload::Storm { written >= ended } else { written == 0 };
                ensure!(is_right, "{} wrote {written} dead letters", contestant.name());
                report.add(contestant, runs);
            }
        }
        Ok(report)
    }

    /// One run, or one for each of the contestant's settings.
    fn run(&self, contestant: Contestant, job: &Job, shape: &Shape, topics: &Topics) -> Result<Vec<Run>> {
        let one = |run: Result<Run>| run.map(|run| vec![run]);
        match (contestant, self.workload) {
            (Contestant::Resurge, Workload::Http) => one(binary::over_http(job)),
            (Contestant::Resurge, Workload::Command) => one(binary::to_child(job)),
            (Contestant::Resurge, _) => job.run_part("library"),
            (Contestant::Spring, Workload::Storm) => spring::run(
                &Job { records: job.records.min(SPRING_STORM_RECORDS), ..job.clone() },
                &[12, 4],
                shape.partitions,
            ),
            (Contestant::Spring, Workload::Io) => spring::run(job, &[12, 4, 2], shape.partitions),
            (Contestant::Spring, _) => spring::run(job, &[2, 1, 4], shape.partitions),
            (Contestant::Bare, _) => job.run_part("bare"),
            (Contestant::Wrk, _) => one(binary::wrk(job, self.size)),
            (Contestant::ChildAlone, _) => one(binary::child_alone(job, self.size)),
            (Contestant::Bound, _) => {
                let calls_in_a_row = (job.records as f64 / job.concurrency as f64).max(topics.hottest as f64);
                Ok(vec![Run {
                    records: job.records,
                    seconds: calls_in_a_row * CALL_TIME.as_secs_f64(),
                    ..Run::default()
                }])
            }
        }
    }
}
