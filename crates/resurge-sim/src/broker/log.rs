//! One partition, as a `read_committed` consumer sees it.

use std::collections::BTreeSet;

use resurge_core::record::{Fetched, Payload};

/// Records by offset, with gaps.
#[derive(Debug, Default)]
pub struct Log {
    start: i64,
    end: i64,
    records: Vec<Fetched>,
    /// The offsets of the records whose transactions are open.
    unsettled: BTreeSet<i64>,
}

impl Log {
    /// The first offset that retention has left.
    pub fn start(&self) -> i64 {
        self.start
    }

    /// The offset that the next record gets.
    pub fn end(&self) -> i64 {
        self.end
    }

    /// How far it can be read: up to the first record of an open transaction.
    pub fn stable_end(&self) -> i64 {
        self.unsettled.first().copied().unwrap_or(self.end)
    }

    /// The records at `offset` and after that can be read.
    pub fn from(&self, offset: i64) -> &[Fetched] {
        let place = |offset| self.records.partition_point(|record| record.offset < offset);
        &self.records[place(offset.min(self.stable_end()))..place(self.stable_end())]
    }

    /// As [`Log::append`], for a record that can't be read until it is settled.
    pub(super) fn append_unsettled(&mut self, timestamp: i64, payload: Payload) -> i64 {
        self.unsettled.insert(self.end);
        self.append(timestamp, payload)
    }

    /// Adds the marker of a transaction that has these records.
    pub(super) fn settle(&mut self, records: &[Fetched], is_committed: bool) {
        records.iter().for_each(|record| _ = self.unsettled.remove(&record.offset));
        if !is_committed {
            self.records.retain(|record| records.binary_search_by_key(&record.offset, |it| it.offset).is_err());
        }
        self.append_hidden(1);
    }

    /// Adds a record, and returns its offset.
    pub fn append(&mut self, timestamp: i64, payload: Payload) -> i64 {
        self.records.push(Fetched { offset: self.end, timestamp, payload });
        self.end += 1;
        self.end - 1
    }

    /// Uses up offsets that no consumer is given: those of aborted records, and of transaction markers.
    pub fn append_hidden(&mut self, count: i64) {
        self.end += count;
    }

    /// Retention: removes everything before `offset`, and returns the offsets of the records among it.
    pub fn delete_before(&mut self, offset: i64) -> Vec<i64> {
        self.start = offset.clamp(self.start, self.end);
        self.records.extract_if(.., |record| record.offset < offset).map(|record| record.offset).collect()
    }

    /// Compaction: removes each record whose key comes again, and returns their offsets.
    pub fn compact(&mut self) -> Vec<i64> {
        let mut later_keys = BTreeSet::new();
        let superseded =
            self.records.iter().rev().filter(|record| record.payload.key().is_some_and(|key| !later_keys.insert(key)));
        let mut offsets: Vec<_> = superseded.map(|record| record.offset).collect();
        offsets.reverse();
        self.records.retain(|record| offsets.binary_search(&record.offset).is_err());
        offsets
    }
}
