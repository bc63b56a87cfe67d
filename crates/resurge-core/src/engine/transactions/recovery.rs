//! What follows a failed step: an abort, a new producer, the same commit again, or a stop.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{State, TransactionError, TransactionErrorKind as Kind, transactions};
use crate::engine::partition::Leaving;
use crate::engine::writes::rewrite_delay;
use crate::engine::{Engine, Notice, StopCause, WriteErrorKind};
use crate::plan::TransactionPlan;

/// The pause after a step that has failed, unless others have just before.
const RETRY_DELAY: Duration = Duration::from_millis(20);

/// What is kept holds up every commit, so it is given up once it has failed this often.
const FAILURES_TO_KEEP_MAX: u32 = 4;

/// So many fencings within so long mean that another process has our id. An idle one commits only every 20 s.
const FENCINGS_MAX: usize = 3;
const FENCINGS_WINDOW: Duration = Duration::from_secs(300);

impl Engine {
    pub(super) fn recover(&mut self, mut error: TransactionError) {
        self.plan.secrets.clean(&mut error.text, crate::dead_letter::MESSAGE_BYTES_MAX);
        let was = transactions!(self).state;
        // A failed write says more than the abort that it led to.
        if let (Kind::Abortable | Kind::Network, Some(cause)) =
            (error.kind, self.failed_write().filter(|_| was == State::Aborting))
        {
            error = cause;
        }
        let kind = error.kind;
        if let Some(message) = self.hopeless_cause(&error) {
            self.abandon_commit();
            self.roll_back();
            // A stop with no last commit would pass for a death, and be put down to the records in flight.
            if kind == Kind::Denied && !error.may_have_committed && !self.is_stopping() {
                let transactions = transactions!(self);
                (transactions.state, transactions.denial) = (State::Spent(self.now), Some(error.text));
            } else {
                transactions!(self).state = State::Hopeless;
                self.hand_over(&self.partitions.ids(), Leaving::Lost, Duration::ZERO, false);
            }
            return self.stop(StopCause::Transactions(message));
        }
        let (may_have_committed, delay) = (error.may_have_committed, self.count_failure(error));
        if may_have_committed && kind == Kind::CommitTimeout {
            return transactions!(self).state = State::Unsure(self.now + delay);
        }
        self.abandon_commit();
        if may_have_committed {
            self.resume_from_commits("a commit's outcome can't be learned from its producer");
        } else if kind == Kind::Evicted && self.partitions.iter().any(|it| it.leaving != Some(Leaving::Lost)) {
            self.fence_all();
        }
        let needs_only_abort = matches!(kind, Kind::Abortable | Kind::Rebalancing | Kind::Evicted);
        if needs_only_abort && was == State::Committing && !may_have_committed {
            return transactions!(self).state = State::Spoiled;
        }
        let rest = self.roll_back();
        transactions!(self).state = State::Spent(self.now + delay.max(rest.time));
    }

    /// The write that has failed this transaction, as an error of the transaction's.
    fn failed_write(&mut self) -> Option<TransactionError> {
        let transactions = transactions!(self);
        let errors = transactions.failed_writes.iter().map(|(_, error)| error).chain(&transactions.failed_append);
        let causes = errors.filter(|error| error.kind != WriteErrorKind::Aborted);
        let cause = causes.max_by_key(|error| error.kind == WriteErrorKind::Denied)?;
        let kind = if cause.kind == WriteErrorKind::Denied { Kind::Denied } else { Kind::Abortable };
        Some(TransactionError { kind, text: cause.text.clone(), may_have_committed: false })
    }

    pub(super) fn resume_after_abort(&mut self) {
        match self.failed_write() {
            Some(error) if error.kind == Kind::Denied => return self.recover(error),
            Some(error) => _ = self.count_failure(error),
            None => {}
        }
        let rest = self.roll_back();
        let state = if rest.needs_producer { State::Spent } else { State::Resting };
        transactions!(self).state = state(self.now + rest.time);
    }

    /// Returns the pause before the next step.
    fn count_failure(&mut self, error: TransactionError) -> Duration {
        self.counters.transaction_errors[error.kind as usize] += 1;
        let transactions = transactions!(self);
        transactions.failures += 1;
        let delay = transactions.failures.checked_sub(3).map(|failures| rewrite_delay(failures.min(3), self.rng.f64()));
        if transactions.error.replace(error.clone()).is_none_or(|earlier| earlier.kind != error.kind) || delay.is_some()
        {
            self.notify(Notice::TransactionFailed(error));
        }
        delay.unwrap_or(RETRY_DELAY)
    }

    /// What to tell the user, if no retry can mend this.
    fn hopeless_cause(&mut self, TransactionError { kind, text, .. }: &TransactionError) -> Option<String> {
        let transactions = transactions!(self);
        let (id, TransactionPlan { id: pattern, timeout, .. }) = (&transactions.id, &transactions.plan);
        let has_timed_out = transactions.opened_at.is_some_and(|at| self.now.since(at) >= *timeout);
        match kind {
            Kind::Denied => {
                let written = transactions.sent.iter().map(|id| &*self.writes.pending[id.0].write.topic);
                let sealed = self.partitions.iter().filter(|it| it.journal.is_sealed());
                let topics: BTreeSet<_> =
                    written.chain(sealed.filter_map(|it| Some(&*it.journal.plan.as_ref()?.topic))).collect();
                let topics: String = topics.iter().map(|topic| format!(", Write on the topic {topic}")).collect();
                Some(format!(
                    "the brokers deny a transaction: {text}; this user needs Write on the transactional id {id}{topics}, \
                     and Read on the group {}",
                    self.plan.settings.group
                ))
            }
            Kind::Unsupported => Some(format!(
                "the brokers refuse our transactions: {text}; transaction.timeout.ms under [kafka], now {}, must not \
                 exceed their transaction.max.timeout.ms, and their offset.metadata.max.bytes must be 4096 or more",
                timeout.as_millis()
            )),
            Kind::Fenced | Kind::InvalidEpoch if !has_timed_out && !pattern.contains(TransactionPlan::RANDOM) => {
                transactions.fenced_at.retain(|&at| self.now.since(at) < FENCINGS_WINDOW);
                transactions.fenced_at.push_back(self.now);
                (transactions.fenced_at.len() >= FENCINGS_MAX).then(|| {
                    format!(
                        "duplicate transactional id: another process uses {id}, and has fenced this one {FENCINGS_MAX} \
                         times; give each its own transactional_id, or remove that setting"
                    )
                })
            }
            _ => None,
        }
    }

    /// Drops all that isn't committed, and has the partitions assigned anew, which shows what is.
    fn resume_from_commits(&mut self, cause: &str) {
        self.notify(Notice::Resuming(cause.to_owned()));
        self.fence_all();
        self.rejoin_at.fill(Some(self.now));
    }

    fn roll_back(&mut self) -> Rest {
        let needs_producer = self.take_writes_back();
        for partition in self.partitions.iter_mut() {
            partition.is_dirty |= std::mem::take(&mut partition.is_in_transaction);
            partition.journal.unseal();
        }
        let transactions = transactions!(self);
        (transactions.is_recovering, transactions.opened_at, transactions.failed_append) = (true, None, None);
        if !std::mem::take(&mut transactions.has_failed_to_keep) {
            return Rest { time: RETRY_DELAY, needs_producer };
        }
        let time = rewrite_delay(transactions.failures_to_keep, self.rng.f64());
        transactions.failures_to_keep = (transactions.failures_to_keep + 1) % FAILURES_TO_KEEP_MAX;
        if transactions.failures_to_keep == 0 {
            self.resume_from_commits("a topic refuses what it took in an aborted transaction");
            return Rest { time: RETRY_DELAY, needs_producer };
        }
        Rest { time, needs_producer }
    }
}

/// What comes between a transaction that has failed and the next.
struct Rest {
    time: Duration,
    needs_producer: bool,
}
