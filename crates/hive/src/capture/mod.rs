//! Turns what has happened on a source since a cursor into an [`Image`]. Nothing here writes to the
//! source.
//!
//! A batch always reaches the end of the notification log. Its surviving events say which tables
//! and partitions to read, and they are read as they are now. The log is then read once more: a
//! table that was renamed or dropped meanwhile was not read as of the batch, and is left for the
//! next one.

pub mod change;
pub mod history;
pub mod notifications;
mod reader;

use std::collections::{BTreeMap, BTreeSet};

use change::{Change, Verb};
use history::{History, TxnState};
use notifications::Record;
pub use reader::Reader;
use reader::{Captured, ReadRequest};
use txferry_core::nullify::Tally;
use txferry_core::nullify::objects::Removal;
use txferry_core::{Error, ErrorKind, Result};
use txferry_job::Job;

use crate::files::Files;
use crate::image::{Cursor, DatabaseImage, Image, SyncExtent, SyncLevel, TableImage};
use crate::metastore::{Metastore, TxnSnapshot};
use crate::model::names::{TableName, TableSelection};

/// A batch grows and is read again, at most so often, to keep a transaction's tables together.
const MAX_TRIES: u32 = 4;
/// The nullifier is run over a backlog each time that it has grown by this many events.
const FORGET_EVERY: usize = 50_000;

pub struct Source<'a> {
    pub metastore: &'a mut Metastore,
    pub job: &'a Job,
    pub files: &'a Files,
    pub selection: TableSelection,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Request {
    /// Other programs write to external tables, and log nothing.
    pub rescan_external: bool,
    /// For a dump, which lists every event and transaction.
    pub keep_events: bool,
}

pub struct Batch {
    pub image: Image,
    pub history: History,
    pub tally: Tally,
}

/// What happened after a batch that spoils the reading of a table.
#[derive(Default)]
struct Afterwards {
    has_events: bool,
    /// Each name that changed hands, and whether its table lives on.
    names: BTreeMap<TableName, bool>,
    /// Tables whose files changed outside any transaction.
    unsettled: BTreeSet<TableName>,
    dropped_databases: BTreeSet<String>,
}

impl Source<'_> {
    /// Where a bootstrap starts. The source must have the policies' databases, and a notification
    /// log.
    pub fn start(&mut self) -> Result<u64> {
        let position = self.metastore.latest_notification()?;
        for db in self.selection.databases() {
            if self.metastore.database(db)?.is_none() {
                return Err(
                    Error::failed(format!("{} has no database {db}", self.metastore))
                        .with_note("nothing was changed")
                        .with_help("check --policy and --from"),
                );
            }
        }
        if position == 0 && !crate::commands::doctor::has_listener(self.metastore)? {
            return Err(
                Error::failed(format!("{} keeps no notification log", self.metastore))
                    .with_note("nothing was changed")
                    .with_help(crate::commands::doctor::LISTENER_REMEDY),
            );
        }
        Ok(position)
    }

    pub fn batch(&mut self, cursor: &Cursor, request: Request) -> Result<Batch> {
        let (mut history, mut position) = (History::after(cursor), cursor.position);
        let mut tries = 0;
        loop {
            tries += 1;
            let txns = self.read_to_end(&mut history, &mut position, request)?;
            let count = history.events.len();
            let removals = if self.job.nullify {
                history.nullify(0..count)
            } else {
                vec![None; count]
            };
            let orders = self.orders(&mut history, &removals, cursor, request)?;
            let mut reader = Reader::new(self.metastore, self.files, txns);
            let tables = reader.tables(&orders)?;
            let mut databases = history.databases.clone();
            let all = self
                .selection
                .databases()
                .into_iter()
                .filter(|_| cursor.owes_everything);
            databases.extend(all.map(|db| (db.to_owned(), true)));
            let read = |(db, functions): (String, bool)| {
                reader.database(&db, functions && self.selection.has_all_of(&db))
            };
            let databases = databases
                .into_iter()
                .map(read)
                .collect::<Result<Vec<_>>>()?;
            let has_read = !tables.is_empty() || !databases.is_empty();
            let afterwards = if has_read {
                self.afterwards(position)?
            } else {
                Afterwards::default()
            };
            let splits_a_txn = |(order, it): (&ReadRequest, &Captured)| {
                order.has_commits && afterwards.spoils(order, it)
            };
            if tries < MAX_TRIES && orders.iter().zip(&tables).any(splits_a_txn) {
                continue;
            }
            let mut image = Image {
                from: cursor.position,
                is_bootstrap: cursor.owes_everything,
                ..Image::default()
            };
            let is_settled = |db: &DatabaseImage| !afterwards.dropped_databases.contains(&db.name);
            image.databases = databases.into_iter().filter(is_settled).collect();
            image.next.position = position;
            for (order, captured) in orders.into_iter().zip(tables) {
                add_table(&mut image, &mut history, &afterwards, order, captured)?;
            }
            let mut tally = history.forgotten;
            removals
                .iter()
                .flatten()
                .for_each(|removal| tally.add(removal.rule, 1));
            (image.events_read, image.events_nullified) =
                (history.forgotten.total() + count as u64, tally.total());
            add_txns(&mut image, &history, request);
            image.vacated = std::mem::take(&mut history.vacated);
            return Ok(Batch {
                image,
                history,
                tally,
            });
        }
    }

    /// Gives the transactions as of the last event. Those that ended without an event have aborted,
    /// and get one.
    fn read_to_end(
        &mut self,
        history: &mut History,
        position: &mut u64,
        request: Request,
    ) -> Result<TxnSnapshot> {
        let mut txns = self.metastore.txn_snapshot()?;
        let (highest_before, start, mut kept) = (txns.highest, *position, history.events.len());
        let mut read = |source: &mut Self, position: &mut u64| {
            notifications::read(
                source.metastore,
                &source.selection.scope,
                *position,
                |records, last| {
                    for record in records {
                        match record.change {
                            Change::Open { txn } if txn > highest_before => {
                                txns.open.insert(txn);
                                txns.highest = txns.highest.max(txn);
                            }
                            Change::Commit { txn, .. } => _ = txns.open.remove(&txn),
                            Change::Abort { txn } if txns.open.remove(&txn) => {
                                _ = txns.aborted.insert(txn)
                            }
                            _ => {}
                        }
                        history.add(record);
                    }
                    if source.job.nullify
                        && !request.keep_events
                        && history.events.len() >= kept + FORGET_EVERY
                    {
                        history.forget_pointless();
                        kept = history.events.len();
                    }
                    source.job.monitor.update(|now| {
                        now.lag_seconds = now.lag_seconds.max(notifications::age_seconds(last))
                    });
                    *position = last.id;
                    Ok(true)
                },
            )
        };
        read(self, position)?;
        if *position == start {
            let latest = self.metastore.latest_notification()?;
            if latest < start {
                return Err(Error::failed(format!(
                    "the source's log ends at event {latest}, before event {start}"
                ))
                .with_note("it may have been restored from a backup; nothing was changed")
                .with_help("to make the target equal to it again, run with --bootstrap"));
            }
            if latest > start {
                read(self, position)?;
                (*position > start)
                    .then_some(())
                    .ok_or_else(|| notifications::expired(start + 1, latest))?;
            }
        }
        let is_gone = |(id, txn): &(&u64, &history::Txn)| {
            txn.fate == TxnState::Open && !txns.open.contains(id)
        };
        for txn in history
            .txns
            .iter()
            .filter(is_gone)
            .map(|(id, _)| *id)
            .collect::<Vec<_>>()
        {
            history.add(Record {
                position: *position,
                change: Change::Abort { txn },
            });
        }
        Ok(txns)
    }

    fn orders(
        &mut self,
        history: &mut History,
        removals: &[Option<Removal>],
        cursor: &Cursor,
        request: Request,
    ) -> Result<Vec<ReadRequest>> {
        let mut wants = history.wants(removals);
        for db in self.selection.databases() {
            let (names, want) = match (cursor.owes_everything, request.rescan_external) {
                (true, _) => (self.metastore.table_names(db)?, SyncExtent::whole()),
                (_, true) => (
                    self.metastore.external_table_names(db)?,
                    SyncExtent {
                        all: SyncLevel::Add,
                        ..SyncExtent::default()
                    },
                ),
                _ => continue,
            };
            for name in names.iter().filter(|name| self.selection.contains(name)) {
                wants.entry(history.table(name)).or_default().merge(&want);
            }
        }
        let mut writes: BTreeMap<usize, Vec<_>> = BTreeMap::new();
        for (id, txn) in &history.txns {
            for (table, write) in txn
                .writes
                .iter()
                .filter(|(table, _)| history.tables[*table].is_alive)
            {
                writes
                    .entry(*table)
                    .or_default()
                    .push((*write, *id, txn.fate));
                if txn.fate == TxnState::Committed
                    || (txn.fate == TxnState::Aborted && (txn.is_carried || !self.job.nullify))
                {
                    wants.entry(*table).or_default();
                }
            }
        }
        let order = |(index, want): (usize, SyncExtent)| {
            let (table, writes) = (
                &history.tables[index],
                writes.remove(&index).unwrap_or_default(),
            );
            let vacated = table
                .vacated
                .iter()
                .filter(|name| !table.partitions.contains_key(*name))
                .cloned()
                .collect();
            let has_commits = writes
                .iter()
                .any(|(_, _, fate)| *fate == TxnState::Committed);
            ReadRequest {
                index,
                name: table.name.clone(),
                want,
                vacated,
                writes,
                has_commits,
            }
        };
        Ok(wants.into_iter().map(order).collect())
    }

    fn afterwards(&mut self, position: u64) -> Result<Afterwards> {
        let mut after = Afterwards::default();
        notifications::read(
            self.metastore,
            &self.selection.scope,
            position,
            |records, _| {
                after.has_events = true;
                records
                    .into_iter()
                    .for_each(|record| after.note(record.change));
                Ok(true)
            },
        )?;
        Ok(after)
    }
}

impl Afterwards {
    fn note(&mut self, change: Change) {
        match change {
            Change::Database {
                db,
                verb: Verb::Drop,
            } => _ = self.dropped_databases.insert(db),
            Change::Table {
                table,
                partition: None,
                verb: Verb::Create | Verb::Drop,
            } => {
                self.names.entry(table).or_insert(false);
            }
            Change::Table {
                table,
                verb: Verb::RenameFrom(old),
                ..
            } => {
                self.names.entry(old).or_insert(true);
                self.names.entry(table).or_insert(false);
            }
            Change::Table {
                table,
                verb:
                    Verb::Drop
                    | Verb::RenamePartitionFrom(_)
                    | Verb::Truncate
                    | Verb::Relocate
                    | Verb::Rewrite,
                ..
            } => _ = self.unsettled.insert(table),
            _ => {}
        }
    }

    /// A plain table may be read later than the batch, since no promise ties it to any other.
    fn spoils(&self, order: &ReadRequest, captured: &Captured) -> bool {
        self.names.contains_key(&order.name)
            || (captured.is_transactional && self.unsettled.contains(&order.name))
            || (captured.is_ahead && self.has_events)
    }
}

fn add_table(
    image: &mut Image,
    history: &mut History,
    after: &Afterwards,
    order: ReadRequest,
    it: Captured,
) -> Result<()> {
    let content = if after.spoils(&order, &it) {
        if after.names.get(&order.name) != Some(&false) {
            image.next.owe(&order.name, &order.want);
            // Its transactions are committed without it, so their files must be looked for
            // everywhere.
            let all = if order.writes.is_empty() {
                SyncLevel::Keep
            } else {
                SyncLevel::Mirror
            };
            image.next.owe(
                &order.name,
                &SyncExtent {
                    all,
                    ..SyncExtent::default()
                },
            );
            let dropped = order
                .vacated
                .iter()
                .map(|name| (name.clone(), SyncLevel::Mirror))
                .collect();
            image.next.owe(
                &order.name,
                &SyncExtent {
                    partitions: dropped,
                    ..SyncExtent::default()
                },
            );
        }
        None
    } else {
        it.content.map_err(|error| match error.kind() {
            ErrorKind::Usage => error.with_kind(ErrorKind::Failed),
            _ => error,
        })?
    };
    for (id, txn) in content
        .iter()
        .flat_map(|content| &content.writes)
        .flat_map(|writes| &writes.owners)
    {
        history.note_write(*txn, order.index, *id);
    }
    let table = &history.tables[order.index];
    image.tables.push(TableImage {
        name: order.name,
        origin: table.origin.clone(),
        namings: table.namings.clone(),
        content,
    });
    Ok(())
}

fn add_txns(image: &mut Image, history: &History, request: Request) {
    let has_writes = |txn: &u64| {
        history
            .txns
            .get(txn)
            .is_some_and(|txn| !txn.writes.is_empty())
    };
    for event in &history.events {
        match event.record.change {
            Change::Commit { txn, .. } if has_writes(&txn) => image.committed.push(txn),
            Change::Abort { txn } if has_writes(&txn) => image.aborted.push(txn),
            _ => {}
        }
    }
    for (id, txn) in history
        .txns
        .iter()
        .filter(|(id, txn)| txn.fate == TxnState::Open && (request.keep_events || has_writes(id)))
    {
        let living = txn
            .writes
            .iter()
            .filter(|(table, _)| history.tables[*table].is_alive);
        image.next.open.insert(
            *id,
            living
                .map(|(table, write)| (history.tables[*table].name.clone(), *write))
                .collect(),
        );
    }
}
