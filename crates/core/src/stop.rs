//! Stopping on request.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::{Error, Result};

/// A request to stop, shared by every thread of a job.
#[derive(Clone, Debug, Default)]
pub struct Stop(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    requested: AtomicBool,
    children: Mutex<Vec<std::sync::Weak<Shared>>>,
    changed: Condvar,
}

impl Stop {
    /// A stop for part of the job: it follows this one, and can also be requested alone.
    pub fn child(&self) -> Stop {
        let child = Stop::default();
        let mut children = self
            .0
            .children
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        children.retain(|child| child.strong_count() > 0);
        children.push(Arc::downgrade(&child.0));
        child
            .0
            .requested
            .store(self.is_requested(), Ordering::SeqCst);
        child
    }

    pub fn request(&self) {
        let children = self
            .0
            .children
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        self.0.requested.store(true, Ordering::SeqCst);
        self.0.changed.notify_all();
        children
            .iter()
            .filter_map(|child| child.upgrade())
            .for_each(|child| Stop(child).request());
    }

    pub fn is_requested(&self) -> bool {
        self.0.requested.load(Ordering::SeqCst)
    }

    pub fn check(&self) -> Result<()> {
        if self.is_requested() {
            Err(Error::stopped())
        } else {
            Ok(())
        }
    }

    pub fn sleep(&self, duration: Duration) -> Result<()> {
        let guard = self
            .0
            .children
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        drop(
            self.0
                .changed
                .wait_timeout_while(guard, duration, |_| !self.is_requested()),
        );
        self.check()
    }
}
