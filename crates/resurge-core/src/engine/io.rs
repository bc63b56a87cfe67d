//! What passes between the engine and its driver.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Ack, Incident, Notice, TransactionStep};
use crate::record::{Delivery, Header, Headers, Payload};

/// A partition of a source or a tier. Where a share group's member owns one, it is a partition of that source's retry topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PartitionId {
    /// The index of its topic in the plan.
    pub topic: usize,
    /// Its number.
    pub partition: i32,
}

/// One spell of owning a partition. Results from an earlier spell are discarded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ownership(
    /// Its slot and its serial number in one word, so that a [`CallId`] travels in two registers.
    u64,
);

impl Ownership {
    /// One that has always ended.
    pub(super) const NONE: Self = Self(0);

    pub(super) fn new(slot: usize, serial: u32) -> Self {
        Self((slot as u64) << 32 | u64::from(serial))
    }

    #[inline]
    pub(super) fn slot(self) -> usize {
        (self.0 >> 32) as usize
    }
}

/// Names a call until it ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CallId {
    /// The ownership that the call belongs to.
    pub ownership: Ownership,
    pub(super) entry: u32,
}

/// A call to start. The driver applies its topic's timeout, and reports exactly one outcome.
#[derive(Debug)]
pub struct Call {
    /// What to report the outcome under.
    pub id: CallId,
    /// The index of its source topic in the plan.
    pub topic: usize,
    /// What the handler gets.
    pub delivery: Delivery,
    /// The other records of a batch, all of the same partition.
    pub rest: Vec<Delivery>,
}

/// Names a write until it ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WriteId(pub usize);

/// What a write is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteKind {
    /// The copy of a record that can't succeed.
    DeadLetter,
    /// A record that a handler emitted.
    Output,
    /// The copy of a record for its next tier.
    Hop,
    /// The copy of a drained tier's record for the journal.
    Request,
}

/// A record to write, stamped with the time of writing.
#[derive(Clone, Debug)]
pub struct Write {
    /// What it is for.
    pub kind: WriteKind,
    /// The partition and offset of the record that it is for.
    pub source: (PartitionId, i64),
    /// Its topic.
    pub topic: Arc<str>,
    /// Its partition; with `None` its key picks one.
    pub partition: Option<i32>,
    /// Its key and value. [`Write::headers`] gives its headers.
    pub payload: Payload,
    pub(super) added: Headers,
}

impl Write {
    /// The headers to write, in order.
    pub fn headers(&self) -> impl Iterator<Item = Header<'_>> {
        let replaces = self.kind == WriteKind::DeadLetter;
        let own = self.payload.headers().filter(move |header| !(replaces && crate::dead_letter::is_added(header.name)));
        own.chain(self.added.iter())
    }

    /// The bytes that its key, value and headers take together.
    pub fn size(&self) -> usize {
        self.payload.size() + self.added.size()
    }
}

/// Why a write failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WriteError {
    /// The broker's or the client's words.
    pub text: String,
    /// What it means for us.
    pub kind: WriteErrorKind,
}

/// What a failed write means for us.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteErrorKind {
    /// The topic or the partition doesn't exist.
    Missing,
    /// The topic takes no record of this size.
    TooLarge,
    /// The topic takes no such record, as when it is compacted and the key is null.
    Invalid,
    /// We may not write to the topic.
    Denied,
    /// It was dropped with its transaction, through no fault of its own or its topic's.
    Aborted,
    /// Anything else.
    Other,
}

/// Names an append until it ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AppendId(pub u64);

/// An entry to add to a journal, stamped with the time of writing.
#[derive(Clone, Debug)]
pub struct Append {
    /// What to report its result under.
    pub id: AppendId,
    /// Its key and value. [`Append::headers`] gives its headers.
    pub payload: Payload,
    pub(super) entry: Vec<u8>,
}

impl Append {
    /// The headers to write, in order.
    pub fn headers(&self) -> impl Iterator<Item = Header<'_>> {
        self.payload.headers().chain([Header { name: crate::journal::HEADER.as_bytes(), value: Some(&self.entry) }])
    }
}

/// A journal partition is read in two places at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reading {
    /// From its first record on, and then as it grows.
    Tail,
    /// Where the records lie that are about to fall due.
    Sweep,
}

/// An offset and its metadata.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Commit {
    /// The lowest unfinished offset.
    pub offset: i64,
    /// The progress map, or whatever another program stored.
    pub metadata: Vec<u8>,
}

/// Why a partition's commit failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CommitError {
    /// What it means for us.
    pub kind: CommitErrorKind,
    /// The broker's or the client's words.
    pub text: String,
}

/// What a failed commit means for us.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommitErrorKind {
    /// We are no longer a member of the group.
    Fenced,
    /// The group is between generations; this passes.
    Rebalancing,
    /// The broker takes less metadata than was sent.
    TooLarge,
    /// Anything else.
    Other,
}

/// The partitions of one topic that the group has just given us, and what Kafka knows of them.
#[derive(Clone, Debug, Default)]
pub struct Assignment {
    /// The index of the topic in the plan.
    pub topic: usize,
    /// Kafka's id for the topic; 0 if it has none.
    pub topic_id: u128,
    /// How many partitions the topic has.
    pub partition_count: usize,
    /// The partitions given.
    pub partitions: Vec<i32>,
    /// Their commits. With `start = "latest"`, those of the topic's other partitions too.
    pub commits: BTreeMap<i32, Commit>,
    /// With `start = "latest"`, the end offsets of those that have no commit.
    pub ends: BTreeMap<i32, i64>,
}

/// What the driver is to do.
#[derive(Debug)]
pub enum Action {
    /// Accept the assignment, and fetch each partition from its offset, or from its first record for `None`.
    Assign(Vec<(PartitionId, Option<i64>)>),
    /// Stop fetching the partition, and drop what was prefetched.
    Pause(PartitionId),
    /// Fetch the partition again, from this offset, or from its first record for `None`.
    Resume(PartitionId, Option<i64>),
    /// Send [`super::Engine::write`] of this id, and report exactly one result.
    Write(WriteId),
    /// Add these to the partition's journal, in this order, and report each that is stored and the first that fails.
    Append(PartitionId, Vec<Append>),
    /// Read the partition's journal from this position, or from its first record for `None`. Drop what was prefetched.
    Read(Reading, PartitionId, Option<i64>),
    /// Stop reading the partition's journal.
    StopReading(Reading, PartitionId),
    /// Delete the entries before this position from the partition's journal. A failure is only a warning.
    Trim(PartitionId, i64),
    /// Commit these, and report the result. Only one commit is under way at a time.
    Commit(Vec<(PartitionId, Commit)>),
    /// Take this step with the transactional producer, and report the result. Only one is under way at a time.
    Transaction(TransactionStep),
    /// Have this poller acquire one batch from these topics, and report it. Until then a further one replaces this, and
    /// one with no topics makes the poller leave the share group.
    Poll(usize, Vec<usize>),
    /// Have this poller acknowledge these offsets.
    Acknowledge(usize, Vec<(PartitionId, i64, Ack)>),
    /// Read the commits of all this source's partitions, and report them.
    Inquire(usize),
    /// Cancel the calls of this ownership, and report each as cancelled.
    Cancel(Ownership),
    /// Let go of the partitions that were revoked or lost.
    Release,
    /// Leave this one of the plan's groups and join it again, so that everything is assigned anew.
    Rejoin(usize),
    /// Create the retry and dead-letter topics that are missing, and the partitions that retry topics lack.
    CreateTopics,
    /// Tell the user.
    Notice(Box<Notice>),
    /// Leave the group and end.
    Stop(StopCause),
}

/// Why the engine stops.
#[derive(Clone, Debug)]
pub enum StopCause {
    /// It was asked to.
    Requested,
    /// This failure's verdict, or its `give_up`, is `stop`.
    Failure(Box<Incident>),
    /// It was to drain, and nothing waits in the partitions that it owns: these many, of all.
    Drained(usize, usize),
    /// A retry topic can't be used, or records wait in another. This says so, and what to do.
    Journal(String),
    /// Transactions fail in a way that no retry can mend. This says how, and what to do.
    Transactions(String),
}
