//! Telling an outage from bad records: checking, opening the guard, probing, and closing it.

use std::collections::VecDeque;
use std::time::Duration;

use super::entry::{Phase, Trouble};
use super::guard::{Guard, State};
use super::memory::Memory;
use super::partition::{Admission, Partition};
use super::{Engine, Notice, Ownership};
use crate::plan::OUTAGE_KEYS;
use crate::progress::Standing;
use crate::time::Time;
use crate::verdict::Reason;

/// How many other records must fail before the guard opens.
const CHECKS: u32 = 3;

/// Fewer keys than this can't be told from bad records, even where they are all that there are.
const KEYS_MIN: usize = 3;

/// With no call for this long, there is no other record to compare with. It leaves time for a fetch.
const QUIET: Duration = Duration::from_millis(50);

/// A progress map holds no more records than this.
const REACH_MAX: usize = 16_384;

impl Partition {
    /// Gives a record back what an outage has used up: all, unless it is to blame, and else its last attempt.
    pub fn refund(&mut self, index: u32, guard: &Guard, now: Time, runnable: &mut VecDeque<Ownership>) {
        let has_brought_failures = self.has_brought_failures(index);
        let Trouble { history, standing, .. } = self.ledger[index].troubled();
        let (before, standing) = (*history, *standing);
        if !guard.blames(history) && !has_brought_failures {
            (history.attempts, history.immediates, history.backoffs) = (0, 0, 0);
        } else if let Standing::GivenUp { reason: Reason::Exhausted, .. } = standing {
            history.attempts = history.attempts.saturating_sub(1);
        }
        if *history != before {
            self.touch(index);
        }
        if let Standing::GivenUp { .. } = standing {
            self.set_standing(index, Standing::Due(now));
            self.make_ready(index, now, runnable);
        }
    }

    /// A record that is new, and as far ahead as `reach` goes. Those that it passes are ready afterwards.
    fn reach(&mut self, reach: usize, rules: &Admission<'_>, memory: &mut Memory) -> Option<u32> {
        let mut furthest = self.admit(rules, memory)?;
        for _ in 1..reach {
            let Some(further) = self.admit(rules, memory) else { break };
            self.ready.push_back(std::mem::replace(&mut furthest, further));
        }
        Some(furthest)
    }
}

impl Engine {
    /// The record to probe with, if one is due and this partition has any.
    pub(super) fn pick_probe(&mut self, ownership: Ownership) -> Option<u32> {
        let rules = Admission::new(&self.plan.settings, &self.key_hasher, self.now);
        let partition = self.partitions.expect(ownership);
        let guard = &mut self.guards[partition.topic];
        let is_tried = |index: &u32| partition.ledger[*index].trouble.is_some();
        // Every third goes back to a record that has failed, in case each record fails once.
        let again = if guard.probes % 3 == 1 { partition.ready.iter().position(is_tried) } else { None };
        if let Some(place) = again {
            return partition.ready.remove(place);
        }
        if let Some(fresh) = partition.reach(guard.reach, &rules, &mut self.memory) {
            guard.reach = if guard.is_open() { (2 * guard.reach).min(REACH_MAX) } else { 1 };
            return Some(fresh);
        }
        guard.is_out_of_reach |= guard.is_open() && (!partition.backlog.is_empty() || partition.pause.is_some());
        let is_untried = |index: &u32| partition.ledger[*index].trouble.is_none();
        let place = match guard.state {
            State::Checking => partition.ready.iter().rposition(is_untried),
            _ => None,
        };
        partition.ready.remove(place.unwrap_or_else(|| self.rng.usize(..partition.ready.len().max(1))))
    }

    /// Whether this topic's guard wants a probe now.
    pub(super) fn wants_probe(&self, topic: usize) -> bool {
        let guard = &self.guards[topic];
        guard.is_due(self.now, self.isolation.waiting())
            && !guard.is_tripped
            && (guard.is_open() || guard.probes < CHECKS)
    }

    /// A call has succeeded after others had failed, so the fault was theirs, or is over.
    #[cold]
    pub(super) fn end_spell(&mut self, topic: usize) {
        let guard = &mut self.guards[topic];
        let lasted = guard.close(State::Closed, self.now);
        self.runnable.extend(guard.blocked.drain(..));
        lasted
            .into_iter()
            .for_each(|lasted| self.notify(Notice::OutageEnded(self.plan.topics[topic].name.clone(), lasted)));
        self.forward_waiting(topic);
        self.judge_hops(topic, Time::MAX);
        self.give_up_doubted(topic);
    }

    fn give_up_doubted(&mut self, topic: usize) {
        for id in std::mem::take(&mut self.guards[topic].doubted) {
            let partition = self.partitions.owned(id.ownership).filter(|partition| partition.leaving.is_none());
            if let Some(Standing::GivenUp { reason, rule }) = partition.and_then(|it| it.ledger[id.entry].standing()) {
                self.give_up(id, reason, rule);
            }
        }
    }

    /// When this topic's guard next decides something by itself.
    fn guard_deadline(&self, topic: usize) -> Option<Time> {
        let guard = Some(&self.guards[topic]).filter(|guard| !guard.is_paused_by_order)?;
        let is_idle = guard.running == 0 && !self.isolation.is_active() && self.runnable.is_empty();
        let is_quiet = is_idle && self.limiters.iter().all(|limiter| limiter.next_deadline().is_none());
        match guard.state {
            State::Checking if guard.probes >= CHECKS => Some(if is_idle { self.now } else { guard.probe_at }),
            State::Checking => is_quiet.then(|| guard.active_at + QUIET),
            State::Open { since } => self.plan.settings.outage.limit.map(|limit| since + limit),
            _ => (is_quiet && !guard.doubted.is_empty()).then(|| guard.active_at + QUIET),
        }
    }

    pub(super) fn next_guard_deadline(&self) -> Option<Time> {
        let probes = self.guards.iter().filter(|guard| guard.is_probing() && !guard.blocked.is_empty());
        let probes = probes.map(|guard| guard.probe_at).filter(|&time| time > self.now);
        (0..self.guards.len()).filter_map(|topic| self.guard_deadline(topic)).chain(probes).min()
    }

    /// Returns whether any guard has decided something.
    pub(super) fn drive_guards(&mut self) -> bool {
        let mut has_decided = false;
        for topic in 0..self.guards.len() {
            has_decided |= self.inquire(topic);
            let guard = &self.guards[topic];
            if !guard.blocked.is_empty() && (guard.admits(self.isolation.waiting()) || self.wants_probe(topic)) {
                self.runnable.extend(self.guards[topic].blocked.drain(..));
                has_decided = true;
            } else if self.guard_deadline(topic).is_some_and(|deadline| deadline <= self.now) {
                self.decide(topic);
                has_decided = true;
            }
        }
        has_decided
    }

    pub(super) fn decide(&mut self, topic: usize) {
        let partitions = self.partitions.iter().filter(|partition| partition.id.topic == topic);
        let held_up: usize = partitions.map(|it| it.followers + it.backlog.len() + it.journal.parked()).sum();
        let guard = &mut self.guards[topic];
        match guard.state {
            State::Open { .. } => {
                guard.close(State::Lapsed, self.now);
                self.notify(Notice::OutageLapsed(self.plan.topics[topic].name.clone()));
            }
            State::Checking => self.open_guard(topic),
            // There are few keys, all of them fail, and many records wait behind them.
            State::Closed if guard.spell() >= KEYS_MIN && held_up >= OUTAGE_KEYS => self.open_guard(topic),
            _ => self.give_up_doubted(topic),
        }
    }

    fn open_guard(&mut self, topic: usize) {
        let guard = &mut self.guards[topic];
        guard.open(self.now, self.plan.settings.outage.probe);
        guard.doubted.clear();
        guard.unforwarded.clear();
        guard.inquiry.hops.clear();
        for partition in self.partitions.iter_mut().filter(|partition| partition.topic == topic) {
            let failed = partition.ledger.all().filter(|(_, entry)| entry.trouble.is_some());
            for index in failed.map(|(index, _)| index).collect::<Vec<_>>() {
                let entry = &partition.ledger[index];
                let is_pending = match entry.standing() {
                    Some(Standing::GivenUp { .. }) => entry.phase == Phase::Doubted,
                    _ => !matches!(entry.phase, Phase::Ended | Phase::Held | Phase::Writing(_)),
                };
                if is_pending {
                    partition.refund(index, guard, self.now, &mut self.runnable);
                }
            }
        }
        let failure = guard.latest_failure.clone().expect("a spell has a failure");
        self.release_suspects(|partition| partition.topic == topic);
        self.notify(Notice::OutageBegan(self.plan.topics[topic].name.clone(), failure));
    }
}
