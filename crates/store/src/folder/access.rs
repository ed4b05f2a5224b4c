//! The mode, the owner and the ACL of a file on this machine.
//!
//! Linux keeps an ACL in an extended attribute: a version of four bytes, and then for each entry a
//! tag, its bits and an id, all little-endian.

use std::fs::{self, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::Path;

use rustix::fs::{XattrFlags, getxattr, removexattr, setxattr};
use uzers::{Groups, Users, UsersCache};

use crate::access::{Access, AclEntry, AclTag, if_allowed};

/// The attributes of the two ACLs, each with whether it is the default one.
const ATTRIBUTES: [(&str, bool); 2] = [
    ("system.posix_acl_access", false),
    ("system.posix_acl_default", true),
];
const VERSION: [u8; 4] = 2u32.to_le_bytes();
/// Each tag's number, and whether an entry with it names someone.
const TAGS: [(u16, AclTag, bool); 6] = [
    (0x01, AclTag::User, false),
    (0x02, AclTag::User, true),
    (0x04, AclTag::Group, false),
    (0x08, AclTag::Group, true),
    (0x10, AclTag::Mask, false),
    (0x20, AclTag::Other, false),
];
const NO_ID: u32 = u32::MAX;
const SET_GROUP_ID: u32 = 0o2000;

thread_local! {
    static NAMES: UsersCache = UsersCache::new();
}

/// All but the ACL.
pub(super) fn read(metadata: &Metadata) -> Access {
    Access {
        mode: metadata.mode() as u16 & Access::MODE_BITS,
        owner: name_of(AclTag::User, metadata.uid()),
        group: name_of(AclTag::Group, metadata.gid()),
        acl: Vec::new(),
    }
}

pub(super) fn read_acl(path: &Path) -> Vec<AclEntry> {
    let mut acl = Vec::new();
    for (attribute, is_default) in ATTRIBUTES {
        acl.extend(decode(&attribute_of(path, attribute), is_default));
    }
    acl
}

pub(super) fn write(path: &Path, access: &Access) -> io::Result<()> {
    let metadata = fs::metadata(path)?;
    let inherited = metadata.mode() & SET_GROUP_ID;
    let mode = Permissions::from_mode(inherited | u32::from(access.mode_without_acl()));
    if_allowed(chown(path, None, id_of(AclTag::Group, &access.group)))?;
    if_allowed(fs::set_permissions(path, mode))?;
    let whole = access.whole_acl();
    for (attribute, is_default) in ATTRIBUTES {
        let is_needed = access.acl.iter().any(|it| it.is_default == is_default);
        let entries = whole.iter().filter(|it| it.is_default == is_default);
        let outcome = match encode(entries).filter(|_| is_needed) {
            Some(value) => setxattr(path, attribute, &value, XattrFlags::empty()),
            None if attribute_of(path, attribute).is_empty() => Ok(()),
            None => removexattr(path, attribute),
        };
        if_allowed(outcome.map_err(io::Error::from))?;
    }
    if_allowed(chown(path, id_of(AclTag::User, &access.owner), None))
}

/// The value is empty if there is no such attribute, or the file system has none.
fn attribute_of(path: &Path, name: &str) -> Vec<u8> {
    /// Room for a thousand entries.
    const MAX_BYTES: usize = 8 << 10;
    let mut value = [0; MAX_BYTES];
    let length = getxattr(path, name, &mut value).unwrap_or(0);
    value[..length].to_vec()
}

fn decode(value: &[u8], is_default: bool) -> impl Iterator<Item = AclEntry> {
    let (entries, _) = value.strip_prefix(&VERSION).unwrap_or_default().as_chunks();
    entries
        .iter()
        .filter_map(move |&[a, b, bits, _, id @ ..]: &[u8; 8]| {
            let number = u16::from_le_bytes([a, b]);
            let (_, tag, is_named) = TAGS.into_iter().find(|it| it.0 == number)?;
            Some(AclEntry {
                is_default,
                tag,
                name: is_named.then(|| name_of(tag, u32::from_le_bytes(id))),
                bits: bits.into(),
            })
        })
}

/// Returns `None` if this machine does not know one of the names.
fn encode<'a>(entries: impl Iterator<Item = &'a AclEntry>) -> Option<Vec<u8>> {
    let mut numbered = Vec::new();
    for entry in entries {
        let kind = (entry.tag, entry.name.is_some());
        let (number, ..) = TAGS.into_iter().find(|it| (it.1, it.2) == kind)?;
        let id = match &entry.name {
            Some(name) => id_of(entry.tag, name)?,
            None => NO_ID,
        };
        numbered.push((number, id, entry.bits));
    }
    numbered.sort_unstable();
    let mut value = VERSION.to_vec();
    for (number, id, bits) in numbered {
        value.extend(number.to_le_bytes());
        value.extend(bits.to_le_bytes());
        value.extend(id.to_le_bytes());
    }
    Some(value)
}

/// The name of a user or a group, or its number if it has none.
fn name_of(tag: AclTag, id: u32) -> String {
    let name = NAMES.with(|names| match tag {
        AclTag::Group => Some(names.get_group_by_gid(id)?.name().display().to_string()),
        _ => Some(names.get_user_by_uid(id)?.name().display().to_string()),
    });
    name.unwrap_or_else(|| id.to_string())
}

fn id_of(tag: AclTag, name: &str) -> Option<u32> {
    let id = NAMES.with(|names| match tag {
        AclTag::Group => Some(names.get_group_by_name(name)?.gid()),
        _ => Some(names.get_user_by_name(name)?.uid()),
    });
    id.or(name.parse().ok())
}
