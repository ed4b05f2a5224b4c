//! What a running replication says about itself. Back ends write here; progress bars, metrics and
//! `status` read.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use txferry_core::nullify::{Rule, Tally};

use crate::{CopyProgress, MapEntry};

const MAX_TABLES: usize = 100_000;
const OTHER_TABLES: &str = "(others)";

/// What a replication is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Copying,
    CatchingUp,
    Following,
    Blocked,
    /// The target is the application's, and nothing is written there.
    CutOver,
    /// Only `verify` is ever in this state.
    Verifying,
    #[default]
    Stopped,
}

impl State {
    /// The state of several replications together: that of the one which most needs attention.
    pub fn worst(states: impl IntoIterator<Item = State>) -> State {
        let urgency = |state: &State| match state {
            State::CutOver => 0,
            State::Following => 1,
            State::Verifying | State::CatchingUp => 2,
            State::Copying => 3,
            State::Stopped => 4,
            State::Blocked => 5,
        };
        states.into_iter().max_by_key(urgency).unwrap_or_default()
    }
}

impl std::fmt::Display for State {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            State::Copying => "copying",
            State::CatchingUp => "catching up",
            State::Following => "following",
            State::Blocked => "blocked",
            State::CutOver => "cut over",
            State::Verifying => "verifying",
            State::Stopped => "stopped",
        })
    }
}

/// How far one table has got.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TableProgress {
    pub name: String,
    /// How much of the first copy is done. The total is an estimate.
    pub bytes_copied: u64,
    pub bytes_total: u64,
    pub copied: bool,
    /// Net changes written since this process started.
    pub changes_applied: u64,
}

impl TableProgress {
    pub fn is_copying(&self) -> bool {
        !self.copied && self.bytes_total > 0
    }
}

/// What a replication is doing and has done. The counts are those of this process.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Activity {
    pub state: State,
    pub events_read: u64,
    pub events_nullified: BTreeMap<Rule, u64>,
    pub decodes_cut_short: u64,
    pub lag_seconds: f64,
    /// The work in hand while copying or catching up. It is in bytes, except in those phases of
    /// a first copy that move no rows.
    pub done: u64,
    pub total: u64,
    pub copy: Option<CopyProgress>,
    pub last_error: Option<String>,
    pub blocked_by: Option<String>,
    pub open_txns: Vec<MapEntry>,
    pub tables: BTreeMap<String, TableProgress>,
    /// Whether a backlog is being loaded over several connections.
    pub mixed_commits: bool,
    /// The replication has been reversed, so the way back may be using its state folder.
    #[serde(skip)]
    pub has_left_folder: bool,
}

impl Activity {
    /// Adds one batch to the counts.
    pub fn count(&mut self, events_read: u64, nullified: &Tally) {
        self.events_read += events_read;
        for (rule, events) in nullified.by_rule().filter(|(_, events)| *events > 0) {
            *self.events_nullified.entry(rule).or_default() += events;
        }
    }

    /// The progress of one table. A source can go on making and dropping tables for ever, so those
    /// past a limit share one entry.
    pub fn table(&mut self, name: &str) -> &mut TableProgress {
        let name = if self.tables.len() < MAX_TABLES || self.tables.contains_key(name) {
            name
        } else {
            OTHER_TABLES
        };
        self.tables
            .entry(name.to_owned())
            .or_insert_with(|| TableProgress {
                name: name.to_owned(),
                ..Default::default()
            })
    }
}

/// The [`Activity`] that the threads of a job share.
#[derive(Clone, Debug, Default)]
pub struct Monitor(Arc<Mutex<Activity>>);

impl Monitor {
    pub fn update<T>(&self, change: impl FnOnce(&mut Activity) -> T) -> T {
        change(&mut self.0.lock())
    }

    /// A copy of the activity as it is now.
    pub fn snapshot(&self) -> Activity {
        let mut activity = self.0.lock().clone();
        if let Some(copy) = &mut activity.copy {
            let now = Instant::now();
            copy.estimate(activity.done, activity.total, now);
            activity.lag_seconds = copy.lag_seconds(now);
        }
        activity
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tables_past_the_limit_are_counted_together() {
        let mut now = Activity::default();
        for number in (0..MAX_TABLES + 5).chain([0]) {
            now.table(&format!("s.t{number}")).changes_applied += 1;
        }
        assert_eq!(now.tables.len(), MAX_TABLES + 1);
        assert_eq!(
            [OTHER_TABLES, "s.t0"].map(|name| now.tables[name].changes_applied),
            [5, 2]
        );
    }
}
