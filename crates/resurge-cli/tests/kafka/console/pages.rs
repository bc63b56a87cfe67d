//! An operator in Chromium. The scripts check the pages, and these check Kafka and the handler afterwards.

use resurge_core::record::{Header, Payload};

use super::*;

#[test]
fn a_cause_is_found_redriven_and_another_discarded_in_the_browser() {
    let (topic, server) = (Topic::new(3), billing());
    topic.produce(0..121);
    let (ops, _member) = (topic.operator(&server, ""), topic.run(&server, ""));
    let console = Console::start(&ops, "");
    console.wait_for_letters(121);

    console.browse("console-redrive.mjs", "");
    assert_eq!(redriven(&server), Vec::from_iter((0..121).step_by(2)));
    assert_eq!(ops.tally(""), [121, 0, 61, 0, 60]);
    ops.assert_prints("dlt show --key 42", &["redriven", "prices are back"]);
}

#[test]
fn markup_in_a_record_is_text_in_every_view_and_orders_are_given_in_the_browser() {
    let markup = |part: &str| format!("\"'></td></pre><script>alert('{part}')</script><img src=x onerror=alert()>");
    let [key, value, name, header, error, message] = ["key", "value", "name", "header", "error", "message"].map(markup);
    let headers = [Header { name: name.as_bytes(), value: Some(header.as_bytes()) }].into_iter().collect();
    let topic = Topic::new(1);
    topic.produce_exactly(&[Payload::new(Some(key.as_bytes()), Some(value.as_bytes()), &headers)]);
    let server = Server::start(move |_| reply(422).header("resurge-error", &error).body(&message));
    let settings = "[[rule]]\nstatus = [422]\nverdict = 'invalid'\ngive_up = 'hold'";
    let (ops, _member) = (topic.operator(&server, settings), topic.run(&server, settings));
    ops.wait_for_state("stuck");

    Console::start(&ops, "").browse("console-markup.mjs", &markup("PART"));
    let status = ops.json("status");
    let orders =
        Vec::from_iter(status["orders"].as_array().unwrap().iter().map(|it| json!([it["command"], it["reason"]])));
    assert_eq!(orders, ["retry-now", "pause", "resume", "skip"].map(|command| json!([command, markup("reason")])));
    assert_eq!((server.count(), ops.tally("")), (2, [1, 0, 0, 0, 1]));
}
