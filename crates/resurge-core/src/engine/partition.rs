//! One owned partition: its backlog, ledger and lanes, and the progress map that describes them.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use foldhash::quality::FixedState;

use super::entry::{Entry, Lane, Link, Phase, Trouble, lane_of};
use super::guard::Key;
use super::journal::Journal;
use super::ledger::Ledger;
use super::memory::{self, Memory};
use super::shares::{Inbox, Lease};
use super::tiers::Tier;
use super::watch::PartitionWatch;
use super::{Incident, Ownership, PartitionId};
use crate::progress::{Hole, Parked, ProgressMap, Standing, failure_bits};
use crate::record::{Delivery, Fetched, Source};
use crate::settings::{Ordering, Settings};
use crate::time::Time;
use crate::verdict::Failure;

pub(super) struct Partition {
    pub id: PartitionId,
    /// The index of its source topic, whose policy and guard apply. It differs from that of `id` in a tier.
    pub topic: usize,
    pub ownership: Ownership,
    pub role: Role,
    pub source: Arc<Source>,
    pub topic_id: u128,
    pub began: u32,
    pub owned_since: Time,

    /// The offset to fetch next; unknown until a partition without a commit gives its first record or its end.
    pub next_offset: Option<i64>,
    /// Whether the latest fetch gave the end.
    pub is_at_end: bool,
    pub backlog: VecDeque<Fetched>,
    pub pause: Option<Pause>,
    pub fetch_error: Option<String>,
    /// The memory cost of the backlog and the holes.
    pub held: usize,

    pub ledger: Ledger<Entry>,
    /// The last entry of each lane that is in place.
    pub lanes: HashMap<Lane, u32, foldhash::fast::FixedState>,
    pub ready: VecDeque<u32>,
    /// Whether it is among the runnable partitions, or waits for its rate limit or its guard.
    pub is_scheduled: bool,
    pub running: usize,
    /// The holes that have an earlier hole in their lane.
    pub followers: usize,
    /// The records that wait for an operator.
    pub held_records: usize,
    /// The cost of the writes that its records wait for, and of those among them that wait out an error.
    pub write_cost: usize,
    pub failing_write_cost: usize,
    /// Whether the open transaction has writes or entries of its, and so must not commit without its offset.
    pub is_in_transaction: bool,
    pub failure_cost: usize,

    pub journal: Journal,
    /// Whether a record has begun to wait in place since all that did were last parked.
    pub has_waits_in_place: bool,
    /// Whether one of those would have been parked, had parking been possible.
    pub has_long_waits: bool,
    /// Whether new records wait for room.
    pub is_short: bool,
    /// The room for holes in its progress map.
    pub map_bits: usize,

    /// The earlier owner's holes that the ledger hasn't reached yet.
    inherited: VecDeque<Hole>,
    inherited_end: i64,
    /// How many recent owners have died in a row.
    pub crashes: u8,
    /// When one of those is forgotten; unknown until calls may start.
    pub calm_at: Option<Time>,
    /// Whether calls may yet start or be running.
    pub is_in_use: bool,

    pub committed: Option<i64>,
    /// The number of the latest commit that has succeeded for it.
    pub committed_by: u64,
    /// Whether it has progressed since the last commit was sent.
    pub is_dirty: bool,
    /// Whether calls may start. Until a commit succeeds, a new start isn't durable, or we may not be the owner.
    pub is_confirmed: bool,
    /// Whether a commit has failed in a way that may yet let it land, on top of a later one.
    pub has_stray_commit: bool,
    pub is_truncated: bool,
    pub commit_error: Option<String>,
    pub leaving: Option<Leaving>,

    pub is_paused_by_order: bool,
    /// Whether it may have a record that is to be skipped, and that no call is about to look at.
    pub has_skips: bool,
    pub watch: PartitionWatch,
}

/// Where its records come from, and how their ends are made durable.
pub(super) enum Role {
    /// A consumer group's partition of a source topic.
    Source,
    /// Records that a share group has handed out. They are acknowledged, and there is no commit or journal.
    Lease(Box<Lease>),
    /// A partition of a share group's retry topic. Its requests are its source, and it is its own journal.
    Inbox(Box<Inbox>),
    /// A partition of one of Spring's retry topics.
    Tier(Box<Tier>),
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

impl Partition {
    pub fn new(id: PartitionId, ownership: Ownership, source: Arc<Source>, topic_id: u128, journal: Journal) -> Self {
        Self {
            id,
            topic: id.topic,
            ownership,
            role: Role::Source,
            source,
            topic_id,
            began: 0,
            owned_since: Time::EPOCH,
            next_offset: None,
            is_at_end: false,
            backlog: VecDeque::new(),
            pause: None,
            fetch_error: None,
            held: 0,
            ledger: Ledger::new(),
            lanes: HashMap::default(),
            ready: VecDeque::new(),
            is_scheduled: false,
            running: 0,
            followers: 0,
            held_records: 0,
            failure_cost: 0,
            write_cost: 0,
            failing_write_cost: 0,
            is_in_transaction: false,
            journal,
            has_waits_in_place: false,
            has_long_waits: false,
            is_short: false,
            map_bits: 0,
            inherited: VecDeque::new(),
            inherited_end: 0,
            crashes: 0,
            calm_at: None,
            is_in_use: true,
            committed: None,
            committed_by: 0,
            is_dirty: false,
            is_confirmed: false,
            has_stray_commit: false,
            is_truncated: false,
            commit_error: None,
            leaving: None,
            is_paused_by_order: false,
            has_skips: false,
            watch: PartitionWatch::default(),
        }
    }

    pub fn inherit(&mut self, map: ProgressMap) {
        self.began = map.began;
        self.crashes = (map.crashes + u8::from(map.is_in_use)).min(ProgressMap::CRASHES_MAX);
        self.inherited = map.holes.into();
        self.inherited_end = map.end;
    }

    /// Whether the inherited map covers an offset that the ledger hasn't reached.
    pub fn was_finished(&self, offset: i64) -> bool {
        offset < self.inherited_end && self.inherited_hole(offset).is_none()
    }

    pub fn inherited_hole(&self, offset: i64) -> Option<&Hole> {
        self.inherited.get(self.inherited.binary_search_by_key(&offset, |hole| hole.offset).ok()?)
    }

    /// Sets the room in its map, which may have to name its retry topic.
    pub fn set_map_length(&mut self, length: usize) {
        self.map_bits =
            crate::progress::capacity_bits(length, self.journal.plan.as_ref().map_or("", |plan| &plan.topic));
    }

    #[inline]
    pub fn schedule(&mut self, runnable: &mut VecDeque<Ownership>) {
        if !std::mem::replace(&mut self.is_scheduled, true) {
            runnable.push_back(self.ownership);
        }
    }

    #[inline(always)]
    pub fn delivery(&self, index: u32, attempt: u32) -> Delivery {
        let Entry { record, other_source, .. } = &self.ledger[index];
        let own = || (other_source.as_ref().unwrap_or(&self.source).clone(), record.clone());
        // Taken apart, or every delivery would be built in memory and read back, which stalls the processor.
        let parts = |it: Delivery| ((it.source, it.record), it.delivery_count);
        let ((source, record), delivery_count) = match &self.role {
            Role::Source => (own(), 0),
            Role::Lease(lease) => (own(), lease.delivery_count),
            Role::Inbox(inbox) => parts(inbox.delivery(record, attempt)),
            Role::Tier(tier) => parts(tier.reader.delivery(self.id, record, attempt)),
        };
        Delivery { source, record, attempt, delivery_count }
    }

    /// Where an entry's record is in its source.
    #[inline]
    pub fn origin(&self, index: u32) -> (PartitionId, i64) {
        let record = &self.ledger[index].record;
        match &self.role {
            Role::Inbox(_) => {
                let (partition, offset) = Inbox::key(record);
                (PartitionId { partition, ..self.id }, offset as i64)
            }
            Role::Tier(tier) if let Some((id, offset, _)) = tier.reader.origin(record) => (id, offset),
            _ => (self.id, record.offset),
        }
    }

    /// Whether it is an inbox or a tier with something unread.
    pub fn may_have_retries(&self) -> bool {
        matches!(self.role, Role::Inbox(_) | Role::Tier(_)) && !(self.is_at_end && self.backlog.is_empty())
    }

    /// The record's latest failure. A progress map has no room for errors, so one inherited from there is unknown.
    pub fn incident(&self, index: u32, attempt: u32) -> Incident {
        let failure = match self.ledger[index].trouble.as_ref().and_then(|trouble| trouble.failures.as_ref()) {
            Some((_, latest)) => latest.clone(),
            None => {
                Arc::new(Failure::new("Unknown", "it failed under the partition's last owner, whose log has the error"))
            }
        };
        Incident { delivery: self.delivery(index, attempt), failure }
    }

    #[inline]
    pub fn enter(&mut self, index: u32, phase: Phase, now: Time) {
        let entry = &mut self.ledger[index];
        (entry.phase, entry.since) = (phase, now);
    }

    /// Tells a record's key from the topic's others. One that is unordered is a key of its own.
    pub fn key(&self, index: u32) -> Key {
        let entry = &self.ledger[index];
        if let Role::Inbox(_) = self.role {
            return Inbox::key(&entry.record);
        }
        (self.id.partition, entry.lane.map_or(entry.record.offset as u64, Lane::get))
    }

    pub fn make_ready(&mut self, index: u32, now: Time, runnable: &mut VecDeque<Ownership>) {
        self.enter(index, Phase::Queued, now);
        self.ready.push_back(index);
        self.schedule(runnable);
    }

    /// The offset of the next record to enter the ledger.
    pub fn position(&self) -> Option<i64> {
        self.backlog.front().map(|record| record.offset).or(self.next_offset)
    }

    /// Whether all that earlier owners left unfinished has entered the ledger or its lane.
    pub fn has_caught_up(&self) -> bool {
        let has_reached_holes = self.inherited.back().is_none_or(|last| self.position() > Some(last.offset));
        self.journal.is_restored() && self.journal.dormant.is_empty() && has_reached_holes
    }

    /// The next record to look at: one that is ready, or else a new one.
    #[inline]
    pub fn next_ready(&mut self, rules: &Admission<'_>, memory: &mut Memory) -> Option<u32> {
        self.ready.pop_front().or_else(|| self.admit(rules, memory))
    }

    /// Moves records from the backlog to the ledger until one heads its lane, and returns that one.
    #[inline]
    pub fn admit(&mut self, rules: &Admission<'_>, memory: &mut Memory) -> Option<u32> {
        loop {
            let has_dormant = !self.journal.dormant.is_empty();
            if has_dormant {
                // At the end, any that are left are of records that a truncation has removed.
                let is_past_all = self.is_at_end && self.backlog.is_empty();
                self.wake_dormant(if is_past_all { i64::MAX } else { self.position()? }, memory, rules.now);
            }
            let offset = self.backlog.front()?.offset;
            let is_inherited = offset < self.inherited_end;
            if !is_inherited
                && (!self.map_has_room(offset)
                    || memory.extras_are_full(self.write_cost + self.failure_cost)
                    || (rules.drains && self.journal.dormant.is_empty() && self.tier().is_none()))
            {
                return None;
            }
            let record = self.backlog.pop_front()?;
            let hole = if is_inherited { self.take_inherited(offset) } else { Some(Hole { offset, failed: None }) };
            let Some(Hole { failed, .. }) = hole else {
                self.release(&record, memory);
                continue;
            };
            let twin = if has_dormant { self.take_twin(&record) } else { None };
            let lane = lane_of(&record.payload, rules.ordering, rules.key_hasher);
            let entry = Entry { trouble: failed.map(Trouble::new), ..Entry::new(record, lane, rules.now) };
            let index = self.ledger.push(offset, entry);
            if twin.is_none() {
                self.adopt(index, rules, memory);
            }
            let is_head = match (twin, lane) {
                (Some(twin), _) => self.reunite(index, twin, memory, rules.now),
                (None, Some(lane)) => self.join(index, lane),
                (None, None) => true,
            };
            if is_head {
                return Some(index);
            }
        }
    }

    /// Gives a new entry what a share group or its hop knows of its past.
    #[inline]
    fn adopt(&mut self, index: u32, rules: &Admission<'_>, memory: &mut Memory) {
        match &self.role {
            Role::Source => {}
            Role::Lease(lease) => self.ledger[index].trouble = lease.trouble(),
            Role::Inbox(_) => self.adopt_request(index, memory, rules.now),
            Role::Tier(_) => self.adopt_hop(index, memory, rules.now),
        }
    }

    /// Puts a new entry at the end of its lane, and returns whether it heads it.
    #[inline]
    fn join(&mut self, index: u32, lane: Lane) -> bool {
        if self.journal.index.has_lane(lane) {
            let is_head = self.enlist(index);
            self.followers += usize::from(self.is_blocked(index));
            return is_head;
        }
        let Some(last) = self.lanes.insert(lane, index) else { return true };
        self.ledger[last].link = Link::Follower(index);
        self.followers += 1;
        false
    }

    /// What the map would take with this offset, and the failure of every record that heads a lane.
    #[inline]
    fn map_bits_with(&self, offset: i64) -> usize {
        self.ledger.bits_with(offset) + failure_bits(self.ledger.hole_count() + 1 - self.followers)
    }

    #[inline]
    pub fn map_has_room(&self, offset: i64) -> bool {
        self.map_bits_with(offset) <= self.map_bits || self.ledger.hole_count() == 0
    }

    /// Whether its map or its memory will soon stop it, unless records are parked.
    pub fn is_running_short(&self, memory: &Memory) -> bool {
        let is_map_short = self.position().is_some_and(|offset| self.map_bits_with(offset) > self.map_bits / 4 * 3);
        // A backlog fills memory too, and parking a few waits wouldn't help with that.
        let is_memory_short = self.ledger.hole_count() > self.backlog.len() && memory.is_short(self.held);
        is_map_short || is_memory_short || memory.extras_are_full(self.write_cost + self.failure_cost)
    }

    fn take_inherited(&mut self, offset: i64) -> Option<Hole> {
        // Holes that the log no longer has were compacted or deleted.
        while self.inherited.pop_front_if(|hole| hole.offset < offset).is_some() {}
        self.inherited.pop_front_if(|hole| hole.offset == offset)
    }

    pub fn set_standing(&mut self, index: u32, standing: Standing) {
        if std::mem::replace(&mut self.ledger[index].troubled().standing, standing) != standing {
            self.touch(index);
        }
    }

    /// Ends the record that heads its lane, and readies its follower.
    #[inline]
    pub fn finish(&mut self, index: u32, memory: &mut Memory) {
        let Entry { link, lane, .. } = self.ledger[index];
        match (link, lane) {
            (Link::Slot(slot), _) => return self.finish_slot(slot, memory),
            (Link::Follower(follower), _) => {
                self.followers -= 1;
                self.ready.push_back(follower);
            }
            (Link::Last, Some(lane)) => drop(self.lanes.remove(&lane)),
            (Link::Last, None) => {}
        }
        self.remove(index, memory);
        self.is_dirty = true;
    }

    #[inline]
    pub fn remove(&mut self, index: u32, memory: &mut Memory) {
        self.discharge(index, memory);
        self.ledger.remove(index);
    }

    /// Counts an entry's memory. Whatever changes its cost comes between [`Partition::discharge`] and this.
    pub fn charge(&mut self, index: u32, memory: &mut Memory) {
        self.account(index, memory, |total, cost| *total += cost);
    }

    #[inline]
    pub fn discharge(&mut self, index: u32, memory: &mut Memory) {
        self.account(index, memory, |total, cost| *total -= cost);
    }

    #[inline]
    fn account(&mut self, index: u32, memory: &mut Memory, book: impl Fn(&mut usize, usize)) {
        let entry = &self.ledger[index];
        if !self.ledger.is_hole(index) {
            return [&mut self.journal.loaded, &mut memory.loaded]
                .into_iter()
                .for_each(|total| book(total, entry.cost()));
        }
        [&mut self.held, &mut memory.records]
            .into_iter()
            .for_each(|total| book(total, memory::cost(&entry.record.payload)));
        if let Some(trouble) = &entry.trouble {
            [&mut self.failure_cost, &mut memory.failures].into_iter().for_each(|total| book(total, trouble.cost()));
        }
    }

    pub fn release(&mut self, record: &Fetched, memory: &mut Memory) {
        let cost = memory::cost(&record.payload);
        self.held -= cost;
        memory.records -= cost;
        self.is_dirty = true;
    }

    /// Whether there is progress to commit.
    pub fn needs_commit(&self) -> bool {
        let can_commit = self.leaving != Some(Leaving::Lost) && self.lease().is_none();
        self.is_dirty && (self.journal.is_restored() || self.journal.is_sealed()) && can_commit
    }

    /// Whether a write is under way that is worth waiting for.
    pub fn is_writing(&self) -> bool {
        self.write_cost > self.failing_write_cost
    }

    /// The offset and the map come from this one snapshot.
    pub fn progress(&self, last_success: Option<Time>) -> Option<ProgressMap> {
        let position = self.position()?;
        let done = self.journal.sealed_as_done();
        let own = self.ledger.holes().filter(|(index, _)| !done.contains(index)).map(|(_, entry)| Hole {
            offset: entry.record.offset,
            failed: entry.trouble.as_ref().map(|trouble| (trouble.history, trouble.standing)),
        });
        let inherited = self.inherited.iter().copied().filter(|hole| hole.offset >= position);
        let count = self.journal.parked_by_commit().try_into().unwrap_or(u32::MAX);
        let parked = self.journal.plan.as_ref().filter(|_| count > 0);
        Some(ProgressMap {
            topic: crate::progress::fingerprint(self.topic_id),
            began: self.began,
            holes: own.chain(inherited).collect(),
            end: position.max(self.inherited_end),
            is_in_use: self.is_in_use,
            crashes: self.crashes,
            last_success,
            parked: parked.map(|plan| Parked { count, topic: plan.topic.clone() }),
        })
    }

    /// Gives back the room that a burst left behind, which would otherwise add up over many partitions.
    pub fn shrink(&mut self) {
        self.backlog.shrink_to(2 * self.backlog.len());
        self.journal.index.shrink();
        if self.ledger.is_empty() {
            self.ledger.shrink_to_fit();
            self.lanes.shrink_to_fit();
        }
    }
}

/// What admission depends on, beyond the partition.
pub(super) struct Admission<'a> {
    ordering: Ordering,
    drains: bool,
    key_hasher: &'a FixedState,
    now: Time,
}

impl<'a> Admission<'a> {
    #[inline]
    pub fn new(settings: &Settings, key_hasher: &'a FixedState, now: Time) -> Self {
        Self { ordering: settings.ordering, drains: settings.drain && !settings.is_share(), key_hasher, now }
    }
}
