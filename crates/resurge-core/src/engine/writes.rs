//! Dead letters and outputs. A record ends only once its writes are confirmed; a failed one is sent again.

use std::cmp::Reverse;
use std::time::Duration;

use slab::Slab;

use super::entry::Phase;
use super::partition::Leaving;
use super::{
    Action, CallId, DeadLettered, Engine, Notice, Timer, Write, WriteError, WriteErrorKind, WriteId, WriteKind, memory,
};
use crate::dead_letter::Account;
use crate::record::Headers;
use crate::time::Time;
use crate::verdict::{Output, Reason};

const REWRITE_INITIAL: Duration = Duration::from_millis(250);
const REWRITE_MAX: Duration = Duration::from_secs(8);

/// When a topic is unwritable every write fails alike, so failures are reported no more often than this.
const REPORT_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Writes {
    pub pending: Slab<Pending>,
    report_at: Time,
    create_at: Time,
}

pub(super) struct Pending {
    pub record: CallId,
    pub write: Write,
    pub error: Option<String>,
    failures: u32,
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
}

impl Engine {
    /// The write that an [`Action::Write`] names.
    pub fn write(&self, id: WriteId) -> &Write {
        &self.writes.pending[id.0].write
    }

    pub(super) fn emit(&mut self, record: CallId, outputs: &[Output]) {
        let partition = self.partitions.expect(record.ownership);
        let source = (partition.id, partition.ledger[record.entry].record.offset);
        let write = |output: &Output| Write {
            source,
            kind: WriteKind::Output,
            topic: output.topic.clone(),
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
        let (added, source) = (account.headers(), (partition.id, entry.record.offset));
        let topic = self.plan.topics[partition.id.topic].policy.ladder(rule).dead_letter_topic.clone();
        let write =
            Write { kind: WriteKind::DeadLetter, source, topic, payload: incident.delivery.record.payload, added };
        self.start_writes(record, [write].into_iter());
    }

    fn start_writes(&mut self, record: CallId, writes: impl ExactSizeIterator<Item = Write>) {
        let phase = Phase::Writing(writes.len() as u32);
        for write in writes {
            let partition = self.partitions.expect(record.ownership);
            partition.enter(record.entry, phase, self.now);
            partition.write_cost += write.cost();
            self.memory.writes += write.cost();
            let id = WriteId(self.writes.pending.insert(Pending { record, write, error: None, failures: 0 }));
            self.send_write(id);
        }
    }

    pub(super) fn send_write(&mut self, id: WriteId) {
        let ownership = self.writes.pending[id.0].record.ownership;
        match self.partitions.owned(ownership).filter(|partition| partition.leaving != Some(Leaving::Lost)) {
            Some(partition) => {
                partition.writes_in_flight += 1;
                self.memory.writes_in_flight += self.writes.pending[id.0].write.cost();
                self.actions.push_back(Action::Write(id));
            }
            None => drop(self.forget_write(id)),
        }
    }

    fn forget_write(&mut self, id: WriteId) -> Write {
        let Pending { write, record, .. } = self.writes.pending.remove(id.0);
        self.memory.writes -= write.cost();
        if let Some(partition) = self.partitions.owned(record.ownership) {
            partition.write_cost -= write.cost();
        }
        write
    }

    /// Takes the one result that each [`Action::Write`] has.
    pub fn handle_write_ended(&mut self, id: WriteId, result: Result<(), WriteError>) {
        let Pending { record, ref write, .. } = self.writes.pending[id.0];
        self.memory.writes_in_flight -= write.cost();
        let Some(partition) = self.partitions.owned(record.ownership) else { return drop(self.forget_write(id)) };
        partition.writes_in_flight -= 1;
        partition.schedule(&mut self.runnable);
        match result {
            Ok(()) => self.confirm_write(id, record),
            Err(error) => self.rewrite_later(id, record, error),
        }
    }

    fn confirm_write(&mut self, id: WriteId, record: CallId) {
        let write = self.forget_write(id);
        let partition = self.partitions.expect(record.ownership);
        let entry = &mut partition.ledger[record.entry];
        if let Phase::Writing(left @ 2..) = entry.phase {
            entry.phase = Phase::Writing(left - 1);
            return;
        }
        let Some(((reason, _), attempts)) =
            entry.trouble.as_ref().and_then(|it| Some((it.given_up?, it.last_attempt())))
        else {
            return self.finish_handled(record);
        };
        let incident = partition.incident(record.entry, attempts);
        self.counters.dead_letters[reason as usize] += 1;
        self.finish(record);
        self.notify(Notice::DeadLettered(DeadLettered { incident, reason, topic: write.topic }));
    }

    /// A topic or a partition that we write to may be missing.
    pub(super) fn ask_for_topics(&mut self) {
        if self.plan.settings.create_topics && self.now >= self.writes.create_at {
            self.writes.create_at = self.now + REPORT_INTERVAL;
            self.actions.push_back(Action::CreateTopics);
        }
    }

    fn rewrite_later(&mut self, id: WriteId, record: CallId, error: WriteError) {
        self.counters.write_failures += 1;
        let pending = &mut self.writes.pending[id.0];
        self.timers.push(Reverse((self.now + rewrite_delay(pending.failures, self.rng.f64()), Timer::Rewrite(id))));
        pending.failures += 1;
        pending.error = Some(error.text.clone());

        let (kind, topic) = (pending.write.kind, pending.write.topic.clone());
        if error.kind == WriteErrorKind::Missing && kind == WriteKind::DeadLetter {
            self.ask_for_topics();
        }
        if self.now >= self.writes.report_at {
            self.writes.report_at = self.now + REPORT_INTERVAL;
            let partition = self.partitions.expect(record.ownership);
            let delivery = partition.delivery(record.entry, partition.ledger[record.entry].attempts());
            self.notify(Notice::WriteFailed(delivery, topic, error.text));
        }
    }
}
