//! What passes between the engine and a transactional producer.

use std::fmt;

use crate::engine::{Commit, PartitionId};

/// What the transactional producer is to do. After each step that succeeds, writes join a new transaction.
#[derive(Clone, Debug)]
pub enum TransactionStep {
    /// Replace the producer, which ends what the old one left open. Report none of the old one's writes from now on.
    Start {
        /// The transactional id.
        id: String,
        /// A batch of several records takes this much at most.
        batch_bytes: usize,
    },
    /// Add these offsets to the transaction, as a member of the group, and commit it.
    Commit(Vec<(PartitionId, Commit)>),
    /// Ask again for the commit whose outcome is unknown.
    CommitAgain,
    /// Abort the transaction. If more is wrong than a failed write or a refused offset, report that instead.
    Abort,
}

/// Why a step failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TransactionError {
    /// What it means for us.
    pub kind: TransactionErrorKind,
    /// The broker's or the client's words.
    pub text: String,
    /// Whether the coordinator was asked to commit, and so may have done that.
    pub may_have_committed: bool,
}

/// What a failed step means for us.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransactionErrorKind {
    /// The coordinator has fenced the producer: its transaction timed out, or another has taken its id.
    Fenced,
    /// The same, as a partition's leader reports it.
    InvalidEpoch,
    /// The brokers have forgotten the transactional id.
    ExpiredId,
    /// The transaction can only be aborted.
    Abortable,
    /// A commit got no answer.
    CommitTimeout,
    /// Another request got none, or no coordinator was found.
    Network,
    /// The group was between generations.
    Rebalancing,
    /// We are no longer a member of the group.
    Evicted,
    /// We lack a permission.
    Denied,
    /// The brokers refuse our settings, or theirs don't allow what we need.
    Unsupported,
}

impl TransactionErrorKind {
    /// The kinds that are recovered from, in the order of their declaration.
    pub const RECOVERABLE: [Self; 8] = [
        Self::Fenced,
        Self::InvalidEpoch,
        Self::ExpiredId,
        Self::Abortable,
        Self::CommitTimeout,
        Self::Network,
        Self::Rebalancing,
        Self::Evicted,
    ];
}

impl fmt::Display for TransactionErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Fenced => "fenced",
            Self::InvalidEpoch => "invalid-epoch",
            Self::ExpiredId => "expired-id",
            Self::Abortable => "abortable",
            Self::CommitTimeout => "commit-timeout",
            Self::Network => "network",
            Self::Rebalancing => "rebalancing",
            Self::Evicted => "evicted",
            Self::Denied => "denied",
            Self::Unsupported => "unsupported",
        })
    }
}
