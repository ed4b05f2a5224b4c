//! A target warehouse, as the commands see it.

use std::collections::BTreeMap;

use txferry_core::{Error, Result};
use txferry_job::{Job, MapEntry};

use super::checkpoint::{Checkpoint, CheckpointStore};
use super::placement::FoldersInUse;
use super::stamp::{Stamp, has_given_folder, mark_folder};
use super::txn_map::TxnMap;
use super::{Applier, Leftover, RequestKind, ownership};
use crate::files::{FileOrigin, Files};
use crate::image::{Image, Skipped};
use crate::metastore::{BATCH, Metastore};
use crate::model::{self, PARTITION, TABLE, TableName, TableSelection, table};

/// The target of one replication.
pub struct Target<'a> {
    pub metastore: Metastore,
    /// As of the last reading of the requests.
    pub skipped: Skipped,
    /// They are read when a table is first taken over.
    folders_in_use: Option<FoldersInUse>,
    store: CheckpointStore,
    job: &'a Job,
    files: &'a Files,
    open_txns: Option<Vec<MapEntry>>,
}

impl<'a> Target<'a> {
    pub fn new(job: &'a Job, files: &'a Files, url: &str) -> Result<Self> {
        Ok(Self {
            metastore: Metastore::new("target", url, &job.stop)?,
            skipped: Skipped::default(),
            folders_in_use: None,
            store: CheckpointStore::new(&job.name),
            job,
            files,
            open_txns: None,
        })
    }

    /// Reads the checkpoint. There is none before the replication has been started.
    pub fn read_checkpoint(&mut self) -> Result<Option<Checkpoint>> {
        self.store.read(&mut self.metastore)?;
        Ok(self.stored_checkpoint().cloned())
    }

    /// The checkpoint as it was last read or saved.
    pub fn stored_checkpoint(&self) -> Option<&Checkpoint> {
        self.store.checkpoint()
    }

    pub fn save_checkpoint(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        self.store.save(&mut self.metastore, checkpoint)
    }

    /// Saves the checkpoint again if it has an older format. Only an older txferry has such a one,
    /// so no `run` of this version is at work.
    pub fn upgrade_checkpoint(&mut self) -> Result<()> {
        match self
            .stored_checkpoint()
            .filter(|_| self.store.is_outdated())
            .cloned()
        {
            Some(checkpoint) => self.save_checkpoint(&checkpoint),
            None => Ok(()),
        }
    }

    /// The name of the database that holds the checkpoint.
    pub fn checkpoint_database(&self) -> &str {
        self.store.database_name()
    }

    /// The open entries of the txn map, as of the last image that had transactions.
    pub fn open_txns(&self) -> Option<&[MapEntry]> {
        self.open_txns.as_deref()
    }

    /// The target's tables in the policies, and any that a crash has left under a temporary name.
    pub fn selected_tables(&mut self, selection: &TableSelection) -> Result<Vec<TableName>> {
        ownership::selected_tables(&mut self.metastore, selection)
    }

    /// Fails if the target has tables in these policies that were not in the ones `before`.
    pub fn expect_no_tables(
        &mut self,
        selection: &TableSelection,
        before: Option<&TableSelection>,
    ) -> Result<()> {
        let mut names = self.selected_tables(selection)?;
        if let Some(before) = before {
            names.retain(|name| {
                before
                    .on_source(name)
                    .is_none_or(|name| !before.contains(&name))
            });
            let mut tables = self.metastore.tables(&names)?;
            tables.retain(|_, table| Stamp::of(table, &self.job.name).is_none());
            names = tables.into_keys().collect();
        }
        let [first, others @ ..] = &names[..] else {
            return Ok(());
        };
        let more = match others.len() {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        Err(
            Error::failed(format!("the target already has the table {first}{more}"))
                .with_note("nothing was changed")
                .with_help(
                    "run with --reconcile to make them equal to the source's; or drop or --exclude \
                 them, or copy into another database with --target-db",
                ),
        )
    }

    /// The highest generation in this replication's stamps, which can outlast its checkpoint.
    pub fn last_generation(&mut self, selection: &TableSelection) -> Result<u64> {
        let mut last = 0;
        for names in self.selected_tables(selection)?.chunks(BATCH) {
            for table in self.metastore.tables(names)?.values() {
                last = last.max(Stamp::of(table, &self.job.name).map_or(0, |it| it.generation));
            }
        }
        Ok(last)
    }

    /// Saves the checkpoint of a new bootstrap. Unless it reconciles, a replication's first one
    /// refuses a target that has tables in the policies.
    pub fn begin_bootstrap(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        if self.stored_checkpoint().is_some() {
            return self.save_checkpoint(checkpoint);
        }
        if !checkpoint.cursor.is_reconciling() {
            self.expect_no_tables(&checkpoint.selection, None)?;
        }
        self.save_checkpoint(checkpoint)?;
        // Reading it back shows the folder that the target has chosen for its database.
        self.read_checkpoint()?;
        if let Err(error) = self.expect_reachable() {
            // Leave nothing behind. Should this fail too, the first error is the one that matters.
            let _ = self.metastore.drop_database(self.store.database_name());
            return Err(error);
        }
        Ok(())
    }

    /// Checks that this machine sees the folder of the checkpoint's database. With `file:`
    /// locations, txferry could otherwise write to a disk that the target's readers never see.
    pub fn expect_reachable(&self) -> Result<()> {
        if let Some(folder) = self.store.folder()
            && folder.starts_with("file:")
            && !self.files.exists(folder)?
        {
            return Err(Error::failed(format!(
                "the target's folder {folder} cannot be found from this machine"
            ))
            .with_help("run txferry where the target's files are mounted under the same path"));
        }
        Ok(())
    }

    /// Applies an image, without what is skipped. Returns the checkpoint after it, which the caller
    /// saves.
    pub fn apply(
        &mut self,
        before: &Checkpoint,
        image: &mut Image,
        origin: FileOrigin<'_>,
    ) -> Result<Checkpoint> {
        for new_name in image.leave_out(&self.skipped) {
            self.add_request(RequestKind::Skip, &new_name.to_string())?;
            self.skipped.0.insert(new_name.to_string());
        }
        let mut applier = self.applier(before, image, origin);
        let txn_map = applier.apply()?;
        let Applier {
            mut next,
            checkpoint,
            ..
        } = applier;
        if let Some(txn_map) = txn_map {
            self.open_txns = Some(txn_map.list());
        }
        next.unread
            .retain(|it| !self.skipped.contains(&it.table, it.partition.as_deref()));
        Ok(Checkpoint {
            as_of: image.read_at.filter(|_| next.is_settled()).or(before.as_of),
            cursor: next,
            events_read: before.events_read + image.events_read,
            events_nullified: before.events_nullified + image.events_nullified,
            ..checkpoint
        })
    }

    /// Decides on each table in the policies that the latest bootstrap has neither made nor taken
    /// over. `decide` is given its name on the source, and whether an earlier bootstrap made it.
    pub fn clear_leftovers(
        &mut self,
        checkpoint: &Checkpoint,
        decide: impl FnMut(&TableName, bool) -> Result<Leftover>,
    ) -> Result<()> {
        self.applier(checkpoint, &Image::default(), FileOrigin::Source)
            .clear_leftovers(decide)
    }

    fn applier<'b>(
        &'b mut self,
        before: &'b Checkpoint,
        image: &'b Image,
        origin: FileOrigin<'b>,
    ) -> Applier<'b> {
        Applier {
            metastore: &mut self.metastore,
            store: &mut self.store,
            job: self.job,
            files: self.files,
            origin,
            image,
            selection: &before.selection,
            skipped: &self.skipped,
            folders_in_use: &mut self.folders_in_use,
            checkpoint: before.clone(),
            next: image.next.clone(),
            databases: BTreeMap::new(),
        }
    }

    /// Removes the marks of given folders from a table's partitions.
    fn unmark_partitions(&mut self, table: &TableName) -> Result<()> {
        for names in self.metastore.partition_names(table)?.chunks(BATCH) {
            let mut marked = self.metastore.partitions(table, names)?;
            marked.retain(|partition| has_given_folder(PARTITION, partition));
            for partition in &mut marked {
                mark_folder(PARTITION, partition, false);
            }
            if !marked.is_empty() {
                self.metastore.alter_partitions(table, marked)?;
            }
        }
        Ok(())
    }

    /// Aborts the open transactions of the txn map, and removes the stamps and the checkpoint. The
    /// data stays.
    pub fn remove(&mut self) -> Result<()> {
        let Some(checkpoint) = self.read_checkpoint()? else {
            return Ok(());
        };
        let mut txn_map = TxnMap::read(&mut self.metastore, &self.job.name, &checkpoint.selection)?;
        txn_map.abort_all(&mut self.metastore)?;
        for names in self.selected_tables(&checkpoint.selection)?.chunks(BATCH) {
            for (name, mut definition) in self.metastore.tables(names)? {
                if Stamp::of(&definition, &self.job.name).is_some() {
                    if model::is_partitioned(&definition) {
                        self.unmark_partitions(&name)?;
                    }
                    Stamp::remove(&mut definition);
                    mark_folder(TABLE, &mut definition, false);
                    definition.retain(|id| id <= table::OWNER_TYPE);
                    self.metastore.alter_table(&name, definition)?;
                }
            }
        }
        for request in self.read_requests()? {
            self.remove_request(&request)?;
        }
        self.metastore.drop_database(self.store.database_name())?;
        if let Some(folder) = self.store.folder()
            && let Err(error) = self.files.delete_if_empty(folder)
        {
            tracing::warn!("{error}");
        }
        self.store = CheckpointStore::new(&self.job.name);
        Ok(())
    }
}
