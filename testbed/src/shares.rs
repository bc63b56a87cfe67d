//! What Kafka's own tool shows of a share group.

use anyhow::Result;

/// One partition's state, as the share coordinator has stored it.
#[derive(Clone, Copy, Debug)]
pub struct ShareOffsets {
    /// The start offset as it was before the latest write of the state, which is why it may trail the leader's.
    pub start: Option<i64>,
    /// How many records are neither acknowledged nor archived.
    pub lag: Option<i64>,
}

/// Each partition's state, in no order. A figure is `None` until the first write.
pub fn share_offsets(brokers: &str, group: &str) -> Result<Vec<ShareOffsets>> {
    let arguments = ["--describe", "--offsets", "--group", group];
    let printed = crate::java::tool("consumer.group.ShareGroupCommand", brokers, &arguments)?;
    let read = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [name, _, _, start, lag] if name == group => {
            Some(ShareOffsets { start: start.parse().ok(), lag: lag.parse().ok() })
        }
        _ => None,
    };
    Ok(printed.lines().filter_map(read).collect())
}

/// Whether the group has nothing left to deliver.
pub fn is_share_drained(brokers: &str, group: &str) -> Result<bool> {
    let offsets = share_offsets(brokers, group)?;
    Ok(!offsets.is_empty() && offsets.iter().all(|partition| partition.lag == Some(0)))
}
