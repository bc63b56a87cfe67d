//! A record in one of Spring's retry topics.

use resurge_core::record::{Fetched, Header, Payload};
use resurge_core::spring::Hop;
use resurge_core::time::Time;

/// The headers that resurge reads of a redriven record after its second attempt. Never change it.
const VERSION_1: [(&str, &[u8]); 14] = [
    ("kafka_original-topic", b"orders"),
    ("kafka_original-partition", &[0, 0, 0, 3]),
    ("kafka_original-offset", &[0, 0, 0, 0, 0, 0, 0, 42]),
    ("kafka_original-timestamp", &[0, 0, 0, 0, 0, 0, 3, 232]),
    ("retry_topic-attempts", &[0, 0, 0, 2]),
    ("retry_topic-backoff-timestamp", &[7, 208]),
    ("retry_topic-attempts", &[0, 0, 0, 3]),
    ("retry_topic-backoff-timestamp", &[0, 156, 64]),
    ("kafka_exception-fqcn", b"Timeout"),
    ("kafka_exception-message", b"no answer"),
    ("resurge.first-error", b"Refused"),
    ("resurge.first-failure", b"1500"),
    ("resurge.redrives", b"1"),
    ("resurge.redrive-run", b"77"),
];

#[test]
fn the_golden_sample_of_version_1_is_read() {
    let headers = VERSION_1.map(|(name, value)| Header { name: name.as_bytes(), value: Some(value) });
    let payload = Payload::new(None, None, &headers.into_iter().collect());
    let hop = Hop(&Fetched { offset: 0, timestamp: 3000, payload });
    assert_eq!((hop.origin("orders"), hop.origin("refunds")), (Some((3, 42, 1000)), None));
    assert_eq!((hop.attempts(), hop.due()), (2, Time::from_millis(40_000)));
    assert_eq!((hop.first_error(), hop.run()), (Some("Refused"), Some(77)));
    let failure = hop.failure().unwrap();
    assert_eq!([failure.error, failure.message], ["Timeout", "no answer"]);
}
