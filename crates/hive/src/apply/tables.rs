//! Creates and alters the tables of an image, once they have their names.

use std::collections::BTreeSet;

use txferry_core::{Error, ErrorKind, Result};

use super::renames::FoundTables;
use super::stamp::mark_folder;
use super::txn_map::TxnMap;
use super::{Applier, adapt};
use crate::image::{Repair, SyncExtent, SyncLevel, TableContent, TableImage, Writes};
use crate::metastore::exception;
use crate::model::{self, Constraint, EXTERNAL, MATERIALIZED_VIEW, TABLE, TableName, VIEW, table};
use crate::thrift::Struct;

/// A table that is defined on the target as its image says.
pub struct DefinedTable<'a> {
    pub image: &'a TableImage,
    pub content: &'a TableContent,
    /// Its name on the target.
    pub name: TableName,
    /// Its folder on the target. A view has none.
    pub folder: Option<String>,
    pub source_folder: Option<String>,
    /// It is external, and its folders hold its rows, so `--map-location` applies to it.
    pub may_be_mapped: bool,
    /// The user gave its folder.
    pub is_given: bool,
    /// Its definition on the target, which stays until its files have arrived in another folder.
    pub moves_from: Option<Struct>,
    /// It has just been created, so it has no partitions and no constraints.
    pub is_new: bool,
    /// The least level at which each of its parts is synced.
    pub min_level: SyncLevel,
    /// The constraints that it had on the target before it was made anew. They are restored if the
    /// image has none.
    pub old_constraints: Option<Vec<Constraint>>,
}

impl<'a> DefinedTable<'a> {
    /// Tells the user of a change, if they have asked for a repair.
    pub fn report(&self, change: impl std::fmt::Display) {
        if self.image.repair >= Repair::Takeover {
            tracing::info!("{}: {change}", self.name);
        }
    }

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
pub enum Alteration {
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
                Ok(None) => {
                    let extent = SyncExtent::everything(table.repair.max(Repair::Gap));
                    self.next.add_pending(&table.name, &extent);
                }
                Err(error) => return Err(refusal(&table.name, error)),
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
        let definition = content.definition.unpack();
        let mut table = DefinedTable {
            image,
            content,
            name: self.selection.on_target(&image.name),
            folder: None,
            source_folder: TABLE.location(&definition).map(str::to_owned),
            may_be_mapped: model::is_type(&definition, EXTERNAL) && !TABLE.has_links(&definition),
            is_given: false,
            moves_from: None,
            is_new: false,
            min_level: SyncLevel::Keep,
            old_constraints: None,
        };
        let is_pending = self.is_pending_whole(image);
        if content.is_complete && is_pending {
            table.min_level = SyncLevel::Mirror;
        }
        if let Existing::Table(found) | Existing::TableWithLostWrites(found) = &existing {
            self.place_existing(&mut table, found)?;
        }
        if let Existing::Table(found) = &existing
            && (image.repair < Repair::Takeover || is_of_same_kind(&definition, found))
            && (table.moves_from.is_some()
                || matches!(self.alter(&table, found)?, Alteration::Done))
        {
            return Ok(Some(table));
        }
        if !content.is_complete {
            return Ok(None);
        }
        // The table is older than the batch, and is about to exist without its files. Should this
        // load be cut off, the next one must know that it lacks more than the batch's changes.
        if let Some(name_before) = &image.name_before
            && !self.checkpoint.cursor.awaits_bootstrap(name_before)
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
                self.clear_views_built_from(&table.name)?;
                self.drop_own_table(&found)?;
                (table.folder, table.moves_from) = (None, None);
            }
            Existing::TableWithLostWrites(_) => self.forget_write_ids(&mut table)?,
        }
        self.create(&mut table)?;
        table.report("created");
        Ok(Some(table))
    }

    /// Whether the checkpoint says that every folder of a table must be synced.
    fn is_pending_whole(&self, table: &TableImage) -> bool {
        self.checkpoint.cursor.pending.iter().any(|(name, extent)| {
            table.name_before.as_ref() == Some(name) && extent.all >= SyncLevel::Mirror
        })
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
        mark_folder(TABLE, &mut wanted, table.is_given);
        Ok(wanted)
    }

    pub(super) fn alter(&mut self, table: &DefinedTable<'_>, found: &Struct) -> Result<Alteration> {
        let mut wanted = self.wanted(table)?;
        let (attributes, present) = (TABLE.attributes(&wanted), TABLE.attributes(found));
        let stamp = self.current_stamp(found);
        if stamp.is_some() && table.moves_from.is_none() && attributes.are_met_by(&present) {
            return Ok(Alteration::Done);
        }
        if let Some(name) = attributes.differing(&present).next() {
            table.report(format_args!("its definition is altered ({name})"));
        }
        adapt::keep_replicator_properties(&mut wanted, found, table::PROPERTIES);
        let stamp = stamp.unwrap_or(self.stamp_for(table.image));
        stamp.put_on(&mut wanted, &self.job.name);
        mark_folder(TABLE, &mut wanted, table.is_given);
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
    pub(super) fn create(&mut self, table: &mut DefinedTable<'_>) -> Result<()> {
        table.is_new = true;
        table.min_level = SyncLevel::Mirror;
        let definition = table.content.definition.unpack();
        let needs_folder = table.folder.is_none() && TABLE.location(&definition).is_some();
        let is_placed_by_target =
            model::is_transactional(&definition) && self.metastore.is_hive4()?;
        if needs_folder && !is_placed_by_target {
            self.place_new(table, &definition)?;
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
}

/// Whether Hive can alter the one table into the other.
fn is_of_same_kind(a: &Struct, b: &Struct) -> bool {
    let kind = |table| {
        let is_view = [VIEW, MATERIALIZED_VIEW].map(|kind| model::is_type(table, kind));
        (
            is_view,
            model::is_transactional(table),
            model::is_insert_only(table),
        )
    };
    kind(a) == kind(b) && model::partition_keys(a).eq(model::partition_keys(b))
}

/// Names the table of the source that an error is about, and offers to set it aside.
pub(super) fn refusal(table: &TableName, error: Error) -> Error {
    let error = error.context(format!("cannot load {table}"));
    if error.kind() != ErrorKind::Failed {
        return error;
    }
    let offer = format!("`txferry skip {table}` lets the other tables go on");
    match error.help().map(|help| format!("{help}; {offer}")) {
        Some(help) => error.with_help(help),
        None => error.with_help(offer),
    }
}
