//! What happened in a run, as seen from outside the engine.

use std::fmt;
use std::time::Duration;

use resurge_core::control::Command;
use resurge_core::engine::{Ack, Commit, Notice, PartitionId, Status};
use resurge_core::journal::{Entry, Request};
use resurge_core::progress::{ProgressMap, Standing};
use resurge_core::record::{Fetched, Payload};
use resurge_core::time::{Human, Time};
use resurge_core::verdict::{Reason, Verdict};

/// One process. A restart is a new one.
pub type MemberId = usize;

/// Where a record is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    /// Its partition.
    pub partition: PartitionId,
    /// Its offset.
    pub offset: i64,
}

impl Position {
    /// The offsets from this one on are redriven records', of which no commit speaks.
    pub const REDRIVEN: i64 = 1 << 40;

    /// The record that a request in this partition of a retry topic is for.
    pub fn of_request(partition: PartitionId, request: &Request<'_>) -> Self {
        Self { partition: PartitionId { partition: request.partition, ..partition }, offset: request.parked.offset }
    }
}

/// Events in the order of their true times, whatever the members' clocks said.
pub type History = Vec<(Time, Event)>;

/// How a call ended, for the handler.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// It succeeded, with this many records to emit.
    Handled(usize),
    /// It failed, or timed out.
    Failed {
        /// Its verdict.
        verdict: Verdict,
        /// The rule whose ladder applies.
        rule: Option<usize>,
        /// The wait that the handler asked for.
        after: Option<Duration>,
    },
    /// Its batch failed as a whole.
    FailedTogether,
    /// The process that had it died.
    Died,
    /// It was cancelled.
    Cancelled,
}

/// One thing that happened.
#[derive(Clone, Debug)]
pub enum Event {
    /// A record became readable.
    Produced(Position, Payload),
    /// An operator has redriven a record.
    Redriven(Position, Payload),
    /// An operator has given an order.
    Ordered(Box<Command>),
    /// Retention or compaction removed a record.
    Deleted(Position),
    /// A topic got a new partition.
    PartitionAdded(PartitionId),
    /// A member took a partition over.
    Assigned(MemberId, PartitionId),
    /// A member got a share group's record, with this delivery count.
    Acquired(MemberId, Position, u16),
    /// The broker took an acknowledgement.
    Acknowledged(Position, Ack),
    /// A record's lock expired, or its holder's session ended.
    Lapsed(Position),
    /// The broker archived a record at the delivery limit.
    Archived(Position),
    /// A call began, as this attempt.
    CallStarted(MemberId, Position, u32),
    /// A call ended.
    CallEnded(MemberId, Position, Ending),
    /// The broker stored this one of a record's outputs.
    Emitted(Position, usize),
    /// The broker stored a record's dead letter, which is this without the added headers.
    DeadLettered(Position, Reason, Payload),
    /// A record's hop became readable at this position of a tier. Without the added headers it is this.
    Forwarded(Position, Position, Payload),
    /// A member gave a hop its last attempt back, over another member's outage.
    Refunded(Position),
    /// The broker refused one of a record's outputs, as it always will.
    Rejected(Position),
    /// A transaction has committed this one of a record's outputs, or with `None` its dead letter.
    Published(Position, Option<usize>),
    /// All that a transaction has committed has been told.
    Transacted,
    /// A member reported dropping a record.
    Skipped(Position, Reason),
    /// The broker stored a commit.
    Committed(PartitionId, Commit),
    /// The broker stored this record in a partition's journal.
    Appended(PartitionId, Fetched),
    /// The broker deleted a journal's records before this position.
    Trimmed(PartitionId, i64),
    /// A member's guard for this topic opened, or with `false`, closed or lapsed.
    Guarded(MemberId, usize, bool),
    /// A member's status, and the bytes that it was measured to hold.
    Observed(MemberId, Box<Status>, u64),
    /// A member lost its partitions, or was evicted.
    FellOut(MemberId),
    /// A member's process died.
    Killed(MemberId),
    /// A member told its user this.
    Noticed(MemberId, Box<Notice>),
    /// A member has begun to stop in order.
    Stopping(MemberId),
    /// A member ended this long after it was asked to.
    Stopped(MemberId, Duration),

    /// A fault keeps members from Kafka, or from running, until this time.
    Fault(Time),
    /// Through a fault, what this partition's owner knew and hadn't committed may be gone.
    Disrupted(PartitionId),
    /// A commit for this partition that its sender had given up on is about to be stored.
    LateCommit(PartitionId),
    /// A member is dead or out of the group, and may not know. With `true` it has every means to: it was frozen.
    Ousted(MemberId, bool),
    /// A member that was ousted is in the group again.
    Rejoined(MemberId),
    /// Something for the reader of a trace.
    Note(String),
}

/// Shows a partition as `t0/2`.
#[derive(Clone, Copy, Debug)]
pub struct Named(pub PartitionId);

impl fmt::Display for Named {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "t{}/{}", self.0.topic, self.0.partition)
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", Named(self.partition), self.offset)
    }
}

fn describe_commit(f: &mut fmt::Formatter<'_>, commit: &Commit) -> fmt::Result {
    write!(f, "offset {}", commit.offset)?;
    let map = ProgressMap::decode(commit.offset, &commit.metadata, Time::default());
    let Some(map) = map.ok().filter(|map| !map.holes.is_empty()) else { return Ok(()) };
    write!(f, "; finished below {}, except", map.end)?;
    for hole in map.holes.iter().take(12) {
        match hole.failed {
            None => write!(f, " {}", hole.offset),
            Some((history, Standing::Due(_))) => write!(f, " {}(attempts {})", hole.offset, history.attempts),
            Some((_, Standing::GivenUp { reason, .. })) => write!(f, " {}({reason})", hole.offset),
            Some((_, Standing::Named { is_alone })) => {
                write!(f, " {}({})", hole.offset, if is_alone { "alone" } else { "named" })
            }
        }?;
    }
    if map.holes.len() > 12 { write!(f, " and {} more", map.holes.len() - 12) } else { Ok(()) }
}

fn describe_entry(f: &mut fmt::Formatter<'_>, record: &Fetched) -> fmt::Result {
    let stamp = match Entry::decode(&record.payload, Time::MAX) {
        Ok(Entry::Parked(stamp, parked)) => {
            write!(f, "offset {} is parked", parked.offset)?;
            parked.failed.iter().try_for_each(|(history, _)| write!(f, " with {} attempts", history.attempts))?;
            parked.replaces.iter().try_for_each(|position| write!(f, ", replacing #{position}"))?;
            stamp
        }
        Ok(Entry::Done(stamp, positions)) => {
            write!(f, "{:?} are done", Vec::from_iter(positions.iter())).map(|()| stamp)?
        }
        Ok(Entry::Request(request)) => {
            write!(f, "a request for {}@{}", request.partition, request.parked.offset)?;
            request.stand_in.iter().try_for_each(|nonce| write!(f, ", as stand-in {nonce:x}"))?;
            return request.withdraws.iter().try_for_each(|nonce| write!(f, ", withdrawing {nonce:x}"));
        }
        Ok(Entry::Withdrawal(nonce)) => return write!(f, "stand-in {nonce:x} is withdrawn"),
        Ok(Entry::Claim { .. }) => return f.write_str("a claim"),
        Err(_) => return f.write_str("no entry"),
    };
    write!(f, " (entry {} under claim #{})", stamp.sequence, stamp.claim)
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Produced(position, payload) => {
                write!(f, "{position} is produced, with key {:?}", payload.key().map(String::from_utf8_lossy))
            }
            Self::Redriven(position, payload) => {
                write!(f, "{position} is redriven, with key {:?}", payload.key().map(String::from_utf8_lossy))
            }
            Self::Ordered(command) => write!(f, "ORDER: {command}"),
            Self::Deleted(position) => write!(f, "{position} is deleted"),
            Self::PartitionAdded(partition) => write!(f, "{} is added", Named(*partition)),
            Self::Assigned(member, partition) => write!(f, "m{member} takes over {}", Named(*partition)),
            Self::Acquired(member, position, count) => write!(f, "m{member} acquires {position}, delivery {count}"),
            Self::Acknowledged(position, ack) => {
                write!(f, "{position} is {}", ["accepted", "released", "rejected"][*ack as usize])
            }
            Self::Lapsed(position) => write!(f, "{position} loses its lock"),
            Self::Archived(position) => write!(f, "{position} is archived at the delivery limit"),
            Self::CallStarted(member, position, attempt) => write!(f, "m{member} calls {position}, attempt {attempt}"),
            Self::CallEnded(member, position, ending) => {
                write!(f, "m{member}'s call for {position} ")?;
                match ending {
                    Ending::Handled(0) => write!(f, "succeeds"),
                    Ending::Handled(outputs) => write!(f, "succeeds, with {outputs} outputs"),
                    Ending::Failed { verdict, after: None, .. } => write!(f, "fails as {verdict}"),
                    Ending::Failed { verdict, after: Some(wait), .. } => {
                        write!(f, "fails as {verdict}, asking for {}", Human(*wait))
                    }
                    Ending::FailedTogether => write!(f, "fails along with its batch"),
                    Ending::Died => write!(f, "ends in the handler's death"),
                    Ending::Cancelled => write!(f, "is cancelled"),
                }
            }
            Self::Emitted(position, index) => write!(f, "the broker stores output {index} of {position}"),
            Self::DeadLettered(position, reason, _) => {
                write!(f, "the broker stores {position}'s dead letter: {reason}")
            }
            Self::Forwarded(position, hop, _) => write!(f, "{position} is forwarded to {hop}"),
            Self::Refunded(position) => write!(f, "{position} gets its last attempt back"),
            Self::Rejected(position) => write!(f, "the broker refuses an output of {position}"),
            Self::Published(position, Some(index)) => write!(f, "a transaction commits output {index} of {position}"),
            Self::Published(position, None) => write!(f, "a transaction commits {position}'s dead letter"),
            Self::Transacted => write!(f, "that transaction ends"),
            Self::Skipped(position, reason) => write!(f, "{position} is skipped: {reason}"),
            Self::Committed(partition, commit) => {
                write!(f, "the broker commits {} at ", Named(*partition))?;
                describe_commit(f, commit)
            }
            Self::Appended(partition, record) => {
                write!(f, "{}'s journal stores #{}: ", Named(*partition), record.offset)?;
                describe_entry(f, record)
            }
            Self::Trimmed(partition, before) => write!(f, "{}'s journal is trimmed up to #{before}", Named(*partition)),
            Self::Guarded(member, topic, true) => write!(f, "m{member}'s guard for t{topic} opens"),
            Self::Guarded(member, topic, false) => write!(f, "m{member}'s guard for t{topic} closes"),
            Self::Observed(member, status, bytes) => {
                write!(f, "m{member} holds {bytes} bytes")?;
                let mut problems = status.partitions.iter().filter_map(|it| Some((it, it.problem.as_ref()?)));
                problems.try_for_each(|(it, problem)| write!(f, "; {}/{}: {problem}", it.topic, it.partition))
            }
            Self::FellOut(member) => write!(f, "m{member} falls out of the group"),
            Self::Killed(member) => write!(f, "m{member} is killed"),
            Self::Noticed(member, notice) => write!(f, "m{member} says {notice:?}"),
            Self::Stopping(member) => write!(f, "m{member} begins to stop"),
            Self::Stopped(member, took) => write!(f, "m{member} has stopped, in {}", Human(*took)),
            Self::Fault(_) => write!(f, "a fault is under way"),
            Self::Disrupted(partition) => write!(f, "{}'s uncommitted progress may be gone", Named(*partition)),
            Self::LateCommit(partition) => write!(f, "an old commit for {} arrives", Named(*partition)),
            Self::Ousted(member, _) => write!(f, "m{member} is out of the group"),
            Self::Rejoined(member) => write!(f, "m{member} joins again"),
            Self::Note(text) => f.write_str(text),
        }
    }
}

impl Event {
    /// The record that it is about, if it is about one.
    pub fn position(&self) -> Option<Position> {
        match *self {
            Self::Produced(position, _)
            | Self::Redriven(position, _)
            | Self::Deleted(position)
            | Self::Acquired(_, position, _)
            | Self::Acknowledged(position, _)
            | Self::Lapsed(position)
            | Self::Archived(position)
            | Self::CallStarted(_, position, _)
            | Self::CallEnded(_, position, _)
            | Self::Emitted(position, _)
            | Self::Forwarded(position, ..)
            | Self::Refunded(position)
            | Self::Rejected(position)
            | Self::Published(position, _)
            | Self::DeadLettered(position, ..)
            | Self::Skipped(position, _) => Some(position),
            Self::Appended(partition, ref record) => match Entry::decode(&record.payload, Time::MAX) {
                Ok(Entry::Parked(_, parked)) => Some(Position { partition, offset: parked.offset }),
                Ok(Entry::Request(request)) => Some(Position::of_request(partition, &request)),
                _ => None,
            },
            _ => None,
        }
    }
}

/// `events` as lines, each with the seconds since `start`.
pub fn trace<'a>(start: Time, events: impl IntoIterator<Item = &'a (Time, Event)>) -> String {
    events.into_iter().map(|(time, event)| format!("{:11.6}  {event}\n", time.since(start).as_secs_f64())).collect()
}
