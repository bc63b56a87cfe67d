//! Committing progress, one commit at a time.

use std::time::Duration;

use super::partition::Leaving;
use super::{Action, Commit, CommitError, CommitErrorKind, Engine, Notice, Ownership, PartitionId};
use crate::progress::{self, ProgressMap};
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
    pub tick_at: Time,
    refresh_at: Time,
    is_due: bool,
    /// Whether something waits for the next commit, which then needn't wait for the tick.
    is_urgent: bool,
    retry_at: Time,
    pub map_length: usize,
    /// How many have been sent.
    count: u64,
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
            count: 0,
        }
    }
}

impl Commits {
    pub fn hurry(&mut self) {
        self.is_urgent = true;
    }

    /// The number that the next commit will have.
    pub fn next_number(&self) -> u64 {
        self.count + 1
    }

    pub fn has_ended(&self, number: u64) -> bool {
        number + u64::from(self.is_in_flight()) <= self.count
    }

    /// If a tick is due, gives whether it is one that commits idle partitions too.
    pub fn tick(&mut self, now: Time) -> Option<bool> {
        (now >= self.tick_at).then_some(())?;
        (self.tick_at, self.is_due) = (now + INTERVAL, !self.is_in_flight());
        let is_refresh = now >= self.refresh_at;
        if is_refresh {
            self.refresh_at = now + REFRESH_INTERVAL;
        }
        Some(is_refresh)
    }

    pub fn is_in_flight(&self) -> bool {
        self.in_flight.is_some()
    }

    pub fn is_urgent(&self) -> bool {
        self.is_urgent
    }

    pub fn next_deadline(&self) -> Option<Time> {
        (self.is_urgent && self.in_flight.is_none()).then_some(self.retry_at)
    }
}

impl Engine {
    /// After a freeze the group may have moved on unnoticed, so no call starts until a commit has succeeded.
    pub(super) fn doubt_ownership(&mut self) {
        for partition in self.partitions.iter_mut().filter(|partition| partition.lease().is_none()) {
            (partition.is_confirmed, partition.is_dirty) = (false, true);
        }
        if let Some(in_flight) = &mut self.commits.in_flight {
            in_flight.confirms = false;
        }
        self.commits.hurry();
    }

    pub(super) fn drive_commits(&mut self) {
        let is_urgent = self.commits.is_urgent && self.now >= self.commits.retry_at;
        if (self.commits.is_due || is_urgent) && !self.commits.is_in_flight() {
            let commits = self.take_snapshot();
            self.actions.extend((!commits.is_empty()).then_some(Action::Commit(commits)));
        }
    }

    /// What there is to commit, which is then taken to be under way.
    pub(super) fn take_snapshot(&mut self) -> Vec<(PartitionId, Commit)> {
        (self.commits.is_due, self.commits.is_urgent) = (false, false);
        let (mut offsets, mut commits, mut notices) = (Vec::new(), Vec::new(), Vec::new());
        for partition in self.partitions.iter_mut().filter(|partition| partition.needs_commit()) {
            partition.is_dirty = false;
            let Some(mut map) = partition.progress(self.guards[partition.topic].last_success) else { continue };
            partition.journal.commit_sent();
            let fit = if self.transactions.is_some() { ProgressMap::fit_whole } else { ProgressMap::fit };
            let is_truncated = fit(&mut map, self.commits.map_length, self.now);
            if is_truncated && !partition.is_truncated {
                notices.push(match self.transactions {
                    Some(_) => Notice::FailuresForgotten(partition.source.clone()),
                    None => Notice::MapTruncated(partition.source.clone(), map.end),
                });
            }
            partition.is_truncated = is_truncated;
            offsets.push((partition.ownership, map.base()));
            commits.push((partition.id, Commit { offset: map.base(), metadata: map.encode(self.now).into_bytes() }));
        }
        notices.into_iter().for_each(|notice| self.notify(notice));
        if !commits.is_empty() {
            self.commits.count += 1;
            self.commits.in_flight = Some(InFlight { offsets, confirms: true });
        }
        commits
    }

    /// The transaction that carried the commit under way, if there is one, has failed.
    pub(super) fn abandon_commit(&mut self) {
        let Some(InFlight { offsets, .. }) = self.commits.in_flight.take() else { return };
        self.counters.commit_failures += 1;
        for (ownership, _) in offsets {
            if let Some(partition) = self.partitions.owned(ownership) {
                partition.journal.commit_ended(false);
                partition.is_dirty = true;
            }
        }
    }

    /// Takes the one result that each [`Action::Commit`] has: the partitions for which it failed.
    pub fn handle_commit_ended(&mut self, failed: &[(PartitionId, CommitError)]) {
        let InFlight { offsets, confirms } = self.commits.in_flight.take().expect("a commit was under way");
        let failures: std::collections::BTreeMap<_, _> = failed.iter().map(|(id, error)| (*id, error)).collect();
        let (mut news, mut fenced) = (None, std::collections::BTreeSet::new());
        for (ownership, offset) in offsets {
            let Some(partition) = self.partitions.owned(ownership) else { continue };
            partition.journal.commit_ended(!failures.contains_key(&partition.id));
            let Some(&error) = failures.get(&partition.id) else {
                (partition.committed, partition.commit_error) = (Some(offset), None);
                (partition.committed_by, self.watch.group_error) = (self.commits.count, None);
                partition.is_confirmed |= confirms && partition.journal.is_restored();
                partition.journal.has_work |= partition.journal.wants_claim();
                partition.schedule(&mut self.runnable);
                if let missing @ 1.. = std::mem::take(&mut partition.journal.missing) {
                    self.counters.parked_lost += missing as u64;
                    let notice = Notice::ParkedLost(partition.source.clone(), missing);
                    self.notify(notice);
                }
                continue;
            };
            partition.is_dirty = true;
            partition.has_stray_commit |= error.kind == CommitErrorKind::Other;
            let is_fenced = error.kind == CommitErrorKind::Fenced && partition.leaving != Some(Leaving::Lost);
            fenced.extend(is_fenced.then(|| self.plan.group_of(partition.id.topic)));
            if partition.commit_error.replace(error.text.clone()).as_ref() != Some(&error.text) {
                news = Some(error.clone());
            }
        }
        fenced.into_iter().for_each(|group| self.fence(group));
        if !failed.is_empty() {
            self.counters.commit_failures += 1;
            self.commits.retry_at = self.now + RETRY_DELAY;
            self.commits.is_urgent |= self.isolation.is_active();
        }
        if failures.values().any(|error| error.kind == CommitErrorKind::TooLarge) {
            self.commits.map_length = (self.commits.map_length / 2).max(MAP_LENGTH_MIN);
            self.partitions.iter_mut().for_each(|partition| partition.set_map_length(self.commits.map_length));
        }
        if let Some(error) = news {
            self.notify(Notice::CommitFailed(error));
        }
    }
}
