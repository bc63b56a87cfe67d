//! Calls with several records.

use std::collections::BTreeSet;

use resurge::{Failure, Handler, Json, Output, Record, Verdict};
use serde_json::{Value, json};

use crate::support::*;

fn records(call: &Call) -> Vec<Value> {
    serde_json::from_slice(&call.body).unwrap()
}

#[test]
fn over_http_each_record_gets_its_verdict_and_a_batch_that_fails_whole_is_split() {
    let topic = Topic::new(1);
    topic.produce((0..600).map(|number| number % 150));
    let handled = Log::new();
    let add = handled.adder();
    let server = Server::start(move |call| {
        let records = records(call);
        let has = |offset| records.iter().any(|record| record["offset"] == offset);
        if has(400) {
            return reply(500);
        }
        let answer = |record: &Value| {
            let verdict = match (record["offset"].as_i64().unwrap(), record["attempt"].as_u64().unwrap()) {
                (7, _) => "invalid",
                (20, 1) => "retry",
                (30, 1) => return None,
                (offset, _) => {
                    add((0, offset));
                    "ok"
                }
            };
            Some(json!({"id": record["id"], "verdict": verdict}))
        };
        let answers: Vec<_> = records.iter().rev().filter_map(answer).collect();
        let is_plain = answers.len() == records.len() && answers.iter().all(|answer| answer["verdict"] == "ok");
        if is_plain { reply(204) } else { reply(200).body(Value::from(answers)) }
    });
    let _member =
        topic.run_with("[retry]\nattempts = 2\npark_after = '0s'", &format!("url = '{}'\nbatch = 100", server.url));
    assert_eq!(summaries(&topic.assert_no_loss(0, || handled.all())), ["7 invalid 1", "400 exhausted 2"]);
    assert!(handled.all().len() == 598 && topic.ends(&topic.retry)[0] > 3);

    let batches: Vec<_> = server.calls().iter().map(records).collect();
    for batch in &batches {
        assert!(
            batch.len() <= 100
                && batch.iter().map(|record| record["key"].as_str()).collect::<BTreeSet<_>>().len() == batch.len()
        );
    }
    assert!(batches.len() < 100);
    let of_key = |key| handled.all().into_iter().map(|(_, offset)| offset).filter(move |offset| offset % 150 == key);
    assert!((0..150).all(|key| of_key(key).is_sorted()));
}

#[test]
fn over_http_a_success_whose_body_is_no_list_of_answers_acknowledges_nothing() {
    let topic = Topic::new(1);
    topic.produce(0..2);
    let server = Server::start(|_| reply(200).body("<html>Log in</html>"));
    let _member =
        topic.run_with(&format!("[retry]\nattempts = 2\n{QUICK}"), &format!("url = '{}'\nbatch = 10", server.url));
    let letters = topic.assert_no_loss(0, Vec::new);
    assert!(letters.len() == 2 && letters.iter().all(|letter| letter.get("error") == "MalformedAnswer"));
}

#[test]
fn the_librarys_batch_handler_gets_what_decodes_and_a_panic_is_pinned_on_one_record() {
    let (topic, handled) = (Topic::new(1), Log::new());
    let out = format!("{}-out", topic.name);
    topic.create(&out, 1, &[]);
    let value = |number: i64| if number == 5 { b"no number".to_vec() } else { number.to_string().into_bytes() };
    topic.produce_with(&[], (0..300).map(|number| (0, number.to_string(), value(number))));
    let (add, target) = (handled.adder(), out.clone());
    let handle = move |batch: Vec<Record<Json<i64>>>| {
        let (add, target) = (add.clone(), target.clone());
        async move {
            assert!(batch.iter().all(|record| *record.value != 200), "a bug");
            let each = |record: Record<Json<i64>>| match *record.value {
                9 => Err(Failure::new("Rejected", "").verdict(Verdict::Invalid)),
                number => {
                    add((0, record.offset()));
                    Ok((number == 10).then(|| Output::to(target.as_str())))
                }
            };
            anyhow::Ok(batch.into_iter().map(each).collect::<Vec<_>>())
        }
    };
    let running = Running::start(consumer(&topic).topic_handler(&topic.name, Handler::batch(handle)));
    let letters = topic.assert_no_loss(0, || handled.all());
    running.stop();
    assert_eq!(summaries(&letters), ["5 invalid 1", "9 invalid 1", "200 invalid 1"]);
    assert_eq!((letters[2].get("error"), handled.all().len(), topic.read(&out).len()), ("Panic".to_owned(), 297, 1));
}

#[test]
fn over_http_answers_whose_ids_count_from_zero_decide_no_records_fate() {
    let topic = Topic::new(1);
    topic.produce(0..4);
    let server = Server::start(|call| {
        let verdict = |record: Value| if record["offset"] == 1 { "invalid" } else { "ok" };
        let answer = |(id, record)| json!({"id": id, "verdict": verdict(record)});
        reply(200).body(Value::from_iter(records(call).into_iter().enumerate().map(answer)))
    });
    let _member =
        topic.run_with(&format!("[retry]\nattempts = 2\n{QUICK}"), &format!("url = '{}'\nbatch = 10", server.url));
    let letters = topic.assert_no_loss(0, Vec::new);
    assert!(letters.len() == 4 && letters.iter().all(|letter| letter.get("message").contains("has no id 0")));
}
