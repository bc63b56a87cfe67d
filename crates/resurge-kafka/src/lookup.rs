//! Blocking questions about topics and offsets, asked over the consumer's connections.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::types::RDKafkaRespErr as Code;
use rdkafka_sys as sys;
use resurge_core::engine::{Commit, PartitionId};
use resurge_core::topics::TopicFacts;

use crate::consumer::Shared;
use crate::native::{self, PartitionList, check, millis, read_error, slice};
use crate::{Error, ErrorKind};

pub(crate) const TIMEOUT: Duration = Duration::from_secs(10);

/// A place in a partition.
#[derive(Clone, Copy, Debug)]
pub enum Moment {
    /// Its first offset.
    Start,
    /// Its end, short of any open transaction.
    End,
    /// Its first record with this timestamp or a later one.
    Since(i64),
}

/// Asks the brokers about topics and offsets. Every method blocks, for a limited time.
#[derive(Clone)]
pub struct Lookup(pub(crate) Arc<Shared>);

impl Lookup {
    /// Waits until a broker answers about `topic`, and otherwise gives the most telling error. Call it before joining.
    pub fn connect(&self, topic: &str, limit: Duration) -> Result<(), Error> {
        let start = Instant::now();
        let mut cause = Error::new(Code::RD_KAFKA_RESP_ERR__TIMED_OUT, Some("no broker answered".to_owned()));
        while start.elapsed() < limit {
            if self.0.client.fetch_metadata(Some(topic), Duration::from_millis(500)).is_ok() {
                return Ok(());
            }
            while let Some(event) = self.0.events.poll(Duration::from_millis(10)) {
                if event.kind() != sys::RD_KAFKA_EVENT_ERROR {
                    event.log();
                } else if event.code() != Code::RD_KAFKA_RESP_ERR__ALL_BROKERS_DOWN {
                    cause = event.error();
                    if matches!(cause.kind, ErrorKind::Authentication | ErrorKind::Tls) {
                        return Err(cause);
                    }
                }
            }
        }
        Err(cause)
    }

    /// The names of all the topics that we may see.
    pub fn topics(&self) -> Result<Vec<String>, Error> {
        Ok(self.0.client.fetch_metadata(None, TIMEOUT)?.topics().iter().map(|topic| topic.name().to_owned()).collect())
    }

    /// A topic's id, partitions and replicas. Asking never creates it.
    pub fn describe(&self, topic: &str) -> Result<TopicFacts, Error> {
        self.with_description(topic, false, read_description)
    }

    /// What we may do with a topic, under the names that Kafka's tools use; `None` if the brokers don't say.
    pub fn permissions(&self, topic: &str) -> Result<Option<Vec<&'static str>>, Error> {
        self.with_description(topic, true, read_permissions)
    }

    fn with_description<T>(
        &self,
        topic: &str,
        has_permissions: bool,
        read: unsafe fn(*const sys::rd_kafka_TopicDescription_t) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let name = CString::new(topic).expect("a topic name has no NUL");
        // SAFETY: the client, the options, the queue and the name are live. The request copies the collection.
        let event = native::ask(&self.0.client, TIMEOUT, |options, queue| unsafe {
            sys::rd_kafka_AdminOptions_set_include_authorized_operations(options, has_permissions.into());
            let collection = sys::rd_kafka_TopicCollection_of_topic_names(&mut name.as_ptr(), 1);
            sys::rd_kafka_DescribeTopics(self.0.client.native_ptr(), collection, options, queue);
            sys::rd_kafka_TopicCollection_destroy(collection);
        })?;
        let mut count = 0;
        // SAFETY: the event is the answer to DescribeTopics, and owns the descriptions.
        unsafe {
            let result = sys::rd_kafka_event_DescribeTopics_result(event.ptr());
            let descriptions = sys::rd_kafka_DescribeTopics_result_topics(result, &mut count);
            read(*slice(descriptions, count).and_then(<[_]>::first).expect("one topic was asked for"))
        }
    }

    /// The offset of this moment in each partition of any topic; `None` where there is no such record.
    pub fn offsets(&self, topic: &str, partitions: usize, moment: Moment) -> Result<Vec<Option<i64>>, Error> {
        let start = Instant::now();
        loop {
            match self.ask_offsets(topic, partitions, moment) {
                // A partition that was just created, or whose leader moves, has no answer for a moment.
                Err(error) if error.kind != ErrorKind::Denied && start.elapsed() < TIMEOUT => {
                    std::thread::sleep(Duration::from_millis(50));
                }
                answer => return answer,
            }
        }
    }

    fn ask_offsets(&self, topic: &str, partitions: usize, moment: Moment) -> Result<Vec<Option<i64>>, Error> {
        let (mut list, name) = (PartitionList::new(), CString::new(topic).expect("a topic name has no NUL"));
        let time = match moment {
            Moment::Start => sys::RD_KAFKA_OFFSET_BEGINNING.into(),
            Moment::End => sys::RD_KAFKA_OFFSET_END.into(),
            Moment::Since(timestamp) => timestamp.max(0),
        };
        (0..partitions as i32).for_each(|partition| list.push(&name, partition, time, &[]));
        // SAFETY: the client and the list are live.
        check(unsafe { sys::rd_kafka_offsets_for_times(self.0.client.native_ptr(), list.ptr(), millis(TIMEOUT)) })?;
        list.iter().map(|listed| check(listed.code).map(|()| Some(listed.offset).filter(|&it| it >= 0))).collect()
    }

    /// The partitions that this member has.
    pub fn assigned(&self) -> Vec<PartitionId> {
        PartitionList::assignment(&self.0.client).iter().filter_map(|it| self.0.id(it.topic, it.partition)).collect()
    }

    /// The group's commits for those of these partitions that have one. It waits for open transactions.
    pub fn commits(&self, ids: &[PartitionId]) -> Result<BTreeMap<PartitionId, Commit>, Error> {
        let list = self.0.list(ids.iter().map(|&id| (id, Some(sys::RD_KAFKA_OFFSET_INVALID.into()))));
        if !ids.is_empty() {
            // SAFETY: the client and the list are live.
            check(unsafe { sys::rd_kafka_committed(self.0.client.native_ptr(), list.ptr(), millis(TIMEOUT)) })?;
        }
        self.read(&list)
    }

    /// The end offsets of these partitions, short of any open transaction.
    pub fn ends(&self, ids: &[PartitionId]) -> Result<BTreeMap<PartitionId, i64>, Error> {
        let list = self.0.list(ids.iter().map(|&id| (id, Some(sys::RD_KAFKA_OFFSET_END.into()))));
        if !ids.is_empty() {
            // SAFETY: the client and the list are live.
            check(unsafe { sys::rd_kafka_offsets_for_times(self.0.client.native_ptr(), list.ptr(), millis(TIMEOUT)) })?;
        }
        Ok(self.read(&list)?.into_iter().map(|(id, end)| (id, end.offset)).collect())
    }

    fn read(&self, list: &PartitionList) -> Result<BTreeMap<PartitionId, Commit>, Error> {
        list.iter().try_for_each(|listed| check(listed.code))?;
        let found = list.iter().filter(|listed| listed.offset >= 0).filter_map(|listed| {
            let commit = Commit { offset: listed.offset, metadata: listed.metadata.to_vec() };
            Some((self.0.id(listed.topic, listed.partition)?, commit))
        });
        Ok(found.collect())
    }
}

/// # Safety
/// `topic` is a live description.
unsafe fn read_description(topic: *const sys::rd_kafka_TopicDescription_t) -> Result<TopicFacts, Error> {
    let mut facts = TopicFacts::default();
    // SAFETY: the caller's promise; the description owns all that these calls return.
    unsafe {
        read_error(sys::rd_kafka_TopicDescription_error(topic))?;
        let id = sys::rd_kafka_TopicDescription_topic_id(topic);
        let halves = [sys::rd_kafka_Uuid_most_significant_bits(id), sys::rd_kafka_Uuid_least_significant_bits(id)];
        facts.id = u128::from(halves[0] as u64) << 64 | u128::from(halves[1] as u64);
        let partitions = sys::rd_kafka_TopicDescription_partitions(topic, &mut facts.partitions);
        if let Some(&first) = slice(partitions, facts.partitions).and_then(<[_]>::first) {
            sys::rd_kafka_TopicPartitionInfo_replicas(first, &mut facts.replicas);
        }
    }
    Ok(facts)
}

/// # Safety
/// `topic` is a live description.
unsafe fn read_permissions(topic: *const sys::rd_kafka_TopicDescription_t) -> Result<Option<Vec<&'static str>>, Error> {
    const NAMES: [&str; 8] =
        ["Read", "Write", "Create", "Delete", "Alter", "Describe", "ClusterAction", "DescribeConfigs"];
    let first = sys::rd_kafka_AclOperation_t::RD_KAFKA_ACL_OPERATION_READ as u32;
    let mut count = 0;
    // SAFETY: the caller's promise; the description owns the list. It is read as numbers, since a broker may know more.
    let operations = unsafe {
        read_error(sys::rd_kafka_TopicDescription_error(topic))?;
        slice(sys::rd_kafka_TopicDescription_authorized_operations(topic, &mut count).cast::<u32>(), count)
    };
    Ok(operations
        .map(|all| all.iter().filter_map(|code| NAMES.get(code.checked_sub(first)? as usize).copied()).collect()))
}
