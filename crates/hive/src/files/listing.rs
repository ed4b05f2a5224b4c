//! Lists the files of a table, a partition or a function.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::SystemTime;

use txferry_core::{Error, Result};
use txferry_store::{Entry, Reader, TEMPORARY_PREFIX};

use super::links::{SELF_NAMING, url_of};
use super::{Files, location};
use crate::image::{Content, File, Folder, acid};

/// A write's folder has this before its name on the target while it is being filled. Hive's readers
/// skip names that start with `_`.
pub(super) const STAGING: &str = "_txferry_";
/// The folders in which a table format says which of its files count.
const FORMAT_METADATA: [&str; 4] = ["_delta_log", ".hoodie", SELF_NAMING[0], SELF_NAMING[1]];

impl Files {
    /// What a location of a table that is not transactional holds. One that names a single file
    /// counts as a folder with that file.
    pub fn list_folder(&self, at: &str) -> Result<Folder> {
        let mut folder = self.list_with(at, |at| self.list_metadata_first(at))?;
        self.read_self_naming(&mut folder)?;
        Ok(folder)
    }

    /// As [`Files::list_folder`], for a transactional table.
    pub fn list_transactional(&self, at: &str) -> Result<Folder> {
        self.list_with(at, |at| self.list_until_steady(at))
    }

    fn list_with(&self, at: &str, list: impl Fn(&str) -> Result<Vec<File>>) -> Result<Folder> {
        let mut folder = Folder {
            location: at.to_owned(),
            ..Folder::default()
        };
        match self.stat(at)? {
            None => folder.is_missing = true,
            Some(found) if found.is_folder() => {
                folder.access = found.access;
                folder.files = list(at)?;
                // A folder that has just been taken away is listed as an empty one.
                folder.is_missing = folder.files.is_empty() && !self.exists(at)?;
            }
            Some(file) => folder.files.push(File {
                name: location::parts(at).last().unwrap_or_default().to_owned(),
                content: Some(Content::At(at.to_owned()).into()),
                ..file
            }),
        }
        Ok(folder)
    }

    /// The file or folder at a location, without its name.
    pub fn stat(&self, at: &str) -> Result<Option<File>> {
        self.stat_in(&self.open(at)?, "")
    }

    /// The files and folders at any depth in a folder, without the work in progress there.
    pub fn list(&self, folder: &str) -> Result<Vec<File>> {
        let store = self.open(folder)?;
        let mut entries = store.walk("")?;
        entries.retain(|entry| !is_hidden(&entry.name));
        self.with_acls(&store, entries)
    }

    /// As [`Files::list`]. The data is listed after a format's metadata, so that the listing has
    /// every file which that metadata names.
    fn list_metadata_first(&self, folder: &str) -> Result<Vec<File>> {
        let mut files = self.list(folder)?;
        if files.iter().any(is_format_metadata) {
            files.retain(is_format_metadata);
            files.extend(
                self.list(folder)?
                    .into_iter()
                    .filter(|it| !is_format_metadata(it)),
            );
            files.sort_by(|a, b| a.name.cmp(&b.name));
        }
        Ok(files)
    }

    /// As [`Files::list`]. The listing is repeated until no compaction has appeared and no folder
    /// has been cleaned away during it, since it could then miss rows.
    fn list_until_steady(&self, folder: &str) -> Result<Vec<File>> {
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
                ..Folder::default()
            })),
            _ => Ok(None),
        }
    }

    pub fn read(&self, folder: &Folder, file: &File) -> Result<Reader> {
        self.open(&url_of(folder, file))?.read("")
    }

    /// Whether a file still has the size and the time that it was listed with.
    pub(super) fn is_as_listed(&self, folder: &Folder, file: &File) -> Result<bool> {
        let now = self.open(&url_of(folder, file))?.stat("")?;
        Ok(now.is_some_and(|now| file_of(now).has_size_and_time_of(file)))
    }
}

/// Why an object whose folder is missing on the source is set aside.
pub fn missing_folder(folder: &str) -> Error {
    Error::failed(format!("{folder} cannot be found from this machine")).with_help(
        "bring the folder back, or mount it here under the same path; \
         if its rows are meant to be gone, make it again as an empty folder",
    )
}

/// Whether a table format keeps its metadata in this folder of a table.
pub fn has_format_metadata(files: &Files, folder: &str) -> Result<bool> {
    let store = files.open(folder)?;
    for name in FORMAT_METADATA {
        if store.stat(name)?.is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether a file names others, which must therefore arrive before it.
pub(super) fn is_format_metadata(file: &File) -> bool {
    file.text().is_some()
        || file
            .name
            .split('/')
            .any(|part| FORMAT_METADATA.contains(&part))
}

/// Whether a path is that of a checksum, or of something that its writer has not published yet.
pub(super) fn is_hidden(path: &str) -> bool {
    const PREFIXES: [&str; 14] = [
        "_tmp",
        "_task_tmp",
        "_temporary",
        "_SCRATCH",
        "_impala_insert_staging",
        STAGING,
        TEMPORARY_PREFIX,
        ".distcp",
        ".heartbeat",
        ".locks",
        ".nfs",
        ".snapshot",
        ".temp",
        ".Trash",
    ];
    /// These count only in a name that starts with a dot.
    const MARKS: [&str; 3] = ["staging", ".tmp", "inprogress"];
    path.split('/').any(|name| {
        let is_marked = || name.ends_with(".crc") || MARKS.iter().any(|mark| name.contains(mark));
        PREFIXES.iter().any(|prefix| name.starts_with(prefix))
            || name.ends_with("._COPYING_")
            || (name.starts_with('.') && is_marked())
    })
}

/// The files share each access that several of them have.
pub(super) fn files_of(entries: Vec<Entry>) -> Vec<File> {
    let mut known = HashSet::new();
    let mut files = Vec::from_iter(entries.into_iter().map(file_of));
    for access in files.iter_mut().filter_map(|file| file.access.as_mut()) {
        known.insert(access.clone());
        *access = known.get(access).unwrap_or(access).clone();
    }
    files
}

pub(super) fn file_of(entry: Entry) -> File {
    /// Without these bits, the owner of a folder's copy could not fill it.
    const OWNER_BITS: u16 = 0o700;
    let mut file = File {
        name: entry.name,
        access: entry.access,
        ..File::default()
    };
    if !entry.is_folder {
        let since_1970 = entry.modified.duration_since(SystemTime::UNIX_EPOCH);
        file.size = Some(entry.size);
        file.modified = since_1970.unwrap_or_default().as_millis() as u64;
    } else if let Some(access) = &mut file.access {
        Arc::make_mut(access).mode |= OWNER_BITS;
    }
    file
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_formats_dot_files_are_carried_and_unfinished_work_is_not() {
        for carried in [
            ".hoodie/hoodie.properties",
            "k=1/.hoodie_partition_metadata",
            "k=1/.4f1c-0_20240101.log.1_0-9-12",
            "_delta_log/00000000000000000001.crc",
        ] {
            assert!(!is_hidden(carried), "{carried}");
        }
        for hidden in [
            ".000000_0.crc",
            ".hive-staging_hive_1/-ext-10000/000000_0",
            ".spark-staging-7/part-0",
            ".hoodie/.temp/20240101/marker",
            ".part-0-1.inprogress.9e",
            "_delta_log/.00000000000000000002.json.7c.tmp",
        ] {
            assert!(is_hidden(hidden), "{hidden}");
        }
    }
}
