//! The settings for taking a Spring Kafka consumer's place.

use serde::Deserialize;

/// `[retry.spring]`: how Spring has named its retry topics and their groups.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, default)]
#[non_exhaustive]
pub struct Spring {
    /// Spring's `topicSuffixingStrategy`. Default: by delay.
    pub suffix: Option<Suffix>,
    /// Spring's `sameIntervalTopicReuseStrategy`. Default: a single topic.
    pub reuse: Option<Reuse>,
    /// Which groups read the retry topics. Default: suffixed ones.
    pub groups: Option<Groups>,
}

impl Spring {
    /// These settings, with `base` filling the gaps.
    pub(crate) fn or(&self, base: &Self) -> Self {
        Self {
            suffix: self.suffix.or(base.suffix),
            reuse: self.reuse.or(base.reuse),
            groups: self.groups.or(base.groups),
        }
    }
}

/// What a retry topic's name ends in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Suffix {
    /// Its delay in milliseconds.
    Delay,
    /// Its place among the retry topics, from 0.
    Index,
}

/// How many retry topics equal delays get.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reuse {
    /// One for all.
    Single,
    /// One each.
    Multiple,
}

/// Which groups read the retry topics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Groups {
    /// Each has the group's name with its own suffix, as where the listener has a `groupId` or an `id`.
    Suffixed,
    /// The group itself, as where only the consumer's properties name it.
    Shared,
}

/// Which headers a dead letter gets beside resurge's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum LetterHeaders {
    /// No others.
    Resurge,
    /// The `kafka_dlt-*` of Spring's `DeadLetterPublishingRecoverer`.
    Spring,
}
