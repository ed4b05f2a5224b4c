//! Creates and alters the tables of an image, once they have their names.

use std::collections::BTreeSet;

use txferry_core::{ErrorKind, Result};

use super::renames::FoundTables;
use super::txn_map::TxnMap;
use super::{Applier, adapt};
use crate::files::location;
use crate::image::{SyncExtent, SyncLevel, TableContent, TableImage, Writes};
use crate::metastore::{TableFiles, exception};
use crate::model::{self, Constraint, EXTERNAL, MATERIALIZED_VIEW, TABLE, TableName, table};
use crate::thrift::Struct;

/// A table that is defined on the target as its image says.
pub struct DefinedTable<'a> {
    pub image: &'a TableImage,
    pub content: &'a TableContent,
    /// Its name on the target.
    pub name: TableName,
    /// Its folder on the target. A view has none.
    pub folder: Option<String>,
    /// It has just been created, so it has no partitions and no constraints.
    pub is_new: bool,
    /// The least level at which each of its parts is synced.
    pub min_level: SyncLevel,
    /// The constraints that it had on the target before it was made anew. They are restored if the
    /// image has none.
    pub old_constraints: Option<Vec<Constraint>>,
}

impl<'a> DefinedTable<'a> {
    /// Its name on the source and its write ids, if it is transactional.
    pub fn writes(&self) -> Option<(&'a TableName, &'a Writes)> {
        Some((&self.image.name, self.content.writes.as_ref()?))
    }
}

/// What the target has of a table.
enum Existing {
    Nothing,
    Table(Struct),
    /// The target has aborted a write to it that the source has committed.
    TableWithLostWrites(Struct),
}

/// How an attempt to alter a table has ended.
enum Alteration {
    Done,
    /// The target will not make the table transactional, so it must be created that way.
    ConversionRefused,
}

impl<'a> Applier<'a> {
    /// Defines each table that the image has content for. One that the target lacks, and of which
    /// the image has only a part, is left pending instead.
    pub(super) fn define_tables(
        &mut self,
        mut found: FoundTables,
        txn_map: Option<&TxnMap>,
    ) -> Result<Vec<DefinedTable<'a>>> {
        let mut tables = Vec::new();
        for (index, table) in self.image.tables.iter().enumerate() {
            if let Some(content) = &table.content {
                tables.push((table, content, found.remove(&index)));
            }
        }
        // A materialized view needs the tables that it was built from, so those go first.
        tables.sort_by_cached_key(|(_, content, _)| {
            model::is_type(&content.definition.unpack(), MATERIALIZED_VIEW)
        });
        let mut existing_writes = Vec::new();
        for (table, content, found) in &tables {
            if let (Some(writes), Some(_)) = (&content.writes, found) {
                existing_writes.push((&table.name, writes));
            }
        }
        let lost = match txn_map {
            Some(txn_map) => txn_map.lost_writes(self.metastore, &existing_writes, self.image)?,
            None => BTreeSet::new(),
        };
        let mut defined = Vec::new();
        for (table, content, found) in tables {
            let existing = match found {
                None => Existing::Nothing,
                Some(found) if lost.contains(&table.name) => Existing::TableWithLostWrites(found),
                Some(found) => Existing::Table(found),
            };
            match self.define_table(table, content, existing) {
                Ok(Some(table)) => defined.push(table),
                Ok(None) => self.next.add_pending(&table.name, &SyncExtent::whole()),
                Err(error) => return Err(error.context(format!("cannot load {}", table.name))),
            }
        }
        Ok(defined)
    }

    /// Returns `None` if the table must be created, and the image has too little of it for that.
    fn define_table(
        &mut self,
        image: &'a TableImage,
        content: &'a TableContent,
        existing: Existing,
    ) -> Result<Option<DefinedTable<'a>>> {
        let mut table = DefinedTable {
            image,
            content,
            name: self.selection.on_target(&image.name),
            folder: None,
            is_new: false,
            min_level: SyncLevel::Keep,
            old_constraints: None,
        };
        let is_pending = self.is_pending_whole(image);
        if content.is_complete && is_pending {
            table.min_level = SyncLevel::Mirror;
        }
        if let Existing::Table(found) | Existing::TableWithLostWrites(found) = &existing {
            table.folder = self.own_folder(found, content)?;
        }
        if let Existing::Table(found) = &existing
            && let Alteration::Done = self.alter(&table, found)?
        {
            return Ok(Some(table));
        }
        if !content.is_complete {
            return Ok(None);
        }
        // The table is older than the batch, and is about to exist without its files. Should this
        // load be cut off, the next one must know that it lacks more than the batch's changes.
        if let Some(name_before) = &image.name_before
            && !self.image.is_bootstrap
            && !is_pending
        {
            let cursor = &mut self.checkpoint.cursor;
            cursor.add_pending(name_before, &SyncExtent::whole());
            self.store.save(self.metastore, &self.checkpoint)?;
        }
        match existing {
            Existing::Nothing => {}
            Existing::Table(found) => {
                self.drop_own_table(&found)?;
                table.folder = None;
            }
            Existing::TableWithLostWrites(found) => self.forget_write_ids(&mut table, &found)?,
        }
        table.is_new = true;
        table.min_level = SyncLevel::Mirror;
        self.create(&mut table)?;
        Ok(Some(table))
    }

    /// Whether the checkpoint says that every folder of a table must be synced.
    fn is_pending_whole(&self, table: &TableImage) -> bool {
        self.checkpoint.cursor.pending.iter().any(|(name, extent)| {
            table.name_before.as_ref() == Some(name) && extent.all >= SyncLevel::Mirror
        })
    }

    /// Only a drop makes Hive forget a table's write ids, and in Hive 4 only one that deletes the
    /// files too.
    fn forget_write_ids(&mut self, table: &mut DefinedTable<'_>, found: &Struct) -> Result<()> {
        tracing::warn!(
            "a transaction on {} was aborted on the target alone, so the table is made anew",
            table.name
        );
        table.old_constraints = Some(self.metastore.constraints(&table.name)?);
        let files = if self.metastore.is_hive4()? {
            TableFiles::Delete
        } else {
            TableFiles::Keep
        };
        self.metastore.drop_table(&model::name_of(found), files)
    }

    /// The definition that a table must have on the target.
    fn wanted(&mut self, table: &DefinedTable<'_>) -> Result<Struct> {
        let mut wanted = adapt::table(
            table.content.definition.unpack(),
            self.selection,
            table.folder.as_deref(),
            self.metastore.version()?,
        );
        self.stamp_for(table.image)
            .put_on(&mut wanted, &self.job.name);
        Ok(wanted)
    }

    fn alter(&mut self, table: &DefinedTable<'_>, found: &Struct) -> Result<Alteration> {
        let mut wanted = self.wanted(table)?;
        if TABLE
            .attributes(&wanted)
            .are_met_by(&TABLE.attributes(found))
        {
            return Ok(Alteration::Done);
        }
        adapt::keep_replicator_properties(&mut wanted, found, table::PROPERTIES);
        if TABLE.columns(&wanted) != TABLE.columns(found) {
            self.metastore.allow_any_change_of_type()?;
        }
        let is_conversion = model::is_transactional(&wanted) != model::is_transactional(found);
        let Err(error) = self.metastore.alter_table(&table.name, wanted) else {
            return Ok(Alteration::Done);
        };
        if is_conversion && error.kind() == ErrorKind::Failed && exception::is_declared(&error) {
            tracing::warn!("{error}; {} is made anew", table.name);
            return Ok(Alteration::ConversionRefused);
        }
        Err(error)
    }

    /// Creates a table, and gives it a folder unless it has one.
    fn create(&mut self, table: &mut DefinedTable<'_>) -> Result<()> {
        let definition = table.content.definition.unpack();
        let needs_folder = table.folder.is_none() && TABLE.location(&definition).is_some();
        let is_placed_by_target =
            model::is_transactional(&definition) && self.metastore.is_hive4()?;
        if needs_folder && !is_placed_by_target {
            table.folder = Some(self.choose_folder(table, &definition)?);
        }
        let wanted = self.wanted(table)?;
        if table.folder.is_some() {
            self.own_folder(&wanted, table.content)?;
        }
        self.metastore.create_table(wanted)?;
        if needs_folder && is_placed_by_target {
            let created = self.read_back(&table.name)?;
            table.folder = self.own_folder(&created, table.content)?;
        }
        Ok(())
    }

    /// The folder that Hive would choose, if it is free. An external table keeps its folder through
    /// a rename, so it always gets one that no later table would choose.
    fn choose_folder(&mut self, table: &DefinedTable<'_>, definition: &Struct) -> Result<String> {
        let db = self.existing_database(&table.name.db)?;
        let usual = location::join(model::folder_of_database(&db), &table.name.folder());
        if !model::is_type(definition, EXTERNAL) && !self.files.exists(&usual)? {
            return Ok(usual);
        }
        let stamp = self.stamp_for(table.image);
        Ok(format!("{usual}-{}-{}", stamp.generation, stamp.position))
    }
}
