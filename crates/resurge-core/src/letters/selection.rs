//! Which dead letters a command is about.

use std::collections::BTreeMap;
use std::ops::Range;

use roaring::RoaringTreemap;

use super::{CauseId, Letter, Place, State};
use crate::control::Position;
use crate::time::Time;

/// A set of dead letters, at about a bit for each.
#[derive(Clone, Debug, Default)]
pub struct Places(BTreeMap<(u32, i32), RoaringTreemap>);

impl Places {
    /// Adds one.
    #[inline]
    pub fn add(&mut self, place: &Place) {
        self.0.entry((place.topic_id, place.partition)).or_default().insert(place.offset as u64);
    }

    fn has(&self, place: &Place) -> bool {
        self.0.get(&(place.topic_id, place.partition)).is_some_and(|offsets| offsets.contains(place.offset as u64))
    }

    /// The offsets of a partition that hold all of its letters.
    pub fn span(&self, topic_id: u32, partition: i32) -> Range<i64> {
        let ends = self.0.get(&(topic_id, partition)).and_then(|offsets| offsets.min().zip(offsets.max()));
        ends.map_or(0..0, |(first, last)| first as i64..last as i64 + 1)
    }
}

/// Conditions that must all hold. In a list, any one item must, and an empty one is no condition.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Selection {
    /// Positions in the dead-letter topic, or in a source topic where they name that.
    pub positions: Vec<Position>,
    /// Causes.
    pub causes: Vec<CauseId>,
    /// The record's key.
    pub key: Option<Vec<u8>>,
    /// Names and values of headers, which it must all have.
    pub headers: Vec<(String, String)>,
    /// Text in its key, value, headers or error.
    pub grep: Option<String>,
    /// It was dead-lettered at this time or later.
    pub since: Option<Time>,
    /// It was dead-lettered before this time.
    pub until: Option<Time>,
    /// States.
    pub states: Vec<State>,
    /// Only this many are taken.
    pub limit: Option<u64>,
    /// It is one of these.
    pub among: Option<Places>,
}

impl Selection {
    /// Whether all conditions hold, apart from `grep` and `limit`.
    #[inline]
    pub fn matches(&self, letter: &Letter<'_>) -> bool {
        let Letter { place, account, payload, .. } = letter;
        let is_at = |Position { topic, partition, offset }: &Position| match topic.is_empty() || **topic == *place.topic
        {
            true => (*partition, *offset) == (place.partition, place.offset),
            false => {
                (Some(&**topic), Some(*partition), Some(*offset))
                    == (account.topic.as_deref(), account.partition, account.offset)
            }
        };
        let has_header = |(name, value): &(String, String)| {
            payload.headers().any(|header| header.name == name.as_bytes() && header.value == Some(value.as_bytes()))
        };
        let time = Time::from_millis(letter.time.max(0) as u64);
        (self.states.is_empty() || self.states.contains(&letter.state))
            && self.among.as_ref().is_none_or(|places| places.has(place))
            && (self.positions.is_empty() || self.positions.iter().any(is_at))
            && self.since.is_none_or(|since| time.millis() >= since.millis())
            && self.until.is_none_or(|until| time < until)
            && self.key.as_deref().is_none_or(|key| payload.key() == Some(key))
            && self.headers.iter().all(has_header)
            && (self.causes.is_empty() || self.causes.contains(&letter.cause().id))
    }

    /// Whether `grep` holds, where the letter's value reads as `value`.
    pub fn greps(&self, letter: &Letter<'_>, value: Option<&[u8]>) -> bool {
        let Some(text) = &self.grep else { return true };
        let headers = letter.own_headers().filter_map(|header| header.value);
        let errors = [letter.account.error.as_bytes(), letter.account.message.as_bytes()];
        let mut parts = value.into_iter().chain(letter.payload.key()).chain(errors).chain(headers);
        parts.any(|part| memchr::memmem::find(part, text.as_bytes()).is_some())
    }

    /// Selects only these letters, which this has selected before, and only while they are in its states.
    pub fn pinned_to(&self, places: Places) -> Self {
        Self { states: self.states.clone(), among: Some(places), ..Self::default() }
    }

    /// Whether it has a condition that only a letter's record can settle, and not an [`Index`](super::Index).
    pub fn needs_records(&self) -> bool {
        let Self { positions, key, headers, grep, among, causes: _, since: _, until: _, states: _, limit: _ } = self;
        !positions.is_empty() || key.is_some() || !headers.is_empty() || grep.is_some() || among.is_some()
    }

    /// This selection with these states, unless it names its own.
    pub fn or_states(&self, states: &[State]) -> Self {
        Self { states: if self.states.is_empty() { states } else { &self.states }.to_vec(), ..self.clone() }
    }
}
