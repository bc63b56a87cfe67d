//! The calls that a command handler's child hasn't answered, and whose fault it is when it hangs.
//!
//! A child may take one line at a time, so a call can sit in the pipe behind others. Its timeout therefore starts
//! again with each answer, until a later call has been answered, which shows that the child has read it.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::time::{Human, Time};
use crate::verdict::{Failure, Verdict};

/// Unanswered calls, each with a `T` through which to report it.
#[derive(Debug)]
pub struct Unanswered<T> {
    timeout: Duration,
    calls: BTreeMap<u64, (Time, T)>,
    /// Ids are never reused, so a late or repeated answer matches no call.
    last_id: u64,
    highest_answered: u64,
    last_progress: Time,
}

/// What a timeout leads to.
#[derive(Debug)]
pub struct Expiry<T> {
    /// The calls that have failed.
    pub failed: Vec<(T, Failure)>,
    /// Whether the child has gone silent, and is to be replaced. The other calls are then forgotten.
    pub is_hung: bool,
}

impl<T> Unanswered<T> {
    /// No calls yet.
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, calls: BTreeMap::new(), last_id: 0, highest_answered: 0, last_progress: Time::default() }
    }

    /// Adds a call, and returns its id.
    pub fn send(&mut self, now: Time, reply: T) -> u64 {
        self.last_id += 1;
        self.calls.insert(self.last_id, (now, reply));
        self.last_id
    }

    /// A child has started. The calls that waited for it start their time now.
    pub fn started(&mut self, now: Time) {
        self.last_progress = now;
    }

    /// Takes the call that `id` answers, if it is unanswered.
    pub fn answer(&mut self, now: Time, id: u64) -> Option<T> {
        let (_, reply) = self.calls.remove(&id)?;
        if id > self.highest_answered + 1 {
            for (start, _) in self.calls.range_mut(self.highest_answered + 1..id).map(|(_, call)| call) {
                *start = self.last_progress.max(*start);
            }
        }
        self.highest_answered = self.highest_answered.max(id);
        self.last_progress = now;
        Some(reply)
    }

    /// The earliest time at which a call can time out.
    pub fn next_deadline(&self, now: Time) -> Time {
        let start = self.calls.first_key_value().map_or(now, |(&id, &(sent, _))| {
            if id < self.highest_answered { sent } else { sent.max(self.last_progress) }
        });
        start + self.timeout
    }

    /// Times out the calls that are overdue.
    pub fn expire(&mut self, now: Time) -> Expiry<T> {
        let mut failed = Vec::new();
        while self.next_deadline(now) <= now
            && let Some((id, (_, reply))) = self.calls.pop_first()
        {
            if id < self.highest_answered {
                failed.push((reply, Failure::timeout(self.timeout)));
                continue;
            }
            let message =
                format!("no answer within {} (handler.timeout); does the child flush stdout?", Human(self.timeout));
            failed.push((reply, Failure::new("Timeout", message)));
            self.forget();
            return Expiry { failed, is_hung: true };
        }
        Expiry { failed, is_hung: false }
    }

    /// The child has ended, as `report` describes. The engine finds out which record, if any, is to blame.
    pub fn exited(&mut self, report: &str) -> Vec<(T, Failure)> {
        self.abandon(&Failure::new("HandlerExited", report).private().death())
    }

    /// Drops every call without a verdict, for its caller to send to the next child.
    pub fn forget(&mut self) {
        self.calls.clear();
    }

    /// Fails every call, through no fault of its record.
    pub fn abandon(&mut self, failure: &Failure) -> Vec<(T, Failure)> {
        let calls = std::mem::take(&mut self.calls).into_values();
        calls.map(|(_, reply)| (reply, failure.clone().verdict(Verdict::Unavailable))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Time {
        Time::from_millis(seconds * 1000)
    }

    fn sent(count: u64) -> Unanswered<u64> {
        let mut calls = Unanswered::new(Duration::from_secs(10));
        (1..=count).for_each(|id| assert_eq!(calls.send(at(0), id), id));
        calls
    }

    fn verdicts(failed: &[(u64, Failure)]) -> Vec<(u64, Verdict)> {
        failed.iter().map(|(id, failure)| (*id, failure.verdict.unwrap_or(failure.fallback))).collect()
    }

    #[test]
    fn a_call_that_queues_behind_others_does_not_time_out() {
        let mut calls = sent(64);
        for id in 1..=64 {
            assert!(calls.expire(at(9 * id)).failed.is_empty());
            assert_eq!(calls.answer(at(9 * id), id), Some(id));
        }
    }

    #[test]
    fn a_call_that_later_ones_overtake_times_out_alone() {
        let mut calls = sent(3);
        calls.answer(at(9), 2);
        let expiry = calls.expire(at(10));
        assert_eq!((verdicts(&expiry.failed), expiry.is_hung), (vec![(1, Verdict::Retry)], false));
        assert_eq!(calls.answer(at(11), 1), None);
        assert_eq!(calls.answer(at(11), 3), Some(3));
    }

    #[test]
    fn a_silent_child_costs_only_the_oldest_call_an_attempt() {
        let expiry = sent(2).expire(at(10));
        assert!(expiry.is_hung);
        assert_eq!(verdicts(&expiry.failed), [(1, Verdict::Retry)]);
    }

    #[test]
    fn a_death_uses_no_attempt_and_makes_every_unanswered_call_a_suspect() {
        let mut calls = sent(3);
        calls.answer(at(1), 1);
        let failed = calls.exited("");
        assert_eq!(verdicts(&failed), [(2, Verdict::Unavailable), (3, Verdict::Unavailable)]);
        assert!(failed.iter().all(|(_, failure)| failure.is_death && failure.message_is_private));
    }
}
