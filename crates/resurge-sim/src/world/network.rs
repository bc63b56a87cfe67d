//! Writes and commits on their way to the broker and back, and what can befall them there.

use std::time::Duration;

use resurge_core::engine::{
    Append, Commit, CommitError, CommitErrorKind, Engine, PartitionId, Write, WriteError, WriteErrorKind, WriteId,
    WriteKind,
};
use resurge_core::letters::{Letter, Place};
use resurge_core::record::{Fetched, Payload};
use resurge_core::verdict::Reason;

use super::driver::Message;
use super::shares::Order;
use super::transactions::{Item, Leg};
use super::{Handlers, Origin, Scheduled, World};
use crate::broker::Epoch;
use crate::history::{Event, MemberId, Position};

/// The longest that a troubled request takes for each leg.
pub(super) const DELAY_MAX: Duration = Duration::from_secs(4);

type Commits = Vec<(PartitionId, Commit)>;

pub(super) enum Request {
    /// A commit leaves the client, under the epoch that the member has by then.
    CommitDeparts(Commits, Fate),
    CommitArrives(Commits, Option<Epoch>, Fate),
    WriteArrives(WriteId, Write, Origin, Fate),
    AppendArrives(PartitionId, Append, Fate),
    TrimArrives(PartitionId, i64),
    /// A member asks for these partitions' commits again.
    Survey(Vec<PartitionId>),
    Transactional(Leg),
    Order(usize, Order),
}

/// What befalls one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    Normal,
    /// It succeeds, after long.
    Slow,
    /// It is refused, or never arrives.
    Failed,
    /// It is stored, and the client hears of a timeout.
    AnswerLost,
    /// The client hears of a timeout, and it is stored after that.
    Late,
}

impl<H: Handlers> World<H> {
    pub(super) fn draw_fate(&mut self, is_troubled: bool) -> Fate {
        let fates = [Fate::Normal, Fate::Slow, Fate::Failed, Fate::Failed, Fate::AnswerLost, Fate::Late];
        if is_troubled { fates[self.rng.usize(..fates.len())] } else { Fate::Normal }
    }

    /// For a commit, or without `is_final` for a step that leads up to one.
    pub(super) fn draw_commit_fate(&mut self, is_final: bool) -> Fate {
        if is_final && std::mem::take(&mut self.troubles.loses_commit_answer) {
            return Fate::AnswerLost;
        }
        self.draw_fate(self.now < self.troubles.commits)
    }

    pub(super) fn after(&mut self, fate: Fate, scheduled: Scheduled) {
        if fate == Fate::Normal {
            return self.travel(scheduled);
        }
        let time = self.now.max(self.troubles.outage) + self.up_to(DELAY_MAX);
        self.schedule(time, scheduled);
    }

    pub(super) fn send_commit(&mut self, member: MemberId, commits: Commits) {
        if self.members[member].is_lost {
            return self.deliver(member, refusal(&commits, CommitErrorKind::Fenced, "assignment lost"));
        }
        let fate = self.draw_commit_fate(true);
        // While it looks for the coordinator, the client holds a commit back.
        if fate == Fate::Slow || self.now < self.troubles.outage {
            self.after(fate, Scheduled::Request(member, Request::CommitDeparts(commits, fate)));
        } else {
            self.serve(member, Request::CommitDeparts(commits, fate));
        }
    }

    pub(super) fn send_write(&mut self, member: MemberId, id: WriteId, engine: &Engine) {
        let (partition, offset) = engine.write(id).source;
        let origin = self.members[member]
            .origin(Position { partition, offset }, engine.partition_of_write(id).unwrap_or(partition));
        if self.members[member].plan.transactions.is_some() {
            return self.send_in_transaction(member, Item::Write(id, engine.write(id).clone(), origin));
        }
        let (write, fate) = (engine.write(id).clone(), self.draw_fate(self.now < self.troubles.writes));
        if fate == Fate::Late {
            self.deliver(member, Message::WriteEnded(id, Err(write_error("timed out", false))));
        }
        self.after(fate, Scheduled::Request(member, Request::WriteArrives(id, write, origin, fate)));
    }

    pub(super) fn serve(&mut self, member: MemberId, request: Request) {
        match request {
            Request::CommitDeparts(..) if self.members[member].has_ended => {}
            Request::CommitDeparts(commits, fate) => {
                if fate == Fate::Late {
                    self.deliver(member, refusal(&commits, CommitErrorKind::Other, "timed out"));
                }
                let request = Request::CommitArrives(commits, self.broker.group.epoch(member), fate);
                self.after(if fate == Fate::Slow { Fate::Normal } else { fate }, Scheduled::Request(member, request));
            }
            Request::CommitArrives(commits, epoch, fate) => self.store_commits(member, &commits, epoch, fate),
            Request::AppendArrives(id, append, fate) => self.store_append(member, id, &append, fate),
            Request::Survey(ids) => self.send_survey(member, ids),
            Request::Transactional(leg) => self.serve_leg(member, leg),
            Request::Order(poller, order) => self.obey(member, poller, order),
            Request::TrimArrives(id, before) => self.trim(id, before),
            Request::WriteArrives(id, write, origin, fate) => self.store_write(member, id, &write, origin, fate),
        }
    }

    fn store_commits(&mut self, member: MemberId, commits: &Commits, epoch: Option<Epoch>, fate: Fate) {
        let mut failed = Vec::new();
        for (id, commit) in commits.iter().filter(|_| fate != Fate::Failed) {
            match self.broker.group.commit(member, epoch, *id, commit) {
                Ok(()) => {
                    if fate == Fate::Late {
                        self.record(Event::LateCommit(*id));
                        self.record(Event::Disrupted(*id));
                    }
                    self.record(Event::Committed(*id, commit.clone()));
                }
                Err(error) => failed.push((*id, error)),
            }
        }
        let answer = match fate {
            Fate::Normal | Fate::Slow => Message::CommitEnded(failed),
            Fate::Failed | Fate::AnswerLost => refusal(commits, CommitErrorKind::Other, "timed out"),
            Fate::Late => return,
        };
        self.travel(Scheduled::Deliver(member, answer));
    }

    pub(super) fn record_write(&mut self, member: MemberId, write: &Write, origin: Origin, fate: Fate) {
        let state = &self.members[member];
        let is_owners = !state.is_ousted && state.still_has(origin);
        // The record has ended, and its owner doesn't know. This comes first, since it makes a hop a duplicate.
        if matches!(fate, Fate::AnswerLost | Fate::Late) || !is_owners {
            self.record(Event::Disrupted(origin.position.partition));
        }
        // In a transaction a hop can't be read until the commit.
        if self.members[member].plan.transactions.is_some() || !self.store_forwarded(member, write, origin.position) {
            stored(write, origin.position).into_iter().for_each(|event| self.record(event));
        }
    }

    fn store_write(&mut self, member: MemberId, id: WriteId, write: &Write, origin: Origin, fate: Fate) {
        let is_missing = write.kind == WriteKind::DeadLetter && self.troubles.dead_letter_topic_is_missing;
        if is_missing && self.is_share() {
            self.record(Event::Fault(self.now + DELAY_MAX));
        }
        if !is_missing && fate != Fate::Failed {
            self.handlers.stored(self.now, write);
            self.record_write(member, write, origin, fate);
        }
        let result = match fate {
            Fate::Late => return,
            _ if is_missing => Err(write_error("unknown topic", true)),
            Fate::Normal | Fate::Slow => Ok(()),
            Fate::Failed => Err(write_error("not enough replicas", false)),
            Fate::AnswerLost => Err(write_error("timed out", false)),
        };
        self.travel(Scheduled::Deliver(member, Message::WriteEnded(id, result)));
    }
}

/// A dead letter is read as any tool would read it: by its headers.
pub(super) fn stored(write: &Write, source: Position) -> Option<Event> {
    let text = |name: &str| {
        let value =
            write.headers().filter(|header| header.name == name.as_bytes()).last().and_then(|header| header.value);
        value.and_then(|value| str::from_utf8(value).ok()).unwrap_or_default()
    };
    if write.kind != WriteKind::DeadLetter {
        let index = text(super::OUTPUT_INDEX_HEADER).parse().unwrap_or(0);
        return (write.kind == WriteKind::Output).then_some(Event::Emitted(source, index));
    }
    let record = Fetched { offset: 0, timestamp: 0, payload: Payload::new(None, None, &write.headers().collect()) };
    let own = Letter::read(Place::default(), &record).own_headers().collect();
    let partition = PartitionId { partition: text("resurge.partition").parse().unwrap_or(-1), ..source.partition };
    let position = Position { partition, offset: text("resurge.offset").parse().unwrap_or(-1) };
    let reason = Reason::ALL.into_iter().find(|reason| reason.name() == text("resurge.reason"));
    let copy = Payload::new(write.payload.key(), write.payload.value(), &own);
    Some(Event::DeadLettered(position, reason.expect("a dead letter has a reason"), copy))
}

fn refusal(commits: &Commits, kind: CommitErrorKind, text: &str) -> Message {
    Message::CommitEnded(commits.iter().map(|(id, _)| (*id, CommitError { kind, text: text.to_owned() })).collect())
}

fn write_error(text: &str, topic_is_missing: bool) -> WriteError {
    WriteError {
        text: text.to_owned(),
        kind: if topic_is_missing { WriteErrorKind::Missing } else { WriteErrorKind::Other },
    }
}
