//! Under exactly-once, one producer writes everything, and a thread takes its transactions' steps, since each blocks.

use std::collections::BTreeSet;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use resurge_core::engine::TransactionStep;
use resurge_core::plan::{Plan, TransactionPlan};
use resurge_kafka::{self as kafka, Lookup, Producer, Purpose, Transactor};
use tokio::sync::mpsc::UnboundedSender;

use super::Event;

pub(super) struct Transactions {
    plan: Arc<Plan>,
    timeout: Duration,
    members: Arc<[Lookup]>,
    steps: mpsc::Sender<(Transactor, TransactionStep)>,
    /// The topics that handlers have emitted to.
    pub emitted: BTreeSet<Arc<str>>,
}

impl Transactions {
    /// Each step's result comes as [`Event::StepEnded`].
    pub fn spawn(plan: &Arc<Plan>, members: Arc<[Lookup]>, events: UnboundedSender<Event>) -> Option<Self> {
        let &TransactionPlan { timeout, .. } = plan.transactions.as_ref()?;
        let (steps, queue) = mpsc::channel::<(Transactor, _)>();
        std::thread::spawn(move || {
            queue.iter().for_each(|(transactor, step)| drop(events.send(Event::StepEnded(transactor.take(&step)))))
        });
        Some(Self { plan: plan.clone(), timeout, members, steps, emitted: BTreeSet::new() })
    }

    pub fn producer(
        &self,
        config: &kafka::Config,
        (id, batch_bytes): (&str, u64),
        wake: kafka::Wake,
    ) -> Result<Producer, kafka::Error> {
        let mut producer = Producer::new(&config.transactional_producer(id, self.timeout, batch_bytes), wake)?;
        for topic in &self.plan.topics {
            topic.journal.iter().try_for_each(|journal| producer.prepare(&journal.topic, Purpose::Journals))?;
            topic.policy.ladders().try_for_each(|it| producer.prepare(&it.dead_letter_topic, Purpose::DeadLetters))?;
        }
        self.plan.tiers.iter().try_for_each(|tier| producer.prepare(&tier.name, Purpose::DeadLetters))?;
        Ok(producer)
    }

    pub fn take(&self, producer: &Producer, step: TransactionStep) {
        self.steps.send((producer.transactor(self.members.clone(), self.timeout / 2), step)).ok();
    }
}
