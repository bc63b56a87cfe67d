//! The steps of a transaction. Each blocks, for a limited time, while another thread polls the [`Producer`].
//!
//! [`Producer`]: crate::Producer

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use rdkafka::types::{RDKafkaErrorCode, RDKafkaRespErr as Code};
use rdkafka_sys as sys;
use resurge_core::engine::{
    Commit, CommitErrorKind, PartitionId, TransactionError, TransactionErrorKind as Kind, TransactionStep,
};

use crate::Lookup;
use crate::consumer::{Shared, commit_error};
use crate::native::{Client, NO_ERROR, millis, string};

/// After a write has failed, librdkafka retries those behind it until they time out, unless it is asked again.
const SLICE: Duration = Duration::from_millis(50);

type Stepped = Result<(), TransactionError>;

/// Takes the steps of one producer's transactions, for a process that is a member of one group or several.
#[derive(Clone)]
pub struct Transactor {
    pub(crate) client: Arc<Client>,
    pub(crate) members: Arc<[Lookup]>,
    pub(crate) timeout: Duration,
}

impl Transactor {
    /// Takes a step, and if it succeeds begins the next transaction, which the brokers hear of with its first request.
    pub fn take(&self, step: &TransactionStep) -> Stepped {
        let (client, timeout) = (self.client.native_ptr(), millis(self.timeout));
        match step {
            // SAFETY: the client is live, and the error is ours.
            TransactionStep::Start { .. } => unsafe { judge(sys::rd_kafka_init_transactions(client, 2 * timeout))? },
            TransactionStep::Commit(commits) => self.add_offsets(commits).and_then(|()| self.commit(false))?,
            TransactionStep::CommitAgain => self.commit(true)?,
            TransactionStep::Abort => self.abort()?,
        }
        // If this fails, so does whatever comes next. The step itself has succeeded.
        self.begin().ok();
        Ok(())
    }

    fn begin(&self) -> Stepped {
        // SAFETY: the client is live, and the error is ours.
        unsafe { judge(sys::rd_kafka_begin_transaction(self.client.native_ptr())) }
    }

    fn add_offsets(&self, commits: &[(PartitionId, Commit)]) -> Stepped {
        let client = self.client.native_ptr();
        // Writes end first, so that whatever the commit then meets is its own.
        let deadline = Instant::now() + 2 * self.timeout;
        // SAFETY: the client is live.
        while unsafe { sys::rd_kafka_flush(client, millis(SLICE)) } != NO_ERROR {
            self.failure().map_or(Ok(()), |(_, failure)| Err(failure))?;
            if Instant::now() >= deadline {
                return Err(error(Kind::Network, "its writes are still unconfirmed"));
            }
        }
        self.members.iter().try_for_each(|Lookup(member)| {
            let own = Vec::from_iter(commits.iter().filter(|(id, _)| member.reads(*id)).cloned());
            if own.is_empty() { Ok(()) } else { self.add_offsets_of(member, &own) }
        })
    }

    fn add_offsets_of(&self, member: &Shared, commits: &[(PartitionId, Commit)]) -> Stepped {
        let timeout = millis(self.timeout);
        let membership = member.membership().ok_or_else(|| error(Kind::Evicted, "this member is out of the group"))?;
        let (offsets, producer, (sender, answer)) = (member.offsets(commits), self.client.clone(), mpsc::channel());
        // librdkafka never returns from this if its search for the group's coordinator fails, whatever the timeout.
        std::thread::spawn(move || {
            // SAFETY: the client, the list and the membership are live, and librdkafka copies both. The error is ours.
            sender.send(unsafe {
                judge(sys::rd_kafka_send_offsets_to_transaction(
                    producer.native_ptr(),
                    offsets.ptr(),
                    membership.ptr(),
                    timeout,
                ))
            })
        });
        answer
            .recv_timeout(self.timeout.mul_f64(1.5))
            .unwrap_or_else(|_| Err(error(Kind::Network, "the group hasn't answered for its offsets")))
    }

    fn commit(&self, is_repeat: bool) -> Stepped {
        // SAFETY: the client is live, and the error is ours. It is null or live until `judge` destroys it.
        unsafe {
            let error = sys::rd_kafka_commit_transaction(self.client.native_ptr(), millis(self.timeout));
            let is_retriable = sys::rd_kafka_error_is_retriable(error) != 0;
            let code = sys::rd_kafka_error_code(error);
            // That is librdkafka's word for a failed write, over which it doesn't ask the coordinator.
            let may_have_committed = is_repeat || code != Code::RD_KAFKA_RESP_ERR__INCONSISTENT;
            judge(error).map_err(|error| {
                let kind = match code {
                    _ if is_retriable => Kind::CommitTimeout,
                    // That is how some brokers answer the commit of a transaction that has timed out.
                    Code::RD_KAFKA_RESP_ERR_INVALID_TXN_STATE => Kind::Fenced,
                    _ => error.kind,
                };
                TransactionError { kind, may_have_committed, ..error }
            })
        }
    }

    /// Why the transaction has failed, if it has. Only a call that librdkafka refuses shows that.
    fn failure(&self) -> Option<(RDKafkaErrorCode, TransactionError)> {
        // SAFETY: the client is live, and the error is ours. It is null or live until `judge` destroys it.
        unsafe {
            let error = sys::rd_kafka_begin_transaction(self.client.native_ptr());
            let code = sys::rd_kafka_error_code(error).into();
            judge(error).err().filter(|_| code != RDKafkaErrorCode::State).map(|error| (code, error))
        }
    }

    fn abort(&self) -> Stepped {
        use RDKafkaErrorCode::{OperationNotAttempted, UnknownTopicOrPartition};
        let denial = match self.failure() {
            // The coordinator has no transaction to abort, and only a new producer learns at once which topic is gone.
            Some((UnknownTopicOrPartition | OperationNotAttempted, cause)) => return Err(cause),
            Some((_, cause)) if cause.kind == Kind::ExpiredId => return Err(cause),
            failure => failure.map(|(_, cause)| cause).filter(|cause| cause.kind == Kind::Denied),
        };
        let deadline = Instant::now() + self.timeout;
        loop {
            // SAFETY: the client is live, and the error is ours.
            match unsafe { judge(sys::rd_kafka_abort_transaction(self.client.native_ptr(), millis(SLICE))) } {
                Err(error) if error.kind == Kind::Network && Instant::now() < deadline => {
                    std::thread::sleep(SLICE / 10)
                }
                aborted => return denial.map_or(aborted, Err),
            }
        }
    }
}

fn error(kind: Kind, text: &str) -> TransactionError {
    TransactionError { kind, text: text.to_owned(), may_have_committed: false }
}

/// # Safety
/// `error` is null or an error object that the caller owns.
unsafe fn judge(error: *mut sys::rd_kafka_error_t) -> Stepped {
    if error.is_null() {
        return Ok(());
    }
    // SAFETY: the caller's promise.
    let (code, text, is_retriable) = unsafe {
        let read = (
            sys::rd_kafka_error_code(error),
            string(sys::rd_kafka_error_string(error)).unwrap_or_default(),
            sys::rd_kafka_error_is_retriable(error) != 0,
        );
        sys::rd_kafka_error_destroy(error);
        read
    };
    use RDKafkaErrorCode::*;
    let kind = match (code.into(), commit_error(code).kind) {
        // librdkafka has one code for both.
        (Fenced | InvalidProducerEpoch, _) if text.starts_with("ProduceRequest") => Kind::InvalidEpoch,
        (Fenced | InvalidProducerEpoch | ProducerFenced, _) => Kind::Fenced,
        (InvalidProducerIdMapping | UnknownProducerId, _) => Kind::ExpiredId,
        (TransactionalIdAuthorizationFailed | ClusterAuthorizationFailed, _) => Kind::Denied,
        (TopicAuthorizationFailed | GroupAuthorizationFailed, _) => Kind::Denied,
        (InvalidTransactionTimeout | UnsupportedFeature | UnsupportedForMessageFormat, _) => Kind::Unsupported,
        (_, CommitErrorKind::TooLarge) => Kind::Unsupported,
        (_, CommitErrorKind::Fenced) => Kind::Evicted,
        (_, CommitErrorKind::Rebalancing) => Kind::Rebalancing,
        (OperationTimedOut | RequestTimedOut | BrokerTransportFailure, _) => Kind::Network,
        (NotCoordinator | CoordinatorNotAvailable | CoordinatorLoadInProgress, _) => Kind::Network,
        _ if is_retriable => Kind::Network,
        _ => Kind::Abortable,
    };
    Err(TransactionError { kind, text, may_have_committed: false })
}
