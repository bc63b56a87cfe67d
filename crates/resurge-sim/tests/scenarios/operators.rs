//! Orders, redrives, stalls and alerts.

use resurge_core::control::{Command, Scope};
use resurge_core::record::{Headers, Payload};
use resurge_core::settings::{GroupType, Ordering};
use resurge_sim::history::Position;

use crate::support::*;

type Mode = fn(&mut Settings);

const MODES: [Mode; 3] = [
    |_| {},
    |settings| settings.guarantee = Guarantee::ExactlyOnce,
    |settings| (settings.group_type, settings.ordering) = (GroupType::Share, Ordering::None),
];

const RESUME: Command =
    Command::Resume { scope: Scope { topics: Vec::new(), partitions: Vec::new() }, ends_outage: false };

impl Run {
    fn in_mode(mode: Mode, retry: Retry) -> Self {
        let mut run = Self::new(|settings| {
            mode(settings);
            settings.retry = retry;
        });
        run.pass(1000);
        run
    }

    fn order(&mut self, command: Command) {
        self.world.order(&self.plan, command);
        self.pass(2000);
    }

    fn skip(&mut self, offset: i64, is_saved: bool) {
        let target = self.world.target(&self.plan, Position { partition: FIRST, offset }).unwrap();
        self.order(Command::Skip { target, is_saved });
    }

    fn redrive(&mut self, offset: i64, key: &str, value: &str) {
        let payload = Payload::new(Some(key.as_bytes()), Some(value.as_bytes()), &Headers::default());
        self.world.redrive(&self.plan, Position { partition: FIRST, offset }, &payload);
    }

    fn offsets(&self) -> Vec<i64> {
        self.calls().into_iter().map(|(_, offset, _)| offset).collect()
    }

    fn alerts(&self) -> Vec<AlertKind> {
        self.world.handlers.alerts.iter().map(|alert| alert.kind).collect()
    }
}

fn hourly() -> Retry {
    Retry::default().initial(seconds(3600)).max(seconds(3600))
}

#[test]
fn a_pause_holds_through_a_restart_and_a_shorter_pause_until_a_resume_or_its_time() {
    for (mode, until) in MODES.into_iter().flat_map(|mode| [(mode, None), (mode, Some(100))]) {
        let mut run = Run::in_mode(mode, Retry::default());
        let until = until.map(|after| (run.world.now() + seconds(after)).millis());
        run.order(Command::Pause { scope: Scope::default(), until });
        run.order(Command::Pause { scope: Scope::default(), until: Some((run.world.now() + seconds(1)).millis()) });
        run.produce(FIRST, "k", "ok");
        run.pass(30_000);
        run.restart();
        run.pass(60_000);
        assert!(run.calls().is_empty() && run.status().stalls.is_empty() && run.status().guards[0].paused);
        if until.is_none() {
            run.order(RESUME)
        } else {
            run.pass(10_000)
        }
        assert_eq!((run.offsets(), run.alerts()), (vec![0], vec![]));
        run.assert_promises_hold_once_settled();
    }
}

#[test]
fn one_partition_can_be_paused_or_resumed_alone() {
    let mut run = Run::new(|_| {});
    let only = |partition| Scope { topics: Vec::new(), partitions: vec![partition] };
    let paused = |run: &Run| Vec::from_iter(run.status().partitions.iter().map(|it| it.paused));
    run.order(Command::Pause { scope: only(1), until: None });
    [FIRST, SECOND].into_iter().for_each(|partition| run.produce(partition, "k", "ok"));
    run.pass(1000);
    assert_eq!((run.calls().len(), paused(&run)), (1, vec![false, true]));
    run.order(Command::Pause { scope: Scope::default(), until: None });
    run.order(Command::Resume { scope: only(1), ends_outage: false });
    assert_eq!((run.calls().len(), paused(&run)), (2, vec![true, false]));
}

#[test]
fn a_record_is_skipped_wherever_it_waits_and_its_key_goes_on() {
    let waits = [hourly(), hourly().park_after(seconds(7200)), Retry::default().attempts(1).give_up(GiveUp::Hold)];
    for (mode, retry) in MODES.into_iter().flat_map(|mode| waits.clone().map(|retry| (mode, retry))) {
        for (is_saved, restarts) in [(false, false), (true, false), (false, true)] {
            let mut run = Run::in_mode(mode, retry.clone());
            ["retry", "ok"].into_iter().for_each(|value| run.produce(FIRST, "k", value));
            run.pass(5000);
            restarts.then(|| run.stop());
            run.skip(0, is_saved);
            restarts.then(|| run.start());
            run.pass(3000);
            assert_eq!(run.offsets(), [0, 1]);
            assert_eq!(run.dead_letters(), if is_saved { vec![] } else { vec![(0, Reason::Operator)] });
            assert!(run.status().partitions.iter().all(|it| it.held + it.parked + it.unfinished == 0));
            run.assert_promises_hold_once_settled();
        }
    }
}

#[test]
fn orders_reach_records_that_only_the_retry_topic_has() {
    for retry in [hourly(), Retry::default().attempts(1).give_up(GiveUp::Hold)] {
        let mut run = Run::new(|settings| (settings.retry, settings.memory) = (retry, 4 << 20));
        run.script(|now, call| (call.record.offset % 2 == 0 && now < seconds(20)).then(|| failure(Verdict::Retry)));
        (0..600).for_each(|key| run.produce(FIRST, key, &"x".repeat(10_000)));
        run.pass(20_000);
        assert!(run.status().partitions[0].unfinished < 100 && run.status().partitions[0].parked == 300);
        run.skip(500, false);
        let target = run.world.target(&run.plan, Position { partition: FIRST, offset: 502 });
        run.order(Command::RetryNow { scope: Scope::default(), target });
        assert_eq!((&run.offsets()[600..], run.dead_letters()), (&[502][..], vec![(500, Reason::Operator)]));
        run.order(Command::RetryNow { scope: Scope::default(), target: None });
        assert_eq!((run.calls().len(), run.status().partitions[0].held), (899, 0));
        run.assert_promises_hold_once_settled();
    }
}

#[test]
fn an_old_order_neither_ends_a_later_wait_nor_skips_a_redrive() {
    let mut run = Run::with_retry(hourly());
    run.produce(FIRST, "k", "retry");
    run.pass(1000);
    run.order(Command::RetryNow { scope: Scope::default(), target: None });
    run.restart();
    run.pass(10_000);
    assert_eq!(run.attempts(), [1, 2]);
    run.skip(0, false);
    run.redrive(0, "k", "ok");
    run.pass(2000);
    assert_eq!((run.attempts(), run.dead_letters()), (vec![1, 2, 1], vec![(0, Reason::Operator)]));
}

#[test]
fn a_redrive_follows_the_waiting_records_of_its_key_even_with_the_same_offset() {
    for mode in &MODES[..2] {
        let mut run = Run::in_mode(*mode, Retry::default().initial(seconds(3)).jitter(0.0));
        run.script(|_, call| (call.attempt == 1 && call.source.redrives() == 0).then(|| failure(Verdict::Retry)));
        run.produce(FIRST, "k", "ok");
        run.pass(1000);
        run.redrive(0, "k", "ok");
        run.pass(1000);
        assert_eq!(run.attempts(), [1]);
        run.pass(2000);
        assert_eq!((run.attempts(), run.status().partitions[0].parked), (vec![1, 2, 1], 0));
    }
}

#[test]
fn a_redrive_waits_for_a_member_and_is_never_dropped_unseen() {
    for mode in MODES {
        let mut run = Run::in_mode(mode, Retry::default().give_up(GiveUp::Skip));
        run.stop();
        run.redrive(Position::REDRIVEN, "k", "invalid");
        run.start();
        run.assert_promises_hold_once_settled();
        assert_eq!(run.dead_letters(), [(Position::REDRIVEN, Reason::Invalid)]);
    }
}

#[test]
fn a_resume_releases_the_limit_and_tries_what_it_held() {
    for mode in MODES {
        let mut run = Run::new(|settings| {
            mode(settings);
            settings.dead_letter.limit = Some(0.01);
        });
        run.script(|now, _| (now < seconds(30)).then(|| failure(Verdict::Invalid)));
        (0..100).for_each(|key| run.produce(FIRST, key, "ok"));
        run.pass(30_000);
        assert!(run.status().guards[0].over_limit && run.alerts().contains(&AlertKind::LimitReached));
        run.order(RESUME);
        run.pass(5000);
        assert_eq!((run.status().handled, run.dead_letters().len(), run.status().stalls.len()), (90, 10, 0));
    }
}

#[test]
fn only_a_resume_that_says_so_ends_an_outage() {
    let mut run = Run::with_retry(Retry::default().attempts(2));
    (0..30).for_each(|key| run.produce(FIRST, key, "retry"));
    run.pass(20_000);
    run.order(RESUME);
    assert!(run.dead_letters().is_empty() && run.status().stalls[0].cause.contains("outage"));
    run.order(Command::Resume { scope: Scope::default(), ends_outage: true });
    run.assert_promises_hold_once_settled();
    assert_eq!(run.dead_letters().len(), 30);
}

#[test]
fn an_idle_topic_a_slow_call_and_retries_that_are_not_due_raise_nothing() {
    for mode in MODES {
        let mut run = Run::new(|settings| {
            mode(settings);
            (settings.retry, settings.handler.timeout) = (hourly(), Some(seconds(60)));
        });
        run.pass(120_000);
        ["retry", "retry", "ok", "slow"]
            .into_iter()
            .zip(["a", "b", "a", "c"])
            .for_each(|(value, key)| run.produce(FIRST, key, value));
        for _ in 0..60 {
            run.pass(5000);
            assert!(
                run.status().partitions.iter().all(|it| it.overdue == 0 && it.lag.is_none_or(|lag| lag.records == 0))
            );
        }
        assert_eq!(run.alerts(), []);
    }
}

#[test]
fn a_held_record_and_writes_that_fail_are_stalls_until_they_end() {
    let mut run = Run::with_retry(Retry::default().give_up(GiveUp::Hold));
    run.produce(FIRST, "k", "invalid");
    run.pass(12_000);
    assert_eq!(run.status().stalls[0].cause, "t/0: 1 records are held for an operator");
    run.skip(0, true);
    assert_eq!(run.alerts(), [AlertKind::Stalled, AlertKind::Moving]);

    for mode in &MODES[..2] {
        let mut run = Run::new(|settings| {
            mode(settings);
            settings.create_topics = false;
        });
        run.world.inject(Fault::DeleteDeadLetterTopic);
        ["invalid", "ok"].into_iter().for_each(|value| run.produce(FIRST, "k", value));
        run.pass(120_000);
        assert_eq!(run.alerts(), [AlertKind::DeadLetterWriteFails, AlertKind::Stalled]);
        assert!(run.status().stalls[0].cause.contains("t/0@0"));
        run.skip(0, true);
        run.pass(10_000);
        assert_eq!((run.offsets(), run.alerts().pop()), (vec![0, 1], Some(AlertKind::Moving)));
        run.assert_promises_hold_once_settled();
    }
}

#[test]
fn a_storm_is_a_few_alerts_and_none_has_a_private_message() {
    let mut run = Run::new(|_| {});
    run.script(|_, call| {
        let error = format!("Error{}", call.record.offset % 50);
        Some(Failure::new(error, format!("card {} is secret", call.record.offset)).private().verdict(Verdict::Invalid))
    });
    for number in 0..6000 {
        run.produce(FIRST, number, "ok");
        run.pass(50);
    }
    let alerts = &run.world.handlers.alerts;
    let causes = alerts.iter().filter(|alert| alert.kind == AlertKind::NewCause);
    assert!(alerts.len() <= 6 && run.alerts().contains(&AlertKind::RisingRate), "{alerts:?}");
    assert_eq!(causes.map(|alert| alert.count).sum::<usize>(), 50);
    assert!(alerts.iter().all(|alert| !alert.text.contains("secret") && alert.text.len() < 1000));
}

#[test]
fn an_outage_a_killer_and_lost_offsets_are_announced() {
    let mut run = Run::new(|_| {});
    run.script(|now, _| (now < seconds(30)).then(|| failure(Verdict::Retry)));
    (0..30).for_each(|key| run.produce(FIRST, key, "ok"));
    run.pass(60_000);
    assert_eq!(run.alerts(), [AlertKind::OutageBegan, AlertKind::OutageEnded]);

    run.stop();
    (0..5).for_each(|key| run.produce(FIRST, key, "ok"));
    run.world.inject(Fault::Retention(FIRST, 33));
    run.supervise(3);
    assert_eq!(run.alerts().pop(), Some(AlertKind::OffsetsLost));

    run.produce(FIRST, "killer", "kill");
    for key in 0..20 {
        run.produce(FIRST, key, "ok");
        run.supervise(4);
    }
    assert!(run.alerts().contains(&AlertKind::Killer));
}
