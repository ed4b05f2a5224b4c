//! The one progress bar, which shares standard error with the log.

use std::sync::OnceLock;

use indicatif::{ProgressBar, ProgressStyle};

const STEPS: u64 = 1000;

/// Made when it is first drawn.
static BAR: OnceLock<ProgressBar> = OnceLock::new();

/// Draws the bar, or only its words if it is not known which `share` of the work is done.
pub fn draw(prefix: String, share: Option<f64>, message: String) {
    let bar = BAR.get_or_init(|| ProgressBar::new(STEPS));
    let template = match share {
        Some(_) => "{prefix} [{bar:24}] {percent}% {wide_msg}",
        None => "{prefix}: {wide_msg}",
    };
    if let Ok(style) = ProgressStyle::with_template(template) {
        bar.set_style(style.progress_chars("=> "));
    }
    bar.set_message(message);
    bar.set_prefix(prefix);
    bar.set_position((share.unwrap_or(0.0) * STEPS as f64) as u64);
}

/// Takes the bar off the screen while something else is written.
pub fn suspend<T>(write: impl FnOnce() -> T) -> T {
    match BAR.get() {
        Some(bar) => bar.suspend(write),
        None => write(),
    }
}

/// Takes the bar off the screen for good.
pub fn clear() {
    if let Some(bar) = BAR.get() {
        bar.finish_and_clear();
    }
}
