//! Files under one root, in a folder, S3 or HDFS.
//!
//! A name is relative to the root, with `/` between its parts, and `""` is the root itself. No name
//! leads out of the root. A file is whole or absent, and durable once its writer has finished.
//! Missing folders are made on the way.

mod folder;
#[cfg(feature = "remote")]
mod remote;
mod site;

use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::SystemTime;

pub use site::site_file;
use txferry_core::{Error, ErrorKind, Result};

/// The [`Error::code`] of a file that is not there.
pub const NOT_FOUND: &str = "not_found";
/// What the name of a file that is still being written starts with. A killed writer can leave one
/// behind.
pub const TEMPORARY_PREFIX: &str = ".txferry-";
/// Folders nested deeper than this are taken for a loop of links.
const MAX_DEPTH: usize = 128;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// Relative to the folder that was listed.
    pub name: String,
    pub is_folder: bool,
    /// In bytes; 0 for a folder.
    pub size: u64,
    pub modified: SystemTime,
}

pub type Reader = Box<dyn Read + Send>;

/// One kind of storage. Paths have been checked, and are relative to the driver's own root.
trait Driver: Send + Sync {
    fn stat(&self, path: &str) -> io::Result<Option<Entry>>;
    /// Empty if there is no such folder.
    fn list(&self, path: &str) -> io::Result<Vec<Entry>>;
    fn read(&self, path: &str) -> io::Result<Reader>;
    fn create(&self, path: &str) -> io::Result<Box<dyn Upload>>;
    fn put_new(&self, path: &str, content: &[u8]) -> io::Result<bool>;
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    fn delete(&self, path: &str) -> io::Result<()>;
    fn make_folder(&self, path: &str) -> io::Result<()>;

    fn keeps_times(&self) -> bool {
        true
    }

    fn walk(&self, path: &str) -> io::Result<Vec<Entry>> {
        let (mut entries, mut pending) = (Vec::new(), vec![(String::new(), 0)]);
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

/// A file on its way in. Dropping it leaves nothing.
trait Upload: Write + Send {
    fn finish(self: Box<Self>, modified: Option<SystemTime>) -> io::Result<()>;
}

#[derive(Clone)]
pub struct Store {
    driver: Arc<dyn Driver>,
    /// This store's root, within the driver's.
    root: String,
    url: String,
}

impl Store {
    /// Opens a path or a URL, which need not exist. As in Hadoop, a `%` in a URL stands for itself.
    pub fn open(place: &str) -> Result<Self> {
        let is_scheme = |word: &str| {
            !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || c == '+')
        };
        let (scheme, rest) = place
            .split_once(":/")
            .filter(|(word, _)| is_scheme(word))
            .unwrap_or(("", place));
        let (authority, path) = match rest.strip_prefix('/') {
            Some(rest) => rest.split_once('/').unwrap_or((rest, "")),
            None => ("", rest),
        };
        let (driver, root): (Arc<dyn Driver>, &str) = match scheme.to_ascii_lowercase().as_str() {
            "" if place.is_empty() => return Err(Error::usage("the name of a folder is empty")),
            "" => (Arc::new(folder::Folder::new(place)), ""),
            "file" if matches!(authority, "" | "localhost") => {
                (Arc::new(folder::Folder::new(&format!("/{path}"))), "")
            }
            "file" => {
                return Err(Error::usage("a file:// URL names another host")
                    .with_help("write file:///path"));
            }
            #[cfg(feature = "remote")]
            scheme @ ("s3" | "s3a" | "s3n" | "hdfs" | "viewfs") => {
                (remote::driver(scheme, authority)?, path)
            }
            _ => {
                return Err(Error::usage(format!(
                    "txferry cannot reach files at a {scheme}:// URL"
                ))
                .with_help("give a folder, or an s3:// or hdfs:// URL"));
            }
        };
        let url = place
            .strip_suffix('/')
            .filter(|url| !url.is_empty() && !url.ends_with('/'))
            .unwrap_or(place);
        let top = Self {
            driver,
            root: String::new(),
            url: url.to_owned(),
        };
        Ok(Self {
            root: top.path(root.trim_matches('/'))?,
            ..top
        })
    }

    /// Opens an `s3://` URL on a given server, whatever the environment says.
    #[cfg(feature = "remote")]
    pub fn open_s3(place: &str, endpoint: &str, key_id: &str, secret: &str) -> Result<Self> {
        let rest = place
            .strip_prefix("s3://")
            .ok_or_else(|| Error::usage("an S3 URL starts with s3://"))?;
        let (bucket, root) = rest.split_once('/').unwrap_or((rest, ""));
        let driver = Arc::new(remote::S3::with_keys(bucket, endpoint, key_id, secret)?);
        Self {
            driver,
            root: String::new(),
            url: format!("s3://{bucket}"),
        }
        .child(root)
    }

    /// A store whose root is a folder of this one. It shares this one's connections.
    pub fn child(&self, folder: &str) -> Result<Self> {
        Ok(Self {
            driver: self.driver.clone(),
            root: self.path(folder)?,
            url: self.url(folder),
        })
    }

    /// Where a name leads, for people and for other programs.
    pub fn url(&self, name: &str) -> String {
        if self.url.ends_with('/') {
            format!("{}{name}", self.url)
        } else {
            join(&self.url, name)
        }
    }

    /// Whether [`Writer::finish_dated`] has any effect here.
    pub fn keeps_times(&self) -> bool {
        self.driver.keeps_times()
    }

    pub fn stat(&self, name: &str) -> Result<Option<Entry>> {
        let entry = self.attempt("look at", name, |path| self.driver.stat(path))?;
        Ok(entry.map(|entry| Entry {
            name: name.to_owned(),
            ..entry
        }))
    }

    /// What a folder holds, by name. A missing folder holds nothing.
    pub fn list(&self, folder: &str) -> Result<Vec<Entry>> {
        self.attempt("list", folder, |path| self.driver.list(path))
            .map(sorted)
    }

    /// Every file and folder below a folder, by name.
    pub fn walk(&self, folder: &str) -> Result<Vec<Entry>> {
        self.attempt("list", folder, |path| self.driver.walk(path))
            .map(sorted)
    }

    pub fn read(&self, name: &str) -> Result<Reader> {
        self.attempt("read", name, |path| self.driver.read(path))
    }

    /// Starts a file, which replaces any of that name when it is finished.
    pub fn create(&self, name: &str) -> Result<Writer> {
        let upload = self.attempt("write", named(name)?, |path| self.driver.create(path))?;
        Ok(Writer {
            upload,
            url: self.url(name),
        })
    }

    /// Writes a file unless the name is taken, and says whether it did. Of racing writers, one
    /// wins.
    pub fn put_new(&self, name: &str, content: &[u8]) -> Result<bool> {
        self.attempt("write", named(name)?, |path| {
            self.driver.put_new(path, content)
        })
    }

    /// Moves a file over any file of the new name, or a folder to a name that is free. S3 does it
    /// file by file.
    pub fn rename(&self, from: &str, to: &str) -> Result<()> {
        let to = self.path(named(to)?)?;
        self.attempt("move", named(from)?, |from| self.driver.rename(from, &to))
    }

    /// Removes a file, or a folder and all in it, if it is there. The root itself is refused.
    pub fn delete(&self, name: &str) -> Result<()> {
        self.attempt("delete", named(name)?, |path| self.driver.delete(path))
    }

    pub fn make_folder(&self, name: &str) -> Result<()> {
        self.attempt("make", name, |path| self.driver.make_folder(path))
    }

    fn attempt<T>(
        &self,
        verb: &str,
        name: &str,
        action: impl FnOnce(&str) -> io::Result<T>,
    ) -> Result<T> {
        action(&self.path(name)?)
            .map_err(|error| failure(error).context(format!("cannot {verb} {}", self.url(name))))
    }

    fn path(&self, name: &str) -> Result<String> {
        if !name.is_empty()
            && name
                .split('/')
                .any(|part| matches!(part, "" | "." | "..") || part.contains('\0'))
        {
            return Err(Error::failed(format!(
                "the name {name:?} could lead out of the folder {}",
                self.url
            )));
        }
        Ok(join(&self.root, name))
    }
}

impl std::fmt::Debug for Store {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.url)
    }
}

/// A file that appears, whole, when [`Writer::finish`] is called, and otherwise never.
pub struct Writer {
    upload: Box<dyn Upload>,
    url: String,
}

impl Writer {
    pub fn finish(self) -> Result<()> {
        self.publish(None)
    }

    /// As [`Writer::finish`], with the time that the file is to show as its last change.
    pub fn finish_dated(self, modified: SystemTime) -> Result<()> {
        self.publish(Some(modified))
    }

    fn publish(self, modified: Option<SystemTime>) -> Result<()> {
        self.upload
            .finish(modified)
            .map_err(|error| failure(error).context(format!("cannot write {}", self.url)))
    }
}

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let wrap =
            |error| io::Error::other(failure(error).context(format!("cannot write {}", self.url)));
        self.upload.write(bytes).map_err(wrap)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The error behind a failed `read` or `write`, with its kind and help if it had them.
pub fn failure(error: io::Error) -> Error {
    use io::ErrorKind as Io;
    let error = match error.downcast::<Error>() {
        Ok(ours) => return ours,
        Err(error) => error,
    };
    let failed = Error::failed(error.to_string());
    match error.kind() {
        Io::NotFound => failed.with_code(NOT_FOUND),
        Io::StorageFull | Io::QuotaExceeded => {
            Error::transient(format!("the disk is full: {error}"))
                .with_note("nothing was lost")
                .with_help("free some space on that disk")
        }
        Io::TimedOut
        | Io::ConnectionRefused
        | Io::ConnectionReset
        | Io::ConnectionAborted
        | Io::BrokenPipe => failed.with_kind(ErrorKind::Transient),
        _ => failed,
    }
}

/// Sixteen hexadecimal digits that no other writer will draw.
pub fn unique_word() -> String {
    format!(
        "{:016x}",
        RandomState::new().hash_one((std::process::id(), SystemTime::now()))
    )
}

fn named(name: &str) -> Result<&str> {
    if name.is_empty() {
        Err(Error::failed("the name of a file is empty"))
    } else {
        Ok(name)
    }
}

fn join(folder: &str, name: &str) -> String {
    if folder.is_empty() || name.is_empty() {
        format!("{folder}{name}")
    } else {
        format!("{folder}/{name}")
    }
}

fn sorted(mut entries: Vec<Entry>) -> Vec<Entry> {
    entries.sort_by(|a, b| a.name.cmp(&b.name));
    entries
}

fn if_present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}
