//! Sending dead letters back: to their group's retry topics, or to any topic.
//!
//! Letters go in batches. Each is marked once it is stored, so a kill repeats one batch at most.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use resurge_core::control::Audit;
use resurge_core::journal::{self, HEADER};
use resurge_core::letters::{Letter, Marks, Note, Outcomes, Pace, Place, REDRIVEN_HEADER, Selection, State, Summary};
use resurge_core::record::{Header, is_topic_name};
use resurge_core::settings::Rate;
use resurge_core::topics::{self, Role};
use resurge_kafka::Purpose;
use serde::Serialize;

use super::cluster::unwritable;
use super::letters::{MARKS_MAX, new_run};
use super::outcomes::Tracker;
use super::sender::WRITE_LIMIT;
use super::state_log::StateLog;
use super::{DeadLetters, Group, Sender, now};
use crate::Error;
use crate::runtime::startup::{self, BATCH_BYTES_MAX};

/// A batch ends after this long, or at this size.
const BATCH_TIME: Duration = Duration::from_millis(200);
const BATCH_BYTES: usize = 16 << 20;

/// How often it looks whether the group runs.
const SURVEY_INTERVAL: Duration = Duration::from_secs(5);

/// The pause between two looks at the outcomes, while there is nothing else to do.
const WATCH_INTERVAL: Duration = Duration::from_millis(100);

/// How to redrive.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Redrive {
    /// A topic to send to, which every group of that topic then reads. `None` sends to the failed group alone.
    pub to: Option<String>,
    /// The most to send in a time.
    pub rate: Option<Rate>,
    /// How long to wait for the outcomes once all are sent.
    pub wait: Option<Duration>,
    /// A letter whose record has been redriven this often is left alone. Default: 5.
    pub max_redrives: u32,
    /// Whether to go on though most fail again, and not to wait for the first outcomes.
    pub force: bool,
}

impl Default for Redrive {
    fn default() -> Self {
        Self { to: None, rate: None, wait: None, max_redrives: 5, force: false }
    }
}

/// What a redrive would do.
#[derive(Serialize)]
#[non_exhaustive]
pub struct RedrivePlan {
    /// The letters that it would send.
    pub selected: Summary,
    /// How many more are selected, and have reached `max_redrives`.
    pub capped: u64,
    /// Where they would go, and what to know of that, in sentences.
    pub effects: Vec<String>,
    #[serde(skip)]
    selection: Selection,
    #[serde(skip)]
    options: Redrive,
    /// `None` with `to`.
    #[serde(skip)]
    group: Option<Group>,
}

/// Why a redrive ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Ending {
    /// All were sent.
    Complete,
    /// Most failed again.
    MostFailAgain,
    /// No member takes records, and the retry topics hold as many as one has memory for.
    Full,
    /// It was held up for so long that another redrive took its turn.
    Overtaken,
}

/// What a redrive has done.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Redriven {
    /// How many were sent.
    pub sent: u64,
    /// Why it ended.
    pub ending: Ending,
    /// What has become of them, if it waited or was stopped for that.
    #[serde(flatten)]
    pub outcomes: Option<Outcomes>,
}

/// Where a source's letters go.
struct Target {
    topic: Arc<str>,
    addressee: u64,
    partitions: i32,
}

fn takes_records(group: &Group) -> Result<bool, Error> {
    let (evidence, time) = (group.evidence()?, now());
    let pauses = evidence.pauses();
    Ok(evidence.has_members(time) && group.plan.topics.iter().all(|topic| pauses.of(&topic.name, None, time).is_none()))
}

impl DeadLetters {
    /// Checks a redrive, and counts what it would send: by default the open letters, and also those that have failed
    /// again if they are named by position or come from a file.
    pub fn plan_redrive(&self, selection: &Selection, options: &Redrive) -> Result<RedrivePlan, Error> {
        let is_chosen = self.file.is_some() || !selection.positions.is_empty();
        let selection =
            selection.or_states(if is_chosen { &[State::Open, State::FailedAgain] } else { &[State::Open] });
        let (group, effects) = self.check_destination(options)?;
        let (mut picker, mut selected, mut capped, time) = (self.picker(&selection)?, Summary::default(), 0, now());
        for shelf in &self.shelves {
            let mut states = self.states(shelf)?;
            let flow = self.walk(shelf, &selection, |letter| {
                if !picker.selects(letter, &states)? {
                } else if letter.account.redrives >= options.max_redrives {
                    capped += 1;
                } else {
                    group.iter().try_for_each(|group| source_of(group, letter).map(drop))?;
                    self.file.iter().for_each(|_| states.assume(&letter.place, State::Redriven));
                    selected.add(letter, time);
                    picker.picked += 1;
                }
                Ok::<_, Error>(picker.flow())
            })?;
            if flow.is_break() {
                break;
            }
        }
        Ok(RedrivePlan { selected: selected.finish(), capped, effects, selection, options: options.clone(), group })
    }

    fn check_destination(&self, options: &Redrive) -> Result<(Option<Group>, Vec<String>), Error> {
        let refuse = |message: String| Err(Error::Refused(message));
        let Some(to) = &options.to else {
            let Some(plan) = self.plan.clone() else {
                return refuse("no group is configured to send them to; name a topic with --to".to_owned());
            };
            let group = Group::on(self.cluster.clone(), plan)?;
            let name = group.plan.settings.group.escape_debug();
            let mut effects = vec![format!(
                "They go to the group {name} alone, with fresh attempts, after the newer records of their keys."
            )];
            let idle = "The group is paused or has no member, so they wait in its retry topic, and nothing stops them if they fail again.";
            effects.extend((!takes_records(&group)?).then(|| idle.to_owned()));
            return Ok((Some(group), effects));
        };
        let retry_topics = self.plan.iter().flat_map(|plan| &plan.topics).flat_map(|topic| &topic.journal);
        if !is_topic_name(to) || self.cluster.log(&to.as_str().into())?.is_none() {
            refuse(format!("the topic {to:?} does not exist; check --to, or create it"))
        } else if self
            .topics()
            .filter(|_| self.file.is_none())
            .chain(retry_topics.map(|it| &*it.topic))
            .any(|own| own == to)
        {
            refuse(format!("{to} is a dead-letter or retry topic; name the source topic, or leave --to out"))
        } else if options.wait.is_some() {
            refuse(
                "--wait can't follow records that go to a topic; leave it out, and watch `resurge dlt summary`"
                    .to_owned(),
            )
        } else {
            Ok((
                None,
                vec![format!("They go to the topic {to}, partitioned by key, so every group that reads it gets them.")],
            ))
        }
    }

    /// Carries out a plan. It waits while another redrive of the same topic runs, and then leaves out what that sent.
    pub fn redrive(&self, plan: &RedrivePlan, audit: &Audit) -> Result<Redriven, Error> {
        let total = plan.selected.tally.total;
        if total == 0 {
            return Ok(Redriven {
                sent: 0,
                ending: Ending::Complete,
                outcomes: plan.options.wait.map(|_| Outcomes::default()),
            });
        }
        let (mut run, mut picker) = (Run::new(self, plan)?, self.picker(&plan.selection)?);
        for shelf in &self.shelves {
            let mut log = StateLog::open(&self.cluster, &shelf.states, run.id, audit)?;
            log.take_turn()?;
            let flow = self.walk(shelf, &plan.selection, |letter| {
                let is_selected = |log: &StateLog, letter: &mut Letter<'_>| {
                    Ok::<_, Error>(
                        picker.selects(letter, &log.states)? && letter.account.redrives < plan.options.max_redrives,
                    )
                };
                // It may be discarded while this waits.
                if is_selected(&log, letter)?
                    && (!run.wait_for_room(&mut log)? || is_selected(&log, letter)?)
                    && run.goes_on()
                {
                    run.send(letter)?;
                    self.file.iter().for_each(|_| log.states.assume(&letter.place, State::Redriven));
                    picker.picked += 1;
                }
                run.end_batch_if_due(&mut log)?;
                Ok::<_, Error>(if run.goes_on() { picker.flow() } else { ControlFlow::Break(()) })
            });
            let ended = run.end_batch(&mut log).and_then(|()| log.write(Note::End));
            if flow.and_then(|flow| ended.map(|()| flow))?.is_break() {
                break;
            }
        }
        run.finish()
    }
}

/// The index of a letter's source, if it can go to this group.
fn source_of(group: &Group, letter: &Letter<'_>) -> Result<usize, Error> {
    let (place, name) = (&letter.place, &group.plan.settings.group);
    let topic =
        letter.account.topic.as_deref().and_then(|topic| group.plan.topic_index(topic)).filter(|_| letter.is_of(name));
    match topic.map(|topic| (topic, &group.plan.topics[topic])) {
        Some((topic, plan)) if plan.journal.is_some() => Ok(topic),
        Some((_, plan)) => Err(Error::Refused(format!(
            "a redrive to one group goes through its retry topic, and {0} has layout = \"none\"; switch to \"journal\", or \
             send to every group with --to {0}",
            plan.name
        ))),
        None => Err(Error::Refused(format!(
            "{place} is not resurge's dead letter of the group {name:?} and one of its topics; send it to a topic with --to, \
             or select others"
        ))),
    }
}

struct Run<'a> {
    letters: &'a DeadLetters,
    plan: &'a RedrivePlan,
    id: u64,
    /// By source, or the one of `to`.
    targets: Vec<Option<Target>>,
    sender: Sender,
    /// The letters of the batch under way, each with its write's number.
    batch: Vec<(Place, usize)>,
    batch_bytes: usize,
    batch_began: Instant,
    sent: u64,
    pace: Pace,
    tracker: Option<Tracker>,
    outcomes: Outcomes,
    /// Whether the group takes records, and when that was last found out.
    survey: (bool, Instant),
    /// How many the retry topics have room for while it doesn't.
    room: u64,
    ending: Ending,
}

impl<'a> Run<'a> {
    fn new(letters: &'a DeadLetters, plan: &'a RedrivePlan) -> Result<Self, Error> {
        let (cluster, id) = (&letters.cluster, new_run());
        let (mut targets, mut limits, mut room) = (Vec::new(), Vec::new(), u64::MAX);
        if let Some(to) = &plan.options.to {
            let facts = startup::inspect(cluster.lookup(), cluster.admin(), to, Duration::ZERO);
            limits.extend(facts.map_err(|error| unwritable(to, &error))?.message_bytes());
            targets.push(Some(Target { topic: to.as_str().into(), addressee: 0, partitions: 0 }));
        }
        if let Some(group) = &plan.group {
            group.provide_letter_topics()?;
            let (needed, is_share) = (topics::needed(&group.plan, &group.sources), group.plan.settings.is_share());
            room = if is_share { u64::MAX } else { group.plan.slots_max() };
            for (topic, source) in group.plan.topics.iter().enumerate() {
                let is_own = |it: &&topics::Needed| {
                    it.role == Role::Retry && source.journal.iter().any(|own| own.topic == it.name)
                };
                let log = needed.iter().find(is_own).map(|needed| cluster.provide(needed)).transpose()?;
                limits.extend(log.as_ref().and_then(|log| log.facts.message_bytes()));
                targets.push(log.map(|log| Target {
                    addressee: journal::addressee(&source.name, &group.plan.settings.group),
                    partitions: if is_share { log.facts.partitions } else { group.sources[topic].partitions } as i32,
                    topic: log.name,
                }));
                // This also refuses a retry topic that is another group's.
                let contents = group.contents(topic, None, &Default::default(), |_| (!is_share).then_some(()))?;
                room = room.saturating_sub(contents.values().map(|it| it.iter().count() as u64).sum());
            }
        }
        let batch_bytes = limits.into_iter().map(|limit| (limit / 2).max(1)).fold(BATCH_BYTES_MAX, u64::min);
        let purpose = if plan.group.is_some() { Purpose::Journals } else { Purpose::Outputs };
        Ok(Self {
            sender: Sender::new(&cluster.kafka, purpose, batch_bytes)?,
            tracker: plan.group.as_ref().map(|group| Tracker::new(group, id)).transpose()?,
            survey: (plan.group.as_ref().map_or(Ok(false), takes_records)?, Instant::now()),
            pace: Pace::new(plan.selected.tally.total, plan.options.rate),
            batch: Vec::new(),
            batch_bytes: 0,
            batch_began: Instant::now(),
            sent: 0,
            outcomes: Outcomes::default(),
            ending: Ending::Complete,
            letters,
            plan,
            id,
            targets,
            room,
        })
    }

    fn goes_on(&self) -> bool {
        self.ending == Ending::Complete
    }

    fn has_room(&self) -> bool {
        let (Outcomes { succeeded, failed_again, .. }, is_guarded) =
            (self.outcomes, self.survey.0 && !self.plan.options.force);
        let allowed = self.room.saturating_add(succeeded + failed_again);
        self.sent + (self.batch.len() as u64)
            < if is_guarded { allowed.min(self.pace.allowance(&self.outcomes)) } else { allowed }
    }

    /// Waits for the group and the rate to allow one more, and returns whether it had to.
    fn wait_for_room(&mut self, log: &mut StateLog) -> Result<bool, Error> {
        let mut has_waited = false;
        while self.goes_on() {
            let wait = if !self.has_room() {
                self.end_batch(log)?;
                if !self.has_room() && !self.survey.0 && self.sent >= self.room {
                    self.ending = Ending::Full;
                }
                if self.has_room() { Duration::ZERO } else { WATCH_INTERVAL }
            } else if let Some(Err(wait)) = self.plan.options.rate.map(|_| self.pace.take(now())) {
                self.end_batch_if_due(log)?;
                wait.min(WATCH_INTERVAL)
            } else {
                break;
            };
            std::thread::sleep(wait);
            has_waited = true;
        }
        Ok(has_waited)
    }

    fn send(&mut self, letter: &Letter<'_>) -> Result<(), Error> {
        let source = self.plan.group.as_ref().map_or(Ok(0), |group| source_of(group, letter))?;
        let Target { topic, addressee, partitions } = self.targets[source].as_ref().expect("it has a retry topic");
        let (name, value, partition) = match &self.plan.group {
            Some(group) => {
                let is_share = group.plan.settings.is_share();
                let number = if is_share {
                    fastrand::i32(0..*partitions)
                } else {
                    letter.account.partition.unwrap_or(0) % partitions
                };
                (HEADER, letter.request(*addressee, self.id, is_share), Some(number))
            }
            None => (REDRIVEN_HEADER, letter.account.redrives.saturating_add(1).to_string().into_bytes(), None),
        };
        let own =
            letter.own_headers().filter(|header| partition.is_some() || header.name != REDRIVEN_HEADER.as_bytes());
        let headers = own.chain([Header { name: name.as_bytes(), value: Some(&value) }]);
        let number =
            self.sender.send((topic, partition), letter.payload, headers).map_err(|error| unwritable(topic, &error))?;
        self.batch.push((letter.place.clone(), number));
        self.batch_bytes += letter.payload.size();
        Ok(())
    }

    #[inline]
    fn end_batch_if_due(&mut self, log: &mut StateLog) -> Result<(), Error> {
        let is_due = self.batch.len() >= MARKS_MAX
            || self.batch_bytes >= BATCH_BYTES
            || self.batch_began.elapsed() >= BATCH_TIME;
        if is_due { self.end_batch(log) } else { Ok(()) }
    }

    /// Marks what is stored of the batch, which also shows other redrives that this one is alive.
    fn end_batch(&mut self, log: &mut StateLog) -> Result<(), Error> {
        let stored = self.sender.wait(0, WRITE_LIMIT);
        let (mut marks, mut failed) = (Marks::default(), None);
        self.sender.failed.sort_unstable_by_key(|(number, _)| *number);
        for (place, number) in self.batch.drain(..).filter(|_| self.sender.unconfirmed() == 0) {
            match self.sender.failed.binary_search_by_key(&number, |(number, _)| *number) {
                Ok(_) => _ = failed.get_or_insert(place),
                Err(_) => {
                    marks.add(&place);
                    self.sent += 1;
                }
            }
        }
        log.mark(State::Redriven, marks)?;
        stored.map_err(|error| {
            let topics = Vec::from_iter(self.targets.iter().flatten().map(|it| &*it.topic)).join(" or ");
            let first = failed.map(|place| format!(", first for {place}")).unwrap_or_default();
            Error::Kafka(format!(
                "{}{first}; {} were sent, and a new redrive goes on with the rest",
                unwritable(&topics, &error),
                self.sent
            ))
        })?;
        if !log.has_turn() {
            self.ending = Ending::Overtaken;
        }
        self.watch()?;
        self.letters.cluster.tell(
            &format!("redriving; {}", self.describe()),
            self.sent,
            self.plan.selected.tally.total,
        );
        (self.batch_bytes, self.batch_began) = (0, Instant::now());
        Ok(())
    }

    fn describe(&self) -> String {
        let Outcomes { succeeded, failed_again, .. } = self.outcomes;
        format!("{succeeded} succeeded, {failed_again} failed again")
    }

    fn watch(&mut self) -> Result<(), Error> {
        let (Some(group), Some(tracker)) = (&self.plan.group, &mut self.tracker) else { return Ok(()) };
        if self.survey.1.elapsed() >= SURVEY_INTERVAL {
            self.survey = (takes_records(group)?, Instant::now());
        }
        if self.survey.0 {
            self.outcomes = tracker.refresh(group, self.sent)?;
        }
        if self.pace.is_futile(&self.outcomes) && !self.plan.options.force && self.sent < self.plan.selected.tally.total
        {
            self.ending = Ending::MostFailAgain;
        }
        Ok(())
    }

    fn finish(mut self) -> Result<Redriven, Error> {
        let start = Instant::now();
        let mut outcomes = (self.ending == Ending::MostFailAgain).then_some(self.outcomes);
        while let (Some(limit), Some(group), Some(tracker)) =
            (self.plan.options.wait, &self.plan.group, &mut self.tracker)
        {
            self.outcomes = *outcomes.insert(tracker.refresh(group, self.sent)?);
            if self.outcomes.pending == 0 || start.elapsed() >= limit {
                break;
            }
            self.letters.cluster.tell(
                &format!("waiting; {}", self.describe()),
                self.sent - self.outcomes.pending,
                self.sent,
            );
            std::thread::sleep(WATCH_INTERVAL);
        }
        Ok(Redriven { sent: self.sent, ending: self.ending, outcomes })
    }
}
