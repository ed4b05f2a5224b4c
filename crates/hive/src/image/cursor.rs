//! Where the reading of a source stands, and what is still to be synced.
//!
//! Checkpoints and dumps store these types as JSON, so their serde names may not change.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use txferry_core::{Error, Scope};

use super::{Repair, SyncExtent, SyncLevel, is_default};
use crate::model::TableName;

/// With more partitions than this a cursor names their whole table, so that it stays small.
const MAX_PARTITIONS: usize = 32;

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
    /// How far the bootstrap has come.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sweep: Sweep,
    /// For an open transaction and a table: the partitions that events have named since it took its
    /// write id there. Without an entry, they are not known.
    #[serde(default, skip_serializing_if = "is_default")]
    pub written: Vec<(u64, TableName, BTreeSet<String>)>,
    /// The parts whose committed files may still grow, which the next scan lists again.
    #[serde(default, skip_serializing_if = "is_default")]
    pub growing: Vec<(TableName, SyncExtent)>,
    /// What could not be read. Each scan tries again.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unread: Vec<Unread>,
}

/// A bootstrap that takes the tables a few at a time, in the order of their names.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sweep {
    /// The last name that it has passed.
    pub after: Option<TableName>,
    /// The materialized views that it has passed over. They come last, after their tables.
    pub views: BTreeSet<TableName>,
    /// The policies from before they were widened. The target has those tables already.
    pub copied: Option<Scope>,
    pub repair: Repair,
}

/// A table or a partition that is set aside until it can be read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unread {
    pub table: TableName,
    pub partition: Option<String>,
    pub reason: String,
    pub remedy: Option<String>,
    /// The repair that was due when it could not be read.
    pub repair: Repair,
}

impl Unread {
    pub fn new(table: &TableName, partition: Option<&str>, error: &Error, repair: Repair) -> Self {
        Self {
            table: table.clone(),
            partition: partition.map(str::to_owned),
            reason: error.to_string(),
            remedy: error.help().map(str::to_owned),
            repair: repair.max(Repair::Gap),
        }
    }

    pub fn object(&self) -> String {
        self.table.show(self.partition.as_deref())
    }

    /// What must be synced once it can be read.
    pub fn extent(&self) -> SyncExtent {
        match self.partition.as_deref() {
            None => SyncExtent::everything(self.repair),
            partition => SyncExtent {
                repair: self.repair,
                ..SyncExtent::of(partition, SyncLevel::Mirror)
            },
        }
    }
}

impl std::fmt::Display for Unread {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} is set aside: {}", self.object(), self.reason)
    }
}

impl Cursor {
    pub fn before_bootstrap(position: u64) -> Self {
        Self {
            position,
            needs_bootstrap: true,
            ..Self::default()
        }
    }

    /// Starts a bootstrap of the tables that the policies `before` did not cover.
    pub fn widen(&mut self, before: &Scope) {
        if !self.needs_bootstrap {
            self.sweep.copied = Some(before.clone());
        }
        self.sweep.after = None;
        self.needs_bootstrap = true;
    }

    /// Has every table read again, from the first.
    pub fn restart_bootstrap(&mut self) {
        (self.sweep.after, self.sweep.copied) = (None, None);
        self.needs_bootstrap = true;
    }

    /// Whether the bootstrap has yet to come to a table.
    pub fn awaits_bootstrap(&self, name: &TableName) -> bool {
        let Sweep {
            after,
            views,
            copied,
            ..
        } = &self.sweep;
        let is_copied = copied.as_ref().is_some_and(|it| it.contains(&name.path()));
        let is_ahead = after.as_ref().is_none_or(|after| name > after);
        self.needs_bootstrap && (views.contains(name) || (is_ahead && !is_copied))
    }

    pub fn is_reconciling(&self) -> bool {
        self.needs_bootstrap && self.sweep.repair >= Repair::Takeover
    }

    /// Leaves this much of a table for the next batch, beside what is pending already.
    pub fn add_pending(&mut self, table: &TableName, extent: &SyncExtent) {
        add_extent(&mut self.pending, table, extent);
    }

    pub fn add_growing(&mut self, table: &TableName, extent: &SyncExtent) {
        add_extent(&mut self.growing, table, extent);
    }

    /// Notes the partitions of an open write, unless they are many.
    pub fn add_written(&mut self, txn: u64, table: &TableName, partitions: &BTreeSet<String>) {
        if partitions.len() <= MAX_PARTITIONS {
            self.written.push((txn, table.clone(), partitions.clone()));
        }
    }

    pub fn add_unread(&mut self, mut unread: Unread) {
        let of_table = Vec::from_iter(self.unread.iter().filter(|it| it.table == unread.table));
        if of_table
            .iter()
            .any(|it| it.partition.is_none() || it.partition == unread.partition)
        {
            return;
        }
        if of_table.len() == MAX_PARTITIONS {
            unread.reason += &format!(", and over {MAX_PARTITIONS} partitions cannot be read");
            unread.partition = None;
        }
        if unread.partition.is_none() {
            self.unread.retain(|it| it.table != unread.table);
        }
        let key = (&unread.table, &unread.partition);
        let index = self
            .unread
            .partition_point(|it| (&it.table, &it.partition) < key);
        self.unread.insert(index, unread);
    }

    /// Whether everything up to the position has been synced, but for what cannot be read.
    pub fn is_settled(&self) -> bool {
        self.pending.is_empty() && !self.needs_bootstrap
    }
}

/// Adds to a list that is sorted by name.
fn add_extent(list: &mut Vec<(TableName, SyncExtent)>, table: &TableName, extent: &SyncExtent) {
    let index = match list.binary_search_by(|(name, _)| name.cmp(table)) {
        Ok(index) => index,
        Err(index) => {
            list.insert(index, (table.clone(), SyncExtent::default()));
            index
        }
    };
    let merged = &mut list[index].1;
    merged.merge(extent);
    if merged.partitions.len() > MAX_PARTITIONS {
        for level in std::mem::take(&mut merged.partitions).into_values() {
            merged.raise(None, level);
        }
    }
}
