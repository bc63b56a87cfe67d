//! A partition of a share group's retry topic, whose owner reads its requests as a consumer group reads a source.
//!
//! So a request has a place in the progress map, is parked if it waits for long, and is isolated after a death, like
//! any record. It keeps its entry as its last header, which comes off only for a call or a dead letter.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crate::engine::entry::{Link, Phase, Trouble};
use crate::engine::guard::Key;
use crate::engine::memory::Memory;
use crate::engine::ownership::Topic;
use crate::engine::partition::{Partition, Role};
use crate::engine::{Engine, PartitionId};
use crate::journal::{Entry, Request};
use crate::plan::Plan;
use crate::progress::Standing;
use crate::record::{Delivery, Fetched, Source};
use crate::time::Time;

pub(in crate::engine) struct Inbox {
    /// The source topic.
    topic: Arc<str>,
    addressee: u64,
    longest_wait: Duration,
    /// The nonces of the stand-ins that are neither withdrawn nor due, by position, and the reverse.
    stand_ins: BTreeMap<i64, u64>,
    positions: BTreeMap<u64, i64>,
    /// The stand-ins that were withdrawn before they were fetched.
    withdrawn: BTreeSet<i64>,
    /// The position up to which stand-ins and withdrawals have been noted.
    noted: i64,
}

/// Only requests enter an inbox's backlog, and its journal holds nothing else.
fn request(record: &Fetched, now: Time) -> Option<Request<'_>> {
    if let Ok(Entry::Request(request)) = Entry::decode(&record.payload, now) { Some(request) } else { None }
}

impl Inbox {
    pub fn new(plan: &Plan, topic: usize, known: &Topic) -> Self {
        let topic = plan.topics[topic].name.clone();
        Self {
            addressee: known.addressee,
            topic,
            longest_wait: known.longest_wait,
            stand_ins: BTreeMap::new(),
            positions: BTreeMap::new(),
            withdrawn: BTreeSet::new(),
            noted: 0,
        }
    }

    /// The record that a request is for.
    #[cold]
    pub fn delivery(&self, record: &Fetched, attempt: u32) -> Delivery {
        let source = |identity, partition, redrive| {
            Arc::new(Source::identified(identity, self.topic.clone(), partition, redrive))
        };
        let Some(Request { partition, delivery_count, parked, .. }) = request(record, Time::MAX) else {
            // Someone else wrote a `parked` entry under our claim. It is handled as it is, rather than lost.
            return Delivery { source: source(0, 0, None), record: record.clone(), attempt, delivery_count: 1 };
        };
        let (offset, timestamp, payload) = (parked.offset, parked.timestamp, record.payload.without_last_header());
        Delivery {
            source: source(parked.source, partition, parked.redrive),
            record: Fetched { offset, timestamp, payload },
            attempt,
            delivery_count,
        }
    }

    /// The key that its record had under its lease.
    pub fn key(record: &Fetched) -> Key {
        request(record, Time::MAX).map_or((0, record.offset as u64), |it| (it.partition, it.parked.offset as u64))
    }
}

impl Partition {
    #[inline]
    pub fn is_stand_in(&self, position: i64) -> bool {
        matches!(&self.role, Role::Inbox(inbox) if inbox.stand_ins.contains_key(&position))
    }

    /// Gives a new entry the failures that its request has, unless the progress map has later ones.
    pub fn adopt_request(&mut self, index: u32, memory: &mut Memory, now: Time) {
        let (Role::Inbox(inbox), entry) = (&self.role, &self.ledger[index]) else { return };
        let Some(Request { parked, stand_in, .. }) = request(&entry.record, now) else { return };
        let Some((history, mut standing)) = parked.failed else { return };
        // A stand-in's wait counts from now, so that a clock which is ahead of its writer's can't cut it short.
        let written = stand_in.and_then(|_| request(&entry.record, Time::EPOCH)?.parked.failed);
        if let Some((_, Standing::Due(due))) = written {
            standing = Standing::Due(now + due.since(Time::EPOCH));
        }
        let failed = entry.trouble.as_ref().map_or((history, standing), |it| (it.history, it.standing));
        let due = if let Standing::Due(due) = failed.1 { due.min(now + inbox.longest_wait) } else { now };
        let mut trouble = Trouble::restored(failed, parked.errors, due);
        trouble.suspected_at = now;
        self.discharge(index, memory);
        self.ledger[index].trouble = Some(trouble);
        self.charge(index, memory);
    }

    /// Notes a stand-in or a withdrawal, from whichever reader comes to it first, and returns whether it is a request.
    ///
    /// The journal's tail is never paused, so a withdrawal is known in time however many requests wait before it.
    pub fn note_request(&mut self, record: &Fetched, memory: &mut Memory) -> bool {
        let is_finished = self.was_finished(record.offset);
        let Role::Inbox(inbox) = &mut self.role else { return false };
        let (is_request, withdrawn, stand_in) = match Entry::decode(&record.payload, Time::MAX) {
            // A stand-in that was sent twice replaces itself.
            Ok(Entry::Request(it)) if it.addressee == inbox.addressee => {
                (true, it.withdraws.or(it.stand_in), it.stand_in)
            }
            Ok(Entry::Withdrawal(nonce)) => (false, Some(nonce), None),
            _ => (false, None, None),
        };
        if record.offset < inbox.noted {
            return is_request;
        }
        inbox.noted = record.offset + 1;
        let position = withdrawn.and_then(|nonce| inbox.positions.remove(&nonce));
        if let Some(nonce) = stand_in.filter(|_| !is_finished) {
            inbox.stand_ins.insert(record.offset, nonce);
            inbox.positions.insert(nonce, record.offset);
        }
        position.into_iter().for_each(|position| self.withdraw(position, memory));
        is_request
    }

    fn withdraw(&mut self, position: i64, memory: &mut Memory) {
        let Role::Inbox(inbox) = &mut self.role else { return };
        inbox.stand_ins.remove(&position);
        if self.next_offset <= Some(position) {
            inbox.withdrawn.insert(position);
            return;
        }
        if let Ok(place) = self.backlog.binary_search_by_key(&position, |record| record.offset) {
            return self.backlog.remove(place).into_iter().for_each(|record| self.release(&record, memory));
        }
        let found = self.ledger.holes().find(|(_, entry)| entry.record.offset == position);
        // One that an earlier owner has parked was due, and runs.
        let Some((index, entry)) = found.filter(|(_, entry)| matches!(entry.link, Link::Last)) else { return };
        match entry.phase {
            Phase::Waiting => {}
            Phase::Queued => self.ready.retain(|&other| other != index),
            _ => return,
        }
        self.finish(index, memory);
    }

    /// Once a stand-in is due, it is a request like any other.
    pub fn promote_stand_in(&mut self, index: u32, now: Time) {
        let entry = &self.ledger[index];
        if let Role::Inbox(inbox) = &mut self.role
            && (entry.due() <= now || !matches!(entry.link, Link::Last))
            && let Some(nonce) = inbox.stand_ins.remove(&entry.record.offset)
        {
            inbox.positions.remove(&nonce);
        }
    }
}

impl Engine {
    /// Takes the next record that is fetched for an inbox. All but requests are gaps to it.
    pub(in crate::engine) fn take_request(&mut self, id: PartitionId, log_start: i64, record: Fetched) {
        let position = record.offset;
        let Some(&mut Partition { ownership, .. }) = self.read_up_to(id, position, log_start) else { return };
        let partition = self.partitions.expect(ownership);
        let is_request = partition.note_request(&record, &mut self.memory);
        let Role::Inbox(inbox) = &mut partition.role else { return };
        if !inbox.withdrawn.remove(&position) && is_request {
            return self.take_records(id, log_start, [record]);
        }
        (partition.next_offset, partition.is_at_end, partition.is_dirty) = (Some(position + 1), false, true);
        partition.schedule(&mut self.runnable);
    }
}
