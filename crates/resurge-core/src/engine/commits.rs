//! Committing progress, one commit at a time.

use std::time::Duration;

use super::partition::Leaving;
use super::{Action, Commit, CommitError, CommitErrorKind, Engine, Notice, Ownership, PartitionId};
use crate::progress::{self, capacity_bits};
use crate::time::Time;

/// A crash repeats the calls of about this long. Each commit costs the broker a record per busy partition.
pub(super) const INTERVAL: Duration = Duration::from_millis(250);

/// A partition is committed this often even if it is idle. That mends a commit that timed out and landed after its
/// successor, and keeps the offset from expiring, which under KIP-848 counts from the last commit.
const REFRESH_INTERVAL: Duration = Duration::from_secs(20);

/// The pause before a commit that something waits for is sent again.
const RETRY_DELAY: Duration = Duration::from_millis(50);

/// The length of a map without holes, at its longest.
const MAP_LENGTH_MIN: usize = 128;

pub(super) struct Commits {
    in_flight: Option<InFlight>,
    tick_at: Time,
    refresh_at: Time,
    is_due: bool,
    /// Whether something waits for the next commit, which then needn't wait for the tick.
    is_urgent: bool,
    retry_at: Time,
    map_length: usize,
    pub map_bits: usize,
}

struct InFlight {
    offsets: Vec<(Ownership, i64)>,
    /// Whether its success shows that we are a member now. It doesn't if it was sent before a freeze.
    confirms: bool,
}

impl Default for Commits {
    fn default() -> Self {
        Self {
            in_flight: None,
            tick_at: Time::default(),
            refresh_at: Time::default(),
            is_due: false,
            is_urgent: false,
            retry_at: Time::default(),
            map_length: progress::LENGTH_MAX,
            map_bits: capacity_bits(progress::LENGTH_MAX),
        }
    }
}

impl Commits {
    pub fn hurry(&mut self) {
        self.is_urgent = true;
    }

    pub fn is_in_flight(&self) -> bool {
        self.in_flight.is_some()
    }

    pub fn next_deadline(&self) -> Time {
        if self.is_urgent && self.in_flight.is_none() { self.tick_at.min(self.retry_at) } else { self.tick_at }
    }
}

impl Engine {
    /// After a freeze the group may have moved on unnoticed, so no call starts until a commit has succeeded.
    pub(super) fn doubt_ownership(&mut self) {
        for partition in self.partitions.iter_mut() {
            (partition.is_confirmed, partition.is_dirty) = (false, true);
        }
        if let Some(in_flight) = &mut self.commits.in_flight {
            in_flight.confirms = false;
        }
        self.commits.hurry();
    }

    /// What is looked at only every [`INTERVAL`].
    pub(super) fn tick(&mut self) {
        if self.now < self.commits.tick_at {
            return;
        }
        (self.commits.tick_at, self.commits.is_due) = (self.now + INTERVAL, !self.commits.is_in_flight());
        let is_refresh = self.now >= self.commits.refresh_at;
        if is_refresh {
            self.commits.refresh_at = self.now + REFRESH_INTERVAL;
        }
        for partition in self.partitions.iter_mut() {
            partition.is_dirty |= is_refresh && partition.leaving.is_none();
            partition.resume_if_due(self.now, &self.memory, &mut self.actions);
            // It may have stopped for memory that other partitions have given back since.
            if partition.write_cost + partition.failure_cost > 0 && !partition.backlog.is_empty() {
                partition.schedule(&mut self.runnable);
            }
            partition.shrink();
        }
    }

    pub(super) fn drive_commits(&mut self) {
        let is_urgent = self.commits.is_urgent && self.now >= self.commits.retry_at;
        if (self.commits.is_due || is_urgent) && !self.commits.is_in_flight() {
            (self.commits.is_due, self.commits.is_urgent) = (false, false);
            self.send_commit();
        }
    }

    fn send_commit(&mut self) {
        let (mut offsets, mut commits, mut notices) = (Vec::new(), Vec::new(), Vec::new());
        for partition in self.partitions.iter_mut().filter(|it| it.is_dirty && it.leaving != Some(Leaving::Lost)) {
            partition.is_dirty = false;
            let Some(mut map) = partition.progress() else { continue };
            let is_truncated = map.fit(self.commits.map_length, self.now);
            if is_truncated && !partition.is_truncated {
                notices.push(Notice::MapTruncated(partition.source.clone(), map.end));
            }
            partition.is_truncated = is_truncated;
            offsets.push((partition.ownership, map.base()));
            commits.push((partition.id, Commit { offset: map.base(), metadata: map.encode(self.now).into_bytes() }));
        }
        notices.into_iter().for_each(|notice| self.notify(notice));
        if !commits.is_empty() {
            self.commits.in_flight = Some(InFlight { offsets, confirms: true });
            self.actions.push_back(Action::Commit(commits));
        }
    }

    /// Takes the one result that each [`Action::Commit`] has: the partitions for which it failed.
    pub fn handle_commit_ended(&mut self, failed: &[(PartitionId, CommitError)]) {
        let InFlight { offsets, confirms } = self.commits.in_flight.take().expect("a commit was under way");
        let failures: std::collections::BTreeMap<_, _> = failed.iter().map(|(id, error)| (*id, error)).collect();
        let (mut news, mut is_fenced) = (None, false);
        for (ownership, offset) in offsets {
            let Some(partition) = self.partitions.owned(ownership) else { continue };
            let Some(&error) = failures.get(&partition.id) else {
                (partition.committed, partition.commit_error) = (Some(offset), None);
                partition.is_confirmed |= confirms;
                partition.schedule(&mut self.runnable);
                continue;
            };
            partition.is_dirty = true;
            partition.has_stray_commit |= error.kind == CommitErrorKind::Other;
            is_fenced |= error.kind == CommitErrorKind::Fenced && partition.leaving != Some(Leaving::Lost);
            if partition.commit_error.replace(error.text.clone()).as_ref() != Some(&error.text) {
                news = Some(error.clone());
            }
        }
        if is_fenced {
            self.fence();
        }
        if !failed.is_empty() {
            self.counters.commit_failures += 1;
            self.commits.retry_at = self.now + RETRY_DELAY;
        }
        if failures.values().any(|error| error.kind == CommitErrorKind::TooLarge) {
            self.commits.map_length = (self.commits.map_length / 2).max(MAP_LENGTH_MIN);
            self.commits.map_bits = capacity_bits(self.commits.map_length);
        }
        if let Some(error) = news {
            self.notify(Notice::CommitFailed(error));
        }
    }
}
