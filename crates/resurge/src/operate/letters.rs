//! Reading dead letters with their states, and writing them off.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use resurge_core::control::Audit;
use resurge_core::letters::{Change, Format, Letter, Marks, Note, Place, Places, Selection, State, States, Summary};
use resurge_core::plan::Plan;
use resurge_core::record::is_topic_name;
use resurge_core::topics::Needed;

use super::cluster::{Cluster, Log};
use super::state_log::{StateLog, decode};
use super::{ExportFile, Group, Progress, now};
use crate::{Config, ConfigError, Error};

/// A change of state covers at most this many letters, which keeps it far below a topic's size limit.
pub(super) const MARKS_MAX: usize = 16_384;

type Decoder = Arc<dyn Fn(&[u8]) -> Result<String, Error> + Send + Sync>;

/// The dead letters of a group, or of any one topic, up to the ends that their topics had when this was opened.
pub struct DeadLetters {
    pub(super) cluster: Arc<Cluster>,
    pub(super) plan: Option<Arc<Plan>>,
    pub(super) shelves: Vec<Shelf>,
    /// Whether a topic was named, so that other groups' letters count too.
    is_named: bool,
    pub(super) file: Option<PathBuf>,
    pub(super) decoder: Option<Decoder>,
}

/// The letters that were stored in one topic.
pub(super) struct Shelf {
    topic: Arc<str>,
    /// `None` if they are read from a file.
    pub log: Option<Log>,
    pub states: Needed,
}

/// Picks the letters of a selection, and counts them against its limit.
pub(super) struct Picker<'a> {
    letters: &'a DeadLetters,
    pub selection: &'a Selection,
    pub picked: u64,
}

impl Picker<'_> {
    /// Gives the letter its state, and returns whether it is selected.
    #[inline]
    pub fn selects(&self, letter: &mut Letter<'_>, states: &States) -> Result<bool, Error> {
        letter.state = states.of(letter);
        if !self.selection.matches(letter) {
            return Ok(false);
        }
        let decoded = if self.selection.grep.is_some() { self.letters.decode(letter.payload.value())? } else { None };
        Ok(self.selection.greps(letter, decoded.as_ref().map(String::as_bytes).or(letter.payload.value())))
    }

    pub fn flow(&self) -> ControlFlow<()> {
        if self.selection.limit.is_some_and(|limit| self.picked >= limit) {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    }
}

impl DeadLetters {
    /// The dead letters of the configured group, or all those of `topic`, for which only `brokers` need be set.
    pub fn open(config: &Config, topic: Option<&str>) -> Result<Self, Error> {
        let Some(topic) = topic else {
            let plan = Arc::new(config.plan()?);
            let letters = Self::of_plan(Arc::new(Cluster::connect(config, &plan.topics[0].name)?), plan.clone())?;
            if letters.shelves.is_empty() {
                let name = &plan.topics[0].policy.ladder.dead_letter_topic;
                tracing::warn!(
                    "the dead-letter topic {name} does not exist; check the group's name, or name one with --dlt"
                );
            }
            return Ok(letters);
        };
        let settings = &config.settings;
        if !is_topic_name(topic) {
            return Err(
                ConfigError::plain(&format!("{topic:?} is not a topic name"), "name a dead-letter topic").into()
            );
        }
        let is_bare = !settings.brokers.trim().is_empty() && (settings.group.is_empty() || settings.topics.is_empty());
        let plan = if is_bare { None } else { Some(Arc::new(config.plan()?)) };
        let cluster = Arc::new(Cluster::connect(config, topic)?);
        let shelves = vec![Shelf::named(&cluster, &topic.into())?];
        Ok(Self { cluster, plan, shelves, is_named: true, file: None, decoder: None })
    }

    pub(super) fn of(group: &Group) -> Result<Self, Error> {
        Self::of_plan(group.cluster.clone(), group.plan.clone())
    }

    fn of_plan(cluster: Arc<Cluster>, plan: Arc<Plan>) -> Result<Self, Error> {
        let ladders = plan.topics.iter().flat_map(|topic| topic.policy.ladders());
        let names = BTreeSet::from_iter(ladders.map(|ladder| &ladder.dead_letter_topic));
        let logs = names.into_iter().filter_map(|name| cluster.log(name).transpose()).collect::<Result<Vec<_>, _>>()?;
        let shelves = logs.into_iter().map(Shelf::of).collect();
        Ok(Self { cluster, plan: Some(plan), shelves, is_named: false, file: None, decoder: None })
    }

    /// The same topics up to the ends that they have now, with those that have come into being.
    pub fn reopen(&self) -> Result<Self, Error> {
        let (cluster, decoder) = (self.cluster.clone(), self.decoder.clone());
        if let Some(plan) = self.plan.clone().filter(|_| !self.is_named) {
            return Ok(Self { decoder, ..Self::of_plan(cluster, plan)? });
        }
        let shelves =
            self.shelves.iter().map(|shelf| Shelf::named(&cluster, &shelf.topic)).collect::<Result<_, _>>()?;
        Ok(Self { cluster, plan: self.plan.clone(), shelves, is_named: true, file: None, decoder })
    }

    /// Takes the letters from an export instead, which may have been repaired. Every line is checked now.
    pub fn from_file(mut self, path: &Path) -> Result<Self, Error> {
        let (mut file, mut topics) = (ExportFile::open(path)?, BTreeSet::new());
        if !path.is_file() {
            return Err(Error::Refused(format!(
                "{} is read more than once, so it must be a plain file",
                path.display()
            )));
        }
        while let Some((line, letter)) = file.read()? {
            if letter.place.topic.is_empty() {
                let remedy = "keep that object as it was exported, since it says which dead letter this repairs";
                return Err(Error::Refused(format!("{}:{line}: it has no `dead_letter`; {remedy}", path.display())));
            }
            topics.insert(letter.place.topic);
        }
        let shelf = |topic: Arc<str>| {
            let replicas = self.cluster.log(&topic)?.map_or(1, |log| log.facts.replicas);
            // A record that was saved and skipped has its state beside its source's dead letters.
            let source = self.plan.iter().flat_map(|plan| &plan.topics).find(|source| source.name == topic);
            let states = Needed::states(source.map_or(&topic, |it| &it.policy.ladder.dead_letter_topic), replicas);
            Ok(Shelf { topic, log: None, states })
        };
        self.shelves = topics.into_iter().map(shelf).collect::<Result<_, Error>>()?;
        Ok(Self { file: Some(path.to_owned()), ..self })
    }

    /// Has `watcher` told how far long operations have come. Only the first is kept.
    pub fn on_progress(self, watcher: impl Fn(Progress<'_>) + Send + Sync + 'static) -> Self {
        self.cluster.watcher.set(Box::new(watcher)).ok();
        self
    }

    /// Has a selection's `grep` search what `decoder` makes of each value.
    pub fn decoding(self, decoder: impl Fn(&[u8]) -> Result<String, Error> + Send + Sync + 'static) -> Self {
        Self { decoder: Some(Arc::new(decoder)), ..self }
    }

    /// What the decoder makes of a value, if there are both.
    pub fn decode(&self, value: Option<&[u8]>) -> Result<Option<String>, Error> {
        self.decoder.as_ref().zip(value).map(|(decoder, value)| decoder(value)).transpose()
    }

    /// The topics that are read.
    pub fn topics(&self) -> impl Iterator<Item = &str> {
        self.shelves.iter().map(|shelf| &*shelf.topic)
    }

    /// How many offsets they have.
    pub(super) fn size(&self) -> u64 {
        self.shelves.iter().flat_map(|it| &it.log).flat_map(|log| &log.bounds).map(|it| it.end.abs_diff(it.start)).sum()
    }

    pub(super) fn picker<'a>(&'a self, selection: &'a Selection) -> Result<Picker<'a>, Error> {
        if let Some(position) =
            selection.positions.iter().find(|it| it.topic.is_empty()).filter(|_| self.shelves.len() > 1)
        {
            let all = Vec::from_iter(self.topics()).join(", ");
            return Err(Error::Refused(format!(
                "the dead letters are in {all}, so write the topic too: TOPIC/{position}"
            )));
        }
        Ok(Picker { letters: self, selection, picked: 0 })
    }

    fn changes(&self, states: &Needed, mut each: impl FnMut(Change)) -> Result<(), Error> {
        let Some(log) = self.cluster.log(&states.name)? else { return Ok(()) };
        let take = |_, record: &_| {
            decode(&log.name, record)?.into_iter().for_each(&mut each);
            Ok::<_, Error>(ControlFlow::Continue(()))
        };
        self.cluster.read(&log.name, log.stretches().take(1), take).map(drop)
    }

    pub(super) fn states(&self, shelf: &Shelf) -> Result<States, Error> {
        let mut states = States::default();
        self.changes(&shelf.states, |change| states.apply(&change)).map(|()| states)
    }

    /// Calls `each` with a shelf's letters that the selection might have, still without their states.
    pub(super) fn walk<E: From<Error>>(
        &self,
        shelf: &Shelf,
        selection: &Selection,
        mut each: impl FnMut(&mut Letter<'_>) -> Result<ControlFlow<()>, E>,
    ) -> Result<ControlFlow<()>, E> {
        if selection.limit == Some(0) {
            return Ok(ControlFlow::Break(()));
        }
        let Some(mut log) = shelf.log.clone() else {
            let mut file = ExportFile::open(self.file.as_ref().expect("a shelf has a log or a file"))?;
            while let Some((_, mut letter)) = file.read()? {
                if letter.place.topic == shelf.topic && each(&mut letter)?.is_break() {
                    return Ok(ControlFlow::Break(()));
                }
            }
            return Ok(ControlFlow::Continue(()));
        };
        self.cluster.narrow(&mut log, selection.since)?;
        let positions = &selection.positions;
        if !positions.is_empty() && positions.iter().all(|it| it.topic.is_empty() || *it.topic == *log.name) {
            for (partition, bounds) in (0..).zip(&mut log.bounds) {
                let offsets = || positions.iter().filter(|it| it.partition == partition).map(|it| it.offset);
                *bounds = offsets().min().unwrap_or(0).max(bounds.start)
                    ..offsets().max().map_or(0, |last| last + 1).min(bounds.end);
            }
        }
        let topic_id = Place::identify(&log.name, log.facts.id);
        if let Some(places) = &selection.among {
            for (partition, bounds) in (0..).zip(&mut log.bounds) {
                let span = places.span(topic_id, partition);
                *bounds = span.start.max(bounds.start)..span.end.min(bounds.end);
            }
        }
        self.cluster.read(&log.name, log.stretches(), |partition, record| {
            let place = Place { topic: log.name.clone(), topic_id, partition, offset: record.offset };
            let mut letter = Letter::read(place, record);
            if self.is_others(&letter) { Ok(ControlFlow::Continue(())) } else { each(&mut letter) }
        })
    }

    /// Groups and topics may share a dead-letter topic.
    #[inline]
    pub(super) fn is_others(&self, letter: &Letter<'_>) -> bool {
        self.plan.as_ref().filter(|_| !self.is_named && letter.format == Format::Resurge).is_some_and(|plan| {
            letter.account.group.as_deref() != Some(&plan.settings.group)
                || letter.account.topic.as_deref().and_then(|topic| plan.index_of(topic)).is_none()
        })
    }

    /// Calls `each` with the selected letters, each partition's in order, and returns how many there were.
    pub fn each<E: From<Error>>(
        &self,
        selection: &Selection,
        mut each: impl FnMut(&Letter<'_>) -> Result<(), E>,
    ) -> Result<u64, E> {
        let mut picker = self.picker(selection)?;
        for shelf in &self.shelves {
            let states = self.states(shelf)?;
            let pick = |letter: &mut Letter<'_>| {
                if picker.selects(letter, &states)? {
                    picker.picked += 1;
                    each(letter)?;
                }
                Ok::<_, E>(picker.flow())
            };
            if self.walk(shelf, selection, pick)?.is_break() {
                break;
            }
        }
        Ok(picker.picked)
    }

    /// The selected letters by cause.
    pub fn summary(&self, selection: &Selection) -> Result<Summary, Error> {
        let (mut summary, time) = (Summary::default(), now());
        self.each(selection, |letter| {
            summary.add(letter, time);
            Ok::<_, Error>(())
        })?;
        Ok(summary.finish())
    }

    /// Each state that an operator has given a letter, the oldest first.
    pub fn history(&self, place: &Place) -> Result<Vec<(State, Audit)>, Error> {
        let mut history = Vec::new();
        for shelf in self.shelves.iter().filter(|shelf| shelf.topic == place.topic) {
            self.changes(&shelf.states, |change| match change.note {
                Note::Mark { state, letters } if letters.has(place) => history.push((state, change.audit)),
                _ => {}
            })?;
        }
        Ok(history)
    }

    /// The letters that [`DeadLetters::discard`] would write off.
    pub fn plan_discard(&self, selection: &Selection) -> Result<Summary, Error> {
        self.plan_pinned_discard(selection).map(|(summary, _)| summary)
    }

    /// The same, with a selection of just those letters, whatever becomes of others before it is used.
    pub fn plan_pinned_discard(&self, selection: &Selection) -> Result<(Summary, Selection), Error> {
        let selection = selection.or_states(&[State::Open, State::FailedAgain]);
        let (mut summary, mut places, time) = (Summary::default(), Places::default(), now());
        let count = self.each(&selection, |letter| {
            summary.add(letter, time);
            places.add(&letter.place);
            Ok::<_, Error>(())
        })?;
        if count == 0 {
            self.check_names(&selection)?;
        }
        Ok((summary.finish(), selection.pinned_to(places)))
    }

    /// Refuses positions or causes that no letter has in any state, which are typing mistakes and not work that is done.
    pub(super) fn check_names(&self, selection: &Selection) -> Result<(), Error> {
        let mut named = Selection::default();
        (named.positions, named.causes, named.limit) = (selection.positions.clone(), selection.causes.clone(), Some(1));
        if (named.positions.is_empty() && named.causes.is_empty()) || self.summary(&named)?.tally.total > 0 {
            return Ok(());
        }
        Err(Error::Refused("no dead letter has that position or cause; `resurge dlt list` shows both".to_owned()))
    }

    /// Writes off the selected letters, by default those that are open or have failed again, and returns how many.
    ///
    /// They stay in their topic, and can still be redriven.
    pub fn discard(&self, selection: &Selection, audit: &Audit) -> Result<u64, Error> {
        let selection = selection.or_states(&[State::Open, State::FailedAgain]);
        let mut picker = self.picker(&selection)?;
        for shelf in &self.shelves {
            let mut log = StateLog::open(&self.cluster, &shelf.states, new_run(), audit)?;
            let (mut marks, mut count) = (Marks::default(), 0);
            let flow = self.walk(shelf, &selection, |letter| {
                if picker.selects(letter, &log.states)? {
                    marks.add(&letter.place);
                    (picker.picked, count) = (picker.picked + 1, count + 1);
                    if count % MARKS_MAX == 0 {
                        log.mark(State::Discarded, std::mem::take(&mut marks))?;
                    }
                }
                Ok::<_, Error>(picker.flow())
            })?;
            if count % MARKS_MAX > 0 {
                log.mark(State::Discarded, marks)?;
            }
            if flow.is_break() {
                break;
            }
        }
        Ok(picker.picked)
    }
}

/// Small enough for any reader of JSON.
pub(super) fn new_run() -> u64 {
    fastrand::u64(1..1 << 53)
}

impl Shelf {
    fn named(cluster: &Cluster, topic: &Arc<str>) -> Result<Self, Error> {
        let missing = || Error::Topic(format!("the topic {topic} does not exist; check its name"));
        cluster.log(topic)?.map(Self::of).ok_or_else(missing)
    }

    fn of(log: Log) -> Self {
        Self { topic: log.name.clone(), states: Needed::states(&log.name, log.facts.replicas), log: Some(log) }
    }
}
