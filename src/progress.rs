//! Progress: a bar on a terminal, and a plain line now and then elsewhere.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use txferry_job::{Activity, State};

use crate::logging;
use crate::output::{bytes, printable, seconds};

const WORKING_LINE_INTERVAL: Duration = Duration::from_secs(10);
const FOLLOWING_LINE_INTERVAL: Duration = Duration::from_secs(300);

static BAR: OnceLock<ProgressBar> = OnceLock::new();

/// Takes the bar off the screen while something else is written.
pub fn suspend<T>(write: impl FnOnce() -> T) -> T {
    match BAR.get() {
        Some(bar) => bar.suspend(write),
        None => write(),
    }
}

pub struct Progress {
    last_line: Instant,
    last_state: State,
}

impl Progress {
    pub fn new() -> Self {
        Progress {
            last_line: Instant::now(),
            last_state: State::Stopped,
        }
    }

    pub fn show(&mut self, now: &Activity) {
        if now.state == State::Stopped {
            return;
        }
        if logging::is_for_a_person() {
            return draw(now);
        }
        let settled =
            now.state == self.last_state && matches!(now.state, State::Following | State::Blocked);
        if self.last_line.elapsed()
            >= if settled {
                FOLLOWING_LINE_INTERVAL
            } else {
                WORKING_LINE_INTERVAL
            }
        {
            let share =
                share_done(now).map_or(String::new(), |share| format!(" {:.0}%", share * 100.0));
            tracing::info!("{}{share}: {}", now.state, details(now));
            *self = Progress {
                last_line: Instant::now(),
                last_state: now.state,
            };
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        BAR.get().inspect(|bar| bar.finish_and_clear());
    }
}

fn draw(now: &Activity) {
    const STEPS: u64 = 1000;
    let bar = BAR.get_or_init(|| ProgressBar::new(STEPS));
    let share = share_done(now);
    let template = if share.is_some() {
        "{prefix} [{bar:24}] {percent}% {wide_msg}"
    } else {
        "{prefix}: {wide_msg}"
    };
    if let Ok(style) = ProgressStyle::with_template(template) {
        bar.set_style(style.progress_chars("=> "));
    }
    bar.set_message(details(now));
    bar.set_prefix(now.state.to_string());
    bar.set_position((share.unwrap_or(0.0) * STEPS as f64) as u64);
}

fn share_done(now: &Activity) -> Option<f64> {
    let working = matches!(
        now.state,
        State::Copying | State::CatchingUp | State::Verifying
    ) && now.total > 0;
    working.then(|| (now.done as f64 / now.total as f64).min(1.0))
}

fn details(now: &Activity) -> String {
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
