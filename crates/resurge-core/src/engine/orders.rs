//! Carrying out what operators order: pauses, skips, and ends of waits.
//!
//! Every start reads all orders again. Pauses and skips hold whenever they are read; the rest act only when they are new.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::entry::Phase;
use super::partition::{Partition, Role};
use super::writes::Stage;
use super::{CallId, Engine, Notice, Ownership, PartitionId, WriteId, WriteKind};
use crate::control::{Audit, Command, Order, Pauses, Position, Scope, Target};
use crate::plan::Plan;
use crate::progress::{Standing, fingerprint};
use crate::time::Time;
use crate::verdict::{Failure, Reason};

#[derive(Default)]
pub(super) struct Orders {
    pauses: Pauses,
    /// By position in the source, which several records may share.
    skips: BTreeMap<(PartitionId, i64), Vec<Skip>>,
    /// Each with the fingerprint of its topic's id.
    unreadable: Vec<(PartitionId, u32, Range<i64>)>,
}

pub(super) struct Skip {
    target: Target,
    pub is_saved: bool,
    audit: Audit,
}

impl Orders {
    /// Whether an owned partition is paused. Those of a share group's retry topic have any source partition's records.
    pub fn pauses(&self, plan: &Plan, id: PartitionId, now: Time) -> bool {
        let partition = Some(id.partition).filter(|_| !plan.settings.is_share());
        self.pauses.of(&plan.topics[plan.source_of(id.topic)].name, partition, now).is_some()
    }

    #[inline]
    pub fn skip_of(&self, partition: &Partition, index: u32) -> Option<&Skip> {
        if self.skips.is_empty() {
            return None;
        }
        self.skips.get(&partition.origin(index))?.iter().rfind(|skip| partition.is_target(index, &skip.target))
    }

    /// The offsets to pass over, if a partition's fetch has failed where an operator has skipped.
    pub fn unreadable(&self, partition: &Partition) -> Option<Range<i64>> {
        let next = partition.next_offset.unwrap_or(0);
        let is_meant = |(id, topic, offsets): &&(PartitionId, u32, Range<i64>)| {
            (*id, *topic) == (partition.id, fingerprint(partition.topic_id)) && offsets.contains(&next)
        };
        self.unreadable.iter().find(is_meant).map(|(.., offsets)| next..offsets.end)
    }
}

impl Partition {
    fn is_target(&self, index: u32, target: &Target) -> bool {
        let delivery = self.delivery(index, 0);
        let Target { position: Position { partition, offset, .. }, timestamp, run, .. } = *target;
        (delivery.source.partition, delivery.record.offset, delivery.record.timestamp, delivery.source.run())
            == (partition, offset, timestamp, run)
    }

    /// The offset that a target would have in this partition's index.
    fn offset_of(&self, target: &Target) -> Option<i64> {
        let (partition, offset) = match self.role {
            Role::Inbox(_) => target.request?,
            Role::Tier(_) => return None,
            _ => (target.position.partition, target.position.offset),
        };
        Some(offset).filter(|_| partition == self.id.partition)
    }

    fn resting(&self, is_meant: impl Fn(u32, Phase) -> bool) -> Vec<u32> {
        self.ledger.all().filter(|(index, entry)| is_meant(*index, entry.phase)).map(|(index, _)| index).collect()
    }

    /// Ends a wait or a hold. With `calls`, a record that was given up gets another call; else it is judged again.
    fn rouse(&mut self, index: u32, calls: bool, now: Time) {
        let entry = &mut self.ledger[index];
        self.held_records -= usize::from(entry.phase == Phase::Held);
        let trouble = entry.troubled();
        if calls || matches!(trouble.standing, Standing::Due(_)) {
            (trouble.standing, trouble.given_up, self.is_dirty) = (Standing::Due(now), None, true);
        }
    }
}

impl Engine {
    /// Takes the next order of the control topic. It isn't new if it was there when this member started.
    pub fn handle_order(&mut self, order: &Order, is_new: bool) {
        if order.group != self.plan.settings.group {
            return;
        }
        self.orders.pauses.apply(order);
        if is_new {
            self.notify(Notice::Ordered(order.clone()));
        }
        let id_of =
            |it: &Position| Some(PartitionId { topic: self.plan.index_of(&it.topic)?, partition: it.partition });
        match &order.command {
            Command::Skip { target, is_saved } if let Some(id) = id_of(&target.position) => {
                let skip = Skip { target: target.clone(), is_saved: *is_saved, audit: order.audit.clone() };
                self.orders.skips.entry((id, target.position.offset)).or_default().push(skip);
                self.partitions
                    .iter_mut()
                    .for_each(|partition| partition.has_skips |= partition.topic == self.plan.source_of(id.topic));
            }
            Command::SkipUnreadable { position, end, topic_id } if let Some(id) = id_of(position) => {
                self.orders.unreadable.push((id, *topic_id, position.offset..*end));
            }
            Command::Resume { scope, ends_outage } if is_new => self.release_guards(scope, *ends_outage),
            Command::RetryNow { scope, target } if is_new => self.retry_now(scope, target.as_ref()),
            _ => {}
        }
        self.follow_orders();
    }

    /// The partitions and leases of `scope` that go on working.
    fn within(&self, scope: &Scope) -> Vec<Ownership> {
        let is_within = |it: &&Partition| {
            it.leaving.is_none() && scope.covers(&self.plan.topics[it.topic].name, Some(it.id.partition))
        };
        self.partitions.iter().filter(is_within).map(|partition| partition.ownership).collect()
    }

    fn release_guards(&mut self, scope: &Scope, ends_outage: bool) {
        for topic in 0..self.guards.len() {
            let name = &self.plan.topics[topic].name;
            if !scope.covers(name, None) {
                continue;
            }
            let whole = Scope { topics: vec![name.to_string()], partitions: Vec::new() };
            if ends_outage && self.guards[topic].is_open() {
                self.decide(topic);
            }
            for ownership in if self.guards[topic].release_limit() { self.within(&whole) } else { Vec::new() } {
                let partition = self.partitions.expect(ownership);
                partition.held_records -= partition.journal.release_held(self.now);
                for index in partition.resting(|_, phase| phase == Phase::Held) {
                    partition.rouse(index, false, self.now);
                    partition.make_ready(index, self.now, &mut self.runnable);
                }
            }
        }
    }

    fn retry_now(&mut self, scope: &Scope, target: Option<&Target>) {
        for ownership in self.within(scope) {
            let partition = self.partitions.expect(ownership);
            if target.is_none_or(|target| partition.offset_of(target).is_some()) {
                partition.held_records -=
                    partition.journal.hasten(target.and_then(|it| partition.offset_of(it)), self.now);
            }
            if target.is_none() {
                partition.hasten_hops(self.now);
            }
            let waits = |index: u32, phase| {
                matches!(phase, Phase::Waiting | Phase::Held)
                    && !partition.is_stand_in(partition.ledger[index].record.offset)
                    && target.is_none_or(|target| partition.is_target(index, target))
            };
            for index in partition.resting(waits) {
                partition.rouse(index, true, self.now);
                partition.make_ready(index, self.now, &mut self.runnable);
            }
        }
    }

    /// Brings pauses up to date, and skips what is to be skipped.
    pub(super) fn follow_orders(&mut self) {
        for (topic, guard) in self.guards.iter_mut().enumerate() {
            let is_whole = self.orders.pauses.of(&self.plan.topics[topic].name, None, self.now).is_some();
            let mut owned = self.partitions.assigned().filter(|it| it.topic == topic).peekable();
            let is_paused = match owned.peek() {
                Some(_) => owned.all(|partition| self.orders.pauses(&self.plan, partition.id, self.now)),
                None => is_whole,
            };
            if std::mem::replace(&mut guard.is_paused_by_order, is_paused) != is_paused {
                guard.active_at = self.now;
            }
        }
        let mut with_skips = Vec::new();
        for partition in self.partitions.iter_mut() {
            let is_paused = partition.lease().is_none() && self.orders.pauses(&self.plan, partition.id, self.now);
            if std::mem::replace(&mut partition.is_paused_by_order, is_paused) && !is_paused {
                partition.schedule(&mut self.runnable);
            }
            partition.has_skips &= !self.orders.skips.is_empty();
            let may_write = partition.is_confirmed && partition.leaving.is_none();
            with_skips.extend((partition.has_skips && may_write).then_some(partition.ownership));
        }
        with_skips.into_iter().for_each(|ownership| self.skip_resting(ownership));
    }

    fn skip_resting(&mut self, ownership: Ownership) {
        let partition = self.partitions.expect(ownership);
        let skips = self.orders.skips.iter().filter(|((id, _), _)| id.topic == partition.topic);
        let offsets =
            Vec::from_iter(skips.flat_map(|(_, skips)| skips).filter_map(|skip| partition.offset_of(&skip.target)));
        partition.has_skips = !offsets.is_empty() && (partition.journal.summon(&offsets) || !partition.has_caught_up());
        for entry in partition.resting(|index, _| self.orders.skip_of(partition, index).is_some()) {
            let (id, partition) = (CallId { ownership, entry }, self.partitions.expect(ownership));
            let phase = partition.ledger[entry].phase;
            match phase {
                _ if partition.is_stand_in(partition.ledger[entry].record.offset) => continue,
                Phase::Waiting => {}
                Phase::Held => partition.held_records -= 1,
                Phase::Doubted => {
                    self.guards[partition.topic].doubted.retain(|other| *other != id);
                    self.guards[partition.topic].inquiry.hops.retain(|(other, _)| *other != id);
                }
                Phase::Queued if partition.ready.contains(&entry) => partition.ready.retain(|&other| other != entry),
                Phase::Writing(_) => {}
                _ => continue,
            }
            if !matches!(phase, Phase::Writing(_)) || self.abandon_failing_writes(id) {
                self.skip(id);
            }
        }
    }

    /// Gives up a skipped record's writes if they fail, and returns whether it did.
    fn abandon_failing_writes(&mut self, id: CallId) -> bool {
        let partition = self.partitions.expect(id.ownership);
        let is_saved = self.orders.skip_of(partition, id.entry).is_some_and(|skip| skip.is_saved);
        let own = Vec::from_iter(self.writes.pending.iter().filter(|(_, pending)| pending.record == id));
        if !is_saved && own.iter().any(|(_, pending)| pending.write.kind == WriteKind::DeadLetter) {
            return false;
        }
        let all_fail = own.iter().all(|(_, pending)| pending.stage == Stage::Failing);
        partition.has_skips |= !all_fail;
        let own = Vec::from_iter(own.into_iter().map(|(id, _)| WriteId(id)).filter(|_| all_fail));
        self.orphan_writes(own);
        all_fail
    }

    /// Gives up a record that heads its lane, and that an order names.
    pub(super) fn skip(&mut self, id: CallId) {
        let partition = self.partitions.expect(id.ownership);
        partition.promote_stand_in(id.entry, Time::MAX);
        let audit = self.orders.skip_of(partition, id.entry).map(|skip| skip.audit.to_string()).unwrap_or_default();
        let mut failure = Failure::new("Skipped", format!("skipped {audit}"));
        failure.clean(&self.plan.secrets);
        let partition = self.partitions.expect(id.ownership);
        partition.discharge(id.entry, &mut self.memory);
        let (trouble, failure) = (partition.ledger[id.entry].troubled(), Arc::new(failure));
        trouble.failures.get_or_insert((failure.clone(), failure));
        if trouble.history.is_blank() {
            trouble.history.first_failure = self.now;
        }
        partition.charge(id.entry, &mut self.memory);
        self.give_up(id, Reason::Operator, None);
    }
}
