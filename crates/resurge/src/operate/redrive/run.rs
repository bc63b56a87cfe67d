//! One redrive under way. Letters go in batches, and each is marked once it is stored, so a kill repeats one at most.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use resurge_core::journal::{self, HEADER};
use resurge_core::letters::{Letter, Marks, Outcomes, Pace, Place, REDRIVEN_HEADER, State};
use resurge_core::record::{Header, Source};
use resurge_core::topics::{self, Role};
use resurge_kafka::Purpose;

use super::{Ending, RedrivePlan, Redriven, source_of};
use crate::Error;
use crate::operate::cluster::unwritable;
use crate::operate::letters::{MARKS_MAX, new_run};
use crate::operate::outcomes::Tracker;
use crate::operate::sender::WRITE_LIMIT;
use crate::operate::state_log::StateLog;
use crate::operate::{DeadLetters, Group, Sender, now};
use crate::runtime::startup::{self, BATCH_BYTES_MAX};

/// A batch ends after this long, or at this size.
const BATCH_TIME: Duration = Duration::from_millis(200);
const BATCH_BYTES: usize = 16 << 20;

/// How often it looks whether the group runs.
const SURVEY_INTERVAL: Duration = Duration::from_secs(5);

/// The pause between two looks at the outcomes, while there is nothing else to do.
const WATCH_INTERVAL: Duration = Duration::from_millis(100);

/// It says what it waits for after this long.
const PATIENCE: Duration = Duration::from_secs(3);

/// Where a source's letters go.
struct Target {
    topic: Arc<str>,
    partitions: i32,
    way: Way,
}

enum Way {
    /// As a record of its own, which every group of the topic reads.
    Plain,
    /// As a request in the journal of this source, for this addressee.
    Request(Source, u64),
    /// As a hop in the first tier of this source, which may be one that the brokers stamp.
    Hop(Source, bool),
}

fn takes_records(group: &Group) -> Result<bool, Error> {
    Ok(group.evidence()?.takes_records(&group.plan, now()))
}

pub(super) struct Run<'a> {
    letters: &'a DeadLetters,
    plan: &'a RedrivePlan,
    pub id: u64,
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
    began: Instant,
    ending: Ending,
}

impl<'a> Run<'a> {
    pub fn new(letters: &'a DeadLetters, plan: &'a RedrivePlan) -> Result<Self, Error> {
        let (cluster, id) = (&letters.cluster, new_run());
        let (mut targets, mut limits, mut room) = (Vec::new(), Vec::new(), u64::MAX);
        if let Some(to) = &plan.options.to {
            let facts = startup::inspect(cluster.lookup(), cluster.admin(), to, Duration::ZERO);
            limits.extend(facts.map_err(|error| unwritable(to, &error))?.message_bytes());
            targets.push(Some(Target { topic: to.as_str().into(), partitions: 0, way: Way::Plain }));
        }
        if let Some(group) = &plan.group {
            group.provide_letter_topics()?;
            let (needed, is_share) = (topics::needed(&group.plan, &group.sources), group.plan.settings.is_share());
            let has_index = !is_share && group.plan.topics.iter().any(|topic| topic.journal.is_some());
            room = if has_index { group.plan.slots_max() } else { u64::MAX };
            // Outcomes are followed only through the tiers that exist by now.
            let retries = needed.iter().filter(|it| matches!(it.role, Role::Tier | Role::Retry));
            let logs = retries.map(|needed| cluster.provide(needed)).collect::<Result<Vec<_>, _>>()?;
            for (topic, source) in group.plan.topics.iter().enumerate() {
                let (name, facts) = (&group.plan.settings.group, &group.sources[topic]);
                let first_tier = group.plan.tiers[source.tiers.clone()].first().map(|tier| &tier.name);
                let own = source.journal.as_ref().map(|journal| &journal.topic).or(first_tier);
                let log = logs.iter().find(|log| Some(&log.name) == own).cloned();
                limits.extend(log.as_ref().and_then(|log| log.facts.message_bytes()));
                let current = Source::new(name, source.name.clone(), facts.id, 0);
                targets.push(log.map(|log| Target {
                    partitions: if is_share || source.is_tiered { log.facts.partitions } else { facts.partitions }
                        as i32,
                    topic: log.name,
                    way: match first_tier {
                        Some(_) => Way::Hop(current, facts.is_append_time()),
                        None => Way::Request(current, journal::addressee(&source.name, name)),
                    },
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
            began: Instant::now(),
            ending: Ending::Complete,
            letters,
            plan,
            id,
            targets,
            room,
        })
    }

    pub fn goes_on(&self) -> bool {
        self.ending == Ending::Complete
    }

    fn is_out_of_time(&self) -> bool {
        self.plan.options.wait.is_some_and(|limit| self.began.elapsed() >= limit)
            || self.plan.options.stop.load(Ordering::Relaxed)
    }

    fn has_room(&self) -> bool {
        let (Outcomes { succeeded, failed_again, .. }, is_guarded) =
            (self.outcomes, self.survey.0 && !self.plan.options.force);
        let allowed = self.room.saturating_add(succeeded + failed_again);
        self.sent + (self.batch.len() as u64)
            < if is_guarded { allowed.min(self.pace.allowance(&self.outcomes)) } else { allowed }
    }

    /// Waits for the group and the rate to allow one more, and returns whether it had to.
    pub fn wait_for_room(&mut self, log: &mut StateLog) -> Result<bool, Error> {
        let (mut has_waited, mut idle) = (false, Duration::ZERO);
        while self.goes_on() {
            let wait = if self.is_out_of_time() {
                self.ending = Ending::OutOfTime;
                break;
            } else if !self.has_room() {
                idle += WATCH_INTERVAL;
                if idle == PATIENCE {
                    tracing::info!(
                        "{} of those sent are yet to end, and no more go until some do; `resurge status` shows what they wait \
                         for, and --force doesn't wait",
                        self.outcomes.pending
                    );
                }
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

    pub fn send(&mut self, letter: &Letter<'_>) -> Result<(), Error> {
        let source = self.plan.group.as_ref().map_or(Ok(0), |group| source_of(group, letter))?;
        let Target { topic, partitions, way } = self.targets[source].as_ref().expect("it has a retry topic");
        let (settings, same) = (self.plan.group.as_ref().map(|group| &group.plan.settings), letter.account.partition);
        fn with<'a>(
            own: impl Iterator<Item = Header<'a>>,
            name: &'a str,
            value: &'a [u8],
        ) -> impl Iterator<Item = Header<'a>> {
            own.chain([Header { name: name.as_bytes(), value: Some(value) }])
        }
        let sent = match (way, settings) {
            (Way::Request(source, addressee), Some(settings)) => {
                let number =
                    if settings.is_share() { fastrand::i32(0..*partitions) } else { same.unwrap_or(0) % partitions };
                let entry = letter.request(source, *addressee, self.id, settings.is_share());
                self.sender.send((topic, Some(number)), letter.payload, with(letter.own_headers(), HEADER, &entry))
            }
            (Way::Hop(source, is_append_time), Some(settings)) => {
                let headers = letter.hop_headers(source, (&settings.group, *is_append_time), self.id, now());
                self.sender.send((topic, same.filter(|number| number < partitions)), letter.payload, headers.iter())
            }
            _ => {
                let own = letter.own_headers().filter(|header| header.name != REDRIVEN_HEADER.as_bytes());
                let count = letter.account.redrives.saturating_add(1).to_string();
                self.sender.send((topic, None), letter.payload, with(own, REDRIVEN_HEADER, count.as_bytes()))
            }
        };
        let number = sent.map_err(|error| unwritable(topic, &error))?;
        self.batch.push((letter.place.clone(), number));
        self.batch_bytes += letter.payload.size();
        Ok(())
    }

    #[inline]
    pub fn end_batch_if_due(&mut self, log: &mut StateLog) -> Result<(), Error> {
        let is_due = self.batch.len() >= MARKS_MAX
            || self.batch_bytes >= BATCH_BYTES
            || self.batch_began.elapsed() >= BATCH_TIME;
        if is_due { self.end_batch(log) } else { Ok(()) }
    }

    /// Marks what is stored of the batch, which also shows other redrives that this one is alive.
    pub fn end_batch(&mut self, log: &mut StateLog) -> Result<(), Error> {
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
            let first = failed.map(|place| format!(". It failed first for {place}")).unwrap_or_default();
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

    pub fn finish(mut self) -> Result<Redriven, Error> {
        let (plan, sent) = (self.plan, self.sent);
        let is_followed = plan.options.wait.is_some() || self.ending == Ending::MostFailAgain;
        let (Some(group), Some(mut tracker), true) = (&plan.group, self.tracker.take(), is_followed) else {
            return Ok(Redriven { sent, ending: self.ending, outcomes: None });
        };
        loop {
            self.outcomes = tracker.refresh(group, sent)?;
            if self.outcomes.pending == 0 || plan.options.wait.is_none() || self.is_out_of_time() {
                break;
            }
            self.letters.cluster.tell(&format!("waiting; {}", self.describe()), sent - self.outcomes.pending, sent);
            std::thread::sleep(WATCH_INTERVAL);
        }
        let outcomes = self.outcomes.with_saved(tracker.saved(group)?);
        let ending = match self.ending {
            Ending::Complete if outcomes.pending > 0 => Ending::OutOfTime,
            Ending::Complete if outcomes.are_mostly_failures() && !plan.options.force => Ending::MostFailAgain,
            ending => ending,
        };
        Ok(Redriven { sent, ending, outcomes: Some(outcomes) })
    }
}
