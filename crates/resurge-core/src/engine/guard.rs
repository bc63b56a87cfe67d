//! One topic's outage guard: what its calls have shown, and so how many may run.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::inquiry::Inquiry;
use super::{CallId, Ownership};
use crate::plan::{LIMIT_WINDOW, OUTAGE_KEYS};
use crate::policy::History;
use crate::time::Time;
use crate::verdict::Failure;

/// Calls are throttled when more than one in this many says so.
const THROTTLED_ONE_IN: u32 = 10;

/// After this many probes with records that had failed, no other is likely to be found.
const STALE_PROBES_MAX: u32 = 10;

/// A success this soon after a failure may be of a call from before an outage.
const STRAGGLING: Duration = Duration::from_secs(1);

/// Beyond this many, the two oldest outages count as one.
const OUTAGES_KEPT: usize = 64;

/// A partition, and a lane in it.
pub(super) type Key = (i32, u64);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Closed,
    /// Many keys have failed. A few other records are called, one by one, before that is taken for an outage.
    Checking,
    Open {
        since: Time,
    },
    /// The outage has outlasted `outage.limit`, so failures count until a call succeeds.
    Lapsed,
}

pub(super) struct Guard {
    pub state: State,
    pub running: usize,
    /// The most calls while it is closed; `usize::MAX` unless it recovers or is throttled.
    pub allowed: usize,
    /// The partitions that wait for it.
    pub blocked: Vec<Ownership>,
    /// The keys that have failed since the last success, up to [`OUTAGE_KEYS`].
    spell: Vec<Key>,
    pub latest_failure: Option<Arc<Failure>>,
    /// The records at their caps, whose fate waits for evidence.
    pub doubted: Vec<CallId>,
    /// The records that go to their next tier if the check finds no outage, each with its due time.
    pub unforwarded: Vec<(CallId, Time)>,
    pub inquiry: Inquiry,
    pub last_success: Option<Time>,
    /// The latest start of a call that has succeeded in this process.
    pub proven_at: Time,
    /// When it last had anything to compare.
    pub active_at: Time,
    /// How many probes it has made since it was last closed, and when the next is due.
    pub probes: u32,
    pub probe_at: Time,
    /// How many new records the next probe reaches past.
    pub reach: usize,
    /// Whether a probe has found a partition's map or memory full.
    pub is_out_of_reach: bool,
    /// How many probes in a row have found no record that hadn't failed already.
    pub stale_probes: u32,
    /// How many records may be parked; few in an outage.
    pub parking_room: usize,
    outages: VecDeque<(Time, Time)>,
    /// Since the last tick.
    successes: u32,
    throttled: u32,
    throttled_at: usize,
    /// How many records have ended, and which of the latest were dead letters.
    ended: u64,
    dead_letters: VecDeque<u64>,
    /// Whether `dead_letter.limit` has paused the topic.
    pub is_tripped: bool,
    /// Whether an operator has paused all of the topic that we own, so that no evidence can come.
    pub is_paused_by_order: bool,
}

impl Default for Guard {
    fn default() -> Self {
        Self {
            state: State::Closed,
            running: 0,
            allowed: usize::MAX,
            blocked: Vec::new(),
            spell: Vec::new(),
            latest_failure: None,
            doubted: Vec::new(),
            unforwarded: Vec::new(),
            inquiry: Inquiry::default(),
            last_success: None,
            proven_at: Time::EPOCH,
            active_at: Time::EPOCH,
            probes: 0,
            probe_at: Time::EPOCH,
            reach: 1,
            is_out_of_reach: false,
            stale_probes: 0,
            parking_room: usize::MAX,
            outages: VecDeque::new(),
            successes: 0,
            throttled: 0,
            throttled_at: 0,
            ended: 0,
            dead_letters: VecDeque::new(),
            is_tripped: false,
            is_paused_by_order: false,
        }
    }
}

impl Guard {
    #[inline]
    pub fn is_probing(&self) -> bool {
        matches!(self.state, State::Checking | State::Open { .. })
    }

    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Open { .. })
    }

    /// Whether an ordinary call may start, beside `others` that are about to.
    #[inline]
    pub fn admits(&self, others: usize) -> bool {
        self.running + others < self.allowed && !self.is_probing() && !self.is_tripped
    }

    /// Whether it is time for a probe, or for the end of a check. `others` are calls that are about to start.
    pub fn is_due(&self, now: Time, others: usize) -> bool {
        let is_answered = self.state == State::Checking && self.running + others == 0;
        self.is_probing() && (now >= self.probe_at || is_answered)
    }

    /// Books a success, and returns whether it ends a spell.
    #[inline]
    pub fn succeed(&mut self, started: Time, now: Time) -> bool {
        (self.last_success, self.proven_at) = (Some(now), self.proven_at.max(started));
        self.successes += 1;
        self.ended += 1;
        !self.spell.is_empty() || !self.doubted.is_empty() || !self.inquiry.hops.is_empty()
    }

    /// Whether a call has succeeded since the record first failed, which puts the blame on the record.
    pub fn blames(&self, history: &History) -> bool {
        self.last_success.is_some_and(|success| success >= history.first_failure)
    }

    /// Whether records that have failed may hold up every other, and this one failed while the handler worked.
    ///
    /// No probe could succeed then, so the record's attempts run on, and its end frees a new record to probe with.
    pub fn gives_way(&self, history: &History) -> bool {
        let has_worked =
            self.proven_at > history.first_failure || self.last_success > Some(history.first_failure + STRAGGLING);
        self.has_no_fresh_probe() && has_worked
    }

    pub fn has_no_fresh_probe(&self) -> bool {
        self.stale_probes >= STALE_PROBES_MAX
    }

    /// Books a probe that is about to start.
    pub fn probe(&mut self, is_fresh: bool, next_at: Time) {
        (self.probes, self.probe_at) = (self.probes.wrapping_add(1), next_at);
        self.stale_probes = if is_fresh { 0 } else { self.stale_probes.saturating_add(1) };
        if self.is_out_of_reach {
            // Parking each probe's record lets the next reach one further.
            self.parking_room = 1;
        }
    }

    /// How many keys have failed since the last success.
    pub fn spell(&self) -> usize {
        self.spell.len()
    }

    /// Books the failure of a record that isn't blamed.
    pub fn fail(&mut self, key: Key, failure: &Arc<Failure>, now: Time) {
        self.latest_failure = Some(failure.clone());
        if self.state == State::Closed && !self.spell.contains(&key) {
            self.spell.push(key);
            if self.spell.len() >= OUTAGE_KEYS {
                (self.state, self.probe_at) = (State::Checking, now);
            }
        }
    }

    pub fn throttle(&mut self) {
        self.throttled += 1;
        self.throttled_at = self.throttled_at.max(self.running + 1);
    }

    pub fn open(&mut self, now: Time, probe: Duration) {
        (self.state, self.probe_at, self.parking_room) = (State::Open { since: now }, now + probe, 0);
    }

    /// Ends a spell or an outage, and returns how long the outage has lasted if it was one.
    pub fn close(&mut self, state: State, now: Time) -> Option<Duration> {
        (self.probes, self.stale_probes, self.reach, self.is_out_of_reach, self.parking_room) =
            (0, 0, 1, false, usize::MAX);
        if state == State::Closed {
            self.spell.clear();
        }
        let State::Open { since } = std::mem::replace(&mut self.state, state) else { return None };
        if self.outages.len() == OUTAGES_KEPT
            && let Some((start, _)) = self.outages.pop_front()
        {
            self.outages[0].0 = start;
        }
        self.outages.push_back((since, now));
        self.allowed = if state == State::Closed { 1 } else { usize::MAX };
        Some(now.since(since))
    }

    pub fn spend_parking_room(&mut self, records: usize) {
        if self.is_open() {
            self.parking_room -= records;
        }
    }

    /// For how long deadlines have stood still since `first_failure`.
    pub fn stood_still(&self, first_failure: Time) -> Duration {
        self.outages.iter().map(|&(start, end)| end.since(start.max(first_failure))).sum()
    }

    /// Halves the calls after a tick of throttling, and adds half after one with a success.
    ///
    /// Returns whether throttling has begun to limit them.
    pub fn tick(&mut self, concurrency: usize) -> bool {
        let was_free = self.allowed == usize::MAX;
        let is_throttled = self.throttled * THROTTLED_ONE_IN > self.throttled + self.successes;
        if is_throttled {
            self.allowed = (self.allowed.min(self.throttled_at) / 2).max(1);
        } else if self.successes > 0 {
            let more = self.allowed.saturating_add(self.allowed.div_ceil(2));
            self.allowed = if more < concurrency { more } else { usize::MAX };
        }
        (self.successes, self.throttled, self.throttled_at) = (0, 0, 0);
        is_throttled && was_free
    }

    /// Starts `dead_letter.limit` afresh, and returns whether it had paused the topic.
    pub fn release_limit(&mut self) -> bool {
        self.is_tripped.then(|| self.dead_letters.clear());
        std::mem::take(&mut self.is_tripped)
    }

    /// Books a dead letter, unless it would be more than `limit` of the latest records.
    pub fn allows_dead_letter(&mut self, limit: usize) -> bool {
        self.ended += 1;
        while self.dead_letters.pop_front_if(|letter| *letter + LIMIT_WINDOW <= self.ended).is_some() {}
        let is_allowed = self.dead_letters.len() < limit && !self.is_tripped;
        self.dead_letters.extend(is_allowed.then_some(self.ended));
        is_allowed
    }
}
