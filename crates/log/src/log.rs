//! The local event log: append-only segments between a source and its loader.
//!
//! Invariants: `first_id <= synced_id <= next_id`; ids have no gaps; and there is always a last
//! segment, which takes the next append and may have no file yet. A crash keeps every synced frame
//! and some prefix of the others.
//!
//! Locks are taken in the order `control_file`, `tail`, `state`. No I/O happens under `state`, and
//! a sync does not hold `tail`, so reads, appends and syncs do not wait for one another.

use std::collections::VecDeque;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::{Condvar, Mutex, MutexGuard};
use txferry_core::event::{Block, Frame};
use txferry_core::{Error, EventId, Position, Result};

use crate::control::Control;
use crate::disk::{Disk, Folder};
use crate::error::failure;
use crate::recover::recover;
use crate::segment::{self, HEADER_BYTES, Header, Segment};
use crate::state::LogState;
use crate::tail::Tail;

/// A larger frame is neither copied nor cached.
const MAX_COPIED_BYTES: usize = 4 << 20;

/// How much disk, memory and time a log may take.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Past this the log says that it is full. It still takes appends.
    pub max_bytes: u64,
    /// A segment ends with the frame that reaches this size. Space comes back a segment at a time.
    pub segment_bytes: u64,
    /// How much of the newest frames is kept in memory.
    pub cache_bytes: usize,
    /// How long to wait for another process to let go of the folder.
    pub lock_wait: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_bytes: 32 << 30,
            segment_bytes: 32 << 20,
            cache_bytes: 8 << 20,
            lock_wait: Duration::from_secs(10),
        }
    }
}

impl Limits {
    /// Whether a segment is large enough to end. The last segment cannot be pruned, so it must end
    /// before it could make the log full by itself.
    fn ends_segment(&self, segment: &Segment) -> bool {
        segment.size >= self.segment_bytes.min(self.max_bytes).max(1)
    }
}

/// A handle on an open log. Its clones share that log, and may be used from several threads.
#[derive(Clone)]
pub struct Log(Arc<Shared>);

struct Shared {
    disk: Box<dyn Disk>,
    /// The folder, for errors.
    label: String,
    limits: Limits,
    /// Held while the control file changes.
    control_file: Mutex<Durability>,
    tail: Mutex<Tail>,
    state: Mutex<LogState>,
    appended: Condvar,
}

/// Whether the log can still make anything durable.
enum Durability {
    Sound,
    /// A sync or a reset has failed. The system may have dropped the pages that it could not write,
    /// so no later sync can vouch for them. Only a new reset mends this.
    Lost(Error),
}

impl Durability {
    fn check(&self) -> Result<()> {
        match self {
            Durability::Sound => Ok(()),
            Durability::Lost(error) => Err(error.clone()),
        }
    }
}

impl Log {
    /// Opens the log in a folder of its own, which no other process can open until every clone has
    /// been dropped.
    pub fn open(folder: impl AsRef<Path>, limits: Limits) -> Result<Self> {
        let folder = folder.as_ref();
        let disk = Folder::lock(folder, limits.lock_wait)?;
        Self::open_on(Box::new(disk), folder.display().to_string(), limits)
    }

    /// Opens the log on any disk, such as a simulated one. `label` names it in errors.
    pub fn open_on(disk: Box<dyn Disk>, label: String, limits: Limits) -> Result<Self> {
        let recovered = recover(&*disk).map_err(|error| failure(&label, "open", error))?;
        let mut state = match recovered {
            Some((control, segments)) => LogState::new(Some(control), segments),
            None => LogState::without_origin(),
        };
        if limits.ends_segment(state.last()) {
            state.start_next_segment();
        }
        Ok(Self(Arc::new(Shared {
            disk,
            label,
            limits,
            control_file: Mutex::new(Durability::Sound),
            tail: Mutex::default(),
            state: Mutex::new(state),
            appended: Condvar::new(),
        })))
    }

    /// Which source the events come from. A new log has no origin, and takes no events until it is
    /// reset.
    pub fn origin(&self) -> Option<String> {
        let state = self.state();
        Some(state.control.as_ref()?.origin.clone())
    }

    /// Every transaction that ends after this position is whole in the log.
    pub fn floor(&self) -> Position {
        match &self.state().control {
            Some(control) => control.floor,
            None => Position(0),
        }
    }

    /// The highest position of any block since the reset, or the floor that the reset gave.
    pub fn position(&self) -> Position {
        self.state().last().position
    }

    /// The id of the oldest event that has not been pruned.
    pub fn first_id(&self) -> EventId {
        self.state().first_id()
    }

    /// The id that the next event will get.
    pub fn next_id(&self) -> EventId {
        self.state().last().end
    }

    /// The size of the log on disk.
    pub fn bytes(&self) -> u64 {
        self.state().bytes
    }

    /// The size past which the log is full.
    pub fn max_bytes(&self) -> u64 {
        self.0.limits.max_bytes
    }

    pub fn is_full(&self) -> bool {
        self.bytes() > self.0.limits.max_bytes
    }

    /// Durably empties the log.
    pub fn reset(&self, origin: &str, next_id: EventId, floor: Position) -> Result<()> {
        let mut durability = self.0.control_file.lock();
        let mut tail = self.0.tail.lock();
        let first = Segment::empty(self.state().last().number + 1, next_id, floor);
        let control = Control {
            origin: origin.to_owned(),
            first_segment: first.number,
            first_id: next_id,
            first_position: floor,
            floor,
            synced_id: next_id,
        };
        if let Err(error) = control.replace(self.disk()) {
            // Either control file may now be in force, so nothing more can be made durable under
            // the old one.
            let error = self.failure("reset", error);
            *durability = Durability::Lost(error.clone());
            return Err(error);
        }
        *durability = Durability::Sound;
        *tail = Tail::default();
        let emptied = LogState::new(Some(control), VecDeque::from([first]));
        let old = std::mem::replace(&mut *self.state(), emptied);
        self.0.appended.notify_all();
        self.remove_files(&old.segments)
    }

    /// Appends a block, and returns the id of its first event. After an error the log is as it was.
    pub fn append(&self, block: &Block) -> Result<EventId> {
        let mut tail = self.0.tail.lock();
        let end = self.end()?;
        let header = Header::new(end.id, block.position(), block.count(), block.bytes());
        self.write(&mut tail, &end, &header, block.bytes())?;
        Ok(end.id)
    }

    /// Appends a frame of a dump, whose first id must be this log's next.
    pub fn append_frame(&self, frame: &Frame) -> Result<()> {
        let position = frame.position()?;
        let mut tail = self.0.tail.lock();
        let end = self.end()?;
        if frame.first != end.id {
            return Err(Error::failed(format!(
                "event {} was appended to a log whose next event is {}",
                frame.first, end.id
            )));
        }
        let header = Header::new(end.id, position, frame.count, &frame.bytes);
        self.write(&mut tail, &end, &header, &frame.bytes)
    }

    /// Where the next frame goes. That stays true while the caller holds `tail`.
    fn end(&self) -> Result<End> {
        let state = self.state();
        if state.control.is_none() {
            return Err(Error::failed(
                "an event was appended to a log that has no origin",
            ));
        }
        let last = state.last();
        Ok(End {
            segment: last.number,
            offset: last.size,
            id: last.end,
        })
    }

    /// Writes one frame, and then shows it to readers.
    fn write(&self, tail: &mut Tail, end: &End, header: &Header, body: &[u8]) -> Result<()> {
        if header.count == 0 {
            return Ok(());
        }
        // A small body is copied behind its header. One call then writes both, and the cache keeps
        // the copy.
        let is_small = body.len() <= MAX_COPIED_BYTES;
        let (copied, uncopied) = body.split_at(if is_small { body.len() } else { 0 });
        let mut record = Vec::with_capacity(HEADER_BYTES + copied.len());
        header.encode(&mut record);
        record.extend_from_slice(copied);
        tail.write(self.disk(), end.segment, end.offset, &record, uncopied)
            .map_err(|error| self.failure("write", error))?;

        let mut state = self.state();
        if is_small {
            let frame = Frame {
                first: header.first,
                count: header.count,
                bytes: Bytes::from(record).slice(HEADER_BYTES..),
            };
            state.cache.push(frame, self.0.limits.cache_bytes);
        }
        state.add_frame(header);
        if self.0.limits.ends_segment(state.last()) {
            state.start_next_segment();
            tail.close();
        }
        drop(state);
        self.0.appended.notify_all();
        Ok(())
    }

    /// Makes all that has been appended durable, and returns its position.
    pub fn sync(&self) -> Result<Position> {
        let mut durability = self.0.control_file.lock();
        durability.check()?;
        let state = self.state();
        let next_id = state.last().end;
        let position = state.last().position;
        let mut control = match &state.control {
            Some(control) if control.synced_id < next_id => control.clone(),
            _ => return Ok(position),
        };
        let unsynced = state.segments_from(control.synced_id);
        drop(state);

        control.synced_id = next_id;
        if let Err(error) = self.sync_files(&unsynced, &control) {
            let error = self.failure("sync", error);
            *durability = Durability::Lost(error.clone());
            return Err(error);
        }
        self.state().control = Some(control);
        Ok(position)
    }

    /// Syncs these segments and their names, and only then stores the control file that vouches for
    /// them.
    fn sync_files(&self, segments: &[u64], control: &Control) -> io::Result<()> {
        let disk = self.disk();
        for number in segments {
            disk.open(&segment::name(*number))?.sync()?;
        }
        disk.sync()?;
        control.update(disk)
    }

    /// The frame that holds an event, or `None` if that has not been appended yet.
    pub fn frame(&self, id: EventId) -> Result<Option<Frame>> {
        let state = self.state();
        if id >= state.last().end {
            return Ok(None);
        }
        if id < state.first_id() {
            return Err(Error::failed(format!(
                "event {id} is no longer in the event log in {}",
                self.0.label
            )));
        }
        if let Some(frame) = state.cache.get(id) {
            return Ok(Some(frame));
        }
        let span = state.segments[state.segments_before(id)].span(id);
        drop(state);

        let frames = span
            .read(self.disk())
            .map_err(|error| self.failure("read", error))?;
        let frame = frames.iter().find(|frame| id < frame.end()).cloned();
        let mut state = self.state();
        // If the log was reset during the read, these ids may now belong to other events.
        let is_still_in_log = span.segment >= state.segments[0].number;
        if frames.len() > 1 && is_still_in_log {
            state.cache.keep_span(frames);
        }
        Ok(frame)
    }

    /// Waits until an event has been appended, and says whether it has.
    pub fn wait(&self, id: EventId, timeout: Duration) -> bool {
        let mut state = self.state();
        let is_missing = |state: &mut LogState| id >= state.last().end;
        self.0
            .appended
            .wait_while_for(&mut state, is_missing, timeout);
        id < state.last().end
    }

    /// Deletes the whole segments before an event. If there are any, the floor rises to `floor`.
    pub fn prune(&self, before: EventId, floor: Position) -> Result<()> {
        // Most calls find nothing to do, and should not wait for a sync to learn that.
        if self.state().segments_before(before) == 0 {
            return Ok(());
        }
        let durability = self.0.control_file.lock();
        durability.check()?;
        let state = self.state();
        let count = state.segments_before(before);
        let control = match &state.control {
            Some(control) if count > 0 => control.without(&state.segments[count - 1], floor),
            _ => return Ok(()),
        };
        drop(state);

        control
            .update(self.disk())
            .map_err(|error| self.failure("prune", error))?;
        let mut state = self.state();
        let pruned = state.take_oldest(count);
        state.control = Some(control);
        drop(state);
        self.remove_files(&pruned)
    }

    fn remove_files(&self, segments: &VecDeque<Segment>) -> Result<()> {
        for segment in segments {
            // An empty segment may have no file.
            if let Err(error) = self.disk().remove(&segment::name(segment.number))
                && error.kind() != io::ErrorKind::NotFound
            {
                return Err(self.failure("prune", error));
            }
        }
        Ok(())
    }

    fn disk(&self) -> &dyn Disk {
        &*self.0.disk
    }

    fn state(&self) -> MutexGuard<'_, LogState> {
        self.0.state.lock()
    }

    fn failure(&self, verb: &str, error: io::Error) -> Error {
        failure(&self.0.label, verb, error)
    }
}

/// The place of the next frame, and the id of its first event.
struct End {
    segment: u64,
    offset: u64,
    id: EventId,
}
