//! The progress map's encoding.

use proptest::prelude::*;
use resurge_core::policy::{History, Suspicion};
use resurge_core::progress::{Hole, LENGTH_MAX, Parked, ProgressMap, Standing, Unusable};
use resurge_core::time::Time;
use resurge_core::verdict::Reason;

mod seeded;

const NOW: u64 = 1_798_761_600_000;

fn at(millis: u64) -> Time {
    Time::from_millis(millis)
}

fn sample(now: u64) -> ProgressMap {
    let history =
        History { attempts: 3, immediates: 2, backoffs: 1, first_failure: at(now - 5000), suspicion: Suspicion::NONE };
    let suspect = History {
        suspicion: Suspicion { is_suspect: true, has_died_alone: false, is_witnessed: true },
        ..History::BLANK
    };
    let holes = vec![
        Hole { offset: 1000, failed: Some((history, Standing::Due(at(now + 1500)))) },
        Hole { offset: 1001, failed: None },
        Hole { offset: 1002, failed: Some((history, Standing::Due(at(now + 1500)))) },
        Hole { offset: 1200, failed: Some((history, Standing::GivenUp { reason: Reason::Exhausted, rule: Some(2) })) },
        Hole { offset: 1300, failed: Some((suspect, Standing::Named { is_alone: true })) },
    ];
    let (last_success, parked) =
        (Some(at(now - 9000)), Some(Parked { count: 7, topic: "orders-billing-retry".into() }));
    ProgressMap { topic: 0xdead_beef, began: 12, holes, end: 1500, is_in_use: true, crashes: 2, last_success, parked }
}

/// Groups have this stored, so every later release must read it.
const VERSION_1: &str = "resurge1:3q2-7wB9I0AAAAAANFnReoAgH10AAAoQKN7kyMrk5lrE0tjY0tzOWuTK6OTyagAAMgEAAAYAAAALudgMZAAAZAIAAAwQAAAAZAyIAAAAA____sAAAAAI_dSi9w";

#[test]
fn the_golden_sample_of_version_1_is_read_whole() {
    assert_eq!(sample(NOW).encode(at(NOW)), VERSION_1);
    assert_eq!(ProgressMap::decode(1000, VERSION_1.as_bytes(), at(NOW)), Ok(sample(NOW)));
}

#[test]
fn a_clock_that_is_behind_the_writers_lengthens_no_wait() {
    let behind = NOW - 3_600_000;
    assert_eq!(ProgressMap::decode(1000, VERSION_1.as_bytes(), at(behind)), Ok(sample(behind)));
}

#[test]
fn a_map_for_another_offset_or_with_any_character_changed_is_refused() {
    assert_eq!(ProgressMap::decode(999, VERSION_1.as_bytes(), at(NOW)), Err(Unusable::Moved));
    for position in 0..VERSION_1.len() {
        for byte in (0..=u8::MAX).filter(|&byte| byte != VERSION_1.as_bytes()[position]) {
            let mut changed = VERSION_1.as_bytes().to_vec();
            changed[position] = byte;
            assert!(ProgressMap::decode(1000, &changed, at(NOW)).is_err());
        }
        assert!(ProgressMap::decode(1000, &VERSION_1.as_bytes()[..position], at(NOW)).is_err());
    }
}

#[test]
fn two_thousand_scattered_holes_fit() {
    let holes = (0..2000).map(|number| Hole { offset: number * 30, failed: None }).collect();
    assert!(!ProgressMap { holes, end: 100_000, ..ProgressMap::default() }.fit(LENGTH_MAX, at(NOW)));
}

fn maps() -> impl Strategy<Value = ProgressMap> {
    let standing = prop_oneof![
        (0..1_u64 << 33, 0..33).prop_map(|(wait, shift)| wait >> shift).prop_map(|wait| Standing::Due(at(NOW + wait))),
        (0..4_usize, prop::option::of(0..1000_usize))
            .prop_map(|(reason, rule)| Standing::GivenUp { reason: Reason::ALL[reason], rule }),
        any::<bool>().prop_map(|is_alone| Standing::Named { is_alone }),
    ];
    let history = (prop_oneof![9 => 0..3_u32, 1 => 0..=1_000_000_u32], 0..16_u8, any::<u8>(), 0..16_000_000_u64)
        .prop_map(|(attempts, immediates, backoffs, age)| History {
            attempts,
            immediates,
            backoffs,
            first_failure: at(NOW - age * 1000),
            suspicion: Suspicion {
                is_suspect: age % 7 == 0,
                has_died_alone: age % 14 == 0,
                is_witnessed: age % 21 == 0,
            },
        });
    let distance = || prop_oneof![1..3_i64, 1..1000_i64, 1..1_i64 << 50];
    let holes = prop::collection::vec((distance(), prop::option::weighted(0.3, (history, standing))), 0..700);
    (any::<u32>(), any::<u32>(), -1..i64::MAX / 2, holes, distance()).prop_map(
        |(topic, began, mut offset, holes, last)| {
            let place = |(distance, failed)| {
                offset += distance;
                Hole { offset, failed }
            };
            let holes = holes.into_iter().map(place).collect();
            let parked =
                (topic % 2 == 1).then(|| Parked { count: topic, topic: "r".repeat(1 + began as usize % 9).into() });
            ProgressMap {
                topic,
                began,
                holes,
                end: offset + last,
                crashes: topic as u8 % 4,
                parked,
                ..ProgressMap::default()
            }
        },
    )
}

proptest! {
    #![proptest_config(seeded::config())]

    #[test]
    fn a_map_comes_back_as_it_was_written(map in maps()) {
        prop_assert_eq!(ProgressMap::decode(map.base(), map.encode(at(NOW)).as_bytes(), at(NOW)), Ok(map));
    }

    #[test]
    fn a_map_that_is_fitted_whole_forgets_only_failures(map in maps(), length in 128..=LENGTH_MAX) {
        let (mut fitted, mut bare) = (map.clone(), map.clone());
        bare.holes.iter_mut().for_each(|hole| hole.failed = None);
        fitted.fit_whole(length, at(NOW));
        prop_assert!(fitted.encode(at(NOW)).len() <= length || fitted == bare);
        fitted.holes.iter_mut().for_each(|hole| hole.failed = None);
        prop_assert_eq!(fitted, bare);
    }

    #[test]
    fn a_fitted_map_keeps_attempts_hastens_nothing_and_calls_nothing_finished_that_is_not(map in maps(), length in 128..=LENGTH_MAX) {
        let mut fitted = map.clone();
        prop_assert_eq!(fitted.fit(length, at(NOW)), fitted.end < map.end);
        prop_assert!(fitted.encode(at(NOW)).len() <= length);
        prop_assert_eq!(fitted.base(), map.base());
        prop_assert_eq!(map.holes.iter().filter(|hole| hole.offset < fitted.end).count(), fitted.holes.len());
        for (exact, hole) in map.holes.iter().zip(&fitted.holes) {
            let attempts = |hole: &Hole| (hole.offset, hole.failed.map(|(history, _)| history.attempts));
            prop_assert_eq!(attempts(exact), attempts(hole));
            if let (Some((exact, exact_standing)), Some((history, standing))) = (exact.failed, hole.failed) {
                prop_assert!(history.first_failure >= exact.first_failure);
                prop_assert!(standing == exact_standing || matches!((exact_standing, standing), (Standing::Due(exact), Standing::Due(due)) if due > exact && due.since(at(NOW)) < (8 * exact.since(at(NOW))).max(std::time::Duration::from_secs(60))));
            }
        }
    }
}
