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
mod step;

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
pub use self::reader::{ObjectReader, TableReading};
use self::requests::ReadRequest;
use self::step::Step;
use crate::files::Files;
use crate::image::{Cursor, DatabaseImage, Image, Skipped};
use crate::metastore::{LISTENER_REMEDY, Metastore};
use crate::model::{Grant, TableName, TableSelection, TxnSnapshot};

/// If a table of a committed transaction changes while it is read, the batch is extended and read
/// again, to keep the transaction's tables together. This bounds how often.
const MAX_TRIES: u32 = 4;

/// The selected tables of a source warehouse.
pub struct Source<'a> {
    pub metastore: &'a mut Metastore,
    pub job: &'a Job,
    pub files: &'a Files,
    pub selection: TableSelection,
    pub skipped: Skipped,
}

/// Which tables a batch lists although no event names them. Each kind includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scan {
    None,
    /// Those that could not be read before.
    Unread,
    /// Those that other programs are likely to write to, or that cost one listing.
    Unlogged,
    /// All that are not transactional, with the statistics of their columns and all grants.
    Plain,
    All,
}

#[derive(Clone, Debug)]
pub struct BatchOptions {
    pub scan: Scan,
    /// The last table that an earlier batch of the scan has passed.
    pub scan_after: Option<TableName>,
    /// Take a bootstrap or a scan a few tables at a time.
    pub in_steps: bool,
    /// Keep every event and every open transaction, as a dump lists them all.
    pub keep_events: bool,
}

impl BatchOptions {
    /// Whether the batch is the first of a scan of at least this kind.
    fn starts_scan(&self, least: Scan) -> bool {
        self.scan >= least && self.scan_after.is_none()
    }
}

/// All that has happened between two cursors.
pub struct Batch {
    pub image: Image,
    pub history: History,
    /// The events that the nullifier has removed, by rule.
    pub tally: Tally,
    /// The last table that the scan has passed, if it has not finished.
    pub scan_after: Option<TableName>,
}

/// One try at reading the objects that a batch's events name.
struct Reading {
    /// For each event of the history, why the nullifier removes it.
    removals: Vec<Option<Removal>>,
    tables: Vec<(ReadRequest, TableReading)>,
    databases: Vec<DatabaseImage>,
    grants: Option<Vec<Grant>>,
    /// The last table of the step, if another step must follow.
    resume_after: Option<TableName>,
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
    for db in selection.named_databases() {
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
    pub fn batch(&mut self, cursor: &Cursor, options: &BatchOptions) -> Result<Batch> {
        let mut backlog = Backlog::after(cursor, options.keep_events);
        let mut tries = 1;
        loop {
            let txns = backlog.read_to_end(self)?;
            let reading = self.read_objects(&mut backlog, cursor, txns, options)?;
            if tries == MAX_TRIES || !reading.splits_a_txn() {
                return Ok(assemble::batch(cursor, backlog, reading, options));
            }
            tries += 1;
        }
    }

    fn read_objects(
        &mut self,
        backlog: &mut Backlog,
        cursor: &Cursor,
        txns: TxnSnapshot,
        options: &BatchOptions,
    ) -> Result<Reading> {
        let history = &mut backlog.history;
        let removals = if self.job.nullify {
            history.nullify(0)
        } else {
            vec![None; history.events.len()]
        };
        let step = Step::next(self, cursor, options)?;
        let requests = requests::plan(self, history, &removals, cursor, step.as_ref(), options);
        let mut database_extents = history.databases.clone();
        for db in step
            .iter()
            .filter(|it| it.is_first)
            .flat_map(|it| &it.databases)
        {
            if cursor.needs_bootstrap {
                database_extents.insert(db.clone(), DatabaseExtent::WithFunctions);
            } else if options.scan == Scan::All {
                database_extents.entry(db.clone()).or_default();
            }
        }

        let mut reader = ObjectReader::new(self.metastore, self.files, txns);
        let tables = reader.tables(&requests)?;
        let mut databases = Vec::new();
        for (db, extent) in database_extents {
            let carried = DatabaseExtent::carried(&self.selection, &db);
            databases.push(reader.database(&db, extent.min(carried))?);
        }
        let tables = Vec::from_iter(requests.into_iter().zip(tables));
        let put_off = tables.iter().find(|(_, table)| table.is_put_off);
        let put_off = put_off.map(|(request, _)| &request.name);
        let resume_after = step.as_ref().and_then(|step| step.resume_after(put_off));
        let grants = if resume_after.is_none() && step.is_some_and(|it| it.extent.statistics) {
            reader.grants(&self.selection)?
        } else {
            None
        };

        let later = if tables.is_empty() && databases.is_empty() {
            LaterChanges::default()
        } else {
            LaterChanges::read(self.metastore, &self.selection.scope, backlog.position)?
        };
        Ok(Reading {
            removals,
            tables,
            databases,
            grants,
            resume_after,
            later,
        })
    }
}
