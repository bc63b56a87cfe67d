//! Share groups at their true times.

use resurge_core::settings::{GroupType, Ordering};

use crate::support::*;

fn share(change: impl FnOnce(&mut Settings)) -> Run {
    Run::new(|settings| {
        (settings.group_type, settings.ordering) = (GroupType::Share, Ordering::None);
        change(settings);
    })
}

fn archived(run: &Run) -> usize {
    run.events(|_, event| matches!(event, Event::Archived(_)).then_some(())).len()
}

#[test]
fn a_killer_among_five_hundred_is_dead_lettered_and_none_is_archived() {
    for killer in (0..500).step_by(25) {
        let mut run = share(|_| {});
        (0..500).for_each(|offset| run.produce(FIRST, offset, if offset == killer { "kill" } else { "ok" }));
        run.supervise(120);
        run.assert_promises_hold_once_settled();
        let mut letters = run.dead_letters();
        letters.dedup();
        assert_eq!((letters, archived(&run)), (vec![(killer, Reason::Crash)], 0));
    }
}

#[test]
fn ten_minutes_of_outage_archive_nothing_and_fetch_little() {
    for layout in [Layout::Journal, Layout::None] {
        let mut run = share(|settings| settings.retry.layout = Some(layout));
        run.script(|time, _| (time < seconds(600)).then(|| failure(Verdict::Retry)));
        (0..8000).for_each(|offset| run.produce(FIRST, offset, "ok"));
        run.pass(590_000);
        assert!(run.world.broker.shares.start_offset(FIRST) < 5000);
        run.assert_promises_hold_once_settled();
        assert_eq!((run.dead_letters(), archived(&run)), (vec![], 0));
    }
}

#[test]
fn good_records_are_reached_behind_two_thousand_bad_ones() {
    let mut run = share(|settings| settings.retry = Retry::default().attempts(3));
    (0..3000).for_each(|offset| run.produce(FIRST, offset, if offset < 2000 { "retry" } else { "ok" }));
    run.pass(1_200_000);
    assert_eq!((run.status().handled, archived(&run)), (1000, 0));
    // With only bad records left it is an outage, until others succeed beside them.
    for offset in 3000..6000 {
        run.produce(FIRST, offset, "ok");
        run.pass(200);
    }
    run.assert_promises_hold_once_settled();
    assert_eq!(run.dead_letters().len(), 2000);
}

#[test]
fn a_call_of_forty_seconds_under_a_lock_of_fifteen_runs_once_whatever_the_clocks_say() {
    let mut run = share(|settings| {
        (settings.concurrency, settings.share.lock, settings.handler.timeout) =
            (2, Some(seconds(15)), Some(seconds(60)));
    });
    run.world.start_member(run.plan.clone(), seconds(3600));
    run.pass(1000);
    (0..200).for_each(|offset| run.produce(FIRST, offset, if offset % 50 == 1 { "slow" } else { "second" }));
    run.assert_promises_hold_once_settled();
    assert_eq!(run.attempts(), [1; 200]);
}

#[test]
fn a_withdrawal_is_seen_behind_requests_that_fill_memory() {
    let mut run = share(|settings| {
        (settings.concurrency, settings.memory, settings.handler.timeout) = (64, 4 << 20, Some(seconds(60)));
    });
    (0..100).for_each(|offset| run.produce(FIRST, offset.to_string().repeat(50_000), "slow"));
    run.pass(1_000_000);
    assert_eq!(run.attempts(), [1; 100]);
}

#[test]
fn slow_calls_on_a_trickle_all_run_side_by_side() {
    let mut run = share(|settings| settings.handler.timeout = Some(seconds(60)));
    for offset in 0..30 {
        run.produce(FIRST, offset, "slow");
        run.pass(500);
    }
    assert_eq!(run.calls().len(), 30);
    run.assert_promises_hold_once_settled();
}

#[test]
fn a_stand_in_is_called_once_its_member_has_died() {
    let mut run = share(|_| {});
    run.produce(FIRST, "key", "second");
    run.pass(500);
    run.world.inject(Fault::Crash(run.member, 0));
    run.supervise(60);
    let calls = run.calls();
    assert!(calls.len() == 2 && (seconds(35)..seconds(41)).contains(&calls[1].0), "{calls:?}");
    run.assert_promises_hold_once_settled();
}

#[test]
fn an_outage_of_one_topic_leaves_the_other_fetching() {
    let mut run = share(|settings| settings.topics.push("other".into()));
    run.script(|time, delivery| {
        (time < seconds(20) && &*delivery.source.topic == "t").then(|| failure(Verdict::Retry))
    });
    (0..50).for_each(|offset| run.produce(FIRST, offset, "ok"));
    run.pass(5000);
    assert!(run.status().share.unwrap().problem.unwrap().contains("of t are taken in an outage"));
    run.produce(PartitionId { topic: 1, partition: 0 }, "key", "ok");
    run.pass(100);
    assert_eq!(run.status().handled, 1);
    run.assert_promises_hold_once_settled();
}
