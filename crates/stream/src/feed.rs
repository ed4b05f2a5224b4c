//! The log between a capture and a loader in one process, and the messages that go with it.
//!
//! The capture holds the [`FeedWriter`], and sends a [`Delivery`]. The loader holds the
//! [`FeedReader`], and sends [`Feedback`]. Neither can change what the other has said.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use txferry_core::event::{Block, Frame};
use txferry_core::{EventId, Position, Result};
use txferry_log::Log;

use crate::confirmation::{self, OpenPrepares};
use crate::payload::Time;
use crate::relog::Relogger;
use crate::schedule::Phase;

/// What the capture tells the loader.
#[derive(Clone, Copy)]
pub struct Delivery<'a> {
    /// It is empty if only the time is new.
    pub block: &'a Block,
    pub pace: Pace,
    /// The events so far hold all that the source had committed at this time.
    pub current_at: Time,
}

/// What follows a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    /// More of a backlog, at once.
    Backlog,
    /// More of a backlog, after the source has decoded it.
    SliceEnd,
    /// Whatever the source does next.
    Live,
    /// Nothing.
    Last,
}

/// What the loader tells the capture.
#[derive(Clone, Copy, Debug)]
pub struct Feedback {
    /// The target needs nothing from before this position.
    pub durable: Position,
    pub loader: LoaderState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoaderState {
    Loading,
    /// The loader can do nothing without more events.
    Waiting,
    /// The loader has had no connection to the target since this moment.
    Detached(Instant),
}

/// The deliveries so far, without their events.
#[derive(Clone, Copy, Debug)]
pub struct Delivered {
    /// `None` while the source is out of reach.
    pace: Option<Pace>,
    /// Where the log ends with the last delivery, which may still be on its way there.
    end: EventId,
    /// Where the last whole slice of a backlog ends.
    slice_end: EventId,
    current_at: Time,
}

impl Delivered {
    /// The phase of a loader that has read up to `next`, and last loaded when it was at
    /// `loaded_at`.
    pub fn phase(&self, loaded_at: EventId, next: EventId) -> Phase {
        match self.pace {
            None => Phase::Disconnected,
            Some(Pace::Live) => Phase::Live,
            Some(Pace::Last) if next >= self.end => Phase::Finished,
            Some(_) if loaded_at < self.slice_end && self.slice_end <= next => Phase::SliceRead,
            Some(_) => Phase::Backlog,
        }
    }

    pub fn is_live(&self) -> bool {
        self.pace == Some(Pace::Live)
    }

    /// How fresh a target is that holds every commit before the event `next`, if that is known.
    pub fn current_at(&self, next: EventId) -> Option<Time> {
        (next >= self.end).then_some(self.current_at)
    }
}

struct Messages {
    delivered: Mutex<Delivered>,
    feedback: Mutex<Feedback>,
}

/// The two ends of a feed. The loader counts as detached from `now` until its first feedback.
pub fn open(log: Log, now: Instant) -> (FeedWriter, FeedReader) {
    let delivered = Delivered {
        pace: None,
        end: log.next_id(),
        slice_end: EventId(0),
        current_at: Time::default(),
    };
    let feedback = Feedback {
        durable: Position(0),
        loader: LoaderState::Detached(now),
    };
    let messages = Arc::new(Messages {
        delivered: Mutex::new(delivered),
        feedback: Mutex::new(feedback),
    });
    let writer = FeedWriter {
        log: log.clone(),
        messages: messages.clone(),
        prepares: OpenPrepares::default(),
        relogger: Relogger::default(),
    };
    (writer, FeedReader { log, messages })
}

/// The capture's end of a feed.
pub struct FeedWriter {
    log: Log,
    messages: Arc<Messages>,
    prepares: OpenPrepares,
    relogger: Relogger,
}

impl FeedWriter {
    pub fn log(&self) -> &Log {
        &self.log
    }

    pub fn deliver(&mut self, delivery: Delivery) -> Result<()> {
        let end = EventId(self.log.next_id().0 + u64::from(delivery.block.count()));
        // The append wakes the loader, which must find the message there already.
        let mut delivered = self.messages.delivered.lock();
        delivered.pace = Some(delivery.pace);
        delivered.end = end;
        delivered.current_at = delivery.current_at;
        if delivery.pace != Pace::Backlog {
            delivered.slice_end = end;
        }
        drop(delivered);
        self.log.append(delivery.block)?;
        Ok(())
    }

    /// Logs the prepared transactions again if they hold much of the log back. This may come only
    /// between two deliveries, and not within a transaction that is sent whole.
    pub fn relog_prepared(&mut self) -> Result<()> {
        let feedback = *self.messages.feedback.lock();
        // The log of a loader that is behind would be no shorter for it.
        if !self.relogger.is_due(&self.log) || feedback.loader != LoaderState::Waiting {
            return Ok(());
        }
        let prepares = self.prepares.whole(&self.log)?;
        let Self { log, messages, .. } = self;
        self.relogger.relog(log, &prepares, |block| {
            messages.delivered.lock().end = EventId(log.next_id().0 + u64::from(block.count()));
            log.append(block).map(|_| ())
        })
    }

    /// Says that the frames of a dump follow, up to the event before `end`.
    pub fn announce_dump(&mut self, end: EventId) {
        let mut delivered = self.messages.delivered.lock();
        delivered.pace = Some(Pace::Last);
        delivered.end = end;
    }

    pub fn deliver_frame(&mut self, frame: &Frame) -> Result<()> {
        self.log.append_frame(frame)
    }

    /// Says that the source is out of reach, until the next delivery.
    pub fn disconnect(&mut self) {
        self.messages.delivered.lock().pace = None;
    }

    /// The log may pass its size limit while the loader waits for more events, such as the end of
    /// one large transaction. Otherwise the two would wait for each other.
    pub fn has_room(&self) -> bool {
        !self.log.is_full() || self.messages.feedback.lock().loader == LoaderState::Waiting
    }

    /// The position before which the source may discard everything.
    pub fn confirmable(&mut self, now: Instant) -> Result<Position> {
        let feedback = *self.messages.feedback.lock();
        let down_for = match feedback.loader {
            LoaderState::Detached(since) => Some(now.saturating_duration_since(since)),
            LoaderState::Loading | LoaderState::Waiting => None,
        };
        if !confirmation::log_takes_over(down_for, self.log.bytes()) {
            return Ok(feedback.durable);
        }
        Ok(self.prepares.sync(&self.log)?.max(feedback.durable))
    }
}

/// The loader's end of a feed. Each new loader gets a clone.
#[derive(Clone)]
pub struct FeedReader {
    log: Log,
    messages: Arc<Messages>,
}

impl FeedReader {
    pub fn log(&self) -> &Log {
        &self.log
    }

    pub fn delivered(&self) -> Delivered {
        *self.messages.delivered.lock()
    }

    /// Waits until the event `next` is in the log, or a short while has passed.
    pub fn wait(&self, next: EventId) {
        const PATIENCE: Duration = Duration::from_millis(100);
        self.log.wait(next, PATIENCE);
    }

    pub fn send(&self, feedback: Feedback) {
        *self.messages.feedback.lock() = feedback;
    }

    /// Says that the target is out of reach. An outage counts from the first such call.
    pub fn detach(&self, now: Instant) {
        let mut feedback = self.messages.feedback.lock();
        if !matches!(feedback.loader, LoaderState::Detached(_)) {
            feedback.loader = LoaderState::Detached(now);
        }
    }
}
