//! `resurge::testing`, as a user would call it.

#![cfg(feature = "testing")]

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use resurge::testing::{Input, Report, Trial};
use resurge::{Consumer, Failure, GiveUp, Json, OrVerdict, Output, Record, Retry, Verdict};

fn consumer() -> Consumer {
    Consumer::new("unused", "billing").retry(Retry::default().attempts(3).jitter(0.0))
}

fn order(key: &str, value: &str) -> Input {
    Input::to("orders").key(key).value(value)
}

/// Each call as (milliseconds, offset, verdict).
fn calls(report: &Report) -> Vec<(u128, i64, &'static str)> {
    report
        .calls
        .iter()
        .map(|call| (call.at.as_millis(), call.offset, call.verdict.map_or("cancelled", Verdict::name)))
        .collect()
}

#[test]
fn it_gives_the_calls_outputs_and_dead_letters_in_virtual_time() {
    let double = async |record: Record<Json<u32>>| {
        tokio::time::sleep(Duration::from_millis(100)).await;
        anyhow::ensure!(*record.value > 0, "zero");
        Ok(Output::to("doubled").json(&(2 * *record.value))?)
    };
    let hooked = Arc::new(AtomicUsize::new(0));
    let count = hooked.clone();
    let consumer =
        consumer().topic("orders", double).on_dead_letter(move |_| _ = count.fetch_add(1, Ordering::Relaxed));
    let trial = Trial::new(consumer).send(order("a", "0")).send(order("a", "1")).send(order("b", "{"));
    let report = trial.wait(Duration::from_secs(60)).send(order("b", "4")).run().unwrap();

    let expected = [
        (0, 0, "retry"),
        (0, 2, "invalid"),
        (1100, 0, "retry"),
        (3200, 0, "retry"),
        (3350, 1, "ok"),
        (60_000, 3, "ok"),
    ];
    assert_eq!(calls(&report), expected);
    assert_eq!(report.outputs.iter().map(|output| output.value().unwrap()).collect::<Vec<_>>(), [b"2", b"8"]);
    let letter = &report.dead_letters[1];
    assert_eq!(
        (&*letter.topic, letter.key(), letter.header("resurge.message")),
        ("orders-billing-dlt", Some(&b"a"[..]), Some("zero"))
    );
    assert_eq!((report.pending, hooked.load(Ordering::Relaxed)), (0, 2));
}

#[tokio::test]
async fn hangs_panics_and_blocking_handlers_end_as_they_would_for_real() {
    let hang = async |_: Record| std::future::pending::<anyhow::Result<()>>().await;
    let blocking = resurge::Handler::blocking(|record: Record<String>| {
        std::thread::sleep(Duration::from_millis(20));
        assert_eq!(record.value, "fine");
        anyhow::Ok(())
    });
    let report = Trial::new(consumer().topic("orders", hang)).send(order("a", "")).run().unwrap();
    assert_eq!(calls(&report), [(0, 0, "retry"), (31_000, 0, "retry"), (63_000, 0, "retry")]);
    let report = Trial::new(consumer().topic_handler("orders", blocking))
        .send(order("a", "fine"))
        .send(order("a", "no"))
        .run()
        .unwrap();
    assert_eq!(calls(&report), [(0, 0, "ok"), (0, 1, "invalid")]);
}

#[test]
fn a_day_of_unavailability_ends_at_the_deadline_and_one_seed_gives_one_result() {
    let run = |seed| {
        let down = async |_: Record| Err::<(), _>("down").or_verdict(Verdict::Unavailable);
        Trial::new(Consumer::new("unused", "billing").topic("orders", down))
            .seed(seed)
            .send(order("a", ""))
            .run()
            .unwrap()
    };
    let report = run(1);
    assert!((86_400..=86_700).contains(&report.dead_letters[0].at.as_secs()));
    assert_eq!(report.calls, run(1).calls);
    assert_ne!(report.calls, run(2).calls);
}

#[test]
fn a_trial_ends_when_records_are_held_or_the_consumer_stops_and_waits_for_a_rate() {
    let run = |give_up| {
        let reject = async |record: Record<String>| match &*record.value {
            "bad" => Err(Failure::new("Bad", "").verdict(Verdict::Invalid)),
            _ => Ok(()),
        };
        let consumer = consumer().retry(Retry::default().give_up(give_up)).topic("orders", reject);
        let consumer = consumer.settings(|settings| settings.handler.rate = "1/m".parse().ok());
        Trial::new(consumer).send(order("a", "bad")).send(order("a", "fine")).send(order("b", "fine")).run().unwrap()
    };
    let held = run(GiveUp::Hold);
    assert_eq!((held.calls.len(), held.pending, held.calls[1].at.as_secs_f64().round()), (2, 2, 60.0));
    let stopped = run(GiveUp::Stop);
    assert_eq!((stopped.pending, stopped.stopped.unwrap().failure.error.as_str()), (3, "Bad"));
    assert_eq!(run(GiveUp::Skip).pending, 0);
}

#[test]
fn an_output_that_could_never_be_written_fails_its_call() {
    let consumer = consumer().topic("orders", async |_: Record| anyhow::Ok(Output::to("bad topic")));
    let report = Trial::new(consumer).send(order("a", "")).run().unwrap();
    assert_eq!(calls(&report), [(0, 0, "retry"), (1000, 0, "retry"), (3000, 0, "retry")]);
}

#[test]
fn a_record_for_a_topic_without_a_handler_is_an_error() {
    let consumer = consumer().topic("orders", async |_: Record| anyhow::Ok(()));
    let error = Trial::new(consumer).send(Input::to("order")).run().unwrap_err();
    assert!(error.to_string().contains("sent to order, which has no handler"));
}

#[test]
fn under_exactly_once_it_gives_what_was_committed() {
    let handle = async |record: Record| match record.offset() {
        0 => Err(Failure::new("Bad", "")),
        offset => Ok(Output::to("invoices").value(vec![0; if offset == 1 { 1 } else { 2 << 20 }])),
    };
    let consumer = consumer().guarantee(resurge::Guarantee::ExactlyOnce).topic("orders", handle);
    let report =
        ["a", "a", "b"].into_iter().fold(Trial::new(consumer), |trial, key| trial.send(order(key, ""))).run().unwrap();
    assert_eq!((report.outputs.len(), report.dead_letters.len(), report.pending), (1, 2, 0));
}

#[test]
fn a_share_group_can_be_tried_with_and_without_a_retry_topic() {
    // With a retry topic, the first calls wait for any redelivered records.
    for (layout, counts, start) in [(resurge::Layout::Journal, "1", 200), (resurge::Layout::None, "3", 0)] {
        let handle = async |record: Record| {
            anyhow::ensure!(record.key() == Some(b"good"), "{}", record.delivery_count().unwrap());
            Ok(())
        };
        let consumer = consumer().group_type(resurge::GroupType::Share).ordering(resurge::Ordering::None);
        let consumer = consumer.settings(|settings| settings.retry.layout = Some(layout)).topic("orders", handle);
        let report = Trial::new(consumer).send(order("bad", "")).send(order("good", "")).run().unwrap();
        let expected = [(0, 0, "retry"), (0, 1, "ok"), (1000, 0, "retry"), (3000, 0, "retry")];
        assert_eq!(calls(&report), expected.map(|(time, offset, verdict)| (start + time, offset, verdict)));
        assert_eq!((report.dead_letters[0].header("resurge.message"), report.pending), (Some(counts), 0));
    }
}
