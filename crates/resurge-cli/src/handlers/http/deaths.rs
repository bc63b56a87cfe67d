//! Tells a service that has died from a connection that was merely reset.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use hyper::Uri;
use tokio::net::TcpStream;

/// A dying process closes all its sockets within about this long.
const GRACE: Duration = Duration::from_millis(20);

/// A host that doesn't answer within this long isn't known to be dead.
const CONNECT_LIMIT: Duration = Duration::from_millis(250);

pub(super) struct Coroner {
    address: (String, u16),
    answers: AtomicU64,
    resets: AtomicU64,
    /// The resets whose grace hasn't run out.
    recent_resets: AtomicU64,
}

impl Coroner {
    pub fn new(uri: &Uri) -> Self {
        let port = uri.port_u16().unwrap_or(if uri.scheme_str() == Some("https") { 443 } else { 80 });
        let address = (uri.host().unwrap_or_default().trim_matches(['[', ']']).to_owned(), port);
        Self { address, answers: AtomicU64::new(0), resets: AtomicU64::new(0), recent_resets: AtomicU64::new(0) }
    }

    pub fn note_answer(&self) {
        self.answers.fetch_add(1, Relaxed);
    }

    /// A call was reset. The service has died if it answers nothing more, and resets other calls or refuses to connect.
    pub async fn has_died(&self) -> bool {
        let resets = self.resets.fetch_add(1, Relaxed) + 1;
        let had_company = self.recent_resets.fetch_add(1, Relaxed) > 0;
        let recent = Recent(&self.recent_resets);
        // Answers that were on their way still arrive.
        tokio::time::sleep(GRACE / 2).await;
        let answers = self.answers.load(Relaxed);
        tokio::time::sleep(GRACE / 2).await;
        drop(recent);
        if self.answers.load(Relaxed) > answers {
            return false;
        }
        let is_refused = async {
            matches!(tokio::time::timeout(CONNECT_LIMIT, TcpStream::connect(&self.address)).await, Ok(Err(_)))
        };
        had_company || self.resets.load(Relaxed) > resets || is_refused.await
    }
}

/// Counts down even if the call is cancelled.
struct Recent<'a>(&'a AtomicU64);

impl Drop for Recent<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
