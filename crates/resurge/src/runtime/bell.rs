//! How librdkafka's threads and the workers wake the driver.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::task::AtomicWaker;
use resurge_kafka::Wake;

#[derive(Default)]
pub(crate) struct Bell {
    pub waker: AtomicWaker,
    records: AtomicBool,
    entries: AtomicBool,
    confirmations: AtomicBool,
}

impl Bell {
    pub fn for_records(self: &Arc<Self>) -> Wake {
        self.ringing(|bell| &bell.records)
    }

    pub fn for_entries(self: &Arc<Self>) -> Wake {
        self.ringing(|bell| &bell.entries)
    }

    pub fn for_confirmations(self: &Arc<Self>) -> Wake {
        self.ringing(|bell| &bell.confirmations)
    }

    fn ringing(self: &Arc<Self>, flag: fn(&Self) -> &AtomicBool) -> Wake {
        let bell = self.clone();
        Arc::new(move || {
            flag(&bell).store(true, Ordering::Release);
            bell.waker.wake();
        })
    }

    pub fn take_records(&self) -> bool {
        self.records.swap(false, Ordering::AcqRel)
    }

    pub fn take_entries(&self) -> bool {
        self.entries.swap(false, Ordering::AcqRel)
    }

    pub fn take_confirmations(&self) -> bool {
        self.confirmations.swap(false, Ordering::AcqRel)
    }
}
