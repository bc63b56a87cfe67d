//! Starting calls, and acting on how they end.

use std::cmp::Reverse;
use std::sync::Arc;

use super::partition::{Admission, Leaving, Partition, Phase, Trouble};
use super::{Call, CallId, Engine, Incident, Notice, Ownership, Recovered, Retrying, StopCause, Timer};
use crate::dead_letter::{ERROR_BYTES_MAX, MESSAGE_BYTES_MAX};
use crate::policy::{History, Ladder, Step};
use crate::progress::Standing;
use crate::settings::GiveUp;
use crate::time::Time;
use crate::verdict::{Failure, Outcome, Reason, Verdict};

enum Turn {
    Call(Call),
    /// A record was dealt with without a call, and the partition may have more.
    Again,
    /// The partition has nothing to start.
    Idle,
    /// The partition waits for its rate limit.
    Blocked,
}

impl Engine {
    /// The next call to start. There is none while an action waits, so that a record's end is told before its
    /// follower begins.
    #[inline]
    pub fn poll_call(&mut self) -> Option<Call> {
        while self.running < self.plan.settings.concurrency && self.actions.is_empty() {
            let ownership = self.runnable.pop_front()?;
            match self.take_turn(ownership) {
                Turn::Call(call) => {
                    self.runnable.push_back(ownership);
                    return Some(call);
                }
                Turn::Again => self.runnable.push_front(ownership),
                Turn::Idle => {
                    if let Some(partition) = self.partitions.owned(ownership) {
                        partition.is_scheduled = false;
                    }
                }
                Turn::Blocked => {}
            }
        }
        None
    }

    #[inline]
    fn take_turn(&mut self, ownership: Ownership) -> Turn {
        let Some(partition) = self.partitions.owned(ownership) else { return Turn::Idle };
        if !partition.is_confirmed || partition.leaving.is_some() {
            return Turn::Idle;
        }
        let admission = Admission {
            ordering: self.plan.settings.ordering,
            key_hasher: &self.key_hasher,
            map_bits: self.commits.map_bits,
            now: self.now,
        };
        let Some(index) = partition.ready.pop_front().or_else(|| partition.admit(&admission, &mut self.memory)) else {
            return Turn::Idle;
        };
        let id = CallId { ownership, entry: index };
        // An inherited standing takes effect here, once the record heads its lane.
        match partition.ledger[index].standing() {
            Some(Standing::Due(due)) if due > self.now => self.wait(id, due),
            Some(Standing::GivenUp { reason, rule }) => self.give_up(id, reason, rule),
            _ => {
                let topic = partition.id.topic;
                if let Some(limiter) = self.plan.topics[topic].rate.map(|index| &mut self.limiters[index]) {
                    if !limiter.allows(self.now) {
                        partition.ready.push_front(index);
                        limiter.block(ownership);
                        return Turn::Blocked;
                    }
                    limiter.take(self.now);
                }
                partition.enter(index, Phase::Running, self.now);
                partition.running += 1;
                self.running += 1;
                let delivery = partition.delivery(index, partition.ledger[index].attempts() + 1);
                return Turn::Call(Call { id, topic, delivery });
            }
        }
        Turn::Again
    }

    /// Takes the one outcome that each call has.
    #[inline]
    pub fn handle_call_ended(&mut self, id: CallId, outcome: Outcome) {
        self.running -= 1;
        let Some(partition) = self.partitions.owned(id.ownership) else { return };
        partition.running -= 1;
        if partition.leaving == Some(Leaving::Lost) {
            return;
        }
        match outcome.checked() {
            Outcome::Handled(outputs) => {
                self.counters.calls[Verdict::Ok as usize] += 1;
                if outputs.is_empty() { self.finish_handled(id) } else { self.emit(id, &outputs) }
            }
            Outcome::Failed(failure) => self.fail(id, *failure),
            Outcome::Cancelled => self.make_ready(id),
        }
    }

    fn fail(&mut self, id: CallId, mut failure: Failure) {
        self.plan.secrets.clean(&mut failure.error, ERROR_BYTES_MAX);
        self.plan.secrets.clean(&mut failure.message, MESSAGE_BYTES_MAX);
        let partition = self.partitions.owned(id.ownership).expect("the caller checked the ownership");
        let policy = &self.plan.topics[partition.id.topic].policy;
        let (verdict, rule) = policy.classify(&failure);
        self.counters.calls[verdict as usize] += 1;

        let entry = &mut partition.ledger[id.entry];
        let attempt = entry.attempts() + 1;
        let mut history = entry.trouble.as_ref().map_or(History::new(self.now), |trouble| trouble.history);
        let step = if self.stopping.is_some() { Ladder::step_while_stopping } else { Ladder::step };
        let step = step(policy.ladder(rule), verdict, failure.after, &mut history, self.now, self.rng.f64());
        if step == Step::Finish {
            return self.finish_handled(id);
        }
        let failure = Arc::new(failure);
        let trouble = entry.trouble.get_or_insert_with(|| Box::new(Trouble::new(history, Standing::Due(self.now))));
        let cost_before = trouble.cost();
        let first = trouble.failures.take().map_or_else(|| failure.clone(), |(first, _)| first);
        (trouble.history, trouble.failures) = (history, Some((first, failure)));
        partition.failure_cost = partition.failure_cost + trouble.cost() - cost_before;
        self.memory.failures = self.memory.failures + trouble.cost() - cost_before;

        match step {
            Step::Wait(wait) => {
                let incident = partition.incident(id.entry, attempt);
                self.wait(id, self.now + wait);
                self.notify(Notice::Retrying(Retrying { incident, verdict, wait }));
            }
            Step::GiveUp(reason) => self.give_up(id, reason, rule),
            Step::Stop => self.stop_at(id, attempt),
            Step::Finish => unreachable!("handled above"),
        }
    }

    fn wait(&mut self, id: CallId, due: Time) {
        let partition = self.partitions.owned(id.ownership).expect("the caller checked the ownership");
        partition.set_standing(id.entry, Standing::Due(due));
        partition.enter(id.entry, Phase::Waiting, self.now);
        if due <= self.now {
            self.make_ready(id);
        } else {
            self.timers.push(Reverse((due, Timer::Retry(id))));
        }
    }

    pub(super) fn make_ready(&mut self, id: CallId) {
        let Some(partition) = self.partitions.owned(id.ownership) else { return };
        partition.enter(id.entry, Phase::Queued, self.now);
        partition.ready.push_back(id.entry);
        partition.schedule(&mut self.runnable);
    }

    fn give_up(&mut self, id: CallId, reason: Reason, rule: Option<usize>) {
        let partition = self.partitions.owned(id.ownership).expect("the caller checked the ownership");
        let ladder = self.plan.topics[partition.id.topic].policy.ladder(rule);
        let entry = &mut partition.ledger[id.entry];
        let trouble = entry.trouble.as_mut().expect("only a record that has failed is given up");
        trouble.given_up = Some((reason, rule));
        let attempts = trouble.last_attempt();
        match ladder.give_up {
            GiveUp::DeadLetter => self.write_dead_letter(id, reason, rule),
            GiveUp::Skip => {
                let notice = Notice::Skipped(partition.incident(id.entry, attempts), reason);
                self.counters.skipped += 1;
                self.finish(id);
                self.notify(notice);
            }
            GiveUp::Hold => {
                partition.set_standing(id.entry, Standing::GivenUp { reason, rule });
                partition.enter(id.entry, Phase::Held, self.now);
                let notice = Notice::Held(partition.incident(id.entry, attempts), reason);
                self.notify(notice);
            }
            GiveUp::Stop => self.stop_at(id, attempts),
        }
    }

    /// The record stays pending and due, so that a restart with a mended handler calls it again.
    fn stop_at(&mut self, id: CallId, attempt: u32) {
        let partition = self.partitions.owned(id.ownership).expect("the caller checked the ownership");
        partition.set_standing(id.entry, Standing::Due(self.now));
        partition.enter(id.entry, Phase::Held, self.now);
        let incident = partition.incident(id.entry, attempt);
        self.stop(StopCause::Failure(Box::new(incident)));
    }

    #[inline]
    pub(super) fn finish_handled(&mut self, id: CallId) {
        self.counters.handled += 1;
        let partition = self.partitions.owned(id.ownership).expect("the caller checked the ownership");
        if let Some(trouble) = &partition.ledger[id.entry].trouble {
            let delivery = partition.delivery(id.entry, trouble.history.attempts + 1);
            let after = self.now.since(trouble.history.first_failure);
            self.notify(Notice::Recovered(Recovered { delivery, after }));
        }
        self.finish(id);
    }

    #[inline]
    pub(super) fn finish(&mut self, id: CallId) {
        let partition = self.partitions.owned(id.ownership).expect("the caller checked the ownership");
        partition.finish(id.entry, &mut self.memory);
        partition.schedule(&mut self.runnable);
        partition.resume_if_due(self.now, &self.memory, &mut self.actions);
    }
}

impl Partition {
    #[inline]
    pub(super) fn enter(&mut self, index: u32, phase: Phase, now: Time) {
        let entry = &mut self.ledger[index];
        (entry.phase, entry.since) = (phase, now);
    }

    /// The record's latest failure. A progress map has no room for errors, so an inherited one is unknown.
    pub(super) fn incident(&self, index: u32, attempt: u32) -> Incident {
        let failure = match self.ledger[index].trouble.as_ref().and_then(|trouble| trouble.failures.as_ref()) {
            Some((_, latest)) => latest.clone(),
            None => {
                Arc::new(Failure::new("Unknown", "it failed under the partition's last owner, whose log has the error"))
            }
        };
        Incident { delivery: self.delivery(index, attempt), failure }
    }
}
