//! The state machine that decides what is called, written and committed.
//!
//! A driver repeats these steps:
//!
//! 1. [`Engine::advance`] the time, read after the events of step 2 were collected.
//! 2. Report events through the `handle_*` methods.
//! 3. Start what [`Engine::poll_call`] gives and carry out what [`Engine::poll_action`] gives, until neither gives any.
//! 4. If [`Engine::wants_records`], take fetched records. Otherwise wait for an event or [`Engine::next_deadline`].
//!
//! A record goes from its partition's *backlog* to the *ledger* when a call could start. There it joins its key's
//! *lane*, and is *ready* once it heads the lane and isn't waiting. A long wait is *parked* in the journal.

mod batches;
mod calls;
mod commits;
mod entry;
mod failures;
mod guard;
mod hand_over;
mod inquiry;
mod intake;
mod io;
mod isolation;
mod journal;
mod ledger;
mod memory;
mod notices;
mod orders;
mod outage;
mod ownership;
mod pace;
mod partition;
mod problems;
mod rate;
mod shares;
mod status;
mod tiers;
mod transactions;
mod watch;
mod writes;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;

use crate::alerts::Alerter;
use crate::plan::Plan;
use crate::time::Time;
use commits::Commits;
use entry::Phase;
use guard::Guard;
use hand_over::HandOver;
pub use hand_over::LEAVE_TIME;
pub use io::*;
use isolation::Isolation;
use memory::Memory;
pub(crate) use memory::SLOT_COST;
pub use notices::*;
use orders::Orders;
use ownership::Topic;
use pace::Pace;
use partition::{Leaving, Partition};
use rate::Limiter;
use shares::Shares;
pub use shares::{Ack, Acquired, ShareStatus};
pub use status::*;
use transactions::Transactions;
pub use transactions::{TransactionError, TransactionErrorKind, TransactionStep};
use watch::Watch;
pub use watch::{Extent, LATENCY_BOUNDS, Latency, Stall};
use writes::Writes;

/// The engine wakes at least every [`commits::INTERVAL`], so after this long a gap the process was frozen.
const FROZEN_AFTER: Duration = Duration::from_secs(2);

/// One group member's state machine.
pub struct Engine {
    plan: Arc<Plan>,
    now: Time,
    rng: fastrand::Rng,
    key_hasher: foldhash::quality::FixedState,
    partitions: Partitions,
    /// The sources, and then the tiers.
    topics: Vec<Topic>,
    /// The partitions that may have a call to start, served in turn.
    runnable: VecDeque<Ownership>,
    running: usize,
    /// For each running batch, its entries after the first.
    batches: HashMap<CallId, Vec<u32>, foldhash::fast::FixedState>,
    /// A timer is stale if what it is for has moved on.
    timers: BinaryHeap<Reverse<(Time, Timer)>>,
    /// By source.
    guards: Vec<Guard>,
    isolation: Isolation,
    append_count: u64,
    /// Since when nothing has been left to drain.
    drained_at: Option<Time>,
    limiters: Vec<Limiter>,
    memory: Memory,
    pace: Pace,
    writes: Writes,
    commits: Commits,
    /// `None` under at-least-once.
    transactions: Option<Box<Transactions>>,
    /// `None` in a consumer group.
    shares: Option<Box<Shares>>,
    hand_over: Option<HandOver>,
    /// By group.
    rejoin_at: Vec<Option<Time>>,
    stopping: Option<StopCause>,
    orders: Orders,
    watch: Watch,
    alerter: Alerter,
    counters: Counters,
    actions: VecDeque<Action>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Retry(CallId),
    Rewrite(WriteId),
    Append(Ownership),
    Request(AppendId),
}

/// The owned partitions, found by id or by ownership, and the leases, which only have an ownership.
#[derive(Default)]
struct Partitions {
    slots: Slab<Partition>,
    by_id: BTreeMap<PartitionId, Ownership>,
    serial: u32,
}

impl Partitions {
    /// `None` once that ownership has ended, even if the partition was assigned again.
    #[inline]
    fn owned(&mut self, ownership: Ownership) -> Option<&mut Partition> {
        self.slots.get_mut(ownership.slot()).filter(|partition| partition.ownership == ownership)
    }

    /// The partition, while something may still be written for it.
    #[inline]
    fn writable(&mut self, ownership: Ownership) -> Option<&mut Partition> {
        self.owned(ownership).filter(|partition| partition.leaving != Some(Leaving::Lost))
    }

    /// For an ownership that is known to last.
    #[inline]
    fn expect(&mut self, ownership: Ownership) -> &mut Partition {
        &mut self.slots[ownership.slot()]
    }

    fn get(&self, ownership: Ownership) -> Option<&Partition> {
        self.slots.get(ownership.slot()).filter(|partition| partition.ownership == ownership)
    }

    /// The ownership of a partition whose journal is still followed.
    fn readable(&self, id: PartitionId) -> Option<Ownership> {
        self.by_id.get(&id).copied().filter(|it| self.slots[it.slot()].leaving != Some(Leaving::Lost))
    }

    /// Whether a record still waits for this time.
    fn waits_until(&self, id: CallId, due: Time) -> bool {
        let entry = self.get(id.ownership).and_then(|partition| partition.ledger.get(id.entry));
        entry.is_some_and(|entry| entry.phase == Phase::Waiting && entry.due() == due)
    }

    fn find(&mut self, id: PartitionId) -> Option<&mut Partition> {
        self.owned(*self.by_id.get(&id)?)
    }

    fn ids(&self) -> Vec<PartitionId> {
        self.by_id.keys().copied().collect()
    }

    fn iter(&self) -> impl Iterator<Item = &Partition> {
        self.slots.iter().map(|(_, partition)| partition)
    }

    fn assigned(&self) -> impl Iterator<Item = &Partition> {
        self.by_id.values().map(|ownership| &self.slots[ownership.slot()])
    }

    fn iter_mut(&mut self) -> impl Iterator<Item = &mut Partition> {
        self.slots.iter_mut().map(|(_, partition)| partition)
    }

    fn insert(&mut self, create: impl FnOnce(Ownership) -> Partition) -> &mut Partition {
        self.serial += 1;
        let slot = self.slots.vacant_entry();
        let ownership = Ownership::new(slot.key(), self.serial);
        let partition = slot.insert(create(ownership));
        if partition.lease().is_none() {
            self.by_id.insert(partition.id, ownership);
        }
        partition
    }

    fn remove(&mut self, ownership: Ownership) -> Partition {
        let partition = self.slots.remove(ownership.slot());
        if partition.lease().is_none() {
            self.by_id.remove(&partition.id);
        }
        partition
    }
}

impl Engine {
    /// An engine that owns nothing yet. `seed` decides its jitter.
    pub fn new(plan: Arc<Plan>, now: Time, seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        Self {
            now,
            transactions: plan.transactions.as_ref().map(|plan| Box::new(Transactions::new(plan, now, &mut rng))),
            rng,
            key_hasher: foldhash::quality::FixedState::with_seed(seed),
            partitions: Partitions::default(),
            topics: plan
                .read_topics()
                .map(|topic| Topic::new(&plan.topics[plan.source_of(topic)], &plan.settings))
                .collect(),
            runnable: VecDeque::new(),
            running: 0,
            batches: HashMap::default(),
            timers: BinaryHeap::new(),
            guards: plan.topics.iter().map(|_| Guard::default()).collect(),
            isolation: Isolation::default(),
            append_count: 0,
            drained_at: None,
            limiters: plan.rates.iter().map(|&rate| Limiter::new(rate)).collect(),
            memory: Memory::new(plan.settings.memory),
            pace: Pace::default(),
            writes: Writes::default(),
            commits: Commits::default(),
            shares: plan.settings.is_share().then(|| Box::new(Shares::new(&plan, now))),
            hand_over: None,
            rejoin_at: vec![None; plan.groups.len()],
            stopping: None,
            orders: Orders::default(),
            watch: Watch::new(&plan),
            alerter: Alerter::default(),
            counters: Counters::default(),
            actions: VecDeque::new(),
            plan,
        }
    }

    /// Moves the time on, and fires what is due.
    pub fn advance(&mut self, now: Time) {
        if now.since(self.now) > FROZEN_AFTER {
            self.doubt_ownership();
        }
        self.now = self.now.max(now);
        while let Some(&Reverse((due, timer))) = self.timers.peek().filter(|Reverse((due, _))| *due <= now) {
            self.timers.pop();
            match timer {
                Timer::Retry(id) if self.partitions.waits_until(id, due) => self.make_ready(id),
                Timer::Retry(_) => {}
                Timer::Append(ownership) => {
                    self.partitions.owned(ownership).into_iter().for_each(|it| it.journal.has_work = true)
                }
                Timer::Rewrite(id) => self.send_write(id),
                Timer::Request(id) => self.resend_request(id),
            }
        }
        self.tick();
        for limiter in &mut self.limiters {
            self.runnable.extend(limiter.unblock(now));
        }
    }

    /// What is looked at only every [`commits::INTERVAL`].
    fn tick(&mut self) {
        let Some(is_refresh) = self.commits.tick(self.now) else { return };
        self.divide_memory();
        self.transactions.iter_mut().for_each(|transactions| transactions.should_review_held = true);
        for topic in 0..self.guards.len() {
            if self.guards[topic].tick(self.plan.settings.concurrency) {
                self.notify(Notice::Throttled(self.plan.topics[topic].name.clone()));
            }
        }
        for partition in self.partitions.iter_mut() {
            partition.is_dirty |= is_refresh && partition.leaving.is_none();
            partition.resume_if_due(self.now, &self.memory, &mut self.actions);
            // It may have stopped for memory that other partitions have given back since.
            if !partition.backlog.is_empty() || partition.is_short {
                partition.schedule(&mut self.runnable);
            }
            let may_park = partition.can_park() && !self.guards[partition.topic].is_open();
            if let Some(journal) = partition.journal.plan.as_ref().filter(|_| may_park && partition.has_long_waits) {
                partition.has_long_waits = false;
                partition.park_waits(self.now + journal.park_after);
            }
            partition.journal.has_work = partition.journal.plan.is_some();
            partition.calm_down(self.now);
            partition.shrink();
        }
        // The timers of records that were parked and dropped from memory would otherwise stay until they are due.
        let entries: usize = self.partitions.iter().map(|partition| partition.ledger.len()).sum();
        if self.timers.len() > 2 * (entries + self.writes.pending.len()) + 1024 {
            let is_stale = |due, timer| matches!(timer, Timer::Retry(id) if !self.partitions.waits_until(id, due));
            self.timers.retain(|&Reverse((due, timer))| !is_stale(due, timer));
            self.timers.shrink_to(2 * self.timers.len());
        }
        self.follow_orders();
        self.watch_for_stalls();
        self.alerter.tick(self.now).into_iter().for_each(|alert| self.notify(Notice::Alert(alert)));
        self.stop_if_drained();
    }

    /// The partition of an ownership, while that lasts.
    pub fn partition_of(&self, ownership: Ownership) -> Option<PartitionId> {
        self.partitions.get(ownership).map(|partition| partition.id)
    }

    /// The next thing to do. Call it until it gives `None`.
    pub fn poll_action(&mut self) -> Option<Action> {
        if self.actions.is_empty() {
            self.drive_hand_over();
            if self.transactions.is_some() { self.drive_transaction() } else { self.drive_commits() }
        }
        self.actions.pop_front()
    }

    /// When to [`Engine::advance`] next, if nothing happens before.
    pub fn next_deadline(&self) -> Time {
        let timer = self.timers.peek().map(|Reverse((due, _))| *due);
        let hand_over = self.hand_over.as_ref().and_then(|hand_over| hand_over.next_deadline(self.now));
        let limiters = self.limiters.iter().filter_map(Limiter::next_deadline);
        let inquiry = self.guards.iter().filter_map(|guard| guard.inquiry.next_deadline()).min();
        let others = [
            timer,
            inquiry,
            hand_over,
            self.next_guard_deadline(),
            self.intake_waits_until(),
            self.pace.next_deadline(self.now),
            self.next_share_deadline(),
        ];
        let commit = match &self.transactions {
            Some(transactions) => Some(transactions.next_deadline()).filter(|&at| at > self.now),
            None => self.commits.next_deadline(),
        };
        limiters.chain(others.into_iter().flatten()).chain(commit).fold(self.commits.tick_at, Time::min)
    }

    fn notify(&mut self, notice: Notice) {
        self.alerter.note(&self.plan, &notice, self.now);
        self.actions.push_back(Action::Notice(Box::new(notice)));
    }
}
