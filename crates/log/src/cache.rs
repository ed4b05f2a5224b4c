//! The frames that a reader most likely wants next: the newest ones, and the neighbours of the last
//! one read from disk.

use std::collections::VecDeque;

use txferry_core::EventId;
use txferry_core::event::Frame;

/// What a frame costs in memory besides its bytes.
const FRAME_OVERHEAD: usize = 128;

/// Two runs of frames, each in the order of their ids.
#[derive(Default)]
pub(crate) struct Cache {
    newest: VecDeque<Frame>,
    newest_bytes: usize,
    last_span: VecDeque<Frame>,
}

impl Cache {
    /// The frame that holds an event, if it is here.
    pub fn get(&self, id: EventId) -> Option<Frame> {
        let frame = find(&self.newest, id).or_else(|| find(&self.last_span, id))?;
        Some(frame.clone())
    }

    /// Keeps a frame that has just been appended, and forgets the oldest beyond `max_bytes`.
    pub fn push(&mut self, frame: Frame, max_bytes: usize) {
        self.newest_bytes += frame.bytes.len() + FRAME_OVERHEAD;
        self.newest.push_back(frame);
        while self.newest_bytes > max_bytes
            && let Some(oldest) = self.newest.pop_front()
        {
            self.newest_bytes -= oldest.bytes.len() + FRAME_OVERHEAD;
        }
    }

    /// Keeps the frames that have just been read from disk, in place of those read before.
    pub fn keep_span(&mut self, frames: Vec<Frame>) {
        self.last_span = frames.into();
    }
}

fn find(frames: &VecDeque<Frame>, id: EventId) -> Option<&Frame> {
    let index = frames.partition_point(|frame| frame.end() <= id);
    frames.get(index).filter(|frame| frame.first <= id)
}
