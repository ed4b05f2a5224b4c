//! What tells one history of the source from another.
//!
//! A promoted standby, a restored disk and a clone all have the source's identity, and use its
//! positions again for other commits. The slot is part of what is copied, and txferry confirms only
//! what it has read. So up to the slot's position two histories agree. Past it, they agree as far as
//! the source sends the same commit again, to the byte and the microsecond.

use serde::{Deserialize, Serialize};
use txferry_core::event::{Event, Kind};
use txferry_core::{EventId, Position, Result};
use txferry_log::Log;

use crate::payload::{OWN_TXN, Time};

/// One run of a server, on one timeline. Its history only grows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Incarnation {
    /// When the server was started.
    pub started_at: Time,
    pub timeline: u32,
}

/// The end of one of the source's transactions. The default stands for none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Landmark {
    pub position: Position,
    pub time: Time,
}

impl Landmark {
    #[inline]
    pub fn of(event: &Event) -> Self {
        Self {
            position: event.position,
            time: Time::of(event),
        }
    }

    /// The place where a slot was made. No commit matches it, so a source must have that slot.
    pub fn of_slot(position: Position) -> Self {
        Self {
            position,
            time: Time::default(),
        }
    }
}

/// How a history that has been read ends.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Trail {
    /// The last transaction that the source must have.
    pub last: Landmark,
    /// Later ones that held nothing to replicate. The source may have lost them.
    pub empty: Vec<Landmark>,
    /// No other transaction may end up to here.
    pub end: Position,
}

impl Trail {
    /// A trail that says nothing of what follows `last`.
    pub fn up_to(last: Landmark) -> Self {
        Self {
            last,
            empty: Vec::new(),
            end: last.position,
        }
    }

    /// The end of a log, as far as it lies past the slot's position `confirmed`.
    pub fn of_log(log: &Log, confirmed: Position) -> Result<Self> {
        /// Only the source's last commit has to be among them, so the newest are enough.
        const MAX_EMPTY: usize = 100_000;
        let mut trail = Self {
            end: log.position(),
            ..Self::default()
        };
        let mut end = log.next_id();
        let mut is_complete = false;
        while !is_complete && end > log.first_id() {
            let Some(frame) = log.frame(EventId(end.0 - 1))? else {
                break;
            };
            for event in frame.events() {
                let (_, event) = event?;
                let landmark = Landmark::of(&event);
                match event.kind {
                    _ if event.position == Position(0) => {}
                    // A prepare that was logged again stands after later commits.
                    Kind::PrepareTxn => trail.last = trail.last.max(landmark),
                    Kind::CommitTxn | Kind::AbortTxn if event.txn != OWN_TXN => {
                        trail.last = trail.last.max(landmark);
                        is_complete = true;
                    }
                    _ if event.position <= confirmed => is_complete = true,
                    _ if trail.empty.len() < MAX_EMPTY => trail.empty.push(landmark),
                    _ => {}
                }
            }
            end = frame.first;
        }
        let last = trail.last;
        trail.empty.retain(|landmark| *landmark > last);
        Ok(trail)
    }

    /// Whether a source has this history. `sent` is the last transaction up to [`Trail::end`] that
    /// it sends from the slot's position `confirmed`.
    pub fn is_matched_by(&self, sent: Option<Landmark>, confirmed: Position) -> bool {
        match sent {
            Some(sent) => sent == self.last || self.empty.contains(&sent),
            None => self.last.position <= confirmed,
        }
    }
}

#[cfg(test)]
mod tests {
    use txferry_core::SourceTxnId;
    use txferry_core::event::Block;
    use txferry_log::Limits;

    use super::*;

    fn landmark(position: u64, time: i64) -> Landmark {
        Landmark {
            position: Position(position),
            time: Time(time),
        }
    }

    #[test]
    fn a_source_must_send_the_last_commit_of_the_log_and_no_unknown_one_after_it() {
        let folder = tempfile::tempdir().unwrap();
        let log = Log::open(folder.path(), Limits::default()).unwrap();
        log.reset("origin", EventId(1), Position(10)).unwrap();
        for (kind, txn, position) in [
            (Kind::CommitTxn, 7, 20),
            (Kind::CommitTxn, 8, 30),
            (Kind::PrepareTxn, 6, 15),
            (Kind::Progress, 0, 40),
        ] {
            let mut block = Block::default();
            block.push(Event {
                position: Position(position),
                payload: &(position as i64 + 1).to_be_bytes(),
                ..Event::new(kind, SourceTxnId(txn))
            });
            log.append(&block).unwrap();
        }
        let trail = Trail::of_log(&log, Position(10)).unwrap();
        assert_eq!((trail.last, trail.end), (landmark(30, 31), Position(40)));

        let matches = |sent, confirmed| trail.is_matched_by(sent, Position(confirmed));
        assert!(matches(Some(landmark(30, 31)), 10));
        assert!(matches(Some(landmark(40, 41)), 10));
        assert!(matches(None, 30));
        assert!(!matches(None, 10));
        assert!(!matches(Some(landmark(20, 21)), 10));
        assert!(!matches(Some(landmark(30, 99)), 10));
        assert!(!matches(Some(landmark(35, 36)), 30));
    }
}
