//! How long each slice of a backlog is, and what a second session could do for it.

use txferry_core::Position;

/// A backlog up to this size is read in one slice, and so nullified as one batch.
pub const WHOLE_BYTES: u64 = 48 << 20;
/// This bounds the source's temporary files, unless one transaction is larger.
pub const MAX_SLICE_BYTES: u64 = 512 << 20;
const FIRST_SLICE_BYTES: u64 = 5 << 20;
/// WAL that ends in this much without a commit has stopped within a long transaction.
const LONG_TRANSACTION_BYTES: u64 = 8 << 20;

/// What a second session could do for a slice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Help {
    /// `begun` is how much WAL a long transaction may have written before the slice.
    Preview { begun: u64 },
    /// It reads the first half, while the first session decodes the second.
    Halves,
}

/// Which side sets the pace.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Bottleneck {
    /// Nearly all is nullified, so the target has little to write.
    Decoding,
    /// The target may, and so it needs its events early.
    Either,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlicePlan {
    pub bytes: u64,
    pub help: Option<Help>,
}

impl SlicePlan {
    pub fn first(backlog_bytes: u64) -> Self {
        let bytes = if backlog_bytes <= WHOLE_BYTES {
            backlog_bytes
        } else {
            FIRST_SLICE_BYTES
        };
        Self { bytes, help: None }
    }

    /// `unfinished` is how much of the WAL so far may belong to a transaction that has not ended.
    pub fn following(&self, unfinished: u64, bottleneck: Bottleneck) -> Self {
        // A transaction that outlasts a slice is decoded again for the next, which must then reach
        // far.
        if unfinished >= LONG_TRANSACTION_BYTES {
            return Self {
                bytes: MAX_SLICE_BYTES.max(self.bytes * 4),
                help: (self.bytes < MAX_SLICE_BYTES).then_some(Help::Preview { begun: unfinished }),
            };
        }
        match bottleneck {
            Bottleneck::Decoding => Self {
                bytes: MAX_SLICE_BYTES,
                help: Some(Help::Halves),
            },
            Bottleneck::Either => Self {
                bytes: MAX_SLICE_BYTES.min(self.bytes * 3),
                help: None,
            },
        }
    }

    /// For a slot whose restart point is held back, so that each call reads much WAL again.
    pub fn in_fewest_calls(self) -> Self {
        Self {
            bytes: self.bytes.max(MAX_SLICE_BYTES),
            help: self.help.filter(|help| *help != Help::Halves),
        }
    }

    /// A slice takes a small rest of the backlog with it.
    pub fn end(&self, from: Position, goal: Position) -> Position {
        if goal.0 - from.0 < self.bytes + self.bytes / 2 {
            return goal;
        }
        Position(from.0 + self.bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::Bottleneck::{Decoding, Either};
    use super::*;

    fn plan(megabytes: u64, help: Option<Help>) -> SlicePlan {
        let bytes = megabytes << 20;
        SlicePlan { bytes, help }
    }

    #[test]
    fn a_slice_follows_from_how_the_last_one_ended() {
        let preview = Some(Help::Preview { begun: 20 << 20 });
        let cases = [
            (5, 0, Either, plan(15, None)),
            (405, 0, Either, plan(512, None)),
            (15, 0, Decoding, plan(512, Some(Help::Halves))),
            (15, 20, Either, plan(512, preview)),
            (15, 20, Decoding, plan(512, preview)),
            (512, 512, Decoding, plan(2048, None)),
        ];
        for (last, unfinished, bottleneck, wanted) in cases {
            let next = plan(last, None).following(unfinished << 20, bottleneck);
            assert_eq!(next, wanted, "after {last} MB");
        }
    }

    #[test]
    fn no_slice_passes_the_goal_or_leaves_a_small_rest() {
        let end = |goal: u64| plan(10, None).end(Position(0), Position(goal << 20)).0 >> 20;
        assert_eq!([3, 14, 15].map(end), [3, 14, 10]);
    }
}
