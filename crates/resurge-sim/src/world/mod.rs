//! Group members, a broker and the network between them, in virtual time.
//!
//! Each member is the production engine with a driver that only carries out its actions, as the real one does.

mod driver;
mod faults;
mod journals;
mod membership;
mod network;
mod operators;
mod shares;
mod tiers;
mod transactions;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use resurge_core::control::Order;
use resurge_core::engine::{Call, CallId, Engine, Notice, Ownership, PartitionId, StopCause, Write};
use resurge_core::plan::Plan;
use resurge_core::progress::ProgressMap;
use resurge_core::record::Payload;
use resurge_core::share::POLLERS;
use resurge_core::time::Time;
use resurge_core::topics::TopicFacts;
use resurge_core::verdict::Outcome;

use crate::broker::{Broker, Fetcher};
use crate::history::{Event, History, MemberId, Named, Position};
use driver::Message;
pub use faults::Fault;
use faults::Troubles;
use journals::JournalClients;
use membership::Rebalance;
use network::Request;

/// The header by which a history tells one call's outputs apart: its value is the output's index.
pub const OUTPUT_INDEX_HEADER: &str = "index";

/// Where no time passes in so many steps, something is looping.
const STEPS_AT_ONCE_MAX: usize = 1_000_000;

/// When every run begins: 2027-01-01, 00:00 UTC.
pub fn start_time() -> Time {
    Time::from_millis(1_798_761_600_000)
}

/// The user's side of a run.
pub trait Handlers {
    /// Starts a call. Gives how long it takes and how it ends, or `None` to report that with [`World::end_call`].
    fn start(&mut self, now: Time, call: Call) -> Option<(Duration, Outcome)>;

    /// Whether the call that has just started kills the process, when it would have ended.
    fn is_fatal(&mut self) -> bool {
        false
    }

    /// Cancels those calls of this ownership whose end is yet to be reported.
    fn cancel(&mut self, _ownership: Ownership) {}

    /// A member has something to tell.
    fn notice(&mut self, _now: Time, _notice: &Notice) {}

    /// The broker has stored a dead letter or an output.
    fn stored(&mut self, _now: Time, _write: &Write) {}

    /// A member has stopped in order.
    fn stopped(&mut self, _member: MemberId, _cause: &StopCause) {}
}

/// How the cluster behaves when nothing is wrong.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// The longest that a message travels.
    pub latency: Duration,
    /// How long the broker waits for a silent member.
    pub session_timeout: Duration,
    /// How long it waits for a partition to be given back: `max.poll.interval.ms`.
    pub rebalance_timeout: Duration,
    /// The most records in one fetch.
    pub fetch_records: usize,
    /// Whether trims of the retry topics are slow, late or lost.
    pub trims_straggle: bool,
}

/// One simulated cluster and its group.
pub struct World<H> {
    /// The user's side.
    pub handlers: H,
    /// The cluster.
    pub broker: Broker,
    /// What has happened so far.
    pub history: History,
    /// Whether the history gets notes for a reader. They change nothing else.
    pub takes_notes: bool,
    /// Whether it gets all that members tell their users.
    pub keeps_notices: bool,
    now: Time,
    timing: Timing,
    rng: fastrand::Rng,
    /// By time, and among equals in the order of scheduling.
    agenda: BTreeMap<(Time, u64), Scheduled>,
    scheduled: u64,
    members: Vec<Member>,
    troubles: Troubles,
    /// What the control topic holds.
    orders: Vec<Order>,
    /// Whether the group may have a new step for someone.
    group_has_changed: bool,
    /// Whether the share group may have records for a poller.
    may_have_batches: bool,
}

enum Scheduled {
    Deliver(MemberId, Message),
    CallEnds(MemberId, CallId, Outcome),
    /// The call kills the process, if it still runs.
    CallKills(MemberId, CallId),
    Request(MemberId, Request),
    Join(MemberId),
    /// The broker evicts the member, if it still waits for the same thing: see [`Member::waits`].
    Evict(MemberId, u64),
    Wake(MemberId),
    /// The transaction of this number times out, if it is still open.
    TimeOut(u64),
    ExpireLocks,
}

/// A record, and the ownership under which a call or a write for it began.
#[derive(Clone, Copy)]
struct Origin {
    position: Position,
    /// The partition that it was read from, which may be a tier's.
    partition: PartitionId,
    tenure: Option<u64>,
}

struct Running {
    origin: Origin,
    /// A batch's other records.
    rest: Vec<Position>,
    /// The place of its end on the agenda, if that is known.
    end: Option<(Time, u64)>,
}

struct Member {
    /// `None` once the process has ended.
    engine: Option<Engine>,
    plan: Arc<Plan>,
    /// How far its clock is ahead.
    skew: Duration,
    inbox: VecDeque<Message>,
    wake_at: Time,
    fetcher: Fetcher,
    journals: JournalClients,
    pollers: [shares::Poller; POLLERS],
    transactional: transactions::Client,
    /// The first is with the engine.
    rebalances: VecDeque<Rebalance>,
    calls: BTreeMap<CallId, Running>,
    /// For each partition that it has taken over and not let go of, a number for that ownership.
    tenures: BTreeMap<PartitionId, u64>,
    /// Whether its client knows that it is out of the group.
    is_lost: bool,
    is_ousted: bool,
    has_ended: bool,
    /// Counts its joins and its losses, so that a message from an earlier membership can be told.
    joins: u64,
    /// Counts the answers that the broker has waited for, so that a timeout can tell whether it still applies.
    waits: u64,
    frozen_since: Time,
    frozen_until: Time,
    /// It dies after this many more steps.
    steps_left: Option<u32>,
    stop_requested: Option<Time>,
}

impl<H: Handlers> World<H> {
    /// A world with no member yet. `seed` decides latencies, fetch sizes and jitter.
    pub fn new(broker: Broker, timing: Timing, handlers: H, seed: u64) -> Self {
        Self {
            handlers,
            broker,
            history: Vec::new(),
            takes_notes: false,
            keeps_notices: false,
            now: start_time(),
            timing,
            rng: fastrand::Rng::with_seed(seed),
            agenda: BTreeMap::new(),
            scheduled: 0,
            members: Vec::new(),
            troubles: Troubles::default(),
            orders: Vec::new(),
            group_has_changed: false,
            may_have_batches: false,
        }
    }

    /// The true time.
    pub fn now(&self) -> Time {
        self.now
    }

    /// The members whose process runs.
    pub fn living(&self) -> impl Iterator<Item = MemberId> + '_ {
        self.members.iter().enumerate().filter(|(_, member)| member.engine.is_some()).map(|(id, _)| id)
    }

    /// A member's engine, while its process runs.
    pub fn engine(&self, member: MemberId) -> Option<&Engine> {
        self.members[member].engine.as_ref()
    }

    /// Starts a process whose clock is `skew` ahead.
    pub fn start_member(&mut self, plan: Arc<Plan>, skew: Duration) -> MemberId {
        let mut engine = Engine::new(plan.clone(), self.now + skew, self.rng.u64(..));
        self.orders.iter().for_each(|order| engine.handle_order(order, false));
        for topic in plan.read_topics().filter(|_| !plan.tiers.is_empty()) {
            let mut facts = TopicFacts { id: topic as u128 + 1, ..TopicFacts::default() };
            facts.partitions = self.broker.partition_count(topic);
            plan.owned_topic(topic).into_iter().for_each(|name| engine.handle_topic_found(name, &facts));
        }
        self.members.push(Member {
            engine: Some(engine),
            plan,
            skew,
            inbox: VecDeque::new(),
            wake_at: self.now,
            fetcher: Fetcher::default(),
            journals: JournalClients::default(),
            pollers: Default::default(),
            transactional: transactions::Client::default(),
            rebalances: VecDeque::new(),
            calls: BTreeMap::new(),
            tenures: BTreeMap::new(),
            is_lost: false,
            is_ousted: false,
            has_ended: false,
            joins: 0,
            frozen_since: Time::default(),
            waits: 0,
            frozen_until: Time::default(),
            steps_left: None,
            stop_requested: None,
        });
        let member = self.members.len() - 1;
        self.note(|| format!("m{member} starts, with its clock {skew:?} ahead"));
        self.prepare_share_group(member);
        if self.members[member].plan.owned_topic(0).is_some() {
            self.travel(Scheduled::Join(member));
        }
        member
    }

    /// Asks a member to stop in order.
    pub fn stop_member(&mut self, member: MemberId) {
        self.deliver(member, Message::Stop);
    }

    /// Adds a record to a partition.
    pub fn produce(&mut self, partition: PartitionId, payload: Payload) -> Position {
        let offset = self.broker.log(partition).append(self.now.millis() as i64, payload.clone());
        let position = Position { partition, offset };
        self.record(Event::Produced(position, payload));
        self.may_have_batches = true;
        self.wake_all();
        position
    }

    /// Uses up offsets of a partition, as aborted records and transaction markers do.
    pub fn produce_hidden(&mut self, partition: PartitionId, count: i64) {
        self.broker.log(partition).append_hidden(count);
        self.note(|| format!("{} gets {count} offsets of markers and aborted records", Named(partition)));
        self.wake_all();
    }

    /// Gives a topic one more partition.
    pub fn add_partition(&mut self, topic: usize) {
        let id = self.broker.add_partition(topic);
        self.record(Event::PartitionAdded(id));
        self.regroup();
    }

    /// Whether every partition is committed at its end.
    pub fn has_no_lag(&self) -> bool {
        if self.is_share() {
            return self.has_no_share_lag();
        }
        self.broker
            .logs
            .iter()
            .all(|(id, log)| self.broker.group.commits.get(id).is_some_and(|commit| commit.offset == log.end()))
    }

    fn is_share(&self) -> bool {
        self.members.first().is_some_and(|member| member.plan.settings.is_share())
    }

    /// Whether no commit speaks of a parked record.
    pub fn has_none_parked(&self) -> bool {
        let mut maps =
            self.broker.group.commits.values().map(|it| ProgressMap::decode(it.offset, &it.metadata, self.now));
        maps.all(|map| map.is_ok_and(|map| map.parked.is_none()))
    }

    /// Whether no call or request is under way.
    pub fn is_quiet(&self) -> bool {
        !self.agenda.values().any(|scheduled| matches!(scheduled, Scheduled::CallEnds(..) | Scheduled::Request(..)))
    }

    /// When something next happens by itself.
    pub fn next_time(&self) -> Option<Time> {
        self.next_wake().map(|(time, _)| time).into_iter().chain(self.agenda.keys().next().map(|&(time, _)| time)).min()
    }

    fn next_wake(&self) -> Option<(Time, MemberId)> {
        self.living().map(|id| (self.members[id].wake_at.max(self.members[id].frozen_until), id)).min()
    }

    /// Lets everything happen that is due up to `end`.
    pub fn run_until(&mut self, end: Time) {
        let mut at_once = 0;
        while let Some(time) = self.next_time().filter(|&time| time <= end) {
            at_once = if time > self.now { 0 } else { at_once + 1 };
            assert!(at_once < STEPS_AT_ONCE_MAX, "time stands still");
            self.now = self.now.max(time);
            // What is on the agenda goes first, so that a member sees all that arrives at one instant together.
            if let Some(entry) = self.agenda.first_entry().filter(|entry| entry.key().0 <= time) {
                let scheduled = entry.remove();
                self.happen(scheduled);
            } else if let Some((_, member)) = self.next_wake() {
                self.take_turn(member);
            }
            if std::mem::take(&mut self.group_has_changed) {
                self.hand_out_steps();
            }
            if std::mem::take(&mut self.may_have_batches) && self.is_share() {
                self.hand_out_batches();
            }
        }
        self.now = self.now.max(end);
    }

    fn happen(&mut self, scheduled: Scheduled) {
        match scheduled {
            Scheduled::Deliver(member, message) => self.deliver(member, message),
            Scheduled::CallEnds(member, id, outcome) => self.end_call(member, id, outcome),
            Scheduled::CallKills(member, id) if self.members[member].calls.contains_key(&id) => self.crash(member),
            Scheduled::CallKills(..) => {}
            Scheduled::Request(member, request) => self.serve(member, request),
            Scheduled::Join(member) => self.join(member),
            Scheduled::Evict(member, waits) if self.members[member].waits == waits => self.evict(member, false),
            Scheduled::Evict(..) => {}
            Scheduled::TimeOut(number) if self.broker.time_out(number) => {
                self.note(|| "a transaction times out".to_owned());
                self.wake_all();
            }
            Scheduled::TimeOut(_) => {}
            Scheduled::ExpireLocks => self.expire_locks(),
            Scheduled::Wake(member) => (self.members[member].wake_at, self.may_have_batches) = (self.now, true),
        }
    }

    fn schedule(&mut self, time: Time, scheduled: Scheduled) -> (Time, u64) {
        self.scheduled += 1;
        self.agenda.insert((time, self.scheduled), scheduled);
        (time, self.scheduled)
    }

    fn up_to(&mut self, limit: Duration) -> Duration {
        Duration::from_micros(self.rng.u64(..=limit.as_micros() as u64))
    }

    /// Schedules something for one trip over the network from now, or from the end of an outage.
    fn travel(&mut self, scheduled: Scheduled) {
        let arrival = self.now.max(self.troubles.outage) + self.up_to(self.timing.latency);
        self.schedule(arrival, scheduled);
    }

    fn deliver(&mut self, member: MemberId, message: Message) {
        let member = &mut self.members[member];
        member.inbox.push_back(message);
        member.wake_at = self.now;
    }

    fn wake_all(&mut self) {
        self.members.iter_mut().for_each(|member| member.wake_at = self.now);
    }

    fn regroup(&mut self) {
        self.group_has_changed = true;
        self.wake_all();
    }

    fn record(&mut self, event: Event) {
        self.history.push((self.now, event));
    }

    /// Adds a line for the reader of a trace, if notes are taken.
    pub fn note(&mut self, text: impl FnOnce() -> String) {
        if self.takes_notes {
            self.record(Event::Note(text()));
        }
    }
}
