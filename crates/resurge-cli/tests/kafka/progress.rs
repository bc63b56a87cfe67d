//! What is committed, and where a group resumes.

use crate::support::*;

#[test]
fn records_that_fail_at_the_same_instant_each_get_their_attempts() {
    let (topic, gate) = (Topic::new(1), Gate::default());
    topic.produce(0..20);
    let together = gate.clone();
    let server = Server::start(move |call| ok_if(call.offset > 1, 500).behind(&together));
    let _member = topic.run(&server, &format!("[retry]\nattempts = 3\njitter = 0.0\n{QUICK}"));
    eventually("all are called", || server.count() == 20);
    gate.open();
    let letters = topic.assert_no_loss(0, || server.handled());
    assert_eq!(summaries(&letters), ["0 exhausted 3", "1 exhausted 3"]);
    assert_eq!([0, 1].map(|offset| server.attempts_for(offset)), [[1, 2, 3]; 2]);
    assert_eq!(server.count(), 24);
}

#[test]
fn after_a_kill_only_the_unfinished_record_runs_again() {
    let topic = Topic::new(1);
    topic.produce(0..20);
    let before = Server::start(|call| if call.offset == 0 { reply(200).never() } else { reply(200) });
    let member = topic.run(&before, SHORT_SESSION);
    eventually("the others are committed", || {
        topic.progress().is_some_and(|map| map.end == 20 && map.holes.len() == 1)
    });
    drop(member);
    assert_eq!(topic.committed(), [0]);

    let after = Server::start(|_| reply(200));
    let _member = topic.run(&after, SHORT_SESSION);
    topic.assert_no_loss(0, || [before.handled(), after.handled()].concat());
    assert_eq!(after.handled(), [(0, 0)]);
}

#[test]
fn starting_at_the_latest_offset_loses_neither_early_failures_nor_new_partitions() {
    let topic = Topic::new(1);
    topic.produce(["old"; 5]);
    let settings = "start = 'latest'\n[kafka]\n'session.timeout.ms' = 6000\n'topic.metadata.refresh.interval.ms' = 500";
    let failing = Server::start(|_| reply(503));
    let member = topic.run(&failing, settings);
    eventually("the start is committed", || topic.committed() == [5]);
    topic.produce(0..3);
    eventually("they have failed", || failing.count() >= 3);
    drop(member);

    let server = Server::start(|_| reply(200));
    let _member = topic.run(&server, settings);
    topic.assert_no_loss(5, || server.handled());
    topic.grow(3);
    topic.produce(0..6);
    topic.wait_for_lag_0();
    let mut handled = server.handled();
    handled.sort();
    assert_eq!(handled, [(0, 5), (0, 6), (0, 7), (0, 8), (0, 9), (1, 0), (1, 1), (2, 0), (2, 1)]);
}

#[test]
fn offsets_lost_to_retention_are_reported_and_nothing_else_is_skipped() {
    let topic = Topic::new(1);
    topic.produce(0..500);
    topic.commit(100, "");
    topic.delete_before(400);
    let server = Server::start(|_| reply(200));
    let member = topic.run(&server, "");
    topic.assert_no_loss(0, || server.handled());
    assert_eq!(server.count(), 100);
    assert!(member.log().contains("offsets 100 to 399 were deleted before they were read"));
    assert!(member.get("/metrics").contains("resurge_offsets_lost_total 300\n"));
}

#[test]
fn foreign_or_moved_metadata_means_a_replay_from_the_offset() {
    let moved = resurge_core::progress::ProgressMap { end: 9, ..Default::default() };
    for metadata in
        ["spring was here".to_owned(), "resurge1:AAAA".to_owned(), moved.encode(resurge::time::Time::default())]
    {
        let topic = Topic::new(1);
        topic.produce(0..10);
        topic.commit(4, &metadata);
        let server = Server::start(|_| reply(200));
        let member = topic.run(&server, "");
        topic.assert_no_loss(4, || server.handled());
        assert_eq!(server.count(), 6);
        assert!(member.log().contains("replaying from the committed offset"));
    }
}

#[test]
fn a_topic_recreated_under_a_running_member_is_read_from_its_start() {
    let topic = Topic::new(1);
    topic.produce(0..50);
    let server = Server::start(|_| reply(200));
    let _member = topic.run(&server, "[kafka]\n'topic.metadata.refresh.interval.ms' = 500");
    topic.wait_for_lag_0();
    topic.delete(&topic.name);
    topic.create(&topic.name, 1, &[]);
    topic.produce(0..10);
    eventually("the new records are handled", || server.handled().len() >= 60);
    topic.assert_no_loss(0, || server.handled().split_off(50));
    let calls = server.calls_for(0);
    assert_ne!(calls[0].header("idempotency-key"), calls[1].header("idempotency-key"));
}

#[test]
fn a_recreated_topic_that_has_outgrown_the_position_is_read_from_its_start_and_only_once_more() {
    let topic = Topic::new(1);
    topic.produce(0..100);
    let server = Server::start(|_| reply(200));
    let mut member = topic.run(&server, "");
    topic.wait_for_lag_0();
    member.signal("STOP");
    topic.delete(&topic.name);
    topic.create(&topic.name, 1, &[]);
    topic.produce(0..300);
    member.signal("CONT");
    eventually("its first record is handled", || server.calls_for(0).len() == 2);
    eventually("it is committed", || member.status()["partitions"][0]["committed"] == 300);
    topic.assert_no_loss(0, || server.handled().split_off(100));
    member.stop();

    let calls = server.count();
    let member = topic.run(&server, "");
    topic.produce(["last"]);
    topic.wait_for_lag_0();
    assert_eq!((server.count(), member.log().contains("recreated")), (calls + 1, false));
}

#[test]
fn more_waiting_records_than_the_map_holds_keep_their_attempts_through_restarts_at_any_concurrency() {
    let topic = Topic::new(1);
    topic.produce(0..5000);
    let server =
        Server::start(|call| if call.offset % 2 == 0 { reply(200) } else { reply(500).header("retry-after", 8) });
    let settings = "concurrency = 500\n[retry]\nattempts = 2\nlayout = 'none'";
    let mut member = topic.run(&server, settings);
    eventually("the map is full", || member.get("/status").contains("progress map is full"));
    member.stop();
    let _member = topic.run(&server, settings);
    assert_eq!(topic.assert_no_loss(0, || server.handled()).len(), 2500);
    assert_eq!(server.count(), 7500);
}
