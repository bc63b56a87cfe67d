//! Which dead letters a command is about.

use super::{CauseId, Letter, State};
use crate::control::Position;
use crate::time::Time;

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

    /// This selection with these states, unless it names its own.
    pub fn or_states(&self, states: &[State]) -> Self {
        Self { states: if self.states.is_empty() { states } else { &self.states }.to_vec(), ..self.clone() }
    }
}
