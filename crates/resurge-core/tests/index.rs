//! The index of dead letters, against a plain list of them.

use std::collections::BTreeMap;
use std::time::Duration;

use proptest::prelude::*;
use resurge_core::letters::{Index, Letter, Place, Selection, State, States, Stored, Summary};
use resurge_core::record::{Fetched, Header, Payload};
use resurge_core::time::Time;

mod seeded;

const NOW: u64 = 1_798_761_600_000;

fn record(offset: i64, age_minutes: u64, error: &str) -> Fetched {
    let headers = [("resurge.version", "1"), ("resurge.error", error)];
    let headers = headers.iter().map(|(name, value)| Header { name: name.as_bytes(), value: Some(value.as_bytes()) });
    Fetched {
        offset,
        timestamp: (NOW - 60_000 * age_minutes) as i64,
        payload: Payload::new(None, None, &headers.collect()),
    }
}

fn letter(partition: usize, record: &Fetched) -> Letter<'_> {
    Letter::read(Place { topic: "dlt".into(), topic_id: 9, partition: partition as i32, offset: record.offset }, record)
}

/// Causes that end at the same time may have different examples.
fn counts(mut summary: Summary) -> serde_json::Value {
    summary.causes.iter_mut().for_each(|cause| cause.example.clear());
    serde_json::json!(summary)
}

proptest! {
    #![proptest_config(seeded::config())]

    /// A round brings letters, as (partition, age, error, whether discarded), and retention then takes some of partition 0.
    #[test]
    fn its_summary_and_its_windows_follow_arrivals_in_any_order_of_time_discards_and_retention(
        rounds in prop::collection::vec((prop::collection::vec((0..3_usize, 0..70_u64, "[abc]", any::<bool>()), 0..30), 0..5_i64), 1..5),
        (len, gap) in (1..20_usize, 0..4_i64),
    ) {
        let (mut index, mut states, now) = (Index::default(), States::default(), Time::from_millis(NOW));
        let (mut logs, mut start) = ([const { Vec::new() }; 3], 0);
        for (arrivals, expired) in rounds {
            for (partition, age, error, is_discarded) in arrivals {
                let log: &mut Vec<_> = &mut logs[partition];
                log.push(record(log.len() as i64, age, &error));
                if is_discarded {
                    states.assume(&letter(partition, &log[log.len() / 2]).place, State::Discarded);
                }
            }
            start = (start + expired).min(logs[0].len() as i64);
            let bounds = vec![start..logs[0].len() as i64, 0..logs[1].len() as i64, 0..logs[2].len() as i64];
            let with_states = |partition: usize, offsets: std::ops::Range<i64>| {
                let letters = offsets.map(|offset| letter(partition, &logs[partition][offset as usize]));
                Vec::from_iter(letters.map(|letter| Letter { state: states.of(&letter), ..letter }))
            };
            let stored = Vec::from_iter((0..3).flat_map(|partition| with_states(partition, bounds[partition].clone())));
            for (partition, unread) in index.align(&[Stored { topic: "dlt".into(), topic_id: 9, bounds }]).remove(0).into_iter().enumerate() {
                unread.for_each(|offset| index.add(&letter(partition, &logs[partition][offset as usize])));
            }
            index.settle(&states, true);

            let mut expected = Summary::default();
            stored.iter().for_each(|letter| expected.add(letter, now));
            prop_assert_eq!(counts(index.summary(now)), counts(expected.finish()));
            let minutes = (0..60).rev().map(|age| stored.iter().filter(|it| it.time as u64 == NOW - 60_000 * age).count() as u64);
            prop_assert_eq!(index.arrivals(now, Duration::from_secs(60), 60), Vec::from_iter(minutes));

            let mut selection = Selection::default();
            (selection.states, selection.since) = (vec![State::Open], Some(now.minus(Duration::from_secs(3000))));
            let (mut listed, mut before) = (Vec::new(), None);
            while let Some(window) = index.window(&selection, before, len, gap) {
                let stretches = window.stretches.iter().flat_map(|((_, partition), all)| all.iter().map(move |it| (*partition, it)));
                let read = stretches.flat_map(|(partition, offsets)| with_states(partition as usize, offsets.clone()));
                let found = BTreeMap::from_iter(read.filter(|it| selection.matches(it)).filter_map(|it| Some((window.cursor(&it)?, it))));
                listed.extend(found.into_values().rev().map(|it| (it.time, it.place.partition, it.place.offset)));
                before = Some(window.last);
            }
            let mut newest = Vec::from_iter(stored.iter().filter(|it| selection.matches(it)).map(|it| (it.time, it.place.partition, it.place.offset)));
            newest.sort_unstable_by(|one, other| other.cmp(one));
            prop_assert_eq!((index.count(&selection, None), listed), (newest.len() as u64, newest));
        }
    }
}
