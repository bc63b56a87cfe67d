//! When to acquire records. The broker counts each delivery, so none is asked for that couldn't soon be called.

use std::time::Duration;

use super::leases::PATIENCE;
use super::{Shares, shares};
use crate::engine::{Action, AppendId, Engine, Notice};
use crate::time::Time;

/// A retry topic that is another group's shows once it is read, and nothing may be parked there. A member that has
/// had no assignment for this long is waiting for the session of one that died, and so of one that had checked it.
pub(super) const JOINING_TIME_MAX: Duration = Duration::from_secs(10);

/// In an outage new records are fetched this often at most, in case all those that fail are just bad.
const REACH_INTERVAL: Duration = Duration::from_secs(30);

/// Status shows a poll's error for this long, since a poll that finds nothing doesn't show that it has passed.
const ERROR_LIFE: Duration = Duration::from_secs(10);

/// Why a topic's records aren't asked for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Obstacle {
    Starting,
    Paused,
    /// Records wait for their calls already.
    Queue,
    Outage,
    OverLimit,
    FailingWrites,
    /// `handler.rate` is divided by the retry topic's partitions, and this process has none.
    NoRate,
}

#[derive(Default)]
pub(super) struct Intake {
    obstacle: Option<Obstacle>,
    /// Since when requests have waited for their calls.
    queued_since: Option<Time>,
    /// Whether an outage needs new records to probe with.
    needs_probes: bool,
    pub acquired_at: Time,
    /// The first write to its retry topic. While that fails, each restart would cost the same records a delivery.
    trial: Option<AppendId>,
}

/// What a topic's partitions and leases hold.
#[derive(Default)]
struct Stock {
    has_lease: bool,
    /// When the oldest lease that has calls to start was acquired.
    leased_since: Option<Time>,
    has_inbox: bool,
    has_ready_requests: bool,
    has_new_requests: bool,
    has_failing_write: bool,
}

impl Engine {
    fn stock(&self, topic: usize) -> Stock {
        let mut stock = Stock::default();
        for partition in self.partitions.iter().filter(|partition| partition.id.topic == topic) {
            let has_queue = !(partition.backlog.is_empty() && partition.ready.is_empty());
            if let Some(lease) = partition.lease() {
                stock.has_lease = true;
                stock.has_failing_write |= partition.failing_write_cost > 0;
                stock.leased_since = stock.leased_since.into_iter().chain(has_queue.then_some(lease.acquired_at)).min();
            } else if partition.is_confirmed && partition.leaving.is_none() {
                stock.has_inbox = true;
                stock.has_ready_requests |= has_queue;
                stock.has_new_requests |= !partition.backlog.is_empty();
            }
        }
        stock
    }

    /// Returns whether all that comes before a topic's first poll is done.
    fn begin(&mut self, topic: usize) -> bool {
        let shares = shares!(self);
        let is_open = shares.facts.is_some() && self.now >= shares.opens_at;
        if !is_open || self.plan.topics[topic].journal.is_none() {
            return is_open;
        }
        if let Some(trial) = shares.topics[topic].intake.trial {
            return !shares.outbox.has(trial);
        }
        if self.topics[topic].partition_count > 0 && self.stopping.is_none() && !self.plan.settings.drain {
            // The first polls take what a process that died has held, and its killer may be due.
            shares.expect_redeliveries(self.now);
            shares!(self).topics[topic].intake.trial = Some(self.try_retry_topic(topic));
        }
        false
    }

    /// Notes what keeps a topic from being polled, and returns whether it has records that have only just been queued.
    fn review_intake(&mut self, topic: usize) -> bool {
        let has_begun = self.begin(topic);
        let (stock, guard, plan) = (self.stock(topic), &self.guards[topic], &self.plan.topics[topic]);
        let shares = shares!(self);
        let is_failing = stock.has_failing_write || shares.outbox.is_failing(topic);
        let intake = &mut shares.topics[topic].intake;
        intake.queued_since = stock.has_ready_requests.then(|| intake.queued_since.unwrap_or(self.now));
        let queued_since = intake.queued_since.into_iter().chain(stock.leased_since).min();

        let has_no_probe = self.now >= guard.probe_at + self.plan.settings.outage.probe && guard.running == 0;
        let may_reach = plan.journal.is_some() && self.now >= intake.acquired_at + REACH_INTERVAL;
        let wants_probes = intake.needs_probes || has_no_probe || (may_reach && !stock.has_new_requests);
        intake.needs_probes = guard.is_open() && !stock.has_lease && wants_probes;
        intake.obstacle = match () {
            () if is_failing => Some(Obstacle::FailingWrites),
            () if guard.is_paused_by_order => Some(Obstacle::Paused),
            () if !has_begun => Some(Obstacle::Starting),
            () if guard.is_tripped => Some(Obstacle::OverLimit),
            () if plan.rate.is_some() && !stock.has_inbox => Some(Obstacle::NoRate),
            () if guard.is_open() => Some(Obstacle::Outage).filter(|_| !intake.needs_probes),
            () => queued_since.filter(|&since| self.now >= since + PATIENCE).map(|_| Obstacle::Queue),
        };
        intake.obstacle.is_none() && queued_since.is_some()
    }

    pub(super) fn drive_polls(&mut self) {
        let shares = shares!(self);
        if self.now < shares.opens_at
            && shares.has_joined
            && self.partitions.assigned().all(|it| it.journal.is_restored())
        {
            shares.opens_at = self.now;
        }
        let is_flowing = (0..self.plan.topics.len()).fold(false, |any, topic| self.review_intake(topic) | any);
        let shares = shares!(self);
        let is_over = self.stopping.is_some() || self.plan.settings.drain;
        let obstacle = |topic: usize| shares.topics[topic].intake.obstacle;
        let wanted = (0..shares.topics.len()).filter(|&topic| obstacle(topic).is_none() && !is_over);
        // A poll that is under way would take what was just released, and use up another of its deliveries.
        let is_barred = |topic: usize| match obstacle(topic) {
            Some(Obstacle::Queue) if !is_over => self.plan.topics[topic].journal.is_none(),
            other => other.is_some() || is_over,
        };
        let is_queued = (0..shares.topics.len()).any(|topic| obstacle(topic) == Some(Obstacle::Queue));
        let has_room = self.running + self.isolation.waiting() < self.plan.settings.concurrency;
        let leased = || self.partitions.iter().filter(|it| it.lease().is_some()).map(|it| it.held).sum::<usize>();
        // Quick calls leave no room for long, and would otherwise wait for every fetch.
        let is_hungry = (has_room || (is_flowing && !is_queued))
            && !self.isolation.excludes_others()
            && self.memory.may_acquire(leased() + shares.outbox.cost);

        let pollers = shares.pollers.iter_mut().take(shares.facts.map_or(0, |facts| facts.pollers()));
        for (number, poller) in pollers.enumerate().filter(|(_, poller)| poller.unsettled == 0) {
            let subscribed = &poller.subscribed;
            let topics = if poller.is_polling {
                let lacks_one = wanted.clone().any(|it| !subscribed.contains(&it));
                (lacks_one || subscribed.iter().any(|&it| is_barred(it))).then(|| wanted.clone().collect())
            } else if is_hungry && wanted.clone().next().is_some() {
                Some(wanted.clone().collect())
            } else {
                // A member that stays without polling keeps its partitions from the other processes.
                subscribed.iter().any(|&it| obstacle(it).is_some_and(|it| it != Obstacle::Queue)).then(Vec::new)
            };
            if let Some(topics) = topics {
                (poller.is_polling, poller.subscribed) = (!topics.is_empty(), topics);
                self.actions.push_back(Action::Poll(number, poller.subscribed.clone()));
            }
        }
    }

    /// A poll has met an error, and goes on.
    pub fn handle_poll_failed(&mut self, error: String) {
        let earlier = shares!(self).poll_error.replace((error.clone(), self.now + ERROR_LIFE));
        if earlier.is_none_or(|(text, until)| text != error || until <= self.now) {
            self.notify(Notice::PollFailed(error));
        }
    }

    /// The error that keeps a share group from taking this topic's records, if one does.
    pub(in crate::engine) fn intake_error(&self, topic: usize) -> Option<String> {
        let shares = self.shares.as_ref()?;
        let writing = || Some(format!("no records are taken {}", shares.outbox.problem(topic)?));
        self.poll_problem(shares).or_else(writing)
    }

    fn poll_problem(&self, shares: &Shares) -> Option<String> {
        let (error, _) = shares.poll_error.as_ref().filter(|(_, until)| *until > self.now)?;
        Some(format!("polling fails: {error}"))
    }

    pub(super) fn intake_problem(&self, shares: &Shares) -> Option<String> {
        if let Some(problem) = self.poll_problem(shares) {
            return Some(problem);
        }
        if self.plan.settings.drain {
            return Some("it is draining, and takes no new records".to_owned());
        }
        let mut obstacles =
            shares.topics.iter().enumerate().filter_map(|(topic, it)| Some((topic, it.intake.obstacle?)));
        let Some((topic, obstacle)) = obstacles.next() else {
            let parks = self.plan.topics.iter().any(|topic| topic.journal.is_some());
            return (parks && !shares.has_joined).then(|| {
                format!(
                    "retries wait for the group {} to rebalance; after a kill that takes session.timeout.ms",
                    self.plan.settings.consumer_group()
                )
            });
        };
        let reason = match obstacle {
            Obstacle::Starting => "until its retry topic has been read and written to".to_owned(),
            Obstacle::Paused => "while an operator has paused it".to_owned(),
            Obstacle::Queue => "while others wait for their calls".to_owned(),
            Obstacle::Outage => "in an outage".to_owned(),
            Obstacle::OverLimit => "since `dead_letter.limit` is reached".to_owned(),
            Obstacle::NoRate => {
                "since other processes own all of its retry topic, and so all of `handler.rate`".to_owned()
            }
            Obstacle::FailingWrites => shares.outbox.problem(topic).unwrap_or("while a write fails".to_owned()),
        };
        Some(format!("no records of {} are taken {reason}", self.plan.topics[topic].name))
    }
}
