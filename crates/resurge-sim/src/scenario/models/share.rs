//! A share consumer in explicit acknowledgement mode, which leaves retries to the broker.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use resurge_core::engine::Ack;
use resurge_core::share::ShareFacts;

use super::{Members, Scene};
use crate::broker::RecordState;
use crate::history::Position;
use crate::scenario::{Answer, State};
use crate::world::start_time;

const POLL_RECORDS: usize = 500;

#[derive(Clone, Default)]
struct Member {
    polled: VecDeque<(usize, u16)>,
    running: Option<(usize, Answer)>,
}

pub(super) struct Share {
    members: Vec<Member>,
    expiries: BTreeSet<Duration>,
}

impl Share {
    pub fn new(scene: &mut Scene<'_>) -> Self {
        let cluster = &scene.script.scenario.cluster;
        scene.broker.shares.facts = ShareFacts { lock: cluster.lock, delivery_limit: cluster.delivery_limit };
        Self { members: vec![Member::default(); scene.busy_until.len()], expiries: BTreeSet::new() }
    }

    fn poll(&mut self, scene: &mut Scene<'_>, member: usize) -> bool {
        let lock = scene.broker.shares.facts.lock;
        for run in scene.broker.shares.acquire((member, 0), &scene.broker.logs, POLL_RECORDS, start_time() + scene.now)
        {
            for fetched in run.records {
                let record = scene.script.index(Position { partition: run.partition, offset: fetched.offset });
                scene.take.acquire(scene.now, record, (member, scene.name(member)), run.delivery_count, lock);
                self.members[member].polled.push_back((record, run.delivery_count));
                self.expiries.insert(scene.now + lock);
            }
        }
        !self.members[member].polled.is_empty()
    }

    fn end_call(&mut self, scene: &mut Scene<'_>, member: usize, (record, answer): (usize, Answer)) {
        let (ack, state, text) = match answer {
            Answer::Kill => return scene.end(self, member, false),
            Answer::Hang if scene.take.state(record) != State::Running => return,
            Answer::Hang => return scene.take.set(scene.now, record, State::Acquired, "gets no acknowledgement"),
            Answer::Ok => (Ack::Accept, State::Acknowledged, "succeeds, and is accepted"),
            Answer::Invalid => (Ack::Reject, State::Archived, "is rejected, and archived"),
            _ => (Ack::Release, State::Available, "fails, and is released"),
        };
        let Position { partition, offset } = scene.script.records[record].position;
        match scene.broker.shares.acknowledge((member, 0), partition, &[(offset, ack)]).and_then(|mut all| all.pop()) {
            Some((_, RecordState::Archived)) if ack == Ack::Release => scene.take.lapse(scene.now, record, true),
            Some(_) => scene.take.unlock(scene.now, record, Some(state), text),
            None => scene.take.change(scene.now, record, "is acknowledged too late, without its lock", |_| {}),
        }
    }
}

fn tell_lapses(scene: &mut Scene<'_>, taken: Vec<(Position, RecordState)>) {
    for (position, state) in taken {
        scene.take.lapse(scene.now, scene.script.index(position), state == RecordState::Archived);
    }
}

impl Members for Share {
    fn start(&mut self, scene: &mut Scene<'_>, member: usize) {
        scene.broker.shares.subscribe((member, 0), &[0]);
    }

    fn end(&mut self, scene: &mut Scene<'_>, member: usize, _: bool) {
        self.members[member] = Member::default();
        let taken = scene.broker.shares.close((member, 0));
        tell_lapses(scene, taken);
    }

    fn act(&mut self, scene: &mut Scene<'_>, member: usize) -> bool {
        if let Some(call) = self.members[member].running.take() {
            self.end_call(scene, member, call);
        } else if let Some((record, count)) = self.members[member].polled.pop_front() {
            if !scene.take.state(record).has_ended() {
                scene.take.call(scene.now, record, (member, scene.name(member)), count.into());
            }
            self.members[member].running = Some((record, scene.script.answer(record, scene.now).0));
            scene.busy_until[member] = Some(scene.now + scene.script.records[record].kind.takes);
        } else {
            return self.poll(scene, member);
        }
        true
    }

    fn expire(&mut self, scene: &mut Scene<'_>) -> Option<Duration> {
        let taken = scene.broker.shares.expire(start_time() + scene.now);
        tell_lapses(scene, taken);
        self.expiries.retain(|&expiry| expiry > scene.now);
        self.expiries.first().copied()
    }
}
