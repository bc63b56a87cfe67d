//! Waiting in the retry topic.

use crate::support::*;

/// The first record waits this long, once.
fn first_waits(run: &mut Run, wait: Duration) {
    let mut has_waited = false;
    run.script(move |_, _| (!std::mem::replace(&mut has_waited, true)).then(|| failure(Verdict::Later).after(wait)));
}

fn calls_in_seconds(run: &Run) -> Vec<(u64, i64)> {
    run.calls().into_iter().map(|(time, offset, _)| (time.as_secs(), offset)).collect()
}

#[test]
fn a_wait_of_days_keeps_its_keys_order_through_restarts_and_frees_the_offset() {
    let mut run = Run::with_retry(Retry::default().deadline(seconds(7 * 86_400)));
    first_waits(&mut run, seconds(2 * 86_400));
    ["k", "k", "l", "k"].into_iter().for_each(|key| run.produce(FIRST, key, "ok"));
    for _ in 0..3 {
        run.pass(50_000_000);
        assert!(run.world.has_no_lag());
        run.restart();
    }
    run.pass(30_000_000);
    run.assert_promises_hold_once_settled();
    assert_eq!(calls_in_seconds(&run), [(0, 0), (0, 2), (172_800, 0), (172_800, 1), (172_800, 3)]);
}

#[test]
fn the_deadline_of_a_parked_record_runs_on_through_restarts() {
    let mut run = Run::with_retry(Retry::default().deadline(seconds(100)));
    run.script(|_, _| Some(failure(Verdict::Later).after(seconds(30))));
    run.produce(FIRST, "a", "ok");
    for _ in 0..15 {
        run.pass(7000);
        run.restart();
    }
    run.assert_promises_hold_once_settled();
    assert_eq!(calls_in_seconds(&run), [(0, 0), (30, 0), (60, 0), (90, 0), (100, 0)]);
    assert_eq!(run.dead_letters(), [(0, Reason::Expired)]);
}

#[test]
fn a_clock_an_hour_behind_the_last_owners_lengthens_no_wait() {
    let mut run = Run::new(|_| {});
    run.stop();
    (run.member, run.clocks_differ) = (run.world.start_member(run.plan.clone(), seconds(3600)), true);
    first_waits(&mut run, seconds(60));
    run.produce(FIRST, "a", "ok");
    run.pass(1000);
    run.restart();
    run.assert_promises_hold_once_settled();
    assert_eq!(calls_in_seconds(&run), [(0, 0), (61, 0)]);
}

#[test]
fn short_waits_are_parked_once_the_progress_map_runs_short() {
    let mut run = Run::with_retry(Retry::default().initial(seconds(4)).attempts(2));
    (0..20_000).for_each(|key| run.produce(FIRST, key, ["ok", "retry"][key % 2]));
    run.pass(1900);
    assert_eq!(run.status().handled, 10_000);
    run.assert_promises_hold_once_settled();
}

#[test]
fn payloads_beyond_the_budget_are_read_back_in_time() {
    let mut run = Run::new(|settings| settings.memory = 4 << 20);
    let (mut rng, mut due) = (fastrand::Rng::with_seed(1), std::collections::BTreeMap::new());
    run.script(move |now, delivery| {
        let wait = Duration::from_millis(rng.u64(30_000..90_000));
        let due = *due.entry(delivery.record.offset).or_insert(now + wait);
        assert!(now < due + Duration::from_millis(50), "{delivery} is {:?} late", now - due);
        (now < due).then(|| failure(Verdict::Later).after(wait))
    });
    (0..10_000).for_each(|key| run.produce(FIRST, key, &"x".repeat(1000)));
    for _ in 0..100 {
        run.pass(1000);
        assert!(run.status().memory_bytes < 3 << 20);
    }
    run.assert_promises_hold_once_settled();
    assert_eq!(run.calls().len(), 20_000);
}

#[test]
fn beyond_max_parked_records_wait_in_place() {
    let mut run = Run::with_retry(Retry::default().max_parked(10));
    first_waits(&mut run, seconds(60));
    (0..50).for_each(|_| run.produce(FIRST, "a", "ok"));
    run.pass(5000);
    assert_eq!((run.status().partitions[0].parked, run.status().partitions[0].committed), (10, Some(10)));
    run.assert_promises_hold_once_settled();
}

#[test]
fn after_a_long_run_the_journal_is_small_though_one_record_has_been_parked_throughout() {
    let mut run = Run::with_retry(Retry::default().park_after(Duration::ZERO).attempts(2));
    first_waits(&mut run, seconds(1100));
    for key in 0..10_000 {
        run.produce(FIRST, key, ["ok", "retry"][key % 2]);
        run.pass(100);
        assert!(run.journal_size().1 < 500);
    }
    run.pass(60_000);
    assert!(run.journal_size().0 > 10_000 && run.journal_size().1 < 10, "{:?}", run.journal_size());
    run.restart();
    run.assert_promises_hold_once_settled();
}

#[test]
fn an_unwritable_journal_leaves_waits_in_place_and_other_keys_going() {
    let mut run = Run::new(|_| {});
    run.world.inject(Fault::ParkedBytesMax(0));
    first_waits(&mut run, seconds(60));
    ["a", "a", "b"].into_iter().for_each(|key| run.produce(FIRST, key, "ok"));
    run.pass(5000);
    assert_eq!((run.status().handled, run.status().partitions[0].committed), (1, Some(0)));
    run.assert_promises_hold_once_settled();
}

#[test]
fn a_drain_finishes_what_waits_and_takes_nothing_new() {
    let mut run = Run::new(|_| {});
    first_waits(&mut run, seconds(60));
    (0..3).for_each(|_| run.produce(FIRST, "a", "ok"));
    run.pass(1000);
    run.stop();
    ["a", "b"].into_iter().for_each(|key| run.produce(FIRST, key, "ok"));
    run.reconfigure(|settings| settings.retry.layout = Some(Layout::None));
    run.start();
    run.pass(5000);
    assert!(!run.is_running() && run.calls().len() == 1, "it must refuse to strand them");

    run.reconfigure(|settings| (settings.retry.layout, settings.drain) = (None, true));
    run.start();
    run.pass(70_000);
    assert!(!run.is_running());
    assert_eq!(calls_in_seconds(&run), [(0, 0), (60, 0), (60, 1), (60, 2)]);

    run.reconfigure(|settings| (settings.retry.layout, settings.drain) = (Some(Layout::None), false));
    run.start();
    run.assert_promises_hold_once_settled();
}
