//! Stores the bytes of an image's files in an increment, each file as one numbered blob.

use std::collections::HashMap;
use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering};

use txferry_core::{Error, Result};
use txferry_dump::IncrementWriter;

use crate::files::{Copied, Files, changed_while_copied};
use crate::image::{File, Folder, Image, Unread};

/// Gives a blob to each file that has none, or has one in an increment before `oldest_kept`. `copy`
/// supplies the bytes.
pub fn store(
    writer: &IncrementWriter,
    files: &Files,
    image: &mut Image,
    oldest_kept: u64,
    copy: impl Fn(&Folder, &File, &mut dyn Write) -> Result<Copied> + Sync,
) -> Result<()> {
    let mut folders = image.folders_mut();
    // The index of each due file's folder, and its own index there.
    let mut due = Vec::new();
    let mut bytes = 0;
    for (folder_index, folder) in folders.iter().enumerate() {
        for (file_index, file) in folder.files.iter().enumerate() {
            if let Some(size) = file.size.filter(|_| file.needs_blob())
                && file
                    .blob
                    .is_none_or(|(increment, _)| increment < oldest_kept)
            {
                due.push((folder_index, file_index));
                bytes += size;
            }
        }
    }
    files.expect_bytes(bytes);
    let next_number = AtomicU64::new(1);
    let blobs = files.in_parallel(&due, |&(folder_index, file_index)| {
        let folder = &folders[folder_index];
        let number = next_number.fetch_add(1, Ordering::Relaxed);
        let mut blob = writer.blob(&number.to_string())?;
        let copied = copy(folder, &folder.files[file_index], &mut blob)?;
        if !copied.is_usable() {
            return Ok((None, copied));
        }
        blob.finish()?;
        Ok((Some((writer.number(), number)), copied))
    })?;
    let mut errors = HashMap::new();
    for ((folder_index, file_index), (blob, copied)) in due.into_iter().zip(blobs) {
        let folder = &mut folders[folder_index];
        folder.files[file_index].blob = blob;
        if let Copied::Unreadable(error) = copied {
            errors.insert(folder.location.clone(), error);
        }
    }
    withdraw_unfinished_parts(image, &errors);
    match image.folders_mut().into_iter().find(|it| lacks_blobs(it)) {
        Some(folder) => Err(errors
            .remove(&folder.location)
            .unwrap_or_else(|| changed_while_copied(folder))),
        None => Ok(()),
    }
}

/// Takes the folders that could not be stored whole out of the image, for a later increment. The
/// `errors` are by location. A folder that has only changed stays if a transaction would commit
/// without it.
fn withdraw_unfinished_parts(image: &mut Image, errors: &HashMap<String, Error>) {
    for table in &mut image.tables {
        let Some(content) = &mut table.content else {
            continue;
        };
        let may_wait =
            image.is_bootstrap || content.writes.as_ref().is_none_or(|it| it.ended.is_empty());
        for part in &mut content.parts {
            let Some(folder) = part.folder.as_ref().filter(|it| lacks_blobs(it)) else {
                continue;
            };
            match errors.get(&folder.location) {
                Some(error) => image.next.add_unread(Unread::new(
                    &table.name,
                    part.name(),
                    error,
                    table.repair,
                )),
                None if may_wait => image.next.add_pending(&table.name, &part.extent_of_retry()),
                None => continue,
            }
            part.withdraw();
        }
    }
}

fn lacks_blobs(folder: &Folder) -> bool {
    folder
        .files
        .iter()
        .any(|it| it.needs_blob() && it.blob.is_none())
}
