//! A consumer that calls one record at a time, and sleeps between attempts on the thread that polls.

use std::collections::BTreeSet;
use std::time::Duration;

use resurge_core::engine::{Commit, PartitionId};
use resurge_core::time::Human;

use super::{Members, Scene};
use crate::broker::Step;
use crate::history::Position;
use crate::scenario::film::millis;
use crate::scenario::{Answer, Consumer, Health, Scenario, State};

#[derive(Clone, Default)]
struct Member {
    owned: BTreeSet<PartitionId>,
    /// The record that it is at, and its attempts so far.
    current: Option<(usize, u32)>,
    running: Option<Answer>,
    polled_at: Duration,
}

pub(super) struct Blocking {
    members: Vec<Member>,
    /// The group's name for each member's process, and for dead ones when their sessions expire.
    processes: Vec<usize>,
    dead: Vec<(Duration, usize)>,
    started: usize,
    attempts: Option<u32>,
    backoff: Duration,
}

impl Blocking {
    pub fn new(scenario: &Scenario, consumer: &Consumer) -> Self {
        let (count, backoff) = (scenario.members.names.len(), consumer.backoff.unwrap_or_default());
        let (members, processes) = (vec![Member::default(); count], vec![0; count]);
        Self { members, processes, dead: Vec::new(), started: 0, attempts: consumer.attempts, backoff }
    }

    /// Takes part in rebalances, and calls the oldest record of its partitions.
    fn poll(&mut self, scene: &mut Scene<'_>, member: usize) -> bool {
        let (own, process, group) = (&mut self.members[member], self.processes[member], &mut scene.broker.group);
        own.polled_at = scene.now;
        if group.epoch(process).is_none() {
            group.join(process);
            *own = Member { polled_at: scene.now, ..Member::default() };
            scene.take.member(scene.now, member, Health::Up, format!("{} joins again", scene.name(member)));
            return true;
        }
        if let Some(step) = group.next_step(process) {
            match step {
                Step::Assign(ids) => own.owned.extend(ids),
                Step::Revoke(ids) => own.owned.retain(|id| !ids.contains(id)),
            }
            group.answer(process);
            return true;
        }
        let next = |&partition: &PartitionId| {
            let offset = group.commits.get(&partition).map_or(0, |commit| commit.offset);
            (offset < scene.broker.logs[&partition].end()).then(|| scene.script.index(Position { partition, offset }))
        };
        let Some(record) = own.owned.iter().filter_map(next).min() else { return false };
        let attempt = own.current.filter(|(current, _)| *current == record).map_or(1, |(_, attempts)| attempts + 1);
        let answer = scene.script.answer(record, scene.now).0;
        (own.current, own.running) = (Some((record, attempt)), Some(answer));
        scene.take.call(scene.now, record, (member, scene.name(member)), attempt);
        let takes = scene.script.records[record].kind.takes;
        scene.busy_until[member] = Some(if answer == Answer::Hang { Duration::MAX } else { scene.now + takes });
        true
    }

    fn end_call(&mut self, scene: &mut Scene<'_>, member: usize, answer: Answer) {
        let (Some((record, attempt)), process, now) = (self.members[member].current, self.processes[member], scene.now)
        else {
            return;
        };
        match answer {
            Answer::Kill => return scene.end(self, member, false),
            Answer::Ok => scene.take.set(now, record, State::Handled, "succeeds"),
            _ if self.attempts.is_some_and(|cap| attempt >= cap) => {
                scene.take.set(now, record, State::DeadLettered, "fails, and is dead-lettered")
            }
            _ => {
                scene.busy_until[member] = Some(now + self.backoff);
                let text = format!("fails, and {} sleeps {}", scene.name(member), Human(self.backoff));
                return scene.take.change(now, record, &text, |it| {
                    (it.state, it.due_ms) = (State::Waiting, Some(millis(now + self.backoff)))
                });
            }
        }
        let (Position { partition, offset }, group) = (scene.script.records[record].position, &mut scene.broker.group);
        match group.commit(
            process,
            group.epoch(process),
            partition,
            &Commit { offset: offset + 1, metadata: Vec::new() },
        ) {
            Ok(()) => scene.take.commit(now, partition.partition, offset + 1),
            Err(error) => scene.take.note(now, format!("{}'s commit fails: {}", scene.name(member), error.text)),
        }
    }
}

impl Members for Blocking {
    fn start(&mut self, scene: &mut Scene<'_>, member: usize) {
        (self.processes[member], self.started) = (self.started, self.started + 1);
        self.members[member] = Member { polled_at: scene.now, ..Member::default() };
        scene.broker.group.join(self.processes[member]);
    }

    fn end(&mut self, scene: &mut Scene<'_>, member: usize, has_left: bool) {
        let silence = if has_left { Duration::ZERO } else { scene.script.scenario.cluster.session_timeout };
        self.dead.push((scene.now + silence, self.processes[member]));
    }

    fn act(&mut self, scene: &mut Scene<'_>, member: usize) -> bool {
        let Some(answer) = self.members[member].running.take() else { return self.poll(scene, member) };
        self.end_call(scene, member, answer);
        true
    }

    fn expire(&mut self, scene: &mut Scene<'_>) -> Option<Duration> {
        self.dead
            .extract_if(.., |(at, _)| *at <= scene.now)
            .for_each(|(_, process)| _ = scene.broker.group.remove(process));
        let mut deadlines = Vec::from_iter(self.dead.iter().map(|(at, _)| *at));
        for (member, own) in self.members.iter().enumerate() {
            let deadline = own.polled_at + scene.script.scenario.cluster.max_poll_interval;
            if scene.busy_until[member].is_none_or(|until| until <= deadline.max(scene.now)) {
                continue;
            }
            if deadline > scene.now {
                deadlines.push(deadline);
            } else if scene.broker.group.remove(self.processes[member]) {
                let text = format!("{} is evicted, as it hasn't polled for max.poll.interval.ms", scene.name(member));
                scene.take.lose(scene.now, member, Health::Evicted, text);
            }
        }
        deadlines.into_iter().min()
    }
}
