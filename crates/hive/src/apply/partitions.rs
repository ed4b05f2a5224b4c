//! Brings a table's partitions and folders in line with its image. A partition is added once its
//! files are there.

use std::collections::{BTreeMap, BTreeSet};

use txferry_core::{Error, Result};

use super::Applier;
use super::planned_part::{PartitionStep, PlannedPart};
use super::tables::{DefinedTable, refusal};
use crate::files::{FileOrigin, FolderSync, SyncOutcome, location, missing_folder};
use crate::image::{Repair, SyncExtent, SyncLevel, TablePart, Unread};
use crate::metastore::BATCH;
use crate::model::{self, CompactionKind, EXTERNAL};

/// The compactions that a table needs, each with the name of its partition.
pub type Compactions<'a> = Vec<(Option<&'a str>, CompactionKind)>;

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
            let parts = self.plan_parts(table, &mut syncs);
            plans.push(parts.map_err(|error| refusal(&table.image.name, error))?);
        }
        let outcomes = self.files.sync(self.origin, &syncs)?;
        let mut compactions = Vec::new();
        for (table, parts) in tables.iter().zip(plans) {
            let needed = self.finish_parts(table, parts, &outcomes);
            compactions.push(needed.map_err(|error| refusal(&table.image.name, error))?);
        }
        Ok(compactions)
    }

    fn plan_parts(
        &mut self,
        table: &DefinedTable<'a>,
        syncs: &mut Vec<FolderSync<'a>>,
    ) -> Result<Vec<PlannedPart<'a>>> {
        if let (Some(folder), Some(access), None) = (
            &table.folder,
            &table.content.access,
            table.content.own_part(),
        ) {
            self.give_access(folder, access)?;
        }
        let mut parts = self.changed_parts(table)?;
        self.compare_partitions(table, &mut parts)?;
        let mut planned = Vec::new();
        for mut part in parts {
            if self.would_be_emptied(table, &part)? {
                let source = part.image.folder.as_ref().map_or("", |it| &it.location);
                self.set_aside(table, &part, &missing_folder(source));
                continue;
            }
            self.avoid_taken_folder(&mut part, table)?;
            if let Some(sync) = self.sync_of(table, &part)? {
                part.sync = Some(syncs.len());
                syncs.push(sync);
            }
            planned.push(part);
        }
        Ok(planned)
    }

    /// Whether the target has files for a part whose folder is missing on the source.
    fn would_be_emptied(&self, table: &DefinedTable<'_>, part: &PlannedPart<'_>) -> Result<bool> {
        let is_missing = part.image.folder.as_ref().is_some_and(|it| it.is_missing);
        match part
            .old_folder
            .as_ref()
            .or(part.folder.as_ref())
            .filter(|_| is_missing)
        {
            Some(folder) => {
                Ok(table.moves_from.is_some() || self.files.list_folder(folder)?.has_files())
            }
            None => Ok(false),
        }
    }

    fn set_aside(&mut self, table: &DefinedTable<'_>, part: &PlannedPart<'_>, error: &Error) {
        let image = table.image;
        self.next.add_unread(Unread::new(
            &image.name,
            part.image.name(),
            error,
            image.repair,
        ));
    }

    /// Defines the parts whose files have arrived, and leaves the others for a later batch.
    fn finish_parts(
        &mut self,
        table: &DefinedTable<'a>,
        parts: Vec<PlannedPart<'a>>,
        outcomes: &[SyncOutcome],
    ) -> Result<Compactions<'a>> {
        let mut synced = Vec::new();
        let mut compactions = Vec::new();
        let mut changed_files = 0;
        for part in parts {
            match part.sync.map(|index| &outcomes[index]) {
                Some(SyncOutcome::SourceChanged) => {
                    let mut extent = match table.moves_from {
                        Some(_) => SyncExtent::whole(),
                        None => part.image.extent_of_retry(),
                    };
                    extent.repair = table.image.repair;
                    self.next.add_pending(&table.image.name, &extent);
                }
                Some(SyncOutcome::Unreadable(error)) => self.set_aside(table, &part, error),
                Some(SyncOutcome::Synced {
                    changes,
                    compaction,
                }) => {
                    compactions.extend(compaction.map(|kind| (part.image.name(), kind)));
                    changed_files += changes;
                    synced.push(part);
                }
                None => synced.push(part),
            }
        }
        if changed_files > 0 {
            table.report(format_args!("files copied or deleted: {changed_files}"));
        }
        let has_own_files = synced.iter().any(|part| part.image.partition.is_none());
        synced.retain(|part| part.image.within.is_none() || has_own_files);
        self.define_partitions(table, &synced)?;
        match &table.moves_from {
            Some(_) if synced.len() < table.content.parts.len() => return Ok(compactions),
            Some(before) => self.finish_move(table, before)?,
            None => {}
        }
        self.define_statistics(table, &synced)?;
        Ok(compactions)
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
                    Some(part) => self.compare_partition(part, &found, table)?,
                    None => dropped.push(name),
                }
            }
        }
        self.metastore.drop_partitions(&table.name, &dropped)?;
        if !dropped.is_empty() {
            table.report(format_args!("partitions dropped: {}", dropped.len()));
        }
        // Hive leaves the files of an external partition, and in a given folder so does txferry.
        let keeps_files = table.is_given && model::is_type(&definition, EXTERNAL);
        if let Some(folder) = table
            .folder
            .as_ref()
            .filter(|_| !keeps_files && content.own_part().is_none())
        {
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

    /// The sync of a part, if it has files.
    fn sync_of(
        &self,
        table: &DefinedTable<'a>,
        part: &PlannedPart<'a>,
    ) -> Result<Option<FolderSync<'a>>> {
        let source = part.image.folder.as_ref().filter(|it| !it.is_missing);
        let (Some(source), Some(folder), Some(home)) = (source, &part.folder, &table.folder) else {
            return Ok(None);
        };
        let mut level = part.image.level.max(table.min_level);
        if part.step == PartitionStep::Add || part.old_folder.is_some() {
            level = level.max(SyncLevel::Mirror);
        }
        // Only the source itself can be compared with.
        let is_repaired = level >= SyncLevel::Mirror && matches!(self.origin, FileOrigin::Source);
        let writes = table.content.writes.as_ref();
        Ok(Some(FolderSync {
            source,
            target: self.files.open(folder)?,
            home: home.clone(),
            level,
            writes,
            repair: if is_repaired {
                table.image.repair
            } else {
                Repair::None
            },
            with_access: !self.checkpoint.no_permissions,
            may_wait: table.is_new && self.checkpoint.cursor.needs_bootstrap
                || writes.is_none_or(|writes| writes.ended.is_empty()),
        }))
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
        // A partition that `--map-location` has taken out of txferry's own folder leaves nothing there.
        for part in parts
            .iter()
            .filter(|it| !table.is_given && it.image.within.is_none())
        {
            if let (Some(old), Some(new), Some(home)) =
                (&part.old_folder, &part.folder, &table.folder)
                && location::is_below(old, home)
                && !location::overlap(old, new)
            {
                self.files.delete(old, home)?;
            }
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
