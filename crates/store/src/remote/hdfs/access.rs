//! The mode, the owner and the ACL of a file in HDFS.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::join_all;
use hdfs_native::acl::{self, AclEntryScope, AclEntryType, FsAction};
use hdfs_native::client::FileStatus;

use super::{Hdfs, call, convert};
use crate::access::{Access, AclEntry, AclTag, if_allowed};
use crate::error::if_present;
use crate::remote::{PATIENCE, wait};

/// A listing does not show which files have an ACL, so each is asked for, so many at once.
const REQUESTS_AT_ONCE: usize = 64;

/// The actions, by their bits.
const ACTIONS: [FsAction; 8] = [
    FsAction::None,
    FsAction::Execute,
    FsAction::Write,
    FsAction::WriteExecute,
    FsAction::Read,
    FsAction::ReadExecute,
    FsAction::ReadWrite,
    FsAction::PermAll,
];

/// All but the ACL.
pub(super) fn access_of(status: &FileStatus) -> Access {
    Access {
        mode: status.permission & Access::MODE_BITS,
        owner: status.owner.clone(),
        group: status.group.clone(),
        acl: Vec::new(),
    }
}

impl Hdfs {
    pub(super) fn read_acls(&self, paths: &[String]) -> io::Result<Vec<Vec<AclEntry>>> {
        let mut acls = Vec::new();
        for paths in paths.chunks(REQUESTS_AT_ONCE) {
            if self.lacks_acls.load(Relaxed) {
                break;
            }
            let ask = async |path| self.client.get_acl_status(&format!("/{path}")).await;
            for answer in wait(PATIENCE, join_all(paths.iter().map(ask)))? {
                let status = self.if_acls_are_on(answer.map_err(convert))?;
                acls.push(Vec::from_iter(
                    status.into_iter().flat_map(|it| it.entries).map(from_hdfs),
                ));
            }
        }
        acls.resize(paths.len(), Vec::new());
        Ok(acls)
    }

    /// `None` for a file that has gone, and if the NameNode has ACLs turned off. That is remembered.
    fn if_acls_are_on<T>(&self, outcome: io::Result<T>) -> io::Result<Option<T>> {
        if outcome
            .as_ref()
            .is_err_and(|error| error.kind() == io::ErrorKind::Unsupported)
        {
            self.lacks_acls.store(true, Relaxed);
            return Ok(None);
        }
        if_present(outcome)
    }

    /// `path` is absolute.
    pub(super) fn write_access(&self, path: &str, access: &Access) -> io::Result<()> {
        let client = &self.client;
        let found = call(client.get_file_info(path))?;
        if found.group != access.group {
            if_allowed(call(client.set_owner(path, None, Some(&access.group))))?;
        }
        if !self.lacks_acls.load(Relaxed) {
            if_allowed(self.if_acls_are_on(call(client.remove_acl(path))).map(drop))?;
        }
        let mode = access.mode_without_acl().into();
        if_allowed(call(client.set_permission(path, mode)))?;
        if !access.acl.is_empty() {
            let entries = access.whole_acl().into_iter().map(to_hdfs).collect();
            if_allowed(call(client.set_acl(path, entries)))?;
        }
        if found.owner != access.owner {
            if_allowed(call(client.set_owner(path, Some(&access.owner), None)))?;
        }
        Ok(())
    }
}

fn from_hdfs(entry: acl::AclEntry) -> AclEntry {
    AclEntry {
        is_default: entry.scope == AclEntryScope::Default,
        tag: match entry.r#type {
            AclEntryType::User => AclTag::User,
            AclEntryType::Group => AclTag::Group,
            AclEntryType::Mask => AclTag::Mask,
            AclEntryType::Other => AclTag::Other,
        },
        name: entry.name.filter(|name| !name.is_empty()),
        bits: entry.permissions as u16,
    }
}

fn to_hdfs(entry: AclEntry) -> acl::AclEntry {
    let tag = match entry.tag {
        AclTag::User => AclEntryType::User,
        AclTag::Group => AclEntryType::Group,
        AclTag::Mask => AclEntryType::Mask,
        AclTag::Other => AclEntryType::Other,
    };
    let scope = if entry.is_default {
        AclEntryScope::Default
    } else {
        AclEntryScope::Access
    };
    let action = ACTIONS[usize::from(entry.bits & 0o7)].clone();
    acl::AclEntry::new(tag, scope, action, entry.name)
}
