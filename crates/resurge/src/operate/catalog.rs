//! A live view of dead letters, which reads each of them once and a page's records only when it is asked for.

use std::collections::BTreeMap;
use std::ops::ControlFlow::Continue;
use std::sync::{Arc, Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::{Duration, Instant};

use resurge_core::letters::{Cursor, Index, Letter, Place, Selection, States, Stored, Summary, Window};
use resurge_core::record::Fetched;

use super::cluster::{Log, unreadable};
use super::state_log::decode;
use super::{DeadLetters, Scan, now};
use crate::Error;

/// Only the newest of more offsets than this are indexed, which keeps the index within 240 MB.
const INDEXED_MAX: i64 = 10_000_000;

/// A search starts no further window after this long, so that its caller can show progress or give up.
const SEARCH_TIME: Duration = Duration::from_millis(300);

/// A search's windows grow to this many letters, or to so few that a decoder can run for each.
const WINDOW_MAX: usize = 1 << 17;
const DECODED_WINDOW_MAX: usize = 64;

/// Reading so many letters takes about as long as a seek past them.
const GAP_MAX: i64 = 2000;

/// A window with more letters than this is read in large fetches, and with no seeks.
const SPARSE_MAX: usize = 1000;

/// An index of [`DeadLetters`] that [`Catalog::refresh`] keeps up to date, at 24 bytes a letter. Queries may run beside
/// a refresh.
pub struct Catalog {
    letters: DeadLetters,
    known: RwLock<Known>,
    /// Each states topic's id, and how far it has been read. Holding this is the right to refresh.
    states_read: Mutex<BTreeMap<Arc<str>, (u128, i64)>>,
}

#[derive(Default)]
struct Known {
    index: Index,
    states: Arc<States>,
    topics: BTreeMap<u32, Arc<str>>,
}

/// Where a page lies among the *candidates*: the letters with the selection's causes, states and times.
#[derive(Clone, Copy, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Page {
    /// How many candidates there are.
    pub candidates: u64,
    /// How many are older than this page.
    pub left: u64,
    /// Where the next page begins; `None` if none is left.
    pub next: Option<Cursor>,
}

impl Catalog {
    /// It is empty until it is refreshed.
    pub fn new(letters: DeadLetters) -> Self {
        Self { letters, known: RwLock::default(), states_read: Mutex::default() }
    }

    /// What it was made from.
    pub fn letters(&self) -> &DeadLetters {
        &self.letters
    }

    fn known(&self) -> RwLockReadGuard<'_, Known> {
        self.known.read().expect("no refresh has panicked")
    }

    fn known_mut(&self) -> RwLockWriteGuard<'_, Known> {
        self.known.write().expect("no refresh has panicked")
    }

    /// Reads the letters and the changes of state that are new, and forgets the letters that are gone. It returns how
    /// many offsets are left out, as only the newest 10,000,000 are indexed.
    pub fn refresh(&self) -> Result<u64, Error> {
        let mut states_read = self.states_read.lock().expect("no refresh has panicked");
        let letters = self.letters.reopen()?;
        let logs = Vec::from_iter(letters.shelves.iter().flat_map(|shelf| &shelf.log));
        let (size, mut kept) = (letters.size().max(INDEXED_MAX as u64), 0);
        let topics = Vec::from_iter(logs.iter().map(|log| {
            let newest = log.bounds.iter().map(|it| {
                let share = i128::from(it.end - it.start) * i128::from(INDEXED_MAX) / i128::from(size);
                kept += share as u64;
                it.end - share as i64..it.end
            });
            Stored {
                topic: log.name.clone(),
                topic_id: Place::identify(&log.name, log.facts.id),
                bounds: newest.collect(),
            }
        }));
        let unread = self.known_mut().index.align(&topics);
        for (Stored { topic, topic_id, .. }, unread) in topics.iter().zip(unread) {
            letters.cluster.read_all(topic, (0..).zip(unread.clone()), |partition, record| {
                let place = Place { topic: topic.clone(), topic_id: *topic_id, partition, offset: record.offset };
                let letter = Letter::read(place, record);
                if !letters.is_others(&letter) {
                    self.known_mut().index.add(&letter);
                }
            })?;
            (0..).zip(unread).for_each(|(partition, it)| self.known_mut().index.pass(*topic_id, partition, it.end));
        }
        let changed = self.read_states(&letters, &mut states_read)?;
        let Known { index, states, topics: names } = &mut *self.known_mut();
        let have_changed = changed.map(|changed| *states = Arc::new(changed)).is_some();
        index.settle(states, have_changed);
        *names = topics.into_iter().map(|it| (it.topic_id, it.topic)).collect();
        Ok(letters.size().saturating_sub(kept))
    }

    /// `None` if nothing has changed.
    fn read_states(
        &self,
        letters: &DeadLetters,
        read: &mut BTreeMap<Arc<str>, (u128, i64)>,
    ) -> Result<Option<States>, Error> {
        let logs = letters.shelves.iter().filter_map(|shelf| letters.cluster.log(&shelf.states.name).transpose());
        let logs = logs.collect::<Result<Vec<Log>, _>>()?;
        let ends = BTreeMap::from_iter(logs.iter().map(|log| (log.name.clone(), (log.facts.id, log.bounds[0].end))));
        if ends == *read {
            return Ok(None);
        }
        let goes_on =
            read.iter().all(|(name, (id, next))| ends.get(name).is_some_and(|it| it.0 == *id && it.1 >= *next));
        let mut states = if goes_on { States::clone(&self.known().states) } else { States::default() };
        for Log { name, bounds, .. } in &logs {
            let start = read.get(name).filter(|_| goes_on).map_or(0, |(_, next)| *next).max(bounds[0].start);
            let _ = letters.cluster.read(name, [(0, start..bounds[0].end)], |_, record| {
                decode(name, record)?.iter().for_each(|change| states.apply(change));
                Ok::<_, Error>(Continue(()))
            })?;
        }
        *read = ends;
        Ok(Some(states))
    }

    /// All letters by cause, as [`DeadLetters::summary`] would have them at the latest refresh.
    pub fn summary(&self) -> Summary {
        self.known().index.summary(now())
    }

    /// How many letters came in each of the last `count` steps of time, the latest last.
    pub fn arrivals(&self, step: Duration, count: u32) -> Vec<u64> {
        self.known().index.arrivals(now(), step, count)
    }

    /// Calls `each` with up to `len` selected letters that are older than `before`, the newest first. The selection's
    /// `limit` plays no part.
    ///
    /// A search of the records' contents may stop short after about 300 ms. It goes on from [`Page::next`].
    pub fn page(
        &self,
        selection: &Selection,
        mut before: Option<Cursor>,
        len: usize,
        mut each: impl FnMut(&Letter<'_>) -> Result<(), Error>,
    ) -> Result<Page, Error> {
        let is_decoded = selection.grep.is_some() && self.letters.decoder.is_some();
        let size_max = if is_decoded { DECODED_WINDOW_MAX } else { WINDOW_MAX };
        let mut size = if selection.needs_records() { SPARSE_MAX.min(size_max) } else { len };
        let (start, mut room) = (Instant::now(), len);
        while room > 0 {
            let gap = if size > SPARSE_MAX { i64::MAX } else { GAP_MAX };
            let known = self.known();
            let Some(window) = known.index.window(selection, before, size, gap) else { break };
            let (states, topics) = (known.states.clone(), known.topics.clone());
            drop(known);
            before = Some(window.last);
            let found = self.search(&window, (&topics, size <= SPARSE_MAX), (selection, &states), room)?;
            for (cursor, (place, record)) in found.into_iter().rev() {
                let letter = Letter::read(place, &record);
                each(&Letter { state: states.of(&letter), ..letter })?;
                room -= 1;
                before = if room == 0 { Some(cursor) } else { before };
            }
            size = (16 * size).min(size_max);
            if start.elapsed() > SEARCH_TIME {
                break;
            }
        }
        let [candidates, left] = [None, before].map(|before| self.known().index.count(selection, before));
        Ok(Page { candidates, left, next: before.filter(|_| left > 0) })
    }

    /// The newest `len` letters of a window that are selected.
    fn search(
        &self,
        window: &Window,
        (topics, is_sparse): (&BTreeMap<u32, Arc<str>>, bool),
        (selection, states): (&Selection, &States),
        len: usize,
    ) -> Result<BTreeMap<Cursor, (Place, Fetched)>, Error> {
        let (picker, kafka, mut found) =
            (self.letters.picker(selection)?, &self.letters.cluster.kafka, BTreeMap::new());
        for (&topic_id, topic) in topics {
            let own = window.stretches.iter().filter(|((id, _), _)| *id == topic_id);
            let own = own.map(|(&(_, partition), stretches)| (partition, stretches.clone()));
            let scan = match is_sparse {
                true => Scan::sparse(kafka, topic, own.collect()),
                false => Scan::new(kafka, topic, own.map(|(partition, whole)| (partition, whole[0].clone()))),
            };
            let failed = |error| unreadable(topic, &error);
            let mut scan = scan.map_err(failed)?;
            while let Some((partition, record)) = scan.next_to_end().map_err(failed)? {
                let place = Place { topic: topic.clone(), topic_id, partition, offset: record.offset };
                let mut letter = Letter::read(place, &record);
                if let Some(cursor) = window.cursor(&letter)
                    && !self.letters.is_others(&letter)
                    && picker.selects(&mut letter, states)?
                {
                    found.insert(cursor, (letter.place, record));
                    if found.len() > len {
                        found.pop_first();
                    }
                }
            }
        }
        Ok(found)
    }
}
