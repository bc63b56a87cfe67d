//! An operator who meddles in a third of the runs: with redrives, skips, pauses and ends of waits.

use std::time::Duration;

use resurge_core::control::{Command, Scope};
use resurge_core::journal::Contents;
use resurge_core::plan::Plan;
use resurge_core::progress::ProgressMap;
use resurge_core::record::Payload;

use super::handlers::{Script, Scripted};
use crate::history::Position;
use crate::world::World;

/// Keeps crowded runs quick.
const ACTS_MAX: usize = 40;

pub(super) struct Operator {
    rng: fastrand::Rng,
    /// It acts after one happening in this many; 0 for never.
    period: u32,
    /// Ending waits blinds two checkers, so few operators do.
    hastens: bool,
    records: Vec<(Position, Payload, Script)>,
    redriven: Vec<Position>,
    acts: usize,
}

impl Operator {
    pub fn new(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed.rotate_left(16) ^ 0x5eed);
        let period = if rng.u32(..3) == 0 { rng.u32(2..12) } else { 0 };
        Self { hastens: rng.u32(..4) == 0, rng, period, records: Vec::new(), redriven: Vec::new(), acts: 0 }
    }

    pub fn see(&mut self, position: Position, payload: &Payload, script: Script) {
        // The check of memory takes all that isn't in a source for a full record.
        if self.period > 0 && payload.value().is_some() {
            self.records.push((position, payload.clone(), script));
        }
    }

    pub fn act(&mut self, world: &mut World<Scripted>, plan: &Plan) {
        if self.records.is_empty() || self.acts >= ACTS_MAX || self.rng.u32(..self.period) > 0 {
            return;
        }
        self.acts += 1;
        // The latest records are the likeliest to be pending.
        let back = self.rng.usize(..self.records.len().min(12));
        let (position, payload, script) = self.records[self.records.len() - 1 - back].clone();
        let topic = &plan.topics[position.partition.topic];
        let is_one = self.rng.bool() && !plan.settings.is_share();
        let scope = Scope {
            topics: vec![topic.name.to_string()],
            partitions: Vec::from_iter(is_one.then_some(position.partition.partition)),
        };
        let command = match self.rng.u32(..10) {
            0..5 if topic.journal.is_some() => {
                let position = Position { offset: Position::REDRIVEN + self.redriven.len() as i64, ..position };
                world.handlers.add(position, script);
                self.redriven.push(position);
                return world.redrive(plan, position, &payload);
            }
            0..7 => match world.target(plan, position) {
                Some(target) => Command::Skip { target, is_saved: self.rng.u32(..4) == 0 },
                None => return,
            },
            7 => Command::Pause {
                scope,
                until: self.rng.bool().then(|| (world.now() + Duration::from_secs(3)).millis()),
            },
            8 if self.hastens => {
                Command::RetryNow { scope, target: world.target(plan, position).filter(|_| self.rng.bool()) }
            }
            _ => Command::Resume { scope, ends_outage: self.hastens },
        };
        world.order(plan, command);
    }

    pub fn leave(&self, world: &mut World<Scripted>, plan: &Plan) {
        if self.acts > 0 {
            world.order(plan, Command::Resume { scope: Scope::default(), ends_outage: false });
        }
    }

    /// Whether no redriven record waits. A commit shows one only once an owner has read it.
    pub fn is_served(&self, world: &World<Scripted>, plan: &Plan) -> bool {
        self.redriven.is_empty()
            || world.broker.journals.iter().all(|(id, journal)| {
                let mut contents = Contents::new(&plan.settings, &plan.topics[id.topic].name, id.partition);
                journal.from(0).iter().for_each(|entry| contents.take(entry, |_| Some(())).expect("it is the group's"));
                let commit = world
                    .broker
                    .group
                    .commits
                    .get(id)
                    .and_then(|it| ProgressMap::decode(it.offset, &it.metadata, world.now()).ok());
                contents.settle(journal.start(), commit.as_ref());
                contents.iter().next().is_none() && journal.stable_end() == journal.end()
            })
    }
}
