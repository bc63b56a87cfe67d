//! What the engine tells logs, hooks and alerts.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::{CommitError, TransactionError};
use crate::alerts::Alert;
use crate::control::Order;
use crate::progress::Unusable;
use crate::record::{Delivery, Source};
use crate::verdict::{Failure, Reason, Verdict};

/// A failed call.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Incident {
    /// The record, and which attempt failed.
    pub delivery: Delivery,
    /// The failure, with secrets masked.
    pub failure: Arc<Failure>,
}

/// A record is to be called again.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Retrying {
    /// The call that failed.
    pub incident: Incident,
    /// Its verdict.
    pub verdict: Verdict,
    /// The wait before the next call; zero for an immediate retry.
    pub wait: Duration,
    /// Whether it is to wait in the retry topic.
    pub is_parked: bool,
}

/// A record's dead letter was confirmed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeadLettered {
    /// The last call.
    pub incident: Incident,
    /// Why it got no other.
    pub reason: Reason,
    /// The dead-letter topic.
    pub topic: Arc<str>,
}

/// A record succeeded after failing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Recovered {
    /// The record, and which attempt succeeded.
    pub delivery: Delivery,
    /// The time since its first failure.
    pub after: Duration,
}

/// Something that the user should hear of.
#[derive(Clone, Debug)]
pub enum Notice {
    /// A record is to be called again.
    Retrying(Retrying),
    /// A record's dead letter was confirmed.
    DeadLettered(DeadLettered),
    /// A record succeeded after failing.
    Recovered(Recovered),
    /// A record was dropped, as `give_up = "skip"` or an operator asks.
    Skipped(Incident, Reason),
    /// A record is held, as `give_up = "hold"` asks.
    Held(Incident, Reason),
    /// This topic's guard has opened, with this latest failure.
    OutageBegan(Arc<str>, Arc<Failure>),
    /// A call for this topic has succeeded, after an outage of this long.
    OutageEnded(Arc<str>, Duration),
    /// This topic's outage has outlasted `outage.limit`, or an operator has ended it.
    OutageLapsed(Arc<str>),
    /// This hop's last attempt fell in an outage that other members have seen, and is given back.
    Refunded(Delivery),
    /// This topic's calls are throttled, so fewer run at a time.
    Throttled(Arc<str>),
    /// This record's dead letter would exceed `dead_letter.limit`, so its topic is paused.
    LimitReached(Incident),
    /// This record was in flight at a death, and is about to run alone.
    Isolating(Delivery),
    /// This partition's journal can't be written or read.
    JournalFailed(Arc<Source>, String),
    /// The retry topic doesn't take the record at this offset, which waits in memory.
    TooLargeToPark(Arc<Source>, i64),
    /// About this many parked records were deleted from the retry topic by someone else.
    ParkedLost(Arc<Source>, usize),
    /// A write for the record at this offset to this topic failed, and will be sent again.
    WriteFailed(Arc<Source>, i64, Arc<str>, String),
    /// A commit failed, and will be sent again.
    CommitFailed(CommitError),
    /// A step of a transaction failed, and is being recovered from.
    TransactionFailed(TransactionError),
    /// What the calls since the last commit have done can't be committed, for this reason, so they run again.
    Resuming(String),
    /// A partition can't be fetched.
    FetchFailed(Arc<Source>, String),
    /// These offsets were deleted before they were read.
    OffsetsLost(Arc<Source>, Range<i64>),
    /// The partition was truncated or recreated, and is read again from this offset.
    Rewound(Arc<Source>, i64),
    /// A commit's metadata was not used, so all from the committed offset is replayed.
    MapUnusable(Arc<Source>, Unusable),
    /// The progress map overflowed, so a take-over would replay all from this offset with fresh attempts.
    MapTruncated(Arc<Source>, i64),
    /// The progress map overflowed, so a take-over would give some records fresh attempts.
    FailuresForgotten(Arc<Source>),
    /// The partition was given up before its last progress was committed, so some records will run again.
    Uncommitted(Arc<Source>),
    /// This many records of the partition come with this delivery count, as an earlier holder didn't settle them.
    Redelivered(Arc<Source>, usize, u16),
    /// The record at this offset is at its last delivery and has no copy, so it is lost if the process ends now.
    LastDelivery(Arc<Source>, i64),
    /// The record at this offset can't be read, for this reason, and is released.
    Unreadable(Arc<Source>, i64, String),
    /// The share group can't be polled.
    PollFailed(String),
    /// This many acknowledgements have failed for this reason, so their records will be delivered again.
    AcknowledgingFailed(usize, String),
    /// An operator has given this order.
    Ordered(Order),
    /// These offsets can't be read, and were passed over as an operator asks.
    PassedOver(Arc<Source>, Range<i64>),
    /// Something is worth an operator's attention.
    Alert(Alert),
}
