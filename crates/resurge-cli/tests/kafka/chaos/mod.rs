//! Real processes on a three-node Kafka, under load and through faults, judged by the simulator's checkers.
//!
//! By default it meets each kind of fault once. `cargo xtask chaos` keeps on for `CHAOS_SECONDS`.

mod evidence;
mod journal;
mod load;
mod outputs;
mod shares;

use std::collections::BTreeMap;

use resurge::time::Time;
use resurge_sim::check::{Conditions, check};
use resurge_sim::history::{Event, History, MemberId, trace};

use crate::support::*;
use evidence::now;

const PARTITIONS: i32 = 6;
const MEMBERS: usize = 3;

/// Past the session timeout of 6 s.
const FREEZE_MS: u64 = 9000;

const POLL_INTERVAL_MS: u64 = 8000;

/// For this long after a fault, the group may still be recovering from it.
const AFTERMATH: Duration = Duration::from_secs(20);

const RETRY: &str = "[retry]\nattempts = 4\ninitial = '200ms'\nmax = '2s'\npark_after = '250ms'";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Kill,
    Freeze,
    RollingRestart,
    HandlerOutage,
    BrokerKill,
    /// An orderly restart, which moves its partitions' leaders away, and an election that moves them back.
    LeaderChanges,
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    AtLeastOnce,
    ExactlyOnce,
    Share,
}

struct Chaos<'a> {
    brokers: &'a OwnCluster,
    topic: &'a Topic,
    handler: &'a load::Handler,
    settings: String,
    rng: fastrand::Rng,
    /// Every process so far, by its id in the history.
    members: Vec<Member>,
    living: Vec<MemberId>,
    history: History,
    /// From when to when a member was frozen, or from when it was dead.
    absences: Vec<(MemberId, Time, Option<Time>)>,
    /// When the brokers or a freeze may have cost a member its place.
    excuses: Vec<std::ops::Range<Time>>,
    /// From when a broker went down until it was back in sync.
    broker_faults: Vec<std::ops::Range<Time>>,
}

#[test]
fn every_promise_holds_through_kills_freezes_restarts_and_leader_changes() {
    run_under(Mode::AtLeastOnce);
}

#[test]
#[ignore = "`cargo xtask chaos --exactly-once` runs it"]
fn transactions_publish_each_record_once_through_the_same_faults() {
    run_under(Mode::ExactlyOnce);
}

#[test]
#[ignore = "`cargo xtask chaos --share` runs it"]
fn a_share_group_leaves_no_record_unseen_through_the_same_faults() {
    run_under(Mode::Share);
}

fn run_under(mode: Mode) {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    let (seconds, seed) = (number("CHAOS_SECONDS").unwrap_or(0), number("CHAOS_SEED").unwrap_or(1));
    let brokers = OwnCluster::start(3, false);
    // Each protocol gets half of a long run.
    let protocols = if seconds == 0 { &[SHORT_SESSION][..] } else { &[SHORT_SESSION, KIP_848] };
    for protocol in protocols {
        let is_judged = (0..3).any(|_| run(&brokers, (mode, protocol), Duration::from_secs(seconds / 2), seed));
        assert!(is_judged, "no run left a whole journal to judge");
    }
}

/// Panics if a promise is broken, and returns whether the run could be judged.
fn run(brokers: &OwnCluster, (mode, protocol): (Mode, &str), duration: Duration, seed: u64) -> bool {
    let topic = Topic::on(&brokers.cluster, PARTITIONS, &[]);
    let out = (mode == Mode::ExactlyOnce).then(|| format!("{}-out", topic.name));
    out.iter().for_each(|out| topic.create(out, 4, &[]));
    let (handler, rng) = (load::Handler::start(out.clone()), fastrand::Rng::with_seed(seed));
    let (own, lock) = match mode {
        Mode::AtLeastOnce => ("", ""),
        Mode::ExactlyOnce => ("guarantee = 'exactly-once'", ""),
        // A freeze outlasts it.
        Mode::Share => (SHARE, "[share]\nlock = '4s'"),
    };
    let settings =
        format!("{own}\nconcurrency = 32\n{lock}\n{RETRY}\n{protocol}\n'max.poll.interval.ms' = {POLL_INTERVAL_MS}");
    let (members, living, history, absences, excuses, broker_faults) = Default::default();
    let mut chaos = Chaos {
        brokers,
        topic: &topic,
        handler: &handler,
        settings,
        rng,
        members,
        living,
        history,
        absences,
        excuses,
        broker_faults,
    };
    // The broker's own time of storing, since the member's would hide a commit that didn't wait for it.
    topic.create(
        &topic.dlt,
        PARTITIONS,
        &[("message.timestamp.type", "LogAppendTime"), ("max.message.bytes", "4000000")],
    );
    topic.create_retry_topic(PARTITIONS, &[("message.timestamp.type", "LogAppendTime")]);
    let recorder = (mode == Mode::AtLeastOnce).then(|| journal::Recorder::start(&topic));
    (0..MEMBERS).for_each(|_| chaos.start_member());
    eventually("each has its share", || chaos.members.iter().all(|member| member.owned() == 2));
    let (producer, start) = (load::Producer::start(&topic, seed), Instant::now());

    chaos.stay_calm();

    let mut faults = [
        Fault::Kill,
        Fault::Freeze,
        Fault::RollingRestart,
        Fault::HandlerOutage,
        Fault::BrokerKill,
        Fault::LeaderChanges,
    ];
    let mut counts = BTreeMap::<_, usize>::new();
    while counts.is_empty() || start.elapsed() < duration {
        chaos.rng.shuffle(&mut faults);
        for fault in faults {
            (0..chaos.rng.u32(1..=3)).for_each(|_| chaos.observe());
            eprintln!("{:6.1}s  {fault:?}", start.elapsed().as_secs_f64());
            chaos.inject(fault);
            *counts.entry(fault).or_default() += 1;
        }
    }
    producer.stop();
    if mode == Mode::Share {
        eprintln!("{}, {} processes, {counts:?}", shares::judge(&chaos), chaos.members.len());
        chaos.living.clone().into_iter().for_each(|member| chaos.stop_member(member));
        return true;
    }
    chaos.wait_until_nothing_waits();
    chaos.living.clone().into_iter().for_each(|member| chaos.stop_member(member));

    let plan = chaos.plan();
    let Some(recorder) = recorder else {
        let summary = outputs::judge(&chaos, &plan, &out.unwrap());
        eprintln!("{summary}, {} processes, {counts:?}", chaos.members.len());
        return true;
    };
    let Some(journals) = recorder.stop(&topic) else {
        eprintln!("a trim overtook the recorder, so this run can't be judged");
        return false;
    };
    let history = evidence::gather(&chaos, &plan, journals);
    let count = |is_counted: fn(&Event) -> bool| history.iter().filter(|(_, event)| is_counted(event)).count();
    let (records, calls) =
        (count(|it| matches!(it, Event::Produced(..))), count(|it| matches!(it, Event::CallStarted(..))));
    let (letters, commits) =
        (count(|it| matches!(it, Event::DeadLettered(..))), count(|it| matches!(it, Event::Committed(..))));
    let (entries, outages) =
        (count(|it| matches!(it, Event::Appended(..))), count(|it| matches!(it, Event::Guarded(.., true))));
    eprintln!(
        "{records} records, {calls} calls, {letters} dead letters, {entries} journal entries, {outages} outages, {commits} commits, {} processes, {counts:?}",
        chaos.members.len()
    );
    assert!(
        records > 1000 && calls > records && letters > 0 && commits > 100 && entries > 500,
        "the run did too little to judge"
    );

    if let Err(violation) = check(Conditions { plan: &plan, clocks_differ: false, maps_overflow: false }, &history) {
        let path = testbed::work_dir().join("chaos-trace.txt");
        std::fs::write(&path, trace(history[0].0, history.iter().take(violation.index + 1))).unwrap();
        panic!("{violation}\nThe trace up to there is in {}", path.display());
    }
    true
}

impl Chaos<'_> {
    fn record(&mut self, event: Event) {
        self.history.push((now(), event));
    }

    fn start_member(&mut self) {
        let id = self.members.len();
        self.members.push(self.topic.run_with(&self.settings, &format!("url = '{}{id}'", self.handler.server.url)));
        self.living.push(id);
    }

    fn stop_member(&mut self, member: MemberId) {
        self.members[member].wait_for_log("joining the group");
        self.record(Event::Stopping(member));
        let start = Instant::now();
        self.members[member].stop();
        self.record(Event::Stopped(member, start.elapsed()));
        self.living.retain(|&other| other != member);
    }

    fn plan(&self) -> resurge::plan::Plan {
        let config = format!("brokers = 'b'\ngroup = '{0}'\ntopics = ['{0}']\n{1}", self.topic.name, self.settings);
        resurge::Config::parse("chaos", &config).unwrap().plan().unwrap()
    }

    /// A stretch where no fault excuses a standstill or an eviction, and a call outlasts the poll interval.
    fn stay_calm(&mut self) {
        self.topic.produce_with(&[], [(0, "outlasts".to_owned(), load::OUTLASTS.into())]);
        let is_share = self.plan().settings.is_share();
        eventually("the long call is committed", || {
            self.observe();
            let call = self.handler.server.calls().into_iter().find(|call| call.body == load::OUTLASTS);
            call.is_some_and(|call| call.answered.is_some() && (is_share || self.topic.committed()[0] > call.offset))
        });
        self.inject(Fault::RollingRestart);
        assert!(self.history.iter().filter(|(_, event)| matches!(event, Event::Observed(..))).count() > 10);
    }

    /// If the group doesn't settle, its members' statuses say why.
    fn wait_until_nothing_waits(&self) {
        let topic = self.topic;
        let has_settled = || topic.committed() == topic.ends(&topic.name) && topic.parked() == 0;
        // Faults that follow each other for minutes leave a backlog, which gets time while it shrinks.
        let mut backlog = i64::MAX;
        while !testbed::process::wait_until(PATIENCE, has_settled) {
            let unread = topic.ends(&topic.name).iter().sum::<i64>() - topic.committed().iter().sum::<i64>();
            let before = std::mem::replace(&mut backlog, unread + topic.parked() as i64);
            if backlog < before {
                continue;
            }
            let statuses = self.living.iter().map(|&member| format!("\n{}", self.members[member].status()));
            panic!("{:?} of {:?}:{}", topic.committed(), topic.ends(&topic.name), String::from_iter(statuses));
        }
    }

    /// Lets a second pass, and reads every member's status and memory.
    fn observe(&mut self) {
        sleep_ms(1000);
        for member in self.living.clone() {
            let Some(bytes) = testbed::process::peak_memory(self.members[member].pid()) else {
                panic!(
                    "member {} died by itself, with code {}",
                    self.members[member].pid(),
                    self.members[member].exit_code()
                );
            };
            if let Ok(status) = serde_json::from_value(self.members[member].status()) {
                self.record(Event::Observed(member, status, bytes));
            }
        }
    }

    fn inject(&mut self, fault: Fault) {
        let (member, node) = (self.living[self.rng.usize(..MEMBERS)], self.rng.usize(..3));
        let (start, cluster) = (now(), &self.brokers.cluster);
        match fault {
            Fault::Kill => {
                self.members[member].signal("KILL");
                self.absences.push((member, start, None));
                self.living.retain(|&other| other != member);
                self.start_member();
            }
            Fault::Freeze => {
                self.members[member].signal("STOP");
                sleep_ms(FREEZE_MS);
                self.members[member].signal("CONT");
                self.absences.push((member, start, Some(now())));
                // A dead letter that it had queued may land now, unknown to the new owner.
                self.history.extend(evidence::disruption(now() + millis(500)));
            }
            Fault::RollingRestart => {
                for member in self.living.clone() {
                    self.stop_member(member);
                    self.start_member();
                    self.observe();
                }
            }
            Fault::HandlerOutage => {
                self.handler.set_down(true);
                (0..3).for_each(|_| self.observe());
                self.handler.set_down(false);
            }
            Fault::BrokerKill | Fault::LeaderChanges => {
                cluster.end(node, if fault == Fault::BrokerKill { "KILL" } else { "TERM" });
                self.observe();
                cluster.restart(node).unwrap();
                eventually("every replica is in sync", || self.topic.is_replicated());
                self.broker_faults.push(start..now());
                if fault == Fault::LeaderChanges {
                    // It fails for a partition whose preferred leader isn't ready, which is no matter here.
                    let arguments = ["--election-type", "preferred", "--all-topic-partitions"];
                    testbed::java::tool("LeaderElectionCommand", &self.topic.brokers, &arguments).ok();
                }
            }
        }
        if !matches!(fault, Fault::RollingRestart | Fault::HandlerOutage) {
            self.history.push((start, Event::Fault(now() + AFTERMATH)));
        }
        if matches!(fault, Fault::Freeze | Fault::BrokerKill | Fault::LeaderChanges) {
            self.excuses.push(start..now() + AFTERMATH);
        }
    }
}
