//! Looking at a running group, and acting on it.

use super::*;

const HOURLY: &str = "[retry]\ninitial = '1h'\nmax = '1h'";

fn work_a_waiting_group(mode: &str) {
    let (topic, settings) = (Topic::new(1), format!("{mode}\n{HOURLY}"));
    topic.produce(["a", "b", "c", "d"]);
    let server = Server::start(|call| {
        ok_if(call.offset > 2 || call.attempt > 1 || is_redriven(call), 500).body("the bank is slow")
    });
    let (ops, mut member) = (topic.operator(&server, &settings), topic.run(&server, &settings));
    eventually("three are parked", || ops.wait_for_state("waiting")["parked"] == 3);
    // Commits may show them before the member's report does, and only that names them.
    let words = [&format!("{}/0@0", topic.name), "HTTP 500", "resurge retry-now"];
    eventually("status names the first", || {
        let shown = ops.run("status");
        words.iter().all(|word| shown.contains(word))
    });
    ops.assert_prints("show 0@1", &["parked", "the bank is slow", "key              b"]);
    ops.assert_prints("trace --key c", &[&topic.retry, "attempts: 1"]);
    ops.assert_fails("show 0@9", "offsets 0 to 3");

    ops.run("retry-now 0@0 --execute");
    ops.run("skip 0@1 --reason hopeless --execute");
    ops.run("skip 0@2 --save saved.jsonl --execute");
    ops.wait_for_state("idle");
    let letters = topic.dead_letters();
    assert_eq!(
        (summaries(&letters), letters[0].get("error")),
        (vec!["1 operator 1".to_owned()], "HTTP 500".to_owned())
    );
    assert_eq!([0, 1, 2].map(|offset| server.attempts_for(offset).len()), [2, 1, 1]);
    ops.assert_prints("dlt redrive --from-file saved.jsonl --wait --execute", &["1 succeeded"]);

    ops.run("pause --execute");
    member.stop();
    ops.assert_fails("retry-now --execute", "no member runs");
    ops.assert_prints("status", &["is dead", "paused: pause the whole group", "hopeless"]);
    topic.produce(["e"]);
    let _member = topic.run(&server, &settings);
    ops.wait_for_state("paused");
    assert_eq!(server.count(), 6);
    ops.assert_prints("pause --for 1ms --execute", &["lasts longer, and stays"]);
    assert_eq!((&ops.json("status")["state"], server.count()), (&"paused".into(), 6));
    ops.run("resume --execute");
    eventually("the pause has ended", || server.count() == 7);
}

#[test]
fn a_waiting_record_is_shown_hastened_skipped_or_saved_and_a_pause_survives_a_restart() {
    work_a_waiting_group(MODES[0]);
}

#[test]
fn so_it_is_under_exactly_once() {
    work_a_waiting_group(MODES[1]);
}

#[test]
fn so_it_is_in_a_share_group() {
    work_a_waiting_group(MODES[2]);
}

#[test]
fn with_no_retry_topic_a_member_takes_up_the_control_topic_that_the_first_order_creates() {
    let (topic, settings) = (Topic::new(2), "[retry]\nlayout = 'none'\ngive_up = 'hold'");
    topic.produce(0..2);
    let server = Server::start(|call| ok_if(call.body != "0" || call.offset > 0, 422));
    let (ops, _member) = (topic.operator(&server, settings), topic.run(&server, settings));
    assert!(ops.wait_for_state("stuck")["cause"].as_str().unwrap().contains("/0@0"));
    assert!([format!("{}-control", topic.name), topic.dlt.clone()].iter().all(|name| topic.partitions(name) == 0));

    ops.assert_prints("skip 0@0 --execute", &["confirmed by"]);
    ops.wait_for_letters(1);
    ops.assert_fails("dlt redrive", "--to");
    ops.assert_fails("pause --partition 2", "from 0 to 1");
    ops.run("pause --partition 1 --execute");
    topic.produce(0..2);
    eventually("only the other partition moves", || topic.committed() == [2, 1]);
    ops.assert_fails("skip 0@1", "has ended already");
}

#[test]
fn a_corrupt_batch_is_named_and_skipped_on_the_record() {
    let topic = Topic::new(2);
    for (value, count) in [("first", 1), ("damaged", 11), ("last", 1)] {
        topic.produce_with(&[("linger.ms", "200")], (0..2 * count).map(|key| (key % 2, key.to_string(), value.into())));
    }
    crate::reading::tamper(&topic)(b"D");
    let server = Server::start(|_| reply(200));
    let (ops, member) = (topic.operator(&server, ""), topic.run(&server, ""));
    eventually("the other partition is done", || topic.committed() == [1, 13]);
    let status = ops.wait_for_state("stuck");
    assert!(
        status["cause"].as_str().unwrap().contains("/0: fetching at offset 1 fails")
            && status["cause"].as_str().unwrap().contains("CRC")
    );
    ops.assert_prints("status", &[&format!("resurge skip {}/0@1", topic.name)]);
    ops.assert_prints("skip 0@1 --reason disk --execute", &["to offset 11", "no dead letter"]);
    topic.wait_for_lag_0();
    assert!(server.count() == 15 && member.log().contains("offsets 1 to 11 can't be read"));
    ops.assert_prints("status", &["skip the corrupt batch", "\"disk\""]);
}

#[test]
fn doctor_names_each_fault_and_sends_no_record() {
    let (topic, server) = (Topic::with(1, &[("retention.ms", "3600000")]), Server::start(|_| reply(200)));
    let ops = topic.operator(&server, "");
    ops.assert_prints("doctor", &["warning  source", "takes connections"]);
    assert_eq!((server.count(), topic.partitions(&topic.dlt)), (0, 0));

    topic.create(&topic.retry, 1, &[]);
    topic.create(&topic.dlt, 1, &[]);
    topic.tool("AclCommand", &format!("--add --allow-principal User:guest --operation Read --topic {0} --group {0} --resource-pattern-type prefixed", topic.name));
    let settings = crate::security::secure("guest", testbed::PASSWORD);
    let guest = Operator(topic.configure(&shared_cluster().secure_brokers(), &settings, "url = 'http://127.0.0.1:1/'"));
    ["lacks Write", "127.0.0.1:1 can't be reached"].into_iter().for_each(|words| guest.assert_fails("doctor", words));
    ["parked records could expire", "no room for headers", "dead letters expire"]
        .into_iter()
        .for_each(|words| ops.assert_fails("doctor", words));
}
