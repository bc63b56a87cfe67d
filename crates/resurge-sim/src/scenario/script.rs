//! A scenario's records in the order of their production, and how its handler answers them.

use std::collections::BTreeMap;
use std::time::Duration;

use resurge_core::engine::PartitionId;
use resurge_core::record::{Headers, Payload};

use super::{Answer, Fault, FaultKind, Records, Scenario};
use crate::history::Position;

pub(super) struct Scripted<'a> {
    pub at: Duration,
    pub key: String,
    pub position: Position,
    pub kind: &'a Records,
    calls: usize,
}

impl Scripted<'_> {
    pub fn payload(&self) -> Payload {
        Payload::new(Some(self.key.as_bytes()), Some(b"{}"), &Headers::default())
    }
}

/// What happens whatever the consumer does.
#[derive(Clone, Copy)]
pub(super) enum Cue<'a> {
    Produce(usize),
    /// With the index of its member.
    Fault(&'a Fault, usize),
    /// The member of this index starts.
    Start(usize),
}

pub(super) struct Script<'a> {
    pub scenario: &'a Scenario,
    pub records: Vec<Scripted<'a>>,
    by_position: BTreeMap<Position, usize>,
    /// By time, and among equals in the order of adding.
    cues: BTreeMap<(Duration, usize), Cue<'a>>,
    added: usize,
}

impl<'a> Script<'a> {
    pub fn new(scenario: &'a Scenario) -> Self {
        let each =
            |kind: &'a Records| (0..kind.count()).map(move |index| (kind.at + kind.every * index as u32, kind, index));
        let mut all = Vec::from_iter(scenario.records.iter().flat_map(each));
        all.sort_by_key(|(at, ..)| *at);
        let (mut ends, mut routes) = (vec![0; scenario.cluster.partitions], BTreeMap::new());
        let record = |(number, (at, kind, index)): (usize, (Duration, &'a Records, usize))| {
            let key = kind.keys.get(index % kind.keys.len().max(1)).cloned().unwrap_or_else(|| format!("k{number}"));
            // Keys take the partitions in turn, as they first appear.
            let next = routes.len() % ends.len();
            let partition = *routes.entry(key.clone()).or_insert(next);
            ends[partition] += 1;
            let position = Position {
                partition: PartitionId { topic: 0, partition: partition as i32 },
                offset: ends[partition] - 1,
            };
            Scripted { at, key, position, kind, calls: 0 }
        };
        let records = Vec::from_iter(all.into_iter().enumerate().map(record));
        let by_position = records.iter().enumerate().map(|(index, record)| (record.position, index)).collect();
        let mut script = Self { scenario, records, by_position, cues: BTreeMap::new(), added: 0 };
        (0..scenario.members.names.len()).for_each(|member| script.add(Duration::ZERO, Cue::Start(member)));
        (0..script.records.len()).for_each(|index| script.add(script.records[index].at, Cue::Produce(index)));
        for fault in &scenario.fault {
            let member = scenario.members.names.iter().position(|name| Some(name) == fault.member.as_ref());
            script.add(fault.at, Cue::Fault(fault, member.unwrap_or(0)));
        }
        script
    }

    fn add(&mut self, at: Duration, cue: Cue<'a>) {
        self.added += 1;
        self.cues.insert((at, self.added), cue);
    }

    /// A member's process has ended.
    pub fn restart(&mut self, member: usize, now: Duration) {
        self.add(now + self.scenario.members.restart_after, Cue::Start(member));
    }

    pub fn next_time(&self) -> Option<Duration> {
        self.cues.keys().next().map(|(at, _)| *at)
    }

    pub fn next_due(&mut self, now: Duration) -> Option<Cue<'a>> {
        self.cues.first_entry().filter(|entry| entry.key().0 <= now).map(|entry| entry.remove())
    }

    pub fn index(&self, position: Position) -> usize {
        self.by_position[&position]
    }

    /// How the handler answers a call that starts now, and the name of its error.
    pub fn answer(&mut self, record: usize, now: Duration) -> (Answer, &'a str) {
        let begun = || self.scenario.fault.iter().filter(|fault| fault.at <= now);
        let is_on =
            |fault: &&Fault| fault.kind == FaultKind::Outage && now < fault.at + fault.lasts.unwrap_or_default();
        if let Some(outage) = begun().find(is_on) {
            return (outage.answer.unwrap_or(Answer::Retry), "DependencyDown");
        }
        let Scripted { kind, calls, .. } = &mut self.records[record];
        let is_mended =
            kind.until.is_some_and(|until| until <= now) || begun().any(|fault| fault.kind == FaultKind::Fix);
        *calls += 1;
        (if is_mended { Answer::Ok } else { kind.answers[kind.answers.len().min(*calls) - 1] }, &kind.error)
    }
}
