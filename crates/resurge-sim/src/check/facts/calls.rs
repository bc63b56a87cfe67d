//! A record's calls and failures, and what the documented ladder then allows.

use std::time::Duration;

use resurge_core::time::Time;
use resurge_core::verdict::Verdict;

use super::{Call, Facts};
use crate::history::{Ending, MemberId, Position};

impl Facts<'_> {
    /// The record was in flight or named when a process died. The engine books that as an `unavailable` at most.
    pub(super) fn die(&mut self, now: Time, position: Position) {
        let deadline = self.ladder(position, None).deadline;
        let assignments = self.partition(position.partition).assignments;
        let record = self.record(position);
        record.is_recounted = true;
        record.failures_counted += 1;
        (record.first_death, record.deaths) = (record.first_death.or(Some(now)), record.deaths + 1);
        if record.first_failure.is_none() {
            (record.first_failure, record.assignments_at_first_failure) = (Some(now), assignments);
        }
        (record.deadline, record.is_passable) =
            (Some(record.deadline.map_or(deadline, |other| other.min(deadline))), true);
    }

    pub(super) fn start_call(&mut self, now: Time, member: MemberId, position: Position, attempt: u32) {
        let (is_disturbed, is_zombie) =
            (self.is_disturbed(position) || self.may_have_restarted(position), self.ousted.contains_key(&member));
        let (is_first, has_tiers) = (self.record(position).call.is_none(), !self.conditions.plan.tiers.is_empty());
        let partition = self.partition(position.partition);
        (partition.has_had_calls, partition.last_activity) = (true, now);
        if is_first {
            partition.latest_intake = Some((now, position.offset));
        }
        let (disruptions, assignments) = (Some(partition.disruptions), partition.assignments);
        let record = self.record(position);
        // The hop of an earlier call may be stored, or on its way.
        record.is_doubled |= has_tiers && (is_zombie || (is_disturbed && record.first_failure.is_some()));
        if is_zombie {
            record.is_passable = true;
            record.call.iter_mut().for_each(|call| call.disruptions = None);
            return;
        }
        if is_disturbed || record.is_recounted {
            (record.immediates, record.backoffs) = (0, 0);
        }
        record.call = Some(Call {
            member,
            attempt,
            ending: None,
            due: now,
            ended: now,
            has_ended_it: false,
            disruptions,
            assignments,
        });
        let (lane, key) = (record.lane, record.key);
        lane.into_iter().for_each(|(lane, index)| self.lanes[lane].cursor = Some(index));
        key.into_iter().for_each(|lane| self.lanes[lane].running = Some((member, position.offset)));
    }

    pub(super) fn end_call(&mut self, now: Time, member: MemberId, position: Position, ending: Ending) {
        let is_zombie = self.ousted.contains_key(&member);
        self.partition(position.partition).last_activity = now;
        if let Some(lane) = self.records[&position].key {
            self.lanes[lane].running.take_if(|running| *running == (member, position.offset));
        }
        // In a share group its next call may be any member's.
        let is_open = self.guards.iter().any(|(&(other, topic), guard)| {
            guard.is_open && topic == position.partition.topic && (other == member || self.custody.is_some())
        });
        // With no retry topic, a call is cancelled when its lock runs out.
        let is_harmless = matches!(ending, Ending::Handled(_))
            || (ending == Ending::Cancelled && self.deliveries(position).is_none());
        let guard = self.guards.entry((member, position.partition.topic)).or_default();
        match ending {
            Ending::Handled(_) => (guard.failures, self.last_success) = (0, Some(now)),
            Ending::Died => self.die(now, position),
            _ => {}
        }
        let guard = self.guards.entry((member, position.partition.topic)).or_default();
        guard.failures += usize::from(!is_harmless);
        guard.most_failures = guard.most_failures.max(guard.failures);
        self.record(position).is_recounted |= is_open;
        let due = match ending {
            Ending::Failed { verdict, rule, after } => self.fail(now, position, verdict, rule, after, is_zombie),
            _ => now,
        };
        let record = self.record(position);
        match &mut record.call {
            Some(call) if is_zombie => call.disruptions = None,
            Some(call) => (call.ending, call.due, call.ended) = (Some(ending), due, now),
            None => {}
        }
        match ending {
            Ending::Handled(0) => self.end(now, position),
            Ending::Handled(outputs) if !is_zombie || record.missing_outputs.is_empty() => {
                record.missing_outputs.extend(0..outputs)
            }
            _ => {}
        }
    }

    /// Books a failure, and returns the soonest that the documented ladder lets the next call start.
    pub(super) fn fail(
        &mut self,
        now: Time,
        position: Position,
        verdict: Verdict,
        rule: Option<usize>,
        after: Option<Duration>,
        is_zombie: bool,
    ) -> Time {
        let (ladder, assignments) = (self.ladder(position, rule), self.partition(position.partition).assignments);
        let deadline_has_moved = self.conditions.clocks_differ && self.has_moved_since_first_failure(position);
        let record = self.record(position);
        if record.first_failure.is_none() {
            (record.first_failure, record.assignments_at_first_failure) = (Some(now), assignments);
        }
        match verdict {
            Verdict::Invalid => {
                record.was_invalid = true;
                record.failures_counted += 1;
            }
            Verdict::Transient | Verdict::Retry => {
                record.failures_counted += 1;
                record.was_exhausted |= record.failures_counted >= ladder.attempts;
            }
            Verdict::Unavailable | Verdict::Later => {
                record.deadline = Some(record.deadline.map_or(ladder.deadline, |other| other.min(ladder.deadline)));
            }
            Verdict::Ok | Verdict::Stop => {}
        }
        if ladder.is_tiered {
            // A hop has only its attempts, which then decide the delay.
            record.backoffs = 0;
        }
        record.is_passable |= record.was_invalid || record.was_exhausted || record.deadline.is_some();

        let asked = after.filter(|wait| !wait.is_zero());
        match (verdict, asked) {
            _ if is_zombie => now,
            (Verdict::Ok | Verdict::Stop | Verdict::Invalid, _) => now,
            (Verdict::Transient, None)
                if record.immediates < ladder.immediate || (ladder.is_tiered && ladder.immediate > 0) =>
            {
                record.immediates += 1;
                now
            }
            (Verdict::Later, Some(_)) if deadline_has_moved => now,
            (Verdict::Later, Some(wait)) => (now + wait).min(record.first_failure.unwrap_or(now) + ladder.deadline),
            _ => {
                let attempt = record.call.as_ref().map_or(1, |call| call.attempt);
                if ladder.is_tiered && matches!(verdict, Verdict::Transient | Verdict::Retry) {
                    // A last attempt that is given back waits as the one before it did.
                    record.backoffs = (attempt.min(ladder.attempts - 1) as i32 - 1).max(0);
                }
                let delay = (ladder.initial.as_secs_f64() * ladder.multiplier.powi(record.backoffs.min(64)))
                    .min(ladder.max.as_secs_f64());
                let delay = if ladder.is_tiered { ladder.delay(record.backoffs as u32).as_secs_f64() } else { delay };
                record.backoffs += 1;
                now + Duration::from_secs_f64(delay * (1.0 - ladder.jitter))
                    .max(asked.unwrap_or_default().min(ladder.max))
            }
        }
    }
}
