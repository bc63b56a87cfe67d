//! What has become of each dead letter, as a log of changes in a topic of its own. `docs/formats.md` describes it.
//!
//! The same log says which redrive may run, so that two at once don't send a letter twice.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use roaring::RoaringTreemap;
use serde::{Deserialize, Serialize};

use super::{Letter, Place};
use crate::control::{self, Audit};
use crate::record::Payload;

/// No change is believed to cover more letters than this.
const MARKED_MAX: u64 = 1 << 24;

/// What has become of a dead letter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    /// Nothing yet.
    Open,
    /// It was sent back. If that fails, its record gets a new dead letter.
    Redriven,
    /// It is such a new one, and nothing has been done with it yet.
    FailedAgain,
    /// It was written off.
    Discarded,
}

impl State {
    /// Every state, in the order of their discriminants.
    pub const ALL: [Self; 4] = [Self::Open, Self::Redriven, Self::FailedAgain, Self::Discarded];

    /// The name used in flags and output.
    pub fn name(self) -> &'static str {
        ["open", "redriven", "failed-again", "discarded"][self as usize]
    }

    pub(super) fn unmarked(redrives: u32) -> Self {
        if redrives > 0 { Self::FailedAgain } else { Self::Open }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for State {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let named = |state: &Self| state.name().eq_ignore_ascii_case(&name.trim().replace('_', "-"));
        Self::ALL.into_iter().find(named).ok_or("a state is one of open, redriven, failed-again and discarded")
    }
}

/// Some dead letters.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Marks(Vec<Spans>);

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
struct Spans {
    topic_id: u32,
    partition: i32,
    /// Each span's first offset, and its length.
    spans: Vec<(u64, u64)>,
}

impl Marks {
    /// Adds one.
    #[inline]
    pub fn add(&mut self, &Place { topic_id, partition, offset, .. }: &Place) {
        let own = match self.0.iter().rposition(|it| (it.topic_id, it.partition) == (topic_id, partition)) {
            Some(index) => &mut self.0[index],
            None => self.0.push_mut(Spans { topic_id, partition, spans: Vec::new() }),
        };
        match own.spans.last_mut() {
            Some((first, length)) if *first + *length == offset as u64 => *length += 1,
            _ => own.spans.push((offset as u64, 1)),
        }
    }

    /// Whether it has this one.
    pub fn has(&self, place: &Place) -> bool {
        let own = self.0.iter().filter(|it| (it.topic_id, it.partition) == (place.topic_id, place.partition));
        own.flat_map(|it| &it.spans).any(|&(first, length)| (place.offset as u64).wrapping_sub(first) < length)
    }
}

/// What a change does.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Note {
    /// Its run becomes the one that may redrive, if that is still `after`.
    Begin {
        /// The run that it takes over from; `None` if none had the turn.
        after: Option<u64>,
    },
    /// These letters are now in this state. With no letters, it only shows that its run is alive.
    Mark {
        /// `redriven` or `discarded`.
        state: State,
        /// The letters.
        letters: Marks,
    },
    /// Its run has ended.
    End,
}

/// One record of the states topic.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Change {
    /// Tells one command's changes from all others.
    pub run: u64,
    /// Counts them.
    pub sequence: u64,
    /// What it does.
    #[serde(flatten)]
    pub note: Note,
    /// Who made it.
    #[serde(flatten)]
    pub audit: Audit,
}

impl Change {
    /// Its record, whose key is its own in case the topic is compacted.
    pub fn encode(&self) -> Payload {
        control::encode(&format!("{} {}", self.run, self.sequence), self)
    }

    /// `None` if the record is no change of this release.
    pub fn decode(payload: &Payload) -> Option<Self> {
        control::decode(payload)
    }

    /// Whether the record is a change of any release, and not a stray one of another program's.
    pub fn is_one(payload: &Payload) -> bool {
        let value = serde_json::from_slice::<serde_json::Value>(payload.value().unwrap_or_default());
        value.is_ok_and(|value| ["version", "run", "sequence"].iter().all(|field| value[field].is_u64()))
    }
}

/// The states of a topic's dead letters.
#[derive(Clone, Debug, Default)]
pub struct States {
    /// By topic id and partition: the offsets that are redriven, and those that are discarded.
    marked: BTreeMap<(u32, i32), [RoaringTreemap; 2]>,
    /// The latest change of the run that may redrive, less its letters.
    turn: Option<Change>,
}

impl States {
    /// Takes the next change.
    pub fn apply(&mut self, change: &Change) {
        let holder = self.turn.as_ref().map(|turn| turn.run);
        let sign = || Some(Change { note: Note::End, audit: change.audit.clone(), ..*change });
        match &change.note {
            Note::Begin { after } if holder.is_none() || holder == *after => self.turn = sign(),
            Note::End if holder == Some(change.run) => self.turn = None,
            Note::Begin { .. } | Note::End => {}
            Note::Mark { state, letters } => {
                if holder == Some(change.run) {
                    self.turn = sign();
                }
                for Spans { topic_id, partition, spans } in &letters.0 {
                    let spans = spans.iter().filter(|(_, length)| *length <= MARKED_MAX);
                    spans.for_each(|&(first, length)| {
                        self.set((*topic_id, *partition), first..first.saturating_add(length), *state)
                    });
                }
            }
        }
    }

    fn set(&mut self, of: (u32, i32), offsets: std::ops::Range<u64>, state: State) {
        let [redriven, discarded] = self.marked.entry(of).or_default();
        let (own, other) = if state == State::Discarded { (discarded, redriven) } else { (redriven, discarded) };
        other.remove_range(offsets.clone());
        own.insert_range(offsets);
    }

    /// Sets one letter's state here, ahead of its change.
    pub fn assume(&mut self, place: &Place, state: State) {
        self.set((place.topic_id, place.partition), place.offset as u64..place.offset as u64 + 1, state);
    }

    /// A letter's state.
    #[inline]
    pub fn of(&self, Letter { place, account, .. }: &Letter<'_>) -> State {
        self.mark((place.topic_id, place.partition), place.offset).unwrap_or(State::unmarked(account.redrives))
    }

    /// The state that an operator has given the letter at this offset of this topic id and partition.
    #[inline]
    pub(super) fn mark(&self, of: (u32, i32), offset: i64) -> Option<State> {
        match self.marked.get(&of)? {
            [redriven, _] if redriven.contains(offset as u64) => Some(State::Redriven),
            [_, discarded] if discarded.contains(offset as u64) => Some(State::Discarded),
            _ => None,
        }
    }

    /// The latest change of the run that may redrive, if one may.
    pub fn turn(&self) -> Option<&Change> {
        self.turn.as_ref()
    }
}
