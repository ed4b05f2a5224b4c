//! The frames that a reader most likely wants next: the newest ones, and the neighbours of the last
//! one read from disk.

use std::collections::VecDeque;

use txferry_core::EventId;
use txferry_core::event::Frame;

/// What a frame costs in memory besides its bytes.
const FRAME_OVERHEAD: usize = 128;

#[derive(Default)]
pub(super) struct Cache {
    newest: VecDeque<Frame>,
    newest_bytes: usize,
    last_span: VecDeque<Frame>,
}

impl Cache {
    pub fn get(&self, id: EventId) -> Option<Frame> {
        [&self.newest, &self.last_span]
            .into_iter()
            .find_map(|frames| {
                frames
                    .get(frames.partition_point(|frame| frame.end() <= id))
                    .filter(|frame| frame.first <= id)
                    .cloned()
            })
    }

    pub fn push(&mut self, frame: Frame, max_bytes: usize) {
        self.newest_bytes += frame.bytes.len() + FRAME_OVERHEAD;
        self.newest.push_back(frame);
        while self.newest_bytes > max_bytes
            && let Some(oldest) = self.newest.pop_front()
        {
            self.newest_bytes -= oldest.bytes.len() + FRAME_OVERHEAD;
        }
    }

    pub fn keep_span(&mut self, frames: Vec<Frame>) {
        self.last_span = frames.into();
    }
}
