//! SIGTERM, whatever else is going on.

use crate::support::*;

const RECORDS: usize = 24;

/// Far below the default of 25 s, and far below the session timeout of 45 s that a peer would otherwise wait.
const SETTINGS: &str = "concurrency = 4\nshutdown_timeout = '5s'\n[kafka]\n'heartbeat.interval.ms' = 200";

/// A member with calls in flight that take two seconds, until `hurry` is opened.
fn busy(topic: &Topic, hurry: &Gate, properties: &str) -> (Server, Member) {
    topic.produce(0..RECORDS);
    let hurry = hurry.clone();
    let server = Server::start(move |_| reply(200).after(if hurry.is_open() { 0 } else { 2000 }));
    let member = topic.run(&server, &format!("{SETTINGS}\n{properties}"));
    eventually("calls are in flight", || server.count() >= 4);
    (server, member)
}

#[track_caller]
fn assert_stops_in_time(member: &mut Member) {
    let start = Instant::now();
    member.stop();
    // The deadline, the two seconds that the docs allow after it, and room for a loaded machine.
    assert!(start.elapsed() < millis(12_000), "it took {:?}", start.elapsed());
}

/// Another member finishes the topic, and nothing was dead-lettered.
#[track_caller]
fn assert_recoverable(topic: &Topic, handled: Vec<(i32, i64)>) {
    let server = Server::start(|_| reply(200));
    let _member = topic.run(&server, SETTINGS);
    assert!(topic.assert_no_loss(0, || [handled.clone(), server.handled()].concat()).is_empty());
}

#[test]
fn an_orderly_stop_repeats_nothing_and_a_peer_takes_over_at_once() {
    let (topic, hurry) = (Topic::new(1), Gate::default());
    let (server, mut member) = busy(&topic, &hurry, "");
    let peer = topic.run(&server, SETTINGS);
    peer.wait_for_log("joining the group");
    assert_stops_in_time(&mut member);
    let stopped = Instant::now();
    hurry.open();
    assert!(topic.assert_no_loss(0, || server.handled()).is_empty());
    assert!(stopped.elapsed() < millis(30_000), "the peer waited for the session to expire");
    assert_eq!(server.count(), RECORDS);
}

#[test]
fn a_stop_with_the_handler_gone_dead_letters_nothing() {
    let topic = Topic::new(2);
    let (server, mut member) = busy(&topic, &Gate::default(), "");
    let handled = server.handled();
    drop(server);
    member.wait_for_log("ConnectFailed");
    assert_stops_in_time(&mut member);
    assert_recoverable(&topic, handled);
}

#[test]
fn a_handler_that_is_stopped_along_with_us_costs_no_record_its_last_attempt() {
    let topic = Topic::new(1);
    topic.produce(0..5);
    let server = Server::start(|_| reply(200).never());
    let mut member = topic.run(&server, "[retry]\nattempts = 1");
    eventually("calls are in flight", || server.count() == 5);
    member.signal("TERM");
    member.wait_for_log("stopping");
    drop(server);
    assert_eq!(member.exit_code(), 0);
    assert_recoverable(&topic, Vec::new());
}

#[test]
fn a_second_ctrl_c_cancels_the_calls() {
    let topic = Topic::new(1);
    topic.produce(0..2);
    let server = Server::start(|_| reply(200).never());
    let mut member = topic.run_with("shutdown_timeout = '1h'", &format!("url = '{}'\ntimeout = '1h'", server.url));
    eventually("calls are in flight", || server.count() == 2);
    member.signal("INT");
    member.wait_for_log("stopping");
    member.signal("INT");
    assert_eq!(member.exit_code(), 0);
    assert_recoverable(&topic, Vec::new());
}

#[test]
fn a_stop_with_the_broker_down_ends_by_the_deadline() {
    let broker = OwnCluster::start(1, false);
    let topic = Topic::on(&broker.cluster, 2, &[]);
    // The broker will remember this member, which can't say goodbye, until its session expires.
    let (server, mut member) = busy(&topic, &Gate::default(), "'session.timeout.ms' = 10000");
    broker.cluster.end(0, "KILL");
    assert_stops_in_time(&mut member);
    assert!(member.log().contains("some records may run again"));
    broker.cluster.restart(0).unwrap();
    eventually("the broker serves", || topic.ends(&topic.name) == [12, 12]);
    assert_recoverable(&topic, server.handled());
}

#[test]
fn a_stop_with_the_topic_deleted_ends_by_the_deadline() {
    let topic = Topic::new(2);
    let (_server, mut member) = busy(&topic, &Gate::default(), "");
    topic.delete(&topic.name);
    assert_stops_in_time(&mut member);
    assert!(topic.dead_letters().is_empty());
}

#[test]
fn a_stop_during_a_rebalance_repeats_nothing() {
    let (topic, gate) = (Topic::new(2), Gate::default());
    topic.produce(0..RECORDS);
    let held = gate.clone();
    let server = Server::start(move |_| reply(200).behind(&held));
    let settings = SETTINGS.replace("concurrency = 4", "").replace("5s", "25s");
    let mut member = topic.run(&server, &settings);
    eventually("calls are in flight", || server.count() == RECORDS);
    let _peer = topic.run(&server, &settings);
    member.wait_for_log("handing over");
    member.signal("TERM");
    member.wait_for_log("stopping");
    gate.open();
    assert_eq!(member.exit_code(), 0);
    assert!(topic.assert_no_loss(0, || server.handled()).is_empty());
    assert_eq!(server.count(), RECORDS);
}

#[test]
fn a_call_cancelled_at_the_deadline_uses_no_attempt() {
    let topic = Topic::new(1);
    topic.produce(0..2);
    let hanging = Server::start(|call| if call.offset == 0 { reply(200).never() } else { reply(200) });
    let mut member = topic.run(&hanging, "shutdown_timeout = '500ms'\n[retry]\nattempts = 1");
    eventually("the other is handled", || member.status()["handled"] == 1);
    assert_stops_in_time(&mut member);
    let server = Server::start(|_| reply(200));
    let _member = topic.run(&server, "");
    assert!(topic.assert_no_loss(0, || [hanging.handled(), server.handled()].concat()).is_empty());
    assert_eq!((server.count(), server.attempts_for(0)), (1, vec![1]));
}
