//! A task that runs many calls, with one timer for all their timeouts and no task for any.

use std::any::Any;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures_util::task::AtomicWaker;
use resurge_core::engine::{Call, CallId, Ownership};
use resurge_core::verdict::Outcome;
use tokio::task::coop::has_budget_remaining;
use tokio::time::{Instant, Sleep};

use super::Bell;
use super::workers::lock;
use crate::classify::Raised;
use crate::handler::{BatchFuture, BatchResult, CallFuture, CallResult, Kind};
use crate::{Failure, Handler, Policy, Verdict};

/// After about this long a worker reports its outcomes and lets other tasks run.
const TURN: Duration = Duration::from_micros(250);
const POLLS_PER_TURN_MAX: usize = 4096;

pub(super) struct Common {
    /// By topic, each with its timeout unless it keeps its own time.
    pub handlers: Vec<(Handler, Option<Duration>)>,
    pub policy: Policy,
    pub bell: Arc<Bell>,
    pub ended: Mutex<Vec<(CallId, Outcome)>>,
    /// How many polls fit a turn, as last measured.
    pub polls_per_turn: AtomicUsize,
}

impl Common {
    #[inline(always)]
    fn outcome(&self, result: CallResult) -> Outcome {
        result.map_or_else(|raised| self.failed(raised), Outcome::Handled)
    }

    #[cold]
    fn failed(&self, raised: Raised) -> Outcome {
        // Rules and `Display` are the user's code too.
        catch_unwind(AssertUnwindSafe(|| self.policy.classify(&raised))).unwrap_or_else(panicked).into()
    }

    fn batch_outcome(&self, BatchResult { undecoded, answers }: BatchResult, size: u32) -> Outcome {
        let mut each: Vec<_> = match answers {
            Ok(None) if undecoded.is_empty() => return Outcome::Handled(Vec::new()),
            Ok(None) => vec![Outcome::Handled(Vec::new()); size as usize - undecoded.len()],
            Ok(Some(answers)) => answers.into_iter().map(|answer| self.outcome(answer)).collect(),
            // Those that didn't decode are found again in the smaller batches.
            Err(raised) => return self.outcome(Err(raised)),
        };
        undecoded.into_iter().for_each(|(place, raised)| each.insert(place, self.outcome(Err(raised))));
        Outcome::Each(each)
    }
}

#[derive(Default)]
pub(super) struct Mailbox {
    pub inbox: Mutex<Inbox>,
    pub waker: AtomicWaker,
    pub unended: AtomicUsize,
    pub is_busy: AtomicBool,
}

#[derive(Default)]
pub(super) struct Inbox {
    pub calls: Vec<Call>,
    pub cancelled: Vec<Ownership>,
    woken: Vec<usize>,
}

/// A place for one call. Its waker is made once, and serves every call that runs there.
struct Slot {
    signal: Arc<Signal>,
    waker: Waker,
    running: Option<Running>,
}

struct Running {
    id: CallId,
    future: Pending,
    /// When it times out, and after how long.
    limit: Option<(Instant, Duration)>,
}

enum Pending {
    Single(CallFuture),
    /// With the size of its batch.
    Batch(BatchFuture, u32),
}

impl Pending {
    /// Once it is ready, its outcome is in `ended`: returning one would copy it several times.
    #[inline(always)]
    fn poll(&mut self, id: CallId, waker: &Waker, common: &Common, ended: &mut Vec<(CallId, Outcome)>) -> Poll<()> {
        let context = &mut Context::from_waker(waker);
        let poll = || match self {
            Self::Single(future) => future.as_mut().poll(context).map(|result| match result {
                Ok(outputs) if outputs.is_empty() => ended.push((id, Outcome::Handled(Vec::new()))),
                result => ended.push((id, common.outcome(result))),
            }),
            Self::Batch(future, size) => {
                future.as_mut().poll(context).map(|result| ended.push((id, common.batch_outcome(result, *size))))
            }
        };
        catch_unwind(AssertUnwindSafe(poll)).unwrap_or_else(|panic| {
            ended.push((id, panicked(panic).into()));
            Poll::Ready(())
        })
    }

    /// Dropping it runs the user's code too.
    #[inline(always)]
    fn discard(self) {
        catch_unwind(AssertUnwindSafe(|| drop(self))).ok();
    }
}

struct Signal {
    slot: usize,
    is_queued: AtomicBool,
    mailbox: Arc<Mailbox>,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.is_queued.swap(true, Ordering::AcqRel) {
            lock(&self.mailbox.inbox).woken.push(self.slot);
            self.mailbox.waker.wake();
        }
    }
}

pub(super) struct Worker {
    common: Arc<Common>,
    mailbox: Arc<Mailbox>,
    unstarted: VecDeque<Call>,
    woken: VecDeque<usize>,
    slots: Vec<Slot>,
    free: Vec<usize>,
    /// Set for the earliest timeout, or earlier.
    timer: Pin<Box<Sleep>>,
    timer_is_set: bool,
    ended: Vec<(CallId, Outcome)>,
}

impl Future for Worker {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        self.mailbox.is_busy.store(true, Ordering::Relaxed);
        self.mailbox.waker.register(context.waker());
        self.read_inbox();
        if self.timer_is_set && self.timer.is_elapsed() {
            self.time_out();
        }
        self.take_turn();
        self.report();
        let is_due = self.timer_is_set && self.timer.as_mut().poll(context).is_ready();
        if is_due || !self.woken.is_empty() || !self.unstarted.is_empty() {
            context.waker().wake_by_ref();
        }
        Poll::Pending
    }
}

impl Worker {
    pub fn new(common: Arc<Common>, mailbox: Arc<Mailbox>) -> Self {
        Self {
            common,
            mailbox,
            unstarted: VecDeque::new(),
            woken: VecDeque::new(),
            slots: Vec::new(),
            free: Vec::new(),
            timer: Box::pin(tokio::time::sleep(Duration::ZERO)),
            timer_is_set: false,
            ended: Vec::new(),
        }
    }

    fn read_inbox(&mut self) {
        let mut inbox = lock(&self.mailbox.inbox);
        if self.unstarted.is_empty() {
            // Trading the buffers copies no call.
            inbox.calls = std::mem::replace(&mut self.unstarted, std::mem::take(&mut inbox.calls).into()).into();
        } else {
            self.unstarted.extend(inbox.calls.drain(..));
        }
        self.woken.extend(inbox.woken.drain(..));
        let cancelled = std::mem::take(&mut inbox.cancelled);
        drop(inbox);
        if cancelled.is_empty() {
            return;
        }
        let is_cancelled = |id: CallId| cancelled.contains(&id.ownership);
        self.ended.extend(
            self.unstarted.iter().filter(|call| is_cancelled(call.id)).map(|call| (call.id, Outcome::Cancelled)),
        );
        self.unstarted.retain(|call| !is_cancelled(call.id));
        for slot in 0..self.slots.len() {
            if self.slots[slot].running.as_ref().is_some_and(|running| is_cancelled(running.id)) {
                self.cut_short(slot, Outcome::Cancelled);
            }
        }
    }

    fn take_turn(&mut self) {
        let (start, allowed) = (Instant::now(), self.common.polls_per_turn.load(Ordering::Relaxed));
        let mut polls = 0;
        // Past tokio's budget for this task, every poll would only be told to come back later.
        while polls < allowed && has_budget_remaining() && !(self.woken.is_empty() && self.unstarted.is_empty()) {
            if let Some(slot) = self.woken.pop_front() {
                self.slots[slot].signal.is_queued.swap(false, Ordering::AcqRel);
                self.poll_slot(slot);
                polls += 1;
            }
            if let Some(call) = self.unstarted.pop_front() {
                self.start(call);
                polls += 1;
            }
        }
        if polls > 0 {
            let fitting = (TURN.as_nanos() * polls as u128 / start.elapsed().as_nanos().max(1)) as usize;
            self.common.polls_per_turn.store(fitting.min(2 * allowed).clamp(1, POLLS_PER_TURN_MAX), Ordering::Relaxed);
        }
    }

    #[inline]
    fn start(&mut self, Call { id, topic, delivery, rest }: Call) {
        let (handler, timeout) = &self.common.handlers[topic];
        let timeout = *timeout;
        let size = 1 + rest.len() as u32;
        let begin = || match &handler.kind {
            Kind::Single(call) => call(delivery).map(Pending::Single),
            Kind::Batch(call) => Ok(Pending::Batch(call(delivery, rest), size)),
        };
        let mut future = match catch_unwind(AssertUnwindSafe(begin)) {
            Ok(Ok(future)) => future,
            Ok(Err(raised)) => return self.ended.push((id, self.common.outcome(Err(raised)))),
            Err(panic) => return self.ended.push((id, panicked(panic).into())),
        };
        if self.free.is_empty() {
            self.add_slot();
        }
        // A call that ends at once only borrows a slot's waker, and needs no clock.
        let slot = self.free[self.free.len() - 1];
        if future.poll(id, &self.slots[slot].waker, &self.common, &mut self.ended).is_ready() {
            return future.discard();
        }
        let limit = timeout.map(|timeout| (Instant::now() + timeout, timeout));
        limit.into_iter().for_each(|(deadline, _)| self.set_timer(deadline));
        self.free.pop();
        self.slots[slot].running = Some(Running { id, future, limit });
    }

    fn add_slot(&mut self) {
        let slot = self.slots.len();
        let signal = Arc::new(Signal { slot, is_queued: AtomicBool::new(false), mailbox: self.mailbox.clone() });
        self.slots.push(Slot { waker: signal.clone().into(), signal, running: None });
        self.free.push(slot);
    }

    #[inline]
    fn poll_slot(&mut self, slot: usize) {
        let Slot { waker, running: Some(running), .. } = &mut self.slots[slot] else { return };
        if running.future.poll(running.id, waker, &self.common, &mut self.ended).is_ready() {
            self.vacate(slot);
        }
    }

    #[inline]
    fn vacate(&mut self, slot: usize) -> Option<CallId> {
        let Running { id, future, .. } = self.slots[slot].running.take()?;
        future.discard();
        self.free.push(slot);
        Some(id)
    }

    fn cut_short(&mut self, slot: usize, outcome: Outcome) {
        if let Some(id) = self.vacate(slot) {
            self.ended.push((id, outcome));
        }
    }

    fn set_timer(&mut self, deadline: Instant) {
        if !self.timer_is_set || deadline < self.timer.deadline() {
            self.timer.as_mut().reset(deadline);
            self.timer_is_set = true;
        }
    }

    fn time_out(&mut self) {
        self.timer_is_set = false;
        let now = Instant::now();
        for slot in 0..self.slots.len() {
            let Some(Running { limit: Some((deadline, timeout)), .. }) = self.slots[slot].running else { continue };
            // One that has been woken may have its answer already, so it gets its poll first.
            if deadline > now || self.slots[slot].signal.is_queued.load(Ordering::Acquire) && now < deadline + timeout {
                self.set_timer(deadline.max(now + Duration::from_millis(1)));
            } else {
                self.cut_short(slot, Failure::timeout(timeout).into());
            }
        }
    }

    fn report(&mut self) {
        self.mailbox.is_busy.store(false, Ordering::Relaxed);
        if !self.ended.is_empty() {
            self.mailbox.unended.fetch_sub(self.ended.len(), Ordering::Relaxed);
            lock(&self.common.ended).append(&mut self.ended);
            self.common.bell.waker.wake();
        }
    }
}

pub(crate) fn panicked(panic: Box<dyn Any + Send>) -> Failure {
    let text = panic.downcast_ref::<&str>().copied().or(panic.downcast_ref::<String>().map(String::as_str));
    Failure::new("Panic", text.unwrap_or("the handler panicked")).fallback(Verdict::Invalid)
}
