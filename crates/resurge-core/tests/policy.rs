//! The ladder, step by step.

use std::time::Duration;

use proptest::prelude::*;
use resurge_core::plan::Plan;
use resurge_core::policy::{History, Policy, Step};
use resurge_core::settings::{Retry, Rule, Settings};
use resurge_core::time::Time;
use resurge_core::verdict::{Failure, Reason, Verdict};

mod seeded;

fn policy(retry: Retry, rules: Vec<Rule>) -> Policy {
    let mut settings = Settings::default();
    (settings.brokers, settings.group, settings.topics) = ("b".into(), "g".into(), vec!["t".into()]);
    (settings.retry, settings.rule) = (retry, rules);
    Plan::new(settings).unwrap().topics.remove(0).policy
}

/// The waits in milliseconds, without jitter, and the step that ends them.
fn climb(retry: Retry, verdicts: impl IntoIterator<Item = (Verdict, Option<u64>)>) -> (Vec<u128>, Option<Step>) {
    let (ladder, mut now) = (policy(retry, Vec::new()).ladder, Time::default());
    let (mut history, mut waits) = (History::new(now), Vec::new());
    for (verdict, after) in verdicts {
        match ladder.step(verdict, after.map(Duration::from_secs), &mut history, now, 0.0) {
            Step::Wait(wait) => {
                waits.push(wait.as_millis());
                now = now + wait;
            }
            end => return (waits, Some(end)),
        }
    }
    (waits, None)
}

#[test]
fn by_default_a_transient_failure_gets_two_retries_at_once_and_ten_calls_in_all() {
    let (waits, end) = climb(Retry::default(), [(Verdict::Transient, None); 20]);
    assert_eq!(waits, [0, 0, 1000, 2000, 4000, 8000, 16_000, 32_000, 64_000]);
    assert_eq!(end, Some(Step::GiveUp(Reason::Exhausted)));
}

#[test]
fn unavailable_uses_no_attempt_and_ends_at_the_deadline() {
    let retry = Retry::default().attempts(2).max(Duration::from_secs(4)).deadline(Duration::from_secs(12));
    let ended = climb(retry, [(Verdict::Unavailable, None); 20]);
    assert_eq!(ended, (vec![1000, 2000, 4000, 4000, 4000], Some(Step::GiveUp(Reason::Expired))));
}

#[test]
fn an_asked_wait_is_the_least_up_to_max_or_for_later_up_to_the_deadline() {
    let asked = [(Verdict::Transient, Some(5)), (Verdict::Retry, Some(u64::MAX)), (Verdict::Later, Some(3600))];
    let (waits, _) = climb(Retry::default(), asked.into_iter().chain([(Verdict::Later, Some(u64::MAX))]));
    assert_eq!(waits, [5000, 300_000, 3_600_000, 86_400_000 - 3_905_000]);
}

#[test]
fn a_wait_that_uses_no_attempt_is_never_a_hot_loop() {
    let (waits, _) =
        climb(Retry::default().initial(Duration::ZERO), [(Verdict::Unavailable, None), (Verdict::Later, Some(0))]);
    assert_eq!(waits, [10, 20]);
    let (waits, _) = climb(Retry::default().initial(Duration::ZERO), [(Verdict::Unavailable, None); 9]);
    assert_eq!(waits[5..], [320, 640, 1000, 1000]);
}

#[test]
fn a_stated_verdict_beats_rules_which_beat_built_in_names_which_beat_the_fallback() {
    let rule = |status: &[u16], error: &str, verdict| {
        let mut rule = Rule::default().verdict(verdict);
        (rule.status, rule.error) = (status.to_vec(), Some(error.to_owned()));
        rule
    };
    let rules = vec![rule(&[409], "*Conflict*", Verdict::Ok), rule(&[], "IllegalStateException", Verdict::Transient)];
    let policy = policy(Retry::default(), rules);
    let failure = |status, error: &str| {
        let mut failure = Failure::new(error, "");
        failure.status = Some(status);
        failure
    };
    assert_eq!(policy.classify(&failure(409, "com.shop.ConflictException")), (Verdict::Ok, Some(0)));
    assert_eq!(policy.classify(&failure(500, "com.shop.ConflictException")), (Verdict::Retry, None));
    assert_eq!(policy.classify(&failure(409, "Conflict").verdict(Verdict::Stop)), (Verdict::Stop, None));
    assert_eq!(policy.classify(&failure(500, "java.lang.IllegalStateException")), (Verdict::Transient, Some(1)));
    assert_eq!(policy.classify(&failure(500, "java.lang.ArrayIndexOutOfBoundsException")), (Verdict::Invalid, None));
    assert_eq!(policy.classify(&failure(500, "asyncpg.SerializationError")), (Verdict::Retry, None));
}

proptest! {
    #![proptest_config(seeded::config())]

    #[test]
    fn a_delay_stays_within_its_jitter_and_never_passes_max(
        initial in 0..5000_u64, extra in 0..1_000_000_u64, multiplier in 1.0..1000.0_f64,
        jitter in 0.0..=1.0_f64, draw in 0.0..=1.0_f64, backoffs: u8,
    ) {
        let (initial, max) = (Duration::from_millis(initial), Duration::from_millis(initial + extra));
        let ladder = policy(Retry::default().initial(initial).max(max).multiplier(multiplier).jitter(jitter), Vec::new()).ladder;
        let wait = |draw| {
            let mut history = History { backoffs, ..History::new(Time::default()) };
            let Step::Wait(wait) = ladder.step(Verdict::Retry, None, &mut history, Time::default(), draw) else { panic!() };
            wait
        };
        let rounding = Duration::from_nanos(2);
        prop_assert!(wait(0.0) <= max && wait(0.0) + rounding >= initial);
        prop_assert!(wait(draw) <= wait(0.0) && wait(draw) + rounding >= wait(0.0).mul_f64(1.0 - jitter));
    }
}
