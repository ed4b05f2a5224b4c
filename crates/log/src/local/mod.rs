//! The local event log: append-only segments between a source and its loader.
//!
//! Invariants: `first_id <= synced_id <= next_id`; ids have no gaps; and there is always a last
//! segment, which takes the next append and may have no file yet. A crash keeps every synced frame
//! and some prefix of the others.
//!
//! Locks are taken in the order `control`, `tail`, `state`. No I/O happens under `state`, and a
//! sync does not hold `tail`, so reads, appends and syncs do not wait for one another.

mod cache;
mod control;
mod recover;
mod segment;

use std::collections::VecDeque;
use std::io;
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use txferry_core::error::DAMAGED;
use txferry_core::event::{Block, Frame};
use txferry_core::{Error, EventId, Position, Result};

use self::cache::Cache;
use self::control::Control;
use self::segment::{HEADER_BYTES, Header, Segment};
use crate::disk::{Disk, DiskFile, Folder};

/// A larger frame is neither copied nor cached.
const MAX_COPIED_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Past this the log says that it is full. It still takes appends.
    pub max_bytes: u64,
    /// A segment ends with the frame that reaches this size. Space comes back a segment at a time.
    pub segment_bytes: u64,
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

#[derive(Clone)]
pub struct Log(Arc<Shared>);

struct Shared {
    disk: Box<dyn Disk>,
    /// The folder, for errors.
    label: String,
    limits: Limits,
    /// Held while the control file changes. It keeps the error of a failed sync: the system may
    /// have dropped the pages that it could not write, so no later sync can vouch for them.
    control: Mutex<Option<Error>>,
    tail: Mutex<Tail>,
    state: Mutex<State>,
    appended: Condvar,
}

#[derive(Default)]
struct Tail {
    /// The last segment's file, once it is open.
    file: Option<Arc<dyn DiskFile>>,
    /// A failed write may have left bytes past the last frame.
    ragged: bool,
}

struct State {
    /// `None` until the first reset.
    control: Option<Control>,
    segments: VecDeque<Segment>,
    bytes: u64,
    cache: Cache,
}

impl State {
    fn new(control: Option<Control>, segments: VecDeque<Segment>) -> Self {
        Self {
            control,
            bytes: segments.iter().map(|segment| segment.size).sum(),
            segments,
            cache: Cache::default(),
        }
    }

    fn last(&self) -> &Segment {
        &self.segments[self.segments.len() - 1]
    }

    fn first_id(&self) -> EventId {
        self.control
            .as_ref()
            .map_or(EventId(1), |control| control.first_id)
    }

    /// Starts a new segment if the last is large enough. The last alone can then never make the log
    /// full.
    fn seal_if_due(&mut self, limits: &Limits) -> bool {
        let due = self.last().size >= limits.segment_bytes.min(limits.max_bytes).max(1);
        if due {
            self.segments.push_back(self.last().next());
        }
        due
    }

    /// How many segments hold only events before `id`, the last aside.
    fn segments_before(&self, id: EventId) -> usize {
        self.segments
            .partition_point(|segment| segment.end <= id)
            .min(self.segments.len() - 1)
    }
}

impl Log {
    /// Opens the log in a folder of its own, which no other process can open until every clone has
    /// been dropped.
    pub fn open(folder: impl AsRef<Path>, limits: Limits) -> Result<Self> {
        let folder = folder.as_ref();
        Self::open_on(
            Box::new(Folder::lock(folder, limits.lock_wait)?),
            folder.display().to_string(),
            limits,
        )
    }

    pub fn open_on(disk: Box<dyn Disk>, label: String, limits: Limits) -> Result<Self> {
        let mut state =
            match recover::recover(&*disk).map_err(|error| failure(&label, "open", error))? {
                Some((control, segments)) => State::new(Some(control), segments),
                None => State::new(None, [Segment::empty(0, EventId(1), Position(0))].into()),
            };
        state.seal_if_due(&limits);
        let (control, tail, appended) = Default::default();
        Ok(Self(Arc::new(Shared {
            disk,
            label,
            limits,
            control,
            tail,
            state: Mutex::new(state),
            appended,
        })))
    }

    /// What the log is of. A new log has no origin, and takes no events until it is reset.
    pub fn origin(&self) -> Option<String> {
        self.state()
            .control
            .as_ref()
            .map(|control| control.origin.clone())
    }

    /// Every transaction that ends after this position is whole in the log.
    pub fn floor(&self) -> Position {
        self.state()
            .control
            .as_ref()
            .map_or(Position(0), |control| control.floor)
    }

    /// The highest position of any block since the reset, or the floor that the reset gave.
    pub fn position(&self) -> Position {
        self.state().last().position
    }

    pub fn first_id(&self) -> EventId {
        self.state().first_id()
    }

    pub fn next_id(&self) -> EventId {
        self.state().last().end
    }

    pub fn bytes(&self) -> u64 {
        self.state().bytes
    }

    pub fn is_full(&self) -> bool {
        self.bytes() > self.0.limits.max_bytes
    }

    /// Durably empties the log.
    pub fn reset(&self, origin: &str, next_id: EventId, floor: Position) -> Result<()> {
        let (mut broken, mut tail) = (lock(&self.0.control), lock(&self.0.tail));
        let first = Segment::empty(self.state().last().number + 1, next_id, floor);
        let control = Control {
            origin: origin.to_owned(),
            first_segment: first.number,
            first_id: next_id,
            first_position: floor,
            floor,
            synced_id: next_id,
        };
        // After a failure either control file may be in force, so nothing more can be made durable
        // under the old one.
        let replaced = control
            .replace(&*self.0.disk)
            .map_err(|error| self.failure("reset", error));
        *broken = replaced.clone().err();
        replaced?;
        *tail = Tail::default();
        let old = std::mem::replace(
            &mut *self.state(),
            State::new(Some(control), [first].into()),
        );
        self.0.appended.notify_all();
        self.remove(old.segments)
    }

    /// Gives the id of the block's first event. After an error the log is as it was.
    pub fn append(&self, block: &Block) -> Result<EventId> {
        self.write(None, block.count(), block.position(), block.bytes())
    }

    /// Appends a frame of a dump, whose first id must be this log's next.
    pub fn append_frame(&self, frame: &Frame) -> Result<()> {
        self.write(
            Some(frame.first),
            frame.count,
            frame.position()?,
            &frame.bytes,
        )
        .map(drop)
    }

    fn write(
        &self,
        wanted: Option<EventId>,
        count: u32,
        position: Position,
        body: &[u8],
    ) -> Result<EventId> {
        let mut tail = lock(&self.0.tail);
        let (number, offset, first) = {
            let state = self.state();
            if state.control.is_none() {
                return Err(Error::failed(
                    "an event was appended to a log that has no origin",
                ));
            }
            (state.last().number, state.last().size, state.last().end)
        };
        if let Some(wanted) = wanted.filter(|wanted| *wanted != first) {
            return Err(Error::failed(format!(
                "event {wanted} was appended to a log whose next event is {first}"
            )));
        }
        if count == 0 {
            return Ok(first);
        }
        let header = Header {
            first,
            position,
            length: body.len() as u64,
            count,
            checksum: crc32c::crc32c(body),
        };
        let (copied, uncopied) = body.split_at(if body.len() <= MAX_COPIED_BYTES {
            body.len()
        } else {
            0
        });
        let mut record = Vec::with_capacity(HEADER_BYTES + copied.len());
        header.encode(&mut record);
        record.extend_from_slice(copied);
        tail.write(&*self.0.disk, number, offset, &record, uncopied)
            .map_err(|error| self.failure("write", error))?;

        let mut state = self.state();
        state.bytes += HEADER_BYTES as u64 + header.length;
        if uncopied.is_empty() {
            let frame = Frame {
                first,
                count,
                bytes: Bytes::from(record).slice(HEADER_BYTES..),
            };
            state.cache.push(frame, self.0.limits.cache_bytes);
        }
        let last = state.segments.len() - 1;
        state.segments[last].add(&header);
        if state.seal_if_due(&self.0.limits) {
            tail.file = None;
        }
        drop(state);
        self.0.appended.notify_all();
        Ok(first)
    }

    /// Makes all that has been appended durable, and gives its position.
    pub fn sync(&self) -> Result<Position> {
        let mut broken = lock(&self.0.control);
        broken.clone().map_or(Ok(()), Err)?;
        let state = self.state();
        let (end, position) = (state.last().end, state.last().position);
        let Some(old) = state
            .control
            .clone()
            .filter(|control| control.synced_id < end)
        else {
            return Ok(position);
        };
        let unsynced = state
            .segments
            .iter()
            .filter(|segment| segment.end > old.synced_id && segment.size > 0);
        let names: Vec<String> = unsynced
            .map(|segment| segment::name(segment.number))
            .collect();
        drop(state);

        let (disk, control) = (
            &*self.0.disk,
            Control {
                synced_id: end,
                ..old
            },
        );
        let synced = names.iter().try_for_each(|name| disk.open(name)?.sync());
        if let Err(error) = synced
            .and_then(|()| disk.sync())
            .and_then(|()| control.update(disk))
        {
            return Err(broken.insert(self.failure("sync", error)).clone());
        }
        self.state().control = Some(control);
        Ok(position)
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

        let frames = self
            .0
            .disk
            .open(&segment::name(span.segment))
            .and_then(|file| span.read(&*file));
        let frames = frames.map_err(|error| self.failure("read", error))?;
        let frame = frames.iter().find(|frame| id < frame.end()).cloned();
        let mut state = self.state();
        // A reset may have come between.
        if frames.len() > 1 && span.segment >= state.segments[0].number {
            state.cache.keep_span(frames);
        }
        Ok(frame)
    }

    /// Waits until an event has been appended, and says whether it has.
    pub fn wait(&self, id: EventId, timeout: Duration) -> bool {
        let waited = self
            .0
            .appended
            .wait_timeout_while(self.state(), timeout, |state| id >= state.last().end);
        id < waited.unwrap_or_else(PoisonError::into_inner).0.last().end
    }

    /// Deletes the whole segments before an event. If there are any, the floor rises to `floor`.
    pub fn prune(&self, before: EventId, floor: Position) -> Result<()> {
        if self.state().segments_before(before) == 0 {
            return Ok(());
        }
        let broken = lock(&self.0.control);
        broken.clone().map_or(Ok(()), Err)?;
        let state = self.state();
        let count = state.segments_before(before);
        let Some(old) = state.control.clone().filter(|_| count > 0) else {
            return Ok(());
        };
        let newest = &state.segments[count - 1];
        let control = Control {
            first_segment: newest.number + 1,
            first_id: newest.end,
            first_position: newest.position,
            floor: old.floor.max(floor),
            synced_id: old.synced_id.max(newest.end),
            origin: old.origin,
        };
        drop(state);

        control
            .update(&*self.0.disk)
            .map_err(|error| self.failure("prune", error))?;
        let mut state = self.state();
        let pruned: VecDeque<Segment> = state.segments.drain(..count).collect();
        state.bytes -= pruned.iter().map(|segment| segment.size).sum::<u64>();
        state.control = Some(control);
        drop(state);
        self.remove(pruned)
    }

    fn remove(&self, segments: VecDeque<Segment>) -> Result<()> {
        segments.iter().try_for_each(|segment| {
            match self.0.disk.remove(&segment::name(segment.number)) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    Err(self.failure("prune", error))
                }
                _ => Ok(()),
            }
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0.state)
    }

    fn failure(&self, verb: &str, error: io::Error) -> Error {
        failure(&self.0.label, verb, error)
    }
}

impl Tail {
    fn write(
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
        if self.ragged {
            file.truncate(offset)?;
        }
        let mut written = file.write(offset, front);
        if written.is_ok() && !back.is_empty() {
            written = file.write(offset + front.len() as u64, back);
        }
        self.ragged = written.is_err() && file.truncate(offset).is_err();
        written
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn failure(label: &str, verb: &str, error: io::Error) -> Error {
    txferry_store::failure(error).context(format!("cannot {verb} the event log in {label}"))
}

fn damage(what: impl std::fmt::Display) -> io::Error {
    let error = Error::failed(format!("it is damaged: {what}")).with_code(DAMAGED);
    io::Error::other(error.with_help(
        "delete that folder and start again; txferry will say if the source has moved on",
    ))
}
