//! Where the reading of a source stands, and what is still to be synced.
//!
//! Checkpoints and dumps store these types as JSON, so their serde names may not change.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::model::TableName;

/// All that must be remembered of a source to go on reading it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    /// The id of the last notification that has been dealt with.
    pub position: u64,
    /// The open transactions, with the write id that each has in each table.
    pub open: BTreeMap<u64, Vec<(TableName, u64)>>,
    /// The tables that the next batch must sync even if no event names them, sorted by name.
    /// Usually they changed while they were being copied.
    #[serde(rename = "owed")]
    pub pending: Vec<(TableName, SyncExtent)>,
    /// The bootstrap has not finished.
    #[serde(rename = "owes_everything")]
    pub needs_bootstrap: bool,
}

impl Cursor {
    pub fn before_bootstrap(position: u64) -> Self {
        Self {
            position,
            needs_bootstrap: true,
            ..Self::default()
        }
    }

    /// Leaves this much of a table for the next batch, beside what is pending already.
    pub fn add_pending(&mut self, table: &TableName, extent: &SyncExtent) {
        /// With more partitions than this the whole table is pending, so that a cursor stays small.
        const MAX_PARTITIONS: usize = 32;
        let index = match self.pending.binary_search_by(|(name, _)| name.cmp(table)) {
            Ok(index) => index,
            Err(index) => {
                let entry = (table.clone(), SyncExtent::default());
                self.pending.insert(index, entry);
                index
            }
        };
        let pending = &mut self.pending[index].1;
        pending.merge(extent);
        if pending.partitions.len() > MAX_PARTITIONS {
            for level in std::mem::take(&mut pending.partitions).into_values() {
                pending.raise(None, level);
            }
        }
    }

    /// Whether everything up to the position has been synced.
    pub fn is_settled(&self) -> bool {
        self.pending.is_empty() && !self.needs_bootstrap
    }
}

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

/// How much of a table must be synced, beside its definition.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SyncExtent {
    /// The level of the table's own folder, or the least level of every partition.
    pub all: SyncLevel,
    pub partitions: BTreeMap<String, SyncLevel>,
    pub constraints: bool,
}

impl SyncExtent {
    /// Every folder of the table, and its constraints.
    pub fn whole() -> Self {
        Self {
            constraints: true,
            ..Self::of(None, SyncLevel::Mirror)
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
    }

    pub fn level_of(&self, partition: &str) -> SyncLevel {
        let own = self.partitions.get(partition).copied().unwrap_or_default();
        self.all.max(own)
    }
}
