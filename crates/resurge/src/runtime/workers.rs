//! Spreads calls over one worker per runtime thread, in batches.
//!
//! Moving a call to another thread costs more than a quick handler does, so a worker gets about one turn's worth of
//! calls before the next worker gets any. For a slow handler that is a single call.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use resurge_core::engine::{Call, CallId, Ownership};
use resurge_core::plan::Plan;
use resurge_core::verdict::Outcome;
use tokio::task::JoinHandle;

use super::Bell;
use super::worker::{Common, Mailbox, Worker};
use crate::{Handler, Policy};

pub(crate) struct Workers {
    common: Arc<Common>,
    workers: Vec<(Arc<Mailbox>, JoinHandle<()>)>,
    current: usize,
    /// How many more calls the current worker gets.
    allowance: usize,
    batch: Vec<Call>,
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Workers {
    pub fn spawn(plan: &Plan, handlers: Vec<Handler>, policy: Policy, bell: Arc<Bell>) -> Self {
        let timed = |(handler, topic): (Handler, &resurge_core::plan::TopicPlan)| {
            let timeout = (!handler.keeps_own_time).then_some(topic.timeout);
            (handler, timeout)
        };
        let handlers = handlers.into_iter().zip(&plan.topics).map(timed).collect();
        let common =
            Arc::new(Common { handlers, policy, bell, ended: Mutex::default(), polls_per_turn: AtomicUsize::new(1) });
        let spawn = |_| {
            let mailbox = Arc::new(Mailbox::default());
            (mailbox.clone(), tokio::spawn(Worker::new(common.clone(), mailbox)))
        };
        let workers = (0..tokio::runtime::Handle::current().metrics().num_workers()).map(spawn).collect();
        Self { common, workers, current: 0, allowance: 0, batch: Vec::new() }
    }

    /// Queues a call. It starts after [`Workers::flush`].
    #[inline(always)]
    pub fn start(&mut self, call: Call) {
        if self.allowance == 0
            || (self.batch.is_empty() && self.workers[self.current].0.is_busy.load(Ordering::Relaxed))
        {
            self.switch();
        }
        self.allowance -= 1;
        self.batch.push(call);
    }

    fn switch(&mut self) {
        self.flush();
        let load = |&index: &usize| {
            let mailbox = &self.workers[index].0;
            mailbox.unended.load(Ordering::Relaxed) + usize::from(mailbox.is_busy.load(Ordering::Relaxed))
        };
        self.current = (0..self.workers.len()).min_by_key(load).unwrap_or(0);
        self.allowance = self.common.polls_per_turn.load(Ordering::Relaxed);
    }

    pub fn flush(&mut self) {
        if !self.batch.is_empty() {
            let mailbox = &self.workers[self.current].0;
            mailbox.unended.fetch_add(self.batch.len(), Ordering::Relaxed);
            match &mut lock(&mailbox.inbox).calls {
                calls if calls.is_empty() => std::mem::swap(calls, &mut self.batch),
                calls => calls.append(&mut self.batch),
            }
            mailbox.waker.wake();
        }
    }

    pub fn cancel(&mut self, ownership: Ownership) {
        self.flush();
        for (mailbox, _) in &self.workers {
            lock(&mailbox.inbox).cancelled.push(ownership);
            mailbox.waker.wake();
        }
    }

    /// Swaps the outcomes so far into `ended`, which is empty.
    pub fn collect(&self, ended: &mut Vec<(CallId, Outcome)>) {
        std::mem::swap(&mut *lock(&self.common.ended), ended);
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.workers.iter().for_each(|(_, task)| task.abort());
    }
}
