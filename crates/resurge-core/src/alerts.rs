//! What is worth waking someone for, grouped so that a storm is a few messages.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use crate::engine::{DeadLettered, Incident, Notice};
use crate::letters::Cause;
use crate::plan::Plan;
use crate::time::{Human, Time};
use crate::verdict::{Failure, Reason};

/// A topic gets this many alerts of a kind at once, and then one an interval.
const BURST: u32 = 3;
const INTERVAL: Duration = Duration::from_secs(60);

/// How often something that simply goes on is said again.
const REMINDER_INTERVAL: Duration = Duration::from_secs(900);

/// An alert quotes this many of the events that it stands for.
const QUOTED_MAX: usize = 3;

/// Beyond this many causes, none is announced as new.
const CAUSES_MAX: usize = 1000;

/// The rate of dead letters rises when a minute has this many, and that is [`RISE`] times the last quarter hour's mean.
const RISING_MIN: f64 = 20.0;
const RISE: f64 = 4.0;

/// What an alert is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum AlertKind {
    /// A dead letter has a cause that this process hadn't seen.
    NewCause,
    /// Dead letters come much faster than before.
    RisingRate,
    /// The outage guard has opened.
    OutageBegan,
    /// It has closed.
    OutageEnded,
    /// Work waits, and nothing moves.
    Stalled,
    /// A stall is over.
    Moving,
    /// A dead letter can't be written.
    DeadLetterWriteFails,
    /// A record was given up for killing its process.
    Killer,
    /// Records were deleted before they were handled.
    OffsetsLost,
    /// `dead_letter.limit` has paused the topic.
    LimitReached,
}

impl AlertKind {
    /// The kind that it is grouped with. An end goes with its beginning, so that the two can't swap places.
    fn group(self) -> Self {
        match self {
            Self::OutageEnded => Self::OutageBegan,
            Self::Moving => Self::Stalled,
            other => other,
        }
    }
}

/// Something that an operator should hear of. It holds no record data.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Alert {
    /// What it is about.
    pub kind: AlertKind,
    /// The source topic.
    pub topic: Arc<str>,
    /// What has happened and what to type next, in lines.
    pub text: String,
    /// How many events it stands for.
    pub count: usize,
}

#[derive(Default)]
struct Group {
    pending: Option<Alert>,
    /// When it will have its whole burst again.
    rested_at: Time,
}

#[derive(Default)]
struct Letters {
    causes: HashSet<u32, foldhash::fast::FixedState>,
    latest: Option<Arc<Failure>>,
    /// Counts that decay over a minute, and over a quarter of an hour.
    recent: f64,
    earlier: f64,
}

/// Turns notices into alerts.
#[derive(Default)]
pub(crate) struct Alerter {
    groups: BTreeMap<(Arc<str>, AlertKind), Group>,
    letters: BTreeMap<Arc<str>, Letters>,
    decayed_at: Time,
}

impl Alerter {
    pub fn raise(&mut self, kind: AlertKind, topic: &Arc<str>, text: String) {
        match &mut self.groups.entry((topic.clone(), kind.group())).or_default().pending {
            Some(alert)
                if alert.kind == kind && !matches!(kind.group(), AlertKind::OutageBegan | AlertKind::Stalled) =>
            {
                alert.count += 1;
                alert.text.extend(["\n", &text].into_iter().filter(|_| alert.count <= QUOTED_MAX));
            }
            pending => *pending = Some(Alert { kind, topic: topic.clone(), text, count: 1 }),
        }
    }

    fn remind(&mut self, kind: AlertKind, topic: &Arc<str>, now: Time, text: impl FnOnce() -> String) {
        let group = self.groups.entry((topic.clone(), kind)).or_default();
        if now >= group.rested_at && group.pending.is_none() {
            group.pending = Some(Alert { kind, topic: topic.clone(), text: text(), count: 1 });
        }
    }

    #[inline]
    pub fn note(&mut self, plan: &Plan, notice: &Notice, now: Time) {
        // In a share group, a partition may be a retry topic's.
        let source_of = |name: &Arc<str>| {
            let owns = |topic: &usize| plan.owned_topic(*topic) == Some(name);
            (0..plan.topics.len()).find(owns).map_or(name, |topic| &plan.topics[topic].name).clone()
        };
        match notice {
            Notice::DeadLettered(DeadLettered { incident, reason, .. }) => {
                self.note_letter(incident);
                self.note_end(incident, *reason);
            }
            Notice::Held(incident, reason) | Notice::Skipped(incident, reason) => self.note_end(incident, *reason),
            Notice::OutageBegan(topic, failure) => {
                let text = format!(
                    "outage: every call fails ({failure}). Records wait, and use no attempts. See `resurge status`"
                );
                self.raise(AlertKind::OutageBegan, topic, text);
            }
            Notice::OutageEnded(topic, lasted) => {
                self.raise(AlertKind::OutageEnded, topic, format!("the outage is over after {}", Human(*lasted)));
            }
            Notice::OutageLapsed(topic) => {
                let text = "the outage guard is released with no success, so failures use attempts again".to_owned();
                self.raise(AlertKind::OutageEnded, topic, text);
            }
            Notice::LimitReached(Incident { delivery, failure }) => {
                let text = format!(
                    "dead_letter.limit has paused the topic ({failure}). Mend the cause, then `resurge resume`"
                );
                self.raise(AlertKind::LimitReached, &delivery.source.topic, text);
            }
            Notice::WriteFailed(source, offset, topic, error)
                if plan.topics.iter().flat_map(|it| it.policy.ladders()).any(|it| it.dead_letter_topic == *topic) =>
            {
                self.remind(AlertKind::DeadLetterWriteFails, &source.topic, now, || {
                    format!("the dead letter of {source}@{offset} can't be written to {topic}: {error}. See `resurge doctor`")
                });
            }
            Notice::OffsetsLost(source, lost) => {
                let text = format!(
                    "offsets {} to {} of {source} were deleted before they were read, and are lost",
                    lost.start,
                    lost.end - 1
                );
                self.raise(AlertKind::OffsetsLost, &source_of(&source.topic), text);
            }
            Notice::ParkedLost(source, count) => {
                let text =
                    format!("about {count} parked records of {source} were deleted from the retry topic, and are lost");
                self.raise(AlertKind::OffsetsLost, &source_of(&source.topic), text);
            }
            _ => {}
        }
    }

    fn note_end(&mut self, Incident { delivery, .. }: &Incident, reason: Reason) {
        if reason == Reason::Crash {
            let text = format!("the record {delivery} kills the process that handles it, and was given up");
            self.raise(AlertKind::Killer, &delivery.source.topic, text);
        }
    }

    fn note_letter(&mut self, Incident { delivery, failure }: &Incident) {
        let topic = &delivery.source.topic;
        let letters = match self.letters.get_mut(topic) {
            Some(letters) => letters,
            None => self.letters.entry(topic.clone()).or_default(),
        };
        (letters.recent, letters.earlier) = (letters.recent + 1.0, letters.earlier + 1.0);
        if letters.latest.as_ref() == Some(failure) || letters.causes.len() >= CAUSES_MAX {
            return;
        }
        letters.latest = Some(failure.clone());
        let id = Cause::of(&failure.error, &failure.message).id;
        if letters.causes.insert(id.0) {
            let text = format!(
                "a new cause of dead letters, first at {delivery}: {failure}. See `resurge dlt list --cause {id}`"
            );
            self.raise(AlertKind::NewCause, topic, text);
        }
    }

    /// The alerts that may go out now.
    pub fn tick(&mut self, now: Time) -> Vec<Alert> {
        let minutes = now.since(std::mem::replace(&mut self.decayed_at, now)).as_secs_f64() / 60.0;
        let mut rising = Vec::new();
        for (topic, Letters { recent, earlier, .. }) in &mut self.letters {
            let before = (*earlier - *recent) / 14.0;
            if *recent >= RISING_MIN && *recent > RISE * before {
                rising.push((topic.clone(), *recent, before));
            }
            (*recent, *earlier) = (*recent * (-minutes).exp(), *earlier * (-minutes / 15.0).exp());
        }
        for (topic, recent, before) in rising {
            self.remind(AlertKind::RisingRate, &topic, now, || {
                format!("dead letters are rising: {recent:.0} in the last minute, from {before:.0} a minute. See `resurge dlt summary`")
            });
        }
        let due = self.groups.values_mut().filter_map(|group| {
            let mut alert = group.pending.take_if(|_| group.rested_at <= now + INTERVAL * (BURST - 1))?;
            let is_reminder = matches!(alert.kind, AlertKind::RisingRate | AlertKind::DeadLetterWriteFails);
            group.rested_at = group.rested_at.max(now) + if is_reminder { REMINDER_INTERVAL } else { INTERVAL };
            if alert.count > QUOTED_MAX {
                alert.text += &format!("\nand {} more like these", alert.count - QUOTED_MAX);
            }
            Some(alert)
        });
        due.collect()
    }
}
