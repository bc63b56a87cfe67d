//! Calls with several records.

use crate::support::*;

fn batching(retry: Retry) -> Run {
    Run::new(|settings| (settings.handler.batch, settings.concurrency, settings.retry) = (Some(100), 1, retry))
}

#[test]
fn a_batch_that_fails_as_a_whole_is_split_and_only_the_culprit_uses_attempts() {
    let mut run = batching(Retry::default().attempts(3));
    (0..1000).for_each(|key| run.produce(FIRST, key, if key == 437 { "whole" } else { "ok" }));
    run.assert_promises_hold_once_settled();
    assert_eq!(run.dead_letters(), [(437, Reason::Exhausted)]);
    assert!(run.calls().iter().all(|&(_, offset, attempt)| attempt == 1 || offset == 437));
    let sizes = &run.world.handlers.batch_sizes;
    assert!(sizes.len() < 50 && sizes.iter().all(|&size| size <= 100), "{sizes:?}");
}

#[test]
fn each_record_of_a_batch_climbs_its_own_ladder_in_key_order_and_is_parked() {
    let mut run = batching(Retry::default().attempts(2).initial(seconds(60)));
    let values = ["ok", "retry", "invalid", "ok", "ok", "ok", "ok"];
    (0..350).for_each(|number| run.produce(FIRST, number % 50, values[number % 7]));
    run.pass(1000);
    assert!(run.world.has_no_lag() && run.status().partitions[0].parked > 50);
    run.assert_promises_hold_once_settled();
    assert_eq!(run.dead_letters().len(), 100);
    assert!(run.world.handlers.batch_sizes.iter().any(|&size| size > 20));
}
