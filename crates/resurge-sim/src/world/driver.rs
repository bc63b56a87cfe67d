//! A member's turn: the same steps, in the same order, as the real driver takes.

use std::time::Duration;

use resurge_core::control;
use resurge_core::engine::{
    Acquired, Action, AppendId, Assignment, Call, CallId, Commit, CommitError, Engine, Notice, Ownership, PartitionId,
    StopCause, TransactionError, WriteError, WriteId,
};
use resurge_core::record::Delivery;
use resurge_core::time::Time;
use resurge_core::verdict::{Failure, Outcome, Verdict};

use super::membership::Rebalance;
use super::shares::Order;
use super::{Handlers, Member, Origin, Running, Scheduled, World};
use crate::broker::Fetch;
use crate::history::{Ending, Event, MemberId, Position};

/// What reaches a member between its turns.
pub(super) enum Message {
    CallEnded(CallId, Outcome),
    WriteEnded(WriteId, Result<(), WriteError>),
    AppendStored(AppendId),
    AppendFailed(AppendId, WriteError),
    Acquired(usize, Vec<Acquired>),
    AcknowledgingFailed(usize, String),
    CommitEnded(Vec<(PartitionId, CommitError)>),
    StepEnded(Result<(), TransactionError>),
    Rebalance(Rebalance),
    Assignments(Vec<Assignment>),
    Inquired(usize, Vec<Commit>),
    Ordered(Box<control::Order>),
    Stop,
}

const BUSY_TIME_MAX: Duration = Duration::from_secs(5);

/// An engine that asks for more than this in one turn is looping.
const STEPS_PER_TURN_MAX: usize = 1_000_000;

impl Member {
    pub fn origin(&self, position: Position, partition: PartitionId) -> Origin {
        // A share group's record belongs to no partition that is owned.
        let tenure = self.tenures.get(&partition).copied().filter(|_| !self.plan.settings.is_share());
        Origin { position, partition, tenure }
    }

    /// Whether it hasn't let go of the partition since.
    pub fn still_has(&self, origin: Origin) -> bool {
        !self.has_ended && self.origin(origin.position, origin.partition).tenure == origin.tenure
    }

    pub fn position(&self, delivery: &Delivery) -> Position {
        let topic = self.plan.index_of(&delivery.source.topic).expect("it is in the plan");
        Position {
            partition: PartitionId { topic, partition: delivery.source.partition },
            offset: delivery.record.offset,
        }
    }
}

impl<H: Handlers> World<H> {
    pub(super) fn take_turn(&mut self, member: MemberId) {
        let Some(mut engine) = self.members[member].engine.take() else { return };
        let skew = self.members[member].skew;
        let was_stopping = engine.is_stopping();
        engine.advance(self.now + skew);
        while let Some(message) = self.members[member].inbox.pop_front() {
            self.report(member, &mut engine, message);
        }
        let goes_on = self.act(member, &mut engine);
        if engine.is_stopping() && !was_stopping {
            self.record(Event::Stopping(member));
        }
        if goes_on {
            let deadline = engine.next_deadline().minus(skew);
            assert!(deadline > self.now, "m{member} asks to be woken at once, with nothing to do");
            let member = &mut self.members[member];
            member.wake_at = if member.inbox.is_empty() { deadline } else { self.now };
            member.engine = Some(engine);
        }
    }

    fn report(&mut self, member: MemberId, engine: &mut Engine, message: Message) {
        match message {
            Message::CallEnded(id, outcome) => engine.handle_call_ended(id, outcome),
            Message::WriteEnded(id, result) => engine.handle_write_ended(id, result),
            Message::AppendFailed(id, error) => engine.handle_append_failed(id, error),
            Message::AppendStored(id) => engine.handle_append_stored(id),
            Message::Acquired(poller, batch) => self.report_batch(member, engine, poller, batch),
            Message::AcknowledgingFailed(count, error) => engine.handle_acknowledging_failed(count, error),
            Message::CommitEnded(failed) => engine.handle_commit_ended(&failed),
            Message::StepEnded(result) => engine.handle_step_ended(result),
            Message::Rebalance(rebalance) => self.queue_rebalance(member, engine, rebalance),
            Message::Assignments(assignments) => engine.handle_assigned(&assignments),
            Message::Inquired(topic, commits) => engine.handle_inquired(topic, Some(&commits)),
            Message::Ordered(order) => engine.handle_order(&order, true),
            Message::Stop => {
                self.members[member].stop_requested.get_or_insert(self.now);
                engine.handle_stop_requested();
            }
        }
    }

    /// Returns whether the process still runs.
    fn act(&mut self, member: MemberId, engine: &mut Engine) -> bool {
        for _ in 0..STEPS_PER_TURN_MAX {
            if let Some(call) = engine.poll_call() {
                self.start_call(member, engine.partition_of(call.id.ownership), call);
            } else if let Some(action) = engine.poll_action() {
                if let Action::Stop(cause) = action {
                    self.stop(member, &cause);
                    return false;
                }
                self.carry_out(member, engine, action);
            } else if !(self.read_journals(member, engine) || (engine.wants_records() && self.fetch(member, engine))) {
                return true;
            }
            match &mut self.members[member].steps_left {
                Some(0) => {
                    self.crash(member);
                    return false;
                }
                Some(steps) => *steps -= 1,
                None => {}
            }
        }
        panic!("m{member} never comes to rest");
    }

    fn carry_out(&mut self, member: MemberId, engine: &mut Engine, action: Action) {
        match action {
            Action::Assign(starts) => self.accept(member, engine, &starts),
            Action::Release => self.release(member, engine),
            Action::Rejoin(_) => self.rejoin(member),
            Action::Pause(id) => self.members[member].fetcher.pause(id),
            Action::Resume(id, offset) => self.members[member].fetcher.assign(id, offset),
            Action::Write(id) => self.send_write(member, id, engine),
            Action::Append(id, appends) => self.send_appends(member, id, appends),
            Action::Read(reading, id, from) => self.members[member].journals.readers[reading as usize].assign(id, from),
            Action::StopReading(reading, id) => self.members[member].journals.readers[reading as usize].release(id),
            Action::Trim(id, before) => self.send_trim(member, id, before),
            Action::Commit(commits) => self.send_commit(member, commits),
            Action::Transaction(step) => self.take_step(member, step),
            Action::Poll(poller, topics) => self.send_order(member, poller, Order::Poll(topics)),
            Action::Acknowledge(poller, acks) => self.send_order(member, poller, Order::Acknowledge(acks)),
            Action::Inquire(topic) => {
                let commits = self.broker.group.commits.iter().filter(|(id, _)| id.topic == topic);
                self.travel(Scheduled::Deliver(
                    member,
                    Message::Inquired(topic, commits.map(|(_, it)| it.clone()).collect()),
                ));
            }
            Action::Cancel(ownership) => self.cancel(member, ownership),
            Action::CreateTopics => self.troubles.dead_letter_topic_is_missing = false,
            Action::Notice(notice) => self.announce(member, &notice),
            Action::Stop(_) => unreachable!("`act` ends the process"),
        }
    }

    fn announce(&mut self, member: MemberId, notice: &Notice) {
        match notice {
            Notice::Skipped(incident, reason) => {
                let position = self.members[member].position(&incident.delivery);
                self.record(Event::Skipped(position, *reason));
                if self.members[member].is_ousted {
                    self.record(Event::Disrupted(position.partition));
                }
            }
            // It is the engine's own word, so it excuses a replay only where a fault can have caused it.
            Notice::Uncommitted(source) if self.now <= self.troubles.aftermath => {
                let plan = &self.members[member].plan;
                let owned = plan.read_topics().find(|&topic| plan.owned_topic(topic) == Some(&source.topic));
                let topic = plan.topic_index(&source.topic).or(owned);
                self.record(Event::Disrupted(PartitionId {
                    topic: topic.expect("it is in the plan"),
                    partition: source.partition,
                }));
            }
            Notice::OutageBegan(topic, _) | Notice::OutageEnded(topic, _) | Notice::OutageLapsed(topic) => {
                let topic = self.members[member].plan.topics.iter().position(|it| it.name == *topic);
                let is_open = matches!(notice, Notice::OutageBegan(..));
                self.record(Event::Guarded(member, topic.expect("it is in the plan"), is_open));
            }
            Notice::Refunded(delivery) => self.record(Event::Refunded(self.members[member].position(delivery))),
            Notice::JournalFailed(source, error) => self.note(|| format!("m{member}'s journal of {source}: {error}")),
            Notice::ParkedLost(source, _) => panic!("m{member} misses parked records of {source}"),
            Notice::Held(incident, reason) => self.note(|| format!("m{member} holds {}: {reason}", incident.delivery)),
            Notice::WriteFailed(source, offset, _, error) => {
                self.note(|| format!("m{member}'s write for {source}@{offset} fails: {error}"))
            }
            Notice::TransactionFailed(error) => self.note(|| format!("m{member}'s transaction fails: {}", error.text)),
            Notice::Resuming(cause) => self.note(|| format!("m{member} resumes from what is committed: {cause}")),
            Notice::CommitFailed(error) => self.note(|| format!("m{member}'s commit fails: {}", error.text)),
            Notice::FetchFailed(source, error) => self.note(|| format!("m{member}'s fetch of {source} fails: {error}")),
            Notice::Uncommitted(source) => {
                self.note(|| format!("m{member} gives up {source} with progress uncommitted"))
            }
            Notice::MapTruncated(source, end) => self.note(|| format!("m{member} cuts {source}'s map short at {end}")),
            _ => {}
        }
        if self.keeps_notices {
            self.record(Event::Noticed(member, Box::new(notice.clone())));
        }
        self.handlers.notice(self.now, notice);
    }

    /// Returns whether there was anything to fetch.
    fn fetch(&mut self, member: MemberId, engine: &mut Engine) -> bool {
        let logs = if self.is_share() { &self.broker.journals } else { &self.broker.logs };
        let fetcher = &mut self.members[member].fetcher;
        let count = fetcher.fetchable(logs).count();
        if count == 0 || self.now < self.troubles.outage {
            return false;
        }
        let id = fetcher.fetchable(logs).nth(self.rng.usize(..count)).expect("it was counted");
        let log = &logs[&id];
        let fetch = fetcher.fetch(id, log, self.rng.usize(1..=self.timing.fetch_records));
        match fetch {
            // Like librdkafka with a corrupt batch, the client has moved past it.
            Fetch::Records(_) if self.now < self.troubles.fetches && self.rng.bool() => {
                engine.handle_fetch_failed(id, "corrupt batch".to_owned())
            }
            Fetch::Records(records) => engine.handle_fetched(id, log.start(), records.iter().cloned()),
            Fetch::End(end) => engine.handle_end_reached(id, log.start(), end),
        }
        true
    }

    fn start_call(&mut self, member: MemberId, read_from: Option<PartitionId>, call: Call) {
        let (id, position) = (call.id, self.members[member].position(&call.delivery));
        let timeout = self.members[member].plan.topics[call.topic].timeout;
        for delivery in [&call.delivery].into_iter().chain(&call.rest) {
            self.record(Event::CallStarted(member, self.members[member].position(delivery), delivery.attempt));
        }
        let rest = call.rest.iter().map(|delivery| self.members[member].position(delivery)).collect();
        let end = self.handlers.start(self.now, call).map(|(takes, outcome)| {
            if takes > timeout {
                self.note(|| format!("that call for {position} will time out"));
            }
            let outcome = if takes > timeout { Failure::timeout(timeout).into() } else { outcome };
            let end = if self.handlers.is_fatal() {
                Scheduled::CallKills(member, id)
            } else {
                Scheduled::CallEnds(member, id, outcome)
            };
            self.schedule(self.now + takes.min(timeout), end)
        });
        let origin = self.members[member].origin(position, read_from.unwrap_or(position.partition));
        self.members[member].calls.insert(id, Running { origin, rest, end });
    }

    /// Reports how a call has ended.
    pub fn end_call(&mut self, member: MemberId, id: CallId, outcome: Outcome) {
        let Some(Running { origin, rest, .. }) = self.members[member].calls.remove(&id) else { return };
        let (partition, plan) = (origin.partition, self.members[member].plan.clone());
        let is_whole = !rest.is_empty() && matches!(outcome, Outcome::Failed(_));
        let positions = [origin.position].into_iter().chain(rest.iter().copied());
        // A result from an earlier ownership must count for nothing, so the history doesn't credit it.
        let credited = if self.members[member].still_has(origin) { rest.len() + 1 } else { 0 };
        for (position, own) in positions.zip(outcome.clone().for_each(credited)) {
            let ending = match own.checked() {
                Outcome::Handled(outputs) => Ending::Handled(outputs.len()),
                Outcome::Cancelled | Outcome::Each(_) => Ending::Cancelled,
                Outcome::Failed(failure) => {
                    match plan.topics[plan.source_of(partition.topic)].policy.classify(&failure) {
                        _ if failure.is_death => Ending::Died,
                        (Verdict::Ok, _) => Ending::Handled(0),
                        (Verdict::Transient | Verdict::Retry | Verdict::Invalid, _) if is_whole => {
                            Ending::FailedTogether
                        }
                        (verdict, rule) => Ending::Failed { verdict, rule, after: failure.after },
                    }
                }
            };
            self.record(Event::CallEnded(member, position, ending));
        }
        self.deliver(member, Message::CallEnded(id, outcome));
    }

    fn cancel(&mut self, member: MemberId, ownership: Ownership) {
        let calls = self.members[member].calls.iter().filter(|(id, _)| id.ownership == ownership);
        let scripted: Vec<(CallId, (Time, u64))> =
            calls.filter_map(|(id, running)| Some((*id, running.end?))).collect();
        for (id, place) in scripted {
            let scheduled = self.agenda.remove(&place).expect("its end is on the agenda");
            // A worker may be too busy to cancel. It then reports late, with the call's own outcome.
            if self.members[member].is_ousted && self.rng.bool() {
                let late = place.0.max(self.now) + self.up_to(BUSY_TIME_MAX);
                let end = Some(self.schedule(late, scheduled));
                self.members[member].calls.entry(id).and_modify(|running| running.end = end);
                self.record(Event::Fault(late));
            } else {
                self.end_call(member, id, Outcome::Cancelled);
            }
        }
        self.handlers.cancel(ownership);
    }

    fn stop(&mut self, member: MemberId, cause: &StopCause) {
        let Member { stop_requested, frozen_until, .. } = self.members[member];
        // No deadline holds for a process that is frozen meanwhile.
        let took = stop_requested.map(|requested| self.now.since(requested.max(frozen_until)));
        self.record(Event::Stopped(member, took.unwrap_or_default()));
        self.handlers.stopped(member, cause);
        self.leave(member);
    }
}
