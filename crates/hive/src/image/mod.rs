//! An image: what a batch of events has changed, as the source has it after the batch.
//!
//! It is all that a target is given, whether it comes straight from the source or through a dump.
//! It states how things must be and not what to do, so applying it twice, or after half of it, ends
//! the same as applying it once. Names are the source's. `docs/formats.md` describes how it is
//! stored.

pub mod acid;
pub mod merge;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::model::Constraint;
use crate::model::names::TableName;
use crate::thrift::{Packed, Struct};

/// Where the reading of a source stands, and all that must be remembered to go on from there.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    /// The id of the last notification that has been dealt with.
    pub position: u64,
    /// Open transactions, with the write id that each has in each table.
    pub open: BTreeMap<u64, Vec<(TableName, u64)>>,
    /// What changed while it was being copied, and must be looked at again.
    pub owed: Vec<(TableName, SyncExtent)>,
    /// The bootstrap has not finished.
    pub owes_everything: bool,
}

/// How closely a folder's files must be looked at.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SyncLevel {
    /// Nothing has happened there.
    #[default]
    Keep,
    /// In a transactional table, the writes that have just ended are added. Elsewhere it is
    /// `Mirror`.
    Add,
    /// The target gets the same files, and no others.
    Mirror,
    /// The same, where an old file may have the name, size and time of a new one.
    Replace,
}

/// What must be read of a table, beside its definition.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SyncExtent {
    /// For the table's own folder, or for every partition.
    pub all: SyncLevel,
    pub partitions: BTreeMap<String, SyncLevel>,
    pub constraints: bool,
}

impl SyncExtent {
    pub fn whole() -> Self {
        Self {
            all: SyncLevel::Mirror,
            partitions: BTreeMap::new(),
            constraints: true,
        }
    }

    pub fn raise(&mut self, partition: Option<&str>, level: SyncLevel) {
        let slot = partition.map_or(&mut self.all, |name| {
            self.partitions.entry(name.to_owned()).or_default()
        });
        *slot = level.max(*slot);
    }

    pub fn merge(&mut self, other: &SyncExtent) {
        self.raise(None, other.all);
        other
            .partitions
            .iter()
            .for_each(|(name, level)| self.raise(Some(name), *level));
        self.constraints |= other.constraints;
    }

    pub fn level_of(&self, partition: Option<&str>) -> SyncLevel {
        partition
            .and_then(|name| self.partitions.get(name))
            .map_or(self.all, |level| self.all.max(*level))
    }
}

impl Cursor {
    pub fn before_bootstrap(position: u64) -> Self {
        Self {
            position,
            owes_everything: true,
            ..Self::default()
        }
    }

    pub fn owe(&mut self, table: &TableName, want: &SyncExtent) {
        /// Beyond this the whole table is owed, so that a cursor stays small.
        const MAX_PARTITIONS: usize = 32;
        let at = self
            .owed
            .binary_search_by(|(name, _)| name.cmp(table))
            .unwrap_or_else(|at| {
                self.owed.insert(at, (table.clone(), SyncExtent::default()));
                at
            });
        let owed = &mut self.owed[at].1;
        owed.merge(want);
        if owed.partitions.len() > MAX_PARTITIONS {
            owed.all = std::mem::take(&mut owed.partitions)
                .into_values()
                .fold(owed.all, SyncLevel::max);
        }
    }

    pub fn owes_nothing(&self) -> bool {
        self.owed.is_empty() && !self.owes_everything
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Image {
    /// The position that the batch follows.
    pub from: u64,
    pub next: Cursor,
    /// Every table is here, so any other must go.
    pub is_bootstrap: bool,
    pub databases: Vec<DatabaseImage>,
    pub tables: Vec<TableImage>,
    /// The other names that tables had during the batch.
    pub vacated: BTreeSet<TableName>,
    /// Transactions with writes here that committed in the batch, in the order in which they did.
    pub committed: Vec<u64>,
    pub aborted: Vec<u64>,
    pub events_read: u64,
    pub events_nullified: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DatabaseImage {
    pub name: String,
    /// `None` if it has been dropped.
    pub definition: Option<Struct>,
    /// `None` if they have not changed.
    pub functions: Option<Vec<FunctionImage>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FunctionImage {
    pub definition: Struct,
    /// Each of its resources that is a file, alone in the folder that it was found in.
    pub resources: Vec<Folder>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableImage {
    pub name: TableName,
    /// Its name before the batch, if it was there.
    pub origin: Option<TableName>,
    /// The positions of the events in the batch that created or renamed it.
    pub namings: Vec<u64>,
    /// `None` if it could not be read as of this batch. It is then owed.
    pub content: Option<TableContent>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableContent {
    pub definition: Packed,
    /// `None` if they have not changed.
    pub constraints: Option<Vec<Constraint>>,
    /// Every partition is here, so any other must go, and the table can be made from this alone.
    pub is_complete: bool,
    /// The table's own folder, or its partitions.
    pub parts: Vec<TablePart>,
    /// The names that partitions had during the batch, and have no more.
    pub vacated: Vec<String>,
    /// Only a transactional table has them.
    pub writes: Option<Writes>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TablePart {
    /// The name and the definition.
    pub partition: Option<(String, Packed)>,
    pub level: SyncLevel,
    /// A view has none, and neither has a part that is owed.
    pub folder: Option<Folder>,
}

impl TablePart {
    pub fn name(&self) -> Option<&str> {
        self.partition.as_ref().map(|(name, _)| name.as_str())
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Folder {
    /// On the source.
    pub location: String,
    /// By name, at any depth. In a transactional table, only what a reader would use after the
    /// batch.
    pub files: Vec<File>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct File {
    pub name: String,
    /// `None` for a folder.
    pub size: Option<u64>,
    /// In milliseconds since 1970.
    pub modified: u64,
    /// In a dump: the increment that holds its bytes, and the blob there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blob: Option<(u64, u64)>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Writes {
    /// The highest write id that the target must have.
    pub highest: u64,
    /// The transaction of each id that is open, or committed in the batch. Any other id is closed,
    /// and has its files.
    pub owners: BTreeMap<u64, u64>,
    /// The ids whose transactions ended in the batch.
    pub ended: BTreeSet<u64>,
}

impl Image {
    pub fn folders_mut(&mut self) -> Vec<&mut Folder> {
        let parts = self
            .tables
            .iter_mut()
            .flat_map(|table| &mut table.content)
            .flat_map(|content| &mut content.parts);
        let functions = self
            .databases
            .iter_mut()
            .flat_map(|db| &mut db.functions)
            .flatten();
        parts
            .flat_map(|part| &mut part.folder)
            .chain(functions.flat_map(|function| &mut function.resources))
            .collect()
    }

    /// Whether the target has nothing to do but note the position.
    pub fn is_empty(&self) -> bool {
        let has_objects =
            !(self.databases.is_empty() && self.tables.is_empty() && self.vacated.is_empty());
        !self.is_bootstrap && !has_objects && self.committed.is_empty() && self.aborted.is_empty()
    }
}
