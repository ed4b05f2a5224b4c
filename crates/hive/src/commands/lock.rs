//! Lets one process at a time change a target from each state folder.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use txferry_core::{Error, Result};
use txferry_job::{FolderLock, Job};

/// How long to wait for another process to end.
const PATIENCE: Duration = Duration::from_secs(5);

pub fn path(job: &Job) -> PathBuf {
    job.state.join("hive.lock")
}

/// Returns `None` if another process still has the lock after `patience`.
pub fn try_take(job: &Job, patience: Duration) -> Result<Option<FolderLock>> {
    let path = path(job);
    let unusable = |error| {
        Error::failed(format!("cannot lock {}: {error}", path.display())).with_help("check --state")
    };
    fs::create_dir_all(&job.state).map_err(unusable)?;
    FolderLock::take(&path, patience, &job.stop).map_err(unusable)
}

/// Which lock this is, among those of all machines.
pub fn place(job: &Job) -> String {
    let folder = std::path::absolute(&job.state).unwrap_or_else(|_| job.state.clone());
    let system = rustix::system::uname();
    format!(
        "{}:{}",
        system.nodename().to_string_lossy(),
        folder.display()
    )
}

pub fn take(job: &Job) -> Result<FolderLock> {
    if let Some(lock) = try_take(job, PATIENCE)? {
        return Ok(lock);
    }
    job.stop.check()?;
    let message = format!("the replication {} is already running", job.name);
    Err(Error::failed(message)
        .with_note("nothing was changed")
        .with_help("stop the other txferry first"))
}
