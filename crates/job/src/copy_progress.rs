//! How far a PostgreSQL first copy has come.

use std::fmt;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

/// The speed of a shorter time would say little.
const SHORTEST_SAMPLE: Duration = Duration::from_secs(1);

/// The phases of a first copy, in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CopyPhase {
    #[default]
    Checks,
    Slot,
    Schema,
    Rows,
    Indexes,
    Constraints,
    Statistics,
}

impl fmt::Display for CopyPhase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            CopyPhase::Checks => "checking the servers",
            CopyPhase::Slot => "making the slot",
            CopyPhase::Schema => "making the schema",
            CopyPhase::Rows => "copying rows",
            CopyPhase::Indexes => "building indexes",
            CopyPhase::Constraints => "adding constraints",
            CopyPhase::Statistics => "gathering statistics",
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CopyProgress {
    pub phase: CopyPhase,
    /// The source's transaction whose end the new slot is waiting for.
    pub waiting_for: Option<String>,
    pub tables_done: u64,
    pub tables_total: u64,
    pub rows_copied: u64,
    /// These two are known only while rows are being copied.
    pub rows_per_second: Option<f64>,
    pub seconds_left: Option<f64>,
    /// When the rows began, and how many had been copied in an earlier phase.
    #[serde(skip)]
    rows_began: Option<(Instant, u64)>,
    /// A moment, and how far behind the target was then.
    #[serde(skip)]
    lag: Option<(Instant, f64)>,
}

impl CopyProgress {
    pub fn enter(&mut self, phase: CopyPhase, now: Instant) {
        self.phase = phase;
        self.rows_began = (phase == CopyPhase::Rows).then_some((now, self.rows_copied));
    }

    /// Says how far behind the target is at present. That grows until the copy ends.
    pub fn set_lag(&mut self, seconds: f64, now: Instant) {
        self.lag = Some((now, seconds));
    }

    pub(crate) fn lag_seconds(&self, now: Instant) -> f64 {
        self.lag.map_or(0.0, |(then, seconds)| {
            seconds + now.saturating_duration_since(then).as_secs_f64()
        })
    }

    /// Works out the speed and the time left, from how much of the phase's work is done.
    pub(crate) fn estimate(&mut self, done: u64, total: u64, now: Instant) {
        let Some((began, rows_before)) = self.rows_began else {
            return;
        };
        let elapsed = now.saturating_duration_since(began);
        if elapsed < SHORTEST_SAMPLE || done == 0 {
            return;
        }
        let seconds = elapsed.as_secs_f64();
        let rows = self.rows_copied.saturating_sub(rows_before);
        self.rows_per_second = Some(rows as f64 / seconds);
        self.seconds_left = Some(seconds * total.saturating_sub(done) as f64 / done as f64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_speed_and_the_time_left_are_those_of_the_present_phase() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let estimate = |progress: &CopyProgress, done, now| {
            let mut progress = progress.clone();
            progress.estimate(done, 100, now);
            progress.rows_per_second.zip(progress.seconds_left)
        };
        let mut progress = CopyProgress::default();
        progress.set_lag(5.0, at(0));
        progress.enter(CopyPhase::Rows, at(60));
        assert_eq!(estimate(&progress, 0, at(65)), None);
        progress.rows_copied = 500;
        assert_eq!(estimate(&progress, 25, at(70)), Some((50.0, 30.0)));
        progress.enter(CopyPhase::Indexes, at(80));
        assert_eq!(estimate(&progress, 25, at(90)), None);
        assert_eq!(progress.lag_seconds(at(90)), 95.0);
    }
}
