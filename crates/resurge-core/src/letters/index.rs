//! What is kept in memory of each dead letter, so that a live view needn't read them all again.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::summary::CAUSES_MAX;
use super::{Cause, CauseId, CauseSummary, Letter, Place, Selection, State, States, Summary};
use crate::time::Time;

/// Stands for every cause beyond the first 10,000.
const UNGROUPED: u16 = u16::MAX;

/// A letter's place in the order of an [`Index`]: its time, its partition's number there, and its offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct Cursor(i64, u32, i64);

struct Entry {
    time: i64,
    offset: i64,
    partition: u32,
    cause: u16,
    state: State,
    /// Its state while no operator has given it one.
    unmarked: State,
}

const _: () = assert!(size_of::<Entry>() == 24);

impl Entry {
    fn cursor(&self) -> Cursor {
        Cursor(self.time, self.partition, self.offset)
    }
}

struct Partition {
    topic: Arc<str>,
    topic_id: u32,
    number: i32,
    /// The offsets that have been read, and are still stored.
    read: Range<i64>,
}

/// A dead-letter topic as it stands.
#[derive(Clone, Debug)]
pub struct Stored {
    /// Its name.
    pub topic: Arc<str>,
    /// As its letters' places have it.
    pub topic_id: u32,
    /// The offsets of each partition.
    pub bounds: Vec<Range<i64>>,
}

/// The time, cause, state and place of dead letters, in order of time.
///
/// An update is [`Index::align`], [`Index::add`] for each letter that it asks for, and [`Index::settle`]. Queries in
/// between don't see the new letters.
#[derive(Default)]
pub struct Index {
    entries: Vec<Entry>,
    /// So many of the first entries are in order.
    settled: usize,
    partitions: Vec<Partition>,
    by_place: BTreeMap<(u32, i32), u32>,
    /// With nothing counted.
    causes: Vec<CauseSummary>,
    by_id: BTreeMap<CauseId, u16>,
}

/// The next letters that a selection may have, going back in time.
#[derive(Debug)]
pub struct Window {
    /// The oldest, from which the next window goes on.
    pub last: Cursor,
    first: Cursor,
    /// By topic id and partition: the offsets to read, the last first.
    pub stretches: BTreeMap<(u32, i32), Vec<Range<i64>>>,
    by_place: BTreeMap<(u32, i32), u32>,
}

impl Window {
    /// `None` for a letter that lies in its stretches, and belongs to another window.
    #[inline]
    pub fn cursor(&self, Letter { place, time, .. }: &Letter<'_>) -> Option<Cursor> {
        let cursor = Cursor(*time, *self.by_place.get(&(place.topic_id, place.partition))?, place.offset);
        (self.last..=self.first).contains(&cursor).then_some(cursor)
    }
}

impl Index {
    /// Forgets the letters that are no longer stored, and gives the offsets that are yet to be read, by topic and partition.
    pub fn align(&mut self, topics: &[Stored]) -> Vec<Vec<Range<i64>>> {
        let mut has_lost = false;
        for Partition { topic_id, number, read, .. } in &mut self.partitions {
            let bounds =
                topics.iter().find(|it| it.topic_id == *topic_id).and_then(|it| it.bounds.get(*number as usize));
            let kept = bounds.map_or(0..0, |it| it.start..read.end.min(it.end).max(it.start));
            has_lost |= !read.is_empty() && (kept.start > read.start || kept.end < read.end);
            *read = kept;
        }
        if has_lost {
            self.entries.retain(|entry| self.partitions[entry.partition as usize].read.contains(&entry.offset));
            self.settled = 0;
            self.sort();
        }
        let mut unread = |topic: &Arc<str>, topic_id, number, bounds: &Range<i64>| {
            let index = *self.by_place.entry((topic_id, number)).or_insert_with(|| {
                let read = bounds.start..bounds.start;
                self.partitions.push(Partition { topic: topic.clone(), topic_id, number, read });
                self.partitions.len() as u32 - 1
            });
            self.partitions[index as usize].read.end..bounds.end
        };
        let of_topic = |Stored { topic, topic_id, bounds }: &Stored| {
            Vec::from_iter((0..).zip(bounds).map(|(number, bounds)| unread(topic, *topic_id, number, bounds)))
        };
        topics.iter().map(of_topic).collect()
    }

    /// Takes the next letter of a partition that [`Index::align`] has named, before it is given any operator's state.
    pub fn add(&mut self, letter @ Letter { place, time, state, .. }: &Letter<'_>) {
        let partition = self.by_place[&(place.topic_id, place.partition)];
        let read = &mut self.partitions[partition as usize].read;
        if place.offset < read.end {
            return;
        }
        read.end = place.offset + 1;
        let Cause { id, pattern } = letter.cause();
        let cause = match self.by_id.get(&id) {
            Some(&cause) => cause,
            None if self.causes.len() >= CAUSES_MAX => UNGROUPED,
            None => {
                self.causes.push(CauseSummary::new(id, &letter.account.error, pattern));
                *self.by_id.entry(id).or_insert(self.causes.len() as u16 - 1)
            }
        };
        self.entries.push(Entry {
            time: *time,
            offset: place.offset,
            partition,
            cause,
            state: *state,
            unmarked: *state,
        });
    }

    /// Notes that a partition has no further letter before `end`.
    pub fn pass(&mut self, topic_id: u32, partition: i32, end: i64) {
        let read = &mut self.partitions[self.by_place[&(topic_id, partition)] as usize].read;
        read.end = read.end.max(end);
    }

    /// Shows the new letters to queries, with these states. If those `have_changed`, all letters take them afresh.
    pub fn settle(&mut self, states: &States, have_changed: bool) {
        for entry in &mut self.entries[if have_changed { 0 } else { self.settled }..] {
            let Partition { topic_id, number, .. } = self.partitions[entry.partition as usize];
            entry.state = states.mark((topic_id, number), entry.offset).unwrap_or(entry.unmarked);
        }
        self.sort();
    }

    fn sort(&mut self) {
        if let Some(oldest) = self.entries[self.settled..].iter().map(Entry::cursor).min() {
            let undisturbed = self.before(Some(oldest)).len();
            self.entries[undisturbed..].sort_unstable_by_key(Entry::cursor);
        }
        self.settled = self.entries.len();
    }

    fn before(&self, cursor: Option<Cursor>) -> &[Entry] {
        let all = &self.entries[..self.settled];
        cursor.map_or(all, |cursor| &all[..all.partition_point(|entry| entry.cursor() < cursor)])
    }

    /// All letters by cause.
    pub fn summary(&self, now: Time) -> Summary {
        let (mut summary, mut causes) = (Summary::default(), self.causes.clone());
        for &Entry { time, offset, partition, cause, state, .. } in self.before(None).iter().rev() {
            summary.tally.add(state);
            let Some(cause) = causes.get_mut(cause as usize) else {
                summary.ungrouped += 1;
                continue;
            };
            if cause.tally.total == 0 {
                let Partition { ref topic, topic_id, number, .. } = self.partitions[partition as usize];
                cause.example = Place { topic: topic.clone(), topic_id, partition: number, offset }.to_string();
            }
            cause.add(state, time, now);
        }
        causes.retain(|cause| cause.tally.total > 0);
        causes.sort_unstable_by_key(|cause| cause.id);
        summary.causes = causes;
        summary.finish()
    }

    /// How many letters came in each of `count` steps that end with `now`, the latest last.
    pub fn arrivals(&self, now: Time, step: Duration, count: u32) -> Vec<u64> {
        let until = |steps: u32| {
            let end = now.millis() as i64 - (step * steps).as_millis() as i64;
            self.before(None).partition_point(|entry| entry.time <= end) as u64
        };
        (0..count).rev().map(|steps| until(steps) - until(steps + 1)).collect()
    }

    /// Those that have the selection's causes, states and times, the newest first.
    fn candidates(&self, selection: &Selection, before: Option<Cursor>) -> impl Iterator<Item = &Entry> {
        let mut is_wanted = vec![selection.causes.is_empty(); self.causes.len() + 1];
        for id in &selection.causes {
            is_wanted[self.by_id.get(id).map_or(self.causes.len(), |&cause| cause as usize)] = true;
        }
        let has_state = State::ALL.map(|state| selection.states.is_empty() || selection.states.contains(&state));
        let millis = |time: Option<Time>, or| time.map_or(or, |time| time.millis() as i64);
        let times = millis(selection.since, i64::MIN)..millis(selection.until, i64::MAX);
        self.before(before).iter().rev().filter(move |entry| {
            has_state[entry.state as usize]
                && is_wanted[(entry.cause as usize).min(self.causes.len())]
                && times.contains(&entry.time)
        })
    }

    /// How many letters have the selection's causes, states and times.
    pub fn count(&self, selection: &Selection, before: Option<Cursor>) -> u64 {
        self.candidates(selection, before).count() as u64
    }

    /// The newest `len` of those, in stretches that are joined across up to `gap` offsets. `None` if there are none.
    pub fn window(&self, selection: &Selection, before: Option<Cursor>, len: usize, gap: i64) -> Option<Window> {
        let entries = Vec::from_iter(self.candidates(selection, before).take(len));
        let (first, last) = (entries.first()?.cursor(), entries.last()?.cursor());
        let mut places = Vec::from_iter(entries.iter().map(|entry| (entry.partition, entry.offset)));
        places.sort_unstable();
        let mut stretches = BTreeMap::<_, Vec<Range<i64>>>::new();
        for (partition, offset) in places.into_iter().rev() {
            let Partition { topic_id, number, .. } = self.partitions[partition as usize];
            let own = stretches.entry((topic_id, number)).or_default();
            match own.last_mut() {
                Some(stretch) if stretch.start - (offset + 1) <= gap => stretch.start = offset,
                _ => own.push(offset..offset + 1),
            }
        }
        Some(Window { first, last, stretches, by_place: self.by_place.clone() })
    }
}
