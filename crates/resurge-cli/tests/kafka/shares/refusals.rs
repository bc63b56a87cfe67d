//! What is refused at start-up.

use super::*;

#[track_caller]
fn assert_refused(mut member: Member, words: &str) {
    assert!(member.exit_code() != 0 && member.log().contains(words), "{}", member.log());
}

#[test]
fn brokers_without_share_groups_are_refused() {
    let broker = OwnCluster::start(1, false);
    let (topic, server) = (Topic::on(&broker.cluster, 1, &[]), Server::start(|_| reply(200)));
    topic.tool("FeatureCommand", "disable --feature share.version");
    assert_refused(topic.share(&server, ""), "these brokers have no share groups");
}

#[test]
fn what_conflicts_with_the_brokers_or_the_group_is_refused() {
    let (topic, server) = (Topic::new(1), Server::start(|_| reply(200)));
    assert_refused(topic.share(&server, "[share]\nlock = '10m'"), "change share.lock, or the brokers' bounds");
    let (settings, handler) =
        (format!("{SHARE}\n[retry]\nlayout = 'none'"), format!("url = '{}'\ntimeout = '20s'", server.url));
    assert_refused(topic.run_with(&settings, &handler), "gets 15s, half of the group's lock");
    topic.create(&format!("{}-small", topic.name), 1, &[("retention.ms", "-1"), ("max.message.bytes", "100000")]);
    assert_refused(topic.share(&server, "[retry]\ntopic = '{topic}-small'"), "raise its max.message.bytes");

    let (taken, own_journal) = (Topic::new(1), "[retry]\ntopic = '{topic}-shared'");
    let consumer = taken.run(&server, "");
    eventually("it has joined", || consumer.owned() == 1);
    assert_refused(taken.share(&server, own_journal), "no consumer group may have that name");

    let former = Topic::new(1);
    let consumer = former.run(&server, "");
    eventually("it has claimed its journal", || consumer.owned() == 1 && former.journal_size() > 0);
    assert_refused(former.share(&server, ""), "another group if this one had another group_type");
}

#[test]
fn records_in_the_retry_topic_are_drained_before_it_is_given_up() {
    let topic = Topic::new(1);
    topic.produce(0..1);
    let server = Server::start(|call| ok_if(call.attempt > 1, 500).header("retry-after", 4));
    let mut member = topic.share(&server, "");
    eventually("it is accepted", || member.share_status("acknowledged/accept") == 1);
    member.stop();
    let without = "[retry]\nlayout = 'none'";
    assert_refused(topic.share(&server, without), "finish them with `resurge run --drain`");

    topic.produce(0..1);
    let mut draining = topic.start(&["run", "--drain"], &topic.brokers, SHARE, &format!("url = '{}'", server.url));
    assert_eq!((draining.exit_code(), server.attempts_for(0), server.count()), (0, vec![1, 2], 2));
    let _member = topic.share(&server, without);
    eventually("it takes the new record", || !server.calls_for(1).is_empty());
}
