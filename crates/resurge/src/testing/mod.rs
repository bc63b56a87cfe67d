//! Runs your handlers and policy on the real engine, in virtual time and with no broker.
//!
//! It needs the `testing` feature. A day of retries takes about a second, and jitter comes from a fixed seed.
//!
//! ```
//! use resurge::testing::{Input, Trial};
//! use resurge::{Consumer, Record};
//!
//! async fn charge(record: Record<String>) -> anyhow::Result<()> {
//!     anyhow::ensure!(record.value != "declined", "the bank declined");
//!     Ok(())
//! }
//!
//! let report = Trial::new(Consumer::new("unused", "billing").topic("payments", charge))
//!     .send(Input::to("payments").key("ana").value("declined"))
//!     .send(Input::to("payments").key("ana").value("fine"))
//!     .run()?;
//!
//! assert_eq!(report.calls.len(), 11);
//! assert_eq!(report.dead_letters[0].header("resurge.reason"), Some("exhausted"));
//! # Ok::<(), resurge::Error>(())
//! ```

mod run;

use std::time::Duration;

use resurge_core::record::Payload;

use crate::{Consumer, Error, Header, Incident, Verdict};

/// A record for a source topic.
pub type Input = crate::Output;

/// A consumer, and the records that it is to get. Each topic has one partition.
#[must_use = "a trial does nothing until it is run"]
pub struct Trial {
    consumer: Consumer,
    inputs: Vec<(Duration, Input)>,
    elapsed: Duration,
    seed: u64,
}

impl Trial {
    /// A trial of `consumer`, whose brokers are never contacted.
    pub fn new(consumer: Consumer) -> Self {
        Self { consumer, inputs: Vec::new(), elapsed: Duration::ZERO, seed: 0 }
    }

    /// Adds a record. A topic's offsets count from 0.
    pub fn send(mut self, input: Input) -> Self {
        self.inputs.push((self.elapsed, input));
        self
    }

    /// Lets this much time pass before the records that follow.
    pub fn wait(self, duration: Duration) -> Self {
        Self { elapsed: self.elapsed + duration, ..self }
    }

    /// Draws another jitter.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Runs until every record has ended or is held, the consumer stops, or an outage has lasted an hour.
    ///
    /// Handlers run on a runtime of their own whose clock is paused: `tokio::time` is virtual, and leaps ahead
    /// whenever every call waits. So a call that waits for real I/O times out; give it a fake instead.
    ///
    /// Blocking handlers are the exception. They run on real threads while the clock stands still, so they take no
    /// virtual time, never time out, and may end in any order.
    pub fn run(self) -> Result<Report, Error> {
        // On a thread of its own, so that an async test can call it too.
        std::thread::spawn(move || run::run(self)).join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

/// What happened in a trial. Times count from its start.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// Every call, in the order of starting, with one for each record of a batch. A value that doesn't decode counts as one.
    pub calls: Vec<Call>,
    /// The records that handlers emitted.
    pub outputs: Vec<Written>,
    /// The dead letters.
    pub dead_letters: Vec<Written>,
    /// How many records have not ended: they are held, behind a held one, in an outage, or the consumer stopped.
    pub pending: usize,
    /// How often the outage guard opened.
    pub outages: usize,
    /// The failure that stopped the consumer, if one did.
    pub stopped: Option<Incident>,
}

/// One call.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Call {
    /// When it started.
    pub at: Duration,
    /// The record's topic.
    pub topic: String,
    /// The record's offset.
    pub offset: i64,
    /// Which attempt it was, from 1.
    pub attempt: u32,
    /// Its verdict; `None` if it was cancelled, or its batch failed as a whole.
    pub verdict: Option<Verdict>,
}

/// An output or a dead letter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Written {
    /// When it was written.
    pub at: Duration,
    /// Its topic.
    pub topic: String,
    payload: Payload,
}

impl Written {
    /// Its key; `None` is null.
    pub fn key(&self) -> Option<&[u8]> {
        self.payload.key()
    }

    /// Its value; `None` is a tombstone.
    pub fn value(&self) -> Option<&[u8]> {
        self.payload.value()
    }

    /// Its headers, in order.
    pub fn headers(&self) -> impl Iterator<Item = Header<'_>> {
        self.payload.headers()
    }

    /// The value of its last header of this name, if that is text.
    pub fn header(&self, name: &str) -> Option<&str> {
        str::from_utf8(self.payload.header(name)?).ok()
    }
}
