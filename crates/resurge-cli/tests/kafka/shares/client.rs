//! librdkafka's share consumer is a preview, so what is asked of it is tried on its own account.

use std::collections::BTreeSet;
use std::process::Stdio;

use super::*;

#[test]
fn it_goes_on_after_an_idle_spell_a_broker_restart_and_a_killed_member() {
    let broker = OwnCluster::start(1, false);
    let (topic, server) = (Topic::on(&broker.cluster, 2, &[]), Server::start(|_| reply(200).after(50)));
    let (first, second) = (topic.share(&server, SHORT_SESSION), topic.share(&server, SHORT_SESSION));
    let handle_more = || {
        topic.produce(0..400);
        let records = topic.ends(&topic.name).iter().sum::<i64>() as usize;
        eventually("all are handled", || BTreeSet::from_iter(server.handled()).len() == records);
    };
    handle_more();
    // Longer than a session.
    sleep_ms(7000);
    handle_more();
    assert!([&first, &second].iter().all(|member| !member.log().contains("WARN")) && server.count() == 800);

    broker.cluster.end(0, "KILL");
    broker.cluster.restart(0).unwrap();
    handle_more();
    topic.produce(0..400);
    first.signal("KILL");
    handle_more();
    assert!(topic.assert_share_drained(|| server.handled()).is_empty());
}

#[test]
fn more_processes_than_partitions_share_the_records() {
    let (topic, server) = (Topic::new(1), Server::start(|_| reply(200).after(100)));
    let members = [(); 3].map(|()| topic.share(&server, "concurrency = 4"));
    eventually("each has acquired records", || {
        topic.produce(0..4);
        members.iter().all(|member| member.share_status("acknowledged/accept").as_u64() > Some(0))
    });
    assert!(topic.assert_share_drained(|| server.handled()).is_empty());
}

#[test]
fn kafkas_own_share_consumer_drains_the_same_group() {
    // The broker may favour either of two idle members for long, so ours is kept busy until Java's has had its part.
    let (topic, gate) = (Topic::new(1), Gate::default());
    let answer = reply(200).behind(&gate);
    let server = Server::start(move |_| answer.clone());
    let _member = topic.share(&server, "concurrency = 2");
    topic.produce(0..25);
    eventually("ours has records", || server.count() == 2);
    let printed = tempfile::NamedTempFile::new().unwrap();
    let mut java = testbed::java::kafka().unwrap();
    java.args(["-XX:TieredStopAtLevel=1", "org.apache.kafka.tools.consumer.ConsoleShareConsumer"]);
    java.args(["--bootstrap-server", &topic.brokers, "--topic", &topic.name, "--group", &topic.name]);
    java.args([
        "--timeout-ms",
        "60000",
        "--formatter-property",
        "print.offset=true",
        "--formatter-property",
        "print.value=false",
    ]);
    let mut java = java.stdout(printed.reopen().unwrap()).stderr(Stdio::null()).spawn().unwrap();
    let by_java = || {
        let text = std::fs::read_to_string(&printed).unwrap();
        Vec::from_iter(text.lines().filter_map(|line| Some((0, line.strip_prefix("Offset:")?.trim().parse().ok()?))))
    };
    eventually("Java's has had records", || {
        topic.produce(0..5);
        by_java().len() > 20
    });
    gate.open();
    assert!(topic.assert_share_drained(|| [by_java(), server.handled()].concat()).is_empty());
    java.kill().and_then(|()| java.wait()).unwrap();
    assert_eq!((by_java().len() + server.count()) as i64, topic.ends(&topic.name)[0]);
}

#[test]
fn over_tls_it_names_each_missing_permission_and_then_works() {
    let (topic, server) = (Topic::new(1), Server::start(|call| ok_if(call.attempt > 1, 500)));
    topic.produce(0..3);
    let settings = format!("{SHARE}\n{}", crate::security::secure("guest", testbed::PASSWORD));
    let start = || topic.run_at(&shared_cluster().secure_brokers(), &settings, &format!("url = '{}'", server.url));
    let allow =
        |what: String| topic.tool("AclCommand", &format!("--add --allow-principal User:guest --operation {what}"));
    let assert_refused = |words: &str| {
        // A permission takes a moment to apply.
        eventually(words, || {
            let mut member = start();
            member.exit_code() != 0 && member.log().contains(words)
        })
    };
    allow(format!("All --topic {} --resource-pattern-type prefixed", topic.name));
    assert_refused("grant this user Read and DescribeConfigs on it");
    allow(format!("Read --operation DescribeConfigs --group {} --resource-pattern-type prefixed", topic.name));
    assert_refused("--add-config share.auto.offset.reset=earliest,share.isolation.level=read_committed");
    let config = "share.auto.offset.reset=earliest,share.isolation.level=read_committed";
    topic.tool("ConfigCommand", &format!("--alter --group {} --add-config {config}", topic.name));
    let mut member = start();
    assert!(topic.assert_share_drained(|| server.handled()).is_empty());
    member.stop();
}
