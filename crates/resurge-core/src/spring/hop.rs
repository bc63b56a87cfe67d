//! Reads a record of a tier, whether Spring or resurge wrote it.

use std::sync::Arc;

use super::headers::{ATTEMPTS, DUE, is_of_hop, read_varlen};
use crate::dead_letter::ERROR_BYTES_MAX;
use crate::engine::PartitionId;
use crate::letters::{number, spring_error};
use crate::plan::Plan;
use crate::record::{Delivery, Fetched, Payload, Redrive, Source};
use crate::time::Time;
use crate::verdict::Failure;

/// What a tier's record says of itself.
#[derive(Clone, Copy, Debug)]
pub struct Hop<'a>(pub &'a Fetched);

impl<'a> Hop<'a> {
    fn header(self, name: &str) -> Option<&'a [u8]> {
        self.0.payload.header(name)
    }

    /// How many attempts it has used. Spring's header has the number of the next.
    pub fn attempts(self) -> u32 {
        let next = match self.header(ATTEMPTS) {
            Some(&[legacy]) => legacy.into(),
            other => other.and_then(|bytes| bytes.try_into().ok()).map_or(1, u32::from_be_bytes),
        };
        if (1..=32_767).contains(&next) { next - 1 } else { 0 }
    }

    /// When it may be called.
    pub fn due(self) -> Time {
        Time::from_millis(read_varlen(self.header(DUE)).unwrap_or(0).max(0) as u64)
    }

    /// A time by which it had first failed. No header has the time itself, and an earlier one would cut its deadline.
    pub(crate) fn first_failure(self) -> Time {
        let first = self.0.payload.headers().find(|header| header.name == DUE.as_bytes());
        let due = first.and_then(|header| read_varlen(header.value)).unwrap_or(i64::MAX);
        Time::from_millis(due.min(self.0.timestamp.saturating_add(1)).max(1) as u64)
    }

    /// The partition, offset and timestamp of its record, if that is one of this source topic.
    pub fn origin(self, source: &str) -> Option<(i32, i64, i64)> {
        self.header("kafka_original-topic").filter(|name| *name == source.as_bytes())?;
        let long = |name| Some(i64::from_be_bytes(self.header(name)?.try_into().ok()?));
        let partition = i32::from_be_bytes(self.header("kafka_original-partition")?.try_into().ok()?);
        let offset = long("kafka_original-offset").filter(|offset| partition >= 0 && (0..i64::MAX).contains(offset))?;
        Some((partition, offset, long("kafka_original-timestamp").unwrap_or(-1)))
    }

    /// Its latest failure, unless it has had none.
    pub fn failure(self) -> Option<Failure> {
        let (error, message) = spring_error(&self.0.payload, "kafka_");
        Some(Failure::new(String::from_utf8_lossy(error?), String::from_utf8_lossy(message.unwrap_or_default())))
    }

    /// The name of its first error, if that wasn't its latest.
    pub fn first_error(self) -> Option<&'a str> {
        let name = str::from_utf8(self.header("resurge.first-error")?).ok()?;
        Some(name).filter(|name| name.len() <= 2 * ERROR_BYTES_MAX && !name.contains(char::is_control))
    }

    /// The redrive that has sent it, if one has.
    pub fn run(self) -> Option<u64> {
        number(self.header("resurge.redrive-run"))
    }

    fn redrive(self, partition: i32) -> Option<Redrive<&'a str>> {
        Some(Redrive {
            count: number(self.header("resurge.redrives"))?,
            run: self.run()?,
            partition,
            first_failure: number(self.header("resurge.first-failure"))?,
            first_error: self.first_error()?,
        })
    }
}

/// Turns the hops of one source's tiers back into the records that they are copies of.
#[derive(Clone, Debug)]
pub struct HopReader {
    /// The source and its tiers, each with its index and what its records' idempotency keys begin with.
    topics: Vec<(usize, Arc<str>, u64)>,
}

impl HopReader {
    /// For the tiers of this source topic, which has this id.
    pub fn new(plan: &Plan, source: usize, topic_id: u128) -> Self {
        let ids = [(source, topic_id)].into_iter().chain(plan.tiers_of(source).map(|tier| (tier, 0)));
        let topic = |(topic, id)| {
            let name = plan.owned_topic(topic)?;
            Some((topic, name.clone(), Source::new(&plan.settings.group, name.clone(), id, 0).identity))
        };
        Self { topics: ids.filter_map(topic).collect() }
    }

    /// Where a hop's record is, and its timestamp there. That is in a tier if someone has produced it there.
    pub fn origin(&self, record: &Fetched) -> Option<(PartitionId, i64, i64)> {
        self.topics.iter().find_map(|(topic, name, _)| {
            let (partition, offset, timestamp) = Hop(record).origin(name)?;
            Some((PartitionId { topic: *topic, partition }, offset, timestamp))
        })
    }

    /// The record as its source had it. One that names no origin is a record of the partition that it is `read_from`.
    ///
    /// Spring's headers come off, since a stack trace would be more than an HTTP server takes in a request's head.
    pub fn delivery(&self, read_from: PartitionId, record: &Fetched, attempt: u32) -> Delivery {
        let (id, offset, timestamp) = self.origin(record).unwrap_or((read_from, record.offset, record.timestamp));
        let (_, name, identity) = self.topics.iter().find(|(topic, ..)| *topic == id.topic).expect("it is one of them");
        let source = Source::identified(*identity, name.clone(), id.partition, Hop(record).redrive(id.partition));
        let payload = &record.payload;
        let own = payload.headers().filter(|header| !is_of_hop(header.name)).collect();
        let record = Fetched { offset, timestamp, payload: Payload::new(payload.key(), payload.value(), &own) };
        Delivery { source: source.into(), record, attempt, delivery_count: 0 }
    }
}
