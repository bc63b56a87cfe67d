//! Writes records, and waits for their confirmations on the caller's thread.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use resurge_core::record::{Header, Payload};
use resurge_kafka::{Config, Error, ErrorKind, Producer, Purpose};

use super::scan::bell;
use crate::runtime::discard;

/// A write has failed by then, unless `delivery.timeout.ms` is raised.
pub(super) const WRITE_LIMIT: Duration = Duration::from_secs(120);

pub(crate) struct Sender {
    producer: Option<Producer>,
    rung: mpsc::Receiver<()>,
    sent: usize,
    unconfirmed: usize,
    /// The writes that have failed, each with its number.
    pub(super) failed: Vec<(usize, Error)>,
}

impl Sender {
    /// A sender whose batches stay under `batch_bytes`, and that has no topic created.
    pub fn new(config: &Config, purpose: Purpose, batch_bytes: u64) -> Result<Self, Error> {
        let (wake, rung) = bell();
        let mut config = config.producer(purpose, batch_bytes);
        config.set("allow.auto.create.topics", "false");
        Ok(Self { producer: Some(Producer::new(&config, wake)?), rung, sent: 0, unconfirmed: 0, failed: Vec::new() })
    }

    fn producer(&mut self) -> &mut Producer {
        self.producer.as_mut().expect("it is there until the drop")
    }

    /// Returns the write's number, from 0.
    pub fn send<'a>(
        &mut self,
        target: (&Arc<str>, Option<i32>),
        payload: &Payload,
        headers: impl Iterator<Item = Header<'a>>,
    ) -> Result<usize, Error> {
        let number = self.sent;
        self.producer().send(target, payload, headers, number)?;
        (self.sent, self.unconfirmed) = (number + 1, self.unconfirmed + 1);
        Ok(number)
    }

    pub fn unconfirmed(&self) -> usize {
        self.unconfirmed
    }

    /// Waits until no more than `most` writes are under way, and gives the first error that any write has had.
    pub fn wait(&mut self, most: usize, limit: Duration) -> Result<(), Error> {
        let start = Instant::now();
        loop {
            let Self { producer, unconfirmed, failed, .. } = self;
            producer.as_mut().expect("it is there until the drop").poll(|number, result| {
                *unconfirmed -= 1;
                failed.extend(result.err().map(|error| (number, error)));
            });
            if self.unconfirmed <= most {
                return self.failed.first().map_or(Ok(()), |(_, error)| Err(error.clone()));
            }
            if self.rung.recv_timeout(limit.saturating_sub(start.elapsed())).is_err() {
                return Err(Error {
                    kind: ErrorKind::Other,
                    text: "the brokers haven't confirmed it in time".to_owned(),
                });
            }
        }
    }

    /// Writes one record, and waits until it is stored.
    pub fn write(&mut self, topic: &Arc<str>, partition: i32, payload: &Payload) -> Result<(), Error> {
        self.send((topic, Some(partition)), payload, payload.headers())?;
        self.wait(0, WRITE_LIMIT)
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        discard(self.producer.take());
    }
}
