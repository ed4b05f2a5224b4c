//! What happened on the source after a batch's last event, while its objects were being read.

use std::collections::{BTreeMap, BTreeSet};

use txferry_core::{Result, Scope};

use super::change::{Change, Verb};
use super::notifications::Pages;
use super::reader::TableReading;
use crate::metastore::Metastore;
use crate::model::TableName;

/// What became of the table that had a name at the end of the batch.
#[derive(Clone, Copy, PartialEq, Eq)]
enum NameChange {
    Renamed,
    /// It was dropped, or there was none and another table has taken the name.
    Gone,
}

/// The later changes that can make a reading useless.
#[derive(Default)]
pub struct LaterChanges {
    /// Whether the log has grown at all, in any database.
    has_events: bool,
    /// The first change to each name that has changed hands.
    names: BTreeMap<TableName, NameChange>,
    /// The tables whose files have changed outside any transaction.
    rewritten: BTreeSet<TableName>,
    dropped_databases: BTreeSet<String>,
}

impl LaterChanges {
    pub fn read(source: &mut Metastore, scope: &Scope, after: u64) -> Result<Self> {
        let mut later = Self::default();
        let mut pages = Pages::after(after, scope);
        while let Some(page) = pages.next(source)? {
            later.has_events = true;
            for record in page.records {
                later.add(record.change);
            }
        }
        Ok(later)
    }

    fn add(&mut self, change: Change) {
        match change {
            Change::Database {
                db,
                verb: Verb::Drop,
            } => {
                self.dropped_databases.insert(db);
            }
            Change::Table {
                table,
                partition,
                verb,
            } => match verb {
                Verb::Create | Verb::Drop if partition.is_none() => {
                    self.names.entry(table).or_insert(NameChange::Gone);
                }
                Verb::RenameFrom(old) => {
                    self.names.entry(old).or_insert(NameChange::Renamed);
                    self.names.entry(table).or_insert(NameChange::Gone);
                }
                Verb::Drop
                | Verb::RenamePartitionFrom(_)
                | Verb::Truncate
                | Verb::Relocate
                | Verb::Rewrite => {
                    self.rewritten.insert(table);
                }
                _ => {}
            },
            _ => {}
        }
    }

    /// Whether what was read of a table may not be how it stood at the end of the batch. A table
    /// that is not transactional may have later files, since no promise ties it to any other.
    pub fn invalidate(&self, name: &TableName, reading: &TableReading) -> bool {
        self.names.contains_key(name)
            || (reading.is_transactional && self.rewritten.contains(name))
            || (reading.is_ahead && self.has_events)
    }

    pub fn has_dropped_table(&self, name: &TableName) -> bool {
        self.names.get(name) == Some(&NameChange::Gone)
    }

    pub fn has_dropped_database(&self, name: &str) -> bool {
        self.dropped_databases.contains(name)
    }
}
