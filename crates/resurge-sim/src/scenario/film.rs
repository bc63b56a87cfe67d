//! What a scenario has come to: each consumer's events, and what follows from them.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use resurge_core::time::Human;
use serde::Serialize;

use super::{Fault, FaultKind, Model, Scenario, Script};

/// A scenario that has been played. Times are milliseconds from its start.
#[derive(Clone, Debug, Serialize)]
#[expect(missing_docs, reason = "the fields are the scenario's")]
pub struct Film {
    pub title: String,
    pub summary: String,
    pub takeaway: String,
    pub seed: u64,
    pub length_ms: u64,
    pub partitions: usize,
    pub members: Vec<String>,
    pub records: Vec<FilmRecord>,
    pub faults: Vec<FilmFault>,
    pub steps: Vec<FilmStep>,
    /// One for each consumer.
    pub runs: Vec<Run>,
}

/// A record. Events name it by its index.
#[derive(Clone, Debug, Serialize)]
#[expect(missing_docs, reason = "the fields are Kafka's")]
pub struct FilmRecord {
    pub partition: i32,
    pub offset: i64,
    pub key: String,
}

/// A fault, in words.
#[derive(Clone, Debug, Serialize)]
#[expect(missing_docs, reason = "the fields are the scenario's")]
pub struct FilmFault {
    pub at_ms: u64,
    pub lasts_ms: u64,
    pub kind: FaultKind,
    pub text: String,
}

/// A step of the narration.
#[derive(Clone, Debug, Serialize)]
#[expect(missing_docs, reason = "the fields are the scenario's")]
pub struct FilmStep {
    pub at_ms: u64,
    pub title: String,
    pub text: String,
    /// For each run, how many records have each state then, and where its first records stand.
    pub runs: Vec<Snapshot>,
}

/// A run at one moment.
#[derive(Clone, Debug, Serialize)]
pub struct Snapshot {
    /// How many records have each state.
    pub counts: BTreeMap<State, usize>,
    /// Where the first few stand; `None` is not produced yet.
    pub records: Vec<Option<Standing>>,
}

/// One consumer's run.
#[derive(Clone, Debug, Serialize)]
pub struct Run {
    /// The consumer's heading.
    pub title: String,
    /// Set if it is a model of an unprotected consumer, and not the engine.
    pub model: Option<Model>,
    /// The engine's configuration, or what the model does.
    pub config: String,
    /// Its topics.
    pub topics: Topics,
    /// What has happened, in order.
    pub events: Vec<FilmEvent>,
    /// Where each record stands at the end.
    pub fates: Vec<Fate>,
    /// The records that have been produced and haven't ended, at even times from start to end.
    pub lag: Vec<usize>,
    /// The dead letters a second at those times.
    pub dead_letter_rate: Vec<f64>,
}

/// The topics of a run.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Topics {
    /// The source.
    pub source: String,
    /// The journal, or Spring's tiers.
    pub retry: Vec<String>,
    /// The dead-letter topic, if anything can be written to one.
    pub dead_letter: Option<String>,
}

/// What a record is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    /// It waits for a call in its source.
    #[default]
    Available,
    /// A member of a share group has its lock.
    Acquired,
    /// Its call runs.
    Running,
    /// It waits in a member's memory.
    Waiting,
    /// It waits in a retry topic.
    Parked,
    /// It waits for an operator.
    Held,
    /// Its call has succeeded.
    Handled,
    /// It has, and a share group's broker knows.
    Acknowledged,
    /// It has a dead letter.
    DeadLettered,
    /// A share group's broker has given it up, and kept no copy.
    Archived,
    /// It was dropped.
    Skipped,
}

impl State {
    /// Whether nothing more is owed to the record.
    pub fn has_ended(self) -> bool {
        self >= Self::Handled
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pending = ["available", "acquired", "running", "waiting", "parked", "held"];
        let mut names = pending.into_iter().chain(["handled", "acknowledged", "dead-lettered", "archived", "skipped"]);
        f.pad(names.nth(*self as usize).unwrap_or_default())
    }
}

/// Where a record stands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Standing {
    /// What it is doing.
    pub state: State,
    /// The number of its latest attempt.
    pub attempt: u32,
    /// Its delivery count, in a share group.
    pub deliveries: u16,
    /// The index of the member that has it, or had it last.
    pub member: Option<usize>,
    /// Which retry topic it is in, while it is parked.
    pub topic: usize,
    /// When its retry is due.
    pub due_ms: Option<u64>,
    /// When its lock expires.
    pub lock_ms: Option<u64>,
}

/// What a member is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    /// It runs.
    Up,
    /// It runs, and its guard is open.
    Probing,
    /// It runs, out of its group.
    Evicted,
    /// Its process has ended.
    Down,
}

/// One thing that has happened.
#[derive(Clone, Debug, Serialize)]
pub struct FilmEvent {
    /// When.
    pub at_ms: u64,
    /// What, in words; empty if it isn't worth a line.
    pub text: String,
    /// What it has changed.
    #[serde(flatten)]
    pub change: Change,
}

/// What an event changes.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
#[expect(missing_docs, reason = "each field is the index or the new value that its name says")]
pub enum Change {
    Record { record: usize, standing: Standing },
    Member { member: usize, health: Health },
    Commit { partition: i32, offset: i64 },
    Note,
}

/// What has become of a record.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Fate {
    /// Where it stands.
    #[serde(flatten)]
    pub standing: Standing,
    /// How many calls it has had.
    pub calls: u32,
    /// How many of its outputs a `read_committed` reader sees.
    pub outputs: u32,
    /// When it ended, if it has.
    pub ended_ms: Option<u64>,
    /// Whether it was handled while an earlier record of its key hadn't ended.
    pub is_out_of_order: bool,
}

pub(super) fn millis(time: Duration) -> u64 {
    time.as_millis() as u64
}

/// Where the records stand as events pass.
pub(super) struct Replay<'a> {
    events: &'a [FilmEvent],
    pub standings: Vec<Option<Standing>>,
    pub dead_letters: u32,
}

impl<'a> Replay<'a> {
    pub fn new(events: &'a [FilmEvent], records: usize) -> Self {
        Self { events, standings: vec![None; records], dead_letters: 0 }
    }

    pub fn run_until(&mut self, end_ms: u64) {
        let (passed, rest) = self.events.split_at(self.events.partition_point(|event| event.at_ms <= end_ms));
        for event in passed {
            if let Change::Record { record, standing } = event.change {
                let before = self.standings[record].replace(standing).map(|it| it.state);
                self.dead_letters += u32::from(standing.state == State::DeadLettered && before != Some(standing.state));
            }
        }
        self.events = rest;
    }
}

impl Fault {
    pub(super) fn describe(&self, scenario: &Scenario) -> String {
        let (member, lasts) =
            (self.member.as_ref().unwrap_or(&scenario.members.names[0]), Human(self.lasts.unwrap_or_default()));
        match self.kind {
            FaultKind::Outage => format!("every call fails for {lasts}"),
            FaultKind::BrokersDown => format!("the brokers can't be reached for {lasts}"),
            FaultKind::Freeze => format!("{member} freezes for {lasts}"),
            FaultKind::Kill => format!("{member} is sent SIGKILL"),
            FaultKind::Restart => format!("{member} is restarted"),
            FaultKind::Fence => format!("another producer takes {member}'s transactional id"),
            FaultKind::ExpireId => "the brokers forget idle transactional ids".to_owned(),
            FaultKind::CommitTimeout => "the next commit's answer will be lost".to_owned(),
            FaultKind::Fix => "a fix is deployed".to_owned(),
            FaultKind::Redrive => "an operator redrives the dead letters".to_owned(),
        }
    }
}

impl Film {
    /// A step lists this many records one by one.
    const LISTED: usize = 6;

    pub(super) fn new(scenario: &Scenario, length: Duration, runs: Vec<Run>) -> Self {
        let (script, mut steps) = (Script::new(scenario), scenario.step.clone());
        steps.sort_by_key(|step| step.at);
        let mut replays = Vec::from_iter(runs.iter().map(|run| Replay::new(&run.events, run.fates.len())));
        let steps = steps.into_iter().map(|step| {
            let snapshot = |replay: &mut Replay<'_>| {
                replay.run_until(millis(step.at));
                let mut counts = BTreeMap::new();
                replay.standings.iter().flatten().for_each(|it| *counts.entry(it.state).or_default() += 1);
                Snapshot { counts, records: replay.standings.iter().copied().take(Self::LISTED).collect() }
            };
            FilmStep {
                at_ms: millis(step.at),
                runs: replays.iter_mut().map(snapshot).collect(),
                title: step.title,
                text: step.text,
            }
        });
        let faults = scenario.fault.iter().map(|fault| FilmFault {
            at_ms: millis(fault.at),
            lasts_ms: fault.lasts.map_or(0, millis),
            kind: fault.kind,
            text: fault.describe(scenario),
        });
        let records = script.records.into_iter().map(|it| FilmRecord {
            partition: it.position.partition.partition,
            offset: it.position.offset,
            key: it.key,
        });
        Self {
            title: scenario.title.clone(),
            summary: scenario.summary.clone(),
            takeaway: scenario.takeaway.clone(),
            seed: scenario.seed,
            length_ms: millis(length),
            partitions: scenario.cluster.partitions,
            members: scenario.members.names.clone(),
            records: records.collect(),
            faults: faults.collect(),
            steps: steps.collect(),
            runs,
        }
    }
}
