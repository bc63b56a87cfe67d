//! A handler that follows a script for each record.

use std::collections::BTreeMap;
use std::time::Duration;

use resurge_core::engine::{Call, PartitionId};
use resurge_core::record::Delivery;
use resurge_core::time::Time;
use resurge_core::verdict::{Failure, Outcome, Output, Verdict};

use crate::history::Position;
use crate::world::{Handlers, OUTPUT_INDEX_HEADER};

/// The error that the scenario's rule, if it has one, matches.
pub(super) const RULED_ERROR: &str = "Ruled";

/// How one record's calls go.
#[derive(Clone, Copy, Debug)]
pub(super) struct Script {
    /// How many calls fail before one succeeds.
    pub failures: u32,
    pub trouble: Trouble,
    pub call_time_max: Duration,
    pub outputs: usize,
    /// The size of its last output's value.
    pub output_bytes: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Trouble {
    Always(Verdict),
    /// Any verdict that leads to another call, some with a wait asked for.
    Mixed,
    /// An error that goes to the rules.
    Ruled,
    Hangs,
    /// It kills the member's own process.
    Kills,
    /// It kills the process that the member calls, along with the calls that start meanwhile.
    KillsHandler,
}

pub(super) struct Scripted {
    rng: fastrand::Rng,
    scripts: BTreeMap<Position, Script>,
    /// Until when every call fails, and with what verdict.
    pub down: (Time, Verdict),
    dead_until: Time,
    is_fatal: bool,
}

impl Scripted {
    pub fn new(seed: u64) -> Self {
        Self {
            rng: fastrand::Rng::with_seed(seed.rotate_left(32)),
            scripts: BTreeMap::new(),
            down: (Time::EPOCH, Verdict::Ok),
            dead_until: Time::EPOCH,
            is_fatal: false,
        }
    }

    pub fn add(&mut self, position: Position, script: Script) {
        self.scripts.insert(position, script);
    }

    fn answer(&mut self, now: Time, topic: usize, delivery: &Delivery) -> Option<(Duration, Outcome)> {
        let partition = PartitionId { topic, partition: delivery.source.partition };
        let script = self.scripts.get_mut(&Position { partition, offset: delivery.record.offset })?;
        let takes = script.call_time_max.mul_f64(self.rng.f64());
        let failure = Failure::new("Scripted", "");
        if now < self.down.0 {
            return Some((takes, failure.fallback(self.down.1).into()));
        }
        if now < self.dead_until {
            return Some((self.dead_until.since(now), failure.verdict(Verdict::Unavailable).death().into()));
        }
        if script.failures == 0 {
            let output = |index: usize| {
                let value = vec![0; if index + 1 == script.outputs { script.output_bytes } else { 0 }];
                Output::to("out").value(value).header(OUTPUT_INDEX_HEADER, index.to_string())
            };
            return Some((takes, Outcome::Handled((0..script.outputs).map(output).collect())));
        }
        script.failures -= 1;
        let failure = match script.trouble {
            Trouble::Always(verdict) => failure.verdict(verdict),
            Trouble::Ruled => Failure::new(RULED_ERROR, ""),
            Trouble::Hangs => return Some((Duration::MAX, Failure::new("Hang", "").into())),
            Trouble::Kills => {
                self.is_fatal = true;
                failure
            }
            Trouble::KillsHandler => {
                self.dead_until = now + takes;
                failure.verdict(Verdict::Unavailable).death()
            }
            Trouble::Mixed => {
                let verdicts = [Verdict::Transient, Verdict::Retry, Verdict::Unavailable, Verdict::Later];
                let failure = failure.verdict(verdicts[self.rng.usize(..verdicts.len())]);
                if self.rng.bool() { failure } else { failure.after(Duration::from_millis(self.rng.u64(..5000))) }
            }
        };
        Some((takes, failure.into()))
    }
}

impl Handlers for Scripted {
    fn start(&mut self, now: Time, call: Call) -> Option<(Duration, Outcome)> {
        let deliveries = [&call.delivery].into_iter().chain(&call.rest);
        let (takes, mut outcomes): (Vec<_>, Vec<_>) =
            deliveries.map(|it| self.answer(now, call.topic, it)).collect::<Option<_>>()?;
        // A handler may give up on a whole batch at its first failure, and one that dies has no choice.
        let is_whole = self.rng.bool();
        let ends_all = |outcome: &Outcome| matches!(outcome, Outcome::Failed(failure) if is_whole || failure.is_death);
        let outcome = match outcomes.iter().position(ends_all) {
            Some(failed) => outcomes.swap_remove(failed),
            None if outcomes.len() == 1 => outcomes.swap_remove(0),
            None => Outcome::Each(outcomes),
        };
        Some((takes.into_iter().max()?, outcome))
    }

    fn is_fatal(&mut self) -> bool {
        std::mem::take(&mut self.is_fatal)
    }
}
