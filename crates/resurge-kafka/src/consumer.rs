//! The group member: rebalances, commits and fetch positions.
//!
//! A thread of its own polls the group's queue, so no handler can make it miss `max.poll.interval.ms`. A rebalance
//! is an event that the driver answers when it is ready. Records bypass that thread, through [`Fetcher`].

use std::ffi::{CStr, CString};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::Duration;
use std::{ptr, thread};

use rdkafka::ClientConfig;
use rdkafka::types::{RDKafkaRespErr as Code, RDKafkaType};
use rdkafka_sys as sys;
use resurge_core::engine::{Commit, CommitError, CommitErrorKind, PartitionId};

use crate::native::{self, Client, Event, Membership, NO_ERROR, PartitionList, Queue, Wake, check, take_error};
use crate::{Error, ErrorKind, Fetcher, Lookup};

const BEGINNING: i64 = sys::RD_KAFKA_OFFSET_BEGINNING as i64;

pub(crate) struct Shared {
    /// All partitions feed this one queue, because librdkafka's limits apply per queue.
    pub records: Queue,
    pub events: Queue,
    /// Declared after its queues, so that it is dropped after them.
    pub client: Client,
    pub topics: Vec<CString>,
    is_closing: AtomicBool,
    /// The member id that the oldest of our partitions was assigned to.
    assignee: Mutex<Option<String>>,
}

impl Shared {
    /// `wake` is called when records arrive.
    pub fn new(client: Client, events: Queue, topics: &[impl AsRef<str>], wake: Wake) -> Arc<Self> {
        let topics = topics.iter().map(|name| CString::new(name.as_ref()).expect("a topic name has no NUL")).collect();
        let records = Queue::new(&client).waking(wake);
        Arc::new(Self {
            records,
            events,
            client,
            topics,
            is_closing: AtomicBool::new(false),
            assignee: Mutex::default(),
        })
    }

    pub fn reads(&self, id: PartitionId) -> bool {
        !self.topics[id.topic].is_empty()
    }

    pub fn id(&self, topic: &CStr, partition: i32) -> Option<PartitionId> {
        Some(PartitionId { topic: self.topics.iter().position(|name| **name == *topic)?, partition })
    }

    pub fn list(&self, partitions: impl IntoIterator<Item = (PartitionId, Option<i64>)>) -> PartitionList {
        let mut list = PartitionList::new();
        for (id, offset) in partitions {
            list.push(&self.topics[id.topic], id.partition, offset.unwrap_or(BEGINNING), &[]);
        }
        list
    }

    pub fn offsets(&self, commits: &[(PartitionId, Commit)]) -> PartitionList {
        let mut list = PartitionList::new();
        for (id, commit) in commits {
            list.push(&self.topics[id.topic], id.partition, commit.offset, &commit.metadata);
        }
        list
    }

    /// What a transaction shows the group, unless that could let it commit for partitions that are another's.
    ///
    /// The group lets a non-member commit, and librdkafka can join again under a new id without reporting a loss.
    pub fn membership(&self) -> Option<Membership> {
        let membership = Membership::of(&self.client)?;
        let assignee = self.assignee.lock().unwrap_or_else(PoisonError::into_inner).clone();
        (assignee.is_some() && membership.member_id() == assignee && !self.assignment_is_lost()).then_some(membership)
    }

    /// Partitions are about to be assigned.
    fn note_assignee(&self) {
        if PartitionList::assignment(&self.client).iter().next().is_none() {
            let member_id = Membership::of(&self.client).and_then(|membership| membership.member_id());
            *self.assignee.lock().unwrap_or_else(PoisonError::into_inner) = member_id;
        }
    }

    fn assignment_is_lost(&self) -> bool {
        // SAFETY: the client is live.
        unsafe { sys::rd_kafka_assignment_lost(self.client.native_ptr()) != 0 }
    }
}

/// What the group tells its member.
pub enum GroupEvent {
    /// Partitions move.
    Rebalance(Rebalance),
    /// The commit has ended, and failed for these partitions.
    Committed(Vec<(PartitionId, CommitError)>),
    /// The group refuses the member, which goes on trying.
    Refused(Error),
    /// The member can't go on.
    Fatal(Error),
}

/// Which way partitions move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RebalanceKind {
    /// They are given to us.
    Assigned,
    /// They are wanted back.
    Revoked,
    /// They may already be another's.
    Lost,
}

/// A step of a rebalance. The group waits until it is dropped, which answers it.
pub struct Rebalance {
    /// Which way the partitions move.
    pub kind: RebalanceKind,
    /// The partitions.
    pub partitions: Vec<PartitionId>,
    list: PartitionList,
    is_answered: bool,
    shared: Arc<Shared>,
}

impl Rebalance {
    /// Accepts an assignment, to fetch each partition from its offset, or from its first record for `None`.
    pub fn accept(mut self, starts: &[(PartitionId, Option<i64>)]) -> Result<(), Error> {
        self.list = self.shared.list(starts.iter().copied());
        self.answer()
    }

    /// Lets go of partitions that were revoked or lost.
    pub fn release(mut self) -> Result<(), Error> {
        self.answer()
    }

    fn answer(&mut self) -> Result<(), Error> {
        self.is_answered = true;
        let (client, list) = (self.shared.client.native_ptr(), self.list.ptr());
        // SAFETY: the client and the list are live, and librdkafka copies the list. The queue handles are ours.
        unsafe {
            let is_eager = native::string(sys::rd_kafka_rebalance_protocol(client)).is_some_and(|name| name == "EAGER");
            if self.kind != RebalanceKind::Assigned {
                return match is_eager {
                    true => check(sys::rd_kafka_assign(client, ptr::null())),
                    false => take_error(sys::rd_kafka_incremental_unassign(client, list)),
                };
            }
            // Releasing a partition undoes its forwarding, but not its pause.
            for listed in self.list.iter() {
                let queue =
                    Queue::from_raw(sys::rd_kafka_queue_get_partition(client, listed.topic.as_ptr(), listed.partition));
                let queue = queue.ok_or_else(|| Error::new(Code::RD_KAFKA_RESP_ERR__UNKNOWN_PARTITION, None))?;
                sys::rd_kafka_queue_forward(queue.ptr(), self.shared.records.ptr());
            }
            sys::rd_kafka_resume_partitions(client, list);
            match is_eager {
                true => check(sys::rd_kafka_assign(client, list)),
                false => take_error(sys::rd_kafka_incremental_assign(client, list)),
            }
        }
    }
}

impl Drop for Rebalance {
    fn drop(&mut self) {
        if !self.is_answered {
            // Only a member that is closing leaves one unanswered, and it has no use for the error.
            self.answer().ok();
        }
    }
}

/// A member of a consumer group. Dropping it leaves the group in the background.
pub struct Consumer {
    shared: Arc<Shared>,
    /// Such a member keeps its place in the group when it closes.
    is_static: bool,
    closed: Option<mpsc::Receiver<()>>,
}

impl Consumer {
    /// A client for `topics` that hasn't joined yet. An empty name only keeps a place among them.
    ///
    /// `wake` is called when records arrive.
    pub fn new(config: &ClientConfig, topics: &[impl AsRef<str>], wake: Wake) -> Result<Self, Error> {
        let events = sys::RD_KAFKA_EVENT_REBALANCE | sys::RD_KAFKA_EVENT_OFFSET_COMMIT;
        let client = native::client(config, RDKafkaType::RD_KAFKA_CONSUMER, events)?;
        // SAFETY: the client is a live consumer, and the queue handle is ours.
        let events = unsafe {
            check(sys::rd_kafka_poll_set_consumer(client.native_ptr()))?;
            Queue::from_raw(sys::rd_kafka_queue_get_consumer(client.native_ptr())).expect("it has a group")
        };
        let is_static = config.get("group.instance.id").is_some_and(|id| !id.is_empty());
        Ok(Self { shared: Shared::new(client, events, topics, wake), is_static, closed: None })
    }

    /// Reads the fetched records.
    pub fn fetcher(&self) -> Fetcher {
        Fetcher::new(self.shared.clone())
    }

    /// Asks the brokers about topics and offsets.
    pub fn lookup(&self) -> Lookup {
        Lookup(self.shared.clone())
    }

    /// Joins the group. `deliver` is called on the group's thread, and must not block.
    pub fn join(&mut self, deliver: impl Fn(GroupEvent) + Send + 'static) -> Result<(), Error> {
        let (shared, (closing, closed)) = (self.shared.clone(), mpsc::channel::<()>());
        let is_static = self.is_static;
        let serve = move || {
            serve_group(&shared, &deliver);
            leave_group(&shared, is_static);
            drop((shared, closing));
        };
        let spawned = thread::Builder::new().name("resurge-group".to_owned()).spawn(serve);
        spawned.map_err(|error| Error { kind: ErrorKind::Other, text: error.to_string() })?;
        self.closed = Some(closed);
        self.subscribe()
    }

    fn subscribe(&self) -> Result<(), Error> {
        let topics = (0..self.shared.topics.len()).filter(|&topic| !self.shared.topics[topic].is_empty());
        let list = self.shared.list(topics.map(|topic| (PartitionId { topic, partition: -1 }, None)));
        if list.iter().next().is_none() {
            return Ok(());
        }
        // SAFETY: the client and the list are live.
        check(unsafe { sys::rd_kafka_subscribe(self.shared.client.native_ptr(), list.ptr()) })
    }

    /// Gives every partition back and joins again.
    pub fn rejoin(&self) -> Result<(), Error> {
        // SAFETY: the client is live.
        check(unsafe { sys::rd_kafka_unsubscribe(self.shared.client.native_ptr()) })?;
        self.subscribe()
    }

    /// Stops fetching a partition, and drops what was prefetched of it.
    pub fn pause(&self, id: PartitionId) {
        let list = self.shared.list([(id, None)]);
        // SAFETY: the client and the list are live.
        unsafe { sys::rd_kafka_pause_partitions(self.shared.client.native_ptr(), list.ptr()) };
    }

    /// Fetches these partitions from these offsets, whether or not they were paused.
    pub fn resume(&self, positions: impl IntoIterator<Item = (PartitionId, Option<i64>)>) -> Result<(), Error> {
        let (client, list) = (self.shared.client.native_ptr(), self.shared.list(positions));
        if list.iter().next().is_none() {
            return Ok(());
        }
        // SAFETY: the client and the list are live, and the error is ours.
        unsafe {
            sys::rd_kafka_resume_partitions(client, list.ptr());
            // The seek also wakes a fetcher that had nothing to fetch, which would sleep for up to a second.
            take_error(sys::rd_kafka_seek_partitions(client, list.ptr(), 0))
        }
    }

    /// Starts a commit, whose result comes as [`GroupEvent::Committed`] unless it fails here.
    pub fn commit(&self, commits: &[(PartitionId, Commit)]) -> Result<(), CommitError> {
        // librdkafka would send it as a non-member's commit, which an empty group accepts.
        if self.shared.assignment_is_lost() {
            return Err(commit_error(Code::RD_KAFKA_RESP_ERR__ASSIGNMENT_LOST));
        }
        let list = self.shared.offsets(commits);
        let (client, events) = (self.shared.client.native_ptr(), self.shared.events.ptr());
        // SAFETY: the client, the list and the queue are live, and librdkafka copies the list.
        match unsafe { sys::rd_kafka_commit_queue(client, list.ptr(), events, None, ptr::null_mut()) } {
            NO_ERROR => Ok(()),
            code => Err(commit_error(code)),
        }
    }

    /// Leaves the group. The channel is closed once it has, for which every [`Rebalance`] must have been dropped.
    pub fn close(mut self) -> Option<mpsc::Receiver<()>> {
        self.closed.take()
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.shared.is_closing.store(true, Ordering::Release);
        // SAFETY: the queue is live.
        unsafe { sys::rd_kafka_queue_yield(self.shared.events.ptr()) };
    }
}

fn serve_group(shared: &Arc<Shared>, deliver: &impl Fn(GroupEvent)) {
    while !shared.is_closing.load(Ordering::Acquire) {
        if let Some(event) = shared.events.poll(Duration::from_millis(500)).and_then(|event| translate(shared, &event))
        {
            deliver(event);
        }
    }
}

fn leave_group(shared: &Arc<Shared>, is_static: bool) {
    let client = shared.client.native_ptr();
    // On closing, librdkafka leaves only once it has revoked something, so a standby would stay until its session ended.
    if !is_static && PartitionList::assignment(&shared.client).iter().next().is_none() {
        // SAFETY: the client is live.
        unsafe { sys::rd_kafka_unsubscribe(client) };
    }
    // SAFETY: the client and the queue are live, and the error is ours.
    let is_closing = unsafe { take_error(sys::rd_kafka_consumer_close_queue(client, shared.events.ptr())) }.is_ok();
    // SAFETY: the client is live.
    while is_closing && unsafe { sys::rd_kafka_consumer_closed(client) } == 0 {
        drop(shared.events.poll(Duration::from_millis(5)).and_then(|event| translate(shared, &event)));
    }
}

fn translate(shared: &Arc<Shared>, event: &Event) -> Option<GroupEvent> {
    match event.kind() {
        sys::RD_KAFKA_EVENT_REBALANCE => {
            let kind = match event.code() {
                Code::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS => RebalanceKind::Assigned,
                _ if shared.assignment_is_lost() => RebalanceKind::Lost,
                _ => RebalanceKind::Revoked,
            };
            if kind == RebalanceKind::Assigned {
                shared.note_assignee();
            }
            let list = event.partitions();
            let partitions = list.iter().filter_map(|listed| shared.id(listed.topic, listed.partition)).collect();
            Some(GroupEvent::Rebalance(Rebalance {
                kind,
                partitions,
                list,
                is_answered: false,
                shared: shared.clone(),
            }))
        }
        sys::RD_KAFKA_EVENT_OFFSET_COMMIT => {
            let list = event.partitions();
            let failed = list.iter().filter_map(|listed| {
                let code = [listed.code, event.code()].into_iter().find(|&code| code != NO_ERROR)?;
                Some((shared.id(listed.topic, listed.partition)?, commit_error(code)))
            });
            Some(GroupEvent::Committed(failed.collect()))
        }
        // Going on would commit past this record.
        sys::RD_KAFKA_EVENT_FETCH => {
            let text = "librdkafka delivered a record outside the fetch queue".to_owned();
            Some(GroupEvent::Fatal(Error { kind: ErrorKind::Other, text }))
        }
        sys::RD_KAFKA_EVENT_ERROR if event.code() == Code::RD_KAFKA_RESP_ERR__FATAL => {
            let (code, text) = shared.client.fatal_error()?;
            Some(GroupEvent::Fatal(Error::of_code(code, text)))
        }
        _ => {
            event.log();
            let refusals = [
                Code::RD_KAFKA_RESP_ERR_GROUP_AUTHORIZATION_FAILED,
                Code::RD_KAFKA_RESP_ERR_INCONSISTENT_GROUP_PROTOCOL,
            ];
            refusals.contains(&event.code()).then(|| GroupEvent::Refused(event.error()))
        }
    }
}

pub(crate) fn commit_error(code: Code) -> CommitError {
    let kind = match code {
        Code::RD_KAFKA_RESP_ERR__ASSIGNMENT_LOST
        | Code::RD_KAFKA_RESP_ERR_UNKNOWN_MEMBER_ID
        | Code::RD_KAFKA_RESP_ERR_FENCED_INSTANCE_ID
        | Code::RD_KAFKA_RESP_ERR_FENCED_MEMBER_EPOCH => CommitErrorKind::Fenced,
        Code::RD_KAFKA_RESP_ERR_REBALANCE_IN_PROGRESS
        | Code::RD_KAFKA_RESP_ERR_ILLEGAL_GENERATION
        | Code::RD_KAFKA_RESP_ERR_STALE_MEMBER_EPOCH => CommitErrorKind::Rebalancing,
        Code::RD_KAFKA_RESP_ERR_OFFSET_METADATA_TOO_LARGE => CommitErrorKind::TooLarge,
        _ => CommitErrorKind::Other,
    };
    CommitError { kind, text: Error::new(code, None).text }
}
