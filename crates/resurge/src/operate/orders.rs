//! Orders to a group's members: each is proposed first, with what it would do, and then executed.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use resurge_core::control::{Audit, Command, ORDERS, Order, Position, Scope, Target};
use resurge_core::letters::Letter;
use resurge_core::overview::Evidence;
use resurge_core::progress::fingerprint;
use resurge_core::record::Delivery;
use resurge_core::topics::{self, Needed};
use resurge_kafka::{self as kafka, ErrorKind, Moment, Purpose};
use serde::Serialize;

use super::cluster::{Log, unreadable, unwritable};
use super::records::Lookout;
use super::{Fate, Group, Sender, Shown, now};
use crate::Error;

/// A member that runs has taken an order by then, even if it first had to find the control topic.
const RECEIPT_LIMIT: Duration = Duration::from_secs(8);

/// An order that hasn't been given yet.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Proposal {
    /// What members would be told.
    #[serde(flatten)]
    pub command: Command,
    /// What that would do, in sentences.
    pub effects: Vec<String>,
    /// The file that the record is added to first, and its line.
    #[serde(skip)]
    save: Option<(PathBuf, Vec<u8>)>,
    #[serde(skip)]
    has_members: bool,
}

/// Who has taken an order.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Receipt {
    /// The members that have.
    pub confirmed: Vec<String>,
    /// The members that run, and haven't said so in time.
    pub silent: Vec<String>,
    /// Whether members seem to run, of which none reports.
    pub is_unheard: bool,
}

fn target(Shown { delivery: Delivery { source, record, .. }, request, .. }: &Shown) -> Target {
    let position = Position { topic: source.topic.to_string(), partition: source.partition, offset: record.offset };
    Target { position, timestamp: record.timestamp, run: source.run(), request: *request }
}

fn finished(position: &Position) -> Error {
    Error::Refused(format!(
        "{position} has ended already; if it was dead-lettered, `resurge dlt show {position}` shows that"
    ))
}

impl Group {
    fn propose(&self, command: Command, mut effects: Vec<String>, evidence: &Evidence) -> Proposal {
        let (has_members, group) = (evidence.has_members(now()), &self.plan.settings.group);
        if evidence.commits.is_empty() && evidence.reports.is_empty() {
            effects.push(format!("Kafka has no trace of the group {group:?}; check its name."));
        }
        effects.extend((!has_members).then(|| "No member runs, so this takes effect when one starts.".to_owned()));
        Proposal { command, effects, save: None, has_members }
    }

    /// The pauses that hold any partition of `scope`.
    pub(super) fn pauses_in(&self, scope: &Scope, evidence: &Evidence) -> Vec<Order> {
        let (pauses, time, mut found) = (evidence.pauses(), now(), Vec::new());
        for (topic, facts) in self.plan.topics.iter().zip(&self.sources) {
            let own = (0..facts.partitions as i32).filter(|&it| scope.covers(&topic.name, Some(it)));
            for order in own.filter_map(|it| pauses.of(&topic.name, Some(it), time)) {
                found.extend((!found.contains(order)).then(|| order.clone()));
            }
        }
        found
    }

    /// Checks a scope, and gives what Kafka holds of the group.
    fn survey(&self, scope: &Scope) -> Result<Evidence, Error> {
        if !scope.partitions.is_empty() && self.plan.settings.is_share() {
            return Err(Error::Refused(
                "a share group's members don't choose their partitions; name only the topic".to_owned(),
            ));
        }
        if let Some(name) = scope.topics.iter().find(|name| self.plan.topic_index(name).is_none()) {
            return Err(Error::Refused(format!(
                "the group reads {}, and not {name:?}",
                self.plan.settings.topics.join(", ")
            )));
        }
        let named = self.plan.topics.iter().zip(&self.sources);
        let counts =
            named.filter(|(topic, _)| scope.topics.is_empty() || scope.topics.iter().any(|it| **it == *topic.name));
        let count = counts.map(|(_, facts)| facts.partitions as i32).max().unwrap_or(0);
        if let Some(number) = scope.partitions.iter().find(|number| !(0..count).contains(number)) {
            return Err(Error::Refused(format!("there is no partition {number}; they go from 0 to {}", count - 1)));
        }
        let evidence = self.evidence()?;
        let read = BTreeSet::from_iter(
            evidence.members(now()).flat_map(|(_, it)| &it.guards).map(|guard| guard.topic.clone()),
        );
        match scope.topics.iter().find(|name| !read.is_empty() && !read.contains(*name)) {
            Some(name) => Err(Error::Refused(format!("the group's members read {read:?}, and not {name:?}"))),
            None => Ok(evidence),
        }
    }

    /// Proposes that no call start in `scope`, until a resume or for as long as it `lasts`.
    pub fn pause(&self, scope: Scope, lasts: Option<Duration>) -> Result<Proposal, Error> {
        let evidence = self.survey(&scope)?;
        let end = if lasts.is_some() { "until then" } else { "until `resurge resume`" };
        let effect = format!(
            "Running calls finish, and no other starts {end}, through restarts too. Members stay in the group."
        );
        let (until, mut effects) = (lasts.map(|lasts| (now() + lasts).millis()), vec![effect]);
        let longer = self.pauses_in(&scope, &evidence).into_iter().filter(|it| until.is_some_and(|end| it.end() > end));
        effects.extend(longer.map(|order| format!("This one lasts longer, and stays: {order}.")));
        Ok(self.propose(Command::Pause { scope, until }, effects, &evidence))
    }

    /// Proposes to end the pauses in `scope`, and to release `dead_letter.limit`. Where nothing is paused, it ends an
    /// outage instead.
    pub fn resume(&self, scope: Scope) -> Result<Proposal, Error> {
        let (evidence, time) = (self.survey(&scope)?, now());
        let mut effects = Vec::from_iter(self.pauses_in(&scope, &evidence).iter().map(|it| format!("It ends: {it}.")));
        let guards =
            || evidence.members(time).flat_map(|(_, it)| &it.guards).filter(|guard| scope.covers(&guard.topic, None));
        let ends_outage = effects.is_empty() && guards().any(|guard| guard.outage_ms.is_some());
        let outage =
            "It ends the outage: failures use attempts again, so if the handler is still down, records are given up.";
        effects.extend(ends_outage.then(|| outage.to_owned()));
        let limit = "It releases dead_letter.limit: the records that it holds are tried again, and it counts afresh.";
        effects.extend(guards().any(|guard| guard.over_limit).then(|| limit.to_owned()));
        effects.extend(
            effects
                .is_empty()
                .then(|| "No operator has paused that, and no member reports a limit or an outage.".to_owned()),
        );
        Ok(self.propose(Command::Resume { scope, ends_outage }, effects, &evidence))
    }

    /// Proposes to end the wait of the record at `position`, or with `None` of all in `scope`. A held one gets a call.
    pub fn retry_now(&self, scope: Scope, position: Option<&Position>) -> Result<Proposal, Error> {
        let evidence = self.survey(&scope)?;
        if !evidence.has_members(now()) {
            return Err(Error::Refused(
                "no member runs, and only one that does can end a wait; start one first".to_owned(),
            ));
        }
        let Some(position) = position else {
            let effect =
                "Every record that waits for a retry or is held is called now. A failure uses an attempt as usual.";
            return Ok(self.propose(Command::RetryNow { scope, target: None }, vec![effect.to_owned()], &evidence));
        };
        let shown = self.show(position)?;
        let target = target(&shown);
        let effect = match (shown.fate, &shown.reason) {
            (Fate::Finished, _) => return Err(finished(&target.position)),
            (_, Some(reason)) if shown.failure.is_some() || shown.delivery.attempt > 1 => {
                format!("Now {reason}. It is called at once.")
            }
            _ => "It isn't known to have failed. If it waits behind an earlier record of its key, name that one."
                .to_owned(),
        };
        let source = &self.plan.topics[self.plan.source_of(self.locate(position)?.0.topic)];
        let scope = Scope { topics: vec![source.name.to_string()], partitions: Vec::new() };
        Ok(self.propose(Command::RetryNow { scope, target: Some(target) }, vec![effect], &evidence))
    }

    /// Proposes to dead-letter the pending record at `position`, or to add it to the file `save` and drop it. Where a
    /// corrupt batch lies there, it proposes to pass over that.
    pub fn skip(&self, position: &Position, save: Option<&Path>) -> Result<Proposal, Error> {
        let ((id, position), evidence) = (self.locate(position)?, self.evidence()?);
        let shown = match self.look(&position, &evidence)? {
            Lookout::Shown(shown) if shown.fate == Fate::Finished => return Err(finished(&position)),
            Lookout::Shown(shown) => shown,
            Lookout::Corrupt(error) if save.is_some() || self.plan.settings.is_share() => {
                let remedy = if save.is_some() {
                    "skip it without --save"
                } else {
                    "the broker archives it at the delivery limit"
                };
                return Err(Error::Refused(format!("{position} can't be read: {error}; {remedy}")));
            }
            Lookout::Corrupt(error) => {
                let log = self.log_of(id.topic)?;
                let end = self.end_of_damage(&log, &position, &error)?;
                let effect =
                    format!("It can't be read: {error}. Its records are lost to this group, with no dead letter.");
                let command = Command::SkipUnreadable { position, end, topic_id: fingerprint(log.facts.id) };
                return Ok(self.propose(command, vec![effect], &evidence));
            }
        };
        let source = self.plan.source_of(id.topic);
        let letters = &self.plan.topics[source].policy.ladder.dead_letter_topic;
        let outcome = match save {
            Some(path) => format!(
                "It is added to {}, and then dropped; `resurge dlt redrive --from-file` takes it back.",
                path.display()
            ),
            None => format!("It is dead-lettered to {letters}, with the reason operator."),
        };
        let now_is = match (shown.fate, &shown.reason) {
            (Fate::Unknown, _) => {
                "It may have ended already, and then this does nothing; a share group's broker doesn't say.".to_owned()
            }
            (fate, Some(reason)) if !reason.contains(&fate.to_string()) => format!("It is {fate}: {reason}."),
            (_, Some(reason)) => format!("Now {reason}."),
            (fate, None) => format!("It is {fate}."),
        };
        let turn =
            "If its call runs, that ends first. If it is behind an earlier record of its key, this waits for its turn.";
        let command = Command::Skip { target: target(&shown), is_saved: save.is_some() };
        let mut proposal = self.propose(command, vec![now_is, outcome, turn.to_owned()], &evidence);
        proposal.save = save.map(|path| {
            let (of, mut line) = ((&*self.plan.settings.group, self.sources[source].id), Vec::new());
            Letter::saved(&shown.delivery, of, shown.failure.as_ref(), now().millis() as i64)
                .export(1, None, &mut line);
            (path.to_owned(), line)
        });
        Ok(proposal)
    }

    /// The first offset past a corrupt batch. Each offset in the batch gives the same error, which names it.
    fn end_of_damage(&self, log: &Log, position: &Position, error: &kafka::Error) -> Result<i64, Error> {
        let bounds = &log.bounds[position.partition as usize];
        let is_damaged = |offset| match self.first_from(log, position.partition, offset) {
            Err(other) if other.kind != ErrorKind::Corrupt => Err(unreadable(&log.name, &other)),
            other => Ok(other.is_err_and(|other| other.text == error.text)),
        };
        let (mut last, mut step) = (position.offset.max(bounds.start), 1);
        while last + step < bounds.end && is_damaged(last + step)? {
            (last, step) = (last + step, 2 * step);
        }
        let mut end = bounds.end.min(last + step);
        while last + 1 < end {
            let middle = last.midpoint(end);
            *if is_damaged(middle)? { &mut last } else { &mut end } = middle;
        }
        Ok(end)
    }

    /// Stores an order, and waits a few seconds for the members that run to take it.
    pub fn execute(&self, proposal: &Proposal, audit: Audit) -> Result<Receipt, Error> {
        let log = self.cluster.provide(&Needed::control(&self.plan, &self.sources))?;
        if let Command::Skip { is_saved: false, .. } = proposal.command {
            self.provide_letter_topics()?;
        }
        if let Some((path, line)) = &proposal.save {
            let file = File::options().create(true).append(true).mode(0o600).open(path);
            let saved = file.and_then(|mut file| file.write_all(line).and_then(|()| file.sync_all()));
            saved.map_err(|error| {
                Error::Refused(format!("can't write {}: {error}; nothing was skipped", path.display()))
            })?;
        }
        let audit = audit.without(&self.plan.secrets);
        let order = Order { group: self.plan.settings.group.clone(), command: proposal.command.clone(), audit };
        let sender = Sender::new(&self.cluster.kafka, Purpose::DeadLetters, 1 << 16);
        let written = sender.and_then(|mut sender| sender.write(&log.name, ORDERS, &order.encode(fastrand::u64(..))));
        written.map_err(|error| unwritable(&log.name, &error))?;
        let end = self.cluster.offsets(&log.name, 1, Moment::End)?[0].unwrap_or(0);
        if proposal.has_members { self.wait_for_receipt(end) } else { Ok(Receipt::default()) }
    }

    /// Creates the dead-letter topics that `give_up` has had no use for.
    pub(super) fn provide_letter_topics(&self) -> Result<(), Error> {
        let mut needed = topics::for_operators(&self.plan, &self.sources);
        needed.retain(|topic| topic.role == topics::Role::DeadLetter);
        needed.iter().try_for_each(|topic| self.cluster.provide(topic).map(drop))
    }

    fn wait_for_receipt(&self, end: i64) -> Result<Receipt, Error> {
        let start = Instant::now();
        loop {
            let (mut evidence, mut receipt) = (Evidence::default(), Receipt::default());
            self.read_control(&mut evidence)?;
            for (report, _) in evidence.members(now()) {
                if report.next_order >= end { &mut receipt.confirmed } else { &mut receipt.silent }
                    .push(report.member.clone());
            }
            receipt.is_unheard = receipt.confirmed.is_empty() && receipt.silent.is_empty();
            if (receipt.silent.is_empty() && !receipt.is_unheard) || start.elapsed() > RECEIPT_LIMIT {
                return Ok(receipt);
            }
            std::thread::sleep(Duration::from_millis(100));
        }
    }
}
