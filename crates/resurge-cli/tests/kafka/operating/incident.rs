//! One incident from the alert to the last dead letter, in the steps of `docs/runbook.md`.

use std::collections::BTreeSet;

use super::*;

#[test]
fn a_bad_deploy_is_found_paused_mended_redriven_and_reconciled() {
    let (topic, fix, (webhook, alert)) = (Topic::new(3), Gate::default(), webhook());
    let is_fixed = fix.clone();
    let server = Server::start(move |call| match str::from_utf8(&call.body).unwrap().parse::<u32>().unwrap() {
        number if is_fixed.is_open() || number % 4 == 0 => reply(200),
        number if number % 4 == 1 => {
            reply(400).header("resurge-error", "<!channel>").body(format!("{number} is a test order"))
        }
        number => reply(422).header("resurge-error", "NoPrice").body(format!("order {number} has no price")),
    });
    let (ops, mut member) = (topic.operator(&server, ""), topic.run(&server, &alert));
    topic.produce(0..4000);
    wait_for_alert(&webhook, "new-cause", "NoPrice");
    wait_for_alert(&webhook, "new-cause", "&lt;!channel&gt;");
    wait_for_alert(&webhook, "rising-rate", "resurge dlt summary");
    topic.wait_until_nothing_waits();

    ops.assert_prints("status", &["3000 dead letters: 3000 open", "resurge dlt summary"]);
    ops.assert_prints("dlt summary", &["NoPrice: order # has no price", "# is a test order"]);
    let causes = ops.json("dlt summary")["causes"].as_array().unwrap().clone();
    assert_eq!(Vec::from_iter(causes.iter().map(|cause| &cause["total"])), [2000, 1000]);
    let [bug, junk] = [0, 1].map(|index| causes[index]["id"].as_str().unwrap());
    wait_for_alert(&webhook, "new-cause", bug);
    ops.assert_prints(&format!("dlt show {}", causes[0]["example"].as_str().unwrap()), &["has no price", "invalid"]);

    ops.assert_prints("pause", &["Nothing has changed"]);
    assert_ne!(ops.json("status")["state"], "paused");
    ops.assert_prints("pause --reason rollback --execute", &["confirmed by"]);
    topic.produce(0..400);
    member.stop();
    member = topic.run(&server, &alert);
    assert_eq!(ops.wait_for_state("paused")["lag"], 400);
    ops.assert_prints("status", &["rollback", "resurge resume"]);
    assert_eq!(server.count(), 4000);

    std::fs::write(ops.path("sample.jsonl"), ops.run(&format!("dlt export --cause {bug} --state open --limit 3")))
        .unwrap();
    ops.assert_prints("try sample.jsonl", &["3 invalid"]);
    fix.open();
    ops.assert_prints("try sample.jsonl", &["3 ok"]);
    ops.run("resume --execute");
    topic.wait_until_nothing_waits();

    ops.assert_prints(&format!("dlt redrive --cause {bug}"), &["redrive 2000 dead letters", "Nothing has changed"]);
    ops.assert_prints(
        &format!("dlt redrive --cause {bug} --limit 10 --wait --execute"),
        &["Sent 10: 10 succeeded, 0 failed"],
    );
    ops.assert_prints(&format!("dlt redrive --cause {bug} --wait --execute"), &["Sent 1990: 1990 succeeded, 0 failed"]);
    ops.assert_prints(&format!("dlt discard --cause {junk} --reason tests --execute"), &["Discarded 1000"]);
    ops.assert_prints(&format!("dlt show {}", causes[1]["example"].as_str().unwrap()), &["discarded", "tests"]);

    assert_eq!(ops.tally(""), [3000, 0, 2000, 0, 1000]);
    assert_eq!(BTreeSet::from_iter(server.handled()).len() + 1000, 4400);
    assert_eq!(server.calls().iter().filter(|call| is_redriven(call)).count(), 2000);
    assert_eq!(topic.ends(&topic.name).iter().sum::<i64>(), 4400);
    ops.wait_for_state("idle");
    assert!(webhook.count() <= 4 && !member.log().contains("secret-in-path"), "{:?}", alerts(&webhook));
    member.stop();
    ops.assert_prints("status", &["is dead", "stopped", "lag 0"]);
}
