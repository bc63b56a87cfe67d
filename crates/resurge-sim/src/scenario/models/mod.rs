//! Small models of consumers without resurge, to set beside it. They share the broker's model, and none of the engine.
//!
//! Of the faults they meet outages, fixes, kills, restarts and freezes. To them, brokers that are down are a freeze.

mod blocking;
mod share;

use std::time::Duration;

use resurge_core::settings::Problem;
use resurge_core::time::Human;

use super::script::Cue;
use super::{Consumer, FaultKind, Health, Model, Scenario, Script, State, Take, Topics};
use crate::broker::{Broker, Protocol};

/// What the members of a model act on.
struct Scene<'a> {
    script: Script<'a>,
    broker: Broker,
    take: Take,
    now: Duration,
    /// For each member, when it next acts; `None` while it is down.
    busy_until: Vec<Option<Duration>>,
}

/// What a model's members do.
trait Members {
    fn start(&mut self, scene: &mut Scene<'_>, member: usize);

    /// Its process has ended, and with `has_left` it has told the broker.
    fn end(&mut self, scene: &mut Scene<'_>, member: usize, has_left: bool);

    /// Does one thing, and returns whether there was any.
    fn act(&mut self, scene: &mut Scene<'_>, member: usize) -> bool;

    /// Has the broker do what is due, and gives when it next may.
    fn expire(&mut self, scene: &mut Scene<'_>) -> Option<Duration>;
}

impl<'a> Scene<'a> {
    fn name(&self, member: usize) -> &'a str {
        &self.script.scenario.members.names[member]
    }

    fn end(&mut self, members: &mut impl Members, member: usize, has_left: bool) {
        if self.busy_until[member].take().is_some() {
            let text = format!("{} {}", self.name(member), if has_left { "stops" } else { "dies" });
            self.take.lose(self.now, member, Health::Down, text);
            self.script.restart(member, self.now);
            members.end(self, member, has_left);
        }
    }

    fn follow(&mut self, members: &mut impl Members, cue: Cue<'_>) {
        match cue {
            Cue::Produce(index) => {
                let record = &self.script.records[index];
                self.broker.log(record.position.partition).append(0, record.payload());
                self.take.set(self.now, index, State::Available, "");
            }
            Cue::Start(member) => {
                self.busy_until[member] = Some(self.now);
                self.take.member(self.now, member, Health::Up, format!("{} starts", self.name(member)));
                members.start(self, member);
            }
            Cue::Fault(fault, member) => {
                self.take.note(self.now, fault.describe(self.script.scenario));
                let frozen = match fault.kind {
                    FaultKind::Kill | FaultKind::Restart => {
                        return self.end(members, member, fault.kind == FaultKind::Restart);
                    }
                    FaultKind::Freeze => &mut self.busy_until[member..=member],
                    FaultKind::BrokersDown => &mut self.busy_until[..],
                    _ => return,
                };
                frozen
                    .iter_mut()
                    .flatten()
                    .for_each(|until| *until = (self.now + fault.lasts.unwrap_or_default()).max(*until));
            }
        }
    }

    fn play(mut self, mut members: impl Members, length: Duration) -> Result<Take, Problem> {
        while self.now <= length {
            while let Some(cue) = self.script.next_due(self.now) {
                self.follow(&mut members, cue);
            }
            members.expire(&mut self);
            while (0..self.busy_until.len()).any(|member| {
                self.busy_until[member].is_some_and(|until| until <= self.now) && members.act(&mut self, member)
            }) {}
            self.take.check()?;
            let others = [members.expire(&mut self), self.script.next_time()];
            let times = self.busy_until.iter().chain(&others).flatten();
            self.now = times.copied().filter(|&time| time > self.now).min().unwrap_or(Duration::MAX);
        }
        Ok(self.take)
    }
}

pub(super) fn play(scenario: &Scenario, consumer: &Consumer, length: Duration) -> Result<Take, Problem> {
    let (script, source) = (Script::new(scenario), scenario.cluster.topic.clone());
    let topics = Topics { dead_letter: consumer.attempts.map(|_| format!("{source}-dlt")), retry: Vec::new(), source };
    let (take, broker) =
        (Take::new(&script, topics), Broker::new(&[scenario.cluster.partitions], Protocol::Incremental));
    let mut scene =
        Scene { script, broker, take, now: Duration::ZERO, busy_until: vec![None; scenario.members.names.len()] };
    if consumer.model == Some(Model::Share) {
        let members = share::Share::new(&mut scene);
        return scene.play(members, length);
    }
    scene.play(blocking::Blocking::new(scenario, consumer), length)
}

/// What a model does, in words; `None` for the engine.
pub(super) fn describe(Scenario { cluster, .. }: &Scenario, consumer: &Consumer) -> Option<String> {
    let (lock, limit, backoff) =
        (Human(cluster.lock), cluster.delivery_limit, Human(consumer.backoff.unwrap_or_default()));
    let end = consumer
        .attempts
        .map_or("for ever".to_owned(), |attempts| format!("and dead-letters it after {attempts} calls"));
    Some(match consumer.model? {
        Model::Share => format!(
            "A share consumer in explicit acknowledgement mode. It accepts a success, rejects an invalid record and releases \
             other failures. The lock is {lock}, and the delivery limit {limit}."
        ),
        Model::Blocking => format!(
            "A consumer that calls one record at a time. After any failure it sleeps {backoff} without polling and calls \
             again, {end}. It counts attempts in memory."
        ),
    })
}
