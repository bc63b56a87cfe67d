//! Reads stretches of one topic's partitions on the caller's thread, outside any group.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use resurge_core::engine::{PartitionId, Reading};
use resurge_core::record::Fetched;
use resurge_kafka::{Config, Error, ErrorKind, Fetch, Reader, Wake};

use crate::runtime::discard;

/// A scan that gets nothing for this long has failed.
const SILENCE_MAX: Duration = Duration::from_secs(30);

/// What a client rings, and what waits for that.
pub(super) fn bell() -> (Wake, mpsc::Receiver<()>) {
    let (ring, rung) = mpsc::sync_channel(1);
    (Arc::new(move || _ = ring.try_send(())), rung)
}

pub(crate) struct Scan {
    reader: Option<Reader>,
    rung: mpsc::Receiver<()>,
    /// Of each partition, the next offset and the end.
    left: BTreeMap<i32, Range<i64>>,
    /// Of each partition, the stretches that follow that one, the last first.
    later: BTreeMap<i32, Vec<Range<i64>>>,
    /// Whether it goes on past the ends.
    follows: bool,
    ready: VecDeque<(i32, Fetched)>,
    failure: Option<Error>,
}

fn id(partition: i32) -> PartitionId {
    PartitionId { topic: 0, partition }
}

impl Scan {
    /// Reads these offsets, and no later ones.
    pub fn new(
        config: &Config,
        topic: &str,
        stretches: impl IntoIterator<Item = (i32, Range<i64>)>,
    ) -> Result<Self, Error> {
        let stretches = stretches.into_iter().filter(|(_, offsets)| !offsets.is_empty());
        Self::start(
            |wake| Reader::new(&config.scanner(Duration::from_millis(10)), &[topic], wake),
            stretches.collect(),
            false,
        )
    }

    /// Reads several short stretches of each partition, which are given the last first, and none of which is empty.
    pub fn sparse(config: &Config, topic: &str, mut later: BTreeMap<i32, Vec<Range<i64>>>) -> Result<Self, Error> {
        let firsts = later.iter_mut().filter_map(|(&partition, stretches)| Some((partition, stretches.pop()?)));
        let mut scan =
            Self::start(|wake| Reader::new(&config.reader(Reading::Sweep), &[topic], wake), firsts.collect(), false)?;
        scan.later = later;
        Ok(scan)
    }

    /// Reads from these offsets on. The brokers hold each fetch for up to `wait`.
    pub fn following(
        config: &Config,
        topic: &str,
        wait: Duration,
        stretches: impl IntoIterator<Item = (i32, Range<i64>)>,
    ) -> Result<Self, Error> {
        Self::start(|wake| Reader::new(&config.scanner(wait), &[topic], wake), stretches.into_iter().collect(), true)
    }

    fn start(
        connect: impl FnOnce(Wake) -> Result<Reader, Error>,
        left: BTreeMap<i32, Range<i64>>,
        follows: bool,
    ) -> Result<Self, Error> {
        let (wake, rung) = bell();
        let mut reader = (!left.is_empty()).then(|| connect(wake)).transpose()?;
        if let Some(reader) = &mut reader {
            left.iter().try_for_each(|(&partition, offsets)| reader.read(id(partition), Some(offsets.start)))?;
        }
        Ok(Self { reader, rung, left, later: BTreeMap::new(), follows, ready: VecDeque::new(), failure: None })
    }

    /// Moves the ends of a scan that follows.
    pub fn extend(&mut self, ends: impl IntoIterator<Item = (i32, i64)>) {
        ends.into_iter()
            .for_each(|(partition, end)| _ = self.left.entry(partition).and_modify(|offsets| offsets.end = end));
    }

    /// How many offsets lie before the ends.
    pub fn left(&self) -> u64 {
        self.left.values().map(|offsets| (offsets.end - offsets.start).max(0) as u64).sum()
    }

    /// The next record with its partition; `None` once every end is reached.
    #[inline]
    pub fn next_to_end(&mut self) -> Result<Option<(i32, Fetched)>, Error> {
        while self.ready.is_empty() && self.left() > 0 {
            if !self.fetch(SILENCE_MAX)? {
                let text =
                    "nothing has come for 30 s; check that each broker's advertised address is reachable".to_owned();
                return Err(Error { kind: ErrorKind::Other, text });
            }
        }
        Ok(self.ready.pop_front())
    }

    /// The next record, if one comes within `wait`.
    pub fn next_within(&mut self, wait: Duration) -> Result<Option<(i32, Fetched)>, Error> {
        if self.ready.is_empty() {
            self.fetch(wait)?;
        }
        Ok(self.ready.pop_front())
    }

    /// Returns whether anything came within `wait`.
    fn fetch(&mut self, wait: Duration) -> Result<bool, Error> {
        let Self { reader: Some(reader), left, later, follows, ready, failure, rung } = self else { return Ok(false) };
        let (start, mut finished) = (Instant::now(), Vec::new());
        // The client goes on past a corrupt batch, so nothing counts after a failure.
        while failure.is_none() {
            let has_come = reader.poll(|PartitionId { partition, .. }, _, fetch| {
                let Some(offsets) =
                    left.get_mut(&partition).filter(|it| (*follows || !Range::is_empty(it)) && failure.is_none())
                else {
                    return;
                };
                match fetch {
                    Fetch::Records(records) => {
                        for record in records {
                            offsets.start = record.offset + 1;
                            ready.extend((*follows || record.offset < offsets.end).then_some((partition, record)));
                        }
                    }
                    Fetch::End(end) => offsets.start = end.max(offsets.start),
                    Fetch::Failed(Error { kind, text }) => {
                        *failure = Some(Error { kind, text: format!("partition {partition}: {text}") })
                    }
                }
                finished.extend((!*follows && Range::is_empty(offsets)).then_some(partition));
            });
            for partition in finished.drain(..) {
                match later.get_mut(&partition).and_then(Vec::pop) {
                    Some(next) => {
                        reader.read(id(partition), Some(next.start))?;
                        left.insert(partition, next);
                    }
                    None => reader.stop(id(partition)),
                }
            }
            if has_come || rung.recv_timeout(wait.saturating_sub(start.elapsed())).is_err() {
                return Ok(has_come);
            }
        }
        Err(failure.clone().expect("the loop has ended"))
    }
}

impl Drop for Scan {
    fn drop(&mut self) {
        discard(self.reader.take());
    }
}
