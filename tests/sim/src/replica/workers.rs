//! Streaming workers without threads. Each takes a step when the world says so, so that a seed
//! replays exactly.
//!
//! Taking up an assignment and doing it are two steps. In between, the loader may read on, so a
//! worker can meet an abort as a thread would.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use fastrand::Rng;
use txferry_core::{Error, ErrorKind, Result};
use txferry_stream::loader::worker::{Assignment, Spawner, StreamingWorker, Worked, WorkerHandle};

use super::session::SimSession;

type Worker = StreamingWorker<SimSession>;

struct Thread {
    /// An error drops the worker, which ends its session.
    worker: Result<Worker>,
    has_ended: bool,
    mailbox: Option<Assignment>,
    taken: Option<Assignment>,
    misreading: Rc<RefCell<Option<Error>>>,
}

impl Thread {
    fn step(&mut self) {
        let Some(assignment) = self.taken.take() else {
            self.taken = self.mailbox.take();
            return;
        };
        if let Ok(worker) = &mut self.worker
            && !self.has_ended
        {
            let worked = worker.work(&assignment);
            self.has_ended = !matches!(worked, Ok(Worked::StillOpen));
            if let Err(error) = worked {
                if worker.has_aborted() && is_misreading(&error) {
                    self.misreading.replace(Some(error.clone()));
                }
                self.worker = Err(error);
            }
        }
    }
}

/// Whether a worker failed on its own events. An abort and a lost connection have kinds of their
/// own. The target's refusals have a code.
fn is_misreading(error: &Error) -> bool {
    error.kind() == ErrorKind::Failed && error.code().is_none()
}

#[derive(Clone, Default)]
pub struct Workers {
    threads: Rc<RefCell<Vec<Weak<RefCell<Thread>>>>>,
    misreading: Rc<RefCell<Option<Error>>>,
}

impl Workers {
    /// The error of a worker that went on to decode a transaction after its abort.
    pub fn take_misreading(&self) -> Option<Error> {
        self.misreading.take()
    }

    pub fn step_one(&self, rng: &mut Rng) {
        let mut threads = self.threads.borrow_mut();
        threads.retain(|thread| thread.strong_count() > 0);
        if let Some(thread) = rng.choice(threads.iter()).and_then(Weak::upgrade) {
            thread.borrow_mut().step();
        }
    }
}

impl Spawner<SimSession> for Workers {
    fn spawn(&self, worker: Worker) -> Result<Box<dyn WorkerHandle<SimSession>>> {
        let thread = Rc::new(RefCell::new(Thread {
            worker: Ok(worker),
            has_ended: false,
            mailbox: None,
            taken: None,
            misreading: self.misreading.clone(),
        }));
        self.threads.borrow_mut().push(Rc::downgrade(&thread));
        Ok(Box::new(Handle(thread)))
    }
}

struct Handle(Rc<RefCell<Thread>>);

impl WorkerHandle<SimSession> for Handle {
    fn assign(&mut self, assignment: Assignment) {
        self.0.borrow_mut().mailbox = Some(assignment);
    }

    fn has_ended(&self) -> bool {
        self.0.borrow().has_ended
    }

    fn join(self: Box<Self>) -> Result<Worker> {
        let mut thread = self.0.borrow_mut();
        while !thread.has_ended {
            assert!(
                thread.mailbox.is_some() || thread.taken.is_some(),
                "the loader waits for an idle worker"
            );
            thread.step();
        }
        std::mem::replace(&mut thread.worker, Err(Error::stopped()))
    }
}

impl Drop for Handle {
    /// A thread may finish the assignment in hand before it notices that it should stop.
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.0.borrow_mut().step();
        }
    }
}
