//! A target warehouse, as the commands see it.

use std::collections::BTreeMap;

use txferry_core::{Error, Result};
use txferry_job::{Job, MapEntry};

use super::checkpoint::{Checkpoint, CheckpointStore};
use super::stamp::Stamp;
use super::txn_map::TxnMap;
use super::{Applier, ownership};
use crate::files::{FileOrigin, Files};
use crate::image::Image;
use crate::metastore::{BATCH, Metastore};
use crate::model::{TableName, TableSelection, table};

/// The target of one replication.
pub struct Target<'a> {
    pub metastore: Metastore,
    store: CheckpointStore,
    job: &'a Job,
    files: &'a Files,
    open_txns: Option<Vec<MapEntry>>,
}

impl<'a> Target<'a> {
    pub fn new(job: &'a Job, files: &'a Files, url: &str) -> Result<Self> {
        Ok(Self {
            metastore: Metastore::new("target", url, &job.stop)?,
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

    /// Saves the checkpoint of a new bootstrap. A replication's first bootstrap refuses a target
    /// that has tables in the policies.
    pub fn begin_bootstrap(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        if self.stored_checkpoint().is_some() {
            return self.save_checkpoint(checkpoint);
        }
        if let [first, others @ ..] = &self.selected_tables(&checkpoint.selection)?[..] {
            let more = match others.len() {
                0 => String::new(),
                count => format!(" and {count} more"),
            };
            let help =
                "drop or --exclude those tables, or copy into another database with --target-db";
            return Err(
                Error::failed(format!("the target already has the table {first}{more}"))
                    .with_note("nothing was changed")
                    .with_help(help),
            );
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

    /// Applies an image. Returns the checkpoint after it, which the caller saves.
    pub fn apply(
        &mut self,
        before: &Checkpoint,
        image: &Image,
        origin: FileOrigin<'_>,
    ) -> Result<Checkpoint> {
        let mut applier = Applier {
            metastore: &mut self.metastore,
            store: &mut self.store,
            job: self.job,
            files: self.files,
            origin,
            image,
            selection: &before.selection,
            checkpoint: before.clone(),
            next: image.next.clone(),
            databases: BTreeMap::new(),
        };
        if let Some(txn_map) = applier.apply()? {
            self.open_txns = Some(txn_map.list());
        }
        Ok(Checkpoint {
            cursor: applier.next,
            events_read: before.events_read + image.events_read,
            events_nullified: before.events_nullified + image.events_nullified,
            ..before.clone()
        })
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
                    Stamp::remove(&mut definition);
                    definition.retain(|id| id <= table::OWNER_TYPE);
                    self.metastore.alter_table(&name, definition)?;
                }
            }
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
