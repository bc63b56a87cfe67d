//! Reads the retry topics for the engine, with a client for each kind of reading that is made when first needed.

use std::sync::Arc;

use resurge_core::engine::{Engine, PartitionId, Reading};
use resurge_core::plan::Plan;
use resurge_kafka::{self as kafka, Fetch, Reader, Wake};

pub(super) struct Journals {
    config: kafka::Config,
    /// By source topic; empty for one that has none.
    topics: Vec<Arc<str>>,
    wake: Wake,
    /// By [`Reading`].
    readers: [Option<Reader>; 2],
}

impl Journals {
    pub fn new(config: kafka::Config, plan: &Plan, wake: Wake) -> Result<Self, kafka::Error> {
        let topics =
            plan.topics.iter().map(|topic| topic.journal.as_ref().map(|it| it.topic.clone()).unwrap_or_default());
        let mut journals = Self { config, topics: topics.collect(), wake, readers: [None, None] };
        if plan.topics.iter().any(|topic| topic.journal.is_some()) {
            // Made now, so that properties which it doesn't accept are found at start-up.
            journals.reader(Reading::Tail)?;
        }
        Ok(journals)
    }

    pub fn topic(&self, id: PartitionId) -> &Arc<str> {
        &self.topics[id.topic]
    }

    fn reader(&mut self, reading: Reading) -> Result<&mut Reader, kafka::Error> {
        match &mut self.readers[reading as usize] {
            Some(reader) => Ok(reader),
            slot => Ok(slot.insert(Reader::new(&self.config.reader(reading), &self.topics, self.wake.clone())?)),
        }
    }

    pub fn read(&mut self, reading: Reading, id: PartitionId, from: Option<i64>, engine: &mut Engine) {
        if let Err(error) = self.reader(reading).and_then(|reader| reader.read(id, from)) {
            engine.handle_journal_read_failed(reading, id, error.text);
        }
    }

    pub fn stop(&mut self, reading: Reading, id: PartitionId) {
        self.readers[reading as usize].iter_mut().for_each(|reader| reader.stop(id));
    }

    /// Reports one batch of each reader, and returns whether there was any.
    pub fn report(&mut self, engine: &mut Engine) -> bool {
        let mut has_read = false;
        for (reading, reader) in [Reading::Tail, Reading::Sweep].into_iter().zip(&mut self.readers) {
            let Some(reader) = reader else { continue };
            has_read |= reader.poll(|id, log_start, fetch| match fetch {
                Fetch::Records(records) => engine.handle_journal_read(reading, id, log_start, records),
                Fetch::End(end) => engine.handle_journal_end_reached(reading, id, log_start, end),
                Fetch::Failed(error) => engine.handle_journal_read_failed(reading, id, error.text),
            });
        }
        has_read
    }
}

impl Drop for Journals {
    fn drop(&mut self) {
        super::discard(std::mem::take(&mut self.readers));
    }
}
