//! A handler that follows a script for each record.

use std::collections::BTreeMap;
use std::time::Duration;

use resurge_core::engine::{Call, PartitionId};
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
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Trouble {
    Always(Verdict),
    /// Any verdict that leads to another call, some with a wait asked for.
    Mixed,
    /// An error that goes to the rules.
    Ruled,
    Hangs,
}

pub(super) struct Scripted {
    rng: fastrand::Rng,
    scripts: BTreeMap<Position, Script>,
    pub down_until: Time,
}

impl Scripted {
    pub fn new(seed: u64) -> Self {
        Self {
            rng: fastrand::Rng::with_seed(seed.rotate_left(32)),
            scripts: BTreeMap::new(),
            down_until: Time::default(),
        }
    }

    pub fn add(&mut self, position: Position, script: Script) {
        self.scripts.insert(position, script);
    }
}

impl Handlers for Scripted {
    fn start(&mut self, now: Time, call: Call) -> Option<(Duration, Outcome)> {
        let partition = PartitionId { topic: call.topic, partition: call.delivery.source.partition };
        let script = self.scripts.get_mut(&Position { partition, offset: call.delivery.record.offset })?;
        let takes = script.call_time_max.mul_f64(self.rng.f64());
        let failure = Failure::new("Scripted", "");
        if now < self.down_until {
            return Some((takes, failure.fallback(Verdict::Unavailable).into()));
        }
        if script.failures == 0 {
            let output = |index: usize| Output::to("out").header(OUTPUT_INDEX_HEADER, index.to_string());
            return Some((takes, Outcome::Handled((0..script.outputs).map(output).collect())));
        }
        script.failures -= 1;
        let failure = match script.trouble {
            Trouble::Always(verdict) => failure.verdict(verdict),
            Trouble::Ruled => Failure::new(RULED_ERROR, ""),
            Trouble::Hangs => return Some((Duration::MAX, Outcome::Cancelled)),
            Trouble::Mixed => {
                let verdicts = [Verdict::Transient, Verdict::Retry, Verdict::Unavailable, Verdict::Later];
                let failure = failure.verdict(verdicts[self.rng.usize(..verdicts.len())]);
                if self.rng.bool() { failure } else { failure.after(Duration::from_millis(self.rng.u64(..5000))) }
            }
        };
        Some((takes, failure.into()))
    }
}
