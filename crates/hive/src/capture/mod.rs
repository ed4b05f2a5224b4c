//! Turns what has happened on a source since a cursor into an [`Image`]. Nothing here writes to the
//! source.
//!
//! A batch always reaches the end of the notification log. The events that the nullifier keeps say
//! which tables and partitions to read, and those are read as they are now. The log is then read
//! once more: a table that was renamed or dropped meanwhile was not read as of the batch, and is
//! left pending for the next one.

mod assemble;
mod backlog;
mod change;
mod changed_objects;
mod details;
mod history;
mod later;
mod message;
pub mod notifications;
mod reader;
mod requests;

use txferry_core::nullify::Tally;
use txferry_core::nullify::objects::Removal;
use txferry_core::{Error, Result};
use txferry_job::Job;

use self::backlog::Backlog;
pub use self::change::{Change, Record, Verb};
pub use self::changed_objects::changed_objects;
pub use self::details::{Altered, Details};
pub use self::history::{DatabaseExtent, History, TrackedEvent};
use self::later::LaterChanges;
pub use self::message::changes_in;
pub use self::reader::ObjectReader;
use self::reader::TableReading;
use self::requests::ReadRequest;
use crate::files::Files;
use crate::image::{Cursor, DatabaseImage, Image};
use crate::metastore::{LISTENER_REMEDY, Metastore};
use crate::model::{TableSelection, TxnSnapshot};

/// If a table of a committed transaction changes while it is read, the batch is extended and read
/// again, to keep the transaction's tables together. This bounds how often.
const MAX_TRIES: u32 = 4;

/// The selected tables of a source warehouse.
pub struct Source<'a> {
    pub metastore: &'a mut Metastore,
    pub job: &'a Job,
    pub files: &'a Files,
    pub selection: TableSelection,
}

#[derive(Clone, Copy, Debug)]
pub struct BatchOptions {
    /// List the files of every external table. Other programs write there, and log nothing.
    pub rescan_external: bool,
    /// Keep every event and every open transaction, as a dump lists them all.
    pub keep_events: bool,
}

/// All that has happened between two cursors.
pub struct Batch {
    pub image: Image,
    pub history: History,
    /// The events that the nullifier has removed, by rule.
    pub tally: Tally,
}

/// One try at reading the objects that a batch's events name.
struct Reading {
    /// For each event of the history, why the nullifier removes it.
    removals: Vec<Option<Removal>>,
    tables: Vec<(ReadRequest, TableReading)>,
    databases: Vec<DatabaseImage>,
    later: LaterChanges,
}

impl Reading {
    /// Whether a committed transaction would reach the target without one of its tables.
    fn splits_a_txn(&self) -> bool {
        self.tables.iter().any(|(request, table)| {
            request.has_commits() && self.later.invalidate(&request.name, table)
        })
    }
}

/// The position at which a bootstrap starts. The source must have the policies' databases, and
/// a notification log.
pub fn bootstrap_position(metastore: &mut Metastore, selection: &TableSelection) -> Result<u64> {
    let position = metastore.latest_notification()?;
    for db in selection.databases() {
        if metastore.database(db)?.is_none() {
            return Err(Error::failed(format!("{metastore} has no database {db}"))
                .with_note("nothing was changed")
                .with_help("check --policy and --from"));
        }
    }
    if position == 0 && !metastore.has_notification_listener()? {
        return Err(
            Error::failed(format!("{metastore} keeps no notification log"))
                .with_note("nothing was changed")
                .with_help(LISTENER_REMEDY),
        );
    }
    Ok(position)
}

impl Source<'_> {
    /// Reads the batch that follows a cursor.
    pub fn batch(&mut self, cursor: &Cursor, options: BatchOptions) -> Result<Batch> {
        let mut backlog = Backlog::after(cursor, options);
        let mut tries = 1;
        loop {
            let txns = backlog.read_to_end(self)?;
            let reading = self.read_objects(&mut backlog, cursor, txns)?;
            if tries == MAX_TRIES || !reading.splits_a_txn() {
                return assemble::batch(cursor, backlog, reading);
            }
            tries += 1;
        }
    }

    fn read_objects(
        &mut self,
        backlog: &mut Backlog,
        cursor: &Cursor,
        txns: TxnSnapshot,
    ) -> Result<Reading> {
        let history = &mut backlog.history;
        let removals = if self.job.nullify {
            history.nullify(0)
        } else {
            vec![None; history.events.len()]
        };
        let requests = requests::plan(self, history, &removals, cursor, backlog.options)?;
        let mut database_extents = history.databases.clone();
        if cursor.needs_bootstrap {
            for db in self.selection.databases() {
                database_extents.insert(db.to_owned(), DatabaseExtent::WithFunctions);
            }
        }

        let mut reader = ObjectReader::new(self.metastore, self.files, txns);
        let tables = reader.tables(&requests)?;
        let mut databases = Vec::new();
        for (db, extent) in database_extents {
            let carried = DatabaseExtent::carried(&self.selection, &db);
            databases.push(reader.database(&db, extent.min(carried))?);
        }

        let later = if tables.is_empty() && databases.is_empty() {
            LaterChanges::default()
        } else {
            LaterChanges::read(self.metastore, &self.selection.scope, backlog.position)?
        };
        Ok(Reading {
            removals,
            tables: requests.into_iter().zip(tables).collect(),
            databases,
            later,
        })
    }
}
