//! The migration guide's steps, over and back.

use super::*;

const SPRING: &str = "listener=DelaySingle,attempts=4,delay=100,multiplier=100,max=10000";
const BACKOFF: &str = "attempts = 4\ninitial = '100ms'\nmultiplier = 100.0\nmax = '10s'";

/// Twelve records that succeed at their third attempt, and two that never do.
fn values() -> Vec<&'static str> {
    [&["ok"; 2][..], &["fail 2"; 12], &["fail 9"; 2]].concat()
}

/// Spring takes the records as far as its second tier, which has one partition, and stops.
fn left_by_spring() -> (Topic, Vec<OwnedMessage>) {
    let topic = Topic::new(3);
    let mut spring = topic.spring(SPRING);
    topic.produce_values(0, &values());
    let hops = topic.wait_for_records("-retry-10000", 14);
    spring.stop_spring();
    (topic, hops)
}

/// Each hop's record got its third attempt, not early, and at its own position.
#[track_caller]
fn assert_carried_over(topic: &Topic, server: &Server, hops: &[OwnedMessage]) {
    for hop in hops {
        let (calls, number) = (calls_of(server, &key(hop)), key(hop).parse::<i32>().unwrap());
        assert_eq!(Vec::from_iter(calls.iter().map(|call| call.attempt)), if number < 14 { &[3][..] } else { &[3, 4] });
        assert!(epoch_millis(calls[0].at) >= due(hop), "{number} is early");
        let position = (calls[0].header("resurge-topic"), calls[0].partition, calls[0].offset);
        assert_eq!(
            (position, calls[0].header("resurge-header")),
            ((Some(&*topic.name), number % 3, i64::from(number / 3)), None)
        );
    }
    assert_eq!(server.count(), 16);
}

#[test]
fn what_spring_has_left_in_its_tiers_is_finished_and_its_handler_reads_our_dead_letters() {
    let ((topic, hops), server) = (left_by_spring(), listener());
    let mut member = topic.run(&server, &format!("{LAYOUT}\n{BACKOFF}"));
    topic.wait_for_records("-dlt", 2);
    eventually("the others are handled", || server.handled().len() == 12);
    member.stop();
    assert_carried_over(&topic, &server, &hops);

    let spring = topic.spring(SPRING);
    eventually("Spring has read the dead letters", || spring.lines("dead").len() == 2);
    let (mut dead, sources) = (spring.lines("dead"), topic.read(&topic.name));
    dead.sort();
    for (line, (number, partition, offset)) in dead.iter().zip([("14", "2", "4"), ("15", "0", "5")]) {
        let time =
            sources.iter().find(|record| key(record) == number).unwrap().timestamp().to_millis().unwrap().to_string();
        let name = &*topic.name;
        assert_eq!(*line, [number, "fail 9", name, partition, offset, &time, name, BOOM, "Listener failed; boom", "5"]);
    }
    topic.produce_values(99, &["ok"]);
    eventually("Spring takes a new record", || !spring.lines("call").is_empty());
    assert_eq!(spring.lines("call").len(), 1);
}

#[test]
fn a_spring_listener_that_is_still_in_the_group_is_named() {
    let (topic, server) = (Topic::new(3), listener());
    let (spring, ops) = (topic.spring(SPRING), topic.operator(&server, &format!("{LAYOUT}\n{BACKOFF}")));
    topic.produce_values(0, &["ok"]);
    eventually("Spring takes a record", || !spring.lines("call").is_empty());
    for line in ["doctor", "status"] {
        let (_, printed, _) = ops.try_run(line);
        assert!(printed.contains("doesn't look like resurge") && !printed.contains("resurge run "), "{printed}");
    }
}

#[test]
fn spring_finishes_what_resurge_has_left_in_the_tiers() {
    let (topic, server) = (Topic::new(3), listener());
    topic.create(&topic.with_suffix("-retry-10000"), 2, &[]);
    let mut member = topic.run(&server, &format!("guarantee = 'exactly-once'\nconcurrency = 1\n{LAYOUT}\n{BACKOFF}"));
    // With a success between them, these failures are no outage.
    let values = values().into_iter().flat_map(|value| [value, "ok", "ok", "ok", "ok"]);
    topic.produce_values(0, &Vec::from_iter(values));
    let hops = topic.wait_for_records("-retry-10000", 14);
    topic.wait_for_lag_0();
    member.stop();
    assert!(server.calls().iter().all(|call| call.attempt <= 2));

    let spring = topic.spring(SPRING);
    eventually("Spring has dead-lettered two", || spring.lines("dead").len() == 2 && spring.lines("call").len() >= 16);
    let calls = spring.lines("call");
    for hop in &hops {
        let own = Vec::from_iter(calls.iter().filter(|call| call[0] == key(hop)));
        let attempts = Vec::from_iter(own.iter().map(|call| &*call[1]));
        assert_eq!(attempts, if hop.payload() == Some(b"fail 2") { &["3"][..] } else { &["3", "4"] });
        let second = calls_of(&server, &key(hop)).remove(1);
        assert!(own[0][2].parse::<u64>().unwrap() >= due(hop) && due(hop) + 100 >= epoch_millis(second.at) + 10_000);
    }
    assert_eq!(calls.len(), 16);
}

#[test]
fn old_tiers_are_drained_into_the_journal_and_never_stranded() {
    let ((topic, hops), server) = (left_by_spring(), listener());
    let [first, second] = ["-retry-100", "-retry-10000"].map(|suffix| topic.with_suffix(suffix));
    let retry = "[retry]\nattempts = 4\ninitial = '2s'\njitter = 0.0";
    for (settings, words) in [
        (retry.to_owned(), format!("wait in Spring's retry topic {second}")),
        (format!("{retry}\ndrain = ['{first}']"), format!("drain = [\"{second}\"]")),
        (format!("{retry}\ndrain = ['{second}', '{second}0']"), format!("{second}0 does not exist")),
        (
            format!("{retry}\ndrain = ['{first}', '{second}']\nspring.groups = 'shared'"),
            "write groups = \"suffixed\"".to_owned(),
        ),
        (LAYOUT.to_owned(), format!("wait in Spring's retry topic {second}")),
    ] {
        topic.operator(&server, &settings).assert_fails("doctor", &words);
        let mut member = topic.run(&server, &settings);
        assert!(member.exit_code() == 1 && member.log().contains(&words));
    }

    let mut member = topic.run(&server, &format!("{retry}\ndrain = ['{second}']"));
    eventually("all have ended", || server.handled().len() == 12 && topic.ends(&topic.dlt).iter().sum::<i64>() == 2);
    assert_carried_over(&topic, &server, &hops);
    let twice = calls_of(&server, "15");
    assert!(twice[1].at >= twice[0].at + millis(2000) && twice[1].header("resurge-redrives").is_none());
    assert_eq!(twice[0].header("idempotency-key"), twice[1].header("idempotency-key"));
    assert_eq!((member.log().matches("parked=true").count(), topic.read(&second).len()), (2, 14));
    let letters = topic.dead_letters();
    assert_eq!(
        (summaries(&letters), letters[0].get("redrives")),
        (vec!["5 exhausted 4".into(), "4 exhausted 4".into()], "0".into())
    );
    member.stop();
    topic.run(&server, retry).stop();
}

#[test]
fn the_guides_controller_reports_exception_names() {
    let service = Member::spawn(&mut testbed::spring::service("ControllerService").unwrap(), TempDir::new().unwrap());
    service.wait_for_log("port=");
    let (topic, port) = (Topic::new(1), service.log().split("port=").nth(1).unwrap().trim().to_owned());
    topic.produce_values(0, &[r#"{"id":"a","cents":1}"#, r#"{"id":"b","cents":0}"#, r#"{"id":"c","cents":-1}"#, "{"]);
    let settings = format!("[retry]\n{QUICK}\n[[rule]]\nerror = 'IllegalArgumentException'\nverdict = 'invalid'");
    let member = topic.run_with(&settings, &format!("url = 'http://127.0.0.1:{port}/orders'"));
    topic.wait_for_lag_0();
    let letters = topic.dead_letters();
    assert_eq!(summaries(&letters), ["2 invalid 1", "3 invalid 1"]);
    assert_eq!([letters[0].get("error"), letters[0].get("message")], [BOOM, "a negative amount"]);
    assert!(letters[1].get("error").starts_with("tools.jackson") && member.log().contains("java.io.IOException"));
}
