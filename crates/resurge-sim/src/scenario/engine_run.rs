//! Plays a scenario on the production engine, and tells its history in a film's terms.

use std::sync::Arc;
use std::time::Duration;

use resurge_core::engine::{Ack, Call, Notice, PartitionId, Retrying, StopCause, Write, WriteKind};
use resurge_core::journal::Entry;
use resurge_core::letters::{Letter, Place};
use resurge_core::plan::Plan;
use resurge_core::record::{Delivery, Fetched, Payload};
use resurge_core::settings::Problem;
use resurge_core::share::ShareFacts;
use resurge_core::time::{Human, Time};
use resurge_core::verdict::{Failure, Outcome, Output};

use super::film::millis;
use super::limits::EVENTS_MAX;
use super::script::Cue;
use super::{Answer, FaultKind, Health, Scenario, Script, State, Take, Topics};
use crate::broker::{Broker, Protocol};
use crate::history::{Ending, Event, MemberId, Position};
use crate::world::{Fault, Handlers, Timing, World, start_time};

/// A run whose records haven't all ended goes on for this much longer than its scenario.
const OVERTIME: Duration = Duration::from_secs(3600);

/// A record may never end, so the overtime is also over after this many events for each.
const OVERTIME_EVENTS: usize = 200;

struct Handler<'a> {
    script: Script<'a>,
    is_fatal: bool,
    /// Those that haven't been redriven.
    letters: Vec<Fetched>,
    /// The members that have stopped over a failure, each with its cause.
    failures: Vec<(MemberId, String)>,
}

impl Handler<'_> {
    fn index(&self, Delivery { source, record, .. }: &Delivery) -> usize {
        let partition = PartitionId { topic: 0, partition: source.partition };
        self.script.index(Position { partition, offset: record.offset })
    }

    fn answer(&mut self, now: Duration, delivery: &Delivery) -> (Duration, Outcome) {
        let record = self.index(delivery);
        let ((answer, error), kind) = (self.script.answer(record, now), self.script.records[record].kind);
        self.is_fatal |= answer == Answer::Kill;
        let outcome = match answer.verdict().filter(|_| answer != Answer::Ok) {
            None => Outcome::Handled(Vec::from_iter(kind.emits.then(|| Output::to("outputs")))),
            Some(verdict) => {
                let mut failure = Failure::new(error, "").fallback(verdict);
                (failure.status, failure.after) = (kind.status, kind.after);
                failure.into()
            }
        };
        (if answer == Answer::Hang { Duration::MAX } else { kind.takes }, outcome)
    }
}

impl Handlers for Handler<'_> {
    fn start(&mut self, now: Time, call: Call) -> Option<(Duration, Outcome)> {
        self.is_fatal = false;
        let all = [&call.delivery].into_iter().chain(&call.rest);
        let (times, outcomes): (Vec<_>, _) = all.map(|delivery| self.answer(now.since(start_time()), delivery)).unzip();
        Some((times.into_iter().max()?, Outcome::Each(outcomes)))
    }

    fn is_fatal(&mut self) -> bool {
        self.is_fatal
    }

    fn stored(&mut self, now: Time, write: &Write) {
        let payload = || Payload::new(write.payload.key(), write.payload.value(), &write.headers().collect());
        let letter = || Fetched { offset: 0, timestamp: now.millis() as i64, payload: payload() };
        self.letters.extend((write.kind == WriteKind::DeadLetter).then(letter));
    }

    fn stopped(&mut self, member: MemberId, cause: &StopCause) {
        match cause {
            StopCause::Failure(incident) => self.failures.push((member, format!(", over {}", incident.delivery))),
            StopCause::Journal(cause) | StopCause::Transactions(cause) => {
                self.failures.push((member, format!(": {cause}")))
            }
            StopCause::Requested | StopCause::Drained(..) => {}
        }
    }
}

struct Stage<'a> {
    scenario: &'a Scenario,
    plan: &'a Arc<Plan>,
    world: World<Handler<'a>>,
    take: Take,
    /// For each process, which of the scenario's members it is.
    names: Vec<usize>,
    /// How many events there were at the scenario's end.
    events_in_time: usize,
}

pub(super) fn play(scenario: &Scenario, plan: &Arc<Plan>) -> Result<Take, Problem> {
    let (cluster, topic, script) = (&scenario.cluster, &plan.topics[0], Script::new(scenario));
    let mut broker = Broker::new(&vec![cluster.partitions; plan.read_topics().len()], Protocol::Incremental);
    broker.shares.facts = ShareFacts { lock: cluster.lock, delivery_limit: cluster.delivery_limit };
    if plan.settings.is_share() {
        broker.shares.facts.with(&plan.settings.share).check(plan)?;
    }
    let timing = Timing {
        latency: cluster.latency,
        session_timeout: cluster.session_timeout,
        rebalance_timeout: cluster.max_poll_interval,
        fetch_records: 500,
        trims_straggle: false,
    };
    let retry = topic.journal.iter().map(|it| &it.topic).chain(plan.tiers.iter().map(|tier| &tier.name));
    let dead_letter = Some(topic.policy.ladder.dead_letter_topic.to_string());
    let take = Take::new(
        &script,
        Topics { source: topic.name.to_string(), retry: retry.map(ToString::to_string).collect(), dead_letter },
    );
    let handler = Handler { script, is_fatal: false, letters: Vec::new(), failures: Vec::new() };
    let mut stage = Stage {
        scenario,
        plan,
        world: World::new(broker, timing, handler, scenario.seed),
        take,
        names: Vec::new(),
        events_in_time: 0,
    };
    stage.world.keeps_notices = true;
    while let Some(now) = stage.next_time() {
        stage.world.run_until(start_time() + now);
        stage.tell_history();
        while let Some(cue) = stage.world.handlers.script.next_due(now) {
            stage.follow(now, cue);
            stage.tell_history();
        }
        if now <= scenario.length {
            stage.take.check()?;
            stage.events_in_time = stage.take.event_count();
        }
    }
    Ok(stage.take)
}

impl Stage<'_> {
    fn next_time(&self) -> Option<Duration> {
        let own = self.world.next_time().map(|time| time.max(self.world.now()).since(start_time()));
        let next = own.into_iter().chain(self.world.handlers.script.next_time()).min()?;
        let is_pending =
            || self.take.fates.iter().any(|it| !it.standing.state.has_ended() && it.standing.state != State::Held);
        let events_max = (self.events_in_time + OVERTIME_EVENTS * self.take.fates.len()).min(EVENTS_MAX);
        let has_overtime = next <= self.scenario.length + OVERTIME && self.take.event_count() < events_max;
        (next <= self.scenario.length || (has_overtime && is_pending())).then_some(next)
    }

    fn follow(&mut self, now: Duration, cue: Cue<'_>) {
        let (fault, member) = match cue {
            Cue::Produce(index) => {
                let record = &self.world.handlers.script.records[index];
                self.world.produce(record.position.partition, record.payload());
                return;
            }
            Cue::Start(member) => {
                self.world.start_member(self.plan.clone(), Duration::ZERO);
                self.names.push(member);
                return self.take.member(
                    now,
                    member,
                    Health::Up,
                    format!("{} starts", self.scenario.members.names[member]),
                );
            }
            Cue::Fault(fault, member) => (fault, member),
        };
        self.take.note(now, fault.describe(self.scenario));
        let (process, lasts) =
            (self.world.living().find(|&it| self.names[it] == member), fault.lasts.unwrap_or_default());
        match (fault.kind, process) {
            (FaultKind::BrokersDown, _) => self.world.inject(Fault::Outage(lasts)),
            (FaultKind::ExpireId, _) => self.world.inject(Fault::ExpireIds),
            (FaultKind::CommitTimeout, _) => self.world.inject(Fault::LoseCommitAnswer),
            (FaultKind::Redrive, _) => self.redrive(now),
            (FaultKind::Outage | FaultKind::Fix, _) | (_, None) => {}
            (FaultKind::Freeze, Some(process)) => self.world.inject(Fault::Freeze(process, lasts)),
            (FaultKind::Kill, Some(process)) => self.world.inject(Fault::Crash(process, 0)),
            (FaultKind::Restart, Some(process)) => self.world.stop_member(process),
            (FaultKind::Fence, Some(process)) => self.world.inject(Fault::TakeId(process)),
        }
    }

    fn redrive(&mut self, now: Duration) {
        for record in std::mem::take(&mut self.world.handlers.letters) {
            let letter = Letter::read(Place::default(), &record);
            if !self.world.redrive_letter(self.plan, &letter) {
                return self.take.note(now, "there is no retry topic to redrive them through".to_owned());
            }
            let index = self.world.handlers.index(&letter.delivery(&self.plan.topics[0].name, ""));
            self.take.change(now, index, "is redriven", |it| (it.state, it.attempt, it.topic) = (State::Parked, 0, 0));
        }
    }

    fn tell_history(&mut self) {
        for (time, event) in std::mem::take(&mut self.world.history) {
            match event.position().filter(|_| !matches!(event, Event::Appended(..))) {
                Some(position) => {
                    self.tell_record(time.since(start_time()), self.world.handlers.script.index(position), &event)
                }
                None => self.tell_other(time.since(start_time()), &event),
            }
        }
    }

    fn tell_record(&mut self, now: Duration, record: usize, event: &Event) {
        let (state, take, names) = (self.take.state(record), &mut self.take, &self.scenario.members.names);
        let is_transactional = self.plan.transactions.is_some();
        match *event {
            Event::Produced(..) => take.set(now, record, State::Available, ""),
            Event::Acquired(process, _, count) => {
                let member = self.names[process];
                take.acquire(now, record, (member, &names[member]), count, self.world.broker.shares.facts.lock);
            }
            Event::Acknowledged(_, Ack::Release) => take.unlock(now, record, Some(State::Available), "is released"),
            Event::Acknowledged(..) if state == State::Handled => {
                take.unlock(now, record, Some(State::Acknowledged), "is accepted")
            }
            Event::Acknowledged(_, ack) => take.unlock(
                now,
                record,
                None,
                if ack == Ack::Accept { "is accepted, as the retry topic has it" } else { "is rejected" },
            ),
            Event::Refunded(_) => take.change(now, record, "gets its last attempt back", |_| {}),
            Event::Lapsed(_) => take.lapse(now, record, false),
            Event::Archived(_) => take.lapse(now, record, true),
            Event::CallStarted(process, _, attempt) => {
                take.call(now, record, (self.names[process], &names[self.names[process]]), attempt)
            }
            Event::CallEnded(_, _, Ending::Handled(_)) => take.set(now, record, State::Handled, "succeeds"),
            Event::CallEnded(_, _, Ending::Failed { verdict, .. }) => {
                take.set(now, record, State::Waiting, &format!("fails as {verdict}"))
            }
            Event::CallEnded(..) => take.set(now, record, State::Available, "has its call cancelled"),
            Event::Forwarded(_, hop, _) => {
                let tier = hop.partition.topic - 1;
                let text = format!("goes to {}", self.plan.tiers[tier].name);
                take.change(now, record, &text, |it| (it.state, it.topic) = (State::Parked, tier));
            }
            Event::Emitted(..) if !is_transactional => take.fates[record].outputs += 1,
            Event::Published(_, Some(_)) => {
                take.fates[record].outputs += 1;
                take.change(now, record, "has its output committed", |_| {});
            }
            Event::DeadLettered(_, reason, _) => {
                take.set(now, record, State::DeadLettered, &format!("is dead-lettered as {reason}"))
            }
            Event::Skipped(_, reason) => take.set(now, record, State::Skipped, &format!("is dropped as {reason}")),
            _ => {}
        }
    }

    fn tell_other(&mut self, now: Duration, event: &Event) {
        let named = |process: MemberId| (self.names[process], &self.scenario.members.names[self.names[process]]);
        match *event {
            Event::Committed(id, ref commit) if id.topic == 0 && !self.plan.settings.is_share() => {
                self.take.commit(now, id.partition, commit.offset)
            }
            Event::Appended(id, ref entry) if !self.plan.settings.is_share() => {
                let Ok(Entry::Parked(_, parked)) = Entry::decode(&entry.payload, Time::MAX) else { return };
                let record = self.world.handlers.script.index(Position { partition: id, offset: parked.offset });
                if matches!(self.take.state(record), State::Available | State::Waiting) {
                    let text =
                        if parked.failed.is_some() { "is parked" } else { "is parked behind its key's earlier record" };
                    self.take.change(now, record, text, |it| it.state = State::Parked);
                }
            }
            Event::Killed(process) | Event::Stopped(process, _) => {
                let (member, name) = named(process);
                let cause = self.world.handlers.failures.pop_if(|(failed, _)| *failed == process).unwrap_or_default().1;
                let verb = if let Event::Killed(_) = event { "dies" } else { "stops" };
                self.take.lose(now, member, Health::Down, format!("{name} {verb}{cause}"));
                self.world.handlers.script.restart(member, now);
            }
            Event::FellOut(process) => {
                self.take.lose(now, named(process).0, Health::Evicted, format!("{} is evicted", named(process).1))
            }
            Event::Rejoined(process) => {
                self.take.member(now, named(process).0, Health::Up, format!("{} joins again", named(process).1))
            }
            Event::Noticed(process, ref notice) => self.tell_notice(now, named(process), notice),
            _ => {}
        }
    }

    fn tell_notice(&mut self, now: Duration, (member, name): (usize, &String), notice: &Notice) {
        let (take, handler) = (&mut self.take, &self.world.handlers);
        match notice {
            Notice::Retrying(Retrying { incident, wait, is_parked, .. }) => {
                // A share group's record can't wait under its lock.
                let is_copied =
                    self.plan.settings.is_share() && self.plan.topics[0].journal.is_some() && !wait.is_zero();
                let place = if is_copied || (*is_parked && self.plan.tiers.is_empty()) { ", parked" } else { "" };
                let text = if wait.is_zero() {
                    "is retried at once".to_owned()
                } else {
                    format!("waits {}{place}", Human(*wait))
                };
                let state = if place.is_empty() { State::Waiting } else { State::Parked };
                take.change(now, handler.index(&incident.delivery), &text, |it| {
                    (it.state, it.due_ms) = (state, Some(millis(now + *wait)))
                });
            }
            Notice::Held(incident, reason) => {
                take.set(now, handler.index(&incident.delivery), State::Held, &format!("is held as {reason}"))
            }
            Notice::LimitReached(incident) => take.set(
                now,
                handler.index(&incident.delivery),
                State::Held,
                "would exceed dead_letter.limit, so the topic pauses",
            ),
            Notice::Isolating(delivery) => {
                take.change(now, handler.index(delivery), "is a suspect, and will run alone", |_| {})
            }
            Notice::OutageBegan(..) => take.member(
                now,
                member,
                Health::Probing,
                format!("{name} sees an outage: it gives attempts back, and only probes"),
            ),
            Notice::OutageEnded(_, lasted) => {
                take.member(now, member, Health::Up, format!("{name} sees the outage end after {}", Human(*lasted)))
            }
            Notice::OutageLapsed(_) => take.member(now, member, Health::Up, format!("{name} has reached outage.limit")),
            Notice::TransactionFailed(error) => take.note(now, format!("{name}'s transaction fails: {}", error.kind)),
            Notice::CommitFailed(error) => take.note(now, format!("{name}'s commit fails: {}", error.text)),
            Notice::Resuming(cause) => take.note(now, format!("{name} resumes from what is committed: {cause}")),
            _ => {}
        }
    }
}
