use std::sync::{Arc, Mutex};

use resurge::{Consumer, Error, Retry};

use super::*;

/// A consumer in this process.
pub struct Running(resurge::Handle, tokio::task::JoinHandle<Result<(), Error>>);

impl Running {
    pub fn start(consumer: Consumer) -> Self {
        Self(consumer.handle(), RUNTIME.spawn(consumer.run_until(std::future::pending())))
    }

    pub fn status(&self) -> resurge::Status {
        RUNTIME.block_on(self.0.status()).unwrap_or_default()
    }

    pub fn end(self) -> Result<(), Error> {
        eventually("it ends", || self.1.is_finished());
        RUNTIME.block_on(self.1).unwrap()
    }

    pub fn stop(self) {
        self.0.stop();
        self.end().unwrap();
    }
}

pub fn quick() -> Retry {
    Retry::default().attempts(4).initial(millis(10))
}

pub fn consumer(topic: &Topic) -> Consumer {
    Consumer::new(&topic.brokers, &topic.name).retry(quick())
}

/// A list that handlers and hooks add to.
pub struct Log<T>(Arc<Mutex<Vec<T>>>);

impl<T: Clone + Send + 'static> Log<T> {
    pub fn new() -> Self {
        Self(Arc::default())
    }

    pub fn adder(&self) -> impl Fn(T) + Clone + Send + Sync + use<T> {
        let list = self.0.clone();
        move |item| list.lock().unwrap().push(item)
    }

    pub fn all(&self) -> Vec<T> {
        self.0.lock().unwrap().clone()
    }
}
