//! HDFS, with no JVM. Name services and Kerberos come from `core-site.xml` and `hdfs-site.xml` in
//! `HADOOP_CONF_DIR`.
//!
//! A file is written under a temporary name, synced on its DataNodes, and renamed.

mod access;

use std::io::{self, ErrorKind, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use hdfs_native::client::FileStatus;
use hdfs_native::file::FileWriter;
use hdfs_native::{Client, ClientBuilder, HdfsError, WriteOptions};
use txferry_core::{Error, Result};

use super::{Download, PATIENCE, runtime, wait};
use crate::access::{Access, AclEntry, PRIVATE};
use crate::driver::{Driver, Entry, Reader, Upload, join, temporary_name};
use crate::error::{failure, if_present};

const FOLDER_MODE: u32 = 0o755;
const MAX_WRITE_BYTES: usize = 1 << 20;
const ACCESS_TIME_UNCHANGED: u64 = u64::MAX;
/// Hadoop's own default spends minutes on a NameNode that is down. Callers try again, and say so
/// meanwhile.
const FAILOVER: [(&str, &str); 2] = [
    ("dfs.client.failover.max.attempts", "6"),
    ("dfs.client.failover.sleep.max.millis", "500"),
];

/// The driver for one NameNode or name service.
#[derive(Clone)]
pub(super) struct Hdfs {
    client: Client,
    /// The NameNode has said that ACLs are turned off.
    lacks_acls: Arc<AtomicBool>,
}

impl Hdfs {
    pub(super) fn new(url: &str) -> Result<Self> {
        let runtime = runtime().map_err(failure)?;
        let client = ClientBuilder::new()
            .with_url(url)
            .with_config(FAILOVER)
            .with_io_runtime(runtime.handle().clone())
            .build();
        let driver = |client| Self {
            client,
            lacks_acls: Arc::default(),
        };
        client.map(driver).map_err(|error| {
            Error::failed(format!("cannot use {url}: {error}")).with_help(
                "give the NameNode's host and port, or set HADOOP_CONF_DIR to where hdfs-site.xml \
                 names it",
            )
        })
    }

    fn draft(&self, path: &str, access: Option<Arc<Access>>) -> io::Result<Draft> {
        let temporary = format!("/{}", join(parent(path), &temporary_name()));
        let mut options = WriteOptions::default();
        if access.is_some() {
            // The folders on the way must not be made with the file's private mode.
            self.make_folder(parent(path))?;
            options.permission = PRIVATE.into();
        }
        let file = call(self.client.create(&temporary, options))?;
        Ok(Draft {
            hdfs: self.clone(),
            file,
            temporary: Some(temporary),
            path: format!("/{path}"),
            access,
        })
    }

    /// `path` is absolute.
    fn write_time(&self, path: &str, time: SystemTime) -> io::Result<()> {
        let since_epoch = time.duration_since(SystemTime::UNIX_EPOCH);
        let millis = since_epoch.unwrap_or_default().as_millis() as u64;
        call(self.client.set_times(path, millis, ACCESS_TIME_UNCHANGED))
    }
}

impl Driver for Hdfs {
    fn stat(&self, path: &str) -> io::Result<Option<Entry>> {
        let status = if_present(call(self.client.get_file_info(&format!("/{path}"))))?;
        Ok(status.map(entry))
    }

    fn list(&self, path: &str) -> io::Result<Vec<Entry>> {
        let path = format!("/{path}");
        let listed = if_present(call(self.client.list_status(&path, false)))?.unwrap_or_default();
        // HDFS lists a file as itself.
        if listed.iter().any(|status| status.path == path) {
            return Err(ErrorKind::NotADirectory.into());
        }
        Ok(listed.into_iter().map(entry).collect())
    }

    fn read(&self, path: &str) -> io::Result<Reader> {
        let file = call(self.client.read(&format!("/{path}")))?;
        let size = file.file_length();
        Ok(Download::reader(
            file.read_range_stream(0, size).map_err(convert).boxed(),
            size as u64,
        ))
    }

    fn create(&self, path: &str, access: Option<Arc<Access>>) -> io::Result<Box<dyn Upload>> {
        Ok(Box::new(self.draft(path, access)?))
    }

    fn put_new(&self, path: &str, content: &[u8]) -> io::Result<bool> {
        let mut draft = self.draft(path, None)?;
        draft.write_all(content)?;
        match draft.publish(IfTaken::Fail, None) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            published => published.map(|()| true),
        }
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.make_folder(parent(to))?;
        call(
            self.client
                .rename(&format!("/{from}"), &format!("/{to}"), true),
        )
    }

    fn delete(&self, path: &str) -> io::Result<()> {
        call(self.client.delete(&format!("/{path}"), true))?;
        Ok(())
    }

    fn make_folder(&self, path: &str) -> io::Result<()> {
        call(self.client.mkdirs(&format!("/{path}"), FOLDER_MODE, true))
    }

    fn set_modified(&self, path: &str, time: SystemTime) -> io::Result<()> {
        self.write_time(&format!("/{path}"), time)
    }

    fn set_access(&self, path: &str, access: &Access) -> io::Result<()> {
        self.write_access(&format!("/{path}"), access)
    }

    fn acls(&self, paths: &[String]) -> io::Result<Vec<Vec<AclEntry>>> {
        self.read_acls(paths)
    }

    fn try_writing(&self, folder: &str) -> io::Result<()> {
        let mut draft = self.draft(&join(folder, "never-published"), None)?;
        draft.write_all(b"?")?;
        call(draft.file.hsync())
    }
}

/// What publishing a file does if its name is taken.
#[derive(Clone, Copy, PartialEq, Eq)]
enum IfTaken {
    Replace,
    Fail,
}

/// A file under a temporary name, beside the path that it is to have.
struct Draft {
    hdfs: Hdfs,
    file: FileWriter,
    /// `None` once the file has its real name.
    temporary: Option<String>,
    path: String,
    access: Option<Arc<Access>>,
}

impl Draft {
    /// Makes the file durable, and gives it its real name.
    fn publish(&mut self, if_taken: IfTaken, modified: Option<SystemTime>) -> io::Result<()> {
        call(self.file.hsync())?;
        call(self.file.close())?;
        let Some(temporary) = &self.temporary else {
            return Ok(());
        };
        let client = &self.hdfs.client;
        if let Some(modified) = modified {
            self.hdfs.write_time(temporary, modified)?;
        }
        if let Some(access) = &self.access {
            self.hdfs.write_access(temporary, access)?;
        }
        call(client.rename(temporary, &self.path, if_taken == IfTaken::Replace))?;
        self.temporary = None;
        Ok(())
    }
}

impl Write for Draft {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(MAX_WRITE_BYTES)];
        call(self.file.write_bytes(Bytes::copy_from_slice(piece)))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Upload for Draft {
    fn finish(mut self: Box<Self>, modified: Option<SystemTime>) -> io::Result<()> {
        self.publish(IfTaken::Replace, modified)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if let Some(temporary) = &self.temporary {
            let _ = call(self.hdfs.client.delete(temporary, false));
        }
    }
}

fn parent(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(parent, _)| parent)
}

fn entry(status: FileStatus) -> Entry {
    let name = status.path.rsplit('/').next().unwrap_or_default();
    Entry {
        name: name.to_owned(),
        is_folder: status.isdir,
        size: status.length as u64,
        modified: SystemTime::UNIX_EPOCH + Duration::from_millis(status.modification_time),
        access: Some(access::access_of(&status).into()),
    }
}

fn call<T>(request: impl Future<Output = hdfs_native::Result<T>>) -> io::Result<T> {
    wait(PATIENCE, request)?.map_err(convert)
}

/// Gives an error the kind that says whether to try again.
fn convert(error: HdfsError) -> io::Error {
    const TRANSIENT: [&str; 4] = [
        "StandbyException",
        "SafeModeException",
        "RetriableException",
        "NotReplicatedYetException",
    ];
    let kind = match &error {
        HdfsError::FileNotFound(_) => ErrorKind::NotFound,
        HdfsError::AlreadyExists(_) => ErrorKind::AlreadyExists,
        HdfsError::IOError(_) | HdfsError::DataTransferError(_) => ErrorKind::ConnectionAborted,
        HdfsError::RPCError(class, _) if class.ends_with("FileNotFoundException") => {
            ErrorKind::NotFound
        }
        HdfsError::RPCError(class, _) if class.ends_with("QuotaExceededException") => {
            ErrorKind::QuotaExceeded
        }
        HdfsError::RPCError(class, _) if class.ends_with("AccessControlException") => {
            ErrorKind::PermissionDenied
        }
        HdfsError::RPCError(_, text) if text.contains("dfs.namenode.acls.enabled") => {
            ErrorKind::Unsupported
        }
        HdfsError::RPCError(class, _) if class.ends_with(".AclException") => {
            ErrorKind::PermissionDenied
        }
        HdfsError::RPCError(class, _) if TRANSIENT.iter().any(|name| class.ends_with(name)) => {
            ErrorKind::ConnectionAborted
        }
        _ => ErrorKind::Other,
    };
    // What follows the first line is a Java stack trace.
    let message = match &error {
        HdfsError::UnsupportedFeature(text) if text.contains("encryption zone") => {
            "it is in an encryption zone, which txferry can neither read nor write".to_owned()
        }
        HdfsError::IOError(cause) => format!("cannot reach HDFS: {cause}"),
        error => error
            .to_string()
            .lines()
            .next()
            .unwrap_or_default()
            .to_owned(),
    };
    io::Error::new(kind, message)
}
