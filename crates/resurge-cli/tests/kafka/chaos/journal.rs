//! Reads the retry topic as it is written, since members trim it.

use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::message::OwnedMessage;
use rdkafka::{Message, Offset, TopicPartitionList};

use super::PARTITIONS;
use crate::support::*;

pub struct Recorder {
    /// By partition. The thread ends once it holds the only reference.
    entries: Arc<Mutex<Vec<Vec<OwnedMessage>>>>,
    thread: JoinHandle<()>,
}

impl Recorder {
    pub fn start(topic: &Topic) -> Self {
        let mut client = topic.client();
        client.set("group.id", "recorder").set("enable.auto.commit", "false").set("auto.offset.reset", "earliest");
        // It must find a new leader before the members do.
        for backoff in ["fetch.error.backoff.ms", "retry.backoff.ms", "retry.backoff.max.ms", "reconnect.backoff.ms"] {
            client.set(backoff, "10");
        }
        client.set("reconnect.backoff.max.ms", "50").set("topic.metadata.refresh.interval.ms", "200");
        client.set("fetch.wait.max.ms", "50").set("fetch.queue.backoff.ms", "10");
        let (consumer, mut list): (BaseConsumer, _) = (client.create().unwrap(), TopicPartitionList::new());
        list.add_partition_range(&topic.retry, 0, PARTITIONS - 1);
        list.set_all_offsets(Offset::Offset(0)).unwrap();
        consumer.assign(&list).unwrap();
        let entries = Arc::new(Mutex::new(vec![Vec::new(); PARTITIONS as usize]));
        let read = entries.clone();
        let thread = std::thread::spawn(move || {
            while Arc::strong_count(&read) > 1 {
                if let Some(Ok(message)) = consumer.poll(millis(50)) {
                    read.lock().unwrap()[message.partition() as usize].push(message.detach());
                }
            }
        });
        Self { entries, thread }
    }

    /// Each partition's entries, unless some were trimmed before they could be read.
    pub fn stop(self, topic: &Topic) -> Option<Vec<Vec<OwnedMessage>>> {
        let end = |entries: &Vec<OwnedMessage>| entries.last().map_or(0, |last| last.offset() + 1);
        eventually("the last entries have been read", || {
            topic.ends(&topic.retry).into_iter().eq(self.entries.lock().unwrap().iter().map(end))
        });
        let entries = std::mem::take(&mut *self.entries.lock().unwrap());
        drop(self.entries);
        self.thread.join().unwrap();
        entries.iter().all(|entries| entries.len() as i64 == end(entries)).then_some(entries)
    }
}
