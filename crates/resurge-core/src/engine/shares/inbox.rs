//! A partition of a share group's retry topic, whose owner reads its requests as a consumer group reads a source.
//!
//! So a request has a place in the progress map, is parked if it waits for long, and is isolated after a death, like
//! any record. It keeps its entry as its last header, which comes off only for a call or a dead letter.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::requests::GRACE;
use crate::engine::entry::{Link, Phase, Trouble};
use crate::engine::guard::Key;
use crate::engine::memory::Memory;
use crate::engine::ownership::Topic;
use crate::engine::partition::{Partition, Role};
use crate::engine::{CallId, Engine, PartitionId};
use crate::journal::{self, Entry, Request};
use crate::plan::Plan;
use crate::progress::Standing;
use crate::record::{Delivery, Fetched, Source};
use crate::time::Time;

pub(in crate::engine) struct Inbox {
    /// The source topic.
    topic: Arc<str>,
    addressee: u64,
    longest_wait: Duration,
    /// The stand-ins that are neither withdrawn nor due, by position, each with its nonce and its due time.
    stand_ins: BTreeMap<i64, (u64, Time)>,
    positions: BTreeMap<u64, i64>,
    /// When the latest entry that it has read was written.
    read_until: Time,
}

/// Only requests enter an inbox's backlog, and its journal holds nothing else.
fn request(record: &Fetched, now: Time) -> Option<Request<'_>> {
    if let Ok(Entry::Request(request)) = Entry::decode(&record.payload, now) { Some(request) } else { None }
}

impl Inbox {
    pub fn new(plan: &Plan, topic: usize, known: &Topic) -> Self {
        let topic = plan.topics[topic].name.clone();
        Self {
            addressee: journal::addressee(&topic, &plan.settings.group),
            topic,
            longest_wait: known.longest_wait,
            stand_ins: BTreeMap::new(),
            positions: BTreeMap::new(),
            read_until: Time::EPOCH,
        }
    }

    /// The record that a request is for.
    #[cold]
    pub fn delivery(&self, record: &Fetched, attempt: u32) -> Delivery {
        let source = |identity, partition| Arc::new(Source::identified(identity, self.topic.clone(), partition));
        let Some(Request { partition, delivery_count, parked, .. }) = request(record, Time::MAX) else {
            // Someone else wrote a `parked` entry under our claim. It is handled as it is, rather than lost.
            return Delivery { source: source(0, 0), record: record.clone(), attempt, delivery_count: 1 };
        };
        let (offset, timestamp, payload) = (parked.offset, parked.timestamp, record.payload.without_last_header());
        Delivery {
            source: source(parked.source, partition),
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

    /// Whether it is an inbox with something unread.
    pub fn may_have_requests(&self) -> bool {
        matches!(self.role, Role::Inbox(_)) && !(self.is_at_end && self.backlog.is_empty())
    }

    /// Where an entry's record is in its source.
    #[inline]
    pub fn origin(&self, index: u32) -> (PartitionId, i64) {
        let record = &self.ledger[index].record;
        let Role::Inbox(_) = self.role else { return (self.id, record.offset) };
        let (partition, offset) = Inbox::key(record);
        (PartitionId { partition, ..self.id }, offset as i64)
    }

    /// Gives a new entry the failures that its request has, unless the progress map has later ones.
    pub fn adopt_request(&mut self, index: u32, memory: &mut Memory, now: Time) {
        let (Role::Inbox(inbox), entry) = (&self.role, &self.ledger[index]) else { return };
        let Some(parked) = request(&entry.record, now).map(|request| request.parked) else { return };
        let Some((history, standing)) = parked.failed else { return };
        let failed = entry.trouble.as_ref().map_or((history, standing), |it| (it.history, it.standing));
        let due = if let Standing::Due(due) = failed.1 { due.min(now + inbox.longest_wait) } else { now };
        let trouble = Trouble::restored(failed, parked.errors, due);
        self.discharge(index, memory);
        self.ledger[index].trouble = Some(trouble);
        self.charge(index, memory);
    }

    fn withdraw(&mut self, nonce: u64, memory: &mut Memory) {
        let Role::Inbox(inbox) = &mut self.role else { return };
        let Some(position) = inbox.positions.remove(&nonce) else { return };
        inbox.stand_ins.remove(&position);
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
}

impl Engine {
    /// Takes the next record of an inbox. The owners' own entries are gaps to it.
    pub(in crate::engine) fn take_request(&mut self, id: PartitionId, log_start: i64, record: Fetched) {
        let (position, written) = (record.offset, Time::from_millis(record.timestamp.max(0) as u64));
        let Some(Partition { role: Role::Inbox(inbox), .. }) = self.read_up_to(id, position, log_start) else { return };
        let (addressee, longest_wait) = (inbox.addressee, inbox.longest_wait);
        let (is_request, withdrawn, stand_in) = match Entry::decode(&record.payload, self.now) {
            Ok(Entry::Request(request)) if request.addressee == addressee => {
                let due = if let Some((_, Standing::Due(due))) = request.parked.failed { due } else { self.now };
                // A stand-in that was sent twice replaces itself.
                let stand_in = request.stand_in.map(|nonce| (nonce, due.min(self.now + longest_wait)));
                (true, request.withdraws.or(request.stand_in), stand_in)
            }
            Ok(Entry::Withdrawal(nonce)) => (false, Some(nonce), None),
            _ => (false, None, None),
        };
        if is_request {
            self.take_records(id, log_start, [record]);
        }
        let Some(partition) = self.partitions.find(id).filter(|partition| partition.pause.is_none()) else { return };
        (partition.next_offset, partition.is_at_end, partition.is_dirty) = (Some(position + 1), false, true);
        if let Some(nonce) = withdrawn {
            partition.withdraw(nonce, &mut self.memory);
            partition.schedule(&mut self.runnable);
        }
        let stand_in = stand_in.filter(|_| !partition.was_finished(position));
        let Role::Inbox(inbox) = &mut partition.role else { return };
        inbox.read_until = written;
        if let Some((nonce, due)) = stand_in {
            inbox.stand_ins.insert(position, (nonce, due));
            inbox.positions.insert(nonce, position);
        }
    }

    /// Has a stand-in that is due wait on, while its withdrawal may be among what is unread. Returns whether it does.
    pub(super) fn defer_stand_in(&mut self, id: CallId) -> bool {
        let partition = self.partitions.expect(id.ownership);
        let (entry, holes) = (&partition.ledger[id.entry], partition.ledger.hole_count());
        let Role::Inbox(inbox) = &mut partition.role else { return false };
        let (nonce, due) = inbox.stand_ins[&entry.record.offset];
        if let (Some(Standing::Due(next)), Link::Last) = (entry.standing(), entry.link) {
            // If stand-ins alone fill its memory, it reads on only once they have run.
            let can_read_on = partition.pause.is_none() || holes > inbox.stand_ins.len();
            if next > self.now {
                return false;
            } else if !partition.is_at_end && inbox.read_until < due && can_read_on {
                self.wait(id, self.now + GRACE / 5);
                return true;
            }
        }
        inbox.stand_ins.remove(&entry.record.offset);
        inbox.positions.remove(&nonce);
        false
    }
}
