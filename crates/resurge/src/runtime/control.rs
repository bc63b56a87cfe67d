//! Reads operators' orders from the control topic and writes this member's reports there, on a thread of its own.
//!
//! A member works without that topic, and takes it up when it appears.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use resurge_core::control::{ORDERS, Order, REPORTS, Report};
use resurge_core::engine::Status;
use resurge_core::overview::REPORT_INTERVAL;
use resurge_core::plan::Plan;
use resurge_core::topics::{Needed, TopicFacts};
use resurge_kafka::{self as kafka, Admin, ErrorKind, Lookup, Moment};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;

use super::{Event, startup};
use crate::Error;
use crate::operate::{Scan, Sender, host, now};

/// How often the thread looks whether the consumer has ended.
const PULSE: Duration = Duration::from_millis(50);

/// How long the brokers may hold a fetch for orders. They answer at once when there is one.
const FETCH_WAIT: Duration = Duration::from_millis(500);

const LAST_REPORT_LIMIT: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Control {
    /// Those that were there at the start.
    pub orders: Vec<Order>,
    scan: Option<Scan>,
    topic_id: u128,
    next_order: i64,
}

impl Control {
    /// Reads the orders so far, since a pause must hold before the first call.
    pub fn open(
        kafka: &kafka::Config,
        plan: &Plan,
        lookup: &Lookup,
        admin: &Admin,
        sources: &[TopicFacts],
    ) -> Result<Self, Error> {
        let (needed, mut control) = (Needed::control(plan, sources), Self::default());
        // With no retry topic, a member creates nothing but dead-letter topics.
        let may_create =
            plan.settings.create_topics && plan.topics.iter().any(|topic| topic.journal.is_some() || topic.is_tiered);
        let facts = match startup::provide(lookup, admin, &needed, may_create) {
            Ok(facts) => facts,
            Err(error)
                if lookup
                    .describe(&needed.name)
                    .is_err_and(|it| matches!(it.kind, ErrorKind::UnknownTopic | ErrorKind::Denied)) =>
            {
                let is_expected =
                    !may_create && lookup.describe(&needed.name).is_err_and(|it| it.kind == ErrorKind::UnknownTopic);
                let cause = if is_expected { format!("{} doesn't exist", needed.name) } else { error.to_string() };
                tracing::info!("it takes no operator's orders, and reports no status, while {cause}");
                return Ok(control);
            }
            Err(error) => return Err(error),
        };
        startup::accept(&needed, &facts)?;
        control.topic_id = facts.id;
        match control.read_all(kafka, &needed.name, lookup) {
            Err(error) if error.kind == ErrorKind::Denied => {
                tracing::warn!("it takes no operator's orders until this user may Read {}", needed.name);
            }
            other => other.map_err(|error| startup::unusable(&needed.name, "Read", &error))?,
        }
        Ok(control)
    }

    fn read_all(&mut self, kafka: &kafka::Config, topic: &Arc<str>, lookup: &Lookup) -> Result<(), kafka::Error> {
        let end = lookup.offsets(topic, 1, Moment::End)?[0].unwrap_or(0);
        let mut scan = Scan::following(kafka, topic, FETCH_WAIT, [(ORDERS, 0..end)])?;
        while let Some((_, record)) = scan.next_to_end()? {
            self.orders.extend(Order::decode(&record.payload));
            self.next_order = record.offset + 1;
        }
        self.scan = Some(scan);
        Ok(())
    }

    /// The channel that it returns is closed once the consumer has ended and its last report is sent.
    pub fn spawn(
        self,
        kafka: kafka::Config,
        plan: Arc<Plan>,
        lookup: Lookup,
        events: UnboundedSender<Event>,
    ) -> mpsc::Receiver<()> {
        let (closing, closed) = mpsc::channel();
        let member = format!("{}:{}", host(), std::process::id());
        let started = now().millis();
        let mut reporter = Reporter { control: self, kafka, plan, lookup, events, member, started, sender: None };
        thread::spawn(move || {
            reporter.run();
            drop(closing);
        });
        closed
    }
}

struct Reporter {
    control: Control,
    kafka: kafka::Config,
    plan: Arc<Plan>,
    lookup: Lookup,
    events: UnboundedSender<Event>,
    member: String,
    started: u64,
    sender: Option<Sender>,
}

impl Reporter {
    fn run(&mut self) {
        // By then it has joined the group, as a rule.
        let mut report_at = Instant::now() + REPORT_INTERVAL / 8;
        let mut describe_at = Instant::now() + REPORT_INTERVAL;
        while !self.events.is_closed() {
            if self.take_order() || Instant::now() >= report_at {
                let (asker, status) = oneshot::channel();
                self.events.send(Event::Status(asker)).ok();
                let Ok(status) = status.blocking_recv() else { break };
                let is_joining = status.partitions.is_empty() && now().millis() < self.started + 10_000;
                self.report(Some(status));
                report_at = Instant::now() + if is_joining { REPORT_INTERVAL / 8 } else { REPORT_INTERVAL };
            }
            if Instant::now() >= describe_at {
                self.look_for_topic();
                describe_at = Instant::now() + REPORT_INTERVAL;
            }
        }
        self.report(None);
        self.sender.iter_mut().for_each(|sender| drop(sender.wait(0, LAST_REPORT_LIMIT)));
    }

    /// Waits a moment for an order, and returns whether one came.
    fn take_order(&mut self) -> bool {
        let Some(scan) = &mut self.control.scan else {
            thread::sleep(PULSE);
            return false;
        };
        let Ok(read) = scan.next_within(PULSE) else {
            self.control.scan = None;
            return false;
        };
        let Some((_, record)) = read else { return false };
        self.control.next_order = record.offset + 1;
        match Order::decode(&record.payload) {
            Some(order) => drop(self.events.send(Event::Ordered(order))),
            None => tracing::warn!(
                offset = record.offset,
                "an order is of a later release or of another program, and is ignored"
            ),
        }
        true
    }

    /// Begins to read a control topic that is new, or that has failed.
    fn look_for_topic(&mut self) {
        let (control, topic) = (&mut self.control, &self.plan.control_topic);
        let Ok(TopicFacts { id, .. }) = self.lookup.describe(topic) else { return };
        if std::mem::replace(&mut control.topic_id, id) != id {
            (control.scan, control.next_order, self.sender) = (None, 0, None);
        }
        if control.scan.is_none() {
            control.scan = Scan::following(&self.kafka, topic, FETCH_WAIT, [(ORDERS, control.next_order..0)]).ok();
        }
    }

    /// A report that fails is followed by another soon, and an operator sees that from their silence.
    fn report(&mut self, status: Option<Status>) {
        if self.control.scan.is_none() {
            return;
        }
        self.sender.take_if(|sender| sender.wait(usize::MAX, Duration::ZERO).is_err());
        if self.sender.is_none() {
            self.sender = Sender::new(&self.kafka, kafka::Purpose::DeadLetters, 1 << 16).ok();
        }
        let (group, member, next_order) =
            (self.plan.settings.group.clone(), self.member.clone(), self.control.next_order);
        let payload = Report { group, member, at: now().millis(), next_order, status }.encode();
        if let Some(sender) = self.sender.as_mut().filter(|sender| sender.unconfirmed() < 4) {
            sender.send((&self.plan.control_topic, Some(REPORTS)), &payload, payload.headers()).ok();
        }
    }
}
