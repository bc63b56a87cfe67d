//! The record that a handler gets, and how its value is decoded.

use std::fmt;
use std::ops::{Deref, DerefMut};

use resurge_core::record::{Delivery, Header};
use serde::de::DeserializeOwned;

use crate::{BoxError, Failure};

/// A record, with its value decoded as `T`.
#[derive(Clone)]
pub struct Record<T = Raw> {
    /// The decoded value.
    pub value: T,
    delivery: Delivery,
}

impl<T> Record<T> {
    pub(crate) fn new(value: T, delivery: Delivery) -> Self {
        Self { value, delivery }
    }

    /// The topic that it was read from.
    pub fn topic(&self) -> &str {
        &self.delivery.source.topic
    }

    /// Its partition.
    pub fn partition(&self) -> i32 {
        self.delivery.source.partition
    }

    /// Its offset.
    pub fn offset(&self) -> i64 {
        self.delivery.record.offset
    }

    /// Its timestamp in epoch milliseconds, or -1 when it has none.
    pub fn timestamp(&self) -> i64 {
        self.delivery.record.timestamp
    }

    /// Which attempt this call is, from 1. `unavailable` and `later` don't move it.
    pub fn attempt(&self) -> u32 {
        self.delivery.attempt
    }

    /// How often an operator has redriven it.
    pub fn redrives(&self) -> u32 {
        self.delivery.source.redrives()
    }

    /// In a share group, how often the broker had handed it out when resurge got it, from 1.
    pub fn delivery_count(&self) -> Option<u16> {
        Some(self.delivery.delivery_count).filter(|&count| count > 0)
    }

    /// Its key; `None` is null.
    pub fn key(&self) -> Option<&[u8]> {
        self.delivery.record.payload.key()
    }

    /// Its value as it is stored; `None` is a tombstone.
    pub fn bytes(&self) -> Option<&[u8]> {
        self.delivery.record.payload.value()
    }

    /// Its headers, in order.
    pub fn headers(&self) -> impl Iterator<Item = Header<'_>> {
        self.delivery.record.payload.headers()
    }

    /// The value of its last header of this name, unless that is null.
    pub fn header(&self, name: &str) -> Option<&[u8]> {
        self.delivery.record.payload.header(name)
    }

    /// A key that is the same on every delivery of this record to this group, and on no other record's.
    ///
    /// Store it with the record's effect to make a repeated call harmless.
    pub fn idempotency_key(&self) -> String {
        self.delivery.source.idempotency_key(&self.delivery.record)
    }

    /// The record in the form that hooks and [`crate::wire`] use.
    pub fn delivery(&self) -> &Delivery {
        &self.delivery
    }
}

/// Shows the position alone, so that payloads stay out of logs.
impl<T> fmt::Debug for Record<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Record({})", self.delivery)
    }
}

/// A type that a record's value can be decoded as. A value that doesn't decode is `invalid`.
///
/// For a decoder that has state, such as a schema cache, see [`crate::Handler::decoding`].
#[diagnostic::on_unimplemented(
    message = "a record's value can't be decoded as `{Self}`",
    note = "for JSON, take `Record<Json<{Self}>>`; for another format, implement `Decode` or use `Handler::decoding`"
)]
pub trait Decode: Sized {
    /// Decodes a value.
    fn decode(bytes: &[u8]) -> Result<Self, BoxError>;

    /// What a tombstone becomes. By default it is `invalid`.
    fn tombstone() -> Result<Self, BoxError> {
        Err(tombstone_failure().into())
    }
}

fn tombstone_failure() -> Failure {
    Failure::new("Tombstone", "the value is null; to accept that, take an Option").fallback(crate::Verdict::Invalid)
}

/// No decoding, and no copy: the handler reads [`Record::bytes`]. Tombstones are accepted.
#[derive(Clone, Copy, Debug)]
pub struct Raw;

impl Decode for Raw {
    fn decode(_: &[u8]) -> Result<Self, BoxError> {
        Ok(Self)
    }

    fn tombstone() -> Result<Self, BoxError> {
        Ok(Self)
    }
}

/// A value in JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Json<T>(pub T);

impl<T: DeserializeOwned> Decode for Json<T> {
    fn decode(bytes: &[u8]) -> Result<Self, BoxError> {
        Ok(Self(serde_json::from_slice(bytes)?))
    }

    /// `Json<Option<T>>` takes a tombstone as `Option<Json<T>>` does.
    fn tombstone() -> Result<Self, BoxError> {
        T::deserialize(OnlyNone).map(Self).map_err(|_| tombstone_failure().into())
    }
}

/// Deserializes as `None`, and as nothing else.
struct OnlyNone;

impl<'de> serde::Deserializer<'de> for OnlyNone {
    type Error = serde::de::value::Error;

    fn deserialize_any<V: serde::de::Visitor<'de>>(self, _: V) -> Result<V::Value, Self::Error> {
        Err(serde::de::Error::custom("not an Option"))
    }

    fn deserialize_option<V: serde::de::Visitor<'de>>(self, visitor: V) -> Result<V::Value, Self::Error> {
        visitor.visit_none()
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct newtype_struct seq
        tuple tuple_struct map struct enum identifier ignored_any
    }
}

impl<T> Deref for Json<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for Json<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

impl Decode for String {
    fn decode(bytes: &[u8]) -> Result<Self, BoxError> {
        Ok(str::from_utf8(bytes)?.to_owned())
    }
}

impl Decode for Vec<u8> {
    fn decode(bytes: &[u8]) -> Result<Self, BoxError> {
        Ok(bytes.to_vec())
    }
}

impl<T: Decode> Decode for Option<T> {
    fn decode(bytes: &[u8]) -> Result<Self, BoxError> {
        T::decode(bytes).map(Some)
    }

    fn tombstone() -> Result<Self, BoxError> {
        Ok(None)
    }
}
