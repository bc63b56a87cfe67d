//! A record's bytes, and where it came from.

use std::fmt;
use std::sync::Arc;

/// The length that marks a null key or value.
const NULL: u32 = u32::MAX;

/// A record header. Kafka allows any bytes in the name, repeated names, and a null value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header<'a> {
    /// The name, which is usually UTF-8.
    pub name: &'a [u8],
    /// The value; `None` is null.
    pub value: Option<&'a [u8]>,
}

/// Headers in their order, packed into one buffer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Headers(Vec<u8>);

impl Headers {
    /// An empty list with room for `bytes` of names and values.
    pub fn with_capacity(bytes: usize) -> Self {
        Self(Vec::with_capacity(bytes))
    }

    /// Adds a header at the end.
    pub fn push(&mut self, name: &[u8], value: Option<&[u8]>) {
        self.0.extend(length(Some(name)).to_le_bytes());
        self.0.extend(length(value).to_le_bytes());
        self.0.extend_from_slice(name);
        self.0.extend_from_slice(value.unwrap_or_default());
    }

    /// Removes every header and keeps the buffer.
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// The headers in order.
    pub fn iter(&self) -> HeaderIter<'_> {
        HeaderIter(&self.0)
    }

    /// The bytes that the list takes.
    pub fn size(&self) -> usize {
        self.0.len()
    }
}

impl<'a> FromIterator<Header<'a>> for Headers {
    fn from_iter<I: IntoIterator<Item = Header<'a>>>(all: I) -> Self {
        let mut headers = Self::default();
        all.into_iter().for_each(|header| headers.push(header.name, header.value));
        headers
    }
}

/// Walks over headers in their order.
#[derive(Clone, Debug)]
pub struct HeaderIter<'a>(&'a [u8]);

impl<'a> Iterator for HeaderIter<'a> {
    type Item = Header<'a>;

    fn next(&mut self) -> Option<Header<'a>> {
        let (name_length, rest) = self.0.split_first_chunk()?;
        let (value_length, rest) = rest.split_first_chunk()?;
        let (name, rest) = rest.split_at(u32::from_le_bytes(*name_length) as usize);
        let (value, rest) = split(rest, u32::from_le_bytes(*value_length));
        self.0 = rest;
        Some(Header { name, value })
    }
}

fn length(bytes: Option<&[u8]>) -> u32 {
    bytes.map_or(NULL, |bytes| u32::try_from(bytes.len()).expect("no part of a Kafka record reaches 4 GiB"))
}

#[inline]
fn split(bytes: &[u8], length: u32) -> (Option<&[u8]>, &[u8]) {
    if length == NULL {
        return (None, bytes);
    }
    let (part, rest) = bytes.split_at(length as usize);
    (Some(part), rest)
}

/// A key, a value and headers in one shared allocation, so that a clone copies nothing.
#[derive(Clone, PartialEq, Eq)]
pub struct Payload {
    /// Not the standard `Arc`, which takes an atomic operation to fill and two to drop.
    bytes: triomphe::Arc<[u8]>,
    key_length: u32,
    value_length: u32,
}

/// A null key and a null value, with no headers.
impl Default for Payload {
    fn default() -> Self {
        Self::new(None, None, &Headers::default())
    }
}

impl Payload {
    /// Copies the parts in. `None` is null, which differs from empty.
    #[inline(always)]
    pub fn new(key: Option<&[u8]>, value: Option<&[u8]>, headers: &Headers) -> Self {
        let parts = [key.unwrap_or_default(), value.unwrap_or_default(), &headers.0];
        let size = parts.iter().map(|part| part.len()).sum();
        let mut bytes: triomphe::UniqueArc<[u8]> = std::iter::repeat_n(0, size).collect();
        let mut free = &mut bytes[..];
        for part in parts {
            let (target, rest) = free.split_at_mut(part.len());
            target.copy_from_slice(part);
            free = rest;
        }
        Self { bytes: bytes.shareable(), key_length: length(key), value_length: length(value) }
    }

    /// The key; `None` is null.
    #[inline]
    pub fn key(&self) -> Option<&[u8]> {
        split(&self.bytes, self.key_length).0
    }

    /// The value; `None` is null, a tombstone.
    #[inline]
    pub fn value(&self) -> Option<&[u8]> {
        split(split(&self.bytes, self.key_length).1, self.value_length).0
    }

    /// The headers in order.
    #[inline]
    pub fn headers(&self) -> HeaderIter<'_> {
        HeaderIter(split(split(&self.bytes, self.key_length).1, self.value_length).1)
    }

    /// A copy without the last header.
    pub fn without_last_header(&self) -> Self {
        let last =
            self.headers().last().map_or(0, |header| 8 + header.name.len() + header.value.map_or(0, <[u8]>::len));
        Self { bytes: self.bytes[..self.size() - last].into(), ..*self }
    }

    /// The value of the last header of this name, unless that is null.
    pub fn header(&self, name: &str) -> Option<&[u8]> {
        self.headers().filter(|header| header.name == name.as_bytes()).last()?.value
    }

    /// The bytes that key, value and headers take together.
    #[inline]
    pub fn size(&self) -> usize {
        self.bytes.len()
    }
}

/// Shows the size alone, so that payloads stay out of logs.
impl fmt::Debug for Payload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Payload({} bytes)", self.size())
    }
}

/// A record as fetched from a partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fetched {
    /// Its offset.
    pub offset: i64,
    /// Its timestamp in epoch milliseconds, or -1 when it has none.
    pub timestamp: i64,
    /// Its key, value and headers.
    pub payload: Payload,
}

/// A source partition as one group reads it.
#[derive(Debug, PartialEq, Eq)]
pub struct Source {
    /// The topic's name.
    pub topic: Arc<str>,
    /// The partition's number.
    pub partition: i32,
    /// Stands for the topic, its id and the group.
    pub(crate) identity: u64,
    /// Set if the record comes from a redrive, and not from the partition itself.
    pub redrive: Option<Redrive<Box<str>>>,
    key_prefix: String,
}

/// What a redriven record keeps of its past.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Redrive<Text> {
    /// How often it has been redriven, this time included; 0 for one that has only come from a drained tier.
    pub count: u32,
    /// Tells the redrive that sent it from all others.
    pub run: u64,
    /// Its partition in the source.
    pub partition: i32,
    /// When it first failed, in epoch milliseconds.
    pub first_failure: u64,
    /// The name of its first error, which holds no control character.
    pub first_error: Text,
}

impl<Text> Redrive<Text> {
    pub(crate) fn with<Other>(&self, first_error: Other) -> Redrive<Other> {
        let Self { count, run, partition, first_failure, .. } = *self;
        Redrive { count, run, partition, first_failure, first_error }
    }
}

/// FNV-1a, for hashes that users store and that may never change.
pub(crate) fn stable_hash<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> u64 {
    let mix = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    parts.into_iter().flatten().fold(0xcbf2_9ce4_8422_2325, mix)
}

impl Source {
    /// `topic_id` is Kafka's id for the topic, which tells a recreated topic from its namesake.
    pub fn new(group: &str, topic: Arc<str>, topic_id: u128, partition: i32) -> Self {
        // No topic name has a NUL.
        let identity = stable_hash([&topic_id.to_be_bytes(), topic.as_bytes(), &[0], group.as_bytes()]);
        Self::identified(identity, topic, partition, None)
    }

    pub(crate) fn identified(identity: u64, topic: Arc<str>, partition: i32, redrive: Option<Redrive<&str>>) -> Self {
        let partition = redrive.map_or(partition, |redrive| redrive.partition);
        let redrive = redrive.map(|redrive| redrive.with(redrive.first_error.into()));
        Self { topic, partition, identity, redrive, key_prefix: format!("{identity:016x}-{partition}-") }
    }

    /// How often the record has been redriven.
    pub fn redrives(&self) -> u32 {
        self.redrive.as_ref().map_or(0, |redrive| redrive.count)
    }

    /// The redrive that has sent the record, if one has.
    pub fn run(&self) -> Option<u64> {
        self.redrive.as_ref().filter(|redrive| redrive.count > 0).map(|redrive| redrive.run)
    }

    /// A key that is the same on every delivery of this record to this group, and on no other record's.
    pub fn idempotency_key(&self, record: &Fetched) -> String {
        let mut key = String::with_capacity(self.key_prefix.len() + 32);
        key.push_str(&self.key_prefix);
        key.push_str(itoa::Buffer::new().format(record.offset));
        key.push('-');
        // A truncated log repeats offsets under the same topic id.
        key.push_str(itoa::Buffer::new().format(record.timestamp.max(0)));
        key
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.topic, self.partition)
    }
}

/// One delivery of a record to a handler.
#[derive(Clone, Debug)]
pub struct Delivery {
    /// The partition that the record is in.
    pub source: Arc<Source>,
    /// The record.
    pub record: Fetched,
    /// Which attempt this is, from 1.
    pub attempt: u32,
    /// How often a share group's broker had handed the record out when resurge got it; 0 in a consumer group.
    pub delivery_count: u16,
}

/// Shows the position, as `TOPIC/PARTITION@OFFSET`.
impl fmt::Display for Delivery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.source, self.record.offset)
    }
}

/// Whether Kafka accepts `name` as the name of a topic.
pub fn is_topic_name(name: &str) -> bool {
    let legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    (1..=249).contains(&name.len()) && name != "." && name != ".." && name.bytes().all(legal)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn null_empty_and_present_stay_apart() {
        let forms = [None, Some(&b""[..]), Some(&b"\0\xff"[..])];
        for key in forms {
            for value in forms {
                let mut headers = Headers::default();
                forms.iter().for_each(|&form| headers.push(b"same", form));
                let payload = Payload::new(key, value, &headers);
                assert_eq!((payload.key(), payload.value()), (key, value));
                assert_eq!(payload.headers().map(|header| header.value).collect::<Vec<_>>(), forms);
            }
        }
    }

    #[test]
    fn idempotency_keys_are_stable_and_tell_groups_and_recreated_topics_apart() {
        let record = Fetched { offset: 42, timestamp: 1000, payload: Payload::new(None, None, &Headers::default()) };
        let key = |group, topic_id| Source::new(group, "orders".into(), topic_id, 3).idempotency_key(&record);
        assert_eq!(key("billing", 1), "c879f81a973f32a0-3-42-1000");
        assert_ne!(key("billing", 1), key("email", 1));
        assert_ne!(key("billing", 1), key("billing", 2));
    }
}
