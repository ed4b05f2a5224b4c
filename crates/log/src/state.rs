//! What an open log keeps in memory. Nothing here does I/O.

use std::collections::VecDeque;

use txferry_core::{EventId, Position};

use crate::cache::Cache;
use crate::control::Control;
use crate::segment::{HEADER_BYTES, Header, Segment};

/// The control file's contents, the index of each segment, and some frames.
pub(crate) struct LogState {
    /// `None` until the first reset.
    pub control: Option<Control>,
    /// Oldest first, and never empty.
    pub segments: VecDeque<Segment>,
    /// The size of all segments together.
    pub bytes: u64,
    pub cache: Cache,
}

impl LogState {
    pub fn new(control: Option<Control>, segments: VecDeque<Segment>) -> Self {
        Self {
            control,
            bytes: segments.iter().map(|segment| segment.size).sum(),
            segments,
            cache: Cache::default(),
        }
    }

    /// The state of a log that has never been reset.
    pub fn without_origin() -> Self {
        let segment = Segment::empty(0, EventId(1), Position(0));
        Self::new(None, VecDeque::from([segment]))
    }

    /// The segment that takes the next append.
    pub fn last(&self) -> &Segment {
        &self.segments[self.segments.len() - 1]
    }

    pub fn first_id(&self) -> EventId {
        match &self.control {
            Some(control) => control.first_id,
            None => EventId(1),
        }
    }

    /// Counts a frame that has been written to the last segment.
    pub fn add_frame(&mut self, header: &Header) {
        self.bytes += HEADER_BYTES as u64 + header.length;
        let last = self.segments.len() - 1;
        self.segments[last].add(header);
    }

    pub fn start_next_segment(&mut self) {
        self.segments.push_back(self.last().next());
    }

    /// How many segments hold only events before `id`. The last segment is never counted.
    pub fn segments_before(&self, id: EventId) -> usize {
        self.segments
            .partition_point(|segment| segment.end <= id)
            .min(self.segments.len() - 1)
    }

    /// The numbers of the segments that hold `id` or later events.
    pub fn segments_from(&self, id: EventId) -> Vec<u64> {
        self.segments
            .iter()
            .filter(|segment| segment.end > id && segment.size > 0)
            .map(|segment| segment.number)
            .collect()
    }

    /// Takes out the oldest `count` segments.
    pub fn take_oldest(&mut self, count: usize) -> VecDeque<Segment> {
        let taken: VecDeque<Segment> = self.segments.drain(..count).collect();
        self.bytes -= taken.iter().map(|segment| segment.size).sum::<u64>();
        taken
    }
}
