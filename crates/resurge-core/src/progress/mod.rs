//! The progress map: what a commit's metadata says about the offsets past the committed one.
//!
//! `docs/formats.md` describes the encoding. Whatever is doubtful is refused whole, which means a replay from the
//! committed offset and never a skip.

mod bits;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use crate::policy::{History, Suspicion};
use crate::record::is_topic_name;
use crate::time::Time;
use crate::verdict::Reason;
use bits::{BitReader, BitWriter, number_bits};

const PREFIX: &str = "resurge1:";

/// The broker's default for `offset.metadata.max.bytes`.
pub const LENGTH_MAX: usize = 4096;

/// All that comes before the holes at its longest, except the retry topic's name, and the checksum.
const HEAD_BITS: usize = 32 + 32 + 127 + 63 + 107 + 127 + 31 + 1 + 2 + 1 + 24 + 63 + 8;

const CRASHES_BITS: u32 = 2;

const ATTEMPTS_BITS: u32 = 20;
const IMMEDIATES_BITS: u32 = 4;
const BACKOFFS_BITS: u32 = 8;
const AGE_SECONDS_BITS: u32 = 24;
const STANDING_BITS: u32 = 34;
const REASON_BITS: u32 = 3;

const HISTORY_BITS: usize =
    (ATTEMPTS_BITS + IMMEDIATES_BITS + BACKOFFS_BITS + AGE_SECONDS_BITS + Suspicion::BITS + 2 + STANDING_BITS) as usize;

/// A hole's history is a number: none, a new one that follows, or from this on, an earlier one again.
const NO_HISTORY: u64 = 0;
const NEW_HISTORY: u64 = 1;
const EARLIER_HISTORY: u64 = 2;

/// A map that is short of room shares histories between holes. Room is kept for this many.
const SHARED_HISTORIES: usize = 29;

/// What a map must keep free so that `records` of its holes can fail.
#[inline]
pub fn failure_bits(records: usize) -> usize {
    let reference = number_bits(EARLIER_HISTORY + SHARED_HISTORIES as u64 - 1) - number_bits(NO_HISTORY);
    records * reference + records.min(SHARED_HISTORIES) * HISTORY_BITS
}

/// What a hole adds to the map when it lies `distance` offsets past the one before.
///
/// Joining two distances never costs more than they did apart, so finishing a record never grows the map.
#[inline]
pub fn hole_bits(distance: i64) -> usize {
    number_bits(distance as u64 - 1) + number_bits(NO_HISTORY)
}

/// The bits that holes may take in a map of `length` characters that names this retry topic.
pub fn capacity_bits(length: usize, journal: &str) -> usize {
    (length.saturating_sub(PREFIX.len()) * 6 / 8 * 8).saturating_sub(HEAD_BITS + 8 * journal.len())
}

/// Where a failed record stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    /// It is to be called again, not before this time.
    Due(Time),
    /// It gets no more calls, but hasn't ended: it is held, or its dead letter isn't confirmed.
    GivenUp {
        /// Why.
        reason: Reason,
        /// The rule whose ladder applied.
        rule: Option<usize>,
    },
    /// Its call was about to start. A new owner that finds this knows that it was in flight at a death.
    Named {
        /// Whether no other call was.
        is_alone: bool,
    },
}

/// An unfinished record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hole {
    /// Its offset.
    pub offset: i64,
    /// Its failures so far, if it has any.
    pub failed: Option<(History, Standing)>,
}

/// One partition's progress.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ProgressMap {
    /// The fingerprint of the topic's id; 0 where the broker has no ids.
    pub topic: u32,
    /// How many partitions the topic had when the group began at its end; 0 if it didn't.
    pub began: u32,
    /// The unfinished records below `end`, in order. All other offsets below `end` are finished.
    pub holes: Vec<Hole>,
    /// The first offset that the map says nothing about.
    pub end: i64,
    /// Whether its writer still worked on the partition. It isn't after a hand-over.
    pub is_in_use: bool,
    /// How many recent owners have died in a row, up to [`ProgressMap::CRASHES_MAX`].
    pub crashes: u8,
    /// When a call for the topic last succeeded.
    pub last_success: Option<Time>,
    /// The records that wait in a retry topic, if any do.
    pub parked: Option<Parked>,
}

/// Where a partition's parked records are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parked {
    /// How many there are; not 0.
    pub count: u32,
    /// The retry topic.
    pub topic: Arc<str>,
}

/// Why a commit's metadata was not used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unusable {
    /// Another program, or a newer resurge, wrote it.
    Foreign,
    /// It fails its checksum or is malformed.
    Damaged,
    /// The offset was moved after the map was written.
    Moved,
}

impl fmt::Display for Unusable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Foreign => "it is not a progress map that this version reads",
            Self::Damaged => "it is damaged",
            Self::Moved => "it describes another offset",
        })
    }
}

/// The fingerprint of a topic id.
pub fn fingerprint(topic_id: u128) -> u32 {
    if topic_id == 0 { 0 } else { crc32fast::hash(&topic_id.to_be_bytes()).max(1) }
}

impl ProgressMap {
    /// What any program's commit comes to, with the time of writing if resurge wrote it. Times stay the writer's.
    pub fn of(commit: &crate::engine::Commit) -> (Self, Option<Time>) {
        let plain = (Self { end: commit.offset, ..Self::default() }, None);
        Self::decode_dated(commit.offset, &commit.metadata, Time::MAX)
            .map_or(plain, |(map, written)| (map, Some(written)))
    }

    /// Crashes aren't counted beyond this.
    pub const CRASHES_MAX: u8 = (1 << CRASHES_BITS) - 1;

    /// The offset to commit: that of the lowest unfinished record.
    pub fn base(&self) -> i64 {
        self.holes.first().map_or(self.end, |hole| hole.offset)
    }

    /// The unfinished record at this offset, if the map lists it.
    pub fn hole(&self, offset: i64) -> Option<&Hole> {
        self.holes.get(self.holes.binary_search_by_key(&offset, |hole| hole.offset).ok()?)
    }

    /// Whether the record at this offset is finished or parked.
    pub fn covers(&self, offset: i64) -> bool {
        offset < self.end && self.hole(offset).is_none()
    }

    /// Makes the map fit `length` characters, and returns whether it had to forget its latest offsets for that.
    /// What the map no longer covers is replayed in order.
    pub fn fit(&mut self, length: usize, now: Time) -> bool {
        self.condense(length, now);
        let fitting = self.fitting(length);
        let Some(first_forgotten) = self.holes.get(fitting) else { return false };
        self.end = first_forgotten.offset;
        self.holes.truncate(fitting);
        true
    }

    /// As [`ProgressMap::fit`], where no finished record may be replayed. It forgets its latest failures instead.
    pub fn fit_whole(&mut self, length: usize, now: Time) -> bool {
        self.condense(length, now);
        let mut kept = self.holes.len();
        while kept > 0 && self.fitting(length) < self.holes.len() {
            kept = kept * 3 / 4;
            self.holes[kept..].iter_mut().for_each(|hole| hole.failed = None);
        }
        kept < self.holes.len()
    }

    /// If room is short, holes that have used the same attempts and wait about as long share one history, with the latest
    /// of their times. A new owner retries none earlier, and none later than after a minute or eight times its wait.
    fn condense(&mut self, length: usize, now: Time) {
        let doublings = |due: Time, unit: u64| (due.since(now).as_secs() / unit).checked_ilog2();
        if self.fitting(length) < self.holes.len() {
            self.share_histories(|history, due| (history.immediates, history.backoffs, doublings(due, 1)));
        }
        if self.fitting(length) < self.holes.len() {
            self.share_histories(|_, due| doublings(due, 60).map(|doublings| doublings / 3));
        }
    }

    /// How many of the holes fit.
    fn fitting(&self, length: usize) -> usize {
        let mut room = capacity_bits(length, self.parked.as_ref().map_or("", |parked| &parked.topic));
        let fits = |&(gap, reference): &(u64, u64)| {
            let bits =
                number_bits(gap) + number_bits(reference) + if reference == NEW_HISTORY { HISTORY_BITS } else { 0 };
            room.checked_sub(bits).inspect(|left| room = *left).is_some()
        };
        self.codes().take_while(fits).count()
    }

    /// For each hole, the offsets between it and the one before, and the number that stands for its history.
    fn codes(&self) -> impl Iterator<Item = (u64, u64)> {
        let (mut previous, mut written) = (self.base() - 1, BTreeMap::new());
        self.holes.iter().map(move |hole| {
            let gap = (hole.offset - std::mem::replace(&mut previous, hole.offset) - 1) as u64;
            let next = EARLIER_HISTORY + written.len() as u64;
            let reference = hole.failed.map_or(NO_HISTORY, |failed| *written.entry(failed).or_insert(next));
            (gap, if reference == next { NEW_HISTORY } else { reference })
        })
    }

    /// Gives one history to all holes that agree in their attempts, suspicion and kind of standing, and in `likeness`.
    fn share_histories<L: Ord>(&mut self, likeness: impl Fn(History, Time) -> L) {
        let exactly = |history: History| (history.attempts, history.suspicion, history.is_blank());
        let class = |(history, standing): (History, Standing)| match standing {
            Standing::Due(due) => (exactly(history), None, likeness(history, due)),
            other => (exactly(history), Some(other), likeness(history, Time::default())),
        };
        let mut shared = BTreeMap::new();
        for failed @ (history, standing) in self.holes.iter().filter_map(|hole| hole.failed) {
            let (most, latest) = shared.entry(class(failed)).or_insert(failed);
            most.immediates = most.immediates.max(history.immediates);
            most.backoffs = most.backoffs.max(history.backoffs);
            most.first_failure = most.first_failure.max(history.first_failure);
            *latest = standing.max(*latest);
        }
        self.holes.iter_mut().for_each(|hole| hole.failed = hole.failed.map(|failed| shared[&class(failed)]));
    }

    /// The metadata to commit with [`ProgressMap::base`].
    pub fn encode(&self, now: Time) -> String {
        let mut bits = BitWriter::default();
        let written = Time::from_millis(now.millis());
        bits.fixed(self.topic.into(), 32);
        for number in [self.base() as u64, self.began.into(), now.millis(), (self.end - self.base()) as u64] {
            bits.number(number);
        }
        bits.fixed(self.is_in_use.into(), 1);
        bits.fixed(self.crashes.into(), CRASHES_BITS);
        bits.fixed(self.last_success.is_some().into(), 1);
        self.last_success.into_iter().for_each(|time| write_age(&mut bits, time, written));
        bits.number(self.parked.as_ref().map_or(0, |parked| parked.count.into()));
        if let Some(Parked { topic, .. }) = &self.parked {
            [topic.len() as u8].into_iter().chain(topic.bytes()).for_each(|byte| bits.fixed(byte.into(), 8));
        }
        bits.number(self.holes.len() as u64);
        for (hole, (gap, reference)) in self.holes.iter().zip(self.codes()) {
            bits.number(gap);
            bits.number(reference);
            if let (Some((history, standing)), NEW_HISTORY) = (hole.failed, reference) {
                write_failed(&mut bits, history, standing, written);
            }
        }
        let mut bytes = bits.finish();
        bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
        let mut text = String::from(PREFIX);
        URL_SAFE_NO_PAD.encode_string(bytes, &mut text);
        text
    }

    /// Reads the metadata that was committed with `offset`.
    ///
    /// If the writer's clock was ahead of `now`, times are moved back, so that no wait grows by the difference.
    pub fn decode(offset: i64, metadata: &[u8], now: Time) -> Result<Self, Unusable> {
        Self::decode_dated(offset, metadata, now).map(|(map, _)| map)
    }

    /// As [`ProgressMap::decode`], with the time of writing.
    pub fn decode_dated(offset: i64, metadata: &[u8], now: Time) -> Result<(Self, Time), Unusable> {
        let text = metadata.strip_prefix(PREFIX.as_bytes()).ok_or(Unusable::Foreign)?;
        let bytes = URL_SAFE_NO_PAD.decode(text).map_err(|_| Unusable::Damaged)?;
        let (body, checksum) = bytes.split_last_chunk().ok_or(Unusable::Damaged)?;
        if crc32fast::hash(body).to_be_bytes() != *checksum {
            return Err(Unusable::Damaged);
        }
        let (map, written) = read_map(&mut BitReader::new(body), now).ok_or(Unusable::Damaged)?;
        if map.base() == offset { Ok((map, written)) } else { Err(Unusable::Moved) }
    }
}

/// The whole second that ages count back from. It is never before a failure rounded up to the second.
fn age_origin(written: Time) -> u64 {
    written.millis() / 1000 + 1
}

/// Times are rounded up, so that neither a retry nor a deadline comes early.
fn write_age(bits: &mut BitWriter, time: Time, written: Time) {
    bits.fixed(age_origin(written).saturating_sub(time.micros().div_ceil(1_000_000)), AGE_SECONDS_BITS);
}

fn read_age(bits: &mut BitReader<'_>, written: Time, now: Time) -> Option<Time> {
    let age = bits.fixed(AGE_SECONDS_BITS)?;
    let seconds = if age == (1 << AGE_SECONDS_BITS) - 1 { 0 } else { age_origin(written).saturating_sub(age) };
    Some(Time::from_epoch(Duration::from_secs(seconds)).minus(written.since(now)))
}

fn write_failed(bits: &mut BitWriter, history: History, standing: Standing, written: Time) {
    bits.fixed(history.attempts.into(), ATTEMPTS_BITS);
    bits.fixed(history.immediates.into(), IMMEDIATES_BITS);
    bits.fixed(history.backoffs.into(), BACKOFFS_BITS);
    write_age(bits, history.first_failure, written);
    bits.fixed(history.suspicion.to_bits(), Suspicion::BITS);
    let (kind, detail) = match standing {
        Standing::Due(due) => (0, due.micros().div_ceil(1000).saturating_sub(written.millis())),
        Standing::GivenUp { reason, rule } => {
            (1, rule.map_or(0, |index| index as u64 + 1) << REASON_BITS | reason as u64)
        }
        Standing::Named { is_alone } => (2, is_alone.into()),
    };
    bits.fixed(kind, 2);
    bits.fixed(detail, STANDING_BITS);
}

fn read_map(bits: &mut BitReader<'_>, now: Time) -> Option<(ProgressMap, Time)> {
    let topic = bits.fixed(32)? as u32;
    let base = i64::try_from(bits.number()?).ok()?;
    let began = u32::try_from(bits.number()?).ok()?;
    let written = Time::from_millis(bits.number()?);
    let end = base.checked_add_unsigned(bits.number()?)?;
    let (is_in_use, crashes) = (bits.fixed(1)? == 1, bits.fixed(CRASHES_BITS)? as u8);
    let last_success = if bits.fixed(1)? == 1 { Some(read_age(bits, written, now)?) } else { None };
    let parked = match u32::try_from(bits.number()?).ok()? {
        0 => None,
        count => {
            let name: String =
                (0..bits.fixed(8)?).map(|_| Some(char::from(bits.fixed(8)? as u8))).collect::<Option<_>>()?;
            Some(Parked { count, topic: is_topic_name(&name).then(|| name.into())? })
        }
    };
    let (mut holes, mut histories) = (Vec::new(), Vec::new());
    let mut previous = base - 1;
    for _ in 0..bits.number()? {
        let offset = (previous + 1).checked_add_unsigned(bits.number()?).filter(|&offset| offset < end)?;
        let failed = match bits.number()? {
            NO_HISTORY => None,
            NEW_HISTORY => Some(*histories.push_mut(read_failed(bits, written, now)?)),
            earlier => Some(*histories.get(usize::try_from(earlier - EARLIER_HISTORY).ok()?)?),
        };
        holes.push(Hole { offset, failed });
        previous = offset;
    }
    let map = ProgressMap { topic, began, holes, end, is_in_use, crashes, last_success, parked };
    (map.base() == base).then_some((map, written))
}

fn read_failed(bits: &mut BitReader<'_>, written: Time, now: Time) -> Option<(History, Standing)> {
    let history = History {
        attempts: bits.fixed(ATTEMPTS_BITS)? as u32,
        immediates: bits.fixed(IMMEDIATES_BITS)? as u8,
        backoffs: bits.fixed(BACKOFFS_BITS)? as u8,
        first_failure: read_age(bits, written, now)?,
        suspicion: Suspicion::from_bits(bits.fixed(Suspicion::BITS)?),
    };
    let standing = match (bits.fixed(2)?, bits.fixed(STANDING_BITS)?) {
        (0, wait) => Standing::Due((written + Duration::from_millis(wait)).minus(written.since(now))),
        (1, detail) => Standing::GivenUp {
            reason: *Reason::ALL.get(detail as usize % (1 << REASON_BITS))?,
            rule: ((detail >> REASON_BITS) as usize).checked_sub(1),
        },
        (2, alone) => Standing::Named { is_alone: alone == 1 },
        _ => return None,
    };
    Some((history, standing))
}
