mod kafka;
mod library;
mod member;
mod operator;
mod proxy;
mod server;

use std::sync::LazyLock;
pub use std::time::{Duration, Instant};

pub use kafka::*;
pub use library::*;
pub use member::*;
pub use operator::*;
pub use proxy::*;
pub use server::*;

pub static RUNTIME: LazyLock<tokio::runtime::Runtime> = LazyLock::new(|| tokio::runtime::Runtime::new().unwrap());

/// Long enough for a loaded machine. A test that passes never waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Quick retries, for a `[retry]` table.
pub const QUICK: &str = "initial = '20ms'\nmax = '100ms'";

#[track_caller]
pub fn eventually(what: &str, condition: impl FnMut() -> bool) {
    assert!(testbed::process::wait_until(PATIENCE, condition), "still waiting until {what}");
}

pub fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub fn sleep_ms(count: u64) {
    std::thread::sleep(millis(count));
}

pub fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes
}
