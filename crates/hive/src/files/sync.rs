//! Makes folders on the target hold what an image lists.
//!
//! A file appears whole, with its source's time, and one that is there with that size and time is
//! not copied again: so a killed copy resumes. A write's folder in a transactional table is filled
//! under a hidden name, and renamed once every file of the batch has arrived. Nothing is deleted
//! from a folder until all its new files are there.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use txferry_core::{Error, Result};
use txferry_dump::Dump;
use txferry_store::{Store, TEMPORARY_PREFIX};

use super::{Files, distcp, file_of, is_hidden, stale};
use crate::image::acid::{self, AcidFolder};
use crate::image::{File, Folder, SyncLevel, Writes};

/// Hive's readers skip names that start with `_`.
pub const STAGING: &str = "_txferry_";

/// Where the bytes of an image's files come from.
#[derive(Clone, Copy)]
pub enum FileOrigin<'a> {
    Source,
    Dump(&'a Dump),
}

pub struct Task<'a> {
    pub source: &'a Folder,
    pub target: Store,
    /// The folder of its table, or of its function, on the target.
    pub home: String,
    pub level: SyncLevel,
    pub writes: Option<&'a Writes>,
}

#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    /// False if a file changed on the source before it had been copied.
    pub is_whole: bool,
    /// As [`acid::wants_compaction`].
    pub compaction: Option<bool>,
}

/// A file that the target lacks.
pub(super) struct Transfer<'a> {
    pub task: usize,
    pub file: &'a File,
    /// In the task's target.
    pub to: String,
}

#[derive(Default)]
struct Plan<'a> {
    /// What is in the way: a folder where a file belongs, the reverse, or the checksum of a file
    /// that is replaced.
    obstacles: Vec<String>,
    empty_folders: Vec<String>,
    copies: Vec<(&'a File, String)>,
    /// By their final names.
    staged: Vec<String>,
    extras: Vec<String>,
}

pub fn sync(files: &Files, supply: FileOrigin<'_>, tasks: &[Task<'_>]) -> Result<Vec<Outcome>> {
    let mut plans = files.in_parallel(tasks, |task| {
        let plan = plan(
            task,
            &task
                .target
                .walk("")?
                .into_iter()
                .map(file_of)
                .collect::<Vec<_>>(),
        );
        plan.obstacles
            .iter()
            .try_for_each(|name| task.target.delete(name))?;
        plan.empty_folders
            .iter()
            .try_for_each(|name| task.target.make_folder(name))?;
        Ok(plan)
    })?;
    let mut transfers = Vec::new();
    for (task, plan) in plans.iter_mut().enumerate() {
        transfers.extend(
            plan.copies
                .drain(..)
                .map(|(file, to)| Transfer { task, file, to }),
        );
    }
    files.expect_bytes(
        transfers
            .iter()
            .filter_map(|transfer| transfer.file.size)
            .sum(),
    );
    if let FileOrigin::Source = supply {
        transfers = distcp::take_share(files, tasks, transfers)?;
    }
    let arrived = files.in_parallel(&transfers, |transfer| {
        copy(files, supply, &tasks[transfer.task], transfer)
    })?;
    let broken: BTreeSet<usize> = transfers
        .iter()
        .zip(arrived)
        .filter(|it| !it.1)
        .map(|it| it.0.task)
        .collect();
    if let Some(task) = broken
        .iter()
        .map(|index| &tasks[*index])
        .find(|task| task.writes.is_some())
    {
        return Err(stale(task.source));
    }
    let steps: Vec<_> = tasks.iter().zip(&plans).enumerate().collect();
    files.in_parallel(&steps, |(index, (task, plan))| {
        if broken.contains(index) {
            return Ok(Outcome {
                is_whole: false,
                compaction: None,
            });
        }
        let (early, late): (Vec<_>, Vec<_>) = plan
            .extras
            .iter()
            .partition(|name| name.starts_with(STAGING));
        early
            .into_iter()
            .try_for_each(|name| task.target.delete(name))?;
        plan.staged
            .iter()
            .try_for_each(|name| task.target.rename(&format!("{STAGING}{name}"), name))?;
        late.into_iter()
            .try_for_each(|name| task.target.delete(name))?;
        let has_grown =
            task.writes.is_some() && (!plan.staged.is_empty() || !task.target.keeps_times());
        let now = if has_grown {
            files.list(&task.target.url(""))?
        } else {
            Vec::new()
        };
        Ok(Outcome {
            is_whole: true,
            compaction: acid::wants_compaction(&now),
        })
    })
}

fn plan<'a>(task: &Task<'a>, there: &[File]) -> Plan<'a> {
    let by_name: BTreeMap<&str, &File> = there
        .iter()
        .map(|file| (file.name.as_str(), file))
        .collect();
    let writes = task.writes.filter(|_| task.level <= SyncLevel::Add);
    let only = writes.and_then(|writes| acid::additions(&task.source.files, there, &writes.ended));
    // S3 keeps no times, and cannot rename a folder at once.
    let is_file_system = task.target.keeps_times();
    let (mut plan, mut kept) = (Plan::default(), BTreeSet::new());
    for file in &task.source.files {
        if only
            .as_ref()
            .is_some_and(|only| !only.contains(acid::top(&file.name)))
        {
            continue;
        }
        let mut name = if task.writes.is_some() {
            acid::portable(&file.name).into_owned()
        } else {
            file.name.clone()
        };
        let top = acid::top(&name);
        if task.writes.is_some()
            && is_file_system
            && AcidFolder::parse(top).is_some()
            && !by_name.contains_key(top)
        {
            plan.staged.extend((top == name).then(|| name.clone()));
            name.insert_str(0, STAGING);
        }
        let found = by_name.get(name.as_str());
        let is_other_kind = found.is_some_and(|found| found.size.is_some() != file.size.is_some());
        plan.obstacles.extend(is_other_kind.then(|| name.clone()));
        let is_same = |found: &&File| {
            let is_as_new = if is_file_system {
                found.modified == file.modified
            } else {
                found.modified >= file.modified
            };
            found.size == file.size && is_as_new && task.level < SyncLevel::Replace
        };
        if file.size.is_none() {
            let inside = format!("{}/", file.name);
            let next = task.source.files.get(
                task.source
                    .files
                    .partition_point(|other| other.name < inside),
            );
            let is_empty = next.is_none_or(|next| !next.name.starts_with(&inside));
            plan.empty_folders
                .extend((is_empty && (found.is_none() || is_other_kind)).then(|| name.clone()));
        } else if !found.is_some_and(is_same) {
            plan.obstacles
                .extend(Some(checksum_of(&name)).filter(|it| by_name.contains_key(it.as_str())));
            plan.copies.push((file, name.clone()));
        }
        kept.insert(name);
    }
    let mut extras = BTreeSet::new();
    for name in there
        .iter()
        .map(|file| file.name.as_str())
        .filter(|name| !kept.contains(*name))
    {
        let is_leftover = name.starts_with(STAGING)
            || name
                .split('/')
                .any(|part| part.starts_with(TEMPORARY_PREFIX));
        let mut parents = name.match_indices('/').map(|(end, _)| &name[..end]);
        let is_gone = parents
            .any(|parent| extras.contains(parent) || plan.obstacles.iter().any(|it| it == parent));
        if !is_gone && (is_leftover || (only.is_none() && !is_hidden(name))) {
            extras.insert(name);
            plan.extras
                .extend(Some(checksum_of(name)).filter(|it| by_name.contains_key(it.as_str())));
            plan.extras.push(name.to_owned());
        }
    }
    plan
}

/// Hadoop's `file://` keeps one beside each file that it writes, and refuses the file if it no longer fits.
fn checksum_of(name: &str) -> String {
    let (folder, file) = name.split_at(name.rfind('/').map_or(0, |slash| slash + 1));
    format!("{folder}.{file}.crc")
}

fn copy(
    files: &Files,
    supply: FileOrigin<'_>,
    task: &Task<'_>,
    transfer: &Transfer<'_>,
) -> Result<bool> {
    let (file, mut out) = (transfer.file, task.target.create(&transfer.to)?);
    match supply {
        FileOrigin::Source if !files.copy_out(task.source, file, &mut out)? => return Ok(false),
        FileOrigin::Source => {}
        FileOrigin::Dump(dump) => {
            if !files.pour(
                &mut crate::dump::open_file(dump, file)?,
                &mut out,
                file.size.unwrap_or(0),
            )? {
                return Err(Error::failed(format!(
                    "the dump is damaged: {} has the wrong size there",
                    file.name
                )));
            }
        }
    }
    out.finish_dated(
        SystemTime::UNIX_EPOCH + Duration::from_millis(file.modified.min(u64::MAX >> 16)),
    )?;
    match task
        .target
        .stat(&transfer.to)?
        .is_some_and(|entry| Some(entry.size) == file.size)
    {
        true => Ok(true),
        false => Err(Error::transient(format!(
            "{} did not arrive whole",
            task.target.url(&transfer.to)
        ))),
    }
}
