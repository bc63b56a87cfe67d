//! What the HTTP and command handlers send and accept. `docs/handlers.md` describes both protocols.

pub mod child;
pub mod http;
pub mod json;

/// The most bytes in one answer, whether a line from a child or an HTTP body.
pub const ANSWER_BYTES_MAX: usize = 64 << 20;

/// The failure of a call whose answer is larger than that.
pub fn too_large() -> crate::verdict::Failure {
    crate::verdict::Failure::new("MalformedAnswer", "the answer is larger than 64 MiB; emit less for one record")
}
