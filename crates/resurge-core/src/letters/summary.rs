//! Dead letters by cause.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::Serialize;

use super::{Cause, CauseId, Letter, State};
use crate::time::Time;

/// Further causes are only counted, so that memory stays flat whatever the messages are like.
pub(super) const CAUSES_MAX: usize = 10_000;

const SPAN: Duration = Duration::from_secs(300);
const SPANS: usize = 12;

/// Counts of dead letters by state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Tally {
    /// All of them.
    pub total: u64,
    /// Those that are open.
    pub open: u64,
    /// Those that were redriven.
    pub redriven: u64,
    /// Those that have come back from a redrive.
    pub failed_again: u64,
    /// Those that were discarded.
    pub discarded: u64,
}

impl Tally {
    /// Counts one.
    #[inline]
    pub fn add(&mut self, state: State) {
        self.total += 1;
        *[&mut self.open, &mut self.redriven, &mut self.failed_again, &mut self.discarded][state as usize] += 1;
    }
}

/// How a cause's last five minutes compare with the five before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Trend {
    /// All its letters are from the last five minutes.
    New,
    /// They have over twice as many.
    Rising,
    /// They have about as many.
    Steady,
    /// They have under half as many.
    Falling,
    /// They have none.
    Stopped,
}

impl fmt::Display for Trend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["new", "rising", "steady", "falling", "stopped"][*self as usize])
    }
}

/// The dead letters of one cause.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CauseSummary {
    /// What `--cause` takes.
    pub id: CauseId,
    /// The error's name.
    pub error: String,
    /// Its message, with `#` for ids and numbers.
    pub message: String,
    /// How many there are.
    #[serde(flatten)]
    pub tally: Tally,
    /// When the first was dead-lettered, in epoch milliseconds.
    pub first_seen: i64,
    /// When the last was.
    pub last_seen: i64,
    /// The position of that one.
    pub example: String,
    /// Which way it is going.
    pub trend: Trend,
    /// How many there were in each five minutes of the last hour, the latest last.
    pub last_hour: [u64; SPANS],
}

impl CauseSummary {
    pub(super) fn new(id: CauseId, error: &str, pattern: String) -> Self {
        Self {
            id,
            error: error[..error.floor_char_boundary(crate::dead_letter::ERROR_BYTES_MAX)].to_owned(),
            message: pattern,
            tally: Tally::default(),
            first_seen: i64::MAX,
            last_seen: i64::MIN,
            example: String::new(),
            trend: Trend::New,
            last_hour: [0; SPANS],
        }
    }

    #[inline]
    pub(super) fn add(&mut self, state: State, time: i64, now: Time) {
        self.tally.add(state);
        (self.first_seen, self.last_seen) = (self.first_seen.min(time), self.last_seen.max(time));
        let spans_ago = now.since(Time::from_millis(time.max(0) as u64)).as_secs() / SPAN.as_secs();
        self.last_hour.iter_mut().rev().nth(spans_ago as usize).into_iter().for_each(|count| *count += 1);
    }
}

/// Dead letters by cause.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// How many there are.
    #[serde(flatten)]
    pub tally: Tally,
    /// The causes, those with the most that wait for an operator first. It is filled by [`Summary::finish`].
    pub causes: Vec<CauseSummary>,
    /// How many have a cause beyond the first 10,000.
    pub ungrouped: u64,
    #[serde(skip)]
    by_id: BTreeMap<CauseId, CauseSummary>,
}

impl Summary {
    /// Counts one.
    pub fn add(&mut self, letter: &Letter<'_>, now: Time) {
        self.tally.add(letter.state);
        let Cause { id, pattern } = letter.cause();
        if self.by_id.len() >= CAUSES_MAX && !self.by_id.contains_key(&id) {
            self.ungrouped += 1;
            return;
        }
        let cause = self.by_id.entry(id).or_insert_with(|| CauseSummary::new(id, &letter.account.error, pattern));
        if letter.time > cause.last_seen {
            cause.example = letter.place.to_string();
        }
        cause.add(letter.state, letter.time, now);
    }

    /// Ranks the causes, once all letters are counted.
    pub fn finish(mut self) -> Self {
        self.causes.extend(std::mem::take(&mut self.by_id).into_values());
        for cause in &mut self.causes {
            cause.trend = match cause.last_hour {
                [.., 0] => Trend::Stopped,
                [.., last] if last == cause.tally.total => Trend::New,
                [.., before, last] if last > 2 * before => Trend::Rising,
                [.., before, last] if 2 * last < before => Trend::Falling,
                _ => Trend::Steady,
            };
        }
        self.causes.sort_by_key(|CauseSummary { tally, .. }| {
            std::cmp::Reverse((tally.open + tally.failed_again, tally.total))
        });
        self
    }
}
