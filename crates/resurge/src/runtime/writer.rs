//! Sends the engine's writes and appends, with a producer for each purpose that is made when first needed.

use std::sync::Arc;

use resurge_core::engine::{Append, AppendId, Engine, Write, WriteError, WriteErrorKind, WriteId, WriteKind};
use resurge_kafka::{self as kafka, ErrorKind, Producer, Purpose, Wake};

use super::discard;

pub(super) struct Writer {
    config: kafka::Config,
    batch_bytes: u64,
    wake: Wake,
    /// By [`Purpose`].
    producers: [Option<Producer>; 3],
}

fn write_error(error: kafka::Error) -> WriteError {
    let kind = match error.kind {
        ErrorKind::UnknownTopic => WriteErrorKind::Missing,
        ErrorKind::TooLarge => WriteErrorKind::TooLarge,
        _ => WriteErrorKind::Other,
    };
    WriteError { kind, text: error.text }
}

impl Writer {
    pub fn new(config: kafka::Config, batch_bytes: u64, first: Purpose, wake: Wake) -> Result<Self, kafka::Error> {
        let mut writer = Self { config, batch_bytes, wake, producers: [None, None, None] };
        // Made now, so that properties which no producer accepts are found at start-up.
        writer.producer(first)?;
        Ok(writer)
    }

    fn producer(&mut self, purpose: Purpose) -> Result<&mut Producer, kafka::Error> {
        match &mut self.producers[purpose as usize] {
            Some(producer) => Ok(producer),
            slot => {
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
        if sent.is_err() {
            self.producers[purpose as usize].take_if(|producer| producer.is_spent()).into_iter().for_each(discard);
        }
        sent.map_err(write_error)
    }

    pub fn send(&mut self, id: WriteId, write: &Write) -> Result<(), WriteError> {
        let purpose = if write.kind == WriteKind::DeadLetter { Purpose::DeadLetters } else { Purpose::Outputs };
        self.with(purpose, |producer| producer.send((&write.topic, None), &write.payload, write.headers(), id.0))
    }

    /// Nothing after an entry that fails would count, so it stops there.
    pub fn append(&mut self, topic: &Arc<str>, partition: i32, appends: &[Append], engine: &mut Engine) {
        for append in appends {
            let (target, token) = ((topic, Some(partition)), append.id.0 as usize);
            let send = |producer: &mut Producer| producer.send(target, &append.payload, append.headers(), token);
            if let Err(error) = self.with(Purpose::Journals, send) {
                return engine.handle_append_failed(append.id, error);
            }
        }
    }

    pub fn report(&mut self, engine: &mut Engine) {
        let [dead_letters, outputs, journals] = &mut self.producers;
        for producer in dead_letters.iter_mut().chain(outputs) {
            producer.poll(|token, result| engine.handle_write_ended(WriteId(token), result.map_err(write_error)));
        }
        if let Some(producer) = journals {
            producer.poll(|token, result| {
                result
                    .err()
                    .into_iter()
                    .for_each(|error| engine.handle_append_failed(AppendId(token as u64), write_error(error)))
            });
        }
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        discard(std::mem::take(&mut self.producers));
    }
}
