//! Spring's layout with resurge's other features.

use std::collections::BTreeSet;

use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use super::*;

#[test]
fn operators_see_pause_hasten_and_skip_what_waits_in_a_tier() {
    let (topic, server, settings) = (Topic::new(2), listener(), format!("{LAYOUT}\ninitial = '1h'"));
    topic.produce_values(0, &["ok", "fail 1", "fail 1", "fail 1"]);
    let (operator, mut member) = (topic.operator(&server, &settings), topic.run(&server, &settings));
    topic.wait_for_records("-retry", 3);
    topic.wait_for_lag_0();
    eventually("status shows them", || operator.json("status")["parked"] == 3);
    operator.assert_prints("show 1@0", &["parked", &topic.with_suffix("-retry"), "due in", "boom"]);
    operator.assert_prints(&format!("show {}-retry/0@0", topic.name), &[&format!("{}/0@1", topic.name)]);
    operator.assert_prints("trace --key 2", &["parked", BOOM]);

    operator.run("skip 1@0 --execute");
    assert_eq!(Letter(topic.wait_for_records("-dlt", 1).remove(0)).get("reason"), "operator");
    operator.run("retry-now 0@1 --execute");
    eventually("it is handled", || server.handled().contains(&(0, 1)));
    operator.run("pause --execute");
    operator.run("retry-now --execute");
    sleep_ms(500);
    assert_eq!(server.count(), 5);
    operator.run("resume --execute");
    eventually("the last is handled", || server.handled().contains(&(1, 1)));
    operator.wait_for_state("idle");
    member.stop();
}

#[test]
fn under_exactly_once_a_kill_doubles_no_hop_and_no_output() {
    let (topic, count) = (Topic::new(4), 600);
    let out = topic.with_suffix("-out");
    topic.create(&out, 1, &[]);
    let target = out.clone();
    let server = Server::start(move |call| match call.header("resurge-key").unwrap() {
        key if key.ends_with('7') || (key.ends_with('3') && call.attempt < 3) => reply(500).after(20),
        key => reply(200).emitting(&[[&target, key, "v"]]).after(20),
    });
    let settings = format!(
        "guarantee = 'exactly-once'\nconcurrency = 4\n{LAYOUT}\ninitial = '200ms'\nmultiplier = 2.0\n{SHORT_SESSION}\n\
         'transaction.timeout.ms' = 4000"
    );
    topic.produce(0..count);
    let (doomed, _other) = (topic.run(&server, &settings), topic.run(&server, &settings));
    eventually("both have work", || doomed.owned() > 0 && server.calls().iter().any(|call| call.attempt == 3));
    drop(doomed);
    for (suffix, expected) in [("-dlt", 60), ("-out", 540), ("-retry-200", 120)] {
        let keys = BTreeSet::from_iter(topic.wait_for_records(suffix, expected).iter().map(key));
        assert_eq!(keys.len(), expected, "{suffix}");
    }
}

#[test]
fn a_wait_is_its_writers_and_a_record_produced_to_a_tier_keeps_its_position() {
    let (topic, server) = (Topic::new(1), listener());
    topic.produce_values(0, &["fail 1"]);
    let mut member = topic.run(&server, &format!("{LAYOUT}\ninitial = '1h'"));
    topic.wait_for_records("-retry", 1);
    member.stop();

    let settings = format!("{LAYOUT}\ninitial = '10ms'\nmax = '10ms'\ndeadline = '10ms'");
    let (operator, _member) = (topic.operator(&server, &settings), topic.run(&server, &settings));
    let (tier, producer) = (topic.with_suffix("-retry"), topic.client().create::<BaseProducer>().unwrap());
    producer.send(BaseRecord::to(&tier).key("stray").payload("fail 9")).unwrap();
    producer.flush(PATIENCE).unwrap();
    topic.wait_for_records("-dlt", 1);
    operator.run("dlt redrive --execute");
    topic.wait_for_records("-dlt", 2);
    let calls = calls_of(&server, "stray");
    let positions = BTreeSet::from_iter(
        calls.iter().map(|it| (it.header("resurge-topic"), it.offset, it.header("idempotency-key"))),
    );
    assert_eq!((calls.len(), positions.len(), calls[0].header("resurge-topic")), (6, 1, Some(&*tier)));
    assert_eq!(calls_of(&server, "0").len(), 1);
}
