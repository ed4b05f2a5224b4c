//! Who holds the changes that the target still lacks: the source, or the local log.
//!
//! The source discards what is confirmed to it. Normally that is only what the target has
//! committed, so that losing the log is harmless. When the target is down or far behind, the
//! source's disk would fill, and the log takes over.

use std::time::Duration;

use txferry_core::Position;

use crate::sequencer::Checkpoint;

/// Whether to sync the log and confirm its position, rather than the target's.
pub fn log_takes_over(target_down_for: Option<Duration>, unloaded_bytes: u64) -> bool {
    const OUTAGE: Duration = Duration::from_secs(5);
    const FAR_BEHIND_BYTES: u64 = 1 << 30;
    target_down_for.is_some_and(|down| down > OUTAGE) || unloaded_bytes > FAR_BEHIND_BYTES
}

/// A log holds every transaction that ends after its `floor`, up to its `position`.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    pub floor: Position,
    pub position: Position,
}

/// How a new process goes on. Each position is the one to ask the source for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// The log holds what the source has discarded.
    KeepLog(Position),
    /// The source still has everything, so the log is emptied.
    ResetLog(Position),
    /// Neither has all that the target needs.
    Gap,
}

/// `log` is `None` if there is none of this source.
pub fn start(target: Checkpoint, confirmed: Position, log: Option<Extent>) -> Start {
    match log.filter(|log| log.floor <= target.position && confirmed <= log.position) {
        Some(log) if confirmed > target.resume => Start::KeepLog(log.position),
        // Past `resume`, only prepared transactions are missing, and the target may have those.
        _ if confirmed <= target.position => Start::ResetLog(target.resume.max(confirmed)),
        _ => Start::Gap,
    }
}
