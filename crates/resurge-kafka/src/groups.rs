//! Blocking questions about groups, and changes to their settings.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::ptr;

use rdkafka::types::RDKafkaRespErr as Code;
use rdkafka_sys::{self as sys, rd_kafka_ResourceType_t as Kind};
use resurge_core::engine::Commit;

use crate::lookup::TIMEOUT;
use crate::native::{self, NO_ERROR, PartitionList, read_error, slice, string, take_error};
use crate::{Error, Lookup};

/// If librdkafka times out a request for a group's coordinator and then finds it, it uses freed memory. So such a
/// request gets the longest limit there is, an hour, and only our wait for it ends.
const COORDINATOR_MILLIS: i32 = 3_600_000;

fn c_string(text: &str) -> Result<CString, Error> {
    CString::new(text).map_err(|_| Error::new(Code::RD_KAFKA_RESP_ERR__INVALID_ARG, None))
}

/// A group or a topic, as the subject of a request about settings.
struct Resource(*mut sys::rd_kafka_ConfigResource_t);

impl Resource {
    fn new(kind: Kind, name: &str) -> Result<Self, Error> {
        let name = c_string(name)?;
        // SAFETY: the name is live, and is copied.
        Ok(Self(unsafe { sys::rd_kafka_ConfigResource_new(kind, name.as_ptr()) }))
    }
}

impl Drop for Resource {
    fn drop(&mut self) {
        // SAFETY: we own it.
        unsafe { sys::rd_kafka_ConfigResource_destroy(self.0) }
    }
}

/// The settings in an answer about one resource.
///
/// # Safety
/// `resources` points to `count` live resources.
unsafe fn read_config(
    resources: *mut *const sys::rd_kafka_ConfigResource_t,
    mut count: usize,
) -> Result<BTreeMap<String, String>, Error> {
    // SAFETY: the caller's promise; a resource owns all that these calls return.
    unsafe {
        let resource = *slice(resources, count).and_then(<[_]>::first).expect("one group was asked about");
        let code = sys::rd_kafka_ConfigResource_error(resource);
        if code != NO_ERROR {
            return Err(Error::new(code, string(sys::rd_kafka_ConfigResource_error_string(resource))));
        }
        let entries = slice(sys::rd_kafka_ConfigResource_configs(resource, &mut count), count).unwrap_or_default();
        let read =
            |&entry| string(sys::rd_kafka_ConfigEntry_name(entry)).zip(string(sys::rd_kafka_ConfigEntry_value(entry)));
        Ok(entries.iter().filter_map(read).collect())
    }
}

impl Lookup {
    /// A group's settings, with the brokers' defaults where it has none.
    pub fn group_config(&self, group: &str) -> Result<BTreeMap<String, String>, Error> {
        self.config(Resource::new(Kind::RD_KAFKA_RESOURCE_GROUP, group)?)
    }

    /// A topic's settings.
    pub fn topic_config(&self, topic: &str) -> Result<BTreeMap<String, String>, Error> {
        self.config(Resource::new(Kind::RD_KAFKA_RESOURCE_TOPIC, topic)?)
    }

    fn config(&self, mut resource: Resource) -> Result<BTreeMap<String, String>, Error> {
        let (client, mut count) = (&self.0.client, 0);
        // SAFETY: the client, the options, the queue and the resource are live. The event is the answer.
        unsafe {
            let event = native::ask(client, TIMEOUT, |options, queue| {
                sys::rd_kafka_DescribeConfigs(client.native_ptr(), &mut resource.0, 1, options, queue)
            })?;
            let result = sys::rd_kafka_event_DescribeConfigs_result(event.ptr());
            read_config(sys::rd_kafka_DescribeConfigs_result_resources(result, &mut count), count)
        }
    }

    /// Sets some of a group's settings, all or none.
    pub fn alter_group<'a>(
        &self,
        group: &str,
        config: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Result<(), Error> {
        let (mut resource, client, mut count) =
            (Resource::new(Kind::RD_KAFKA_RESOURCE_GROUP, group)?, &self.0.client, 0);
        let set = sys::rd_kafka_AlterConfigOpType_t::RD_KAFKA_ALTER_CONFIG_OP_TYPE_SET;
        // SAFETY: as above, and the resource copies each name and value.
        unsafe {
            for (name, value) in config {
                let (name, value) = (c_string(name)?, c_string(value)?);
                take_error(sys::rd_kafka_ConfigResource_add_incremental_config(
                    resource.0,
                    name.as_ptr(),
                    set,
                    value.as_ptr(),
                ))?;
            }
            let event = native::ask(client, TIMEOUT, |options, queue| {
                sys::rd_kafka_IncrementalAlterConfigs(client.native_ptr(), &mut resource.0, 1, options, queue)
            })?;
            let result = sys::rd_kafka_event_IncrementalAlterConfigs_result(event.ptr());
            read_config(sys::rd_kafka_IncrementalAlterConfigs_result_resources(result, &mut count), count).map(drop)
        }
    }

    /// Every commit of a consumer group, each with its topic and partition.
    pub fn all_commits(&self, group: &str) -> Result<Vec<(String, i32, Commit)>, Error> {
        let (name, client, mut count) = (c_string(group)?, &self.0.client, 0);
        // SAFETY: the client, the options, the queue and the name are live. The event is the answer, and owns its list.
        let list = unsafe {
            let event = native::ask(client, TIMEOUT / 2, |options, queue| {
                sys::rd_kafka_AdminOptions_set_request_timeout(options, COORDINATOR_MILLIS, ptr::null_mut(), 0);
                let mut request = sys::rd_kafka_ListConsumerGroupOffsets_new(name.as_ptr(), ptr::null());
                sys::rd_kafka_ListConsumerGroupOffsets(client.native_ptr(), &mut request, 1, options, queue);
                sys::rd_kafka_ListConsumerGroupOffsets_destroy(request);
            })?;
            let result = sys::rd_kafka_event_ListConsumerGroupOffsets_result(event.ptr());
            let groups = sys::rd_kafka_ListConsumerGroupOffsets_result_groups(result, &mut count);
            let group = *slice(groups, count).and_then(<[_]>::first).expect("one group was asked about");
            read_error(sys::rd_kafka_group_result_error(group))?;
            PartitionList::copy(sys::rd_kafka_group_result_partitions(group))
        };
        let commits = list.iter().filter(|listed| listed.offset >= 0).map(|listed| {
            let commit = Commit { offset: listed.offset, metadata: listed.metadata.to_vec() };
            (listed.topic.to_string_lossy().into_owned(), listed.partition, commit)
        });
        Ok(commits.collect())
    }

    /// The client id and the host of each member of a consumer group.
    pub fn members(&self, group: &str) -> Result<Vec<(String, String)>, Error> {
        let (name, client, mut count) = (c_string(group)?, &self.0.client, 0);
        // SAFETY: the client, the options, the queue and the name are live. The event is the answer, and owns the rest.
        unsafe {
            let event = native::ask(client, TIMEOUT / 2, |options, queue| {
                sys::rd_kafka_AdminOptions_set_request_timeout(options, COORDINATOR_MILLIS, ptr::null_mut(), 0);
                sys::rd_kafka_DescribeConsumerGroups(client.native_ptr(), &mut name.as_ptr(), 1, options, queue);
            })?;
            let result = sys::rd_kafka_event_DescribeConsumerGroups_result(event.ptr());
            let groups = sys::rd_kafka_DescribeConsumerGroups_result_groups(result, &mut count);
            let group = *slice(groups, count).and_then(<[_]>::first).expect("one group was asked about");
            read_error(sys::rd_kafka_ConsumerGroupDescription_error(group))?;
            let read = |index| {
                let member = sys::rd_kafka_ConsumerGroupDescription_member(group, index);
                string(sys::rd_kafka_MemberDescription_client_id(member))
                    .zip(string(sys::rd_kafka_MemberDescription_host(member)))
            };
            Ok((0..sys::rd_kafka_ConsumerGroupDescription_member_count(group)).filter_map(read).collect())
        }
    }

    /// The end offset of a partition of any topic.
    pub fn end(&self, topic: &str, partition: i32) -> Result<i64, Error> {
        Ok(self.0.client.fetch_watermarks(topic, partition, TIMEOUT)?.1)
    }
}
