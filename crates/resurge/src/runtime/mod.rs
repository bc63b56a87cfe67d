//! Drives the engine against real Kafka, on tokio.

mod assignment;
pub(crate) mod bell;
mod control;
mod driver;
mod groups;
mod journals;
mod keeper;
mod notices;
mod pollers;
mod share_group;
pub(crate) mod startup;
pub(crate) mod strays;
mod transactions;
pub(crate) mod worker;
pub(crate) mod workers;
mod writer;

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use resurge_core::control::Order;
use resurge_core::engine::{Acquired, Assignment, Commit, LEAVE_TIME, PartitionId, Status, TransactionError};
use resurge_core::plan::Plan;
use resurge_core::share::ShareFacts;
use resurge_core::topics::TopicFacts;
use resurge_kafka::GroupEvent;
use tokio::sync::{mpsc, oneshot};

use crate::{Config, Error, Handle, Handler, Policy};
use bell::Bell;
use driver::Driver;
pub(crate) use notices::Hooks;
pub use notices::Outage;

/// What reaches the driver, other than records and the results of calls and writes.
pub(crate) enum Event {
    /// From this one of the plan's groups.
    Group(usize, GroupEvent),
    Assignments(Vec<Assignment>),
    Described(usize, TopicFacts),
    SourceDescribed(usize, u128),
    ShareDescribed(ShareFacts),
    /// With how long the brokers took to answer, or to fail.
    Reached(usize, Duration, Result<(), String>),
    RetentionDescribed(usize, Option<Duration>),
    EndsDescribed(Vec<(PartitionId, i64)>),
    Inquired(usize, Option<Vec<Commit>>),
    Ordered(Order),
    Acquired(usize, Vec<Acquired>),
    AcknowledgingFailed(usize, String),
    PollFailed(String),
    PollerFailed(resurge_kafka::Error),
    StepEnded(Result<(), TransactionError>),
    Status(oneshot::Sender<Status>),
    Stop,
    StopNow,
}

pub(crate) struct Setup {
    pub config: Config,
    pub plan: Arc<Plan>,
    /// In the order of the plan's topics.
    pub handlers: Vec<Handler>,
    pub policy: Policy,
    pub hooks: Hooks,
    pub handle: Handle,
    pub events: mpsc::UnboundedReceiver<Event>,
}

struct StopOnDrop(Handle);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.stop();
    }
}

pub(crate) async fn run(setup: Setup, stop: impl Future<Output = ()>) -> Result<(), Error> {
    let guard = StopOnDrop(setup.handle.clone());
    // Spawned, so that it shares threads with the calls and outlives a caller that drops this future.
    let mut task = pin!(tokio::spawn(start_and_drive(setup)));
    let ended = tokio::select! {
        ended = &mut task => ended,
        () = stop => {
            drop(guard);
            task.await
        }
    };
    ended.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}

async fn start_and_drive(mut setup: Setup) -> Result<(), Error> {
    let bell = Arc::new(Bell::default());
    let (config, plan, wake) = (setup.config.clone(), setup.plan.clone(), bell.for_records());
    let started = tokio::select! {
        started = on_own_thread(move || startup::start(&config, &plan, &wake)) => started?,
        // Only a stop can come before the start.
        _ = setup.events.recv() => return Ok(()),
    };
    let is_running = setup.handle.is_running.clone();
    let mut driver = Driver::new(setup, started, bell)?;
    is_running.store(true, Ordering::Release);
    let result = std::future::poll_fn(|context| driver.poll(context)).await;
    is_running.store(false, Ordering::Release);
    let (groups, pollers, reporter) = driver.into_members();
    let (wait_for_pollers, limit) = (pollers.close(), LEAVE_TIME.mul_f64(0.8));
    tokio::join!(
        on_own_thread(move || groups.close(limit)),
        on_own_thread(move || wait_for_pollers(limit)),
        on_own_thread(move || reporter.recv_timeout(limit).ok()),
    );
    result
}

/// Destroying a Kafka client waits for its threads.
pub(crate) fn discard(clients: impl Send + 'static) {
    std::thread::spawn(move || drop(clients));
}

/// Unlike `spawn_blocking`, this never keeps the process from exiting while a broker doesn't answer.
async fn on_own_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let (sender, receiver) = oneshot::channel();
    std::thread::spawn(move || drop(sender.send(work())));
    receiver.await.expect("the thread panicked")
}

/// Stops the consumer on SIGTERM or Ctrl-C, and at once on a further Ctrl-C. It never resolves.
pub(crate) fn stop_on_signals(handle: Handle) -> impl Future<Output = ()> {
    use tokio::signal::unix::{SignalKind, signal};
    let listen = |kind| signal(kind).expect("the runtime has its I/O driver enabled");
    let (mut terminate, mut interrupt) = (listen(SignalKind::terminate()), listen(SignalKind::interrupt()));
    async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        handle.stop();
        // Not on a second SIGTERM, which supervisors send to a process and again to its group.
        interrupt.recv().await;
        handle.events.send(Event::StopNow).ok();
        std::future::pending().await
    }
}
