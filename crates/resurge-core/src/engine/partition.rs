//! One owned partition: its backlog, ledger and lanes, and the progress map that describes them.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::quality::FixedState;

use super::ledger::Ledger;
use super::memory::{self, Memory};
use super::{Ownership, PartitionId};
use crate::policy::History;
use crate::progress::{Hole, ProgressMap, Standing, failure_bits};
use crate::record::{Delivery, Fetched, Source};
use crate::settings::Ordering;
use crate::time::Time;
use crate::verdict::{Failure, Reason};

pub(super) struct Partition {
    pub id: PartitionId,
    pub ownership: Ownership,
    pub source: Arc<Source>,
    pub topic_id: u128,
    pub began: u32,

    /// The offset to fetch next; unknown until a partition without a commit gives its first record or its end.
    pub next_offset: Option<i64>,
    pub backlog: VecDeque<Fetched>,
    pub pause: Option<Pause>,
    pub fetch_error: Option<String>,
    /// The memory cost of the backlog and the ledger.
    pub held: usize,

    pub ledger: Ledger<Entry>,
    /// The last entry of each lane, by the hash of its key.
    lanes: std::collections::HashMap<u64, u32, foldhash::fast::FixedState>,
    pub ready: VecDeque<u32>,
    /// Whether it is among the runnable partitions, or waits for its rate limit.
    pub is_scheduled: bool,
    pub running: usize,
    followers: usize,
    pub writes_in_flight: usize,
    pub write_cost: usize,
    pub failure_cost: usize,

    /// The earlier owner's holes that the ledger hasn't reached yet.
    inherited: VecDeque<Hole>,
    inherited_end: i64,

    pub committed: Option<i64>,
    /// Whether it has progressed since the last commit was sent.
    pub is_dirty: bool,
    /// Whether calls may start. Until a commit succeeds, a new start isn't durable, or we may not be the owner.
    pub is_confirmed: bool,
    /// Whether a commit has failed in a way that may yet let it land, on top of a later one.
    pub has_stray_commit: bool,
    pub is_truncated: bool,
    pub commit_error: Option<String>,
    pub leaving: Option<Leaving>,
}

#[derive(Clone, Copy)]
pub(super) struct Pause {
    pub held: usize,
    /// The cost of the record that didn't fit.
    pub refused: usize,
    pub until: Time,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Leaving {
    /// It is still ours until we release it, so its progress is committed first.
    InOrder,
    /// It may already be another's, so nothing more is written or committed.
    Lost,
}

/// An unfinished record.
pub(super) struct Entry {
    pub record: Fetched,
    pub phase: Phase,
    /// When the phase began.
    pub since: Time,
    lane: Option<u64>,
    follower: Option<u32>,
    pub trouble: Option<Box<Trouble>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    /// Ready, or behind an earlier record of its lane.
    Queued,
    Running,
    Waiting,
    /// This many of its writes are unconfirmed.
    Writing(u32),
    /// Pending until an operator or a restart moves it.
    Held,
}

/// What a record that has failed carries.
pub(super) struct Trouble {
    pub history: History,
    pub standing: Standing,
    pub given_up: Option<(Reason, Option<usize>)>,
    /// The first and the latest failure seen by this owner.
    pub failures: Option<(Arc<Failure>, Arc<Failure>)>,
}

impl Trouble {
    pub fn new(history: History, standing: Standing) -> Self {
        Self { history, standing, given_up: None, failures: None }
    }

    /// The memory that its failures take.
    pub fn cost(&self) -> usize {
        let cost = |failure: &Failure| size_of::<Failure>() + failure.error.capacity() + failure.message.capacity();
        self.failures.as_ref().map_or(0, |(first, latest)| size_of::<Self>() + cost(first) + cost(latest))
    }

    /// Which attempt the last call was, once it is given up. The call that meets the deadline uses none.
    pub fn last_attempt(&self) -> u32 {
        self.history.attempts + u32::from(matches!(self.given_up, Some((Reason::Expired, _))))
    }
}

impl Entry {
    pub fn standing(&self) -> Option<Standing> {
        Some(self.trouble.as_ref()?.standing)
    }

    pub fn attempts(&self) -> u32 {
        self.trouble.as_ref().map_or(0, |trouble| trouble.history.attempts)
    }
}

impl Partition {
    pub fn new(id: PartitionId, ownership: Ownership, source: Arc<Source>, topic_id: u128) -> Self {
        Self {
            id,
            ownership,
            source,
            topic_id,
            began: 0,
            next_offset: None,
            backlog: VecDeque::new(),
            pause: None,
            fetch_error: None,
            held: 0,
            ledger: Ledger::new(),
            lanes: Default::default(),
            ready: VecDeque::new(),
            is_scheduled: false,
            running: 0,
            followers: 0,
            failure_cost: 0,
            writes_in_flight: 0,
            write_cost: 0,
            inherited: VecDeque::new(),
            inherited_end: 0,
            committed: None,
            is_dirty: false,
            is_confirmed: false,
            has_stray_commit: false,
            is_truncated: false,
            commit_error: None,
            leaving: None,
        }
    }

    pub fn inherit(&mut self, map: ProgressMap) {
        self.began = map.began;
        self.inherited = map.holes.into();
        self.inherited_end = map.end;
    }

    #[inline]
    pub fn schedule(&mut self, runnable: &mut VecDeque<Ownership>) {
        if !std::mem::replace(&mut self.is_scheduled, true) {
            runnable.push_back(self.ownership);
        }
    }

    pub fn delivery(&self, index: u32, attempt: u32) -> Delivery {
        Delivery { source: self.source.clone(), record: self.ledger[index].record.clone(), attempt }
    }

    /// Moves records from the backlog to the ledger until one heads its lane, and returns that one.
    #[inline]
    pub fn admit(&mut self, rules: &Admission<'_>, memory: &mut Memory) -> Option<u32> {
        loop {
            let offset = self.backlog.front()?.offset;
            let is_inherited = offset < self.inherited_end;
            if !is_inherited
                && (!self.map_has_room(offset, rules.map_bits)
                    || memory.extras_are_full(self.write_cost + self.failure_cost))
            {
                return None;
            }
            let record = self.backlog.pop_front()?;
            let failed = if is_inherited {
                let Some(hole) = self.take_inherited(offset) else {
                    self.release(&record, memory);
                    continue;
                };
                hole.failed
            } else {
                None
            };
            let lane = match rules.ordering {
                Ordering::Key => record.payload.key().map(|key| rules.key_hasher.hash_one(key)),
                Ordering::Partition => Some(0),
                Ordering::None => None,
            };
            let trouble = failed.map(|(history, standing)| Box::new(Trouble::new(history, standing)));
            let entry = Entry { record, phase: Phase::Queued, since: rules.now, lane, follower: None, trouble };
            let index = self.ledger.push(offset, entry);
            match lane.and_then(|lane| self.lanes.insert(lane, index)) {
                Some(last) => {
                    self.ledger[last].follower = Some(index);
                    self.followers += 1;
                }
                None => return Some(index),
            }
        }
    }

    /// Whether the map can take this offset, and the failure of every record that heads a lane.
    #[inline]
    pub fn map_has_room(&self, offset: i64, map_bits: usize) -> bool {
        let heads = self.ledger.len() + 1 - self.followers;
        self.ledger.bits_with(offset) + failure_bits(heads) <= map_bits || self.ledger.is_empty()
    }

    fn take_inherited(&mut self, offset: i64) -> Option<Hole> {
        // Holes that the log no longer has were compacted or deleted.
        while self.inherited.pop_front_if(|hole| hole.offset < offset).is_some() {}
        self.inherited.pop_front_if(|hole| hole.offset == offset)
    }

    pub fn set_standing(&mut self, index: u32, standing: Standing) {
        let trouble = self.ledger[index].trouble.as_mut().expect("only a record that has failed has a standing");
        trouble.standing = standing;
        self.is_dirty = true;
    }

    /// Ends the record that heads its lane, and readies its follower.
    #[inline]
    pub fn finish(&mut self, index: u32, memory: &mut Memory) -> Entry {
        let entry = self.ledger.remove(index);
        match (entry.follower, entry.lane) {
            (Some(follower), _) => {
                self.followers -= 1;
                self.ready.push_back(follower);
            }
            (None, Some(lane)) => drop(self.lanes.remove(&lane)),
            (None, None) => {}
        }
        if let Some(trouble) = &entry.trouble {
            self.failure_cost -= trouble.cost();
            memory.failures -= trouble.cost();
        }
        self.release(&entry.record, memory);
        entry
    }

    #[inline]
    fn release(&mut self, record: &Fetched, memory: &mut Memory) {
        let cost = memory::cost(&record.payload);
        self.held -= cost;
        memory.records -= cost;
        self.is_dirty = true;
    }

    /// The offset and the map come from this one snapshot.
    pub fn progress(&self) -> Option<ProgressMap> {
        let position = self.backlog.front().map(|record| record.offset).or(self.next_offset)?;
        let own = self.ledger.iter().map(|entry| Hole {
            offset: entry.record.offset,
            failed: entry.trouble.as_ref().map(|trouble| (trouble.history, trouble.standing)),
        });
        let inherited = self.inherited.iter().copied().filter(|hole| hole.offset >= position);
        Some(ProgressMap {
            topic: crate::progress::fingerprint(self.topic_id),
            began: self.began,
            holes: own.chain(inherited).collect(),
            end: position.max(self.inherited_end),
        })
    }

    /// Gives back the room that a burst left behind, which would otherwise add up over many partitions.
    pub fn shrink(&mut self) {
        self.backlog.shrink_to(2 * self.backlog.len());
        if self.ledger.is_empty() {
            self.ledger.shrink_to_fit();
            self.lanes.shrink_to_fit();
        }
    }
}

/// What admission depends on, beyond the partition.
pub(super) struct Admission<'a> {
    pub ordering: Ordering,
    /// Two keys whose 64-bit hashes collide share a lane, which only makes one wait for the other.
    pub key_hasher: &'a FixedState,
    pub map_bits: usize,
    pub now: Time,
}
