//! The library's public API.

use anyhow::Context;
use rdkafka::Message;
use resurge::{Error, GiveUp, Handler, Json, OrVerdict, Ordering, Output, Policy, Record, Rule, Verdict};
use resurge_core::record::{Headers, Payload};

use crate::support::*;

#[derive(Debug, thiserror::Error)]
enum Bank {
    #[error("busy")]
    Busy,
    #[error("slow")]
    Slow,
    #[error("no such account")]
    NoAccount,
    #[error("fraud")]
    Fraud,
}

#[test]
fn one_attempt_counter_serves_every_mix_of_errors_and_hooks_tell_of_each_step() {
    let topic = Topic::new(1);
    topic.produce(0..4);
    let handle = async |record: Record| -> anyhow::Result<()> {
        match (record.offset(), record.attempt()) {
            (0, 1 | 2) | (3, 1) => Err(std::io::Error::from(std::io::ErrorKind::ConnectionReset).into()),
            (0, _) => Err(Bank::NoAccount).context("charging").context("handling"),
            (1, attempt) => Err(if attempt % 2 == 0 { Bank::Busy } else { Bank::Slow }.into()),
            (2, _) => Err(Bank::Fraud.into()),
            _ => Ok(()),
        }
    };
    let fraud = Rule::default().attempts(2).dead_letter_topic("{topic}-fraud");
    let policy = Policy::default()
        .on(|error: &Bank| matches!(error, Bank::NoAccount).then_some(Verdict::Invalid))
        .rule(|error: &Bank| matches!(error, Bank::Fraud), fraud);
    let events = Log::new();
    let (retry, letter, recovery) = (events.adder(), events.adder(), events.adder());
    let running = Running::start(
        consumer(&topic)
            .policy(policy)
            .topic(&topic.name, handle)
            .on_retry(move |it| {
                retry((it.incident.delivery.record.offset, format!("{} {}", it.verdict, it.wait.is_zero())))
            })
            .on_dead_letter(move |it| letter((it.incident.delivery.record.offset, it.reason.to_string())))
            .on_recovery(move |it| recovery((it.delivery.record.offset, format!("recovered {}", it.delivery.attempt))))
            .on_recovery(|_| panic!("a hook's panic is its own affair")),
    );
    let letters = topic.assert_no_loss(0, || vec![(0, 2), (0, 3)]);
    running.stop();
    assert_eq!(summaries(&letters), ["0 invalid 3", "1 exhausted 4"]);
    assert_eq!(
        ["first-error", "message"].map(|name| letters[0].get(name)),
        ["std::io::Error", "handling: charging: no such account"]
    );
    assert_eq!(summaries(&[Letter(topic.read(&format!("{}-fraud", topic.name)).remove(0))]), ["2 exhausted 2"]);
    let of =
        |offset| events.all().into_iter().filter(|event| event.0 == offset).map(|event| event.1).collect::<Vec<_>>();
    assert_eq!(of(0), ["transient true", "transient true", "invalid"]);
    assert_eq!(of(1), ["retry false", "retry false", "retry false", "exhausted"]);
    assert_eq!(of(3), ["transient true", "recovered 2"]);
}

#[test]
fn null_empty_and_present_stay_apart_for_the_handler_and_in_the_copy() {
    let topic = Topic::new(1);
    let forms = [None, Some(&b""[..]), Some(&b"\0\xff"[..])];
    let mut payloads = Vec::new();
    for (key, value, header) in (0..27).map(|number| (forms[number % 3], forms[number / 3 % 3], forms[number / 9])) {
        let mut headers = Headers::default();
        for (name, value) in
            [(&b"twin"[..], header), (b"\xff\0name", header), (b"", header), (b"twin", Some(b"second"))]
        {
            headers.push(name, value);
        }
        payloads.push(Payload::new(key, value, &headers));
    }
    topic.produce_exactly(&payloads);

    let seen = Log::new();
    let reader = |verdict: Verdict| {
        let add = seen.adder();
        move |record: Record| {
            let mut own = Headers::default();
            record.headers().filter(|it| !it.name.starts_with(b"resurge.")).for_each(|it| own.push(it.name, it.value));
            add(Payload::new(record.key(), record.bytes(), &own));
            async move { Err::<(), _>("no").or_verdict(verdict) }
        }
    };
    let source =
        Running::start(consumer(&topic).ordering(Ordering::Partition).topic(&topic.name, reader(Verdict::Invalid)));
    topic.wait_for_lag_0();
    source.stop();
    let copies = Running::start(consumer(&topic).ordering(Ordering::Partition).topic(&topic.dlt, reader(Verdict::Ok)));
    eventually("the copies are read", || copies.status().handled == 27);
    copies.stop();
    assert!(seen.all() == [payloads.clone(), payloads].concat());
}

#[test]
fn each_topic_has_its_own_decoder_and_kind_of_handler() {
    #[derive(serde::Deserialize)]
    struct Payment {
        cents: u64,
    }
    let topics = [(); 3].map(|()| Topic::new(1));
    let values = [Some(r#"{"cents": 5}"#), Some(r#"{"cents": 0}"#), Some("7"), None];
    let payloads = values.map(|value| Payload::new(None, value.map(str::as_bytes), &Headers::default()));
    topics.iter().for_each(|topic| topic.produce_exactly(&payloads));
    let out = format!("{}-out", topics[0].name);
    topics[0].create(&out, 1, &[]);

    let target = out.clone();
    let typed = move |record: Record<Json<Payment>>| {
        let target = target.clone();
        async move { Output::to(target).json(&(100 / record.value.cents)) }
    };
    let blocking = Handler::blocking(|record: Record<Option<Json<Payment>>>| {
        sleep_ms(10);
        record.value.inspect(|payment| assert!(payment.cents > 0, "a blocking panic"));
        anyhow::Ok(())
    });
    let number = |value: Option<&[u8]>| anyhow::Ok(str::from_utf8(value.unwrap_or(b"0"))?.parse::<u8>()?);
    let decoding = Handler::decoding(number, async |_: Record<u8>| anyhow::Ok(()));
    let dlt = topics[0].dlt.clone();
    let running = Running::start(
        consumer(&topics[0])
            .settings(|settings| settings.dead_letter.topic = Some(dlt))
            .topic(&topics[0].name, typed)
            .topic_handler(&topics[1].name, blocking)
            .topic_handler(&topics[2].name, decoding),
    );
    eventually(
        "all have ended",
        || matches!(running.status(), status if status.handled == 5 && status.dead_letters["invalid"] == 7),
    );
    running.stop();

    let letters = topics[0].dead_letters();
    let errors = |topic: &Topic| {
        let own = letters.iter().filter(|letter| letter.get("topic") == topic.name);
        own.map(|letter| format!("{} {}", letter.get("offset"), letter.get("error"))).collect::<Vec<_>>()
    };
    assert_eq!(errors(&topics[0]), ["1 Panic", "2 serde_json::Error", "3 Tombstone"]);
    assert_eq!(errors(&topics[1]), ["1 Panic", "2 serde_json::Error"]);
    assert_eq!(errors(&topics[2]), ["0 ParseIntError", "1 ParseIntError"]);
    assert_eq!(topics[0].read(&out)[0].payload(), Some(&b"20"[..]));
}

#[test]
fn give_up_skips_holds_or_stops_and_a_held_record_stays_held_through_a_restart() {
    let topic = Topic::new(1);
    topic.produce(["bad", "bad", "good"]);
    let calls = Log::new();
    let start = |give_up| {
        let add = calls.adder();
        let handle = move |record: Record| {
            add(record.offset());
            std::future::ready(if record.offset() == 0 { Err("no").or_verdict(Verdict::Invalid) } else { Ok(()) })
        };
        Running::start(consumer(&topic).concurrency(1).retry(quick().give_up(give_up)).topic(&topic.name, handle))
    };
    let Err(Error::Stopped(incident)) = start(GiveUp::Stop).end() else { panic!("it didn't stop") };
    assert_eq!((incident.delivery.record.offset, calls.all(), topic.committed()), (0, vec![0], vec![0]));
    for _ in 0..2 {
        let running = start(GiveUp::Hold);
        eventually("it is held", || {
            running.status().partitions.first().is_some_and(|it| it.held == 1 && it.parked == 2)
        });
        running.stop();
        assert_eq!((calls.all(), topic.committed()), (vec![0, 0, 2], vec![3]));
    }
    let running = start(GiveUp::Skip);
    topic.wait_until_nothing_waits();
    assert_eq!((running.status().skipped, calls.all(), topic.partitions(&topic.dlt)), (1, vec![0, 0, 2, 1], 0));
    running.stop();
}

#[test]
fn a_handler_that_blocks_every_runtime_thread_does_not_cost_the_membership() {
    let topic = Topic::new(1);
    topic.produce(0..2);
    let calls = Log::new();
    let add = calls.adder();
    let handle = move |record: Record| {
        add(record.offset());
        sleep_ms(if record.offset() == 0 { 7000 } else { 0 });
        std::future::ready(anyhow::Ok(()))
    };
    let consumer = consumer(&topic)
        .kafka("max.poll.interval.ms", "4000")
        .kafka("heartbeat.interval.ms", "200")
        .topic(&topic.name, handle);
    let handle = consumer.handle();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let thread = std::thread::spawn(move || runtime.block_on(consumer.run_until(std::future::pending())));
    topic.wait_for_lag_0();
    handle.stop();
    thread.join().unwrap().unwrap();
    assert_eq!(calls.all(), [0, 1]);
}
