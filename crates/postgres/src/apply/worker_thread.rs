//! Runs each streaming worker on a thread of its own.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use txferry_core::{Error, Result, Stop};
use txferry_job::workers::joined;
use txferry_stream::loader::worker::{Assignment, Spawner, StreamingWorker, Worked, WorkerHandle};

use super::link::Link;
use super::watchdog::Workload;

pub struct Threads {
    pub stop: Stop,
    pub workload: Workload,
}

impl Spawner<Link> for Threads {
    fn spawn(&self, mut worker: StreamingWorker<Link>) -> Result<Box<dyn WorkerHandle<Link>>> {
        let stop = self.stop.child();
        worker.session.conn.set_stop(stop.clone());
        let mailbox = Arc::new(Mailbox {
            assignment: Mutex::new(None),
            changed: Condvar::new(),
            stop,
        });
        let inbox = mailbox.clone();
        let workload = self.workload.clone();
        let thread = std::thread::Builder::new()
            .spawn(txferry_job::workers::in_this_span(move || {
                run(worker, &inbox, &workload)
            }))
            .map_err(|error| Error::failed(format!("cannot start a thread: {error}")))?;
        Ok(Box::new(WorkerThread {
            mailbox,
            thread: Some(thread),
        }))
    }
}

fn run(
    mut worker: StreamingWorker<Link>,
    mailbox: &Mailbox,
    workload: &Workload,
) -> Result<StreamingWorker<Link>> {
    loop {
        let assignment = mailbox.take()?;
        if workload.while_streaming(|| worker.work(&assignment))? == Worked::Ended {
            return Ok(worker);
        }
    }
}

/// Holds the newest assignment that the worker has not taken up.
struct Mailbox {
    assignment: Mutex<Option<Assignment>>,
    changed: Condvar,
    stop: Stop,
}

impl Mailbox {
    fn take(&self) -> Result<Assignment> {
        const STOP_CHECK: Duration = Duration::from_millis(100);
        let mut assignment = self.assignment.lock();
        loop {
            self.stop.check()?;
            if let Some(assignment) = assignment.take() {
                return Ok(assignment);
            }
            self.changed.wait_for(&mut assignment, STOP_CHECK);
        }
    }
}

struct WorkerThread {
    mailbox: Arc<Mailbox>,
    /// `None` once it has been joined.
    thread: Option<JoinHandle<Result<StreamingWorker<Link>>>>,
}

impl WorkerHandle<Link> for WorkerThread {
    fn assign(&mut self, assignment: Assignment) {
        *self.mailbox.assignment.lock() = Some(assignment);
        self.mailbox.changed.notify_one();
    }

    fn has_ended(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }

    fn join(mut self: Box<Self>) -> Result<StreamingWorker<Link>> {
        let thread = self.thread.take().ok_or_else(Error::stopped)?;
        joined(thread.join())
    }
}

impl Drop for WorkerThread {
    /// The thread ends at its next step and closes its connection, which aborts its transaction.
    fn drop(&mut self) {
        if self.thread.is_some() {
            self.mailbox.stop.request();
            self.mailbox.changed.notify_one();
        }
    }
}
