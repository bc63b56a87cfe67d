//! The console's index says what the commands say, as the topics and the brokers change under it.

use std::collections::BTreeSet;

use super::*;

/// Every page's rows.
fn rows(console: &Console, filter: &Value) -> Vec<Value> {
    let (mut rows, mut before) = (Vec::new(), Value::Null);
    loop {
        let page = console.call("letters", json!({ "filter": filter, "before": before }));
        rows.extend(page["rows"].as_array().unwrap().iter().cloned());
        before = page["next"].clone();
        if before.is_null() {
            return rows;
        }
    }
}

#[track_caller]
fn assert_lists(console: &Console, ops: &Operator, filter: Value, count: usize) {
    let options =
        filter.as_object().unwrap().iter().map(|(name, value)| format!(" --{name} {}", value.as_str().unwrap()));
    let printed = ops.run(&format!("dlt list{}", String::from_iter(options)));
    let expected = BTreeSet::from_iter(printed.lines().skip(1).map(|line| line.split(' ').next().unwrap()));
    let rows = rows(console, &filter);
    assert_eq!(BTreeSet::from_iter(rows.iter().map(|row| row["position"].as_str().unwrap())), expected, "{filter}");
    assert_eq!(rows.len(), count, "{filter}");
    assert!(rows.is_sorted_by_key(|row| -row["time"].as_i64().unwrap()), "{filter}");
}

#[test]
fn pages_searches_and_causes_agree_with_the_commands() {
    let (topic, server) = (Topic::new(3), billing());
    topic.produce(0..300);
    let (ops, _member) = (topic.operator(&server, ""), topic.run(&server, ""));
    let console = Console::start(&ops, "");
    console.wait_for_letters(300);
    assert_lists(&console, &ops, json!({}), 300);

    topic.produce((0..120).map(|number| format!("late-{number}")));
    ops.wait_for_letters(420);
    ops.run("dlt discard --grep 17 --execute");
    let summary = ops.json("dlt summary");
    let state = console.wait_for("it has the discards", |state| state["letters"]["value"]["discarded"] == 15);
    for (index, cause) in summary["causes"].as_array().unwrap().iter().enumerate() {
        for name in
            ["id", "error", "message", "total", "open", "discarded", "first_seen", "last_seen", "last_hour", "trend"]
        {
            assert_eq!(state["letters"]["value"]["causes"][index][name], cause[name], "{name}");
        }
    }
    assert_lists(&console, &ops, json!({ "cause": summary["causes"][0]["id"] }), 210);
    assert_lists(&console, &ops, json!({ "state": "discarded" }), 15);
    assert_lists(&console, &ops, json!({ "grep": "late-", "state": "open" }), 118);
    assert_lists(&console, &ops, json!({ "key": "late-7" }), 1);
    assert_lists(&console, &ops, json!({ "grep": "nowhere" }), 0);

    topic.delete(&format!("{}-states", topic.dlt));
    console.wait_for("the states are gone", |state| state["letters"]["value"]["open"] == 420);
}

#[test]
fn any_topic_is_listed_searched_decoded_and_followed_through_retention_and_its_end() {
    let topic = Topic::new(2);
    let value = |number: i32| if number % 9000 < 2 { format!("rare {number}") } else { format!("usual {number}") };
    topic.produce_with(&[], (0..36_000).map(|number| (number % 2, number.to_string(), value(number).into_bytes())));
    let ops = Operator(tempfile::TempDir::new().unwrap());
    std::fs::write(ops.path("resurge.toml"), format!("brokers = '{}'", topic.brokers)).unwrap();
    let (dlt, values) = (format!("--dlt {}", topic.name), |rows: Vec<Value>| {
        BTreeSet::from_iter(rows.iter().map(|row| row["value"].as_str().unwrap().to_owned()))
    });
    let console = Console::start(&ops, &dlt);
    let rare = BTreeSet::from_iter((0..36_000).filter(|number| number % 9000 < 2).map(value));
    assert_eq!(values(rows(&console, &json!({ "grep": "rare" }))), rare);

    // These lie so far apart that each is sought.
    console.execute(&console.plan(json!({ "action": "discard", "filter": { "grep": "rare" } })));
    assert_eq!(values(rows(&console, &json!({ "state": "discarded" }))), rare);
    let refused = console.plan(json!({ "action": "redrive", "filter": {} }));
    assert!(refused["error"].as_str().unwrap().contains("no group is configured"), "{refused}");

    let mut command = ops.command(&format!("console --bind 127.0.0.1:0 {dlt} --decode"));
    let decoding = Console::of(Member::spawn(command.arg("tr a-z A-Z"), tempfile::TempDir::new().unwrap()));
    let found = rows(&decoding, &json!({ "state": "discarded", "grep": "RARE 9001" }));
    assert_eq!(values(found), BTreeSet::from(["RARE 9001".to_owned()]));
    assert_eq!(decoding.call("letter", json!({ "position": "0@1" }))["content"]["value"]["text"], "USUAL 2");

    topic.delete_before(17_000);
    console.wait_for_letters(19_000);
    topic.delete(&topic.name);
    let state = console.wait_for("it fails", |state| state["letters"]["error"].is_string());
    assert!(state["letters"]["error"].as_str().unwrap().contains(&topic.name), "{state}");
    topic.create(&topic.name, 1, &[]);
    topic.produce_with(&[], [(0, "k".to_owned(), b"anew".to_vec())]);
    console.wait_for_letters(1);
    assert_eq!(values(rows(&console, &json!({ "state": "open" }))), BTreeSet::from(["anew".to_owned()]));
}

#[test]
fn it_says_when_kafka_is_down_and_goes_on_when_that_is_back() {
    let own = OwnCluster::start(1, false);
    let (topic, server) = (Topic::on(&own.cluster, 1, &[]), billing());
    let ops = topic.operator(&server, "");
    let console = Console::start(&ops, "");
    console.wait_for("it has the status", |state| state["status"]["value"]["lag"] == 0);

    own.cluster.end(0, "KILL");
    let refused = console.plan(json!({ "action": "pause" }));
    assert!(refused["error"].as_str().unwrap().contains("can't be reached"), "{refused}");
    let state =
        console.wait_for("both fail", |state| ["status", "letters"].iter().all(|it| state[it]["error"].is_string()));
    assert_eq!(state["status"]["value"]["lag"], 0);

    own.cluster.restart(0).unwrap();
    topic.produce(0..3);
    console
        .wait_for("both are back", |state| state["status"]["value"]["lag"] == 3 && state["letters"]["error"].is_null());
}
