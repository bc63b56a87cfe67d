//! A member of a share group. librdkafka lets one thread at a time use it, and every call blocks.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};
use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::types::RDKafkaRespErr as Code;
use rdkafka_sys::{self as sys, rd_kafka_share_AcknowledgeType_t as AckType};
use resurge_core::engine::{Ack, Acquired, PartitionId};
use resurge_core::record::Headers;

use crate::fetch::Message;
use crate::native::{self, NO_ERROR, PartitionList, check, millis, string, take_error};
use crate::{Error, ErrorKind, Fetch};

const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

/// How many acknowledgements have failed, and why.
type Failures = RefCell<Vec<(usize, Error)>>;

/// A member of a share group that acknowledges each record itself. Dropping it leaves the group, and may block.
pub struct ShareMember {
    raw: NonNull<sys::rd_kafka_share_t>,
    topics: Vec<CString>,
    failures: Box<Failures>,
    headers: Headers,
}

// SAFETY: librdkafka lets any one thread use the handle, and runs the callback on that thread.
unsafe impl Send for ShareMember {}

/// Why a poll has failed.
#[derive(Debug)]
pub struct PollError {
    /// The error.
    pub error: Error,
    /// Whether the member can't go on.
    pub is_fatal: bool,
}

unsafe extern "C" fn on_log(_: *const sys::rd_kafka_t, level: c_int, facility: *const c_char, text: *const c_char) {
    // SAFETY: librdkafka passes C strings.
    let line = unsafe { string(facility).zip(string(text)) };
    line.into_iter().for_each(|(facility, text)| native::log(level, &facility, &text));
}

/// The consumer group's client has the same brokers, and reports the same errors.
unsafe extern "C" fn on_error(_: *mut sys::rd_kafka_t, _: c_int, _: *const c_char, _: *mut c_void) {}

unsafe extern "C" fn on_acknowledged(
    _: *mut sys::rd_kafka_share_t,
    partitions: *mut sys::rd_kafka_share_partition_offsets_list_t,
    code: Code,
    failures: *mut c_void,
) {
    if code == NO_ERROR {
        return;
    }
    // SAFETY: the list is live during the call, and the member keeps its failures until it is destroyed.
    unsafe {
        let each = (0..sys::rd_kafka_share_partition_offsets_list_count(partitions))
            .map(|index| sys::rd_kafka_share_partition_offsets_list_get(partitions, index));
        let count = each.map(|offsets| sys::rd_kafka_share_partition_offsets_offsets_cnt(offsets)).sum();
        (*failures.cast::<Failures>()).borrow_mut().push((count, Error::new(code, None)));
    }
}

impl ShareMember {
    /// A client for some of `topics` that hasn't joined yet.
    pub fn new(config: &ClientConfig, topics: &[String]) -> Result<Self, Error> {
        let (native, mut text) = (config.create_native_config()?, [0; 512]);
        // SAFETY: the configuration is live, and a new client takes it. The text has the given room.
        let raw = unsafe {
            sys::rd_kafka_conf_set_log_cb(native.ptr(), Some(on_log));
            sys::rd_kafka_conf_set_error_cb(native.ptr(), Some(on_error));
            NonNull::new(sys::rd_kafka_share_consumer_new(native.ptr(), text.as_mut_ptr(), text.len()))
                .ok_or_else(|| Error { kind: ErrorKind::Properties, text: string(text.as_ptr()).unwrap_or_default() })?
        };
        std::mem::forget(native);
        let topics = topics.iter().map(|name| CString::new(&**name).expect("a topic name has no NUL")).collect();
        let member = Self { raw, topics, failures: Box::default(), headers: Headers::default() };
        let failures = ptr::from_ref::<Failures>(&member.failures).cast_mut().cast();
        // SAFETY: the client is live, and is destroyed before its failures are. The error is ours.
        unsafe {
            take_error(sys::rd_kafka_share_set_acknowledgement_commit_cb(
                raw.as_ptr(),
                Some(on_acknowledged),
                failures,
            ))?
        };
        Ok(member)
    }

    /// Joins the group for these of its topics, or with none leaves it.
    pub fn subscribe(&mut self, topics: &[usize]) -> Result<(), Error> {
        let mut list = PartitionList::new();
        topics.iter().for_each(|&topic| list.push(&self.topics[topic], -1, 0, &[]));
        // SAFETY: the client and the list are live.
        check(unsafe {
            match topics {
                [] => sys::rd_kafka_share_unsubscribe(self.raw.as_ptr()),
                _ => sys::rd_kafka_share_subscribe(self.raw.as_ptr(), list.ptr()),
            }
        })
    }

    /// Sends the acknowledgements so far, and waits for a batch. Every record of the last must have one.
    ///
    /// If none comes in time, the client goes on asking for one.
    pub fn poll(&mut self, timeout: Duration) -> Result<Vec<Acquired>, PollError> {
        let (mut messages, mut batch) = (ptr::null_mut(), Vec::new());
        // SAFETY: the client is live, and the error and the messages are ours. The list destroys its messages.
        unsafe {
            let error = sys::rd_kafka_share_poll(self.raw.as_ptr(), millis(timeout), &mut messages);
            let is_fatal = sys::rd_kafka_error_is_fatal(error) != 0;
            take_error(error).map_err(|error| PollError { error, is_fatal })?;
            let mut origin = None;
            for index in 0..sys::rd_kafka_messages_count(messages) {
                let message = ManuallyDrop::new(Message(sys::rd_kafka_messages_get(messages, index)));
                self.add(&message, &mut origin, &mut batch);
            }
            sys::rd_kafka_messages_destroy(messages);
        }
        Ok(batch)
    }

    fn add(
        &mut self,
        message: &Message,
        last: &mut Option<(*mut sys::rd_kafka_topic_t, i32, u16)>,
        batch: &mut Vec<Acquired>,
    ) {
        let ((topic, partition), offset) = (message.origin(), message.fields().offset);
        // SAFETY: the message is live.
        let delivery_count = unsafe { sys::rd_kafka_message_delivery_count(message.0) }.max(1) as u16;
        let follows = |run: &Acquired| run.records.last().is_none_or(|last| last.offset < offset);
        if last.replace((topic, partition, delivery_count)) != *last || !batch.last().is_some_and(follows) {
            // SAFETY: the message keeps its topic, and with it the name, alive.
            let name = unsafe { CStr::from_ptr(sys::rd_kafka_topic_name(topic)) };
            let topic = self.topics.iter().position(|known| **known == *name).expect("it was subscribed to");
            let partition = PartitionId { topic, partition };
            batch.push(Acquired { partition, delivery_count, records: Vec::new(), unreadable: Vec::new() });
        }
        let run = batch.last_mut().expect("one was just added");
        match message.read(&mut self.headers) {
            Ok(record) => run.records.push(record),
            Err(Fetch::Failed(error)) => run.unreadable.push((offset, error.text)),
            Err(_) => {}
        }
    }

    /// Notes an acknowledgement, for the next poll or flush to send.
    pub fn acknowledge(&mut self, id: PartitionId, offset: i64, ack: Ack) -> Result<(), Error> {
        let kind = match ack {
            Ack::Accept => AckType::RD_KAFKA_SHARE_ACKNOWLEDGE_TYPE_ACCEPT,
            Ack::Release => AckType::RD_KAFKA_SHARE_ACKNOWLEDGE_TYPE_RELEASE,
            Ack::Reject => AckType::RD_KAFKA_SHARE_ACKNOWLEDGE_TYPE_REJECT,
        };
        let topic = self.topics[id.topic].as_ptr();
        // SAFETY: the client and the name are live.
        check(unsafe { sys::rd_kafka_share_acknowledge_offset(self.raw.as_ptr(), topic, id.partition, offset, kind) })
    }

    /// Sends the acknowledgements so far, and waits for the answers.
    pub fn flush(&mut self) -> Result<(), Error> {
        let mut results = ptr::null_mut();
        // SAFETY: the client is live, and the error and the list are ours. The callback gets the same results.
        unsafe {
            let error = sys::rd_kafka_share_commit_sync(self.raw.as_ptr(), millis(FLUSH_TIMEOUT), &mut results);
            results.as_mut().into_iter().for_each(|list| sys::rd_kafka_topic_partition_list_destroy(list));
            take_error(error)
        }
    }

    /// The acknowledgements that have failed since it was last asked: how many, and why.
    pub fn take_failures(&mut self) -> Vec<(usize, Error)> {
        self.failures.take()
    }
}

impl Drop for ShareMember {
    fn drop(&mut self) {
        // SAFETY: we own the client and the errors. A member that is closing has no use for them.
        unsafe {
            take_error(sys::rd_kafka_share_consumer_close(self.raw.as_ptr())).ok();
            take_error(sys::rd_kafka_share_destroy(self.raw.as_ptr())).ok();
        }
    }
}
