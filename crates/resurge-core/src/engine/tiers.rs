//! Spring's retry topics: reading a tier like a source whose records bring their failures, and forwarding a record.

use std::sync::Arc;
use std::time::Duration;

use super::entry::Trouble;
use super::guard::State;
use super::memory::Memory;
use super::partition::{Partition, Role};
use super::{CallId, Engine, Write, WriteKind};
use crate::journal::{self, Entry, Parked, Request};
use crate::plan::WAIT_MAX;
use crate::policy::History;
use crate::progress::Standing;
use crate::record::{Delivery, Fetched, Header, Headers, Payload, Redrive};
use crate::secrets::Secrets;
use crate::spring::{Failed, Hop, HopReader};
use crate::time::Time;
use crate::topics::TopicFacts;
use crate::verdict::Failure;

/// A writer's clock that is further ahead than this doesn't make a wait longer.
const SKEW_MAX: Duration = Duration::from_secs(60);

pub(super) struct Tier {
    pub reader: HopReader,
    secrets: Secrets,
    /// An operator has ended the waits of the hops that were written by then.
    hastened_at: Time,
}

impl Tier {
    fn due(&self, record: &Fetched, now: Time) -> Time {
        let written = Time::from_millis(record.timestamp.max(1) as u64);
        let due = Hop(record).due().minus(written.since(now + SKEW_MAX)).min(now + WAIT_MAX);
        if written <= self.hastened_at { Time::EPOCH } else { due }
    }
}

impl Partition {
    pub fn tier(&self) -> Option<&Tier> {
        if let Role::Tier(tier) = &self.role { Some(tier) } else { None }
    }

    /// The next record to enter the ledger, unless that is a hop which isn't due.
    pub fn next_due(&self, now: Time) -> Option<&Fetched> {
        self.backlog.front().filter(|record| self.tier().is_none_or(|tier| tier.due(record, now) <= now))
    }

    /// The due times of a tier's hops that are yet to enter the ledger.
    pub fn backlog_dues(&self, now: Time) -> impl Iterator<Item = Time> {
        self.tier().into_iter().flat_map(move |tier| self.backlog.iter().map(move |record| tier.due(record, now)))
    }

    pub fn hasten_hops(&mut self, now: Time) {
        if let Role::Tier(tier) = &mut self.role {
            tier.hastened_at = now;
        }
    }

    /// Whether a record has come with failures. All of a tier's have, so theirs can't be the sign of an outage.
    pub fn has_brought_failures(&self, index: u32) -> bool {
        self.tier().is_some() && Hop(&self.ledger[index].record).attempts() > 0
    }

    /// Gives a new entry what its hop says of its failures, unless the progress map has later ones.
    #[cold]
    pub fn adopt_hop(&mut self, index: u32, memory: &mut Memory, now: Time) {
        let (Role::Tier(tier), entry) = (&self.role, &self.ledger[index]) else { return };
        let hop = Hop(&entry.record);
        let history = match hop.attempts() {
            0 => History::BLANK,
            attempts => History { attempts, ..History::new(hop.first_failure().min(now)) },
        };
        let brought = (history, Standing::Due(tier.due(&entry.record, now)));
        let mut trouble = Trouble::new(entry.trouble.as_ref().map_or(brought, |it| (it.history, it.standing)));
        trouble.failures = hop.failure().map(|mut failure| {
            failure.clean(&tier.secrets);
            failure.message.shrink_to_fit();
            // Whether it quotes the record is no longer known.
            let latest = Arc::new(failure.private());
            (hop.first_error().map_or(latest.clone(), |first| Arc::new(Failure::new(first, ""))), latest)
        });
        self.discharge(index, memory);
        self.ledger[index].trouble = Some(trouble);
        self.charge(index, memory);
    }
}

impl Engine {
    /// What Kafka says at the start of a topic that is read or written.
    pub fn handle_topic_found(&mut self, name: &Arc<str>, facts: &TopicFacts) {
        self.writes.partition_counts.insert(name.clone(), facts.partitions);
        if let Some(source) = self.plan.topic_index(name).filter(|_| self.shares.is_none()) {
            self.topics[source].describe(facts.id, facts.partitions);
        }
        self.plan.topic_index(name).into_iter().for_each(|it| self.topics[it].is_append_time = facts.is_append_time());
    }

    pub(super) fn tier_role(&self, source: usize) -> Role {
        Role::Tier(Box::new(Tier {
            reader: HopReader::new(&self.plan, source, self.topics[source].id),
            secrets: self.plan.secrets.clone(),
            hastened_at: Time::EPOCH,
        }))
    }

    /// Has a record that has used an attempt wait, in the next tier if it has one. Returns whether it leaves its place.
    pub(super) fn back_off(&mut self, id: CallId, due: Time) -> bool {
        let partition = self.partitions.expect(id.ownership);
        let (topic, guard) = (&self.plan.topics[partition.topic], &mut self.guards[partition.topic]);
        // The journal can name only its source's records.
        let is_drained = partition.tier().is_some() && partition.origin(id.entry).0.topic == partition.topic;
        if topic.tiers.is_empty() && !(is_drained && topic.journal.is_some()) {
            return self.wait(id, due);
        }
        // An outage would give its attempt back, which it can't once the record has left.
        if guard.state == State::Checking && due > self.now {
            guard.unforwarded.push((id, due));
            return self.wait(id, due);
        }
        self.forward(id, due);
        true
    }

    /// The check that these records have waited for has found no outage.
    pub(super) fn forward_waiting(&mut self, topic: usize) {
        for (id, due) in std::mem::take(&mut self.guards[topic].unforwarded) {
            if self.partitions.waits_until(id, due) && self.partitions.expect(id.ownership).leaving.is_none() {
                self.forward(id, due);
            }
        }
    }

    /// Copies a record to its next tier, or from a drained tier to the journal.
    fn forward(&mut self, id: CallId, due: Time) {
        let partition = self.partitions.expect(id.ownership);
        partition.set_standing(id.entry, Standing::Due(due));
        let partition = self.partitions.get(id.ownership).expect("it is owned");
        let trouble = partition.ledger[id.entry].trouble.as_ref().expect("it has failed");
        let (topic, attempts) = (&self.plan.topics[partition.topic], trouble.history.attempts);
        let incident = partition.incident(id.entry, attempts);
        let Delivery { source, record, .. } = &incident.delivery;
        let first_error = trouble.errors().map_or("", |errors| errors.first);
        let (kind, name, number, headers) = match &topic.journal {
            None => {
                let tiers = &self.plan.tiers[topic.tiers.clone()];
                let name = &tiers[(attempts.saturating_sub(1) as usize).min(tiers.len() - 1)].name;
                let failed = self.failed(partition, &incident.delivery, &incident.failure);
                let mut headers = failed.hop_headers(partition.hop(id.entry), attempts + 1, due);
                let has_first = headers.iter().any(|header| header.name == b"resurge.first-error");
                if !has_first && first_error != incident.failure.error {
                    headers.push(b"resurge.first-error", Some(first_error.as_bytes()));
                }
                (WriteKind::Hop, name, self.writes.same_partition(name, source.partition), headers)
            }
            Some(plan) => {
                let (number, first_failure) = (source.partition, trouble.history.first_failure.millis());
                let carried = Redrive { count: 0, run: 0, partition: number, first_failure, first_error };
                let parked = Parked {
                    replaces: None,
                    source: source.identity,
                    offset: record.offset,
                    timestamp: record.timestamp,
                    redrive: Some(source.redrive.as_ref().map_or(carried, |it| it.with(&*it.first_error))),
                    failed: Some((trouble.history, Standing::Due(due))),
                    errors: trouble.errors(),
                };
                let known = &self.topics[partition.topic];
                let (addressee, stand_in, withdraws) = (known.addressee, None, None);
                let request = Request { addressee, stand_in, withdraws, partition: number, delivery_count: 0, parked };
                let entry = Entry::Request(request).encode(self.now);
                let last = Header { name: journal::HEADER.as_bytes(), value: Some(&entry) };
                let headers = record.payload.headers().chain([last]).collect();
                (WriteKind::Request, &plan.topic, Some(number % known.partition_count.max(1) as i32), headers)
            }
        };
        let write = Write {
            kind,
            source: partition.origin(id.entry),
            topic: name.clone(),
            partition: number,
            payload: Payload::new(record.payload.key(), record.payload.value(), &headers),
            added: Headers::default(),
        };
        self.start_writes(id, [write].into_iter());
    }

    fn failed<'a>(&'a self, partition: &Partition, delivery: &'a Delivery, failure: &'a Failure) -> Failed<'a> {
        let (group, is_append_time) = (&self.plan.settings.group, self.topics[partition.topic].is_append_time);
        Failed { delivery, group, failure, is_append_time }
    }

    /// A dead letter's key, value and headers with those of Spring's that its topic asks for.
    pub(super) fn with_springs_headers(&self, id: CallId, delivery: &Delivery, failure: &Failure) -> Payload {
        let partition = self.partitions.get(id.ownership).expect("it is owned");
        let (topic, failed) = (&self.plan.topics[partition.topic], self.failed(partition, delivery, failure));
        let payload = &delivery.record.payload;
        let mut headers = match topic.is_tiered {
            true => failed.hop_headers(partition.hop(id.entry), delivery.attempt + 1, self.now),
            false => payload.headers().collect(),
        };
        if topic.has_recoverer_headers {
            headers = failed.recoverer_headers(headers.iter());
        }
        Payload::new(payload.key(), payload.value(), &headers)
    }
}

impl Partition {
    /// An entry's record with the headers of its earlier hops, if it names its origin.
    fn hop(&self, index: u32) -> Option<&Payload> {
        let record = &self.ledger[index].record;
        self.tier()?.reader.origin(record).map(|_| &record.payload)
    }
}
