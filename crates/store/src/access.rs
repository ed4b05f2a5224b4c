//! Who may use a file or a folder, in the terms that POSIX and HDFS share.

use std::io::{self, ErrorKind};

use serde::{Deserialize, Serialize};

/// The mode of a file while it is being written, if it is to get an [`Access`].
pub(crate) const PRIVATE: u16 = 0o600;
const GROUP_BITS: u16 = 0o070;

/// A mode, an owner, a group and an ACL. Dumps store it as JSON, so its serde names may not change.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Access {
    /// The nine permission bits and the sticky bit. With an ACL, the group's bits are its mask.
    pub mode: u16,
    pub owner: String,
    pub group: String,
    /// The entries that the mode does not show, sorted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub acl: Vec<AclEntry>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct AclEntry {
    /// It is a folder's entry for what is made in it.
    pub is_default: bool,
    pub tag: AclTag,
    /// `None` for the owner, the owning group, the mask and the others.
    pub name: Option<String>,
    /// Read, write and execute, as 4, 2 and 1.
    pub bits: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AclTag {
    User,
    Group,
    Mask,
    Other,
}

impl AclEntry {
    fn unnamed(tag: AclTag, bits: u16) -> Self {
        Self {
            is_default: false,
            tag,
            name: None,
            bits: bits & 0o7,
        }
    }

    /// Whether a mode holds this entry, which is then not in [`Access::acl`].
    pub(crate) fn is_in_mode(&self) -> bool {
        !self.is_default && self.name.is_none() && self.tag != AclTag::Group
    }
}

impl Access {
    /// The bits of a mode that are carried. Set-user-id and set-group-id are not among them.
    pub(crate) const MODE_BITS: u16 = 0o1777;

    fn owning_group(&self) -> Option<&AclEntry> {
        let mut entries = self.acl.iter();
        entries.find(|it| !it.is_default && it.tag == AclTag::Group && it.name.is_none())
    }

    /// The mode that gives nobody more than the ACL does, for where that cannot be set.
    pub(crate) fn mode_without_acl(&self) -> u16 {
        let group = self.owning_group().map_or(GROUP_BITS, |it| it.bits << 3);
        self.mode & Self::MODE_BITS & (!GROUP_BITS | group)
    }

    /// The ACL with the entries that the mode holds, sorted.
    pub(crate) fn whole_acl(&self) -> Vec<AclEntry> {
        let middle = match self.owning_group() {
            Some(_) => AclTag::Mask,
            None => AclTag::Group,
        };
        let mut entries = self.acl.clone();
        for (tag, shift) in [(AclTag::User, 6), (middle, 3), (AclTag::Other, 0)] {
            entries.push(AclEntry::unnamed(tag, self.mode >> shift));
        }
        entries.sort();
        entries
    }
}

/// Passes over the error of a change that this user, or this file system, may not make.
pub(crate) fn if_allowed(outcome: io::Result<()>) -> io::Result<()> {
    let is_refusal = |kind| matches!(kind, ErrorKind::PermissionDenied | ErrorKind::Unsupported);
    match outcome {
        Err(error) if is_refusal(error.kind()) => Ok(()),
        outcome => outcome,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_group_does_not_inherit_the_mask_of_an_acl_that_is_lost() {
        let access = Access {
            mode: 0o660,
            acl: vec![AclEntry::unnamed(AclTag::Group, 0o4)],
            ..Access::default()
        };
        assert_eq!(access.mode_without_acl(), 0o640);
    }
}
