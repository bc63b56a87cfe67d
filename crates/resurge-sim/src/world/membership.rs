//! Joining, rebalancing, leaving and being evicted, with the client's part in each.

use std::time::Duration;

use resurge_core::engine::{Assignment, Engine, PartitionId};
use resurge_core::settings::Start;

use super::driver::Message;
use super::network::Request;
use super::{Handlers, Scheduled, World};
use crate::broker::Step;
use crate::history::{Event, MemberId, Named};

/// The longest that a client goes on without noticing that it was evicted.
const NOTICE_TIME_MAX: Duration = Duration::from_secs(4);

/// A client asks again this often while an open transaction has a partition's offset.
const UNSTABLE_DELAY: Duration = Duration::from_millis(100);

pub(super) enum Rebalance {
    /// The group's step, with the member's count of joins then.
    Step(Step, u64),
    /// The client has found that it is out of the group since this join.
    Lost(u64),
    /// The engine asked to rejoin.
    Unsubscribed,
}

fn names(ids: &[PartitionId]) -> String {
    ids.iter().map(|&id| Named(id).to_string()).collect::<Vec<_>>().join(" ")
}

impl<H: Handlers> World<H> {
    pub(super) fn join(&mut self, member: MemberId) {
        if self.members[member].engine.is_none() || self.broker.group.epoch(member).is_some() {
            return;
        }
        if self.now < self.members[member].frozen_until {
            self.schedule(self.members[member].frozen_until, Scheduled::Join(member));
            return;
        }
        self.members[member].joins += 1;
        if std::mem::take(&mut self.members[member].is_ousted) {
            self.record(Event::Rejoined(member));
        }
        self.broker.group.join(member);
        self.regroup();
    }

    pub(super) fn hand_out_steps(&mut self) {
        for member in 0..self.members.len() {
            let Some(step) = self.broker.group.next_step(member) else { continue };
            if matches!(step, Step::Revoke(_)) {
                // The broker's patience starts when the member can have heard.
                let deadline = self.now.max(self.troubles.outage) + self.timing.rebalance_timeout;
                self.schedule(deadline, Scheduled::Evict(member, self.members[member].waits));
            }
            self.travel(Scheduled::Deliver(
                member,
                Message::Rebalance(Rebalance::Step(step, self.members[member].joins)),
            ));
        }
    }

    pub(super) fn queue_rebalance(&mut self, member: MemberId, engine: &mut Engine, rebalance: Rebalance) {
        let state = &mut self.members[member];
        match rebalance {
            Rebalance::Step(_, joins) | Rebalance::Lost(joins) if joins != state.joins || state.is_lost => return,
            Rebalance::Step(..) => {}
            Rebalance::Lost(_) | Rebalance::Unsubscribed => state.is_lost = true,
        }
        state.rebalances.push_back(rebalance);
        if state.rebalances.len() == 1 {
            self.begin_rebalance(member, engine);
        }
    }

    fn begin_rebalance(&mut self, member: MemberId, engine: &mut Engine) {
        match self.members[member].rebalances.front() {
            Some(Rebalance::Step(Step::Assign(ids), _)) => self.send_survey(member, ids.clone()),
            Some(Rebalance::Step(Step::Revoke(ids), _)) => {
                let ids = ids.clone();
                self.note(|| format!("m{member} is asked for {}", names(&ids)));
                engine.handle_revoked(&ids);
            }
            Some(Rebalance::Lost(_)) => {
                self.note(|| format!("m{member} learns that it lost its partitions"));
                (0..self.members[member].plan.groups.len()).for_each(|group| engine.handle_lost(group));
            }
            Some(Rebalance::Unsubscribed) => engine.handle_revoked(&self.members[member].fetcher.partitions()),
            None => {}
        }
    }

    pub(super) fn send_survey(&mut self, member: MemberId, ids: Vec<PartitionId>) {
        if ids.iter().all(|&id| self.broker.is_stable(id)) {
            self.travel(Scheduled::Deliver(member, Message::Assignments(self.survey(member, &ids))));
        } else {
            self.schedule(self.now + UNSTABLE_DELAY, Scheduled::Request(member, Request::Survey(ids)));
        }
    }

    fn survey(&self, member: MemberId, ids: &[PartitionId]) -> Vec<Assignment> {
        let (start, commits) = (self.members[member].plan.settings.start, &self.broker.group.commits);
        let assignment = |ids: &[PartitionId]| {
            let topic = ids[0].topic;
            let is_asked = |id: &PartitionId| ids.contains(id) || (start == Start::Latest && id.topic == topic);
            let ends = ids.iter().filter(|id| start == Start::Latest && !commits.contains_key(id));
            Assignment {
                topic,
                topic_id: topic as u128 + 1,
                partition_count: self.broker.partition_count(topic),
                partitions: ids.iter().map(|id| id.partition).collect(),
                commits: commits
                    .iter()
                    .filter(|(id, _)| is_asked(id))
                    .map(|(id, commit)| (id.partition, commit.clone()))
                    .collect(),
                ends: ends.map(|id| (id.partition, self.broker.logs[id].end())).collect(),
            }
        };
        ids.chunk_by(|one, other| one.topic == other.topic).map(assignment).collect()
    }

    pub(super) fn accept(&mut self, member: MemberId, engine: &mut Engine, starts: &[(PartitionId, Option<i64>)]) {
        for &(id, offset) in starts {
            self.members[member].fetcher.assign(id, offset);
            self.members[member].tenures.insert(id, self.scheduled);
            self.record(Event::Assigned(member, id));
            // The latest attempts of a parked record that the journal no longer takes are known only to its owner.
            self.troubles.parked_bytes_max.into_iter().for_each(|_| self.record(Event::Disrupted(id)));
        }
        let answered = self.members[member].rebalances.pop_front();
        assert!(
            matches!(answered, Some(Rebalance::Step(Step::Assign(_), _))),
            "m{member} accepts what it wasn't offered"
        );
        self.answered(member, engine);
    }

    pub(super) fn release(&mut self, member: MemberId, engine: &mut Engine) {
        let state = &mut self.members[member];
        let (ids, is_out) = match state.rebalances.pop_front() {
            Some(Rebalance::Step(Step::Revoke(ids), _)) => (ids, false),
            Some(Rebalance::Lost(_) | Rebalance::Unsubscribed) => (state.fetcher.partitions(), true),
            _ => panic!("m{member} releases what it wasn't asked for"),
        };
        for id in &ids {
            state.fetcher.release(*id);
            state.tenures.remove(id);
        }
        self.note(|| format!("m{member} lets go of {}", names(&ids)));
        if is_out {
            let state = &mut self.members[member];
            (state.is_lost, state.joins) = (false, state.joins + 1);
            self.broker.group.remove(member);
            self.travel(Scheduled::Join(member));
        }
        self.answered(member, engine);
    }

    fn answered(&mut self, member: MemberId, engine: &mut Engine) {
        self.members[member].waits += 1;
        self.broker.group.answer(member);
        self.group_has_changed = true;
        self.begin_rebalance(member, engine);
    }

    pub(super) fn rejoin(&mut self, member: MemberId) {
        self.note(|| format!("m{member} asks to rejoin"));
        if !self.members[member].is_lost {
            self.deliver(member, Message::Rebalance(Rebalance::Unsubscribed));
        }
    }

    /// The broker drops a member. With `is_unreported`, its client takes long to tell.
    pub(super) fn evict(&mut self, member: MemberId, is_unreported: bool) {
        if !self.broker.group.remove(member) {
            return;
        }
        self.regroup();
        if self.members[member].has_ended {
            return;
        }
        self.record(Event::FellOut(member));
        let state = &self.members[member];
        self.oust(
            member,
            self.now < state.frozen_until && state.frozen_until.since(state.frozen_since) > self.timing.session_timeout,
        );
        let delay = if is_unreported { 5 * NOTICE_TIME_MAX } else { self.up_to(NOTICE_TIME_MAX) };
        let noticed = self.now.max(self.members[member].frozen_until) + delay;
        self.schedule(
            noticed,
            Scheduled::Deliver(member, Message::Rebalance(Rebalance::Lost(self.members[member].joins))),
        );
        self.record(Event::Fault(noticed + NOTICE_TIME_MAX));
    }

    fn oust(&mut self, member: MemberId, can_know: bool) {
        self.members[member].is_ousted = true;
        self.record(Event::Ousted(member, can_know));
        for id in self.members[member].fetcher.partitions() {
            self.record(Event::Disrupted(id));
        }
    }

    pub(super) fn leave(&mut self, member: MemberId) {
        let state = &mut self.members[member];
        (state.engine, state.has_ended) = (None, true);
        state.calls.clear();
        self.record(Event::Ousted(member, false));
        self.close_pollers(member);
        if self.now < self.troubles.outage {
            self.expire_session(member);
        } else {
            self.evict(member, false);
        }
    }

    pub(super) fn crash(&mut self, member: MemberId) {
        self.record(Event::Killed(member));
        let state = &mut self.members[member];
        (state.engine, state.has_ended) = (None, true);
        state.calls.clear();
        self.oust(member, false);
        if self.is_share() {
            self.record(Event::Fault(self.now.max(self.troubles.outage) + self.timing.latency));
        }
        self.close_pollers(member);
        self.expire_session(member);
    }

    fn expire_session(&mut self, member: MemberId) {
        let expiry = self.now.max(self.troubles.outage) + self.timing.session_timeout;
        self.schedule(expiry, Scheduled::Evict(member, self.members[member].waits));
    }
}
