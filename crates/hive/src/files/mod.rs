//! A warehouse's files, wherever they are kept: listing them, and copying them in parallel, checked
//! and throttled.

mod distcp;
pub mod location;
pub mod sync;

use std::collections::HashMap;
use std::io::{Read, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use txferry_core::{Error, Result, Stop};
use txferry_job::{Job, Monitor};
use txferry_store::{Entry, NOT_FOUND, Store, failure};

use crate::CopyOptions;
use crate::image::acid;
use crate::image::{File, Folder};

/// The [`Error::code`] of a transactional table's file that went or changed before it had been
/// copied.
pub const STALE: &str = "stale";
const BUFFER_BYTES: u64 = 256 << 10;

pub struct Files {
    options: CopyOptions,
    stop: Stop,
    monitor: Monitor,
    /// One store for each file system.
    roots: Mutex<HashMap<String, Store>>,
    /// When the bytes that have been read so far will have been paid for.
    busy_until: Mutex<Instant>,
}

impl Files {
    pub fn new(job: &Job, options: &CopyOptions) -> Self {
        let (stop, monitor, busy_until) = (
            job.stop.clone(),
            job.monitor.clone(),
            Mutex::new(Instant::now()),
        );
        Self {
            options: options.clone(),
            stop,
            monitor,
            roots: Mutex::default(),
            busy_until,
        }
    }

    pub fn open(&self, at: &str) -> Result<Store> {
        let (mut roots, root) = (
            self.roots.lock().unwrap_or_else(PoisonError::into_inner),
            location::root(at),
        );
        if !roots.contains_key(&root) {
            roots.insert(
                root.clone(),
                Store::open(&root).map_err(|error| error.context(at))?,
            );
        }
        roots[&root].child(&location::parts(at).collect::<Vec<_>>().join("/"))
    }

    pub fn exists(&self, at: &str) -> Result<bool> {
        Ok(self.open(at)?.stat("")?.is_some())
    }

    pub fn is_empty(&self, folder: &str) -> Result<bool> {
        Ok(self.open(folder)?.list("")?.is_empty())
    }

    /// Deletes a folder, which must lie in `within` and not be it.
    pub fn delete(&self, folder: &str, within: &str) -> Result<()> {
        let path = location::within(folder, within).filter(|path| !path.is_empty());
        let path = path.ok_or_else(|| {
            Error::failed(format!(
                "{folder} is not deleted, since it is not in {within}"
            ))
        })?;
        self.open(within)?.delete(&path)
    }

    /// The files and folders below a table's or a partition's folder, without the work in progress
    /// there.
    pub fn list(&self, folder: &str) -> Result<Vec<File>> {
        let entries = self.open(folder)?.walk("")?.into_iter();
        Ok(entries
            .filter(|entry| !is_hidden(&entry.name))
            .map(file_of)
            .collect())
    }

    /// As [`Files::list`], at a moment when no compaction was taking the place of what it covers.
    pub fn list_transactional(&self, folder: &str) -> Result<Vec<File>> {
        const MAX_TRIES: usize = 5;
        for _ in 0..MAX_TRIES {
            let files = self.list(folder)?;
            let now: Vec<File> = self
                .open(folder)?
                .list("")?
                .into_iter()
                .map(file_of)
                .collect();
            let has = |files: &[File], name: &str| {
                files
                    .binary_search_by(|file| file.name.as_str().cmp(name))
                    .is_ok()
            };
            if acid::folders(&files)
                .iter()
                .all(|(name, _)| has(&now, name))
                && acid::folders(&now)
                    .iter()
                    .all(|(name, folder)| folder.low == folder.high || has(&files, name))
            {
                return Ok(files);
            }
        }
        Err(Error::transient(format!(
            "{folder} keeps changing while it is listed"
        )))
    }

    /// One file, in the folder that it lies in.
    pub fn single(&self, url: &str) -> Result<Option<Folder>> {
        let Some((folder, name)) = url.rsplit_once('/') else {
            return Ok(None);
        };
        let entry = self
            .open(folder)?
            .stat(name)?
            .filter(|entry| !entry.is_folder);
        Ok(entry.map(|entry| Folder {
            location: folder.to_owned(),
            files: vec![file_of(entry)],
        }))
    }

    /// Does `work` on each item, several at a time, and gives the results in order. An error ends
    /// the rest.
    pub fn in_parallel<T: Sync, R: Send>(
        &self,
        items: &[T],
        work: impl Fn(&T) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        let next = AtomicUsize::new(0);
        let worker = || {
            let mut done = Vec::new();
            loop {
                let index = next.fetch_add(1, Ordering::Relaxed);
                let Some(item) = items.get(index) else {
                    return Ok(done);
                };
                let outcome = self.stop.check().and_then(|()| work(item));
                done.push((
                    index,
                    outcome.inspect_err(|_| next.store(items.len(), Ordering::Relaxed))?,
                ));
            }
        };
        let shares = std::thread::scope(|scope| {
            let helpers: Vec<_> = (1..self.options.threads.min(items.len()))
                .map(|_| scope.spawn(worker))
                .collect();
            let own = worker();
            let joined = helpers.into_iter().map(|it| {
                it.join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            });
            [own]
                .into_iter()
                .chain(joined)
                .collect::<Vec<Result<Vec<_>>>>()
        });
        let mut results: Vec<_> = shares
            .into_iter()
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .flatten()
            .collect();
        results.sort_by_key(|(index, _)| *index);
        Ok(results.into_iter().map(|(_, result)| result).collect())
    }

    /// Adds to the bytes that the progress counts towards.
    pub fn expect_bytes(&self, bytes: u64) {
        self.monitor.update(|now| {
            if now.done >= now.total {
                (now.done, now.total) = (0, 0);
            }
            now.total += bytes;
        });
    }

    /// Copies a file of the source, and says whether it was still as listed from the first byte to
    /// the last.
    pub fn copy_out(&self, folder: &Folder, file: &File, out: &mut dyn Write) -> Result<bool> {
        let store = self.open(&folder.location)?;
        let copied = store
            .read(&file.name)
            .and_then(|mut input| self.pour(&mut input, out, file.size.unwrap_or(0)));
        if copied
            .as_ref()
            .is_err_and(|error| error.code() == Some(NOT_FOUND))
        {
            return Ok(false);
        }
        // A file that is replaced while it is being read can fail in any way.
        Ok(self.is_as_listed(folder, file)? && copied?)
    }

    fn is_as_listed(&self, folder: &Folder, file: &File) -> Result<bool> {
        let now = self.open(&folder.location)?.stat(&file.name)?.map(file_of);
        Ok(now.is_some_and(|now| (now.size, now.modified) == (file.size, file.modified)))
    }

    /// Says whether the input had exactly `size` bytes.
    pub fn pour(&self, input: &mut dyn Read, out: &mut dyn Write, size: u64) -> Result<bool> {
        let slice = self
            .options
            .max_bytes_per_second
            .map_or(BUFFER_BYTES, |rate| (rate / 8).clamp(1, BUFFER_BYTES));
        let (mut buffer, mut poured) = (vec![0; slice.min(size.saturating_add(1)) as usize], 0);
        loop {
            let length = input.read(&mut buffer).map_err(failure)?;
            poured += length as u64;
            if length == 0 || poured > size {
                return Ok(poured == size);
            }
            self.pay(length as u64)?;
            out.write_all(&buffer[..length]).map_err(failure)?;
        }
    }

    /// Counts bytes that have been read, and waits if they came too fast.
    pub fn pay(&self, bytes: u64) -> Result<()> {
        self.monitor.update(|now| now.done += bytes);
        let Some(rate) = self.options.max_bytes_per_second else {
            return self.stop.check();
        };
        let wait = {
            let (mut until, now) = (
                self.busy_until
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner),
                Instant::now(),
            );
            *until = now.max(*until) + Duration::from_secs_f64(bytes as f64 / rate.max(1) as f64);
            *until - now
        };
        self.stop.sleep(wait)
    }
}

/// Checksums, and the folders in which queries and compactions keep what they have not published
/// yet.
fn is_hidden(name: &str) -> bool {
    const PREFIXES: [&str; 7] = [
        ".",
        "_tmp",
        "_task_tmp",
        "_temporary",
        "_SCRATCH",
        "_impala_insert_staging",
        sync::STAGING,
    ];
    name.split('/').any(|part| {
        PREFIXES.iter().any(|prefix| part.starts_with(prefix)) || part.ends_with("._COPYING_")
    })
}

fn file_of(entry: Entry) -> File {
    let since = entry
        .modified
        .duration_since(SystemTime::UNIX_EPOCH)
        .unwrap_or_default();
    let (size, modified) = if entry.is_folder {
        (None, 0)
    } else {
        (Some(entry.size), since.as_millis() as u64)
    };
    File {
        name: entry.name,
        size,
        modified,
        blob: None,
    }
}

pub fn stale(folder: &Folder) -> Error {
    Error::transient(format!(
        "the files in {} changed while they were being copied",
        folder.location
    ))
    .with_code(STALE)
}
