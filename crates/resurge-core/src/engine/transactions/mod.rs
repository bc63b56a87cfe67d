//! Exactly-once: every write and every commit goes in a transaction. ARCHITECTURE.md has the rules that this keeps.
//!
//! A record ends once its writes are stored in the open transaction, so its follower needn't wait for the commit. The
//! writes are *kept* until then, and sent again after an abort. To commit, the transaction takes no more writes, waits
//! for those in flight, and is *sealed* with the journals' entries and the progress maps.

mod queue;
mod recovery;
mod steps;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::partition::{Leaving, Partition};
use super::{Action, DeadLettered, Engine, Ownership, WriteError, WriteId};
use crate::plan::TransactionPlan;
use crate::time::Time;
use queue::Failing;
pub use steps::*;

/// One producer writes the journals too, and a sweep reads a whole batch for one record.
const BATCH_BYTES: usize = 64 * 1024;

pub(super) struct Transactions {
    plan: TransactionPlan,
    id: String,
    batch_bytes: usize,
    state: State,
    /// When the brokers may first have heard of this transaction.
    opened_at: Option<Time>,
    commit_at: Time,
    /// Whether the last transaction failed. The next carries only what is kept, so that no bad write can starve it.
    is_recovering: bool,

    /// Writes that are yet to be sent. Here and below, each record's lie together.
    queued: VecDeque<WriteId>,
    /// Those that wait for a topic that fails, or for their journal.
    held: Vec<WriteId>,
    pub should_review_held: bool,
    /// Those of this transaction.
    sent: Vec<WriteId>,
    in_flight: usize,
    /// Whether the latest of them are a suspect's.
    has_sent_suspect: bool,
    /// Those of ended records that an abort has left to be sent again.
    unsent_kept: VecDeque<WriteId>,
    /// To be announced once they are committed.
    pub dead_letters: Vec<(Ownership, DeadLettered)>,

    failed_writes: Vec<(WriteId, WriteError)>,
    /// The error of an append that has failed.
    failed_append: Option<WriteError>,
    failing: BTreeMap<Arc<str>, Failing>,
    /// Whether this transaction has failed over something that it can't go without.
    has_failed_to_keep: bool,
    /// How many have done so in a row.
    failures_to_keep: u32,
    /// How many steps have failed in a row.
    failures: u32,
    /// When the producer was lately fenced with no timeout to explain it.
    fenced_at: VecDeque<Time>,
    /// A permission that is missing. No new write is sent while the member stops over it.
    denial: Option<String>,
    /// The latest error, until a transaction commits.
    pub error: Option<TransactionError>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// The producer is to be replaced at this time.
    Spent(Time),
    Starting,
    /// It opens at this time.
    Resting(Time),
    Open,
    Closing,
    Sealed,
    Committing,
    /// The commit's outcome is unknown, and it is to be asked for again at this time.
    Unsure(Time),
    /// It is to be aborted.
    Spoiled,
    Aborting,
    /// No retry can mend it.
    Hopeless,
}

impl Transactions {
    pub fn new(plan: &TransactionPlan, now: Time, rng: &mut fastrand::Rng) -> Self {
        Self {
            id: plan.id.replace(TransactionPlan::RANDOM, &format!("{:016x}", rng.u64(..))),
            plan: plan.clone(),
            batch_bytes: BATCH_BYTES,
            state: State::Spent(now),
            opened_at: None,
            commit_at: now,
            is_recovering: false,
            queued: VecDeque::new(),
            held: Vec::new(),
            should_review_held: false,
            sent: Vec::new(),
            in_flight: 0,
            has_sent_suspect: false,
            unsent_kept: VecDeque::new(),
            dead_letters: Vec::new(),
            failed_writes: Vec::new(),
            failed_append: None,
            failing: BTreeMap::new(),
            has_failed_to_keep: false,
            failures_to_keep: 0,
            failures: 0,
            fenced_at: VecDeque::new(),
            denial: None,
            error: None,
        }
    }

    /// The transaction must not commit, unless it has been asked to already.
    pub fn spoil(&mut self) {
        if matches!(self.state, State::Open | State::Closing | State::Sealed) {
            self.state = State::Spoiled;
        }
    }

    /// Whether any write is stored or kept, and not committed.
    pub fn has_uncommitted(&self) -> bool {
        !(self.sent.is_empty() && self.unsent_kept.is_empty())
    }

    /// Whether what has been written is yet to be aborted.
    pub fn is_aborting(&self) -> bool {
        matches!(self.state, State::Spoiled | State::Aborting)
    }

    pub fn next_deadline(&self) -> Time {
        match self.state {
            State::Spent(at) | State::Resting(at) | State::Unsure(at) => at,
            _ => self.commit_at,
        }
    }
}

/// The engine's transactions, in code that runs only under exactly-once. A macro, since it borrows one field.
macro_rules! transactions {
    ($engine:ident) => {
        $engine.transactions.as_deref_mut().expect("the guarantee is exactly-once")
    };
}
use transactions;

impl Engine {
    pub(super) fn drive_transaction(&mut self) {
        while self.actions.is_empty() {
            let before = transactions!(self).state;
            let (state, step) = self.next_state(before);
            transactions!(self).state = state;
            self.actions.extend(step.map(Action::Transaction));
            if state == before {
                break;
            }
        }
    }

    fn next_state(&mut self, state: State) -> (State, Option<TransactionStep>) {
        let Transactions { id, batch_bytes, in_flight, .. } = transactions!(self);
        match state {
            State::Spent(at) if at <= self.now => {
                (State::Starting, Some(TransactionStep::Start { id: id.clone(), batch_bytes: *batch_bytes }))
            }
            State::Resting(at) if at <= self.now => (State::Open, None),
            State::Open => {
                self.send_kept();
                let closes = self.should_close();
                // While writes are in flight the next ones gather, which makes for fewer and larger requests.
                if closes || transactions!(self).in_flight == 0 || self.memory.has_writes_to_batch() {
                    self.send_queued();
                }
                (if closes { State::Closing } else { State::Open }, None)
            }
            // A step of its own, so that an append which the client refuses at once is reported before the commit.
            State::Closing if *in_flight == 0 => {
                self.seal_journals();
                (State::Sealed, None)
            }
            State::Sealed => self.ask_for_commit(),
            State::Unsure(at) if at <= self.now => (State::Committing, Some(TransactionStep::CommitAgain)),
            State::Spoiled => (State::Aborting, Some(TransactionStep::Abort)),
            _ => (state, None),
        }
    }

    fn should_close(&mut self) -> bool {
        let transactions = transactions!(self);
        if !transactions.unsent_kept.is_empty() {
            return false;
        }
        let has_work = |it: &Partition| it.needs_commit() || it.has_entries_to_seal();
        transactions.is_recovering
            || self.commits.is_urgent()
            || self.memory.kept_are_full()
            || (self.now >= transactions.commit_at && self.partitions.iter().any(has_work))
    }

    fn seal_journals(&mut self) {
        for slot in 0..self.partitions.slots.capacity() {
            let Some(partition) = self.partitions.slots.get(slot) else { continue };
            let Some(topic) = partition.journal.plan.as_ref().map(|plan| &plan.topic) else { continue };
            let transactions = transactions!(self);
            let is_owed = partition.journal.is_owed && partition.leaving != Some(Leaving::Lost);
            if is_owed || (partition.has_entries_to_seal() && transactions.may_try(topic, self.now)) {
                transactions.opened_at.get_or_insert(self.now);
                self.seal_journal(partition.ownership);
            }
        }
    }

    fn ask_for_commit(&mut self) -> (State, Option<TransactionStep>) {
        let commits = self.take_snapshot();
        let transactions = transactions!(self);
        // One that recovers leaves out what is new, which needn't wait another interval for that.
        transactions.commit_at =
            if transactions.is_recovering { self.now } else { self.now + transactions.plan.interval };
        if commits.is_empty() {
            assert!(transactions.sent.is_empty(), "a transaction has writes and no offsets");
            // So that it isn't closed again at once, over entries that can't be sent.
            (transactions.commit_at, transactions.opened_at) =
                (transactions.commit_at + Duration::from_millis(1), None);
            transactions.should_review_held |= std::mem::take(&mut transactions.is_recovering);
            return (State::Open, None);
        }
        transactions.opened_at.get_or_insert(self.now);
        (State::Committing, Some(TransactionStep::Commit(commits)))
    }

    /// Takes the one result that each [`Action::Transaction`] has.
    pub fn handle_step_ended(&mut self, result: Result<(), TransactionError>) {
        let transactions = transactions!(self);
        match (transactions.state, result) {
            (_, Err(error)) => self.recover(error),
            (State::Committing, Ok(())) => self.confirm_transaction(),
            (State::Aborting, Ok(())) => self.resume_after_abort(),
            (_, Ok(())) => transactions.state = State::Open,
        }
    }

    fn confirm_transaction(&mut self) {
        let transactions = transactions!(self);
        // A request to commit that timed out may yet arrive. Under the same epoch it would commit the next transaction.
        let has_stray =
            transactions.error.take().is_some_and(|error| error.kind == TransactionErrorKind::CommitTimeout);
        (transactions.state, transactions.opened_at) =
            (if has_stray { State::Spent(self.now) } else { State::Open }, None);
        (transactions.is_recovering, transactions.should_review_held) = (false, true);
        (transactions.failures, transactions.failures_to_keep) = (0, 0);
        transactions.failing.retain(|_, failing| !failing.is_tried);
        let (sent, dead_letters) =
            (std::mem::take(&mut transactions.sent), std::mem::take(&mut transactions.dead_letters));
        sent.into_iter().for_each(|id| drop(self.forget_write(id)));
        dead_letters.into_iter().for_each(|(_, letter)| self.announce_dead_letter(letter));
        for partition in self.partitions.iter_mut() {
            partition.is_in_transaction = false;
            partition.journal.confirm_seal(self.now);
        }
        self.counters.transactions += 1;
        self.handle_commit_ended(&[]);
    }
}
