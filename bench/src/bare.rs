//! The limit: librdkafka's batch call in a loop, with resurge's client properties and no group, order or commit.
//!
//! For `storm` it also copies each record, with headers of the size that resurge adds. For `dlt` it copies the dead
//! letters as they are.

#![allow(unsafe_code)]

use std::ffi::CString;
use std::ptr;
use std::time::Duration;

use anyhow::{Result, ensure};
use rdkafka::bindings::{self as sys, rd_kafka_vtype_t as Field, rd_kafka_vu_s__bindgen_ty_1 as Value};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::producer::{DefaultProducerContext, Producer, ThreadedProducer};
use rdkafka::types::RDKafkaRespErr;
use resurge_kafka::Purpose;

use crate::run::{Job, Mark, Run, new_group};
use crate::workloads::Workload;

const BATCH: usize = 256;

/// Like resurge, it waits for confirmations rather than queue without bound.
const UNCONFIRMED_MAX: i32 = 20_000;

pub fn run(job: &Job) -> Result<Run> {
    let mut settings = resurge::Settings::default();
    (settings.brokers, settings.group) = (job.brokers.clone(), new_group());
    let config = resurge_kafka::Config::new(&settings)?;
    let consumer: BaseConsumer = config.consumer().set("enable.partition.eof", "false").create()?;
    let producer =
        matches!(job.workload, Workload::Storm | Workload::Dlt).then(|| Copier::new(job, &config)).transpose()?;
    let topic = if job.workload == Workload::Dlt { job.dead_letter_topic() } else { job.topic.clone() };
    let mut partitions = crate::data::partitions(&Job { topic, ..job.clone() }, &consumer)?;
    partitions.set_all_offsets(rdkafka::Offset::Offset(0))?;
    consumer.assign(&partitions)?;

    let (mut batch, mut read, mut start) = ([ptr::null_mut(); BATCH], 0, None);
    // SAFETY: the consumer is live, and the handle is destroyed below.
    let queue = unsafe { sys::rd_kafka_queue_get_consumer(consumer.client().native_ptr()) };
    while read < job.records {
        let wanted = BATCH.min((job.records - read) as usize);
        // SAFETY: the queue is live, and the batch has room.
        let count = unsafe { sys::rd_kafka_consume_batch_queue(queue, 5, batch.as_mut_ptr(), wanted) };
        for &raw in &batch[..count.max(0) as usize] {
            // SAFETY: the message is ours until it is destroyed.
            let message = unsafe { &*raw };
            ensure!(message.err == RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR, "fetching failed: {:?}", message.err);
            start.get_or_insert_with(Mark::own);
            producer.iter().try_for_each(|producer| producer.copy(raw))?;
            read += 1;
            // SAFETY: as above.
            unsafe { sys::rd_kafka_message_destroy(raw) };
        }
        producer.iter().for_each(|producer| producer.wait_until_at_most(UNCONFIRMED_MAX));
    }
    producer.iter().for_each(|producer| producer.wait_until_at_most(0));
    let run = Run::between(start.expect("there are records"), Mark::own(), job.records);
    // SAFETY: the handle is ours.
    unsafe { sys::rd_kafka_queue_destroy(queue) };
    Ok(run)
}

struct Copier {
    producer: ThreadedProducer<DefaultProducerContext>,
    topic: CString,
    /// `None` if it keeps each record's own headers.
    source: Option<String>,
}

impl Copier {
    fn new(job: &Job, config: &resurge_kafka::Config) -> Result<Self> {
        let (purpose, topic, source) = match job.workload {
            Workload::Dlt => (Purpose::Journals, job.output_topic(), None),
            _ => (Purpose::DeadLetters, job.dead_letter_topic(), Some(job.topic.clone())),
        };
        Ok(Self { producer: config.producer(purpose, 512 * 1024).create()?, topic: CString::new(topic)?, source })
    }

    fn new_headers(source: &str, message: &sys::rd_kafka_message_t) -> *mut sys::rd_kafka_headers_t {
        let [partition, offset] = &mut [itoa::Buffer::new(); 2];
        let (partition, offset) = (partition.format(message.partition), offset.format(message.offset));
        let key = ["0123456789abcdef-", partition, "-", offset, "-1798761600000"].concat();
        let headers = [
            ("resurge.version", "1"),
            ("resurge.topic", source),
            ("resurge.partition", partition),
            ("resurge.offset", offset),
            ("resurge.timestamp", "1798761600000"),
            ("resurge.group", "bench-01234567"),
            ("resurge.idempotency-key", &key),
            ("resurge.attempts", "1"),
            ("resurge.reason", "invalid"),
            ("resurge.error", "Error"),
            ("resurge.message", "the record is invalid"),
            ("resurge.first-error", "Error"),
            ("resurge.first-failure", "1798761600000"),
            ("resurge.redrives", "0"),
        ];
        // SAFETY: librdkafka copies each name and value.
        unsafe {
            let list = sys::rd_kafka_headers_new(16);
            for (name, value) in headers {
                sys::rd_kafka_header_add(
                    list,
                    name.as_ptr().cast(),
                    name.len() as isize,
                    value.as_ptr().cast(),
                    value.len() as isize,
                );
            }
            list
        }
    }

    fn copy(&self, raw: *mut sys::rd_kafka_message_t) -> Result<()> {
        let memory = |ptr, size| Value { mem: sys::rd_kafka_vu_s__bindgen_ty_1__bindgen_ty_1 { ptr, size } };
        // SAFETY: the message is live. librdkafka copies all of it before it returns, and takes the header list.
        let error = unsafe {
            let mut list = ptr::null_mut();
            match &self.source {
                Some(source) => list = Self::new_headers(source, &*raw),
                None => _ = sys::rd_kafka_message_detach_headers(raw, &mut list),
            }
            let message = &*raw;
            let fields = [
                (Field::RD_KAFKA_VTYPE_TOPIC, Value { cstr: self.topic.as_ptr() }),
                (Field::RD_KAFKA_VTYPE_KEY, memory(message.key, message.key_len)),
                (Field::RD_KAFKA_VTYPE_VALUE, memory(message.payload, message.len)),
                (Field::RD_KAFKA_VTYPE_HEADERS, Value { headers: list }),
                (Field::RD_KAFKA_VTYPE_MSGFLAGS, Value { i: sys::RD_KAFKA_MSG_F_COPY }),
            ]
            .map(|(vtype, u)| sys::rd_kafka_vu_t { vtype, u });
            sys::rd_kafka_produceva(self.producer.client().native_ptr(), fields.as_ptr(), fields.len())
        };
        ensure!(error.is_null(), "the copy was refused");
        Ok(())
    }

    fn wait_until_at_most(&self, unconfirmed: i32) {
        while self.producer.in_flight_count() > unconfirmed {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
