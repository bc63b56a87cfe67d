//! What must hold for any bytes given to a parser. `fuzz/` runs these under libFuzzer, and `main.rs` with seeds.

use std::sync::Arc;

use base64::Engine as _;
use resurge_core::engine::{Action, Assignment, Commit, Engine, PartitionId, Reading};
use resurge_core::journal;
use resurge_core::plan::Plan;
use resurge_core::progress::{Hole, ProgressMap, Standing};
use resurge_core::record::{Delivery, Fetched, Header, Headers, Payload, Source};
use resurge_core::settings::{Layout, Ordering, Settings};
use resurge_core::time::Time;
use resurge_core::verdict::{Outcome, Verdict};
use resurge_core::wire::http::{self, Response};
use resurge_core::wire::json::{Answer, read_batch_answers, write_record};

pub const COMMITTED: i64 = 1000;
const RECORDS: i64 = 40;

pub fn now() -> Time {
    Time::from_millis(1_798_761_600_000)
}

/// As commit metadata, and again with a right checksum so that the rest of the parser is reached.
pub fn progress_map(bytes: &[u8]) {
    take_over(bytes);
    let sealed = [bytes, &crc32fast::hash(bytes).to_be_bytes()].concat();
    take_over(format!("resurge1:{}", base64::engine::general_purpose::URL_SAFE_NO_PAD.encode(sealed)).as_bytes());
}

/// A record is passed over only if a sound map says that it is finished, or is not to be called yet.
fn take_over(metadata: &[u8]) {
    let mut settings = Settings::default();
    (settings.brokers, settings.group, settings.topics) = ("b".into(), "g".into(), vec!["t".into()]);
    (settings.ordering, settings.retry.layout) = (Ordering::None, Some(Layout::None));
    let mut engine = Engine::new(Arc::new(Plan::new(settings).unwrap()), now(), 0);
    let commits = [(0, Commit { offset: COMMITTED, metadata: metadata.to_vec() })].into();
    engine.handle_assigned(&[Assignment { partition_count: 1, partitions: vec![0], commits, ..Assignment::default() }]);
    let record = |offset| Fetched { offset, timestamp: 0, payload: Payload::new(None, None, &Headers::default()) };
    engine.handle_fetched(PartitionId { topic: 0, partition: 0 }, 0, (COMMITTED..COMMITTED + RECORDS).map(record));
    let (mut called, mut is_confirmed) = (Vec::new(), false);
    loop {
        while let Some(call) = engine.poll_call() {
            called.push(call.delivery.record.offset);
            engine.handle_call_ended(call.id, Outcome::Handled(Vec::new()));
        }
        match engine.poll_action() {
            Some(Action::Commit(commits)) => {
                assert!(commits[0].1.offset == COMMITTED || is_confirmed);
                is_confirmed = true;
                engine.handle_commit_ended(&[]);
            }
            Some(_) => {}
            None => break,
        }
    }
    let map = ProgressMap::decode(COMMITTED, metadata, now()).ok();
    // Its records are in a retry topic that these settings don't read, or it asks for calls to be named first.
    let is_named = |hole: &Hole| {
        hole.failed.is_some_and(|(history, standing)| {
            history.suspicion.is_suspect || matches!(standing, Standing::Named { .. })
        })
    };
    if map.as_ref().is_some_and(|map| map.parked.is_some() || map.crashes > 0 || map.holes.iter().any(is_named)) {
        return assert!(called.iter().all(|offset| {
            map.iter().all(|map| *offset >= map.end || map.holes.iter().any(|hole| hole.offset == *offset))
        }));
    }
    let is_due = |offset: &i64| match map.as_ref().filter(|map| *offset < map.end) {
        None => true,
        Some(map) => map.holes.iter().find(|hole| hole.offset == *offset).is_some_and(|hole| match hole.failed {
            None => true,
            Some((_, standing)) => matches!(standing, Standing::Due(due) if due <= now()),
        }),
    };
    assert_eq!(called, (COMMITTED..COMMITTED + RECORDS).filter(is_due).collect::<Vec<_>>());
    engine.status();
}

/// As a journal's entries, one a line, which a new owner restores and reads back. No entry is called twice.
pub fn journal(bytes: &[u8]) {
    let mut settings = Settings::default();
    (settings.brokers, settings.group, settings.topics) = ("b".into(), "g".into(), vec!["t".into()]);
    let (mut engine, id) =
        (Engine::new(Arc::new(Plan::new(settings).unwrap()), now(), 0), PartitionId { topic: 0, partition: 0 });
    let commits = [(0, Commit { offset: COMMITTED, metadata: Vec::new() })].into();
    engine.handle_assigned(&[Assignment { partition_count: 1, partitions: vec![0], commits, ..Assignment::default() }]);
    let record = |offset: usize, headers: &Headers| Fetched {
        offset: offset as i64,
        timestamp: 0,
        payload: Payload::new(None, Some(&offset.to_be_bytes()), headers),
    };
    let mut log = Vec::new();
    for line in bytes.split(|&byte| byte == b'\n') {
        let mut headers = Headers::default();
        headers.push(journal::HEADER.as_bytes(), Some(line));
        log.push(record(log.len(), &headers));
    }
    engine.handle_journal_read(Reading::Tail, id, 0, log.clone());
    let mut called = std::collections::BTreeSet::new();
    loop {
        while let Some(call) = engine.poll_call() {
            assert!(called.insert(call.delivery.record.payload.value().unwrap().to_vec()));
            engine.handle_call_ended(call.id, Outcome::Handled(Vec::new()));
        }
        match engine.poll_action() {
            Some(Action::Commit(_)) => engine.handle_commit_ended(&[]),
            Some(Action::Read(Reading::Sweep, _, Some(from))) => {
                engine.handle_journal_read(Reading::Sweep, id, 0, log[from as usize..].to_vec())
            }
            Some(Action::Append(_, appends)) => {
                for append in appends {
                    let mut headers = Headers::default();
                    append.headers().for_each(|header| headers.push(header.name, header.value));
                    log.push(record(log.len(), &headers));
                    engine.handle_journal_read(Reading::Tail, id, 0, log.last().cloned());
                }
            }
            Some(_) => {}
            None => break,
        }
    }
    engine.status();
}

/// As a record's headers, through each form that they travel in, and as an HTTP response's.
pub fn headers(bytes: &[u8]) {
    let parts: Vec<_> = bytes.split(|&byte| byte == b'|').collect();
    let given: Vec<_> = parts.chunks(2).map(|pair| Header { name: pair[0], value: pair.get(1).copied() }).collect();
    let mut packed = Headers::default();
    given.iter().for_each(|header| packed.push(header.name, header.value));
    let payload = Payload::new(parts.get(1).copied(), parts.get(2).copied(), &packed);
    assert!(payload.headers().eq(given.iter().copied()));

    let is_printable = |bytes: &[u8]| bytes.iter().all(|byte| (b' '..=b'~').contains(byte));
    for &header in &given {
        let mut encoded = Vec::new();
        http::encode_header(header, &mut encoded);
        let mut decoded = encoded
            .splitn(2, |&byte| byte == b'=')
            .map(|part| percent_encoding::percent_decode(part).collect::<Vec<_>>());
        assert_eq!((decoded.next().as_deref(), decoded.next().as_deref()), (Some(header.name), header.value));
        assert!(is_printable(&encoded));
    }
    assert!(
        parts.iter().all(|part| is_printable(part) || !(http::is_content_type(part) || http::is_traceparent(part)))
    );

    // A record's line, sent back as a record to emit, is that record.
    let source = Arc::new(Source::new("g", "t".into(), 0, 0));
    let mut line = Vec::new();
    write_record(
        1,
        &Delivery {
            source,
            record: Fetched { offset: 0, timestamp: 0, payload: payload.clone() },
            attempt: 1,
            delivery_count: 0,
        },
        &mut line,
    );
    assert_eq!(line.iter().position(|&byte| byte == b'\n'), Some(line.len() - 1));
    let mut record: serde_json::Map<_, _> = serde_json::from_slice(&line).unwrap();
    record.retain(|name, _| ["topic", "key", "value", "headers"].iter().any(|kept| name.starts_with(kept)));
    let answer = serde_json::json!({"verdict": "ok", "emit": [record]}).to_string();
    assert!(Answer::parse(answer.as_bytes(), None).result.unwrap()[0].payload() == payload);

    let text = |index: usize| str::from_utf8(parts.get(index)?).ok();
    let failure =
        Response { status: 500, retry_after: text(0), verdict: text(1), error: text(2), body: bytes }.failure(now());
    assert!(
        failure.verdict != Some(Verdict::Ok)
            || text(1).is_some_and(|verdict| verdict.trim().eq_ignore_ascii_case("ok"))
    );
}

/// As a line on a child's stdout. Only an object that says so is a success, and only for the id that it names.
pub fn child_answer(bytes: &[u8]) {
    let Answer { id, result } = Answer::parse(bytes, None);
    let batch = read_batch_answers(&[b"[", bytes, b"]"].concat(), 7).unwrap_or_default();
    assert!(
        batch.iter().all(Result::is_err)
            || bytes.to_ascii_lowercase().windows(2).any(|it| it == b"ok")
            || bytes.contains(&b'\\')
    );
    // This parser is stricter than ours about what lies in fields that we ignore.
    let Ok(json) = serde_json::from_slice::<serde_json::Value>(bytes) else { return };
    assert!(id.is_none() || json["id"].as_u64() == id);
    assert!(
        result.is_err() || json["verdict"].as_str().is_some_and(|verdict| verdict.trim().eq_ignore_ascii_case("ok"))
    );
}
