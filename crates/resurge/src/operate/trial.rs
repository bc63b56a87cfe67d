//! Calling a handler with exported records, with no Kafka.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;
use resurge_core::letters::Letter;
use resurge_core::plan::Plan;
use resurge_core::record::Delivery;
use resurge_core::verdict::Outcome;

use crate::handler::{BatchResult, CallResult, Kind};
use crate::runtime::worker::panicked;
use crate::{Consumer, Error, Failure, Handler, Output, Policy, Verdict};

/// A consumer's handlers and rules, to try records on. Its calls are real, and nothing is written to Kafka.
pub struct Trial {
    plan: Arc<Plan>,
    handlers: Vec<Handler>,
    policy: Policy,
}

/// How a call went.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tried {
    /// What the handler got.
    pub delivery: Delivery,
    /// The verdict, after the rules.
    pub verdict: Verdict,
    /// The failure, with secrets masked.
    pub failure: Option<Failure>,
    /// What the handler would have emitted.
    pub outputs: Vec<Output>,
}

impl Trial {
    /// Checks a consumer's settings, and takes its handlers.
    pub fn new(consumer: Consumer) -> Result<Self, Error> {
        let setup = consumer.into_setup()?;
        Ok(Self { plan: setup.plan, handlers: setup.handlers, policy: setup.policy })
    }

    /// Calls the handler of a letter's topic once. With only one topic, that one's handler takes any letter.
    pub async fn call(&self, letter: &Letter<'_>) -> Result<Tried, Error> {
        let named = letter.account.topic.as_deref().and_then(|name| self.plan.topic_index(name));
        let topic = named.or((self.plan.topics.len() == 1).then_some(0)).ok_or_else(|| {
            Error::Refused(format!("a record's `topic` must be one of {}", self.plan.settings.topics.join(", ")))
        })?;
        let (plan, handler) = (&self.plan.topics[topic], &self.handlers[topic]);
        let delivery = letter.delivery(&plan.name, &self.plan.settings.group);
        let call = async { call(handler, delivery.clone()).await.map_err(|raised| self.policy.classify(&raised)) };
        let outcome = match tokio::time::timeout(plan.timeout, AssertUnwindSafe(call).catch_unwind()).await {
            Ok(Ok(result)) => result.map_or_else(Outcome::from, Outcome::Handled),
            Ok(Err(panic)) => panicked(panic).into(),
            Err(_) => Failure::timeout(plan.timeout).into(),
        };
        Ok(match outcome.checked() {
            Outcome::Failed(mut failure) => {
                failure.clean(&self.plan.secrets);
                Tried {
                    delivery,
                    verdict: plan.policy.classify(&failure).0,
                    failure: Some(*failure),
                    outputs: Vec::new(),
                }
            }
            Outcome::Handled(outputs) => Tried { delivery, verdict: Verdict::Ok, failure: None, outputs },
            Outcome::Each(_) | Outcome::Cancelled => unreachable!("one record has one result"),
        })
    }
}

async fn call(handler: &Handler, delivery: Delivery) -> CallResult {
    match &handler.kind {
        Kind::Single(call) => call(delivery)?.await,
        Kind::Batch(call) => {
            let BatchResult { mut undecoded, answers } = call(delivery, Vec::new()).await;
            undecoded.pop().map_or(Ok(()), |(_, raised)| Err(raised))?;
            answers?.and_then(|mut each| each.pop()).unwrap_or(Ok(Vec::new()))
        }
    }
}
