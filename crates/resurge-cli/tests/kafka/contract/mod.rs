//! What the simulator's model of Kafka claims, checked against the model and against real Kafka alike.

mod model;
mod real;
mod shares;

use resurge_core::engine::{Commit, CommitErrorKind, PartitionId, TransactionErrorKind};
use resurge_sim::broker::{Protocol, Step};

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
    /// Producers are numbered from 0. All have one transactional id, and commit for member 0.
    fn start_producer(&mut self);
    fn write(&mut self, producer: usize);
    /// With a commit of the first partition, or aborted.
    fn end_transaction(&mut self, producer: usize, commit: Option<&Commit>) -> Result<(), TransactionErrorKind>;
    /// Lets the open transaction time out.
    fn outlast(&mut self, producer: usize);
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

fn a_transaction_hides_all_that_follows_it_until_it_ends<K: Kafka>(protocol: Protocol) {
    let mut kafka = K::start(protocol);
    kafka.join_alone();
    kafka.start_producer();
    kafka.write(0);
    kafka.produce(1, None);
    kafka.linger();
    assert_eq!(kafka.read_to(0).offsets, [0; 0]);
    assert_eq!(kafka.end_transaction(0, None), Ok(()));
    kafka.write(0);
    assert_eq!(kafka.end_transaction(0, Some(&commit(7, "map"))), Ok(()));
    assert_eq!(kafka.read_to(5).offsets, [1, 3]);
    assert_eq!(kafka.committed(FIRST), Some(commit(7, "map")));
}

fn a_successor_or_a_timeout_aborts_a_transaction_and_fences_its_producer<K: Kafka>(protocol: Protocol) {
    let mut kafka = K::start(protocol);
    kafka.join_alone();
    kafka.start_producer();
    kafka.write(0);
    kafka.start_producer();
    assert_eq!(kafka.end_transaction(0, Some(&commit(1, ""))), Err(TransactionErrorKind::Fenced));
    kafka.write(1);
    kafka.outlast(1);
    assert_eq!(kafka.end_transaction(1, Some(&commit(1, ""))), Err(TransactionErrorKind::Fenced));
    assert_eq!((kafka.read_to(4).offsets, kafka.committed(FIRST)), (vec![], None));
}

fn the_group_refuses_the_transaction_of_an_evicted_member<K: Kafka>(protocol: Protocol) {
    let mut kafka = K::start(protocol);
    kafka.join_alone();
    kafka.start_producer();
    kafka.join();
    assert!(matches!(kafka.next_step(0), Step::Revoke(_)));
    kafka.outstay(0);
    assert_eq!(kafka.next_step(1), Step::Assign(PARTITIONS.to_vec()));
    kafka.write(0);
    assert_eq!(kafka.end_transaction(0, Some(&commit(1, ""))), Err(TransactionErrorKind::Evicted));
    assert_eq!((kafka.end_transaction(0, None), kafka.committed(FIRST)), (Ok(()), None));
}

macro_rules! contracts {
    ($($contract:ident: $($protocol:ident)+;)*) => {
        mod on_the_model { $(#[test] fn $contract() { $(super::$contract::<super::model::Model>(super::Protocol::$protocol);)+ })* }
        mod on_kafka { $(#[test] fn $contract() { $(super::$contract::<super::real::Real>(super::Protocol::$protocol);)+ })* }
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
    a_transaction_hides_all_that_follows_it_until_it_ends: Cooperative Incremental;
    a_successor_or_a_timeout_aborts_a_transaction_and_fences_its_producer: Incremental;
    the_group_refuses_the_transaction_of_an_evicted_member: Eager Incremental;
}
