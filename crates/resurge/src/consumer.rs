//! The builder that a program starts from.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use resurge_core::settings::Problem;
use tokio::sync::mpsc;

use crate::runtime::{self, Event, Hooks};
use crate::{
    Alert, BoxError, Config, DeadLettered, Decode, Emit, Error, GroupType, Guarantee, Handle, Handler, Ordering,
    Outage, Policy, Record, Recovered, Retry, Retrying, Secret, Settings, Start,
};

/// The size of a batch handler's batches, unless `handler.batch` is set.
const BATCH_DEFAULT: usize = 100;

/// A member of a consumer group or a share group, with a handler for each of its topics.
#[must_use = "a consumer does nothing until it is run"]
pub struct Consumer {
    config: Config,
    handlers: BTreeMap<String, Handler>,
    policy: Policy,
    hooks: Hooks,
    handle: Handle,
    events: mpsc::UnboundedReceiver<Event>,
    problem: Option<Problem>,
}

impl Consumer {
    /// A member of `group` with default settings. `brokers` is `host:port`, or several with commas.
    pub fn new(brokers: impl Into<String>, group: impl Into<String>) -> Self {
        let mut config = Config::default();
        (config.settings.brokers, config.settings.group) = (brokers.into(), group.into());
        Self::from_config(config)
    }

    /// A consumer with the settings of a TOML file. Each of the file's `topics` needs a handler.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, Error> {
        Ok(Self::from_config(Config::from_file(path)?))
    }

    /// A consumer with these settings.
    pub fn from_config(config: Config) -> Self {
        let (sender, events) = mpsc::unbounded_channel();
        let handle = Handle { events: sender, is_running: Arc::default() };
        Self {
            config,
            handlers: BTreeMap::new(),
            policy: Policy::default(),
            hooks: Hooks::default(),
            handle,
            events,
            problem: None,
        }
    }

    /// Reads `topic`, and calls the async function `handle` for each record.
    pub fn topic<T, F, O, E>(
        self,
        topic: impl Into<String>,
        handle: impl Fn(Record<T>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        T: Decode,
        F: Future<Output = Result<O, E>> + Send + 'static,
        O: Emit,
        E: Into<BoxError> + 'static,
    {
        self.topic_handler(topic, Handler::new(handle))
    }

    /// Reads `topic` with a handler of any kind, such as [`Handler::batch`], [`Handler::blocking`] or [`Handler::decoding`].
    pub fn topic_handler(mut self, topic: impl Into<String>, handler: Handler) -> Self {
        let topic = topic.into();
        if !self.config.settings.topics.contains(&topic) {
            self.config.settings.topics.push(topic.clone());
        }
        if self.handlers.insert(topic.clone(), handler).is_some() {
            self.problem =
                Some(Problem::new(&[], "topics", format!("{topic} has two handlers"), "give each topic one"));
        }
        self
    }

    /// Classifies errors by their type.
    pub fn policy(self, policy: Policy) -> Self {
        Self { policy, ..self }
    }

    /// Changes any setting.
    pub fn settings(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(&mut self.config.settings);
        self
    }

    /// Sets `[retry]`, as in `Retry::default().attempts(5)`.
    pub fn retry(self, retry: Retry) -> Self {
        self.settings(|settings| settings.retry = retry)
    }

    /// Sets the most calls at a time. Default: 64.
    pub fn concurrency(self, concurrency: usize) -> Self {
        self.settings(|settings| settings.concurrency = concurrency)
    }

    /// Sets which records are handled one after another. Default: those with the same key.
    pub fn ordering(self, ordering: Ordering) -> Self {
        self.settings(|settings| settings.ordering = ordering)
    }

    /// Sets the delivery guarantee. Default: at least once.
    pub fn guarantee(self, guarantee: Guarantee) -> Self {
        self.settings(|settings| settings.guarantee = guarantee)
    }

    /// Sets the kind of group. A share group needs [`Ordering::None`]. Default: a consumer group.
    pub fn group_type(self, group_type: GroupType) -> Self {
        self.settings(|settings| settings.group_type = group_type)
    }

    /// Sets where a new group begins. Default: at the earliest record.
    pub fn start(self, start: Start) -> Self {
        self.settings(|settings| settings.start = start)
    }

    /// Sets how long a call may take. Default: 30 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.settings(|settings| settings.handler.timeout = Some(timeout))
    }

    /// Sets a librdkafka property, such as `security.protocol`.
    pub fn kafka(self, name: impl Into<String>, value: impl Into<Secret>) -> Self {
        self.settings(|settings| drop(settings.kafka.insert(name.into(), value.into())))
    }

    /// Calls `hook` whenever a record is to be called again. Hooks hold up the consumer, so they must be quick.
    pub fn on_retry(mut self, hook: impl Fn(&Retrying) + Send + Sync + 'static) -> Self {
        self.hooks.retry.push(Box::new(hook));
        self
    }

    /// Calls `hook` whenever a dead letter has been confirmed.
    pub fn on_dead_letter(mut self, hook: impl Fn(&DeadLettered) + Send + Sync + 'static) -> Self {
        self.hooks.dead_letter.push(Box::new(hook));
        self
    }

    /// Calls `hook` whenever a record succeeds after failing.
    pub fn on_recovery(mut self, hook: impl Fn(&Recovered) + Send + Sync + 'static) -> Self {
        self.hooks.recovery.push(Box::new(hook));
        self
    }

    /// Calls `hook` whenever an outage begins or ends.
    pub fn on_outage(mut self, hook: impl Fn(&Outage) + Send + Sync + 'static) -> Self {
        self.hooks.outage.push(Box::new(hook));
        self
    }

    /// Calls `hook` with each alert. They are grouped, so that a storm is a few calls.
    pub fn on_alert(mut self, hook: impl Fn(&Alert) + Send + Sync + 'static) -> Self {
        self.hooks.alert.push(Box::new(hook));
        self
    }

    /// Takes no new records, and makes `run` return once none waits.
    pub fn drain(self) -> Self {
        self.settings(|settings| settings.drain = true)
    }

    /// A handle with which to watch this consumer and stop it.
    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// Consumes until SIGTERM, Ctrl-C or [`Handle::stop`], then stops in order. A second Ctrl-C cancels the calls.
    pub async fn run(self) -> Result<(), Error> {
        let signals = runtime::stop_on_signals(self.handle());
        self.run_until(signals).await
    }

    /// Consumes until `stop` resolves or [`Handle::stop`] is called, then stops in order. It installs no signal handler.
    ///
    /// If this future is dropped, the consumer stops in order in the background.
    pub async fn run_until(self, stop: impl Future<Output = ()>) -> Result<(), Error> {
        runtime::run(self.into_setup()?, stop).await
    }

    pub(crate) fn into_setup(self) -> Result<runtime::Setup, Error> {
        let Self { mut config, handlers, policy, hooks, handle, events, problem } = self;
        if let Some(problem) = problem {
            return Err(config.explain(&problem).into());
        }
        // Added last, so that the file's rules keep their numbers in errors. The plan tries these first.
        config.settings.rule.extend(policy.rules.iter().cloned());
        let mut plan = config.plan()?;
        let handler = |(index, topic): (usize, &String)| {
            let (message, help) =
                (format!("{topic} has no handler"), format!("add .topic({topic:?}, handler), or remove it"));
            handlers
                .get(topic)
                .cloned()
                .ok_or_else(|| config.explain(&Problem::new(&["topics"], &index.to_string(), message, help)))
        };
        let handlers = config.settings.topics.iter().enumerate().map(handler).collect::<Result<Vec<Handler>, _>>()?;
        for (topic, handler) in plan.topics.iter_mut().zip(&handlers) {
            topic.batch = if handler.takes_batches() {
                topic.handler.batch.map_or(BATCH_DEFAULT, |size| size as usize)
            } else {
                1
            };
        }
        Ok(runtime::Setup { config, plan: Arc::new(plan), handlers, policy, hooks, handle, events })
    }
}
