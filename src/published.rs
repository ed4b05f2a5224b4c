//! What `run` tells `status` in another process, through a file in the state folder.
//!
//! The writer holds a lock on the file, which the system lifts when the process dies. Nothing
//! depends on the file: it is not synced, and a failure to write or read it only makes `status` say
//! less.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use txferry_core::{Error, ErrorKind};
use txferry_job::{Activity, FolderLock, State, Status};

const FILE_NAME: &str = "status.json";
const VERSION: u32 = 1;
/// A live process that has written nothing for this long is suspended, or its disk is full.
const LONGEST_SILENCE: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
struct Contents<T> {
    version: u32,
    snapshot: T,
}

/// The writer of the file.
///
/// Each version is a new file, which is locked before it is renamed into place. So it cannot use a
/// [`FolderLock`], which stays with one file, but the lock is of the same kind.
pub struct Publisher {
    folder: PathBuf,
    /// The file that was written last, which is kept open for its lock.
    current: Option<File>,
    /// The one before stays locked too: a reader may have opened it just before it was replaced.
    _previous: Option<File>,
}

impl Publisher {
    pub fn new(folder: &Path) -> Self {
        Publisher {
            folder: folder.to_owned(),
            current: None,
            _previous: None,
        }
    }

    pub fn publish(&mut self, snapshot: Activity) {
        if snapshot.has_left_folder {
            if self.current.is_some() {
                fs::remove_file(self.folder.join(FILE_NAME)).ok();
            }
            (self.current, self._previous) = (None, None);
            return;
        }
        if let Err(error) = self.write(snapshot) {
            tracing::debug!(
                "cannot write {FILE_NAME} in {}: {error}",
                self.folder.display()
            );
        }
    }

    /// Publishes that the job has ended, and with which error.
    pub fn finish(mut self, snapshot: Activity, error: Option<&Error>) {
        let last_error = error
            .filter(|error| error.kind() != ErrorKind::Stopped)
            .map(Error::to_string);
        self.publish(Activity {
            state: State::Stopped,
            last_error,
            blocked_by: None,
            ..snapshot
        });
    }

    fn write(&mut self, snapshot: Activity) -> io::Result<()> {
        let path = self.folder.join(FILE_NAME);
        if self.current.is_none() && FolderLock::is_held(&path) {
            return Err(io::Error::other("another process is writing it"));
        }
        fs::create_dir_all(&self.folder)?;
        let draft = self.folder.join(format!("{FILE_NAME}.new"));
        let mut file = File::create(&draft)?;
        file.try_lock()?;
        let contents = Contents {
            version: VERSION,
            snapshot,
        };
        file.write_all(&serde_json::to_vec(&contents)?)?;
        fs::rename(draft, path)?;
        self._previous = self.current.take();
        self.current = Some(file);
        Ok(())
    }
}

/// What a `run` with this state folder said last. If that process is gone, its state is `Stopped`.
pub fn read(folder: &Path) -> Option<Activity> {
    let path = folder.join(FILE_NAME);
    let mut file = File::open(&path).ok()?;
    let is_alive = FolderLock::is_held_on(&file);
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).ok()?;
    let mut activity = decode(&bytes, &path)?;
    let written_at = file.metadata().ok()?.modified().ok()?;
    let age = written_at.elapsed().unwrap_or_default();
    if !is_alive {
        activity.state = State::Stopped;
        activity.blocked_by = None;
    } else if age >= LONGEST_SILENCE {
        let seconds = age.as_secs();
        activity.state = State::Blocked;
        activity.blocked_by = Some(format!("the process has reported nothing for {seconds} s"));
    }
    Some(activity)
}

fn decode(bytes: &[u8], path: &Path) -> Option<Activity> {
    let Contents::<serde_json::Value> { version, snapshot } = serde_json::from_slice(bytes).ok()?;
    if version > VERSION {
        tracing::warn!(
            "ignoring {}: it has version {version}, and this txferry reads up to {VERSION}",
            path.display()
        );
        return None;
    }
    serde_json::from_value(snapshot).ok()
}

/// Removes the file, and the folder if that empties it.
pub fn forget(folder: &Path) {
    fs::remove_file(folder.join(FILE_NAME)).ok();
    fs::remove_dir(folder).ok();
}

/// Adds what the process says to what the servers say.
pub fn merge(status: &mut Status, process: Activity) {
    // The servers may know of a `run` that uses another state folder.
    if process.state == State::Stopped && status.state != State::Stopped {
        return;
    }
    // The process learns of a cutover from the target, and so later.
    if status.state != State::CutOver {
        status.state = process.state;
    }
    if process.state != State::Stopped {
        status.lag_seconds = status.lag_seconds.max(process.lag_seconds);
        status.copy = process.copy;
        status.mixed_commits |= process.mixed_commits;
    }
    if process.last_error.is_some() {
        status.last_error = process.last_error;
    }
    if process.blocked_by.is_some() {
        status.blocked_by = process.blocked_by;
    }
    if !process.tables.is_empty() {
        status
            .tables
            .retain(|table| !process.tables.contains_key(&table.name));
        status.tables.extend(process.tables.into_values());
        status.tables.sort_by(|a, b| a.name.cmp(&b.name));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_state(state: State) -> Activity {
        Activity {
            state,
            ..Default::default()
        }
    }

    #[test]
    fn a_writer_that_is_gone_shows_as_stopped_and_a_newcomer_does_not_speak_over_a_live_one() {
        let folder = tempfile::tempdir().unwrap();
        let mut first = Publisher::new(folder.path());
        first.publish(in_state(State::Following));
        Publisher::new(folder.path()).finish(
            in_state(State::Copying),
            Some(&Error::failed("already running")),
        );
        let seen = read(folder.path()).unwrap();
        assert_eq!((seen.state, seen.last_error), (State::Following, None));
        drop(first);
        assert_eq!(read(folder.path()).unwrap().state, State::Stopped);
    }

    #[test]
    fn version_1_is_read_and_a_newer_one_is_not() {
        let sample = r#"{"version":1,"snapshot":{"state":"stopped","events_read":9,
            "events_nullified":{"insert-update":4},"decodes_cut_short":0,"lag_seconds":0.5,
            "done":0,"total":0,"last_error":"drifted","blocked_by":null,"open_txns":[],
            "tables":{"a.t":{"name":"a.t","bytes_copied":1,"bytes_total":2,"copied":false,
            "changes_applied":3}}}}"#;
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(FILE_NAME), sample).unwrap();
        let mut status = Status::default();
        merge(&mut status, read(folder.path()).unwrap());
        assert_eq!(
            (
                status.last_error.as_deref(),
                status.tables[0].changes_applied
            ),
            (Some("drifted"), 3)
        );
        fs::write(
            folder.path().join(FILE_NAME),
            sample.replace("\"version\":1", "\"version\":2"),
        )
        .unwrap();
        assert!(read(folder.path()).is_none());
    }
}
