//! Each error of a transaction, provoked on a real broker.

use rdkafka::producer::{BaseProducer, Producer};

use super::*;

/// Another producer takes the member's id.
fn fence(topic: &Topic, member: &Member) {
    let log = member.log();
    let id = log.split("transactional_id=").nth(1).unwrap().lines().next().unwrap();
    let producer: BaseProducer = topic.client().set("transactional.id", id).create().unwrap();
    producer.init_transactions(PATIENCE).unwrap();
}

#[test]
fn one_process_recovers_from_each_error_and_logs_and_counts_it() {
    let broker = OwnCluster::with(1, true, "transactional.id.expiration.ms=3000");
    let (proxy, topic) = (Proxy::start(&broker), Topic::on(&broker.cluster, 2, &[]));
    topic.create(&topic.out(), 2, &[]);
    let server = topic.relay(|_| reply(200));
    let settings = format!("{EXACTLY_ONCE}\n[kafka]\n'transaction.timeout.ms' = 3000");
    let member = topic.run_at(&proxy.address, &settings, &format!("url = '{}'", server.url));
    let produce = || topic.produce((0..20).map(|number| number % 6));
    let meet = |key, fate| {
        let met = proxy.next(key, fate);
        produce();
        eventually("the request is on its way", || met.is_open());
    };
    let fence_before = |key| {
        let gate = Gate::default();
        meet(key, Fate::Held(gate.clone()));
        fence(&topic, &member);
        gate.open();
    };
    let expire = || {
        sleep_ms(4500);
        produce();
    };
    let cut_off = || {
        let until = Instant::now() + millis(4000);
        proxy.follow(
            move |key| if key == api::ADD_OFFSETS_TO_TXN && Instant::now() < until { Fate::Cut } else { Fate::Passes },
        );
        produce();
    };
    // librdkafka would wait for ever, once it has given up looking for the group's coordinator.
    let lose_the_group = || {
        let (gate, mut is_cut) = (Gate::default(), false);
        let (held, before) = (gate.clone(), member.errors("network"));
        proxy.follow(move |key| match key {
            api::TXN_OFFSET_COMMIT if !std::mem::replace(&mut is_cut, true) => Fate::Cut,
            api::FIND_COORDINATOR if is_cut => Fate::Held(held.clone()),
            _ => Fate::Passes,
        });
        produce();
        testbed::process::wait_until(millis(8000), || member.errors("network") > before);
        gate.open();
    };
    let cases: [(&str, &str, &dyn Fn()); 7] = [
        ("expired-id", "the transactional id has expired", &expire),
        ("commit-timeout", "its outcome unknown", &|| meet(api::END_TXN, Fate::AnswerLost)),
        ("fenced", "the producer was fenced", &|| fence_before(api::ADD_OFFSETS_TO_TXN)),
        ("invalid-epoch", "epoch is no longer valid", &|| fence_before(api::PRODUCE)),
        ("abortable", "a transaction is aborted", &|| meet(api::PRODUCE, Fate::AnswerLost)),
        ("network", "can't be reached", &cut_off),
        ("network", "the group hasn't answered", &lose_the_group),
    ];
    for (kind, logged, provoke) in cases {
        // On a slow machine, another error may come first.
        let is_provoked = (0..5).any(|_| {
            produce();
            topic.wait_for_lag_0();
            provoke();
            topic.wait_for_lag_0();
            member.errors(kind) > 0 && member.log().contains(logged)
        });
        assert!(is_provoked, "{kind}");
        assert!(!member.get("/metrics").contains(&format!("resurge_transaction_errors_total{{kind=\"{kind}\"}} 0")));
    }
    let records = topic.ends(&topic.name).iter().sum::<i64>() as usize;
    assert!(server.count() == records || member.log().contains("joining the group again"), "a call was repeated");

    // Fenced once the commit is asked for, it can't know the outcome.
    fence_before(api::END_TXN);
    member.wait_for_log("to resume from what is committed");
    assert!(topic.assert_exactly_once().is_empty());
    assert!(server.count() > records + 20);
}

#[test]
fn two_copies_with_one_id_end_in_a_named_error_for_one_of_them() {
    let topic = Topic::new(2);
    let server = topic.relay(|_| reply(200));
    let settings = format!("{EXACTLY_ONCE}\ntransactional_id = '{{group}}-shared'\n{SHORT_SESSION}");
    let mut copies = [topic.run(&server, &settings), topic.run(&server, &settings)];
    eventually("one of them ends", || {
        topic.produce(0..4);
        copies.iter_mut().any(Member::has_ended)
    });
    let ended = copies.iter_mut().position(Member::has_ended).unwrap();
    assert_eq!(copies[ended].exit_code(), 1);
    assert!(
        copies[ended]
            .log()
            .contains(&format!("duplicate transactional id: another process uses {}-shared", topic.name))
    );
    // The other may have been fenced for the third time too, and then a supervisor would start it again.
    sleep_ms(1000);
    copies[1 - ended].signal("TERM");
    copies[1 - ended].exit_code();
    let _member = topic.run(&server, &settings);
    assert!(topic.assert_exactly_once().is_empty());
}

#[test]
fn a_missing_permission_or_a_refused_timeout_stops_it_with_the_cause() {
    let topic = Topic::new(1);
    topic.create(&topic.out(), 1, &[]);
    topic.produce(["a"]);
    let server = topic.relay(|_| reply(200));
    let assert_stops = |mut member: Member, cause: &str| {
        assert_eq!(member.exit_code(), 1);
        assert!(member.log().lines().last().unwrap().contains(cause), "{cause}");
    };
    let too_long = format!("{EXACTLY_ONCE}\n[kafka]\n'transaction.timeout.ms' = 1000000");
    assert_stops(topic.run(&server, &too_long), "now 1000000, must not exceed their transaction.max.timeout.ms");

    let (name, out) = (&topic.name, topic.out());
    let allow =
        |what: &str| topic.tool("AclCommand", &format!("--add --allow-principal User:guest --operation {what}"));
    let as_guest = || {
        let settings = format!("{EXACTLY_ONCE}\n{}", crate::security::secure("guest", testbed::PASSWORD));
        topic.run_at(&shared_cluster().secure_brokers(), &settings, &format!("url = '{}'", server.url))
    };
    allow(&format!("All --group {name} --topic {name} --topic {} --topic {}", topic.retry, topic.dlt));
    assert_stops(as_guest(), &format!("needs Write on the transactional id {name}-"));
    allow(&format!("Write --transactional-id {name}- --resource-pattern-type prefixed"));
    assert_stops(as_guest(), &format!("Write on the topic {out}"));
    allow(&format!("Describe --topic {out}"));
    assert_stops(as_guest(), &format!("Write on the topic {out}"));
    assert!(!topic.progress().unwrap().is_in_use, "the next owner would take that stop for a crash");
    allow(&format!("Write --topic {out}"));
    let _member = as_guest();
    assert!(topic.assert_exactly_once().is_empty());
}
