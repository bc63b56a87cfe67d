//! Joins the simulator's world to the real workers, keeping the two virtual clocks in step.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use resurge_core::engine::{self, Notice, Ownership, PartitionId, StopCause, Write, WriteKind};
use resurge_core::plan::Plan;
use resurge_core::record::{Headers, Payload};
use resurge_core::settings::Problem;
use resurge_core::time::Time;
use resurge_core::verdict::Outcome;
use resurge_sim::broker::{Broker, Protocol};
use resurge_sim::history::{Ending, Event, MemberId};
use resurge_sim::world::{Handlers, Timing, World, start_time};
use tokio::time::{Instant, sleep_until};

use super::{Call, Report, Trial, Written};
use crate::runtime::bell::Bell;
use crate::runtime::workers::Workers;
use crate::runtime::{Hooks, Setup};
use crate::{Error, Verdict};

/// A cluster that takes no time and never gives up on its member.
const TIMING: Timing = Timing {
    latency: Duration::ZERO,
    session_timeout: Duration::MAX,
    rebalance_timeout: Duration::MAX,
    fetch_records: 1000,
    trims_straggle: false,
};

/// A trial ends once an outage has lasted this long with no record to come.
const OUTAGE_MAX: Duration = Duration::from_secs(3600);

/// The only member.
const MEMBER: MemberId = 0;

struct Users {
    hooks: Hooks,
    unstarted: Vec<engine::Call>,
    cancelled: Vec<Ownership>,
    running: usize,
    /// When each topic's outage began, while it lasts.
    outages: BTreeMap<Arc<str>, Time>,
    report: Report,
}

impl Handlers for Users {
    fn start(&mut self, _: Time, call: engine::Call) -> Option<(Duration, Outcome)> {
        self.unstarted.push(call);
        self.running += 1;
        None
    }

    fn cancel(&mut self, ownership: Ownership) {
        self.cancelled.push(ownership);
    }

    fn notice(&mut self, now: Time, notice: &Notice) {
        match notice {
            Notice::OutageBegan(topic, _) => {
                self.outages.insert(topic.clone(), now);
                self.report.outages += 1;
            }
            Notice::OutageEnded(topic, _) | Notice::OutageLapsed(topic) => drop(self.outages.remove(topic)),
            _ => {}
        }
        self.hooks.announce(notice);
    }

    fn stored(&mut self, now: Time, write: &Write) {
        let mut headers = Headers::default();
        write.headers().for_each(|header| headers.push(header.name, header.value));
        let payload = Payload::new(write.payload.key(), write.payload.value(), &headers);
        let written = Written { at: now.since(start_time()), topic: write.topic.to_string(), payload };
        match write.kind {
            WriteKind::DeadLetter => self.report.dead_letters.push(written),
            WriteKind::Output => self.report.outputs.push(written),
            WriteKind::Hop | WriteKind::Request => {}
        }
    }

    fn stopped(&mut self, _: MemberId, cause: &StopCause) {
        if let StopCause::Failure(incident) = cause {
            self.report.stopped = Some((**incident).clone());
        }
    }
}

pub(super) fn run(Trial { consumer, inputs, seed, .. }: Trial) -> Result<Report, Error> {
    let Setup { config, plan, handlers, policy, hooks, .. } = consumer.into_setup()?;
    let mut timed = Vec::new();
    for (after, input) in inputs {
        let unread = || {
            Problem::new(&[], "topics", format!("a record is sent to {}, which has no handler", input.topic), "add one")
        };
        let topic =
            plan.topics.iter().position(|topic| topic.name == input.topic).ok_or_else(|| config.explain(&unread()))?;
        timed.push((start_time() + after, PartitionId { topic, partition: 0 }, input.payload()));
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().start_paused(true).build();
    let runtime = runtime.expect("a runtime can be built");
    let world = runtime.block_on(async {
        let bell = Arc::new(Bell::default());
        let workers = Workers::spawn(&plan, handlers, policy, bell.clone());
        let users = Users {
            hooks,
            unstarted: Vec::new(),
            cancelled: Vec::new(),
            running: 0,
            outages: BTreeMap::new(),
            report: Report::default(),
        };
        let mut world =
            World::new(Broker::new(&vec![1; plan.read_topics().len()], Protocol::Incremental), TIMING, users, seed);
        world.start_member(plan.clone(), Duration::ZERO);
        // The group begins before the first record, whatever `start` says.
        world.run_until(start_time());
        let mut lockstep =
            Lockstep { world, workers, bell, start: Instant::now(), outage_limit: plan.settings.outage.limit };
        for (time, partition, payload) in timed {
            while lockstep.world.now() < time {
                lockstep.step(Some(time)).await;
            }
            lockstep.world.produce(partition, payload);
        }
        while !lockstep.has_settled() {
            lockstep.step(None).await;
        }
        lockstep.world
    });
    runtime.shutdown_background();
    Ok(report(&plan, world))
}

struct Lockstep {
    world: World<Users>,
    workers: Workers,
    bell: Arc<Bell>,
    start: Instant,
    outage_limit: Option<Duration>,
}

impl Lockstep {
    /// Runs up to the next thing that happens, or to `limit`.
    async fn step(&mut self, limit: Option<Time>) {
        let next = self.world.next_time().into_iter().chain(limit).min().unwrap_or(self.world.now());
        if self.world.handlers.running == 0 {
            // With no call to keep up with, tokio's clock can catch up later in one leap.
            return self.world.run_until(next);
        }
        let instant = |time: Time| self.start + time.since(start_time());
        sleep_until(instant(self.world.now())).await;
        self.world.handlers.unstarted.drain(..).for_each(|call| self.workers.start(call));
        self.workers.flush();
        self.world.handlers.cancelled.drain(..).for_each(|ownership| self.workers.cancel(ownership));

        let mut ended = Vec::new();
        let some_have_ended = std::future::poll_fn(|context| {
            self.bell.waker.register(context.waker());
            self.workers.collect(&mut ended);
            if ended.is_empty() { Poll::Pending } else { Poll::Ready(()) }
        });
        tokio::time::timeout_at(instant(next), some_have_ended).await.ok();
        let now = start_time() + self.start.elapsed();
        self.world.run_until(limit.map_or(now, |limit| limit.min(now)));
        for (id, outcome) in ended {
            self.world.handlers.running -= 1;
            self.world.end_call(MEMBER, id, outcome);
        }
    }

    fn has_settled(&self) -> bool {
        let is_between_events = self.world.next_time().is_none_or(|next| next > self.world.now());
        let Some(engine) = self.world.engine(MEMBER) else { return true };
        if !is_between_events || self.world.handlers.running > 0 {
            return false;
        }
        let is_endless = |&began: &Time| self.outage_limit.is_none() && self.world.now() > began + OUTAGE_MAX;
        engine.is_at_rest() || self.world.handlers.outages.values().any(is_endless)
    }
}

fn report(plan: &Plan, world: World<Users>) -> Report {
    let (mut report, mut latest, mut unended) =
        (world.handlers.report, BTreeMap::new(), std::collections::BTreeSet::new());
    for (time, event) in world.history {
        match event {
            Event::Produced(position, _) => drop(unended.insert(position)),
            Event::DeadLettered(position, ..) | Event::Skipped(position, _) => drop(unended.remove(&position)),
            Event::CallStarted(_, position, attempt) => {
                let (at, topic) = (time.since(start_time()), plan.topics[position.partition.topic].name.to_string());
                latest.insert(position, report.calls.len());
                report.calls.push(Call { at, topic, offset: position.offset, attempt, verdict: None });
            }
            Event::CallEnded(_, position, ending) => {
                report.calls[latest[&position]].verdict = match ending {
                    Ending::Handled(_) => unended.remove(&position).then_some(Verdict::Ok),
                    Ending::Failed { verdict, .. } => Some(verdict),
                    Ending::FailedTogether | Ending::Died | Ending::Cancelled => None,
                };
            }
            _ => {}
        }
    }
    Report { pending: unended.len(), ..report }
}
