//! The journal's entries, and which of them count.

use proptest::prelude::*;
use resurge_core::journal::{
    Entry, Errors, HEADER, Parked, Positions, Read, Reader, Refusal, Request, Stamp, Unreadable,
};
use resurge_core::policy::{History, Suspicion};
use resurge_core::progress::Standing;
use resurge_core::record::{Fetched, Headers, Payload, Redrive};
use resurge_core::time::Time;
use resurge_core::verdict::Reason;

mod seeded;

const NOW: u64 = 1_798_761_600_000;

fn stored(entry: &[u8]) -> Payload {
    let mut headers = Headers::default();
    headers.push(HEADER.as_bytes(), Some(b"a source record's own header of that name"));
    headers.push(HEADER.as_bytes(), Some(entry));
    Payload::new(Some(b"key"), None, &headers)
}

fn samples(now: u64) -> [Entry<'static>; 12] {
    let stamp = |sequence| Stamp { claim: 10, sequence };
    let history = History { attempts: 3, immediates: 2, backoffs: 1, ..History::new(Time::from_millis(now - 5000)) };
    let suspect =
        History { suspicion: Suspicion { is_suspect: true, has_died_alone: true, is_witnessed: false }, ..history };
    let untried = Parked {
        replaces: None,
        source: 14_445_850_111_222_333_444,
        offset: 42,
        timestamp: -1,
        redrive: None,
        failed: None,
        errors: None,
    };
    let errors = Some(Errors { first: "Timeout", latest: "HTTP 500", is_private: true, message: "the bank is slow" });
    let failed = |history, standing| Parked { replaces: Some(11), failed: Some((history, standing)), ..untried };
    let request =
        Request { addressee: 9, stand_in: None, withdraws: None, partition: 3, delivery_count: 2, parked: untried };
    let waiting = Parked { replaces: None, errors, ..failed(history, Standing::Due(Time::from_millis(now + 1500))) };
    let redrive = Some(Redrive { count: 2, run: 5, partition: 3, first_failure: 1000, first_error: "HTTP 422" });
    let drained = redrive.map(|redrive| Redrive { count: 0, ..redrive });
    [
        Entry::Claim { nonce: 77, topic: "orders", group: "billing\tteam" },
        Entry::Parked(stamp(0), untried),
        Entry::Parked(stamp(1), Parked { errors, ..failed(history, Standing::Due(Time::from_millis(now + 1500))) }),
        Entry::Parked(stamp(2), failed(history, Standing::GivenUp { reason: Reason::Exhausted, rule: Some(2) })),
        Entry::Parked(stamp(3), failed(suspect, Standing::Named { is_alone: true })),
        Entry::Done(stamp(4), Positions::new([14, 12], Box::leak(Box::default()))),
        Entry::Request(request),
        Entry::Request(Request { stand_in: Some(88), withdraws: Some(77), parked: waiting, ..request }),
        Entry::Withdrawal(88),
        Entry::Request(Request { delivery_count: 0, parked: Parked { redrive, ..untried }, ..request }),
        Entry::Parked(
            stamp(5),
            Parked { redrive, ..failed(history, Standing::GivenUp { reason: Reason::Operator, rule: None }) },
        ),
        Entry::Request(Request { delivery_count: 0, parked: Parked { redrive: drained, ..waiting }, ..request }),
    ]
}

/// Retry topics hold these, so every later release must read them.
const VERSION_1: [&str; 12] = [
    "1\tclaim\t77\torders\tbilling\tteam",
    "1\tparked\t10\t0\t-\t14445850111222333444\t42\t-1",
    "1\tparked\t10\t1\t11\t14445850111222333444\t42\t-1\t1798761600000000\t3\t2\t1\t1798761595000000\t0\tdue\t1798761601500000\tTimeout\tHTTP 500\t1\tthe bank is slow",
    "1\tparked\t10\t2\t11\t14445850111222333444\t42\t-1\t1798761600000000\t3\t2\t1\t1798761595000000\t0\texhausted\t2",
    "1\tparked\t10\t3\t11\t14445850111222333444\t42\t-1\t1798761600000000\t3\t2\t1\t1798761595000000\t3\tnamed\t1",
    "1\tdone\t10\t4\t14 12",
    "1\trequest\t9\t-\t-\t3\t2\t-\t14445850111222333444\t42\t-1",
    "1\trequest\t9\t88\t77\t3\t2\t-\t14445850111222333444\t42\t-1\t1798761600000000\t3\t2\t1\t1798761595000000\t0\tdue\t1798761601500000\tTimeout\tHTTP 500\t1\tthe bank is slow",
    "1\twithdrawal\t88",
    "1\trequest\t9\t-\t-\t3\t0\t-\t14445850111222333444\t42\t-1\tredrive\t2\t5\t3\t1000\tHTTP 422",
    "1\tparked\t10\t5\t11\t14445850111222333444\t42\t-1\tredrive\t2\t5\t3\t1000\tHTTP 422\t1798761600000000\t3\t2\t1\t1798761595000000\t0\toperator\t-",
    "1\trequest\t9\t-\t-\t3\t0\t-\t14445850111222333444\t42\t-1\tredrive\t0\t5\t3\t1000\tHTTP 422\t1798761600000000\t3\t2\t1\t1798761595000000\t0\tdue\t1798761601500000\tTimeout\tHTTP 500\t1\tthe bank is slow",
];

#[test]
fn the_golden_samples_of_version_1_are_read_whole() {
    for (text, entry) in VERSION_1.into_iter().zip(samples(NOW)) {
        assert_eq!(str::from_utf8(&entry.encode(Time::from_millis(NOW))), Ok(text));
        assert_eq!(Entry::decode(&stored(text.as_bytes()), Time::from_millis(NOW)), Ok(entry));
    }
}

#[test]
fn a_clock_that_is_behind_the_writers_lengthens_no_wait() {
    let behind = NOW - 3_600_000;
    for (text, entry) in VERSION_1.into_iter().zip(samples(behind)) {
        assert_eq!(Entry::decode(&stored(text.as_bytes()), Time::from_millis(behind)), Ok(entry));
    }
}

#[test]
fn a_later_version_is_told_from_junk() {
    let decode = |text: &str| Entry::decode(&stored(text.as_bytes()), Time::MAX).err();
    assert_eq!(
        [decode("2\tredrive"), decode("1\tparked\tx"), decode("")],
        [Unreadable::Newer, Unreadable::Foreign, Unreadable::Foreign].map(Some)
    );
}

/// Which of these entries count, read from position 0.
fn counting(entries: &[&str]) -> Result<Vec<i64>, Refusal> {
    let (mut reader, mut counting) = (Reader::default(), Vec::new());
    for (entry, offset) in entries.iter().zip(0..) {
        let record =
            Fetched { offset, timestamp: 0, payload: stored(format!("1 {entry}").replace(' ', "\t").as_bytes()) };
        counting.extend(matches!(reader.read(&record, ("t", "g"), Time::MAX)?, Read::Done(..)).then_some(offset));
    }
    Ok(counting)
}

#[test]
fn an_entry_counts_once_in_its_sequence_and_until_a_later_claim() {
    let entries = [
        "claim 1 t g",
        "done 0 0 9",
        "done 0 0 9",
        "done 0 2 9",
        "done 0 1 9",
        "claim 2 t g",
        "done 0 2 9",
        "done 5 0 9",
    ];
    assert_eq!(counting(&entries), Ok(vec![1, 4, 7]));
}

#[test]
fn a_topic_that_begins_with_anothers_records_is_refused_and_later_ones_lock_nobody_out() {
    assert_eq!(counting(&["junk", "claim 1 t g"]), Err(Refusal::Foreign));
    assert_eq!(counting(&["claim 1 t email"]), Err(Refusal::Another("t".into(), "email".into())));
    assert_eq!(counting(&["claim 1 t g", "junk", "claim 2 t email", "done 0 0 9"]), Ok(vec![3]));
}

proptest! {
    #![proptest_config(seeded::config())]

    #[test]
    fn an_entry_comes_back_as_it_was_written(
        (claim, sequence, replaces, source, offset, timestamp) in any::<(i64, u32, Option<i64>, u64, u32, i64)>(),
        (attempts, immediates, backoffs, first, due) in any::<(u16, u8, u8, u64, u64)>(),
        texts in ["[^\t]*", "[^\t]*", ".*"],
    ) {
        let history = History { attempts: attempts.into(), immediates, backoffs, ..History::new(Time::from_micros(first)) };
        let errors = Some(Errors { first: &texts[0], latest: &texts[1], is_private: source % 2 == 0, message: &texts[2] });
        let failed = Some((history, Standing::Due(Time::from_micros(due))));
        let parked = Parked { replaces, source, offset: offset.into(), timestamp, redrive: None, failed, errors };
        let (entry, now) = (Entry::Parked(Stamp { claim, sequence: sequence.into() }, parked), Time::from_millis(NOW));
        let payload = stored(&entry.encode(now));
        prop_assert_eq!(Entry::decode(&payload, now), Ok(entry));
    }
}

#[test]
fn a_requests_addressee_is_stable() {
    assert_eq!(resurge_core::journal::addressee("orders", "billing"), 9_612_998_885_548_143_231);
}
