//! How much of a table must be synced, and how far the target's copy can be trusted.
//!
//! Checkpoints and dumps store these types as JSON, so their serde names may not change.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::is_default;

/// How much work it takes to bring a folder of the target up to date. Each level includes the
/// ones before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SyncLevel {
    /// Nothing has happened in the folder.
    #[default]
    Keep,
    /// In a transactional table, the writes that have just ended are added. In any other table
    /// this is the same as `Mirror`.
    Add,
    /// The target gets the source's files, and loses all others.
    Mirror,
    /// As `Mirror`, but every file is copied, because an old file may have the name, size and time
    /// of a new one.
    Replace,
}

/// Why the target's table may differ in ways that no event tells. Each step includes the ones
/// before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Repair {
    #[default]
    None,
    /// It has missed changes. Its write ids are checked, and a file that has the right size but
    /// not the very same time is compared byte for byte.
    Gap,
    /// It may be someone else's, and becomes this replication's.
    Takeover,
    /// Every file that has the right size is compared byte for byte.
    Bytes,
}

/// How much of a table must be synced, beside its definition.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SyncExtent {
    /// The level of the table's own folder, or the least level of every partition.
    pub all: SyncLevel,
    pub partitions: BTreeMap<String, SyncLevel>,
    pub constraints: bool,
    /// The statistics of its columns.
    #[serde(default, skip_serializing_if = "is_default")]
    pub statistics: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub repair: Repair,
}

impl SyncExtent {
    /// Every folder of the table, and its constraints.
    pub fn whole() -> Self {
        Self {
            constraints: true,
            ..Self::of(None, SyncLevel::Mirror)
        }
    }

    /// All that is carried of a table.
    pub fn everything(repair: Repair) -> Self {
        Self {
            statistics: true,
            repair,
            ..Self::whole()
        }
    }

    /// One partition at this level. Without a partition, every folder of the table.
    pub fn of(partition: Option<&str>, level: SyncLevel) -> Self {
        let mut extent = Self::default();
        extent.raise(partition, level);
        extent
    }

    /// Gives a partition at least this level. Without a partition, every folder of the table.
    pub fn raise(&mut self, partition: Option<&str>, level: SyncLevel) {
        let current = match partition {
            Some(name) => self.partitions.entry(name.to_owned()).or_default(),
            None => &mut self.all,
        };
        *current = level.max(*current);
    }

    pub fn merge(&mut self, other: &SyncExtent) {
        self.raise(None, other.all);
        for (name, level) in &other.partitions {
            self.raise(Some(name), *level);
        }
        self.constraints |= other.constraints;
        self.statistics |= other.statistics;
        self.repair = self.repair.max(other.repair);
    }

    pub fn level_of(&self, partition: &str) -> SyncLevel {
        let own = self.partitions.get(partition).copied().unwrap_or_default();
        self.all.max(own)
    }
}
