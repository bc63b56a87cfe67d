use resurge_core::record::{Headers, Payload};
use resurge_sim::broker::{self, Broker};

use super::*;

pub struct Model {
    broker: Broker,
    members: Vec<(broker::Fetcher, Option<Step>)>,
    producers: Vec<broker::Producer>,
}

impl Model {
    /// The model's transactions write to journals, so the source stands in for one meanwhile.
    fn transact<T>(&mut self, act: impl FnOnce(&mut Broker, &[broker::Producer]) -> T) -> T {
        std::mem::swap(&mut self.broker.logs, &mut self.broker.journals);
        let result = act(&mut self.broker, &self.producers);
        std::mem::swap(&mut self.broker.logs, &mut self.broker.journals);
        result
    }
}

impl Kafka for Model {
    fn start(protocol: Protocol) -> Self {
        Self { broker: Broker::new(&[2], protocol), members: Vec::new(), producers: Vec::new() }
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

    fn start_producer(&mut self) {
        let producer = self.transact(|broker, _| broker.start_producer("id"));
        self.producers.push(producer);
    }

    fn write(&mut self, producer: usize) {
        self.transact(|broker, all| broker.append_in_transaction(&all[producer], FIRST, 0, Payload::default()))
            .unwrap();
    }

    fn end_transaction(&mut self, producer: usize, commit: Option<&Commit>) -> Result<(), TransactionErrorKind> {
        self.transact(|broker, all| {
            let Some(commit) = commit else { return broker.abort_transaction(&all[producer]) };
            broker.add_offsets(&all[producer], (0, broker.group.epoch(0)), &[(FIRST, commit.clone())])?;
            broker.commit_transaction(&all[producer]).map(drop)
        })
    }

    fn outlast(&mut self, producer: usize) {
        assert!(
            self.transact(|broker, all| broker
                .open_transaction(&all[producer])
                .is_ok_and(|open| broker.time_out(open)))
        );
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
