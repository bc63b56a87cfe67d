//! A chaos run in a share group, judged by how each record ended.
//!
//! The broker doesn't tell when it took an acknowledgement or let a lock lapse, so what depends on that is left to
//! the simulator.

use std::collections::BTreeSet;

use resurge::Reason;
use resurge_sim::check::{Conditions, check_some};
use resurge_sim::history::Event;

use super::Chaos;
use super::evidence::{answers, now, payload, position, produced};

/// Panics unless each record was handled, or is dead-lettered for its own failures, and gives the run's figures.
pub fn judge(chaos: &Chaos<'_>) -> String {
    let (topic, server, plan) = (chaos.topic, &chaos.handler.server, chaos.plan());
    let letters = topic.assert_share_drained(|| server.handled());
    let mut history = produced(topic);
    let fails = |(_, event): &(_, Event)| match event {
        Event::Produced(position, payload) if matches!(payload.value(), Some(b"never" | b"invalid")) => Some(*position),
        _ => None,
    };
    let (records, failures) = (history.len(), BTreeSet::from_iter(history.iter().filter_map(fails)));
    assert_eq!(BTreeSet::from_iter(letters.iter().map(|letter| position(letter.position()))), failures);

    history.extend(answers(chaos, &plan).into_iter().chain(chaos.history.iter().cloned()));
    for letter in &letters {
        let reason = Reason::ALL.into_iter().find(|reason| reason.name() == letter.get("reason")).unwrap();
        history.push((now(), Event::DeadLettered(position(letter.position()), reason, payload(&letter.0))));
    }
    let conditions = Conditions { plan: &plan, clocks_differ: false, maps_overflow: false };
    let is_judged = |promise: &str| ["no bystanders", "faithful copies", "bounded memory"].contains(&promise);
    check_some(conditions, &history, is_judged).unwrap_or_else(|violation| panic!("{violation}"));

    let calls = server.calls();
    let redelivered = calls.iter().filter(|call| call.header("resurge-delivery-count") != Some("1"));
    let most = calls.iter().filter_map(|call| call.header("resurge-delivery-count")).max().unwrap();
    let (redelivered, repeats) = (redelivered.count(), server.handled().len() + failures.len() - records);
    let requests: i64 = topic.ends(&topic.retry).iter().sum();
    assert!(records > 1000 && redelivered > 0 && requests > 500, "the run did too little to judge");
    format!(
        "{records} records, {} dead letters, {repeats} repeated successes, {redelivered} calls after a redelivery, \
         delivery counts up to {most}, {requests} journal entries",
        letters.len()
    )
}
