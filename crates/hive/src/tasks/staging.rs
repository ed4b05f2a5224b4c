//! The folders through which tasks pass their files.

use std::time::SystemTime;

use txferry_core::{Error, Result};

use super::hiveql::{is_plain_url, remove};
use super::{FolderCopy, Task};
use crate::files::location;

/// Each listing has folders of its own, so that none meets the remains of a failed one.
pub struct Staging {
    on_source: String,
    on_target: String,
    listing: String,
    folders: u64,
}

impl Staging {
    pub fn new(on_source: &str, on_target: &str) -> Result<Self> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Ok(Self {
            on_source: checked("--staging", on_source)?,
            on_target: checked("--target-staging", on_target)?,
            listing: format!("{}-{}", now.as_micros(), std::process::id()),
            folders: 0,
        })
    }

    /// Adds the copy of a new folder to a task. `fill` gives the statements that make the folder on
    /// the source, and `take` those that use it on the target.
    pub fn pass(
        &mut self,
        task: &mut Task,
        fill: impl FnOnce(&str) -> Vec<String>,
        take: impl FnOnce(&str) -> Vec<String>,
    ) {
        self.folders += 1;
        let path = format!("exports/{}-{}", self.listing, self.folders);
        // The two names differ, in case both ends share one staging folder.
        let from = format!("{}/{path}", self.on_source);
        let to = format!("{}/{path}-copy", self.on_target);
        task.source.push(remove(&from));
        task.source.extend(fill(&from));
        task.target.extend(take(&to));
        task.target.push(remove(&to));
        task.copy.push(FolderCopy { from, to });
    }

    /// Where the target keeps the resources of a database's functions.
    pub fn functions(&self, db: &str) -> String {
        format!("{}/functions/{db}", self.on_target)
    }
}

fn checked(flag: &str, url: &str) -> Result<String> {
    let is_absolute = url.starts_with('/') || url.contains(":/");
    if !is_absolute || !is_plain_url(url) || location::path(url).is_empty() {
        return Err(
            Error::usage(format!("{flag} cannot be used in Hive's statements")).with_help(
                "give the whole URL of a folder, in letters, digits and / : . _ - = @ + ~",
            ),
        );
    }
    Ok(url.trim_end_matches('/').to_owned())
}
