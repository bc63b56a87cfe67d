//! The process's members of a share group, each on a thread of its own, since librdkafka's calls for them block.

use std::sync::mpsc::{self, RecvError, TryRecvError};
use std::thread;
use std::time::Duration;

use resurge_core::engine::{Ack, PartitionId};
use resurge_core::plan::Plan;
use resurge_core::share::POLLERS;
use resurge_kafka::{self as kafka, ErrorKind, PollError, ShareMember};
use tokio::sync::mpsc::UnboundedSender;

use super::Event;
use crate::Error;

/// A poll can't be woken, so a poller looks for orders this often.
const POLL_SLICE: Duration = Duration::from_millis(50);

/// Smaller batches cost throughput. With no retry topic they are kept to `concurrency` all the same, since what isn't
/// called in time uses up a delivery.
const BATCH_RECORDS: usize = 500;

/// One turn's orders for one poller. They go together, so that acknowledgements ride on the next fetch.
#[derive(Default)]
struct Orders {
    acks: Vec<(PartitionId, i64, Ack)>,
    poll: Option<Vec<usize>>,
}

/// Dropping it makes the pollers leave the group in the background.
#[derive(Default)]
pub(super) struct Pollers {
    all: Vec<(Orders, mpsc::Sender<Orders>)>,
    /// It is disconnected once they have all left.
    closed: Option<mpsc::Receiver<()>>,
}

impl Pollers {
    pub fn spawn(config: &kafka::Config, plan: &Plan, events: &UnboundedSender<Event>) -> Result<Self, kafka::Error> {
        let parks = plan.topics.iter().all(|topic| topic.journal.is_some());
        let config = config.share_member(plan.settings.concurrency.max(if parks { BATCH_RECORDS } else { 1 }));
        let ((closing, closed), mut all) = (mpsc::channel::<()>(), Vec::new());
        for number in 0..POLLERS {
            let member = ShareMember::new(&config, &plan.settings.topics)?;
            let (events, closing, (sender, orders)) = (events.clone(), closing.clone(), mpsc::channel());
            let poller = Poller { number, member, events, subscribed: Vec::new(), is_polling: false, unsettled: 0 };
            thread::spawn(move || drop((poller.serve(&orders), closing)));
            all.push((Orders::default(), sender));
        }
        Ok(Self { all, closed: Some(closed) })
    }

    pub fn poll(&mut self, poller: usize, topics: Vec<usize>) {
        self.all[poller].0.poll = Some(topics);
    }

    pub fn acknowledge(&mut self, poller: usize, mut acks: Vec<(PartitionId, i64, Ack)>) {
        self.all[poller].0.acks.append(&mut acks);
    }

    pub fn flush(&mut self) {
        for (orders, sender) in self.all.iter_mut().filter(|(it, _)| !it.acks.is_empty() || it.poll.is_some()) {
            sender.send(std::mem::take(orders)).ok();
        }
    }

    /// Sends the last acknowledgements and leaves the group. What it returns waits for that, up to a limit.
    pub fn close(mut self) -> impl FnOnce(Duration) + Send {
        self.flush();
        move |limit| self.closed.into_iter().for_each(|closed| _ = closed.recv_timeout(limit))
    }
}

struct Poller {
    number: usize,
    member: ShareMember,
    events: UnboundedSender<Event>,
    subscribed: Vec<usize>,
    is_polling: bool,
    /// How many records of its batch have no acknowledgement yet.
    unsettled: usize,
}

impl Poller {
    fn serve(mut self, orders: &mpsc::Receiver<Orders>) {
        loop {
            let next = if self.is_polling {
                orders.try_recv()
            } else {
                orders.recv().map_err(|RecvError| TryRecvError::Disconnected)
            };
            let result = match next {
                Ok(orders) => self.obey(orders),
                Err(TryRecvError::Empty) => self.poll(POLL_SLICE),
                Err(TryRecvError::Disconnected) => return,
            };
            for (count, error) in self.member.take_failures() {
                self.events.send(Event::AcknowledgingFailed(count, error.text)).ok();
            }
            if let Err(error) = result {
                return drop(self.events.send(Event::PollerFailed(error)));
            }
        }
    }

    fn obey(&mut self, Orders { acks, poll }: Orders) -> Result<(), kafka::Error> {
        acks.iter().try_for_each(|&(id, offset, ack)| self.member.acknowledge(id, offset, ack))?;
        self.unsettled -= acks.len();
        let moves = poll.as_ref().is_some_and(|topics| *topics != self.subscribed);
        if !acks.is_empty() && (poll.is_none() || moves) {
            self.member.flush()?;
        }
        if moves && self.is_polling {
            // The client may have a batch already, which leaving would give back unseen.
            self.poll(Duration::ZERO)?;
        }
        // While it holds records, the order is from before the engine knew of them.
        if let Some(topics) = poll.filter(|_| self.unsettled == 0) {
            if moves {
                self.member.subscribe(&topics)?;
            }
            (self.is_polling, self.subscribed) = (!topics.is_empty(), topics);
        }
        Ok(())
    }

    fn poll(&mut self, timeout: Duration) -> Result<(), kafka::Error> {
        match self.member.poll(timeout) {
            Ok(batch) if batch.is_empty() => {}
            Ok(batch) => {
                self.unsettled = batch.iter().map(|run| run.records.len() + run.unreadable.len()).sum();
                self.is_polling = false;
                self.events.send(Event::Acquired(self.number, batch)).ok();
            }
            Err(PollError { error, is_fatal: true }) => return Err(error),
            Err(PollError { error, .. }) => {
                self.events.send(Event::PollFailed(error.text)).ok();
                thread::sleep(POLL_SLICE);
            }
        }
        Ok(())
    }
}

/// Says what to do about an error that has ended a poller.
pub(super) fn explain(error: kafka::Error, group: &str) -> Error {
    match error.kind {
        ErrorKind::Unsupported => super::share_group::unsupported(&error.text),
        ErrorKind::Denied => {
            Error::Connect(format!("the brokers deny access to the group {group}; grant this user Read on it"))
        }
        _ => Error::Kafka(format!(
            "the share group {group} can't be used: {error}; no consumer group may have that name, and the brokers' \
             group.share.max.size must allow {POLLERS} members for each process"
        )),
    }
}
