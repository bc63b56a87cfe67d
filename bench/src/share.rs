//! The limit for a share group: librdkafka's share consumer in a loop that accepts each batch whole.

#![allow(unsafe_code)]

use std::ffi::CString;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use anyhow::{Result, ensure};
use rdkafka::{ClientConfig, bindings as sys};

use crate::run::{Job, Mark, Run, new_group};

/// The numbers of members to try.
const MEMBERS: [usize; 3] = [1, 2, 4];

pub fn run(job: &Job) -> Result<()> {
    MEMBERS.into_iter().try_for_each(|members| run_with(job, members)?.print())
}

fn run_with(job: &Job, members: usize) -> Result<Run> {
    let mut settings = resurge::Settings::default();
    (settings.brokers, settings.group) = (job.brokers.clone(), new_group());
    let config = resurge_kafka::Config::new(&settings)?;
    let consumer = resurge_kafka::Consumer::new(&config.consumer(), &[&job.topic], Arc::new(|| ()))?;
    consumer.lookup().alter_group(&settings.group, [("share.auto.offset.reset", "earliest")])?;
    let mut config = config.share_member(500);
    config.set("share.acknowledgement.mode", "implicit").set("log_level", "3");

    let (read, marks) = (AtomicU64::new(0), [OnceLock::new(), OnceLock::new()]);
    let count = |records: u64| {
        if records > 0 {
            marks[0].get_or_init(Mark::own);
        }
        let is_over = read.fetch_add(records, Ordering::Relaxed) + records >= job.records;
        is_over.then(|| marks[1].get_or_init(Mark::own)).is_some()
    };
    std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..members).map(|_| scope.spawn(|| consume(&config, &job.topic, count))));
        threads.into_iter().try_for_each(|thread| thread.join().expect("no member panics"))
    })?;
    Ok(Run { setting: format!("{members} members"), ..Run::between(*marks[0].wait(), *marks[1].wait(), job.records) })
}

/// `count` gets each batch's size, and says when to stop.
fn consume(config: &ClientConfig, topic: &str, count: impl Fn(u64) -> bool) -> Result<()> {
    let (native, topic) = (std::mem::ManuallyDrop::new(config.create_native_config()?), CString::new(topic)?);
    // SAFETY: the client takes the configuration. It, the list, each error and each batch are ours.
    unsafe {
        let member = sys::rd_kafka_share_consumer_new(native.ptr(), ptr::null_mut(), 0);
        ensure!(!member.is_null(), "librdkafka refuses the properties");
        let topics = sys::rd_kafka_topic_partition_list_new(1);
        sys::rd_kafka_topic_partition_list_add(topics, topic.as_ptr(), -1);
        sys::rd_kafka_share_subscribe(member, topics);
        sys::rd_kafka_topic_partition_list_destroy(topics);
        loop {
            let mut batch = ptr::null_mut();
            ensure!(sys::rd_kafka_share_poll(member, 50, &mut batch).is_null(), "a poll has failed");
            let records = sys::rd_kafka_messages_count(batch) as u64;
            sys::rd_kafka_messages_destroy(batch);
            if count(records) {
                break;
            }
        }
        ensure!(sys::rd_kafka_share_destroy(member).is_null(), "a member can't be closed");
    }
    Ok(())
}
