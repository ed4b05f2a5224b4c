//! A frame is one block of events, with the id of the first.

use bytes::Bytes;

use crate::event::{self, Event};
use crate::{EventId, Position, Result};

/// `count` encoded events, whose ids rise by one from `first`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    pub first: EventId,
    pub count: u32,
    pub bytes: Bytes,
}

impl Frame {
    /// The id of the first event of the next frame.
    pub fn end(&self) -> EventId {
        EventId(self.first.0 + u64::from(self.count))
    }

    /// Each event with its id.
    pub fn events(&self) -> impl Iterator<Item = Result<(EventId, Event<'_>)>> {
        event::events(&self.bytes)
            .zip(self.first.0..)
            .map(|(event, id)| Ok((EventId(id), event?)))
    }

    /// The highest position of any event here.
    pub fn position(&self) -> Result<Position> {
        let mut highest = Position(0);
        for event in event::events(&self.bytes) {
            highest = highest.max(event?.position);
        }
        Ok(highest)
    }
}
