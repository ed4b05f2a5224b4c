//! What the loader does next, as a pure function of a small state.
//!
//! The more of the log a batch spans, the more of it is nullified. So the loader waits for more
//! events while the source has them ready, and loads at once when the source would keep it waiting.

use crate::tuning::Tuning;

/// How the events that have been read relate to those that are still to come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// More of a backlog follows at once.
    Backlog,
    /// A whole slice of a backlog has been read, and the source is decoding the next one.
    SliceRead,
    /// The capture is at the head of the source.
    Live,
    /// The capture has no connection to the source.
    Disconnected,
    /// The last event has been read.
    Finished,
}

/// Where the events come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Input {
    Source,
    /// A dump is all there from the start, so nothing is gained by loading early.
    Dump,
}

/// What has been read and not loaded yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Waiting {
    /// Rows alone, or anything at all if the nullifier is off.
    Rows,
    /// An event on a whole object, which the rest of a backlog may make pointless.
    ObjectEvents,
    /// As much as the loader may read ahead.
    Full,
}

#[derive(Clone, Copy, Debug)]
pub struct Situation {
    pub phase: Phase,
    pub input: Input,
    pub waiting: Waiting,
    pub waiting_bytes: u64,
}

/// Which transactions are loaded before their commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Streaming {
    /// An open transaction of this size gets a streaming worker. With `None`, none does.
    pub min_bytes: Option<u64>,
    /// Whether a transaction that is prepared on the source is prepared on the target too.
    pub prepares: bool,
}

impl Streaming {
    pub const NOTHING: Self = Self {
        min_bytes: None,
        prepares: false,
    };
}

impl Situation {
    /// Whether to load the waiting batches now.
    pub fn should_load(&self, tuning: &Tuning) -> bool {
        let enough_bytes = match (self.phase, self.input, self.waiting) {
            (_, _, Waiting::Full) => 0,
            (Phase::Live | Phase::Disconnected | Phase::Finished, _, _) => 0,
            (_, Input::Dump, _) => tuning.max_read_ahead_bytes,
            (_, Input::Source, Waiting::ObjectEvents) => tuning.backlog_object_batch_bytes,
            (Phase::SliceRead, Input::Source, Waiting::Rows) => 0,
            (Phase::Backlog, Input::Source, Waiting::Rows) => tuning.backlog_batch_bytes,
        };
        self.waiting_bytes >= enough_bytes
    }

    /// Which transactions to start on, once every commit that has been read is loaded.
    pub fn streaming(&self, tuning: &Tuning) -> Streaming {
        let min_bytes = match (self.phase, self.input, self.waiting) {
            (Phase::Finished, _, _) | (_, Input::Dump, _) => None,
            (Phase::Live, _, _) => Some(tuning.streaming_bytes),
            (Phase::Backlog | Phase::SliceRead, _, Waiting::ObjectEvents) => {
                Some(tuning.backlog_object_batch_bytes)
            }
            // The target would be idle while the source decodes.
            (Phase::SliceRead, _, _) => Some(tuning.streaming_bytes),
            _ => Some(tuning.streaming_bytes_in_backlog),
        };
        // In a backlog, a prepared transaction has most likely ended already.
        let prepares = matches!(self.phase, Phase::Live | Phase::Finished);
        Streaming {
            min_bytes,
            prepares,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Input::{Dump, Source};
    use super::Phase::{Backlog, Disconnected, Finished, Live, SliceRead};
    use super::Waiting::{Full, ObjectEvents, Rows};
    use super::*;

    fn situation(phase: Phase, input: Input, waiting: Waiting, megabytes: u64) -> Situation {
        let waiting_bytes = megabytes << 20;
        Situation {
            phase,
            input,
            waiting,
            waiting_bytes,
        }
    }

    #[test]
    fn a_batch_waits_only_while_more_events_are_at_hand() {
        let cases = [
            (Live, Source, Rows, 0, true),
            (Live, Source, ObjectEvents, 0, true),
            (Disconnected, Source, ObjectEvents, 0, true),
            (Finished, Source, ObjectEvents, 0, true),
            (Finished, Dump, Rows, 0, true),
            (Backlog, Source, Rows, 23, false),
            (Backlog, Source, Rows, 24, true),
            (Backlog, Source, ObjectEvents, 511, false),
            (Backlog, Source, ObjectEvents, 512, true),
            (Backlog, Source, Full, 0, true),
            (SliceRead, Source, Rows, 0, true),
            (SliceRead, Source, ObjectEvents, 511, false),
            (SliceRead, Source, ObjectEvents, 512, true),
            (Backlog, Dump, ObjectEvents, 2047, false),
            (Backlog, Dump, Rows, 2048, true),
            (Backlog, Dump, Full, 0, true),
        ];
        for (phase, input, waiting, megabytes, loads) in cases {
            let situation = situation(phase, input, waiting, megabytes);
            assert_eq!(
                situation.should_load(&Tuning::default()),
                loads,
                "{situation:?}"
            );
        }
    }

    #[test]
    fn a_transaction_is_streamed_sooner_the_nearer_the_head_of_the_source() {
        let cases = [
            (Live, Source, ObjectEvents, Some(1), true),
            (Backlog, Source, Rows, Some(16), false),
            (SliceRead, Source, Rows, Some(1), false),
            (SliceRead, Source, ObjectEvents, Some(512), false),
            (Disconnected, Source, ObjectEvents, Some(16), false),
            (Finished, Source, Rows, None, true),
            (Backlog, Dump, Rows, None, false),
            (Finished, Dump, Rows, None, true),
        ];
        for (phase, input, waiting, megabytes, prepares) in cases {
            let situation = situation(phase, input, waiting, 0);
            let min_bytes = megabytes.map(|megabytes: u64| megabytes << 20);
            let wanted = Streaming {
                min_bytes,
                prepares,
            };
            assert_eq!(
                situation.streaming(&Tuning::default()),
                wanted,
                "{situation:?}"
            );
        }
    }
}
