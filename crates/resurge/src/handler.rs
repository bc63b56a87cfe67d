//! The kinds of handler, reduced to one form.

use std::pin::Pin;
use std::sync::Arc;

use futures_util::FutureExt;
use resurge_core::record::Delivery;
use tokio::task::AbortHandle;

use crate::classify::Raised;
use crate::{BoxError, Decode, Output, Record};

pub(crate) type CallResult = Result<Vec<Output>, Raised>;
pub(crate) type CallFuture = Pin<Box<dyn Future<Output = CallResult> + Send>>;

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

/// A handler of any kind, for [`crate::Consumer::topic_handler`].
#[derive(Clone)]
pub struct Handler {
    pub(crate) call: Arc<dyn Fn(Delivery) -> Result<CallFuture, Raised> + Send + Sync>,
    pub(crate) keeps_own_time: bool,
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

    /// Leaves `handler.timeout` to the handler, for one that queues calls and knows when each really begins.
    pub fn keeping_own_time(self) -> Self {
        Self { keeps_own_time: true, ..self }
    }

    fn from_call(call: impl Fn(Delivery) -> Result<CallFuture, Raised> + Send + Sync + 'static) -> Self {
        Self { call: Arc::new(call), keeps_own_time: false }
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

/// Keeps a blocking call that is cancelled while it waits for a thread from ever starting.
struct AbortOnDrop(AbortHandle);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}
