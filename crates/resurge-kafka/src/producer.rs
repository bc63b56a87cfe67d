//! Writes records without waiting, and reports their confirmations in batches.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_void};
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::types::{RDKafkaRespErr as Code, RDKafkaType};
use rdkafka_sys::{self as sys, rd_kafka_vtype_t as Field, rd_kafka_vu_s__bindgen_ty_1 as Value};
use resurge_core::record::{Header, Payload};

use crate::native::{self, Client, Queue, Topic, Wake, check, take_error};
use crate::{Error, Lookup, Purpose, Transactor};

/// An idempotent producer. Dropping it abandons unconfirmed writes, and may block briefly.
pub struct Producer {
    topics: BTreeMap<Arc<str>, Topic>,
    events: Queue,
    /// Declared after its topics and its queue, so that it is dropped after them.
    client: Arc<Client>,
    unconfirmed: usize,
}

impl Producer {
    /// `wake` is called when confirmations arrive.
    pub fn new(config: &ClientConfig, wake: Wake) -> Result<Self, Error> {
        let client = native::client(config, RDKafkaType::RD_KAFKA_PRODUCER, sys::RD_KAFKA_EVENT_DR)?;
        let events = Queue::main(&client).waking(wake);
        Ok(Self { topics: BTreeMap::new(), events, client: Arc::new(client), unconfirmed: 0 })
    }

    /// Whether it has met a fatal error and reported all its writes, so that it can only be replaced.
    pub fn is_spent(&self) -> bool {
        self.unconfirmed == 0 && self.client.fatal_error().is_some()
    }

    /// What takes its transactions' steps for these members of groups, each within about `timeout`.
    pub fn transactor(&self, members: Arc<[Lookup]>, timeout: Duration) -> Transactor {
        Transactor { client: self.client.clone(), members, timeout }
    }

    /// Has a topic that it hasn't written to compressed as `purpose` needs.
    pub fn prepare(&mut self, topic: &Arc<str>, purpose: Purpose) -> Result<(), Error> {
        self.topic(topic, purpose.codec()).map(drop)
    }

    fn topic(&mut self, name: &Arc<str>, codec: Option<&CStr>) -> Result<*mut sys::rd_kafka_topic_t, Error> {
        if let Some(topic) = self.topics.get(name) {
            return Ok(topic.ptr());
        }
        let text = CString::new(&**name).map_err(|_| Error::new(Code::RD_KAFKA_RESP_ERR_TOPIC_EXCEPTION, None))?;
        let topic = Topic::new(&self.client, &text, codec)?;
        Ok(self.topics.entry(name.clone()).or_insert(topic).ptr())
    }

    /// Queues `payload`'s key and value with `headers`. Unless it fails here, [`Producer::poll`] reports `token`.
    ///
    /// Without a `partition`, the key picks one.
    pub fn send<'a>(
        &mut self,
        (topic, partition): (&Arc<str>, Option<i32>),
        payload: &Payload,
        headers: impl Iterator<Item = Header<'a>>,
        token: usize,
    ) -> Result<(), Error> {
        let topic = self.topic(topic, None)?;
        let start = |bytes: Option<&[u8]>| bytes.map_or(ptr::null(), |bytes| bytes.as_ptr().cast::<c_void>());
        let length = |bytes: Option<&[u8]>| bytes.map_or(0, <[u8]>::len);
        let memory = |bytes| Value {
            mem: sys::rd_kafka_vu_s__bindgen_ty_1__bindgen_ty_1 { ptr: start(bytes).cast_mut(), size: length(bytes) },
        };
        // SAFETY: librdkafka copies the headers' bytes, the key and (by the flag) the value before it returns. It
        // takes the header list only on success. The token is never dereferenced.
        unsafe {
            let mut list: *mut sys::rd_kafka_headers_t = ptr::null_mut();
            for Header { name, value } in headers {
                if list.is_null() {
                    list = sys::rd_kafka_headers_new(16);
                }
                sys::rd_kafka_header_add(
                    list,
                    name.as_ptr().cast(),
                    name.len() as isize,
                    start(value),
                    length(value) as isize,
                );
            }
            let fields = [
                (Field::RD_KAFKA_VTYPE_RKT, Value { rkt: topic }),
                (Field::RD_KAFKA_VTYPE_PARTITION, Value { i32_: partition.unwrap_or(-1) }),
                (Field::RD_KAFKA_VTYPE_KEY, memory(payload.key())),
                (Field::RD_KAFKA_VTYPE_VALUE, memory(payload.value())),
                (Field::RD_KAFKA_VTYPE_MSGFLAGS, Value { i: sys::RD_KAFKA_MSG_F_COPY }),
                (Field::RD_KAFKA_VTYPE_OPAQUE, Value { ptr: ptr::without_provenance_mut(token) }),
                (Field::RD_KAFKA_VTYPE_HEADERS, Value { headers: list }),
            ]
            .map(|(vtype, u)| sys::rd_kafka_vu_t { vtype, u });
            let count = fields.len() - usize::from(list.is_null());
            take_error(sys::rd_kafka_produceva(self.client.native_ptr(), fields.as_ptr(), count))
                .inspect_err(|_| list.as_mut().into_iter().for_each(|list| sys::rd_kafka_headers_destroy(list)))?;
        }
        self.unconfirmed += 1;
        Ok(())
    }

    /// Reports every write that has ended, without waiting.
    pub fn poll(&mut self, mut deliver: impl FnMut(usize, Result<(), Error>)) {
        while let Some(event) = self.events.poll(Duration::ZERO) {
            if event.kind() != sys::RD_KAFKA_EVENT_DR {
                // Whoever meets a fatal error reports it.
                if event.code() != Code::RD_KAFKA_RESP_ERR__FATAL {
                    event.log();
                }
                continue;
            }
            // SAFETY: the event is a live delivery report, and owns the messages that it gives.
            while let Some(message) = unsafe { sys::rd_kafka_event_message_next(event.ptr()).as_ref() } {
                self.unconfirmed -= 1;
                deliver(message._private.addr(), check(message.err));
            }
        }
    }
}
