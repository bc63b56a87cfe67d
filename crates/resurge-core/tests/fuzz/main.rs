//! The fuzz targets, on seeded mutations of sound inputs.

mod targets;

use base64::Engine;
use resurge_core::policy::History;
use resurge_core::progress::{Hole, ProgressMap, Standing};
use resurge_core::verdict::Reason;

fn mutate(target: fn(&[u8]), samples: &[&[u8]]) {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..10_000 {
        let mut bytes = samples[rng.usize(..samples.len())].to_vec();
        for _ in 0..rng.usize(..4) {
            let (position, other) = (rng.usize(..bytes.len()), rng.usize(..bytes.len()));
            match rng.usize(..5) {
                0 => bytes[position] ^= 1 << rng.u32(..8),
                1 => bytes.insert(position, rng.u8(..)),
                2 => bytes.insert(position, bytes[other]),
                3 => bytes[position..].iter_mut().take(rng.usize(..12)).for_each(|byte| *byte = 0),
                _ => bytes.truncate(position + 1),
            }
        }
        target(&bytes);
    }
}

#[test]
fn foreign_or_damaged_metadata_never_skips_a_record_or_panics() {
    let standings = [Standing::Due(targets::now()), Standing::GivenUp { reason: Reason::Expired, rule: Some(1) }];
    let failed = standings.map(|standing| Some((History::new(targets::now()), standing)));
    let holes = [(0, failed[0]), (1, None), (9, failed[1])]
        .map(|(step, failed)| Hole { offset: targets::COMMITTED + step, failed });
    let text = ProgressMap { holes: holes.into(), end: targets::COMMITTED + 20, ..ProgressMap::default() }
        .encode(targets::now());
    let sealed = base64::engine::general_purpose::URL_SAFE_NO_PAD.decode(&text["resurge1:".len()..]).unwrap();
    mutate(targets::progress_map, &[text.as_bytes(), &sealed[..sealed.len() - 4], b"{\"host\":\"spring\"}"]);
}

#[test]
fn any_headers_travel_reversibly_and_none_panics() {
    let trace = b"traceparent|00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01|content-type|text/plain; a=b";
    mutate(targets::headers, &[trace, b"Fri, 01 Jan 2027 00:00:07 GMT|ok|Error", b"5||\xff\0=%|\r\n"]);
}

#[test]
fn no_line_from_a_child_is_a_success_unless_it_says_so() {
    let emit =
        br#"{"id":7,"verdict":"ok","emit":[{"topic":"t","key_base64":"/w==","headers":[{"name":"a","value":null}]}]}"#;
    mutate(
        targets::child_answer,
        &[emit, br#"{"id":7,"error":"E","message":"m","after_ms":5e300}"#, br#"[7,"ok",null,null,null,null]"#],
    );
}

#[test]
fn no_journal_panics_its_reader_or_has_a_record_called_twice() {
    let entries = "1 claim 1 t g\n1 parked 0 0 - 5 42 -1\n1 parked 0 1 1 5 42 -1 9 3 2 1 7 0 due 8 A B 1 m\n\
        1 parked 0 2 - 5 43 0 9 3 2 1 7 3 named 1\n1 parked 0 3 - 5 44 0 9 3 2 1 7 0 expired 2\n1 claim 2 t g\n1 done 5 0 2\n\
        1 request 9 88 77 3 2 - 5 42 -1 9 3 2 1 7 0 due 8 A B 1 m\n1 withdrawal 88";
    mutate(targets::journal, &[entries.replace(' ', "\t").as_bytes()]);
}
