//! Work on a thread of its own, which ends when its owner loses interest.

use std::thread::JoinHandle;

use txferry_core::{Result, Stop};
use txferry_job::workers;

pub struct Background<T> {
    stop: Stop,
    thread: Option<JoinHandle<Result<T>>>,
}

impl<T: Send + 'static> Background<T> {
    /// `work` must end soon after `stop` is requested.
    pub fn start(stop: Stop, work: impl FnOnce() -> Result<T> + Send + 'static) -> Self {
        Self {
            stop,
            thread: Some(std::thread::spawn(workers::in_this_span(work))),
        }
    }

    /// The work's outcome, once, when it has ended.
    pub fn take_outcome(&mut self) -> Option<Result<T>> {
        let thread = self.thread.take_if(|thread| thread.is_finished())?;
        Some(workers::joined(thread.join()))
    }
}

impl<T> Drop for Background<T> {
    fn drop(&mut self) {
        self.stop.request();
        if let Some(thread) = self.thread.take() {
            let _unwanted = thread.join();
        }
    }
}
