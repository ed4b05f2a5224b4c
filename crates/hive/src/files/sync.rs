//! Makes folders on the target hold what an image lists.
//!
//! A file appears whole, with its source's time, and one that is there with that size and time is
//! not copied again: so a killed copy resumes. A write's folder in a transactional table is filled
//! under a hidden name, and renamed once every file of the batch has arrived. Nothing is deleted
//! from a folder until all its new files are there. A table format's metadata follows the data that
//! it names, oldest first.

use std::io::{Cursor, Write};
use std::time::{Duration, SystemTime};

use txferry_core::{Error, Result};
use txferry_dump::Dump;
use txferry_store::{NOT_FOUND, Reader, failure};

use super::listing::{STAGING, is_format_metadata};
use super::plan::{self, FolderPlan, FolderSync, Transfer};
use super::transfer::{Copied, changed_while_copied};
use super::{Files, distcp};
use crate::image::File;
use crate::image::acid::{self, AcidFolder};
use crate::model::CompactionKind;

/// Where the bytes of an image's files come from.
#[derive(Clone, Copy)]
pub enum FileOrigin<'a> {
    Source,
    Dump(&'a Dump),
}

/// How the sync of one folder ended.
#[derive(Clone, Debug)]
pub enum SyncOutcome {
    Synced {
        /// How many files were copied or deleted.
        changes: usize,
        /// The folder now has so many deltas that it should be compacted.
        compaction: Option<CompactionKind>,
    },
    /// A file changed on the source before it had been copied, so the folder is not up to date.
    SourceChanged,
    /// The source will not give one of the files.
    Unreadable(Error),
}

/// What has become of one folder's copies.
#[derive(Default)]
struct Tally {
    copied: usize,
    failure: Option<SyncOutcome>,
}

impl Tally {
    fn add(&mut self, copied: Copied) {
        match copied {
            Copied::AsListed => self.copied += 1,
            Copied::NotNeeded => {}
            Copied::Changed => {
                self.failure = self.failure.take().or(Some(SyncOutcome::SourceChanged))
            }
            Copied::Unreadable(error) => self.failure = Some(SyncOutcome::Unreadable(error)),
        }
    }
}

impl Files {
    /// Syncs folders, and returns an outcome for each. If the source has meanwhile changed a folder
    /// that may not wait, the error is transient and no staged folder is published.
    pub fn sync(
        &self,
        origin: FileOrigin<'_>,
        syncs: &[FolderSync<'_>],
    ) -> Result<Vec<SyncOutcome>> {
        let plans = self.in_parallel(syncs, |sync| self.prepare(sync))?;
        let mut transfers = Vec::new();
        for (sync_index, plan) in plans.iter().enumerate() {
            for copy in &plan.copies {
                transfers.push(Transfer {
                    sync: &syncs[sync_index],
                    sync_index,
                    file: copy.file,
                    to: copy.to.clone(),
                    may_be_there: copy.may_be_there,
                });
            }
        }
        let mut tallies = Vec::from_iter(syncs.iter().map(|_| Tally::default()));
        self.transfer_all(origin, transfers, &mut tallies)?;
        for (sync, tally) in syncs.iter().zip(&tallies) {
            if matches!(tally.failure, Some(SyncOutcome::SourceChanged)) && !sync.may_wait {
                return Err(changed_while_copied(sync.source));
            }
        }
        let indexes: Vec<usize> = (0..syncs.len()).collect();
        self.in_parallel(&indexes, |&index| match &tallies[index].failure {
            Some(failure) => Ok(failure.clone()),
            None => Ok(SyncOutcome::Synced {
                changes: tallies[index].copied + plans[index].extras.len(),
                compaction: self.publish(&syncs[index], &plans[index])?,
            }),
        })
    }

    /// Copies the files. There is one tally for each sync.
    fn transfer_all(
        &self,
        origin: FileOrigin<'_>,
        transfers: Vec<Transfer<'_>>,
        tallies: &mut [Tally],
    ) -> Result<()> {
        self.expect_bytes(transfers.iter().filter_map(|it| it.file.size).sum());
        let (mut metadata, mut data): (Vec<_>, Vec<_>) = transfers
            .into_iter()
            .partition(|it| is_format_metadata(it.file));
        if let FileOrigin::Source = origin {
            data = distcp::copy_large(self, data)?;
        }
        let outcomes = self.in_parallel(&data, |transfer| self.transfer(origin, transfer))?;
        for (transfer, copied) in data.iter().zip(outcomes) {
            tallies[transfer.sync_index].add(copied);
        }

        metadata.retain(|transfer| tallies[transfer.sync_index].failure.is_none());
        metadata.sort_by_key(|it| (it.sync_index, it.file.modified, &it.file.name));
        let folders = Vec::from_iter(metadata.chunk_by(|a, b| a.sync_index == b.sync_index));
        let outcomes = self.in_parallel(&folders, |transfers| {
            let mut outcomes = Vec::new();
            for transfer in *transfers {
                if outcomes.last().is_none_or(Copied::is_usable) {
                    outcomes.push(self.transfer(origin, transfer)?);
                }
            }
            Ok(outcomes)
        })?;
        for (transfers, outcomes) in folders.iter().zip(outcomes) {
            let tally = &mut tallies[transfers[0].sync_index];
            outcomes.into_iter().for_each(|copied| tally.add(copied));
        }
        Ok(())
    }

    fn transfer(&self, origin: FileOrigin<'_>, transfer: &Transfer<'_>) -> Result<Copied> {
        let Transfer { sync, file, to, .. } = transfer;
        if transfer.may_be_there && self.keep_if_equal(transfer)? {
            return Ok(Copied::NotNeeded);
        }
        let access = sync.access(&file.access);
        let mut out = sync.target.create_with(to, access.cloned())?;
        let mut size = file.size;
        if let Some(text) = sync.text_of(file) {
            out.write_all(text.as_bytes()).map_err(failure)?;
            size = Some(text.len() as u64);
        } else {
            let copied = match origin {
                FileOrigin::Source => self.copy_from_source(sync.source, file, &mut out)?,
                FileOrigin::Dump(dump) => self.copy_from_dump(dump, file, &mut out)?,
            };
            if !copied.is_usable() {
                return Ok(copied);
            }
        }
        out.finish_dated(time_of(file))?;
        let Some(arrived) = self.stat_in(&sync.target, to)?.filter(|it| it.size == size) else {
            let url = sync.target.url(to);
            return Err(Error::transient(format!("{url} did not arrive whole")));
        };
        if let Some(wanted) = access {
            self.note_access(wanted, arrived.access);
        }
        Ok(Copied::AsListed)
    }

    /// Whether the target's file has the right bytes. It then gets its source's time and access, so
    /// that later syncs take it for a copy.
    fn keep_if_equal(&self, transfer: &Transfer<'_>) -> Result<bool> {
        let Transfer { sync, file, to, .. } = transfer;
        let source = match sync.text_of(file) {
            Some(text) => Ok(Box::new(Cursor::new(text)) as Reader),
            None => self.read(sync.source, file),
        };
        // The copy that follows says why the source cannot be read.
        if source.is_err() {
            return Ok(false);
        }
        if !self.have_same_bytes(source, sync.target.read(to))? {
            return Ok(false);
        }
        let Some(found) = self.stat_in(&sync.target, to)? else {
            return Ok(false);
        };
        // A file whose time txferry may not set is replaced by a copy.
        if found.modified != file.modified && sync.target.set_modified(to, time_of(file)).is_err() {
            return Ok(false);
        }
        if let Some(wanted) = sync.access(&file.access) {
            self.give_access(&sync.target, to, found.access.as_ref(), wanted)?;
        }
        Ok(true)
    }

    /// Gives the staged folders their names, and deletes what the source does not have. Returns
    /// the compaction that the folder then needs.
    fn publish(
        &self,
        sync: &FolderSync<'_>,
        plan: &FolderPlan<'_>,
    ) -> Result<Option<CompactionKind>> {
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
            // A base or a delta is hidden first, so that no reader sees half of it.
            if sync.writes.is_some()
                && sync.target.keeps_times()
                && AcidFolder::parse(name).is_some()
            {
                let hidden = format!("{STAGING}old_{name}");
                match sync.target.rename(name, &hidden) {
                    Err(error) if error.code() == Some(NOT_FOUND) => {}
                    outcome => outcome?,
                }
                sync.target.delete(&hidden)?;
            } else {
                sync.target.delete(name)?;
            }
        }
        let has_grown = !plan.staged.is_empty() || !plan.copies.is_empty();
        if sync.writes.is_none() || !has_grown {
            return Ok(None);
        }
        Ok(acid::needed_compaction(&self.list(&sync.target.url(""))?))
    }

    /// Plans a sync, and makes the target's folder ready for the copies.
    fn prepare<'a>(&self, sync: &FolderSync<'a>) -> Result<FolderPlan<'a>> {
        let target = &sync.target;
        let plan = plan::plan(sync, &self.with_acls(target, target.walk("")?)?);
        if let Some(wanted) = sync.access(&sync.source.access) {
            self.give_folder_access(target, "", wanted)?;
        }
        for name in &plan.obstacles {
            target.delete(name)?;
        }
        for name in &plan.folders {
            target.make_folder(name)?;
        }
        for change in &plan.access_changes {
            match self.give_access(target, &change.name, change.found.as_ref(), change.wanted) {
                // The target's cleaner may have removed it.
                Err(error) if error.code() == Some(NOT_FOUND) => {}
                outcome => outcome?,
            }
        }
        Ok(plan)
    }
}

fn time_of(file: &File) -> SystemTime {
    /// A later time, as from a damaged dump, could overflow a `SystemTime`.
    const MAX_MILLIS: u64 = u64::MAX >> 16;
    SystemTime::UNIX_EPOCH + Duration::from_millis(file.modified.min(MAX_MILLIS))
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::MetadataExt;
    use std::path::Path;

    use txferry_core::Stop;

    use super::*;
    use crate::image::{Repair, SyncLevel};

    /// Lists `source`, runs `meanwhile`, and syncs `target` with the listing.
    fn sync(source: &Path, target: &Path, repair: Repair, meanwhile: impl FnOnce()) -> SyncOutcome {
        let files = Files::for_reading(&Stop::default());
        let listing = files.list_folder(source.to_str().unwrap()).unwrap();
        meanwhile();
        let home = target.to_str().unwrap().to_owned();
        let sync = FolderSync {
            source: &listing,
            target: files.open(&home).unwrap(),
            home,
            level: SyncLevel::Mirror,
            writes: None,
            repair,
            with_access: true,
            may_wait: true,
        };
        files.sync(FileOrigin::Source, &[sync]).unwrap().remove(0)
    }

    #[test]
    fn a_formats_metadata_does_not_arrive_without_its_data() {
        let [source, target] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        fs::create_dir(source.path().join("_delta_log")).unwrap();
        for name in ["_delta_log/0.json", "part-0"] {
            fs::write(source.path().join(name), "1").unwrap();
        }
        let grow = || fs::write(source.path().join("part-0"), "12").unwrap();
        let outcome = sync(source.path(), target.path(), Repair::None, grow);
        assert!(matches!(outcome, SyncOutcome::SourceChanged));
        assert!(!target.path().join("_delta_log/0.json").exists());
        sync(source.path(), target.path(), Repair::None, || {});
        assert!(target.path().join("_delta_log/0.json").exists());
    }

    #[test]
    fn a_repair_keeps_an_equal_file_of_another_time_and_replaces_one_of_other_bytes() {
        let [source, target] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        for (name, theirs) in [("equal", "1"), ("other", "2")] {
            fs::write(source.path().join(name), "1").unwrap();
            fs::write(target.path().join(name), theirs).unwrap();
            let file = fs::File::open(target.path().join(name)).unwrap();
            file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        }
        let inode = || target.path().join("equal").metadata().unwrap().ino();
        let before = inode();
        let outcome = sync(source.path(), target.path(), Repair::Takeover, || {});
        assert!(matches!(outcome, SyncOutcome::Synced { changes: 1, .. }));
        assert_eq!(fs::read(target.path().join("other")).unwrap(), b"1");
        sync(source.path(), target.path(), Repair::None, || {});
        assert_eq!(inode(), before);
    }
}
