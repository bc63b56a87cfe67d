//! A test for each bug that the seeds or a review have found in the engine.

use std::sync::Arc;
use std::time::Duration;

use resurge_core::engine::{Call, Commit, Notice, PartitionId, Status};
use resurge_core::plan::Plan;
use resurge_core::record::{Headers, Payload};
use resurge_core::settings::{GiveUp, Retry, Settings};
use resurge_core::time::Time;
use resurge_core::verdict::{Failure, Outcome, Verdict};
use resurge_sim::broker::{Broker, Protocol};
use resurge_sim::check::{Conditions, check};
use resurge_sim::history::Event;
use resurge_sim::world::{Fault, Handlers, Timing, World};

const FIRST: PartitionId = PartitionId { topic: 0, partition: 0 };
const SECOND: PartitionId = PartitionId { topic: 0, partition: 1 };

/// Answers each record with the verdict that its value names, and `hang` never.
#[derive(Default)]
struct ByValue {
    message_bytes: usize,
    truncations: usize,
}

impl Handlers for ByValue {
    fn start(&mut self, _: Time, call: Call) -> Option<(Duration, Outcome)> {
        let value = str::from_utf8(call.delivery.record.payload.value().unwrap()).unwrap();
        Some(match value.parse::<Verdict>() {
            Ok(Verdict::Ok) => (Duration::from_millis(1), Outcome::Handled(Vec::new())),
            Ok(verdict) => {
                (Duration::from_millis(1), Failure::new("E", "x".repeat(self.message_bytes)).verdict(verdict).into())
            }
            Err(_) => (Duration::MAX, Outcome::Cancelled),
        })
    }

    fn notice(&mut self, _: Time, notice: &Notice) {
        self.truncations += usize::from(matches!(notice, Notice::MapTruncated(..)));
    }
}

/// One member at a time, on a topic of two partitions.
struct Run {
    world: World<ByValue>,
    plan: Arc<Plan>,
    member: usize,
}

impl Run {
    fn new(change: impl FnOnce(&mut Settings)) -> Self {
        let mut settings = Settings::default();
        (settings.brokers, settings.group, settings.topics) = ("b".into(), "g".into(), vec!["t".into()]);
        change(&mut settings);
        let long = Duration::from_secs(300);
        let timing = Timing {
            latency: Duration::from_millis(1),
            session_timeout: long,
            rebalance_timeout: long,
            fetch_records: 100,
            trims_straggle: false,
        };
        let mut world = World::new(Broker::new(&[2], Protocol::Incremental), timing, ByValue::default(), 0);
        let plan = Arc::new(Plan::new(settings).unwrap());
        let mut run = Self { member: world.start_member(plan.clone(), Duration::ZERO), world, plan };
        run.pass(100);
        run
    }

    fn produce(&mut self, partition: PartitionId, key: impl ToString, value: &str) {
        self.world.produce(
            partition,
            Payload::new(Some(key.to_string().as_bytes()), Some(value.as_bytes()), &Headers::default()),
        );
    }

    fn pass(&mut self, millis: u64) {
        self.world.run_until(self.world.now() + Duration::from_millis(millis));
    }

    fn restart(&mut self) {
        self.world.stop_member(self.member);
        while self.world.engine(self.member).is_some() {
            self.pass(1);
        }
        self.member = self.world.start_member(self.plan.clone(), Duration::ZERO);
    }

    fn status(&self) -> Status {
        self.world.engine(self.member).unwrap().status()
    }

    fn problem(&self, partition: usize) -> String {
        self.status().partitions.remove(partition).problem.unwrap_or_default()
    }

    fn attempts(&self) -> Vec<u32> {
        let attempt = |(_, event): &(Time, Event)| {
            if let Event::CallStarted(.., attempt) = event { Some(*attempt) } else { None }
        };
        self.world.history.iter().filter_map(attempt).collect()
    }

    #[track_caller]
    fn assert_promises_hold_once_settled(&mut self) {
        self.pass(600_000);
        check(Conditions { plan: &self.plan, clocks_differ: false, maps_overflow: false }, &self.world.history)
            .unwrap();
    }
}

#[test]
fn a_commit_that_lands_after_its_successor_is_mended_though_the_partition_is_idle() {
    let mut run = Run::new(|_| {});
    run.produce(FIRST, "a", "ok");
    run.pass(1000);
    run.world.broker.group.commits.insert(FIRST, Commit { offset: 0, metadata: Vec::new() });
    run.pass(21_000);
    assert!(run.world.has_no_lag());
}

#[test]
fn a_hand_over_mends_a_commit_that_landed_after_its_successor() {
    let mut run = Run::new(|_| {});
    while run.status().commit_failures == 0 {
        run.world.inject(Fault::Commits(Duration::from_millis(300)));
        run.produce(FIRST, "a", "ok");
        run.pass(250);
    }
    run.pass(12_000);
    run.world.broker.group.commits.insert(FIRST, Commit { offset: 0, metadata: Vec::new() });
    run.restart();
    assert!(run.world.has_no_lag());
}

#[test]
fn status_names_what_a_partition_waits_for_when_others_take_all_the_calls() {
    let mut run = Run::new(|settings| settings.concurrency = 1);
    run.produce(FIRST, "a", "retry");
    run.pass(100);
    run.produce(SECOND, "b", "hang");
    run.pass(5000);
    assert!(run.problem(0).contains("all of `concurrency`"));
}

#[test]
fn status_names_the_rate_when_calls_wait_for_it() {
    let mut run = Run::new(|settings| settings.handler.rate = "1/m".parse().ok());
    (0..2).for_each(|key| run.produce(FIRST, key, "ok"));
    run.pass(5000);
    assert!(run.problem(0).contains("`handler.rate`"));
}

#[test]
fn status_names_the_writes_that_keep_every_partition_from_fetching() {
    let mut run = Run::new(|settings| settings.memory = 4 << 20);
    (0..500).for_each(|key| run.produce(FIRST, key, "invalid"));
    run.pass(0);
    run.world.inject(Fault::Outage(Duration::from_secs(10)));
    run.world.handlers.message_bytes = 2000;
    run.pass(5000);
    assert!(run.problem(1).contains("no records are fetched"));
    assert!(run.status().partitions[0].delayed[0].reason.contains("write is unconfirmed"));
}

#[test]
fn status_lists_a_dead_letter_as_soon_as_it_is_being_written() {
    let mut run = Run::new(|_| {});
    run.produce(FIRST, "a", "invalid");
    run.pass(0);
    run.world.inject(Fault::Outage(Duration::from_secs(10)));
    run.pass(10);
    assert!(run.status().partitions[0].delayed[0].reason.contains("write is unconfirmed"));
}

#[test]
fn meeting_the_deadline_uses_no_attempt() {
    let mut run = Run::new(|settings| settings.retry = Retry::default().deadline(Duration::ZERO).give_up(GiveUp::Stop));
    run.produce(FIRST, "a", "unavailable");
    for _ in 0..3 {
        run.pass(5000);
        run.restart();
    }
    assert!(run.attempts().len() >= 3 && run.attempts().iter().all(|&attempt| attempt == 1));
}

#[test]
fn a_skip_is_told_before_the_keys_next_record_is_called() {
    let mut run = Run::new(|settings| settings.retry = Retry::default().give_up(GiveUp::Skip));
    ["invalid", "ok"].into_iter().for_each(|value| run.produce(FIRST, "a", value));
    run.assert_promises_hold_once_settled();
}

#[test]
fn a_thousand_failed_writes_do_not_overflow_the_progress_map() {
    let mut run = Run::new(|settings| settings.create_topics = false);
    run.world.inject(Fault::DeleteDeadLetterTopic);
    (0..2000).for_each(|key| run.produce(FIRST, key, ["invalid", "ok"][key % 2]));
    run.pass(5000);
    run.restart();
    run.pass(5000);
    assert_eq!((run.world.handlers.truncations, run.status().handled), (0, 0));
}

#[test]
fn thousands_of_calls_that_fail_at_once_keep_their_attempts_and_waits_through_a_restart() {
    let mut run = Run::new(|settings| (settings.concurrency, settings.retry) = (4096, Retry::default().attempts(3)));
    (0..5000).for_each(|key| run.produce(FIRST, key, "retry"));
    for _ in 0..5 {
        run.pass(700);
        run.restart();
    }
    run.assert_promises_hold_once_settled();
    assert_eq!((run.attempts().len(), run.world.handlers.truncations), (15_000, 0));
}

#[test]
fn a_partition_goes_on_once_another_has_given_back_the_memory_that_it_waited_for() {
    let mut run = Run::new(|settings| {
        (settings.memory, settings.retry) = (4 << 20, Retry::default().initial(Duration::from_secs(60)))
    });
    run.world.handlers.message_bytes = 2000;
    (0..30).for_each(|key| run.produce(FIRST, key, "retry"));
    run.pass(100);
    run.world.inject(Fault::DeleteDeadLetterTopic);
    (0..60).for_each(|key| run.produce(SECOND, key, "invalid"));
    run.pass(20);
    run.produce(FIRST, "next", "ok");
    run.pass(20);
    assert!(run.problem(0).contains("its failures fill"));
    run.pass(2000);
    assert_eq!(run.status().handled, 1);
}

#[test]
fn the_failures_that_waiting_records_carry_count_against_the_budget() {
    let mut run = Run::new(|settings| settings.memory = 4 << 20);
    run.world.handlers.message_bytes = 1 << 20;
    (0..2000).for_each(|key| run.produce(FIRST, key, "unavailable"));
    run.pass(400);
    let waiting = run.status().partitions[0].waiting;
    assert!((64..400).contains(&waiting) && run.status().memory_bytes > 2048 * waiting, "{waiting}");
}
