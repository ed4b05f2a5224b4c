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
mod grants;
mod leftovers;
mod mapping;
mod ownership;
mod partitions;
mod placement;
mod planned_part;
mod renames;
mod renewal;
mod requests;
mod stamp;
mod statistics;
mod tables;
mod txn_map;
mod warehouse;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use txferry_core::{Error, Result};
use txferry_job::Job;
use txferry_store::Access;

pub use self::checkpoint::Checkpoint;
use self::checkpoint::CheckpointStore;
pub use self::leftovers::Leftover;
use self::partitions::Compactions;
use self::placement::FoldersInUse;
pub use self::requests::{Request, RequestKind};
use self::tables::DefinedTable;
pub use self::txn_map::TxnMap;
pub use self::warehouse::Target;
use crate::files::{FileOrigin, Files};
use crate::image::{Cursor, Image, Skipped};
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
    skipped: &'a Skipped,
    folders_in_use: &'a mut Option<FoldersInUse>,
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
        let mut tables = self.define_tables(found, txn_map.as_ref())?;
        let compactions = match &mut txn_map {
            Some(txn_map) => self.sync_in_txns(&mut tables, txn_map)?,
            None => self.sync_parts(&tables)?,
        };
        self.define_constraints(&tables)?;
        self.finish_databases()?;
        self.define_grants()?;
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

    /// Syncs the tables' parts while their write ids are open, and then ends the transactions.
    fn sync_in_txns(
        &mut self,
        tables: &mut [DefinedTable<'a>],
        txn_map: &mut TxnMap,
    ) -> Result<Vec<Compactions<'a>>> {
        let unfit: BTreeSet<TableName> = self.tables_to_renew(tables, txn_map)?;
        let fit = tables.iter().filter(|table| !unfit.contains(&table.name));
        let writes = Vec::from_iter(fit.filter_map(DefinedTable::writes));
        txn_map.allocate_write_ids(self.metastore, &writes, &self.image.next)?;
        let compactions = self.sync_parts(tables)?;
        // A table is made anew only once it has its files, so that readers miss it for a moment.
        for table in tables
            .iter_mut()
            .filter(|table| unfit.contains(&table.name))
        {
            self.forget_write_ids(table)?;
            self.create(table)?;
            txn_map.allocate_write_ids(
                self.metastore,
                table.writes().as_slice(),
                &self.image.next,
            )?;
            self.sync_parts(std::slice::from_ref(table))?;
        }
        txn_map.end_txns(self.metastore, self.image)?;
        Ok(compactions)
    }

    fn txn_map_if_needed(&mut self) -> Result<Option<TxnMap>> {
        let image = self.image;
        let has_writes = image.contents().any(|(_, it)| it.writes.is_some());
        let ends_txns = !image.committed.is_empty() || !image.aborted.is_empty();
        if !has_writes && !ends_txns && !self.checkpoint.cursor.needs_bootstrap {
            return Ok(None);
        }
        Ok(Some(TxnMap::read(
            self.metastore,
            &self.job.name,
            self.selection,
        )?))
    }

    /// Takes a table's name on the target.
    fn is_skipped(&self, name: &TableName) -> bool {
        let on_source = self.selection.on_source(name);
        on_source.is_some_and(|name| self.skipped.contains(&name, None))
    }

    /// Gives a folder of the target the access that its source has, if permissions are carried.
    fn give_access(&self, folder: &str, access: &Arc<Access>) -> Result<()> {
        if self.checkpoint.no_permissions {
            return Ok(());
        }
        self.files
            .give_folder_access(&self.files.open(folder)?, "", access)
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
            .with_help("to copy it again, start run again, or load with --bootstrap")
        })
    }

    /// The definition of a table that has just been created or renamed, as the target stored it.
    fn read_back(&mut self, name: &TableName) -> Result<Struct> {
        let found = self.metastore.tables([name])?.remove(name);
        found.ok_or_else(|| Error::transient(format!("{name} has vanished from the target")))
    }
}
