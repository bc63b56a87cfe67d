//! What becomes of each record.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use rdkafka::Message;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use resurge::{GroupType, Record};

use super::*;

#[test]
fn a_record_that_hangs_is_dead_lettered_and_the_others_are_handled_once() {
    for (layout, counts) in LAYOUTS.into_iter().zip([[1, 1, 1], [1, 2, 3]]) {
        let topic = Topic::new(1);
        topic.produce_batch(3);
        let server = Server::start(|call| if call.offset == 0 { reply(200).never() } else { reply(200) });
        // With a retry topic, a call may outlast the lock.
        let timeout = if counts == [1, 1, 1] { "timeout = '1500ms'" } else { "" };
        let settings = format!("{SHARE}\n{SHORT_LOCK}\ndelivery_limit = 3\n[retry]\n{layout}\nattempts = 3\n{QUICK}");
        let _member = topic.run_with(&settings, &format!("url = '{}'\n{timeout}", server.url));
        let letters = topic.assert_share_drained(|| server.handled());
        assert_eq!(
            (summaries(&letters), letters[0].get("error")),
            (vec!["0 exhausted 3".to_owned()], "Timeout".to_owned())
        );
        assert_eq!(successes(&server), [(1, 1), (2, 1)].into());
        assert_eq!((server.attempts_for(0), delivery_counts(&server.calls_for(0))), (vec![1, 2, 3], counts.to_vec()));
    }
}

#[test]
fn the_ladder_outlasts_the_lock_and_a_restart_and_uses_one_delivery() {
    let topic = Topic::new(1);
    topic.produce(0..5);
    let server = Server::start(|call| match (call.offset, call.attempt) {
        (0, 1) => reply(408),
        (1, 1 | 2) => reply(500).header("retry-after", 3),
        (2, _) => reply(422).header("resurge-error", "NoSuchOrder"),
        (3, _) => reply(500),
        _ => reply(200),
    });
    let settings = format!("{SHORT_LOCK}\n[retry]\nattempts = 8\ninitial = '10ms'\npark_after = '1s'");
    let mut member = topic.share(&server, &settings);
    eventually("it has failed twice", || {
        server.calls_for(1).iter().filter(|call| call.answered.is_some()).count() == 2
    });
    member.stop();
    let _member = topic.share(&server, &settings);

    let letters = topic.assert_share_drained(|| server.handled());
    assert_eq!(summaries(&letters), ["2 invalid 1", "3 exhausted 8"]);
    assert_eq!((letters[0].get("error"), letters[1].0.payload()), ("NoSuchOrder".to_owned(), Some(&b"3"[..])));
    assert_eq!(successes(&server), [(0, 1), (1, 1), (4, 1)].into());
    let calls = server.calls_for(1);
    assert!(calls.windows(2).all(|pair| pair[1].at >= pair[0].at + millis(3000)), "a retry was early");
    assert!(calls.iter().all(|call| call.header("idempotency-key") == calls[0].header("idempotency-key")));
    assert!(delivery_counts(&server.calls()).iter().all(|&count| count == 1));
}

#[test]
fn one_record_in_a_batch_kills_the_process_and_only_it_is_dead_lettered() {
    let topic = Topic::new(1);
    topic.produce_batch(500);
    let pid = Arc::new(AtomicU32::new(0));
    let victim = pid.clone();
    let server = Server::start(move |call| match call.offset {
        250 => {
            testbed::process::signal(victim.load(Ordering::Relaxed), "KILL");
            reply(500).never()
        }
        _ => reply(200).after(20),
    });
    let settings = format!(
        "concurrency = 16\n[retry]\n{QUICK}\n[kafka]\n'session.timeout.ms' = 2000\n'heartbeat.interval.ms' = 100"
    );
    for deaths in 0.. {
        let mut member = topic.share(&server, &settings);
        pid.store(member.pid(), Ordering::Relaxed);
        eventually("it dies or finds the killer", || member.has_ended() || member.log().contains("dead-lettered"));
        if !member.has_ended() {
            let letters = topic.assert_share_drained(|| server.handled());
            assert!(letters.iter().all(|letter| ["offset", "reason"].map(|name| letter.get(name)) == ["250", "crash"]));
            return assert_eq!(successes(&server).len(), 499);
        }
        assert!(deaths < 15, "the killer isn't found");
    }
}

#[test]
fn an_outage_of_many_locks_archives_and_dead_letters_nothing() {
    let run = |layout| {
        let (topic, is_down) = (Topic::new(1), Arc::new(AtomicBool::new(true)));
        topic.produce_batch(500);
        let down = is_down.clone();
        let server = Server::start(move |_| ok_if(!down.load(Ordering::Relaxed), 500));
        let member =
            topic.share(&server, &format!("[share]\nlock = '2s'\n[retry]\n{layout}\n[outage]\nprobe = '100ms'"));
        member.wait_for_log("outage: many keys fail");
        sleep_ms(2000);
        topic.produce_batch(100);
        sleep_ms(12_000);
        assert!(member.share_status("problem").to_string().contains("in an outage"));
        assert!(server.calls().iter().all(|call| call.offset < 500), "it has gone on fetching");
        is_down.store(false, Ordering::Relaxed);
        assert!(topic.assert_share_drained(|| server.handled()).is_empty());
    };
    std::thread::scope(|scope| LAYOUTS.into_iter().for_each(|layout| _ = scope.spawn(move || run(layout))));
}

#[test]
fn no_record_is_rejected_before_its_dead_letter_is_confirmed() {
    let run = |layout| {
        let topic = Topic::new(1);
        topic.create(&topic.dlt, 1, &[("max.message.bytes", "100")]);
        topic.produce_batch(500);
        let server = Server::start(|call| ok_if(call.offset != 250, 500));
        let member = topic.share(&server, &format!("[share]\nlock = '3s'\n[retry]\n{layout}\nattempts = 5\n{QUICK}"));
        member.wait_for_log("a write failed");
        sleep_ms(4000);
        assert_eq!(member.share_status("acknowledged/reject"), 0);
        assert!(member.get("/status").contains(&format!("writing to {} fails", topic.dlt)));
        topic.tool("ConfigCommand", &format!("--alter --topic {} --add-config max.message.bytes=1000000", topic.dlt));
        assert_eq!(summaries(&topic.assert_share_drained(|| server.handled())), ["250 exhausted 5"]);
    };
    std::thread::scope(|scope| LAYOUTS.into_iter().for_each(|layout| _ = scope.spawn(move || run(layout))));
}

#[test]
fn no_lock_expires_behind_slow_calls_and_none_of_them_is_repeated() {
    let topic = Topic::new(1);
    let server = Server::start(|call| reply(200).after(if call.offset == 1 { 8000 } else { 200 }));
    let members = [(); 2].map(|()| topic.share(&server, "concurrency = 2\n[share]\nlock = '3s'"));
    eventually("both have joined", || members.iter().all(|member| member.owned() == 6));
    topic.produce_batch(200);
    assert!(topic.assert_share_drained(|| server.handled()).is_empty());
    assert_eq!(delivery_counts(&server.calls()), [1; 200]);
    assert!(members.iter().all(|member| member.share_status("redelivered") == 0));
    assert!(members.iter().all(|member| member.status()["handled"].as_u64() > Some(20)), "one did all the work");
}

#[test]
fn a_new_group_gets_the_backlog_and_no_aborted_record_unless_it_says_otherwise() {
    let topic = Topic::new(1);
    topic.produce(["backlog"]);
    let producer: BaseProducer = topic.client().set("transactional.id", &topic.name).create().unwrap();
    producer.init_transactions(PATIENCE).and_then(|()| producer.begin_transaction()).unwrap();
    producer.send(BaseRecord::to(&topic.name).key("aborted").payload("")).unwrap();
    producer.flush(PATIENCE).and_then(|()| producer.abort_transaction(PATIENCE)).unwrap();
    topic.produce(["later"]);

    let start = |group: &str, start| {
        let keys = Log::new();
        let add = keys.adder();
        let consumer = resurge::Consumer::new(&topic.brokers, format!("{}-{group}", topic.name));
        let consumer = consumer.group_type(GroupType::Share).ordering(resurge::Ordering::None).start(start);
        let handle = move |record: Record| {
            add((String::from_utf8(record.key().unwrap().to_vec()).unwrap(), record.delivery_count()));
            async { anyhow::Ok(()) }
        };
        (Running::start(consumer.topic(&topic.name, handle)), keys)
    };
    let ((early, all), (late, new)) = (start("early", resurge::Start::Earliest), start("late", resurge::Start::Latest));
    eventually("the backlog is handled", || all.all().len() == 2);
    assert!(["backlog", "later"].iter().all(|key| all.all().contains(&(key.to_string(), Some(1)))));
    eventually("a new record is handled", || {
        topic.produce(["new"]);
        !new.all().is_empty()
    });
    assert!(new.all().iter().all(|(key, _)| key == "new") && all.all().iter().all(|(key, _)| key != "aborted"));
    [early, late].into_iter().for_each(Running::stop);
}

/// The polls of a dead process wait on at the broker, and each may take what the one before it has lost.
#[test]
fn one_death_leaves_a_delivery_at_the_lowest_limit() {
    let topic = Topic::new(1);
    let pid = Arc::new(AtomicU32::new(0));
    let victim = pid.clone();
    let server = Server::start(move |call| match victim.load(Ordering::Relaxed) {
        pid if pid == 0 || call.offset == 0 => reply(200),
        pid => {
            testbed::process::signal(pid, "KILL");
            reply(500).never()
        }
    });
    let settings = "[share]\ndelivery_limit = 2\n[kafka]\n'session.timeout.ms' = 2000\n'heartbeat.interval.ms' = 100";
    let mut member = topic.share(&server, settings);
    pid.store(member.pid(), Ordering::Relaxed);
    topic.produce(0..1);
    eventually("it has joined", || server.handled().len() == 1);
    // Time for any other poller to join as well.
    std::thread::sleep(millis(2000));
    topic.produce(1..2);
    eventually("it dies", || member.has_ended());
    pid.store(0, Ordering::Relaxed);
    let _member = topic.share(&server, settings);
    assert!(topic.assert_share_drained(|| server.handled()).is_empty());
    assert_eq!(delivery_counts(&server.calls_for(1)), [1, 2]);
}

#[test]
fn restarts_use_no_delivery_while_the_retry_topic_takes_no_writes() {
    let topic = Topic::new(1);
    topic.create_retry_topic(1, &[]);
    topic.produce(0..1);
    let server = Server::start(|call| ok_if(call.attempt > 1, 500));
    // Every write takes a millisecond or more to arrive, and so is too old.
    let allow_age = |age: u64| {
        topic.tool(
            "ConfigCommand",
            &format!("--alter --topic {} --add-config message.timestamp.before.max.ms={age}", topic.retry),
        )
    };
    allow_age(0);
    let settings = format!("[retry]\n{QUICK}");
    let mut member = topic.share(&server, &settings);
    let problem = || member.share_status("problem").as_str().unwrap_or_default().to_owned();
    eventually("it says why it takes nothing", || problem().contains("to its retry topic fails"));
    member.stop();
    allow_age(3_600_000);
    let _member = topic.share(&server, &settings);
    assert!(topic.assert_share_drained(|| server.handled()).is_empty());
    assert_eq!(delivery_counts(&server.calls()), [1, 1]);
}

#[test]
fn a_slow_call_ends_its_record_though_its_stand_in_is_too_large() {
    let topic = Topic::new(1);
    let server = Server::start(|call| reply(200).after(if call.offset == 1 { 1500 } else { 0 }));
    let member = topic.share(&server, "");
    topic.produce(0..1);
    eventually("it has started", || server.handled().len() == 1);
    topic.tool("ConfigCommand", &format!("--alter --topic {} --add-config max.message.bytes=2000", topic.retry));
    let noise = String::from_iter(std::iter::repeat_with(fastrand::alphanumeric).take(20_000));
    topic.produce_with(&[], [(0, noise, Vec::new())]);
    member.wait_for_log("a write failed");
    topic.produce(2..3);
    assert!(topic.assert_share_drained(|| server.handled()).is_empty());
    assert_eq!(delivery_counts(&server.calls()), [1, 1, 1]);
}

#[test]
fn a_dead_letter_names_the_last_call_where_only_deliveries_ran_out() {
    let topic = Topic::new(1);
    topic.produce(0..1);
    let server = Server::start(|_| reply(503));
    let _member = topic.share(&server, &format!("[share]\ndelivery_limit = 3\n[retry]\nlayout = 'none'\n{QUICK}"));
    assert_eq!(summaries(&topic.assert_share_drained(|| server.handled())), ["0 exhausted 3"]);
    assert_eq!(server.attempts_for(0), [1, 2, 3]);
}
