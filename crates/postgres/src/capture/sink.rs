//! Where captured events go: the log of `run`, or an increment of a dump.

use std::time::Duration;

use txferry_core::{ErrorKind, Position, Result, Stop};
use txferry_stream::feed::{Delivery, Pace};
use txferry_stream::payload::Time;
use txferry_stream::screen::Passed;
use txferry_stream::translate::Translator;

pub trait Sink: Send {
    fn deliver(&mut self, delivery: Delivery) -> Result<()>;

    /// The position before which the source may discard everything.
    fn confirmable(&mut self) -> Result<Position>;

    fn has_room(&self) -> bool {
        true
    }

    /// Whether a target has few events left to load.
    fn runs_short(&self) -> bool {
        false
    }

    /// Hears that the source is out of reach.
    fn disconnect(&mut self) {}

    /// Hears that values are captured as text from now on, before any event that depends on it is
    /// delivered.
    fn remember_text(&mut self) -> Result<()> {
        Ok(())
    }

    /// Hears that more has gone through the screen, before its events are delivered.
    fn remember_passed(&mut self, _: &Passed) {}

    /// Hears that the events so far end between two transactions, or two blocks of streamed ones.
    fn rest(&mut self) -> Result<()> {
        Ok(())
    }
}

/// A translator, and the sink that takes its events a block at a time.
pub(super) struct Outbox<'a> {
    pub events: Translator,
    pub sink: &'a mut dyn Sink,
    stop: Stop,
    /// The time of the last delivery.
    delivered: Time,
    /// The size of what had gone through the screen then.
    passed: Option<usize>,
}

impl<'a> Outbox<'a> {
    pub fn new(events: Translator, sink: &'a mut dyn Sink, stop: Stop) -> Self {
        Self {
            delivered: events.current_at,
            passed: None,
            events,
            sink,
            stop,
        }
    }

    /// Waits until the sink has room, and delivers what is new.
    pub fn flush(&mut self, pace: Pace) -> Result<()> {
        while !self.sink.has_room() {
            self.stop.sleep(Duration::from_millis(50))?;
        }
        if let Some(screen) = &self.events.screen
            && self.passed.replace(screen.passed().size()) != self.passed
        {
            self.sink.remember_passed(screen.passed());
        }
        let Translator {
            block, current_at, ..
        } = &mut self.events;
        if block.is_empty() && *current_at == self.delivered {
            return Ok(());
        }
        // Waiting for room on the disk is the user's call, so a failure here ends the job.
        let delivery = Delivery {
            block,
            pace,
            current_at: *current_at,
        };
        self.sink
            .deliver(delivery)
            .map_err(|error| error.with_kind(ErrorKind::Failed))?;
        block.clear();
        self.delivered = *current_at;
        if self.events.is_between_transactions() {
            self.sink.rest()?;
        }
        Ok(())
    }
}
