//! What the engine is doing, and what it is stuck on.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Engine;
use super::partition::{Entry, Partition, Phase};
use super::writes::Pending;
use crate::progress::Standing;
use crate::time::Human;
use crate::verdict::{Reason, Verdict};

/// A partition lists this many of its delayed records, the oldest first.
const DELAYED_LISTED: usize = 10;

/// A call or a write is listed once it has taken this long, or at once if its record has failed.
const SLOW: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Counters {
    pub calls: [u64; Verdict::ALL.len()],
    pub dead_letters: [u64; Reason::ALL.len()],
    pub handled: u64,
    pub skipped: u64,
    pub offsets_lost: u64,
    pub commit_failures: u64,
    pub write_failures: u64,
}

/// One member's state. Totals count from its start.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// Whether it is shutting down.
    pub stopping: bool,
    /// Calls that ended, by verdict.
    pub calls: BTreeMap<String, u64>,
    /// Records that ended handled.
    pub handled: u64,
    /// Records that ended dead-lettered, by reason.
    pub dead_letters: BTreeMap<String, u64>,
    /// Records dropped under `give_up = "skip"`.
    pub skipped: u64,
    /// Offsets that were deleted before they were read.
    pub offsets_lost: u64,
    /// Commits that failed.
    pub commit_failures: u64,
    /// Dead-letter and output writes that failed.
    pub write_failures: u64,
    /// The bytes that records and writes take of `memory`.
    pub memory_bytes: usize,
    /// The partitions that it owns.
    pub partitions: Vec<PartitionStatus>,
}

/// One owned partition's state.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct PartitionStatus {
    /// The topic.
    pub topic: String,
    /// The partition.
    pub partition: i32,
    /// The offset last committed.
    pub committed: Option<i64>,
    /// Records fetched and not finished.
    pub unfinished: usize,
    /// Records that could be called now, and wait for `concurrency` or `handler.rate`.
    pub ready: usize,
    /// Calls under way.
    pub running: usize,
    /// Records that wait for a retry.
    pub waiting: usize,
    /// Records held for an operator.
    pub held: usize,
    /// What keeps the whole partition from moving, if anything does.
    pub problem: Option<String>,
    /// The oldest records that hold up their keys.
    pub delayed: Vec<Delayed>,
}

/// A record that holds up its key.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Delayed {
    /// Its offset.
    pub offset: i64,
    /// The attempts that it has used.
    pub attempts: u32,
    /// What it waits for.
    pub reason: String,
    /// Its latest error, if this member saw one.
    pub error: Option<String>,
}

impl Engine {
    /// A snapshot, at a cost that follows the number of unfinished records.
    pub fn status(&self) -> Status {
        let counters = &self.counters;
        let is_current =
            |pending: &&Pending| self.partitions.by_id.get(&pending.write.source.0) == Some(&pending.record.ownership);
        let failing = self.writes.pending.iter().map(|(_, pending)| pending).filter(|pending| pending.error.is_some());
        let failing: BTreeMap<_, _> =
            failing.filter(is_current).map(|pending| (pending.write.source, pending)).collect();
        let describe = |partition: &Partition| {
            let count = |phase| partition.ledger.iter().filter(|entry| entry.phase == phase).count();
            let delayed =
                |entry: &Entry| self.delayed(entry, failing.get(&(partition.id, entry.record.offset)).copied());
            PartitionStatus {
                topic: partition.source.topic.to_string(),
                partition: partition.id.partition,
                committed: partition.committed,
                unfinished: partition.ledger.len() + partition.backlog.len(),
                ready: partition.ready.len(),
                running: partition.running,
                waiting: count(Phase::Waiting),
                held: count(Phase::Held),
                problem: self.problem(partition),
                delayed: partition.ledger.iter().filter_map(delayed).take(DELAYED_LISTED).collect(),
            }
        };
        Status {
            stopping: self.is_stopping(),
            calls: Verdict::ALL.map(|verdict| verdict.to_string()).into_iter().zip(counters.calls).collect(),
            handled: counters.handled,
            dead_letters: Reason::ALL.map(|reason| reason.to_string()).into_iter().zip(counters.dead_letters).collect(),
            skipped: counters.skipped,
            offsets_lost: counters.offsets_lost,
            commit_failures: counters.commit_failures,
            write_failures: counters.write_failures,
            memory_bytes: self.memory.records + self.memory.failures + self.memory.writes,
            partitions: self
                .partitions
                .by_id
                .values()
                .map(|it| describe(&self.partitions.slots[it.slot as usize]))
                .collect(),
        }
    }

    fn problem(&self, partition: &Partition) -> Option<String> {
        let next = partition.backlog.front().map(|record| record.offset);
        let has_work = next.is_some() || !partition.ready.is_empty();
        Some(if let Some(error) = &partition.fetch_error {
            format!("fetching at offset {} fails: {error}", partition.next_offset.unwrap_or(0))
        } else if let Some(error) = &partition.commit_error {
            format!("commits fail: {error}")
        } else if partition.leaving.is_some() {
            "it is being handed over".to_owned()
        } else if !partition.is_confirmed {
            "calls start once a commit shows that this member owns it".to_owned()
        } else if next.is_some_and(|offset| !partition.map_has_room(offset, self.commits.map_bits)) {
            "its progress map is full, so new records wait for unfinished ones".to_owned()
        } else if next.is_some() && self.memory.extras_are_full(partition.write_cost + partition.failure_cost) {
            "its unconfirmed writes and its failures fill its part of `memory`".to_owned()
        } else if self.memory.writes_lag() {
            "unconfirmed writes fill their part of `memory`, so no records are fetched".to_owned()
        } else if self.limiters.iter().any(|limiter| limiter.blocks(partition.ownership)) {
            "its calls wait for `handler.rate`".to_owned()
        } else if has_work && partition.running == 0 && self.running >= self.plan.settings.concurrency {
            "other partitions' calls take up all of `concurrency`".to_owned()
        } else if partition.pause.is_some_and(|pause| pause.refused == 0) {
            "it is about to be read again from its start".to_owned()
        } else if partition.pause.is_some() {
            "`memory` has no room for its next record, so fetching is paused".to_owned()
        } else {
            return None;
        })
    }

    fn delayed(&self, entry: &Entry, failing: Option<&Pending>) -> Option<Delayed> {
        let elapsed = self.now.since(entry.since);
        let is_notable = elapsed >= SLOW || entry.trouble.is_some();
        let reason = match (entry.phase, entry.standing(), failing) {
            (_, _, Some(Pending { write, error: Some(error), .. })) => {
                format!("writing to {} fails: {error}", write.topic)
            }
            (Phase::Waiting, Some(Standing::Due(due)), _) => {
                format!("its retry is due in {}", Human(due.since(self.now)))
            }
            (Phase::Held, Some(Standing::GivenUp { reason, .. }), _) => format!("it is {reason}, and give_up is hold"),
            (Phase::Held, ..) => "it stopped the consumer".to_owned(),
            (Phase::Running, ..) if is_notable => {
                format!("its call has run for {}", Human(elapsed))
            }
            (Phase::Writing(_), ..) if is_notable => format!("its write is unconfirmed after {}", Human(elapsed)),
            _ => return None,
        };
        let failures = entry.trouble.as_ref().and_then(|trouble| trouble.failures.as_ref());
        let error = failures.map(|(_, latest)| latest.to_string());
        Some(Delayed { offset: entry.record.offset, attempts: entry.attempts(), reason, error })
    }
}
