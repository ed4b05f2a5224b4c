//! Applies an [`Image`] to a target.
//!
//! Each step looks at what is there and does what is missing, and the checkpoint moves last. So after
//! a crash the same image, or one that reaches further, finishes the work. The order keeps
//! transactions whole for readers: write ids are opened, then files and partitions arrive, and then
//! the transactions commit in the source's order.

pub mod adapt;
pub mod checkpoint;
mod constraints;
mod databases;
mod partitions;
mod placement;
mod tables;
pub mod txn_map;
mod view_text;

use std::collections::BTreeMap;

use checkpoint::Checkpoint;
use txferry_core::{Error, Result};
use txferry_job::{Job, MapEntry};
use txn_map::TxnMap;

use crate::files::Files;
use crate::files::sync::{self, FileOrigin};
use crate::image::{Cursor, Image, SyncExtent, SyncLevel};
use crate::metastore::Metastore;
use crate::model::names::{TableName, TableSelection};
use crate::model::{self, CATALOG, database};
use crate::thrift::{Struct, fields};

pub struct Target<'a> {
    pub metastore: Metastore,
    job: &'a Job,
    files: &'a Files,
    /// The checkpoint and its database, as they were last read or written.
    home: Option<(Checkpoint, Struct)>,
    /// As of the last image that had transactions.
    open_pairs: Option<Vec<MapEntry>>,
}

/// One image on its way into the target.
struct Applier<'a> {
    metastore: &'a mut Metastore,
    job: &'a Job,
    files: &'a Files,
    supply: FileOrigin<'a>,
    image: &'a Image,
    checkpoint: Checkpoint,
    home: &'a mut Option<(Checkpoint, Struct)>,
    /// By their names on the target, once they have been asked for.
    databases: BTreeMap<String, Option<Struct>>,
    next: Cursor,
}

impl<'a> Target<'a> {
    pub fn new(job: &'a Job, files: &'a Files, url: &str) -> Result<Self> {
        Ok(Self {
            metastore: Metastore::new("target", url, &job.stop)?,
            job,
            files,
            home: None,
            open_pairs: None,
        })
    }

    pub fn checkpoint(&mut self) -> Result<Option<Checkpoint>> {
        let name = checkpoint::database_of(&self.job.name);
        let decode = |db: Struct| {
            Ok::<_, Error>((
                Checkpoint::decode(&name, &db.properties(database::PROPERTIES))?,
                db,
            ))
        };
        self.home = self.metastore.database(&name)?.map(decode).transpose()?;
        Ok(self.stored().cloned())
    }

    pub fn stored(&self) -> Option<&Checkpoint> {
        self.home.as_ref().map(|(checkpoint, _)| checkpoint)
    }

    pub fn open_pairs(&self) -> Option<&[MapEntry]> {
        self.open_pairs.as_deref()
    }

    pub fn save(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        save(&mut self.metastore, self.job, &mut self.home, checkpoint)
    }

    /// Starts a bootstrap. The first one refuses a target that has tables in the policies.
    pub fn begin(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        if self.home.is_some() {
            return self.save(checkpoint);
        }
        let taken = tables_in(&mut self.metastore, &checkpoint.selection)?;
        if let Some(first) = taken.first() {
            let more = if taken.len() > 1 {
                format!(" and {} more", taken.len() - 1)
            } else {
                String::new()
            };
            return Err(Error::failed(format!("the target already has the table {first}{more}"))
                .with_note("nothing was changed")
                .with_help("drop or --exclude those tables, or copy into another database with --target-db"));
        }
        self.save(checkpoint)?;
        self.checkpoint()?;
        self.expect_reachable().inspect_err(|_| {
            _ = self
                .metastore
                .drop_database(&checkpoint::database_of(&self.job.name))
        })
    }

    /// With `file:` locations, txferry could be writing to a disk that the target's readers never
    /// see.
    pub fn expect_reachable(&self) -> Result<()> {
        let folder = self
            .home
            .as_ref()
            .and_then(|(_, home)| home.text(database::LOCATION));
        match folder.filter(|folder| folder.starts_with("file:")) {
            Some(folder) if !self.files.exists(folder)? => Err(Error::failed(format!(
                "the target's folder {folder} cannot be found from this machine"
            ))
            .with_help("run txferry where the target's files are mounted under the same path")),
            _ => Ok(()),
        }
    }

    /// Gives the checkpoint after the image, which the caller saves.
    pub fn apply(
        &mut self,
        checkpoint: &Checkpoint,
        image: &Image,
        supply: FileOrigin<'_>,
    ) -> Result<Checkpoint> {
        let mut loader = Applier {
            metastore: &mut self.metastore,
            job: self.job,
            files: self.files,
            supply,
            image,
            checkpoint: checkpoint.clone(),
            home: &mut self.home,
            databases: BTreeMap::new(),
            next: image.next.clone(),
        };
        if let Some(txns) = loader.load()? {
            self.open_pairs = Some(txns.list());
        }
        Ok(Checkpoint {
            cursor: loader.next,
            events_read: checkpoint.events_read + image.events_read,
            events_nullified: checkpoint.events_nullified + image.events_nullified,
            ..checkpoint.clone()
        })
    }

    /// Aborts the open pairs, and removes the stamps and the checkpoint. The data stays.
    pub fn remove(&mut self) -> Result<()> {
        let Some(checkpoint) = self.checkpoint()? else {
            return Ok(());
        };
        TxnMap::read(&mut self.metastore, &self.job.name, &checkpoint.selection)?
            .abort_all(&mut self.metastore)?;
        let names = tables_in(&mut self.metastore, &checkpoint.selection)?;
        for names in names.chunks(crate::metastore::BATCH) {
            for (name, mut table) in self.metastore.tables(names)? {
                if placement::unstamp(&mut table, &self.job.name) {
                    table.retain(|id| id <= model::table::OWNER_TYPE);
                    self.metastore.alter_table(&name, table)?;
                }
            }
        }
        self.metastore
            .drop_database(&checkpoint::database_of(&self.job.name))?;
        let folder = self
            .home
            .take()
            .and_then(|(_, home)| home.text(database::LOCATION).map(str::to_owned));
        if let Some(Err(error)) =
            folder.map(|folder| databases::delete_if_empty(self.files, &folder))
        {
            tracing::warn!("{error}");
        }
        Ok(())
    }
}

/// The target's tables in the policies, and any that a crash left in the middle of a swap.
pub fn tables_in(metastore: &mut Metastore, selection: &TableSelection) -> Result<Vec<TableName>> {
    let mut found = Vec::new();
    for db in selection.databases() {
        let is_wanted =
            |it: &TableName| it.is_moving() || selection.contains(&TableName::new(db, &it.table));
        found.extend(
            metastore
                .table_names(selection.db_on_target(db))?
                .into_iter()
                .filter(is_wanted),
        );
    }
    Ok(found)
}

fn save(
    metastore: &mut Metastore,
    job: &Job,
    home: &mut Option<(Checkpoint, Struct)>,
    checkpoint: &Checkpoint,
) -> Result<()> {
    let name = checkpoint::database_of(&job.name);
    let comment = "Where a replication by txferry stands. `txferry drop` removes it.";
    let fresh = || fields!(database::NAME => &name, database::COMMENT => comment, database::CATALOG => CATALOG);
    let db = home
        .as_ref()
        .map_or_else(fresh, |(_, db)| db.clone())
        .with(database::PROPERTIES, checkpoint.encode());
    match home {
        Some(_) => metastore.alter_database(&name, db.clone())?,
        None => metastore.create_database(db.clone())?,
    }
    *home = Some((checkpoint.clone(), db));
    Ok(())
}

impl Applier<'_> {
    fn load(&mut self) -> Result<Option<TxnMap>> {
        let image = self.image;
        if image.is_empty() {
            return Ok(None);
        }
        self.define_databases()?;
        let found = self.place_tables()?;
        let has_writes = image
            .tables
            .iter()
            .flat_map(|table| &table.content)
            .any(|content| content.writes.is_some());
        let has_txns = has_writes
            || image.is_bootstrap
            || !image.committed.is_empty()
            || !image.aborted.is_empty();
        let read = || TxnMap::read(self.metastore, &self.job.name, &self.checkpoint.selection);
        let mut txns = has_txns.then(read).transpose()?;
        let tables = self.define_tables(found, txns.as_ref())?;
        if let Some(txns) = &mut txns {
            let written = tables
                .iter()
                .filter_map(|it| Some((&it.image.name, it.content.writes.as_ref()?)));
            txns.open(self.metastore, &written.collect::<Vec<_>>(), &image.next)?;
        }
        let mut tasks = Vec::new();
        let parts = tables
            .iter()
            .map(|table| self.plan_parts(table, &mut tasks))
            .collect::<Result<Vec<_>>>()?;
        let outcomes = sync::sync(self.files, self.supply, &tasks)?;
        for (table, parts) in tables.iter().zip(&parts) {
            self.define_partitions(table, parts, &outcomes)?;
            for part in parts.iter().filter(|part| !part.is_whole(&outcomes)) {
                let mut want = SyncExtent::default();
                want.raise(part.image.name(), part.image.level.max(SyncLevel::Mirror));
                self.next.owe(&table.image.name, &want);
            }
        }
        if let Some(txns) = &mut txns {
            txns.close(self.metastore, image)?;
        }
        self.define_constraints(&tables)?;
        self.finish_databases()?;
        for (table, parts) in tables.iter().zip(&parts) {
            self.ask_for_compactions(table, parts, &outcomes)?;
            self.job.monitor.update(|now| {
                let progress = now.table(&table.image.name.to_string());
                (progress.copied, progress.changes_applied) = (true, progress.changes_applied + 1);
            });
        }
        Ok(txns)
    }

    fn on_target(&self, name: &TableName) -> TableName {
        self.checkpoint.selection.on_target(name)
    }

    fn save_checkpoint(&mut self) -> Result<()> {
        save(self.metastore, self.job, self.home, &self.checkpoint)
    }
}
