//! Runs that someone has written down, played for people to watch. `docs/simulator.md` describes their files.

mod engine_run;
mod film;
mod format;
mod limits;
mod models;
mod script;
mod take;

use std::sync::Arc;
use std::time::Duration;

use resurge_core::plan::Plan;
use resurge_core::settings::{Groups, Problem, Settings};

pub use film::*;
pub use format::*;
use script::Script;
use take::Take;

macro_rules! built_in {
    ($($name:literal,)*) => {
        /// The scenarios that come with resurge, each as its name and its file.
        pub const BUILT_IN: &[(&str, &str)] = &[$(($name, include_str!(concat!("../../scenarios/", $name, ".toml"))),)*];
    };
}

built_in! {
    "share-poison-pill",
    "share-poison-pill-protected",
    "blip",
    "jitter",
    "blocking-backoff",
    "poison-for-ever",
    "retry-topics-reorder",
    "outage",
    "crash-loop",
    "fenced-producer",
    "expired-transactional-id",
    "commit-timeout",
    "precondition",
    "redrive",
}

impl Scenario {
    /// Completes a consumer's settings with what the scenario says of its cluster.
    pub fn complete(&self, settings: &mut Settings) {
        "the simulator".clone_into(&mut settings.brokers);
        if settings.group.is_empty() {
            "billing".clone_into(&mut settings.group);
        }
        settings.topics.truncate(1);
        settings.topics.extend(settings.topics.is_empty().then(|| self.cluster.topic.clone()));
        let poll_interval = self.cluster.max_poll_interval.as_millis().to_string();
        settings.kafka.insert("max.poll.interval.ms".to_owned(), poll_interval.into());
        // The model has one group, and no topic that Spring has left.
        let topic = settings.topics[0].clone();
        settings.topic.retain(|name, _| *name == topic);
        let mut tables =
            Vec::from_iter(settings.topic.values_mut().map(|own| &mut own.retry).chain([&mut settings.retry]));
        let is_tiered = tables.iter().find_map(|retry| retry.layout) == Some(resurge_core::settings::Layout::Spring);
        for retry in &mut tables {
            retry.drain.clear();
            retry.spring.groups = Some(Groups::Shared);
            if !is_tiered {
                retry.spring = Default::default();
            }
        }
    }

    /// Plays it. `plans` has those of the consumers that are no models, in their order.
    pub fn play(&self, plans: impl IntoIterator<Item = Plan>) -> Result<Film, Problem> {
        self.check()?;
        let (mut plans, mut takes) = (plans.into_iter(), Vec::new());
        for consumer in &self.consumer {
            let plan = consumer.model.is_none().then(|| Arc::new(plans.next().expect("each has a plan")));
            takes.push(plan.map(|plan| engine_run::play(self, &plan)).transpose()?);
        }
        // A policy may take longer than the scenario's author has allowed for.
        let length = takes.iter().flatten().map(Take::end).fold(self.length, Duration::max);
        let runs = self.consumer.iter().zip(takes).map(|(consumer, take)| {
            let take = take.map_or_else(|| models::play(self, consumer, length), Ok)?;
            Ok(take.develop(self, consumer, length))
        });
        Ok(Film::new(self, length, runs.collect::<Result<_, Problem>>()?))
    }
}
