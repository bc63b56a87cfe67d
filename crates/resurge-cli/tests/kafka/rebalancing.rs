//! Members that come and go.

use std::collections::{BTreeMap, VecDeque};

use crate::support::*;

#[test]
fn a_backoff_resumes_where_it_was_through_twenty_hand_overs() {
    let (topic, mended) = (Topic::new(2), Gate::default());
    topic.produce(0..2);
    let is_mended = mended.clone();
    let server = Server::start(move |_| ok_if(is_mended.is_open(), 500));
    let settings = format!("[retry]\nattempts = 1000\ninitial = '3s'\nmultiplier = 1.0\njitter = 0.0\n{SHORT_SESSION}");
    let mut member = topic.run(&server, &settings);
    eventually("both wait", || server.count() >= 2);
    for _ in 0..10 {
        let joined = topic.run(&server, &settings);
        eventually("each has a partition", || joined.owned() == 1 && member.owned() == 1);
        std::mem::replace(&mut member, joined).stop();
        eventually("one has both", || member.owned() == 2);
    }
    let during = server.count();
    mended.open();
    assert!(topic.assert_no_loss(0, || server.handled()).is_empty());
    assert!(during >= 4, "hand-overs restarted the wait");
    for partition in 0..2 {
        let calls: Vec<_> = server.calls().into_iter().filter(|call| call.partition == partition).collect();
        for pair in calls.windows(2) {
            assert_eq!(pair[1].attempt, pair[0].attempt + 1);
            assert!(pair[1].at - pair[0].at >= millis(3000));
        }
    }
}

#[test]
fn a_standby_that_stops_leaves_the_group() {
    for protocol in ["", KIP_848] {
        let (topic, server) = (Topic::new(1), Server::start(|_| reply(200)));
        let active = topic.run(&server, protocol);
        eventually("it has the partition", || active.owned() == 1);
        let mut standby = topic.run(&server, protocol);
        let describe = format!("--describe --members --group {}", topic.name);
        let members = || topic.tool("consumer.group.ConsumerGroupCommand", &describe).matches(" resurge ").count();
        let state = || topic.tool("consumer.group.ConsumerGroupCommand", &describe.replace("members", "state"));
        eventually("both have joined", || members() == 2 && state().contains(" Stable "));
        standby.stop();
        assert_eq!((members(), active.owned()), (1, 1), "{protocol}");
    }
}

#[test]
fn slow_calls_timeouts_and_long_waits_do_not_cost_the_membership() {
    let topic = Topic::new(1);
    topic.produce(0..3);
    let server = Server::start(|call| match (call.offset, call.attempt) {
        (0, _) => reply(200).after(7000),
        (1, _) => reply(200).never(),
        (_, 1) => reply(500).header("retry-after", 7),
        _ => reply(200),
    });
    let settings = "[retry]\nattempts = 2\n[kafka]\n'max.poll.interval.ms' = 4000\n'heartbeat.interval.ms' = 200";
    let member = topic.run_with(settings, &format!("url = '{}'\ntimeout = '9s'", server.url));
    let letters = topic.assert_no_loss(0, || server.handled());
    assert_eq!(
        (summaries(&letters), letters[0].get("error")),
        (vec!["1 exhausted 2".to_owned()], "Timeout".to_owned())
    );
    assert_eq!([0, 1, 2].map(|offset| server.attempts_for(offset)), [vec![1], vec![1, 2], vec![1, 2]]);
    let log = member.log();
    assert_eq!((log.matches("assigned").count(), log.contains("handing over") || log.contains("fell out")), (1, false));
}

#[test]
fn under_churn_and_delayed_commits_offsets_never_fall_and_nothing_repeats() {
    let (_turn, broker) = (heavy(), OwnCluster::start(1, true));
    let (proxy, commits) = (Proxy::start(&broker), Log::new());
    let (add, mut count) = (commits.adder(), 0);
    proxy.follow(move |key| {
        count += usize::from(key == api::OFFSET_COMMIT);
        if key != api::OFFSET_COMMIT || count % 3 != 0 {
            return Fate::Passes;
        }
        add(count);
        Fate::Delayed(millis(400))
    });
    let classic = "[kafka]\n'heartbeat.interval.ms' = 200";
    let eager = format!("{classic}\n'partition.assignment.strategy' = 'range'");
    for protocol in [classic, KIP_848, &eager] {
        let (topic, hurry) = (Topic::on(&broker.cluster, 6, &[]), Gate::default());
        topic.produce((0..12_000).map(|number| number % 101));
        let is_hurried = hurry.clone();
        let server = Server::start(move |call| {
            let delay = if is_hurried.is_open() { 0 } else { 20 + call.offset as u64 % 5 * 20 };
            ok_if(call.offset % 97 != 0 || call.attempt > 1, 500).after(delay)
        });
        let settings = format!("concurrency = 16\n[retry]\n{QUICK}\n{protocol}");
        let join = |number| topic.run_at(&proxy.address, &settings, &format!("url = '{}{number}'", server.url));
        let (mut members, mut stopped) = (VecDeque::from([join(0)]), Vec::new());
        for number in 1..6 {
            members.push_back(join(number));
            eventually("the new member works", || server.calls().iter().any(|call| call.uri == format!("/{number}")));
            if members.len() > 2 {
                members.front_mut().unwrap().stop();
                stopped.extend(members.pop_front());
            }
        }
        hurry.open();
        assert!(topic.assert_no_loss(0, || server.handled()).is_empty());
        assert_eq!(server.handled().len(), 12_000, "{protocol}");
        assert_one_owner_at_a_time_and_key_order(&server.calls());
        assert_commits_never_fall(&topic);
    }
    assert!(commits.all().len() > 5);
}

fn assert_one_owner_at_a_time_and_key_order(calls: &[Call]) {
    let (mut owners, mut keys) = (BTreeMap::<i32, (&str, Instant)>::new(), BTreeMap::new());
    for call in calls {
        let (end, status) = call.answered.unwrap();
        let (owner, busy_until) = owners.entry(call.partition).or_insert((&call.uri, end));
        assert!(
            *owner == call.uri || call.at >= *busy_until,
            "two members worked on partition {} at once",
            call.partition
        );
        (*owner, *busy_until) = (&call.uri, end.max(*busy_until));
        if let Some((offset, ended, status)) =
            keys.insert((call.partition, call.header("resurge-key")), (call.offset, end, status))
        {
            assert!(call.at >= ended && if status == 200 { call.offset > offset } else { call.offset == offset });
        }
    }
}

fn assert_commits_never_fall(topic: &Topic) {
    let mut latest = BTreeMap::new();
    for (_, partition, commit) in topic.commit_log() {
        assert!(latest.insert(partition, commit.offset) <= Some(commit.offset), "a committed offset fell: {commit:?}");
    }
    assert_eq!(latest.len(), 6);
}

#[test]
fn a_member_frozen_past_its_session_starts_no_call_when_it_thaws() {
    for protocol in [SHORT_SESSION, KIP_848] {
        let (topic, frozen) = (Topic::new(1), Gate::default());
        topic.produce(0..100);
        let until_frozen = frozen.clone();
        let first = Server::start(move |_| reply(200).behind(&until_frozen));
        let zombie = topic.run(&first, &format!("concurrency = 4\n{protocol}"));
        eventually("its calls are under way", || first.count() == 4);
        zombie.signal("STOP");
        frozen.open();

        let second = Server::start(|_| reply(200));
        let _peer = topic.run(&second, protocol);
        topic.assert_no_loss(0, || second.handled());
        zombie.signal("CONT");
        eventually("it has joined again", || {
            zombie.log().contains("fell out of the group") || zombie.log().contains("handing over")
        });
        sleep_ms(1000);
        assert_eq!((first.count(), topic.committed()), (4, vec![100]));
    }
}
