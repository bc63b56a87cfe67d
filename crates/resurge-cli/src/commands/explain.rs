//! `resurge explain`. The timelines come from stepping the engine's own ladder.

use std::io::{self, Write};
use std::time::Duration;

use resurge::plan::{LIMIT_WINDOW, OUTAGE_KEYS, Plan};
use resurge::policy::{History, INVALID_ERRORS, Ladder, ResolvedRule, Step};
use resurge::share::ShareFacts;
use resurge::time::{Human, Time};
use resurge::{GiveUp, Verdict};
use serde::Serialize;

use crate::options::{FileOption, Reporting};

#[derive(Serialize)]
struct Report {
    topics: Vec<Topic>,
    outage: Outage,
    share: Option<Share>,
}

/// As `[share]` has them, and else Kafka's defaults.
#[derive(Clone, Copy, Serialize)]
struct Share {
    lock_ms: u64,
    delivery_limit: u16,
}

#[derive(Serialize)]
struct Outage {
    keys: usize,
    probe_ms: u64,
    limit_ms: Option<u64>,
}

#[derive(Serialize)]
struct Topic {
    topic: String,
    timeout_ms: u64,
    batch: usize,
    /// The journal; `None` under the other layouts.
    retry_topic: Option<String>,
    /// Spring's retry topics.
    tiers: Vec<Tier>,
    park_after_ms: Option<u64>,
    /// The most dead letters among the last 1,000 records.
    dead_letter_limit: Option<usize>,
    verdicts: Vec<Timeline>,
    rules: Vec<Rule>,
}

#[derive(Serialize)]
struct Tier {
    topic: String,
    group: String,
    /// `None` if it is only drained.
    delay_ms: Option<u64>,
}

#[derive(Serialize)]
struct Rule {
    status: Vec<u16>,
    error: Option<String>,
    verdicts: Vec<Timeline>,
}

/// What happens to a record whose every call ends in one verdict.
#[derive(Serialize)]
struct Timeline {
    verdict: Verdict,
    /// `None` where the deadline is the cap.
    calls: Option<u32>,
    deadline_ms: Option<u64>,
    waits: Vec<Wait>,
    give_up: Option<GiveUp>,
    dead_letter_topic: Option<String>,
}

#[derive(Serialize)]
struct Wait {
    min_ms: u64,
    max_ms: u64,
    /// `None` is until the deadline.
    times: Option<u32>,
    /// `sometimes` is where the jitter decides.
    parked: &'static str,
}

pub fn run(file: &FileOption, arguments: Reporting) -> anyhow::Result<()> {
    let config = arguments.overrides.load(file)?;
    let plan = config.plan()?;
    for topic in &plan.topics {
        crate::handlers::check(&plan, topic).map_err(|problem| config.explain(&problem))?;
    }
    if plan.topics.iter().any(|topic| topic.handler.url.is_none() && topic.handler.command.is_none()) {
        tracing::warn!("a topic has no handler.url or handler.command, which `resurge run` needs");
    }
    let report = {
        let (probe, limit) = (plan.settings.outage.probe, plan.settings.outage.limit);
        let outage = Outage {
            keys: OUTAGE_KEYS,
            probe_ms: probe.as_millis() as u64,
            limit_ms: limit.map(|it| it.as_millis() as u64),
        };
        let share = plan.settings.is_share().then(|| ShareFacts::DEFAULT.with(&plan.settings.share));
        let topics = (0..plan.topics.len()).map(|topic| describe(&plan, topic, share)).collect();
        let share = share.map(|it| Share { lock_ms: it.lock.as_millis() as u64, delivery_limit: it.delivery_limit });
        Report { topics, outage, share }
    };
    let mut out = io::stdout().lock();
    if arguments.json {
        return Ok(writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?);
    }
    for topic in &report.topics {
        print(&mut out, topic, report.share)?;
    }
    print_outage(&mut out, &report.outage)?;
    writeln!(out, "Unless a rule says otherwise, these errors are invalid:")?;
    Ok(INVALID_ERRORS.chunks(4).try_for_each(|names| writeln!(out, "  {}", names.join(", ")))?)
}

fn describe<'a>(plan: &'a Plan, index: usize, share: Option<ShareFacts>) -> Topic {
    let topic = &plan.topics[index];
    let tiers = plan.tiers.iter().filter(|tier| tier.source == index).map(|tier| Tier {
        topic: tier.name.to_string(),
        group: plan.groups[tier.group].clone(),
        delay_ms: tier.delay.map(|delay| delay.as_millis() as u64),
    });
    // A share group's record can't wait under its lock.
    let park_after = topic.journal.as_ref().map(|it| if share.is_some() { Duration::ZERO } else { it.park_after });
    let released = share.filter(|_| topic.journal.is_none());
    let timeline = |ladder: &Ladder, verdict| match released {
        Some(facts) => releases(ladder, verdict, facts),
        None => timeline(ladder, verdict, park_after.unwrap_or(Duration::MAX)),
    };
    let rule = |ResolvedRule { written, ladder }: &'a ResolvedRule| {
        let failing = [Verdict::Transient, Verdict::Retry, Verdict::Unavailable, Verdict::Invalid];
        let verdicts = if written.verdict.is_some() { written.verdict.as_slice() } else { &failing };
        let verdicts = verdicts.iter().map(|&verdict| timeline(ladder, verdict)).collect();
        Rule { status: written.status.clone(), error: written.error.clone(), verdicts }
    };
    Topic {
        topic: topic.name.to_string(),
        timeout_ms: released.map_or(topic.timeout, |facts| topic.timeout.min(facts.lock / 2)).as_millis() as u64,
        batch: topic.batch,
        retry_topic: topic.journal.as_ref().map(|journal| journal.topic.to_string()),
        tiers: tiers.collect(),
        park_after_ms: park_after.map(|wait| wait.as_millis() as u64),
        dead_letter_limit: topic.dead_letter_limit,
        verdicts: Verdict::ALL.map(|verdict| timeline(&topic.policy.ladder, verdict)).into(),
        rules: topic.policy.rules.iter().map(rule).collect(),
    }
}

/// In a share group with no retry topic, each call uses a delivery, and no wait outlasts its lease.
fn releases(ladder: &Ladder, verdict: Verdict, facts: ShareFacts) -> Timeline {
    let (mut ladder, is_free) = (ladder.clone(), matches!(verdict, Verdict::Unavailable | Verdict::Later));
    ladder.attempts = if is_free { u32::MAX } else { ladder.attempts }.min(facts.delivery_limit.into());
    ladder.max = ladder.max.min(facts.time_to_release());
    Timeline { verdict, ..timeline(&ladder, if is_free { Verdict::Retry } else { verdict }, Duration::MAX) }
}

fn timeline(ladder: &Ladder, verdict: Verdict, park_after: Duration) -> Timeline {
    let has_deadline = matches!(verdict, Verdict::Unavailable | Verdict::Later);
    let (mut shortest, mut longest) = (History::new(Time::default()), History::new(Time::default()));
    let (mut waits, mut calls, mut now) = (Vec::<Wait>::new(), 1, Time::default());
    while let Step::Wait(min) = ladder.step(verdict, None, &mut shortest, now, 1.0)
        && let Step::Wait(max) = ladder.step(verdict, None, &mut longest, now, 0.0)
    {
        let parked = ["never", "sometimes", "always"][usize::from(min > park_after) + usize::from(max > park_after)];
        let wait = Wait { min_ms: min.as_millis() as u64, max_ms: max.as_millis() as u64, times: Some(1), parked };
        match waits.last_mut() {
            Some(last) if (last.min_ms, last.max_ms) == (wait.min_ms, wait.max_ms) => {
                last.times = last.times.map(|n| n + 1)
            }
            _ => waits.push(wait),
        }
        (calls, now) = (calls + 1, now + min);
        if has_deadline && longest.backoffs == History::BACKOFFS_MAX {
            break;
        }
    }
    if let Some(last) = waits.last_mut().filter(|last| has_deadline && last.times != Some(1)) {
        last.times = None;
    }
    let give_up = Some(ladder.give_up).filter(|_| !matches!(verdict, Verdict::Ok | Verdict::Stop));
    Timeline {
        verdict,
        calls: Some(calls).filter(|_| !has_deadline),
        deadline_ms: Some(ladder.deadline.as_millis() as u64).filter(|_| has_deadline),
        waits,
        give_up,
        dead_letter_topic: (give_up == Some(GiveUp::DeadLetter)).then(|| ladder.dead_letter_topic.to_string()),
    }
}

fn human(millis: u64) -> Human {
    Human(Duration::from_millis(millis))
}

fn range(min_ms: u64, max_ms: u64) -> String {
    if min_ms == max_ms { human(max_ms).to_string() } else { format!("{} to {}", human(min_ms), human(max_ms)) }
}

fn print(out: &mut impl Write, topic: &Topic, share: Option<Share>) -> io::Result<()> {
    writeln!(out, "{}: a call that takes over {} is a retry", topic.topic, human(topic.timeout_ms))?;
    let place = match (topic.retry_topic.as_ref().zip(topic.park_after_ms), share) {
        (Some((name, wait)), None) => {
            format!("a wait over {} is parked in {name}, along with its key's later records", human(wait))
        }
        (None, None) if topic.tiers.iter().any(|tier| tier.delay_ms.is_some()) => {
            "a record that has used an attempt goes to the next retry topic; other waits are in memory".to_owned()
        }
        (None, None) => "every wait is in memory, and holds the committed offset back".to_owned(),
        (Some((name, _)), Some(share)) => format!(
            "a record that waits, is delivered again, or is unfinished after {} goes to {name}, and is accepted",
            human(share.lock_ms / 2)
        ),
        (None, Some(share)) => format!(
            "a record that fails is released after its wait, and given up when delivery {} fails",
            share.delivery_limit
        ),
    };
    writeln!(out, "  {place}")?;
    for Tier { topic, group, delay_ms } in &topic.tiers {
        let purpose = delay_ms.map_or("is drained".to_owned(), |delay| format!("has waits of {}", human(delay)));
        writeln!(out, "    {topic} {purpose}, in the group {}", group.escape_debug())?;
    }
    if topic.batch > 1 {
        writeln!(
            out,
            "  a batch of up to {} that fails as a whole is split until the record at fault stands alone",
            topic.batch
        )?;
    }
    if let Some(limit) = topic.dead_letter_limit {
        writeln!(out, "  it pauses rather than dead-letter more than {limit} of its last {LIMIT_WINDOW} records")?;
    }
    writeln!(out)?;
    topic.verdicts.iter().try_for_each(|timeline| print_timeline(out, timeline, share.is_some()))?;
    for (rule, number) in topic.rules.iter().zip(1..) {
        let status = Some(format!("status is in {:?}", rule.status)).filter(|_| !rule.status.is_empty());
        let conditions: Vec<_> =
            status.into_iter().chain(rule.error.as_ref().map(|name| format!("error is {name:?}"))).collect();
        writeln!(out, "\n  rule {number}, when {}:", conditions.join(" and "))?;
        rule.verdicts.iter().try_for_each(|timeline| print_timeline(out, timeline, share.is_some()))?;
    }
    writeln!(out)
}

fn print_outage(out: &mut impl Write, Outage { keys, probe_ms, limit_ms }: &Outage) -> io::Result<()> {
    writeln!(out, "When {keys} keys of a topic fail and none succeeds, it is an outage:")?;
    writeln!(
        out,
        "  their attempts are given back, deadlines stand still, and one call runs every {}",
        human(*probe_ms)
    )?;
    match limit_ms {
        Some(limit) => {
            writeln!(out, "  until a call succeeds; after {}, attempts and deadlines run again\n", human(*limit))
        }
        None => writeln!(out, "  until a call succeeds, however long that takes\n"),
    }
}

fn print_timeline(out: &mut impl Write, timeline: &Timeline, is_share: bool) -> io::Result<()> {
    let Timeline { verdict, waits, .. } = timeline;
    let end = match timeline.give_up {
        None if *verdict == Verdict::Ok => if is_share { "accept" } else { "commit" }.to_owned(),
        None | Some(GiveUp::Stop) => "shut down in order; the record stays pending".to_owned(),
        Some(GiveUp::DeadLetter) => {
            format!("dead-letter to {}", timeline.dead_letter_topic.as_deref().unwrap_or_default())
        }
        Some(GiveUp::Skip) => "log it and drop it".to_owned(),
        Some(GiveUp::Hold) => "hold it; its key waits".to_owned(),
    };
    let total = |part: fn(&Wait) -> u64| waits.iter().map(|wait| part(wait) * u64::from(wait.times.unwrap_or(1))).sum();
    let course = match (timeline.calls, timeline.deadline_ms) {
        (_, Some(deadline)) => format!("calls that use no attempt, for {}, then ", human(deadline)),
        (Some(calls @ 2..), _) => {
            format!("{calls} calls over {}, then ", range(total(|it| it.min_ms), total(|it| it.max_ms)))
        }
        _ => String::new(),
    };
    writeln!(out, "  {verdict:<12} {course}{end}")?;
    if *verdict == Verdict::Later {
        return writeln!(out, "{:17}each after the wait that the handler asks for, or else as unavailable", "");
    }
    let mut call = 2;
    for wait in waits {
        let calls = match wait.times {
            Some(1) => format!("call {call}"),
            Some(times) => format!("calls {call}-{}", call + times - 1),
            None => format!("from call {call}"),
        };
        let when =
            if wait.max_ms == 0 { "at once".to_owned() } else { format!("after {}", range(wait.min_ms, wait.max_ms)) };
        let place = match wait.parked {
            "always" => ", parked",
            "sometimes" => ", parked if long",
            _ => "",
        };
        writeln!(out, "{:17}{calls:<14}{when}{place}", "")?;
        call += wait.times.unwrap_or(0);
    }
    Ok(())
}
