//! A folder on this machine. A file is written under a temporary name, synced, renamed, and its
//! folder synced.

mod access;

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use crate::access::{Access, AclEntry, PRIVATE};
use crate::driver::{Driver, Entry, Reader, Upload, temporary_name};
use crate::error::if_present;

/// The driver for the folder at this path.
pub(crate) struct Folder(PathBuf);

impl Folder {
    pub(crate) fn new(root: &str) -> Self {
        // A relative path gets a parent that can be synced.
        Self(Path::new(".").join(root))
    }

    fn at(&self, path: &str) -> PathBuf {
        if path.is_empty() {
            self.0.clone()
        } else {
            self.0.join(path)
        }
    }
}

impl Driver for Folder {
    fn stat(&self, path: &str) -> io::Result<Option<Entry>> {
        entry(&self.at(path), String::new())
    }

    fn list(&self, path: &str) -> io::Result<Vec<Entry>> {
        let Some(items) = if_present(fs::read_dir(self.at(path)))? else {
            return Ok(Vec::new());
        };
        let mut entries = Vec::new();
        for item in items {
            let item = item?;
            let name = item
                .file_name()
                .into_string()
                .map_err(|name| io::Error::other(format!("the name {name:?} is not UTF-8")))?;
            // A link may lead nowhere, and a file may have gone since the folder was read.
            if let Some(entry) = entry(&item.path(), name)? {
                entries.push(entry);
            }
        }
        Ok(entries)
    }

    fn read(&self, path: &str) -> io::Result<Reader> {
        Ok(Box::new(File::open(self.at(path))?))
    }

    fn create(&self, path: &str, access: Option<Arc<Access>>) -> io::Result<Box<dyn Upload>> {
        Ok(Box::new(Draft::new(self.at(path), access)?))
    }

    fn put_new(&self, path: &str, content: &[u8]) -> io::Result<bool> {
        let mut draft = Draft::new(self.at(path), None)?;
        draft.file.write_all(content)?;
        draft.file.sync_data()?;
        // Unlike a rename, a link fails if the name is taken.
        match fs::hard_link(&draft.temporary, &draft.path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(false),
            linked => linked?,
        }
        sync_parent(&draft.path)?;
        Ok(true)
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let from = self.at(from);
        let to = self.at(to);
        make_folders(parent(&to))?;
        fs::rename(&from, &to)?;
        if parent(&from) != parent(&to) {
            sync_parent(&from)?;
        }
        sync_parent(&to)
    }

    fn delete(&self, path: &str) -> io::Result<()> {
        let path = self.at(path);
        let Some(metadata) = if_present(fs::symlink_metadata(&path))? else {
            return Ok(());
        };
        // Another process may be deleting it too.
        if metadata.is_dir() {
            if_present(fs::remove_dir_all(&path))?;
        } else {
            if_present(fs::remove_file(&path))?;
        }
        if_present(sync_parent(&path))?;
        Ok(())
    }

    fn make_folder(&self, path: &str) -> io::Result<()> {
        make_folders(&self.at(path))
    }

    fn set_modified(&self, path: &str, time: SystemTime) -> io::Result<()> {
        File::open(self.at(path))?.set_modified(time)
    }

    fn acls(&self, paths: &[String]) -> io::Result<Vec<Vec<AclEntry>>> {
        Ok(paths
            .iter()
            .map(|path| access::read_acl(&self.at(path)))
            .collect())
    }

    fn set_access(&self, path: &str, access: &Access) -> io::Result<()> {
        access::write(&self.at(path), access)
    }
}

/// A file under a temporary name, beside the path that it is to have.
struct Draft {
    file: File,
    temporary: PathBuf,
    path: PathBuf,
    access: Option<Arc<Access>>,
}

impl Draft {
    fn new(path: PathBuf, access: Option<Arc<Access>>) -> io::Result<Self> {
        make_folders(parent(&path))?;
        let temporary = path.with_file_name(temporary_name());
        let mut options = File::options();
        if access.is_some() {
            options.mode(PRIVATE.into());
        }
        Ok(Self {
            file: options.write(true).create_new(true).open(&temporary)?,
            temporary,
            path,
            access,
        })
    }
}

impl Write for Draft {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Upload for Draft {
    fn finish(self: Box<Self>, modified: Option<SystemTime>) -> io::Result<()> {
        if let Some(time) = modified {
            self.file.set_modified(time)?;
        }
        if let Some(access) = &self.access {
            access::write(&self.temporary, access)?;
        }
        self.file.sync_all()?;
        fs::rename(&self.temporary, &self.path)?;
        sync_parent(&self.path)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.temporary);
    }
}

fn entry(path: &Path, name: String) -> io::Result<Option<Entry>> {
    let Some(metadata) = if_present(fs::metadata(path))? else {
        return Ok(None);
    };
    let size = if metadata.is_dir() { 0 } else { metadata.len() };
    Ok(Some(Entry {
        name,
        is_folder: metadata.is_dir(),
        size,
        modified: metadata.modified()?,
        access: Some(access::read(&metadata).into()),
    }))
}

/// Makes a folder and those above it, and makes the new names durable.
fn make_folders(path: &Path) -> io::Result<()> {
    let missing: Vec<&Path> = path
        .ancestors()
        .take_while(|folder| !folder.is_dir())
        .collect();
    fs::create_dir_all(path)?;
    for folder in missing {
        sync_parent(folder)?;
    }
    Ok(())
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(parent(path))?.sync_all()
}
