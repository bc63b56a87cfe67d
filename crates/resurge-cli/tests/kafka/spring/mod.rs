//! Taking the place of a real Spring Kafka service, and giving it back.

mod formats;
mod migration;
mod tiers;

use std::time::{SystemTime, UNIX_EPOCH};

use rdkafka::Message;
use rdkafka::message::{Headers, OwnedMessage};
use tempfile::TempDir;

use crate::support::*;

const LAYOUT: &str = "ordering = 'none'\n[retry]\nlayout = 'spring'";

/// The exception of Spring's listener.
const BOOM: &str = "java.lang.IllegalArgumentException";

impl Topic {
    /// Runs a Spring service with these settings, until it is stopped or dropped.
    fn spring(&self, settings: &str) -> Member {
        let settings = format!("brokers={},topic={1},group={1},{settings}", self.brokers, self.name);
        let service =
            Member::spawn(testbed::spring::service("SpringService").unwrap().arg(settings), TempDir::new().unwrap());
        service.wait_for_log("started");
        service
    }

    /// Records whose keys are their numbers from `first`, in turn over the partitions.
    fn produce_values(&self, first: i32, values: &[&str]) {
        let partitions = self.partitions(&self.name);
        let records =
            (first..).zip(values).map(|(key, value)| (key % partitions, key.to_string(), value.as_bytes().to_vec()));
        self.produce_with(&[], records);
    }

    fn with_suffix(&self, suffix: &str) -> String {
        format!("{}{suffix}", self.name)
    }

    #[track_caller]
    fn wait_for_records(&self, suffix: &str, count: usize) -> Vec<OwnedMessage> {
        let (name, mut records) = (self.with_suffix(suffix), Vec::new());
        eventually(&format!("{suffix} has {count} records"), || {
            if self.ends(&name).iter().sum::<i64>() >= count as i64 {
                records = self.read(&name);
            }
            records.len() >= count
        });
        assert_eq!(records.len(), count, "{suffix}");
        records
    }
}

impl Member {
    /// The fields of a Spring service's lines of one kind.
    fn lines(&self, kind: &str) -> Vec<Vec<String>> {
        let log = self.log();
        let lines = log.lines().filter_map(|line| line.strip_prefix(kind)?.strip_prefix('\t'));
        lines.map(|line| line.split('\t').map(str::to_owned).collect()).collect()
    }

    fn stop_spring(&mut self) {
        self.signal("TERM");
        assert_eq!(self.exit_code(), 143);
    }
}

/// As Spring's listener: a value of `fail N` fails its first N attempts.
fn listener() -> Server {
    Server::start(|call| {
        let failures =
            str::from_utf8(&call.body).unwrap().strip_prefix("fail ").map_or(0, |count| count.parse().unwrap());
        if call.attempt > failures { reply(200) } else { reply(500).header("resurge-error", BOOM).body("boom") }
    })
}

fn headers(record: &OwnedMessage) -> Vec<(String, Vec<u8>)> {
    record.headers().unwrap().iter().map(|header| (header.key.to_owned(), header.value.unwrap().to_vec())).collect()
}

fn key(record: &OwnedMessage) -> String {
    String::from_utf8(record.key().unwrap().to_vec()).unwrap()
}

/// A hop's due time, in epoch milliseconds.
fn due(record: &OwnedMessage) -> u64 {
    let (_, bytes) = headers(record).into_iter().rfind(|(name, _)| name == "retry_topic-backoff-timestamp").unwrap();
    bytes.iter().fold(0, |number, byte| number << 8 | u64::from(*byte))
}

fn epoch_millis(at: Instant) -> u64 {
    // In this order, a delay between the two readings can't make a call look early.
    let elapsed = at.elapsed();
    (SystemTime::now() - elapsed).duration_since(UNIX_EPOCH).unwrap().as_millis() as u64
}

fn calls_of(server: &Server, key: &str) -> Vec<Call> {
    server.calls().into_iter().filter(|call| call.header("resurge-key") == Some(key)).collect()
}
