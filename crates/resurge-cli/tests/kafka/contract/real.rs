use std::sync::{Arc, mpsc};

use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use resurge_core::engine::TransactionStep;
use resurge_core::record::Payload;
use resurge_kafka::{Consumer, GroupEvent, Rebalance, RebalanceKind};

use super::*;

/// Real Kafka, through the product's own Kafka layer.
pub struct Real {
    topic: Topic,
    config: resurge_kafka::Config,
    members: Vec<Option<RealMember>>,
    producers: Vec<resurge_kafka::Producer>,
}

const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(10);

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

    fn take(&mut self, producer: usize, step: TransactionStep) -> Result<(), TransactionErrorKind> {
        let member = self.member(0).consumer.lookup();
        self.producers[producer].transactor([member].into(), PATIENCE).take(&step).map_err(|error| error.kind)
    }
}

impl RealMember {
    /// Takes one event, and gives a commit's result. A step that moves nothing is answered at once.
    fn poll(&mut self) -> Option<Result<(), CommitErrorKind>> {
        match self.events.try_recv().ok()? {
            GroupEvent::Rebalance(rebalance) if rebalance.partitions.is_empty() => {}
            GroupEvent::Rebalance(rebalance) => self.rebalance = Some(rebalance),
            GroupEvent::Committed(failed) => return Some(failed.first().map_or(Ok(()), |(_, error)| Err(error.kind))),
            GroupEvent::Fatal(error) | GroupEvent::Refused(error) => panic!("{error}"),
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
        Self {
            topic,
            config: resurge_kafka::Config::new(&settings).unwrap(),
            members: Vec::new(),
            producers: Vec::new(),
        }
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
            Consumer::new(&self.config.consumer(), std::slice::from_ref(&self.topic.name), Arc::new(|| ())).unwrap();
        let (sender, events) = mpsc::channel();
        consumer.join(move |event| drop(sender.send(event))).unwrap();
        self.members.push(Some(RealMember { rebalance: None, events, fetcher: consumer.fetcher(), consumer }));
    }

    fn leave(&mut self, member: usize) {
        self.members[member].take().unwrap().consumer.close().unwrap().recv_timeout(PATIENCE).ok();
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

    fn start_producer(&mut self) {
        let (id, batch_bytes) = (format!("{}-producer", self.topic.name), 1000);
        let config = self.config.transactional_producer(&id, TRANSACTION_TIMEOUT, batch_bytes as u64);
        self.producers.push(resurge_kafka::Producer::new(&config, Arc::new(|| ())).unwrap());
        self.take(self.producers.len() - 1, TransactionStep::Start { id, batch_bytes }).unwrap();
    }

    fn write(&mut self, producer: usize) {
        let (producer, mut result) = (&mut self.producers[producer], None);
        producer.send((&self.topic.name.as_str().into(), Some(0)), &Payload::default(), [].into_iter(), 0).unwrap();
        eventually("the write ends", || {
            producer.poll(|_, ended| result = Some(ended));
            result.is_some()
        });
        result.unwrap().unwrap();
    }

    fn end_transaction(&mut self, producer: usize, commit: Option<&Commit>) -> Result<(), TransactionErrorKind> {
        self.take(
            producer,
            commit.map_or(TransactionStep::Abort, |it| TransactionStep::Commit(vec![(FIRST, it.clone())])),
        )
    }

    fn outlast(&mut self, _: usize) {
        let stable_end = self.topic.ends(&self.topic.name)[0];
        eventually("the abort's marker is written", || self.topic.ends(&self.topic.name)[0] > stable_end + 1);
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
