//! What each workload runs, and the targets that it is held to.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::data::{Shape, Topics};
use crate::report::{Measure, Report, Target};
use crate::run::{Job, Run};
use crate::{binary, console, dlt, parked, peers, steady};

/// How long a call takes in `io`, and in the second cases of `exactly-once` and `share`.
const CALL_MILLIS: u64 = 10;

/// How long a record that has failed waits in `flaky`.
pub const FLAKY_WAIT: Duration = Duration::from_secs(1);

pub const FLAKY_KEYS: usize = 1_000_000;

/// Few enough that keys repeat within a fetch, since distinct keys make ordering free.
const KEYS: usize = 100_000;

const WARM_UP: Duration = Duration::from_secs(15);

const BATCH: usize = 100;

/// What `parked` is held to: the p99 of lateness, and the default `memory`.
const LATENESS_MAX: Duration = Duration::from_millis(50);
const BUDGET: u64 = 128 << 20;

/// What `footprint` is held to, as a share of a core.
const IDLE_MAX: f64 = 0.01;

/// Parallel Consumer is timed on only this many, or a tenth under Zipf's law: a key gets about one call a millisecond.
const PARALLEL_RECORDS: u64 = 300_000;

/// Spring waits for each dead letter, so it gets only this many.
const SPRING_STORM_RECORDS: u64 = 30_000;

/// Each of Spring's share consumers makes one call at a time, so they get only this many.
const SPRING_SHARE_RECORDS: u64 = 100_000;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Workload {
    /// An empty handler, in key order
    Clean,
    /// A 10 ms async handler, in key order
    Io,
    /// An empty handler; 1% fail once and wait 1 s, and 0.1% are invalid
    Flaky,
    /// Every record is invalid
    Storm,
    /// A million records are parked for 30 to 90 s, through a `kill -9`
    Parked,
    /// One output a record, in transactions; an empty handler, and one of 10 ms
    ExactlyOnce,
    /// The same without transactions.
    #[value(hide = true)]
    AtLeastOnce,
    /// `flaky` under Spring's layout.
    #[value(hide = true)]
    Tiered,
    /// A share group; an empty handler, and one of 10 ms
    Share,
    /// The binary, to a trivial local server
    Http,
    /// The binary, to a Python child
    Command,
    /// The binary's summary, export, redrive and console, on a million dead letters
    Dlt,
    /// Memory and latency at 1,000 records a second, and CPU time when idle
    Footprint,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Contestant {
    Resurge,
    Spring,
    Bare,
    Bound,
    Wrk,
    ChildAlone,
    /// resurge, with no failures.
    Clean,
    /// resurge, with one record a call.
    Single,
    /// resurge, with no transactions.
    AtLeastOnce,
    Kcat,
    ParallelConsumer,
}

impl Contestant {
    pub fn name(self) -> &'static str {
        [
            "resurge",
            "spring",
            "bare",
            "bound",
            "wrk",
            "child-alone",
            "clean",
            "single",
            "at-least-once",
            "kcat",
            "parallel",
        ][self as usize]
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Variant {
    Backlog,
    SteadyRate,
    Batches,
    SlowCalls,
    Summary,
    Export,
    Redrive,
    Trickle,
    Console,
    Tiers,
}

pub struct Case {
    workload: Workload,
    variant: Variant,
    size: usize,
    concurrency: usize,
    records: u64,
    pub targets: Vec<Target>,
}

impl Workload {
    pub fn cases(self, shape: &Shape) -> Vec<Case> {
        use Contestant::*;
        use Measure::*;
        let case = |size: usize, concurrency, records: u64, targets: &[(Measure, Contestant, f64)]| {
            // About a gigabyte at most.
            let records = (records.min(1_000_000_000 / size.max(1) as u64) as f64 * shape.scale) as u64;
            let targets = targets.iter().map(|&(measure, against, ratio)| Target { measure, against, ratio }).collect();
            Case { workload: self, variant: Variant::Backlog, size, concurrency, records: records.max(2), targets }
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
                        &[
                            (Throughput, Spring, lead),
                            (Efficiency, Spring, lead),
                            (Throughput, Bare, 0.7),
                            (Throughput, ParallelConsumer, lead),
                        ],
                    )
                };
                shape.size.map_or(vec![100, 1024, 102_400], |size| vec![size]).into_iter().map(clean).collect()
            }
            Self::Io => {
                // The hottest of Zipf's keys has 6% of the records, and takes 10 ms for each.
                let share = if shape.zipf { 200 } else { 1 };
                let held = [
                    (Throughput, Bound, 0.9),
                    (Efficiency, Spring, 2.0),
                    (Throughput, Spring, 1.0),
                    (Efficiency, ParallelConsumer, 2.0),
                ];
                let free = [(Throughput, Spring, 2.0), (Efficiency, Spring, 2.0), (Throughput, ParallelConsumer, 2.0)];
                vec![
                    case(size, 4096, 2_000_000 / share, &held),
                    case(size, 65_536, 4_000_000 / share, if shape.zipf { &held } else { &free }),
                ]
            }
            Self::Storm => vec![case(size, 64, 1_000_000, &[(Throughput, Spring, 10.0), (Throughput, Bare, 0.7)])],
            Self::Flaky => vec![
                case(size, 256, 8_000_000, &[(Throughput, Spring, 5.0), (Throughput, Clean, 0.8)]),
                Case { variant: Variant::Tiers, ..case(size, 256, 8_000_000, &[(Throughput, Spring, 5.0)]) },
                Case { variant: Variant::SteadyRate, ..case(100, 256, 100_000, &[(Latency, Clean, 0.5)]) },
            ],
            Self::Parked => {
                let targets = [(Latency, Bound, 1.0), (Memory, Bound, 1.0), (Throughput, Bare, 0.5)];
                let records = (1e6 * shape.scale) as u64;
                vec![Case { records, ..case(shape.size.unwrap_or(1024), 256, records, &targets) }]
            }
            Self::ExactlyOnce => {
                let targets = [(Throughput, Spring, 2.0), (Throughput, AtLeastOnce, 0.7)];
                vec![
                    case(size, 256, 3_000_000, &targets),
                    Case { variant: Variant::SlowCalls, ..case(size, 4096, 1_000_000, &targets) },
                ]
            }
            Self::Share => vec![
                case(size, 256, 4_000_000, &[(Throughput, Bare, 0.7)]),
                Case { variant: Variant::SlowCalls, ..case(size, 4096, 1_000_000, &[(Throughput, Spring, 2.0)]) },
            ],
            Self::Footprint => {
                let targets = [(Memory, Spring, 5.0), (Latency, Spring, 1.0), (Idle, Bound, 1.0)];
                vec![Case { variant: Variant::Trickle, ..case(100, 64, 20_000, &targets) }]
            }
            Self::AtLeastOnce | Self::Tiered => Vec::new(),
            Self::Http => vec![
                case(size, 64, 500_000, &[(Throughput, Wrk, 0.7)]),
                Case { variant: Variant::Batches, ..case(size, 64, 2_000_000, &[(Throughput, Single, 5.0)]) },
            ],
            Self::Command => vec![case(size, 1024, 500_000, &[(Throughput, ChildAlone, 0.8)])],
            Self::Dlt => [
                (Variant::Summary, Kcat, 1.0),
                (Variant::Export, Kcat, 1.0),
                (Variant::Redrive, Bare, 0.5),
                (Variant::Console, Kcat, 1.0),
            ]
            .map(|(variant, against, ratio)| Case {
                variant,
                ..case(size, 64, 1_000_000, &[(Throughput, against, ratio)])
            })
            .into(),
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
            call_millis: if workload == Workload::Io || self.variant == Variant::SlowCalls { CALL_MILLIS } else { 0 },
        };
        let variant = [
            "",
            ", 20,000 a second",
            ", batches of 100",
            ", calls of 10 ms",
            ", summary",
            ", export",
            ", redrive",
            ", 1,000 a second",
            ", console",
            ", Spring's layout",
        ][self.variant as usize];
        let mut report = Report::new(&job, shape, (self.size, variant), self.targets.clone());
        let keys = match workload {
            Workload::Parked => None,
            Workload::Flaky => Some(FLAKY_KEYS),
            _ => Some(KEYS),
        };
        let backlog = if self.per_second().is_some() { 0 } else { records };
        let topics = Topics::fill(&Job { records: backlog, ..job.clone() }, shape, self.size, keys)?;
        if workload == Workload::Parked {
            return (0..rounds).try_for_each(|_| park(&job, &topics, &mut report)).map(|()| report);
        }
        if workload == Workload::Dlt {
            dlt::fill(&job)?;
        }
        // Not counted: these warm the broker's compiler and the page cache for everyone.
        let start = Instant::now();
        while start.elapsed() < WARM_UP {
            topics.reset()?;
            self.run(Contestant::Resurge, &job, shape, &topics)?;
        }
        for _ in 0..rounds {
            for contestant in report.contestants() {
                topics.reset()?;
                let before = topics.dead_letters()?;
                let runs = self.run(contestant, &job, shape, &topics)?;
                let (written, ended): (_, u64) =
                    (topics.dead_letters()? - before, runs.iter().map(|run| run.records).sum());
                let is_right = match (workload, contestant) {
                    (Workload::Storm, _) => written >= ended,
                    (Workload::Flaky, Contestant::Resurge | Contestant::Spring) => {
                        written + 4 * shape.partitions as u64 >= ended / 1000
                    }
                    _ => written == 0,
                };
                ensure!(is_right, "{} wrote {written} dead letters", contestant.name());
                report.add(contestant, runs);
            }
        }
        Ok(report)
    }

    /// The rate at which records arrive, unless they are a backlog.
    fn per_second(&self) -> Option<u64> {
        match self.variant {
            Variant::SteadyRate => Some(20_000),
            Variant::Trickle => Some(1000),
            _ => None,
        }
    }

    /// One run, or one for each of the contestant's settings.
    fn run(&self, contestant: Contestant, job: &Job, shape: &Shape, topics: &Topics) -> Result<Vec<Run>> {
        let one = |run: Result<Run>| run.map(|run| vec![run]);
        let steadily = |command| one(steady::measure(job, self.per_second().unwrap_or(1), command));
        match (contestant, self.workload) {
            (Contestant::Spring, Workload::Footprint) => steadily(peers::small_spring(job)?),
            (Contestant::Bound, Workload::Footprint) => {
                let seconds = job.records as f64 / self.per_second().unwrap_or(1) as f64;
                Ok(vec![Run { records: job.records, seconds, idle_cores: IDLE_MAX, ..Run::default() }])
            }
            (Contestant::ParallelConsumer, _) => {
                let records = job.records.min(PARALLEL_RECORDS / if shape.zipf { 10 } else { 1 });
                // A topic of its own, as it stalls in front of a larger backlog.
                let job = Job { records, topic: format!("{}-{}", job.topic, fastrand::u16(..)), ..job.clone() };
                Topics::fill(&job, shape, self.size, Some(KEYS)).and_then(|_kept| peers::parallel_consumer(&job))
            }
            (Contestant::Clean, _) => {
                self.run(Contestant::Resurge, &Job { workload: Workload::Clean, ..job.clone() }, shape, topics)
            }
            (Contestant::AtLeastOnce, _) => Job { workload: Workload::AtLeastOnce, ..job.clone() }.run_part("library"),
            (Contestant::Resurge, _) if self.variant == Variant::Tiers => {
                Job { workload: Workload::Tiered, ..job.clone() }.run_part("library")
            }
            (Contestant::Resurge, _) if self.per_second().is_some() => steadily(job.part("steady")?),
            (Contestant::Resurge, _) if self.variant == Variant::Batches => one(binary::over_http(job, BATCH)),
            (Contestant::Resurge, Workload::Http) | (Contestant::Single, _) => one(binary::over_http(job, 1)),
            (Contestant::Resurge, _) if self.variant == Variant::Summary => one(dlt::command(job, "summary")),
            (Contestant::Resurge, _) if self.variant == Variant::Export => one(dlt::command(job, "export")),
            (Contestant::Resurge, _) if self.variant == Variant::Redrive => one(dlt::command(job, "redrive")),
            (Contestant::Resurge, _) if self.variant == Variant::Console => one(console::run(job)),
            (Contestant::Kcat, _) => one(dlt::kcat(job)),
            (Contestant::Resurge, Workload::Command) => one(binary::to_child(job)),
            (Contestant::Resurge, _) => job.run_part("library"),
            (Contestant::Spring, Workload::Storm) => peers::spring(
                &Job { records: job.records.min(SPRING_STORM_RECORDS), ..job.clone() },
                &[12, 4],
                shape.partitions,
            ),
            // More consumers than partitions are the point here, up to the 200 that a group may have.
            (Contestant::Spring, Workload::Share) => peers::spring(
                &Job { records: job.records.min(SPRING_SHARE_RECORDS), ..job.clone() },
                &[192, 96],
                i32::MAX,
            ),
            (Contestant::Spring, Workload::Flaky) => peers::spring(job, &[4, 2, 12], shape.partitions),
            (Contestant::Spring, Workload::ExactlyOnce) => peers::spring(job, &[4, 2, 12], shape.partitions),
            (Contestant::Spring, Workload::Io) => peers::spring(job, &[12, 4, 2], shape.partitions),
            (Contestant::Spring, _) => peers::spring(job, &[2, 1, 4], shape.partitions),
            (Contestant::Bare, _) => job.run_part("bare"),
            (Contestant::Wrk, _) => one(binary::wrk(job, self.size)),
            (Contestant::ChildAlone, _) => one(binary::child_alone(job, self.size)),
            (Contestant::Bound, _) => {
                let calls_in_a_row = (job.records as f64 / job.concurrency as f64).max(topics.hottest as f64);
                Ok(vec![Run {
                    records: job.records,
                    seconds: calls_in_a_row * job.call_time().as_secs_f64(),
                    ..Run::default()
                }])
            }
        }
    }
}

/// One round of `parked`.
fn park(job: &Job, topics: &Topics, report: &mut Report) -> Result<()> {
    topics.reset()?;
    let (ours, bare) = parked::run(job)?;
    let bound = Run { p99_seconds: LATENESS_MAX.as_secs_f64(), peak_bytes: BUDGET, setting: String::new(), ..ours };
    report.add(Contestant::Bound, vec![bound]);
    report.add(Contestant::Resurge, vec![ours]);
    report.add(Contestant::Bare, vec![bare]);
    Ok(())
}
