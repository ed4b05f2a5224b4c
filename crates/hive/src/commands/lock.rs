//! One process at a time for each state folder.

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use txferry_core::{Error, Result};
use txferry_job::Job;

const POLL: Duration = Duration::from_millis(100);

/// Keeps a second process with the same state folder away. The system lifts it when its holder
/// dies.
pub struct Lock {
    path: PathBuf,
    _file: File,
}

impl Lock {
    pub fn take(job: &Job) -> Result<Self> {
        const PATIENCE: Duration = Duration::from_secs(5);
        let (path, started) = (job.state.join("hive.lock"), Instant::now());
        let unusable = |error| {
            Error::failed(format!("cannot lock {}: {error}", path.display()))
                .with_help("check --state")
        };
        let file = fs::create_dir_all(&job.state)
            .and_then(|()| File::create(&path))
            .map_err(unusable)?;
        while let Err(refusal) = file.try_lock() {
            if let fs::TryLockError::Error(error) = refusal {
                return Err(unusable(error));
            }
            if started.elapsed() > PATIENCE {
                return Err(Error::failed(format!(
                    "the replication {} is already running",
                    job.name
                ))
                .with_note("nothing was changed")
                .with_help("stop the other txferry first"));
            }
            job.stop.sleep(POLL)?;
        }
        Ok(Self { path, _file: file })
    }

    pub fn remove(self) {
        let _ = fs::remove_file(&self.path);
    }
}
