//! From runs to ratios.

use crate::data::Shape;
use crate::run::{Job, Run};
use crate::workloads::Contestant;

#[derive(Clone, Copy)]
pub enum Measure {
    Throughput,
    /// Records per CPU second.
    Efficiency,
    /// The lower the p99, the higher the ratio.
    Latency,
    /// The lower the peak, the higher the ratio.
    Memory,
    /// The less CPU time with no records, the higher the ratio.
    Idle,
}

impl Measure {
    fn name(self) -> &'static str {
        ["throughput", "records-per-cpu-second", "p99", "peak-memory", "idle-cpu"][self as usize]
    }

    fn of(self, run: &Run) -> f64 {
        let costs = [run.seconds, run.cpu_seconds, run.p99_seconds, run.peak_bytes as f64, run.idle_cores];
        run.records as f64 / costs[self as usize]
    }

    /// The run of the setting that does best by this measure.
    fn best(self, runs: &[Run]) -> &Run {
        runs.iter().max_by(|one, other| self.of(one).total_cmp(&self.of(other))).expect("each round has a run")
    }
}

#[derive(Clone, Copy)]
pub struct Target {
    pub measure: Measure,
    pub against: Contestant,
    pub ratio: f64,
}

pub struct Report {
    workload: String,
    case: String,
    targets: Vec<Target>,
    /// Each contestant's rounds, resurge first. A round has a run for each setting.
    rounds: Vec<(Contestant, Vec<Vec<Run>>)>,
}

/// The least, the median and the greatest.
fn spread(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    [values[0], (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0, values[values.len() - 1]]
}

impl Report {
    pub fn new(job: &Job, shape: &Shape, (size, variant): (usize, &str), targets: Vec<Target>) -> Self {
        let mut rounds = vec![(Contestant::Resurge, Vec::new())];
        for target in &targets {
            if rounds.iter().all(|(contestant, _)| *contestant != target.against) {
                rounds.push((target.against, Vec::new()));
            }
        }
        let (Job { records, concurrency, .. }, Shape { partitions, codec, .. }) = (job, shape);
        let keys = if shape.zipf { "Zipf" } else { "uniform" };
        let case = format!(
            "{records} x {size} B, {partitions} partitions, {keys} keys, codec {codec}, concurrency {concurrency}{variant}"
        );
        let [workload, ..] = job.arguments();
        Self { workload, case, targets, rounds }
    }

    pub fn contestants(&self) -> Vec<Contestant> {
        self.rounds.iter().map(|(contestant, _)| *contestant).collect()
    }

    pub fn add(&mut self, contestant: Contestant, runs: Vec<Run>) {
        self.rounds.iter_mut().filter(|(own, _)| *own == contestant).for_each(|(_, rounds)| rounds.push(runs.clone()));
    }

    pub fn print(&self, json: bool) {
        let mut table = format!("\n{}: {}\n", self.workload, self.case);
        for (contestant, rounds) in &self.rounds {
            let median = |measure: Measure| spread(rounds.iter().map(|runs| measure.of(measure.best(runs))))[1];
            table += &format!("  {:<14}{:>10.0} records/s", contestant.name(), median(Measure::Throughput));
            let peak = rounds.iter().flatten().map(|run| run.peak_bytes).max().unwrap_or(0);
            if peak > 0 {
                let setting = &Measure::Throughput.best(&rounds[0]).setting;
                table += &format!(
                    "{:>9.2} CPU s per million{:>6} MiB  {setting}",
                    1e6 / median(Measure::Efficiency),
                    peak >> 20
                );
            }
            let p99 = spread(rounds.iter().flatten().map(|run| run.p99_seconds))[1];
            if p99 > 0.0 {
                table += &format!("  p99 {:.1} ms", 1000.0 * p99);
            }
            let idle = spread(rounds.iter().flatten().map(|run| run.idle_cores))[1];
            if idle > 0.0 {
                table += &format!("  idle {:.1}% of a core", 100.0 * idle);
            }
            table += "\n";
        }
        for &Target { measure, against, ratio: target } in &self.targets {
            let theirs =
                self.rounds.iter().filter(|(contestant, _)| *contestant == against).flat_map(|(_, rounds)| rounds);
            let ratio = |(ours, theirs): (&Vec<Run>, &Vec<Run>)| {
                measure.of(measure.best(ours)) / measure.of(measure.best(theirs))
            };
            let [least, ratio, greatest] = spread(self.rounds[0].1.iter().zip(theirs).map(ratio));
            let (measure, against, met) = (measure.name(), against.name(), ratio >= target);
            let verdict = if met { "met" } else { "MISSED" };
            table += &format!(
                "  {measure} against {against}: {ratio:.2}x ({least:.2} to {greatest:.2}), target {target}x, {verdict}\n"
            );
            if json {
                let line = serde_json::json!({
                    "workload": self.workload, "case": self.case, "measure": measure, "against": against,
                    "ratio": ratio, "range": [least, greatest], "target": target, "met": met,
                });
                println!("{line}");
            }
        }
        if json { eprint!("{table}") } else { print!("{table}") }
    }
}
