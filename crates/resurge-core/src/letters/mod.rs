//! Dead letters as operators see them, whichever tool wrote them.

mod cause;
mod export;
mod foreign;
mod index;
mod redrive;
mod selection;
mod states;
mod summary;

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::control::Position;
use crate::dead_letter::{SPRING_MARK, is_added};
use crate::record::{Fetched, Header, Payload};
pub use cause::{Cause, CauseId};
pub use export::LINE_BYTES_MAX;
pub(crate) use foreign::spring_error;
pub use index::{Cursor, Index, Stored, Window};
pub use redrive::{Outcomes, Pace};
pub use selection::{Places, Selection};
pub use states::{Change, Marks, Note, State, States};
pub use summary::{CauseSummary, Summary, Tally, Trend};

/// The header by which a record that is redriven to a plain topic counts its redrives, through any tool.
pub const REDRIVEN_HEADER: &str = "resurge.redriven";

/// Which tool wrote a dead letter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Format {
    /// resurge.
    Resurge,
    /// Spring's `DeadLetterPublishingRecoverer`.
    Spring,
    /// Spring's retry topics.
    SpringRetry,
    /// Kafka Connect.
    Connect,
    /// Kafka Streams.
    Streams,
    /// The broker, for a share group.
    Broker,
    /// It has no header that says.
    #[default]
    Unknown,
}

impl Format {
    /// The name used in output.
    pub fn name(self) -> &'static str {
        ["resurge", "spring", "spring-retry", "connect", "streams", "broker", "unknown"][self as usize]
    }
}

/// Where a dead letter is stored.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Place {
    /// The dead-letter topic.
    pub topic: Arc<str>,
    /// Tells that topic from an earlier one of its name: see [`Place::identify`].
    pub topic_id: u32,
    /// Its partition there.
    pub partition: i32,
    /// Its offset there.
    pub offset: i64,
}

impl Place {
    /// The `topic_id` of a topic with this name and this id from Kafka.
    pub fn identify(topic: &str, id: u128) -> u32 {
        crc32fast::hash(&[topic.as_bytes(), &id.to_be_bytes()].concat())
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}@{}", self.topic.escape_debug(), self.partition, self.offset)
    }
}

/// What a dead letter's headers say. Each tool leaves some of it out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Account<'a> {
    /// The source topic.
    pub topic: Option<Cow<'a, str>>,
    /// The record's partition there.
    pub partition: Option<i32>,
    /// Its offset there.
    pub offset: Option<i64>,
    /// Its timestamp there.
    pub timestamp: Option<i64>,
    /// The group that gave up on it.
    pub group: Option<Cow<'a, str>>,
    /// The key that its calls had.
    pub idempotency_key: Option<Cow<'a, str>>,
    /// Which attempt its last call was.
    pub attempts: Option<u32>,
    /// Why it was given up.
    pub reason: Option<Cow<'a, str>>,
    /// The name of its last error, or of that one's root cause.
    pub error: Cow<'a, str>,
    /// That error's text.
    pub message: Cow<'a, str>,
    /// The name of its first error.
    pub first_error: Option<Cow<'a, str>>,
    /// When it first failed, in epoch milliseconds.
    pub first_failure: Option<u64>,
    /// How often it had been redriven.
    pub redrives: u32,
    /// The redrive that it has come back from.
    pub run: Option<u64>,
}

/// One dead letter.
#[derive(Clone, Debug)]
pub struct Letter<'a> {
    /// Where it is stored.
    pub place: Place,
    /// Its timestamp there, in epoch milliseconds.
    pub time: i64,
    /// Its key and value, with its own headers and those that were added.
    pub payload: &'a Payload,
    /// Which tool wrote it.
    pub format: Format,
    /// What that tool says of it.
    pub account: Account<'a>,
    /// What has become of it.
    pub state: State,
}

fn text(value: Option<&[u8]>) -> Option<Cow<'_, str>> {
    value.map(|bytes| str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::Borrowed))
}

pub(crate) fn number<N: std::str::FromStr>(value: Option<&[u8]>) -> Option<N> {
    str::from_utf8(value?).ok()?.parse().ok()
}

impl<'a> Account<'a> {
    #[inline]
    fn take_own(&mut self, name: &[u8], value: Option<&'a [u8]>) {
        match name {
            b"topic" => self.topic = text(value),
            b"partition" => self.partition = number(value),
            b"offset" => self.offset = number(value),
            b"timestamp" => self.timestamp = number(value),
            b"group" => self.group = text(value),
            b"idempotency-key" => self.idempotency_key = text(value),
            b"attempts" => self.attempts = number(value),
            b"reason" => self.reason = text(value),
            b"error" => self.error = text(value).unwrap_or_default(),
            b"message" => self.message = text(value).unwrap_or_default(),
            b"first-error" => self.first_error = text(value),
            b"first-failure" => self.first_failure = number(value),
            b"redrives" => self.redrives = number(value).unwrap_or(0),
            b"redrive-run" => self.run = number(value),
            _ => {}
        }
    }
}

impl<'a> Letter<'a> {
    /// Reads a record of a dead-letter topic. One that has been through several tools is the last one's.
    pub fn read(place: Place, record: &'a Fetched) -> Self {
        let (mut format, mut account, mut redriven) = (Format::Unknown, Account::default(), 0);
        for Header { name, value } in record.payload.headers() {
            match name.strip_prefix(b"resurge.") {
                Some(b"redriven") => redriven = number(value).unwrap_or(0),
                Some(b"version") => format = Format::Resurge,
                Some(own) => account.take_own(own, value),
                None => format = foreign::marked_by(name).unwrap_or(format),
            }
        }
        match format {
            Format::Resurge => {}
            // Spring copies the headers by which a hop says that it was redriven.
            Format::SpringRetry => {
                account =
                    Account { redrives: account.redrives, run: account.run, ..foreign::read(format, &record.payload) }
            }
            _ => account = foreign::read(format, &record.payload),
        }
        account.redrives = account.redrives.saturating_add(redriven);
        let state = State::unmarked(account.redrives);
        Self { place, time: record.timestamp, payload: &record.payload, format, account, state }
    }

    /// Its cause, which is the same for all dead letters of one bug.
    pub fn cause(&self) -> Cause {
        Cause::of(&self.account.error, &self.account.message)
    }

    /// Its record's position in the source, if that is known.
    pub fn source(&self) -> Option<Position> {
        let Account { topic, partition, offset, .. } = &self.account;
        Some(Position {
            topic: topic.as_deref().unwrap_or_default().to_owned(),
            partition: (*partition)?,
            offset: (*offset)?,
        })
    }

    fn is_added(&self) -> impl Fn(&Header<'_>) -> bool + use<> {
        let (format, last) = (self.format, self.payload.headers().last());
        let has_springs = last.is_some_and(|header| header.name == SPRING_MARK.as_bytes());
        move |header| match format {
            Format::Spring | Format::SpringRetry => crate::spring::is_added(header.name),
            Format::Resurge if has_springs => crate::spring::is_added(header.name),
            Format::Resurge => is_added(header.name),
            other => foreign::marked_by(header.name) == Some(other),
        }
    }

    /// The headers that its record had in the source.
    pub fn own_headers(&self) -> impl Iterator<Item = Header<'a>> {
        let is_added = self.is_added();
        self.payload.headers().filter(move |header| !is_added(header))
    }

    /// The headers that say why it is a dead letter.
    pub fn added_headers(&self) -> impl Iterator<Item = Header<'a>> {
        self.payload.headers().filter(self.is_added())
    }
}
