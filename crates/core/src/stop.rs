//! Stopping on request.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::{Error, Result};

/// A request to stop, shared by every thread of a job.
#[derive(Clone, Debug, Default)]
pub struct Stop(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    requested: AtomicBool,
    /// This lock is also held while `requested` is set, so that neither a new child nor a thread
    /// that is about to sleep can miss the request.
    children: Mutex<Vec<Weak<Shared>>>,
    changed: Condvar,
}

impl Stop {
    /// A stop for part of the job: it follows this one, and can also be requested alone.
    pub fn child(&self) -> Stop {
        let mut children = self.0.children.lock();
        let child = Arc::new(Shared {
            requested: AtomicBool::new(self.is_requested()),
            ..Shared::default()
        });
        children.retain(|child| child.strong_count() > 0);
        children.push(Arc::downgrade(&child));
        Stop(child)
    }

    /// Asks all that share this stop, or a child of it, to stop.
    pub fn request(&self) {
        let children = self.0.children.lock();
        self.0.requested.store(true, Ordering::SeqCst);
        self.0.changed.notify_all();
        for child in children.iter().filter_map(Weak::upgrade) {
            Stop(child).request();
        }
    }

    pub fn is_requested(&self) -> bool {
        self.0.requested.load(Ordering::SeqCst)
    }

    /// Fails with [`Error::stopped`] once a stop has been requested.
    pub fn check(&self) -> Result<()> {
        if self.is_requested() {
            return Err(Error::stopped());
        }
        Ok(())
    }

    /// Sleeps, but fails with [`Error::stopped`] as soon as a stop is requested.
    pub fn sleep(&self, duration: Duration) -> Result<()> {
        let mut guard = self.0.children.lock();
        let keeps_waiting = |_: &mut _| !self.is_requested();
        self.0
            .changed
            .wait_while_for(&mut guard, keeps_waiting, duration);
        self.check()
    }
}
