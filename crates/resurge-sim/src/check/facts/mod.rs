//! What a history has established so far, about each record, key and partition.

mod calls;
mod events;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use resurge_core::engine::{Commit, PartitionId, PartitionStatus, Status};
use resurge_core::plan::TopicPlan;
use resurge_core::policy::{History, Ladder};
use resurge_core::progress::{ProgressMap, Standing};
use resurge_core::record::Payload;
use resurge_core::settings::GiveUp;
use resurge_core::time::Time;

use super::Conditions;
use super::custody::Custody;
use super::journal::{Change, Journal};
use super::publications::Publications;
use crate::history::{Ending, MemberId, Position};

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

    /// The hops that the commit which is being judged newly covers, each with its record.
    pub fn covered_hops(&self, id: PartitionId) -> impl Iterator<Item = (i64, Position)> + '_ {
        let hops = self.partitions.get(&id).into_iter().flat_map(|partition| &partition.hops);
        hops.map(|(&offset, &record)| (offset, record))
            .filter(|(offset, _)| self.incoming.as_ref().is_some_and(|map| map.covers(*offset)))
    }

    fn partition(&mut self, id: PartitionId) -> &mut Partition {
        self.partitions.entry(id).or_default()
    }

    fn record(&mut self, position: Position) -> &mut Record {
        self.records.get_mut(&position).expect("`no loss` refuses a record that was never produced")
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
