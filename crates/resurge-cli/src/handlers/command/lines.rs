//! Reads a child's output by lines, without letting one line take any amount of memory.

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};

pub(super) struct Lines<R> {
    reader: BufReader<R>,
    line: Vec<u8>,
    limit: usize,
}

pub(super) struct Line<'a> {
    /// The line, up to the limit.
    pub bytes: &'a [u8],
    /// Whether it ended in a newline within the limit.
    pub is_whole: bool,
    /// Whether it reached the limit without one.
    pub is_too_long: bool,
}

impl<R: AsyncRead + Unpin> Lines<R> {
    pub fn new(output: R, limit: usize) -> Self {
        Self { reader: BufReader::with_capacity(64 * 1024, output), line: Vec::new(), limit }
    }

    /// `None` once the pipe is closed.
    pub async fn next(&mut self) -> Option<Line<'_>> {
        self.line.clear();
        (&mut self.reader)
            .take(self.limit as u64)
            .read_until(b'\n', &mut self.line)
            .await
            .ok()
            .filter(|&read| read > 0)?;
        let is_whole = self.line.ends_with(b"\n");
        let mut rest = Vec::new();
        while !is_whole && !rest.ends_with(b"\n") {
            rest.clear();
            if (&mut self.reader).take(64 * 1024).read_until(b'\n', &mut rest).await.unwrap_or(0) == 0 {
                break;
            }
        }
        Some(Line {
            bytes: self.line.trim_ascii_end(),
            is_whole,
            is_too_long: !is_whole && self.line.len() == self.limit,
        })
    }
}
