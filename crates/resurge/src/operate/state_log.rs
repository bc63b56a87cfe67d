//! Writes changes to a states topic and reads them back, with those of other operators.

use std::sync::Arc;
use std::time::{Duration, Instant};

use resurge_core::control::Audit;
use resurge_core::letters::{Change, Marks, Note, State, States};
use resurge_core::record::Fetched;
use resurge_core::time::Time;
use resurge_core::topics::Needed;
use resurge_kafka::Purpose;

use super::cluster::{Cluster, unreadable, unwritable};
use super::{Scan, Sender, now};
use crate::Error;

/// A redrive that has written nothing for this long has died. One that runs writes several times a second.
const SILENCE_MAX: Duration = Duration::from_secs(4);

/// One whose last change is this old by its own clock needn't be waited for.
const AGE_MAX: Duration = Duration::from_secs(300);

const READ_BACK_LIMIT: Duration = Duration::from_secs(30);

pub(super) struct StateLog {
    pub states: States,
    topic: Arc<str>,
    scan: Scan,
    sender: Sender,
    run: u64,
    sequence: u64,
    audit: Audit,
}

/// `None` for a stray record. Passing over a change that can't be read would make redriven letters look open.
pub(super) fn decode(topic: &str, record: &Fetched) -> Result<Option<Change>, Error> {
    match Change::decode(&record.payload) {
        None if Change::is_one(&record.payload) => Err(Error::Topic(format!(
            "{topic}/0@{} is no change of state that this release reads; if a later release of resurge wrote it, use that",
            record.offset
        ))),
        change => Ok(change),
    }
}

impl StateLog {
    pub fn open(cluster: &Cluster, needed: &Needed, run: u64, audit: &Audit) -> Result<Self, Error> {
        let (log, topic) = (cluster.provide(needed)?, needed.name.clone());
        let scan = Scan::following(&cluster.kafka, &topic, Duration::from_millis(100), log.stretches().take(1))?;
        let sender = Sender::new(&cluster.kafka, Purpose::DeadLetters, 1 << 16)?;
        let audit = audit.clone().without(&cluster.secrets);
        let mut log = Self { states: States::default(), topic, scan, sender, run, sequence: 0, audit };
        while let Some((_, record)) = log.scan.next_to_end().map_err(|error| unreadable(&log.topic, &error))? {
            decode(&log.topic, &record)?.iter().for_each(|change| log.states.apply(change));
        }
        Ok(log)
    }

    fn next_within(&mut self, wait: Duration) -> Result<Option<Change>, Error> {
        let read = self.scan.next_within(wait).map_err(|error| unreadable(&self.topic, &error))?;
        let change = read.map(|(_, record)| decode(&self.topic, &record)).transpose()?.flatten();
        change.iter().for_each(|change| self.states.apply(change));
        Ok(change)
    }

    /// Stores a change, and takes in all that came before it.
    pub fn write(&mut self, note: Note) -> Result<(), Error> {
        self.sequence += 1;
        let audit = Audit { at: now().millis(), ..self.audit.clone() };
        let change = Change { run: self.run, sequence: self.sequence, note, audit };
        self.sender.write(&self.topic, 0, &change.encode()).map_err(|error| unwritable(&self.topic, &error))?;
        let start = Instant::now();
        while self
            .next_within(READ_BACK_LIMIT)?
            .is_none_or(|read| (read.run, read.sequence) != (self.run, self.sequence))
        {
            if start.elapsed() > READ_BACK_LIMIT {
                return Err(Error::Kafka(format!("what was written to {} can't be read back; try again", self.topic)));
            }
        }
        Ok(())
    }

    pub fn mark(&mut self, state: State, letters: Marks) -> Result<(), Error> {
        self.write(Note::Mark { state, letters })
    }

    pub fn has_turn(&self) -> bool {
        self.states.turn().is_some_and(|turn| turn.run == self.run)
    }

    /// Waits until no other redrive runs, and then becomes the one that does.
    pub fn take_turn(&mut self) -> Result<(), Error> {
        let (mut heard, mut heard_at) = (None, Instant::now());
        while !self.has_turn() {
            let turn = self.states.turn();
            let latest = turn.map(|turn| (turn.run, turn.sequence));
            let is_old = turn.is_none_or(|turn| now().since(Time::from_millis(turn.audit.at)) > AGE_MAX);
            if let Some(turn) = turn.filter(|turn| !is_old && heard.is_none_or(|(run, _)| run != turn.run)) {
                tracing::info!("another redrive has the turn, {}; waiting until it ends or is silent", turn.audit);
            }
            if std::mem::replace(&mut heard, latest) != latest {
                heard_at = Instant::now();
            }
            if is_old || heard_at.elapsed() > SILENCE_MAX {
                self.write(Note::Begin { after: latest.map(|(run, _)| run) })?;
            } else {
                self.next_within(Duration::from_millis(100))?;
            }
        }
        Ok(())
    }
}
