//! The control file: what the log is of, where it starts, and how much of it is durable.
//!
//! Its numbers lie in the first sector and are overwritten in place, which cannot tear and needs no
//! free space: a log on a full disk can still be pruned. The origin follows them, and changes only
//! when the whole file is replaced.

use std::io;

use bytes::{Buf, BufMut};
use txferry_core::{Error, EventId, Position};

use super::damage;
use crate::disk::Disk;

pub(super) const NAME: &str = "control";
const DRAFT: &str = "control.new";
const MAGIC: &[u8; 8] = b"TXFYLOG\n";
const VERSION: u32 = 1;
const HEAD_BYTES: usize = 56;
const MAX_BYTES: u64 = 16 << 20;

#[derive(Clone, Debug)]
pub(super) struct Control {
    pub origin: String,
    /// Segments with lower numbers are litter.
    pub first_segment: u64,
    pub first_id: EventId,
    /// The log's position before its first event.
    pub first_position: Position,
    pub floor: Position,
    /// Every event before this one is durable.
    pub synced_id: EventId,
}

impl Control {
    pub fn read(disk: &dyn Disk) -> io::Result<Self> {
        let file = disk.open(NAME)?;
        let mut content = vec![0; file.size()?.min(MAX_BYTES) as usize];
        file.read(0, &mut content)?;
        let bad = || damage("its control file fails its checksum");
        let (head, origin) = content.split_at_checked(HEAD_BYTES).ok_or_else(bad)?;
        let mut numbers = head.strip_prefix(MAGIC).ok_or_else(bad)?;
        let version = numbers.get_u32_le();
        if version > VERSION {
            return Err(io::Error::other(Error::newer_format(
                "it", version, VERSION,
            )));
        }
        let control = Self {
            origin: String::from_utf8_lossy(origin).into_owned(),
            first_segment: numbers.get_u64_le(),
            first_id: EventId(numbers.get_u64_le()),
            first_position: Position(numbers.get_u64_le()),
            floor: Position(numbers.get_u64_le()),
            synced_id: EventId(numbers.get_u64_le()),
        };
        if control.head() == head {
            Ok(control)
        } else {
            Err(bad())
        }
    }

    /// Durably puts this in place of any control file.
    pub fn replace(&self, disk: &dyn Disk) -> io::Result<()> {
        let file = disk.create(DRAFT)?;
        file.truncate(0)?;
        file.write(0, &[&self.head(), self.origin.as_bytes()].concat())?;
        file.sync()?;
        disk.rename(DRAFT, NAME)?;
        disk.sync()
    }

    /// Durably stores new numbers for the same origin.
    pub fn update(&self, disk: &dyn Disk) -> io::Result<()> {
        let file = disk.open(NAME)?;
        file.write(0, &self.head())?;
        file.sync()
    }

    fn head(&self) -> Vec<u8> {
        let mut head = MAGIC.to_vec();
        head.put_u32_le(VERSION);
        for number in [
            self.first_segment,
            self.first_id.0,
            self.first_position.0,
            self.floor.0,
            self.synced_id.0,
        ] {
            head.put_u64_le(number);
        }
        head.put_u32_le(crc32c::crc32c_append(
            crc32c::crc32c(&head),
            self.origin.as_bytes(),
        ));
        head
    }
}
