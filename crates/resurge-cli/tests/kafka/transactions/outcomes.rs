//! What a `read_committed` reader sees, through kills, freezes and writes that fail.

use resurge::{Guarantee, Handler, Output, Record, Retry, Verdict};

use super::*;

#[test]
fn a_kill_before_or_after_any_request_repeats_no_output_and_shows_none_of_a_failed_call() {
    let broker = OwnCluster::start(1, true);
    let (proxy, topic) = (Proxy::start(&broker), Topic::on(&broker.cluster, 2, &[]));
    topic.create(&topic.out(), 3, &[]);
    let fails = |offset: i64| offset % 20 == 7;
    let server = topic.relay(move |call| ok_if(!fails(call.offset) && (call.offset % 5 != 1 || call.attempt > 1), 500));
    // With these ids, a new process takes over without waiting for any timeout of the group's.
    let settings = format!(
        "{EXACTLY_ONCE}\ntransactional_id = 'only'\n[outage]\nlimit = '0s'\n[retry]\nattempts = 3\n{QUICK}\npark_after = '0s'\n\
         [kafka]\n'group.instance.id' = 'only'\n'transaction.timeout.ms' = 3000"
    );
    let start = || topic.run_at(&proxy.address, &settings, &format!("url = '{}'", server.url));
    for key in [api::ADD_PARTITIONS_TO_TXN, api::PRODUCE, api::ADD_OFFSETS_TO_TXN, api::TXN_OFFSET_COMMIT, api::END_TXN]
    {
        for fate in [Fate::Held(Gate::default()), Fate::AnswerLost] {
            let member = start();
            eventually("it commits", || member.status()["transactions"].as_u64() > Some(1));
            let met = proxy.next(key, fate);
            topic.produce((0..40).map(|number| number % 7));
            eventually("the request is on its way", || met.is_open());
            sleep_ms(50);
        }
    }
    let _member = start();
    let letters = topic.assert_exactly_once();
    assert_eq!(letters.iter().filter(|letter| fails(letter.position().1)).count(), 20);
    assert!(server.handled().len() > 400 - letters.len(), "no kill made a call repeat");
}

#[test]
fn a_call_may_outlast_the_transaction_timeout() {
    let topic = Topic::new(1);
    topic.produce(0..20);
    let server = topic.relay(|call| reply(200).after(if call.offset == 3 { 8000 } else { 0 }));
    let member = topic.run(&server, &format!("{EXACTLY_ONCE}\n[kafka]\n'transaction.timeout.ms' = 5000"));
    eventually("the others are committed meanwhile", || {
        topic.progress().is_some_and(|map| (map.base(), map.end, map.holes.len()) == (3, 20, 1))
    });
    assert!(topic.assert_exactly_once().is_empty());
    assert_eq!((server.count(), member.errors("fenced"), member.errors("invalid-epoch")), (20, 0, 0));
}

#[test]
fn a_member_that_thaws_as_a_zombie_commits_nothing() {
    for protocol in [SHORT_SESSION, KIP_848] {
        let (topic, answers) = (Topic::new(2), Gate::default());
        topic.create(&topic.out(), 1, &[]);
        topic.produce(0..10);
        let gate = answers.clone();
        let server = topic.relay(move |_| reply(200).behind(&gate));
        let settings = format!("{EXACTLY_ONCE}\n{protocol}");
        let zombie = topic.run(&server, &settings);
        eventually("its calls run", || server.count() == 10);
        zombie.signal("STOP");
        answers.open();
        let _successor = topic.run(&server, &settings);
        topic.wait_for_lag_0();
        zombie.signal("CONT");
        eventually("it is a member again", || zombie.log().matches("assigned").count() > 1 && zombie.owned() == 1);
        topic.produce(0..10);
        assert!(topic.assert_exactly_once().is_empty());
        assert!(server.count() >= 30);
    }
}

#[test]
fn only_the_records_whose_outputs_a_topic_refuses_are_dead_lettered() {
    let topic = Topic::new(1);
    // Far less than a batch of the good ones takes.
    topic.create(&topic.out(), 1, &[("max.message.bytes", "1000")]);
    let compacted = format!("{}-compacted", topic.name);
    topic.create(&compacted, 1, &[("cleanup.policy", "compact")]);
    topic.produce((0..600).map(|number| number % 200));
    let (out, calls) = (topic.out(), Log::new());
    let add = calls.adder();
    let handle = move |record: Record| {
        add(record.offset());
        let output = Output::to(&*out).key(record.key().unwrap()).value(format!("0@{}", record.offset()));
        let refused = match record.offset() {
            100 => Some(Output::to(&*out).value(noise(2000))),
            250 => Some(Output::to(&*out).value(noise(3_000_000))),
            400 | 420 => Some(Output::to(&*compacted).value("no key")),
            370..450 => Some(Output::to(&*compacted).key("a key").value("in the same batch")),
            _ => None,
        };
        async move { anyhow::Ok([output].into_iter().chain(refused).collect::<Vec<_>>()) }
    };
    let running = Running::start(consumer(&topic).guarantee(Guarantee::ExactlyOnce).topic(&topic.name, handle));
    let letters = topic.assert_exactly_once();
    assert_eq!(summaries(&letters), ["100 invalid 1", "250 invalid 1", "400 invalid 1", "420 invalid 1"]);
    assert!(letters[0].get("error") == "OutputRejected" && letters[0].get("message").contains("2000 bytes"));
    assert_eq!(calls.all().len(), 600);
    let errors = running.status().transaction_errors;
    assert!(errors["abortable"] >= 1 && errors["network"] + errors["fenced"] == 0, "{errors:?}");
    running.stop();
}

#[test]
fn outputs_queued_behind_one_that_is_too_large_do_not_hold_up_the_abort() {
    let topic = Topic::new(1);
    topic.create(&topic.out(), 1, &[]);
    topic.produce(0..1000);
    let out = topic.out();
    let handle = move |record: Record| {
        let value =
            if record.offset() % 100 == 50 { noise(1_100_000) } else { format!("0@{}", record.offset()).into() };
        std::future::ready(anyhow::Ok(Output::to(&*out).key(record.key().unwrap()).value(value)))
    };
    let running = Running::start(consumer(&topic).guarantee(Guarantee::ExactlyOnce).topic(&topic.name, handle));
    assert_eq!(topic.assert_exactly_once().len(), 10);
    let errors = running.status().transaction_errors;
    assert_eq!(errors.values().sum::<u64>(), errors["abortable"], "{errors:?}");
    running.stop();
}

#[test]
fn deleted_topics_come_back_and_are_not_taken_for_a_fencing() {
    let topic = Topic::new(1);
    let server = topic.relay(|call| ok_if(call.offset % 10 != 0, 500));
    let retry = format!("[retry]\nattempts = 2\nimmediate = 0\npark_after = '0s'\n{QUICK}");
    let member = topic.run(&server, &format!("{EXACTLY_ONCE}\ntransactional_id = '{{group}}'\n{retry}"));
    for name in [None, Some(topic.out()), Some(topic.dlt.clone()), Some(topic.retry.clone())] {
        name.iter().for_each(|name| topic.delete_unseen(name));
        topic.produce(0..10);
        topic.wait_until_nothing_waits();
    }
    eventually("all since is readable", || topic.read(&topic.out()).len() == 27 && topic.dead_letters().len() == 2);
    assert_eq!(member.errors("fenced") + member.errors("invalid-epoch"), 0);
}

#[test]
fn an_unwritable_dead_letter_topic_holds_up_only_its_keys_and_no_call_repeats() {
    let topic = Topic::new(1);
    [&topic.out(), &topic.dlt].into_iter().for_each(|name| topic.create(name, 1, &[]));
    topic.create_retry_topic(1, &[]);
    let out = topic.out();
    let server = Server::start(move |call| match call.offset {
        0 => reply(422),
        offset => reply(200).emitting(&[[&out, call.header("resurge-key").unwrap(), &format!("0@{offset}")]]),
    });
    let member = topic.run(&server, &format!("{EXACTLY_ONCE}\ncreate_topics = false"));
    topic.wait_for_lag_0();
    topic.delete(&topic.dlt);
    topic.produce((0..50).map(|number| number % 25));
    eventually("the other keys are committed", || {
        topic.progress().is_some_and(|map| (map.base(), map.end, map.holes.len()) == (0, 50, 2))
    });
    eventually("status names the topic", || member.get("/status").contains(&format!("writing to {} fails", topic.dlt)));
    topic.create(&topic.dlt, 1, &[]);
    assert_eq!(summaries(&topic.assert_exactly_once()), ["0 invalid 1"]);
    assert_eq!(server.count(), 50);
}

#[test]
fn batches_are_parked_and_keep_key_order_through_a_change_of_guarantee() {
    let topic = Topic::new(2);
    topic.produce((0..400).map(|number| number % 40));
    let (out, mended) = (topic.out(), Gate::default());
    let run = |guarantee| {
        let (out, mended) = (out.clone(), mended.clone());
        let answer = move |record: &Record| match (record.offset(), mended.is_open()) {
            (0..4, false) => Err(resurge::Failure::new("Early", "").verdict(Verdict::Later).after(millis(300))),
            (77, _) => Err(resurge::Failure::new("Bad", "")),
            (offset, _) => {
                Ok(Output::to(&*out).key(record.key().unwrap()).value(format!("{}@{offset}", record.partition())))
            }
        };
        let handler = Handler::batch(move |records: Vec<Record>| {
            std::future::ready(anyhow::Ok(Vec::from_iter(records.iter().map(&answer))))
        });
        let retry = Retry::default().attempts(3).initial(millis(50)).park_after(Duration::ZERO);
        Running::start(consumer(&topic).retry(retry).guarantee(guarantee).topic_handler(&topic.name, handler))
    };
    for guarantee in [Guarantee::AtLeastOnce, Guarantee::ExactlyOnce, Guarantee::AtLeastOnce] {
        let running = run(guarantee);
        eventually("those that wait are parked", || topic.committed() == [200, 200] && topic.parked() == 80);
        eventually("they are tried again", || running.status().calls.get("later") >= Some(&16));
        running.stop();
    }
    mended.open();
    let running = run(Guarantee::ExactlyOnce);
    assert_eq!(summaries(&topic.assert_exactly_once()), ["77 exhausted 3", "77 exhausted 3"]);
    eventually("the journal is trimmed", || topic.journal_size() <= 4);
    running.stop();
}

#[test]
fn a_command_handlers_outputs_are_committed_once_through_a_kill() {
    let topic = Topic::new(2);
    topic.produce((0..3000).map(|number| number % 50));
    let child = format!(
        "import json, sys, time\nfor line in sys.stdin:\n r = json.loads(line); time.sleep(0.001)\n \
         emit = [dict(topic='{}', key=r['key'], value='%(partition)d@%(offset)d' % r)]\n \
         print(json.dumps(dict(id=r['id'], verdict='ok', emit=emit)), flush=True)",
        topic.out()
    );
    let start = || {
        topic.run_with(&format!("{EXACTLY_ONCE}\n{SHORT_SESSION}"), &format!("command = ['python3', '-c', {child:?}]"))
    };
    let killed = start();
    eventually("some are committed", || topic.committed()[0] > 100);
    drop(killed);
    let _member = start();
    assert!(topic.assert_exactly_once().is_empty());
}
