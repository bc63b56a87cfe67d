//! Appending requests to the retry topic. A record is accepted only once its request is stored.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::{Ack, Shares, shares};
use crate::engine::entry::Phase;
use crate::engine::partition::{Partition, Role};
use crate::engine::writes::{REPORT_INTERVAL, rewrite_delay};
use crate::engine::{
    Action, Append, AppendId, CallId, Engine, Notice, PartitionId, Timer, WriteError, WriteErrorKind, memory,
};
use crate::journal::{self, Entry, Parked, Request};
use crate::plan::TopicPlan;
use crate::policy::History;
use crate::progress::Standing;
use crate::record::{Payload, Source};

/// How long a withdrawal may take to reach the retry topic's owner.
const GRACE: Duration = Duration::from_secs(5);

/// A write has failed by then, unless `delivery.timeout.ms` is raised.
const WRITE_TIME_MAX: Duration = Duration::from_secs(30);

pub(in crate::engine) fn longest_stand_in(topic: &TopicPlan) -> Duration {
    topic.timeout.max(WRITE_TIME_MAX) + GRACE
}

/// A request for a record whose call or write goes on.
#[derive(Clone, Copy)]
pub(super) struct StandIn {
    nonce: u64,
    partition: PartitionId,
    append: AppendId,
}

#[derive(Default)]
pub(in crate::engine) struct Outbox {
    pending: BTreeMap<AppendId, Pending>,
    /// The memory that they take.
    pub cost: usize,
    /// How many are for redelivered records, and on their first way.
    pub redelivered: usize,
    /// By topic, those that have failed.
    failing: BTreeMap<(usize, AppendId), String>,
}

struct Pending {
    partition: PartitionId,
    append: Append,
    /// The record that it is for, unless it is a withdrawal.
    record: Option<(Arc<Source>, i64)>,
    /// The poller that is to accept that record.
    poller: Option<usize>,
    delivery_count: u16,
    is_redelivered: bool,
    /// Whether its record has ended since.
    is_needless: bool,
    failures: u32,
    /// What withdraws it, and so must not overtake it.
    next: Option<Box<Pending>>,
}

impl Pending {
    fn new(partition: PartitionId, append: Append) -> Self {
        let (record, poller, delivery_count, is_redelivered, is_needless, failures, next) = Default::default();
        Self { partition, append, record, poller, delivery_count, is_redelivered, is_needless, failures, next }
    }

    /// The Kafka client holds a second copy, and a third in its batch.
    fn cost(&self) -> usize {
        3 * (memory::cost(&self.append.payload) + self.append.entry.len())
    }
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    pub fn has(&self, id: AppendId) -> bool {
        self.pending.contains_key(&id)
    }

    /// The partitions whose records it has.
    pub fn sources(&self) -> impl Iterator<Item = Arc<Source>> {
        let sources = self.pending.values().filter_map(|pending| Some(&pending.record.as_ref()?.0));
        BTreeMap::from_iter(sources.map(|source| ((&source.topic, source.partition), source.clone()))).into_values()
    }

    fn first_failing(&self, topic: usize) -> Option<(&(usize, AppendId), &String)> {
        self.failing.range((topic, AppendId(0))..(topic + 1, AppendId(0))).next()
    }

    pub(super) fn is_failing(&self, topic: usize) -> bool {
        self.first_failing(topic).is_some()
    }

    pub(super) fn problem(&self, topic: usize) -> Option<String> {
        let ((_, id), error) = self.first_failing(topic)?;
        let record = self.pending[id].record.as_ref().map(|(source, offset)| format!(" for {source}@{offset}"));
        Some(format!("while a write{} to its retry topic fails: {error}", record.unwrap_or_default()))
    }
}

impl Engine {
    /// Leaves a lease's record to the retry topic.
    pub(super) fn request(&mut self, id: CallId) {
        let partition = self.partitions.expect(id.ownership);
        let stand_in = partition.lease().and_then(|lease| *lease.settled.get(&id.entry)?);
        let entry = &partition.ledger[id.entry];
        let standing = entry.trouble.as_ref().map(|trouble| match (entry.phase, trouble.given_up) {
            // The request has its error, so it needs no other call.
            (Phase::Writing(_), Some((reason, rule))) => Standing::GivenUp { reason, rule },
            _ => trouble.standing,
        });
        let pending = self.draft(id, standing, None, stand_in);
        self.send_after(stand_in, pending);
    }

    /// Lets a record be accepted while its call or its write goes on, unless it has been.
    pub(super) fn stand_in_for(&mut self, id: CallId) {
        let partition = self.partitions.expect(id.ownership);
        if partition.lease().is_none_or(|lease| lease.settled.contains_key(&id.entry)) {
            return;
        }
        let (entry, timeout) = (&partition.ledger[id.entry], self.plan.topics[partition.id.topic].timeout);
        let due = entry.since + if entry.phase == Phase::Running { timeout } else { WRITE_TIME_MAX } + GRACE;
        let nonce = self.rng.u64(..);
        let pending = self.draft(id, Some(Standing::Due(due)), Some(nonce), None);
        let stand_in = StandIn { nonce, partition: pending.partition, append: pending.append.id };
        let lease = self.partitions.expect(id.ownership).lease_mut();
        lease.into_iter().for_each(|lease| _ = lease.settled.insert(id.entry, Some(stand_in)));
        self.send_request(pending);
    }

    /// A stand-in's record has ended. Returns its poller, if that is yet to acknowledge it.
    pub(super) fn withdraw(&mut self, stand_in: StandIn) -> Option<usize> {
        let withdrawal = self.withdrawal(stand_in.partition, stand_in.nonce);
        self.send_after(Some(stand_in), withdrawal);
        let unstored = shares!(self).outbox.pending.get_mut(&stand_in.append)?;
        unstored.is_needless = true;
        unstored.poller.take()
    }

    /// Finds out whether a retry topic takes writes, with a withdrawal of nothing.
    pub(super) fn try_retry_topic(&mut self, topic: usize) -> AppendId {
        let partition = self.draw_partition(topic);
        let trial = self.withdrawal(partition, 0);
        let id = trial.append.id;
        self.send_request(trial);
        id
    }

    fn withdrawal(&mut self, partition: PartitionId, nonce: u64) -> Pending {
        Pending::new(partition, self.new_append(Payload::default(), Entry::Withdrawal(nonce).encode(self.now)))
    }

    /// Any partition will do, which spreads the work over the members.
    fn draw_partition(&mut self, topic: usize) -> PartitionId {
        PartitionId { topic, partition: self.rng.usize(..self.topics[topic].partition_count) as i32 }
    }

    fn new_append(&mut self, payload: Payload, entry: Vec<u8>) -> Append {
        self.append_count += 1;
        Append { id: AppendId(self.append_count - 1), payload, entry }
    }

    fn draft(
        &mut self,
        id: CallId,
        standing: Option<Standing>,
        nonce: Option<u64>,
        replaced: Option<StandIn>,
    ) -> Pending {
        let Partition { role: Role::Lease(lease), ledger, source, id: PartitionId { topic, .. }, .. } =
            &*self.partitions.expect(id.ownership)
        else {
            unreachable!("only a lease makes requests");
        };
        let (record, trouble) = (&ledger[id.entry].record, ledger[id.entry].trouble.as_ref());
        let mut history = trouble.map_or(History::BLANK, |it| it.history);
        // A stand-in that falls due gets a call, which for a dead letter's is its last over again.
        history.attempts = history
            .attempts
            .saturating_sub(u32::from(nonce.is_some() && trouble.is_some_and(|it| it.given_up.is_some())));
        let parked = Parked {
            replaces: None,
            source: source.identity,
            offset: record.offset,
            timestamp: record.timestamp,
            redrive: None,
            failed: standing.map(|standing| (history, standing)),
            errors: trouble.and_then(|trouble| trouble.errors()),
        };
        let request = Request {
            addressee: journal::addressee(&source.topic, &self.plan.settings.group),
            stand_in: nonce,
            withdraws: replaced.map(|stand_in| stand_in.nonce),
            partition: source.partition,
            delivery_count: lease.delivery_count,
            parked,
        };
        let (topic, poller, delivery_count) = (*topic, lease.poller, lease.delivery_count);
        let (payload, record) = (record.payload.clone(), Some((source.clone(), record.offset)));
        let entry = Entry::Request(request).encode(self.now);
        let partition = replaced.map_or_else(|| self.draw_partition(topic), |stand_in| stand_in.partition);
        let append = self.new_append(payload, entry);
        Pending {
            record,
            poller: replaced.is_none().then_some(poller),
            delivery_count,
            is_redelivered: delivery_count > 1,
            ..Pending::new(partition, append)
        }
    }

    fn send_after(&mut self, stand_in: Option<StandIn>, pending: Pending) {
        match stand_in.and_then(|stand_in| shares!(self).outbox.pending.get_mut(&stand_in.append)) {
            Some(earlier) => earlier.next = Some(Box::new(pending)),
            None => self.send_request(pending),
        }
    }

    fn send_request(&mut self, pending: Pending) {
        let (outbox, id) = (&mut shares!(self).outbox, pending.append.id);
        outbox.cost += pending.cost();
        outbox.redelivered += usize::from(pending.is_redelivered);
        outbox.pending.insert(id, pending);
        self.resend_request(id);
    }

    pub(in crate::engine) fn resend_request(&mut self, id: AppendId) {
        let Some(Pending { partition, append, .. }) = shares!(self).outbox.pending.get(&id) else { return };
        // The topic may have been made anew, with fewer partitions.
        let number = partition.partition % self.topics[partition.topic].partition_count as i32;
        self.actions.push_back(Action::Append(PartitionId { partition: number, ..*partition }, vec![append.clone()]));
    }

    #[inline]
    pub(in crate::engine) fn is_request(&self, id: AppendId) -> bool {
        self.shares.as_ref().is_some_and(|shares| shares.outbox.has(id))
    }

    pub(in crate::engine) fn confirm_request(&mut self, id: AppendId) {
        let shares = shares!(self);
        let Some(pending) = shares.outbox.pending.remove(&id) else { return };
        let topic = pending.partition.topic;
        shares.outbox.cost -= pending.cost();
        shares.outbox.redelivered -= usize::from(pending.is_redelivered);
        shares.outbox.failing.remove(&(topic, id));
        if pending.is_redelivered {
            shares.expect_redeliveries(self.now);
        }
        if let Some(((source, offset), poller)) = pending.record.zip(pending.poller) {
            shares.acknowledge(
                poller,
                (PartitionId { topic, partition: source.partition }, offset),
                Ack::Accept,
                self.now,
            );
        }
        pending.next.into_iter().for_each(|next| self.send_request(*next));
    }

    /// It is sent again for as long as it takes, even after its lock has lapsed: that may have archived its record.
    pub(in crate::engine) fn fail_request(&mut self, id: AppendId, error: WriteError) {
        let Shares { outbox, facts, .. } = shares!(self);
        let Some(pending) = outbox.pending.get_mut(&id) else { return };
        if pending.is_needless && error.kind == WriteErrorKind::TooLarge {
            return self.confirm_request(id);
        }
        let (topic, record) = (pending.partition.topic, pending.record.clone());
        let is_last = facts.is_some_and(|facts| pending.delivery_count >= facts.delivery_limit);
        let endangered = record.clone().filter(|_| is_last && pending.failures == 0);
        self.timers.push(Reverse((self.now + rewrite_delay(pending.failures, self.rng.f64()), Timer::Request(id))));
        pending.failures += 1;
        outbox.redelivered -= usize::from(std::mem::take(&mut pending.is_redelivered));
        outbox.failing.insert((topic, id), error.text.clone());
        self.counters.write_failures += 1;
        endangered.into_iter().for_each(|(source, offset)| self.notify(Notice::LastDelivery(source, offset)));
        if error.kind == WriteErrorKind::Missing {
            self.ask_for_topics();
        }
        if let Some(((source, offset), journal)) = record.zip(self.plan.topics[topic].journal.as_ref())
            && self.now >= self.writes.report_at
        {
            self.writes.report_at = self.now + REPORT_INTERVAL;
            self.notify(Notice::WriteFailed(source, offset, journal.topic.clone(), error.text));
        }
    }
}
