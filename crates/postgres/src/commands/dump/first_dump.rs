//! A file that tells the slot of a killed first dump from that of another replication with the same
//! name.

use std::path::PathBuf;
use std::{fs, io};

use txferry_core::{Error, Result};
use txferry_job::Job;

/// A kill can also leave the file beside a finished dump, whose slot is in use. So the file names
/// the dump's place, and holds for no other.
pub struct FirstDump {
    file: PathBuf,
    place: String,
}

impl FirstDump {
    pub fn of(job: &Job, place: &str) -> Self {
        let is_url = place.contains(":/");
        let place = match std::path::absolute(place) {
            Ok(folder) if !is_url => folder.display().to_string(),
            _ => place.to_owned(),
        };
        Self {
            file: job.state.join("first-dump"),
            place: place.trim_end_matches('/').to_owned(),
        }
    }

    /// An empty file holds for any place.
    pub fn was_begun(&self) -> bool {
        fs::read(&self.file).is_ok_and(|place| place.is_empty() || place == self.place.as_bytes())
    }

    pub fn write(&self) -> Result<()> {
        self.create().map_err(|error| {
            Error::failed(format!("cannot write {}: {error}", self.file.display()))
        })
    }

    fn create(&self) -> io::Result<()> {
        if let Some(folder) = self.file.parent() {
            fs::create_dir_all(folder)?;
        }
        fs::write(&self.file, &self.place)
    }

    pub fn remove(&self) {
        let _ = fs::remove_file(&self.file);
    }
}
