//! One connection's reading of the WAL, with the habits of PostgreSQL's: it streams some
//! transactions while they are open, sends them again after a reconnect, and does not mention every
//! abort.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use fastrand::Rng;
use txferry_core::Position;

use super::messages::{self, Change, End};
use super::{Source, WalRecord};

pub struct Decoder {
    /// How many records have been read.
    read: usize,
    /// Each open transaction's changes that were not sent yet, with their subtransactions.
    held: BTreeMap<u32, Vec<(u32, Change)>>,
    streamed: BTreeSet<u32>,
    prepared: BTreeSet<u32>,
    /// The messages that are on their way.
    out: VecDeque<Vec<u8>>,
}

impl Decoder {
    /// What was prepared or ended up to `start` is not sent.
    pub fn new(source: &Source, start: Position) -> Self {
        let mut decoder = Self {
            read: start.0 as usize,
            held: BTreeMap::new(),
            streamed: BTreeSet::new(),
            prepared: BTreeSet::new(),
            out: VecDeque::new(),
        };
        for entry in &source.wal[..decoder.read] {
            match &entry.record {
                WalRecord::Change { .. } | WalRecord::RollBack { .. } => {
                    decoder.hold(entry.xid, &entry.record)
                }
                WalRecord::Prepare => {
                    decoder.held.remove(&entry.xid);
                    decoder.prepared.insert(entry.xid);
                }
                WalRecord::Commit | WalRecord::Abort => {
                    decoder.held.remove(&entry.xid);
                    decoder.prepared.remove(&entry.xid);
                }
            }
        }
        decoder
    }

    /// Returns `None` at the head of the WAL.
    pub fn next_message(&mut self, source: &Source, rng: &mut Rng) -> Option<Vec<u8>> {
        while self.out.is_empty() && self.read < source.wal.len() {
            self.decode(source, rng);
        }
        self.out.pop_front()
    }

    fn hold(&mut self, xid: u32, record: &WalRecord) {
        let held = self.held.entry(xid).or_default();
        match record {
            WalRecord::Change { subxid, change } => held.push((*subxid, change.clone())),
            WalRecord::RollBack { subxid } => held.retain(|(held, _)| held != subxid),
            _ => {}
        }
    }

    fn decode(&mut self, source: &Source, rng: &mut Rng) {
        let entry = &source.wal[self.read];
        self.read += 1;
        let xid = entry.xid;
        let end = End {
            xid,
            position: Position(self.read as u64),
            time: entry.time,
        };
        match &entry.record {
            WalRecord::Change { .. } => {
                self.hold(xid, &entry.record);
                if rng.u8(..3) == 0 {
                    self.stream(xid);
                }
            }
            WalRecord::RollBack { subxid } => {
                self.hold(xid, &entry.record);
                if self.streamed.contains(&xid) {
                    self.out.push_back(messages::stream_abort(xid, *subxid));
                }
            }
            WalRecord::Prepare => {
                // A prepared transaction that has been rolled back by now may lack changes.
                if source.has_aborted(xid) && rng.bool() {
                    self.held.remove(&xid);
                }
                self.prepare(end);
            }
            WalRecord::Commit => self.commit(end),
            WalRecord::Abort => {
                self.held.remove(&xid);
                if self.prepared.remove(&xid) {
                    self.out.push_back(end.rollback_prepared());
                } else if self.streamed.remove(&xid) && rng.bool() {
                    self.out.push_back(messages::stream_abort(xid, xid));
                }
            }
        }
    }

    fn prepare(&mut self, end: End) {
        self.prepared.insert(end.xid);
        if self.streamed.contains(&end.xid) {
            self.stream(end.xid);
            self.streamed.remove(&end.xid);
            self.out.push_back(end.two_phase(b'p'));
        } else {
            self.out.push_back(end.begin_prepare());
            self.send_held(end.xid);
            self.out.push_back(end.two_phase(b'P'));
        }
    }

    fn commit(&mut self, end: End) {
        if self.prepared.remove(&end.xid) {
            self.out.push_back(end.two_phase(b'K'));
        } else if self.streamed.contains(&end.xid) {
            self.stream(end.xid);
            self.streamed.remove(&end.xid);
            self.out.push_back(end.stream_commit());
        } else {
            self.out.push_back(end.begin());
            self.send_held(end.xid);
            self.out.push_back(end.commit());
        }
    }

    fn stream(&mut self, xid: u32) {
        let is_first = self.streamed.insert(xid);
        self.out.push_back(messages::stream_start(xid, is_first));
        self.send_held(xid);
        self.out.push_back(messages::stream_stop());
    }

    fn send_held(&mut self, xid: u32) {
        let is_stream = self.streamed.contains(&xid);
        let mut described = None;
        for (subxid, change) in self.held.remove(&xid).unwrap_or_default() {
            let stream_xid = is_stream.then_some(subxid);
            if let Some(relation) = change.relation
                && described.as_ref() != Some(&relation)
            {
                self.out.push_back(relation.encode(stream_xid));
                described = Some(relation);
            }
            self.out.push_back(change.content.encode(stream_xid));
        }
    }
}
