//! The ladder: from a failure to a verdict, and from a verdict to the next step.

use std::sync::Arc;
use std::time::Duration;

use crate::settings::{GiveUp, Layout, Retry, Rule};
use crate::time::Time;
use crate::verdict::{Failure, Reason, Verdict};

/// Error names that are `invalid` unless a rule says otherwise: calling again would only meet the same bug.
pub const INVALID_ERRORS: [&str; 10] = [
    "NullPointerException",
    "ArithmeticException",
    "ClassCastException",
    "*IndexOutOfBoundsException",
    "IllegalStateException",
    "*SerializationException",
    "*DeserializationException",
    "*ValidationException",
    // Not `*SerializationError`, which database drivers raise for a conflict that a retry mends.
    "*DeserializationError",
    "*ValidationError",
];

/// Waits that use no attempt last at least this long, so that a delay of zero is no hot loop.
const FREE_WAIT_MIN: Duration = Duration::from_millis(10);

/// Where the delays are shorter than that, the wait doubles up to this, or a service that is down would be hammered.
const FREE_WAIT_GROWN: Duration = Duration::from_secs(1);

/// What happens to one topic's failures.
#[derive(Clone, Debug)]
pub struct Policy {
    /// The rules, in the order in which they are tried.
    pub rules: Vec<ResolvedRule>,
    /// What applies when no rule matches.
    pub ladder: Ladder,
}

/// A rule, and the ladder that applies under it.
#[derive(Clone, Debug)]
pub struct ResolvedRule {
    /// The rule as written.
    pub written: Rule,
    /// Its retry settings, with the gaps filled.
    pub ladder: Ladder,
}

/// The retry settings in force; [`Retry`] describes each.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Ladder {
    /// The most handler calls.
    pub attempts: u32,
    /// How many `transient` failures are retried at once.
    pub immediate: u32,
    /// The first delay.
    pub initial: Duration,
    /// What each delay is multiplied by.
    pub multiplier: f64,
    /// The longest delay.
    pub max: Duration,
    /// The part of a delay that may be drawn off.
    pub jitter: f64,
    /// How long `unavailable` and `later` are retried.
    pub deadline: Duration,
    /// What happens at the cap.
    pub give_up: GiveUp,
    /// Where dead letters go.
    pub dead_letter_topic: Arc<str>,
    /// Whether delays are Spring's: by attempt, and cut to whole milliseconds at each step.
    pub is_tiered: bool,
}

/// What a record's failures have used up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct History {
    /// Calls that counted as attempts.
    pub attempts: u32,
    /// Retries that ran at once.
    pub immediates: u8,
    /// Delays taken, up to [`History::BACKOFFS_MAX`].
    pub backoffs: u8,
    /// When the first call failed.
    pub first_failure: Time,
    /// What it has to do with the deaths of processes.
    pub suspicion: Suspicion,
}

/// What a record has to do with the deaths of the processes that handled it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Suspicion {
    /// Whether it was in flight at a death, and so runs alone.
    pub is_suspect: bool,
    /// Whether it was alone in flight at one.
    pub has_died_alone: bool,
    /// Whether another record has succeeded since it became a suspect, which shows that the program works.
    pub is_witnessed: bool,
}

impl Suspicion {
    /// That of a record that was at no death.
    pub const NONE: Self = Self { is_suspect: false, has_died_alone: false, is_witnessed: false };

    /// How many bits it is stored in.
    pub(crate) const BITS: u32 = 3;

    pub(crate) fn to_bits(self) -> u64 {
        u64::from(self.is_suspect) | u64::from(self.has_died_alone) << 1 | u64::from(self.is_witnessed) << 2
    }

    pub(crate) fn from_bits(bits: u64) -> Self {
        Self { is_suspect: bits & 1 != 0, has_died_alone: bits & 2 != 0, is_witnessed: bits & 4 != 0 }
    }
}

impl History {
    /// Delays stop growing after this many.
    pub const BACKOFFS_MAX: u8 = u8::MAX;

    /// The history of a record that has not failed, and has one only to be named or suspected.
    pub const BLANK: Self = Self::new(Time::EPOCH);

    /// Whether no failure has been booked in it.
    pub fn is_blank(&self) -> bool {
        self.first_failure == Time::EPOCH
    }

    /// The history of a record that has just failed for the first time.
    pub const fn new(first_failure: Time) -> Self {
        Self { attempts: 0, immediates: 0, backoffs: 0, first_failure, suspicion: Suspicion::NONE }
    }
}

/// What to do with a record after a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Count it as handled.
    Finish,
    /// Call again after this wait, which is zero for an immediate retry.
    Wait(Duration),
    /// Apply `give_up`.
    GiveUp(Reason),
    /// Shut down.
    Stop,
}

impl Policy {
    /// The verdict on `failure`, and the index of the rule whose ladder applies.
    pub fn classify(&self, failure: &Failure) -> (Verdict, Option<usize>) {
        let rule = self.rules.iter().position(|rule| applies(&rule.written, failure));
        let built_in = || {
            let is_bug = INVALID_ERRORS.iter().any(|pattern| names(pattern, &failure.error));
            (is_bug && failure.fallback != Verdict::Ok).then_some(Verdict::Invalid)
        };
        let by_rule = rule.and_then(|index| self.rules[index].written.verdict);
        (failure.verdict.or(by_rule).or_else(built_in).unwrap_or(failure.fallback), rule)
    }

    /// The ladder under `rule`. A rule that no longer exists gives the common one.
    pub fn ladder(&self, rule: Option<usize>) -> &Ladder {
        rule.and_then(|index| self.rules.get(index)).map_or(&self.ladder, |rule| &rule.ladder)
    }

    /// Every ladder, the common one first.
    pub fn ladders(&self) -> impl Iterator<Item = &Ladder> {
        [&self.ladder].into_iter().chain(self.rules.iter().map(|rule| &rule.ladder))
    }

    /// The longest wait that this policy can ask for.
    pub fn longest_wait(&self) -> Duration {
        let longest =
            |ladder: &Ladder| ladder.max.max(ladder.deadline).max(ladder.least_free_wait(History::BACKOFFS_MAX));
        self.ladders().map(longest).fold(FREE_WAIT_MIN, Duration::max)
    }
}

fn applies(rule: &Rule, failure: &Failure) -> bool {
    // A stated verdict overrules a rule, and with it the settings that the rule made for its own verdict.
    let overruled = matches!((rule.verdict, failure.verdict), (Some(own), Some(stated)) if own != stated);
    !overruled
        && (rule.status.is_empty() || failure.status.is_some_and(|status| rule.status.contains(&status)))
        && rule.error.as_ref().is_none_or(|pattern| names(pattern, &failure.error))
        && rule.type_rule.is_none_or(|number| failure.type_rule == Some(number))
}

/// Whether `pattern` matches `error`, with or without its package or module.
fn names(pattern: &str, error: &str) -> bool {
    let simple = error.rsplit(['.', ':', '$']).next().unwrap_or(error);
    glob(pattern, error) || glob(pattern, simple)
}

fn glob(pattern: &str, text: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = text.strip_prefix(start).and_then(|text| text.strip_suffix(end));
    between.and_then(|text| middle.split('*').try_fold(text, |text, part| Some(text.split_once(part)?.1))).is_some()
}

impl Ladder {
    pub(crate) const MAX_DEFAULT: Duration = Duration::from_secs(300);

    pub(crate) fn new(retry: &Retry, dead_letter_topic: Arc<str>) -> Self {
        Self {
            attempts: retry.attempts.unwrap_or(10),
            immediate: retry.immediate.unwrap_or(2),
            initial: retry.initial.unwrap_or(Duration::from_secs(1)),
            multiplier: retry.multiplier.unwrap_or(2.0),
            max: retry.max.unwrap_or(Self::MAX_DEFAULT),
            jitter: retry.jitter.unwrap_or(0.5),
            deadline: retry.deadline.unwrap_or(Duration::from_secs(86_400)),
            give_up: retry.give_up.unwrap_or(GiveUp::DeadLetter),
            dead_letter_topic,
            is_tiered: retry.layout == Some(Layout::Spring),
        }
    }

    /// The delay after this many earlier ones, without jitter.
    pub fn delay(&self, earlier: u32) -> Duration {
        if !self.is_tiered {
            let factor = self.multiplier.powi(earlier.min(History::BACKOFFS_MAX.into()) as i32).min(f64::MAX);
            return Duration::from_secs_f64((self.initial.as_secs_f64() * factor).min(self.max.as_secs_f64()));
        }
        let max = self.max.as_millis() as u64;
        let next = |&last: &u64| Some(((last as f64 * self.multiplier) as u64).min(max)).filter(|&next| next > last);
        let delays = std::iter::successors(Some((self.initial.as_millis() as u64).min(max)), next);
        Duration::from_millis(delays.take(earlier as usize + 1).last().unwrap_or(0))
    }

    /// Books a failure in `history` and picks the next step.
    ///
    /// `after` is the wait that the handler asked for. `draw`, from 0 to 1, is how much of the jitter applies.
    pub fn step(&self, verdict: Verdict, after: Option<Duration>, history: &mut History, now: Time, draw: f64) -> Step {
        let after = after.filter(|wait| !wait.is_zero());
        match verdict {
            Verdict::Ok => Step::Finish,
            Verdict::Stop => Step::Stop,
            Verdict::Invalid => {
                history.attempts += 1;
                Step::GiveUp(Reason::Invalid)
            }
            Verdict::Transient | Verdict::Retry => {
                history.attempts += 1;
                let at_once = verdict == Verdict::Transient && after.is_none();
                if history.attempts >= self.attempts {
                    Step::GiveUp(Reason::Exhausted)
                } else if at_once && u32::from(history.immediates) < self.immediate {
                    history.immediates += 1;
                    Step::Wait(Duration::ZERO)
                } else {
                    Step::Wait(self.back_off_attempt(after, history, draw))
                }
            }
            Verdict::Unavailable | Verdict::Later => {
                let left = (history.first_failure + self.deadline).since(now);
                if left.is_zero() {
                    return Step::GiveUp(Reason::Expired);
                }
                let wait = match after {
                    Some(asked) if verdict == Verdict::Later => asked.min(left),
                    _ => self.least_free_wait(history.backoffs).max(self.back_off(after, history, draw)),
                };
                Step::Wait(wait.max(FREE_WAIT_MIN))
            }
        }
    }

    /// As [`Ladder::step`], but a last attempt is given back: the handler is often being stopped along with us.
    pub fn step_while_stopping(
        &self,
        verdict: Verdict,
        after: Option<Duration>,
        history: &mut History,
        now: Time,
        draw: f64,
    ) -> Step {
        match self.step(verdict, after, history, now, draw) {
            Step::GiveUp(Reason::Exhausted) => {
                history.attempts -= 1;
                Step::Wait(self.back_off_attempt(after, history, draw))
            }
            step => step,
        }
    }

    /// The wait after a failure in an outage, which uses up nothing: no attempt, no longer delay, and no deadline.
    pub fn wait_in_outage(&self, verdict: Verdict, after: Option<Duration>, history: &History, draw: f64) -> Duration {
        let asked = after.filter(|wait| verdict == Verdict::Later && !wait.is_zero());
        let wait = asked.map_or_else(|| self.back_off(after, &mut { *history }, draw), |wait| wait.min(self.deadline));
        wait.max(FREE_WAIT_MIN)
    }

    fn least_free_wait(&self, backoffs: u8) -> Duration {
        let grown = FREE_WAIT_MIN.saturating_mul(2_u32.saturating_pow(backoffs.into())).min(FREE_WAIT_GROWN);
        if self.delay(History::BACKOFFS_MAX.into()) < FREE_WAIT_MIN { grown } else { FREE_WAIT_MIN }
    }

    fn back_off_attempt(&self, after: Option<Duration>, history: &mut History, draw: f64) -> Duration {
        if self.is_tiered {
            history.backoffs = history.attempts.saturating_sub(1).try_into().unwrap_or(History::BACKOFFS_MAX);
        }
        self.back_off(after, history, draw)
    }

    fn back_off(&self, after: Option<Duration>, history: &mut History, draw: f64) -> Duration {
        let jittered = self.delay(history.backoffs.into()).mul_f64(1.0 - self.jitter * draw);
        history.backoffs = history.backoffs.saturating_add(1);
        jittered.max(after.unwrap_or_default()).min(self.max)
    }
}
