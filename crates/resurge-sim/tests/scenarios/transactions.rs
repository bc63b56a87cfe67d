//! Exactly-once: what no checker can see, since it is about pace and about calls that needn't repeat.

use crate::support::*;

fn exactly_once(change: impl FnOnce(&mut Settings)) -> Run {
    Run::new(|settings| {
        settings.guarantee = Guarantee::ExactlyOnce;
        change(settings);
    })
}

fn published(run: &Run) -> usize {
    run.events(|_, event| matches!(event, Event::Published(..)).then_some(())).len()
}

#[test]
fn a_keys_next_record_does_not_wait_for_the_commit() {
    let mut run = exactly_once(|settings| settings.commit_interval = Some(seconds(2)));
    let before = run.status().transactions;
    (0..300).for_each(|_| run.produce(FIRST, "a", "emit"));
    run.pass(1500);
    assert_eq!((run.calls().len(), published(&run)), (300, 0));
    run.pass(600);
    assert_eq!((published(&run), run.status().transactions), (300, before + 1));
    run.assert_promises_hold_once_settled();
}

#[test]
fn a_transaction_commits_early_rather_than_outgrow_the_budget() {
    let mut run = exactly_once(|settings| (settings.commit_interval, settings.memory) = (Some(seconds(5)), 4 << 20));
    (0..20_000).for_each(|key| run.produce(FIRST, key, "emit"));
    for _ in 0..1000 {
        run.pass(3);
        assert!(run.status().memory_bytes < 3 << 20);
    }
    assert!(published(&run) > 19_000);
    run.assert_promises_hold_once_settled();
}

#[test]
fn a_stream_of_refused_outputs_does_not_starve_the_commits() {
    let mut run = exactly_once(|_| {});
    run.world.inject(Fault::OutputBytesMax(100));
    for key in 0..1000 {
        run.produce(FIRST, key, "emit");
        run.produce(SECOND, key, "ok");
        run.pass(1);
    }
    assert!(run.status().partitions[1].committed > Some(800) && run.dead_letters().len() > 800);
    run.assert_promises_hold_once_settled();
    assert_eq!((run.calls().len(), published(&run)), (2000, 1000));
}

#[test]
fn a_fenced_or_expired_producer_is_replaced_and_no_call_repeats() {
    for (fault, kind) in [(Fault::TakeId(0), "invalid-epoch"), (Fault::ExpireIds, "expired-id")] {
        let mut run = exactly_once(|settings| settings.commit_interval = Some(seconds(1)));
        for round in 0..5 {
            run.world.inject(fault);
            (0..10).for_each(|key| run.produce(FIRST, key, "emit"));
            run.pass(3000);
            assert_eq!(published(&run), 10 * (round + 1));
        }
        assert_eq!(run.calls().len(), 50);
        assert_eq!(run.status().transaction_errors[kind], 5);
        run.assert_promises_hold_once_settled();
    }
}

#[test]
fn a_fixed_id_that_keeps_being_taken_stops_the_member_unless_that_is_rare() {
    for (pause, goes_on) in [(1000, false), (200_000, true)] {
        let mut run = exactly_once(|settings| settings.transactional_id = Some("fixed".to_owned()));
        for key in 0..3 {
            run.world.inject(Fault::TakeId(0));
            run.produce(FIRST, key, "emit");
            run.pass(pause);
        }
        assert_eq!(run.is_running(), goes_on);
    }
}

#[test]
fn an_idle_journal_is_not_claimed_again_over_its_markers() {
    let mut run = exactly_once(|_| {});
    run.pass(600_000);
    assert_eq!(run.journal_size(), (2, 2));
}

#[test]
fn a_record_that_is_too_large_to_park_aborts_one_transaction_however_often_it_fails() {
    let mut run = exactly_once(|settings| settings.retry = Retry::default().park_after(Duration::ZERO));
    run.world.inject(Fault::ParkedBytesMax(0));
    run.produce(FIRST, "a", "retry");
    run.assert_promises_hold_once_settled();
    assert_eq!((run.calls().len(), run.status().transaction_errors["abortable"]), (10, 1));
}

#[test]
fn the_commit_that_parks_a_record_says_so() {
    let mut run = exactly_once(|settings| settings.retry.park_after = Some(Duration::ZERO));
    run.produce(FIRST, "a", "retry");
    while run.world.broker.journals[&FIRST].stable_end() < 4 {
        run.pass(1);
    }
    assert!(!run.world.has_none_parked());
}
