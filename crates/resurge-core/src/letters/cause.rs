//! What groups dead letters: the error's name, and its message with ids and numbers masked.

use std::fmt;
use std::str::FromStr;

use serde::{Serialize, Serializer};

use crate::record::stable_hash;

/// Only this much of a masked message tells causes apart. What follows is mostly a dump of the record.
const PATTERN_BYTES_MAX: usize = 160;

/// Only this much of a message is looked at.
const MESSAGE_BYTES_MAX: usize = 1024;

/// Names a cause, in every run and every release. It is written as eight hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CauseId(pub(crate) u32);

impl fmt::Display for CauseId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:08x}", self.0)
    }
}

impl FromStr for CauseId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let id = u32::from_str_radix(text.trim(), 16).ok().filter(|_| text.trim().len() == 8);
        id.map(Self).ok_or_else(|| format!("{text:?} is not a cause's id; `resurge dlt summary` lists them"))
    }
}

impl Serialize for CauseId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// One bug.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cause {
    /// Its id.
    pub id: CauseId,
    /// The first line of its messages, with `#` for what differs between records.
    pub pattern: String,
}

fn is_in_word(letter: char) -> bool {
    letter.is_alphanumeric() || matches!(letter, '_' | '-' | '.' | '@' | '+')
}

/// A number, an address, or anything with a digit in it; or so many hexadecimal letters that they are no word.
fn is_variable(word: &str) -> bool {
    word.bytes().any(|byte| byte.is_ascii_digit() || byte == b'@')
        || (word.len() >= 8 && word.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-'))
}

impl Cause {
    /// The cause of a failure with this error and this message.
    pub fn of(error: &str, message: &str) -> Self {
        let mut rest =
            message[..message.floor_char_boundary(MESSAGE_BYTES_MAX)].trim_start().lines().next().unwrap_or("");
        let mut pattern = String::with_capacity(rest.len().min(PATTERN_BYTES_MAX));
        // Where the latest mask ends, if no word has followed it. A list or a time then stays one mask.
        let mut masked_to = None;
        while !rest.is_empty() && pattern.len() < PATTERN_BYTES_MAX {
            let (between, after) = rest.split_at(rest.find(is_in_word).unwrap_or(rest.len()));
            let (word, after) = after.split_at(after.find(|letter| !is_in_word(letter)).unwrap_or(after.len()));
            match masked_to {
                Some(end) if is_variable(word) => pattern.truncate(end),
                _ if is_variable(word) => {
                    pattern.extend([between, "#"]);
                    masked_to = Some(pattern.len());
                }
                _ => {
                    pattern.extend([between, word]);
                    masked_to = None;
                }
            }
            rest = after;
        }
        pattern.truncate(pattern.floor_char_boundary(PATTERN_BYTES_MAX));
        pattern.truncate(pattern.trim_end().len());
        let hash = stable_hash([error.as_bytes(), &[0], pattern.as_bytes()]);
        Self { id: CauseId((hash ^ hash >> 32) as u32), pattern }
    }
}
