//! What the model claims of share groups, with plain members and none of resurge's protection.

use resurge_core::engine::Ack;
use resurge_core::record::Payload;
use resurge_core::share::ShareFacts;
use resurge_core::time::Time;
use resurge_sim::broker::Broker;

use super::*;

const MEMBERS: usize = 4;
const SPAN: i64 = 100;

/// One partition, and a share group with a span of [`SPAN`]. Members join when they first poll.
trait Shares {
    fn start(facts: ShareFacts) -> Self;
    /// In one producer batch.
    fn produce(&mut self, count: usize);
    /// The next batch's offsets and delivery counts, if one comes within about `wait`.
    fn poll(&mut self, member: usize, wait: Duration) -> Vec<(i64, u16)>;
    /// Returns whether the broker took them.
    fn acknowledge(&mut self, member: usize, acks: &[(i64, Ack)]) -> bool;
    fn close(&mut self, member: usize);
    fn pass(&mut self, time: Duration);
    fn start_offset(&mut self) -> i64;
}

const SECOND: Duration = Duration::from_secs(1);

fn the_poison_pill_is_delivered_three_times_and_archived_at_the_next_lock_expiry<K: Shares>() {
    let mut kafka = K::start(ShareFacts { lock: SECOND, delivery_limit: 3 });
    kafka.produce(3);
    assert_eq!(kafka.poll(0, PATIENCE), [(0, 1), (1, 1), (2, 1)]);
    assert!(kafka.acknowledge(0, &[(1, Ack::Accept), (2, Ack::Accept)]));
    // A client can't poll while it holds a record, so each delivery goes to another member.
    assert_eq!(kafka.poll(1, PATIENCE), [(0, 2)]);
    assert_eq!(kafka.poll(2, PATIENCE), [(0, 3)]);
    assert_eq!(kafka.poll(3, 3 * SECOND), []);
    // Kafka shows a start offset only with the next write of the state, such as a release.
    kafka.produce(1);
    assert_eq!(kafka.poll(3, PATIENCE), [(3, 1)]);
    kafka.close(3);
    assert_eq!(kafka.start_offset(), 3);
}

fn a_release_or_a_closed_session_uses_a_delivery_and_the_last_comes_alone<K: Shares>() {
    let mut kafka = K::start(ShareFacts { lock: 30 * SECOND, delivery_limit: 3 });
    kafka.produce(4);
    assert_eq!(kafka.poll(0, PATIENCE).len(), 4);
    assert!(kafka.acknowledge(0, &[(0, Ack::Accept), (1, Ack::Reject), (2, Ack::Release), (3, Ack::Release)]));
    assert_eq!(kafka.poll(0, PATIENCE), [(2, 2), (3, 2)]);
    kafka.close(0);
    assert_eq!(kafka.poll(1, 20 * SECOND), [(2, 3)]);
    assert!(kafka.acknowledge(1, &[(2, Ack::Release)]));
    assert_eq!(kafka.poll(1, PATIENCE), [(3, 3)]);
}

fn a_late_acknowledgement_is_refused<K: Shares>() {
    let mut kafka = K::start(ShareFacts { lock: SECOND, delivery_limit: 5 });
    kafka.produce(1);
    assert_eq!(kafka.poll(0, PATIENCE), [(0, 1)]);
    kafka.pass(3 * SECOND);
    assert!(!kafka.acknowledge(0, &[(0, Ack::Accept)]));
    assert_eq!(kafka.poll(0, PATIENCE), [(0, 2)]);
}

fn one_held_record_stalls_the_partition_a_span_later<K: Shares>() {
    let mut kafka = K::start(ShareFacts { lock: 60 * SECOND, delivery_limit: 5 });
    kafka.produce(1);
    assert_eq!(kafka.poll(0, PATIENCE), [(0, 1)]);
    kafka.produce(SPAN as usize - 1);
    let acks = Vec::from_iter(kafka.poll(1, PATIENCE).into_iter().map(|(offset, _)| (offset, Ack::Accept)));
    assert!(acks.len() as i64 == SPAN - 1 && kafka.acknowledge(1, &acks));
    kafka.produce(1);
    assert_eq!(kafka.poll(1, 2 * SECOND), []);
    assert!(kafka.acknowledge(0, &[(0, Ack::Accept)]));
    assert_eq!(kafka.poll(1, PATIENCE), [(SPAN, 1)]);
}

fn offsets(batch: Vec<resurge_core::engine::Acquired>) -> Vec<(i64, u16)> {
    batch.iter().flat_map(|run| run.records.iter().map(|record| (record.offset, run.delivery_count))).collect()
}

struct Model(Broker, Time);

impl Shares for Model {
    fn start(facts: ShareFacts) -> Self {
        let mut broker = Broker::new(&[1], Protocol::Incremental);
        (broker.shares.facts, broker.shares.span) = (facts, SPAN);
        Self(broker, Time::EPOCH)
    }

    fn produce(&mut self, count: usize) {
        (0..count).for_each(|_| _ = self.0.log(FIRST).append(0, Payload::default()));
    }

    fn poll(&mut self, member: usize, wait: Duration) -> Vec<(i64, u16)> {
        self.0.shares.subscribe((member, 0), &[0]);
        let end = self.1 + wait;
        loop {
            let batch = self.0.shares.acquire((member, 0), &self.0.logs, 500, self.1);
            if !batch.is_empty() || self.1 >= end {
                return offsets(batch);
            }
            self.pass(millis(100));
        }
    }

    fn acknowledge(&mut self, member: usize, acks: &[(i64, Ack)]) -> bool {
        self.0.shares.acknowledge((member, 0), FIRST, acks).is_some()
    }

    fn close(&mut self, member: usize) {
        self.0.shares.close((member, 0));
    }

    fn pass(&mut self, time: Duration) {
        self.1 = self.1 + time;
        self.0.shares.expire(self.1);
    }

    fn start_offset(&mut self) -> i64 {
        self.0.shares.start_offset(FIRST)
    }
}

struct Real {
    topic: Topic,
    config: resurge_kafka::Config,
    members: [Option<resurge_kafka::ShareMember>; MEMBERS],
}

impl Shares for Real {
    fn start(facts: ShareFacts) -> Self {
        let (topic, mut settings) = (Topic::new(1), resurge::Settings::default());
        (settings.brokers, settings.group) = (topic.brokers.clone(), topic.name.clone());
        let config = resurge_kafka::Config::new(&settings).unwrap();
        let consumer =
            resurge_kafka::Consumer::new(&config.consumer(), &[&topic.name], std::sync::Arc::new(|| ())).unwrap();
        let wanted = [
            ("share.auto.offset.reset", "earliest".to_owned()),
            ("share.record.lock.duration.ms", facts.lock.as_millis().to_string()),
            ("share.delivery.count.limit", facts.delivery_limit.to_string()),
            ("share.partition.max.record.locks", SPAN.to_string()),
        ];
        consumer.lookup().alter_group(&topic.name, wanted.iter().map(|(name, value)| (*name, &**value))).unwrap();
        eventually("the settings show", || {
            consumer.lookup().group_config(&topic.name).unwrap()[wanted[0].0] == wanted[0].1
        });
        Self { topic, config, members: Default::default() }
    }

    fn produce(&mut self, count: usize) {
        self.topic.produce_with(&[("linger.ms", "300")], (0..count).map(|_| (0, String::new(), Vec::new())));
    }

    fn poll(&mut self, member: usize, wait: Duration) -> Vec<(i64, u16)> {
        let member = self.members[member].get_or_insert_with(|| {
            let topics = std::slice::from_ref(&self.topic.name);
            let mut member = resurge_kafka::ShareMember::new(&self.config.share_member(500), topics).unwrap();
            member.subscribe(&[0]).map(|()| member).unwrap()
        });
        let mut batch = Vec::new();
        testbed::process::wait_until(wait, || {
            batch = member.poll(millis(100)).unwrap();
            !batch.is_empty()
        });
        offsets(batch)
    }

    fn acknowledge(&mut self, member: usize, acks: &[(i64, Ack)]) -> bool {
        let member = self.members[member].as_mut().unwrap();
        acks.iter().for_each(|&(offset, ack)| member.acknowledge(FIRST, offset, ack).unwrap());
        member.flush().unwrap();
        member.take_failures().is_empty()
    }

    fn close(&mut self, member: usize) {
        self.members[member] = None;
    }

    fn pass(&mut self, time: Duration) {
        std::thread::sleep(time);
    }

    fn start_offset(&mut self) -> i64 {
        testbed::shares::share_offsets(&self.topic.brokers, &self.topic.name).unwrap()[0].start.unwrap()
    }
}

macro_rules! contracts {
    ($($contract:ident)*) => {
        mod on_the_model { $(#[test] fn $contract() { super::$contract::<super::Model>() })* }
        mod on_kafka { $(#[test] fn $contract() { super::$contract::<super::Real>() })* }
    };
}

contracts! {
    the_poison_pill_is_delivered_three_times_and_archived_at_the_next_lock_expiry
    a_release_or_a_closed_session_uses_a_delivery_and_the_last_comes_alone
    a_late_acknowledgement_is_refused
    one_held_record_stalls_the_partition_a_span_later
}
