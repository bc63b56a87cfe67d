//! The records of a chaos run, and the handler that they go to.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseRecord, DefaultProducerContext, Producer as _, ThreadedProducer};

use crate::support::*;

const RECORDS_PER_SECOND: u32 = 400;
const KEYS: u32 = 300;

/// Each record's value says how the handler treats it, so that a replay meets the same.
const TREATMENTS: [(&str, u32); 7] =
    [("ok", 935), ("waits", 5), ("blip", 20), ("twice", 20), ("never", 5), ("invalid", 10), ("slow", 5)];

pub const OUTLASTS: &[u8] = b"outlasts the poll interval";

pub struct Handler {
    pub server: Server,
    is_down: Arc<AtomicBool>,
}

impl Handler {
    /// With `out`, each success emits its record's key and position there.
    pub fn start(out: Option<String>) -> Self {
        let is_down = Arc::new(AtomicBool::new(false));
        let down = is_down.clone();
        let server = Server::start(move |call| {
            let reply = match &call.body[..] {
                _ if down.load(Ordering::Relaxed) => reply(503),
                b"blip" => ok_if(call.attempt > 1, 408),
                b"twice" => ok_if(call.attempt > 2, 500),
                b"waits" => ok_if(call.attempt > 1, 500).header("retry-after", 2),
                b"never" => reply(500),
                b"invalid" => reply(422),
                _ => reply(200),
            };
            let reply = reply.after(match &call.body[..] {
                _ if down.load(Ordering::Relaxed) => call.offset as u64 % 20,
                OUTLASTS => super::POLL_INTERVAL_MS + 1000,
                b"slow" => 800,
                _ => call.offset as u64 % 20,
            });
            let position = format!("{}@{}", call.partition, call.offset);
            match &out {
                Some(out) if reply.status == 200 => {
                    reply.emitting(&[[out, call.header("resurge-key").unwrap(), &position]])
                }
                _ => reply,
            }
        });
        Self { server, is_down }
    }

    pub fn set_down(&self, is_down: bool) {
        self.is_down.store(is_down, Ordering::Relaxed);
    }
}

/// Produces at a steady rate until it is stopped or dropped.
pub struct Producer {
    stop: std::sync::mpsc::Sender<()>,
    thread: JoinHandle<()>,
}

impl Producer {
    pub fn start(topic: &Topic, seed: u64) -> Self {
        let producer: ThreadedProducer<DefaultProducerContext> =
            topic.client().set("enable.idempotence", "true").set("reconnect.backoff.max.ms", "500").create().unwrap();
        let (name, mut rng, (stop, stopped)) =
            (topic.name.clone(), fastrand::Rng::with_seed(seed), std::sync::mpsc::channel());
        let treatments: Vec<_> =
            TREATMENTS.iter().flat_map(|&(name, weight)| std::iter::repeat_n(name, weight as usize)).collect();
        let thread = std::thread::spawn(move || {
            while stopped.recv_timeout(millis(50)) == Err(std::sync::mpsc::RecvTimeoutError::Timeout) {
                for _ in 0..RECORDS_PER_SECOND / 20 {
                    let (key, bytes) = (format!("k{}", rng.u32(..KEYS)), rng.u32(..).to_be_bytes());
                    let headers = [Some(&bytes[..]), None].into_iter().map(|value| Header { key: "twin", value });
                    let record = BaseRecord::to(&name).key(&key).payload(treatments[rng.usize(..treatments.len())]);
                    producer.send(record.headers(headers.fold(OwnedHeaders::new(), OwnedHeaders::insert))).unwrap();
                }
            }
            producer.flush(PATIENCE).unwrap();
        });
        Self { stop, thread }
    }

    pub fn stop(self) {
        drop(self.stop);
        self.thread.join().unwrap();
    }
}
