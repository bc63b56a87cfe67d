//! Looking at one record, and following one key.

use std::fmt;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use resurge_core::control::Position;
use resurge_core::engine::PartitionId;
use resurge_core::journal::Waiting;
use resurge_core::letters::{Selection, State};
use resurge_core::overview::{Evidence, describe};
use resurge_core::progress::ProgressMap;
use resurge_core::record::{Delivery, Fetched, Payload, Source};
use resurge_core::spring::Hop;
use resurge_core::time::Time;
use resurge_kafka::{self as kafka, ErrorKind};
use serde::Serialize;

use super::cluster::{Log, unreadable};
use super::{DeadLetters, Group, Scan, now};
use crate::{Error, Failure};

/// A trace holds its records in memory.
const STEPS_MAX: usize = 100_000;

/// Where a record stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Fate {
    /// The group hasn't come to it, or hasn't committed anything of it.
    Unread,
    /// It runs, waits or is held, in place.
    Pending,
    /// It is in the retry topic.
    Parked,
    /// It was handled, dead-lettered or skipped.
    Finished,
    /// It has a dead letter.
    DeadLettered,
    /// It is a share group's, whose broker doesn't say.
    Unknown,
}

impl fmt::Display for Fate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["unread", "pending", "parked", "finished", "dead-lettered", "unknown"][*self as usize])
    }
}

/// A record of a source topic, and where it stands.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Shown {
    /// The record, as its next call would have it.
    pub delivery: Delivery,
    /// Where it stands.
    pub fate: Fate,
    /// What it waits for, if that is known.
    pub reason: Option<String>,
    /// Its latest failure, if that is known.
    pub failure: Option<Failure>,
    pub(super) request: Option<(i32, i64)>,
}

/// One place where a key's record is.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Step {
    /// The record's position in the source.
    pub position: Position,
    /// The topic where this was found: the source, the retry topic or a dead-letter topic.
    pub found_in: Arc<str>,
    /// The timestamp of the record or its dead letter, in epoch milliseconds.
    pub time: i64,
    /// Where it stands.
    pub fate: Fate,
    /// For a dead letter, its position and its state.
    pub letter: Option<(String, State)>,
    /// Its attempts and its error, in words.
    pub detail: String,
    /// The record's key, value and headers.
    pub payload: Payload,
}

/// What a source partition gives at an offset.
pub(super) enum Lookout {
    Shown(Box<Shown>),
    Corrupt(kafka::Error),
}

fn parked(waiting: &Waiting<'_>, topic: &Arc<str>) -> Shown {
    Shown {
        delivery: waiting.delivery(topic),
        fate: Fate::Parked,
        reason: Some(describe(waiting.failed.map(|(_, standing)| standing), now())),
        failure: waiting.errors.map(|errors| Failure::new(errors.latest, errors.message)),
        request: waiting.request,
    }
}

impl Group {
    /// A position's topic, which may be left out where the group has only one.
    pub(super) fn locate(&self, position: &Position) -> Result<(PartitionId, Position), Error> {
        let all = self.plan.settings.topics.join(", ");
        let topic = match &*position.topic {
            "" if self.plan.topics.len() == 1 => 0,
            "" => {
                return Err(Error::Refused(format!("the group reads {all}, so write the topic too: TOPIC/{position}")));
            }
            name => self.plan.index_of(name).ok_or_else(|| {
                Error::Refused(format!(
                    "the group reads {all}, and not {name}; for a dead letter, use `resurge dlt show`"
                ))
            })?,
        };
        let Log { name, bounds, .. } = self.log_of(topic)?;
        let count = bounds.len();
        if position.partition as usize >= count {
            return Err(Error::Refused(format!("{name} has only the partitions 0 to {}", count - 1)));
        }
        Ok((PartitionId { topic, partition: position.partition }, Position { topic: name.to_string(), ..*position }))
    }

    /// A source or a tier, as it stands.
    pub(super) fn log_of(&self, topic: usize) -> Result<Log, Error> {
        let Some(tier) = self.plan.tier(topic) else {
            return self.cluster.log_of(&self.plan.topics[topic].name, self.sources[topic].clone());
        };
        self.tier_log(topic)?.ok_or_else(|| Error::Refused(format!("the retry topic {} does not exist yet", tier.name)))
    }

    /// The record of a source's position, if it waits in a retry topic.
    fn waiting_at(&self, id: PartitionId, offset: i64, evidence: &Evidence) -> Result<Option<Shown>, Error> {
        let Some(name) = self.plan.topics.get(id.topic).map(|topic| &topic.name) else { return Ok(None) };
        let only = Some(id.partition).filter(|_| !self.plan.settings.is_share());
        let is_meant = |it: &Waiting<'_>| (it.partition, it.origin.offset) == (id.partition, offset);
        let found = self.contents(id.topic, only, &evidence.commits, |it| is_meant(it).then(|| parked(it, name)))?;
        if let Some(shown) = found.values().find_map(|contents| contents.iter().next()) {
            return Ok(Some(shown.clone()));
        }
        let is_meant = |hop: &Fetched| Hop(hop).origin(name).is_some_and(|it| (it.0, it.1) == (id.partition, offset));
        Ok(self.waiting_hops(id.topic, &evidence.commits, is_meant)?.pop().map(|(_, shown)| shown))
    }

    /// The record at a position of a source topic, or of one of Spring's retry topics.
    pub fn show(&self, position: &Position) -> Result<Shown, Error> {
        match self.look(position, &self.evidence()?)? {
            Lookout::Shown(shown) => Ok(*shown),
            Lookout::Corrupt(error) => Err(Error::Refused(format!(
                "{position} can't be read: {error}; `resurge skip {position}` passes over its batch"
            ))),
        }
    }

    pub(super) fn look(&self, position: &Position, evidence: &Evidence) -> Result<Lookout, Error> {
        let (id, position) = self.locate(position)?;
        let mut shown = match self.waiting_at(id, position.offset, evidence)? {
            Some(shown) => shown,
            None => {
                let log = self.log_of(id.topic)?;
                let Range { start, end } = log.bounds[id.partition as usize];
                let missing = || {
                    let held = if start < end {
                        format!("has the offsets {start} to {}", end - 1)
                    } else {
                        "is empty".to_owned()
                    };
                    Error::Refused(format!(
                        "there is no record at {position}, and none of it is parked; that partition {held}"
                    ))
                };
                match self.first_from(&log, id.partition, position.offset.max(start)) {
                    Ok(Some(record)) if record.offset == position.offset => self.in_source(id, record, evidence),
                    Ok(_) => return Err(missing()),
                    Err(error) if error.kind == ErrorKind::Corrupt => return Ok(Lookout::Corrupt(error)),
                    Err(error) => return Err(unreadable(&log.name, &error)),
                }
            }
        };
        let mut delayed = evidence.members(now()).flat_map(|(_, status)| &status.partitions).flat_map(|it| &it.delayed);
        if let Some(delayed) =
            delayed.find(|it| it.position == Some(shown.delivery.to_string())).filter(|_| shown.fate != Fate::Finished)
        {
            let error = delayed.error.as_deref().map(|text| text.split_once(": ").unwrap_or((text, "")));
            shown.failure = shown.failure.or(error.map(|(error, message)| Failure::new(error, message)));
            shown.reason = Some(delayed.reason.clone());
            shown.fate = if shown.fate == Fate::Parked { Fate::Parked } else { Fate::Pending };
        }
        Ok(Lookout::Shown(Box::new(shown)))
    }

    pub(super) fn first_from(&self, log: &Log, partition: i32, offset: i64) -> Result<Option<Fetched>, kafka::Error> {
        let stretch = (partition, offset..log.bounds[partition as usize].end);
        Ok(Scan::new(&self.cluster.kafka, &log.name, [stretch])?.next_to_end()?.map(|(_, record)| record))
    }

    /// A record that isn't parked, as the commit has it.
    fn in_source(&self, id: PartitionId, record: Fetched, evidence: &Evidence) -> Shown {
        if self.plan.tier(id.topic).is_some() {
            return self.in_tier(id, &record, &evidence.commits);
        }
        let (settings, name) = (&self.plan.settings, self.plan.topics[id.topic].name.clone());
        let map = evidence.commits.get(&id).map(|(map, _)| map).filter(|_| !settings.is_share());
        let hole = map.and_then(|map| ProgressMap::hole(map, record.offset));
        let fate = match (map, hole) {
            _ if settings.is_share() => Fate::Unknown,
            (_, Some(_)) => Fate::Pending,
            (Some(map), None) if map.covers(record.offset) => Fate::Finished,
            _ => Fate::Unread,
        };
        let failed = hole.and_then(|hole| hole.failed);
        let source = Source::new(&settings.group, name, self.sources[id.topic].id, id.partition).into();
        let attempt = failed.map_or(0, |(history, _)| history.attempts) + 1;
        let reason = failed.map(|(_, standing)| describe(Some(standing), now()));
        Shown {
            delivery: Delivery { source, record, attempt, delivery_count: 0 },
            fate,
            reason,
            failure: None,
            request: None,
        }
    }

    /// Every record with this key in the source, retry and dead-letter topics, in the order of their source positions.
    ///
    /// The sources are read whole, or from `since`.
    pub fn trace(&self, key: &[u8], since: Option<Time>) -> Result<Vec<Step>, Error> {
        let (evidence, mut steps) = (Evidence { commits: self.commits()?, ..Evidence::default() }, Vec::new());
        let step = |found_in: &Arc<str>, Shown { delivery, fate, reason, failure, .. }: Shown| {
            let Delivery { source, record, attempt, .. } = delivery;
            let attempts = (attempt > 1).then(|| format!("attempts: {}", attempt - 1));
            let redrives = (source.redrives() > 0).then(|| format!("redrive {}", source.redrives()));
            let detail = [redrives, attempts, reason, failure.map(|it| it.to_string())].into_iter().flatten();
            let position =
                Position { topic: source.topic.to_string(), partition: source.partition, offset: record.offset };
            let detail = Vec::from_iter(detail).join("; ");
            Step {
                position,
                found_in: found_in.clone(),
                time: record.timestamp,
                fate,
                letter: None,
                detail,
                payload: record.payload,
            }
        };
        for (topic, plan) in self.plan.topics.iter().enumerate() {
            let mut log = self.log_of(topic)?;
            self.cluster.narrow(&mut log, since)?;
            let _ = self.cluster.read(&plan.name, log.stretches(), |partition, record| {
                if record.payload.key() == Some(key) {
                    steps.push(step(
                        &plan.name,
                        self.in_source(PartitionId { topic, partition }, record.clone(), &evidence),
                    ));
                }
                match steps.len() > STEPS_MAX {
                    true => Err(Error::Refused(format!(
                        "that key has over {STEPS_MAX} records; trace the latest with --since"
                    ))),
                    false => Ok(ControlFlow::Continue(())),
                }
            })?;
            let keep = |it: &Waiting<'_>| (it.key() == Some(key)).then(|| parked(it, &plan.name));
            for (contents, journal) in
                self.contents(topic, None, &evidence.commits, keep)?.values().zip(plan.journal.iter().cycle())
            {
                steps.extend(contents.iter().map(|shown| step(&journal.topic, shown.clone())));
            }
            let hops = self.waiting_hops(topic, &evidence.commits, |hop| hop.payload.key() == Some(key))?;
            steps.extend(hops.into_iter().filter_map(|(tier, shown)| Some(step(self.plan.owned_topic(tier)?, shown))));
        }
        let mut selection = Selection::default();
        (selection.key, selection.since, selection.limit) = (Some(key.to_vec()), since, Some(STEPS_MAX as u64));
        DeadLetters::of(self)?.each(&selection, |letter| {
            let account = &letter.account;
            let reason = account.reason.as_deref().unwrap_or("dead");
            steps.push(Step {
                position: letter.source().unwrap_or_default(),
                found_in: letter.place.topic.clone(),
                time: letter.time,
                fate: Fate::DeadLettered,
                letter: Some((letter.place.to_string(), letter.state)),
                detail: format!(
                    "{reason} at attempt {}; {}: {}",
                    account.attempts.unwrap_or(0),
                    account.error,
                    account.message
                ),
                payload: letter.payload.clone(),
            });
            Ok::<_, Error>(())
        })?;
        let rank = |step: &Step| (step.fate == Fate::Parked, step.letter.is_some(), step.time);
        steps.sort_by(|one, other| (&one.position, rank(one)).cmp(&(&other.position, rank(other))));
        // A commit covers a record that is parked or dead-lettered, as it does one that was handled.
        for index in 1..steps.len() {
            if matches!(steps[index - 1].fate, Fate::Finished | Fate::Unknown)
                && steps[index - 1].position == steps[index].position
            {
                steps[index - 1].fate = steps[index].fate;
            }
        }
        Ok(steps)
    }
}
