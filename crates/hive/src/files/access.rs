//! Gives the target's files and folders the modes, owners and ACLs that the source's have.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use txferry_core::Result;
use txferry_store::{Access, Entry, Store};

use super::Files;
use super::listing::files_of;
use crate::image::File;

const MAX_SHORTFALLS: usize = 10_000;

/// Each access that could not be set whole, with what the target made of it. Another file that has
/// come as far is not tried again.
#[derive(Default)]
pub(super) struct Shortfalls(Mutex<HashSet<[Arc<Access>; 2]>>);

impl Files {
    /// Reading ACLs costs a request for each file in HDFS, which a command may save itself.
    pub fn skip_acls(&self) {
        self.skips_acls.store(true, Relaxed);
    }

    /// Makes files of a store's entries, with their ACLs.
    pub(super) fn with_acls(&self, store: &Store, mut entries: Vec<Entry>) -> Result<Vec<File>> {
        if !self.skips_acls.load(Relaxed) {
            store.add_acls(&mut entries)?;
        }
        Ok(files_of(entries))
    }

    /// A file or a folder, with its ACL.
    pub(super) fn stat_in(&self, store: &Store, name: &str) -> Result<Option<File>> {
        Ok(self
            .with_acls(store, Vec::from_iter(store.stat(name)?))?
            .pop())
    }

    /// Makes a folder if it is missing, and gives it an access. In S3 this does nothing.
    pub fn give_folder_access(
        &self,
        store: &Store,
        name: &str,
        wanted: &Arc<Access>,
    ) -> Result<()> {
        if !store.keeps_times() {
            return Ok(());
        }
        let found = self.stat_in(store, name)?.and_then(|it| it.access);
        if found.is_none() {
            store.make_folder(name)?;
        }
        self.give_access(store, name, found.as_ref(), wanted)
    }

    /// Changes the access of a file or a folder, which is `found` now.
    pub(super) fn give_access(
        &self,
        store: &Store,
        name: &str,
        found: Option<&Arc<Access>>,
        wanted: &Arc<Access>,
    ) -> Result<()> {
        if let Some(found) = found
            && (found == wanted
                || self
                    .shortfalls
                    .0
                    .lock()
                    .contains(&[wanted.clone(), found.clone()]))
        {
            return Ok(());
        }
        store.set_access(name, wanted)?;
        let given = self.stat_in(store, name)?.and_then(|it| it.access);
        self.note_access(wanted, given);
        Ok(())
    }

    /// Warns if the target has not taken all of an access.
    pub(super) fn note_access(&self, wanted: &Arc<Access>, given: Option<Arc<Access>>) {
        let Some(given) = given.filter(|given| given != wanted) else {
            return;
        };
        let lost = if given.owner != wanted.owner {
            format!("the owner {}", wanted.owner)
        } else if given.group != wanted.group {
            format!("the group {}", wanted.group)
        } else if given.acl != wanted.acl {
            "their ACLs".to_owned()
        } else {
            format!("the mode {:o}", wanted.mode)
        };
        self.warn_once(format!(
            "the target's files cannot be given {lost}, for want of the right or of that name; \
             if Hive cannot read them there, see to that, or run with --no-permissions"
        ));
        let mut shortfalls = self.shortfalls.0.lock();
        if shortfalls.len() < MAX_SHORTFALLS {
            shortfalls.insert([wanted.clone(), given]);
        }
    }
}
