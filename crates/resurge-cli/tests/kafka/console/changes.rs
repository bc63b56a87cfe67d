//! What is carried out is what was shown.

use super::*;

#[test]
fn a_plan_is_carried_out_once_and_only_for_the_letters_that_it_has_counted() {
    let (topic, server) = (Topic::new(1), billing());
    topic.produce(0..10);
    let (ops, _member) =
        (topic.operator(&server, "ordering = 'partition'"), topic.run(&server, "ordering = 'partition'"));
    let console = Console::start(&ops, "");
    console.wait_for_letters(10);
    ops.run("dlt discard 0@0 0@4 --execute");

    let redrive = console.plan(json!({ "action": "redrive", "filter": { "state": "discarded" } }));
    let discard = console.plan(json!({ "action": "discard", "filter": {}, "limit": "3" }));
    let given_up = console.plan(json!({ "action": "discard", "filter": {} }));
    assert_eq!(
        [&redrive, &discard].map(|it| &it["plan"]["title"]),
        ["redrive 2 dead letters", "discard 3 dead letters"]
    );
    assert_eq!(ops.tally(""), [10, 8, 0, 0, 2]);

    // Now the first plan's condition holds for one more, and the second's limit has room for another.
    ops.run("dlt discard 0@2 --execute");
    topic.produce(0..2);
    console.wait_for_letters(12);
    assert_eq!(console.execute(&redrive)["report"]["text"], "Sent 2: 2 succeeded, 0 failed again.");
    assert_eq!(console.execute(&discard)["report"]["text"], "Discarded 2.");
    console.assert_refuses("execute", json!({ "id": redrive["id"] }), 400, "carried out already");
    console.call("stop", json!({ "id": given_up["id"] }));
    console.assert_refuses("execute", json!({ "id": given_up["id"] }), 400, "lapsed");
    assert_eq!((redriven(&server), ops.tally("")), (vec![0, 4], [12, 7, 2, 0, 3]));
}

#[test]
fn a_redrive_shows_its_progress_and_can_be_stopped() {
    let (topic, server) = (Topic::new(1), billing());
    topic.produce(0..5);
    let (ops, _member) = (topic.operator(&server, ""), topic.run(&server, ""));
    let console = Console::start(&ops, "");
    console.wait_for_letters(5);

    let plan = console.plan(json!({ "action": "redrive", "filter": {}, "rate": "1/h" }));
    let job = console.call("execute", json!({ "id": plan["id"] }));
    let state = console.wait_for("the first has succeeded", |state| {
        state["jobs"][0]["progress"]["doing"] == "redriving; 1 succeeded, 0 failed again"
    });
    assert_eq!(["done", "total"].map(|name| &state["jobs"][0]["progress"][name]), [1, 5]);
    console.call("stop", json!({ "id": plan["id"] }));
    assert!(console.settled(job)["report"]["problem"].as_str().unwrap().starts_with("It was stopped"));
    assert_eq!(ops.tally(""), [5, 4, 1, 0, 0]);
}

#[test]
fn a_secret_in_a_reason_is_neither_stored_nor_shown() {
    let (topic, server, settings) = (Topic::new(1), billing(), "[handler.headers]\nX-Key = 'hunter22'");
    topic.produce(0..2);
    let (ops, member) = (topic.operator(&server, settings), topic.run(&server, settings));
    let console = Console::start(&ops, "");
    console.wait_for_letters(2);
    ops.run("dlt discard 0@0 --reason key=hunter22 --execute");
    ops.run("pause --reason key=hunter22 --execute");
    let plan = console.plan(json!({ "action": "discard", "filter": {} }));
    console.settled(console.call("execute", json!({ "id": plan["id"], "reason": "key=hunter22" })));

    let letter = console.call("letter", json!({ "position": format!("{}/0@0", topic.dlt) }));
    for text in [letter.to_string(), console.call("state", json!({})).to_string(), console.process.log(), member.log()]
    {
        assert!(text.contains("key=[secret]") && !text.contains("hunter22"), "{text}");
    }
}
