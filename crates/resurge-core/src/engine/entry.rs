//! An unfinished record in memory, and what it carries once it has failed.

use std::hash::BuildHasher;
use std::num::NonZeroU64;
use std::sync::Arc;

use foldhash::quality::FixedState;

use super::memory;
use crate::journal::Errors;
use crate::policy::History;
use crate::progress::Standing;
use crate::record::{Fetched, Payload, Source};
use crate::settings::Ordering;
use crate::time::Time;
use crate::verdict::{Failure, Reason};

/// The hash of a key. Two keys whose 64 bits collide share a lane, which only makes one wait for the other.
pub(super) type Lane = NonZeroU64;

#[inline]
pub(super) fn lane_of(payload: &Payload, ordering: Ordering, hasher: &FixedState) -> Option<Lane> {
    match ordering {
        Ordering::Key => payload.key().map(|key| Lane::new(hasher.hash_one(key)).unwrap_or(Lane::MIN)),
        Ordering::Partition => Some(Lane::MIN),
        Ordering::None => None,
    }
}

pub(super) struct Entry {
    pub record: Fetched,
    pub phase: Phase,
    /// When the phase began.
    pub since: Time,
    pub lane: Option<Lane>,
    pub link: Link,
    pub trouble: Option<Box<Trouble>>,
    /// The source of a parked record that was redriven, or whose topic has since been recreated.
    pub other_source: Option<Arc<Source>>,
}

/// What comes after an entry in its lane.
#[derive(Clone, Copy)]
pub(super) enum Link {
    Last,
    Follower(u32),
    /// Its lane is in the journal's index, where it has this slot.
    Slot(u32),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    /// Ready, or behind an earlier record of its lane.
    Queued,
    /// Its call waits until it is named in Kafka, or until it can run alone.
    Isolating,
    Running,
    Waiting,
    /// It is at its cap, and is given up unless other records show an outage.
    Doubted,
    /// This many of its writes are unconfirmed.
    Writing(u32),
    /// Pending until an operator or a restart moves it.
    Held,
    /// It is a hole only until the journal has caught up with its lane.
    Ended,
}

/// What a record carries that has failed, or is under suspicion.
pub(super) struct Trouble {
    pub history: History,
    pub standing: Standing,
    pub given_up: Option<(Reason, Option<usize>)>,
    /// The first and the latest failure, as far as they are known.
    pub failures: Option<(Arc<Failure>, Arc<Failure>)>,
    /// A call that starts after this and succeeds shows that the program works.
    pub suspected_at: Time,
    /// The largest batch that it may join, which halves whenever one of its batches fails as a whole.
    pub batch_max: usize,
}

impl Trouble {
    /// What one with failures takes, beyond their text.
    pub const COST_MIN: usize = size_of::<Self>() + size_of::<Failure>() + 16;

    pub fn new((history, standing): (History, Standing)) -> Box<Self> {
        let (suspected_at, batch_max) = (Time::default(), usize::MAX);
        Box::new(Self { history, standing, given_up: None, failures: None, suspected_at, batch_max })
    }

    /// As a journal entry has it, but with the due time that the index has worked out.
    pub fn restored((history, standing): (History, Standing), errors: Option<Errors<'_>>, due: Time) -> Box<Self> {
        let mut trouble =
            Self::new((history, if let Standing::Due(_) = standing { Standing::Due(due) } else { standing }));
        trouble.failures = errors.map(|Errors { first, latest, is_private, message }| {
            let text = |text: &str| text.replace(char::is_control, " ");
            let failure =
                Arc::new(Failure { message_is_private: is_private, ..Failure::new(text(latest), text(message)) });
            (if first == latest { failure.clone() } else { Arc::new(Failure::new(text(first), "")) }, failure)
        });
        trouble
    }

    /// Its failures, as a journal entry has them.
    pub fn errors(&self) -> Option<Errors<'_>> {
        self.failures.as_ref().map(|(first, latest)| Errors {
            first: &first.error,
            latest: &latest.error,
            is_private: latest.message_is_private,
            message: &latest.message,
        })
    }

    /// The memory that its failures take.
    pub fn cost(&self) -> usize {
        let text = |failure: &Failure| failure.error.capacity() + failure.message.capacity();
        self.failures.as_ref().map_or(0, |(first, latest)| {
            Self::COST_MIN
                + text(latest)
                + if Arc::ptr_eq(first, latest) { 0 } else { size_of::<Failure>() + text(first) }
        })
    }

    /// Which attempt the last call was, once it is given up. One that meets the deadline or kills uses none.
    pub fn last_attempt(&self) -> u32 {
        self.history.attempts + u32::from(matches!(self.given_up, Some((Reason::Expired | Reason::Crash, _))))
    }
}

impl Entry {
    #[inline]
    pub fn new(record: Fetched, lane: Option<Lane>, now: Time) -> Self {
        Self { record, phase: Phase::Queued, since: now, lane, link: Link::Last, trouble: None, other_source: None }
    }

    #[inline]
    pub fn standing(&self) -> Option<Standing> {
        Some(self.trouble.as_ref()?.standing)
    }

    #[inline]
    pub fn attempts(&self) -> u32 {
        self.trouble.as_ref().map_or(0, |trouble| trouble.history.attempts)
    }

    /// When it may next be called: never if it is held, and at the epoch if it waits for no time.
    pub fn due(&self) -> Time {
        match (self.phase, self.standing()) {
            (Phase::Held, _) => Time::MAX,
            (_, Some(Standing::Due(due))) => due,
            _ => Time::default(),
        }
    }

    /// Its trouble, which is blank if it had none.
    pub fn troubled(&mut self) -> &mut Trouble {
        self.trouble.get_or_insert_with(|| Trouble::new((History::BLANK, Standing::Due(Time::default()))))
    }

    pub fn cost(&self) -> usize {
        memory::cost(&self.record.payload) + self.trouble.as_ref().map_or(0, |trouble| trouble.cost())
    }
}
