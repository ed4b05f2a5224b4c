//! Lists the files of a table, a partition or a function.

use std::time::SystemTime;

use txferry_core::{Error, Result};
use txferry_store::Entry;

use super::Files;
use crate::image::{File, Folder, acid};

/// A write's folder has this before its name on the target while it is being filled. Hive's readers
/// skip names that start with `_`.
pub(super) const STAGING: &str = "_txferry_";

impl Files {
    /// The files and folders at any depth in a folder, without the work in progress there.
    pub fn list(&self, folder: &str) -> Result<Vec<File>> {
        let mut entries = self.open(folder)?.walk("")?;
        entries.retain(|entry| !is_hidden(&entry.name));
        Ok(files_of(entries))
    }

    /// As [`Files::list`], for a transactional table. The listing is repeated until no compaction
    /// has appeared and no folder has been cleaned away during it, since it could then miss rows.
    pub fn list_transactional(&self, folder: &str) -> Result<Vec<File>> {
        const MAX_TRIES: usize = 5;
        for _ in 0..MAX_TRIES {
            let listed = self.list(folder)?;
            let afterwards = files_of(self.open(folder)?.list("")?);
            let has_lost_folder = acid::folders(&listed)
                .iter()
                .any(|(name, _)| File::find(&afterwards, name).is_none());
            let has_new_compaction = acid::folders(&afterwards)
                .iter()
                .any(|(name, folder)| folder.is_range() && File::find(&listed, name).is_none());
            if !has_lost_folder && !has_new_compaction {
                return Ok(listed);
            }
        }
        Err(Error::transient(format!(
            "{folder} keeps changing while it is listed"
        )))
    }

    /// The folder that a file lies in, with that file alone listed. Returns `None` if there is no
    /// such file.
    pub fn list_single(&self, url: &str) -> Result<Option<Folder>> {
        let Some((folder, name)) = url.rsplit_once('/') else {
            return Ok(None);
        };
        match self.open(folder)?.stat(name)? {
            Some(entry) if !entry.is_folder => Ok(Some(Folder {
                location: folder.to_owned(),
                files: vec![file_of(entry)],
            })),
            _ => Ok(None),
        }
    }

    /// Whether a file still has the size and the time that it was listed with.
    pub(super) fn is_as_listed(&self, folder: &Folder, file: &File) -> Result<bool> {
        let now = self.open(&folder.location)?.stat(&file.name)?;
        Ok(now.is_some_and(|now| file_of(now).has_size_and_time_of(file)))
    }
}

/// Whether a path is that of a checksum, or of something that a query or a compaction has not
/// published yet.
pub(super) fn is_hidden(name: &str) -> bool {
    const PREFIXES: [&str; 7] = [
        ".",
        "_tmp",
        "_task_tmp",
        "_temporary",
        "_SCRATCH",
        "_impala_insert_staging",
        STAGING,
    ];
    name.split('/').any(|part| {
        PREFIXES.iter().any(|prefix| part.starts_with(prefix)) || part.ends_with("._COPYING_")
    })
}

pub(super) fn files_of(entries: Vec<Entry>) -> Vec<File> {
    entries.into_iter().map(file_of).collect()
}

pub(super) fn file_of(entry: Entry) -> File {
    let mut file = File {
        name: entry.name,
        ..File::default()
    };
    if !entry.is_folder {
        let since_1970 = entry.modified.duration_since(SystemTime::UNIX_EPOCH);
        file.size = Some(entry.size);
        file.modified = since_1970.unwrap_or_default().as_millis() as u64;
    }
    file
}
