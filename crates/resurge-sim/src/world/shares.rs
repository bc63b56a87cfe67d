//! A process's pollers: their polls and acknowledgements on their way, and the locks that run out meanwhile.

use resurge_core::engine::{Ack, Acquired, Engine, PartitionId};
use resurge_core::share::POLLERS;
use resurge_core::time::Time;

use super::driver::Message;
use super::network::Request;
use super::{Handlers, Scheduled, World};
use crate::broker::RecordState;
use crate::history::{Event, MemberId, Position};

#[derive(Default)]
pub(super) struct Poller {
    is_polling: bool,
    /// How many records of its batch have no acknowledgement yet.
    unsettled: usize,
    /// Whether its batch is yet to reach the engine.
    is_unreported: bool,
    /// When its latest order arrives. None overtakes it.
    arrives_at: Time,
}

pub(super) enum Order {
    Poll(Vec<usize>),
    Acknowledge(Vec<(PartitionId, i64, Ack)>),
    Close,
}

impl<H: Handlers> World<H> {
    /// What the real driver does at start-up.
    pub(super) fn prepare_share_group(&mut self, member: MemberId) {
        let state = &mut self.members[member];
        let Some(engine) = state.engine.as_mut().filter(|_| state.plan.settings.is_share()) else { return };
        self.broker.shares.facts = self.broker.shares.facts.with(&state.plan.settings.share);
        for topic in 0..state.plan.topics.len() {
            engine.handle_source_described(topic, topic as u128 + 1);
            engine.handle_topic_described(topic, topic as u128 + 1, self.broker.partition_count(topic));
        }
        engine.handle_share_described(self.broker.shares.facts);
    }

    pub(super) fn send_order(&mut self, member: MemberId, poller: usize, order: Order) {
        let arrival = self.now.max(self.troubles.outage) + self.up_to(self.timing.latency);
        let arrives_at = &mut self.members[member].pollers[poller].arrives_at;
        *arrives_at = arrival.max(*arrives_at);
        let arrival = *arrives_at;
        self.schedule(arrival, Scheduled::Request(member, Request::Order(poller, order)));
    }

    pub(super) fn close_pollers(&mut self, member: MemberId) {
        if self.members[member].plan.settings.is_share() {
            (0..POLLERS).for_each(|poller| self.send_order(member, poller, Order::Close));
        }
    }

    pub(super) fn obey(&mut self, member: MemberId, number: usize, order: Order) {
        let poller = &mut self.members[member].pollers[number];
        match order {
            // It is from before the engine knew of the batch.
            Order::Poll(_) if poller.unsettled > 0 => {}
            Order::Poll(topics) => {
                poller.is_polling = !topics.is_empty();
                self.broker.shares.subscribe((member, number), &topics);
            }
            Order::Acknowledge(mut acks) => {
                poller.unsettled -= acks.len();
                acks.sort_by_key(|(id, ..)| *id);
                acks.chunk_by(|one, other| one.0 == other.0).for_each(|acks| self.acknowledge(member, number, acks));
            }
            Order::Close => {
                poller.is_polling = false;
                if poller.is_unreported {
                    self.record(Event::Fault(self.now));
                }
                let taken = self.broker.shares.close((member, number));
                self.record_lapses(taken);
            }
        }
        self.may_have_batches = true;
    }

    fn acknowledge(&mut self, member: MemberId, poller: usize, acks: &[(PartitionId, i64, Ack)]) {
        let (id, own) = (acks[0].0, Vec::from_iter(acks.iter().map(|&(_, offset, ack)| (offset, ack))));
        let is_lost = self.now < self.troubles.commits && self.rng.bool();
        let Some(settled) = (!is_lost).then(|| self.broker.shares.acknowledge((member, poller), id, &own)).flatten()
        else {
            // Their locks are still to run out.
            self.record(Event::Fault(self.now + self.broker.shares.facts.lock));
            let failure = Message::AcknowledgingFailed(own.len(), "invalid record state".to_owned());
            return self.travel(Scheduled::Deliver(member, failure));
        };
        for (position, state) in settled {
            let ack = own.iter().find(|(offset, _)| *offset == position.offset).expect("it was acknowledged").1;
            self.record(Event::Acknowledged(position, ack));
            if ack == Ack::Release && state == RecordState::Archived {
                self.record(Event::Archived(position));
            }
        }
    }

    pub(super) fn expire_locks(&mut self) {
        let taken = self.broker.shares.expire(self.now);
        self.may_have_batches |= !taken.is_empty();
        self.record_lapses(taken);
    }

    fn record_lapses(&mut self, taken: Vec<(Position, RecordState)>) {
        for (position, state) in taken {
            self.record(Event::Lapsed(position));
            if state == RecordState::Archived {
                self.record(Event::Archived(position));
            }
        }
    }

    /// Answers the polls that wait at the broker.
    pub(super) fn hand_out_batches(&mut self) {
        let holders = (0..self.members.len()).flat_map(|member| (0..POLLERS).map(move |poller| (member, poller)));
        let mut polling =
            Vec::from_iter(holders.filter(|&(member, poller)| self.members[member].pollers[poller].is_polling));
        self.rng.shuffle(&mut polling);
        for (member, number) in polling.into_iter().filter(|_| self.now >= self.troubles.outage).collect::<Vec<_>>() {
            let count = self.rng.usize(1..=self.timing.fetch_records);
            let batch = self.broker.shares.acquire((member, number), &self.broker.logs, count, self.now);
            if !batch.is_empty() {
                let poller = &mut self.members[member].pollers[number];
                (poller.is_polling, poller.is_unreported) = (false, true);
                poller.unsettled = batch.iter().map(|run| run.records.len()).sum();
                self.schedule(self.now + self.broker.shares.facts.lock, Scheduled::ExpireLocks);
                self.travel(Scheduled::Deliver(member, Message::Acquired(number, batch)));
            }
        }
    }

    pub(super) fn report_batch(&mut self, member: MemberId, engine: &mut Engine, poller: usize, batch: Vec<Acquired>) {
        self.members[member].pollers[poller].is_unreported = false;
        for &Acquired { partition, delivery_count, ref records, .. } in &batch {
            let positions = records.iter().map(|record| Position { partition, offset: record.offset });
            positions.for_each(|position| self.record(Event::Acquired(member, position, delivery_count)));
        }
        engine.handle_acquired(poller, batch);
    }

    /// Whether the share group has nothing left to deliver, and the retry topics nothing unread.
    pub(super) fn has_no_share_lag(&self) -> bool {
        let (shares, commits) = (&self.broker.shares, &self.broker.group.commits);
        self.broker.logs.iter().all(|(&id, log)| log.from(shares.start_offset(id)).is_empty())
            && self
                .broker
                .journals
                .iter()
                .all(|(id, log)| commits.get(id).map_or(0, |commit| commit.offset) == log.end())
    }
}
