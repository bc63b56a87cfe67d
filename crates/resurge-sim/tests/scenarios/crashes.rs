//! A record that kills the process.

use crate::support::*;

#[test]
fn a_record_that_kills_the_process_is_dead_lettered_after_five_restarts() {
    for layout in [Layout::Journal, Layout::None] {
        let mut run = Run::new(|settings| (settings.concurrency, settings.retry.layout) = (8, Some(layout)));
        (0..100).for_each(|key| run.produce(FIRST, key, if key == 50 { "kill" } else { "ok" }));
        assert_eq!(run.supervise(120), 5);
        run.assert_promises_hold_once_settled();
        assert_eq!(run.dead_letters(), [(50, Reason::Crash)]);
    }
}

#[test]
fn a_parked_record_that_kills_the_process_is_found_too() {
    let mut run = Run::new(|_| {});
    run.script(|now, delivery| {
        (now < seconds(5) && delivery.record.offset == 0).then(|| failure(Verdict::Later).after(seconds(20)))
    });
    ["ok", "kill", "ok"].into_iter().for_each(|value| run.produce(FIRST, "a", value));
    run.pass(1000);
    assert!(run.world.has_no_lag());
    for key in 0..120 {
        run.produce(SECOND, key, "ok");
        run.supervise(1);
    }
    run.assert_promises_hold_once_settled();
    assert_eq!(run.dead_letters(), [(1, Reason::Crash)]);
}

#[test]
fn a_bad_deploy_that_dies_on_every_record_dead_letters_nothing() {
    let mut run = Run::new(|settings| settings.concurrency = 8);
    (0..100).for_each(|key| run.produce(FIRST, key, "kill"));
    assert!(run.supervise(2000) > 300);
    assert_eq!(run.dead_letters(), []);
}

#[test]
fn kills_from_outside_blame_no_record_and_one_slows_nothing() {
    let mut run = Run::new(|_| {});
    for kills in 0..10 {
        (0..1000).for_each(|key| run.produce(FIRST, key, "ok"));
        run.pass(3);
        run.world.inject(Fault::Crash(run.member, 0));
        run.start();
        run.pass(3300);
        let commits = run.events(|_, event| matches!(event, Event::Committed(..)).then_some(()));
        assert!(kills > 0 || commits.len() < 10);
    }
    run.assert_promises_hold_once_settled();
    assert_eq!(run.dead_letters(), []);
}

#[test]
fn status_says_so_while_a_call_waits_to_be_named() {
    let mut run = Run::new(|_| {});
    for _ in 0..2 {
        run.world.inject(Fault::Crash(run.member, 0));
        run.start();
        run.pass(3500);
    }
    run.produce(FIRST, "a", "ok");
    run.pass(0);
    assert_eq!(run.calls(), []);
    assert!(run.problem(0).contains("named in Kafka"));
    assert_eq!(run.problem(1), "");
    run.assert_promises_hold_once_settled();
}
