//! Dead letters' causes, formats, states and exports, and the control topic's entries.

use proptest::prelude::*;
use resurge_core::control::{Audit, Command, Order, Position, Report};
use resurge_core::letters::{
    Cause, Change, Format, Letter, Marks, Note, Outcomes, Pace, Place, State, States, Summary, Trend,
};
use resurge_core::record::{Fetched, Header, Payload};
use resurge_core::time::Time;

mod seeded;

const NOW: i64 = 1_798_761_600_000;

fn record(headers: &[(&str, &[u8])]) -> Fetched {
    let headers = headers.iter().map(|&(name, value)| Header { name: name.as_bytes(), value: Some(value) }).collect();
    Fetched { offset: 7, timestamp: NOW, payload: Payload::new(Some(b"k"), Some(b"\xff"), &headers) }
}

fn place(offset: i64) -> Place {
    Place { topic: "dlt".into(), topic_id: 9, partition: 1, offset }
}

fn json(text: &str) -> Payload {
    Payload::new(None, Some(text.as_bytes()), &Default::default())
}

#[test]
fn one_bug_is_one_cause_with_a_stable_id() {
    let bugs = [
        ["order 17 has no price.", "order -4.5 has no price.", "order ORD-9x has no price.\n  at line 3"],
        ["user a@b.org: 550e8400-e29b-41d4-a716-446655440000", "user c@d.com: deadbeefcafe", "user 1: 2"],
        ["items [1, 2, 3] at 2027-01-01T03:00:00Z", "items [4] at 2027-12-31T23:59:59.5+01:00", "items [5,6] at 7"],
        [
            r#"{"error":"no currency","id":1}"#,
            r#"{"error":"no currency","id":22}"#,
            r#"{"error":"no currency","id":3}"#,
        ],
        [r#"{"error":"no amount","id":1}"#; 3],
    ];
    let causes = bugs.map(|messages| messages.map(|message| Cause::of("E", message)));
    assert!(causes.iter().all(|each| each.iter().all(|cause| *cause == each[0])), "{causes:#?}");
    assert_eq!(std::collections::BTreeSet::from_iter(causes.iter().map(|each| each[0].id)).len(), bugs.len());
    assert_eq!((&*causes[0][0].pattern, &*causes[0][0].id.to_string()), ("order # has no price.", "6f43f710"));
    assert_ne!(Cause::of("HTTP 400", "").id, Cause::of("HTTP 422", "").id);
}

#[test]
fn other_tools_dead_letters_are_read_down_to_their_root_causes() {
    let trace = b"x.Outer: no\n\tat a.b(C.java:1)\nCaused by: x.Middle: hm\n\tSuppressed: x.S\n\tCaused by: x.T\nCaused by: x.Root: boom 7\r\n\tat d";
    let (three, offset) = (3_i32.to_be_bytes(), 42_i64.to_be_bytes());
    let spring = |prefix: &'static str| {
        let values: [(&str, &[u8]); 6] = [
            ("exception-fqcn", b"org.springframework.kafka.listener.ListenerExecutionFailedException"),
            ("exception-cause-fqcn", b"x.Root"),
            ("exception-message", b"Listener failed; boom 7"),
            ("original-topic", b"orders"),
            ("original-partition", &three),
            ("original-offset", &offset),
        ];
        Vec::from_iter(values.map(|(name, value)| (format!("{prefix}{name}"), value.to_vec())))
    };
    let plain = |prefix: &str, rest: &[(&str, &[u8])]| {
        let source: [(&str, &[u8]); 3] = [("topic", b"orders"), ("partition", b"3"), ("offset", b"42")];
        Vec::from_iter(source.iter().chain(rest).map(|(name, value)| (format!("{prefix}{name}"), value.to_vec())))
    };
    let cases = [
        (Format::Spring, spring("kafka_dlt-"), "x.Root"),
        (Format::SpringRetry, spring("kafka_"), "x.Root"),
        (
            Format::Connect,
            plain("__connect.errors.", &[("exception.class.name", b"x.Outer"), ("exception.stacktrace", trace)]),
            "x.Root",
        ),
        (Format::Streams, plain("__streams.errors.", &[("exception", b"x.Root"), ("message", b"boom 7")]), "x.Root"),
        (Format::Broker, plain("__dlq.errors.", &[("message", b"boom 7"), ("delivery.count", b"5")]), "ShareGroup"),
    ];
    for (format, added, error) in cases {
        let own: [(&str, &[u8]); 2] = [("own", b"1"), ("resurge.redriven", b"2")];
        let record =
            record(&Vec::from_iter(own.into_iter().chain(added.iter().map(|(name, value)| (&**name, &**value)))));
        let letter = Letter::read(place(7), &record);
        assert_eq!((letter.format, &*letter.account.error, &*letter.account.message), (format, error, "boom 7"));
        assert_eq!((letter.source(), letter.own_headers().count()), ("orders/3@42".parse().ok(), 2));
        assert_eq!((letter.state, letter.account.redrives), (State::FailedAgain, 2));
    }
    assert_eq!(
        Letter::read(place(7), &record(&[("kafka_original-topic", b""), ("kafka_original-offset", b"1")])).source(),
        None
    );
    assert_eq!(Letter::read(place(7), &record(&[])).format, Format::Unknown);
}

/// Users keep these, so every later release must read them.
const EXPORT_1: &str = r#"{"id":1,"topic":"orders","partition":3,"offset":42,"timestamp":1000,"attempt":10,"redrives":0,"idempotency_key":"c879f81a973f32a0-3-42-1000","key":"k","value_base64":"/w==","headers":[{"name":"own","value":"\u001b\u009b"}],"dead_letter":{"version":1,"topic":"dlt","topic_id":9,"partition":1,"offset":7,"timestamp":1798761600000,"format":"resurge","state":"open","cause":"6f43f710","group":"billing","reason":"exhausted","error":"E","message":"order 17 has no price.","first_error":"Timeout","first_failure":2000}}"#;
const CHANGES_1: [&str; 4] = [
    r#"{"version":1,"run":5,"sequence":1,"kind":"begin","after":null,"by":"ops@host","at":1,"reason":null}"#,
    r#"{"version":1,"run":5,"sequence":2,"kind":"mark","state":"redriven","letters":[{"topic_id":9,"partition":1,"spans":[[7,2]]}],"by":"ops@host","at":2,"reason":"mended"}"#,
    r#"{"version":1,"run":6,"sequence":1,"kind":"mark","state":"discarded","letters":[{"topic_id":9,"partition":1,"spans":[[8,2]]}],"by":"ops@host","at":3,"reason":null}"#,
    r#"{"version":1,"run":5,"sequence":3,"kind":"end","by":"ops@host","at":4,"reason":null}"#,
];
const ORDERS_1: [&str; 5] = [
    r#"{"version":1,"group":"g","command":"pause","scope":{"topics":["t"],"partitions":[3]},"until":9000,"by":"ops@host","at":1000,"reason":"deploy"}"#,
    r#"{"version":1,"group":"g","command":"resume","scope":{"topics":[],"partitions":[]},"ends_outage":true,"by":"ops@host","at":1,"reason":null}"#,
    r#"{"version":1,"group":"g","command":"skip","target":{"position":{"topic":"t","partition":3,"offset":42},"timestamp":5,"run":7,"request":[1,8]},"is_saved":false,"by":"ops@host","at":1,"reason":null}"#,
    r#"{"version":1,"group":"g","command":"skip-unreadable","position":{"topic":"t","partition":3,"offset":42},"end":50,"topic_id":9,"by":"ops@host","at":1,"reason":null}"#,
    r#"{"version":1,"group":"g","command":"retry-now","scope":{"topics":[],"partitions":[]},"target":null,"by":"ops@host","at":1,"reason":null}"#,
];

fn ours() -> Fetched {
    record(&[
        ("own", b"\x1b\xc2\x9b"),
        ("resurge.version", b"1"),
        ("resurge.topic", b"orders"),
        ("resurge.partition", b"3"),
        ("resurge.offset", b"42"),
        ("resurge.timestamp", b"1000"),
        ("resurge.group", b"billing"),
        ("resurge.idempotency-key", b"c879f81a973f32a0-3-42-1000"),
        ("resurge.attempts", b"10"),
        ("resurge.reason", b"exhausted"),
        ("resurge.error", b"E"),
        ("resurge.message", b"order 17 has no price."),
        ("resurge.first-error", b"Timeout"),
        ("resurge.first-failure", b"2000"),
        ("resurge.redrives", b"0"),
    ])
}

#[test]
fn the_golden_export_of_version_1_is_read_whole() {
    let (stored, mut line, mut payload) = (ours(), Vec::new(), Payload::default());
    let letter = Letter::read(place(7), &stored);
    letter.export(1, None, &mut line);
    assert_eq!(str::from_utf8(&line).unwrap().trim_end(), EXPORT_1);
    let read = Letter::import(EXPORT_1.as_bytes(), &mut payload).unwrap();
    assert_eq!((&read.place, &read.account, read.time), (&letter.place, &letter.account, NOW));
    let delivery = read.delivery(&"orders".into(), "billing");
    assert_eq!(delivery.source.idempotency_key(&delivery.record), "c879f81a973f32a0-3-42-1000");
    assert_eq!(delivery.record.payload, record(&[("own", b"\x1b\xc2\x9b")]).payload);
}

#[test]
fn a_mistake_in_a_repaired_line_is_named_without_its_data() {
    let error = |from: &str, to: &str| {
        Letter::import(EXPORT_1.replacen(from, to, 1).as_bytes(), &mut Payload::default()).err().unwrap()
    };
    assert!(error("value_base64", "vaule").contains("unknown field `vaule`"));
    assert!(error(r#""value_base64":"/w==","#, "").contains("no `value`"));
    assert!(error(r#""version":1"#, r#""version":2"#).contains("later release"));
    assert!(!error(r#""partition":3"#, r#""partition":"4111-1111""#).contains("4111"));
}

#[test]
fn the_golden_changes_and_orders_of_version_1_are_read_whole() {
    let (mut states, stored) = (States::default(), ours());
    for text in CHANGES_1 {
        let change = Change::decode(&json(text)).unwrap();
        assert_eq!(change.encode().value(), Some(text.as_bytes()));
        states.apply(&change);
        assert_eq!(states.turn().is_some(), change.note != Note::End);
    }
    let read = [6, 7, 8, 9].map(|offset| states.of(&Letter::read(place(offset), &stored)));
    assert_eq!(read, [State::Open, State::Redriven, State::Discarded, State::Discarded]);
    assert_eq!(states.of(&Letter::read(Place { topic_id: 10, ..place(7) }, &stored)), State::Open);

    let orders = ORDERS_1.map(|text| Order::decode(&json(text)).unwrap());
    assert!(orders.iter().zip(ORDERS_1).all(|(order, text)| order.encode(0).value() == Some(text.as_bytes())));
    assert!(matches!(&orders[2].command, Command::Skip { target, .. } if target.request == Some((1, 8))));
    assert_eq!(Order::decode(&json(&ORDERS_1[0].replace(r#""version":1"#, r#""version":2"#))), None);
    let report = r#"{"version":1,"group":"g","member":"host:1","at":1,"next_order":2,"status":{"handled":3}}"#;
    assert_eq!(Report::decode(&json(report)).unwrap().status.unwrap().handled, 3);
}

#[test]
fn of_two_redrives_that_take_over_from_a_dead_one_only_the_first_gets_the_turn() {
    let mut states = States::default();
    let change = |run, note| Change { run, sequence: 0, note, audit: Audit::default() };
    let steps = [(1, None, 1), (2, None, 1), (2, Some(1), 2), (3, Some(1), 2)];
    for (run, after, holder) in steps {
        states.apply(&change(run, Note::Begin { after }));
        states.apply(&change(1, Note::Mark { state: State::Redriven, letters: Marks::default() }));
        assert_eq!(states.turn().unwrap().run, holder);
    }
}

#[test]
fn a_redrive_starts_small_and_stops_only_when_most_fail() {
    let (pace, ended) = (Pace::new(1000, None), |sent, failed| Outcomes::new(sent, (0, 0), failed));
    assert_eq!([0, 100].map(|succeeded| pace.allowance(&ended(succeeded, 0))), [200, 700]);
    assert_eq!(
        [(100, 100), (101, 101), (400, 200), (400, 201)].map(|(sent, failed)| pace.is_futile(&ended(sent, failed))),
        [false, true, false, true]
    );
    let mut pace = Pace::new(1000, "50/s".parse().ok());
    let sent = (0..2000).filter(|&millis| pace.take(Time::from_millis(NOW as u64 + millis)).is_ok()).count();
    assert_eq!(sent, 100);
}

#[test]
fn a_trend_compares_the_last_five_minutes_with_those_before() {
    let trend = |minutes_ago: &[i64]| {
        let (mut summary, stored) = (Summary::default(), ours());
        for minutes in minutes_ago {
            summary.add(
                &Letter { time: NOW - minutes * 60_000, ..Letter::read(place(7), &stored) },
                Time::from_millis(NOW as u64),
            );
        }
        summary.finish().causes[0].trend
    };
    let cases = [&[1][..], &[6, 1, 1, 1], &[6, 1], &[6, 6, 6, 1], &[600]];
    assert_eq!(cases.map(trend), [Trend::New, Trend::Rising, Trend::Steady, Trend::Falling, Trend::Stopped]);
}

proptest! {
    #![proptest_config(seeded::config())]

    #[test]
    fn an_export_has_no_control_character_and_comes_back_byte_for_byte(
        (key, value) in any::<(Option<Vec<u8>>, Option<String>)>(),
        own in prop::collection::vec(any::<(Vec<u8>, Option<Vec<u8>>)>(), 0..4),
        tool in prop::sample::select(vec!["__dlq.errors.message", "kafka_exception-stacktrace", "none"]),
        control in "[\u{0}-\u{9f}\u{202e}]{0,8}",
    ) {
        let own = own.iter().map(|(name, value)| Header { name, value: value.as_deref() });
        let headers = own.chain([Header { name: tool.as_bytes(), value: Some(control.as_bytes()) }]).collect();
        let stored = Fetched { payload: Payload::new(key.as_deref(), value.as_deref().map(str::as_bytes), &headers), ..ours() };
        let (mut line, mut payload) = (Vec::new(), Payload::default());
        Letter::read(place(7), &stored).export(1, None, &mut line);
        prop_assert!(!str::from_utf8(&line).unwrap().trim_end().contains(|it: char| it.is_control() || it == '\u{202e}'), "{:?}", line);
        prop_assert_eq!(Letter::import(&line, &mut payload).unwrap().payload, &stored.payload);
    }

    #[test]
    fn no_text_makes_a_cause_or_a_position_panic(text in "\\PC{0,400}") {
        prop_assert!(Cause::of("", &text).pattern.len() <= 160);
        prop_assert!(text.parse::<Position>().is_err() || text.contains('@'));
    }
}

#[test]
fn a_stray_record_is_no_change_and_a_later_releases_is_one() {
    let later = CHANGES_1[0].replace(r#""version":1"#, r#""version":2"#);
    assert_eq!(
        [&later, "oops", "[1]", r#"{"version":1}"#].map(|text| Change::is_one(&json(text))),
        [true, false, false, false]
    );
}
