//! A warehouse's files, wherever they are kept: listing them, and copying them in parallel, checked
//! and throttled.

mod access;
mod compare;
mod distcp;
mod links;
mod listing;
pub mod location;
mod plan;
mod sync;
mod transfer;

use std::collections::{HashMap, HashSet};
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;
use txferry_core::{Error, Result, Stop};
use txferry_job::{CopyLimits, Job, Monitor, Throttle, workers};
use txferry_store::Store;

use self::access::Shortfalls;
pub use self::links::url_of;
pub use self::listing::{has_format_metadata, missing_folder};
pub use self::plan::FolderSync;
pub use self::sync::{FileOrigin, SyncOutcome};
pub use self::transfer::{Copied, changed_while_copied};

const DEFAULT_THREADS: usize = 8;

/// When and how files are handed to DistCp.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CopyOptions {
    /// A table's copies that come to more than this go to DistCp.
    pub distcp_above_bytes: Option<u64>,
    /// The program, and its first arguments.
    pub distcp_command: Vec<String>,
}

impl Default for CopyOptions {
    fn default() -> Self {
        Self {
            distcp_above_bytes: None,
            distcp_command: vec!["hadoop".to_owned(), "distcp".to_owned()],
        }
    }
}

/// The file systems of both ends, reached by the locations that the metastores give.
pub struct Files {
    options: CopyOptions,
    stop: Stop,
    monitor: Monitor,
    /// One store for each file system, by the URL of its root.
    roots: Mutex<HashMap<String, Store>>,
    limits: CopyLimits,
    throttle: Throttle,
    shortfalls: Shortfalls,
    /// Permissions are not carried, so no ACL is read.
    skips_acls: AtomicBool,
    /// The warnings that have been given.
    warnings: Mutex<HashSet<String>>,
}

impl Files {
    pub fn new(job: &Job, options: &CopyOptions) -> Self {
        Self {
            options: options.clone(),
            stop: job.stop.clone(),
            monitor: job.monitor.clone(),
            roots: Mutex::default(),
            limits: job.copy_limits,
            throttle: Throttle::new(job.copy_limits),
            shortfalls: Shortfalls::default(),
            skips_acls: AtomicBool::default(),
            warnings: Mutex::default(),
        }
    }

    /// For a command that copies nothing itself.
    pub fn for_reading(stop: &Stop) -> Self {
        let limits = CopyLimits::default();
        Self {
            options: CopyOptions::default(),
            stop: stop.clone(),
            monitor: Monitor::default(),
            roots: Mutex::default(),
            limits,
            throttle: Throttle::new(limits),
            shortfalls: Shortfalls::default(),
            skips_acls: AtomicBool::default(),
            warnings: Mutex::default(),
        }
    }

    /// A store whose root is the file or folder at this location.
    pub fn open(&self, at: &str) -> Result<Store> {
        let root = location::root(at);
        let mut roots = self.roots.lock();
        if !roots.contains_key(&root) {
            let store = Store::open(&root).map_err(|error| error.context(at))?;
            roots.insert(root.clone(), store);
        }
        roots[&root].child(&location::path(at))
    }

    pub fn exists(&self, at: &str) -> Result<bool> {
        Ok(self.open(at)?.stat("")?.is_some())
    }

    /// Whether a location names one file, and not a folder.
    pub fn is_single_file(&self, at: &str) -> Result<bool> {
        Ok(self.stat(at)?.is_some_and(|it| !it.is_folder()))
    }

    /// Warns of something that every scan finds again. After very many, the rest are left out.
    pub fn warn_once(&self, message: String) {
        const MAX_WARNINGS: usize = 10_000;
        let mut given = self.warnings.lock();
        if given.len() < MAX_WARNINGS && !given.contains(&message) {
            tracing::warn!("{message}");
            given.insert(message);
        }
    }

    /// Deletes a folder, which must lie in `within` and not be it.
    pub fn delete(&self, folder: &str, within: &str) -> Result<()> {
        match location::within(folder, within) {
            Some(path) if !path.is_empty() => self.open(within)?.delete(&path),
            _ => Err(Error::failed(format!(
                "{folder} is not deleted, since it is not in {within}"
            ))),
        }
    }

    pub fn delete_if_empty(&self, folder: &str) -> Result<()> {
        if self.open(folder)?.list("")?.is_empty() {
            self.delete(folder, &location::root(folder))?;
        }
        Ok(())
    }

    /// Runs `work` on each item, on the copy threads, and returns the results in order. After an
    /// error no further item is started.
    pub fn in_parallel<T: Sync, R: Send>(
        &self,
        items: &[T],
        work: impl Fn(&T) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        let no_state = |_: &Stop| Ok(());
        let threads = self.limits.threads.unwrap_or(DEFAULT_THREADS);
        workers::map(&self.stop, threads, items, no_state, |(), item| work(item))
    }
}
