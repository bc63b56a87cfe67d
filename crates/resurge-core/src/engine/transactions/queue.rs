//! Writes on their way into a transaction, and back out of one that has failed.
//!
//! One failed write aborts all the others. So writes for a topic that fails are held, and tried only now and then.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{Transactions, transactions};
use crate::engine::entry::Phase;
use crate::engine::journal::Journal;
use crate::engine::writes::{Pending, Stage, rewrite_delay};
use crate::engine::{Action, CallId, Engine, WriteError, WriteErrorKind, WriteId, WriteKind};
use crate::time::Time;
use crate::verdict::{Failure, Verdict};

/// A topic that writes have failed for.
#[derive(Default)]
pub(super) struct Failing {
    error: String,
    failures: u32,
    retry_at: Time,
    /// Whether this transaction writes to it.
    pub is_tried: bool,
}

impl Transactions {
    pub fn queue(&mut self, id: WriteId) {
        self.queued.push_back(id);
    }

    /// Whether this transaction may risk writing to a topic, which it is then taken to do.
    pub(super) fn may_try(&mut self, topic: &Arc<str>, now: Time) -> bool {
        let may_try = !self.is_recovering && self.failing.get(topic).is_none_or(|it| it.retry_at <= now);
        self.failing.get_mut(topic).into_iter().for_each(|failing| failing.is_tried |= may_try);
        may_try
    }

    /// `draw`, from 0 to 1, is the jitter of its wait.
    fn blame_topic(&mut self, topic: &Arc<str>, error: &str, now: Time, draw: f64) {
        let failing = self.failing.entry(topic.clone()).or_default();
        if failing.retry_at <= now {
            (failing.error, failing.retry_at) = (error.to_owned(), now + rewrite_delay(failing.failures, draw));
            failing.failures += 1;
        }
    }

    /// An append to this journal has failed, through a fault of the retry topic's.
    pub fn blame_journal(&mut self, journal: &Journal, error: &WriteError, now: Time, draw: f64) {
        journal.plan.iter().for_each(|plan| self.blame_topic(&plan.topic, &error.text, now, draw));
        self.failed_append = Some(error.clone());
        self.has_failed_to_keep |= journal.is_owed;
    }
}

impl Engine {
    pub(super) fn send_kept(&mut self) {
        // All at once, the Kafka client's copies of them would not fit the budget.
        while !self.memory.writes_lag()
            && let Some(id) = transactions!(self).unsent_kept.pop_front()
        {
            self.send_in_transaction(id, Stage::Resent);
        }
    }

    pub(super) fn send_queued(&mut self) {
        let transactions = transactions!(self);
        if transactions.is_recovering {
            return;
        }
        if std::mem::take(&mut transactions.should_review_held) {
            transactions.held.drain(..).rev().for_each(|id| transactions.queued.push_front(id));
        }
        while let Some(&first) = transactions!(self).queued.front() {
            let Pending { record, count, .. } = self.writes.pending[first.0];
            let Transactions { queued, in_flight, has_sent_suspect, .. } = transactions!(self);
            let is_suspect = queued.iter().take(count as usize).any(|id| self.writes.pending[id.0].is_suspect);
            if *in_flight > 0 && (is_suspect || *has_sent_suspect) {
                return;
            }
            *has_sent_suspect = is_suspect;
            let (obstacle, place) = (self.obstacle(first), transactions!(self).sent.len());
            for _ in 0..count {
                let id = transactions!(self).queued.pop_front().expect("a record's writes lie together");
                match &obstacle {
                    _ if self.partitions.writable(record.ownership).is_none() => drop(self.forget_write(id)),
                    Some(error) => {
                        self.writes.pending[id.0].error.clone_from(error);
                        self.set_stage(id, if error.is_some() { Stage::Failing } else { Stage::Queued });
                        transactions!(self).held.push(id);
                    }
                    None => {
                        self.writes.pending[id.0].place = place as u32;
                        self.send_in_transaction(id, Stage::Sent);
                    }
                }
            }
        }
    }

    /// Whether the record whose writes head the queue must wait, and the error if one is the cause.
    fn obstacle(&mut self, first: WriteId) -> Option<Option<String>> {
        let (Pending { record, count, .. }, transactions) = (&self.writes.pending[first.0], transactions!(self));
        let partition = self.partitions.writable(record.ownership)?;
        if transactions.denial.is_some() {
            return Some(transactions.denial.clone());
        }
        if partition.may_need_done(record.entry) && !partition.journal.is_ready_to_seal() {
            partition.journal.holds_writes = true;
            return Some(partition.journal.error.clone());
        }
        for id in transactions.queued.iter().take(*count as usize) {
            let Pending { write, retry_at, error, .. } = &self.writes.pending[id.0];
            match transactions.failing.get(&write.topic) {
                _ if *retry_at > self.now => return Some(error.clone()),
                Some(failing) if failing.retry_at > self.now => return Some(Some(failing.error.clone())),
                _ => {}
            }
        }
        partition.journal.is_owed |= partition.may_need_done(record.entry);
        None
    }

    fn send_in_transaction(&mut self, id: WriteId, stage: Stage) {
        let (Pending { record, write, error, .. }, transactions) =
            (&mut self.writes.pending[id.0], transactions!(self));
        let Some(partition) = self.partitions.writable(record.ownership) else { return drop(self.forget_write(id)) };
        (partition.is_dirty, partition.is_in_transaction, *error) = (true, true, None);
        transactions.failing.get_mut(&write.topic).into_iter().for_each(|failing| failing.is_tried = true);
        transactions.opened_at.get_or_insert(self.now);
        transactions.sent.push(id);
        transactions.in_flight += 1;
        self.set_stage(id, stage);
        self.actions.push_back(Action::Write(id));
    }

    pub(in crate::engine) fn end_write_in_transaction(&mut self, id: WriteId, result: Result<(), WriteError>) {
        let is_awaited = |pending: &&Pending| matches!(pending.stage, Stage::Sent | Stage::Resent);
        // A producer that is about to be replaced may still report.
        let Some(&Pending { record, stage, place, count, .. }) = self.writes.pending.get(id.0).filter(is_awaited)
        else {
            return;
        };
        let transactions = transactions!(self);
        transactions.in_flight -= 1;
        if let Err(error) = result {
            transactions.spoil();
            return transactions.failed_writes.push((id, error));
        }
        self.set_stage(id, if stage == Stage::Sent { Stage::Stored } else { Stage::Kept });
        if stage == Stage::Sent && self.partitions.writable(record.ownership).is_some() && self.count_write(id) {
            for place in place..place + count {
                self.writes.pending[transactions!(self).sent[place as usize].0].stage = Stage::Kept;
            }
        }
    }

    /// The transaction has not committed, and never will. Returns whether the producer needs smaller batches.
    pub(super) fn take_writes_back(&mut self) -> bool {
        let batch_bytes = transactions!(self).batch_bytes;
        let rejected = self.blame_writes();
        let transactions = transactions!(self);
        transactions.failing.values_mut().for_each(|failing| failing.is_tried = false);
        transactions.dead_letters.retain(|(ownership, _)| self.partitions.writable(*ownership).is_some());
        transactions.in_flight = 0;
        for id in std::mem::take(&mut transactions.sent).into_iter().rev() {
            let Pending { record, stage, count, .. } = self.writes.pending[id.0];
            match self.partitions.writable(record.ownership) {
                None => drop(self.forget_write(id)),
                Some(_) if matches!(stage, Stage::Kept | Stage::Resent) => {
                    self.set_stage(id, Stage::Kept);
                    transactions!(self).unsent_kept.push_front(id);
                }
                Some(_) if rejected.contains_key(&record) => drop(self.forget_write(id)),
                Some(partition) => {
                    partition.ledger[record.entry].phase = Phase::Writing(count);
                    self.set_stage(id, Stage::Queued);
                    transactions!(self).queued.push_front(id);
                }
            }
        }
        rejected.into_iter().for_each(|(record, failure)| self.fail(record, failure, false));
        transactions!(self).batch_bytes < batch_bytes
    }

    /// Puts each failure down to its record, its batch or its topic, and gives the records whose outputs are at fault.
    fn blame_writes(&mut self) -> BTreeMap<CallId, Failure> {
        let Transactions { failed_writes, batch_bytes, .. } = transactions!(self);
        let (failed, batch_bytes, mut rejected) = (std::mem::take(failed_writes), *batch_bytes, BTreeMap::new());
        let too_large = failed.iter().filter(|(_, error)| error.kind == WriteErrorKind::TooLarge);
        let too_large_bytes: usize = too_large.map(|(id, _)| self.write(*id).size()).sum();
        let invalid = failed.iter().filter(|(_, error)| error.kind == WriteErrorKind::Invalid);
        let invalid_records: BTreeSet<_> = invalid.map(|(id, _)| self.writes.pending[id.0].record).collect();
        for (id, error) in failed.into_iter().filter(|(_, error)| error.kind != WriteErrorKind::Aborted) {
            let (pending, transactions) = (&mut self.writes.pending[id.0], transactions!(self));
            let (size, is_kept) = (pending.write.size(), pending.stage == Stage::Resent);
            match error.kind {
                _ if self.partitions.writable(pending.record.ownership).is_none() => continue,
                // The broker judges a batch as a whole, and this one may have had others.
                WriteErrorKind::TooLarge if size <= batch_bytes && size < too_large_bytes => {
                    transactions.batch_bytes = batch_bytes.min(too_large_bytes) / 2;
                    continue;
                }
                WriteErrorKind::Invalid if invalid_records.len() > 1 && !is_kept => {
                    pending.is_suspect = true;
                    continue;
                }
                WriteErrorKind::TooLarge | WriteErrorKind::Invalid if !is_kept => match pending.write.kind {
                    WriteKind::Output => {
                        let message =
                            format!("{} refuses an output of {size} bytes: {}", pending.write.topic, error.text);
                        let failure = Failure::new("OutputRejected", message).verdict(Verdict::Invalid);
                        rejected.insert(pending.record, failure);
                        continue;
                    }
                    _ => pending.back_off(&error.text, self.now, self.rng.f64()),
                },
                _ => transactions.blame_topic(&pending.write.topic, &error.text, self.now, self.rng.f64()),
            }
            transactions.has_failed_to_keep |= is_kept;
            self.report_failed_write(id, error);
        }
        rejected
    }
}
