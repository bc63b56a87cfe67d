//! What shows as stalled, and what doesn't.

use super::*;

const STALLED: &str = "resurge_stalled{topic=";

fn is_stalled(member: &Member) -> bool {
    member.get("/metrics").lines().any(|line| line.starts_with(STALLED) && line.ends_with(" 1"))
}

#[test]
fn a_handler_that_fails_everything_is_a_stall_and_an_idle_topic_is_none() {
    let (topic, quiet, mended, (webhook, alert)) = (Topic::new(2), Topic::new(1), Gate::default(), webhook());
    let gate = mended.clone();
    let server = Server::start(move |_| ok_if(gate.is_open(), 500));
    let (ops, member, idle) = (topic.operator(&server, ""), topic.run(&server, &alert), quiet.run(&server, &alert));
    topic.produce(0..100);
    let status = ops.wait_for_state("outage");
    assert!(status["stalled"] == true && status["cause"].as_str().unwrap().contains("HTTP 500"));
    eventually("the metric shows it", || is_stalled(&member));
    assert!(member.status()["stalls"][0]["lasted_ms"].as_u64() < Some(30_000));
    assert_eq!([member.get("/healthz"), member.get("/readyz")], ["ok\n"; 2]);
    assert!(!is_stalled(&idle) && quiet.operator(&server, "").json("status")["state"] == "idle");

    mended.open();
    assert!(topic.assert_no_loss(0, || server.handled()).is_empty());
    wait_for_alert(&webhook, "outage-ended", "over");
    assert_eq!(
        Vec::from_iter(alerts(&webhook).iter().map(|alert| alert["kind"].clone())),
        ["outage-began", "outage-ended"]
    );
}

#[test]
fn revoked_access_is_a_stall_with_its_cause_and_mends_unaided() {
    let (topic, server, (webhook, alert)) = (Topic::new(2), Server::start(|_| reply(200)), webhook());
    let acl = |change: &str| {
        let resources = format!("--topic {0} --group {0} --resource-pattern-type prefixed", topic.name);
        topic.tool("AclCommand", &format!("{change} --allow-principal User:guest --operation All {resources}"));
    };
    acl("--add");
    let settings = format!("{alert}\n{}", crate::security::secure("guest", testbed::PASSWORD));
    let mut member = topic.run_at(&shared_cluster().secure_brokers(), &settings, &format!("url = '{}'", server.url));
    topic.produce(0..10);
    topic.wait_for_lag_0();

    acl("--remove --force");
    topic.produce(0..10);
    wait_for_alert(&webhook, "stalled", "uthorization failed");
    assert!(is_stalled(&member) && member.status()["stalls"][0]["lasted_ms"].as_u64() < Some(30_000));
    let ops = topic.operator(&server, "");
    assert!(ops.wait_for_state("dead")["cause"].as_str().unwrap().contains("can't reach Kafka"));

    acl("--add");
    assert!(topic.assert_no_loss(0, || server.handled()).is_empty());
    wait_for_alert(&webhook, "moving", "over");
    ops.wait_for_state("idle");
    member.stop();
}

#[test]
fn a_consume_loop_that_dies_ends_the_process() {
    let (topic, server) = (Topic::new(1), Server::start(|_| reply(200)));
    // The broker fences a static member once another has its id, which the client can't recover from.
    let settings = "[kafka]\n'group.instance.id' = 'twin'\n'heartbeat.interval.ms' = 200";
    let mut first = topic.run(&server, settings);
    first.wait_for_log("assigned");
    let _second = topic.run(&server, settings);
    assert!(first.exit_code() == 1 && first.log().contains("the Kafka client failed"));
}

#[test]
fn a_webhook_that_never_answers_holds_nothing_up() {
    let (topic, webhook) = (Topic::new(1), Server::start(|_| reply(200).never()));
    let server = Server::start(|call| reply(422).header("resurge-error", format!("E{}", call.offset)));
    let mut member = topic.run(&server, &format!("[alert]\nwebhook = '{}'", webhook.url));
    topic.produce(0..10);
    eventually("the webhook has one", || webhook.count() > 0);
    topic.produce(0..1000);
    assert_eq!(topic.assert_no_loss(0, || server.handled()).len(), 1010);
    assert!(webhook.calls().iter().all(|call| call.body == webhook.calls()[0].body));
    member.stop();
}
