//! What each event of a history changes in the facts.

use std::collections::BTreeSet;

use resurge_core::control::{Command, Target};
use resurge_core::engine::{Commit, PartitionId};
use resurge_core::plan::Plan;
use resurge_core::progress::Standing;
use resurge_core::record::Payload;
use resurge_core::settings::{Ordering, Start};
use resurge_core::time::Time;
use resurge_core::verdict::Verdict;

use super::{Custody, Facts, Lane, Record, decode};
use crate::history::{Event, Position};

impl Facts<'_> {
    /// What must be known before an event is judged.
    pub fn prepare(&mut self, now: Time, event: &Event) {
        if let Some(custody) = &mut self.custody {
            return custody.apply(self.conditions, now, event);
        }
        match event {
            Event::Committed(id, commit) => self.prepare_commit(id, commit),
            Event::Appended(id, record) => {
                let Plan { topics, settings, .. } = self.conditions.plan;
                self.change = self.partition(*id).journal.append(record, (&topics[id.topic].name, &settings.group));
            }
            Event::Trimmed(id, before) => self.change = self.partition(*id).journal.trim(*before),
            _ => {}
        }
    }

    fn prepare_commit(&mut self, id: &PartitionId, commit: &Commit) {
        self.incoming = Some(decode(commit));
        let partition = self.partitions.entry(*id).or_default();
        let starts_at_end = self.conditions.plan.settings.start == Start::Latest && !partition.is_new;
        if starts_at_end && partition.commit.is_none() && !partition.has_had_calls {
            let before: Vec<_> = partition.unended.range(..commit.offset).copied().collect();
            before.into_iter().for_each(|offset| self.void(Position { partition: *id, offset }));
        }
    }

    /// What befalls a tier's partition may concern any record of its source.
    fn apply_to_source(&mut self, event: &Event) {
        let (Event::Assigned(_, id) | Event::Disrupted(id)) = event else { return };
        let Some(tier) = self.conditions.plan.tier(id.topic) else { return };
        for (_, partition) in self.partitions.iter_mut().filter(|(other, _)| other.topic == tier.source) {
            *if let Event::Assigned(..) = event { &mut partition.assignments } else { &mut partition.disruptions } += 1;
        }
    }

    pub fn apply(&mut self, now: Time, event: &Event) {
        self.apply_to_source(event);
        if let Some(publications) = &mut self.publications {
            let lane = if let Event::Published(position, _) = event { self.records[position].lane } else { None };
            publications.apply(event, lane.map(|(lane, _)| lane));
        }
        match *event {
            _ if self.custody.is_some() && Custody::is_about_inbox(event) => {}
            Event::Assigned(_, id) if let Some(custody) = &self.custody => {
                custody.named(id).into_iter().for_each(|position| self.die(now, position));
            }
            Event::Produced(position, ref payload) | Event::Redriven(position, ref payload) => {
                self.add(now, position, payload)
            }
            Event::Ordered(ref command) => self.take_order(command),
            Event::Deleted(position) | Event::Archived(position) => self.void(position),
            Event::Acquired(_, position, _) => self.partition(position.partition).last_activity = now,
            Event::Acknowledged(..) | Event::Lapsed(_) => {}
            Event::PartitionAdded(id) => {
                let has_begun =
                    self.partitions.iter().any(|(other, it)| other.topic == id.topic && it.commit.is_some());
                self.partition(id).is_new = has_begun;
            }
            Event::Assigned(member, id) => {
                let source = self.conditions.plan.source_of(id.topic);
                if self.guards.get(&(member, source)).is_some_and(|guard| guard.is_open) {
                    let is_own = |other: PartitionId| other == id || (source != id.topic && other.topic == source);
                    let own = self.records.iter_mut().filter(|(position, _)| is_own(position.partition));
                    own.for_each(|(_, record)| record.is_recounted |= record.call.is_some());
                }
                let partition = self.partition(id);
                partition.assignments += 1;
                partition.inherited.clone_from(&partition.commit);
                (partition.last_activity, partition.free_at) = (now, None);
                let holes = partition.commit.iter().flat_map(|map| &map.holes).map(|hole| (hole.offset, hole.failed));
                let all = holes.chain(partition.journal.parked.iter().map(|(&offset, &failed)| (offset, failed)));
                let named = all.filter(|(_, failed)| matches!(failed, Some((_, Standing::Named { .. }))));
                let record_at = |offset| {
                    partition
                        .hops
                        .get(&offset)
                        .copied()
                        .or((source == id.topic).then_some(Position { partition: id, offset }))
                };
                for position in named.filter_map(|(offset, _)| record_at(offset)).collect::<Vec<_>>() {
                    self.die(now, position);
                }
            }
            Event::CallStarted(member, position, attempt) => self.start_call(now, member, position, attempt),
            Event::CallEnded(member, position, ending) => self.end_call(now, member, position, ending),
            Event::Emitted(position, index) => {
                self.partition(position.partition).last_activity = now;
                let missing = &mut self.record(position).missing_outputs;
                if missing.remove(&index) && missing.is_empty() {
                    self.end(now, position);
                }
            }
            Event::DeadLettered(position, ..) | Event::Skipped(position, _) => self.end(now, position),
            Event::Forwarded(position, hop, _) => {
                let is_disturbed = self.is_disturbed(position);
                let record = self.record(position);
                (record.hops, record.was_forwarded) = (record.hops + 1, true);
                record.is_doubled |= is_disturbed;
                let partition = self.partition(hop.partition);
                partition.hops.insert(hop.offset, position);
                partition.last_activity = now;
            }
            Event::Committed(id, _) => {
                for (offset, position) in self.covered_hops(id).collect::<Vec<_>>() {
                    self.partition(id).hops.remove(&offset);
                    self.record(position).hops -= 1;
                }
                let commit = self.incoming.take();
                let partition = self.partition(id);
                (partition.commit, partition.expects_late_commit) = (commit, false);
            }
            Event::Guarded(member, topic, is_open) => {
                self.guards.entry((member, topic)).or_default().is_open = is_open;
                let failed = self.records.iter_mut().filter(|(position, _)| position.partition.topic == topic);
                failed.for_each(|(_, record)| record.is_recounted |= record.call.is_some());
                self.partitions.values_mut().for_each(|partition| partition.free_at = None);
            }
            Event::Observed(_, ref status, _) => {
                let has_room = self.has_room(status);
                for observed in &status.partitions {
                    let is_free = has_room && observed.problem.is_none() && now > self.faulty_until;
                    self.partition(self.partition_of(observed)).free_at = is_free.then_some(now);
                }
            }
            Event::Fault(until) => {
                self.faulty_until = self.faulty_until.max(until);
                self.partitions.values_mut().for_each(|partition| partition.free_at = None);
            }
            Event::Disrupted(id) => self.partition(id).disruptions += 1,
            Event::LateCommit(id) => self.partition(id).expects_late_commit = true,
            Event::Ousted(member, can_know) => {
                self.ousted.insert(member, can_know);
                self.lanes.iter_mut().for_each(|lane| _ = lane.running.take_if(|(runner, _)| *runner == member));
            }
            Event::Rejoined(member) => _ = self.ousted.remove(&member),
            Event::Stopping(member) => _ = self.stopping.insert(member),
            Event::Appended(id, _) => self.partition(id).last_activity = now,
            Event::Refunded(position) => self.record(position).is_recounted = true,
            Event::Rejected(position) => {
                self.fail(now, position, Verdict::Invalid, None, None, false);
                self.record(position).is_recounted = true;
            }
            Event::Published(..) | Event::Transacted | Event::Killed(_) | Event::Noticed(..) => {}
            Event::Trimmed(..) | Event::FellOut(_) | Event::Stopped(..) | Event::Note(_) => {}
        }
    }

    fn take_order(&mut self, command: &Command) {
        self.partitions.values_mut().for_each(|partition| partition.free_at = None);
        match command {
            Command::RetryNow { .. } | Command::Resume { ends_outage: true, .. } => self.is_hastened = true,
            Command::Skip { target: Target { position, .. }, .. } => {
                let topic = self.conditions.plan.topic_index(&position.topic).expect("it is in the plan");
                let record = self.record(Position {
                    partition: PartitionId { topic, partition: position.partition },
                    offset: position.offset,
                });
                (record.is_skipped, record.is_passable) = (true, true);
            }
            _ => {}
        }
    }

    fn add(&mut self, now: Time, position: Position, payload: &Payload) {
        let partition = self.partitions.entry(position.partition).or_default();
        partition.unended.insert(position.offset);
        let key = match self.conditions.plan.settings.ordering {
            Ordering::Key => payload.key(),
            Ordering::Partition => Some(&[][..]),
            Ordering::None => None,
        };
        let is_redriven = position.offset >= Position::REDRIVEN;
        let key = key.map(|key| {
            let lane = *partition.lanes.entry(key.to_vec()).or_insert(self.lanes.len());
            self.lanes.resize_with(self.lanes.len().max(lane + 1), Lane::default);
            self.lanes[lane].has_redrive |= is_redriven;
            lane
        });
        let lane = key.filter(|_| !is_redriven).map(|lane| {
            self.lanes[lane].offsets.push(position.offset);
            (lane, self.lanes[lane].offsets.len() - 1)
        });
        let record = Record {
            payload: payload.clone(),
            produced: now,
            lane,
            key,
            is_skipped: false,
            hops: 0,
            was_forwarded: false,
            is_doubled: false,
            ended: None,
            is_void: false,
            is_passable: false,
            missing_outputs: BTreeSet::new(),
            call: None,
            first_failure: None,
            failures_counted: 0,
            was_invalid: false,
            was_exhausted: false,
            deadline: None,
            immediates: 0,
            backoffs: 0,
            assignments_at_first_failure: 0,
            is_recounted: false,
            first_death: None,
            deaths: 0,
        };
        self.records.insert(position, record);
    }

    fn void(&mut self, position: Position) {
        let record = self.record(position);
        (record.is_void, record.is_passable) = (true, true);
        self.partition(position.partition).unended.remove(&position.offset);
    }

    pub(super) fn end(&mut self, now: Time, position: Position) {
        let record = self.record(position);
        record.ended = Some(now);
        record.call.iter_mut().for_each(|call| call.has_ended_it = call.ending.is_some());
        let partition = self.partition(position.partition);
        partition.unended.remove(&position.offset);
        partition.last_activity = now;
    }
}
