//! Waiting out an outage.

use std::time::{Duration, Instant};

use txferry_core::Result;

use crate::{Job, State};

/// Repeats `attempt` while it fails with a transient error, with growing pauses.
///
/// A job that follows its source waits out an outage of any length, and shows as blocked meanwhile.
/// A job that ends by itself gives up after a few quick failures in a row, or after some more
/// attempts that each got somewhere.
pub fn retry_transient<T>(job: &Job, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let mut failures = Failures::default();
    let mut last_message = String::new();
    loop {
        let started = Instant::now();
        let error = match attempt() {
            Err(error) if error.is_transient() => error,
            done => return done,
        };
        job.stop.check()?;
        failures.count(started.elapsed());
        if job.until_caught_up && failures.are_too_many() {
            return Err(error);
        }
        let message = error.to_string();
        if failures.in_a_row == 1 || message != last_message {
            tracing::warn!("{message}; trying again");
        }
        job.monitor.update(|now| {
            now.state = State::Blocked;
            now.last_error = Some(message.clone());
            now.blocked_by = Some(message.clone());
        });
        last_message = message;
        job.stop.sleep(failures.pause())?;
    }
}

/// How often the attempts have failed.
#[derive(Default)]
struct Failures {
    in_a_row: u32,
    /// Failures of attempts that lasted long enough to have done some work. Each of them starts
    /// `in_a_row` again.
    late: u32,
}

impl Failures {
    fn count(&mut self, lasted: Duration) {
        const HEALTHY: Duration = Duration::from_secs(30);
        if lasted > HEALTHY {
            self.in_a_row = 0;
            self.late = self.late.saturating_add(1);
        }
        self.in_a_row = self.in_a_row.saturating_add(1);
    }

    fn are_too_many(&self) -> bool {
        const MAX_IN_A_ROW: u32 = 5;
        const MAX_LATE: u32 = 10;
        self.in_a_row >= MAX_IN_A_ROW || self.late >= MAX_LATE
    }

    /// How long to wait after a failure. It doubles with each failure in a row, up to a limit.
    fn pause(&self) -> Duration {
        const FIRST_PAUSE: Duration = Duration::from_millis(50);
        const LONGEST_PAUSE: Duration = Duration::from_secs(2);
        let doublings = self.in_a_row.min(8) - 1;
        LONGEST_PAUSE.min(FIRST_PAUSE * 2u32.pow(doublings))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failures_run_out_however_long_each_attempt_lasts() {
        for (seconds, tries) in [(&[0][..], 5), (&[60], 10), (&[60, 0, 0, 0], 37)] {
            let mut failures = Failures::default();
            let last = seconds.iter().cycle().take(100).position(|seconds| {
                failures.count(Duration::from_secs(*seconds));
                failures.are_too_many()
            });
            assert_eq!(last, Some(tries - 1));
        }
    }
}
