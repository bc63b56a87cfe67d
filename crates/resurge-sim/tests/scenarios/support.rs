use std::sync::Arc;
pub use std::time::Duration;

pub use resurge_core::alerts::{Alert, AlertKind};
pub use resurge_core::engine::{Call, Commit, Notice, PartitionId, Status};
use resurge_core::plan::Plan;
use resurge_core::record::{Delivery, Headers, Payload};
pub use resurge_core::settings::{GiveUp, Guarantee, Layout, Retry, Settings};
pub use resurge_core::time::Time;
pub use resurge_core::verdict::{Failure, Outcome, Output, Reason, Verdict};
use resurge_sim::broker::{Broker, Protocol};
use resurge_sim::check::{Conditions, check};
pub use resurge_sim::history::Event;
pub use resurge_sim::world::Fault;
use resurge_sim::world::{Handlers, Timing, World, start_time};

pub const FIRST: PartitionId = PartitionId { topic: 0, partition: 0 };
pub const SECOND: PartitionId = PartitionId { topic: 0, partition: 1 };

pub fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub fn failure(verdict: Verdict) -> Failure {
    Failure::new("E", "").verdict(verdict)
}

type Script = Box<dyn FnMut(Duration, &Delivery) -> Option<Failure>>;

/// Answers each record with the verdict that its value names, unless the script has a failure for it.
///
/// `hang` is never answered, `slow` takes 40 s, `second` takes one,
/// `kill` kills the member, `whole` fails its batch as a whole, and `emit` emits a kilobyte.
#[derive(Default)]
pub struct ByValue {
    pub script: Option<Script>,
    pub message_bytes: usize,
    pub truncations: usize,
    pub batch_sizes: Vec<usize>,
    pub alerts: Vec<Alert>,
    is_fatal: bool,
}

fn value(delivery: &Delivery) -> &str {
    str::from_utf8(delivery.record.payload.value().unwrap()).unwrap()
}

impl ByValue {
    fn answer(&mut self, now: Time, delivery: &Delivery) -> Outcome {
        let scripted = self.script.as_mut().and_then(|script| script(now.since(start_time()), delivery));
        match (scripted, value(delivery).parse().unwrap_or(Verdict::Ok)) {
            (Some(failure), _) => failure.into(),
            (None, _) if value(delivery) == "emit" => Outcome::Handled(vec![Output::to("out").value([0; 1000])]),
            (None, Verdict::Ok) => Outcome::Handled(Vec::new()),
            (None, verdict) => Failure::new("E", "x".repeat(self.message_bytes)).verdict(verdict).into(),
        }
    }
}

impl Handlers for ByValue {
    fn start(&mut self, now: Time, call: Call) -> Option<(Duration, Outcome)> {
        let deliveries = || [&call.delivery].into_iter().chain(&call.rest);
        let has = |word| deliveries().any(|delivery| value(delivery) == word);
        self.is_fatal = has("kill");
        self.batch_sizes.push(1 + call.rest.len());
        let outcome = match &call.rest[..] {
            _ if has("whole") => failure(Verdict::Retry).into(),
            [] => self.answer(now, &call.delivery),
            _ => Outcome::Each(deliveries().map(|delivery| self.answer(now, delivery)).collect()),
        };
        let times = [("hang", Duration::MAX), ("slow", seconds(40)), ("second", seconds(1))];
        Some((
            times.into_iter().find(|(word, _)| has(word)).map_or(Duration::from_millis(1), |(_, time)| time),
            outcome,
        ))
    }

    fn is_fatal(&mut self) -> bool {
        self.is_fatal
    }

    fn notice(&mut self, _: Time, notice: &Notice) {
        self.truncations += usize::from(matches!(notice, Notice::MapTruncated(..)));
        if let Notice::Alert(alert) = notice {
            self.alerts.push(alert.clone());
        }
    }
}

/// One member at a time, on a topic of two partitions.
pub struct Run {
    pub world: World<ByValue>,
    pub plan: Arc<Plan>,
    pub member: usize,
    pub clocks_differ: bool,
}

impl Run {
    pub fn new(change: impl FnOnce(&mut Settings)) -> Self {
        let mut settings = Settings::default();
        (settings.brokers, settings.group, settings.topics) = ("b".into(), "g".into(), vec!["t".into()]);
        change(&mut settings);
        let timing = Timing {
            latency: Duration::from_millis(1),
            session_timeout: seconds(3),
            rebalance_timeout: seconds(300),
            fetch_records: 100,
            trims_straggle: false,
        };
        let plan = Arc::new(Plan::new(settings).unwrap());
        let mut world = World::new(
            Broker::new(&vec![2; plan.read_topics().len()], Protocol::Incremental),
            timing,
            ByValue::default(),
            0,
        );
        let member = world.start_member(plan.clone(), Duration::ZERO);
        let mut run = Self { member, world, plan, clocks_differ: false };
        run.pass(100);
        run
    }

    pub fn with_retry(retry: Retry) -> Self {
        Self::new(|settings| settings.retry = retry)
    }

    /// The script gets the time since the run began.
    pub fn script(&mut self, script: impl FnMut(Duration, &Delivery) -> Option<Failure> + 'static) {
        self.world.handlers.script = Some(Box::new(script));
    }

    /// Applies to the members that start from now on.
    pub fn reconfigure(&mut self, change: impl FnOnce(&mut Settings)) {
        let mut settings = self.plan.settings.clone();
        change(&mut settings);
        self.plan = Arc::new(Plan::new(settings).unwrap());
    }

    pub fn produce(&mut self, partition: PartitionId, key: impl ToString, value: &str) {
        let payload = Payload::new(Some(key.to_string().as_bytes()), Some(value.as_bytes()), &Headers::default());
        self.world.produce(partition, payload);
    }

    pub fn pass(&mut self, millis: u64) {
        self.world.run_until(self.world.now() + Duration::from_millis(millis));
    }

    /// Starts a member whenever none runs, for this long, and returns how many it started.
    pub fn supervise(&mut self, seconds: u64) -> usize {
        let first = self.member;
        for _ in 0..seconds {
            self.pass(1000);
            if !self.is_running() {
                self.start();
            }
        }
        self.member - first
    }

    pub fn is_running(&self) -> bool {
        self.world.engine(self.member).is_some()
    }

    pub fn start(&mut self) {
        self.member = self.world.start_member(self.plan.clone(), Duration::ZERO);
    }

    pub fn stop(&mut self) {
        self.world.stop_member(self.member);
        while self.is_running() {
            self.pass(1);
        }
    }

    pub fn restart(&mut self) {
        self.stop();
        self.start();
    }

    pub fn status(&self) -> Status {
        self.world.engine(self.member).unwrap().status()
    }

    pub fn problem(&self, partition: usize) -> String {
        self.status().partitions.remove(partition).problem.unwrap_or_default()
    }

    /// What `pick` makes of the events, each with the time since the run began.
    pub fn events<T>(&self, pick: impl Fn(Duration, &Event) -> Option<T>) -> Vec<T> {
        self.world.history.iter().filter_map(|(time, event)| pick(time.since(start_time()), event)).collect()
    }

    /// Each call's time, offset and attempt.
    pub fn calls(&self) -> Vec<(Duration, i64, u32)> {
        self.events(|time, event| match event {
            Event::CallStarted(_, position, attempt) => Some((time, position.offset, *attempt)),
            _ => None,
        })
    }

    pub fn attempts(&self) -> Vec<u32> {
        self.calls().into_iter().map(|(.., attempt)| attempt).collect()
    }

    /// By offset.
    pub fn dead_letters(&self) -> Vec<(i64, Reason)> {
        let mut letters = self.events(|_, event| match event {
            Event::DeadLettered(position, reason, _) => Some((position.offset, *reason)),
            _ => None,
        });
        letters.sort();
        letters
    }

    /// How many records the first partition's journal has ever stored, and how many it holds now.
    pub fn journal_size(&self) -> (i64, i64) {
        let journal = &self.world.broker.journals[&FIRST];
        (journal.end(), journal.end() - journal.start())
    }

    #[track_caller]
    pub fn assert_promises_hold_once_settled(&mut self) {
        self.pass(600_000);
        let conditions = Conditions { plan: &self.plan, clocks_differ: self.clocks_differ, maps_overflow: false };
        check(conditions, &self.world.history).unwrap();
    }
}
