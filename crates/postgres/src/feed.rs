//! The log between a capture and a loader in one process, with the little that each has to tell the
//! other.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use txferry_core::event::Block;
use txferry_core::{Error, EventId, Position, Result};
use txferry_log::{Limits, Log};
use txferry_stream::confirmation;
use txferry_stream::payload::Time;

use crate::capture::table_sync::SyncRequest;
use crate::capture::{Pace, Sink};

pub struct Feed {
    pub log: Log,
    /// Exists while values are captured as text, since the schema change that made it so may wait
    /// in the log.
    pub text_marker: PathBuf,
    signals: Mutex<Signals>,
}

#[derive(Clone)]
pub struct Signals {
    /// The events before this one are worth loading now. Later ones are the start of a backlog
    /// that is still being read.
    pub due_before: EventId,
    /// Whether the capture is at the head of the source.
    pub live: bool,
    /// Whether the source has more of a backlog to give.
    pub in_backlog: bool,
    /// Where the log ends, once the capture has finished.
    pub end: Option<EventId>,
    /// The position that the target needs nothing before.
    pub durable: Position,
    /// Since when the loader has been without its target.
    pub detached_since: Option<Instant>,
    /// Whether the loader can do nothing without more events.
    pub starving: bool,
    pub refresh: Option<SyncRequest>,
    /// When the target was last known to lack nothing.
    pub current_at: Option<Time>,
}

impl Feed {
    pub fn open(folder: &Path) -> Result<Self> {
        let log = Log::open(folder.join("log"), Limits::default())?;
        let signals = Signals {
            due_before: log.next_id(),
            live: false,
            in_backlog: false,
            end: None,
            durable: Position(0),
            detached_since: Some(Instant::now()),
            starving: false,
            refresh: None,
            current_at: None,
        };
        Ok(Self {
            log,
            text_marker: folder.join("text-values"),
            signals: Mutex::new(signals),
        })
    }

    pub fn signals(&self) -> MutexGuard<'_, Signals> {
        self.signals.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Sink for Feed {
    fn append(&self, block: &Block, pace: Pace) -> Result<()> {
        // The append wakes the loader, which must find these set.
        let end = EventId(self.log.next_id().0 + u64::from(block.count()));
        let mut signals = self.signals();
        (signals.live, signals.in_backlog) = (
            pace == Pace::Live,
            matches!(pace, Pace::Backlog | Pace::SliceEnd),
        );
        if pace != Pace::Backlog {
            signals.due_before = end;
        }
        signals.end = Some(end).filter(|_| pace == Pace::Last);
        drop(signals);
        self.log.append(block).map(drop)
    }

    /// A transaction larger than the log's bound still has to pass, so the bound gives way to a
    /// starving loader.
    fn has_room(&self) -> bool {
        !self.log.is_full() || self.signals().starving
    }

    fn safe_position(&self) -> Result<Position> {
        let Signals {
            durable,
            detached_since,
            ..
        } = *self.signals();
        let takes_over = confirmation::log_takes_over(
            detached_since.map(|since| since.elapsed()),
            self.log.bytes(),
        );
        Ok(if takes_over {
            self.log.sync()?.max(durable)
        } else {
            durable
        })
    }

    fn remember_text(&self) -> Result<()> {
        let marker = &self.text_marker;
        let created = std::fs::File::create(marker).and_then(|file| file.sync_all());
        let created =
            created.and_then(|()| std::fs::File::open(marker.with_file_name("."))?.sync_all());
        created
            .map_err(|error| Error::failed(format!("cannot write {}: {error}", marker.display())))
    }

    fn runs_short(&self) -> bool {
        self.log.bytes() < 2 * Limits::default().segment_bytes
    }

    fn interrupted(&self) {
        let mut signals = self.signals();
        (signals.live, signals.in_backlog) = (false, false);
    }

    fn take_refresh(&self) -> Option<SyncRequest> {
        self.signals().refresh.take()
    }
}
