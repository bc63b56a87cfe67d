//! What the simulator's model of Kafka claims, checked against the model and against real Kafka alike.

use std::sync::{Arc, mpsc};

use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use resurge_core::engine::{Commit, CommitErrorKind, PartitionId};
use resurge_core::record::{Headers, Payload};
use resurge_kafka::{Consumer, GroupEvent, Rebalance, RebalanceKind};
use resurge_sim::broker::{self, Broker, Protocol, Step};

use crate::support::*;

const PARTITIONS: [PartitionId; 2] = [PartitionId { topic: 0, partition: 0 }, PartitionId { topic: 0, partition: 1 }];
const FIRST: PartitionId = PARTITIONS[0];

/// One topic of two partitions, and its group. Records go to the first partition.
trait Kafka {
    fn start(protocol: Protocol) -> Self;
    /// With `commits`, in a transaction that commits or aborts.
    fn produce(&mut self, count: i64, commits: Option<bool>);
    fn delete_before(&mut self, offset: i64);
    /// Members are numbered from 0.
    fn join(&mut self);
    fn leave(&mut self, member: usize);
    /// The step that the member has yet to answer.
    fn step(&mut self, member: usize) -> Option<Step>;
    /// Partitions that are accepted are fetched from offset 0.
    fn answer(&mut self, member: usize);
    /// The member doesn't answer its revocation, until the broker has evicted it.
    fn outstay(&mut self, member: usize);
    fn commit(&mut self, member: usize, id: PartitionId, commit: &Commit) -> Result<(), CommitErrorKind>;
    fn committed(&mut self, id: PartitionId) -> Option<Commit>;
    fn pause(&mut self, member: usize);
    fn resume(&mut self, member: usize, offset: i64);
    /// What has arrived of the first partition: records' offsets, the end if it was reached, and the log's start.
    fn fetch(&mut self, member: usize, into: &mut Read);
    /// Gives the group time to do what it shouldn't.
    fn linger(&mut self) {}

    fn next_step(&mut self, member: usize) -> Step {
        eventually("the member gets a step", || self.step(member).is_some());
        self.step(member).unwrap()
    }

    fn join_alone(&mut self) {
        self.join();
        assert_eq!(self.next_step(0), Step::Assign(PARTITIONS.to_vec()));
        self.answer(0);
    }

    fn read_to(&mut self, end: i64) -> Read {
        let mut read = Read::default();
        eventually("the end is reached", || {
            self.fetch(0, &mut read);
            read.end == Some(end)
        });
        read
    }
}

#[derive(Debug, Default, PartialEq)]
struct Read {
    offsets: Vec<i64>,
    end: Option<i64>,
    log_start: i64,
}

fn commit(offset: i64, metadata: &str) -> Commit {
    Commit { offset, metadata: metadata.into() }
}

fn markers_and_aborted_records_leave_gaps_and_the_end_lies_past_them<K: Kafka>(protocol: Protocol) {
    let mut kafka = K::start(protocol);
    [Some(true), Some(false), None, Some(true)].into_iter().for_each(|commits| kafka.produce(2, commits));
    kafka.join_alone();
    assert_eq!(kafka.read_to(11).offsets, [0, 1, 6, 7, 8, 9]);
}

fn a_position_that_retention_has_overtaken_moves_to_the_log_start<K: Kafka>(protocol: Protocol) {
    let mut kafka = K::start(protocol);
    kafka.produce(10, None);
    kafka.delete_before(7);
    kafka.join_alone();
    assert_eq!(kafka.read_to(10), Read { offsets: vec![7, 8, 9], end: Some(10), log_start: 7 });
}

fn a_paused_partition_gives_nothing_and_resumes_where_it_is_told<K: Kafka>(protocol: Protocol) {
    let mut kafka = K::start(protocol);
    kafka.produce(3, None);
    kafka.join_alone();
    kafka.read_to(3);
    kafka.produce(2, None);
    kafka.pause(0);
    kafka.linger();
    let mut read = Read::default();
    kafka.fetch(0, &mut read);
    assert_eq!(read, Read::default());
    kafka.resume(0, 1);
    assert_eq!(kafka.read_to(5).offsets, [1, 2, 3, 4]);
}

fn a_commit_keeps_its_metadata_may_go_backwards_and_has_a_size_limit<K: Kafka>(protocol: Protocol) {
    let mut kafka = K::start(protocol);
    kafka.join_alone();
    assert_eq!(kafka.committed(FIRST), None);
    for commit in [commit(5, "one"), commit(5, "two"), commit(3, &"x".repeat(4096))] {
        assert_eq!(kafka.commit(0, FIRST, &commit), Ok(()));
        assert_eq!(kafka.committed(FIRST), Some(commit));
    }
    assert_eq!(kafka.commit(0, FIRST, &commit(9, &"x".repeat(4097))), Err(CommitErrorKind::TooLarge));
    assert_eq!(kafka.committed(FIRST).unwrap().offset, 3);
}

fn a_partition_moves_only_once_released_and_its_former_owner_can_still_commit_it<K: Kafka>(protocol: Protocol) {
    let mut kafka = K::start(protocol);
    kafka.join_alone();
    kafka.join();
    let Step::Revoke(revoked) = kafka.next_step(0) else { panic!("nothing was revoked") };
    assert_eq!(revoked.len(), if protocol == Protocol::Eager { 2 } else { 1 });
    kafka.linger();
    assert_eq!(kafka.step(1), None);
    assert_eq!(kafka.commit(0, revoked[0], &commit(7, "last")), Ok(()));
    kafka.answer(0);

    let Step::Assign(moved) = kafka.next_step(1) else { panic!("nothing was assigned") };
    assert!(moved.len() == 1 && revoked.contains(&moved[0]));
    assert_eq!(kafka.committed(revoked[0]), Some(commit(7, "last")));
    kafka.answer(1);
    if protocol == Protocol::Eager {
        assert!(matches!(kafka.next_step(0), Step::Assign(kept) if kept.len() == 1 && kept != moved));
        kafka.answer(0);
    }
    // Its client may need a moment to learn the new epoch.
    eventually("the commit is accepted", || {
        kafka.step(0).is_none() && kafka.commit(0, moved[0], &commit(1, "stale")).is_ok()
    });
    assert_eq!(kafka.committed(moved[0]), Some(commit(1, "stale")));
}

fn the_partitions_of_a_member_that_leaves_go_to_the_next<K: Kafka>(protocol: Protocol) {
    let mut kafka = K::start(protocol);
    kafka.join_alone();
    kafka.leave(0);
    kafka.join();
    assert_eq!(kafka.next_step(1), Step::Assign(PARTITIONS.to_vec()));
}

fn a_member_that_outstays_a_revocation_is_evicted_and_its_commits_are_refused<K: Kafka>(protocol: Protocol) {
    let mut kafka = K::start(protocol);
    kafka.join_alone();
    kafka.join();
    assert!(matches!(kafka.next_step(0), Step::Revoke(_)));
    kafka.outstay(0);
    assert_eq!(kafka.next_step(1), Step::Assign(PARTITIONS.to_vec()));
    assert_eq!(kafka.commit(0, FIRST, &commit(1, "")), Err(CommitErrorKind::Fenced));
    assert_eq!(kafka.committed(FIRST), None);
}

macro_rules! contracts {
    ($($contract:ident: $($protocol:ident)+;)*) => {
        mod model { $(#[test] fn $contract() { $(super::$contract::<super::Model>(super::Protocol::$protocol);)+ })* }
        mod real { $(#[test] fn $contract() { $(super::$contract::<super::Real>(super::Protocol::$protocol);)+ })* }
    };
}

contracts! {
    markers_and_aborted_records_leave_gaps_and_the_end_lies_past_them: Incremental;
    a_position_that_retention_has_overtaken_moves_to_the_log_start: Incremental;
    a_paused_partition_gives_nothing_and_resumes_where_it_is_told: Incremental;
    a_commit_keeps_its_metadata_may_go_backwards_and_has_a_size_limit: Cooperative Incremental;
    a_partition_moves_only_once_released_and_its_former_owner_can_still_commit_it: Cooperative Eager Incremental;
    the_partitions_of_a_member_that_leaves_go_to_the_next: Cooperative Eager Incremental;
    // Under the cooperative protocol a revocation comes between generations, where the model is the stricter.
    a_member_that_outstays_a_revocation_is_evicted_and_its_commits_are_refused: Eager Incremental;
}

struct Model {
    broker: Broker,
    members: Vec<(broker::Fetcher, Option<Step>)>,
}

impl Kafka for Model {
    fn start(protocol: Protocol) -> Self {
        Self { broker: Broker::new(&[2], protocol), members: Vec::new() }
    }

    fn produce(&mut self, count: i64, commits: Option<bool>) {
        let log = self.broker.log(FIRST);
        match commits {
            Some(false) => log.append_hidden(count),
            _ => (0..count).for_each(|_| _ = log.append(0, Payload::new(None, None, &Headers::default()))),
        }
        log.append_hidden(commits.is_some().into());
    }

    fn delete_before(&mut self, offset: i64) {
        self.broker.log(FIRST).delete_before(offset);
    }

    fn join(&mut self) {
        self.broker.group.join(self.members.len());
        self.members.push(Default::default());
    }

    fn leave(&mut self, member: usize) {
        self.broker.group.remove(member);
    }

    fn step(&mut self, member: usize) -> Option<Step> {
        let step = &mut self.members[member].1;
        *step = step.take().or_else(|| self.broker.group.next_step(member));
        step.clone()
    }

    fn answer(&mut self, member: usize) {
        let (fetcher, step) = &mut self.members[member];
        match step.take().unwrap() {
            Step::Assign(ids) => ids.into_iter().for_each(|id| fetcher.assign(id, Some(0))),
            Step::Revoke(ids) => ids.into_iter().for_each(|id| fetcher.release(id)),
        }
        self.broker.group.answer(member);
    }

    fn outstay(&mut self, member: usize) {
        self.leave(member);
    }

    fn commit(&mut self, member: usize, id: PartitionId, commit: &Commit) -> Result<(), CommitErrorKind> {
        self.broker.group.commit(member, self.broker.group.epoch(member), id, commit).map_err(|error| error.kind)
    }

    fn committed(&mut self, id: PartitionId) -> Option<Commit> {
        self.broker.group.commits.get(&id).cloned()
    }

    fn pause(&mut self, member: usize) {
        self.members[member].0.pause(FIRST);
    }

    fn resume(&mut self, member: usize, offset: i64) {
        self.members[member].0.assign(FIRST, Some(offset));
    }

    fn fetch(&mut self, member: usize, into: &mut Read) {
        let (fetcher, log) = (&mut self.members[member].0, &self.broker.logs[&FIRST]);
        while fetcher.fetchable(&self.broker.logs).any(|id| id == FIRST) {
            into.log_start = log.start();
            match fetcher.fetch(FIRST, log, 2) {
                broker::Fetch::Records(records) => into.offsets.extend(records.iter().map(|record| record.offset)),
                broker::Fetch::End(end) => into.end = Some(end),
            }
        }
    }
}

/// Real Kafka, through the product's own Kafka layer.
struct Real {
    topic: Topic,
    config: resurge_kafka::Config,
    members: Vec<Option<RealMember>>,
}

struct RealMember {
    rebalance: Option<Rebalance>,
    events: mpsc::Receiver<GroupEvent>,
    fetcher: resurge_kafka::Fetcher,
    consumer: Consumer,
}

impl Real {
    fn member(&mut self, member: usize) -> &mut RealMember {
        self.members[member].as_mut().unwrap()
    }
}

impl RealMember {
    /// Takes one event, and gives a commit's result. A step that moves nothing is answered at once.
    fn poll(&mut self) -> Option<Result<(), CommitErrorKind>> {
        match self.events.try_recv().ok()? {
            GroupEvent::Rebalance(rebalance) if rebalance.partitions.is_empty() => {}
            GroupEvent::Rebalance(rebalance) => self.rebalance = Some(rebalance),
            GroupEvent::Committed(failed) => return Some(failed.first().map_or(Ok(()), |(_, error)| Err(error.kind))),
            GroupEvent::Fatal(error) => panic!("{error}"),
        }
        None
    }
}

impl Kafka for Real {
    fn start(protocol: Protocol) -> Self {
        let (topic, mut settings) = (Topic::new(2), resurge::Settings::default());
        (settings.brokers, settings.group) = (topic.brokers.clone(), topic.name.clone());
        let properties: &[_] = match protocol {
            Protocol::Cooperative => &[("heartbeat.interval.ms", "200")],
            Protocol::Eager => &[("heartbeat.interval.ms", "200"), ("partition.assignment.strategy", "range")],
            Protocol::Incremental => &[("group.protocol", "consumer")],
        };
        settings.kafka.extend(
            properties
                .iter()
                .chain(&[("max.poll.interval.ms", "8000")])
                .map(|&(name, value)| (name.into(), value.into())),
        );
        Self { topic, config: resurge_kafka::Config::new(&settings).unwrap(), members: Vec::new() }
    }

    fn produce(&mut self, count: i64, commits: Option<bool>) {
        let Some(commits) = commits else {
            return self.topic.produce_with(&[], (0..count).map(|_| (0, String::new(), Vec::new())));
        };
        let mut end = -1;
        eventually("the partition has a leader", || {
            end = self.topic.ends(&self.topic.name)[0];
            end >= 0
        });
        let producer: BaseProducer = self.topic.client().set("transactional.id", &self.topic.name).create().unwrap();
        producer.init_transactions(PATIENCE).and_then(|()| producer.begin_transaction()).unwrap();
        (0..count).for_each(|_| producer.send(BaseRecord::<(), ()>::to(&self.topic.name).partition(0)).unwrap());
        producer.flush(PATIENCE).unwrap();
        if commits { producer.commit_transaction(PATIENCE) } else { producer.abort_transaction(PATIENCE) }.unwrap();
        eventually("the marker is written", || self.topic.ends(&self.topic.name)[0] == end + count + 1);
    }

    fn delete_before(&mut self, offset: i64) {
        self.topic.delete_before(offset);
    }

    fn join(&mut self) {
        let mut consumer =
            Consumer::new(&self.config, std::slice::from_ref(&self.topic.name), Arc::new(|| ())).unwrap();
        let (sender, events) = mpsc::channel();
        consumer.join(move |event| drop(sender.send(event))).unwrap();
        self.members.push(Some(RealMember { rebalance: None, events, fetcher: consumer.fetcher(), consumer }));
    }

    fn leave(&mut self, member: usize) {
        self.members[member].take().unwrap().consumer.close(PATIENCE);
    }

    fn step(&mut self, member: usize) -> Option<Step> {
        self.members.iter_mut().flatten().for_each(|member| assert_eq!(member.poll(), None));
        let Rebalance { kind, partitions, .. } = self.member(member).rebalance.as_ref()?;
        let mut partitions = partitions.clone();
        partitions.sort();
        Some(if *kind == RebalanceKind::Assigned { Step::Assign(partitions) } else { Step::Revoke(partitions) })
    }

    fn answer(&mut self, member: usize) {
        let rebalance = self.member(member).rebalance.take().unwrap();
        let starts: Vec<_> = rebalance.partitions.iter().map(|&id| (id, Some(0))).collect();
        if rebalance.kind == RebalanceKind::Assigned { rebalance.accept(&starts) } else { rebalance.release() }
            .unwrap();
    }

    /// Waiting for the other member's step is waiting for that.
    fn outstay(&mut self, _: usize) {}

    fn commit(&mut self, member: usize, id: PartitionId, commit: &Commit) -> Result<(), CommitErrorKind> {
        let member = self.member(member);
        member.consumer.commit(&[(id, commit.clone())]).map_err(|error| error.kind)?;
        let mut result = None;
        eventually("the commit ends", || {
            result = member.poll();
            result.is_some()
        });
        result.unwrap()
    }

    fn committed(&mut self, id: PartitionId) -> Option<Commit> {
        let (offset, metadata) = self.topic.commits().remove(id.partition as usize);
        (offset >= 0).then(|| commit(offset, &metadata))
    }

    fn pause(&mut self, member: usize) {
        self.member(member).consumer.pause(FIRST);
    }

    fn resume(&mut self, member: usize, offset: i64) {
        self.member(member).consumer.resume([(FIRST, Some(offset))]).unwrap();
    }

    fn fetch(&mut self, member: usize, into: &mut Read) {
        let mut take = |id, log_start, fetch: resurge_kafka::Fetch<'_>| {
            match fetch {
                _ if id != FIRST => return,
                resurge_kafka::Fetch::Records(records) => into.offsets.extend(records.map(|record| record.offset)),
                resurge_kafka::Fetch::End(end) => into.end = Some(end),
                resurge_kafka::Fetch::Failed(error) => panic!("{error}"),
            }
            into.log_start = log_start;
        };
        while self.member(member).fetcher.poll(&mut take) {}
    }

    fn linger(&mut self) {
        for _ in 0..30 {
            self.step(0);
            sleep_ms(50);
        }
    }
}
