//! Creates, grows and trims topics on a thread of its own, since each of those blocks.

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use resurge_core::plan::Plan;
use resurge_core::topics::{self, TopicFacts};
use resurge_kafka::{self as kafka, Admin, ErrorKind, Lookup};

use super::startup;

/// A trim that is denied will be denied again, so it is reported no more often than this.
const WARNING_INTERVAL: Duration = Duration::from_secs(600);

enum Chore {
    CreateTopics,
    Mention(Arc<str>),
    Trim(Arc<str>, i32, i64),
}

pub(super) struct Keeper(mpsc::Sender<Chore>);

impl Keeper {
    pub fn spawn(config: kafka::Config, plan: Arc<Plan>, lookup: Lookup, mut sources: Vec<TopicFacts>) -> Self {
        let (sender, chores) = mpsc::channel();
        thread::spawn(move || {
            let (mut warn_at, mut emitted) = (Instant::now(), Vec::new());
            while let Ok(first) = chores.recv() {
                let (mut must_create, mut trims, mentioned) = (false, BTreeMap::new(), emitted.len());
                for chore in [first].into_iter().chain(chores.try_iter()) {
                    match chore {
                        Chore::CreateTopics => must_create = true,
                        Chore::Mention(topic) => emitted.push(topic),
                        Chore::Trim(topic, partition, before) => drop(trims.insert((topic, partition), before)),
                    }
                }
                let topics = &emitted[if must_create { 0 } else { mentioned }..];
                if !topics.is_empty() {
                    // If it fails, the write does too, and says why.
                    Admin::mention(&config, topics.iter().map(|topic| &**topic)).ok();
                }
                if must_create && let Err(error) = create_topics(&config, &plan, &lookup, &mut sources) {
                    tracing::warn!(%error, "can't create a missing topic or partition; `resurge topics` lists them");
                }
                let offsets = trims.iter().map(|((topic, partition), before)| (&**topic, *partition, *before));
                if !trims.is_empty()
                    && let Err(error) = Admin::new(&config).and_then(|admin| admin.trim(offsets))
                    && error.kind != ErrorKind::Unsupported
                    && Instant::now() >= warn_at
                {
                    warn_at = Instant::now() + WARNING_INTERVAL;
                    let remedy = if error.kind == ErrorKind::Denied { "; grant this user Delete on it" } else { "" };
                    tracing::warn!(%error, "can't trim a retry topic, so it grows and restores take longer{remedy}");
                }
            }
        });
        Self(sender)
    }

    pub fn create_topics(&self) {
        self.0.send(Chore::CreateTopics).ok();
    }

    /// Lets the brokers create a topic that a handler emits to, now and whenever topics are missing.
    pub fn mention(&self, topic: Arc<str>) {
        self.0.send(Chore::Mention(topic)).ok();
    }

    pub fn trim(&self, topic: Arc<str>, partition: i32, before: i64) {
        self.0.send(Chore::Trim(topic, partition, before)).ok();
    }
}

fn create_topics(
    config: &kafka::Config,
    plan: &Plan,
    lookup: &Lookup,
    sources: &mut [TopicFacts],
) -> Result<(), kafka::Error> {
    for (topic, known) in plan.topics.iter().zip(sources.iter_mut()) {
        known.partitions = lookup.describe(&topic.name).map_or(known.partitions, |facts| facts.partitions);
    }
    let admin = Admin::new(config)?;
    let provide = |needed: &topics::Needed| match lookup.describe(&needed.name) {
        Ok(facts) if needed.outgrows(&facts) => startup::grow(&admin, needed),
        Ok(_) => Ok(()),
        Err(_) => startup::create(&admin, needed),
    };
    topics::needed(plan, sources).iter().map(provide).fold(Ok(()), Result::and)
}
