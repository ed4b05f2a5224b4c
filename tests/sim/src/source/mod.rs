//! A source with concurrent sessions, savepoints and prepared transactions.

pub mod decoder;
mod messages;
pub mod records;
mod statements;

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use txferry_core::{Position, SourceTxnId};
use txferry_stream::payload::Time;

use self::messages::Change;
use self::statements::Author;
use crate::database::{Database, Operation};

const MAX_SESSIONS: usize = 4;

/// An entry's position is its index plus one.
struct WalEntry {
    xid: u32,
    time: Time,
    record: WalRecord,
}

enum WalRecord {
    Change { subxid: u32, change: Change },
    RollBack { subxid: u32 },
    Prepare,
    Commit,
    Abort,
}

struct Txn {
    /// Each with its subtransaction. They are the transaction's locks too.
    operations: Vec<(u32, Operation)>,
    /// The transaction's own xid, outside a savepoint.
    subxid: u32,
    is_prepared: bool,
}

impl Txn {
    fn operations(&self) -> impl Iterator<Item = &Operation> {
        self.operations.iter().map(|(_, operation)| operation)
    }
}

/// What the sessions may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Traffic {
    Busy,
    /// As `Busy`, but prepared transactions are forgotten and do not end.
    PreparesStay,
    /// Transactions only end.
    WindingDown,
}

#[derive(Default)]
pub struct Source {
    wal: Vec<WalEntry>,
    open: BTreeMap<u32, Txn>,
    last_xid: u32,
    author: Author,
    committed: Database,
    /// The state after each commit, by its position.
    history: BTreeMap<Position, Database>,
    commits: BTreeMap<u32, Position>,
    aborted: BTreeSet<u32>,
    /// The slot's position.
    pub confirmed: Position,
}

impl Source {
    pub fn head(&self) -> Position {
        Position(self.wal.len() as u64)
    }

    /// What had been committed at this position.
    pub fn state_at(&self, position: Position) -> Database {
        let last = self.history.range(..=position).next_back();
        last.map(|(_, state)| state.clone()).unwrap_or_default()
    }

    /// Whether a transaction that was prepared at `from` has committed by `to`.
    pub fn has_prepare_across(&self, from: Position, to: Position) -> bool {
        let earlier = self.wal[..from.0 as usize].iter();
        earlier
            .filter(|entry| matches!(entry.record, WalRecord::Prepare))
            .filter_map(|entry| self.commits.get(&entry.xid))
            .any(|commit| from < *commit && *commit <= to)
    }

    pub fn open_txns(&self) -> Vec<u32> {
        self.open.keys().copied().collect()
    }

    /// The OID that the next new table is likely to get.
    pub fn next_table(&self) -> u32 {
        self.author.next_table()
    }

    pub fn commit_position(&self, txn: SourceTxnId) -> Option<Position> {
        self.commits.get(&(txn.0 as u32)).copied()
    }

    /// The position of the last commit up to this position.
    pub fn last_commit_by(&self, position: Position) -> Position {
        let last = self.history.range(..=position).next_back();
        last.map_or(Position(0), |(commit, _)| *commit)
    }

    /// The time of the first commit after this position.
    pub fn next_commit_time(&self, position: Position) -> Option<Time> {
        let (commit, _) = self.history.range(Position(position.0 + 1)..).next()?;
        Some(self.wal[commit.0 as usize - 1].time)
    }

    pub fn has_aborted(&self, xid: u32) -> bool {
        self.aborted.contains(&xid)
    }

    pub fn has_prepared(&self) -> bool {
        self.open.values().any(|txn| txn.is_prepared)
    }

    pub fn is_idle(&self) -> bool {
        self.open.is_empty()
    }

    fn new_xid(&mut self) -> u32 {
        self.last_xid += 1;
        self.last_xid
    }

    /// One statement of one session.
    pub fn step(&mut self, rng: &mut Rng, time: Time, traffic: Traffic) {
        if traffic != Traffic::WindingDown && self.open.len() < MAX_SESSIONS && rng.u8(..4) == 0 {
            let xid = self.new_xid();
            self.open.insert(
                xid,
                Txn {
                    operations: Vec::new(),
                    subxid: xid,
                    is_prepared: false,
                },
            );
        }
        let may_act =
            |(_, txn): &(&u32, &Txn)| !txn.is_prepared || traffic != Traffic::PreparesStay;
        let xids: Vec<u32> = self
            .open
            .iter()
            .filter(may_act)
            .map(|(xid, _)| *xid)
            .collect();
        let Some(xid) = rng.choice(xids) else { return };
        let txn = self.open.remove(&xid).expect("it was just chosen");
        let only_ends = traffic == Traffic::WindingDown || txn.is_prepared;
        match rng.u8(if only_ends { 0..4 } else { 0..32 }) {
            0 => {
                self.log(xid, time, WalRecord::Abort);
                self.aborted.insert(xid);
            }
            1..=3 => {
                self.log(xid, time, WalRecord::Commit);
                self.committed = self.committed.with(txn.operations());
                self.history.insert(self.head(), self.committed.clone());
                self.commits.insert(xid, self.head());
            }
            _ => self.go_on(rng, time, xid, txn),
        }
    }

    fn go_on(&mut self, rng: &mut Rng, time: Time, xid: u32, mut txn: Txn) {
        match rng.u8(..28) {
            0 => {
                self.log(xid, time, WalRecord::Prepare);
                txn.is_prepared = true;
            }
            1..=3 => txn.subxid = self.new_xid(),
            4 | 5 if txn.subxid != xid => {
                let subxid = txn.subxid;
                self.log(xid, time, WalRecord::RollBack { subxid });
                txn.operations.retain(|(made_by, _)| *made_by != subxid);
                txn.subxid = xid;
            }
            _ => self.run_statement(rng, time, xid, &mut txn),
        }
        self.open.insert(xid, txn);
    }

    /// A statement that would wait for a lock, or would fail, is left out.
    fn run_statement(&mut self, rng: &mut Rng, time: Time, xid: u32, txn: &mut Txn) {
        let mut state = self.committed.with(txn.operations());
        let statement = self.author.statement(rng, &state);
        let operations = statement.operations();
        for operation in &operations {
            let mut held = self.open.values().flat_map(Txn::operations);
            if held.any(|held| held.conflicts_with(operation)) || state.apply(operation).is_err() {
                return;
            }
        }
        let subxid = txn.subxid;
        txn.operations
            .extend(operations.into_iter().map(|operation| (subxid, operation)));
        for change in statement.changes {
            self.log(xid, time, WalRecord::Change { subxid, change });
        }
    }

    fn log(&mut self, xid: u32, time: Time, record: WalRecord) {
        self.wal.push(WalEntry { xid, time, record });
    }
}
