//! A client's positions in the partitions that it believes it owns.

use std::collections::BTreeMap;

use resurge_core::engine::PartitionId;
use resurge_core::record::Fetched;

use super::Log;

/// What a fetch gives.
#[derive(Debug, PartialEq, Eq)]
pub enum Fetch<'a> {
    /// Records, in order.
    Records(&'a [Fetched]),
    /// The partition's end, at this offset.
    End(i64),
}

/// Fetches like librdkafka: whether or not the group still agrees, and from the log's start if that has overtaken it.
#[derive(Debug, Default)]
pub struct Fetcher(BTreeMap<PartitionId, Cursor>);

#[derive(Debug)]
struct Cursor {
    offset: i64,
    is_paused: bool,
    reported_end: Option<i64>,
}

impl Fetcher {
    /// The partitions that are assigned.
    pub fn partitions(&self) -> Vec<PartitionId> {
        self.0.keys().copied().collect()
    }

    /// Fetches a partition from `offset`, or from its first record.
    pub fn assign(&mut self, id: PartitionId, offset: Option<i64>) {
        self.0.insert(id, Cursor { offset: offset.unwrap_or(0), is_paused: false, reported_end: None });
    }

    /// Forgets a partition.
    pub fn release(&mut self, id: PartitionId) {
        self.0.remove(&id);
    }

    /// Stops fetching a partition until it is assigned again.
    pub fn pause(&mut self, id: PartitionId) {
        self.0.get_mut(&id).expect("only an assigned partition is paused").is_paused = true;
    }

    /// The partitions for which a fetch would give something.
    pub fn fetchable<'a>(&'a self, logs: &'a BTreeMap<PartitionId, Log>) -> impl Iterator<Item = PartitionId> + 'a {
        let has_news = |(id, cursor): &(&PartitionId, &Cursor)| {
            !cursor.is_paused && cursor.reported_end != Some(logs[*id].stable_end())
        };
        self.0.iter().filter(has_news).map(|(id, _)| *id)
    }

    /// Up to `count` records, or else the end.
    pub fn fetch<'a>(&mut self, id: PartitionId, log: &'a Log, count: usize) -> Fetch<'a> {
        let cursor = self.0.get_mut(&id).expect("only an assigned partition is fetched");
        let records = log.from(cursor.offset);
        match &records[..count.min(records.len())] {
            records @ [.., last] => {
                cursor.offset = last.offset + 1;
                Fetch::Records(records)
            }
            [] => {
                (cursor.offset, cursor.reported_end) = (log.stable_end(), Some(log.stable_end()));
                Fetch::End(log.stable_end())
            }
        }
    }
}
