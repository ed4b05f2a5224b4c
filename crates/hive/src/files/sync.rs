//! Makes folders on the target hold what an image lists.
//!
//! A file appears whole, with its source's time, and one that is there with that size and time is
//! not copied again: so a killed copy resumes. A write's folder in a transactional table is filled
//! under a hidden name, and renamed once every file of the batch has arrived. Nothing is deleted
//! from a folder until all its new files are there.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use txferry_core::{Error, Result};
use txferry_dump::Dump;

use super::listing::{STAGING, files_of};
use super::plan::{self, FolderPlan, FolderSync, Transfer};
use super::transfer::{Copied, changed_while_copied};
use super::{Files, distcp};
use crate::image::acid;
use crate::model::CompactionKind;

/// Where the bytes of an image's files come from.
#[derive(Clone, Copy)]
pub enum FileOrigin<'a> {
    Source,
    Dump(&'a Dump),
}

/// How the sync of one folder ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SyncOutcome {
    Synced,
    /// The folder is synced, and now has so many deltas that it should be compacted.
    NeedsCompaction(CompactionKind),
    /// A file changed on the source before it had been copied, so the folder is not up to date.
    SourceChanged,
}

impl Files {
    /// Syncs folders, and returns an outcome for each. If the source has changed a folder of a
    /// transactional table meanwhile, the error is transient and no staged folder is published.
    pub fn sync(
        &self,
        origin: FileOrigin<'_>,
        syncs: &[FolderSync<'_>],
    ) -> Result<Vec<SyncOutcome>> {
        let mut plans = self.in_parallel(syncs, prepare)?;
        let mut transfers = Vec::new();
        for (sync_index, plan) in plans.iter_mut().enumerate() {
            for (file, to) in plan.copies.drain(..) {
                transfers.push(Transfer {
                    sync: &syncs[sync_index],
                    sync_index,
                    file,
                    to,
                });
            }
        }
        let changed = self.transfer_all(origin, transfers)?;
        for index in &changed {
            if syncs[*index].writes.is_some() {
                return Err(changed_while_copied(syncs[*index].source));
            }
        }
        let indexes: Vec<usize> = (0..syncs.len()).collect();
        self.in_parallel(&indexes, |index| {
            if changed.contains(index) {
                return Ok(SyncOutcome::SourceChanged);
            }
            self.publish(&syncs[*index], &plans[*index])
        })
    }

    /// Copies the files, and returns the indexes of the syncs whose sources have changed.
    fn transfer_all(
        &self,
        origin: FileOrigin<'_>,
        mut transfers: Vec<Transfer<'_>>,
    ) -> Result<BTreeSet<usize>> {
        self.expect_bytes(transfers.iter().filter_map(|it| it.file.size).sum());
        if let FileOrigin::Source = origin {
            transfers = distcp::copy_large(self, transfers)?;
        }
        let outcomes = self.in_parallel(&transfers, |transfer| self.transfer(origin, transfer))?;
        let mut changed = BTreeSet::new();
        for (transfer, outcome) in transfers.iter().zip(outcomes) {
            if outcome == Copied::Changed {
                changed.insert(transfer.sync_index);
            }
        }
        Ok(changed)
    }

    fn transfer(&self, origin: FileOrigin<'_>, transfer: &Transfer<'_>) -> Result<Copied> {
        /// A later time, as from a damaged dump, could overflow a `SystemTime`.
        const MAX_MILLIS: u64 = u64::MAX >> 16;
        let Transfer { sync, file, to, .. } = transfer;
        let mut out = sync.target.create(to)?;
        match origin {
            FileOrigin::Source => {
                if self.copy_from_source(sync.source, file, &mut out)? == Copied::Changed {
                    return Ok(Copied::Changed);
                }
            }
            FileOrigin::Dump(dump) => {
                if self.copy_from_dump(dump, file, &mut out)? == Copied::Changed {
                    return Err(Error::failed(format!(
                        "the dump is damaged: {} has the wrong size there",
                        file.name
                    )));
                }
            }
        }
        let modified = Duration::from_millis(file.modified.min(MAX_MILLIS));
        out.finish_dated(SystemTime::UNIX_EPOCH + modified)?;
        let arrived = sync.target.stat(to)?;
        if arrived.is_none_or(|entry| Some(entry.size) != file.size) {
            let url = sync.target.url(to);
            return Err(Error::transient(format!("{url} did not arrive whole")));
        }
        Ok(Copied::AsListed)
    }

    /// Gives the staged folders their names, and deletes what the source does not have.
    fn publish(&self, sync: &FolderSync<'_>, plan: &FolderPlan<'_>) -> Result<SyncOutcome> {
        // What an earlier sync left in a staged folder must go before that folder is renamed.
        let (in_staging, others): (Vec<_>, Vec<_>) =
            plan.extras.iter().partition(|it| it.starts_with(STAGING));
        for name in in_staging {
            sync.target.delete(name)?;
        }
        for name in &plan.staged {
            sync.target.rename(&format!("{STAGING}{name}"), name)?;
        }
        for name in others {
            sync.target.delete(name)?;
        }
        // In S3 nothing is staged, so the plan does not show whether a delta was added.
        let may_have_grown = !plan.staged.is_empty() || !sync.target.keeps_times();
        if sync.writes.is_some()
            && may_have_grown
            && let Some(kind) = acid::needed_compaction(&self.list(&sync.target.url(""))?)
        {
            return Ok(SyncOutcome::NeedsCompaction(kind));
        }
        Ok(SyncOutcome::Synced)
    }
}

/// Plans a sync, and makes the target's folder ready for the copies.
fn prepare<'a>(sync: &FolderSync<'a>) -> Result<FolderPlan<'a>> {
    let plan = plan::plan(sync, &files_of(sync.target.walk("")?));
    for name in &plan.obstacles {
        sync.target.delete(name)?;
    }
    for name in &plan.empty_folders {
        sync.target.make_folder(name)?;
    }
    Ok(plan)
}
