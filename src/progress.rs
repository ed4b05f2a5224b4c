//! Progress: a bar on a terminal, and a plain line now and then elsewhere.

use std::time::{Duration, Instant};

use txferry_job::{Activity, State};

use crate::output::{bytes, copy_details, printable, seconds};
use crate::{bar, logging};

const WORKING_LINE_INTERVAL: Duration = Duration::from_secs(10);
const FOLLOWING_LINE_INTERVAL: Duration = Duration::from_secs(300);

/// Shows a job's progress until it is dropped.
pub struct Progress {
    last_line: Instant,
    last_state: State,
    draws_bar: bool,
}

impl Progress {
    /// A terminal has room for the bar of one job only.
    pub fn new(is_alone: bool) -> Self {
        Progress {
            draws_bar: is_alone && logging::is_for_a_person(),
            last_line: Instant::now(),
            last_state: State::Stopped,
        }
    }

    pub fn show(&mut self, now: &Activity) {
        if now.state == State::Stopped {
            return;
        }
        if self.draws_bar {
            bar::draw(heading(now), share_done(now), details(now));
        } else if self.is_line_due(now.state) {
            self.log_line(now);
        }
    }

    /// A job that stays in a state which can last for days logs less often.
    fn is_line_due(&self, state: State) -> bool {
        let interval = match state {
            State::Following | State::Blocked | State::CutOver if state == self.last_state => {
                FOLLOWING_LINE_INTERVAL
            }
            _ => WORKING_LINE_INTERVAL,
        };
        self.last_line.elapsed() >= interval
    }

    fn log_line(&mut self, now: &Activity) {
        let percent = match share_done(now) {
            Some(share) => format!(" {:.0}%", share * 100.0),
            None => String::new(),
        };
        tracing::info!("{}{percent}: {}", heading(now), details(now));
        self.last_line = Instant::now();
        self.last_state = now.state;
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        bar::clear();
    }
}

/// How much of the work in hand is done, from 0 to 1, if there is such work.
fn share_done(now: &Activity) -> Option<f64> {
    let working = matches!(
        now.state,
        State::Copying | State::CatchingUp | State::Verifying
    ) && now.total > 0;
    working.then(|| (now.done as f64 / now.total as f64).min(1.0))
}

fn heading(now: &Activity) -> String {
    match &now.copy {
        Some(copy) => copy.phase.to_string(),
        None => now.state.to_string(),
    }
}

fn details(now: &Activity) -> String {
    if let Some(copy) = &now.copy {
        return match copy_details(copy) {
            Some(details) => printable(&details),
            None => format!("{} so far", seconds(now.lag_seconds)),
        };
    }
    match (now.state, &now.blocked_by) {
        (State::Blocked, Some(blocker)) => printable(blocker),
        (State::Verifying, _) => format!("{} of about {}", bytes(now.done), bytes(now.total)),
        (State::Copying, _) => {
            let copied = now.tables.values().filter(|table| table.copied).count();
            format!(
                "{}, {copied} of {} tables done",
                bytes(now.done),
                now.tables.len()
            )
        }
        _ => {
            let nullified: u64 = now.events_nullified.values().sum();
            format!(
                "{} events read, {nullified} nullified, {} behind",
                now.events_read,
                seconds(now.lag_seconds)
            )
        }
    }
}
