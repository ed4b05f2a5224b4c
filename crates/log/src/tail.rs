//! The end of the log, where frames are written.

use std::io;
use std::sync::Arc;

use crate::disk::{Disk, DiskFile};
use crate::segment;

/// The writer of the last segment's file.
#[derive(Default)]
pub(crate) struct Tail {
    /// The file, once it is open.
    file: Option<Arc<dyn DiskFile>>,
    /// A failed write may have left bytes past the last frame, which the next write must cut off.
    has_stray_bytes: bool,
}

impl Tail {
    /// Writes `front` and then `back` at `offset`. After an error, what was written is cut off.
    pub fn write(
        &mut self,
        disk: &dyn Disk,
        segment: u64,
        offset: u64,
        front: &[u8],
        back: &[u8],
    ) -> io::Result<()> {
        let file = match &self.file {
            Some(file) => file,
            None => self.file.insert(disk.create(&segment::name(segment))?),
        };
        if self.has_stray_bytes {
            file.truncate(offset)?;
            self.has_stray_bytes = false;
        }
        let mut written = file.write(offset, front);
        if written.is_ok() && !back.is_empty() {
            written = file.write(offset + front.len() as u64, back);
        }
        if written.is_err() {
            self.has_stray_bytes = file.truncate(offset).is_err();
        }
        written
    }

    /// Lets go of the file, so that the next write opens that of a new segment.
    pub fn close(&mut self) {
        self.file = None;
    }
}
