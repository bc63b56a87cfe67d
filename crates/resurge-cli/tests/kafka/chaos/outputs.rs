//! A chaos run under exactly-once, as Kafka's Java client reads it.
//!
//! A reader can't tell when a transaction's records were first stored, so the other promises aren't judged here.

use std::collections::BTreeSet;

use resurge::plan::Plan;
use resurge_sim::check::{Conditions, check_some};
use resurge_sim::history::{Ending, Event};

use super::Chaos;
use super::evidence::{now, position, produced};

/// Panics unless each input has one output or one dead letter, and gives the run's figures.
pub fn judge(chaos: &Chaos<'_>, plan: &Plan, out: &str) -> String {
    let (topic, mut history, server) = (chaos.topic, produced(chaos.topic), &chaos.handler.server);
    let records = history.len();
    let fails = |event: &Event| match event {
        Event::Produced(position, payload) if matches!(payload.value(), Some(b"never" | b"invalid")) => Some(*position),
        _ => None,
    };
    let failures: BTreeSet<_> = history.iter().filter_map(|(_, event)| fails(event)).collect();
    let outputs = Vec::from_iter(topic.read_in_java(out).into_iter().map(|[_, value, _]| {
        let (partition, offset) = value.split_once('@').unwrap();
        position((partition.parse().unwrap(), offset.parse().unwrap()))
    }));
    let letters = Vec::from_iter(topic.read_in_java(&topic.dlt).into_iter().map(|[.., headers]| {
        let header = |name| headers.split(' ').find_map(|header| header.strip_prefix(name)).unwrap();
        position((header("resurge.partition=").parse().unwrap(), header("resurge.offset=").parse().unwrap()))
    }));

    let successes =
        server.handled().into_iter().map(|handled| Event::CallEnded(0, position(handled), Ending::Handled(1)));
    let published = outputs
        .iter()
        .map(|&it| Event::Published(it, Some(0)))
        .chain(letters.iter().map(|&it| Event::Published(it, None)));
    history.extend(successes.chain(published).map(|event| (now(), event)));
    let conditions = Conditions { plan, clocks_differ: false, maps_overflow: false };
    check_some(conditions, &history, |promise| promise == "exactly once")
        .unwrap_or_else(|violation| panic!("{violation}"));
    assert_eq!(BTreeSet::from_iter(letters.iter().copied()), failures);

    let logs: String = chaos.members.iter().map(|member| member.log()).collect();
    let (parked, repeats) = (logs.matches("parked=true").count(), server.handled().len() - outputs.len());
    assert!(records > 1000 && parked > 100 && repeats > 0, "the run did too little to judge");
    let errors = resurge_core::engine::TransactionErrorKind::RECOVERABLE
        .map(|kind| format!("{kind} {}", logs.matches(&format!("kind={kind} ")).count()));
    format!(
        "{records} records, {} outputs, {} dead letters, {repeats} repeated successes, {parked} parked retries; errors logged: {}",
        outputs.len(),
        letters.len(),
        errors.join(", ")
    )
}
