//! What memory holds of a partition's parked records: a slot for each, their lanes, and when each is needed.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops;
use std::time::Duration;

use hashbrown::HashTable;

use super::pages::Pages;
use crate::engine::entry::Lane;
use crate::time::Time;

/// The slot or the entry that isn't there.
pub const NONE: u32 = u32::MAX;

/// The position of a record that the journal doesn't have.
pub const NOWHERE: i64 = -1;

/// The agenda only decides when to read a record back, so it can be coarse.
const AGENDA_STEP: Duration = Duration::from_millis(64);

const COST_STEP: usize = 256;

/// A record whose lane goes through the journal. A million of these must fit the default budget.
pub struct Slot {
    /// Its offset in the source.
    pub offset: i64,
    /// Where its latest entry that counts is.
    pub position: i64,
    pub lane: Option<Lane>,
    /// [`Time::MAX`] if it is held.
    pub due: Time,
    /// The next slot of its lane.
    pub next: u32,
    /// Its place in the ledger, while its payload is in memory.
    pub entry: u32,
    cost_steps: u16,
    pub attempts: u16,
    pub turn: Turn,
    pub cover: Cover,
    pub stored: Stored,
    /// Whether the sweep under way reads it back.
    pub is_wanted: bool,
}

const _: () = assert!(size_of::<Option<Slot>>() == 48);

/// Where it stands in its lane.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Turn {
    /// It was restored, and joins its lane when the source position passes it.
    Dormant,
    Behind,
    Head,
    /// It has ended, and stays in its lane until the journal has that, so that no commit covers a later one first.
    Ended,
}

/// Whether commits cover it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cover {
    /// They may not, as they don't cover an earlier record of its lane.
    Blocked,
    /// They will, once it is parked as it stands.
    Next,
    Covered,
}

/// Whether the journal has it as it stands.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stored {
    Current,
    /// It is to be written.
    Queued,
    Sent,
    /// It has changed since it was sent.
    SentStale,
    /// The retry topic won't take it, so it stays in memory.
    Refused,
}

impl Slot {
    pub fn new(offset: i64, lane: Option<Lane>) -> Self {
        Self {
            offset,
            position: NOWHERE,
            lane,
            due: Time::default(),
            next: NONE,
            entry: NONE,
            cost_steps: 0,
            attempts: 0,
            turn: Turn::Dormant,
            cover: Cover::Blocked,
            stored: Stored::Current,
            is_wanted: false,
        }
    }

    /// About what it takes in memory once it is read back.
    pub fn cost(&self) -> usize {
        usize::from(self.cost_steps) * COST_STEP
    }

    pub fn describe(&mut self, cost: usize, attempts: u32) {
        self.cost_steps = cost.div_ceil(COST_STEP).try_into().unwrap_or(u16::MAX);
        self.attempts = attempts.try_into().unwrap_or(u16::MAX);
    }

    /// Whether only the journal has it, and no sweep is on its way there.
    pub fn is_away(&self) -> bool {
        self.entry == NONE && !self.is_wanted && matches!(self.turn, Turn::Head | Turn::Behind)
    }
}

pub struct Index {
    pub slots: Pages<Slot>,
    /// The last slot of each lane.
    lanes: HashTable<u32>,
    /// The heads that are away, by their due times. An item is stale if its slot has changed since.
    agenda: BinaryHeap<Reverse<(u32, u32)>>,
    /// The latest due time that it has seen. While that is near, followers are worth keeping in memory.
    pub latest_due: Time,
    epoch: Time,
}

fn hash(slots: &Pages<Slot>, slot: u32) -> u64 {
    slots[slot as usize].lane.map_or(0, Lane::get)
}

impl Index {
    pub fn new(epoch: Time) -> Self {
        Self { slots: Pages::new(), lanes: HashTable::new(), agenda: BinaryHeap::new(), latest_due: epoch, epoch }
    }

    pub fn insert(&mut self, slot: Slot) -> u32 {
        self.slots.insert(slot) as u32
    }

    #[inline]
    pub fn has_lane(&self, lane: Lane) -> bool {
        !self.lanes.is_empty() && self.lanes.find(lane.get(), |&last| self[last].lane == Some(lane)).is_some()
    }

    /// Puts a slot at the end of its lane.
    pub fn enqueue(&mut self, slot: u32) {
        let slots = &self.slots;
        let earlier = slots[slot as usize].lane.and_then(|lane| {
            match self.lanes.find_mut(lane.get(), |&last| hash(slots, last) == lane.get()) {
                Some(last) => return Some(std::mem::replace(last, slot)),
                None => self.lanes.insert_unique(lane.get(), slot, |&last| hash(slots, last)),
            };
            None
        });
        let (mut turn, mut cover) = (Turn::Head, Cover::Next);
        if let Some(earlier) = earlier.map(|earlier| &mut self[earlier]) {
            earlier.next = slot;
            turn = if earlier.turn == Turn::Ended { Turn::Head } else { Turn::Behind };
            cover = if earlier.cover == Cover::Covered { Cover::Next } else { Cover::Blocked };
        }
        (self[slot].turn, self[slot].cover) = (turn, cover);
    }

    /// Removes a slot that has none before it in its lane.
    pub fn remove(&mut self, slot: u32) -> Slot {
        if let Some(last) =
            self[slot].lane.and_then(|lane| self.lanes.find_entry(lane.get(), |&last| last == slot).ok())
        {
            last.remove();
        }
        self.slots.remove(slot as usize)
    }

    fn step(&self, due: Time) -> u32 {
        (due.since(self.epoch).as_millis() / AGENDA_STEP.as_millis()).try_into().unwrap_or(u32::MAX)
    }

    /// Notes when a head that is away is needed.
    pub fn put_on_agenda(&mut self, slot: u32) {
        self.latest_due = self.latest_due.max(self[slot].due);
        self.agenda.push(Reverse((self.step(self[slot].due), slot)));
    }

    fn is_fresh(&self, (step, slot): (u32, u32)) -> bool {
        self.slots
            .get(slot as usize)
            .is_some_and(|it| it.is_away() && it.turn == Turn::Head && self.step(it.due) == step)
    }

    /// The head that is away and needed first.
    pub fn first_needed(&mut self) -> Option<u32> {
        while !self.is_fresh(self.agenda.peek()?.0) {
            self.agenda.pop();
        }
        self.agenda.peek().map(|&Reverse((_, slot))| slot)
    }

    /// Heads that are away, roughly the soonest first.
    pub fn away(&self) -> impl Iterator<Item = &Slot> {
        self.agenda.iter().filter(|item| self.is_fresh(item.0)).map(|&Reverse((_, slot))| &self[slot])
    }

    /// Gives back the room that a burst left behind.
    pub fn shrink(&mut self) {
        self.slots.shrink();
        if self.slots.is_empty() {
            *self = Self::new(self.epoch);
        } else if self.agenda.len() > 2 * self.slots.len() + 64 {
            let mut items: Vec<_> = self.agenda.iter().copied().filter(|item| self.is_fresh(item.0)).collect();
            items.sort_unstable();
            items.dedup();
            self.agenda = items.into();
        }
    }
}

impl ops::Index<u32> for Index {
    type Output = Slot;

    #[inline]
    fn index(&self, slot: u32) -> &Slot {
        &self.slots[slot as usize]
    }
}

impl ops::IndexMut<u32> for Index {
    #[inline]
    fn index_mut(&mut self, slot: u32) -> &mut Slot {
        &mut self.slots[slot as usize]
    }
}
