//! What a notification says: the name of an object, and the kind of change.
//!
//! Definitions and files are read from the source afterwards, since the files have moved on by then
//! anyway. Dumps store changes as JSON, so their serde names may not change.

use serde::{Deserialize, Serialize};
use txferry_core::event::Kind;
use txferry_core::{ObjectPath, Scope};

use crate::model::TableName;

/// One change, and the id of the notification that it came in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub position: u64,
    pub change: Change,
}

/// A change to one transaction or one object.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Open {
        txn: u64,
    },
    Commit {
        txn: u64,
        /// The tables and partitions that it changed. They are filled in only for listings.
        objects: Vec<String>,
    },
    Abort {
        txn: u64,
    },
    /// A transaction has taken a write id in a table.
    WriteId {
        txn: u64,
        table: TableName,
        id: u64,
    },
    Database {
        db: String,
        verb: Verb,
    },
    Function {
        db: String,
        name: String,
        verb: Verb,
    },
    Table {
        table: TableName,
        partition: Option<String>,
        verb: Verb,
    },
}

/// What has been done to an object.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verb {
    Create,
    Drop,
    /// Its properties, statistics or formats have changed, or the text of a view.
    Describe,
    /// Its columns have changed, perhaps in every partition too.
    Reshape,
    /// It has become transactional, or anything at all may have changed.
    Rewrite,
    /// A constraint has been added or dropped.
    Constrain,
    /// It has been given another folder.
    Relocate,
    RenameFrom(TableName),
    RenamePartitionFrom(String),
    Truncate,
    Overwrite,
    Append,
    /// Files have been written to a transactional table. This is their write id, if their names
    /// show it.
    Write(Option<u64>),
}

impl Change {
    /// A change to a table as a whole.
    pub fn of_table(table: TableName, verb: Verb) -> Self {
        Change::Table {
            table,
            partition: None,
            verb,
        }
    }

    /// The start and the end of a transaction are in every scope.
    pub fn is_in(&self, scope: &Scope) -> bool {
        match self {
            Change::Open { .. } | Change::Commit { .. } | Change::Abort { .. } => true,
            Change::WriteId { table, .. } | Change::Table { table, .. } => {
                scope.contains(&table.path())
            }
            Change::Database { db, .. } => scope.contains(&ObjectPath::db(db)),
            // No table has an empty name, so only a policy for a whole database covers it.
            Change::Function { db, .. } => scope.contains(&ObjectPath::table(db, "")),
        }
    }

    /// The kind of event that it is in a dump and in a listing.
    pub fn kind(&self) -> Kind {
        match self {
            Change::Open { .. } => Kind::OpenTxn,
            Change::Commit { .. } => Kind::CommitTxn,
            Change::Abort { .. } => Kind::AbortTxn,
            Change::WriteId { .. } => Kind::Insert,
            Change::Database { verb, .. }
            | Change::Function { verb, .. }
            | Change::Table { verb, .. } => match verb {
                Verb::Create => Kind::Create,
                Verb::Drop => Kind::Drop,
                Verb::Truncate => Kind::Truncate,
                Verb::Append | Verb::Overwrite => Kind::Append,
                Verb::Write(_) => Kind::Insert,
                _ => Kind::Alter,
            },
        }
    }

    /// The name of its object, as a listing shows it.
    pub fn object(&self) -> Option<String> {
        match self {
            Change::Open { .. } | Change::Commit { .. } | Change::Abort { .. } => None,
            Change::WriteId { table, .. } => Some(table.to_string()),
            Change::Database { db, .. } => Some(db.clone()),
            Change::Function { db, name, .. } => Some(format!("{db}.{name}()")),
            Change::Table {
                table, partition, ..
            } => Some(table.show(partition.as_deref())),
        }
    }
}
