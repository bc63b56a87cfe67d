//! Share groups. ARCHITECTURE.md has the rules that this keeps.
//!
//! A *poller* is one of the process's members of the share group. What it acquires becomes [`leases`], which run like
//! partitions. What a lease can't finish goes to the retry topic as [`requests`], which an [`inbox`] takes up.

mod inbox;
mod leases;
mod polls;
mod requests;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::writes::REPORT_INTERVAL;
use super::{Action, Engine, Notice, PartitionId};
use crate::plan::Plan;
use crate::record::{Fetched, Source};
use crate::share::{POLLERS, ShareFacts};
use crate::time::Time;
pub(super) use inbox::Inbox;
pub(super) use leases::Lease;
use polls::Intake;
use requests::Outbox;
pub(super) use requests::longest_stand_in;

/// The longest that an acknowledgement waits for the rest of its batch. A crash repeats the calls of about this long.
const ACK_DELAY: Duration = Duration::from_millis(50);

/// Redelivered records come in many small batches. None is left once none has come for this long.
const REDELIVERY_GAP: Duration = Duration::from_millis(200);

/// Calls wait no longer for a run of them, since another kind of member may release records without end.
const REDELIVERY_WAIT_MAX: Duration = Duration::from_secs(5);

/// Records of one partition that a poll has acquired.
#[derive(Clone, Debug)]
pub struct Acquired {
    /// Their partition.
    pub partition: PartitionId,
    /// How often the broker has now handed each of them out.
    pub delivery_count: u16,
    /// The records, in the order of their offsets.
    pub records: Vec<Fetched>,
    /// The offsets that can't be read, each with the client's words.
    pub unreadable: Vec<(i64, String)>,
}

/// What a member tells the broker of a record that it holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ack {
    /// It is handled, or is in the retry topic.
    Accept,
    /// It is to be delivered again.
    Release,
    /// It is dead-lettered, or skipped.
    Reject,
}

/// A process's part in a share group. Totals count from its start.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[non_exhaustive]
pub struct ShareStatus {
    /// The group's lock, in milliseconds.
    pub lock_ms: u64,
    /// The group's delivery limit.
    pub delivery_limit: u16,
    /// Acknowledgements that were sent, by kind.
    pub acknowledged: BTreeMap<String, u64>,
    /// Acknowledgements that failed, so that their records were delivered again.
    pub acknowledgement_failures: u64,
    /// Records that were acquired with a delivery count above 1.
    pub redelivered: u64,
    /// What keeps it from taking the new records of some topic, or from retrying.
    pub problem: Option<String>,
}

pub(super) struct Shares {
    /// Nothing is polled until they are known.
    facts: Option<ShareFacts>,
    pollers: [Poller; POLLERS],
    topics: Vec<Topic>,
    pub outbox: Outbox,
    lease_count: usize,
    /// Whether the consumer group has answered with an assignment.
    pub has_joined: bool,
    /// When polls begin, whether or not the retry topics have been found to be ours.
    opens_at: Time,
    poll_error: Option<(String, Time)>,
    /// From when and until when redelivered records are expected.
    redeliveries: Range<Time>,
    acknowledged: [u64; 3],
    acknowledgement_failures: u64,
    redelivered: u64,
}

#[derive(Default)]
struct Poller {
    /// The topics that it is in the group for.
    subscribed: Vec<usize>,
    is_polling: bool,
    /// How many of its records have no acknowledgement yet.
    unsettled: usize,
    acks: Vec<(PartitionId, i64, Ack)>,
    acks_due: Time,
}

#[derive(Default)]
struct Topic {
    id: u128,
    sources: BTreeMap<i32, Arc<Source>>,
    intake: Intake,
}

impl Shares {
    pub fn new(plan: &Plan, now: Time) -> Self {
        let has_journal = plan.topics.iter().any(|topic| topic.journal.is_some());
        Self {
            facts: None,
            pollers: Default::default(),
            topics: plan.topics.iter().map(|_| Topic::default()).collect(),
            outbox: Outbox::default(),
            lease_count: 0,
            has_joined: false,
            opens_at: if has_journal { now + polls::JOINING_TIME_MAX } else { now },
            poll_error: None,
            redeliveries: Time::EPOCH..Time::EPOCH,
            acknowledged: [0; 3],
            acknowledgement_failures: 0,
            redelivered: 0,
        }
    }

    pub fn source(&mut self, plan: &Plan, id: PartitionId) -> Arc<Source> {
        let Topic { id: topic_id, sources, .. } = &mut self.topics[id.topic];
        let new = || Source::new(&plan.settings.group, plan.topics[id.topic].name.clone(), *topic_id, id.partition);
        sources.entry(id.partition).or_insert_with(|| Arc::new(new())).clone()
    }

    /// Whether a record that was acquired is yet to end, or to reach the retry topic.
    pub fn is_settling(&self) -> bool {
        self.lease_count > 0 || !self.outbox.is_empty() || self.pollers.iter().any(|poller| !poller.acks.is_empty())
    }

    fn expect_redeliveries(&mut self, now: Time) {
        let start = if now > self.redeliveries.end { now } else { self.redeliveries.start };
        self.redeliveries = start..now + REDELIVERY_GAP;
    }

    fn calls_resume_at(&self) -> Time {
        self.redeliveries.end.min(self.redeliveries.start + REDELIVERY_WAIT_MAX)
    }

    #[inline]
    fn acknowledge(&mut self, poller: usize, (id, offset): (PartitionId, i64), ack: Ack, now: Time) {
        let poller = &mut self.pollers[poller];
        if poller.acks.is_empty() {
            poller.acks_due = now + ACK_DELAY;
        }
        poller.acks.push((id, offset, ack));
        poller.unsettled -= 1;
        self.acknowledged[ack as usize] += 1;
    }
}

/// The engine's shares, in code that runs only in a share group. A macro, since it borrows one field.
macro_rules! shares {
    ($engine:ident) => {
        $engine.shares.as_deref_mut().expect("the group is a share group")
    };
}
use shares;

impl Engine {
    /// What the brokers say of the share group now. The driver asks every few seconds, since operators can change it.
    pub fn handle_share_described(&mut self, facts: ShareFacts) {
        shares!(self).facts = Some(facts);
    }

    /// Kafka's id for one of a share group's source topics.
    pub fn handle_source_described(&mut self, topic: usize, topic_id: u128) {
        let topic = &mut shares!(self).topics[topic];
        if std::mem::replace(&mut topic.id, topic_id) != topic_id {
            topic.sources.clear();
        }
    }

    /// The broker hasn't taken this many acknowledgements. Nothing is lost, since it delivers their records again.
    pub fn handle_acknowledging_failed(&mut self, count: usize, error: String) {
        shares!(self).acknowledgement_failures += count as u64;
        if self.now >= self.writes.report_at {
            self.writes.report_at = self.now + REPORT_INTERVAL;
            self.notify(Notice::AcknowledgingFailed(count, error));
        }
    }

    /// Whether calls wait for redelivered records to be parked. One of those calls may be what kills its process, and
    /// each death costs the records that it holds a delivery.
    #[inline]
    pub(super) fn holds_calls(&self) -> bool {
        self.shares.as_ref().is_some_and(|shares| shares.outbox.redelivered > 0 || self.now < shares.calls_resume_at())
    }

    /// Returns whether a call may have become possible.
    pub(super) fn drive_shares(&mut self) -> bool {
        if self.shares.is_none() {
            return false;
        }
        let has_moved = self.drive_leases();
        for (number, poller) in shares!(self).pollers.iter_mut().enumerate() {
            if !poller.acks.is_empty() && (poller.unsettled == 0 || self.now >= poller.acks_due) {
                self.actions.push_back(Action::Acknowledge(number, std::mem::take(&mut poller.acks)));
            }
        }
        self.drive_polls();
        has_moved
    }

    pub(super) fn next_share_deadline(&self) -> Option<Time> {
        let shares = self.shares.as_ref()?;
        let pollers = shares.pollers.iter().filter(|poller| !poller.acks.is_empty());
        let leases = self.partitions.iter().filter_map(|partition| partition.lease()).flat_map(Lease::deadlines);
        pollers
            .map(|poller| poller.acks_due)
            .chain(leases)
            .chain([shares.calls_resume_at()])
            .filter(|&time| time > self.now)
            .min()
    }

    pub(super) fn share_status(&self) -> Option<ShareStatus> {
        let shares = self.shares.as_ref()?;
        Some(ShareStatus {
            lock_ms: shares.facts.map_or(0, |facts| facts.lock.as_millis() as u64),
            delivery_limit: shares.facts.map_or(0, |facts| facts.delivery_limit),
            acknowledged: ["accept", "release", "reject"]
                .map(str::to_owned)
                .into_iter()
                .zip(shares.acknowledged)
                .collect(),
            acknowledgement_failures: shares.acknowledgement_failures,
            redelivered: shares.redelivered,
            problem: self.intake_problem(shares),
        })
    }
}
