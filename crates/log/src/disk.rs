//! All that the local log asks of a disk, so that a simulation can stand in for one.
//!
//! A write is durable once its file has been synced, and a name once the folder has. Until then a
//! crash may drop or tear either. A write within one sector of 512 bytes is never torn.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use txferry_core::error::BUSY;
use txferry_core::{Error, Result, Stop};
use txferry_job::FolderLock;
use txferry_store::failure;

const LOCK_FILE: &str = "lock";

/// One folder of files.
pub trait Disk: Send + Sync {
    fn list(&self) -> io::Result<Vec<String>>;
    fn open(&self, name: &str) -> io::Result<Arc<dyn DiskFile>>;
    /// Opens a file, empty if there was none.
    fn create(&self, name: &str) -> io::Result<Arc<dyn DiskFile>>;
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    fn remove(&self, name: &str) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
}

/// One open file.
pub trait DiskFile: Send + Sync {
    fn size(&self) -> io::Result<u64>;
    /// Fills the buffer, or fails.
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;
    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;
    fn truncate(&self, size: u64) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
}

/// A real folder, which no other process uses while this lives.
pub(crate) struct Folder {
    path: PathBuf,
    _lock: FolderLock,
}

impl Folder {
    /// Makes the folder if need be, and waits up to `patience` for another process to let go of it.
    pub(crate) fn lock(path: &Path, patience: Duration) -> Result<Self> {
        let unusable =
            |error| failure(error).context(format!("cannot use the folder {}", path.display()));
        let path = std::path::absolute(path).map_err(unusable)?;
        prepare_folder(&path).map_err(unusable)?;
        let never_stops = Stop::default();
        let lock = FolderLock::take(&path.join(LOCK_FILE), patience, &never_stops);
        let Some(lock) = lock.map_err(unusable)? else {
            let message = format!("another txferry is already running in {}", path.display());
            return Err(Error::failed(message)
                .with_code(BUSY)
                .with_help("stop it, or give this replication its own --name and --state"));
        };
        Ok(Self { path, _lock: lock })
    }
}

/// Makes sure that the folder exists, and that a crash will not take it away.
fn prepare_folder(path: &Path) -> io::Result<()> {
    if !path.is_dir() {
        fs::create_dir_all(path)?;
        // The log holds users' rows, so only its owner may read it.
        fs::set_permissions(path, Permissions::from_mode(0o700))?;
    }
    let is_first_use = !path.join(LOCK_FILE).exists();
    if is_first_use {
        sync_ancestors(path)?;
    }
    Ok(())
}

/// Makes a new folder's name durable, with those above it, which may be as new. A folder that we
/// may not sync is skipped, because we cannot have just made it.
fn sync_ancestors(path: &Path) -> io::Result<()> {
    use io::ErrorKind::{InvalidInput, PermissionDenied, ReadOnlyFilesystem, Unsupported};
    let refusals = [
        PermissionDenied,
        ReadOnlyFilesystem,
        InvalidInput,
        Unsupported,
    ];
    for folder in path.ancestors().skip(1) {
        if let Err(error) = sync_folder(folder)
            && !refusals.contains(&error.kind())
        {
            return Err(error);
        }
    }
    Ok(())
}

fn sync_folder(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

impl Disk for Folder {
    fn list(&self) -> io::Result<Vec<String>> {
        fs::read_dir(&self.path)?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect()
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn DiskFile>> {
        let path = self.path.join(name);
        let file = File::options().read(true).write(true).open(path)?;
        Ok(Arc::new(file))
    }

    fn create(&self, name: &str) -> io::Result<Arc<dyn DiskFile>> {
        let file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(self.path.join(name))?;
        Ok(Arc::new(file))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.path.join(from), self.path.join(to))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.path.join(name))
    }

    fn sync(&self) -> io::Result<()> {
        sync_folder(&self.path)
    }
}

impl DiskFile for File {
    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.read_exact_at(buffer, offset)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.set_len(size)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }
}

/// Whether some process has the log in this folder open.
pub fn is_in_use(folder: &Path) -> bool {
    FolderLock::is_held(&folder.join(LOCK_FILE))
}
