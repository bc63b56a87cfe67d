//! Watching and stopping a consumer from outside.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::{mpsc, oneshot};

use crate::Status;
use crate::runtime::Event;

/// Watches and stops a consumer. Get one from [`crate::Consumer::handle`].
#[derive(Clone)]
pub struct Handle {
    pub(crate) events: mpsc::UnboundedSender<Event>,
    pub(crate) is_running: Arc<AtomicBool>,
}

impl Handle {
    /// Asks the consumer to stop in order. Its `run` returns once it has.
    pub fn stop(&self) {
        self.events.send(Event::Stop).ok();
    }

    /// What the consumer is doing; `None` until it has started, and after it has ended.
    pub async fn status(&self) -> Option<Status> {
        if !self.is_running.load(Ordering::Acquire) {
            return None;
        }
        let (sender, receiver) = oneshot::channel();
        self.events.send(Event::Status(sender)).ok()?;
        receiver.await.ok()
    }
}
