//! A folder on this machine. A file is written under a temporary name, synced, renamed, and its
//! folder synced.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::{Driver, Entry, Reader, TEMPORARY_PREFIX, Upload, if_present, unique_word};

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
        let mut entries = Vec::new();
        for item in if_present(fs::read_dir(self.at(path)))?
            .into_iter()
            .flatten()
        {
            let item = item?;
            let name = item.file_name().into_string();
            let name =
                name.map_err(|name| io::Error::other(format!("the name {name:?} is not UTF-8")))?;
            entries.extend(entry(&item.path(), name)?);
        }
        Ok(entries)
    }

    fn read(&self, path: &str) -> io::Result<Reader> {
        Ok(Box::new(File::open(self.at(path))?))
    }

    fn create(&self, path: &str) -> io::Result<Box<dyn Upload>> {
        Ok(Box::new(Draft::new(self.at(path))?))
    }

    fn put_new(&self, path: &str, content: &[u8]) -> io::Result<bool> {
        let mut draft = Draft::new(self.at(path))?;
        draft.file.write_all(content)?;
        draft.file.sync_data()?;
        // Unlike a rename, a link fails if the name is taken.
        match fs::hard_link(&draft.temporary, &draft.path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            linked => linked
                .and_then(|()| sync_parent(&draft.path))
                .map(|()| true),
        }
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let (from, to) = (self.at(from), self.at(to));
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
        if_present(if metadata.is_dir() {
            fs::remove_dir_all(&path)
        } else {
            fs::remove_file(&path)
        })?;
        if_present(sync_parent(&path)).map(drop)
    }

    fn make_folder(&self, path: &str) -> io::Result<()> {
        make_folders(&self.at(path))
    }
}

struct Draft {
    file: File,
    temporary: PathBuf,
    path: PathBuf,
}

impl Draft {
    fn new(path: PathBuf) -> io::Result<Self> {
        make_folders(parent(&path))?;
        let temporary = path.with_file_name(format!("{TEMPORARY_PREFIX}{}", unique_word()));
        Ok(Self {
            file: File::create_new(&temporary)?,
            temporary,
            path,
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
        modified.map_or(Ok(()), |time| self.file.set_modified(time))?;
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
    }))
}

fn make_folders(path: &Path) -> io::Result<()> {
    let missing: Vec<&Path> = path
        .ancestors()
        .take_while(|folder| !folder.is_dir())
        .collect();
    fs::create_dir_all(path)?;
    missing.into_iter().try_for_each(sync_parent)
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(parent(path))?.sync_all()
}
