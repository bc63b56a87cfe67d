//! A test for each bug that the seeds or a review have found in the engine.

use crate::support::*;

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
    let mut run = Run::new(|settings| (settings.memory, settings.retry.layout) = (4 << 20, Some(Layout::None)));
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
    let mut run = Run::new(|settings| {
        (settings.concurrency, settings.retry) = (4096, Retry::default().attempts(3).layout(Layout::None))
    });
    // The successes show that it is no outage.
    (0..5500).for_each(|key| run.produce(FIRST, key, if key % 11 == 10 { "ok" } else { "retry" }));
    for _ in 0..5 {
        run.pass(700);
        run.restart();
    }
    run.assert_promises_hold_once_settled();
    // While the map is full no other record can be tried, so the guard makes a few probes.
    assert!((15_500..15_600).contains(&run.attempts().len()));
    assert_eq!((run.dead_letters().len(), run.world.handlers.truncations), (5000, 0));
}

#[test]
fn a_partition_goes_on_once_another_has_given_back_the_memory_that_it_waited_for() {
    let mut run = Run::new(|settings| {
        (settings.memory, settings.retry) = (4 << 20, Retry::default().initial(seconds(60)).layout(Layout::None));
    });
    run.world.handlers.message_bytes = 2000;
    (0..60).for_each(|key| run.produce(FIRST, key, "later"));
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
    let mut run = Run::new(|settings| (settings.memory, settings.retry.layout) = (4 << 20, Some(Layout::None)));
    run.world.handlers.message_bytes = 1 << 20;
    (0..2000).for_each(|key| run.produce(FIRST, key, "later"));
    run.pass(400);
    let waiting = run.status().partitions[0].waiting;
    assert!((64..400).contains(&waiting) && run.status().memory_bytes > 2048 * waiting, "{waiting}");
}

#[test]
fn a_skipped_record_whose_commit_waits_for_the_journal_gets_no_call_past_its_cap() {
    let mut run = Run::with_retry(Retry::default().attempts(2).park_after(Duration::ZERO).give_up(GiveUp::Skip));
    ["retry", "ok"].into_iter().for_each(|value| run.produce(FIRST, "a", value));
    while run.status().skipped == 0 {
        run.world.inject(Fault::JournalReads(seconds(1)));
        run.pass(1);
    }
    run.world.inject(Fault::Crash(run.member, 3));
    run.supervise(30);
    run.assert_promises_hold_once_settled();
}

#[test]
fn a_success_from_before_a_take_over_is_no_witness_against_a_record() {
    let mut run = Run::new(|_| {});
    run.produce(SECOND, "b", "ok");
    run.pass(1000);
    run.produce(FIRST, "a", "kill");
    for _ in 0..30 {
        run.supervise(10);
        run.start();
    }
    assert_eq!(run.dead_letters(), []);
}

#[test]
fn records_too_large_to_park_are_not_sent_again_at_every_trim() {
    let mut run = Run::with_retry(Retry::default().give_up(GiveUp::Hold).attempts(1).park_after(Duration::ZERO));
    (0..3).for_each(|key| run.produce(FIRST, key, "retry"));
    run.pass(1000);
    run.world.inject(Fault::ParkedBytesMax(0));
    run.restart();
    run.pass(600_000);
    assert!(run.journal_size().0 < 20);
}

#[test]
fn a_rebalance_cuts_short_a_stop_that_waits_for_its_writes() {
    let mut run = Run::new(|settings| _ = settings.kafka.insert("max.poll.interval.ms".into(), "2000".into()));
    run.world.inject(Fault::Writes(seconds(600)));
    (0..500).for_each(|key| run.produce(FIRST, key, "invalid"));
    run.pass(100);
    run.world.stop_member(run.member);
    run.pass(100);
    assert!(run.is_running());
    run.world.start_member(run.plan.clone(), Duration::ZERO);
    run.pass(2000);
    assert!(!run.is_running());
}
