//! Files under one root, in a folder, S3 or HDFS.
//!
//! A name is relative to the root, with `/` between its parts, and `""` is the root itself. No name
//! leads out of the root. A file is whole or absent, and durable once its writer has finished.
//! Missing folders are made on the way.

mod access;
mod driver;
mod error;
mod folder;
#[cfg(feature = "remote")]
mod remote;
mod site;

use std::io::{self, Write};
use std::sync::Arc;
use std::time::SystemTime;

use txferry_core::{Error, Result};

pub use self::access::{Access, AclEntry, AclTag};
use self::driver::{Driver, Upload, join};
pub use self::driver::{Entry, Reader, TEMPORARY_PREFIX, unique_word};
pub use self::error::{NOT_FOUND, failure};
use self::folder::Folder;
pub use self::site::site_file;

/// A root in some storage, and all that lies under it.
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
        let (driver, root) = driver_for(place)?;
        let url = place
            .strip_suffix('/')
            .filter(|url| !url.is_empty() && !url.ends_with('/'))
            .unwrap_or(place);
        let mut store = Self {
            driver,
            root: String::new(),
            url: url.to_owned(),
        };
        store.root = store.path(root.trim_matches('/'))?;
        Ok(store)
    }

    /// Opens an `s3://` URL on a given server, whatever the environment says.
    #[cfg(feature = "remote")]
    pub fn open_s3(place: &str, endpoint: &str, key_id: &str, secret: &str) -> Result<Self> {
        let rest = place
            .strip_prefix("s3://")
            .ok_or_else(|| Error::usage("an S3 URL starts with s3://"))?;
        let (bucket, root) = rest.split_once('/').unwrap_or((rest, ""));
        let top = Self {
            driver: Arc::new(remote::S3::with_keys(bucket, endpoint, key_id, secret)?),
            root: String::new(),
            url: format!("s3://{bucket}"),
        };
        top.child(root)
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

    /// The file or folder of this name, if there is one.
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
        self.create_with(name, None)
    }

    /// As [`Store::create`], for a file that is private until it is finished, and then gets this
    /// access as [`Store::set_access`] gives it.
    pub fn create_with(&self, name: &str, access: Option<Arc<Access>>) -> Result<Writer> {
        let create = |path: &str| self.driver.create(path, access);
        let upload = self.attempt("write", not_root(name)?, create)?;
        Ok(Writer {
            upload,
            url: self.url(name),
        })
    }

    /// Writes a file unless the name is taken, and says whether it did. Of racing writers, one
    /// wins.
    pub fn put_new(&self, name: &str, content: &[u8]) -> Result<bool> {
        self.attempt("write", not_root(name)?, |path| {
            self.driver.put_new(path, content)
        })
    }

    /// Moves a file over any file of the new name, or a folder to a name that is free. S3 does it
    /// file by file.
    pub fn rename(&self, from: &str, to: &str) -> Result<()> {
        let to = self.path(not_root(to)?)?;
        self.attempt("move", not_root(from)?, |from| {
            self.driver.rename(from, &to)
        })
    }

    /// Removes a file, or a folder and all in it, if it is there. The root itself is refused.
    pub fn delete(&self, name: &str) -> Result<()> {
        self.attempt("delete", not_root(name)?, |path| self.driver.delete(path))
    }

    pub fn make_folder(&self, name: &str) -> Result<()> {
        self.attempt("make", name, |path| self.driver.make_folder(path))
    }

    /// Sets the time that a file shows as its last change, if this storage keeps times.
    pub fn set_modified(&self, name: &str, time: SystemTime) -> Result<()> {
        self.attempt("date", name, |path| self.driver.set_modified(path, time))
    }

    /// Sets as much of an access as this user and this storage can.
    pub fn set_access(&self, name: &str, access: &Access) -> Result<()> {
        self.attempt("set the mode of", name, |path| {
            self.driver.set_access(path, access)
        })
    }

    /// Reads the ACLs of entries, whose names are from the root. In HDFS each costs a request.
    pub fn add_acls(&self, entries: &mut [Entry]) -> Result<()> {
        let paths = entries.iter().map(|entry| self.path(&entry.name));
        let paths = paths.collect::<Result<Vec<_>>>()?;
        let acls = self.attempt("read the ACLs in", "", |_| self.driver.acls(&paths))?;
        for (entry, mut acl) in entries.iter_mut().zip(acls) {
            acl.retain(|it| !it.is_in_mode());
            acl.sort();
            if let Some(access) = entry.access.as_mut().filter(|_| !acl.is_empty()) {
                Arc::make_mut(access).acl = acl;
            }
        }
        Ok(())
    }

    /// In HDFS, where only a write shows whether a folder is erasure-coded or encrypted, this writes
    /// a temporary file there and deletes it.
    pub fn try_writing(&self, folder: &str) -> Result<()> {
        self.attempt("write in", folder, |path| self.driver.try_writing(path))
    }

    /// Runs `action` on the name's path, and says in its error what was being done to which URL.
    fn attempt<T>(
        &self,
        verb: &str,
        name: &str,
        action: impl FnOnce(&str) -> io::Result<T>,
    ) -> Result<T> {
        action(&self.path(name)?)
            .map_err(|error| failure(error).context(format!("cannot {verb} {}", self.url(name))))
    }

    /// The driver's path for a name, unless the name could lead out of the root.
    fn path(&self, name: &str) -> Result<String> {
        let is_unsafe = |part: &str| matches!(part, "" | "." | "..") || part.contains('\0');
        if !name.is_empty() && name.split('/').any(is_unsafe) {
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

/// The driver that reaches a place, and the place's path within that driver's root.
fn driver_for(place: &str) -> Result<(Arc<dyn Driver>, &str)> {
    if place.is_empty() {
        return Err(Error::usage("the name of a folder is empty"));
    }
    let Some(url) = Url::parse(place) else {
        return Ok((Arc::new(Folder::new(place)), ""));
    };
    match url.scheme.to_ascii_lowercase().as_str() {
        "file" if matches!(url.authority, "" | "localhost") => {
            Ok((Arc::new(Folder::new(&format!("/{}", url.path))), ""))
        }
        "file" => {
            Err(Error::usage("a file:// URL names another host").with_help("write file:///path"))
        }
        #[cfg(feature = "remote")]
        scheme @ ("s3" | "s3a" | "s3n" | "hdfs" | "viewfs") => {
            Ok((remote::driver(scheme, url.authority)?, url.path))
        }
        _ => {
            let message = format!("txferry cannot reach files at a {}:// URL", url.scheme);
            Err(Error::usage(message).with_help("give a folder, or an s3:// or hdfs:// URL"))
        }
    }
}

/// `scheme://authority/path`, or `scheme:/path` as Hadoop writes it.
struct Url<'a> {
    scheme: &'a str,
    authority: &'a str,
    path: &'a str,
}

impl<'a> Url<'a> {
    /// `None` if the text is no URL, and so a plain path.
    fn parse(text: &'a str) -> Option<Self> {
        let (scheme, rest) = text.split_once(":/")?;
        let fits_scheme = |c: char| c.is_ascii_alphanumeric() || c == '+';
        if scheme.is_empty() || !scheme.chars().all(fits_scheme) {
            return None;
        }
        let (authority, path) = match rest.strip_prefix('/') {
            Some(rest) => rest.split_once('/').unwrap_or((rest, "")),
            None => ("", rest),
        };
        Some(Self {
            scheme,
            authority,
            path,
        })
    }
}

/// Refuses the empty name, which stands for the root.
fn not_root(name: &str) -> Result<&str> {
    if name.is_empty() {
        Err(Error::failed("the name of a file is empty"))
    } else {
        Ok(name)
    }
}

fn sorted(mut entries: Vec<Entry>) -> Vec<Entry> {
    entries.sort_by(|a, b| a.name.cmp(&b.name));
    entries
}
