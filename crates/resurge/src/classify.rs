//! From a Rust error to the [`Failure`] that the engine's rules see.

use std::any::{Any, type_name};
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use crate::{Failure, Rule, Verdict};

/// Any error.
pub type BoxError = Box<dyn Error + Send + Sync>;

type Cause<'a> = &'a (dyn Error + 'static);

/// A chain of causes is read no further than this, in case it loops.
const CAUSES_MAX: usize = 64;

/// Classifies errors by their type, wherever that is in the chain of causes.
///
/// The first of these that applies gives the verdict:
///
/// 1. a verdict set on the error with [`OrVerdict`];
/// 2. this policy's rules, in the order added;
/// 3. the `[[rule]]`s of the settings, which match the error's name;
/// 4. for a [`std::io::Error`]: `transient` if the connection broke or was interrupted; `unavailable` if it was
///    refused or unreachable, or the disk is full; otherwise `retry`;
/// 5. `retry`, or `invalid` for an error from a decoder.
///
/// ```
/// use resurge::{Policy, Rule, Verdict};
///
/// #[derive(Debug, thiserror::Error)]
/// enum BankError {
///     #[error("the bank is closed")]
///     Closed,
///     #[error("suspected fraud")]
///     Fraud,
/// }
///
/// let policy = Policy::default()
///     .on(|error: &BankError| matches!(error, BankError::Closed).then_some(Verdict::Unavailable))
///     .rule(
///         |error: &BankError| matches!(error, BankError::Fraud),
///         Rule::default().verdict(Verdict::Invalid).dead_letter_topic("fraud-review"),
///     );
/// ```
#[derive(Clone, Default)]
pub struct Policy {
    matchers: Vec<Matcher>,
    pub(crate) rules: Vec<Rule>,
}

#[derive(Clone)]
struct Matcher {
    type_name: &'static str,
    test: Arc<dyn Fn(Cause<'_>) -> Option<Match> + Send + Sync>,
}

enum Match {
    Verdict(Verdict),
    Rule(usize),
}

impl Policy {
    /// Asks `verdict` about each cause of type `E`. `None` leaves the error to later rules.
    pub fn on<E: Error + 'static>(self, verdict: impl Fn(&E) -> Option<Verdict> + Send + Sync + 'static) -> Self {
        self.matching(move |error| verdict(error).map(Match::Verdict))
    }

    /// Applies `rule`, with its own backoff, `give_up` and dead-letter topic, when a cause of type `E` passes `test`.
    pub fn rule<E: Error + 'static>(
        mut self,
        test: impl Fn(&E) -> bool + Send + Sync + 'static,
        mut rule: Rule,
    ) -> Self {
        let number = self.rules.len();
        rule.type_rule = Some(number);
        self.rules.push(rule);
        self.matching(move |error| test(error).then_some(Match::Rule(number)))
    }

    fn matching<E: Error + 'static>(mut self, test: impl Fn(&E) -> Option<Match> + Send + Sync + 'static) -> Self {
        let test = Arc::new(move |cause: Cause<'_>| test(cause.downcast_ref()?));
        self.matchers.push(Matcher { type_name: type_name::<E>(), test });
        self
    }

    pub(crate) fn classify(&self, raised: &Raised) -> Failure {
        let causes: Vec<Cause<'_>> = causes(&*raised.error).collect();
        let judged = causes.iter().find_map(|cause| cause.downcast_ref::<Judged>());
        let matched = self.matchers.iter().find_map(|matcher| {
            causes.iter().find_map(|&cause| (matcher.test)(cause)).map(|found| (found, matcher.type_name))
        });
        let mut failure = match causes.iter().find_map(|cause| cause.downcast_ref::<Failure>()) {
            Some(described) => described.clone(),
            None => {
                let named =
                    matched.as_ref().map(|(_, name)| *name).or(judged.and_then(|judged| judged.inner.type_name));
                describe(raised, &causes, named)
            }
        };
        if let Some(judged) = judged {
            (failure.verdict, failure.after) = (Some(judged.verdict), judged.after.or(failure.after));
        }
        match matched {
            Some((Match::Verdict(verdict), _)) => failure.verdict = failure.verdict.or(Some(verdict)),
            Some((Match::Rule(number), _)) => failure.type_rule = Some(number),
            None => {}
        }
        failure
    }
}

/// An error and its chain of causes, as a [`Policy`] sees them.
pub fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    // An `io::Error` skips the error that it wraps, and gives that one's source.
    let next = |&cause: &Cause<'a>| match cause.downcast_ref::<io::Error>().and_then(io::Error::get_ref) {
        Some(wrapped) => Some(wrapped as Cause<'a>),
        None => cause.source(),
    };
    std::iter::successors(Some(error), next).take(CAUSES_MAX)
}

fn describe(raised: &Raised, causes: &[Cause<'_>], named: Option<&str>) -> Failure {
    let mut message = String::new();
    for text in causes.iter().map(ToString::to_string) {
        // Many errors repeat their cause in their own text.
        if !message.contains(&text) {
            message += if message.is_empty() { "" } else { ": " };
            message += &text;
        }
    }
    let io_error = causes.iter().find_map(|cause| cause.downcast_ref::<io::Error>());
    let is_json = causes.iter().any(|cause| cause.is::<serde_json::Error>());
    let known = io_error.map(|_| "std::io::Error").or(is_json.then_some("serde_json::Error"));
    let name = named.or(raised.type_name).map(str::to_owned).or(known.map(str::to_owned));
    let mut failure = Failure::new(name.unwrap_or_else(|| debug_name(causes)), message);
    // Decoders, and serde wherever it is used, quote the value that they stumble over.
    failure.message_is_private = raised.is_from_decoder || is_json;
    match io_error {
        _ if raised.is_from_decoder => failure.fallback(Verdict::Invalid),
        Some(error) => failure.fallback(io_verdict(error.kind())),
        None => failure,
    }
}

/// A boxed error has lost its type's name, but `Debug` begins with the name of its struct or variant.
fn debug_name(causes: &[Cause<'_>]) -> String {
    let debug = causes.last().map(|root| format!("{root:?}")).unwrap_or_default();
    let name = debug.split([' ', '(']).next().unwrap_or_default();
    let is_type = name.starts_with(char::is_uppercase) && name.chars().all(char::is_alphanumeric);
    if is_type { name } else { "Error" }.to_owned()
}

fn io_verdict(kind: io::ErrorKind) -> Verdict {
    use io::ErrorKind::*;
    match kind {
        ConnectionReset | ConnectionAborted | BrokenPipe | NotConnected | Interrupted | WouldBlock | Deadlock => {
            Verdict::Transient
        }
        ConnectionRefused | HostUnreachable | NetworkUnreachable | NetworkDown | AddrNotAvailable | StorageFull
        | QuotaExceeded | ReadOnlyFilesystem => Verdict::Unavailable,
        _ => Verdict::Retry,
    }
}

/// An error as a handler or a decoder returned it.
#[derive(Debug)]
pub(crate) struct Raised {
    error: BoxError,
    /// `None` where the type says nothing, as that of a box doesn't.
    type_name: Option<&'static str>,
    is_from_decoder: bool,
}

impl Raised {
    pub fn new<E: Into<BoxError> + 'static>(error: E) -> Self {
        let mut slot = Some(error);
        // anyhow's own conversion hides the error inside a private type, where no downcast finds it.
        if let Some(anyhow) = (&mut slot as &mut dyn Any).downcast_mut::<Option<anyhow::Error>>().and_then(Option::take)
        {
            let error = anyhow.reallocate_into_boxed_dyn_error_without_backtrace();
            return Self { error, type_name: None, is_from_decoder: false };
        }
        let error: BoxError = slot.expect("only an anyhow error is taken").into();
        let is_telling = |name: &&str| !name.starts_with(['&']) && !name.starts_with("alloc::");
        let is_known = error.is::<io::Error>() || error.is::<serde_json::Error>() || error.is::<Judged>();
        Self {
            error,
            type_name: Some(type_name::<E>()).filter(|name| is_telling(name) && !is_known),
            is_from_decoder: false,
        }
    }

    pub fn in_decoder<E: Into<BoxError> + 'static>(error: E) -> Self {
        Self { is_from_decoder: true, ..Self::new(error) }
    }
}

/// An error with a verdict set on it by [`OrVerdict`]. It keeps that verdict when it is wrapped.
#[derive(Debug)]
pub struct Judged {
    verdict: Verdict,
    after: Option<Duration>,
    inner: Raised,
}

impl fmt::Display for Judged {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.error.fmt(f)
    }
}

impl Error for Judged {
    fn source(&self) -> Option<Cause<'_>> {
        Some(&*self.inner.error)
    }
}

/// Sets a verdict on an error, which beats every rule.
///
/// ```
/// use resurge::{OrVerdict, Record, Verdict};
///
/// async fn count(record: Record<String>) -> anyhow::Result<()> {
///     let amount: u64 = record.value.parse().or_verdict(Verdict::Invalid)?;
///     Ok(())
/// }
/// ```
pub trait OrVerdict<T> {
    /// On an error, its verdict is `verdict`.
    fn or_verdict(self, verdict: Verdict) -> Result<T, Judged>;

    /// On an error, its verdict is [`Verdict::Later`], and the record is called again after `wait`.
    fn or_later(self, wait: Duration) -> Result<T, Judged>;
}

impl<T, E: Into<BoxError> + 'static> OrVerdict<T> for Result<T, E> {
    fn or_verdict(self, verdict: Verdict) -> Result<T, Judged> {
        self.map_err(|error| Judged { verdict, after: None, inner: Raised::new(error) })
    }

    fn or_later(self, wait: Duration) -> Result<T, Judged> {
        self.or_verdict(Verdict::Later).map_err(|judged| Judged { after: Some(wait), ..judged })
    }
}

#[cfg(test)]
mod tests {
    use anyhow::Context;

    use super::*;

    #[derive(Debug, thiserror::Error)]
    enum Database {
        #[error("the pool timed out")]
        PoolTimedOut,
        #[error("talking to the server")]
        Io(#[from] io::Error),
    }

    fn classify<E: Into<BoxError> + 'static>(error: E) -> Failure {
        let pool = |error: &Database| matches!(error, Database::PoolTimedOut).then_some(Verdict::Unavailable);
        Policy::default().on(pool).classify(&Raised::new(error))
    }

    #[test]
    fn a_rule_finds_its_type_anywhere_in_the_chain() {
        let failures = [
            classify(Database::PoolTimedOut),
            classify(anyhow::Error::from(Database::PoolTimedOut)),
            classify(Err::<(), _>(Database::PoolTimedOut).context("charging").context("handling").unwrap_err()),
            classify(io::Error::other(Database::PoolTimedOut)),
            classify(BoxError::from(Database::PoolTimedOut)),
        ];
        for failure in &failures {
            assert_eq!(failure.verdict, Some(Verdict::Unavailable));
            assert!(failure.error.ends_with("::Database"), "{}", failure.error);
        }
        assert_eq!(failures[2].message, "handling: charging: the pool timed out");
    }

    #[test]
    fn a_verdict_on_the_error_beats_the_rules_even_when_wrapped() {
        let error =
            Err::<(), _>(Database::PoolTimedOut).or_later(Duration::from_secs(3)).context("charging").unwrap_err();
        let failure = classify(error);
        assert_eq!((failure.verdict, failure.after), (Some(Verdict::Later), Some(Duration::from_secs(3))));
        assert_eq!(failure.message, "charging: the pool timed out");
    }

    #[test]
    fn io_errors_have_defaults_except_in_a_decoder() {
        let fallback = |kind: io::ErrorKind| classify(Database::Io(kind.into())).fallback;
        assert_eq!(fallback(io::ErrorKind::ConnectionReset), Verdict::Transient);
        assert_eq!(fallback(io::ErrorKind::ConnectionRefused), Verdict::Unavailable);
        assert_eq!(fallback(io::ErrorKind::TimedOut), Verdict::Retry);
        let from_decoder = Raised::in_decoder(io::Error::from(io::ErrorKind::Interrupted));
        assert_eq!(Policy::default().classify(&from_decoder).fallback, Verdict::Invalid);
    }

    #[test]
    fn boxed_errors_are_named_without_quoting_their_text() {
        assert_eq!(classify(anyhow::Error::from("x".parse::<u8>().unwrap_err())).error, "ParseIntError");
        assert_eq!(classify(anyhow::anyhow!("Customer 7 is unknown")).error, "Error");
        assert_eq!(classify("Plain text").error, "Error");
    }

    #[test]
    fn json_errors_do_not_log_the_value_that_they_quote() {
        let failure = classify(anyhow::Error::from(serde_json::from_str::<u8>(r#""4111-1111""#).unwrap_err()));
        assert!(failure.message.contains("4111-1111"));
        assert_eq!(failure.to_string(), "serde_json::Error");
    }
}
