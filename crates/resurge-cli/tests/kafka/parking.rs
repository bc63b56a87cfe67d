//! Waiting in the retry topic.

use std::sync::atomic::{AtomicBool, AtomicI64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use rdkafka::Message;
use rdkafka::message::Headers as _;
use resurge::{Failure, Record, Verdict};
use resurge_core::record::{Headers, Payload};

use crate::support::*;

pub fn later(seconds: u64) -> Reply {
    reply(500).header("resurge-verdict", "later").header("retry-after", seconds)
}

/// Has the first call for each of these offsets wait, and succeeds otherwise.
pub fn waits_once(offsets: &[i64], seconds: u64) -> Server {
    let unseen = Mutex::new(offsets.to_vec());
    Server::start(move |call| match unseen.lock().unwrap().extract_if(.., |offset| *offset == call.offset).next() {
        Some(_) => later(seconds),
        None => reply(200),
    })
}

#[test]
fn a_parked_key_ends_in_order_through_a_restart_with_exact_copies_and_no_other_key_waits() {
    let (topic, mut odd) = (Topic::new(1), Headers::default());
    odd.push(b"twin", None);
    odd.push(b"twin", Some(b""));
    odd.push(b"\xff", Some(b"\0"));
    odd.push(b"resurge.entry", Some(b"1\tdone\t0\t0\t1"));
    let record = |key: &[u8], value: Option<&[u8]>| Payload::new(Some(key), value, &odd);
    let payloads = [record(b"K", Some(b"v1")), record(b"K", Some(b"")), record(b"L", Some(b"v1")), record(b"K", None)];
    topic.produce_exactly(&payloads);
    let (calls, has_waited) = (Log::new(), Arc::new(AtomicBool::new(false)));
    let start = || {
        let (add, has_waited) = (calls.adder(), has_waited.clone());
        Running::start(consumer(&topic).concurrency(1).topic(&topic.name, move |record: Record| {
            add((record.offset(), record.delivery().record.clone(), record.idempotency_key(), Instant::now()));
            let wait = Failure::new("NotYet", "").verdict(Verdict::Later).after(millis(6000));
            std::future::ready(if record.offset() > 0 || has_waited.swap(true, Relaxed) { Ok(()) } else { Err(wait) })
        }))
    };
    let first = start();
    eventually("the key is parked", || topic.parked() == 3 && topic.committed() == [4]);
    first.stop();
    let second = start();
    topic.assert_no_loss(0, || calls.all().iter().map(|call| (0, call.0)).collect());
    second.stop();

    let calls = calls.all();
    assert_eq!(calls.iter().map(|call| call.0).collect::<Vec<_>>(), [0, 2, 0, 1, 3]);
    assert!(calls.iter().all(|(offset, record, ..)| record.payload == payloads[*offset as usize]));
    assert_eq!((&calls[0].1, &calls[0].2), (&calls[2].1, &calls[2].2));
    assert!(calls[2].3 - calls[0].3 >= millis(6000));
}

#[test]
fn a_parked_record_whose_partition_moves_and_moves_back_is_never_early_and_is_handled_once_due() {
    let topic = Topic::new(1);
    topic.produce(["a", "b"]);
    let unseen = Mutex::new(vec![20, 6]);
    let server = Server::start(move |_| unseen.lock().unwrap().pop().map_or(reply(200), later));
    let settings = format!("concurrency = 1\n{KIP_848}");
    let mut owner = topic.run(&server, &settings);
    eventually("both are parked", || topic.parked() == 2);
    for pause_ms in [0, 0, 7000, 0] {
        owner.stop();
        sleep_ms(pause_ms);
        owner = topic.run(&server, &settings);
        owner.wait_for_log("assigned partitions");
    }
    topic.assert_no_loss(0, || server.handled());
    for (offset, wait) in [(0, 6000), (1, 20_000)] {
        let [first, second] = &server.calls_for(offset)[..] else { panic!("{:?}", server.attempts_for(offset)) };
        assert!(second.at - first.at >= millis(wait));
    }
}

#[test]
fn one_key_is_parked_for_a_minute_with_100_000_records_behind_it_through_a_kill() {
    const BEHIND: i64 = 100_000;
    let topic = Topic::new(1);
    let (next, others) = (Arc::new(AtomicI64::new(-1)), Arc::new(AtomicUsize::new(0)));
    let (times, counters) = (Log::new(), (next.clone(), others.clone()));
    let add_time = times.adder();
    let server = Server::with(None, false, move |call| {
        let (next, others) = &counters;
        if call.header("resurge-key") != Some("hot") {
            others.fetch_add(1, Relaxed);
            return reply(200);
        }
        if call.offset == 0 {
            add_time(call.at);
        }
        // It counts up only while the key's records come in order, each once.
        let number: i64 = str::from_utf8(&call.body).unwrap().parse().unwrap();
        let expected = next.load(Relaxed);
        next.store(if number == expected.max(0) { expected + 1 } else { i64::MIN }, Relaxed);
        if expected == -1 { later(60) } else { reply(200) }
    });
    let hot =
        |numbers: std::ops::Range<i64>| numbers.map(|number| (0, "hot".to_owned(), number.to_string().into_bytes()));
    let others_go_on = || {
        let before = others.load(Relaxed);
        topic.produce(0..100);
        eventually("other keys are handled", || others.load(Relaxed) >= before + 100);
        topic.wait_for_lag_0();
        assert_eq!(next.load(Relaxed), 0, "the key's wait is over");
    };
    topic.produce_with(&[], hot(0..BEHIND / 2));
    let killed = topic.run(&server, SHORT_SESSION);
    others_go_on();
    topic.produce_with(&[], hot(BEHIND / 2..BEHIND + 1));
    drop(killed);
    let _member = topic.run(&server, SHORT_SESSION);
    others_go_on();
    assert_eq!(i64::from(topic.parked()), BEHIND + 1);

    sleep_ms((times.all()[0] + millis(60_000)).saturating_duration_since(Instant::now()).as_millis() as u64);
    for step in (1..=BEHIND + 1).step_by(10_000) {
        eventually("the key goes on in order", || next.load(Relaxed) >= step);
    }
    topic.wait_until_nothing_waits();
    assert!(next.load(Relaxed) == BEHIND + 1 && times.all()[1] - times.all()[0] >= millis(60_000));
    eventually("the journal is trimmed", || topic.journal_size() < 10);
}

#[test]
fn added_headers_stay_small_through_200_failures_and_five_more_rounds_and_keep_the_first_error() {
    let topic = Topic::new(1);
    topic.produce(["key"]);
    let server = Server::start(|call| {
        reply(500).header("resurge-error", format!("Error{}", call.attempt)).body("x".repeat(100_000))
    });
    let settings = "[retry]\nattempts = 200\ninitial = '2ms'\nmax = '2ms'\npark_after = '0s'";
    let mut member = topic.run(&server, settings);
    eventually("it has failed often", || server.count() > 50);
    member.stop();
    let _member = topic.run(&server, settings);
    for round in 0..6 {
        let letter = topic.assert_no_loss(round, Vec::new).pop().unwrap();
        let facts = ["offset", "attempts", "first-error", "error"].map(|name| letter.get(name));
        assert_eq!(facts, [&round.to_string(), "200", "Error1", "Error200"]);
        let mut headers = Headers::default();
        letter.0.headers().unwrap().iter().for_each(|header| headers.push(header.key.as_bytes(), header.value));
        assert!(headers.size() < 8192 && headers.iter().count() == 14);
        if round < 5 {
            topic.produce_exactly(&[Payload::new(letter.0.key(), letter.0.payload(), &headers)]);
        }
    }
    let entries = topic.read(&topic.retry);
    assert!(entries.iter().all(|entry| entry.headers().unwrap().iter().last().unwrap().value.unwrap().len() < 8192));
}

#[test]
fn control_headers_on_a_source_record_move_no_due_time_and_no_count() {
    let (topic, mut headers) = (Topic::new(1), Headers::default());
    let in_2099 = "4070908800000000";
    let entry = format!("1\tparked\t0\t0\t-\t1\t0\t0\t0\t9223372036854775808\t0\t0\t0\t0\tdue\t{in_2099}");
    headers.push(b"retry_topic-attempts", Some(&(-1_i32).to_be_bytes()));
    headers.push(b"retry_topic-backoff-timestamp", Some(&4_070_908_800_000_i64.to_be_bytes()));
    headers.push(b"resurge.attempts", Some(b"junk"));
    headers.push(b"resurge.entry", Some(entry.as_bytes()));
    topic.produce_exactly(&[Payload::new(None, None, &headers)]);
    let (server, settings) =
        (Server::start(|_| reply(500)), "[retry]\nattempts = 3\ninitial = '1s'\npark_after = '0s'");
    let mut member = topic.run(&server, settings);
    eventually("it is parked", || topic.parked() == 1 || server.count() == 3);
    member.stop();
    let _member = topic.run(&server, settings);
    assert_eq!(summaries(&topic.assert_no_loss(0, Vec::new)), ["0 exhausted 3"]);
    assert_eq!(server.attempts_for(0), [1, 2, 3]);
}

#[test]
fn a_parked_record_outlives_its_topic_and_is_not_taken_for_the_new_ones_record_at_its_offset() {
    let topic = Topic::new(1);
    topic.produce_with(&[], [(0, "key".to_owned(), b"old".to_vec())]);
    let server = waits_once(&[0], 6);
    let mut member = topic.run(&server, "");
    eventually("it is parked", || topic.parked() == 1);
    member.stop();
    topic.delete(&topic.name);
    topic.create(&topic.name, 1, &[]);
    topic.produce_with(&[], [(0, "key".to_owned(), b"new".to_vec())]);
    let _member = topic.run(&server, "");
    eventually("both are handled", || server.handled().len() == 2);
    topic.assert_no_loss(0, || server.handled());
    let calls = server.calls();
    assert_eq!(calls.iter().map(|call| &call.body[..]).collect::<Vec<_>>(), [b"old", b"old", b"new"]);
    let keys: Vec<_> = calls.iter().map(|call| call.header("idempotency-key")).collect();
    assert!(keys[0] == keys[1] && keys[1] != keys[2]);
}

#[test]
fn a_record_too_large_for_the_retry_topic_waits_in_memory_and_others_are_parked() {
    let topic = Topic::new(1);
    topic.create(&topic.retry, 1, &[("retention.ms", "-1"), ("max.message.bytes", "10000")]);
    topic.produce_with(&[], [(0, "a".to_owned(), noise(50_000)), (0, "b".to_owned(), noise(10))]);
    let server = waits_once(&[0, 1], 6);
    let member = topic.run(&server, "");
    member.wait_for_log("too large for the retry topic");
    eventually("the small one is parked", || topic.parked() == 1);
    assert_eq!(topic.committed(), [0]);
    topic.assert_no_loss(0, || server.handled());
    assert_eq!(server.count(), 4);
}
