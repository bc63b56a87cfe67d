//! The promises, each as a checker that sees every event of a history. `docs/guarantees.md` states them.
//!
//! The checkers know the settings, and none of the engine's state. Simulated runs and runs on real Kafka are judged
//! by the same ones.

mod custody;
mod facts;
mod journal;
mod promises;
mod publications;

use std::fmt;

use resurge_core::plan::Plan;
use resurge_core::time::Time;

use crate::history::{Event, Position};
use facts::Facts;

/// What the checkers need to know of a run, beyond its history.
#[derive(Clone, Copy, Debug)]
pub struct Conditions<'a> {
    /// The members' settings.
    pub plan: &'a Plan,
    /// Whether the members' clocks differ, so that a due time may move with its partition.
    pub clocks_differ: bool,
    /// Whether the broker takes too little metadata for a whole progress map.
    pub maps_overflow: bool,
}

/// A promise that a history breaks.
#[derive(Clone, Debug)]
pub struct Violation {
    /// The promise's name.
    pub promise: &'static str,
    /// The index of the event that breaks it; the history's length if its end does.
    pub index: usize,
    /// The record concerned, if there is one.
    pub position: Option<Position>,
    /// How it is broken.
    pub detail: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\" is broken: ", self.promise)?;
        self.position.iter().try_for_each(|position| write!(f, "{position} "))?;
        f.write_str(&self.detail)
    }
}

impl std::error::Error for Violation {}

/// What a checker objects to.
struct Breach(Option<Position>, String);

/// Sees the facts up to an event, and that event; or `None` at the end, when everything should have settled.
type Checker = fn(&Facts<'_>, Time, Option<&Event>) -> Result<(), Breach>;

const PROMISES: [(&str, Checker); 11] = [
    ("no loss", promises::no_loss),
    ("key order", promises::key_order),
    ("bounded attempts", promises::bounded_attempts),
    ("never early", promises::never_early),
    ("no bystanders", promises::no_bystanders),
    ("stays in the group", promises::stays_in_the_group),
    ("clean hand-over", promises::clean_hand_over),
    ("exactly once", publications::exactly_once),
    ("bounded memory", promises::bounded_memory),
    ("faithful copies", promises::faithful_copies),
    ("never silently stuck", promises::never_silently_stuck),
];

/// Judges a history that ends once the faults have stopped and the group has had time to settle.
pub fn check(conditions: Conditions<'_>, history: &[(Time, Event)]) -> Result<(), Violation> {
    check_some(conditions, history, |_| true)
}

/// As [`check`], for a history that has the evidence for only some promises. `is_judged` gets each one's name.
pub fn check_some(
    conditions: Conditions<'_>,
    history: &[(Time, Event)],
    is_judged: impl Fn(&str) -> bool,
) -> Result<(), Violation> {
    let mut facts = Facts::new(conditions);
    let end = history.last().map(|(time, _)| (*time, None));
    for (index, (time, event)) in history.iter().map(|(time, event)| (*time, Some(event))).chain(end).enumerate() {
        event.into_iter().for_each(|event| facts.prepare(time, event));
        for (promise, checker) in PROMISES.into_iter().filter(|(promise, _)| is_judged(promise)) {
            checker(&facts, time, event).map_err(|Breach(position, detail)| Violation {
                promise,
                index,
                position,
                detail,
            })?;
        }
        event.into_iter().for_each(|event| facts.apply(time, event));
    }
    Ok(())
}
