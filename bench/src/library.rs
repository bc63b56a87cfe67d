//! resurge as a library, with default settings apart from `concurrency`.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use resurge::{Failure, GroupType, Guarantee, Handler, Layout, OrVerdict, Output, Record, Settings, Verdict};
use tokio::sync::Notify;

use crate::run::{Job, Mark, Run, new_group};
use crate::timer::Timer;
use crate::workloads::{FLAKY_WAIT, Workload};

#[derive(Default)]
pub struct Meter {
    records: u64,
    ended: AtomicU64,
    marks: [OnceLock<Mark>; 2],
    pub done: Notify,
    /// A sample, since the bound assumes that a call takes no longer than it should.
    call_times: Mutex<Vec<Duration>>,
}

impl Meter {
    pub fn leaked(job: &Job) -> &'static Self {
        Box::leak(Box::new(Self { records: job.records, ..Self::default() }))
    }

    /// From the first record to the last.
    pub fn run(&self) -> Run {
        Run::between(*self.marks[0].wait(), *self.marks[1].wait(), self.records)
    }

    pub fn count(&self) -> Result<()> {
        let count = self.ended.fetch_add(1, Ordering::Relaxed) + 1;
        if count == 1 {
            self.marks[0].get_or_init(Mark::own);
        } else if count == self.records {
            self.marks[1].get_or_init(Mark::own);
            self.done.notify_one();
        }
        Ok(())
    }
}

/// One record in a hundred fails once, and one in a thousand is invalid.
pub fn flaky(record: &Record) -> Result<(), Failure> {
    match (record.offset() % 1000, record.attempt()) {
        (500, _) => Err(Failure::new("Invalid", "the record is invalid").verdict(Verdict::Invalid)),
        (place, 1) if place % 100 == 7 => Err(Failure::new("Flaky", "the call failed")),
        _ => Ok(()),
    }
}

pub fn wait_one_second(settings: &mut Settings) {
    (settings.retry.initial, settings.retry.jitter) = (Some(FLAKY_WAIT), Some(0.0));
}

pub fn run(job: &Job) -> Result<Run> {
    let meter = Meter::leaked(job);
    let (call_time, emits) = (job.call_time(), matches!(job.workload, Workload::ExactlyOnce | Workload::AtLeastOnce));
    let timer = Timer::leaked(call_time);
    let handler = match job.workload {
        Workload::Storm => {
            Handler::new(async |_: Record| Err::<(), _>("the record is invalid").or_verdict(Verdict::Invalid))
        }
        Workload::Io | Workload::Share if !call_time.is_zero() => Handler::new(move |record: Record| async move {
            let start = (record.offset() % 1000 == 0).then(Instant::now);
            drop(record);
            timer.wait().await;
            start.into_iter().for_each(|start| meter.call_times.lock().expect("no call panics").push(start.elapsed()));
            meter.count()
        }),
        Workload::Flaky | Workload::Tiered => {
            Handler::new(move |record: Record| async move { flaky(&record).map(|()| drop(meter.count())) })
        }
        _ if emits => {
            let topic: &Arc<str> = Box::leak(Box::new(job.output_topic().into()));
            Handler::new(move |record: Record| async move {
                if !call_time.is_zero() {
                    timer.wait().await;
                }
                let (key, value) = (record.key().unwrap_or_default(), record.bytes().unwrap_or_default());
                meter.count().map(|()| Output::to(topic.clone()).key(key).value(value))
            })
        }
        _ => Handler::new(move |_: Record| async move { meter.count() }),
    };
    let group = new_group();
    let consumer = job
        .consumer(&group)
        .settings(wait_one_second)
        .guarantee(if job.workload == Workload::ExactlyOnce { Guarantee::ExactlyOnce } else { Guarantee::AtLeastOnce })
        .settings(|settings| {
            if job.workload == Workload::Share {
                (settings.group_type, settings.ordering) = (GroupType::Share, resurge::Ordering::None);
            } else if job.workload == Workload::Tiered {
                (settings.retry.layout, settings.ordering) = (Some(Layout::Spring), resurge::Ordering::None);
                (settings.retry.topic, settings.dead_letter.topic) = (Some("{topic}-journal".into()), None);
            }
        })
        .topic_handler(&job.topic, handler)
        .on_dead_letter(|_| drop(meter.count()));
    let count_outputs = emits.then(|| crate::data::count_outputs(job)).transpose()?;
    tokio::runtime::Runtime::new()?.block_on(consumer.run_until(meter.done.notified()))?;
    ensure!(meter.ended.load(Ordering::Relaxed) == job.records, "a record was repeated");
    match job.workload {
        Workload::Share => {
            ensure!(testbed::shares::is_share_drained(&job.brokers, &group)?, "a record wasn't accepted")
        }
        _ => crate::data::check_committed(job, &group)?,
    }
    let outputs = count_outputs.map_or(Ok(job.records), |count| count())?;
    ensure!(outputs == job.records, "{} records gave {outputs} outputs", job.records);
    let times = meter.call_times.lock().expect("no call panics");
    let mean = times.iter().sum::<Duration>().checked_div(times.len() as u32);
    let setting = mean.map(|mean| format!("calls took {mean:.1?}")).unwrap_or_default();
    let run = meter.run();
    let last_wait =
        if matches!(job.workload, Workload::Flaky | Workload::Tiered) { FLAKY_WAIT.as_secs_f64() } else { 0.0 };
    Ok(Run { setting, seconds: run.seconds - last_wait, ..run })
}
