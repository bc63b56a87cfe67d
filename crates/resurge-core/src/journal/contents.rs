//! What waits in a partition of a retry topic, as someone who isn't its owner finds it.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Entry, Errors, Parked, Read, Reader, Refusal, addressee};
use crate::policy::History;
use crate::progress::{ProgressMap, Standing};
use crate::record::{Delivery, Fetched, Payload, Source};
use crate::settings::Settings;
use crate::time::Time;

/// A record in a retry topic.
#[derive(Clone, Copy, Debug)]
pub struct Waiting<'a> {
    /// Its partition in the source.
    pub partition: i32,
    /// Which record it is.
    pub origin: Parked<'a>,
    /// Its failures; `None` if it is untried.
    pub failed: Option<(History, Standing)>,
    /// Their errors, where they are known.
    pub errors: Option<Errors<'a>>,
    /// In a share group, the partition and the position of its request.
    pub request: Option<(i32, i64)>,
    /// With one or two entries as its last headers.
    stored: &'a Payload,
    entries: usize,
}

impl Waiting<'_> {
    /// Its key; `None` is null.
    pub fn key(&self) -> Option<&[u8]> {
        self.stored.key()
    }

    /// The record as its next call would have it.
    pub fn delivery(&self, topic: &Arc<str>) -> Delivery {
        let Parked { source, offset, timestamp, redrive, .. } = self.origin;
        let payload = (0..self.entries).fold(self.stored.clone(), |payload, _| payload.without_last_header());
        Delivery {
            source: Arc::new(Source::identified(source, topic.clone(), self.partition, redrive)),
            record: Fetched { offset, timestamp, payload },
            attempt: self.failed.map_or(0, |(history, _)| history.attempts) + 1,
            delivery_count: 0,
        }
    }
}

/// Follows one partition of a retry topic from its first record, and keeps a `T` for each record of interest that waits.
pub struct Contents<T> {
    reader: Reader,
    of: (Arc<str>, String),
    partition: i32,
    addressee: u64,
    is_share: bool,
    parked: BTreeMap<i64, T>,
    /// A share group's requests, each with its nonce if it is a stand-in.
    requests: BTreeMap<i64, (T, Option<u64>)>,
    stand_ins: BTreeMap<u64, i64>,
}

impl<T> Contents<T> {
    /// For this partition of the retry topic of the source `topic`.
    pub fn new(settings: &Settings, topic: &Arc<str>, partition: i32) -> Self {
        Self {
            reader: Reader::default(),
            of: (topic.clone(), settings.consumer_group()),
            partition,
            addressee: addressee(topic, &settings.group),
            is_share: settings.is_share(),
            parked: BTreeMap::new(),
            requests: BTreeMap::new(),
            stand_ins: BTreeMap::new(),
        }
    }

    /// Takes the next record. If that leaves one waiting, `keep` says what to keep of it.
    pub fn take(&mut self, record: &Fetched, keep: impl FnOnce(&Waiting<'_>) -> Option<T>) -> Result<(), Refusal> {
        let waiting = |partition, origin @ Parked { failed, errors, .. }, request| Waiting {
            partition: origin.redrive.map_or(partition, |redrive| redrive.partition),
            origin,
            failed,
            errors,
            request,
            stored: &record.payload,
            entries: 1,
        };
        match self.reader.read(record, (&self.of.0, &self.of.1), Time::MAX)? {
            Read::Parked(_, parked) => {
                parked.replaces.iter().for_each(|position| drop(self.parked.remove(position)));
                let kept = if self.is_share {
                    self.forget_request(parked.offset);
                    let inner = record.payload.without_last_header();
                    let Ok(Entry::Request(request)) = Entry::decode(&inner, Time::MAX) else { return Ok(()) };
                    let Parked { failed, errors, offset, .. } = parked;
                    keep(&Waiting {
                        partition: request.partition,
                        origin: request.parked,
                        failed,
                        errors,
                        request: Some((self.partition, offset)),
                        stored: &record.payload,
                        entries: 2,
                    })
                } else {
                    keep(&waiting(self.partition, parked, None))
                };
                self.parked.extend(kept.map(|kept| (record.offset, kept)));
            }
            Read::Done(_, positions) => positions.iter().for_each(|position| drop(self.parked.remove(&position))),
            Read::Request(request) if request.addressee != self.addressee => {}
            Read::Request(request) if self.is_share => {
                request.withdraws.or(request.stand_in).into_iter().for_each(|nonce| self.withdraw(nonce));
                if let Some(kept) =
                    keep(&waiting(request.partition, request.parked, Some((self.partition, record.offset))))
                {
                    self.requests.insert(record.offset, (kept, request.stand_in));
                    self.stand_ins.extend(request.stand_in.map(|nonce| (nonce, record.offset)));
                }
            }
            Read::Request(request) if request.parked.redrive.is_some() => {
                self.parked
                    .extend(keep(&waiting(request.partition, request.parked, None)).map(|it| (record.offset, it)));
            }
            Read::Withdrawal(nonce) => self.withdraw(nonce),
            _ => {}
        }
        Ok(())
    }

    fn withdraw(&mut self, nonce: u64) {
        self.stand_ins.get(&nonce).copied().into_iter().for_each(|position| self.forget_request(position));
    }

    fn forget_request(&mut self, position: i64) {
        if let Some((_, Some(nonce))) = self.requests.remove(&position) {
            self.stand_ins.remove(&nonce);
        }
    }

    /// Forgets what was trimmed, and the requests that `commit` covers. That must be from before the last read, which
    /// then has the entries of those that were parked.
    pub fn settle(&mut self, first_position: i64, commit: Option<&ProgressMap>) {
        self.parked = self.parked.split_off(&first_position);
        let passed = self.requests.range(..commit.map_or(0, |map| map.end).max(first_position)).map(|(&at, _)| at);
        let ended = passed.filter(|&at| at < first_position || commit.is_some_and(|map| map.covers(at)));
        ended.collect::<Vec<_>>().into_iter().for_each(|position| self.forget_request(position));
    }

    /// What is kept of the records that wait.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.parked.values().chain(self.requests.values().map(|(kept, _)| kept))
    }
}
