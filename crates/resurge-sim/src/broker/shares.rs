//! A share group: who may fetch from which partition, and the state of each record in flight.

use std::collections::BTreeMap;

use resurge_core::engine::{Ack, Acquired, PartitionId};
use resurge_core::share::ShareFacts;
use resurge_core::time::Time;

use super::Log;
use crate::history::{MemberId, Position};

/// A member of the share group: a process, and one of its pollers.
pub type Holder = (MemberId, usize);

/// The state of a record that has been fetched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecordState {
    /// It is to be delivered again.
    Available,
    /// This member holds it until this time.
    Acquired(Holder, Time),
    /// It was accepted.
    Acknowledged,
    /// It was rejected, or has had its last delivery.
    Archived,
}

/// The group's coordinator, and each partition leader's state for it.
#[derive(Debug)]
pub struct ShareGroup {
    /// Its lock and its delivery limit.
    pub facts: ShareFacts,
    /// How far fetching may get ahead of a partition's start offset: `share.partition.max.record.locks`.
    pub span: i64,
    /// The topics of each member.
    members: BTreeMap<Holder, Vec<usize>>,
    partitions: BTreeMap<PartitionId, SharePartition>,
}

#[derive(Debug, Default)]
struct SharePartition {
    /// The offset after the highest that was fetched.
    end: i64,
    /// From the start offset on, each with its delivery count.
    in_flight: BTreeMap<i64, (RecordState, u16)>,
}

impl SharePartition {
    fn start(&self) -> i64 {
        self.in_flight.keys().next().copied().unwrap_or(self.end)
    }

    fn advance(&mut self) {
        let is_over =
            |(state, _): &(RecordState, u16)| matches!(state, RecordState::Acknowledged | RecordState::Archived);
        while let Some(first) = self.in_flight.first_entry().filter(|first| is_over(first.get())) {
            first.remove();
        }
    }

    /// The offsets that a fetch of up to `count` records gets.
    fn choose(&mut self, log: &Log, count: usize, (limit, span): (u16, i64)) -> Vec<i64> {
        let exists = |offset: i64| log.from(offset).first().is_some_and(|record| record.offset == offset);
        self.in_flight.retain(|&offset, (state, _)| {
            offset >= log.start() && (*state != RecordState::Available || exists(offset))
        });
        self.advance();
        let available = self.in_flight.iter().filter(|(_, (state, _))| *state == RecordState::Available);
        let is_last = |deliveries: u16| limit > 2 && deliveries + 1 == limit;
        if let Some((&offset, _)) = available.clone().next().filter(|(_, (_, deliveries))| is_last(*deliveries)) {
            return vec![offset];
        }
        let new = log.from(self.end).iter().map(|record| record.offset);
        let start = self.in_flight.keys().copied().chain(new.clone()).next().unwrap_or(self.end);
        let again = available.filter(|(_, (_, deliveries))| !is_last(*deliveries)).map(|(&offset, _)| offset);
        again.chain(new.take_while(|offset| offset - start < span)).take(count).collect()
    }
}

/// What becomes of a record that is released, or whose lock is lost.
fn released(deliveries: u16, facts: ShareFacts) -> RecordState {
    if deliveries >= facts.delivery_limit { RecordState::Archived } else { RecordState::Available }
}

impl Default for ShareGroup {
    fn default() -> Self {
        Self { facts: ShareFacts::DEFAULT, span: 2000, members: BTreeMap::new(), partitions: BTreeMap::new() }
    }
}

impl ShareGroup {
    /// Adds a member, changes its topics, or with none removes it. What it holds stays its own.
    pub fn subscribe(&mut self, holder: Holder, topics: &[usize]) {
        match topics {
            [] => self.members.remove(&holder),
            _ => self.members.insert(holder, topics.to_vec()),
        };
    }

    /// As the `simple` assignor has it: a partition has several members only where they outnumber the partitions.
    fn is_assigned(&self, holder: Holder, id: PartitionId, partitions: usize) -> bool {
        let members = self.members.iter().filter(|(_, topics)| topics.contains(&id.topic)).map(|(holder, _)| *holder);
        let round = members.clone().count().min(partitions);
        members
            .clone()
            .position(|other| other == holder)
            .is_some_and(|place| place % round == id.partition as usize % round)
    }

    /// Locks up to `count` records of each of a member's partitions, and counts a delivery for each.
    pub fn acquire(
        &mut self,
        holder: Holder,
        logs: &BTreeMap<PartitionId, Log>,
        count: usize,
        now: Time,
    ) -> Vec<Acquired> {
        let mut batch = Vec::<Acquired>::new();
        for (&id, log) in logs {
            if !self.is_assigned(holder, id, logs.keys().filter(|other| other.topic == id.topic).count()) {
                continue;
            }
            let partition = self.partitions.entry(id).or_default();
            for offset in partition.choose(log, count, (self.facts.delivery_limit, self.span)) {
                let (state, deliveries) = partition.in_flight.entry(offset).or_insert((RecordState::Available, 0));
                (*state, *deliveries) = (RecordState::Acquired(holder, now + self.facts.lock), *deliveries + 1);
                partition.end = partition.end.max(offset + 1);
                if batch.last().is_none_or(|run| (run.partition, run.delivery_count) != (id, *deliveries)) {
                    batch.push(Acquired {
                        partition: id,
                        delivery_count: *deliveries,
                        records: Vec::new(),
                        unreadable: Vec::new(),
                    });
                }
                batch.last_mut().expect("one was just added").records.push(log.from(offset)[0].clone());
            }
        }
        batch
    }

    /// Takes one partition's acknowledgements, and gives each record's new state.
    ///
    /// If the member doesn't hold one of them, none counts. Those before the start offset are passed over.
    pub fn acknowledge(
        &mut self,
        holder: Holder,
        id: PartitionId,
        acks: &[(i64, Ack)],
    ) -> Option<Vec<(Position, RecordState)>> {
        let partition = self.partitions.get_mut(&id)?;
        let start = partition.start();
        let acks = acks.iter().filter(|(offset, _)| *offset >= start);
        let is_held = |offset| matches!(partition.in_flight.get(offset), Some((RecordState::Acquired(by, _), _)) if *by == holder);
        acks.clone().all(|(offset, _)| is_held(offset)).then_some(())?;
        let settle = |&(offset, ack): &(i64, Ack)| {
            let (state, deliveries) = partition.in_flight.get_mut(&offset).expect("it is held");
            *state = match ack {
                Ack::Accept => RecordState::Acknowledged,
                Ack::Release => released(*deliveries, self.facts),
                Ack::Reject => RecordState::Archived,
            };
            (Position { partition: id, offset }, *state)
        };
        let settled = acks.map(settle).collect();
        partition.advance();
        Some(settled)
    }

    /// Takes back the records whose locks have expired, and gives each one's new state.
    pub fn expire(&mut self, now: Time) -> Vec<(Position, RecordState)> {
        self.take_back(|_, until| until <= now)
    }

    /// A member has closed its session or lost its connection, which releases all that it holds.
    pub fn close(&mut self, holder: Holder) -> Vec<(Position, RecordState)> {
        self.members.remove(&holder);
        self.take_back(|by, _| by == holder)
    }

    fn take_back(&mut self, is_lost: impl Fn(Holder, Time) -> bool) -> Vec<(Position, RecordState)> {
        let mut taken = Vec::new();
        for (&id, partition) in &mut self.partitions {
            for (&offset, (state, deliveries)) in &mut partition.in_flight {
                if matches!(*state, RecordState::Acquired(by, until) if is_lost(by, until)) {
                    *state = released(*deliveries, self.facts);
                    taken.push((Position { partition: id, offset }, *state));
                }
            }
            partition.advance();
        }
        taken
    }

    /// The lowest offset that is neither acknowledged nor archived.
    pub fn start_offset(&self, id: PartitionId) -> i64 {
        self.partitions.get(&id).map_or(0, SharePartition::start)
    }
}
