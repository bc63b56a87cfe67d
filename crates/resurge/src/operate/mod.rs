//! What operators do to a group and its dead letters. The `resurge` commands are thin layers over this.
//!
//! Every call here blocks, apart from [`Trial`]'s. None joins a group or moves its offsets.
//!
//! ```no_run
//! use resurge::Config;
//! use resurge::operate::{DeadLetters, Group, Scope, Selection, audit};
//!
//! let config = Config::from_file("resurge.toml")?;
//! let group = Group::connect(&config)?;
//! println!("{}", group.status()?.state);
//! group.execute(&group.pause(Scope::default(), None)?, audit(Some("a bad deploy")))?;
//!
//! for cause in DeadLetters::open(&config, None)?.summary(&Selection::default())?.causes {
//!     println!("{} {}: {}", cause.id, cause.error, cause.tally.open);
//! }
//! # Ok::<(), resurge::Error>(())
//! ```

mod catalog;
mod cluster;
mod doctor;
mod export_file;
mod group;
mod letters;
mod orders;
mod outcomes;
mod records;
mod redrive;
mod scan;
mod sender;
mod state_log;
mod tiers;
mod trial;

use std::time::{SystemTime, UNIX_EPOCH};

pub use catalog::{Catalog, Page};
pub use doctor::{Check, Grade, doctor};
pub use export_file::ExportFile;
pub use group::Group;
pub use letters::DeadLetters;
pub use orders::{Proposal, Receipt};
pub use records::{Fate, Shown, Step};
pub use redrive::{Ending, Redrive, RedrivePlan, Redriven};
pub use resurge_core::control::{Audit, Command, Order, Position, Scope};
pub use resurge_core::letters::{
    Account, Cause, CauseId, CauseSummary, Cursor, Format, Letter, Outcomes, Place, Selection, State, Summary, Tally,
    Trend,
};
pub use resurge_core::overview::{Condition, Overview, PartitionOverview};
pub use resurge_core::record::Payload;
use resurge_core::time::Time;
pub(crate) use scan::Scan;
pub(crate) use sender::Sender;
pub use trial::{Trial, Tried};

/// How far a long operation has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// What it is doing.
    pub doing: &'a str,
    /// How much of that is done.
    pub done: u64,
    /// How much there is.
    pub total: u64,
}

/// The time by this machine's clock.
pub fn now() -> Time {
    Time::from_epoch(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default())
}

/// Says that this user of this host makes a change now.
pub fn audit(reason: Option<&str>) -> Audit {
    let user = std::env::var("SUDO_USER").ok().or_else(|| whoami::username().ok()).unwrap_or("unknown".to_owned());
    Audit { by: format!("{user}@{}", host()), at: now().millis(), reason: reason.map(str::to_owned) }
}

pub(crate) fn host() -> String {
    whoami::hostname().unwrap_or("unknown".to_owned())
}
