//! Reading dead letters, and sending them back.

use std::collections::BTreeMap;

use rdkafka::Message;
use rdkafka::message::Headers as _;
use resurge_core::record::{Header, Payload};

use super::*;

fn payload(key: Option<&[u8]>, value: Option<&[u8]>, headers: &[(&str, Option<&[u8]>)]) -> Payload {
    Payload::new(key, value, &headers.iter().map(|&(name, value)| Header { name: name.as_bytes(), value }).collect())
}

#[test]
fn a_redrive_reaches_the_failed_group_alone_as_the_record_was() {
    for mode in MODES {
        let topic = Topic::new(1);
        let headers = [("twice", Some(&b"\x1b[2J"[..])), ("twice", None)];
        topic.produce_exactly(&[payload(Some(b"\xff\x07"), Some(b"\xc2\x9b\xfe"), &headers), payload(None, None, &[])]);
        let (billing, email) = (Server::start(|call| ok_if(is_redriven(call), 422)), Server::start(|_| reply(200)));
        let (ops, _member) = (topic.operator(&billing, mode), topic.run(&billing, mode));
        let others = topic.operator(&email, "");
        let _other = others.start(&format!("run --group {}-email", topic.name));
        ops.wait_for_letters(2);
        ["dlt list", "dlt export", "show 0@0", "dlt show 0@0 0@1"].into_iter().for_each(|line| drop(ops.run(line)));

        let done = ops.json("dlt redrive --wait --execute");
        assert_eq!([&done["sent"], &done["succeeded"], &done["failed_again"]], [2, 2, 0], "{mode}");
        for offset in 0..2 {
            let [first, mut again] = billing.calls_for(offset).try_into().unwrap();
            assert_eq!(again.headers.remove("resurge-redrives").unwrap(), "1");
            assert_eq!((first.headers, first.body), (again.headers, again.body));
        }
        eventually("the other group has them", || email.count() == 2);
        assert_eq!((topic.ends(&topic.name), ops.tally("")), (vec![2], [2, 0, 2, 0, 0]));
    }
}

#[test]
fn a_redrive_that_is_killed_repeated_or_started_twice_sends_each_letter_about_once() {
    let (topic, server) =
        (Topic::new(3), Server::start(|call| ok_if(is_redriven(call) && !call.body.ends_with(b"7"), 422)));
    topic.produce(0..1000);
    let (ops, _member) = (topic.operator(&server, ""), topic.run(&server, ""));
    topic.wait_until_nothing_waits();

    let (start, killed) = (Instant::now(), ops.start("dlt redrive --rate 200/s --execute"));
    eventually("half are sent", || server.count() >= 1500);
    assert!(start.elapsed() > millis(2400));
    drop(killed);
    for mut twin in [(); 2].map(|()| ops.start("dlt redrive --rate 200/s --wait --execute")) {
        assert_eq!(twin.exit_code(), 0);
    }
    topic.wait_until_nothing_waits();

    let mut sends = BTreeMap::<_, usize>::new();
    server
        .calls()
        .iter()
        .filter(|call| is_redriven(call))
        .for_each(|call| *sends.entry(call.body.clone()).or_default() += 1);
    let repeated = Vec::from_iter(sends.iter().filter(|(_, count)| **count > 1));
    // A batch is what is sent in 200 ms, and 50 ms of catching up.
    assert!(sends.len() == 1000 && repeated.len() <= 52 && sends.values().all(|&count| count <= 2), "{repeated:?}");
    let again = 100 + repeated.iter().filter(|(body, _)| body.ends_with(b"7")).count() as u64;
    assert_eq!(ops.tally(""), [1000 + again, 0, 1000, again, 0]);
    assert_eq!(topic.dead_letters().iter().filter(|letter| letter.get("redrives") == "1").count() as u64, again);
    assert_eq!(ops.json("dlt redrive --execute")["sent"], 0);
}

#[test]
fn a_redrive_stops_when_most_fail_again() {
    for mode in MODES {
        let (topic, server) = (Topic::new(2), Server::start(|_| reply(422)));
        topic.produce(0..1000);
        let (ops, _member) = (topic.operator(&server, mode), topic.run(&server, mode));
        ops.wait_for_letters(1000);
        ops.assert_fails("dlt redrive --wait --execute", "most fail again");
        let [_, open, redriven, again, _] = ops.tally("");
        assert!(open >= 700 && redriven == again && open + redriven == 1000, "{open} {redriven} {again}");
        ops.assert_prints("dlt redrive --force --wait --execute", &[&format!("0 succeeded, {open} failed again")]);
    }
}

#[test]
fn a_cap_ends_a_loop_and_the_first_error_and_the_position_survive_it() {
    let topic = Topic::new(1);
    topic.produce(0..1);
    let server = Server::start(|call| {
        reply(422).header("resurge-error", if is_redriven(call) { "Later" } else { "First" }).body("x".repeat(100_000))
    });
    let (ops, _member) = (topic.operator(&server, ""), topic.run(&server, ""));
    ops.wait_for_letters(1);
    for _ in 0..5 {
        ops.assert_fails(
            "dlt redrive --state open,failed-again --wait --execute",
            "Sent 1: 0 succeeded, 1 failed again",
        );
    }
    ops.assert_prints("dlt summary --state failed-again", &["1 dead letter:", "--state failed-again --limit 10"]);
    ops.assert_prints("dlt redrive --state failed-again --execute", &["redriven 5 times", "Sent 0"]);
    let letters = topic.dead_letters();
    let [first, .., last] = &letters[..] else { panic!() };
    assert_eq!(["redrives", "first-error", "error", "offset"].map(|name| last.get(name)), ["5", "First", "Later", "0"]);
    assert!(["first-failure", "idempotency-key"].iter().all(|name| last.get(name) == first.get(name)));
    assert!(last.0.headers().unwrap().iter().map(|it| it.key.len() + it.value.unwrap().len()).sum::<usize>() < 8192);
    let states = Vec::from_iter(
        ops.json("trace --key 0").as_array().unwrap().iter().map(|it| it["dead_letter"]["state"].to_string()),
    );
    assert_eq!(states.join(" ").replace('"', ""), "null redriven redriven redriven redriven redriven failed-again");
    ops.assert_fails("dlt redrive --state redriven --wait --execute", "Sent 5: 0 succeeded, 5 failed again");
}

#[test]
fn a_skip_of_a_redriven_record_spares_the_next_redrive_and_is_no_success() {
    let topic = Topic::new(1);
    topic.produce(0..1);
    let server = Server::start(|call| reply(if is_redriven(call) { 500 } else { 422 }));
    let settings = "[retry]\ninitial = '1h'\nmax = '1h'";
    let (ops, _member) = (topic.operator(&server, settings), topic.run(&server, settings));
    ops.wait_for_letters(1);
    std::thread::scope(|scope| {
        scope.spawn(|| ops.assert_prints("dlt redrive --wait --execute", &["0 succeeded", "1 saved and skipped"]));
        eventually("it has failed", || server.count() == 2);
        ops.run("skip 0@0 --save saved.jsonl --execute");
    });
    ops.assert_fails("dlt redrive --state redriven --wait=2s --execute", "1 yet to end");
    eventually("it is called, and not skipped", || server.count() == 3);
}

#[test]
fn a_wait_bounds_a_redrive_that_is_held_up_and_mistakes_are_named() {
    let (topic, server) = (Topic::new(2), Server::start(|call| ok_if(is_redriven(call), 422)));
    topic.produce(0..300);
    let (ops, _member) = (topic.operator(&server, ""), topic.run(&server, ""));
    ops.wait_for_letters(300);
    ops.run("pause --partition 0 --execute");
    ops.assert_prints("status", &["is partly paused"]);
    ops.run("pause --partition 1 --execute");
    ops.assert_prints("dlt redrive", &["under this pause wait"]);
    ops.assert_fails("dlt redrive --wait=2s --execute", "--wait has run out");
    let [_, open, redriven, ..] = ops.tally("");
    assert!(open >= 180 && open + redriven == 300, "{open} {redriven}");

    for line in ["dlt redrive 0@900", "dlt discard 7@0", "dlt redrive --cause 00000000"] {
        ops.assert_fails(line, "no dead letter has that");
    }
    let states = format!("{}-states", topic.dlt);
    for own in [&states, &format!("{}-control", topic.name)] {
        ops.assert_fails(&format!("dlt redrive --to {own}"), "name the source topic");
    }
    ops.assert_prints(&format!("pause --group {}-typo", topic.name), &["no trace of the group"]);
}

#[test]
fn a_repaired_export_is_sent_once_even_with_every_member_down() {
    let (topic, server) = (Topic::new(1), Server::start(|call| ok_if(call.body.starts_with(b"mended"), 422)));
    topic.produce_exactly(
        &["a", "b", "c"].map(|key| payload(Some(key.as_bytes()), Some(b"broken"), &[("tenant", Some(key.as_bytes()))])),
    );
    let (ops, mut member) = (topic.operator(&server, ""), topic.run(&server, ""));
    ops.wait_for_letters(3);
    member.stop();
    let selections = [
        "--key b",
        "--header tenant=c",
        "--grep broken --limit 2",
        "--since 1h",
        "--until 1h",
        "--grep BROKEN --decode tr\ta-z\tA-Z",
    ];
    assert_eq!(selections.map(|options| ops.tally(options)[0]), [1, 1, 2, 3, 0, 3]);
    ops.assert_fails("dlt list --decode no-such-program", "--decode can't be run");

    let mended = ops.run(&format!("dlt export {0}/0@0 {0}/0@2", topic.name)).replace("broken", "mended");
    std::fs::write(ops.path("bad.jsonl"), format!("{mended}{{\"value\": 1}}\n")).unwrap();
    ops.assert_fails("dlt redrive --from-file bad.jsonl --execute", "bad.jsonl:3");
    std::fs::write(ops.path("mended.jsonl"), format!("\u{feff}{mended}\n{mended}").replace('\n', "\r\n")).unwrap();
    ops.assert_prints(
        "dlt redrive --from-file mended.jsonl --execute",
        &["redrive 2 dead", "has no member", "Sent 2."],
    );
    ops.assert_prints("dlt redrive --from-file mended.jsonl --execute", &["Sent 0."]);
    assert_eq!((ops.tally(""), &ops.json("status")["parked"]), ([3, 1, 2, 0, 0], &2.into()));
    let _member = topic.run(&server, "");
    eventually("both are handled", || server.handled().len() == 2);
}

#[test]
fn another_tools_dead_letters_need_no_group_and_go_to_a_topic() {
    let (letters, source) = (Topic::new(1), Topic::new(1));
    let spring = |order: u8| {
        let (message, offset) = (format!("Listener failed; order {order} is void"), i64::from(order).to_be_bytes());
        payload(
            Some(&[order]),
            Some(b"v"),
            &[
                ("own", Some(b"1")),
                ("kafka_exception-cause-fqcn", Some(b"java.lang.IllegalStateException")),
                ("kafka_exception-message", Some(message.as_bytes())),
                ("kafka_original-topic", Some(source.name.as_bytes())),
                ("kafka_original-partition", Some(&[0; 4])),
                ("kafka_original-offset", Some(&offset)),
                ("retry_topic-attempts", Some(&[0, 0, 0, 4])),
            ],
        )
    };
    letters.produce_exactly(&[
        spring(1),
        spring(2),
        payload(None, None, &[("__connect.errors.exception.class.name", Some(b"x.Bad"))]),
    ]);
    let ops = Operator(TempDir::new().unwrap());
    std::fs::write(ops.path("resurge.toml"), format!("brokers = '{}'", letters.brokers)).unwrap();
    let dlt = format!("--dlt {}", letters.name);
    ops.assert_prints(&format!("dlt summary {dlt}"), &["3 open", "IllegalStateException: order # is void", "x.Bad"]);
    ops.assert_prints(&format!("dlt show {}/0@2 {dlt}", source.name), &["spring-retry", "attempts         3"]);
    ops.assert_fails(&format!("dlt redrive {dlt} --execute"), "--to");
    ops.assert_fails(&format!("dlt redrive {dlt} --to {}", letters.name), "name the source topic");
    for sent in [2, 0] {
        assert_eq!(ops.json(&format!("dlt redrive {dlt} --grep void --to {} --execute", source.name))["sent"], sent);
    }
    let names = |message: &rdkafka::message::OwnedMessage| {
        Vec::from_iter(message.headers().unwrap().iter().map(|it| it.key.to_owned()))
    };
    assert_eq!(Vec::from_iter(source.read(&source.name).iter().map(names)), [["own", "resurge.redriven"]; 2]);
    assert_eq!(ops.tally(&dlt), [3, 1, 2, 0, 0]);
}

#[test]
fn the_brokers_own_dead_letters_are_read() {
    let (topic, server) = (Topic::new(1), Server::start(|_| reply(422)));
    let dlq = format!("dlq.{}", topic.name);
    topic.create(&dlq, 1, &[("errors.deadletterqueue.group.enable", "true")]);
    topic.tool(
        "ConfigCommand",
        &format!("--alter --group {} --add-config errors.deadletterqueue.topic.name={dlq}", topic.name),
    );
    topic.produce(0..1);
    // With a retry topic, a slow dead letter would be accepted under a stand-in, and not rejected.
    let (ops, _member) =
        (topic.operator(&server, SHARE), topic.run(&server, &format!("{SHARE}\nretry.layout = 'none'")));
    eventually("the broker has written it", || topic.ends(&dlq) == [1]);
    ops.assert_prints(
        &format!("dlt show 0@0 --dlt {dlq}"),
        &["broker", "rejected by client", &format!("{}/0@0", topic.name)],
    );
}
