//! Waits that take what they say, as the Java peers' do. tokio's timer rounds up, which makes 10 ms about 11.2.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

/// It looks for waits that are over no more often than this, so that it wakes them in batches.
const TICK: Duration = Duration::from_micros(200);

/// A thread that ends waits of one length, and so in the order in which they began.
pub struct Timer {
    length: Duration,
    waits: Mutex<VecDeque<(Instant, Waker)>>,
}

impl Timer {
    pub fn leaked(length: Duration) -> &'static Self {
        let timer: &Self = Box::leak(Box::new(Self { length, waits: Mutex::default() }));
        if !length.is_zero() {
            std::thread::spawn(|| timer.run());
        }
        timer
    }

    pub async fn wait(&self) {
        let (mut end, length) = (None, self.length);
        // A call keeps its waker for as long as it runs.
        std::future::poll_fn(|context| match end {
            Some(end) if Instant::now() >= end => Poll::Ready(()),
            Some(_) => Poll::Pending,
            None => {
                let wait = (*end.insert(Instant::now() + length), context.waker().clone());
                self.waits.lock().expect("no call panics").push_back(wait);
                Poll::Pending
            }
        })
        .await;
    }

    fn run(&self) {
        let mut over = Vec::new();
        loop {
            let (mut waits, now) = (self.waits.lock().expect("no call panics"), Instant::now());
            over.extend(std::iter::from_fn(|| waits.pop_front_if(|(end, _)| *end <= now)));
            let next = waits.front().map_or(self.length, |(end, _)| *end - now);
            drop(waits);
            over.drain(..).for_each(|(_, waker)| waker.wake());
            std::thread::sleep(next.max(TICK).saturating_sub(now.elapsed()));
        }
    }
}
