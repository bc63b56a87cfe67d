//! Names, delays and headers, against those of the Spring jar.

use super::*;

#[test]
fn names_groups_and_delays_equal_those_that_spring_computes() {
    let (index, multiple) = ("spring.suffix = 'index'", "spring.reuse = 'multiple'");
    let growing = "attempts = 6\ninitial = '500ms'\nmultiplier = 3.0\nmax = '4500ms'";
    let table = [
        ("Default", String::new()),
        ("DelaySingle,attempts=1,delay=500", "attempts = 1".to_owned()),
        ("DelaySingle,attempts=2,delay=700", "attempts = 2\ninitial = '700ms'".to_owned()),
        ("DelaySingle,attempts=3,delay=0", "initial = '0ms'".to_owned()),
        ("DelaySingle,attempts=4,delay=1000,multiplier=2", "attempts = 4\nmultiplier = 2.0".to_owned()),
        ("DelaySingle,attempts=12,delay=1000,multiplier=1.5", "attempts = 12\nmultiplier = 1.5".to_owned()),
        (
            "DelaySingle,attempts=9,delay=333,multiplier=1.1",
            "attempts = 9\ninitial = '333ms'\nmultiplier = 1.1".to_owned(),
        ),
        ("DelaySingle,attempts=5,delay=1,multiplier=1.5", "attempts = 5\ninitial = '1ms'\nmultiplier = 1.5".to_owned()),
        (
            "DelaySingle,attempts=5,delay=600000,multiplier=4",
            "attempts = 5\ninitial = '10m'\nmultiplier = 4.0".to_owned(),
        ),
        ("DelaySingle,attempts=5,delay=1000,max=5000", "attempts = 5\nmax = '5s'".to_owned()),
        ("DelaySingle,attempts=6,delay=500,multiplier=3,max=4500", growing.to_owned()),
        (
            "DelaySingle,attempts=6,delay=500,multiplier=3,max=4500,base=.again",
            format!("{growing}\ntopic = '{{topic}}.again'"),
        ),
        ("DelayMultiple,attempts=2,delay=700", format!("attempts = 2\ninitial = '700ms'\n{multiple}")),
        ("DelayMultiple,attempts=4,delay=700", format!("attempts = 4\ninitial = '700ms'\n{multiple}")),
        ("DelayMultiple,attempts=6,delay=500,multiplier=3,max=4500", format!("{growing}\n{multiple}")),
        ("IndexSingle,attempts=4,delay=1000", format!("attempts = 4\n{index}")),
        ("IndexSingle,attempts=6,delay=500,multiplier=3,max=4500", format!("{growing}\n{index}")),
        ("IndexMultiple,attempts=2,delay=1000", format!("attempts = 2\n{index}\n{multiple}")),
        ("IndexMultiple,attempts=6,delay=500,multiplier=3,max=4500", format!("{growing}\n{index}\n{multiple}")),
        ("Shared,attempts=6,delay=500,multiplier=3,max=4500", format!("{growing}\nspring.groups = 'shared'")),
    ];
    let arguments = table.iter().map(|(spring, _)| format!("topic=orders,group=billing,listener={spring}"));
    let printed = testbed::process::output(testbed::spring::service("SpringService").unwrap().args(arguments)).unwrap();
    assert_eq!(printed.lines().count(), table.len());
    for ((spring, settings), expected) in table.iter().zip(printed.lines()) {
        let operator = Operator(TempDir::new().unwrap());
        let config = format!("brokers = 'b'\ngroup = 'billing'\ntopics = ['orders']\n{LAYOUT}\n{settings}");
        std::fs::write(operator.path("resurge.toml"), config).unwrap();
        let topic = &operator.json("explain")["topics"][0];
        let (tiers, timeline) = (topic["tiers"].as_array().unwrap(), &topic["verdicts"][2]);
        let waits = timeline["waits"].as_array().unwrap().iter();
        let delays =
            waits.flat_map(|wait| std::iter::repeat_n(&wait["min_ms"], wait["times"].as_u64().unwrap() as usize));
        let hops = delays.enumerate().map(|(hop, delay)| {
            let tier = &tiers[hop.min(tiers.len() - 1)];
            assert_eq!(tier["delay_ms"], *delay);
            format!("{} {} {delay}, ", tier["topic"].as_str().unwrap(), tier["group"].as_str().unwrap())
        });
        assert_eq!(hops.collect::<String>() + timeline["dead_letter_topic"].as_str().unwrap(), expected, "{spring}");
    }
}

/// A record's partition, key, value and headers, without the topic's name, the times, the trace and resurge's own.
fn comparable(topic: &Topic, record: &OwnedMessage) -> String {
    let headers = headers(record).into_iter().filter(|(name, _)| !name.starts_with("resurge.")).map(|(name, value)| {
        let value = match () {
            () if name.ends_with("-timestamp") => format!("{} bytes", value.len()),
            () if name.ends_with("-stacktrace") => String::new(),
            () if name.starts_with("kafka_dlt-") && name.ends_with("-message") => String::new(),
            () => value.escape_ascii().to_string().replace(&topic.name, "NAME"),
        };
        format!("{name}={value}\n")
    });
    format!("{} {} {:?}\n{}", record.partition(), key(record), record.payload(), headers.collect::<String>())
}

fn assert_same_bytes(spring: &str, settings: &str, suffixes: &[(&str, usize)]) {
    let topics = [0, 1].map(|_| Topic::with(3, &[("message.timestamp.type", "LogAppendTime")]));
    for topic in &topics {
        suffixes.iter().for_each(|(suffix, _)| topic.create(&topic.with_suffix(suffix), 3, &[]));
        let mut own = resurge_core::record::Headers::default();
        [b"one", b"two"].into_iter().for_each(|value| own.push(b"twin", Some(value)));
        let record = |value: &str| resurge_core::record::Payload::new(Some(b"k"), Some(value.as_bytes()), &own);
        topic.produce_exactly(&[record("ok"), record("fail 9")]);
    }
    let server = listener();
    let _members = (topics[0].spring(spring), topics[1].run(&server, settings));
    for &(suffix, count) in suffixes {
        let [springs, ours] = topics.each_ref().map(|topic| {
            Vec::from_iter(topic.wait_for_records(suffix, count).iter().map(|record| comparable(topic, record)))
        });
        assert_eq!(ours, springs, "{suffix}");
    }
    let source = topics[1].read(&topics[1].name).remove(1).timestamp().to_millis().unwrap();
    let letter = topics[1].wait_for_records("-dlt", 1).remove(0);
    for (name, value) in headers(&letter).into_iter().filter(|(name, _)| name.ends_with("original-timestamp")) {
        assert_eq!(value, source.to_be_bytes()[8 - value.len()..], "{name}");
    }
}

#[test]
fn hops_and_dead_letters_have_the_header_bytes_of_springs_retry_topics() {
    assert_same_bytes(
        "listener=DelaySingle,attempts=4,delay=100,multiplier=2,max=200",
        &format!("{LAYOUT}\nattempts = 4\ninitial = '100ms'\nmultiplier = 2.0\nmax = '200ms'"),
        &[("-retry-100", 1), ("-retry-200", 2), ("-dlt", 1)],
    );
}

#[test]
fn dead_letters_have_the_header_bytes_of_springs_recoverer_when_asked() {
    let settings =
        format!("[retry]\nattempts = 2\n{QUICK}\n[dead_letter]\ntopic = '{{topic}}-dlt'\nheaders = 'spring'");
    assert_same_bytes("listener=Plain", &settings, &[("-dlt", 1)]);
}

#[test]
fn springs_dead_letters_are_summarised_shown_and_redriven_to_the_group() {
    let letters = "[dead_letter]\ntopic = '{topic}-dlt'";
    for (spring, settings) in [("listener=Plain", letters), ("listener=DelaySingle,attempts=3,delay=50", LAYOUT)] {
        let topic = Topic::new(2);
        topic.create(&topic.with_suffix("-dlt"), 1, &[]);
        topic.produce_values(0, &["ok", "fail 9", "fail 9", "fail 8"]);
        let mut service = topic.spring(spring);
        topic.wait_for_records("-dlt", 3);
        service.stop_spring();

        let server = Server::start(|call| ok_if(call.body != "fail 8", 422));
        let (operator, _member) = (topic.operator(&server, settings), topic.run(&server, settings));
        let summary = operator.json("dlt summary");
        assert_eq!((&summary["total"], &summary["causes"][0]["error"]), (&3.into(), &BOOM.into()), "{summary:#}");
        operator.assert_prints(&format!("dlt show {}/1@0", topic.name), &[BOOM, "boom", "fail 9"]);
        operator.wait_for_state("idle");
        let report = operator.json("dlt redrive --wait --execute");
        assert_eq!(
            ["sent", "succeeded", "failed_again"].map(|name| report[name].as_u64()),
            [3, 2, 1].map(Some),
            "{report:#}"
        );
        assert_eq!(operator.tally(""), [4, 0, 3, 1, 0]);
        let mut calls = Vec::from_iter(server.calls().into_iter().map(|call| {
            assert_eq!((call.header("resurge-redrives"), call.header("resurge-header")), (Some("1"), None));
            (call.partition, call.offset, call.attempt)
        }));
        calls.sort_unstable();
        assert_eq!(calls, [(0, 1, 1), (1, 0, 1), (1, 1, 1)]);
    }
}
