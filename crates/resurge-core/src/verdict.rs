//! What a handler can answer.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::dead_letter::{ERROR_BYTES_MAX, MESSAGE_BYTES_MAX};
use crate::record::{Headers, Payload, is_topic_name};
use crate::secrets::Secrets;
use crate::time::Human;

/// What a call's result means. Error types, HTTP statuses and rules all map to one of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// Handled.
    Ok,
    /// A blip: retry at once, `retry.immediate` times, then as [`Verdict::Retry`].
    Transient,
    /// Failed, cause unclear: back off, up to `retry.attempts`.
    Retry,
    /// A dependency is down or throttling: back off without using attempts, up to `retry.deadline`.
    Unavailable,
    /// A precondition isn't met yet: wait the given time without using attempts, up to `retry.deadline`.
    Later,
    /// The record is at fault: give up now.
    Invalid,
    /// The program can't go on: shut down in order and leave the record pending.
    Stop,
}

impl Verdict {
    /// Every verdict, in the order of their discriminants.
    pub const ALL: [Self; 7] =
        [Self::Ok, Self::Transient, Self::Retry, Self::Unavailable, Self::Later, Self::Invalid, Self::Stop];

    /// The name used in settings, answers and logs.
    pub fn name(self) -> &'static str {
        ["ok", "transient", "retry", "unavailable", "later", "invalid", "stop"][self as usize]
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Verdict {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let named = |verdict: &Self| verdict.name().eq_ignore_ascii_case(name.trim());
        let expected = "a verdict is one of ok, transient, retry, unavailable, later, invalid and stop";
        Self::ALL.into_iter().find(named).ok_or(expected)
    }
}

/// Why resurge gave up on a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Reason {
    /// Its verdict was [`Verdict::Invalid`].
    Invalid,
    /// It used all of `retry.attempts`.
    Exhausted,
    /// It was still failing at `retry.deadline`.
    Expired,
    /// It killed the process that handled it, twice and alone.
    Crash,
    /// An operator skipped it.
    Operator,
}

impl Reason {
    /// Every reason, in the order of their discriminants, which progress maps store.
    pub const ALL: [Self; 5] = [Self::Invalid, Self::Exhausted, Self::Expired, Self::Crash, Self::Operator];

    /// The name used in headers and logs.
    pub fn name(self) -> &'static str {
        ["invalid", "exhausted", "expired", "crash", "operator"][self as usize]
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// What is known about a call that didn't plainly succeed.
///
/// It is an error type too: a handler can return one to say exactly what rules see and dead letters record.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Failure {
    /// The error's name, which rules match and summaries group by.
    pub error: String,
    /// The error's text.
    pub message: String,
    /// Whether `message` may quote the record, and so stays out of logs and status.
    pub message_is_private: bool,
    /// The verdict that the handler stated. It beats every rule.
    pub verdict: Option<Verdict>,
    /// The verdict when none is stated and no rule gives one.
    pub fallback: Verdict,
    /// The HTTP status, which rules match.
    pub status: Option<u16>,
    /// The least time to wait before the next call.
    pub after: Option<Duration>,
    /// Which of the program's rules on error types matched.
    pub type_rule: Option<usize>,
    /// Whether the process that had the call died, which any record in flight may have caused.
    pub is_death: bool,
}

impl Failure {
    /// A failure that goes to the rules, and is [`Verdict::Retry`] if none matches.
    pub fn new(error: impl Into<String>, message: impl Into<String>) -> Self {
        Self {
            error: error.into(),
            message: message.into(),
            message_is_private: false,
            verdict: None,
            fallback: Verdict::Retry,
            status: None,
            after: None,
            type_rule: None,
            is_death: false,
        }
    }

    /// The call didn't end within `handler.timeout`.
    pub fn timeout(limit: Duration) -> Self {
        Self::new("Timeout", format!("no answer within {} (handler.timeout)", Human(limit)))
    }

    pub(crate) fn missing_answer() -> Self {
        Self::new("MissingAnswer", "the batch's answer has nothing for this record's id").verdict(Verdict::Retry)
    }

    /// States the verdict, whatever the rules say.
    pub fn verdict(self, verdict: Verdict) -> Self {
        Self { verdict: Some(verdict), ..self }
    }

    /// Sets the verdict that applies when no rule gives one.
    pub fn fallback(self, fallback: Verdict) -> Self {
        Self { fallback, ..self }
    }

    /// Asks for at least this wait before the next call.
    pub fn after(self, wait: Duration) -> Self {
        Self { after: Some(wait), ..self }
    }

    /// Says that the process that had the call died. The records in flight are then called one at a time.
    ///
    /// It is `unavailable` by default, so that a handler which dies on every record exhausts none.
    pub fn death(self) -> Self {
        Self { is_death: true, fallback: Verdict::Unavailable, ..self }
    }

    /// Makes its texts fit for a log line or a header.
    pub fn clean(&mut self, secrets: &Secrets) {
        secrets.clean(&mut self.error, ERROR_BYTES_MAX);
        secrets.clean(&mut self.message, MESSAGE_BYTES_MAX);
    }

    /// Keeps the message out of logs and status. It still reaches dead letters and hooks.
    pub fn private(self) -> Self {
        Self { message_is_private: true, ..self }
    }
}

/// Shows what is safe to log.
impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.error)?;
        if !self.message_is_private && !self.message.is_empty() {
            write!(f, ": {}", self.message)?;
        }
        Ok(())
    }
}

impl std::error::Error for Failure {}

/// A record for a handler to emit. It is confirmed before the handled record's offset moves.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Output {
    /// The topic to write to.
    pub topic: Arc<str>,
    /// The key, which picks the partition as the Java client would.
    pub key: Option<Vec<u8>>,
    /// The value; `None` is a tombstone.
    pub value: Option<Vec<u8>>,
    /// The headers.
    pub headers: Headers,
}

impl Output {
    /// A record for `topic`, with a null key and a null value so far.
    pub fn to(topic: impl Into<Arc<str>>) -> Self {
        Self { topic: topic.into(), key: None, value: None, headers: Headers::default() }
    }

    /// Sets the key.
    pub fn key(self, key: impl Into<Vec<u8>>) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    /// Sets the value.
    pub fn value(self, value: impl Into<Vec<u8>>) -> Self {
        Self { value: Some(value.into()), ..self }
    }

    /// Sets the value to `value` as JSON.
    pub fn json(self, value: &impl Serialize) -> serde_json::Result<Self> {
        Ok(self.value(serde_json::to_vec(value)?))
    }

    /// Adds a header.
    pub fn header(mut self, name: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Self {
        self.headers.push(name.as_ref(), Some(value.as_ref()));
        self
    }

    /// Its key, value and headers in one piece.
    pub fn payload(&self) -> Payload {
        Payload::new(self.key.as_deref(), self.value.as_deref(), &self.headers)
    }
}

/// How a call ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The handler succeeded, with these records to emit.
    Handled(Vec<Output>),
    /// The handler failed, or timed out.
    Failed(Box<Failure>),
    /// A batch was answered record by record, in its order.
    Each(Vec<Outcome>),
    /// The engine asked for the call to be cancelled. It uses no attempt.
    Cancelled,
}

impl Outcome {
    /// The outcome as it counts: a success whose outputs could never be written is a failure.
    #[inline]
    pub fn checked(self) -> Self {
        match self {
            Self::Handled(outputs) if !outputs.iter().all(|output| is_topic_name(&output.topic)) => {
                Failure::new("MalformedAnswer", "an emitted record's topic is not a topic name").into()
            }
            sound => sound,
        }
    }

    /// What it means for each of a call's `count` records. One that has no answer has failed.
    pub fn for_each(self, count: usize) -> impl Iterator<Item = Self> {
        let (own, others) = match self {
            Self::Each(outcomes) => (outcomes, Self::Failed(Box::new(Failure::missing_answer()))),
            Self::Handled(outputs) => (vec![Self::Handled(outputs)], Self::Handled(Vec::new())),
            whole => (Vec::new(), whole),
        };
        own.into_iter().chain(std::iter::repeat(others)).take(count)
    }
}

impl From<Failure> for Outcome {
    fn from(failure: Failure) -> Self {
        Self::Failed(Box::new(failure))
    }
}
