//! mimalloc, which serves librdkafka's allocations too, where it gains most. The benchmarks share this file.

use mimalloc::sys::{mi_option_generic_collect, mi_option_purge_delay};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Has freed pages given back soon. By default they are kept for seconds, and a thread looks for them only every
/// 10,000 slow allocations, which with large records can double the process's size.
pub fn tune() {
    mimalloc::option_set(mi_option_purge_delay, 6);
    mimalloc::option_set(mi_option_generic_collect, 100);
}
