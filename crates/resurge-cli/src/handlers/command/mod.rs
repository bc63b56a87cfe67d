//! The command handler: a long-lived child that reads records on stdin and answers on stdout.

mod lines;
mod supervisor;

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use resurge::time::Time;
use resurge::wire::child::Unanswered;
use resurge::wire::json::write_record;
use resurge::{Failure, Output, Record, Secret, Secrets};
use tokio::sync::oneshot::error::TryRecvError;
use tokio::sync::{Notify, oneshot};
use tokio::task::JoinHandle;

use super::Fault;
use supervisor::Supervisor;

type Reply = oneshot::Sender<Result<Vec<Output>, Failure>>;

/// A child, restarted whenever it dies or hangs.
pub struct Child {
    caller: Arc<Caller>,
    stop: oneshot::Sender<()>,
    supervisor: JoinHandle<()>,
}

/// Where calls meet the supervisor.
pub struct Caller {
    state: Mutex<State>,
    has_lines: Notify,
    cancelled: Notify,
    start: Instant,
}

struct State {
    /// Lines not yet written to the child. They go in one write.
    unwritten: Vec<u8>,
    calls: Unanswered<Reply>,
}

impl Child {
    pub(super) fn start(command: &[Secret], timeout: Duration, secrets: &Secrets) -> Result<Self, Fault> {
        let state = Mutex::new(State { unwritten: Vec::new(), calls: Unanswered::new(timeout) });
        let caller =
            Arc::new(Caller { state, has_lines: Notify::new(), cancelled: Notify::new(), start: Instant::now() });
        let supervisor = Supervisor { command: command.to_vec(), secrets: secrets.clone(), caller: caller.clone() };
        let help = r#"write the program and each argument as its own string, such as ["python3", "handler.py"]"#;
        let process = supervisor.spawn().map_err(|message| Fault::new("command", message, help))?;
        let (stop, stopped) = oneshot::channel();
        Ok(Self { caller, stop, supervisor: tokio::spawn(supervisor.run(process, stopped)) })
    }

    pub fn caller(&self) -> Arc<Caller> {
        self.caller.clone()
    }

    pub fn stop(self) -> JoinHandle<()> {
        drop(self.stop);
        self.supervisor
    }
}

impl Caller {
    fn state(&self) -> MutexGuard<'_, State> {
        crate::sync::lock(&self.state)
    }

    fn now(&self) -> Time {
        Time::from_epoch(self.start.elapsed())
    }

    /// A call that is dropped without a verdict, because the child was replaced over another, goes to the next child.
    pub async fn call(self: Arc<Self>, record: Record) -> Result<Vec<Output>, Failure> {
        loop {
            let mut pending = Pending { answer: self.send(&record), caller: &self };
            if let Ok(result) = (&mut pending.answer).await {
                return result;
            }
        }
    }

    fn send(&self, record: &Record) -> oneshot::Receiver<Result<Vec<Output>, Failure>> {
        let (reply, answer) = oneshot::channel();
        let mut state = self.state();
        let id = state.calls.send(self.now(), reply);
        if state.unwritten.is_empty() {
            self.has_lines.notify_one();
        }
        write_record(id, record.delivery(), &mut state.unwritten);
        answer
    }
}

/// A call that tells the supervisor if it is dropped unanswered.
struct Pending<'a> {
    answer: oneshot::Receiver<Result<Vec<Output>, Failure>>,
    caller: &'a Caller,
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        if matches!(self.answer.try_recv(), Err(TryRecvError::Empty)) {
            self.caller.cancelled.notify_one();
        }
    }
}
