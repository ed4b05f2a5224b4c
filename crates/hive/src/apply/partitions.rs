//! Brings a table's partitions and folders in line with its image. A partition is added once its
//! files are there.

use std::collections::{BTreeMap, BTreeSet};

use txferry_core::Result;

use super::ownership::moved;
use super::tables::DefinedTable;
use super::{Applier, adapt};
use crate::files::{FolderSync, SyncOutcome, location};
use crate::image::{SyncLevel, TablePart};
use crate::metastore::BATCH;
use crate::model::{self, CompactionKind, PARTITION};
use crate::thrift::Struct;

/// The compactions that a table needs, each with the name of its partition.
pub type Compactions<'a> = Vec<(Option<&'a str>, CompactionKind)>;

/// What the target's metastore must be told of a part.
#[derive(Clone, Copy, PartialEq, Eq)]
enum PartitionStep {
    Nothing,
    Add,
    Alter,
}

/// A part that may have changed.
struct PlannedPart<'a> {
    image: &'a TablePart,
    /// Its folder on the target.
    folder: Option<String>,
    step: PartitionStep,
    /// The index of its sync among those of the batch, if it has files.
    sync: Option<usize>,
}

impl PlannedPart<'_> {
    /// The definition that the partition must have on the target.
    fn wanted(&self, table: &DefinedTable<'_>) -> Option<Struct> {
        let (_, definition) = self.image.partition.as_ref()?;
        let folder = self.folder.as_deref();
        Some(adapt::partition(definition.unpack(), &table.name, folder))
    }

    /// Finds the step for a partition that the target has already, and takes over its folder.
    fn compare_with(&mut self, found: &Struct, table: &DefinedTable<'_>) -> Result<()> {
        if let (Some(folder), Some(table_folder)) = (PARTITION.location(found), &table.folder) {
            if !location::is_below(folder, table_folder) {
                return Err(moved(&table.name.show(self.image.name()), folder));
            }
            self.folder = Some(folder.to_owned());
        }
        let found = PARTITION.attributes(found);
        self.step = match self.wanted(table) {
            Some(wanted) if PARTITION.attributes(&wanted).are_met_by(&found) => {
                PartitionStep::Nothing
            }
            _ => PartitionStep::Alter,
        };
        Ok(())
    }
}

impl<'a> Applier<'a> {
    /// Drops partitions, copies the files of all tables together, and then adds and alters
    /// partitions. Returns the compactions that each table now needs.
    pub(super) fn sync_parts(
        &mut self,
        tables: &[DefinedTable<'a>],
    ) -> Result<Vec<Compactions<'a>>> {
        let mut syncs = Vec::new();
        let mut plans = Vec::new();
        for table in tables {
            let mut parts = changed_parts(table);
            self.compare_partitions(table, &mut parts)?;
            self.add_syncs(table, &mut parts, &mut syncs)?;
            plans.push(parts);
        }
        let outcomes = self.files.sync(self.origin, &syncs)?;
        let mut all_compactions = Vec::new();
        for (table, parts) in tables.iter().zip(plans) {
            let mut synced = Vec::new();
            let mut compactions = Vec::new();
            for part in parts {
                match part.sync.map(|index| outcomes[index]) {
                    Some(SyncOutcome::SourceChanged) => {
                        let extent = part.image.extent_of_retry();
                        self.next.add_pending(&table.image.name, &extent);
                    }
                    Some(SyncOutcome::NeedsCompaction(kind)) => {
                        compactions.push((part.image.name(), kind));
                        synced.push(part);
                    }
                    Some(SyncOutcome::Synced) | None => synced.push(part),
                }
            }
            self.define_partitions(table, &synced)?;
            all_compactions.push(compactions);
        }
        Ok(all_compactions)
    }

    /// Finds the step for each of the parts that the target has, and drops the partitions that the
    /// source no longer has.
    fn compare_partitions(
        &mut self,
        table: &DefinedTable<'_>,
        parts: &mut [PlannedPart<'_>],
    ) -> Result<()> {
        let content = table.content;
        let definition = content.definition.unpack();
        if table.is_new || !model::is_partitioned(&definition) {
            return Ok(());
        }
        let mut by_name = BTreeMap::new();
        for part in parts {
            if let Some(name) = part.image.name() {
                by_name.insert(name, part);
            }
        }
        let mut asked: Vec<&str> = by_name.keys().copied().collect();
        let mut dropped = Vec::new();
        if content.is_complete {
            let present: BTreeSet<&str> =
                content.parts.iter().filter_map(TablePart::name).collect();
            dropped = self.metastore.partition_names(&table.name)?;
            dropped.retain(|name| !present.contains(name.as_str()));
        } else {
            asked.extend(content.vacated.iter().map(String::as_str));
        }
        for names in asked.chunks(BATCH) {
            for found in self.metastore.partitions(&table.name, names)? {
                let name = model::name_of_partition(&definition, &found);
                match by_name.get_mut(name.as_str()) {
                    Some(part) => part.compare_with(&found, table)?,
                    None => dropped.push(name),
                }
            }
        }
        self.metastore.drop_partitions(&table.name, &dropped)?;
        if let Some(folder) = &table.folder {
            // A load that was cut off may have left the files of a partition that it never added.
            dropped.extend(content.vacated.iter().cloned());
            dropped.sort();
            dropped.dedup();
            self.delete_partition_folders(folder, &dropped)?;
        }
        Ok(())
    }

    /// Deletes the folders of partitions, and those above them that this leaves empty.
    fn delete_partition_folders(&self, table_folder: &str, names: &[String]) -> Result<()> {
        let store = self.files.open(table_folder)?;
        self.files.in_parallel(names, |name| store.delete(name))?;
        let parents: BTreeSet<&str> = names.iter().flat_map(|it| location::parents(it)).collect();
        for parent in parents.into_iter().rev() {
            if store.list(parent)?.is_empty() {
                store.delete(parent)?;
            }
        }
        Ok(())
    }

    /// Adds a sync for each part that has files.
    fn add_syncs(
        &self,
        table: &DefinedTable<'a>,
        parts: &mut [PlannedPart<'a>],
        syncs: &mut Vec<FolderSync<'a>>,
    ) -> Result<()> {
        let Some(home) = &table.folder else {
            return Ok(());
        };
        for part in parts {
            let (Some(source), Some(folder)) = (&part.image.folder, &part.folder) else {
                continue;
            };
            let min_level = match part.step {
                PartitionStep::Add => SyncLevel::Mirror,
                _ => table.min_level,
            };
            part.sync = Some(syncs.len());
            syncs.push(FolderSync {
                source,
                target: self.files.open(folder)?,
                home: home.clone(),
                level: part.image.level.max(min_level),
                writes: table.content.writes.as_ref(),
            });
        }
        Ok(())
    }

    fn define_partitions(
        &mut self,
        table: &DefinedTable<'_>,
        parts: &[PlannedPart<'_>],
    ) -> Result<()> {
        let with_step = |step| {
            parts
                .iter()
                .filter(|it| it.step == step)
                .collect::<Vec<_>>()
        };
        let definitions =
            |parts: &[&PlannedPart<'_>]| parts.iter().filter_map(|it| it.wanted(table)).collect();
        for parts in with_step(PartitionStep::Add).chunks(BATCH) {
            self.metastore
                .add_partitions(&table.name, definitions(parts))?;
        }
        for parts in with_step(PartitionStep::Alter).chunks(BATCH) {
            self.metastore
                .alter_partitions(&table.name, definitions(parts))?;
        }
        Ok(())
    }

    /// A replicated commit does not tell the target's initiator what it changed, so without this no
    /// compaction would ever start there.
    pub(super) fn ask_for_compactions(
        &mut self,
        table: &DefinedTable<'_>,
        compactions: &Compactions<'_>,
    ) -> Result<()> {
        if compactions.is_empty() {
            return Ok(());
        }
        let definition = table.content.definition.unpack();
        if model::is_true(&definition, "no_auto_compaction") {
            return Ok(());
        }
        for &(partition, mut kind) in compactions {
            if model::is_insert_only(&definition) {
                kind = CompactionKind::Major;
            }
            self.metastore.compact(&table.name, partition, kind)?;
        }
        Ok(())
    }
}

/// The parts that must be synced, planned as if the target had no partitions yet.
fn changed_parts<'a>(table: &DefinedTable<'a>) -> Vec<PlannedPart<'a>> {
    let mut parts = Vec::new();
    for image in &table.content.parts {
        let is_unchanged = image.level.max(table.min_level) == SyncLevel::Keep;
        // In a table that has files, a part without a folder is pending.
        if is_unchanged || image.folder.is_some() != table.folder.is_some() {
            continue;
        }
        let mut part = PlannedPart {
            image,
            folder: table.folder.clone(),
            step: PartitionStep::Nothing,
            sync: None,
        };
        if let Some(name) = image.name() {
            part.folder = table.folder.as_ref().map(|it| location::join(it, name));
            part.step = PartitionStep::Add;
        }
        parts.push(part);
    }
    parts
}
