//! Takes records from librdkafka in batches.
//!
//! Each is copied out once and freed at once: a record that is kept pins its whole fetch buffer, so without the copy
//! a few slow calls could hold many times the memory budget.

use std::ffi::{CStr, c_char};
use std::ptr;
use std::sync::Arc;

use rdkafka::types::RDKafkaRespErr as Code;
use rdkafka_sys as sys;
use resurge_core::engine::PartitionId;
use resurge_core::record::{Fetched, Headers, Payload};

use crate::consumer::Shared;
use crate::native::{NO_ERROR, check, slice, string};
use crate::{Error, ErrorKind};

/// A batch is sized to stay in the processor's cache.
const BATCH_RECORDS_MAX: usize = 256;
const BATCH_BYTES: usize = 256 * 1024;

/// What a fetch gave for one partition.
pub enum Fetch<'a> {
    /// Records, in order.
    Records(std::vec::Drain<'a, Fetched>),
    /// The partition's end, at this offset.
    End(i64),
    /// An error.
    Failed(Error),
}

/// Reads a consumer's fetched records.
pub struct Fetcher {
    shared: Arc<Shared>,
    batch_records: usize,
    run: Vec<Fetched>,
    headers: Headers,
}

/// A message that we own.
pub(crate) struct Message(pub *mut sys::rd_kafka_message_t);

impl Fetcher {
    pub(crate) fn new(shared: Arc<Shared>) -> Self {
        Self { shared, batch_records: 1, run: Vec::new(), headers: Headers::default() }
    }

    /// Takes one batch without waiting, and returns whether there was any. Only after `false` will a wake-up come.
    ///
    /// `deliver` gets each run of one partition, with that partition's first offset (negative if unknown).
    pub fn poll(&mut self, mut deliver: impl FnMut(PartitionId, i64, Fetch<'_>)) -> bool {
        let mut batch = [ptr::null_mut(); BATCH_RECORDS_MAX];
        // SAFETY: the queue is live, `batch` has room, and `&mut self` makes this the only batch call.
        let count = unsafe {
            sys::rd_kafka_consume_batch_queue(self.shared.records.ptr(), 0, batch.as_mut_ptr(), self.batch_records)
        };
        let mut messages = batch[..count.max(0) as usize].iter().map(|&raw| Message(raw)).peekable();
        let mut largest = 1;
        while let Some(first) = messages.peek() {
            let (origin, partition) = (first.origin(), first.partition(&self.shared));
            let mut last = None;
            while let Some(message) = messages.next_if(|message| last.is_none() && message.origin() == origin) {
                match message.read(&mut self.headers) {
                    Ok(record) => {
                        largest = largest.max(record.payload.size());
                        self.run.push(record);
                    }
                    Err(fetch) => last = Some(fetch),
                }
            }
            let Some((id, log_start)) = partition else {
                self.run.clear();
                continue;
            };
            if !self.run.is_empty() {
                deliver(id, log_start, Fetch::Records(self.run.drain(..)));
            }
            last.into_iter().for_each(|fetch| deliver(id, log_start, fetch));
        }
        self.batch_records = (BATCH_BYTES / largest).clamp(1, BATCH_RECORDS_MAX);
        count > 0
    }
}

impl Message {
    #[inline]
    pub fn fields(&self) -> &sys::rd_kafka_message_t {
        // SAFETY: the message is live until we drop it.
        unsafe { &*self.0 }
    }

    #[inline]
    pub fn origin(&self) -> (*mut sys::rd_kafka_topic_t, i32) {
        (self.fields().rkt, self.fields().partition)
    }

    /// Its partition, and that partition's first offset as of the latest fetch.
    fn partition(&self, shared: &Shared) -> Option<(PartitionId, i64)> {
        let (topic, partition) = self.origin();
        let (mut low, mut high) = (-1, -1);
        // SAFETY: the message keeps its topic, and with it the name, alive. The client is live.
        unsafe {
            let name = CStr::from_ptr(sys::rd_kafka_topic_name(topic.as_ref()?));
            sys::rd_kafka_get_watermark_offsets(
                shared.client.native_ptr(),
                name.as_ptr(),
                partition,
                &mut low,
                &mut high,
            );
            Some((shared.id(name, partition)?, low))
        }
    }

    #[inline(always)]
    pub fn read(&self, headers: &mut Headers) -> Result<Fetched, Fetch<'static>> {
        let fields = self.fields();
        match fields.err {
            NO_ERROR => {}
            Code::RD_KAFKA_RESP_ERR__PARTITION_EOF => return Err(Fetch::End(fields.offset)),
            code => {
                // SAFETY: the message is live, and so is its text.
                let text = unsafe { string(sys::rd_kafka_message_errstr(self.0)) };
                return Err(Fetch::Failed(Error::new(code, text)));
            }
        }
        self.read_headers(headers).map_err(|error| {
            let text = format!("the headers at offset {} can't be read: {error}", fields.offset);
            Fetch::Failed(Error { kind: ErrorKind::Corrupt, text })
        })?;
        // SAFETY: the message is live, and owns a key and a value of these lengths unless they are null.
        unsafe {
            let (key, value) = (slice(fields.key.cast(), fields.key_len), slice(fields.payload.cast(), fields.len));
            let timestamp = sys::rd_kafka_message_timestamp(self.0, ptr::null_mut());
            Ok(Fetched { offset: fields.offset, timestamp, payload: Payload::new(key, value, headers) })
        }
    }

    #[inline]
    fn read_headers(&self, into: &mut Headers) -> Result<(), Error> {
        into.clear();
        let mut headers = ptr::null_mut();
        // SAFETY: the message is live, and owns the headers.
        match unsafe { sys::rd_kafka_message_headers(self.0, &mut headers) } {
            Code::RD_KAFKA_RESP_ERR__NOENT => return Ok(()),
            code => check(code)?,
        }
        let (mut name, mut value, mut length) = (ptr::null(), ptr::null(), 0);
        // SAFETY: as above. Each call sets the pointers to a header's name and value, which the message owns.
        unsafe {
            for index in 0..sys::rd_kafka_header_cnt(headers) {
                check(sys::rd_kafka_header_get_all(headers, index, &mut name, &mut value, &mut length))?;
                into.push(whole_name(name), slice(value.cast(), length));
            }
        }
        Ok(())
    }
}

/// The end of librdkafka's private `rd_kafka_header_t`, as of the version that Cargo.toml pins.
#[repr(C)]
struct HeaderTail {
    name_size: usize,
    value: *const c_char,
    name: [u8; 0],
}

/// A header's name in full. The API gives it as a C string, which would end at a NUL inside it.
///
/// # Safety
/// `name` came from `rd_kafka_header_get_all`, and its message outlives `'a`.
unsafe fn whole_name<'a>(name: *const c_char) -> &'a [u8] {
    // SAFETY: the name is the last field of the header's one allocation, so the tail lies inside it.
    unsafe {
        let tail = name.byte_sub(std::mem::offset_of!(HeaderTail, name)).cast::<HeaderTail>();
        std::slice::from_raw_parts(name.cast(), (*tail).name_size)
    }
}

impl Drop for Message {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: we own the message.
        unsafe { sys::rd_kafka_message_destroy(self.0) }
    }
}
