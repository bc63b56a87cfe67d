//! Draws a scenario from a seed. Each seed turns whole kinds of trouble off, so that the rest meet more often.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use resurge_core::plan::Plan;
use resurge_core::progress::LENGTH_MAX;
use resurge_core::record::{Headers, Payload};
use resurge_core::settings::{
    GiveUp, GroupType, Groups, Guarantee, Layout, LetterHeaders, Ordering, Rate, Retry, Reuse, Rule, Settings, Start,
};
use resurge_core::share::POLLERS;
use resurge_core::verdict::Verdict;

use super::handlers::{RULED_ERROR, Script, Trouble};
use super::{EXACTLY_ONCE, SHARE, SPRING};
use crate::broker::Protocol;
use crate::world::{Fault, Timing};

pub(super) struct Scenario {
    pub plan: Arc<Plan>,
    /// What an operator deploys once the faults have stopped, where the first plan would never settle.
    pub mended_plan: Option<Arc<Plan>>,
    pub partition_counts: Vec<usize>,
    pub protocol: Protocol,
    pub timing: Timing,
    pub metadata_length_max: usize,
    /// How many offsets of a partition a share group keeps in flight.
    pub span: i64,
    pub members: usize,
    pub skew_max: Duration,
    pub record_bytes: u64,
    /// In the order of their times.
    pub happenings: Vec<(Duration, Happening)>,
    pub calm_after: Duration,
}

/// Where one concerns a member or a partition, that is drawn when it happens.
pub(super) enum Happening {
    Produce { route: usize, payload: Payload, script: Script },
    Hide(i64),
    AddPartition,
    Join,
    Stop,
    Crash(u32),
    Freeze(Duration),
    Evict(bool),
    TakeId,
    HandlerOutage(Duration, Verdict),
    Retention,
    Compaction,
    Cluster(Fault),
}

/// With whether the guarantee is exactly-once.
struct Draw(fastrand::Rng, bool);

impl Draw {
    fn percent(&mut self, chance: u32) -> bool {
        self.0.u32(..100) < chance
    }

    fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.0.usize(..choices.len())]
    }

    fn millis(&mut self, range: RangeInclusive<u64>) -> Duration {
        Duration::from_millis(self.0.u64(range))
    }

    fn retry(&mut self) -> Retry {
        let initial = self.millis(0..=1500);
        Retry::default()
            .attempts(self.0.u32(1..=5))
            .immediate(self.0.u32(..=2))
            .initial(initial)
            .multiplier(self.one_of(&[1.0, 2.0, 3.5]))
            .max(initial + self.millis(200..=4000))
            .jitter(self.one_of(&[0.0, 0.5, 1.0]))
            .deadline(self.millis(500..=12_000))
    }

    fn settings(&mut self, topics: usize, timing: &Timing) -> Settings {
        let mut settings = Settings::default();
        (settings.brokers, settings.group) = ("model".to_owned(), "group".to_owned());
        settings.topics = (0..topics).map(|topic| format!("t{topic}")).collect();
        settings.ordering =
            self.one_of(&[Ordering::Key, Ordering::Key, Ordering::Key, Ordering::Partition, Ordering::None]);
        settings.start = if self.percent(20) { Start::Latest } else { Start::Earliest };
        settings.concurrency = self.one_of(&[1, 2, 4, 16, 64]);
        settings.shutdown_timeout = self.one_of(&[0, 200, 2000, 25_000].map(Duration::from_millis));
        settings.handler.timeout = Some(self.millis(500..=6000));
        settings.handler.rate =
            self.percent(10).then(|| Rate { calls: self.0.u32(5..200), per: Duration::from_secs(1) });
        settings
            .kafka
            .insert("max.poll.interval.ms".to_owned(), timing.rebalance_timeout.as_millis().to_string().into());
        let give_up = [GiveUp::Skip, GiveUp::Hold, GiveUp::Stop].get(self.0.usize(..12)).copied();
        settings.retry = self.retry().give_up(give_up.unwrap_or(GiveUp::DeadLetter));
        settings.retry.layout = self.percent(15).then_some(Layout::None);
        settings.retry.park_after = Some(self.one_of(&[0, 0, 300, 2000].map(Duration::from_millis)));
        settings.retry.max_parked = self.percent(15).then(|| self.0.usize(..5));
        settings.outage.probe = self.one_of(&[50, 1000].map(Duration::from_millis));
        settings.outage.limit = self.percent(20).then(|| self.millis(0..=5000));
        settings.handler.batch =
            (settings.ordering != Ordering::Partition && self.percent(20)).then(|| self.0.u32(2..10));
        if self.percent(30) {
            let mut rule = Rule::default().verdict(self.one_of(&[
                Verdict::Ok,
                Verdict::Retry,
                Verdict::Unavailable,
                Verdict::Invalid,
            ]));
            (rule.error, rule.backoff) = (Some(RULED_ERROR.to_owned()), self.retry());
            settings.rule.push(rule);
        }
        if self.1 {
            settings.guarantee = Guarantee::ExactlyOnce;
            settings.commit_interval = Some(self.one_of(&[0, 100, 100, 700].map(Duration::from_millis)));
            settings
                .kafka
                .insert("transaction.timeout.ms".to_owned(), self.one_of(&["2000", "10000"]).to_owned().into());
        }
        settings
    }

    /// Turns settings into a share group's.
    fn share(&mut self, settings: &mut Settings, is_crowded: bool) {
        (settings.group_type, settings.ordering, settings.start) = (GroupType::Share, Ordering::None, Start::Earliest);
        // With no retry topic a crowd would need hours, and a tenth of the lock must do for a dead letter.
        settings.retry.layout.take_if(|_| is_crowded);
        let least = if settings.retry.layout.is_some() { 2 } else { 1 };
        let lock = self.one_of(&[least, least, 3, 30].map(Duration::from_secs));
        (settings.share.lock, settings.share.delivery_limit) = (Some(lock), Some(self.one_of(&[2, 3, 5, 5])));
        if settings.retry.layout == Some(Layout::None) {
            (settings.handler.timeout, settings.handler.rate) =
                (settings.handler.timeout.filter(|&it| it <= lock / 2), None);
            settings.retry.give_up.take_if(|give_up| *give_up != GiveUp::Skip);
        }
    }

    fn script(&mut self, failing: u32, call_time_max: Duration, emitting: u32, killing: u32) -> Script {
        let troubles = [
            Trouble::Always(Verdict::Transient),
            Trouble::Always(Verdict::Retry),
            Trouble::Always(Verdict::Unavailable),
            Trouble::Always(Verdict::Invalid),
            Trouble::Mixed,
            Trouble::Mixed,
            Trouble::Ruled,
            Trouble::Hangs,
        ];
        let (trouble, failures) = match self.percent(failing) {
            true if self.percent(2) => (Trouble::Always(Verdict::Stop), 1),
            true if self.percent(killing) => {
                (self.one_of(&[Trouble::Kills, Trouble::KillsHandler]), self.one_of(&[1, 3, 12]))
            }
            true => (self.one_of(&troubles), self.one_of(&[1, 1, 2, 3, 6, 40])),
            false => (Trouble::Mixed, 0),
        };
        let outputs = if self.percent(emitting) { self.0.usize(1..=2) } else { 0 };
        Script {
            failures,
            trouble,
            call_time_max: if self.percent(10) { 20 * call_time_max } else { call_time_max },
            outputs,
            output_bytes: if self.1 && self.percent(5) { 200 } else { 0 },
        }
    }

    fn records(
        &mut self,
        count: usize,
        keys: usize,
        failing: u32,
        span: Duration,
        value_bytes: usize,
    ) -> Vec<(Duration, Happening)> {
        let (call_time_max, emitting) = (
            self.one_of(&[0, 5, 50, 300].map(Duration::from_millis)),
            self.one_of(if self.1 { &[30, 70, 100] } else { &[0, 0, 30] }),
        );
        let (backlog, killing) = (self.one_of(&[0, 30, 100]), if count < 1000 && self.percent(10) { 10 } else { 0 });
        let record = |_| {
            let (route, mut headers) = (self.0.usize(..keys), Headers::default());
            let forms = [None, Some(&b""[..]), Some(&b"\xff"[..])];
            (0..self.0.usize(..3)).for_each(|_| headers.push(b"twin", self.one_of(&forms)));
            let key = Some(format!("k{route}")).filter(|_| !self.percent(5));
            let value = Some(vec![self.0.u8(..); value_bytes]).filter(|_| !self.percent(5));
            let payload = Payload::new(key.as_deref().map(str::as_bytes), value.as_deref(), &headers);
            let time = if self.percent(backlog) { Duration::ZERO } else { span.mul_f64(self.0.f64()) };
            (
                time,
                Happening::Produce { route, payload, script: self.script(failing, call_time_max, emitting, killing) },
            )
        };
        (0..count).map(record).collect()
    }

    fn trouble(&mut self, kind: usize) -> Happening {
        let lasts = self.millis(50..=8000);
        match kind {
            0 => Happening::Hide(self.one_of(&[1, 1, 5, 100_000])),
            1 => Happening::AddPartition,
            2 | 3 => Happening::Join,
            4 | 5 => Happening::Stop,
            6 | 7 => Happening::Crash(self.one_of(&[0, 1, 2, 3, 5, 8, 20])),
            8 => Happening::Freeze(lasts),
            9 => Happening::Evict(self.percent(30)),
            10 => Happening::HandlerOutage(lasts, self.one_of(&[Verdict::Unavailable, Verdict::Retry])),
            11 => Happening::Retention,
            12 => Happening::Compaction,
            13 => Happening::Cluster(Fault::Outage(lasts)),
            14 => Happening::Cluster(Fault::Commits(lasts)),
            15 => Happening::Cluster(Fault::Writes(lasts)),
            16 => Happening::Cluster(Fault::Fetches(lasts)),
            17 => Happening::Evict(false),
            18 | 19 => Happening::Cluster(Fault::JournalReads(lasts)),
            20 => Happening::Cluster(Fault::ParkedBytesMax(self.one_of(&[30, 1020]))),
            21 => Happening::Cluster(Fault::DeleteDeadLetterTopic),
            22 | 23 => Happening::TakeId,
            24 => Happening::Cluster(Fault::ExpireIds),
            _ => Happening::Cluster(Fault::OutputBytesMax(100)),
        }
    }
}

/// What a record takes beyond its value, at the least.
const RECORD_OVERHEAD: u64 = 150;

/// How many kinds of trouble there are, without transactions and with them.
const TROUBLE_KINDS: [usize; 2] = [22, 26];

impl Scenario {
    pub fn draw(seed: u64) -> Self {
        let mut draw = Draw(
            fastrand::Rng::with_seed(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15)),
            (EXACTLY_ONCE..SHARE).contains(&seed) || (seed >= SPRING && seed.is_multiple_of(2)),
        );
        let timing = Timing {
            latency: draw.one_of(&[0, 2, 30].map(Duration::from_millis)),
            session_timeout: draw.millis(2500..=5000),
            rebalance_timeout: draw.one_of(&[5, 10, 300].map(Duration::from_secs)),
            fetch_records: draw.one_of(&[1, 5, 100]),
            trims_straggle: draw.percent(50),
        };
        let span = draw.millis(1000..=12_000);
        // Now and then, more records wait in one partition than its progress map holds.
        let is_crowded = seed % 1000 == 999;
        let mut partition_counts: Vec<_> = match is_crowded {
            true => vec![1],
            false => (0..draw.one_of(&[1, 1, 2])).map(|_| draw.0.usize(1..=3)).collect(),
        };
        let mut settings = draw.settings(partition_counts.len(), &timing);
        let record_bytes = draw.one_of(&[8, 8, 1000]);
        let mut happenings = if is_crowded {
            (settings.concurrency, settings.ordering, settings.handler.rate) =
                (draw.one_of(&[64, 4096]), Ordering::Key, None);
            let wait = draw.millis(3000..=8000);
            settings.retry = settings.retry.attempts(draw.0.u32(2..=3)).initial(wait).max(wait);
            settings.retry.layout = draw.percent(50).then_some(Layout::None);
            (settings.outage.probe, settings.outage.limit) = (Duration::from_millis(50), Some(Duration::from_secs(1)));
            draw.records(4000, 100_000, 90, span / 10, record_bytes)
        } else {
            let (count, keys, failing) =
                (draw.0.usize(1..=50), draw.one_of(&[1, 3, 10, 100]), draw.one_of(&[0, 10, 30, 70]));
            draw.records(count, keys, failing, span, record_bytes)
        };

        let is_share = (SHARE..SPRING).contains(&seed);
        if is_share {
            draw.share(&mut settings, is_crowded);
        } else if seed >= SPRING {
            (settings.retry.layout, settings.ordering) = (Some(Layout::Spring), Ordering::None);
            settings.retry.spring.reuse = Some(draw.one_of(&[Reuse::Single, Reuse::Multiple]));
            settings.retry.spring.groups = Some(Groups::Shared);
            settings.dead_letter.headers = draw.percent(20).then_some(LetterHeaders::Spring);
        }
        let chance = draw.one_of(&[15, 40, 80]);
        let kinds: Vec<_> = (0..TROUBLE_KINDS[usize::from(draw.1)]).filter(|_| draw.percent(chance)).collect();
        for _ in 0..if kinds.is_empty() { 0 } else { draw.0.usize(1..=12) } {
            let kind = draw.one_of(&kinds);
            happenings.push((span.mul_f64(draw.0.f64()), draw.trouble(kind)));
        }
        // A request that is too large stops the intake until an operator raises the limit.
        happenings.retain(|(_, it)| !(is_share && matches!(it, Happening::Cluster(Fault::ParkedBytesMax(_)))));
        happenings.sort_by_key(|(time, _)| *time);

        // Far below the least that a user may set, so that a few small records fill it.
        let memory =
            (!is_crowded && draw.percent(30)).then(|| (record_bytes as u64 + RECORD_OVERHEAD) * draw.0.u64(4..60));
        // Each poller takes a whole batch, which the real client keeps to a small part of the budget.
        let batches = (POLLERS * 8) as u64 * (record_bytes as u64 + RECORD_OVERHEAD);
        let memory = memory.map(|memory| if is_share { memory + batches } else { memory });
        let timing =
            Timing { fetch_records: if is_share && memory.is_some() { 1 } else { timing.fetch_records }, ..timing };
        let trim_interval = draw.one_of(&[250, 250, 1000, 10_000].map(Duration::from_millis));
        let plan = |settings: &Settings| {
            let mut plan = Plan::new(settings.clone()).expect("the drawn settings are valid");
            plan.settings.memory = memory.unwrap_or(plan.settings.memory);
            plan.trim_interval = trim_interval;
            Arc::new(plan)
        };
        let first = plan(&settings);
        partition_counts.extend(first.tiers.iter().map(|_| draw.0.usize(1..=2)));
        let mended_plan = matches!(settings.retry.give_up, Some(GiveUp::Hold | GiveUp::Stop)).then(|| {
            settings.retry.give_up = Some(GiveUp::DeadLetter);
            plan(&settings)
        });
        Self {
            plan: first,
            mended_plan,
            partition_counts,
            protocol: draw.one_of(&[Protocol::Cooperative, Protocol::Incremental, Protocol::Eager]),
            timing,
            // So small a map takes one record at a time, which a crowd would need hours for.
            metadata_length_max: if draw.percent(3) && !is_crowded && !draw.1 { 190 } else { LENGTH_MAX },
            span: if is_share { draw.one_of(&[5, 2000, 2000]) } else { 0 },
            members: draw.0.usize(1..=3),
            skew_max: if draw.percent(15) {
                draw.one_of(&[Duration::from_millis(300), Duration::from_secs(3600)])
            } else {
                Duration::ZERO
            },
            record_bytes: record_bytes as u64 + RECORD_OVERHEAD,
            happenings,
            calm_after: span + Duration::from_secs(2),
        }
    }

    pub fn maps_overflow(&self) -> bool {
        self.metadata_length_max < LENGTH_MAX
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Settings { ordering, start, concurrency, memory, shutdown_timeout, .. }, topic) =
            (&self.plan.settings, &self.plan.topics[0]);
        writeln!(
            f,
            "partitions {:?}, {:?} protocol, {} members, {:?}",
            self.partition_counts, self.protocol, self.members, self.timing
        )?;
        writeln!(f, "metadata of {} at most, clocks up to {:?} apart", self.metadata_length_max, self.skew_max)?;
        write!(f, "ordering {ordering:?}, start {start:?}, concurrency {concurrency}, memory {memory}, ")?;
        writeln!(
            f,
            "shutdown_timeout {shutdown_timeout:?}, timeout {:?}, rate {:?}",
            topic.timeout, topic.handler.rate
        )?;
        let Plan { max_parked, trim_interval, settings: Settings { outage, .. }, .. } = &*self.plan;
        writeln!(
            f,
            "{:?}, max_parked {max_parked}, trims every {trim_interval:?}, {outage:?}, batch {}",
            topic.journal, topic.batch
        )?;
        self.plan.transactions.iter().try_for_each(|transactions| writeln!(f, "{transactions:?}"))?;
        if self.plan.settings.is_share() {
            writeln!(f, "{:?}, span {}", self.plan.settings.share, self.span)?;
        }
        topic.policy.ladders().try_for_each(|ladder| writeln!(f, "{ladder:?}"))
    }
}
