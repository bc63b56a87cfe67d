//! A snapshot of what the engine is doing.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::entry::{Entry, Phase};
use super::guard::{Guard, State};
use super::partition::{Partition, Role};
use super::{CallId, Engine, Extent, Latency, ShareStatus, Stall, TransactionErrorKind};
use crate::overview::DELAYED_LISTED;
use crate::time::Time;
use crate::verdict::{Reason, Verdict};

#[derive(Default)]
pub(super) struct Counters {
    pub calls: [u64; Verdict::ALL.len()],
    pub dead_letters: [u64; Reason::ALL.len()],
    pub handled: u64,
    pub skipped: u64,
    pub offsets_lost: u64,
    pub parked_lost: u64,
    pub commit_failures: u64,
    pub write_failures: u64,
    pub transactions: u64,
    pub transaction_errors: [u64; TransactionErrorKind::RECOVERABLE.len()],
}

/// One member's state. Totals count from its start.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Status {
    /// Whether it is shutting down.
    pub stopping: bool,
    /// The topics whose work has stood still for 10 s or more, each with the cause.
    pub stalls: Vec<Stall>,
    /// How long the calls that ended took.
    pub latency: Latency,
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
    /// Parked records that someone else deleted from a retry topic.
    pub parked_lost: u64,
    /// Commits that failed.
    pub commit_failures: u64,
    /// Writes of dead letters, outputs and journal entries that failed.
    pub write_failures: u64,
    /// Transactions that were committed.
    pub transactions: u64,
    /// Errors of transactions that were recovered from, by kind. It is empty under at-least-once.
    pub transaction_errors: BTreeMap<String, u64>,
    /// The bytes that records and writes take of `memory`.
    pub memory_bytes: usize,
    /// Its topics' guards.
    pub guards: Vec<GuardStatus>,
    /// Its part in a share group.
    pub share: Option<ShareStatus>,
    /// The partitions that it owns. In a share group those are the retry topics', and after them come the source
    /// partitions that it holds records of.
    pub partitions: Vec<PartitionStatus>,
}

/// One topic's outage guard.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
#[non_exhaustive]
pub struct GuardStatus {
    /// The topic.
    pub topic: String,
    /// For how many milliseconds it has been open, if it is.
    pub outage_ms: Option<u64>,
    /// Whether `dead_letter.limit` has paused the topic.
    pub over_limit: bool,
    /// Whether an operator has paused all that this member has of the topic.
    pub paused: bool,
    /// What holds up the whole topic, in an outage or over the limit.
    pub problem: Option<String>,
    /// The most calls at a time now: less than `concurrency` while it recovers or is throttled, and 0 while it probes.
    pub concurrency: usize,
}

/// One owned partition's state.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PartitionStatus {
    /// The topic.
    pub topic: String,
    /// The partition.
    pub partition: i32,
    /// The offset last committed.
    pub committed: Option<i64>,
    /// Records in memory that are not finished.
    pub unfinished: usize,
    /// Records that could be called now, and wait for `concurrency` or `handler.rate`.
    pub ready: usize,
    /// Calls under way.
    pub running: usize,
    /// Records that wait in place for a retry.
    pub waiting: usize,
    /// Records in the retry topic, those behind an earlier one of their key included.
    pub parked: usize,
    /// Records held for an operator.
    pub held: usize,
    /// Retries that were due over 5 s ago, and haven't started.
    pub overdue: usize,
    /// How far behind it is; `None` in a share group, and for one of Spring's retry topics.
    pub lag: Option<Extent>,
    /// For how many milliseconds its oldest call has run.
    pub longest_call_ms: u64,
    /// Whether an operator has paused it.
    pub paused: bool,
    /// Whether it has stood still for 10 s or more.
    pub stalled: bool,
    /// What keeps the whole partition from moving, if anything does.
    pub problem: Option<String>,
    /// The oldest records that hold up their keys.
    pub delayed: Vec<Delayed>,
}

impl PartitionStatus {
    /// Adds another lease of the same partition.
    fn add(&mut self, other: Self) {
        self.unfinished += other.unfinished;
        self.ready += other.ready;
        self.running += other.running;
        self.waiting += other.waiting;
        self.held += other.held;
        self.overdue += other.overdue;
        self.longest_call_ms = self.longest_call_ms.max(other.longest_call_ms);
        self.stalled |= other.stalled;
        self.problem = self.problem.take().or(other.problem);
        self.delayed.extend(other.delayed);
        self.delayed.sort_by_key(|delayed| delayed.offset);
        self.delayed.truncate(DELAYED_LISTED);
    }
}

/// A record that holds up its key.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Delayed {
    /// Its offset.
    pub offset: i64,
    /// Its position in the source, unless only a share group's retry topic has that.
    pub position: Option<String>,
    /// The attempts that it has used.
    pub attempts: u32,
    /// What it waits for.
    pub reason: String,
    /// Its latest error, if this member saw one.
    pub error: Option<String>,
}

impl Delayed {
    /// One whose error isn't known.
    pub fn new(position: String, offset: i64, attempts: u32, reason: String) -> Self {
        Self { offset, position: Some(position), attempts, reason, error: None }
    }
}

impl Engine {
    /// A snapshot, at a cost that follows the number of unfinished records.
    pub fn status(&self) -> Status {
        let counters = &self.counters;
        let failing = self.writes.pending.iter().map(|(_, pending)| pending).filter(|pending| pending.error.is_some());
        let failing: BTreeMap<_, _> = failing.map(|pending| (pending.record, pending)).collect();
        let describe = |partition: &Partition| {
            let is_waiting = |(_, entry): &(u32, &Entry)| matches!(entry.phase, Phase::Waiting | Phase::Doubted);
            let waiting = partition.ledger.holes().filter(is_waiting).count();
            PartitionStatus {
                topic: partition.source.topic.to_string(),
                partition: partition.id.partition,
                committed: partition.committed,
                unfinished: partition.ledger.len() + partition.backlog.len(),
                ready: partition.ready.len(),
                running: partition.running,
                waiting: if partition.tier().is_some() { 0 } else { waiting },
                parked: match partition.role {
                    Role::Tier(_) => waiting + partition.backlog.len() + partition.unfetched(),
                    _ => partition.journal.parked(),
                },
                held: partition.held_records,
                overdue: partition.overdue(self.now),
                lag: self.extent(partition),
                longest_call_ms: partition.longest_call(self.now).as_millis() as u64,
                paused: partition.is_paused_by_order,
                stalled: partition.stalled_for(self.now).is_some(),
                problem: self.problem(partition),
                delayed: self.oldest_delayed(partition, |entry| {
                    failing.get(&CallId { ownership: partition.ownership, entry }).copied()
                }),
            }
        };
        let mut leased = BTreeMap::<_, PartitionStatus>::new();
        for lease in self.partitions.iter().filter(|partition| partition.lease().is_some()) {
            match leased.get_mut(&lease.id) {
                Some(status) => status.add(describe(lease)),
                None => _ = leased.insert(lease.id, describe(lease)),
            }
        }
        Status {
            share: self.share_status(),
            stopping: self.is_stopping(),
            stalls: (0..self.guards.len()).filter_map(|topic| self.stall(topic)).collect(),
            latency: self.watch.latency.clone(),
            calls: Verdict::ALL.map(|verdict| verdict.to_string()).into_iter().zip(counters.calls).collect(),
            handled: counters.handled,
            dead_letters: Reason::ALL.map(|reason| reason.to_string()).into_iter().zip(counters.dead_letters).collect(),
            skipped: counters.skipped,
            offsets_lost: counters.offsets_lost,
            parked_lost: counters.parked_lost,
            guards: self
                .plan
                .topics
                .iter()
                .zip(&self.guards)
                .map(|(topic, guard)| self.guard_status(&topic.name, guard))
                .collect(),
            commit_failures: counters.commit_failures,
            write_failures: counters.write_failures,
            transactions: counters.transactions,
            transaction_errors: TransactionErrorKind::RECOVERABLE
                .map(|kind| kind.to_string())
                .into_iter()
                .zip(counters.transaction_errors)
                .filter(|_| self.transactions.is_some())
                .collect(),
            memory_bytes: self.memory.records
                + self.memory.kept
                + self.memory.failures
                + self.memory.writes
                + self.memory.loaded
                + self.memory.slots
                + self.shares.as_ref().map_or(0, |shares| shares.outbox.cost),
            partitions: self.partitions.assigned().map(describe).chain(leased.into_values()).collect(),
        }
    }

    /// Whether nothing more will happen without new records: all have ended, are held, or are behind one that is.
    pub fn is_at_rest(&self) -> bool {
        if self.transactions.as_ref().is_some_and(|transactions| transactions.has_uncommitted())
            || self.shares.as_ref().is_some_and(|shares| shares.is_settling())
        {
            return false;
        }
        self.partitions.iter().all(|partition| {
            let Partition { ledger, journal, .. } = partition;
            let has_more = !partition.backlog.is_empty() || partition.pause.is_some() || !partition.is_confirmed;
            let is_moving = ledger.all().any(|(_, entry)| !matches!(entry.phase, Phase::Queued | Phase::Held))
                || journal.away().any(|slot| slot.due != Time::MAX)
                || !journal.arrivals.is_empty();
            let has_work = is_moving || !partition.ready.is_empty() || journal.is_behind();
            self.guards[partition.topic].is_tripped || !(has_work || (has_more && partition.held_records == 0))
        })
    }

    fn guard_status(&self, topic: &str, guard: &Guard) -> GuardStatus {
        let since = if let State::Open { since } = guard.state { Some(since) } else { None };
        let is_shut = guard.is_probing() || guard.is_tripped;
        GuardStatus {
            topic: topic.to_owned(),
            outage_ms: since.map(|since| self.now.since(since).as_millis() as u64),
            over_limit: guard.is_tripped,
            paused: guard.is_paused_by_order,
            problem: self.topic_problem(guard),
            concurrency: if is_shut { 0 } else { guard.allowed.min(self.plan.settings.concurrency) },
        }
    }
}
