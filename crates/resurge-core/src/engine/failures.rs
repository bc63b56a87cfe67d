//! What becomes of a record whose call has failed: it waits, is parked, is suspected, or is given up.

use std::cmp::Reverse;
use std::sync::Arc;

use super::entry::{Link, Phase};
use super::guard::State;
use super::{CallId, Engine, Notice, Retrying, StopCause, Timer};
use crate::policy::{History, Ladder, Step, Suspicion};
use crate::progress::Standing;
use crate::settings::GiveUp;
use crate::time::Time;
use crate::verdict::{Failure, Reason, Verdict};

impl Engine {
    pub(super) fn fail(&mut self, id: CallId, mut failure: Failure, was_alone: bool) {
        failure.clean(&self.plan.secrets);
        let partition = self.partitions.expect(id.ownership);
        let topic = partition.topic;
        let (verdict, rule) = self.plan.topics[topic].policy.classify(&failure);
        if failure.is_death && !was_alone {
            self.counters.calls[verdict as usize] += 1;
            return self.suspect(id, self.now);
        }
        if verdict == Verdict::Ok {
            self.succeed(id);
            return self.finish_handled(id);
        }
        self.counters.calls[verdict as usize] += 1;

        let entry = &partition.ledger[id.entry];
        let (key, attempt) = (partition.key(id.entry), entry.attempts() + 1);
        let mut history = entry.trouble.as_ref().map_or(History::BLANK, |trouble| trouble.history);
        if history.is_blank() {
            history.first_failure = self.now;
        }
        let is_expected = verdict != Verdict::Unavailable && partition.has_brought_failures(id.entry);
        let (failure, guard, before) = (Arc::new(failure), &mut self.guards[topic], history);
        if verdict == Verdict::Unavailable && (failure.status == Some(429) || failure.after.is_some()) {
            guard.throttle();
        }
        if !matches!(verdict, Verdict::Transient | Verdict::Retry | Verdict::Unavailable) {
            // It says nothing of an outage, so the next probe needn't wait.
            (guard.probe_at, guard.probes) = (self.now, guard.probes.saturating_sub(u32::from(!guard.is_open())));
        } else if !guard.blames(&history) && !is_expected {
            guard.fail(key, &failure, self.now);
        }
        let gives_way = matches!(verdict, Verdict::Transient | Verdict::Retry)
            && guard.gives_way(&history)
            && (guard.is_out_of_reach || partition.has_follower(id.entry));
        let is_free = guard.is_open() && !gives_way;
        let mut step = self.step(topic, (verdict, rule), &failure, is_free, &mut history);

        let partition = self.partitions.expect(id.ownership);
        let is_last = !is_free && partition.lease().is_some_and(|lease| lease.is_last_chance);
        if is_last && matches!(step, Step::Wait(_)) {
            (step, history.attempts) = (Step::GiveUp(Reason::Exhausted), attempt);
        }
        partition.discharge(id.entry, &mut self.memory);
        let trouble = partition.ledger[id.entry].troubled();
        let first = trouble.failures.take().map_or_else(|| failure.clone(), |(first, _)| first);
        (trouble.history, trouble.failures) = (history, Some((first, failure)));
        partition.charge(id.entry, &mut self.memory);
        partition.touch(id.entry);
        match step {
            _ if self.orders.skip_of(partition, id.entry).is_some() => self.skip(id),
            Step::Wait(wait) => {
                let incident = partition.incident(id.entry, attempt);
                let has_used_attempt = matches!(verdict, Verdict::Transient | Verdict::Retry) && !is_free;
                let stays = history.immediates > before.immediates || history.suspicion != Suspicion::NONE;
                let back_off = if has_used_attempt && !stays { Self::back_off } else { Self::wait };
                let is_parked = back_off(self, id, self.now + wait);
                self.notify(Notice::Retrying(Retrying { incident, verdict, wait, is_parked }));
            }
            Step::GiveUp(reason) => self.reach_cap(id, reason, rule),
            Step::Stop => self.stop_at(id, attempt),
            Step::Finish => unreachable!("handled above"),
        }
    }

    /// The ladder's next step, as the guard and the record's part in deaths change it.
    fn step(
        &mut self,
        topic: usize,
        (verdict, rule): (Verdict, Option<usize>),
        failure: &Failure,
        is_free: bool,
        history: &mut History,
    ) -> Step {
        let (ladder, guard, draw) = (self.plan.topics[topic].policy.ladder(rule), &self.guards[topic], self.rng.f64());
        let suspicion = &mut history.suspicion;
        if failure.is_death {
            if suspicion.has_died_alone && suspicion.is_witnessed && !guard.is_open() {
                return Step::GiveUp(Reason::Crash);
            }
            suspicion.has_died_alone = true;
            // The death is its own, so it uses an attempt, but never the last: a bad deploy dies on every record.
            if verdict == Verdict::Unavailable && !guard.is_open() {
                history.attempts = history.attempts.max((history.attempts + 1).min(ladder.attempts - 1));
            }
        } else if verdict != Verdict::Unavailable {
            // It has reached the handler, which has survived it.
            *suspicion = Suspicion::NONE;
        }
        if is_free && !matches!(verdict, Verdict::Invalid | Verdict::Stop) {
            return Step::Wait(ladder.wait_in_outage(verdict, failure.after, history, draw));
        }
        let now = self.now.minus(guard.stood_still(history.first_failure));
        let step = if self.stopping.is_some() { Ladder::step_while_stopping } else { Ladder::step };
        step(ladder, verdict, failure.after, history, now, draw)
    }

    /// Returns whether the record is to wait in the retry topic.
    pub(super) fn wait(&mut self, id: CallId, due: Time) -> bool {
        let partition = self.partitions.expect(id.ownership);
        partition.set_standing(id.entry, Standing::Due(due));
        if due <= self.now {
            self.make_ready(id);
            return false;
        }
        self.timers.push(Reverse((due, Timer::Retry(id))));
        self.set_aside(id, Phase::Waiting)
    }

    /// Has a record wait or be held, and parks it if that is for long or room is short. Returns whether it does.
    fn set_aside(&mut self, id: CallId, phase: Phase) -> bool {
        let partition = self.partitions.expect(id.ownership);
        partition.enter(id.entry, phase, self.now);
        let entry = &partition.ledger[id.entry];
        let Some(journal) = partition.journal.plan.as_ref().filter(|_| !partition.is_stand_in(entry.record.offset))
        else {
            return false;
        };
        if let Link::Slot(_) = entry.link {
            partition.settle(id.entry, &mut self.memory, self.now);
            return true;
        }
        let (is_long, guard) = (entry.due() > self.now + journal.park_after, &self.guards[partition.topic]);
        let is_parked = partition.can_park()
            && match guard.state {
                State::Open { .. } => guard.parking_room > 0,
                _ => is_long || partition.is_running_short(&self.memory),
            };
        if is_parked {
            partition.park_lane(id.entry);
        } else {
            partition.has_waits_in_place = true;
            partition.has_long_waits |= is_long;
        }
        is_parked
    }

    /// A record is given up only against evidence that the fault is its own, or once there is none to be had.
    pub(super) fn reach_cap(&mut self, id: CallId, reason: Reason, rule: Option<usize>) {
        let partition = self.partitions.expect(id.ownership);
        let is_closed = matches!(self.guards[partition.topic].state, State::Closed | State::Checking);
        if is_closed
            && matches!(reason, Reason::Exhausted | Reason::Expired)
            && partition.has_brought_failures(id.entry)
        {
            return self.doubt_hop(id, Standing::GivenUp { reason, rule });
        }
        self.judge(id, reason, rule);
    }

    pub(super) fn judge(&mut self, id: CallId, reason: Reason, rule: Option<usize>) {
        let partition = self.partitions.expect(id.ownership);
        let guard = &mut self.guards[partition.topic];
        let is_blamed =
            guard.blames(&partition.ledger[id.entry].troubled().history) || partition.has_brought_failures(id.entry);
        let is_plain = match guard.state {
            State::Closed | State::Checking => is_blamed && guard.spell() == 0,
            State::Open { .. } => is_blamed,
            State::Lapsed => true,
        };
        if is_plain || !matches!(reason, Reason::Exhausted | Reason::Expired) {
            return self.give_up(id, reason, rule);
        }
        if guard.is_open() {
            return partition.refund(id.entry, guard, self.now, &mut self.runnable);
        }
        partition.set_standing(id.entry, Standing::GivenUp { reason, rule });
        partition.enter(id.entry, Phase::Doubted, self.now);
        guard.doubted.push(id);
        guard.active_at = self.now;
    }

    pub(super) fn give_up(&mut self, id: CallId, reason: Reason, rule: Option<usize>) {
        let partition = self.partitions.expect(id.ownership);
        // It was only a probe, and the broker delivers its record again.
        if partition.lease().is_some_and(|lease| lease.has_released(id.entry)) {
            return self.finish(id);
        }
        let (topic, guard) = (&self.plan.topics[partition.topic], &mut self.guards[partition.topic]);
        let ladder = topic.policy.ladder(rule);
        let choice = match (reason, ladder.give_up) {
            (Reason::Operator, _) if self.orders.skip_of(partition, id.entry).is_some_and(|it| it.is_saved) => {
                GiveUp::Skip
            }
            (Reason::Operator, _) => GiveUp::DeadLetter,
            // Dropped, it would pass for a redrive that has succeeded.
            (_, GiveUp::Skip) if partition.delivery(id.entry, 0).source.redrives() > 0 => GiveUp::DeadLetter,
            (_, choice) => choice,
        };
        let trouble = partition.ledger[id.entry].troubled();
        trouble.given_up = Some((reason, rule));
        let attempts = trouble.last_attempt();
        match choice {
            GiveUp::DeadLetter => {
                // What the next owner is to do, should no dead letter be confirmed by then. One more call, where the
                // attempts allow it, gives it an invalid record's error.
                let may_call = reason == Reason::Invalid && trouble.history.attempts < ladder.attempts;
                let standing = if may_call { Standing::Due(self.now) } else { Standing::GivenUp { reason, rule } };
                partition.set_standing(id.entry, standing);
                let limit = topic.dead_letter_limit.filter(|_| reason != Reason::Operator);
                if limit.is_none_or(|limit| guard.allows_dead_letter(limit)) {
                    return self.write_dead_letter(id, reason, rule);
                }
                partition.enter(id.entry, Phase::Held, self.now);
                partition.held_records += 1;
                if !std::mem::replace(&mut guard.is_tripped, true) {
                    let notice = Notice::LimitReached(partition.incident(id.entry, attempts));
                    self.notify(notice);
                }
            }
            GiveUp::Skip => {
                // Its commit may have to wait for the journal.
                partition.set_standing(id.entry, Standing::GivenUp { reason, rule });
                let notice = Notice::Skipped(partition.incident(id.entry, attempts), reason);
                self.counters.skipped += 1;
                // First, since the log is all that is left of it.
                self.notify(notice);
                self.finish(id);
            }
            GiveUp::Hold => {
                partition.set_standing(id.entry, Standing::GivenUp { reason, rule });
                partition.held_records += 1;
                let notice = Notice::Held(partition.incident(id.entry, attempts), reason);
                self.set_aside(id, Phase::Held);
                self.notify(notice);
            }
            GiveUp::Stop => self.stop_at(id, attempts),
        }
    }

    /// The record stays pending and due, so that a restart with a mended handler calls it again.
    fn stop_at(&mut self, id: CallId, attempt: u32) {
        let partition = self.partitions.expect(id.ownership);
        partition.set_standing(id.entry, Standing::Due(self.now));
        partition.enter(id.entry, Phase::Held, self.now);
        partition.held_records += 1;
        let incident = partition.incident(id.entry, attempt);
        self.stop(StopCause::Failure(Box::new(incident)));
    }
}
