//! The changes that a page can ask for. Planning one gives what to show, and the only means of carrying it out.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::anyhow;
use resurge::operate::{
    Audit, DeadLetters, Ending, Group, Position, Progress, Proposal, Receipt, Redrive, Redriven, Scope, Selection,
    Summary,
};
use resurge::settings::units::parse_duration;
use serde::{Deserialize, Serialize};

use super::Source;
use super::filter::{Filter, field};
use super::watch::shorten;
use crate::display::{self, count};
use crate::options;

/// A redrive follows its records until they have ended, or it is stopped.
const WAIT: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(Deserialize)]
#[serde(tag = "action", rename_all = "kebab-case", deny_unknown_fields)]
pub enum Action {
    Pause { topic: Option<String>, partition: Option<i32>, lasts: Option<String> },
    Resume { topic: Option<String>, partition: Option<i32> },
    RetryNow { position: Option<String> },
    Skip { position: String },
    Redrive { filter: Filter, limit: Option<String>, rate: Option<String>, to: Option<String> },
    Discard { filter: Filter, limit: Option<String> },
}

#[derive(Clone, Serialize)]
pub struct Plan {
    pub title: String,
    effects: Vec<String>,
    /// The dead letters that it is about.
    selected: Option<Summary>,
}

/// How a change has ended.
#[derive(Clone, Serialize)]
pub struct Report {
    pub text: String,
    /// Why it isn't complete, and what to do about that.
    pub problem: Option<String>,
}

pub type Execute = Box<dyn FnOnce(Audit) -> Result<Report, resurge::Error>>;

impl Action {
    pub fn is_about_letters(&self) -> bool {
        matches!(self, Self::Redrive { .. } | Self::Discard { .. })
    }

    pub fn plan(
        self,
        source: &Source,
        stop: Arc<AtomicBool>,
        watcher: impl Fn(Progress<'_>) + Send + Sync + 'static,
    ) -> anyhow::Result<(Plan, Execute)> {
        let scope = |topic, partition| Scope { topics: Vec::from_iter(topic), partitions: Vec::from_iter(partition) };
        let position = |text: &str| text.parse::<Position>().map_err(|error| anyhow!(error));
        match self {
            Self::Pause { topic, partition, lasts } => {
                let lasts = field("for", lasts.as_deref(), parse_duration)?;
                order(source, |group| group.pause(scope(topic, partition), lasts))
            }
            Self::Resume { topic, partition } => order(source, |group| group.resume(scope(topic, partition))),
            Self::RetryNow { position: at } => {
                let at = at.as_deref().map(position).transpose()?;
                order(source, |group| group.retry_now(Scope::default(), at.as_ref()))
            }
            Self::Skip { position: at } => {
                let at = position(&at)?;
                order(source, |group| group.skip(&at, None))
            }
            Self::Redrive { filter, limit, rate, to } => {
                let mut options = Redrive::default();
                (options.wait, options.rate) =
                    (to.is_none().then_some(WAIT), field("rate", rate.as_deref(), options::rate)?);
                (options.to, options.stop) = (to, stop.clone());
                redrive(&select(filter, limit)?, options, source.letters(stop)?.on_progress(watcher))
            }
            Self::Discard { filter, limit } => {
                discard(&select(filter, limit)?, source.letters(stop)?.on_progress(watcher))
            }
        }
    }
}

fn select(filter: Filter, limit: Option<String>) -> anyhow::Result<Selection> {
    let mut selection = filter.selection()?;
    let number = |text: &str| text.trim().parse().map_err(|_| "write a whole number, such as 10");
    selection.limit = field("at most", limit.as_deref(), number)?;
    Ok(selection)
}

fn order(
    source: &Source,
    propose: impl FnOnce(&Group) -> Result<Proposal, resurge::Error>,
) -> anyhow::Result<(Plan, Execute)> {
    let group = source.group()?;
    let proposal = propose(&group)?;
    let plan = Plan { title: proposal.command.to_string(), effects: proposal.effects.clone(), selected: None };
    let execute = move |audit| {
        let receipt @ Receipt { silent, is_unheard, .. } = &group.execute(&proposal, audit)?;
        let remedy = "A member needs Read and Write on the control topic, which `resurge doctor` checks.";
        let problem = match silent.is_empty() {
            true => is_unheard.then(|| format!("No member has confirmed it. {remedy}")),
            false => Some(format!("{} hasn't confirmed it. It stays stored.", silent.join(", "))),
        };
        Ok(Report { text: display::receipt(receipt), problem })
    };
    Ok((plan, Box::new(execute)))
}

fn about(verb: &str, selected: &Summary, effects: Vec<String>) -> Plan {
    let title = format!("{verb} {}", count(selected.tally.total, "dead letter"));
    Plan { title, effects, selected: Some(shorten(selected.clone())) }
}

fn redrive(selection: &Selection, options: Redrive, letters: DeadLetters) -> anyhow::Result<(Plan, Execute)> {
    let planned = letters.plan_redrive(selection, &options)?.pinned();
    let mut effects = if planned.selected.tally.total > 0 { planned.effects.clone() } else { Vec::new() };
    let (tally, is_by_default) =
        (planned.selected.tally, selection.states.is_empty() && selection.positions.is_empty());
    let only_open = "Only open ones are sent. For others, choose their state in the list.";
    effects.extend((tally.total > 0 && is_by_default).then(|| only_open.to_owned()));
    effects.extend((tally.redriven > 0).then(|| "It repeats an earlier redrive, which may have succeeded.".to_owned()));
    effects.extend((planned.capped > 0).then(|| {
        let (capped, times) = (planned.capped, options.max_redrives);
        format!(
            "It leaves {capped} more, redriven {times} times already; `resurge dlt redrive --max-redrives` sends those."
        )
    }));
    let plan = about("redrive", &planned.selected, effects);
    let execute = move |audit| Ok(report(letters.redrive(&planned, &audit)?, options.stop.load(Ordering::Relaxed)));
    Ok((plan, Box::new(execute)))
}

fn report(redriven: Redriven, is_stopped: bool) -> Report {
    let problem = match redriven.ending {
        Ending::Complete => None,
        Ending::MostFailAgain => {
            Some("Most fail again, so it has stopped. Look at those that did, and mend the cause.")
        }
        Ending::Full => {
            Some("It has stopped, since a member has no memory for more. Let the group work these off first.")
        }
        _ if is_stopped => Some("It was stopped. Those that were sent go on, and a new redrive takes the rest."),
        _ => Some("Another redrive has taken over. A new one sends what that leaves."),
    };
    Report { text: display::redriven(redriven), problem: problem.map(str::to_owned) }
}

fn discard(selection: &Selection, letters: DeadLetters) -> anyhow::Result<(Plan, Execute)> {
    let (selected, pinned) = letters.plan_pinned_discard(selection)?;
    let effect = (selected.tally.total > 0).then(|| "They stay in their topic, and can still be redriven.".to_owned());
    let execute =
        move |audit| Ok(Report { text: format!("Discarded {}.", letters.discard(&pinned, &audit)?), problem: None });
    Ok((about("discard", &selected, Vec::from_iter(effect)), Box::new(execute)))
}
