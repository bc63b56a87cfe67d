//! Which entries count. Every reader of a journal partition comes to the same answer.

use std::fmt;

use super::{Entry, Parked, Positions, Request, Stamp, Unreadable};
use crate::record::Fetched;
use crate::time::Time;

/// Reads one journal partition, in order and from its first record.
///
/// An owner's entry counts only if it follows its claim with no later claim between, and is next in its sequence.
/// So what counts is all that an owner sent up to some point, whatever became of its later writes.
#[derive(Clone, Debug, Default)]
pub struct Reader {
    /// What the next entry must carry; `None` before the first claim.
    expected: Option<Stamp>,
}

/// What a record of the journal means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Read<'a> {
    /// A claim, with its nonce.
    Claim(u64),
    /// A record is parked.
    Parked(Stamp, Parked<'a>),
    /// The records whose entries are at these positions have ended.
    Done(Stamp, Positions<'a>),
    /// A request, which needs no claim.
    Request(Request<'a>),
    /// The stand-in with this nonce is withdrawn.
    Withdrawal(u64),
    /// An entry under the latest claim, after one that is missing.
    OutOfSequence(Stamp),
    /// It doesn't count.
    Void,
}

/// Why a retry topic can't be used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// It begins with records that aren't entries.
    Foreign,
    /// A later release has written to it.
    Newer,
    /// It is the journal of this source topic and group.
    Another(String, String),
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Foreign => write!(f, "holds records that resurge didn't write; name another topic in retry.topic"),
            Self::Newer => write!(f, "was written by a later release of resurge; run that release"),
            Self::Another(topic, group) => {
                write!(
                    f,
                    "belongs to the topic {topic:?} and the group {group:?}; name another topic in retry.topic, "
                )?;
                write!(f, "or another group if this one had another group_type")
            }
        }
    }
}

impl Reader {
    /// Whether it has read a claim or an entry.
    pub fn has_begun(&self) -> bool {
        self.expected.is_some()
    }

    /// Takes the next record, for the journal of this source topic and group.
    ///
    /// The first record shows whose topic it is. What others write after that is ignored, so that a stray record or
    /// a misconfigured group can't lock the owner out.
    pub fn read<'a>(&mut self, record: &'a Fetched, of: (&str, &str), now: Time) -> Result<Read<'a>, Refusal> {
        let (stamp, read) = match Entry::decode(&record.payload, now) {
            Ok(Entry::Parked(stamp, parked)) => (stamp, Read::Parked(stamp, parked)),
            Ok(Entry::Done(stamp, positions)) => (stamp, Read::Done(stamp, positions)),
            Ok(Entry::Claim { nonce, topic, group }) if (topic, group) == of => {
                self.expected = Some(Stamp { claim: record.offset, sequence: 0 });
                return Ok(Read::Claim(nonce));
            }
            Ok(Entry::Request(request)) => return Ok(Read::Request(request)),
            Ok(Entry::Withdrawal(nonce)) => return Ok(Read::Withdrawal(nonce)),
            Err(Unreadable::Newer) => return Err(Refusal::Newer),
            _ if self.has_begun() => return Ok(Read::Void),
            Ok(Entry::Claim { topic, group, .. }) => return Err(Refusal::Another(topic.to_owned(), group.to_owned())),
            Err(Unreadable::Foreign) => return Err(Refusal::Foreign),
        };
        // A claim that we haven't read was deleted by hand or by retention. What is left of its entries still counts.
        let is_unseen = |expected: Stamp| expected.claim < stamp.claim && stamp.claim < record.offset;
        Ok(match self.expected.filter(|&expected| !is_unseen(expected)) {
            Some(expected) if stamp.claim != expected.claim || stamp.sequence < expected.sequence => Read::Void,
            Some(expected) if stamp.sequence > expected.sequence => Read::OutOfSequence(stamp),
            _ => {
                self.expected = Some(Stamp { sequence: stamp.sequence + 1, ..stamp });
                read
            }
        })
    }
}
