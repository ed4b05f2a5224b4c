//! An image: what a batch of events has changed, as the source has it after the batch.
//!
//! It is all that a target is given, whether it comes straight from the source or through a dump.
//! It states how things must be and not what to do, so applying it twice, or after half of it, ends
//! the same as applying it once. Its names are the source's.
//!
//! Dumps store it as JSON (`docs/internals/formats.md`), so its serde names may not change.

pub mod acid;
mod cursor;
mod extent;
mod file;
mod merge;
mod skip;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use txferry_store::Access;

pub use self::cursor::{Cursor, Sweep, Unread};
pub use self::extent::{Repair, SyncExtent, SyncLevel};
pub use self::file::{Content, File, Folder};
pub use self::skip::Skipped;
use crate::model::{Constraint, Grant, TableName};
use crate::thrift::{Binary, Packed, Struct};

/// A field that version 1 of a format lacks is stored only where it has something to say.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// The databases, tables and transactions that one batch has changed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Image {
    /// The position that the batch follows.
    pub from: u64,
    /// Where the next batch starts.
    pub next: Cursor,
    /// The image has every table, so the target must drop any other.
    pub is_bootstrap: bool,
    pub databases: Vec<DatabaseImage>,
    pub tables: Vec<TableImage>,
    /// The names that tables gave up during the batch, by a drop or a rename.
    pub vacated: BTreeSet<TableName>,
    /// The transactions that wrote to replicated tables and committed in the batch, in the order
    /// of their commits.
    pub committed: Vec<u64>,
    pub aborted: Vec<u64>,
    pub events_read: u64,
    pub events_nullified: u64,
    /// All grants in the policies, if they were read.
    #[serde(default, skip_serializing_if = "is_default")]
    pub grants: Option<Vec<Grant>>,
    /// When the log was read to its end, in seconds since 1970.
    #[serde(default, skip_serializing_if = "is_default")]
    pub read_at: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DatabaseImage {
    pub name: String,
    /// `None` if it has been dropped.
    pub definition: Option<Struct>,
    /// `None` if they have not changed.
    pub functions: Option<Vec<FunctionImage>>,
    /// That of its folder.
    #[serde(default, skip_serializing_if = "is_default")]
    pub access: Option<Arc<Access>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FunctionImage {
    pub definition: Struct,
    /// For each resource that is a file: the folder that it lies in, with that file alone listed.
    pub resources: Vec<Folder>,
}

/// A table that exists after the batch.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableImage {
    pub name: TableName,
    /// Its name before the batch, or `None` if the batch created it.
    #[serde(rename = "origin")]
    pub name_before: Option<TableName>,
    /// The positions of the events in the batch that created or renamed it.
    #[serde(rename = "namings")]
    pub named_at: Vec<u64>,
    /// `None` if the table is not carried, or could not be read as of this batch. In the second
    /// case it is pending, unless it has been dropped since.
    pub content: Option<TableContent>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub repair: Repair,
}

/// What was read of a table.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableContent {
    pub definition: Packed,
    /// `None` if they have not changed.
    pub constraints: Option<Vec<Constraint>>,
    /// Every partition is here. The target must drop any other, and can make the table from this
    /// alone.
    pub is_complete: bool,
    pub parts: Vec<TablePart>,
    /// The names that partitions had during the batch, and have no more.
    pub vacated: Vec<String>,
    /// Only a transactional table has them.
    pub writes: Option<Writes>,
    /// That of the table's own folder.
    #[serde(default, skip_serializing_if = "is_default")]
    pub access: Option<Arc<Access>>,
}

/// One partition, or a table's own folder. A table with partitions has a part for its own folder
/// only if its format keeps more there than the partitions.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TablePart {
    /// The partition's name and definition.
    pub partition: Option<(String, Packed)>,
    pub level: SyncLevel,
    /// A view's partition has none, and neither has a part whose files are pending.
    pub folder: Option<Folder>,
    /// The partition's files are in the part for its table's folder, at this path.
    #[serde(default, skip_serializing_if = "is_default")]
    pub within: Option<String>,
    /// Those of its columns, if they were read and there are any.
    #[serde(default, skip_serializing_if = "is_default")]
    pub statistics: Option<Binary>,
}

impl TablePart {
    /// Takes its files out of the image, so that the target leaves the part alone.
    pub fn withdraw(&mut self) {
        self.level = SyncLevel::Keep;
        self.folder = None;
        self.statistics = None;
    }

    /// The partition's name.
    pub fn name(&self) -> Option<&str> {
        self.partition.as_ref().map(|(name, _)| name.as_str())
    }

    /// What to leave pending if this part's files change while they are being copied.
    pub fn extent_of_retry(&self) -> SyncExtent {
        SyncExtent::of(self.name(), self.level.max(SyncLevel::Mirror))
    }
}

/// The write ids of a transactional table.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Writes {
    /// The highest write id that the target must have.
    pub highest: u64,
    /// The source transaction of each write id that is open, or committed in the batch. Any other
    /// id has ended, and the image lists whatever files of it a reader would use.
    pub owners: BTreeMap<u64, u64>,
    /// The write ids whose transactions ended in the batch.
    pub ended: BTreeSet<u64>,
}

impl TableContent {
    /// The part for the table's own folder.
    pub fn own_part(&self) -> Option<&TablePart> {
        self.parts.iter().find(|part| part.partition.is_none())
    }
}

impl Image {
    /// The tables that have content, each with its content.
    pub fn contents(&self) -> impl Iterator<Item = (&TableImage, &TableContent)> {
        let tables = self.tables.iter();
        tables.filter_map(|table| Some((table, table.content.as_ref()?)))
    }

    /// The folders of all tables, and then those of all functions.
    pub fn folders_mut(&mut self) -> Vec<&mut Folder> {
        let mut folders = Vec::new();
        for content in self.tables.iter_mut().filter_map(|it| it.content.as_mut()) {
            folders.extend(content.parts.iter_mut().filter_map(|it| it.folder.as_mut()));
        }
        let databases = self.databases.iter_mut();
        for function in databases.filter_map(|db| db.functions.as_mut()).flatten() {
            folders.extend(&mut function.resources);
        }
        folders
    }

    /// Whether the target has nothing to do but store the position.
    pub fn is_empty(&self) -> bool {
        !self.is_bootstrap
            && self.databases.is_empty()
            && self.tables.is_empty()
            && self.vacated.is_empty()
            && self.committed.is_empty()
            && self.aborted.is_empty()
            && self.grants.is_none()
    }
}
