//! Works out, from two listings, what to copy into a folder of the target and what to delete there.
//! Nothing here does any I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use txferry_store::{Access, Store, TEMPORARY_PREFIX};

use super::listing::{STAGING, is_hidden};
use super::location;
use crate::image::acid::{self, AcidFolder};
use crate::image::{File, Folder, Repair, SyncLevel, Writes};

/// One folder of the target that is to be brought in line with a listing of the source.
pub struct FolderSync<'a> {
    pub source: &'a Folder,
    pub target: Store,
    /// The folder of its table, or of its function, on the target.
    pub home: String,
    pub level: SyncLevel,
    /// The write ids of its table, if that is transactional.
    pub writes: Option<&'a Writes>,
    pub repair: Repair,
    /// Whether modes, owners and ACLs are carried.
    pub with_access: bool,
    /// If the source changes meanwhile, the folder may be left for a later batch.
    pub may_wait: bool,
}

impl FolderSync<'_> {
    /// What a file that names its own folder must say on the target.
    pub(super) fn text_of(&self, file: &File) -> Option<String> {
        Some(file.text()?.join(&self.target.url("")))
    }

    /// The access to give to a copy.
    pub(super) fn access<'b>(&self, source: &'b Option<Arc<Access>>) -> Option<&'b Arc<Access>> {
        source
            .as_ref()
            .filter(|_| self.with_access && self.target.keeps_times())
    }
}

/// A file to copy, to a path in the target's folder.
pub(super) struct PlannedCopy<'a> {
    pub file: &'a File,
    pub to: String,
    /// A file of the right size is there, which stays if it has the same bytes.
    pub may_be_there: bool,
}

/// A file or a folder whose access is to be set.
pub(super) struct AccessChange<'a> {
    pub name: String,
    pub found: Option<Arc<Access>>,
    pub wanted: &'a Arc<Access>,
}

/// What the listings say of a file that both ends have.
#[derive(PartialEq, Eq)]
enum Likeness {
    Same,
    Unknown,
    Different,
}

/// A file that the target lacks.
pub(super) struct Transfer<'a> {
    pub sync: &'a FolderSync<'a>,
    /// The index of `sync` among those of its batch.
    pub sync_index: usize,
    pub file: &'a File,
    /// Its path in the target's folder.
    pub to: String,
    pub may_be_there: bool,
}

/// The steps of a [`FolderSync`], in their order. All paths are in the target's folder.
#[derive(Default)]
pub(super) struct FolderPlan<'a> {
    /// What must be deleted first: a folder where a file belongs, the reverse, or the checksum of a
    /// file that is replaced.
    pub obstacles: Vec<String>,
    /// The folders that no copy would make, and those that need their access before any copy.
    pub folders: Vec<String>,
    pub access_changes: Vec<AccessChange<'a>>,
    pub copies: Vec<PlannedCopy<'a>>,
    /// The final names of the folders that are filled under [`STAGING`].
    pub staged: Vec<String>,
    /// What the source does not have, and is deleted last.
    pub extras: Vec<String>,
}

/// Plans a sync, for a target's folder that now holds `found`.
pub(super) fn plan<'a>(sync: &FolderSync<'a>, found: &[File]) -> FolderPlan<'a> {
    // In a transactional table it is usually enough to add some folders, and to delete nothing.
    let additions = match sync.writes {
        Some(writes) if sync.level <= SyncLevel::Add => {
            acid::additions(&sync.source.files, found, &writes.ended)
        }
        _ => None,
    };
    let mut planner = Planner {
        sync,
        found: found.iter().map(|it| (it.name.as_str(), it)).collect(),
        is_file_system: sync.target.keeps_times(),
        wanted: BTreeSet::new(),
        plan: FolderPlan::default(),
    };
    for file in &sync.source.files {
        let top = acid::top(&file.name);
        if additions.as_ref().is_none_or(|added| added.contains(top)) {
            planner.bring(file);
        }
    }
    match additions {
        Some(added) => planner.delete_unwanted(found, |name| {
            is_leftover(name) || (added.contains(acid::top(name)) && !is_hidden(name))
        }),
        None => planner.delete_unwanted(found, |name| is_leftover(name) || !is_hidden(name)),
    }
    planner.plan
}

struct Planner<'a, 'b> {
    sync: &'b FolderSync<'a>,
    /// What the target's folder holds, by name.
    found: BTreeMap<&'b str, &'b File>,
    /// False for S3, which keeps no times and cannot rename a folder at once.
    is_file_system: bool,
    /// The paths that the source's files and folders have on the target.
    wanted: BTreeSet<String>,
    plan: FolderPlan<'a>,
}

impl<'a> Planner<'a, '_> {
    /// Plans for one file or folder of the source to be on the target.
    fn bring(&mut self, file: &'a File) {
        let name = self.place(file);
        let mut found = self.found.get(name.as_str()).copied();
        if found.is_some_and(|found| found.is_folder() != file.is_folder()) {
            self.plan.obstacles.push(name.clone());
            found = None;
        }
        let access = self.sync.access(&file.access);
        let likeness = found.map_or(Likeness::Different, |found| self.likeness(found, file));
        if file.is_folder() || likeness == Likeness::Same {
            let needs_making =
                || access.is_some() || is_empty_folder(file, &self.sync.source.files);
            if found.is_none() && needs_making() {
                self.plan.folders.push(name.clone());
            }
            let found = found.and_then(|found| found.access.clone());
            if let Some(wanted) = access.filter(|wanted| found.as_ref() != Some(wanted)) {
                let name = name.clone();
                self.plan.access_changes.push(AccessChange {
                    name,
                    found,
                    wanted,
                });
            }
        } else {
            if let Some(checksum) = self.checksum_of(&name) {
                self.plan.obstacles.push(checksum);
            }
            self.plan.copies.push(PlannedCopy {
                file,
                to: name.clone(),
                may_be_there: likeness == Likeness::Unknown,
            });
        }
        self.wanted.insert(name);
    }

    /// Chooses the path to copy to. A write's folder that the target lacks is staged.
    fn place(&mut self, file: &File) -> String {
        if self.sync.writes.is_none() {
            return file.name.clone();
        }
        let name = acid::portable(&file.name).into_owned();
        let top = acid::top(&name);
        let is_new_write = AcidFolder::parse(top).is_some() && !self.found.contains_key(top);
        if !is_new_write || !self.is_file_system {
            return name;
        }
        if top == name {
            self.plan.staged.push(name.clone());
        }
        format!("{STAGING}{name}")
    }

    fn likeness(&self, found: &File, file: &File) -> Likeness {
        if file.text().is_some() {
            return Likeness::Unknown;
        }
        if found.size != file.size || self.sync.level == SyncLevel::Replace {
            return Likeness::Different;
        }
        let has_its_time = self.is_file_system && found.modified == file.modified;
        let is_later_upload = !self.is_file_system && found.modified >= file.modified;
        match self.sync.repair {
            Repair::None if has_its_time || is_later_upload => Likeness::Same,
            Repair::None => Likeness::Different,
            Repair::Gap | Repair::Takeover if has_its_time => Likeness::Same,
            _ => Likeness::Unknown,
        }
    }

    /// Plans to delete what the source does not have, where `may_delete` allows it.
    fn delete_unwanted(&mut self, found: &[File], may_delete: impl Fn(&str) -> bool) {
        let mut deleted = BTreeSet::new();
        for name in found.iter().map(|file| file.name.as_str()) {
            if self.wanted.contains(name) || !may_delete(name) {
                continue;
            }
            let goes_with_parent = location::parents(name).any(|parent| {
                deleted.contains(parent) || self.plan.obstacles.iter().any(|it| it == parent)
            });
            if goes_with_parent {
                continue;
            }
            deleted.insert(name);
            if let Some(checksum) = self.checksum_of(name) {
                self.plan.extras.push(checksum);
            }
            self.plan.extras.push(name.to_owned());
        }
    }

    /// The path of a file's checksum, if the target has one. Hadoop's `file://` keeps one beside
    /// each file that it writes, and refuses to read a file that no longer matches it.
    fn checksum_of(&self, name: &str) -> Option<String> {
        let checksum = match name.rsplit_once('/') {
            Some((folder, file)) => format!("{folder}/.{file}.crc"),
            None => format!(".{name}.crc"),
        };
        self.found
            .contains_key(checksum.as_str())
            .then_some(checksum)
    }
}

/// Whether a path was left by a sync that was cut off.
fn is_leftover(name: &str) -> bool {
    name.starts_with(STAGING) || name.split('/').any(|it| it.starts_with(TEMPORARY_PREFIX))
}

fn is_empty_folder(folder: &File, listing: &[File]) -> bool {
    let prefix = format!("{}/", folder.name);
    let next = listing.partition_point(|other| other.name < prefix);
    listing
        .get(next)
        .is_none_or(|next| !next.name.starts_with(&prefix))
}
