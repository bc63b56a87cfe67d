//! Sends the engine's writes and appends, with a producer for each purpose that is made when first needed.

use std::sync::Arc;

use resurge_core::engine::{
    Append, AppendId, Engine, TransactionStep, Write, WriteError, WriteErrorKind, WriteId, WriteKind,
};
use resurge_kafka::{self as kafka, ErrorKind, Producer, Purpose, Wake};

use super::discard;
use super::transactions::Transactions;

/// The bit that tells an append's token from a write's.
const APPEND: usize = 1 << (usize::BITS - 1);

pub(super) struct Writer {
    config: kafka::Config,
    batch_bytes: u64,
    wake: Wake,
    /// By [`Purpose`]. Under exactly-once the first serves them all.
    producers: [Option<Producer>; 3],
    transactions: Option<Transactions>,
}

fn write_error(error: kafka::Error) -> WriteError {
    let kind = match error.kind {
        ErrorKind::UnknownTopic => WriteErrorKind::Missing,
        ErrorKind::TooLarge => WriteErrorKind::TooLarge,
        ErrorKind::InvalidRecord => WriteErrorKind::Invalid,
        ErrorKind::Denied => WriteErrorKind::Denied,
        ErrorKind::Dropped => WriteErrorKind::Aborted,
        _ => WriteErrorKind::Other,
    };
    WriteError { kind, text: error.text }
}

impl Writer {
    pub fn new(config: kafka::Config, batch_bytes: u64, wake: Wake, transactions: Option<Transactions>) -> Self {
        Self { config, batch_bytes, wake, producers: [None, None, None], transactions }
    }

    /// Makes a producer now, so that properties which none accepts are found at start-up.
    pub fn check_properties(&mut self, purpose: Purpose) -> Result<(), kafka::Error> {
        match &self.transactions {
            Some(transactions) => transactions.producer(&self.config, ("unused", 1), self.wake.clone()).map(discard),
            None => self.producer(purpose).map(drop),
        }
    }

    fn producer(&mut self, purpose: Purpose) -> Result<&mut Producer, kafka::Error> {
        match &mut self.producers[if self.transactions.is_some() { 0 } else { purpose as usize }] {
            Some(producer) => Ok(producer),
            slot => {
                assert!(self.transactions.is_none(), "the engine starts a producer before it writes");
                Ok(slot.insert(Producer::new(&self.config.producer(purpose, self.batch_bytes), self.wake.clone())?))
            }
        }
    }

    fn with(
        &mut self,
        purpose: Purpose,
        send: impl FnOnce(&mut Producer) -> Result<(), kafka::Error>,
    ) -> Result<(), WriteError> {
        let sent = self.producer(purpose).and_then(send);
        if sent.is_err() && self.transactions.is_none() {
            self.producers[purpose as usize].take_if(|producer| producer.is_spent()).into_iter().for_each(discard);
        }
        sent.map_err(write_error)
    }

    /// Whether this is the first output for a topic that the producer itself may not have the broker create.
    pub fn is_first_for_topic(&mut self, write: &Write) -> bool {
        let emitted = self.transactions.as_mut().filter(|_| write.kind == WriteKind::Output).map(|it| &mut it.emitted);
        emitted.is_some_and(|emitted| !emitted.contains(&write.topic) && emitted.insert(write.topic.clone()))
    }

    pub fn send(&mut self, id: WriteId, write: &Write) -> Result<(), WriteError> {
        let purpose = match write.kind {
            WriteKind::DeadLetter | WriteKind::Hop => Purpose::DeadLetters,
            WriteKind::Output => Purpose::Outputs,
            WriteKind::Request => Purpose::Journals,
        };
        self.with(purpose, |producer| {
            producer.send((&write.topic, write.partition), &write.payload, write.headers(), id.0)
        })
    }

    /// Nothing after an entry that fails would count, so it stops there.
    pub fn append(&mut self, topic: &Arc<str>, partition: i32, appends: &[Append], engine: &mut Engine) {
        for append in appends {
            let (target, token) = ((topic, Some(partition)), append.id.0 as usize | APPEND);
            let send = |producer: &mut Producer| producer.send(target, &append.payload, append.headers(), token);
            if let Err(error) = self.with(Purpose::Journals, send) {
                return engine.handle_append_failed(append.id, error);
            }
        }
    }

    pub fn take_step(&mut self, step: TransactionStep) -> Result<(), kafka::Error> {
        let transactions = self.transactions.as_ref().expect("the guarantee is exactly-once");
        if let TransactionStep::Start { id, batch_bytes } = &step {
            tracing::info!(transactional_id = %id, "starting a transactional producer");
            let batch_bytes = self.batch_bytes.min(*batch_bytes as u64).max(1);
            discard(self.producers[0].replace(transactions.producer(
                &self.config,
                (id, batch_bytes),
                self.wake.clone(),
            )?));
        }
        transactions.take(self.producers[0].as_ref().expect("the first step starts a producer"), step);
        Ok(())
    }

    pub fn report(&mut self, engine: &mut Engine) {
        for producer in self.producers.iter_mut().flatten() {
            producer.poll(|token, result| match (token & APPEND, result.map_err(write_error)) {
                (0, result) => engine.handle_write_ended(WriteId(token), result),
                (_, Err(error)) => engine.handle_append_failed(AppendId((token ^ APPEND) as u64), error),
                (_, Ok(())) => engine.handle_append_stored(AppendId((token ^ APPEND) as u64)),
            });
        }
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        discard((std::mem::take(&mut self.producers), self.transactions.take()));
    }
}
