//! Applies an [`Image`] to a target.
//!
//! Each step looks at what is there and does what is missing, and the checkpoint moves last. So
//! after a crash the same image, or one that reaches further, finishes the work. The order of the
//! steps keeps transactions whole for readers: write ids are opened, then files and partitions
//! arrive, and then the transactions commit in the source's order.

pub mod adapt;
mod checkpoint;
mod constraints;
mod databases;
mod functions;
mod ownership;
mod partitions;
mod renames;
mod stamp;
mod tables;
mod txn_map;
mod warehouse;

use std::collections::BTreeMap;

use txferry_core::{Error, Result};
use txferry_job::Job;

pub use self::checkpoint::Checkpoint;
use self::checkpoint::CheckpointStore;
use self::tables::DefinedTable;
pub use self::txn_map::TxnMap;
pub use self::warehouse::Target;
use crate::files::{FileOrigin, Files};
use crate::image::{Cursor, Image};
use crate::metastore::Metastore;
use crate::model::{TableName, TableSelection};
use crate::thrift::Struct;

/// One image on its way into the target. The modules below add its steps.
struct Applier<'a> {
    metastore: &'a mut Metastore,
    store: &'a mut CheckpointStore,
    job: &'a Job,
    files: &'a Files,
    origin: FileOrigin<'a>,
    image: &'a Image,
    selection: &'a TableSelection,
    /// The checkpoint from before the image.
    checkpoint: Checkpoint,
    /// The cursor after the image, with the tables that the target could not take added as pending.
    next: Cursor,
    /// The databases that have been looked up, by their names on the target.
    databases: BTreeMap<String, Option<Struct>>,
}

impl<'a> Applier<'a> {
    /// Takes all steps. Returns the txn map afterwards, if the image needed it.
    fn apply(&mut self) -> Result<Option<TxnMap>> {
        if self.image.is_empty() {
            return Ok(None);
        }
        self.define_databases()?;
        let found = self.drop_and_rename_tables()?;
        let mut txn_map = self.txn_map_if_needed()?;
        let tables = self.define_tables(found, txn_map.as_ref())?;
        if let Some(txn_map) = &mut txn_map {
            let writes: Vec<_> = tables.iter().filter_map(DefinedTable::writes).collect();
            txn_map.allocate_write_ids(self.metastore, &writes, &self.image.next)?;
        }
        let compactions = self.sync_parts(&tables)?;
        if let Some(txn_map) = &mut txn_map {
            txn_map.end_txns(self.metastore, self.image)?;
        }
        self.define_constraints(&tables)?;
        self.finish_databases()?;
        for (table, compactions) in tables.iter().zip(compactions) {
            self.ask_for_compactions(table, &compactions)?;
            self.job.monitor.update(|now| {
                let progress = now.table(&table.image.name.to_string());
                progress.copied = true;
                progress.changes_applied += 1;
            });
        }
        Ok(txn_map)
    }

    fn txn_map_if_needed(&mut self) -> Result<Option<TxnMap>> {
        let image = self.image;
        let has_writes = image.contents().any(|(_, it)| it.writes.is_some());
        let ends_txns = !image.committed.is_empty() || !image.aborted.is_empty();
        if !has_writes && !ends_txns && !image.is_bootstrap {
            return Ok(None);
        }
        Ok(Some(TxnMap::read(
            self.metastore,
            &self.job.name,
            self.selection,
        )?))
    }

    /// Looks a database up by its name on the target.
    fn database(&mut self, name: &str) -> Result<Option<Struct>> {
        if !self.databases.contains_key(name) {
            let found = self.metastore.database(name)?;
            self.databases.insert(name.to_owned(), found);
        }
        Ok(self.databases[name].clone())
    }

    fn existing_database(&mut self, name: &str) -> Result<Struct> {
        self.database(name)?.ok_or_else(|| {
            Error::failed(format!(
                "the database {name} has been dropped on the target"
            ))
            .with_help("to copy it again, run or load with --bootstrap")
        })
    }

    /// The definition of a table that has just been created or renamed, as the target stored it.
    fn read_back(&mut self, name: &TableName) -> Result<Struct> {
        let found = self.metastore.tables([name])?.remove(name);
        found.ok_or_else(|| Error::transient(format!("{name} has vanished from the target")))
    }
}
