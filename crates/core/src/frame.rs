//! A frame is one block of events, with the id of the first.

use crate::event::{self, Event};
use crate::{EventId, Position, Result};
use bytes::Bytes;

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

    pub fn events(&self) -> impl Iterator<Item = Result<(EventId, Event<'_>)>> {
        event::events(&self.bytes)
            .zip(self.first.0..)
            .map(|(event, id)| Ok((EventId(id), event?)))
    }

    pub fn position(&self) -> Result<Position> {
        event::events(&self.bytes).try_fold(Position(0), |highest, event| {
            Ok(highest.max(event?.position))
        })
    }
}
