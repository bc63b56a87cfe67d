//! Runs the child: feeds it, reads its answers and its stderr, reaps it, and restarts it with backoff.

use std::pin::pin;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use resurge::time::Human;
use resurge::wire::ANSWER_BYTES_MAX;
use resurge::wire::json::Answer;
use resurge::{Failure, Secret, Secrets};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, ChildStderr, ChildStdin, ChildStdout, Command};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use super::lines::Lines;
use super::{Caller, Reply};

const RESTART_DELAY_INITIAL: Duration = Duration::from_millis(100);
const RESTART_DELAY_MAX: Duration = Duration::from_secs(10);

/// How long a child gets to end by itself once its stdin is closed, and its pipes to run dry once it has.
const EXIT_TIME: Duration = Duration::from_millis(500);

const STDERR_LINE_BYTES_MAX: usize = 4096;
const STDERR_TAIL_BYTES: usize = 1024;

pub(super) struct Supervisor {
    pub command: Vec<Secret>,
    pub secrets: Secrets,
    pub caller: Arc<Caller>,
}

#[derive(PartialEq)]
enum End {
    Exited,
    Hung,
    /// It has lines of a partition that is about to be another member's, and a line can't be taken back.
    Cancelled,
    Stopped,
}

impl Supervisor {
    pub fn spawn(&self) -> Result<Child, String> {
        let mut command = Command::new(self.command[0].expose());
        command.args(self.command[1..].iter().map(Secret::expose));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // In a group of its own, it doesn't get the Ctrl-C that asks us to finish its calls in order.
        command.process_group(0).kill_on_drop(true);
        command.spawn().map_err(|error| format!("can't start {:?}: {error}", self.command[0].expose()))
    }

    pub async fn run(self, first: Child, mut stop: oneshot::Receiver<()>) {
        let (mut child, mut delay) = (Ok(first), RESTART_DELAY_INITIAL);
        loop {
            match child {
                Ok(child) => match self.serve(child, &mut stop).await {
                    (End::Stopped, _) => return,
                    (_, 1..) => delay = RESTART_DELAY_INITIAL,
                    _ => {}
                },
                Err(message) => {
                    error!("{message}");
                    self.fail(|calls| calls.abandon(&Failure::new("HandlerNotStarted", message)));
                }
            }
            info!(after = %Human(delay), "restarting the handler");
            if timeout(delay, &mut stop).await.is_ok() {
                return;
            }
            // A call cancelled while there was no child must not reach the next.
            if timeout(Duration::ZERO, self.caller.cancelled.notified()).await.is_ok() {
                self.forget_calls();
            }
            (child, delay) = (self.spawn(), (2 * delay).min(RESTART_DELAY_MAX));
        }
    }

    /// Returns how the child ended, and how many calls it answered.
    async fn serve(&self, mut child: Child, stop: &mut oneshot::Receiver<()>) -> (End, u64) {
        let group = child.id().and_then(|id| Pid::from_raw(id as i32));
        let (Some(stdin), Some(stdout), Some(stderr)) = (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            unreachable!("all three are piped")
        };
        self.caller.state().calls.started(self.caller.now());
        let (mut answered, mut tail) = (0, String::new());
        let (end, status) = {
            let (closing, closed) = oneshot::channel::<()>();
            let answers = async {
                self.read_answers(stdout, &mut answered).await;
                drop(closing);
            };
            let mut output = pin!(async { tokio::join!(answers, self.log_stderr(stderr, &mut tail)) });
            let mut is_dry = false;
            let watched = async {
                let end = tokio::select! {
                    () = self.feed(stdin) => End::Exited,
                    _ = closed => End::Exited,
                    _ = child.wait() => End::Exited,
                    () = self.watch_timeouts() => End::Hung,
                    () = self.caller.cancelled.notified() => End::Cancelled,
                    _ = stop => End::Stopped,
                };
                if matches!(end, End::Exited | End::Stopped) {
                    timeout(EXIT_TIME, child.wait()).await.ok();
                }
                // The whole group, since the command may be a shell with the handler under it.
                group.map(|group| kill_process_group(group, Signal::KILL));
                (end, child.wait().await)
            };
            let mut watched = pin!(watched);
            let ended = loop {
                tokio::select! {
                    ended = &mut watched => break ended,
                    _ = &mut output, if !is_dry => is_dry = true,
                }
            };
            if !is_dry {
                timeout(EXIT_TIME, output).await.ok();
            }
            ended
        };
        match end {
            End::Stopped => {}
            End::Cancelled => {
                warn!("killed the handler, which had not answered calls that are cancelled");
                self.forget_calls();
            }
            End::Hung => error!("the handler has answered nothing within handler.timeout, and was killed"),
            End::Exited => {
                let status = status.map_or_else(|error| error.to_string(), |status| status.to_string());
                let report = match tail.trim() {
                    "" => format!("the handler ended ({status})"),
                    tail => format!("the handler ended ({status}); its stderr ended with: {tail}"),
                };
                error!("{report}");
                self.fail(|calls| calls.exited(&report));
            }
        }
        (end, answered)
    }

    fn forget_calls(&self) {
        let mut state = self.caller.state();
        state.unwritten.clear();
        state.calls.forget();
    }

    /// Fails all calls, and forgets their lines, which the next child must not get.
    fn fail(&self, failed: impl FnOnce(&mut resurge::wire::child::Unanswered<Reply>) -> Vec<(Reply, Failure)>) {
        let mut state = self.caller.state();
        state.unwritten.clear();
        report(failed(&mut state.calls));
    }

    /// Ends when the child stops reading.
    async fn feed(&self, mut stdin: ChildStdin) {
        let mut lines = Vec::new();
        loop {
            std::mem::swap(&mut lines, &mut self.caller.state().unwritten);
            if lines.is_empty() {
                self.caller.has_lines.notified().await;
            } else if stdin.write_all(&lines).await.is_err() {
                return;
            }
            lines.clear();
        }
    }

    async fn read_answers(&self, stdout: ChildStdout, answered: &mut u64) {
        let (mut lines, mut ignored) = (Lines::new(stdout, ANSWER_BYTES_MAX), 0_u64);
        while let Some(line) = lines.next().await {
            let Answer { id, result } =
                if line.is_too_long { Answer::too_large(line.bytes) } else { Answer::parse(line.bytes, None) };
            let reply = id
                .filter(|_| line.is_whole || line.is_too_long)
                .and_then(|id| self.caller.state().calls.answer(self.caller.now(), id));
            if let Some(reply) = reply {
                *answered += 1;
                reply.send(result).ok();
            } else if !line.bytes.is_empty() {
                ignored += 1;
                let cause = match id {
                    None if line.is_too_long => "it is longer than 64 MiB, and has no id before that; emit less",
                    _ if !(line.is_whole || line.is_too_long) => "it is cut short",
                    Some(_) => "its id was answered before, has timed out, or was never sent",
                    None => "it is not an answer with an id and a verdict or an error; write debug output to stderr",
                };
                // The line itself may quote a record. A handler that does this for each mustn't flood the log.
                if ignored <= 10 || ignored.is_power_of_two() {
                    warn!(
                        bytes = line.bytes.len(),
                        so_far = ignored,
                        "ignored a line on the handler's stdout: {cause}"
                    );
                }
            }
        }
    }

    async fn log_stderr(&self, stderr: ChildStderr, tail: &mut String) {
        let mut lines = Lines::new(stderr, 2 * STDERR_LINE_BYTES_MAX);
        while let Some(line) = lines.next().await {
            let mut text = String::from_utf8_lossy(line.bytes).into_owned();
            self.secrets.clean(&mut text, STDERR_LINE_BYTES_MAX);
            info!("handler: {text}");
            *tail = format!("{tail} {text}");
            tail.drain(..tail.ceil_char_boundary(tail.len().saturating_sub(STDERR_TAIL_BYTES)));
        }
    }

    /// Ends when the child has gone silent.
    async fn watch_timeouts(&self) {
        loop {
            let now = self.caller.now();
            let wait = {
                let mut state = self.caller.state();
                let expiry = state.calls.expire(now);
                report(expiry.failed);
                if expiry.is_hung {
                    return state.unwritten.clear();
                }
                state.calls.next_deadline(now).since(now)
            };
            sleep(wait).await;
        }
    }
}

fn report(failed: Vec<(Reply, Failure)>) {
    failed.into_iter().for_each(|(reply, failure)| drop(reply.send(Err(failure))));
}
