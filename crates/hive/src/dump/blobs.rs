//! Stores the bytes of an image's files in an increment, each file as one numbered blob.

use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering};

use txferry_core::Result;
use txferry_dump::IncrementWriter;

use crate::files::{Copied, Files, changed_while_copied};
use crate::image::{File, Folder, Image, SyncLevel};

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
            if let Some(size) = file.size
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
        if copy(folder, &folder.files[file_index], &mut blob)? == Copied::Changed {
            return Ok(None);
        }
        blob.finish()?;
        Ok(Some((writer.number(), number)))
    })?;
    for ((folder_index, file_index), blob) in due.into_iter().zip(blobs) {
        folders[folder_index].files[file_index].blob = blob;
    }
    leave_changed_parts_pending(image);
    match image.folders_mut().into_iter().find(|it| lacks_blobs(it)) {
        Some(folder) => Err(changed_while_copied(folder)),
        None => Ok(()),
    }
}

/// Takes the folders that changed while they were copied out of the image, for the next increment.
/// Those of a transactional table cannot wait, since its transactions would commit without them.
fn leave_changed_parts_pending(image: &mut Image) {
    for table in &mut image.tables {
        let Some(content) = &mut table.content else {
            continue;
        };
        if content.writes.is_some() {
            continue;
        }
        for part in &mut content.parts {
            if part.folder.as_ref().is_some_and(lacks_blobs) {
                image.next.add_pending(&table.name, &part.extent_of_retry());
                part.level = SyncLevel::Keep;
                part.folder = None;
            }
        }
    }
}

fn lacks_blobs(folder: &Folder) -> bool {
    folder
        .files
        .iter()
        .any(|it| !it.is_folder() && it.blob.is_none())
}
