//! Changes under way. Each has a thread, which plans it, holds the plan until the operator decides, and carries it out.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use resurge::operate::{Audit, audit};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::actions::{Action, Plan, Report};
use super::filter::field;
use super::{Console, Step};
use crate::options::short_text;
use crate::sync::lock;

/// An older plan may no longer describe the group.
const PLAN_LIFE: Duration = Duration::from_secs(600);

/// Each of these has Kafka clients of its own.
const UNENDED_MAX: usize = 16;

const ENDED_KEPT: usize = 20;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Stage {
    Planning,
    Planned,
    Running,
    Ended,
}

#[derive(Serialize)]
struct Job {
    id: u64,
    stage: Stage,
    plan: Option<Plan>,
    progress: Option<Step>,
    /// Who has had it carried out.
    audit: Option<Audit>,
    report: Option<Report>,
    error: Option<String>,
    /// Sending carries the plan out, and dropping this gives it up.
    #[serde(skip)]
    decision: Option<mpsc::Sender<Audit>>,
    #[serde(skip)]
    stop: Arc<AtomicBool>,
}

#[derive(Default)]
pub struct Jobs(Mutex<BTreeMap<u64, Arc<Mutex<Job>>>>);

impl Jobs {
    fn get(&self, id: u64) -> anyhow::Result<Arc<Mutex<Job>>> {
        lock(&self.0).get(&id).cloned().context("this console has no such plan; make a new one")
    }

    /// Those that run or have run, the newest first, with their plans' titles alone.
    pub fn executed(&self) -> Value {
        let brief = |job: &Arc<Mutex<Job>>| {
            let Job { id, stage, plan, progress, audit, report, error, .. } = &*lock(job);
            let (audit, title) = (audit.as_ref()?, &plan.as_ref()?.title);
            Some(json!({
                "id": id, "stage": stage, "title": title, "progress": progress, "audit": audit, "report": report, "error": error,
            }))
        };
        lock(&self.0).values().rev().filter_map(brief).collect()
    }

    fn add(&self, decision: mpsc::Sender<Audit>) -> anyhow::Result<Arc<Mutex<Job>>> {
        let mut jobs = lock(&self.0);
        // Ids begin at the time, so that a page that has outlived a console names no plan of the next.
        let id = jobs.last_key_value().map_or(0, |(id, _)| id + 1).max(resurge::operate::now().millis());
        let mut kept = [0; 2];
        for (id, job) in jobs.clone().iter().rev().filter(|(_, job)| lock(job).stage == Stage::Ended) {
            let alike = &mut kept[usize::from(lock(job).audit.is_some())];
            *alike += 1;
            (*alike > ENDED_KEPT).then(|| jobs.remove(id));
        }
        let unended = jobs.values().filter(|job| lock(job).stage != Stage::Ended).count();
        if unended >= UNENDED_MAX {
            let oldest =
                jobs.values().map(|job| lock(job)).find(|it| it.stage == Stage::Planned && it.decision.is_some());
            oldest.context("16 changes are under way; wait for one to end")?.decision = None;
        }
        let (stage, decision, stop) = (Stage::Planning, Some(decision), Arc::default());
        let job = Job { id, stage, plan: None, progress: None, audit: None, report: None, error: None, decision, stop };
        Ok(jobs.entry(id).or_insert(Arc::new(Mutex::new(job))).clone())
    }
}

fn work(
    console: &Console,
    job: &Arc<Mutex<Job>>,
    action: Action,
    decision: &mpsc::Receiver<Audit>,
) -> anyhow::Result<Report> {
    let (told, stop, is_about_letters) = (job.clone(), lock(job).stop.clone(), action.is_about_letters());
    let (plan, execute) = action.plan(&console.source, stop, move |step| {
        // A redrive reads while it sends, and its own count is the one to show.
        let mut job = lock(&told);
        let is_reading = |doing: &str| doing.starts_with("reading");
        if !is_reading(step.doing) || job.progress.as_ref().is_none_or(|shown| is_reading(&shown.doing)) {
            job.progress = Some(step.into());
        }
    })?;
    let title = plan.title.clone();
    let mut planned = lock(job);
    (planned.stage, planned.plan, planned.progress) = (Stage::Planned, Some(plan), None);
    drop(planned);
    let audit = decision.recv_timeout(PLAN_LIFE).map_err(|_| anyhow!("this plan has lapsed; make a new one"))?;
    tracing::info!("{}, {audit}", title.escape_debug());
    let report = execute(audit);
    // The page then never shows an ended change beside the counts from before it.
    match is_about_letters {
        true => console.watch.look_at_letters(&console.source),
        false => console.watch.look_at_group(&console.source),
    }
    Ok(report?)
}

pub fn plan(console: &Arc<Console>, action: Action) -> anyhow::Result<Value> {
    let (sender, decision) = mpsc::channel();
    let (console, job) = (console.clone(), console.jobs.add(sender)?);
    let shown = json!(*lock(&job));
    std::thread::spawn(move || {
        let ended = work(&console, &job, action, &decision).map_err(|error| console.source.explain(error));
        let mut job = lock(&job);
        (job.stage, job.progress, job.error) = (Stage::Ended, None, ended.as_ref().err().cloned());
        job.report = ended.ok();
    });
    Ok(shown)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Named {
    id: u64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Decision {
    id: u64,
    reason: Option<String>,
}

pub fn show(console: &Arc<Console>, Named { id }: Named) -> anyhow::Result<Value> {
    Ok(json!(*lock(&*console.jobs.get(id)?)))
}

pub fn execute(console: &Arc<Console>, Decision { id, reason }: Decision) -> anyhow::Result<Value> {
    let (job, audit) = (console.jobs.get(id)?, audit(field("reason", reason.as_deref(), short_text)?.as_deref()));
    let (mut job, audit) = (lock(&job), audit.without(&console.source.secrets));
    ensure!(job.audit.is_none(), "this plan has been carried out already; make a new one to do more");
    ensure!(job.stage != Stage::Planning, "this plan isn't ready; look at it first");
    let is_sent = job.decision.take().is_some_and(|decision| decision.send(audit.clone()).is_ok());
    ensure!(is_sent, "this plan has lapsed; make a new one");
    (job.stage, job.audit) = (Stage::Running, Some(audit));
    Ok(json!(*job))
}

/// Gives up a plan, or stops a redrive.
pub fn stop(console: &Arc<Console>, Named { id }: Named) -> anyhow::Result<Value> {
    let job = console.jobs.get(id)?;
    let mut job = lock(&job);
    job.decision = None;
    job.stop.store(true, Ordering::Relaxed);
    Ok(json!(*job))
}
