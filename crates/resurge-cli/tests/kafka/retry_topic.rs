//! The retry topic itself: creating, checking, growing, changing and losing it.

use rdkafka::Message;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use serde_json::Value;

use crate::parking::waits_once;
use crate::support::*;

#[track_caller]
fn assert_refused(topic: &Topic, settings: &str, words: &[&str]) {
    let mut member = topic.run_with(settings, "url = 'http://127.0.0.1:9/'");
    assert_eq!(member.exit_code(), 1);
    assert!(words.iter().all(|word| member.log().contains(word)), "{}", member.log());
}

#[test]
fn what_resurge_topics_prints_is_enough_for_a_user_who_may_create_nothing() {
    let topic = Topic::new(3);
    assert_refused(&topic, "create_topics = false", &["does not exist", "resurge topics"]);
    let mut printer = topic.start(&["topics", "--json"], &topic.brokers, "create_topics = false", "");
    assert_eq!(printer.exit_code(), 0);
    let report: Value = serde_json::from_str(&printer.log()).unwrap();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    for needed in report["topics"].as_array().unwrap() {
        let config =
            needed["config"].as_object().unwrap().iter().map(|(key, value)| (key.as_str(), value.as_str().unwrap()));
        topic.create(
            &text(&needed["name"]),
            needed["partitions"].as_i64().unwrap() as i32,
            &config.collect::<Vec<_>>(),
        );
    }
    for permission in report["permissions"].as_array().unwrap() {
        let operations: String = permission["operations"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| format!(" --operation {}", text(it)))
            .collect();
        let resource = format!("--{} {}", text(&permission["resource"]), text(&permission["name"]));
        topic.tool("AclCommand", &format!("--add --allow-principal User:guest {resource}{operations}"));
    }
    topic.produce(["a"]);
    let server = waits_once(&[0], 6);
    let member = crate::security::run_as(&topic, "guest", testbed::PASSWORD, &format!("url = '{}'", server.url));
    topic.assert_no_loss(0, || server.handled());
    eventually("the journal is trimmed", || topic.journal_size() == 3);
    assert!(!member.log().contains("WARN the") && !member.log().contains("can't"), "{}", member.log());
}

#[test]
fn a_retry_topic_that_could_lose_records_is_refused() {
    let cases = [
        (2, ("retention.ms", "604800000"), "could expire"),
        (2, ("retention.bytes", "1000000000"), "could expire"),
        (2, ("cleanup.policy", "compact"), "is compacted"),
        (1, ("segment.ms", "3600000"), "raise them to 2"),
    ];
    for (partitions, setting, words) in cases {
        let topic = Topic::new(2);
        let forever = [("retention.ms", "-1")].into_iter().filter(|_| setting.0 != "retention.ms");
        topic.create(&topic.retry, partitions, &forever.chain([setting]).collect::<Vec<_>>());
        topic.create(&topic.dlt, 1, &[]);
        assert_refused(&topic, "create_topics = false", &[words]);
    }
}

#[test]
fn a_retry_topic_of_another_group_or_program_is_refused_and_left_whole() {
    let (owner, other) = (Topic::new(1), Topic::with(1, &[("retention.ms", "-1")]));
    owner.produce(["a"]);
    let server = waits_once(&[0], 6);
    let _member = owner.run(&server, "");
    eventually("it is parked", || owner.parked() == 1);
    assert_refused(&other, &format!("[retry]\ntopic = '{}'", owner.retry), &["belongs to", &owner.name]);
    owner.assert_no_loss(0, || server.handled());

    other.produce(0..3);
    assert_refused(
        &Topic::new(1),
        &format!("[retry]\ntopic = '{}'", other.name),
        &["records that resurge didn't write"],
    );
    assert!(other.read(&other.name).len() >= 3);
}

#[test]
fn another_name_or_layout_is_refused_while_records_wait_and_a_drain_frees_it() {
    let topic = Topic::new(1);
    topic.produce(["a", "a"]);
    let server = waits_once(&[0], 6);
    let mut member = topic.run(&server, "");
    eventually("they are parked", || topic.parked() == 2);
    member.stop();
    topic.produce(["a", "new"]);
    for change in ["layout = 'none'", "topic = '{topic}-renamed'"] {
        assert_refused(&topic, &format!("[retry]\n{change}"), &[&topic.retry, "2 of them", "run --drain"]);
    }
    let mut drain = topic.start(&["run", "--drain"], &topic.brokers, "", &format!("url = '{}'", server.url));
    assert_eq!((drain.exit_code(), server.handled(), topic.committed()), (0, vec![(0, 0), (0, 1)], vec![2]));
    let _member = topic.run(&server, "[retry]\nlayout = 'none'");
    topic.assert_no_loss(0, || server.handled());
}

#[test]
fn without_a_journal_no_retry_topic_is_made() {
    let topic = Topic::new(1);
    topic.produce(["a"]);
    let server = waits_once(&[0], 1);
    let _member = topic.run(&server, "[retry]\nlayout = 'none'\npark_after = '0s'");
    topic.assert_no_loss(0, || server.handled());
    assert_eq!(topic.partitions(&topic.retry), 0);
}

#[test]
fn the_retry_topic_grows_with_its_source() {
    let (topic, server) = (Topic::new(1), Server::start(|call| ok_if(call.attempt > 1, 500)));
    let _member = topic.run(&server, "[retry]\npark_after = '0s'\n[kafka]\n'topic.metadata.refresh.interval.ms' = 500");
    topic.wait_for_lag_0();
    topic.grow(3);
    topic.produce(0..3);
    topic.assert_no_loss(0, || server.handled());
    assert_eq!(topic.ends(&topic.retry).iter().filter(|&&end| end >= 3).count(), 3);
}

#[test]
fn a_deleted_retry_topic_is_created_again_and_its_loss_is_reported() {
    let topic = Topic::new(1);
    topic.produce(["a", "a"]);
    let server = waits_once(&[0, 2], 3600);
    let member = topic.run(&server, "[kafka]\n'topic.metadata.refresh.interval.ms' = 500");
    eventually("they are parked", || topic.parked() == 2);
    topic.delete(&topic.retry);
    topic.produce(["b", "c"]);
    member.wait_for_log("2 parked records were deleted");
    eventually("it parks again", || topic.parked() == 1 || server.handled().contains(&(0, 2)));
    assert!(server.handled().contains(&(0, 3)) && member.get("/metrics").contains("resurge_parked_lost_total 2\n"));
}

#[test]
fn the_loss_is_reported_though_an_earlier_owners_claim_begins_the_new_retry_topic() {
    let topic = Topic::new(1);
    topic.produce(["a", "a"]);
    let server = waits_once(&[0], 3600);
    let mut member = topic.run(&server, "");
    eventually("they are parked", || topic.parked() == 2);
    member.stop();
    let claim = topic.read(&topic.retry).remove(0).headers().unwrap().clone();
    topic.delete(&topic.retry);
    topic.create_retry_topic(1, &[]);
    let producer: BaseProducer = topic.client().create().unwrap();
    producer.send(BaseRecord::<(), ()>::to(&topic.retry).headers(claim)).unwrap();
    producer.flush(PATIENCE).unwrap();
    assert_eq!(topic.ends(&topic.retry), [1]);
    topic.run(&server, "").wait_for_log("2 parked records were deleted");
}
