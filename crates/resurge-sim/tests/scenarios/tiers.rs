//! Spring's layout: what no checker can see, since it is about whose fault a failure is.

use resurge_core::settings::{Groups, Ordering};

use crate::support::*;

/// Each of its four members has one partition, so two have only the tier's.
fn with_members_that_have_only_a_tier() -> Run {
    let mut run = Run::new(|settings| {
        (settings.ordering, settings.retry.layout) = (Ordering::None, Some(Layout::Spring));
        settings.retry.spring.groups = Some(Groups::Shared);
    });
    (0..3).for_each(|_| run.start());
    run.pass(1000);
    run
}

#[test]
fn an_outage_that_another_member_sees_dead_letters_no_hop() {
    let mut run = with_members_that_have_only_a_tier();
    run.script(|time, _| (time < seconds(60)).then(|| failure(Verdict::Retry)));
    for key in 0..60 {
        run.produce(FIRST, key, "ok");
        run.pass(50);
    }
    run.assert_promises_hold_once_settled();
    assert_eq!(run.dead_letters(), []);
    assert_eq!(run.events(|_, event| matches!(event, Event::Refunded(_)).then_some(())).len(), 9);
}

#[test]
fn a_member_that_sees_only_bad_hops_gives_them_up() {
    let mut run = with_members_that_have_only_a_tier();
    for key in 0..60 {
        run.produce(FIRST, key, if key % 2 == 0 { "retry" } else { "ok" });
        run.pass(50);
    }
    run.pass(4000);
    assert_eq!((run.dead_letters().len(), run.calls().len()), (30, 120));
    run.assert_promises_hold_once_settled();
}
