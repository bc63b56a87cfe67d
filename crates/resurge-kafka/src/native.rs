//! Owners for librdkafka's handles, topics, queues, events and partition lists.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::client::DefaultClientContext;
use rdkafka::types::{RDKafkaRespErr as Code, RDKafkaType};
use rdkafka_sys as sys;

use crate::Error;

pub(crate) type Client = rdkafka::client::Client<DefaultClientContext>;

pub(crate) const NO_ERROR: Code = Code::RD_KAFKA_RESP_ERR_NO_ERROR;

/// Called, on one of librdkafka's threads, when an empty queue gets something. It must not block.
pub type Wake = Arc<dyn Fn() + Send + Sync>;

/// A client that reports through events rather than callbacks.
pub(crate) fn client(config: &ClientConfig, kind: RDKafkaType, events: c_int) -> Result<Client, Error> {
    let native = config.create_native_config()?;
    // SAFETY: `native` is a live configuration that nothing else uses yet.
    unsafe {
        sys::rd_kafka_conf_set_events(native.ptr(), events | sys::RD_KAFKA_EVENT_LOG | sys::RD_KAFKA_EVENT_ERROR)
    };
    Ok(Client::new(config, native, kind, DefaultClientContext)?)
}

/// Passes one of librdkafka's log lines on to `tracing`.
pub(crate) fn log(level: c_int, facility: &str, text: &str) {
    match facility {
        // One `[kafka]` table serves consumer and producer alike, and a failure also comes as an error.
        "CONFWARN" | "FAIL" | "FATAL" | "TXNERR" => {}
        // Each share consumer says that it is a preview, which the manual does once.
        "SHARECONSUMER" => {}
        // A broker that has just started isn't ready for producers. If that lasts, writes fail and say so.
        "GETPID" => tracing::debug!(target: "resurge::kafka", "{facility}: {text}"),
        _ if level <= 4 => tracing::warn!(target: "resurge::kafka", "{facility}: {text}"),
        _ => tracing::info!(target: "resurge::kafka", "{facility}: {text}"),
    }
}

/// Sends an admin request through `send`, which gets the options and the queue for it, and waits for its answer.
pub(crate) fn ask(
    client: &Client,
    timeout: Duration,
    send: impl FnOnce(*mut sys::rd_kafka_AdminOptions_t, *mut sys::rd_kafka_queue_t),
) -> Result<Event, Error> {
    let queue = Queue::new(client);
    // SAFETY: the client is live, and the options are ours. A request copies them.
    unsafe {
        let options =
            sys::rd_kafka_AdminOptions_new(client.native_ptr(), sys::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_ANY);
        sys::rd_kafka_AdminOptions_set_request_timeout(options, millis(timeout), ptr::null_mut(), 0);
        send(options, queue.ptr());
        sys::rd_kafka_AdminOptions_destroy(options);
    }
    let event = queue.poll(2 * timeout).ok_or_else(|| Error::new(Code::RD_KAFKA_RESP_ERR__TIMED_OUT, None))?;
    if event.code() == NO_ERROR { Ok(event) } else { Err(event.error()) }
}

pub(crate) fn millis(timeout: Duration) -> c_int {
    timeout.as_millis().try_into().unwrap_or(c_int::MAX)
}

pub(crate) fn check(code: Code) -> Result<(), Error> {
    if code == NO_ERROR { Ok(()) } else { Err(Error::new(code, None)) }
}

/// # Safety
/// `text` is null or a C string.
pub(crate) unsafe fn string(text: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

/// # Safety
/// `start` is null, or points to `length` elements that outlive `'a`.
pub(crate) unsafe fn slice<'a, T>(start: *const T, length: usize) -> Option<&'a [T]> {
    // SAFETY: the caller's promise.
    (!start.is_null()).then(|| unsafe { std::slice::from_raw_parts(start, length) })
}

/// # Safety
/// `error` is null or a live error object.
pub(crate) unsafe fn read_error(error: *const sys::rd_kafka_error_t) -> Result<(), Error> {
    if error.is_null() {
        return Ok(());
    }
    // SAFETY: the caller's promise.
    let (code, text) = unsafe { (sys::rd_kafka_error_code(error), string(sys::rd_kafka_error_string(error))) };
    if code == NO_ERROR { Ok(()) } else { Err(Error::new(code, text)) }
}

/// # Safety
/// `error` is null or an error object that the caller owns.
pub(crate) unsafe fn take_error(error: *mut sys::rd_kafka_error_t) -> Result<(), Error> {
    // SAFETY: the caller's promise; destroying null does nothing.
    unsafe {
        let result = read_error(error);
        sys::rd_kafka_error_destroy(error);
        result
    }
}

/// A queue. Its owner must drop it before the client that it came from.
pub(crate) struct Queue {
    raw: NonNull<sys::rd_kafka_queue_t>,
    wake: Option<Box<Wake>>,
}

// SAFETY: librdkafka locks a queue for every operation.
unsafe impl Send for Queue {}
// SAFETY: as above.
unsafe impl Sync for Queue {}

impl Queue {
    /// # Safety
    /// `raw` is null or a queue handle that the caller owns.
    pub unsafe fn from_raw(raw: *mut sys::rd_kafka_queue_t) -> Option<Self> {
        Some(Self { raw: NonNull::new(raw)?, wake: None })
    }

    pub fn new(client: &Client) -> Self {
        // SAFETY: the client is live, and the new queue is ours.
        unsafe { Self::from_raw(sys::rd_kafka_queue_new(client.native_ptr())) }
            .expect("librdkafka aborts when out of memory")
    }

    /// Where a client outside a group reports.
    pub fn main(client: &Client) -> Self {
        // SAFETY: the client is live, and the queue handle is ours.
        unsafe { Self::from_raw(sys::rd_kafka_queue_get_main(client.native_ptr())) }
            .expect("every client has a main queue")
    }

    pub fn ptr(&self) -> *mut sys::rd_kafka_queue_t {
        self.raw.as_ptr()
    }

    pub fn waking(mut self, wake: Wake) -> Self {
        unsafe extern "C" fn call(_: *mut sys::rd_kafka_t, wake: *mut c_void) {
            // SAFETY: it points into the box that the queue keeps until it has turned this callback off.
            unsafe { (*wake.cast::<Wake>())() }
        }
        let raw = self.ptr();
        let wake: &Wake = self.wake.insert(Box::new(wake));
        // SAFETY: the queue is live; see `call` for the pointer.
        unsafe { sys::rd_kafka_queue_cb_event_enable(raw, Some(call), ptr::from_ref(wake).cast_mut().cast()) };
        // librdkafka calls only when an empty queue gets something, and this one may have got it already.
        wake();
        self
    }

    pub fn poll(&self, timeout: Duration) -> Option<Event> {
        // SAFETY: the queue is live, and the event is ours.
        NonNull::new(unsafe { sys::rd_kafka_queue_poll(self.ptr(), millis(timeout)) }).map(Event)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: we own the handle. The callback runs under the queue's lock, so none runs after it is turned off.
        unsafe {
            if self.wake.is_some() {
                sys::rd_kafka_queue_cb_event_enable(self.ptr(), None, ptr::null_mut());
            }
            sys::rd_kafka_queue_destroy(self.ptr());
        }
    }
}

/// A topic handle. Its owner must drop it before the client that it came from.
pub(crate) struct Topic(NonNull<sys::rd_kafka_topic_t>);

// SAFETY: librdkafka's topic handles may be used from any thread.
unsafe impl Send for Topic {}

impl Topic {
    /// With a `codec`, its batches are compressed with that and not with the client's.
    pub fn new(client: &Client, name: &CStr, codec: Option<&CStr>) -> Result<Self, Error> {
        // SAFETY: the client and the strings are live. The topic takes the configuration, and the handle is ours.
        let topic = unsafe {
            let config = codec.map_or(ptr::null_mut(), |codec| {
                let config = sys::rd_kafka_default_topic_conf_dup(client.native_ptr());
                sys::rd_kafka_topic_conf_set(config, c"compression.codec".as_ptr(), codec.as_ptr(), ptr::null_mut(), 0);
                config
            });
            sys::rd_kafka_topic_new(client.native_ptr(), name.as_ptr(), config)
        };
        NonNull::new(topic).map(Self).ok_or_else(|| Error::new(Code::RD_KAFKA_RESP_ERR_TOPIC_EXCEPTION, None))
    }

    pub fn ptr(&self) -> *mut sys::rd_kafka_topic_t {
        self.0.as_ptr()
    }
}

impl Drop for Topic {
    fn drop(&mut self) {
        // SAFETY: we own this reference to the topic.
        unsafe { sys::rd_kafka_topic_destroy(self.ptr()) }
    }
}

/// A consumer's place in its group, at one moment.
pub(crate) struct Membership(NonNull<sys::rd_kafka_consumer_group_metadata_t>);

// SAFETY: it is plain data that we own.
unsafe impl Send for Membership {}

impl Membership {
    pub fn of(consumer: &Client) -> Option<Self> {
        // SAFETY: the client is live, and the metadata is ours.
        NonNull::new(unsafe { sys::rd_kafka_consumer_group_metadata(consumer.native_ptr()) }).map(Self)
    }

    pub fn ptr(&self) -> *const sys::rd_kafka_consumer_group_metadata_t {
        self.0.as_ptr()
    }

    /// `None` unless it has joined.
    pub fn member_id(&self) -> Option<String> {
        // SAFETY: the metadata is live, and owns its strings.
        unsafe {
            let has_joined = sys::rd_kafka_consumer_group_metadata_generation_id(self.ptr()) > 0;
            string(sys::rd_kafka_consumer_group_metadata_member_id(self.ptr()))
                .filter(|id| has_joined && !id.is_empty())
        }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        // SAFETY: we own the metadata.
        unsafe { sys::rd_kafka_consumer_group_metadata_destroy(self.0.as_ptr()) }
    }
}

pub(crate) struct Event(NonNull<sys::rd_kafka_event_t>);

impl Event {
    pub fn ptr(&self) -> *mut sys::rd_kafka_event_t {
        self.0.as_ptr()
    }

    pub fn kind(&self) -> c_int {
        // SAFETY: the event is live.
        unsafe { sys::rd_kafka_event_type(self.ptr()) }
    }

    pub fn code(&self) -> Code {
        // SAFETY: the event is live.
        unsafe { sys::rd_kafka_event_error(self.ptr()) }
    }

    pub fn error(&self) -> Error {
        // SAFETY: the event is live, and so is its text.
        Error::new(self.code(), unsafe { string(sys::rd_kafka_event_error_string(self.ptr())) })
    }

    /// A copy of the partitions that a rebalance or a commit concerns.
    pub fn partitions(&self) -> PartitionList {
        // SAFETY: the event is live, and so is its list if it has one.
        unsafe { PartitionList::copy(sys::rd_kafka_event_topic_partition_list(self.ptr())) }
    }

    /// Passes a log line or an error on to `tracing`, and ignores other events.
    pub fn log(&self) {
        if self.kind() == sys::RD_KAFKA_EVENT_ERROR {
            let remedy = match self.code() {
                Code::RD_KAFKA_RESP_ERR_INCONSISTENT_GROUP_PROTOCOL => {
                    "; a share group has this name, or its members use another assignor: stop them, or name another group"
                }
                _ => "",
            };
            return tracing::warn!(target: "resurge::kafka", "{}{remedy}", self.error());
        }
        let (mut facility, mut text, mut level) = (ptr::null(), ptr::null(), 0);
        // SAFETY: the event is live. Unless it is a log line, the pointers stay null.
        let line = unsafe {
            sys::rd_kafka_event_log(self.ptr(), &mut facility, &mut text, &mut level);
            string(facility).zip(string(text))
        };
        line.into_iter().for_each(|(facility, text)| log(level, &facility, &text));
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: we own the event.
        unsafe { sys::rd_kafka_event_destroy(self.ptr()) }
    }
}

/// A list of partitions with offsets and metadata.
pub(crate) struct PartitionList(*mut sys::rd_kafka_topic_partition_list_t);

// SAFETY: the list is plain data that we own.
unsafe impl Send for PartitionList {}

pub(crate) struct Listed<'a> {
    pub topic: &'a CStr,
    pub partition: i32,
    pub offset: i64,
    pub metadata: &'a [u8],
    pub code: Code,
}

impl PartitionList {
    pub fn new() -> Self {
        // SAFETY: it only allocates.
        Self(unsafe { sys::rd_kafka_topic_partition_list_new(1) })
    }

    /// # Safety
    /// `list` is null or live.
    pub unsafe fn copy(list: *const sys::rd_kafka_topic_partition_list_t) -> Self {
        // SAFETY: the caller's promise; the copy is ours.
        if list.is_null() { Self::new() } else { Self(unsafe { sys::rd_kafka_topic_partition_list_copy(list) }) }
    }

    /// The partitions that a consumer has.
    pub fn assignment(consumer: &Client) -> Self {
        let mut list = ptr::null_mut();
        // SAFETY: the client is live, and the list is ours unless it stays null.
        unsafe { sys::rd_kafka_assignment(consumer.native_ptr(), &mut list) };
        if list.is_null() { Self::new() } else { Self(list) }
    }

    pub fn ptr(&self) -> *mut sys::rd_kafka_topic_partition_list_t {
        self.0
    }

    pub fn push(&mut self, topic: &CStr, partition: i32, offset: i64, metadata: &[u8]) {
        // SAFETY: the list copies the name and returns its new element. It frees the metadata with the allocator
        // that `rd_kafka_mem_malloc` uses.
        unsafe {
            let element = &mut *sys::rd_kafka_topic_partition_list_add(self.0, topic.as_ptr(), partition);
            element.offset = offset;
            if !metadata.is_empty() {
                element.metadata = sys::rd_kafka_mem_malloc(ptr::null_mut(), metadata.len());
                ptr::copy_nonoverlapping(metadata.as_ptr(), element.metadata.cast(), metadata.len());
                element.metadata_size = metadata.len();
            }
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = Listed<'_>> {
        // SAFETY: the list is live and holds `cnt` elements.
        let elements = unsafe { slice((*self.0).elems, (*self.0).cnt as usize) };
        elements.unwrap_or_default().iter().map(|element| Listed {
            // SAFETY: an element owns its name.
            topic: unsafe { CStr::from_ptr(element.topic) },
            partition: element.partition,
            offset: element.offset,
            // SAFETY: an element owns its metadata, if it has any.
            metadata: unsafe { slice(element.metadata.cast(), element.metadata_size) }.unwrap_or_default(),
            code: element.err,
        })
    }
}

impl Drop for PartitionList {
    fn drop(&mut self) {
        // SAFETY: we own the list.
        unsafe { sys::rd_kafka_topic_partition_list_destroy(self.0) }
    }
}
