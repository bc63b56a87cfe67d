//! An operator's connection to the brokers.

use std::ops::{ControlFlow, Range};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use resurge_core::record::Fetched;
use resurge_core::secrets::Secrets;
use resurge_core::time::Time;
use resurge_core::topics::{Needed, TopicFacts};
use resurge_kafka::{self as kafka, Admin, ErrorKind, Lookup, Moment, Reader};

use super::{Progress, Scan};
use crate::runtime::{discard, startup};
use crate::{Config, Error};

const CONNECT_LIMIT: Duration = Duration::from_secs(5);

/// Progress is told after this many records.
const RECORDS_PER_STEP: u64 = 4096;

type Watcher = Box<dyn Fn(Progress<'_>) + Send + Sync>;

pub(super) struct Cluster {
    pub kafka: kafka::Config,
    pub secrets: Secrets,
    may_create: bool,
    clients: Option<(Lookup, Admin)>,
    pub watcher: OnceLock<Watcher>,
}

/// A topic as it stood when it was asked about.
#[derive(Clone)]
pub(super) struct Log {
    pub name: Arc<str>,
    pub facts: TopicFacts,
    /// By partition.
    pub bounds: Vec<Range<i64>>,
}

impl Log {
    pub fn stretches(&self) -> impl Iterator<Item = (i32, Range<i64>)> + use<> {
        (0..).zip(self.bounds.clone())
    }
}

pub(super) fn unreadable(topic: &str, error: &kafka::Error) -> Error {
    match error.kind {
        ErrorKind::Denied => startup::unusable(topic, "Read", error),
        _ => Error::Kafka(format!("the topic {topic} can't be read: {error}")),
    }
}

pub(super) fn unwritable(topic: &str, error: &kafka::Error) -> Error {
    match error.kind {
        ErrorKind::Denied => startup::unusable(topic, "Write", error),
        ErrorKind::TooLarge => {
            Error::Topic(format!("the topic {topic} refuses a record: {error}; raise its max.message.bytes"))
        }
        _ => Error::Kafka(format!("the topic {topic} can't be written: {error}")),
    }
}

impl Cluster {
    /// Waits until a broker answers about `topic`.
    pub fn connect(config: &Config, topic: &str) -> Result<Self, Error> {
        let refused = |error| config.explain_properties(error);
        let kafka = kafka::Config::new(&config.settings).map_err(refused)?;
        let lookup = Reader::new(&kafka.scanner(Duration::ZERO), &[topic], Arc::new(|| ())).map_err(refused)?.lookup();
        let clients = Some((lookup, Admin::new(&kafka).map_err(refused)?));
        let cluster = Self {
            secrets: Secrets::of(&config.settings),
            kafka,
            may_create: config.settings.create_topics,
            clients,
            watcher: OnceLock::new(),
        };
        cluster
            .lookup()
            .connect(topic, CONNECT_LIMIT)
            .map_err(|error| startup::unreachable(&config.settings.brokers, &error))?;
        Ok(cluster)
    }

    pub fn lookup(&self) -> &Lookup {
        &self.clients.as_ref().expect("they are there until the drop").0
    }

    pub fn admin(&self) -> &Admin {
        &self.clients.as_ref().expect("they are there until the drop").1
    }

    pub fn tell(&self, doing: &str, done: u64, total: u64) {
        self.watcher.get().into_iter().for_each(|watcher| watcher(Progress { doing, done, total }));
    }

    /// `None` if the topic doesn't exist.
    pub fn log(&self, name: &Arc<str>) -> Result<Option<Log>, Error> {
        match self.lookup().describe(name) {
            Err(error) if error.kind == ErrorKind::UnknownTopic => Ok(None),
            found => self.log_of(name, found.map_err(|error| unreadable(name, &error))?).map(Some),
        }
    }

    pub fn log_of(&self, name: &Arc<str>, facts: TopicFacts) -> Result<Log, Error> {
        let [starts, ends] = [Moment::Start, Moment::End].map(|moment| self.offsets(name, facts.partitions, moment));
        let bounds = starts?.into_iter().zip(ends?).map(|(start, end)| start.unwrap_or(0)..end.unwrap_or(0)).collect();
        Ok(Log { name: name.clone(), facts, bounds })
    }

    pub fn offsets(&self, name: &str, partitions: usize, moment: Moment) -> Result<Vec<Option<i64>>, Error> {
        self.lookup().offsets(name, partitions, moment).map_err(|error| unreadable(name, &error))
    }

    /// Leaves out the records before the first of each partition with a timestamp of `since` or later.
    pub fn narrow(&self, log: &mut Log, since: Option<Time>) -> Result<(), Error> {
        let Some(since) = since else { return Ok(()) };
        let firsts = self.offsets(&log.name, log.bounds.len(), Moment::Since(since.millis() as i64))?;
        log.bounds
            .iter_mut()
            .zip(firsts)
            .for_each(|(bounds, first)| bounds.start = first.unwrap_or(bounds.end).max(bounds.start));
        Ok(())
    }

    /// Creates a topic if it is missing and the configuration allows that.
    pub fn provide(&self, needed: &Needed) -> Result<Log, Error> {
        let facts = startup::provide(self.lookup(), self.admin(), needed, self.may_create)?;
        startup::accept(needed, &facts)?;
        self.log_of(&needed.name, facts)
    }

    /// Calls `each` with these records and their partitions, until it breaks off.
    pub fn read<E: From<Error>>(
        &self,
        topic: &str,
        stretches: impl IntoIterator<Item = (i32, Range<i64>)>,
        mut each: impl FnMut(i32, &Fetched) -> Result<ControlFlow<()>, E>,
    ) -> Result<ControlFlow<()>, E> {
        let failed = |error| unreadable(topic, &error);
        let mut scan = Scan::new(&self.kafka, topic, stretches).map_err(failed)?;
        let (doing, total, mut count) = (format!("reading {topic}"), scan.left(), 0_u64);
        while let Some((partition, record)) = scan.next_to_end().map_err(failed)? {
            if each(partition, &record)?.is_break() {
                return Ok(ControlFlow::Break(()));
            }
            count += 1;
            if count.is_multiple_of(RECORDS_PER_STEP) {
                self.tell(&doing, total - scan.left(), total);
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    /// As [`Cluster::read`], to the end.
    pub fn read_all(
        &self,
        topic: &str,
        stretches: impl IntoIterator<Item = (i32, Range<i64>)>,
        mut each: impl FnMut(i32, &Fetched),
    ) -> Result<(), Error> {
        let each = |partition, record: &Fetched| {
            each(partition, record);
            Ok(ControlFlow::Continue(()))
        };
        self.read(topic, stretches, each).map(drop)
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        discard(self.clients.take());
    }
}
