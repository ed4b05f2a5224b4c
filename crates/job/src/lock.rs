//! One process at a time for each folder.

use std::fs::{File, TryLockError};
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use txferry_core::Stop;

/// An exclusive lock on a file in a folder. The system lifts it when its holder dies.
pub struct FolderLock {
    _file: File,
}

impl FolderLock {
    /// Creates the file and locks it. Returns `None` if another process still holds the lock after
    /// `patience`, or when a stop is requested.
    pub fn take(path: &Path, patience: Duration, stop: &Stop) -> io::Result<Option<Self>> {
        const POLL: Duration = Duration::from_millis(20);
        let file = File::create(path)?;
        let deadline = Instant::now() + patience;
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Some(Self { _file: file })),
                Err(TryLockError::Error(error)) => return Err(error),
                Err(TryLockError::WouldBlock) => {}
            }
            if Instant::now() >= deadline || stop.sleep(POLL).is_err() {
                return Ok(None);
            }
        }
    }

    /// Whether some process holds the lock on this file.
    pub fn is_held(path: &Path) -> bool {
        File::open(path).is_ok_and(|file| Self::is_held_on(&file))
    }

    /// As [`FolderLock::is_held`], for a file that is open already. If nobody holds the lock,
    /// nobody can take it until `file` is closed.
    pub fn is_held_on(file: &File) -> bool {
        matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock))
    }
}
