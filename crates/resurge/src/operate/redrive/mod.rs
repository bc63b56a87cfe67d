//! Sending dead letters back: to their group's retry topics, or to any topic.

mod run;

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use resurge_core::control::{Audit, Scope};
use resurge_core::letters::{Letter, Note, Outcomes, Places, Selection, State, Summary};
use resurge_core::plan::Plan;
use resurge_core::record::is_topic_name;
use resurge_core::settings::Rate;
use serde::Serialize;

use super::state_log::StateLog;
use super::{DeadLetters, Group, now};
use crate::Error;
use run::Run;

/// How to redrive.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Redrive {
    /// A topic to send to, which every group of that topic then reads. `None` sends to the failed group alone.
    pub to: Option<String>,
    /// The most to send in a time.
    pub rate: Option<Rate>,
    /// Whether to wait for the outcomes, and how long the whole redrive may then take.
    pub wait: Option<Duration>,
    /// A letter whose record has been redriven this often is left alone. Default: 5.
    pub max_redrives: u32,
    /// Whether to go on though most fail again, and not to wait for the first outcomes.
    pub force: bool,
    /// Once this is set, the redrive ends as if `wait` had run out.
    pub stop: Arc<AtomicBool>,
}

impl Default for Redrive {
    fn default() -> Self {
        Self { to: None, rate: None, wait: None, max_redrives: 5, force: false, stop: Arc::default() }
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
    places: Places,
    #[serde(skip)]
    options: Redrive,
    /// `None` with `to`.
    #[serde(skip)]
    group: Option<Group>,
}

impl RedrivePlan {
    /// A plan that sends no letter but those that it has counted, whatever becomes of others before it is carried out.
    pub fn pinned(self) -> Self {
        Self { selection: self.selection.pinned_to(self.places.clone()), ..self }
    }
}

/// Why a redrive ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Ending {
    /// All were sent.
    Complete,
    /// Most failed again. The rest, if any, weren't sent.
    MostFailAgain,
    /// No member takes records, and the retry topics hold as many as one has memory for.
    Full,
    /// `wait` ran out, before all were sent or before all had ended.
    OutOfTime,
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

impl DeadLetters {
    /// Checks a redrive, and counts what it would send: by default the open letters, and also those that have failed
    /// again if they are named by position or come from a file.
    pub fn plan_redrive(&self, selection: &Selection, options: &Redrive) -> Result<RedrivePlan, Error> {
        let is_chosen = self.file.is_some() || !selection.positions.is_empty();
        let selection =
            selection.or_states(if is_chosen { &[State::Open, State::FailedAgain] } else { &[State::Open] });
        let (group, effects) = self.check_destination(options)?;
        let (mut picker, mut selected, mut capped, time) = (self.picker(&selection)?, Summary::default(), 0, now());
        let mut places = Places::default();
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
                    places.add(&letter.place);
                    picker.picked += 1;
                }
                Ok::<_, Error>(picker.flow())
            })?;
            if flow.is_break() {
                break;
            }
        }
        if picker.picked + capped == 0 {
            self.check_names(&selection)?;
        }
        Ok(RedrivePlan {
            selected: selected.finish(),
            capped,
            effects,
            selection,
            places,
            options: options.clone(),
            group,
        })
    }

    fn check_destination(&self, options: &Redrive) -> Result<(Option<Group>, Vec<String>), Error> {
        let refuse = |message: String| Err(Error::Refused(message));
        let Some(to) = &options.to else {
            let Some(plan) = self.plan.clone() else {
                return refuse("no group is configured to send them to; name a topic with --to".to_owned());
            };
            let group = Group::on(self.cluster.clone(), plan)?;
            let name = group.plan.settings.group.escape_debug();
            let mut effects = vec![match group.plan.tiers.iter().find(|tier| tier.delay.is_some()) {
                Some(tier) => format!(
                    "They go to the group {name} through {}, with fresh attempts. Any other service that reads that topic gets them too.",
                    tier.name
                ),
                None => format!(
                    "They go to the group {name} alone, with fresh attempts, after the newer records of their keys."
                ),
            }];
            let idle = "The group is paused or has no member, so they wait in its retry topic, and nothing stops them if they fail again.";
            let evidence = group.evidence()?;
            if evidence.takes_records(&group.plan, now()) {
                let pauses = group.pauses_in(&Scope::default(), &evidence);
                effects.extend(
                    pauses.iter().map(|it| format!("Those under this pause wait, and can hold up the rest: {it}.")),
                );
            } else {
                effects.push(idle.to_owned());
            }
            return Ok((Some(group), effects));
        };
        if !is_topic_name(to) || self.cluster.log(&to.as_str().into())?.is_none() {
            refuse(format!("the topic {to:?} does not exist; check --to, or create it"))
        } else if self.is_own_topic(to) {
            refuse(format!(
                "{to} is a dead-letter, states, retry or control topic; name the source topic, or leave --to out"
            ))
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

    fn is_own_topic(&self, name: &str) -> bool {
        let is_planned = |plan: &Arc<Plan>| {
            *plan.control_topic == *name
                || plan.tiers.iter().any(|tier| *tier.name == *name)
                || plan.topics.iter().flat_map(|topic| &topic.journal).any(|journal| *journal.topic == *name)
        };
        self.plan.iter().any(is_planned)
            || self.shelves.iter().any(|shelf| *shelf.states.name == *name)
            || (self.file.is_none() && self.topics().any(|own| own == name))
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
        letter.account.topic.as_deref().and_then(|topic| group.plan.index_of(topic)).filter(|_| letter.is_of(name));
    // A journal can't name a record that someone has produced to a tier.
    let topic =
        topic.filter(|&topic| group.plan.tier(topic).is_none_or(|tier| group.plan.topics[tier.source].is_tiered));
    match topic.map(|topic| group.plan.source_of(topic)).map(|topic| (topic, &group.plan.topics[topic])) {
        Some((topic, plan)) if plan.journal.is_some() || !plan.tiers.is_empty() => Ok(topic),
        Some((_, plan)) => Err(Error::Refused(format!(
            "a redrive to one group goes through its retry topic, and {0} has none; switch to layout = \"journal\", or \
             send to every group with --to {0}",
            plan.name
        ))),
        None => Err(Error::Refused(format!(
            "{place} is not resurge's or Spring's dead letter of the group {name:?} and one of its topics; send it to a topic with --to, \
             select others, or write it off with `resurge dlt discard {place}`"
        ))),
    }
}
