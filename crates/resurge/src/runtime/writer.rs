//! Sends the engine's writes, with a producer for each kind that is made when first needed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use resurge_core::engine::{Engine, Write, WriteError, WriteId, WriteKind};
use resurge_core::topics::Needed;
use resurge_kafka::{self as kafka, Admin, ErrorKind, Producer, Wake};

use super::startup;

pub(super) struct Writer {
    config: kafka::Config,
    batch_bytes: u64,
    wake: Wake,
    /// By [`WriteKind`].
    producers: [Option<Producer>; 2],
    dead_letter_topics: Arc<[Needed]>,
    is_creating: Arc<AtomicBool>,
}

fn write_error(error: kafka::Error) -> WriteError {
    WriteError { topic_is_missing: error.kind == ErrorKind::UnknownTopic, text: error.text }
}

impl Writer {
    pub fn new(
        config: kafka::Config,
        batch_bytes: u64,
        dead_letter_topics: Vec<Needed>,
        wake: Wake,
    ) -> Result<Self, kafka::Error> {
        let dead_letter_topics = dead_letter_topics.into();
        let mut writer = Self {
            config,
            batch_bytes,
            wake,
            producers: [None, None],
            dead_letter_topics,
            is_creating: Arc::default(),
        };
        // Made now, so that properties which no producer accepts are found at start-up.
        writer.producer(WriteKind::DeadLetter)?;
        Ok(writer)
    }

    fn producer(&mut self, kind: WriteKind) -> Result<&mut Producer, kafka::Error> {
        let slot = &mut self.producers[kind as usize];
        match slot {
            Some(producer) => Ok(producer),
            None => Ok(slot.insert(Producer::new(&self.config.producer(kind, self.batch_bytes), self.wake.clone())?)),
        }
    }

    pub fn send(&mut self, id: WriteId, write: &Write) -> Result<(), WriteError> {
        let sent = self
            .producer(write.kind)
            .and_then(|producer| producer.send(&write.topic, &write.payload, write.headers(), id.0));
        if sent.is_err() {
            self.producers[write.kind as usize].take_if(|producer| producer.is_spent()).into_iter().for_each(discard);
        }
        sent.map_err(write_error)
    }

    pub fn report(&mut self, engine: &mut Engine) {
        for producer in self.producers.iter_mut().flatten() {
            producer.poll(|token, result| engine.handle_write_ended(WriteId(token), result.map_err(write_error)));
        }
    }

    pub fn create_topics(&self) {
        if self.is_creating.swap(true, Ordering::AcqRel) {
            return;
        }
        let (config, topics, is_creating) =
            (self.config.clone(), self.dead_letter_topics.clone(), self.is_creating.clone());
        thread::spawn(move || {
            let create_all =
                |admin| topics.iter().map(|topic| startup::create(&admin, topic)).fold(Ok(()), Result::and);
            if let Err(error) = Admin::new(&config).and_then(create_all) {
                tracing::warn!(%error, "can't create a missing dead-letter topic");
            }
            is_creating.store(false, Ordering::Release);
        });
    }
}

/// Destroying a producer waits for its threads.
fn discard(producer: Producer) {
    thread::spawn(move || drop(producer));
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.producers.iter_mut().filter_map(Option::take).for_each(discard);
    }
}
