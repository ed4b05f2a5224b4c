//! Stands in for the capture's connection to the source. The translator and the feed are the
//! product's.

use fastrand::Rng;
use txferry_core::{Position, Result};
use txferry_stream::feed::{Delivery, FeedWriter, Pace};
use txferry_stream::payload::Time;
use txferry_stream::translate::Translator;

use crate::source::Source;
use crate::source::decoder::Decoder;
use crate::source::records::CONTROL_TABLE;

pub struct Capture {
    pub feed: FeedWriter,
    events: Translator,
    /// `None` without a connection.
    decoder: Option<Decoder>,
    pace: Pace,
    /// What the pace becomes at the head of the source: `Live`, or `Last` for a run that ends
    /// there.
    pace_at_head: Pace,
}

impl Capture {
    pub fn new(feed: FeedWriter, position: Position, pace_at_head: Pace) -> Self {
        Self {
            feed,
            events: Translator::new(Some(CONTROL_TABLE), position),
            decoder: None,
            pace: Pace::Backlog,
            pace_at_head,
        }
    }

    pub fn position(&self) -> Position {
        self.events.position
    }

    pub fn disconnect(&mut self) {
        if self.pace != Pace::Last {
            self.decoder = None;
            self.feed.disconnect();
        }
    }

    /// Reads a few messages.
    pub fn read(&mut self, source: &Source, rng: &mut Rng, now: Time) -> Result<()> {
        if self.pace == Pace::Last {
            return Ok(());
        }
        let Some(decoder) = &mut self.decoder else {
            self.decoder = Some(Decoder::new(source, self.events.position));
            self.events.resume();
            self.pace = Pace::Backlog;
            return Ok(());
        };
        for _ in 0..rng.u8(1..12) {
            match decoder.next_message(source, rng) {
                Some(message) => self.events.accept(&message)?,
                None => {
                    self.reach_head(source, now);
                    return Ok(());
                }
            }
        }
        if self.events.is_between_transactions() && rng.u8(..4) == 0 {
            self.find_aborts(source);
        }
        Ok(())
    }

    fn reach_head(&mut self, source: &Source, now: Time) {
        self.find_aborts(source);
        self.events.current_at = now;
        if source.head() > self.events.position {
            self.events.progress(source.head());
        }
        self.pace = self.pace_at_head;
    }

    fn find_aborts(&mut self, source: &Source) {
        for txn in self.events.unended.clone() {
            if source.has_aborted(txn.0 as u32) {
                self.events.abort(txn);
            }
        }
    }

    pub fn deliver(&mut self, rng: &mut Rng) -> Result<()> {
        if self.decoder.is_none() || !self.feed.has_room() {
            return Ok(());
        }
        let ends_slice = self.pace == Pace::Backlog && rng.u8(..4) == 0;
        self.feed.deliver(Delivery {
            block: &self.events.block,
            pace: if ends_slice {
                Pace::SliceEnd
            } else {
                self.pace
            },
            current_at: self.events.current_at,
        })?;
        self.events.block.clear();
        if self.events.is_between_transactions() {
            self.feed.relog_prepared()?;
        }
        Ok(())
    }
}
