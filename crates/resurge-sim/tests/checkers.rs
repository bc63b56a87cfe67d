//! Each checker objects to a history that breaks its promise, and not to one that a fault excuses.

use std::time::Duration;

use resurge_core::engine::{Ack, Commit, PartitionId, Status};
use resurge_core::plan::Plan;
use resurge_core::record::{Fetched, Headers, Payload};
use resurge_core::settings::{GroupType, Guarantee, Ordering, Retry, Settings};
use resurge_core::time::Time;
use resurge_core::verdict::{Reason, Verdict};
use resurge_sim::check::{Conditions, check};
use resurge_sim::history::Event::{self, *};
use resurge_sim::history::{Ending, Position};

const PARTITION: PartitionId = PartitionId { topic: 0, partition: 0 };

fn at(offset: i64) -> Position {
    Position { partition: PARTITION, offset }
}

fn payload(value: &str) -> Payload {
    Payload::new(Some(b"key"), Some(value.as_bytes()), &Headers::default())
}

fn call(offset: i64, attempt: u32, verdict: Verdict) -> Vec<Event> {
    let ending =
        if verdict == Verdict::Ok { Ending::Handled(0) } else { Ending::Failed { verdict, rule: None, after: None } };
    vec![CallStarted(0, at(offset), attempt), CallEnded(0, at(offset), ending)]
}

fn ok(offset: i64) -> Vec<Event> {
    call(offset, 1, Verdict::Ok)
}

fn commit(offset: i64) -> Vec<Event> {
    vec![Committed(PARTITION, Commit { offset, metadata: Vec::new() })]
}

fn entry(offset: i64, fields: &str, value: &str) -> Vec<Event> {
    let mut headers = Headers::default();
    headers.push(b"resurge.entry", Some(format!("1 {fields}").replace(' ', "\t").as_bytes()));
    let payload = Payload::new(Some(b"key"), Some(value.as_bytes()), &headers);
    vec![Appended(PARTITION, Fetched { offset, timestamp: 0, payload })]
}

/// The promise that these steps break, a second apart, after three records of one key. Retries wait 1 s, then 2 s.
fn broken(steps: &[Vec<Event>]) -> Option<&'static str> {
    let mut settings = Settings::default();
    if steps.iter().flatten().any(|event| matches!(event, Transacted)) {
        settings.guarantee = Guarantee::ExactlyOnce;
    }
    if steps.iter().flatten().any(|event| matches!(event, Acquired(..))) {
        (settings.group_type, settings.ordering) = (GroupType::Share, Ordering::None);
    }
    (settings.brokers, settings.group, settings.topics) = ("b".into(), "g".into(), vec!["t".into()]);
    settings.retry = Retry::default().attempts(3).jitter(0.0);
    let produced = [(0..3).map(|offset| Produced(at(offset), payload(""))).collect()];
    let timed = |(second, events): (u64, &Vec<Event>)| {
        events.clone().into_iter().map(move |event| (Time::from_millis(1000 * second), event))
    };
    let history: Vec<_> = (1..).zip(produced.iter().chain(steps)).flat_map(timed).collect();
    let conditions = Conditions { plan: &Plan::new(settings).unwrap(), clocks_differ: false, maps_overflow: false };
    check(conditions, &history).err().map(|violation| violation.promise)
}

fn status(unfinished: usize, bytes: u64) -> Vec<Event> {
    let partition = serde_json::json!({
        "topic": "t", "partition": 0, "unfinished": unfinished, "ready": 0, "running": 0, "waiting": 0, "parked": 0, "held": 0, "delayed": [],
    });
    let mut status = Status::default();
    status.partitions.push(serde_json::from_value(partition).unwrap());
    vec![Observed(0, Box::new(status), bytes)]
}

#[test]
fn a_sound_history_passes_and_so_does_a_full_replay_after_a_fault() {
    assert_eq!(broken(&[ok(0), ok(1), ok(2), commit(3)]), None);
    assert_eq!(broken(&[ok(0), ok(1), vec![Disrupted(PARTITION)], ok(0), ok(1), ok(2), commit(3)]), None);
}

#[test]
fn each_promise_can_be_broken() {
    let (fails, pause, crash) = (|attempt| call(0, attempt, Verdict::Retry), Vec::new, || vec![Disrupted(PARTITION)]);
    let letter = |reason, value| vec![DeadLettered(at(0), reason, payload(value))];
    let (claim, parked) =
        (|| entry(0, "claim 1 t g", ""), |position, value| entry(position, "parked 0 0 - 5 0 0", value));
    let cases = [
        ("no loss", vec![ok(0), commit(2)]),
        ("no loss", vec![call(0, 1, Verdict::Invalid), vec![Skipped(at(0), Reason::Invalid)]]),
        ("no loss", vec![claim(), parked(1, ""), commit(1), entry(2, "done 0 1 1", "")]),
        ("no loss", vec![claim(), parked(1, ""), commit(1), vec![Trimmed(PARTITION, 2)]]),
        ("no loss", vec![claim(), entry(1, "claim 2 t g", ""), parked(2, ""), commit(1)]),
        ("key order", vec![fails(1), ok(1)]),
        ("key order", vec![vec![CallStarted(0, at(0), 1), CallStarted(1, at(0), 1)]]),
        ("key order", vec![ok(0), ok(1), crash(), ok(0), ok(2)]),
        ("key order", vec![ok(0), ok(1), ok(2), crash(), ok(0), commit(3)]),
        ("key order", vec![vec![Ousted(0, true)], ok(0)]),
        ("bounded attempts", vec![fails(1), fails(1)]),
        ("bounded attempts", vec![fails(1), fails(2), pause(), fails(3), fails(4)]),
        ("never early", vec![fails(1), fails(2), fails(3)]),
        ("no bystanders", vec![fails(1), letter(Reason::Exhausted, "")]),
        ("no bystanders", vec![call(0, 1, Verdict::Unavailable), letter(Reason::Expired, "")]),
        ("no bystanders", vec![ok(0), status(0, 0), pause(), status(0, 0)]),
        ("no bystanders", vec![fails(1), letter(Reason::Crash, "")]),
        ("no bystanders", vec![fails(1), vec![Guarded(0, 0, true)]]),
        ("faithful copies", vec![claim(), parked(1, "changed")]),
        ("stays in the group", vec![vec![FellOut(0)]]),
        ("clean hand-over", vec![ok(0), ok(0)]),
        ("clean hand-over", vec![ok(0), commit(1), crash(), ok(0)]),
        ("clean hand-over", vec![ok(0), commit(1), commit(0)]),
        ("clean hand-over", vec![vec![Stopped(0, Duration::from_secs(28))]]),
        ("bounded memory", vec![status(0, 129 << 20)]),
        ("faithful copies", vec![call(0, 1, Verdict::Invalid), letter(Reason::Invalid, "changed")]),
        ("never silently stuck", vec![pause(), status(3, 0)]),
        ("never silently stuck", vec![ok(0), ok(1), commit(2)]),
    ];
    for (index, (promise, steps)) in cases.iter().enumerate() {
        assert_eq!(broken(steps), Some(*promise), "case {index}");
    }
}

#[test]
fn exactly_once_is_broken_by_a_repeat_a_gap_a_swap_or_a_commit_apart() {
    let emits = |offset| {
        let stored = (0..2).map(move |index| Emitted(at(offset), index));
        [CallStarted(0, at(offset), 1), CallEnded(0, at(offset), Ending::Handled(2))]
            .into_iter()
            .chain(stored)
            .collect()
    };
    let both = |offset| vec![Published(at(offset), Some(0)), Published(at(offset), Some(1))];
    let judge =
        |transaction: &[Vec<Event>]| broken(&[&[emits(0), emits(1), ok(2)], transaction, &[vec![Transacted]]].concat());
    assert_eq!(judge(&[both(0), both(1), commit(3)]), None);
    let cases = [
        vec![both(0), both(0), both(1), commit(3)],
        vec![both(0), vec![Published(at(0), None)], both(1), commit(3)],
        vec![both(0), commit(3)],
        vec![both(0), vec![Published(at(1), Some(0))], commit(3)],
        vec![both(1), both(0), commit(3)],
        vec![both(0), both(1), commit(1)],
        vec![both(0), both(1), both(2), commit(3)],
    ];
    for (index, transaction) in cases.iter().enumerate() {
        assert_eq!(judge(transaction), Some("exactly once"), "case {index}");
    }
}

#[test]
fn a_share_groups_record_may_be_let_go_only_once_it_has_ended_or_is_in_the_retry_topic() {
    let (acquired, accept) = (
        || Vec::from([0, 1, 2].map(|offset| Acquired(0, at(offset), 1))),
        |offset| vec![Acknowledged(at(offset), Ack::Accept)],
    );
    let request = |nonce: &str, value| entry(0, &format!("request 1 {nonce} - 0 1 - 5 0 0"), value);
    let rest = || [ok(1), accept(1), ok(2), accept(2)].concat();
    assert_eq!(broken(&[acquired(), request("-", ""), accept(0), ok(0), commit(1), rest()]), None);
    let cases = [
        ("no loss", vec![accept(0)]),
        ("no loss", vec![call(0, 1, Verdict::Invalid), vec![Acknowledged(at(0), Ack::Reject)]]),
        ("no loss", vec![vec![Archived(at(0))]]),
        ("no loss", vec![request("-", ""), accept(0), commit(1)]),
        ("no loss", vec![request("-", ""), accept(0), vec![Trimmed(PARTITION, 1)]]),
        ("no loss", vec![request("7", ""), accept(0), entry(1, "withdrawal 7", "")]),
        ("faithful copies", vec![request("-", "changed")]),
        ("stays in the group", vec![vec![Lapsed(at(0))]]),
        ("clean hand-over", vec![request("7", ""), accept(0), ok(0), ok(0)]),
        ("never silently stuck", vec![ok(0), rest()]),
    ];
    for (promise, steps) in cases {
        assert_eq!(broken(&[vec![acquired()], steps].concat()), Some(promise));
    }
}
