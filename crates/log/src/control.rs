//! The control file: the log's origin, where it starts, and how much of it is durable.
//!
//! Its numbers lie in the first sector and are overwritten in place, which cannot tear and needs no
//! free space: a log on a full disk can still be pruned. The origin follows them, and changes only
//! when the whole file is replaced.

use std::io;

use bytes::{Buf, BufMut};
use txferry_core::{Error, EventId, Position};

use crate::disk::Disk;
use crate::error::damage;
use crate::segment::Segment;

pub(crate) const NAME: &str = "control";
const DRAFT: &str = "control.new";
const MAGIC: &[u8; 8] = b"TXFYLOG\n";
const VERSION: u32 = 1;
const HEAD_BYTES: usize = 56;
const MAX_BYTES: u64 = 16 << 20;

/// What the control file holds.
#[derive(Clone, Debug)]
pub(crate) struct Control {
    pub origin: String,
    /// Segments with lower numbers have been pruned, even if their files are still there.
    pub first_segment: u64,
    pub first_id: EventId,
    /// The log's position before its first event.
    pub first_position: Position,
    /// Every transaction that ends after this position is whole in the log.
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
            let refusal = Error::newer_format("it", version, VERSION);
            return Err(io::Error::other(refusal));
        }
        let control = Self {
            origin: String::from_utf8_lossy(origin).into_owned(),
            first_segment: numbers.get_u64_le(),
            first_id: EventId(numbers.get_u64_le()),
            first_position: Position(numbers.get_u64_le()),
            floor: Position(numbers.get_u64_le()),
            synced_id: EventId(numbers.get_u64_le()),
        };
        // Encoding the numbers again checks the version and the checksum.
        if control.head() != head {
            return Err(bad());
        }
        Ok(control)
    }

    /// What the control file should hold once the segments up to and including `last_pruned` go.
    pub fn without(&self, last_pruned: &Segment, floor: Position) -> Self {
        Self {
            origin: self.origin.clone(),
            first_segment: last_pruned.number + 1,
            first_id: last_pruned.end,
            first_position: last_pruned.position,
            floor: self.floor.max(floor),
            synced_id: self.synced_id.max(last_pruned.end),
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

    /// The bytes before the origin. They end with a checksum, which covers the origin too.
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
        let checksum = crc32c::crc32c_append(crc32c::crc32c(&head), self.origin.as_bytes());
        head.put_u32_le(checksum);
        head
    }
}
