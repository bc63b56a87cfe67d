//! Keeps the status and the dead letters' summary fresh, so that open pages cost Kafka nothing more.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use resurge::operate::{Catalog, Group, Overview, Summary, audit, now};
use serde::Serialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::{Console, Source, Step};
use crate::sync::lock;

/// Members report this often.
const INTERVAL: Duration = Duration::from_secs(2);

/// After a slow look the next waits longer, up to this.
const INTERVAL_MAX: Duration = Duration::from_secs(5);

/// The lag chart goes back this far.
const HISTORY: Duration = Duration::from_secs(900);

/// A page lists this many causes.
const CAUSES_LISTED: usize = 200;

pub struct Watch {
    pub catalog: Catalog,
    /// Holding a lock here is the turn to look, so that no older look overwrites a newer.
    group: Mutex<Option<Group>>,
    letters_turn: Mutex<()>,
    seen: Arc<Mutex<Seen>>,
}

#[derive(Default, Serialize)]
struct Seen {
    status: Look<Value>,
    /// The time, the lag, and how many wait, are parked or are held.
    history: VecDeque<(u64, u64, usize)>,
    letters: Look<Letters>,
    /// How far the first reading of the dead letters has come.
    reading: Option<Step>,
}

/// What was last found out and when, and why the latest try has failed.
#[derive(Serialize)]
struct Look<T> {
    value: Option<T>,
    at: u64,
    error: Option<String>,
}

impl<T> Default for Look<T> {
    fn default() -> Self {
        Self { value: None, at: 0, error: None }
    }
}

impl<T> Look<T> {
    fn take(&mut self, found: Result<T, String>) {
        match found {
            Ok(value) => *self = Self { value: Some(value), at: now().millis(), error: None },
            Err(error) => self.error = Some(error),
        }
    }
}

#[derive(Serialize)]
struct Letters {
    #[serde(flatten)]
    summary: Summary,
    /// How many came in each minute of the last hour.
    arrivals: Vec<u64>,
    unindexed: u64,
}

/// Keeps the most pressing causes, and counts the others' letters as ungrouped.
pub fn shorten(mut summary: Summary) -> Summary {
    let rest = summary.causes.split_off(CAUSES_LISTED.min(summary.causes.len()));
    summary.ungrouped += rest.iter().map(|cause| cause.tally.total).sum::<u64>();
    summary
}

/// An overview whose orders are worded as the commands word them.
fn with_titles(overview: &Overview) -> Value {
    let mut shown = json!(overview);
    for (name, orders) in [("orders", &overview.orders), ("pauses", &overview.pauses)] {
        for (index, order) in orders.iter().enumerate() {
            shown[name][index]["title"] = order.command.to_string().into();
        }
    }
    shown
}

impl Watch {
    pub fn connect(source: &Source) -> Result<Self, resurge::Error> {
        let seen = Arc::<Mutex<Seen>>::default();
        let told = seen.clone();
        let letters =
            source.letters(Arc::default())?.on_progress(move |progress| lock(&told).reading = Some(progress.into()));
        let group = source.has_group().then(|| source.group()).transpose().map(Mutex::new)?;
        Ok(Self { catalog: Catalog::new(letters), group, letters_turn: Mutex::default(), seen })
    }

    pub fn look_at_group(&self, source: &Source) {
        if !source.has_group() {
            return;
        }
        let mut kept = lock(&self.group);
        let tally = lock(&self.seen).letters.value.as_ref().map(|letters| letters.summary.tally);
        // A client that has failed is dropped, with the request that it still holds. A new one also says best what is wrong.
        let group = kept.take().map_or_else(|| source.group(), Ok);
        let found = group.and_then(|group| group.status_with(tally).inspect(|_| *kept = Some(group)));
        let mut found = found.map_err(|error| source.explain(error));
        let (mut seen, time) = (lock(&self.seen), now().millis());
        if let Ok(Overview { notes, lag, waiting, parked, held, .. }) = &mut found {
            notes.iter_mut().for_each(|note| source.secrets.clean(note, 2048));
            seen.history.retain(|(at, ..)| at + HISTORY.as_millis() as u64 >= time);
            seen.history.push_back((time, lag.unwrap_or(0), *waiting + *parked + *held));
        }
        seen.status.take(found.map(|overview| with_titles(&overview)));
    }

    pub fn look_at_letters(&self, source: &Source) {
        let _turn = lock(&self.letters_turn);
        let found = self.catalog.refresh().map_err(|error| source.explain(error)).map(|unindexed| Letters {
            summary: shorten(self.catalog.summary()),
            arrivals: self.catalog.arrivals(Duration::from_secs(60), 60),
            unindexed,
        });
        let mut seen = lock(&self.seen);
        seen.letters.take(found);
        seen.reading = None;
    }
}

/// Each has a thread, so that the status doesn't wait for a million letters to be read.
pub fn start(console: &Arc<Console>) {
    for look in [Watch::look_at_group, Watch::look_at_letters] {
        let console = console.clone();
        std::thread::spawn(move || {
            loop {
                let start = Instant::now();
                look(&console.watch, &console.source);
                std::thread::sleep((2 * start.elapsed()).clamp(INTERVAL, INTERVAL_MAX));
            }
        });
    }
}

pub fn state(console: &Arc<Console>, _: IgnoredAny) -> anyhow::Result<Value> {
    let (source, mut state) = (&console.source, json!(*lock(&console.watch.seen)));
    let settings = &source.config.settings;
    state["now"] = json!(now().millis());
    state["jobs"] = console.jobs.executed();
    state["site"] = json!({
        "group": source.has_group().then_some(&settings.group),
        "topics": settings.topics,
        "dlt": source.dlt,
        "read_only": console.is_read_only,
        "user": audit(None).by,
    });
    Ok(state)
}
