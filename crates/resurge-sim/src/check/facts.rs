//! What a history has established so far, about each record, key and partition.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use resurge_core::control::{Command, Target};
use resurge_core::engine::{Commit, PartitionId, PartitionStatus, Status};
use resurge_core::plan::{Plan, TopicPlan};
use resurge_core::policy::{History, Ladder};
use resurge_core::progress::{ProgressMap, Standing};
use resurge_core::record::Payload;
use resurge_core::settings::{GiveUp, Ordering, Start};
use resurge_core::time::Time;
use resurge_core::verdict::Verdict;

use super::Conditions;
use super::custody::Custody;
use super::journal::{Change, Journal};
use super::publications::Publications;
use crate::history::{Ending, Event, MemberId, Position};

pub(super) struct Facts<'a> {
    pub conditions: Conditions<'a>,
    pub records: BTreeMap<Position, Record>,
    pub partitions: BTreeMap<PartitionId, Partition>,
    pub lanes: Vec<Lane>,
    /// Each with whether it can know. Their calls are a zombie's, to which the promises of order don't reach.
    pub ousted: BTreeMap<MemberId, bool>,
    /// The members that have begun to stop in order.
    pub stopping: BTreeSet<MemberId>,
    pub faulty_until: Time,
    /// The commit that is being judged, decoded once.
    pub incoming: Option<ProgressMap>,
    /// What the append or the trim that is being judged has done.
    pub change: Change,
    /// By member and topic.
    pub guards: BTreeMap<(MemberId, usize), Guard>,
    pub last_success: Option<Time>,
    /// Whether an operator has ended waits, which may also give held records calls beyond their caps.
    pub is_hastened: bool,
    /// `None` under at-least-once.
    pub publications: Option<Publications>,
    /// `None` in a consumer group.
    pub custody: Option<Custody>,
}

#[derive(Default)]
pub(super) struct Guard {
    pub is_open: bool,
    /// The calls that have failed since one last succeeded.
    pub failures: usize,
    most_failures: usize,
}

#[derive(Default)]
pub(super) struct Partition {
    pub unended: BTreeSet<i64>,
    /// The latest stored commit.
    pub commit: Option<ProgressMap>,
    /// The commit that its owner took over from.
    pub inherited: Option<ProgressMap>,
    pub expects_late_commit: bool,
    /// In a tier, the hops that no commit covers, each with its record.
    pub hops: BTreeMap<i64, Position>,
    pub journal: Journal,
    lanes: BTreeMap<Vec<u8>, usize>,
    disruptions: u32,
    assignments: u32,
    /// Whether it was added after the group had begun.
    is_new: bool,
    has_had_calls: bool,
    pub last_activity: Time,
    /// When a record last had its first call, and its offset.
    pub latest_intake: Option<(Time, i64)>,
    /// The time of the latest status, if that showed it free to move, and nothing has disturbed it since.
    pub free_at: Option<Time>,
}

/// The records that must run one after another.
#[derive(Default)]
pub(super) struct Lane {
    pub offsets: Vec<i64>,
    /// The index of the record that an owner called last.
    pub cursor: Option<usize>,
    pub running: Option<(MemberId, i64)>,
    pub has_redrive: bool,
}

pub(super) struct Record {
    pub payload: Payload,
    pub produced: Time,
    /// Its lane, and its index there.
    pub lane: Option<(usize, usize)>,
    /// The lane that it runs alone in. A redriven record has one too, with no place in its order.
    pub key: Option<usize>,
    /// Whether an operator has skipped it.
    pub is_skipped: bool,
    /// How many of its hops no commit covers.
    pub hops: usize,
    pub was_forwarded: bool,
    /// Whether a fault may have given it a second copy, which goes through the tiers by itself.
    pub is_doubled: bool,
    pub ended: Option<Time>,
    /// Whether nothing more is owed to it: it was deleted, or lies before the group's start.
    pub is_void: bool,
    /// Whether a replay may pass over it without a call.
    pub is_passable: bool,
    missing_outputs: BTreeSet<usize>,
    /// An owner's latest call.
    pub call: Option<Call>,
    pub first_failure: Option<Time>,
    failures_counted: u32,
    pub was_invalid: bool,
    pub was_exhausted: bool,
    /// The shortest deadline among the ladders under which it was `unavailable` or `later`.
    pub deadline: Option<Duration>,
    /// Lower bounds on what its owner has counted.
    immediates: u32,
    backoffs: i32,
    pub assignments_at_first_failure: u32,
    /// Whether an outage may have given it attempts back, or a suspect's death may have used one.
    pub is_recounted: bool,
    /// When it was first in flight, or named, at a death; and at how many it may have been alone.
    pub first_death: Option<Time>,
    pub deaths: u32,
}

pub(super) struct Call {
    pub member: MemberId,
    pub attempt: u32,
    pub ending: Option<Ending>,
    /// The soonest that the next call may start.
    pub due: Time,
    /// When it ended.
    pub ended: Time,
    /// Whether the record has ended since the call began.
    pub has_ended_it: bool,
    disruptions: Option<u32>,
    assignments: u32,
}

impl<'a> Facts<'a> {
    pub fn new(conditions: Conditions<'a>) -> Self {
        let (records, partitions, ousted, stopping) = Default::default();
        Self {
            conditions,
            records,
            partitions,
            lanes: Vec::new(),
            ousted,
            stopping,
            faulty_until: Time::default(),
            incoming: None,
            change: Change::default(),
            guards: BTreeMap::new(),
            last_success: None,
            is_hastened: false,
            publications: conditions.plan.transactions.as_ref().map(|_| Publications::default()),
            custody: conditions.plan.settings.is_share().then(Custody::default),
        }
    }

    pub fn ladder(&self, position: Position, rule: Option<usize>) -> &'a Ladder {
        self.conditions.plan.topics[position.partition.topic].policy.ladder(rule)
    }

    /// Whether a fault may have wiped out what the owner knew of the record's latest call.
    pub fn is_disturbed(&self, position: Position) -> bool {
        if let Some(custody) = &self.custody {
            return self.conditions.maps_overflow || custody.is_disturbed(position);
        }
        let disruptions = Some(self.partitions[&position.partition].disruptions);
        self.conditions.maps_overflow
            || self.records[&position].is_doubled
            || self.records[&position].call.as_ref().is_none_or(|call| call.disruptions != disruptions)
    }

    pub fn has_moved_since_call(&self, position: Position) -> bool {
        let assignments = self.partitions[&position.partition].assignments;
        self.custody.is_some()
            || self.records[&position].call.as_ref().is_none_or(|call| call.assignments != assignments)
    }

    /// Its delivery count, if it is the broker that retries it.
    pub fn deliveries(&self, position: Position) -> Option<u16> {
        let custody =
            self.custody.as_ref().filter(|_| self.conditions.plan.owned_topic(position.partition.topic).is_none())?;
        Some(custody.deliveries.get(&position)?.1)
    }

    /// Whether enough calls have failed for a guard to have probed.
    pub fn has_probed(&self) -> bool {
        self.guards.values().any(|guard| guard.most_failures >= 3)
    }

    pub fn gives_up_by(&self, position: Position, choice: GiveUp) -> bool {
        self.conditions.plan.topics[position.partition.topic].policy.ladders().any(|ladder| ladder.give_up == choice)
    }

    /// Whether it may have stopping its member under `give_up = "stop"`, which the next owner answers with a call.
    pub fn may_have_restarted(&self, position: Position) -> bool {
        self.gives_up_by(position, GiveUp::Stop)
            && self.records[&position].is_passable
            && self.has_moved_since_call(position)
    }

    pub fn has_moved_since_first_failure(&self, position: Position) -> bool {
        self.custody.is_some()
            || self.records[&position].was_forwarded
            || self.records[&position].assignments_at_first_failure != self.partitions[&position.partition].assignments
    }

    /// Whether a member could start another call. One that waits to be named takes a place too.
    pub fn has_room(&self, status: &Status) -> bool {
        let is_crowded_out =
            |it: &PartitionStatus| it.problem.as_ref().is_some_and(|problem| problem.contains("`concurrency`"));
        status.partitions.iter().map(|it| it.running).sum::<usize>() < self.conditions.plan.settings.concurrency
            && !status.partitions.iter().any(is_crowded_out)
    }

    pub fn partition_of(&self, status: &PartitionStatus) -> PartitionId {
        let is_named = |topic: &TopicPlan| {
            *topic.name == status.topic || topic.journal.as_ref().is_some_and(|it| *it.topic == status.topic)
        };
        let topic =
            self.conditions.plan.topics.iter().position(is_named).or(self.conditions.plan.index_of(&status.topic));
        PartitionId { topic: topic.expect("a member reads only the plan's topics"), partition: status.partition }
    }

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

    /// The hops that the commit which is being judged newly covers, each with its record.
    pub fn covered_hops(&self, id: PartitionId) -> impl Iterator<Item = (i64, Position)> + '_ {
        let hops = self.partitions.get(&id).into_iter().flat_map(|partition| &partition.hops);
        hops.map(|(&offset, &record)| (offset, record))
            .filter(|(offset, _)| self.incoming.as_ref().is_some_and(|map| map.covers(*offset)))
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

    fn partition(&mut self, id: PartitionId) -> &mut Partition {
        self.partitions.entry(id).or_default()
    }

    fn record(&mut self, position: Position) -> &mut Record {
        self.records.get_mut(&position).expect("`no loss` refuses a record that was never produced")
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

    /// The record was in flight or named when a process died. The engine books that as an `unavailable` at most.
    fn die(&mut self, now: Time, position: Position) {
        let deadline = self.ladder(position, None).deadline;
        let assignments = self.partition(position.partition).assignments;
        let record = self.record(position);
        record.is_recounted = true;
        record.failures_counted += 1;
        (record.first_death, record.deaths) = (record.first_death.or(Some(now)), record.deaths + 1);
        if record.first_failure.is_none() {
            (record.first_failure, record.assignments_at_first_failure) = (Some(now), assignments);
        }
        (record.deadline, record.is_passable) =
            (Some(record.deadline.map_or(deadline, |other| other.min(deadline))), true);
    }

    fn void(&mut self, position: Position) {
        let record = self.record(position);
        (record.is_void, record.is_passable) = (true, true);
        self.partition(position.partition).unended.remove(&position.offset);
    }

    fn end(&mut self, now: Time, position: Position) {
        let record = self.record(position);
        record.ended = Some(now);
        record.call.iter_mut().for_each(|call| call.has_ended_it = call.ending.is_some());
        let partition = self.partition(position.partition);
        partition.unended.remove(&position.offset);
        partition.last_activity = now;
    }

    fn start_call(&mut self, now: Time, member: MemberId, position: Position, attempt: u32) {
        let (is_disturbed, is_zombie) =
            (self.is_disturbed(position) || self.may_have_restarted(position), self.ousted.contains_key(&member));
        let (is_first, has_tiers) = (self.record(position).call.is_none(), !self.conditions.plan.tiers.is_empty());
        let partition = self.partition(position.partition);
        (partition.has_had_calls, partition.last_activity) = (true, now);
        if is_first {
            partition.latest_intake = Some((now, position.offset));
        }
        let (disruptions, assignments) = (Some(partition.disruptions), partition.assignments);
        let record = self.record(position);
        // The hop of an earlier call may be stored, or on its way.
        record.is_doubled |= has_tiers && (is_zombie || (is_disturbed && record.first_failure.is_some()));
        if is_zombie {
            record.is_passable = true;
            record.call.iter_mut().for_each(|call| call.disruptions = None);
            return;
        }
        if is_disturbed || record.is_recounted {
            (record.immediates, record.backoffs) = (0, 0);
        }
        record.call = Some(Call {
            member,
            attempt,
            ending: None,
            due: now,
            ended: now,
            has_ended_it: false,
            disruptions,
            assignments,
        });
        let (lane, key) = (record.lane, record.key);
        lane.into_iter().for_each(|(lane, index)| self.lanes[lane].cursor = Some(index));
        key.into_iter().for_each(|lane| self.lanes[lane].running = Some((member, position.offset)));
    }

    fn end_call(&mut self, now: Time, member: MemberId, position: Position, ending: Ending) {
        let is_zombie = self.ousted.contains_key(&member);
        self.partition(position.partition).last_activity = now;
        if let Some(lane) = self.records[&position].key {
            self.lanes[lane].running.take_if(|running| *running == (member, position.offset));
        }
        // In a share group its next call may be any member's.
        let is_open = self.guards.iter().any(|(&(other, topic), guard)| {
            guard.is_open && topic == position.partition.topic && (other == member || self.custody.is_some())
        });
        // With no retry topic, a call is cancelled when its lock runs out.
        let is_harmless = matches!(ending, Ending::Handled(_))
            || (ending == Ending::Cancelled && self.deliveries(position).is_none());
        let guard = self.guards.entry((member, position.partition.topic)).or_default();
        match ending {
            Ending::Handled(_) => (guard.failures, self.last_success) = (0, Some(now)),
            Ending::Died => self.die(now, position),
            _ => {}
        }
        let guard = self.guards.entry((member, position.partition.topic)).or_default();
        guard.failures += usize::from(!is_harmless);
        guard.most_failures = guard.most_failures.max(guard.failures);
        self.record(position).is_recounted |= is_open;
        let due = match ending {
            Ending::Failed { verdict, rule, after } => self.fail(now, position, verdict, rule, after, is_zombie),
            _ => now,
        };
        let record = self.record(position);
        match &mut record.call {
            Some(call) if is_zombie => call.disruptions = None,
            Some(call) => (call.ending, call.due, call.ended) = (Some(ending), due, now),
            None => {}
        }
        match ending {
            Ending::Handled(0) => self.end(now, position),
            Ending::Handled(outputs) if !is_zombie || record.missing_outputs.is_empty() => {
                record.missing_outputs.extend(0..outputs)
            }
            _ => {}
        }
    }

    /// Books a failure, and returns the soonest that the documented ladder lets the next call start.
    fn fail(
        &mut self,
        now: Time,
        position: Position,
        verdict: Verdict,
        rule: Option<usize>,
        after: Option<Duration>,
        is_zombie: bool,
    ) -> Time {
        let (ladder, assignments) = (self.ladder(position, rule), self.partition(position.partition).assignments);
        let deadline_has_moved = self.conditions.clocks_differ && self.has_moved_since_first_failure(position);
        let record = self.record(position);
        if record.first_failure.is_none() {
            (record.first_failure, record.assignments_at_first_failure) = (Some(now), assignments);
        }
        match verdict {
            Verdict::Invalid => {
                record.was_invalid = true;
                record.failures_counted += 1;
            }
            Verdict::Transient | Verdict::Retry => {
                record.failures_counted += 1;
                record.was_exhausted |= record.failures_counted >= ladder.attempts;
            }
            Verdict::Unavailable | Verdict::Later => {
                record.deadline = Some(record.deadline.map_or(ladder.deadline, |other| other.min(ladder.deadline)));
            }
            Verdict::Ok | Verdict::Stop => {}
        }
        if ladder.is_tiered {
            // A hop has only its attempts, which then decide the delay.
            record.backoffs = 0;
        }
        record.is_passable |= record.was_invalid || record.was_exhausted || record.deadline.is_some();

        let asked = after.filter(|wait| !wait.is_zero());
        match (verdict, asked) {
            _ if is_zombie => now,
            (Verdict::Ok | Verdict::Stop | Verdict::Invalid, _) => now,
            (Verdict::Transient, None)
                if record.immediates < ladder.immediate || (ladder.is_tiered && ladder.immediate > 0) =>
            {
                record.immediates += 1;
                now
            }
            (Verdict::Later, Some(_)) if deadline_has_moved => now,
            (Verdict::Later, Some(wait)) => (now + wait).min(record.first_failure.unwrap_or(now) + ladder.deadline),
            _ => {
                let attempt = record.call.as_ref().map_or(1, |call| call.attempt);
                if ladder.is_tiered && matches!(verdict, Verdict::Transient | Verdict::Retry) {
                    // A last attempt that is given back waits as the one before it did.
                    record.backoffs = (attempt.min(ladder.attempts - 1) as i32 - 1).max(0);
                }
                let delay = (ladder.initial.as_secs_f64() * ladder.multiplier.powi(record.backoffs.min(64)))
                    .min(ladder.max.as_secs_f64());
                let delay = if ladder.is_tiered { ladder.delay(record.backoffs as u32).as_secs_f64() } else { delay };
                record.backoffs += 1;
                now + Duration::from_secs_f64(delay * (1.0 - ladder.jitter))
                    .max(asked.unwrap_or_default().min(ladder.max))
            }
        }
    }
}

/// A commit as a new owner would take it. Times in it stay as the writer's clock had them.
pub(super) fn decode(commit: &Commit) -> ProgressMap {
    ProgressMap::of(commit).0
}

/// What a commit says of a record's failures.
pub(super) fn failure_in(map: &Option<ProgressMap>, offset: i64) -> Option<(History, Standing)> {
    map.as_ref()?.hole(offset)?.failed
}

/// Whether a new owner would pass over `offset`.
pub(super) fn covers(map: &ProgressMap, offset: i64) -> bool {
    offset >= Position::REDRIVEN || map.covers(offset)
}
