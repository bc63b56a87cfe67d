//! Whole runs, each decided by one number: the settings, the records, the handler's behaviour and the faults.

mod handlers;
mod operator;
mod scenario;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use resurge_core::engine::PartitionId;
use resurge_core::journal::Entry;
use resurge_core::plan::Plan;
use resurge_core::time::{Human, Time};
use resurge_core::verdict::Reason;

use crate::broker::Broker;
use crate::check::{Conditions, Violation, check};
use crate::history::{Event, History, trace};
use crate::world::{Fault, World, start_time};
use handlers::Scripted;
use operator::Operator;
use scenario::{Happening, Scenario};

/// The seeds from this one on run under exactly-once.
pub const EXACTLY_ONCE: u64 = 1_000_000_000_000;

/// Those from this one on run in a share group instead.
pub const SHARE: u64 = 2 * EXACTLY_ONCE;

/// Those from this one on run under Spring's layout, every other one under exactly-once.
pub const SPRING: u64 = 3 * EXACTLY_ONCE;

/// How often dead members are replaced, and statuses read.
const SUPERVISION_INTERVAL: Duration = Duration::from_secs(2);

/// How long the group gets to settle once the faults have stopped.
const SETTLING_TIME_MAX: Duration = Duration::from_secs(3600);

/// A seed whose run broke a promise, or panicked.
#[derive(Clone, Debug)]
pub struct Failed {
    /// The seed.
    pub seed: u64,
    /// What went wrong. A panic counts as breaking a promise of its own.
    pub violation: Violation,
}

/// What a run went through, to show that the seeds reach what they are meant to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    /// Runs.
    pub seeds: u64,
    /// Calls.
    pub calls: u64,
    /// Dead letters.
    pub dead_letters: u64,
    /// Partitions taken over.
    pub take_overs: u64,
    /// Times that a fault may have wiped out uncommitted progress.
    pub disruptions: u64,
    /// Statuses that showed a progress map full.
    pub full_maps: u64,
    /// Statuses that showed a partition paused for memory.
    pub pauses: u64,
    /// Entries stored in journals.
    pub entries: u64,
    /// Trims of journals.
    pub trims: u64,
    /// Guards that opened.
    pub outages: u64,
    /// Dead letters of records that killed a process.
    pub killers: u64,
    /// Outputs and dead letters that transactions committed.
    pub published: u64,
    /// Outputs that were refused for good.
    pub rejected: u64,
    /// Records that a share group delivered again.
    pub redelivered: u64,
    /// Those that it archived at the delivery limit, after faults.
    pub archived: u64,
    /// Stand-ins that were withdrawn.
    pub withdrawals: u64,
    /// Hops stored in tiers.
    pub hops: u64,
    /// Records that an operator redrove.
    pub redriven: u64,
    /// Those that were given up as an operator ordered.
    pub skipped_by_order: u64,
}

impl Totals {
    fn add(&mut self, history: &History) {
        self.seeds += 1;
        for (_, event) in history {
            match event {
                Event::CallStarted(..) => self.calls += 1,
                Event::DeadLettered(_, reason, _) => {
                    self.dead_letters += 1;
                    self.skipped_by_order += u64::from(*reason == Reason::Operator);
                    self.killers += u64::from(*reason == Reason::Crash);
                }
                Event::Appended(_, record) => {
                    self.entries += 1;
                    self.withdrawals +=
                        u64::from(matches!(Entry::decode(&record.payload, Time::MAX), Ok(Entry::Withdrawal(_))));
                }
                Event::Acquired(_, _, 2..) => self.redelivered += 1,
                Event::Forwarded(..) => self.hops += 1,
                Event::Redriven(..) => self.redriven += 1,
                Event::Archived(_) => self.archived += 1,
                Event::Published(..) => self.published += 1,
                Event::Rejected(_) => self.rejected += 1,
                Event::Trimmed(..) => self.trims += 1,
                Event::Guarded(_, _, true) => self.outages += 1,
                Event::Assigned(..) => self.take_overs += 1,
                Event::Disrupted(_) => self.disruptions += 1,
                Event::Observed(_, status, _) => {
                    let has = |words| {
                        status
                            .partitions
                            .iter()
                            .any(|it| it.problem.as_ref().is_some_and(|problem| problem.contains(words)))
                    };
                    self.full_maps += u64::from(has("map is full"));
                    self.pauses += u64::from(has("fetching is paused"));
                }
                _ => {}
            }
        }
    }
}

/// Runs these seeds on all cores, and gives the lowest that fails.
pub fn run_all(seeds: std::ops::Range<u64>) -> Result<Totals, Failed> {
    let (next, end, totals) =
        (AtomicU64::new(seeds.start), AtomicU64::new(seeds.end), std::sync::Mutex::new(Totals::default()));
    let work = || loop {
        let seed = next.fetch_add(1, Ordering::Relaxed);
        if seed >= end.load(Ordering::Relaxed) {
            return None;
        }
        let (history, result) = run(seed, false);
        if let Err(violation) = result {
            end.fetch_min(seed, Ordering::Relaxed);
            return Some(Failed { seed, violation });
        }
        totals.lock().expect("adding doesn't panic").add(&history);
    };
    let failed = std::thread::scope(|scope| {
        let threads: Vec<_> =
            (0..std::thread::available_parallelism().map_or(1, usize::from)).map(|_| scope.spawn(work)).collect();
        threads
            .into_iter()
            .filter_map(|thread| thread.join().expect("a run's panic is caught"))
            .min_by_key(|failed| failed.seed)
    });
    failed.map_or_else(|| Ok(totals.into_inner().expect("adding doesn't panic")), Err)
}

/// A seed's scenario and its trace, up to the event that breaks a promise if one does.
pub fn replay(seed: u64) -> String {
    let (history, result) = run(seed, true);
    let (end, verdict) =
        result.err().map_or((history.len(), "every promise holds".to_owned()), |it| (it.index, it.to_string()));
    format!("{}\n{}{verdict}\n", Scenario::draw(seed), trace(start_time(), history.iter().take(end + 1)))
}

/// Shows the story of the record concerned, and the last events before the promise broke.
impl std::fmt::Display for Failed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (history, result) = run(self.seed, true);
        let violation = result.expect_err("a seed decides everything");
        let (earlier, last) =
            history[..history.len().min(violation.index + 1)].split_at(violation.index.saturating_sub(20));
        let story =
            earlier.iter().filter(|(_, event)| violation.position.is_some() && event.position() == violation.position);
        writeln!(f, "seed {} fails:\n{}        ...", self.seed, trace(start_time(), story))?;
        writeln!(f, "{}{violation}", trace(start_time(), last))?;
        write!(f, "Replay it whole with: cargo xtask sim --seed {}", self.seed)
    }
}

fn run(seed: u64, takes_notes: bool) -> (History, Result<(), Violation>) {
    let scenario = Scenario::draw(seed);
    let mut broker = Broker::new(&scenario.partition_counts, scenario.protocol);
    broker.group.metadata_length_max = scenario.metadata_length_max;
    broker.shares.span = scenario.span;
    let mut world = World::new(broker, scenario.timing, Scripted::new(seed), seed);
    world.takes_notes = takes_notes;
    let played = catch_unwind(AssertUnwindSafe(|| Play::new(&scenario, &mut world, seed).play()));
    let conditions = Conditions {
        plan: &scenario.plan,
        clocks_differ: !scenario.skew_max.is_zero(),
        maps_overflow: scenario.maps_overflow(),
    };
    let end = world.history.len();
    let at_end =
        |promise, detail: &str| Err(Violation { promise, index: end, position: None, detail: detail.to_owned() });
    let result = match (played, check(conditions, &world.history)) {
        (_, Err(violation)) if violation.index < end => Err(violation),
        (Err(panic), _) => {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            at_end("no panic", text.unwrap_or_default())
        }
        (Ok(false), Ok(())) => at_end("never silently stuck", "the lag never reached 0"),
        (Ok(_), checked) => checked,
    };
    (world.history, result)
}

/// Plays a scenario: the producer, the supervisor and the operator.
struct Play<'a> {
    scenario: &'a Scenario,
    world: &'a mut World<Scripted>,
    rng: fastrand::Rng,
    plan: Arc<Plan>,
    wanted_members: usize,
    supervise_at: Time,
    operator: Operator,
}

impl<'a> Play<'a> {
    fn new(scenario: &'a Scenario, world: &'a mut World<Scripted>, seed: u64) -> Self {
        let (rng, plan) = (fastrand::Rng::with_seed(!seed), scenario.plan.clone());
        Self {
            scenario,
            world,
            rng,
            plan,
            wanted_members: scenario.members,
            operator: Operator::new(seed),
            supervise_at: start_time() + Duration::from_millis(1),
        }
    }

    /// Returns whether the group settled.
    fn play(mut self) -> bool {
        for (after, happening) in &self.scenario.happenings {
            self.run_until(start_time() + *after);
            self.cause(happening);
            self.operator.act(self.world, &self.plan);
        }
        self.run_until(start_time() + self.scenario.calm_after);
        // An operator frees what is held or stops the group, by deploying with `give_up = "dead-letter"`.
        if let Some(mended) = &self.scenario.mended_plan {
            self.world.note(|| "an operator deploys give_up = \"dead-letter\"".to_owned());
            self.plan = mended.clone();
            self.world.living().collect::<Vec<_>>().into_iter().for_each(|member| self.world.stop_member(member));
        }
        let limit = self.world.now() + SETTLING_TIME_MAX;
        self.operator.leave(self.world, &self.plan);
        while self.world.now() < limit {
            let is_settled = self.world.has_no_lag() && self.world.has_none_parked() && self.world.is_quiet();
            if is_settled && self.operator.is_served(self.world, &self.plan) {
                return true;
            }
            self.run_until(self.supervise_at);
        }
        false
    }

    fn run_until(&mut self, end: Time) {
        while self.supervise_at <= end {
            self.world.run_until(self.supervise_at);
            self.supervise_at = self.supervise_at + SUPERVISION_INTERVAL;
            self.world.observe(self.scenario.record_bytes);
            (self.world.living().count()..self.wanted_members).for_each(|_| self.start_member());
        }
        self.world.run_until(end);
    }

    fn start_member(&mut self) {
        self.world.start_member(self.plan.clone(), self.scenario.skew_max.mul_f64(self.rng.f64()));
    }

    fn partition(&self, number: usize) -> PartitionId {
        let mut sources = self.world.broker.logs.keys().filter(|id| id.topic < self.plan.topics.len());
        *sources.nth(number % sources.clone().count()).expect("it is in range")
    }

    fn cause(&mut self, happening: &Happening) {
        let living: Vec<_> = self.world.living().collect();
        let member = self.rng.choice(living);
        let drawn = self.rng.usize(..);
        let (partition, world) = (self.partition(drawn), &mut *self.world);
        match (happening, member) {
            (Happening::Produce { route, payload, script }, _) => {
                let partition = self.partition(*route);
                let position = self.world.produce(partition, payload.clone());
                self.world.handlers.add(position, *script);
                self.operator.see(position, payload, *script);
            }
            (Happening::Hide(count), _) => world.produce_hidden(partition, *count),
            (Happening::AddPartition, _) => world.add_partition(partition.topic),
            (Happening::Join, _) => {
                self.wanted_members = (self.wanted_members + self.rng.usize(..2)).min(4);
                self.start_member();
            }
            (Happening::HandlerOutage(lasts, verdict), _) => {
                world.note(|| format!("FAULT: every call fails as {verdict} for {}", Human(*lasts)));
                world.handlers.down = (world.now() + *lasts, *verdict);
            }
            (Happening::Retention, _) => {
                let end = world.broker.log(partition).end();
                world.inject(Fault::Retention(partition, self.rng.i64(0..=end)));
            }
            (Happening::Compaction, _) => world.inject(Fault::Compaction(partition)),
            (Happening::Cluster(fault), _) => world.inject(*fault),
            (Happening::Stop, Some(member)) => world.stop_member(member),
            (Happening::Crash(steps), Some(member)) => world.inject(Fault::Crash(member, *steps)),
            (Happening::Freeze(lasts), Some(member)) => world.inject(Fault::Freeze(member, *lasts)),
            (Happening::Evict(is_unreported), Some(member)) => world.inject(Fault::Evict(member, *is_unreported)),
            (Happening::TakeId, Some(member)) => world.inject(Fault::TakeId(member)),
            (_, None) => {}
        }
    }
}
