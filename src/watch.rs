//! Watching a job from a thread of its own, so that a slow terminal or disk never holds the work
//! up.

use std::time::Duration;

use txferry_core::{Result, Stop};
use txferry_job::{Job, workers};

use crate::progress::Progress;
use crate::published::Publisher;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const PAUSE: Duration = Duration::from_millis(500);

/// Ends the watching thread, even if the work panics.
struct Finished(Stop);

impl Drop for Finished {
    fn drop(&mut self) {
        self.0.request();
    }
}

/// Shows the progress of `work`.
pub fn shown<T>(job: &Job, work: impl FnOnce() -> Result<T>) -> Result<T> {
    watch(job, Progress::new(true), None, work)
}

/// Shows the progress of `work`, and lets `status` see it and how it ended.
pub fn published(job: &Job, progress: Progress, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let mut publisher = Publisher::new(&job.state);
    let outcome = watch(job, progress, Some(&mut publisher), work);
    publisher.finish(job.monitor.snapshot(), outcome.as_ref().err());
    outcome
}

/// Runs `work` on this thread, while another shows and publishes what the job's monitor says.
fn watch<T>(
    job: &Job,
    mut progress: Progress,
    mut publisher: Option<&mut Publisher>,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let done = Stop::default();
    std::thread::scope(|scope| {
        let _finished = Finished(done.clone());
        scope.spawn(workers::in_this_span(|| {
            let mut pause = FIRST_PAUSE;
            while done.sleep(pause).is_ok() {
                let now = job.monitor.snapshot();
                progress.show(&now);
                if let Some(publisher) = &mut publisher {
                    publisher.publish(now);
                }
                pause = PAUSE;
            }
        }));
        work()
    })
}
