//! Dead letters and outputs. A record ends only once its writes are confirmed; a failed one is sent again.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;

use super::entry::Phase;
use super::{
    Action, CallId, DeadLettered, Engine, Notice, Ownership, PartitionId, Timer, Write, WriteError, WriteErrorKind,
    WriteId, WriteKind, memory,
};
use crate::dead_letter::{Account, SPRING_MARK};
use crate::record::{Headers, Source};
use crate::time::Time;
use crate::verdict::{Output, Reason};

const REWRITE_INITIAL: Duration = Duration::from_millis(250);
const REWRITE_MAX: Duration = Duration::from_secs(8);

/// When a topic is unwritable every write fails alike, so failures are reported no more often than this.
pub(super) const REPORT_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Writes {
    pub pending: Slab<Pending>,
    pub report_at: Time,
    create_at: Time,
    /// By topic, as they were at the start.
    pub partition_counts: BTreeMap<Arc<str>, usize>,
}

impl Writes {
    /// Spring keeps a record's partition, if the topic has one of that number.
    pub fn same_partition(&self, topic: &str, number: i32) -> Option<i32> {
        Some(number).filter(|_| self.partition_counts.get(topic).is_some_and(|&count| (number as usize) < count))
    }
}

pub(super) struct Pending {
    pub record: CallId,
    pub write: Write,
    pub stage: Stage,
    /// How many writes its record has.
    pub count: u32,
    /// Where the first of those is in its transaction.
    pub place: u32,
    pub error: Option<String>,
    pub retry_at: Time,
    /// When it first failed, or first waited for a topic that fails.
    pub failing_since: Option<Time>,
    /// Whether it was in a batch that was refused for some record, so that it is sent with no other record's.
    pub is_suspect: bool,
    failures: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Queued,
    /// It waits out an error, so no hand-over waits for it.
    Failing,
    Sent,
    /// It is in the open transaction, and others of its record aren't yet.
    Stored,
    /// Its record has ended, and no transaction has committed it yet.
    Kept,
    /// It is kept, and on its way again.
    Resent,
}

impl Pending {
    pub fn back_off(&mut self, error: &str, now: Time, draw: f64) {
        (self.error, self.retry_at) = (Some(error.to_owned()), now + rewrite_delay(self.failures, draw));
        self.failures += 1;
    }
}

/// The wait before something is written again. `draw`, from 0 to 1, is its jitter.
pub(super) fn rewrite_delay(failures: u32, draw: f64) -> Duration {
    REWRITE_INITIAL.saturating_mul(2_u32.saturating_pow(failures)).min(REWRITE_MAX).mul_f64(1.0 - draw / 2.0)
}

impl Write {
    /// The Kafka client holds a second copy, with an allocation for each header, and a third in its batch.
    fn cost(&self) -> usize {
        3 * memory::cost(&self.payload) + 6 * self.added.size()
    }

    /// What it takes once the Kafka client has let go of it.
    fn kept_cost(&self) -> usize {
        memory::cost(&self.payload) + 3 * self.added.size()
    }
}

impl Engine {
    /// The write that an [`Action::Write`] names.
    pub fn write(&self, id: WriteId) -> &Write {
        &self.writes.pending[id.0].write
    }

    /// The partition that a write's record was read from, while it is owned.
    pub fn partition_of_write(&self, id: WriteId) -> Option<PartitionId> {
        self.partition_of(self.writes.pending[id.0].record.ownership)
    }

    pub(super) fn emit(&mut self, record: CallId, outputs: &[Output]) {
        let partition = self.partitions.expect(record.ownership);
        let source = partition.origin(record.entry);
        let write = |output: &Output| Write {
            source,
            kind: WriteKind::Output,
            topic: output.topic.clone(),
            partition: None,
            payload: output.payload(),
            added: Headers::default(),
        };
        self.start_writes(record, outputs.iter().map(write));
    }

    pub(super) fn write_dead_letter(&mut self, record: CallId, reason: Reason, rule: Option<usize>) {
        let partition = self.partitions.expect(record.ownership);
        let entry = &partition.ledger[record.entry];
        let trouble = entry.trouble.as_ref().expect("only a record that has failed is dead-lettered");
        let incident = partition.incident(record.entry, trouble.last_attempt());
        let account = Account {
            delivery: &incident.delivery,
            group: &self.plan.settings.group,
            reason,
            failure: &incident.failure,
            first_error: &trouble.failures.as_ref().map_or(&incident.failure, |(first, _)| first).error,
            first_failure: trouble.history.first_failure,
        };
        let (added, source, plan) =
            (account.headers(), partition.origin(record.entry), &self.plan.topics[partition.topic]);
        let (topic, payload) =
            (plan.policy.ladder(rule).dead_letter_topic.clone(), incident.delivery.record.payload.clone());
        let mut write = Write { kind: WriteKind::DeadLetter, source, topic, partition: None, payload, added };
        if plan.is_tiered || plan.has_recoverer_headers {
            write.payload = self.with_springs_headers(record, &incident.delivery, &incident.failure);
            write.partition = self.writes.same_partition(&write.topic, incident.delivery.source.partition);
            write.added.push(SPRING_MARK.as_bytes(), Some(b"true"));
        }
        self.start_writes(record, [write].into_iter());
    }

    pub(super) fn start_writes(&mut self, record: CallId, writes: impl ExactSizeIterator<Item = Write>) {
        let count = writes.len() as u32;
        self.partitions.expect(record.ownership).enter(record.entry, Phase::Writing(count), self.now);
        for write in writes {
            let (stage, retry_at) = (Stage::Queued, Time::EPOCH);
            let pending = Pending {
                record,
                write,
                stage,
                count,
                place: 0,
                error: None,
                retry_at,
                failing_since: None,
                is_suspect: false,
                failures: 0,
            };
            let id = WriteId(self.writes.pending.insert(pending));
            self.account(id, |total, cost| *total += cost);
            match &mut self.transactions {
                Some(transactions) => transactions.queue(id),
                None => self.send_write(id),
            }
        }
    }

    #[inline]
    fn account(&mut self, id: WriteId, book: impl Fn(&mut usize, usize)) {
        let Pending { record, write, stage, .. } = &self.writes.pending[id.0];
        if matches!(stage, Stage::Sent | Stage::Resent) {
            book(&mut self.memory.writes_in_flight, write.cost());
        }
        if matches!(stage, Stage::Stored | Stage::Kept | Stage::Resent) {
            return book(&mut self.memory.kept, write.kept_cost());
        }
        book(&mut self.memory.writes, write.cost());
        if let Some(partition) = self.partitions.owned(record.ownership) {
            book(&mut partition.write_cost, write.cost());
            book(&mut partition.failing_write_cost, if *stage == Stage::Failing { write.cost() } else { 0 });
        }
    }

    #[inline]
    pub(super) fn set_stage(&mut self, id: WriteId, stage: Stage) {
        self.account(id, |total, cost| *total -= cost);
        let pending = &mut self.writes.pending[id.0];
        pending.stage = stage;
        match stage {
            Stage::Failing => _ = pending.failing_since.get_or_insert(self.now),
            Stage::Stored | Stage::Kept => pending.failing_since = None,
            _ => {}
        }
        self.account(id, |total, cost| *total += cost);
    }

    pub(super) fn send_write(&mut self, id: WriteId) {
        if self.partitions.writable(self.writes.pending[id.0].record.ownership).is_none() {
            return drop(self.forget_write(id));
        }
        self.set_stage(id, Stage::Sent);
        self.actions.push_back(Action::Write(id));
    }

    pub(super) fn forget_write(&mut self, id: WriteId) -> Write {
        self.account(id, |total, cost| *total -= cost);
        self.writes.pending.remove(id.0).write
    }

    /// Has these writes forgotten at their next step, as their records have gone elsewhere.
    pub(super) fn orphan_writes(&mut self, ids: impl IntoIterator<Item = WriteId>) {
        for id in ids {
            self.account(id, |total, cost| *total -= cost);
            self.writes.pending[id.0].record.ownership = Ownership::NONE;
            self.account(id, |total, cost| *total += cost);
        }
    }

    /// Takes the one result that each [`Action::Write`] has.
    pub fn handle_write_ended(&mut self, id: WriteId, result: Result<(), WriteError>) {
        if self.transactions.is_some() {
            return self.end_write_in_transaction(id, result);
        }
        let pending = &mut self.writes.pending[id.0];
        match (self.partitions.owned(pending.record.ownership), result) {
            (None, _) => drop(self.forget_write(id)),
            (Some(_), Ok(())) => {
                self.count_write(id);
                self.forget_write(id);
            }
            (Some(partition), Err(error)) => {
                partition.schedule(&mut self.runnable);
                partition.stir();
                pending.back_off(&error.text, self.now, self.rng.f64());
                self.timers.push(Reverse((pending.retry_at, Timer::Rewrite(id))));
                self.set_stage(id, Stage::Failing);
                self.report_failed_write(id, error);
            }
        }
    }

    /// A write is stored. Returns whether it was its record's last, which ends the record.
    pub(super) fn count_write(&mut self, id: WriteId) -> bool {
        let record = self.writes.pending[id.0].record;
        let partition = self.partitions.expect(record.ownership);
        let entry = &mut partition.ledger[record.entry];
        if let Phase::Writing(left @ 2..) = entry.phase {
            entry.phase = Phase::Writing(left - 1);
            partition.schedule(&mut self.runnable);
            return false;
        }
        if matches!(self.writes.pending[id.0].write.kind, WriteKind::Hop | WriteKind::Request) {
            self.finish(record);
            return true;
        }
        let Some(((reason, _), attempts)) =
            entry.trouble.as_ref().and_then(|it| Some((it.given_up?, it.last_attempt())))
        else {
            self.finish_handled(record);
            return true;
        };
        let letter = DeadLettered {
            incident: partition.incident(record.entry, attempts),
            reason,
            topic: self.write(id).topic.clone(),
        };
        self.finish(record);
        match &mut self.transactions {
            Some(transactions) => transactions.dead_letters.push((record.ownership, letter)),
            None => self.announce_dead_letter(letter),
        }
        true
    }

    pub(super) fn announce_dead_letter(&mut self, letter: DeadLettered) {
        self.counters.dead_letters[letter.reason as usize] += 1;
        self.notify(Notice::DeadLettered(letter));
    }

    /// A topic or a partition that we write to may be missing.
    pub(super) fn ask_for_topics(&mut self) {
        if self.plan.settings.create_topics && self.now >= self.writes.create_at {
            self.writes.create_at = self.now + REPORT_INTERVAL;
            self.actions.push_back(Action::CreateTopics);
        }
    }

    pub(super) fn report_failed_write(&mut self, id: WriteId, error: WriteError) {
        self.counters.write_failures += 1;
        let write = &mut self.writes.pending[id.0].write;
        // The topic may have come back with fewer partitions.
        if error.kind == WriteErrorKind::Missing && write.kind != WriteKind::Request {
            write.partition = None;
            self.writes.partition_counts.remove(&write.topic);
        }
        let Pending { record, write: Write { kind, source: (id, offset), ref topic, .. }, .. } =
            self.writes.pending[id.0];
        let (topic, source) = (topic.clone(), self.partitions.expect(record.ownership).source.clone());
        let source = match &mut self.shares {
            Some(shares) => shares.source(&self.plan, id),
            None if id.topic < self.plan.topics.len() && *source.topic != *self.plan.topics[id.topic].name => {
                Arc::new(Source::new("", self.plan.topics[id.topic].name.clone(), 0, id.partition))
            }
            None => source,
        };
        // A transactional producer lets the broker create no topic, since it also writes dead letters.
        if error.kind == WriteErrorKind::Missing && (kind != WriteKind::Output || self.transactions.is_some()) {
            self.ask_for_topics();
        }
        if self.now >= self.writes.report_at {
            self.writes.report_at = self.now + REPORT_INTERVAL;
            self.notify(Notice::WriteFailed(source, offset, topic, error.text));
        }
    }
}
