//! What a start needs of the target, kept in the state folder for when the target is down.
//!
//! Nothing here is synced. Without it, a start only has to wait for the target.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use txferry_stream::screen::Passed;
use txferry_stream::setup::{Setup, from_json, to_json};

const SETUP: &str = "setup.json";
const PASSED: &str = "passed.json";

#[derive(Clone)]
pub struct Cache(PathBuf);

impl Cache {
    pub fn in_folder(state: &Path) -> Self {
        Self(state.to_owned())
    }

    pub fn setup(&self) -> Option<Setup> {
        self.read(SETUP)
    }

    pub fn keep_setup(&self, setup: &Setup) {
        self.write(SETUP, setup);
    }

    pub fn passed(&self) -> Option<Passed> {
        self.read(PASSED)
    }

    pub fn keep_passed(&self, passed: &Passed) {
        self.write(PASSED, passed);
    }

    pub fn clear(&self) {
        for file in [SETUP, PASSED] {
            let _ = fs::remove_file(self.0.join(file));
        }
    }

    fn read<T: DeserializeOwned>(&self, file: &str) -> Option<T> {
        from_json(file, &fs::read(self.0.join(file)).ok()?).ok()
    }

    /// An outdated file would mislead, where a missing or a torn one does not.
    fn write(&self, file: &str, value: &impl Serialize) {
        let path = self.0.join(file);
        let is_written = to_json(value).is_ok_and(|json| fs::write(&path, json).is_ok());
        if !is_written {
            let _ = fs::remove_file(path);
        }
    }
}
