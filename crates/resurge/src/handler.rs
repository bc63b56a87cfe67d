//! The kinds of handler, reduced to one form.

use std::pin::Pin;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use resurge_core::record::Delivery;
use tokio::task::AbortHandle;

use crate::classify::Raised;
use crate::{BoxError, Decode, Failure, Output, Record, Verdict};

pub(crate) type CallResult = Result<Vec<Output>, Raised>;
pub(crate) type CallFuture = Pin<Box<dyn Future<Output = CallResult> + Send>>;
pub(crate) type BatchFuture = Pin<Box<dyn Future<Output = BatchResult> + Send>>;

/// How a call with a batch has ended.
pub(crate) struct BatchResult {
    /// The records that didn't decode and were left out of the call, by their places in the batch.
    pub undecoded: Vec<(usize, Raised)>,
    /// The answers for the others, or the failure of them all.
    pub answers: Result<Option<Vec<CallResult>>, Raised>,
}

/// What a handler returns when it succeeds: nothing, or records to emit.
#[diagnostic::on_unimplemented(
    message = "a handler can't return `{Self}` when it succeeds",
    note = "return `()`, an `Output`, an `Option<Output>` or a `Vec<Output>`"
)]
pub trait Emit: 'static {
    /// The records to emit.
    fn outputs(self) -> Vec<Output>;
}

impl Emit for () {
    fn outputs(self) -> Vec<Output> {
        Vec::new()
    }
}

impl Emit for Output {
    fn outputs(self) -> Vec<Output> {
        vec![self]
    }
}

impl Emit for Option<Output> {
    fn outputs(self) -> Vec<Output> {
        Vec::from_iter(self)
    }
}

impl Emit for Vec<Output> {
    fn outputs(self) -> Vec<Output> {
        self
    }
}

/// What a batch handler returns when the batch doesn't fail as a whole.
///
/// `()` says that every record was handled. A `Vec` has a `Result` for each record, in the batch's order.
#[diagnostic::on_unimplemented(
    message = "a batch handler can't return `{Self}` when it succeeds",
    note = "return `()` if all records were handled, or a `Vec` with a `Result` for each"
)]
pub trait Answers: 'static {
    /// What a record that was handled returns.
    type Handled: Emit;
    /// What one that failed returns.
    type Error: Into<BoxError> + 'static;

    /// Each record's result; `None` if all were handled, and emit nothing.
    fn each(self) -> Option<Vec<Result<Self::Handled, Self::Error>>>;
}

impl Answers for () {
    type Handled = ();
    type Error = BoxError;

    fn each(self) -> Option<Vec<Result<(), BoxError>>> {
        None
    }
}

impl<O: Emit, E: Into<BoxError> + 'static> Answers for Vec<Result<O, E>> {
    type Handled = O;
    type Error = E;

    fn each(self) -> Option<Self> {
        Some(self)
    }
}

/// A handler of any kind, for [`crate::Consumer::topic_handler`].
#[derive(Clone)]
pub struct Handler {
    pub(crate) kind: Kind,
    pub(crate) keeps_own_time: bool,
}

#[derive(Clone)]
pub(crate) enum Kind {
    Single(Arc<dyn Fn(Delivery) -> Result<CallFuture, Raised> + Send + Sync>),
    Batch(Arc<dyn Fn(Delivery, Vec<Delivery>) -> BatchFuture + Send + Sync>),
}

impl Handler {
    /// An async function. It must not block its thread, which other calls share.
    pub fn new<T, F, O, E>(handle: impl Fn(Record<T>) -> F + Send + Sync + 'static) -> Self
    where
        T: Decode,
        F: Future<Output = Result<O, E>> + Send + 'static,
        O: Emit,
        E: Into<BoxError> + 'static,
    {
        Self::from_call(move |delivery| Ok(Box::pin(handle(decode(delivery)?).map(settle))))
    }

    /// An async function whose values are decoded by `decoder`, which gets `None` for a tombstone.
    ///
    /// A decoder's error is `invalid`, unless it has a verdict of its own or a rule matches it.
    pub fn decoding<T, D, F, O, E>(
        decoder: impl Fn(Option<&[u8]>) -> Result<T, D> + Send + Sync + 'static,
        handle: impl Fn(Record<T>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        D: Into<BoxError> + 'static,
        F: Future<Output = Result<O, E>> + Send + 'static,
        O: Emit,
        E: Into<BoxError> + 'static,
    {
        Self::from_call(move |delivery| {
            let value = decoder(delivery.record.payload.value()).map_err(Raised::in_decoder)?;
            Ok(Box::pin(handle(Record::new(value, delivery)).map(settle)))
        })
    }

    /// A function that may block. It runs on tokio's blocking threads.
    ///
    /// A thread can't be cancelled, so like a remote call, one that has timed out may still be running.
    pub fn blocking<T, O, E>(handle: impl Fn(Record<T>) -> Result<O, E> + Send + Sync + 'static) -> Self
    where
        T: Decode,
        O: Emit,
        E: Into<BoxError> + 'static,
    {
        let handle = Arc::new(handle);
        Self::from_call(move |delivery| {
            let handle = handle.clone();
            let task = tokio::task::spawn_blocking(move || settle(handle(decode(delivery)?)));
            let guard = AbortOnDrop(task.abort_handle());
            Ok(Box::pin(async move {
                let _guard = guard;
                match task.await {
                    Ok(result) => result,
                    Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
                    // The runtime is shutting down, which is no failure of the record.
                    Err(_) => std::future::pending().await,
                }
            }))
        })
    }

    /// An async function that takes up to `handler.batch` records of one partition, no two of them with the same key.
    /// In a share group, records that are retried may come from several.
    ///
    /// If it fails as a whole, the batch is split until the record at fault stands alone, and the others use no attempt.
    pub fn batch<T, F, A, E>(handle: impl Fn(Vec<Record<T>>) -> F + Send + Sync + 'static) -> Self
    where
        T: Decode,
        F: Future<Output = Result<A, E>> + Send + 'static,
        A: Answers,
        E: Into<BoxError> + 'static,
    {
        Self::batch_decoding(|value| value.map_or_else(T::tombstone, T::decode), handle)
    }

    /// As [`Handler::batch`], with a decoder as in [`Handler::decoding`]. A record that doesn't decode is left out.
    pub fn batch_decoding<T, D, F, A, E>(
        decoder: impl Fn(Option<&[u8]>) -> Result<T, D> + Send + Sync + 'static,
        handle: impl Fn(Vec<Record<T>>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        D: Into<BoxError> + 'static,
        F: Future<Output = Result<A, E>> + Send + 'static,
        A: Answers,
        E: Into<BoxError> + 'static,
    {
        let call = move |first: Delivery, rest: Vec<Delivery>| -> BatchFuture {
            let (mut records, mut undecoded) = (Vec::with_capacity(1 + rest.len()), Vec::new());
            for (place, delivery) in [first].into_iter().chain(rest).enumerate() {
                match decoder(delivery.record.payload.value()) {
                    Ok(value) => records.push(Record::new(value, delivery)),
                    Err(error) => undecoded.push((place, Raised::in_decoder(error))),
                }
            }
            let count = records.len();
            let call = (count > 0).then(|| handle(records).map(move |result| settle_batch(result, count)));
            Box::pin(
                OptionFuture::from(call).map(|answers| BatchResult { undecoded, answers: answers.unwrap_or(Ok(None)) }),
            )
        };
        Self { kind: Kind::Batch(Arc::new(call)), keeps_own_time: false }
    }

    pub(crate) fn takes_batches(&self) -> bool {
        matches!(self.kind, Kind::Batch(_))
    }

    /// Leaves `handler.timeout` to the handler, for one that queues calls and knows when each really begins.
    pub fn keeping_own_time(self) -> Self {
        Self { keeps_own_time: true, ..self }
    }

    fn from_call(call: impl Fn(Delivery) -> Result<CallFuture, Raised> + Send + Sync + 'static) -> Self {
        Self { kind: Kind::Single(Arc::new(call)), keeps_own_time: false }
    }
}

#[inline]
fn decode<T: Decode>(delivery: Delivery) -> Result<Record<T>, Raised> {
    let value = delivery.record.payload.value().map_or_else(T::tombstone, T::decode);
    Ok(Record::new(value.map_err(Raised::in_decoder)?, delivery))
}

#[inline]
fn settle<O: Emit, E: Into<BoxError> + 'static>(result: Result<O, E>) -> CallResult {
    result.map(O::outputs).map_err(Raised::new)
}

fn settle_batch<A: Answers, E: Into<BoxError> + 'static>(
    result: Result<A, E>,
    count: usize,
) -> Result<Option<Vec<CallResult>>, Raised> {
    match result.map_err(Raised::new)?.each() {
        // One that is left out would shift the rest, so none can be believed.
        Some(each) if each.len() != count => {
            let message = format!("a batch of {count} records got {} results; return one for each", each.len());
            Err(Raised::new(Failure::new("MalformedAnswer", message).verdict(Verdict::Retry)))
        }
        each => Ok(each.map(|each| each.into_iter().map(settle).collect())),
    }
}

/// Keeps a blocking call that is cancelled while it waits for a thread from ever starting.
struct AbortOnDrop(AbortHandle);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}
