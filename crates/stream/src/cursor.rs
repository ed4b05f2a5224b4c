//! Reads ranges of events back from the log.

use std::ops::{ControlFlow, Range};

use txferry_core::event::{Event, Frame};
use txferry_core::{Error, EventId, Result};
use txferry_log::Log;

/// Whether to go on reading, or an error.
pub type Flow = Result<ControlFlow<()>>;
pub const GO_ON: Flow = Ok(ControlFlow::Continue(()));

/// Events have no fixed size, so a cursor goes on within a frame from where its last range ended.
pub struct Cursor<'a> {
    log: &'a Log,
    last: Option<Spot>,
}

/// One event of a frame.
struct Spot {
    frame: Frame,
    id: u64,
    offset: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(log: &'a Log) -> Self {
        Self { log, last: None }
    }

    /// Hands over each event of a range, until `each` breaks.
    #[inline]
    pub fn read(
        &mut self,
        mut ids: Range<u64>,
        mut each: impl FnMut(EventId, Event) -> Flow,
    ) -> Flow {
        while !ids.is_empty() {
            let Spot {
                frame,
                mut id,
                offset,
            } = self.at_or_before(ids.start)?;
            let mut rest = &frame.bytes[offset..];
            let end = ids.end.min(frame.end().0);
            while id < end {
                let event = Event::decode(&mut rest)?;
                if id >= ids.start && each(EventId(id), event)?.is_break() {
                    return Ok(ControlFlow::Break(()));
                }
                id += 1;
            }
            let offset = frame.bytes.len() - rest.len();
            self.last = Some(Spot { frame, id, offset });
            ids.start = end;
        }
        GO_ON
    }

    /// Hands over each event of a range.
    pub fn read_all(
        &mut self,
        ids: Range<u64>,
        mut each: impl FnMut(EventId, Event) -> Result<()>,
    ) -> Result<()> {
        let _never_breaks = self.read(ids, |id, event| {
            each(id, event)?;
            GO_ON
        })?;
        Ok(())
    }

    /// The nearest known event at or before this one, in the frame that holds it.
    #[inline]
    fn at_or_before(&mut self, id: u64) -> Result<Spot> {
        if let Some(last) = self.last.take()
            && (last.id..last.frame.end().0).contains(&id)
        {
            return Ok(last);
        }
        let missing = || Error::failed(format!("event {id} is missing from the log"));
        let frame = self.log.frame(EventId(id))?.ok_or_else(missing)?;
        Ok(Spot {
            id: frame.first.0,
            offset: 0,
            frame,
        })
    }
}
