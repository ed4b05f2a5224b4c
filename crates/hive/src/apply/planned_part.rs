//! Where each part of a table goes on the target, and what the metastore must be told of it.

use txferry_core::Result;

use super::ownership::moved;
use super::stamp::{has_given_folder, mark_folder};
use super::tables::DefinedTable;
use super::{Applier, adapt};
use crate::files::location;
use crate::image::{Repair, SyncLevel, TablePart};
use crate::model::PARTITION;
use crate::thrift::Struct;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PartitionStep {
    Nothing,
    Add,
    Alter,
}

/// A part that may have changed.
pub struct PlannedPart<'a> {
    pub image: &'a TablePart,
    /// Its folder on the target.
    pub folder: Option<String>,
    /// The user's map or its table's format says where that folder is.
    is_fixed: bool,
    /// The partition's folder until now, if it gets another.
    pub old_folder: Option<String>,
    pub step: PartitionStep,
    /// The index of its sync among those of the batch, if it has files.
    pub sync: Option<usize>,
}

impl PlannedPart<'_> {
    /// The definition that the partition must have on the target.
    pub fn wanted(&self, table: &DefinedTable<'_>) -> Option<Struct> {
        let (_, definition) = self.image.partition.as_ref()?;
        let folders = table.source_folder.as_deref().zip(table.folder.as_deref());
        let mut wanted = adapt::partition(
            definition.unpack(),
            &table.name,
            self.folder.as_deref(),
            folders,
        );
        mark_folder(
            PARTITION,
            &mut wanted,
            self.is_outside(table) || table.moves_from.is_some(),
        );
        Some(wanted)
    }

    fn is_outside(&self, table: &DefinedTable<'_>) -> bool {
        let folders = self.folder.as_ref().zip(table.folder.as_ref());
        self.image.within.is_none()
            && folders.is_some_and(|(own, table)| !location::is_below(own, table))
    }
}

impl<'a> Applier<'a> {
    /// The parts that must be synced, planned as if the target had no partitions yet.
    pub(super) fn changed_parts(&self, table: &DefinedTable<'a>) -> Result<Vec<PlannedPart<'a>>> {
        let has_own_files = table
            .content
            .own_part()
            .is_some_and(|it| it.folder.is_some());
        let mut parts = Vec::new();
        for image in &table.content.parts {
            let is_unchanged = image.level.max(table.min_level) == SyncLevel::Keep;
            // In a table that has files, a part without any is left for later.
            let has_files = image.folder.is_some() || (image.within.is_some() && has_own_files);
            if is_unchanged || has_files != table.folder.is_some() {
                continue;
            }
            let mut part = PlannedPart {
                image,
                folder: table.folder.clone(),
                is_fixed: image.within.is_some(),
                old_folder: None,
                step: PartitionStep::Nothing,
                sync: None,
            };
            if let Some(name) = image.name() {
                let path = image.within.as_deref().unwrap_or(name);
                part.folder = table.folder.as_ref().map(|it| location::descend(it, path));
                part.step = PartitionStep::Add;
                let source = image.folder.as_ref().map(|it| it.location.as_str());
                if let Some(mapped) = self.mapped(table, source) {
                    self.expect_elsewhere(&mapped, source.unwrap_or_default())?;
                    (part.folder, part.is_fixed) = (Some(mapped), true);
                }
            }
            parts.push(part);
        }
        Ok(parts)
    }

    /// Finds the step for a partition that the target has already. It keeps its folder if it can.
    pub(super) fn compare_partition(
        &self,
        part: &mut PlannedPart<'_>,
        found: &Struct,
        table: &DefinedTable<'_>,
    ) -> Result<()> {
        if let (Some(present), Some(planned)) = (PARTITION.location(found), &part.folder) {
            if location::is_same(present, planned) || self.may_stay(part, found, table)? {
                part.folder = Some(present.to_owned());
            } else {
                part.old_folder = Some(present.to_owned());
            }
        }
        let lacks_mark = part.is_outside(table) && !has_given_folder(PARTITION, found);
        let is_met = |wanted| {
            PARTITION
                .attributes(&wanted)
                .are_met_by(&PARTITION.attributes(found))
        };
        let is_current =
            part.old_folder.is_none() && !lacks_mark && part.wanted(table).is_some_and(is_met);
        part.step = if is_current {
            PartitionStep::Nothing
        } else {
            PartitionStep::Alter
        };
        Ok(())
    }

    /// Whether a partition may keep a folder that is not the planned one.
    fn may_stay(
        &self,
        part: &PlannedPart<'_>,
        found: &Struct,
        table: &DefinedTable<'_>,
    ) -> Result<bool> {
        let present = PARTITION.location(found).unwrap_or_default();
        let home = table.folder.as_deref().unwrap_or_default();
        if part.is_fixed || table.moves_from.is_some() {
            return Ok(false);
        }
        if has_given_folder(PARTITION, found) {
            return Ok(!self.checkpoint.locations.leads_to(present));
        }
        if table.image.repair >= Repair::Takeover {
            let source = part.image.folder.as_ref().map_or("", |it| &it.location);
            let is_apart = self.expect_elsewhere(present, source).is_ok();
            let is_usable =
                !present.starts_with("har:") && location::within(home, present).is_none();
            return Ok(is_apart && is_usable && !self.files.is_single_file(present)?);
        }
        if !location::is_below(present, home) {
            return Err(moved(&table.name.show(part.image.name()), present));
        }
        Ok(true)
    }

    /// In a folder that the user gave, the usual place of a new partition may hold the files of
    /// another, as after a rename. The partition then gets a place beside it.
    pub(super) fn avoid_taken_folder(
        &self,
        part: &mut PlannedPart<'_>,
        table: &DefinedTable<'_>,
    ) -> Result<()> {
        let is_new_there = part.step == PartitionStep::Add || part.old_folder.is_some();
        let is_at_risk = table.is_given && !table.is_new && table.moves_from.is_none();
        if let Some(folder) = part
            .folder
            .as_mut()
            .filter(|_| is_new_there && is_at_risk && !part.is_fixed)
            && self.files.exists(folder)?
        {
            *folder += &format!("-{}-{}", self.checkpoint.generation, self.image.from);
        }
        Ok(())
    }
}
