//! The retry topic's entries. `docs/formats.md` describes them.
//!
//! An entry is the last header of a Kafka record: a line of text, with tabs between its fields. A parked record's key,
//! value and own headers are those of the Kafka record.

mod contents;
mod reader;

use std::time::Duration;

use crate::policy::{History, Suspicion};
use crate::progress::Standing;
use crate::record::{Payload, Redrive, Source};
use crate::time::Time;
use crate::verdict::Reason;
pub use contents::{Contents, Waiting};
pub use reader::{Read, Reader, Refusal};

/// The name of the header that holds an entry.
pub const HEADER: &str = "resurge.entry";

const VERSION: &str = "1";

/// Stands for a number that is absent.
const ABSENT: &str = "-";

/// One entry. A *position* is an offset in the retry topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry<'a> {
    /// A member wants to own the partition. From here on, entries under earlier claims don't count.
    Claim {
        /// By which that member knows its claim.
        nonce: u64,
        /// The source topic.
        topic: &'a str,
        /// The group.
        group: &'a str,
    },
    /// The owner parks a record, or notes what has since happened to it.
    Parked(Stamp, Parked<'a>),
    /// The records whose entries are at these positions have ended.
    Done(Stamp, Positions<'a>),
    /// A member of a share group, or a redrive, leaves a record to the partition's owner.
    Request(Request<'a>),
    /// The record that the stand-in with this nonce has, has ended.
    Withdrawal(u64),
}

/// A record that is redriven, or that a member of a share group couldn't finish under its lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request<'a> {
    /// Stands for the source topic's name and the group: see [`addressee`].
    pub addressee: u64,
    /// Its nonce, if it is a *stand-in*: one for a call that goes on, which falls due only if its member has died.
    pub stand_in: Option<u64>,
    /// The nonce of the stand-in that it takes the place of.
    pub withdraws: Option<u64>,
    /// The record's partition in the source.
    pub partition: i32,
    /// How often the broker had handed it out.
    pub delivery_count: u16,
    /// The rest of what is known of it.
    pub parked: Parked<'a>,
}

/// What tells the requests of this source topic and group from any others.
pub fn addressee(topic: &str, group: &str) -> u64 {
    Source::new(group, topic.into(), 0, 0).identity
}

/// A list of positions, as it is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Positions<'a>(&'a str);

impl<'a> Positions<'a> {
    /// Writes `positions` into `text`.
    pub fn new(positions: impl IntoIterator<Item = i64>, text: &'a mut String) -> Self {
        for position in positions {
            text.extend([if text.is_empty() { "" } else { " " }, itoa::Buffer::new().format(position)]);
        }
        Self(text)
    }

    /// The positions in order.
    pub fn iter(self) -> impl Iterator<Item = i64> + 'a {
        self.0.split(' ').filter_map(|number| number.parse().ok())
    }
}

/// Whose entry it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    /// The position of its writer's claim.
    pub claim: i64,
    /// How many entries its writer sent before it under that claim.
    pub sequence: u64,
}

/// What an entry says of a parked record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parked<'a> {
    /// The position of the record's earlier entry, which this one cancels.
    pub replaces: Option<i64>,
    /// The identity of its source, which differs once the topic has been recreated.
    pub source: u64,
    /// Its offset in the source.
    pub offset: i64,
    /// Its timestamp there.
    pub timestamp: i64,
    /// Set if it was redriven.
    pub redrive: Option<Redrive<&'a str>>,
    /// Its failures; `None` if it only waits behind an earlier record of its key.
    pub failed: Option<(History, Standing)>,
    /// Their errors, where they are known.
    pub errors: Option<Errors<'a>>,
}

/// A parked record's errors. None holds a control character.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errors<'a> {
    /// The name of its first.
    pub first: &'a str,
    /// The name of its latest.
    pub latest: &'a str,
    /// Whether the message stays out of logs and status.
    pub is_private: bool,
    /// The text of its latest.
    pub message: &'a str,
}

/// Why a record of the retry topic is no entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unreadable {
    /// Another program wrote it.
    Foreign,
    /// A later release wrote it.
    Newer,
}

struct Line(Vec<u8>);

impl Line {
    fn text(&mut self, text: &str) -> &mut Self {
        self.0.push(b'\t');
        self.0.extend_from_slice(text.as_bytes());
        self
    }

    fn number(&mut self, number: impl itoa::Integer) -> &mut Self {
        self.text(itoa::Buffer::new().format(number))
    }

    fn optional(&mut self, number: Option<impl itoa::Integer>) -> &mut Self {
        match number {
            Some(number) => self.number(number),
            None => self.text(ABSENT),
        }
    }

    fn stamp(&mut self, kind: &str, stamp: Stamp) -> &mut Self {
        self.text(kind).number(stamp.claim).number(stamp.sequence)
    }

    fn parked(&mut self, parked: &Parked<'_>, now: Time) -> &mut Self {
        self.optional(parked.replaces).number(parked.source).number(parked.offset).number(parked.timestamp);
        if let Some(Redrive { count, run, partition, first_failure, first_error }) = parked.redrive {
            self.text("redrive").number(count).number(run).number(partition).number(first_failure).text(first_error);
        }
        let Some((history, standing)) = parked.failed else { return self };
        self.number(now.micros()).number(history.attempts).number(history.immediates).number(history.backoffs);
        self.number(history.first_failure.micros()).number(history.suspicion.to_bits());
        match standing {
            Standing::Due(due) => self.text("due").number(due.micros()),
            Standing::GivenUp { reason, rule } => self.text(reason.name()).optional(rule),
            Standing::Named { is_alone } => self.text("named").number(u8::from(is_alone)),
        };
        let Some(Errors { first, latest, is_private, message }) = parked.errors else { return self };
        self.text(first).text(latest).number(u8::from(is_private)).text(message)
    }
}

/// What is left of a line.
struct Fields<'a>(Option<&'a str>);

impl<'a> Fields<'a> {
    #[inline]
    fn text(&mut self) -> Option<&'a str> {
        let rest = self.0.take()?;
        // Fields are too short for `split_once`'s search to pay.
        let Some(end) = rest.bytes().position(|byte| byte == b'\t') else { return Some(rest) };
        self.0 = Some(&rest[end + 1..]);
        Some(&rest[..end])
    }

    #[inline]
    fn number<N: std::str::FromStr>(&mut self) -> Option<N> {
        self.text()?.parse().ok()
    }

    fn optional<N: std::str::FromStr>(&mut self) -> Option<Option<N>> {
        Some(self.text()?).filter(|&text| text != ABSENT).map(str::parse).transpose().ok()
    }

    /// A time, moved back by as much as its writer's clock was ahead.
    fn time(&mut self, skew: Duration) -> Option<Time> {
        Some(Time::from_micros(self.number()?).minus(skew))
    }

    fn stamp(&mut self) -> Option<Stamp> {
        Some(Stamp { claim: self.number()?, sequence: self.number::<u64>().filter(|&number| number < u64::MAX)? })
    }

    fn entry(&mut self, now: Time) -> Option<Entry<'a>> {
        Some(match self.text()? {
            "parked" => Entry::Parked(self.stamp()?, self.parked(now)?),
            "done" => Entry::Done(self.stamp()?, Positions(self.text()?)),
            "claim" => Entry::Claim { nonce: self.number()?, topic: self.text()?, group: self.0? },
            "request" => Entry::Request(Request {
                addressee: self.number()?,
                stand_in: self.optional()?,
                withdraws: self.optional()?,
                partition: self.number().filter(|&partition| partition >= 0)?,
                delivery_count: self.number()?,
                parked: self.parked(now)?,
            }),
            "withdrawal" => Entry::Withdrawal(self.number()?),
            _ => return None,
        })
    }

    fn parked(&mut self, now: Time) -> Option<Parked<'a>> {
        Some(Parked {
            replaces: self.optional()?,
            source: self.number()?,
            offset: self.number().filter(|offset| (0..i64::MAX).contains(offset))?,
            timestamp: self.number()?,
            redrive: if self.0.is_some_and(|rest| rest.starts_with("redrive\t")) {
                Some(self.redrive()?)
            } else {
                None
            },
            failed: if self.0.is_some() { Some(self.failed(now)?) } else { None },
            errors: if self.0.is_some() { Some(self.errors()?) } else { None },
        })
    }

    fn redrive(&mut self) -> Option<Redrive<&'a str>> {
        self.text()?;
        Some(Redrive {
            count: self.number()?,
            run: self.number()?,
            partition: self.number().filter(|&partition| partition >= 0)?,
            first_failure: self.number()?,
            first_error: self.text().filter(|text| !text.contains(char::is_control))?,
        })
    }

    fn failed(&mut self, now: Time) -> Option<(History, Standing)> {
        let skew = self.time(Duration::ZERO)?.since(now);
        let history = History {
            attempts: self.number().filter(|&attempts| attempts < u32::MAX / 2)?,
            immediates: self.number()?,
            backoffs: self.number()?,
            first_failure: self.time(skew)?,
            suspicion: Suspicion::from_bits(self.number()?),
        };
        let standing = match self.text()? {
            "due" => Standing::Due(self.time(skew)?),
            "named" => Standing::Named { is_alone: self.text()? == "1" },
            name => Standing::GivenUp {
                reason: Reason::ALL.into_iter().find(|reason| reason.name() == name)?,
                rule: self.optional::<u16>()?.map(usize::from),
            },
        };
        Some((history, standing))
    }

    fn errors(&mut self) -> Option<Errors<'a>> {
        Some(Errors { first: self.text()?, latest: self.text()?, is_private: self.text()? != "0", message: self.0? })
    }
}

impl<'a> Entry<'a> {
    /// The value of its header.
    pub fn encode(&self, now: Time) -> Vec<u8> {
        let mut line = Line(Vec::with_capacity(192));
        line.0.extend_from_slice(VERSION.as_bytes());
        match self {
            Self::Claim { nonce, topic, group } => line.text("claim").number(*nonce).text(topic).text(group),
            Self::Parked(stamp, parked) => line.stamp("parked", *stamp).parked(parked, now),
            Self::Done(stamp, positions) => line.stamp("done", *stamp).text(positions.0),
            Self::Request(Request { addressee, stand_in, withdraws, partition, delivery_count, parked }) => {
                line.text("request").number(*addressee).optional(*stand_in).optional(*withdraws);
                line.number(*partition).number(*delivery_count).parked(parked, now)
            }
            Self::Withdrawal(nonce) => line.text("withdrawal").number(*nonce),
        };
        line.0
    }

    /// Reads a record of the retry topic.
    ///
    /// If the writer's clock was ahead of `now`, times are moved back, so that no wait grows by the difference.
    pub fn decode(payload: &'a Payload, now: Time) -> Result<Self, Unreadable> {
        let header = payload.headers().last().filter(|header| header.name == HEADER.as_bytes());
        let mut fields = Fields(header.and_then(|header| str::from_utf8(header.value?).ok()));
        match fields.text() {
            Some(VERSION) => fields.entry(now).ok_or(Unreadable::Foreign),
            Some(version) if version.parse::<u16>().is_ok_and(|number| number > 1) => Err(Unreadable::Newer),
            _ => Err(Unreadable::Foreign),
        }
    }
}
