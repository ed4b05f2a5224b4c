//! Which blob holds each file, so that an increment stores only the files that are new.

use std::collections::BTreeMap;

use txferry_core::Result;
use txferry_dump::{Dump, IncrementWriter, Manifest};

use super::format::{read_json, write_json};
use crate::image::{File, Image, SyncLevel, TableContent, TablePart, Writes, acid};
use crate::model::TableName;

const BLOB_NAME: &str = "inventory";

/// The files of one table, by partition. Those of the table's own folder are under `""`.
type Listings = BTreeMap<String, Vec<File>>;

/// The files that a target has once it has loaded the dump.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Inventory(BTreeMap<TableName, Listings>);

impl Inventory {
    /// It is stored as a list, since the key of a JSON object cannot be a table's name.
    pub fn read(dump: &Dump, manifest: &Manifest) -> Result<Self> {
        let tables: Vec<(TableName, Listings)> = read_json(dump, manifest, BLOB_NAME)?;
        Ok(Self(tables.into_iter().collect()))
    }

    pub fn write(&self, writer: &IncrementWriter) -> Result<()> {
        let tables: Vec<_> = self.0.iter().collect();
        write_json(writer, BLOB_NAME, &tables)
    }

    /// Follows the image's renames and drops, and points its files at the blobs that already hold
    /// them. The increments up to `pruned` have been deleted.
    pub fn reuse_blobs(&mut self, image: &mut Image, pruned: u64) {
        // Tables may have swapped names, so all are taken out before any is put back.
        let mut taken_out = Vec::new();
        for table in &image.tables {
            let listings = match &table.name_before {
                Some(name) => self.0.remove(name),
                None => None,
            };
            taken_out.push(listings.unwrap_or_default());
        }
        self.0.retain(|name, _| !image.vacated.contains(name));
        for (table, mut listings) in image.tables.iter_mut().zip(taken_out) {
            if let Some(content) = &mut table.content {
                point_at_known_blobs(content, &listings, pruned);
                for name in &content.vacated {
                    listings.remove(name);
                }
                if content.is_complete {
                    listings.clear();
                }
            }
            self.0.insert(table.name.clone(), listings);
        }
    }

    /// Takes over the image's listings, once their files have blobs.
    pub fn record(&mut self, image: &Image) {
        for (table, content) in image.contents() {
            let listings = self.0.entry(table.name.clone()).or_default();
            for part in &content.parts {
                if let Some(folder) = &part.folder {
                    let name = part.name().unwrap_or_default();
                    listings.insert(name.to_owned(), folder.files.clone());
                }
            }
        }
    }
}

fn point_at_known_blobs(content: &mut TableContent, listings: &Listings, pruned: u64) {
    for part in &mut content.parts {
        // A replaced file may have the name, size and time of the old one.
        if part.level == SyncLevel::Replace {
            continue;
        }
        // A target needs no blob for a file that it has loaded, so a pruned one will do. But in a
        // transactional table, its own compaction may have removed a file that it needs again.
        let unusable_up_to = match &content.writes {
            Some(writes) if may_be_mirrored(part, writes) => pruned,
            _ => 0,
        };
        let known = listings.get(part.name().unwrap_or_default());
        let known = known.map_or(&[][..], Vec::as_slice);
        let Some(folder) = &mut part.folder else {
            continue;
        };
        for file in &mut folder.files {
            if let Some(same) = File::find(known, &file.name)
                && same.has_size_and_time_of(file)
            {
                file.blob = same
                    .blob
                    .filter(|(increment, _)| *increment > unusable_up_to);
            }
        }
    }
}

/// Whether a target may have to take all of a part's folders, and not just those of new writes.
fn may_be_mirrored(part: &TablePart, writes: &Writes) -> bool {
    if part.level >= SyncLevel::Mirror {
        return true;
    }
    let Some(listing) = &part.folder else {
        return false;
    };
    acid::folders(&listing.files)
        .iter()
        .any(|(_, folder)| folder.is_range() && folder.holds_any(&writes.ended))
}
