//! The task that owns the engine: it reports what happened and carries out what is decided.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::task::{Context, Poll};

use resurge_core::engine::{Action, CallId, Engine, PartitionId, Status, StopCause};
use resurge_core::plan::Plan;
use resurge_core::time::{Human, Time};
use resurge_core::verdict::Outcome;
use resurge_kafka::{GroupEvent, Purpose, Rebalance, RebalanceKind};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::oneshot;
use tokio::time::{Instant, Sleep};

use super::assignment::Surveyor;
use super::groups::Groups;
use super::journals::Journals;
use super::keeper::Keeper;
use super::pollers::{self, Pollers};
use super::startup::Started;
use super::transactions::Transactions;
use super::workers::Workers;
use super::writer::Writer;
use super::{Bell, Event, Hooks, Setup};
use crate::Error;

/// The most batches taken in one turn, after which other tasks get theirs.
const BATCHES_PER_TURN: usize = 4;

pub(super) struct Driver {
    plan: Arc<Plan>,
    engine: Engine,
    clock: Clock,
    bell: Arc<Bell>,
    events: UnboundedReceiver<Event>,
    groups: Groups,
    /// There are none in a consumer group.
    pollers: Pollers,
    may_have_records: bool,
    journals: Journals,
    may_have_entries: bool,
    keeper: Keeper,
    /// Each with its group. The first is with the engine, or being surveyed.
    rebalances: VecDeque<(usize, Rebalance)>,
    surveyor: Surveyor,
    workers: Workers,
    ended: Vec<(CallId, Outcome)>,
    writer: Writer,
    hooks: Hooks,
    askers: Vec<oneshot::Sender<Status>>,
    /// Closed once the last report has been sent.
    reporter: Receiver<()>,
}

/// The wall clock as it stood at the start, moved on by the monotonic one.
struct Clock {
    start: (Instant, Time),
    sleep: Pin<Box<Sleep>>,
    sleep_until: Time,
}

impl Clock {
    fn new() -> Self {
        let start = (Instant::now(), crate::operate::now());
        Self { start, sleep: Box::pin(tokio::time::sleep_until(start.0)), sleep_until: start.1 }
    }

    fn now(&self) -> Time {
        self.start.1 + self.start.0.elapsed()
    }

    fn poll_until(&mut self, deadline: Time, context: &mut Context<'_>) -> Poll<()> {
        if std::mem::replace(&mut self.sleep_until, deadline) != deadline {
            self.sleep.as_mut().reset(self.start.0 + deadline.since(self.start.1));
        }
        self.sleep.as_mut().poll(context)
    }
}

impl Driver {
    pub fn new(setup: Setup, started: Started, bell: Arc<Bell>) -> Result<Self, Error> {
        let Setup { config, plan, handlers, policy, hooks, handle, events } = setup;
        let Started { kafka, mut groups, sources, owned, found, share, batch_bytes, mut control } = started;
        let refused = |error| config.explain_properties(error);
        let first = if plan.topics[0].journal.is_some() { Purpose::Journals } else { Purpose::DeadLetters };
        let transactions = Transactions::spawn(&plan, groups.lookups(), handle.events.clone());
        let mut writer = Writer::new(kafka.clone(), batch_bytes, bell.for_confirmations(), transactions);
        writer.check_properties(first).map_err(refused)?;
        let journals = Journals::new(kafka.clone(), &plan, bell.for_entries()).map_err(refused)?;
        let pollers =
            share.map_or(Ok(Pollers::default()), |_| Pollers::spawn(&kafka, &plan, &handle.events)).map_err(refused)?;
        let orders = std::mem::take(&mut control.orders);
        let reporter = control.spawn(kafka.clone(), plan.clone(), groups.member(0).lookup(), handle.events.clone());
        let keeper = Keeper::spawn(kafka, plan.clone(), groups.member(0).lookup(), sources.clone());
        let surveyor = Surveyor::new(groups.lookups(), plan.clone(), owned, handle.events.clone());
        groups.join(&handle.events)?;
        tracing::info!(group = %plan.settings.group, topics = %plan.settings.topics.join(","), "joining the group");
        let clock = Clock::new();
        let mut engine = Engine::new(plan.clone(), clock.now(), fastrand::u64(..));
        orders.iter().for_each(|order| engine.handle_order(order, false));
        sources.iter().enumerate().for_each(|(topic, it)| engine.handle_retention_described(topic, it.retention()));
        found.iter().for_each(|(name, facts)| engine.handle_topic_found(name, facts));
        if let Some(facts) = share {
            sources.iter().enumerate().for_each(|(topic, source)| engine.handle_source_described(topic, source.id));
            engine.handle_share_described(facts);
        }
        Ok(Self {
            engine,
            pollers,
            workers: Workers::spawn(&plan, handlers, policy, bell.clone()),
            may_have_records: false,
            may_have_entries: false,
            journals,
            keeper,
            rebalances: VecDeque::new(),
            ended: Vec::new(),
            askers: Vec::new(),
            plan,
            clock,
            bell,
            events,
            groups,
            surveyor,
            writer,
            hooks,
            reporter,
        })
    }

    /// Drops the rest, which cancels the calls and answers any rebalance that is under way.
    pub fn into_members(self) -> (Groups, Pollers, Receiver<()>) {
        (self.groups, self.pollers, self.reporter)
    }

    pub fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.bell.waker.register(context.waker());
        match self.take_turn(context)? {
            Some(StopCause::Requested) => return Poll::Ready(Ok(())),
            Some(StopCause::Failure(incident)) => return Poll::Ready(Err(Error::Stopped(incident))),
            Some(StopCause::Journal(message)) => return Poll::Ready(Err(Error::Topic(message))),
            Some(StopCause::Transactions(message)) => return Poll::Ready(Err(Error::Kafka(message))),
            Some(StopCause::Drained(owned, all)) => {
                if owned < all {
                    tracing::warn!(
                        "drained {owned} of {all} partitions; the others belong to other members of the group"
                    );
                } else {
                    tracing::info!("drained: no record waits");
                }
                return Poll::Ready(Ok(()));
            }
            None => {}
        }
        let is_due = self.clock.poll_until(self.engine.next_deadline(), context).is_ready();
        if is_due || self.may_have_entries || (self.may_have_records && self.engine.wants_records()) {
            context.waker().wake_by_ref();
        }
        Poll::Pending
    }

    fn take_turn(&mut self, context: &mut Context<'_>) -> Result<Option<StopCause>, Error> {
        // The time is read after the outcomes, so that no wait is counted from before its failure.
        self.workers.collect(&mut self.ended);
        self.engine.advance(self.clock.now());
        for (id, outcome) in self.ended.drain(..) {
            self.engine.handle_call_ended(id, outcome);
        }
        if self.bell.take_confirmations() {
            self.writer.report(&mut self.engine);
        }
        while let Poll::Ready(Some(event)) = self.events.poll_recv(context) {
            self.handle(event)?;
        }
        self.may_have_records |= self.bell.take_records();
        self.may_have_entries |= self.bell.take_entries();

        for batches in 0.. {
            // Pauses and seeks come before the next batch, which would otherwise have records from before them.
            if let Some(cause) = self.act()? {
                return Ok(Some(cause));
            }
            let takes_records = self.may_have_records && self.engine.wants_records();
            if batches == BATCHES_PER_TURN || !(takes_records || self.may_have_entries) {
                break;
            }
            self.may_have_entries = self.may_have_entries && self.journals.report(&mut self.engine);
            if !takes_records {
                continue;
            }
            self.may_have_records = self.groups.fetch(&mut self.engine);
        }
        self.workers.flush();
        self.pollers.flush();
        // Answered last, when whatever could start has started.
        self.askers.drain(..).for_each(|asker| drop(asker.send(self.engine.status())));
        Ok(None)
    }

    fn handle(&mut self, event: Event) -> Result<(), Error> {
        match event {
            Event::Group(group, GroupEvent::Rebalance(rebalance)) => {
                self.rebalances.push_back((group, rebalance));
                if self.rebalances.len() == 1 {
                    self.begin_rebalance();
                }
            }
            Event::Group(_, GroupEvent::Committed(failed)) => self.groups.take_answer(failed, &mut self.engine),
            Event::Group(_, GroupEvent::Refused(error)) => self.engine.handle_group_refused(error.text),
            Event::Group(_, GroupEvent::Fatal(error)) => return Err(error.into()),
            Event::Assignments(assignments) => self.engine.handle_assigned(&assignments),
            Event::Described(topic, facts) => self.engine.handle_topic_described(topic, facts.id, facts.partitions),
            Event::SourceDescribed(topic, id) => self.engine.handle_source_described(topic, id),
            Event::ShareDescribed(facts) => self.engine.handle_share_described(facts),
            Event::Reached(topic, took, result) => {
                self.engine.handle_topic_reached(topic, self.clock.now().minus(took), result)
            }
            Event::RetentionDescribed(topic, retention) => self.engine.handle_retention_described(topic, retention),
            Event::EndsDescribed(ends) => {
                ends.into_iter().for_each(|(id, end)| self.engine.handle_end_described(id, end))
            }
            Event::Inquired(topic, commits) => self.engine.handle_inquired(topic, commits.as_deref()),
            Event::Ordered(order) => self.engine.handle_order(&order, true),
            Event::Acquired(poller, batch) => self.engine.handle_acquired(poller, batch),
            Event::AcknowledgingFailed(count, error) => self.engine.handle_acknowledging_failed(count, error),
            Event::PollFailed(error) => self.engine.handle_poll_failed(error),
            Event::PollerFailed(error) => return Err(pollers::explain(error, &self.plan.settings.group)),
            Event::StepEnded(result) => {
                // The writes that failed before the step did are part of why.
                self.writer.report(&mut self.engine);
                self.engine.handle_step_ended(result);
            }
            Event::StopNow => self.engine.handle_stop_urged(),
            Event::Status(asker) => self.askers.push(asker),
            Event::Stop => {
                let limit = Human(self.plan.settings.shutdown_timeout);
                tracing::info!("stopping once the running calls have ended, in {limit} at most");
                self.engine.handle_stop_requested();
            }
        }
        Ok(())
    }

    fn begin_rebalance(&mut self) {
        let Some((group, Rebalance { kind, partitions, .. })) = self.rebalances.front() else { return };
        if !partitions.is_empty() {
            let name =
                |id: &PartitionId| format!("{}/{}", self.plan.owned_topic(id.topic).map_or("", |it| it), id.partition);
            let partitions = partitions.iter().map(name).collect::<Vec<_>>().join(",");
            match kind {
                RebalanceKind::Assigned => tracing::info!(%partitions, "assigned"),
                RebalanceKind::Revoked => tracing::info!(%partitions, "handing over"),
                RebalanceKind::Lost => tracing::warn!(%partitions, "fell out of the group, and lost its partitions"),
            }
        }
        match kind {
            RebalanceKind::Assigned => self.surveyor.survey(partitions),
            RebalanceKind::Revoked => self.engine.handle_revoked(partitions),
            RebalanceKind::Lost => self.engine.handle_lost(*group),
        }
    }

    /// Answers the rebalance that is under way: with `starts` if it is an assignment.
    fn end_rebalance(&mut self, starts: Option<&[(PartitionId, Option<i64>)]>) -> Result<(), Error> {
        let (group, rebalance) = self.rebalances.pop_front().expect("the engine answers only what it was told of");
        let kept = self
            .engine
            .read_positions()
            .filter(|(id, _)| self.plan.group_of(id.topic) == group && !rebalance.partitions.contains(id));
        let kept: Vec<_> = kept.map(|(id, offset)| (id, Some(offset))).collect();
        match starts {
            Some(starts) => rebalance.accept(starts)?,
            None => rebalance.release()?,
        }
        // librdkafka pauses every partition during a rebalance, and may go on from before the last batch we took.
        self.groups.member(group).resume(kept)?;
        self.begin_rebalance();
        Ok(())
    }

    fn act(&mut self) -> Result<Option<StopCause>, Error> {
        loop {
            while let Some(call) = self.engine.poll_call() {
                self.workers.start(call);
            }
            let Some(action) = self.engine.poll_action() else { return Ok(None) };
            match action {
                Action::Assign(starts) => self.end_rebalance(Some(&starts))?,
                Action::Release => self.end_rebalance(None)?,
                Action::Rejoin(group) => self.groups.member(group).rejoin()?,
                Action::Pause(id) => self.groups.reader_of(id).pause(id),
                Action::Resume(id, offset) => self.groups.reader_of(id).resume([(id, offset)])?,
                Action::Write(id) => {
                    let write = self.engine.write(id);
                    if self.plan.settings.create_topics && self.writer.is_first_for_topic(write) {
                        self.keeper.mention(write.topic.clone());
                    }
                    if let Err(error) = self.writer.send(id, write) {
                        self.engine.handle_write_ended(id, Err(error));
                    }
                }
                Action::Append(id, appends) => {
                    self.writer.append(self.journals.topic(id), id.partition, &appends, &mut self.engine)
                }
                Action::Read(reading, id, from) => self.journals.read(reading, id, from, &mut self.engine),
                Action::StopReading(reading, id) => self.journals.stop(reading, id),
                Action::Trim(id, before) => self.keeper.trim(self.journals.topic(id).clone(), id.partition, before),
                Action::Commit(commits) => self.groups.commit(commits, &mut self.engine),
                Action::Transaction(step) => self.writer.take_step(step)?,
                Action::Poll(poller, topics) => self.pollers.poll(poller, topics),
                Action::Acknowledge(poller, acks) => self.pollers.acknowledge(poller, acks),
                Action::Inquire(topic) => self.surveyor.inquire(topic),
                Action::Cancel(ownership) => self.workers.cancel(ownership),
                Action::CreateTopics => self.keeper.create_topics(),
                Action::Notice(notice) => self.hooks.announce(&notice),
                Action::Stop(cause) => return Ok(Some(cause)),
            }
        }
    }
}
