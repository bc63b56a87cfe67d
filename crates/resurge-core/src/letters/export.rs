//! A dead letter as a line of JSON: the form that handlers get, with a `dead_letter` object. `docs/formats.md` has it.

use std::borrow::Cow;
use std::sync::Arc;

use serde::Deserialize;

use super::{Account, Format, Letter, Place, State};
use crate::record::{Delivery, Fetched, Headers, Payload, Source, is_topic_name};
use crate::verdict::{Failure, Reason};
use crate::wire::json::{
    WrittenHeader, escape_controls, read_bytes, read_headers, write_bytes, write_headers, write_number,
};

/// The longest line that is read back.
pub const LINE_BYTES_MAX: usize = 256 << 20;

const VERSION: u32 = 1;

/// A misspelt field would turn a value into a tombstone, so unknown ones are refused.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Line {
    #[serde(default, rename = "id")]
    _id: serde::de::IgnoredAny,
    #[serde(default, rename = "delivery_count")]
    _delivery_count: serde::de::IgnoredAny,
    #[serde(default, rename = "decoded")]
    _decoded: serde::de::IgnoredAny,
    topic: Option<String>,
    partition: Option<i32>,
    offset: Option<i64>,
    timestamp: Option<i64>,
    attempt: Option<u32>,
    #[serde(default)]
    redrives: u32,
    idempotency_key: Option<String>,
    key: Option<String>,
    key_base64: Option<String>,
    #[serde(default, deserialize_with = "present")]
    value: Option<Option<String>>,
    value_base64: Option<String>,
    headers: Option<Vec<WrittenHeader>>,
    dead_letter: Option<Why>,
}

fn present<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<Option<String>>, D::Error> {
    Option::deserialize(deserializer).map(Some)
}

#[derive(Default, Deserialize)]
struct Why {
    version: u32,
    topic: Arc<str>,
    topic_id: u32,
    partition: i32,
    offset: i64,
    #[serde(default)]
    timestamp: i64,
    #[serde(default)]
    format: Format,
    group: Option<String>,
    reason: Option<String>,
    error: Option<String>,
    message: Option<String>,
    first_error: Option<String>,
    first_failure: Option<u64>,
    headers: Option<Vec<WrittenHeader>>,
}

fn write_text(line: &mut Vec<u8>, lead: &str, text: Option<&str>) {
    write_bytes(line, lead, text.map(str::as_bytes));
}

fn write_optional(line: &mut Vec<u8>, lead: &str, number: Option<impl itoa::Integer>) {
    match number {
        Some(number) => write_number(line, lead, number),
        None => line.extend(lead.bytes().chain(*b"null")),
    }
}

impl<'a> Letter<'a> {
    /// Makes `line` its export, with the text that a decoder has made of its value if there is one.
    pub fn export(&self, id: u64, decoded: Option<&str>, line: &mut Vec<u8>) {
        let Self { place, account, payload, .. } = self;
        line.clear();
        write_number(line, "{\"id\":", id);
        write_text(line, ",\"topic", account.topic.as_deref());
        write_optional(line, ",\"partition\":", account.partition);
        write_optional(line, ",\"offset\":", account.offset);
        write_optional(line, ",\"timestamp\":", account.timestamp);
        write_optional(line, ",\"attempt\":", account.attempts);
        write_number(line, ",\"redrives\":", account.redrives);
        write_text(line, ",\"idempotency_key", account.idempotency_key.as_deref());
        write_bytes(line, ",\"key", payload.key());
        write_bytes(line, ",\"value", payload.value());
        decoded.into_iter().for_each(|text| write_text(line, ",\"decoded", Some(text)));
        write_headers(line, self.own_headers());
        write_number(line, ",\"dead_letter\":{\"version\":", VERSION);
        write_text(line, ",\"topic", Some(&place.topic));
        write_number(line, ",\"topic_id\":", place.topic_id);
        write_number(line, ",\"partition\":", place.partition);
        write_number(line, ",\"offset\":", place.offset);
        write_number(line, ",\"timestamp\":", self.time);
        let words = [",\"format\":\"", self.format.name(), "\",\"state\":\"", self.state.name(), "\",\"cause\":\""];
        words.into_iter().for_each(|word| line.extend_from_slice(word.as_bytes()));
        std::io::Write::write_fmt(line, format_args!("{}\"", self.cause().id)).expect("memory takes any text");
        write_text(line, ",\"group", account.group.as_deref());
        write_text(line, ",\"reason", account.reason.as_deref());
        write_text(line, ",\"error", Some(&account.error));
        write_text(line, ",\"message", Some(&account.message));
        write_text(line, ",\"first_error", account.first_error.as_deref());
        write_optional(line, ",\"first_failure\":", account.first_failure);
        if self.format != Format::Resurge {
            write_headers(line, self.added_headers());
        }
        line.extend_from_slice(b"}}\n");
        escape_controls(line);
    }

    /// Reads a line of an export, and puts its record in `payload`. One with no `dead_letter` has an empty place.
    ///
    /// The error quotes no record data.
    pub fn import(line: &[u8], payload: &'a mut Payload) -> Result<Self, String> {
        let read: Line = serde_json::from_slice(line).map_err(|error| {
            let text = error.to_string();
            let text = text.rsplit_once(" at line ").map_or(&*text, |(text, _)| text);
            let expected = text.rsplit_once(", expected").filter(|_| text.starts_with("invalid"));
            let text = expected
                .map_or(text.to_owned(), |(_, expected)| format!("a field has the wrong type: expected{expected}"));
            format!("{}, at column {}", text.replace(char::is_control, " "), error.column())
        })?;
        if read.value.is_none() && read.value_base64.is_none() {
            return Err("it has no `value`; write null for a tombstone".to_owned());
        }
        let why = match read.dead_letter {
            Some(why) if why.version != VERSION => {
                return Err("a later release of resurge wrote it; use that".to_owned());
            }
            Some(why) if !is_topic_name(&why.topic) || why.partition < 0 || !(0..i64::MAX).contains(&why.offset) => {
                return Err("its `dead_letter` names no position; leave that object as it was exported".to_owned());
            }
            why => why.unwrap_or_default(),
        };
        let key = read_bytes("key", read.key, read.key_base64)?;
        let value = read_bytes("value", read.value.flatten(), read.value_base64)?;
        let headers: Headers = read_headers(read.headers.into_iter().chain(why.headers).flatten())?;
        *payload = Payload::new(key.as_deref(), value.as_deref(), &headers);
        let account = Account {
            topic: read.topic.map(Cow::Owned),
            partition: read.partition,
            offset: read.offset,
            timestamp: read.timestamp,
            group: why.group.map(Cow::Owned),
            idempotency_key: read.idempotency_key.map(Cow::Owned),
            attempts: read.attempt,
            reason: why.reason.map(Cow::Owned),
            error: why.error.unwrap_or_default().into(),
            message: why.message.unwrap_or_default().into(),
            first_error: why.first_error.map(Cow::Owned),
            first_failure: why.first_failure,
            redrives: read.redrives,
            run: None,
        };
        let place = Place { topic: why.topic, topic_id: why.topic_id, partition: why.partition, offset: why.offset };
        Ok(Self {
            place,
            time: why.timestamp,
            payload,
            format: why.format,
            state: State::unmarked(account.redrives),
            account,
        })
    }

    /// The letter of a pending record that an operator saves and skips. Its place is its position in the source.
    pub fn saved(
        delivery: &'a Delivery,
        (group, topic_id): (&'a str, u128),
        failure: Option<&'a Failure>,
        time: i64,
    ) -> Self {
        let Delivery { source, record, attempt, .. } = delivery;
        let redrive = source.redrive.as_ref();
        let account = Account {
            topic: Some(Cow::Borrowed(&source.topic)),
            partition: Some(source.partition),
            offset: Some(record.offset),
            timestamp: Some(record.timestamp),
            group: Some(group.into()),
            idempotency_key: Some(source.idempotency_key(record).into()),
            attempts: Some(attempt.saturating_sub(1)),
            reason: Some(Reason::Operator.name().into()),
            error: failure.map_or("Skipped", |failure| &failure.error).into(),
            message: failure.map_or("", |failure| &failure.message).into(),
            first_error: redrive.map(|redrive| Cow::Borrowed(&*redrive.first_error)),
            first_failure: redrive.map(|redrive| redrive.first_failure),
            redrives: source.redrives(),
            run: None,
        };
        // Each time that it is saved is a letter of its own.
        let topic_id = Place::identify(&source.topic, topic_id ^ u128::from(source.run().unwrap_or(0)));
        let place = Place { topic: source.topic.clone(), topic_id, partition: source.partition, offset: record.offset };
        Self {
            place,
            time,
            payload: &record.payload,
            format: Format::Resurge,
            state: State::unmarked(account.redrives),
            account,
        }
    }

    /// What stands for its source and group in its idempotency key.
    pub(super) fn identity(&self) -> Option<u64> {
        u64::from_str_radix(self.account.idempotency_key.as_ref()?.get(..16)?, 16).ok()
    }

    /// Its record as a handler of `topic` would get it, at its first attempt.
    pub fn delivery(&self, topic: &Arc<str>, group: &str) -> Delivery {
        let Account { partition, offset, timestamp, .. } = self.account;
        let partition = partition.unwrap_or(0);
        let source = match self.identity() {
            Some(identity) => Source::identified(identity, topic.clone(), partition, None),
            None => Source::new(group, topic.clone(), 0, partition),
        };
        let payload = Payload::new(self.payload.key(), self.payload.value(), &self.own_headers().collect());
        let record = Fetched { offset: offset.unwrap_or(0), timestamp: timestamp.unwrap_or(-1), payload };
        Delivery { source: source.into(), record, attempt: 1, delivery_count: 0 }
    }
}
