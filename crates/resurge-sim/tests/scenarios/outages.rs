//! Outage or poison?

use crate::support::*;

/// Ten attempts of this take under 5 s.
fn quick() -> Retry {
    Retry::default().initial(Duration::from_millis(100)).max(Duration::from_millis(500)).deadline(seconds(5))
}

#[test]
fn an_outage_of_ten_budgets_dead_letters_only_the_bad_records_and_recovers_gradually() {
    for verdict in [Verdict::Unavailable, Verdict::Retry, Verdict::Transient] {
        let mut run = Run::with_retry(quick().park_after(Duration::ZERO));
        let outage = Duration::from_millis(110)..seconds(50);
        run.script(move |now, _| outage.contains(&now).then(|| failure(verdict)));
        (0..10_005).for_each(|key| run.produce(FIRST, key, if key % 2001 == 1000 { "retry" } else { "ok" }));
        run.pass(49_000);
        assert!(run.problem(0).contains("this is an outage"));
        assert!(run.status().partitions[0].parked < 200, "{verdict}: {:?}", run.status().partitions[0]);
        run.assert_promises_hold_once_settled();

        let calls = run.calls();
        let between = |from, to| calls.iter().filter(|(time, ..)| (from..to).contains(time)).count();
        assert!(
            (39..=41).contains(&between(seconds(5), seconds(45))),
            "{verdict}: {}",
            between(seconds(5), seconds(45))
        );
        let recovery = calls.iter().map(|(time, ..)| *time).find(|&time| time >= seconds(50)).unwrap();
        // A call takes a millisecond, so these are one or two at a time.
        assert!(between(recovery, recovery + Duration::from_millis(200)) <= 400);
        assert_eq!(run.dead_letters(), [1000, 3001, 5002, 7003, 9004].map(|offset| (offset, Reason::Exhausted)));
    }
}

#[test]
fn the_good_records_behind_a_long_run_of_bad_ones_are_reached_and_the_bad_ones_end() {
    let cases = [
        (2000, "invalid", Layout::Journal),
        (2000, "retry", Layout::Journal),
        (2000, "retry", Layout::None),
        (2400, "retry", Layout::Journal),
    ];
    for (bad, value, layout) in cases {
        let mut run = Run::with_retry(quick().attempts(3).layout(layout));
        (0..bad + 1000).for_each(|key| run.produce(FIRST, key, if key < bad { value } else { "ok" }));
        run.pass(if bad == 2000 { 30_000 } else { 900_000 });
        assert_eq!(run.status().handled, 1000, "{bad} {value} {layout:?}");
        run.assert_promises_hold_once_settled();
        assert_eq!(run.dead_letters().len(), bad);
    }
}

#[test]
fn a_quiet_partition_whose_only_record_is_bad_dead_letters_it() {
    let mut run = Run::with_retry(quick());
    run.produce(FIRST, "a", "retry");
    run.assert_promises_hold_once_settled();
    assert_eq!((run.attempts().len(), run.dead_letters()), (10, vec![(0, Reason::Exhausted)]));
}

#[test]
fn one_attempt_and_one_call_at_a_time_dead_letter_nothing_in_an_outage() {
    let mut run = Run::new(|settings| (settings.concurrency, settings.retry) = (1, Retry::default().attempts(1)));
    run.script(|now, _| (now < seconds(60)).then(|| failure(Verdict::Retry)));
    (0..100).for_each(|key| run.produce(FIRST, key, "ok"));
    run.assert_promises_hold_once_settled();
    assert_eq!(run.dead_letters(), []);
}

#[test]
fn an_outage_of_a_topic_with_three_keys_dead_letters_nothing() {
    let mut run = Run::with_retry(quick());
    run.script(|now, _| (now < seconds(60)).then(|| failure(Verdict::Retry)));
    (0..100).for_each(|number| run.produce(FIRST, number % 3, "ok"));
    run.assert_promises_hold_once_settled();
    assert_eq!(run.dead_letters(), []);
}

#[test]
fn a_shard_that_is_down_for_an_hour_dead_letters_nothing_and_slows_no_other() {
    let mut run = Run::new(|_| {});
    run.script(|now, delivery| {
        (now < seconds(3600) && delivery.record.offset % 8 == 0).then(|| failure(Verdict::Unavailable))
    });
    for number in 0..7200 {
        run.produce(FIRST, number % 400, "ok");
        run.pass(500);
        assert!(number % 100 != 99 || run.status().handled >= number / 8 * 7);
    }
    run.assert_promises_hold_once_settled();
    assert_eq!(run.dead_letters(), []);
}

#[test]
fn throttling_lowers_the_concurrency_until_it_ends_and_dead_letters_nothing() {
    let (mut run, mut rng) = (Run::new(|_| {}), fastrand::Rng::with_seed(1));
    run.script(move |now, _| {
        let mut throttled = failure(Verdict::Unavailable);
        throttled.status = Some(429);
        (now < seconds(10) && rng.bool()).then_some(throttled)
    });
    for number in 0..40_000 {
        run.produce(FIRST, number, "ok");
        if number % 200 == 0 {
            run.pass(100);
        }
        assert!(number != 10_000 || run.status().guards[0].concurrency <= 2);
    }
    assert_eq!(run.status().guards[0].concurrency, 64);
    run.assert_promises_hold_once_settled();
    assert_eq!(run.dead_letters(), []);
}

#[test]
fn deadlines_stand_still_in_an_outage() {
    let mut run = Run::with_retry(quick().deadline(seconds(20)));
    run.produce(FIRST, "early", "later");
    run.pass(10_000);
    run.script(|now, _| (now < seconds(110)).then(|| failure(Verdict::Unavailable)));
    (0..50).for_each(|key| run.produce(FIRST, key, "ok"));
    run.assert_promises_hold_once_settled();
    let times = run.events(|time, event| matches!(event, Event::DeadLettered(..)).then_some(time.as_secs()));
    assert!(matches!(times[..], [119..=123]), "{times:?}");
}

#[test]
fn past_the_outage_limit_attempts_run_again() {
    let mut run = Run::new(|settings| (settings.outage.limit, settings.retry) = (Some(seconds(60)), quick()));
    (0..50).for_each(|key| run.produce(FIRST, key, "retry"));
    run.pass(59_000);
    assert_eq!(run.dead_letters(), []);
    run.assert_promises_hold_once_settled();
    assert_eq!(run.dead_letters().len(), 50);
}

#[test]
fn the_dead_letter_limit_pauses_the_topic_and_loses_nothing() {
    let mut run = Run::new(|settings| settings.dead_letter.limit = Some(0.1));
    // One in twenty stays below the limit, and then every record is invalid.
    (0..6000).for_each(|key| run.produce(FIRST, key, if key % 20 == 0 || key >= 5000 { "invalid" } else { "ok" }));
    run.pass(10_000);
    assert!((300..=305).contains(&run.dead_letters().len()) && run.problem(0).contains("`dead_letter.limit`"));
    run.reconfigure(|settings| settings.dead_letter.limit = None);
    run.restart();
    run.assert_promises_hold_once_settled();
    assert_eq!(run.dead_letters().len(), 1250);
}

#[test]
fn when_bad_records_hold_up_every_key_the_good_ones_behind_them_are_still_reached() {
    let mut run = Run::with_retry(Retry::default().attempts(2).initial(seconds(10)));
    // The last fifteen keys meet their bad record after every other call has succeeded.
    (0..30).for_each(|key| run.produce(FIRST, key, if key < 15 { "retry" } else { "ok" }));
    run.pass(100);
    run.produce(FIRST, "other", "ok");
    run.pass(100);
    (15..30).for_each(|key| run.produce(FIRST, key, "retry"));
    (0..30).for_each(|key| run.produce(FIRST, key, "ok"));
    run.assert_promises_hold_once_settled();
    assert_eq!(run.dead_letters().len(), 30);
}
