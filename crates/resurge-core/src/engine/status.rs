//! What the engine is doing, and what it is stuck on.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::entry::{Entry, Phase};
use super::guard::{Guard, State};
use super::partition::{Partition, Role};
use super::writes::Pending;
use super::{CallId, Engine, Extent, Latency, ShareStatus, Stall, TransactionErrorKind};
use crate::progress::Standing;
use crate::spring::Hop;
use crate::time::{Human, Time};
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

    /// The outage or the limit that holds up a guard's whole topic.
    pub(super) fn topic_problem(&self, guard: &Guard) -> Option<String> {
        if guard.is_tripped {
            return Some("`dead_letter.limit` is reached, so the topic is paused until `resurge resume`".to_owned());
        }
        let (State::Open { since }, Some(failure)) = (guard.state, &guard.latest_failure) else { return None };
        let (lasted, probe) = (Human(self.now.since(since)), Human(self.plan.settings.outage.probe));
        let doubt = match guard.has_no_fresh_probe() {
            true => "; no other record can be tried, so if these are just bad, `resurge resume` or set `outage.limit`",
            false => "",
        };
        Some(format!(
            "every call has failed for {lasted}, so this is an outage, probed every {probe}: {failure}{doubt}"
        ))
    }

    pub(super) fn transaction_problem(&self) -> Option<String> {
        let error = self.transactions.as_ref()?.error.as_ref()?;
        Some(format!("transactions fail ({}): {}", error.kind, error.text))
    }

    fn guard_problem(&self, partition: &Partition) -> Option<String> {
        let guard = &self.guards[partition.topic];
        let failure = guard.latest_failure.as_ref().map(ToString::to_string).unwrap_or_default();
        Some(match guard.state {
            _ if let Some(problem) = self.topic_problem(guard) => problem,
            State::Checking => format!("many keys have failed, and other records are tried for an outage: {failure}"),
            _ if self.isolation.excludes_others() => "a record that may kill the handler runs alone".to_owned(),
            _ if guard.blocked.contains(&partition.ownership) => {
                format!("{} calls at a time are allowed, after an outage or under throttling", guard.allowed)
            }
            _ => return None,
        })
    }

    pub(super) fn problem(&self, partition: &Partition) -> Option<String> {
        let next = partition.next_due(self.now).map(|record| record.offset);
        let journal = partition.journal.plan.as_ref().map_or("", |plan| &plan.topic);
        let has_work = next.is_some() || !partition.ready.is_empty() || !partition.journal.dormant.is_empty();
        let last_call = self.plan.settings.concurrency - 1;
        Some(if let Some(error) = &partition.fetch_error {
            format!("fetching at offset {} fails: {error}", partition.next_offset.unwrap_or(0))
        } else if let Some(error) = &partition.commit_error {
            format!("commits fail: {error}")
        } else if let Some(problem) = self.transaction_problem() {
            problem
        } else if partition.leaving.is_some() {
            "it is being handed over".to_owned()
        } else if let Some(error) = &partition.journal.error {
            format!("writing to {journal} fails: {error}")
        } else if let Some(error) = partition.journal.read_error() {
            format!("reading {journal} fails: {error}")
        } else if !partition.journal.is_restored() {
            format!("calls start once {journal} has been read")
        } else if !partition.is_confirmed {
            "calls start once a commit shows that this member owns it".to_owned()
        } else if partition.is_paused_by_order {
            "an operator has paused it".to_owned()
        } else if self.holds_calls() {
            "calls wait until the records that were delivered again are parked".to_owned()
        } else if let Some(problem) = self.guard_problem(partition) {
            problem
        } else if self.plan.settings.drain && matches!(partition.role, Role::Source) && partition.has_caught_up() {
            "it is draining, and takes no new records".to_owned()
        } else if next.is_some_and(|offset| !partition.map_has_room(offset)) {
            "its progress map is full, so new records wait for unfinished ones".to_owned()
        } else if next.is_some() && self.memory.extras_are_full(partition.write_cost + partition.failure_cost) {
            "its unconfirmed writes and its failures fill its part of `memory`".to_owned()
        } else if self.memory.writes_lag() {
            "unconfirmed writes fill their part of `memory`, so no records are fetched".to_owned()
        } else if self.limiters.iter().any(|limiter| limiter.blocks(partition.ownership)) {
            "its calls wait for `handler.rate`".to_owned()
        } else if has_work
            && partition.running == 0
            && self.running + self.isolation.waiting() >= self.plan.settings.concurrency
        {
            "other partitions' calls take up all of `concurrency`".to_owned()
        } else if self.isolation.holds(partition.ownership)
            || (has_work && (self.running..self.running + self.isolation.waiting()).contains(&last_call))
        {
            "after a crash, each call waits until it is named in Kafka".to_owned()
        } else if partition.journal.is_slow(self.now.minus(SLOW)) {
            format!("what it has written to {journal} is yet to be confirmed")
        } else if partition.journal.away().take(DELAYED_LISTED).any(|slot| slot.due < self.now) {
            format!("records that are due are being read back from {journal}, as `memory` has room")
        } else if partition.pause.is_some_and(|pause| pause.refused == 0) {
            "it is about to be read again from its start".to_owned()
        } else if partition.pause.is_some() && (next.is_some() || partition.backlog.is_empty()) {
            "`memory` has no room for its next record, so fetching is paused".to_owned()
        } else {
            return None;
        })
    }

    fn oldest_delayed<'a>(&self, partition: &Partition, failing: impl Fn(u32) -> Option<&'a Pending>) -> Vec<Delayed> {
        let is_notable = |(_, entry): &(u32, &Entry)| entry.phase != Phase::Queued;
        let mut entries: Vec<_> = partition.ledger.all().filter(is_notable).collect();
        entries.sort_unstable_by_key(|(_, entry)| entry.record.offset);
        let loaded = entries.into_iter().filter_map(|(index, _)| self.delayed(partition, index, failing(index)));
        let away = partition.journal.away().map(|slot| {
            let reason = match slot.due {
                Time::MAX => "it is parked, and give_up is hold".to_owned(),
                due if due > self.now => {
                    format!("it is parked, and its retry is due in {}", Human(due.since(self.now)))
                }
                _ => "it is due, and is being read back from the retry topic".to_owned(),
            };
            let position =
                matches!(partition.role, Role::Source).then(|| format!("{}@{}", partition.source, slot.offset));
            Delayed { offset: slot.offset, position, attempts: slot.attempts.into(), reason, error: None }
        });
        let hop =
            partition.backlog.iter().zip(partition.backlog_dues(self.now)).next().filter(|(_, due)| *due > self.now);
        let hop = hop.map(|(record, due)| {
            let reason = format!("its retry is due in {}", Human(due.since(self.now)));
            Delayed::new(
                format!("{}@{}", partition.source, record.offset),
                record.offset,
                Hop(record).attempts(),
                reason,
            )
        });
        let mut delayed: Vec<_> = loaded.take(DELAYED_LISTED).chain(away.take(DELAYED_LISTED)).chain(hop).collect();
        delayed.sort_by_key(|delayed| delayed.offset);
        delayed.dedup_by_key(|delayed| delayed.offset);
        delayed.truncate(DELAYED_LISTED);
        delayed
    }

    fn delayed(&self, partition: &Partition, index: u32, failing: Option<&Pending>) -> Option<Delayed> {
        let (entry, is_parked) = (&partition.ledger[index], !partition.ledger.is_hole(index));
        let is_over_limit = self.guards[partition.topic].is_tripped;
        let elapsed = self.now.since(entry.since);
        let is_notable = elapsed >= SLOW || entry.trouble.is_some();
        let reason = match (entry.phase, entry.standing(), failing) {
            (_, _, Some(Pending { write, error: Some(error), .. })) => {
                format!("writing to {} fails: {error}", write.topic)
            }
            (Phase::Waiting, Some(Standing::Due(due)), _) if partition.is_stand_in(entry.record.offset) => {
                format!(
                    "a member still has its call, and it is called here in {} if that one has died",
                    Human(due.since(self.now))
                )
            }
            (Phase::Waiting, Some(Standing::Due(due)), _) => {
                let parked = match partition.tier() {
                    Some(_) => &format!("it is in {}, and ", partition.source.topic),
                    None if is_parked => "it is parked, and ",
                    None => "",
                };
                let killer = match entry.trouble.as_ref().is_some_and(|it| it.history.suspicion.has_died_alone) {
                    true => "; it has killed the handler, and is given up only once another record has succeeded",
                    false => "",
                };
                format!("{parked}its retry is due in {}{killer}", Human(due.since(self.now)))
            }
            (Phase::Held, ..) if is_over_limit => "its dead letter would exceed `dead_letter.limit`".to_owned(),
            (Phase::Held, Some(Standing::GivenUp { reason, .. }), _) => {
                format!("its reason is {reason}, and give_up is hold")
            }
            (Phase::Held, ..) => "it stopped the consumer".to_owned(),
            (Phase::Doubted, ..) => "it is at its cap, and is given up unless other calls show an outage".to_owned(),
            (Phase::Isolating, ..) => "after a crash, its call waits until it is named in Kafka".to_owned(),
            (Phase::Ended, ..) => "it has ended, and its commit waits for the retry topic".to_owned(),
            (Phase::Running, ..) if is_notable => {
                format!("its call has run for {}", Human(elapsed))
            }
            (Phase::Writing(_), ..) if is_notable => format!("its write is unconfirmed after {}", Human(elapsed)),
            _ => return None,
        };
        let failures = entry.trouble.as_ref().and_then(|trouble| trouble.failures.as_ref());
        let error = failures.map(|(_, latest)| latest.to_string());
        let position = Some(partition.delivery(index, 0).to_string());
        Some(Delayed { offset: entry.record.offset, position, attempts: entry.attempts(), reason, error })
    }
}
