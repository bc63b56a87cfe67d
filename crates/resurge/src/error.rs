//! Why a consumer ends, other than being asked to.

use crate::{ConfigError, Incident};

/// Why a consumer didn't start or couldn't go on, or why an operation failed. Each message names the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting can't be used.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// No broker could be reached, or it refused us.
    #[error("{0}")]
    Connect(String),
    /// A topic is missing, forbidden or unsafe.
    #[error("{0}")]
    Topic(String),
    /// The Kafka client, or its transactions, failed beyond repair.
    #[error("{0}")]
    Kafka(String),
    /// An operator's command can't be carried out as it stands.
    #[error("{0}")]
    Refused(String),
    /// A failure's verdict, or its `give_up`, is `stop`. Its record is still pending.
    #[error("stopped at {} ({}); the record is still pending, and is called again after a restart", .0.delivery, .0.failure)]
    Stopped(Box<Incident>),
}

impl From<resurge_kafka::Error> for Error {
    fn from(error: resurge_kafka::Error) -> Self {
        Self::Kafka(format!("the Kafka client failed: {error}"))
    }
}
