//! Reads a log's folder back after a stop of any kind.
//!
//! The log is the longest run of sound frames from its first event. What follows that run is a torn
//! tail, and is cut off, unless the control file says that it was synced: then it is lost data, and
//! nothing is touched. Of a synced frame only the header is checked here, so that a large log opens
//! quickly; the rest is checked when it is read.

use std::collections::{BTreeSet, VecDeque};
use std::io;

use txferry_core::EventId;

use super::control::{self, Control};
use super::damage;
use super::segment::{self, HEADER_BYTES, Header, Segment};
use crate::disk::{Disk, DiskFile};

const WINDOW_BYTES: u64 = 64 << 10;

/// The control file and at least one segment, or nothing if the log is new.
pub(super) fn recover(disk: &dyn Disk) -> io::Result<Option<(Control, VecDeque<Segment>)>> {
    let names = disk.list()?;
    let mut litter: BTreeSet<u64> = names
        .iter()
        .filter_map(|name| segment::number(name))
        .collect();
    if !names.iter().any(|name| name == control::NAME) {
        return if litter.is_empty() {
            Ok(None)
        } else {
            Err(damage("its control file is missing"))
        };
    }
    // A reset may have been killed between its rename and its sync.
    disk.sync()?;
    let control = Control::read(disk)?;
    let mut segments = VecDeque::new();
    let mut last = Segment::empty(
        control.first_segment,
        control.first_id,
        control.first_position,
    );
    let mut torn = None;
    while litter.remove(&last.number) {
        let file = disk.open(&segment::name(last.number))?;
        if !scan(&*file, &mut last, control.synced_id)? {
            torn = Some(file);
            break;
        }
        if last.size == 0 || !litter.contains(&(last.number + 1)) {
            break;
        }
        let next = last.next();
        segments.push_back(std::mem::replace(&mut last, next));
    }
    if last.end < control.synced_id {
        return Err(damage(format!(
            "event {} is missing or corrupt, in or after {}",
            last.end,
            segment::name(last.number)
        )));
    }
    if let Some(file) = torn {
        file.truncate(last.size)?;
        file.sync()?;
    }
    if !litter.is_empty() {
        // The control file that disowns them must be durable before they go, and they must not come
        // back.
        disk.open(control::NAME)?.sync()?;
        litter
            .into_iter()
            .try_for_each(|number| disk.remove(&segment::name(number)))?;
        disk.sync()?;
    }
    segments.push_back(last);
    Ok(Some((control, segments)))
}

/// Adds the file's sound frames to the segment, and says whether that was all of the file.
fn scan(file: &dyn DiskFile, segment: &mut Segment, synced_id: EventId) -> io::Result<bool> {
    let mut window = Window {
        file,
        size: file.size()?,
        start: 0,
        bytes: Vec::new(),
    };
    while segment.size + HEADER_BYTES as u64 <= window.size {
        let Some(header) =
            Header::decode(window.at(segment.size, HEADER_BYTES as u64)?, segment.end)
        else {
            break;
        };
        let body = segment.size + HEADER_BYTES as u64;
        if header.length > window.size - body
            || (header.first >= synced_id
                && window.checksum(body, body + header.length)? != header.checksum)
        {
            break;
        }
        segment.add(&header);
    }
    Ok(segment.size == window.size)
}

/// Reads forward through a file in few calls.
struct Window<'a> {
    file: &'a dyn DiskFile,
    size: u64,
    start: u64,
    bytes: Vec<u8>,
}

impl Window<'_> {
    fn at(&mut self, offset: u64, length: u64) -> io::Result<&[u8]> {
        if offset + length > self.start + self.bytes.len() as u64 {
            self.start = offset;
            self.bytes
                .resize(WINDOW_BYTES.min(self.size - offset) as usize, 0);
            self.file.read(offset, &mut self.bytes)?;
        }
        Ok(&self.bytes[(offset - self.start) as usize..][..length as usize])
    }

    fn checksum(&mut self, start: u64, end: u64) -> io::Result<u32> {
        (start..end)
            .step_by(WINDOW_BYTES as usize)
            .try_fold(0, |checksum, offset| {
                Ok(crc32c::crc32c_append(
                    checksum,
                    self.at(offset, WINDOW_BYTES.min(end - offset))?,
                ))
            })
    }
}
