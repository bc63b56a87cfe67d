//! One consumer's run while it is being played, whether the engine or a model plays it.

use std::collections::BTreeMap;
use std::time::Duration;

use resurge_core::settings::Problem;

use super::film::{Replay, millis};
use super::limits::{EVENTS_MAX, too_many_events};
use super::{Change, Consumer, Fate, FilmEvent, Health, Run, Scenario, Script, Standing, State, Topics};

/// A series has one more point than this.
const SAMPLES: u64 = 240;

/// A rate is taken over a second, or over this many samples if that is longer.
const RATE_SAMPLES_MIN: u64 = 8;

pub(super) struct Take {
    topics: Topics,
    events: Vec<FilmEvent>,
    pub fates: Vec<Fate>,
    /// For each record its name, and the index of its key's record before it.
    records: Vec<(String, Option<usize>)>,
    commits: BTreeMap<i32, i64>,
    /// When a record last changed.
    changed_at: Duration,
}

impl Take {
    pub fn new(script: &Script<'_>, topics: Topics) -> Self {
        let mut last_of = BTreeMap::new();
        let records = script.records.iter().enumerate().map(|(index, record)| {
            let name = format!("{}@{}", record.position.partition.partition, record.position.offset);
            (name, last_of.insert(&record.key, index))
        });
        let (events, commits, changed_at) = Default::default();
        Self {
            topics,
            events,
            fates: vec![Fate::default(); script.records.len()],
            records: records.collect(),
            commits,
            changed_at,
        }
    }

    /// When it would best end: a little after its last record has moved.
    pub fn end(&self) -> Duration {
        Duration::from_millis(millis(self.changed_at).next_multiple_of(100))
    }

    pub fn event_count(&self) -> usize {
        self.events.len()
    }

    pub fn check(&self) -> Result<(), Problem> {
        if self.events.len() > EVENTS_MAX { Err(too_many_events()) } else { Ok(()) }
    }

    pub fn state(&self, record: usize) -> State {
        self.fates[record].standing.state
    }

    /// Changes a record. `text` follows its name.
    pub fn change(&mut self, now: Duration, record: usize, text: &str, change: impl FnOnce(&mut Standing)) {
        let mut earlier = std::iter::successors(self.records[record].1, |&index| self.records[index].1);
        let (before, mut standing) = (self.state(record), self.fates[record].standing);
        change(&mut standing);
        let is_handled = before == State::Running && matches!(standing.state, State::Handled | State::Acknowledged);
        let overtakes = is_handled && earlier.any(|index| !self.state(index).has_ended());
        let fate = &mut self.fates[record];
        fate.calls += u32::from(standing.state == State::Running && before != State::Running);
        fate.ended_ms = standing.state.has_ended().then(|| fate.ended_ms.unwrap_or(millis(now)));
        (fate.standing, fate.is_out_of_order, self.changed_at) = (standing, fate.is_out_of_order || overtakes, now);
        let order = if overtakes { ", ahead of an earlier record of its key" } else { "" };
        let text = if text.is_empty() { String::new() } else { format!("{} {text}{order}", self.records[record].0) };
        self.events.push(FilmEvent { at_ms: millis(now), text, change: Change::Record { record, standing } });
    }

    /// Gives a record a state with no due time.
    pub fn set(&mut self, now: Duration, record: usize, state: State, text: &str) {
        self.change(now, record, text, |standing| (standing.state, standing.due_ms) = (state, None));
    }

    pub fn call(&mut self, now: Duration, record: usize, (member, name): (usize, &str), attempt: u32) {
        self.change(now, record, &format!("is called by {name}, attempt {attempt}"), |it| {
            (it.state, it.attempt, it.member, it.due_ms) = (State::Running, attempt, Some(member), None)
        });
    }

    pub fn acquire(&mut self, now: Duration, record: usize, (member, name): (usize, &str), count: u16, lock: Duration) {
        let text = format!("is {}delivered to {name}, count {count}", if count > 1 { "re" } else { "" });
        self.change(now, record, &text, |it| {
            (it.state, it.member, it.deliveries, it.lock_ms) =
                (State::Acquired, Some(member), count, Some(millis(now + lock)))
        });
    }

    /// A record's lock has ended, which may give it another state.
    pub fn unlock(&mut self, now: Duration, record: usize, state: Option<State>, text: &str) {
        self.change(now, record, text, |it| (it.state, it.lock_ms) = (state.unwrap_or(it.state), None));
    }

    /// The broker has taken a record back.
    pub fn lapse(&mut self, now: Duration, record: usize, is_archived: bool) {
        match is_archived {
            true => self.unlock(now, record, Some(State::Archived), "is archived at the delivery limit"),
            false => self.unlock(now, record, Some(State::Available), "loses its lock"),
        }
    }

    /// A member's process has ended, or it has lost its partitions. What it had in memory is in the source again.
    pub fn lose(&mut self, now: Duration, member: usize, health: Health, text: String) {
        self.member(now, member, health, text);
        for record in 0..self.fates.len() {
            let Standing { state, member: holder, .. } = self.fates[record].standing;
            if holder == Some(member) && matches!(state, State::Running | State::Waiting) {
                self.set(now, record, State::Available, "");
            }
        }
    }

    pub fn member(&mut self, now: Duration, member: usize, health: Health, text: String) {
        self.events.push(FilmEvent { at_ms: millis(now), text, change: Change::Member { member, health } });
    }

    pub fn commit(&mut self, now: Duration, partition: i32, offset: i64) {
        if self.commits.insert(partition, offset).unwrap_or(0) != offset {
            self.events.push(FilmEvent {
                at_ms: millis(now),
                text: String::new(),
                change: Change::Commit { partition, offset },
            });
        }
    }

    pub fn note(&mut self, now: Duration, text: String) {
        self.events.push(FilmEvent { at_ms: millis(now), text, change: Change::Note });
    }

    pub fn develop(self, scenario: &Scenario, consumer: &Consumer, length: Duration) -> Run {
        let mut replay = Replay::new(&self.events, self.fates.len());
        let (mut lag, mut letters) = (Vec::new(), Vec::new());
        for sample in 0..=SAMPLES {
            replay.run_until(millis(length) * sample / SAMPLES);
            lag.push(replay.standings.iter().flatten().filter(|it| !it.state.has_ended()).count());
            letters.push(replay.dead_letters);
        }
        let samples = (1000 * SAMPLES).div_ceil(millis(length)).max(RATE_SAMPLES_MIN) as usize;
        let window = length.as_secs_f64() * samples as f64 / SAMPLES as f64;
        let rate = |sample: usize| f64::from(letters[sample] - letters[sample.saturating_sub(samples)]) / window;
        Run {
            title: consumer.title.clone(),
            model: consumer.model,
            config: super::models::describe(scenario, consumer).unwrap_or_else(|| consumer.config.trim().to_owned()),
            dead_letter_rate: (0..letters.len()).map(|sample| (rate(sample) * 1000.0).round() / 1000.0).collect(),
            topics: self.topics,
            events: self.events,
            fates: self.fates,
            lag,
        }
    }
}
