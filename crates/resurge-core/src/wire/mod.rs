//! What the HTTP and command handlers send and accept. `docs/handlers.md` describes both protocols.

pub mod child;
pub mod http;
pub mod json;

/// The most bytes in one answer, whether a line from a child or an HTTP body.
pub const ANSWER_BYTES_MAX: usize = 64 << 20;
