//! When a `run` looks for what no event tells.

use std::time::{Duration, Instant};

use crate::capture::Scan;
use crate::model::TableName;

/// The scans that repeat, the widest first. Each has its shortest pause, and a factor: the pause
/// is at least so many times as long as the last such scan took.
const REPEATED: [(Scan, Duration, u32); 2] = [
    (Scan::All, Duration::from_secs(300), 100),
    (Scan::Unlogged, Duration::from_secs(10), 10),
];

pub struct Scans {
    /// When each of [`REPEATED`] is due.
    due_at: [Instant; 2],
    /// The scan that is under way, or [`Scan::None`].
    pub current: Scan,
    /// The last table that it has passed.
    pub after: Option<TableName>,
    started: Instant,
}

impl Scans {
    /// The first scan is due at once, unless the caller is about to read every table anyway.
    pub fn new(reads_all: bool) -> Self {
        let now = Instant::now();
        Self {
            due_at: REPEATED.map(|(_, pause, _)| now + pause),
            current: if reads_all { Scan::None } else { Scan::All },
            after: None,
            started: now,
        }
    }

    pub fn is_under_way(&self) -> bool {
        self.current != Scan::None
    }

    pub fn next_at(&self) -> Instant {
        self.due_at[0].min(self.due_at[1])
    }

    pub fn start_if_due(&mut self) {
        let now = Instant::now();
        let mut scans = REPEATED.iter().zip(self.due_at);
        if let Some(((scan, ..), _)) = scans
            .find(|(_, at)| *at <= now)
            .filter(|_| !self.is_under_way())
        {
            self.current = *scan;
        }
        if self.after.is_none() {
            self.started = now;
        }
    }

    /// Notes a batch of the current scan, which has more to do `after` a table or has finished.
    pub fn advance(&mut self, after: Option<TableName>) {
        self.after = after;
        if self.after.is_some() {
            return;
        }
        let finished = std::mem::replace(&mut self.current, Scan::None);
        for ((scan, pause, factor), due_at) in REPEATED.into_iter().zip(&mut self.due_at) {
            if scan == finished {
                *due_at = Instant::now() + pause.max(self.started.elapsed() * factor);
            } else if scan < finished {
                *due_at = Instant::now() + pause;
            }
        }
    }
}
