//! Finding the record that kills the process which handles it.
//!
//! After two deaths in a row, a partition's owner is *wary*: it names each record in Kafka before its call. Those that
//! the next owner finds named are *suspects*. A suspect is named too, and runs alone.

use std::collections::VecDeque;
use std::time::Duration;

use super::entry::{Phase, Trouble};
use super::journal::Stored;
use super::partition::Partition;
use super::{CallId, Engine, Notice, Ownership};
use crate::policy::Suspicion;
use crate::progress::Standing;
use crate::time::Time;

/// A death is forgotten once an owner has worked for this long, and the calls of that time have ended.
const CALM: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Isolation {
    /// The records whose names are on their way to Kafka, each with the number of the first commit that has it.
    named: VecDeque<(CallId, u64)>,
    suspects: VecDeque<CallId>,
    solo: Option<Solo>,
}

#[derive(Clone, Copy, PartialEq)]
enum Solo {
    /// This suspect is named, or runs.
    Begun(CallId),
    /// Its call has ended. Until Kafka has that, any death would be put down to it.
    Ended { ownership: Ownership, commit: u64, is_parked: bool },
}

impl Isolation {
    #[inline]
    pub fn is_active(&self) -> bool {
        !self.named.is_empty() || self.excludes_others()
    }

    #[inline]
    pub fn excludes_others(&self) -> bool {
        self.solo.is_some() || !self.suspects.is_empty()
    }

    /// How many calls wait for their names to be stored.
    #[inline]
    pub fn waiting(&self) -> usize {
        self.named.len()
    }

    /// Whether one of those is this partition's.
    pub fn holds(&self, ownership: Ownership) -> bool {
        self.named.iter().any(|(id, _)| id.ownership == ownership)
    }
}

impl Partition {
    #[inline]
    pub fn is_wary(&self) -> bool {
        self.crashes >= 2
    }

    /// Called at each tick.
    pub fn calm_down(&mut self, now: Time) {
        if self.crashes == 0 || !self.is_confirmed {
            return;
        }
        let calm_at = *self.calm_at.get_or_insert(now + CALM);
        let is_early = |phase, since| matches!(phase, Phase::Running | Phase::Isolating) && since < calm_at;
        if now >= calm_at && !self.ledger.all().any(|(_, entry)| is_early(entry.phase, entry.since)) {
            // By way of one, in case being wary has only put the next death off.
            (self.crashes, self.calm_at, self.is_dirty) = (u8::from(self.is_wary()), None, true);
        }
    }

    /// The commit that a name waits for. A lease has none: if this process dies, its records are parked before a call.
    fn naming_commit(&self, next: u64) -> u64 {
        if self.lease().is_some() { 0 } else { next }
    }

    /// Takes a record's name back.
    fn unname(&mut self, index: u32, now: Time) {
        self.set_standing(index, Standing::Due(now));
        let is_blank = |trouble: &mut Box<Trouble>| {
            trouble.history.is_blank() && !trouble.history.suspicion.is_suspect && trouble.batch_max == usize::MAX
        };
        self.ledger[index].trouble.take_if(is_blank);
    }
}

impl Engine {
    /// Holds a call back until its record is named, and if it is a suspect, until it can run alone.
    #[cold]
    pub(super) fn isolate(&mut self, id: CallId) {
        let partition = self.partitions.expect(id.ownership);
        partition.enter(id.entry, Phase::Isolating, self.now);
        if partition.ledger[id.entry].troubled().history.suspicion.is_suspect {
            self.isolation.suspects.push_back(id);
        } else {
            self.name(id, false);
        }
    }

    fn name(&mut self, id: CallId, is_alone: bool) {
        let partition = self.partitions.expect(id.ownership);
        let proven_at = self.guards[partition.topic].proven_at;
        let trouble = partition.ledger[id.entry].troubled();
        trouble.history.suspicion.is_witnessed |=
            is_alone && proven_at > trouble.suspected_at.max(partition.owned_since);
        partition.set_standing(id.entry, Standing::Named { is_alone });
        partition.is_dirty = true;
        self.isolation.named.push_back((id, partition.naming_commit(self.commits.next_number())));
        self.commits.hurry();
    }

    /// The next record whose name is stored.
    #[cold]
    pub(super) fn poll_isolation(&mut self) -> Option<CallId> {
        if let Some(Solo::Ended { ownership, commit, is_parked }) = self.isolation.solo {
            let is_stored = |it: &mut Partition| it.committed_by >= commit && !(is_parked && it.journal.is_behind());
            self.isolation.solo.take_if(|_| self.partitions.owned(ownership).is_none_or(is_stored));
        }
        if self.running == 0
            && self.isolation.solo.is_none()
            && self.isolation.named.is_empty()
            && let Some(id) = self.isolation.suspects.pop_front()
        {
            self.isolation.solo = Some(Solo::Begun(id));
            self.name(id, true);
            let partition = self.partitions.expect(id.ownership);
            let delivery = partition.delivery(id.entry, partition.ledger[id.entry].attempts() + 1);
            self.notify(Notice::Isolating(delivery));
        }
        let is_stored = |&(id, commit): &(CallId, u64)| {
            let partition = self.partitions.get(id.ownership).expect("a named record's partition is owned");
            let is_parked = partition.stored(id.entry).is_none_or(|it| matches!(it, Stored::Current | Stored::Refused));
            is_parked && partition.is_confirmed && partition.committed_by >= commit
        };
        let mut sent = self.isolation.named.iter().take_while(|(_, commit)| self.commits.has_ended(*commit));
        let place = sent.position(is_stored)?;
        self.isolation.named.remove(place).map(|(id, _)| id)
    }

    /// A call has ended. Returns whether it was a suspect's, which ran alone.
    #[cold]
    pub(super) fn end_isolated(&mut self, id: CallId) -> bool {
        let is_solo = self.isolation.solo.take_if(|solo| *solo == Solo::Begun(id)).is_some();
        let Some(partition) = self.partitions.owned(id.ownership) else { return is_solo };
        if is_solo {
            let (commit, is_parked) =
                (partition.naming_commit(self.commits.next_number()), partition.stored(id.entry).is_some());
            self.isolation.solo = Some(Solo::Ended { ownership: id.ownership, commit, is_parked });
            partition.is_dirty = true;
            self.commits.hurry();
        }
        partition.unname(id.entry, self.now);
        is_solo
    }

    /// The record was in flight, beside others, when the process that handled it died.
    pub(super) fn suspect(&mut self, id: CallId, since: Time) {
        let partition = self.partitions.expect(id.ownership);
        let trouble = partition.ledger[id.entry].troubled();
        if !trouble.history.suspicion.is_suspect {
            (trouble.history.suspicion, trouble.suspected_at) =
                (Suspicion { is_suspect: true, ..Suspicion::NONE }, since);
        }
        trouble.standing = Standing::Due(self.now);
        partition.touch(id.entry);
        partition.enter(id.entry, Phase::Queued, self.now);
        partition.ready.push_front(id.entry);
        partition.schedule(&mut self.runnable);
    }

    /// Puts the suspects of these partitions back among their ready records, and those that are named if they leave.
    pub(super) fn release_suspects(&mut self, is_concerned: impl Fn(&Partition) -> bool) {
        let Isolation { named, suspects, solo } = &mut self.isolation;
        let mut release = |id: CallId, must_leave: bool| {
            let Some(partition) = self.partitions.owned(id.ownership) else { return true };
            let is_released = is_concerned(partition) && (!must_leave || partition.leaving.is_some());
            if is_released {
                partition.unname(id.entry, self.now);
                partition.make_ready(id.entry, self.now, &mut self.runnable);
            }
            is_released
        };
        suspects.retain(|&id| !release(id, false));
        named.retain(|&(id, _)| {
            let is_released = release(id, true);
            solo.take_if(|solo| is_released && *solo == Solo::Begun(id));
            !is_released
        });
    }
}
