//! The librdkafka layer of resurge, and its only unsafe code. It decides nothing.
//!
//! `rdkafka`'s safe API takes one record at a time and panics on header names and commit metadata that aren't UTF-8,
//! so fetching, committing and producing go through `rdkafka-sys`.

#![allow(unsafe_code)]

mod admin;
mod config;
mod consumer;
mod embedded;
mod fetch;
mod groups;
mod lookup;
mod native;
mod producer;
mod reader;
mod share;
mod transactor;

pub use admin::Admin;
pub use config::{Config, Purpose};
pub use consumer::{Consumer, GroupEvent, Rebalance, RebalanceKind};
pub use embedded::EmbeddedBroker;
pub use fetch::{Fetch, Fetcher};
pub use lookup::{Lookup, Moment};
pub use native::Wake;
pub use producer::Producer;
pub use reader::Reader;
pub use share::{PollError, ShareMember};
pub use transactor::Transactor;

/// A request to Kafka that failed.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{text}")]
pub struct Error {
    /// What kind of failure it is.
    pub kind: ErrorKind,
    /// The broker's or the client's words.
    pub text: String,
}

/// The kinds of failure that call for different remedies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// librdkafka refuses this property.
    Property(String),
    /// librdkafka refuses the properties as a whole.
    Properties,
    /// The broker refused our credentials.
    Authentication,
    /// The TLS handshake failed.
    Tls,
    /// We lack a permission.
    Denied,
    /// The topic doesn't exist.
    UnknownTopic,
    /// The topic takes no record of this size.
    TooLarge,
    /// The topic takes no such record.
    InvalidRecord,
    /// A fetched batch or record is damaged.
    Corrupt,
    /// A write was dropped because another, or its producer, has failed.
    Dropped,
    /// The broker doesn't know the request.
    Unsupported,
    /// The broker takes the request for malformed, as it does one about a kind of resource that it doesn't know.
    InvalidRequest,
    /// Anything else.
    Other,
}

impl Error {
    fn new(code: rdkafka::types::RDKafkaRespErr, text: Option<String>) -> Self {
        use rdkafka::types::RDKafkaErrorCode as Code;
        let code = Code::from(code);
        Self::of_code(code, text.unwrap_or_else(|| code.to_string()))
    }

    fn of_code(code: rdkafka::types::RDKafkaErrorCode, text: String) -> Self {
        use rdkafka::types::RDKafkaErrorCode as Code;
        let kind = match code {
            Code::Authentication | Code::SaslAuthenticationFailed => ErrorKind::Authentication,
            Code::SSL => ErrorKind::Tls,
            Code::TopicAuthorizationFailed | Code::GroupAuthorizationFailed | Code::ClusterAuthorizationFailed => {
                ErrorKind::Denied
            }
            Code::UnknownTopic | Code::UnknownTopicOrPartition | Code::UnknownPartition => ErrorKind::UnknownTopic,
            Code::MessageSizeTooLarge | Code::MessageBatchTooLarge => ErrorKind::TooLarge,
            Code::BadMessage | Code::BadCompression => ErrorKind::Corrupt,
            Code::InvalidRecord => ErrorKind::InvalidRecord,
            Code::PurgeQueue | Code::PurgeInflight | Code::State | Code::Fatal | Code::Fenced => ErrorKind::Dropped,
            Code::InvalidProducerEpoch | Code::InvalidDifferentRecord => ErrorKind::Dropped,
            Code::UnsupportedFeature | Code::UnsupportedVersion => ErrorKind::Unsupported,
            Code::InvalidRequest => ErrorKind::InvalidRequest,
            _ => ErrorKind::Other,
        };
        Self { kind, text }
    }
}

impl From<rdkafka::error::KafkaError> for Error {
    fn from(error: rdkafka::error::KafkaError) -> Self {
        use rdkafka::error::KafkaError;
        match error {
            // Its `Display` would show the value, which may be a secret.
            KafkaError::ClientConfig(_, text, name, _) => Self { kind: ErrorKind::Property(name), text },
            KafkaError::ClientCreation(text) => Self { kind: ErrorKind::Properties, text },
            KafkaError::AdminOp(code) => Self::of_code(code, code.to_string()),
            other => Self::of_code(
                other.rdkafka_error_code().unwrap_or(rdkafka::types::RDKafkaErrorCode::Fail),
                other.to_string(),
            ),
        }
    }
}
