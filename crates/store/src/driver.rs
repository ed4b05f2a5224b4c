//! What each kind of storage must provide, and the helpers that they share.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::SystemTime;

use crate::access::{Access, AclEntry};

/// What the name of a file that is still being written starts with. A killed writer can leave one
/// behind.
pub const TEMPORARY_PREFIX: &str = ".txferry-";
/// Folders nested deeper than this are taken for a loop of links.
const MAX_DEPTH: usize = 128;

/// A file or a folder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// Relative to the folder that was listed.
    pub name: String,
    pub is_folder: bool,
    /// In bytes; 0 for a folder.
    pub size: u64,
    pub modified: SystemTime,
    /// S3 has none. Its ACL is empty until [`Store::add_acls`](crate::Store::add_acls) has read it.
    pub access: Option<Arc<Access>>,
}

/// The content of a file.
pub type Reader = Box<dyn Read + Send>;

/// One kind of storage. Each method does what [`Store`](crate::Store)'s of the same name says.
/// Paths have been checked, and are relative to the driver's own root.
pub(crate) trait Driver: Send + Sync {
    fn stat(&self, path: &str) -> io::Result<Option<Entry>>;
    fn list(&self, path: &str) -> io::Result<Vec<Entry>>;
    fn read(&self, path: &str) -> io::Result<Reader>;
    fn create(&self, path: &str, access: Option<Arc<Access>>) -> io::Result<Box<dyn Upload>>;
    fn put_new(&self, path: &str, content: &[u8]) -> io::Result<bool>;
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    fn delete(&self, path: &str) -> io::Result<()>;
    fn make_folder(&self, path: &str) -> io::Result<()>;

    fn keeps_times(&self) -> bool {
        true
    }

    fn set_modified(&self, _path: &str, _time: SystemTime) -> io::Result<()> {
        Ok(())
    }

    fn set_access(&self, _path: &str, _access: &Access) -> io::Result<()> {
        Ok(())
    }

    /// The ACL of each of these paths. One that has gone has none.
    fn acls(&self, paths: &[String]) -> io::Result<Vec<Vec<AclEntry>>> {
        Ok(vec![Vec::new(); paths.len()])
    }

    fn try_writing(&self, _folder: &str) -> io::Result<()> {
        Ok(())
    }

    /// Every folder comes before what it holds.
    fn walk(&self, path: &str) -> io::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        let mut pending = vec![(String::new(), 0)];
        while let Some((folder, depth)) = pending.pop() {
            if depth > MAX_DEPTH {
                return Err(io::Error::other(format!(
                    "its folders are more than {MAX_DEPTH} deep"
                )));
            }
            for mut entry in self.list(&join(path, &folder))? {
                entry.name = join(&folder, &entry.name);
                if entry.is_folder {
                    pending.push((entry.name.clone(), depth + 1));
                }
                entries.push(entry);
            }
        }
        Ok(entries)
    }
}

/// A file that is being written. Dropping it before it is finished leaves nothing.
pub(crate) trait Upload: Write + Send {
    fn finish(self: Box<Self>, modified: Option<SystemTime>) -> io::Result<()>;
}

/// Sixteen hexadecimal digits that no other writer will draw.
pub fn unique_word() -> String {
    let word = RandomState::new().hash_one((std::process::id(), SystemTime::now()));
    format!("{word:016x}")
}

/// A name for a file that is still being written.
pub(crate) fn temporary_name() -> String {
    format!("{TEMPORARY_PREFIX}{}", unique_word())
}

/// Joins two paths, of which either may be empty.
pub(crate) fn join(folder: &str, name: &str) -> String {
    if folder.is_empty() || name.is_empty() {
        format!("{folder}{name}")
    } else {
        format!("{folder}/{name}")
    }
}
