//! Reads a log's folder back after a stop of any kind.
//!
//! The log is the longest run of sound frames from its first event. What follows that run is a torn
//! tail, and is cut off, unless the control file says that it was synced: then it is lost data, and
//! nothing is touched. Of a synced frame only the header is checked here, so that a large log opens
//! quickly; the rest is checked when it is read.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::sync::Arc;

use txferry_core::EventId;

use crate::control::{self, Control};
use crate::disk::{Disk, DiskFile};
use crate::error::damage;
use crate::segment::{self, HEADER_BYTES, Header, Segment};

const WINDOW_BYTES: u64 = 64 << 10;

/// The control file and at least one segment, or nothing if the log is new.
pub(crate) fn recover(disk: &dyn Disk) -> io::Result<Option<(Control, VecDeque<Segment>)>> {
    let names = disk.list()?;
    let mut unclaimed: BTreeSet<u64> = names
        .iter()
        .filter_map(|name| segment::number(name))
        .collect();
    if !names.iter().any(|name| name == control::NAME) {
        if unclaimed.is_empty() {
            return Ok(None);
        }
        return Err(damage("its control file is missing"));
    }
    // A reset may have been killed between its rename and its sync.
    disk.sync()?;
    let control = Control::read(disk)?;
    let run = SoundRun::find(disk, &control, &mut unclaimed)?;
    if run.last.end < control.synced_id {
        return Err(damage(format!(
            "event {} is missing or corrupt, in or after {}",
            run.last.end,
            segment::name(run.last.number)
        )));
    }
    if let Some(file) = run.torn_file {
        file.truncate(run.last.size)?;
        file.sync()?;
    }
    remove_segments(disk, &unclaimed)?;
    let mut segments = run.earlier;
    segments.push_back(run.last);
    Ok(Some((control, segments)))
}

/// The longest run of sound frames from the log's first event.
struct SoundRun {
    earlier: VecDeque<Segment>,
    last: Segment,
    /// The last segment's file, if something other than a sound frame follows the run in it.
    torn_file: Option<Arc<dyn DiskFile>>,
}

impl SoundRun {
    /// Reads the segments in order, and takes the number of each out of `unclaimed`.
    fn find(disk: &dyn Disk, control: &Control, unclaimed: &mut BTreeSet<u64>) -> io::Result<Self> {
        let first = Segment::empty(
            control.first_segment,
            control.first_id,
            control.first_position,
        );
        let mut run = Self {
            earlier: VecDeque::new(),
            last: first,
            torn_file: None,
        };
        while unclaimed.remove(&run.last.number) {
            let file = disk.open(&segment::name(run.last.number))?;
            let mut window = Window::new(&*file)?;
            scan(&mut window, &mut run.last, control.synced_id)?;
            if run.last.size < window.file_size {
                run.torn_file = Some(file);
                break;
            }
            let next = run.last.next();
            if run.last.size == 0 || !unclaimed.contains(&next.number) {
                break;
            }
            run.earlier.push_back(run.last);
            run.last = next;
        }
        Ok(run)
    }
}

/// Adds the sound frames at the front of a file to its segment.
fn scan(window: &mut Window<'_>, segment: &mut Segment, synced_id: EventId) -> io::Result<()> {
    loop {
        let body = segment.size + HEADER_BYTES as u64;
        if body > window.file_size {
            return Ok(());
        }
        let bytes = window.at(segment.size, HEADER_BYTES as u64)?;
        let Some(header) = Header::decode(bytes, segment.end) else {
            return Ok(());
        };
        if header.length > window.file_size - body {
            return Ok(());
        }
        let is_synced = header.first < synced_id;
        if !is_synced && window.checksum(body, body + header.length)? != header.checksum {
            return Ok(());
        }
        segment.add(&header);
    }
}

/// Deletes the files of segments that are no part of the log.
fn remove_segments(disk: &dyn Disk, numbers: &BTreeSet<u64>) -> io::Result<()> {
    if numbers.is_empty() {
        return Ok(());
    }
    // The control file that leaves them out must be durable before they go.
    disk.open(control::NAME)?.sync()?;
    for number in numbers {
        disk.remove(&segment::name(*number))?;
    }
    // They must not come back after a crash.
    disk.sync()
}

/// Reads forward through a file in few calls.
struct Window<'a> {
    file: &'a dyn DiskFile,
    file_size: u64,
    start: u64,
    bytes: Vec<u8>,
}

impl<'a> Window<'a> {
    fn new(file: &'a dyn DiskFile) -> io::Result<Self> {
        Ok(Self {
            file,
            file_size: file.size()?,
            start: 0,
            bytes: Vec::new(),
        })
    }

    /// At most [`WINDOW_BYTES`] of the file. `offset` must not be lower than in the call before.
    fn at(&mut self, offset: u64, length: u64) -> io::Result<&[u8]> {
        if offset + length > self.start + self.bytes.len() as u64 {
            self.start = offset;
            self.bytes
                .resize(WINDOW_BYTES.min(self.file_size - offset) as usize, 0);
            self.file.read(offset, &mut self.bytes)?;
        }
        Ok(&self.bytes[(offset - self.start) as usize..][..length as usize])
    }

    fn checksum(&mut self, start: u64, end: u64) -> io::Result<u32> {
        let mut checksum = 0;
        for offset in (start..end).step_by(WINDOW_BYTES as usize) {
            let bytes = self.at(offset, WINDOW_BYTES.min(end - offset))?;
            checksum = crc32c::crc32c_append(checksum, bytes);
        }
        Ok(checksum)
    }
}
