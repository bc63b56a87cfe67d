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
//! *lane*, and is *ready* once it heads the lane and isn't waiting.

mod calls;
mod commits;
mod intake;
mod io;
mod ledger;
mod memory;
mod ownership;
mod partition;
mod rate;
mod status;
mod writes;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;

use crate::plan::Plan;
use crate::time::Time;
use commits::Commits;
pub use io::*;
use memory::Memory;
pub use ownership::LEAVE_TIME;
use ownership::{HandOver, Topic};
use partition::Partition;
use rate::Limiter;
pub use status::*;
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
    topics: Vec<Topic>,
    /// The partitions that may have a call to start, served in turn.
    runnable: VecDeque<Ownership>,
    running: usize,
    timers: BinaryHeap<Reverse<(Time, Timer)>>,
    limiters: Vec<Limiter>,
    memory: Memory,
    writes: Writes,
    commits: Commits,
    hand_over: Option<HandOver>,
    rejoin_at: Option<Time>,
    stopping: Option<StopCause>,
    counters: Counters,
    actions: VecDeque<Action>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Retry(CallId),
    Rewrite(WriteId),
}

/// The owned partitions, found by id or by ownership.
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
        self.slots.get_mut(ownership.slot as usize).filter(|partition| partition.ownership == ownership)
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

    fn iter_mut(&mut self) -> impl Iterator<Item = &mut Partition> {
        self.slots.iter_mut().map(|(_, partition)| partition)
    }

    fn insert(&mut self, create: impl FnOnce(Ownership) -> Partition) -> &mut Partition {
        self.serial += 1;
        let slot = self.slots.vacant_entry();
        let ownership = Ownership { slot: slot.key() as u32, serial: self.serial };
        let partition = slot.insert(create(ownership));
        self.by_id.insert(partition.id, ownership);
        partition
    }

    fn remove(&mut self, id: PartitionId) -> Option<Partition> {
        Some(self.slots.remove(self.by_id.remove(&id)?.slot as usize))
    }
}

impl Engine {
    /// An engine that owns nothing yet. `seed` decides its jitter.
    pub fn new(plan: Arc<Plan>, now: Time, seed: u64) -> Self {
        Self {
            now,
            rng: fastrand::Rng::with_seed(seed),
            key_hasher: foldhash::quality::FixedState::with_seed(seed),
            partitions: Partitions::default(),
            topics: vec![Topic::default(); plan.topics.len()],
            runnable: VecDeque::new(),
            running: 0,
            timers: BinaryHeap::new(),
            limiters: plan.rates.iter().map(|&rate| Limiter::new(rate)).collect(),
            memory: Memory::new(plan.settings.memory),
            writes: Writes::default(),
            commits: Commits::default(),
            hand_over: None,
            rejoin_at: None,
            stopping: None,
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
        while let Some(&Reverse((_, timer))) = self.timers.peek().filter(|Reverse((due, _))| *due <= now) {
            self.timers.pop();
            match timer {
                Timer::Retry(id) => self.make_ready(id),
                Timer::Rewrite(id) => self.send_write(id),
            }
        }
        self.tick();
        for limiter in &mut self.limiters {
            self.runnable.extend(limiter.unblock(now));
        }
    }

    /// The next thing to do. Call it until it gives `None`.
    pub fn poll_action(&mut self) -> Option<Action> {
        if self.actions.is_empty() {
            self.drive_hand_over();
            self.drive_commits();
        }
        self.actions.pop_front()
    }

    /// When to [`Engine::advance`] next, if nothing happens before.
    pub fn next_deadline(&self) -> Time {
        let timer = self.timers.peek().map(|Reverse((due, _))| *due);
        let hand_over = self.hand_over.as_ref().and_then(|hand_over| hand_over.next_deadline(self.now));
        let limiters = self.limiters.iter().filter_map(Limiter::next_deadline);
        limiters.chain(timer).chain(hand_over).fold(self.commits.next_deadline(), Time::min)
    }

    fn notify(&mut self, notice: Notice) {
        self.actions.push_back(Action::Notice(Box::new(notice)));
    }
}
