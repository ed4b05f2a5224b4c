//! Which blob holds each file, so that an increment stores only those that are new.

use std::collections::BTreeMap;

use crate::image::acid;
use crate::image::{File, Image, SyncLevel, TablePart, Writes};
use crate::model::names::TableName;

/// The files that a target has once it has loaded the dump, by table and partition.
#[derive(Default)]
pub(super) struct Inventory(pub BTreeMap<TableName, BTreeMap<String, Vec<File>>>);

impl Inventory {
    /// Follows the image's renames and drops, and points its files at the blobs that already hold
    /// them.
    pub(super) fn lend(&mut self, image: &mut Image, pruned: u64) {
        let moved: Vec<_> = image
            .tables
            .iter()
            .map(|table| table.origin.as_ref().and_then(|it| self.0.remove(it)))
            .collect();
        self.0.retain(|name, _| !image.vacated.contains(name));
        for (table, folders) in image.tables.iter_mut().zip(moved) {
            let mut folders = folders.unwrap_or_default();
            if let Some(content) = &mut table.content {
                for part in content
                    .parts
                    .iter_mut()
                    .filter(|part| part.level < SyncLevel::Replace)
                {
                    // The target's own compaction may have removed what it once had.
                    let oldest = if content
                        .writes
                        .as_ref()
                        .is_some_and(|it| may_be_mirrored(part, it))
                    {
                        pruned
                    } else {
                        0
                    };
                    let known = folders
                        .get(part.name().unwrap_or_default())
                        .map_or(&[][..], Vec::as_slice);
                    for file in part.folder.iter_mut().flat_map(|folder| &mut folder.files) {
                        let same = known
                            .binary_search_by(|it| it.name.cmp(&file.name))
                            .ok()
                            .map(|at| &known[at]);
                        let same =
                            same.filter(|it| (it.size, it.modified) == (file.size, file.modified));
                        file.blob = same
                            .and_then(|it| it.blob)
                            .filter(|(increment, _)| *increment > oldest);
                    }
                }
                content
                    .vacated
                    .iter()
                    .for_each(|name| _ = folders.remove(name));
                folders.retain(|_, _| !content.is_complete);
            }
            self.0.insert(table.name.clone(), folders);
        }
    }

    pub(super) fn record(&mut self, image: &Image) {
        for (table, content) in image
            .tables
            .iter()
            .filter_map(|table| Some((table, table.content.as_ref()?)))
        {
            let folders = content
                .parts
                .iter()
                .filter_map(|part| Some((part.name().unwrap_or_default(), part.folder.as_ref()?)));
            let known = self.0.entry(table.name.clone()).or_default();
            known.extend(folders.map(|(name, folder)| (name.to_owned(), folder.files.clone())));
        }
    }
}

fn may_be_mirrored(part: &TablePart, writes: &Writes) -> bool {
    let folders = part
        .folder
        .as_ref()
        .map(|folder| acid::folders(&folder.files))
        .unwrap_or_default();
    part.level >= SyncLevel::Mirror
        || folders
            .iter()
            .any(|(_, it)| it.low < it.high && it.holds_any(&writes.ended))
}
