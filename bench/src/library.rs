//! resurge as a library, with default settings apart from `concurrency`.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use resurge::{Consumer, Handler, OrVerdict, Record, Verdict};
use tokio::sync::Notify;

use crate::run::{Job, Mark, Run, new_group};
use crate::workloads::{CALL_TIME, Workload};

#[derive(Default)]
struct Meter {
    records: u64,
    ended: AtomicU64,
    marks: [OnceLock<Mark>; 2],
    done: Notify,
    /// A sample, since a timer overshoots and the bound assumes that it doesn't.
    call_times: Mutex<Vec<Duration>>,
}

impl Meter {
    fn count(&self) -> Result<()> {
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

pub fn run(job: &Job) -> Result<Run> {
    let meter: &Meter = Box::leak(Box::new(Meter { records: job.records, ..Meter::default() }));
    let handler = match job.workload {
        Workload::Storm => {
            Handler::new(async |_: Record| Err::<(), _>("the record is invalid").or_verdict(Verdict::Invalid))
        }
        Workload::Io => Handler::new(move |record: Record| async move {
            let start = (record.offset() % 1000 == 0).then(Instant::now);
            drop(record);
            tokio::time::sleep(CALL_TIME).await;
            start.into_iter().for_each(|start| meter.call_times.lock().expect("no call panics").push(start.elapsed()));
            meter.count()
        }),
        _ => Handler::new(move |_: Record| async move { meter.count() }),
    };
    let group = new_group();
    let consumer = Consumer::new(&job.brokers, &group)
        .concurrency(job.concurrency)
        .settings(|settings| settings.dead_letter.topic = Some(job.dead_letter_topic()))
        .topic_handler(&job.topic, handler)
        .on_dead_letter(|_| drop(meter.count()));
    tokio::runtime::Runtime::new()?.block_on(consumer.run_until(meter.done.notified()))?;
    ensure!(meter.ended.load(Ordering::Relaxed) == job.records, "a record was repeated");
    crate::data::check_committed(job, &group)?;
    let times = meter.call_times.lock().expect("no call panics");
    let mean = times.iter().sum::<Duration>().checked_div(times.len() as u32);
    let setting = mean.map(|mean| format!("calls took {mean:.1?}")).unwrap_or_default();
    Ok(Run { setting, ..Run::between(*meter.marks[0].wait(), *meter.marks[1].wait(), job.records) })
}
