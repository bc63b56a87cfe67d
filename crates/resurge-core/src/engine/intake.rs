//! Fetched records on their way in, and pausing when memory is short.

use std::collections::VecDeque;
use std::time::Duration;

use super::memory::{self, Memory};
use super::partition::{Partition, Pause};
use super::{Action, Engine, Notice, PartitionId};
use crate::record::Fetched;
use crate::time::Time;

const REFETCH_DELAY: Duration = Duration::from_secs(1);

/// Fetching waits this long at most for a journal to make room.
const ROOM_TIME_MAX: Duration = Duration::from_millis(200);

impl Engine {
    /// Whether to take more fetched records now. Leaving them with the client is the ordinary back-pressure.
    pub fn wants_records(&self) -> bool {
        let has_room = self.running + self.isolation.waiting() < self.plan.settings.concurrency;
        // A share group's records could take all the room for good, and a withdrawal can't wait.
        (has_room || self.shares.is_some())
            && !self.memory.writes_lag()
            && self.stopping.is_none()
            && !self.pace.holds_intake(self.now)
            && self.intake_waits_until().is_none()
    }

    /// While a partition waits a moment for its journal, records taken would only pile up until it was paused.
    pub(super) fn intake_waits_until(&self) -> Option<Time> {
        self.memory.is_well_stocked().then_some(())?;
        let waiting = self
            .partitions
            .iter()
            .filter(|partition| !partition.backlog.is_empty() && (partition.is_short || !partition.is_confirmed));
        waiting
            .filter_map(|partition| Some(partition.journal.making_room_since()? + ROOM_TIME_MAX))
            .find(|&until| until > self.now)
    }

    /// Takes records of one partition, in the order fetched. `log_start` is its first offset, or -1 if unknown.
    pub fn handle_fetched(&mut self, id: PartitionId, log_start: i64, records: impl IntoIterator<Item = Fetched>) {
        if self.shares.is_some() {
            records.into_iter().for_each(|record| self.take_request(id, log_start, record));
        } else {
            self.take_records(id, log_start, records);
        }
    }

    #[inline]
    pub(super) fn take_records(&mut self, id: PartitionId, log_start: i64, records: impl IntoIterator<Item = Fetched>) {
        let mut records = records.into_iter();
        let mut next = records.next();
        self.pace.note_intake(self.now);
        while let Some(first) = &next {
            let Some(partition) = self.read_up_to(id, first.offset, log_start) else { return };
            let ownership = partition.ownership;
            let partition = self.partitions.expect(ownership);
            let mut next_offset = first.offset;
            // A step back, or a gap that retention may have made, goes through `read_up_to` again.
            let follows = |next, offset| offset == next || (offset > next && next >= log_start);
            for record in next.take().into_iter().chain(&mut records) {
                if !follows(next_offset, record.offset) {
                    next = Some(record);
                    break;
                }
                let cost = memory::cost(&record.payload);
                if !self.memory.has_room(partition.held, cost) {
                    partition.pause(Pause { held: partition.held, refused: cost, until: self.now }, &mut self.actions);
                    break;
                }
                partition.held += cost;
                self.memory.records += cost;
                (next_offset, partition.watch.read_timestamp) = (record.offset + 1, record.timestamp);
                partition.backlog.push_back(record);
            }
            (partition.next_offset, partition.is_at_end) = (Some(next_offset), false);
            partition.schedule(&mut self.runnable);
        }
    }

    /// The fetch has reached the partition's end, which lies past any trailing transaction marker.
    pub fn handle_end_reached(&mut self, id: PartitionId, log_start: i64, end: i64) {
        let Some(&mut Partition { ownership, .. }) = self.read_up_to(id, end, log_start) else { return };
        let partition = self.partitions.expect(ownership);
        partition.is_at_end = true;
        partition.schedule(&mut self.runnable);
    }

    /// Where each partition that is being fetched goes on.
    pub fn read_positions(&self) -> impl Iterator<Item = (PartitionId, i64)> {
        let fetching = self.partitions.iter().filter(|it| it.pause.is_none() && it.leaving.is_none());
        fetching.filter_map(|partition| Some((partition.id, partition.next_offset?)))
    }

    /// A fetch failed. It is repeated from the same offset, since the client would skip a corrupt batch.
    pub fn handle_fetch_failed(&mut self, id: PartitionId, error: String) {
        // After a corrupt batch the client may report more, from the wrong bytes.
        let Some(partition) = self.partitions.find(id).filter(|partition| partition.pause.is_none()) else { return };
        partition.pause(Pause::until(self.now + REFETCH_DELAY), &mut self.actions);
        if let Some(skipped) = self.orders.unreadable(partition) {
            (partition.next_offset, partition.is_dirty, partition.fetch_error) = (Some(skipped.end), true, None);
            let notice = Notice::PassedOver(partition.source.clone(), skipped);
            return self.notify(notice);
        }
        if partition.fetch_error.replace(error.clone()).as_ref() != Some(&error) {
            let notice = Notice::FetchFailed(partition.source.clone(), error);
            self.notify(notice);
        }
    }

    /// Moves the read position to `offset`. Returns the partition if it takes records.
    pub(super) fn read_up_to(&mut self, id: PartitionId, offset: i64, log_start: i64) -> Option<&mut Partition> {
        let partition = self.partitions.find(id).filter(|it| it.pause.is_none() && it.leaving.is_none())?;
        partition.fetch_error = None;
        partition.is_dirty |= partition.next_offset != Some(offset);
        match partition.next_offset.replace(offset) {
            None => self.commits.hurry(),
            Some(expected) if offset < expected => self.rewind(id, offset),
            Some(expected) if expected < log_start.min(offset) => {
                let lost = expected..log_start.min(offset);
                self.counters.offsets_lost += lost.end.abs_diff(lost.start);
                let notice = Notice::OffsetsLost(partition.source.clone(), lost);
                self.notify(notice);
            }
            Some(_) => {}
        }
        self.partitions.find(id).filter(|partition| partition.pause.is_none())
    }
}

impl Pause {
    /// The end of a pause that lasts until the topic is next described.
    pub(super) const DESCRIPTION: Time = Time::MAX;

    /// A pause that memory has no part in.
    pub(super) fn until(until: Time) -> Self {
        Self { held: usize::MAX, refused: 0, until }
    }
}

impl Partition {
    pub(super) fn pause(&mut self, pause: Pause, actions: &mut VecDeque<Action>) {
        if self.pause.is_none() {
            self.pause = Some(pause);
            actions.push_back(Action::Pause(self.id));
        }
    }

    #[inline]
    pub(super) fn resume_if_due(&mut self, now: Time, memory: &Memory, actions: &mut VecDeque<Action>) {
        if let (Some(pause), None) = (self.pause, self.leaving)
            && now >= pause.until
            && memory.has_drained(self.held, pause.held)
            && memory.has_room(self.held, pause.refused)
        {
            self.pause = None;
            actions.push_back(Action::Resume(self.id, self.next_offset));
        }
    }
}
