//! What is watched for operators: stalls, how far behind a partition is, and how long calls take.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::entry::Phase;
use super::partition::{Partition, Role};
use super::{Engine, PartitionId};
use crate::alerts::AlertKind;
use crate::plan::Plan;
use crate::time::{Human, Time};

/// Work that can't move for this long is stalled. A change of leader or a rebalance usually takes less.
const STALL: Duration = Duration::from_secs(10);

/// A retry is overdue once it has been due for this long.
const OVERDUE: Duration = Duration::from_secs(5);

/// Overdue retries are counted up to this many for each partition, which bounds the cost of a status.
const OVERDUE_COUNTED_MAX: usize = 10_000;

/// The upper bounds of the buckets of [`Latency`], in milliseconds.
pub const LATENCY_BOUNDS: [u64; 13] = [1, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10_000, 30_000];

/// How long calls have taken.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Latency {
    /// How many calls fell in each bucket of [`LATENCY_BOUNDS`], and then beyond them.
    pub buckets: [u64; LATENCY_BOUNDS.len() + 1],
    /// Their times together.
    pub total_micros: u64,
}

impl Latency {
    #[inline]
    pub(super) fn add(&mut self, micros: u64) {
        self.buckets[LATENCY_BOUNDS.iter().take_while(|&&bound| micros > 1000 * bound).count()] += 1;
        self.total_micros = self.total_micros.wrapping_add(micros);
    }
}

/// Work that waits while nothing moves.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Stall {
    /// The source topic.
    pub topic: String,
    /// For how many milliseconds it has stood still.
    pub lasted_ms: u64,
    /// Why.
    pub cause: String,
}

/// How far behind a partition of a consumer group is.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Extent {
    /// The records that wait for their first turn. Those that have failed, and those behind one of their key, don't count.
    pub records: u64,
    /// The age of the oldest of them, in milliseconds.
    pub age_ms: u64,
    /// The milliseconds until retention may delete its oldest unfinished record; `None` if it never does by time.
    pub retention_left_ms: Option<u64>,
}

pub(super) struct Watch {
    topics: Vec<TopicWatch>,
    /// Why the group refuses us, until it takes us again.
    pub group_error: Option<String>,
    pub latency: Latency,
}

#[derive(Clone, Default)]
struct TopicWatch {
    /// Why it can't be described, and since when.
    error: Option<(String, Time)>,
    retention: Option<Duration>,
    /// Since when something that concerns the whole topic has held it up.
    blocked_since: Option<Time>,
    is_announced: bool,
}

#[derive(Default)]
pub(super) struct PartitionWatch {
    /// Whether a record has ended since the last tick.
    pub has_moved: bool,
    /// The timestamp of the latest record that was fetched.
    pub read_timestamp: i64,
    blocked_since: Option<Time>,
    /// Its end offset, as last heard.
    end: i64,
    /// When all up to its end had last been fetched.
    caught_up_at: Time,
}

impl Watch {
    pub fn new(plan: &Plan) -> Self {
        Self { topics: vec![TopicWatch::default(); plan.topics.len()], group_error: None, latency: Latency::default() }
    }
}

impl Partition {
    pub fn overdue(&self, now: Time) -> usize {
        let is_overdue = |due: Time| due > Time::from_millis(1) && due + OVERDUE < now;
        let ready = self.ready.iter().filter(|&&index| is_overdue(self.ledger[index].due())).count();
        // The soonest is among the first, so when none of those is overdue, there is no need to look at a million.
        let has_any = self.journal.away().take(16).any(|slot| is_overdue(slot.due));
        let away = self.journal.away().take(if has_any { OVERDUE_COUNTED_MAX } else { 0 });
        let hops = self.backlog_dues(now).take(OVERDUE_COUNTED_MAX).take_while(|&due| is_overdue(due)).count();
        ready + hops + away.filter(|slot| is_overdue(slot.due)).count()
    }

    /// How many offsets lie between what it has fetched and its end.
    pub fn unfetched(&self) -> usize {
        self.next_offset.map_or(0, |next| (self.watch.end - next).max(0) as usize)
    }

    pub fn stalled_for(&self, now: Time) -> Option<Duration> {
        self.watch.blocked_since.map(|since| now.since(since)).filter(|&lasted| lasted >= STALL)
    }

    /// For how long its oldest call has run.
    pub fn longest_call(&self, now: Time) -> Duration {
        let running = self.ledger.all().filter(|(_, entry)| entry.phase == Phase::Running);
        running.map(|(_, entry)| now.since(entry.since)).max().unwrap_or_default()
    }
}

impl Engine {
    /// Whether the brokers have answered about a source topic. The driver asks every few seconds, so that a member
    /// which is cut off shows that though it has nothing to do.
    pub fn handle_topic_reached(&mut self, topic: usize, asked_at: Time, result: Result<(), String>) {
        let error = &mut self.watch.topics[topic].error;
        let since = error.as_ref().map_or(asked_at, |(_, since)| *since);
        *error = result.err().map(|text| (text, since));
    }

    /// After how long a source topic deletes its records.
    pub fn handle_retention_described(&mut self, topic: usize, retention: Option<Duration>) {
        self.watch.topics[topic].retention = retention;
    }

    /// Where an owned partition ends now.
    pub fn handle_end_described(&mut self, id: PartitionId, end: i64) {
        self.partitions.find(id).into_iter().for_each(|partition| partition.watch.end = end);
    }

    /// The group has refused this member, which the client goes on trying to join.
    pub fn handle_group_refused(&mut self, error: String) {
        self.watch.group_error = Some(error);
    }

    /// `None` for a tier, and in a share group, whose broker doesn't tell its members.
    pub(super) fn extent(&self, partition: &Partition) -> Option<Extent> {
        let Partition { role: Role::Source, watch, ledger, backlog, ready, .. } = partition else { return None };
        let untried = || ready.iter().filter(|&&it| ledger.is_hole(it) && ledger[it].trouble.is_none());
        let unfetched = partition.unfetched();
        let fetched = untried().map(|&index| &ledger[index].record).next().or(backlog.front());
        // The records that aren't fetched yet are younger than both of these.
        let since = (watch.read_timestamp.max(0) as u64).max(watch.caught_up_at.millis());
        let oldest = fetched.map(|it| it.timestamp).or((unfetched > 0).then_some(since as i64));
        let age = |timestamp: Option<i64>| {
            timestamp.filter(|&it| it > 0).map_or(0, |it| self.now.millis().saturating_sub(it as u64))
        };
        let unfinished = ledger.holes().next().map(|(_, entry)| entry.record.timestamp).or(oldest);
        let retention = self.watch.topics[partition.topic].retention;
        Some(Extent {
            records: unfetched as u64 + (backlog.len() + untried().count()) as u64,
            age_ms: age(oldest),
            retention_left_ms: retention.map(|it| (it.as_millis() as u64).saturating_sub(age(unfinished))),
        })
    }

    fn is_blocked(&self, partition: &Partition) -> bool {
        let Partition { journal, watch, .. } = partition;
        let has_error = partition.fetch_error.is_some()
            || partition.commit_error.is_some()
            || journal.error.is_some()
            || journal.read_error().is_some()
            || !partition.is_confirmed;
        let is_limited = self.running >= self.plan.settings.concurrency
            || self.limiters.iter().any(|limiter| limiter.blocks(partition.ownership));
        let is_still = !watch.has_moved && partition.running == 0 && !is_limited;
        let has_work =
            partition.next_due(self.now).is_some() || !partition.ready.is_empty() || partition.write_cost > 0;
        has_error || (!partition.is_paused_by_order && (partition.held_records > 0 || (is_still && has_work)))
    }

    /// What holds up a whole topic.
    fn obstacle_of(&self, topic: usize) -> Option<String> {
        let (watch, guard) = (&self.watch.topics[topic], &self.guards[topic]);
        let name = &self.plan.topics[topic].name;
        let reaching =
            watch.error.as_ref().map(|(error, _)| format!("the brokers don't give access to {name}: {error}"));
        reaching
            .or_else(|| Some(format!("the group refuses this member: {}", self.watch.group_error.as_ref()?)))
            .or_else(|| self.transaction_problem())
            .or_else(|| self.intake_error(topic))
            .or_else(|| self.topic_problem(guard).filter(|_| !guard.is_paused_by_order))
    }

    pub(super) fn stall(&self, topic: usize) -> Option<Stall> {
        let watch = &self.watch.topics[topic];
        let whole = watch.blocked_since.map(|since| self.now.since(since)).filter(|&lasted| lasted >= STALL);
        let of_whole = whole.and_then(|lasted| Some((lasted, self.obstacle_of(topic)?)));
        let (lasted, cause) = of_whole
            .or_else(|| {
                let failing = self.writes.pending.iter().map(|(_, pending)| pending).find(|pending| {
                    let is_own = self.partitions.get(pending.record.ownership).is_some_and(|it| it.topic == topic);
                    is_own && pending.failing_since.is_some_and(|since| self.now.since(since) >= STALL)
                });
                let pending = failing?;
                let ((id, offset), error) =
                    (pending.write.source, pending.error.as_deref().unwrap_or("it is tried again"));
                let name = self.plan.tier(id.topic).map_or(&self.plan.topics[topic].name, |tier| &tier.name);
                let position = format!("{name}/{}@{offset}", id.partition);
                Some((
                    self.now.since(pending.failing_since?),
                    format!("writing {position} to {} fails: {error}", pending.write.topic),
                ))
            })
            .or_else(|| {
                let own = self.partitions.iter().filter(|partition| partition.topic == topic);
                let (lasted, partition) =
                    own.filter_map(|it| Some((it.stalled_for(self.now)?, it))).max_by_key(|it| it.0)?;
                let held = (partition.held_records > 0)
                    .then(|| format!("{} records are held for an operator", partition.held_records));
                let cause = self.problem(partition).or(held).unwrap_or("its writes are unconfirmed".to_owned());
                Some((lasted, format!("{}: {cause}", partition.source)))
            })?;
        Some(Stall { topic: self.plan.topics[topic].name.to_string(), lasted_ms: lasted.as_millis() as u64, cause })
    }

    /// Called at each tick.
    pub(super) fn watch_for_stalls(&mut self) {
        for slot in 0..self.partitions.slots.capacity() {
            let Some(is_blocked) = self.partitions.slots.get(slot).map(|it| self.is_blocked(it)) else { continue };
            let Partition { watch, next_offset, .. } = &mut self.partitions.slots[slot];
            (watch.blocked_since, watch.has_moved) =
                (is_blocked.then(|| watch.blocked_since.unwrap_or(self.now)), false);
            if watch.end > 0 && *next_offset >= Some(watch.end) {
                watch.caught_up_at = self.now;
            }
        }
        for topic in 0..self.watch.topics.len() {
            let (is_blocked, watch) = (self.obstacle_of(topic).is_some(), &mut self.watch.topics[topic]);
            let since = watch.blocked_since.or(watch.error.as_ref().map(|(_, since)| *since));
            watch.blocked_since = is_blocked.then(|| since.unwrap_or(self.now));
            // A guard has alerts of its own.
            let is_guarded = self.guards[topic].is_open() || self.guards[topic].is_tripped;
            if self.stopping.is_some() || (is_guarded && watch.error.is_none()) {
                continue;
            }
            let (stall, name) = (self.stall(topic), &self.plan.topics[topic].name);
            match (std::mem::replace(&mut self.watch.topics[topic].is_announced, stall.is_some()), stall) {
                (false, Some(Stall { lasted_ms, cause, .. })) => {
                    let lasted = Human(Duration::from_millis(lasted_ms));
                    self.alerter.raise(
                        AlertKind::Stalled,
                        name,
                        format!("stalled for {lasted}: {cause}. See `resurge status`"),
                    );
                }
                (true, None) => self.alerter.raise(AlertKind::Moving, name, "the stall is over".to_owned()),
                _ => {}
            }
        }
    }
}
