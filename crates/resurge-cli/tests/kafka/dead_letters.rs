//! Dead letters, and the topics that they go to.

use std::time::{SystemTime, UNIX_EPOCH};

use rdkafka::Message;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use resurge_core::record::{Headers, Payload};

use crate::support::*;

fn epoch_millis() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as i64
}

#[test]
fn a_dead_letter_says_in_plain_text_what_happened() {
    let (topic, start) = (Topic::new(3), epoch_millis());
    topic.produce_with(&[], [(2, "key".to_owned(), b"value".to_vec())]);
    let server = Server::start(|call| match call.attempt {
        1 => reply(500).header("resurge-error", "FirstError"),
        _ => reply(422).header("resurge-error", "LastError").body(format!("line one\n\x1b[2J{}", "x".repeat(100_000))),
    });
    let _member = topic.run(&server, &format!("[retry]\n{QUICK}"));
    let letter = topic.assert_no_loss(0, Vec::new).remove(0);
    let call = &server.calls()[0];
    let expected = [
        ("version", "1"),
        ("topic", &topic.name),
        ("partition", "2"),
        ("offset", "0"),
        ("timestamp", call.header("resurge-timestamp").unwrap()),
        ("group", &topic.name),
        ("idempotency-key", call.header("idempotency-key").unwrap()),
        ("attempts", "2"),
        ("reason", "invalid"),
        ("error", "LastError"),
        ("first-error", "FirstError"),
        ("redrives", "0"),
    ];
    expected.iter().for_each(|(name, value)| assert_eq!(letter.get(name), *value, "{name}"));
    assert!((start..epoch_millis()).contains(&letter.get("first-failure").parse().unwrap()));
    assert!(letter.get("message").starts_with("line one  [2Jxxx") && letter.get("message").len() < 2100);
    assert_eq!((letter.0.key(), letter.0.payload()), (Some(&b"key"[..]), Some(&b"value"[..])));
    assert_eq!((topic.partitions(&topic.dlt), topic.config(&topic.dlt, "retention.ms")), (3, "-1".to_owned()));
}

#[test]
fn control_headers_on_a_source_record_change_nothing_and_do_not_pile_up() {
    let (topic, mut headers) = (Topic::new(1), Headers::default());
    headers.push(b"resurge.attempts", Some(b"-1"));
    headers.push(b"resurge.offset", Some(b"junk"));
    topic.produce_exactly(&[Payload::new(None, None, &headers)]);
    let server = Server::start(|_| reply(500));
    let _member = topic.run(&server, &format!("[retry]\nattempts = 3\n{QUICK}"));
    assert_eq!(summaries(&topic.assert_no_loss(0, Vec::new)), ["0 exhausted 3"]);
}

/// Offset 0 is invalid and its dead letter can't be written, until `mend`. Offset 1 has the same key.
#[track_caller]
fn assert_held_until_writable(topic: &Topic, server: &Server, member: &Member, error: &str, mend: impl FnOnce()) {
    topic.produce(["bad", "bad", "good", "good"]);
    eventually(&format!("status names {error}"), || member.get("/status").contains(error));
    eventually("other keys have gone on", || topic.progress().is_some_and(|map| map.end == 4 && map.holes.len() == 2));
    eventually("the write has been sent again", || member.status()["write_failures"].as_u64() > Some(2));
    assert_eq!((topic.committed(), server.count()), (vec![0], 3));
    mend();
    assert_eq!(summaries(&topic.assert_no_loss(0, || server.handled())), ["0 invalid 1"]);
    assert_eq!(server.count(), 4);
}

fn first_is_invalid() -> Server {
    Server::start(|call| ok_if(call.offset > 0, 422))
}

#[test]
fn a_deleted_dead_letter_topic_holds_only_that_key_until_it_is_back() {
    let (topic, server) = (Topic::new(1), first_is_invalid());
    topic.create(&topic.dlt, 1, &[]);
    topic.create_retry_topic(1, &[]);
    let member = topic.run(&server, "create_topics = false");
    member.wait_for_log("assigned");
    topic.delete(&topic.dlt);
    assert_held_until_writable(&topic, &server, &member, "Unknown topic", || topic.create(&topic.dlt, 1, &[]));
}

#[test]
fn a_deleted_dead_letter_topic_is_created_again_with_its_settings() {
    let (topic, server) = (Topic::new(1), Server::start(|_| reply(422)));
    topic.produce(["before"]);
    let _member = topic.run(&server, "");
    topic.wait_for_lag_0();
    topic.delete(&topic.dlt);
    topic.produce(["after"]);
    assert_eq!(summaries(&topic.assert_no_loss(1, Vec::new)), ["1 invalid 1"]);
    assert_eq!((server.count(), topic.config(&topic.dlt, "retention.ms")), (2, "-1".to_owned()));
}

#[test]
fn a_denied_dead_letter_topic_holds_only_that_key_until_it_is_allowed() {
    let (topic, server) = (Topic::new(1), first_is_invalid());
    topic.create(&topic.dlt, 1, &[]);
    let allow = |what: String| drop(topic.tool("AclCommand", &format!("--add --allow-principal User:guest {what}")));
    allow(format!("--operation Read --resource-pattern-type prefixed --topic {0} --group {0}", topic.name));
    topic.create_retry_topic(1, &[]);
    allow(format!("--operation Write --topic {}", topic.retry));
    let member = crate::security::run_as(&topic, "guest", testbed::PASSWORD, &format!("url = '{}'", server.url));
    let mend = || allow(format!("--operation Write --topic {}", topic.dlt));
    assert_held_until_writable(&topic, &server, &member, "uthorization failed", mend);
}

#[test]
fn a_dead_letter_topic_with_too_few_replicas_holds_only_that_key_until_they_are_back() {
    let brokers = OwnCluster::start(3, false);
    let (topic, server) = (Topic::on(&brokers.cluster, 1, &[]), first_is_invalid());
    topic.create(&topic.dlt, 1, &[("min.insync.replicas", "3")]);
    let member = topic.run(&server, "");
    eventually("the start is committed", || topic.committed() == [0]);
    brokers.cluster.end(2, "TERM");
    assert_held_until_writable(&topic, &server, &member, "Not enough in-sync replicas", || {
        brokers.cluster.restart(2).unwrap()
    });
}

#[test]
fn records_at_the_size_limit_or_compressed_under_it_are_stored_whole() {
    let topic = Topic::new(1);
    let limit: usize = topic.config(&topic.name, "max.message.bytes").parse().unwrap();
    // A batch of one record has 73 bytes of its own here, the key included.
    let values = [noise(limit - 50 - 73), noise(100_000).repeat(50)];
    topic.produce_with(&[], [(0, "a".to_owned(), values[0].clone())]);
    topic.produce_with(&[("compression.type", "zstd")], [(0, "b".to_owned(), values[1].clone())]);
    assert_eq!(topic.ends(&topic.name), [2]);
    let server = Server::start(|_| reply(422));
    let _member = topic.run(&server, "");
    let letters = topic.assert_no_loss(0, Vec::new);
    assert!(letters.iter().map(|letter| letter.0.payload().unwrap()).eq(values.iter().map(Vec::as_slice)));
}

#[test]
fn a_record_too_large_for_its_dead_letter_topic_is_held_with_the_reason() {
    let (topic, server) = (Topic::new(1), Server::start(|_| reply(422)));
    topic.create(&topic.dlt, 1, &[("max.message.bytes", "10000")]);
    topic.produce_with(
        &[],
        (0..200).map(|number| (0, number.to_string(), noise(if number == 0 { 50_000 } else { 1000 + number }))),
    );
    let member = topic.run(&server, "");
    member.wait_for_log("raise its max.message.bytes");
    eventually("the others are dead-lettered", || member.status()["dead_letters"]["invalid"] == 199);
    eventually("status names the reason", || member.get("/status").contains("Message size too large"));
    sleep_ms(2000);
    assert!(member.status()["write_failures"].as_u64() < Some(30), "a hot loop");
    assert_eq!((topic.committed(), server.count()), (vec![0], 200));
    topic.tool("ConfigCommand", &format!("--alter --topic {} --add-config max.message.bytes=100000", topic.dlt));
    assert_eq!(topic.assert_no_loss(0, Vec::new).len(), 200);
}

#[test]
fn an_old_records_dead_letter_survives_the_retention_check() {
    let topic = Topic::with(1, &[("retention.ms", "-1")]);
    let month_ago = epoch_millis() - 30 * 86_400_000;
    // A twin with the same retention shows that the check has run, and what it does to an old timestamp.
    let twin = format!("{}-twin", topic.name);
    let producer: BaseProducer = topic.client().create().unwrap();
    let send_old = |name: &str| {
        producer.send(BaseRecord::<(), _>::to(name).payload("old").timestamp(month_ago)).unwrap();
        producer.flush(PATIENCE).unwrap();
    };
    send_old(&topic.name);
    let server = Server::start(|_| reply(422));
    let _member = topic.run(&server, "[dead_letter]\nretention = '1h'");
    topic.wait_for_lag_0();
    assert_eq!(topic.config(&topic.dlt, "retention.ms"), "3600000");
    topic.create(&twin, 1, &[("retention.ms", "3600000")]);
    send_old(&twin);
    eventually("retention has emptied the twin", || topic.read(&twin).is_empty());
    assert_eq!(topic.assert_no_loss(0, Vec::new)[0].get("timestamp"), month_ago.to_string());
}

#[test]
fn start_up_refuses_topics_that_are_missing_or_would_lose_dead_letters() {
    let (topic, server) = (Topic::new(1), Server::start(|_| reply(200)));
    let refusal = |settings| {
        let mut member = topic.run(&server, settings);
        assert_eq!(member.exit_code(), 1);
        member.log()
    };
    assert!(
        refusal("create_topics = false")
            .contains("does not exist, and create_topics is false; create it with 1 partitions")
    );
    topic.create(&topic.dlt, 1, &[("cleanup.policy", "compact")]);
    assert!(refusal("").contains("is compacted"));
    topic.delete(&topic.name);
    assert!(refusal("").contains(&format!("the topic {} does not exist", topic.name)));
    assert_eq!(topic.partitions(&topic.name), 0);
}
