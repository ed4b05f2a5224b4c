//! A source with concurrent transactions, and a decoder with the habits of PostgreSQL's: it streams
//! some transactions while they are open, sends them again after a reconnect, and does not mention
//! every abort.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use txferry_core::event::{Block, Event, Kind};
use txferry_core::{ObjectId, Position, SourceTxnId};

use crate::data::{Change, Database};

#[derive(Clone, Copy, Debug)]
struct Write {
    subtxn: u64,
    table: u64,
    change: Change,
}

/// A record's position is its index plus one.
#[derive(Clone, Copy, Debug)]
enum Record {
    Write(Write),
    RollBack { subtxn: u64 },
    End(Kind),
}

#[derive(Default)]
struct Txn {
    writes: Vec<Write>,
    locks: BTreeSet<u64>,
    subtxn: u64,
    prepared: bool,
}

#[derive(Default)]
pub struct Source {
    wal: Vec<(u64, Record)>,
    open: BTreeMap<u64, Txn>,
    last_id: u64,
    committed: Database,
    /// The state after each commit, by its position.
    history: BTreeMap<u64, Database>,
    pub commits: BTreeMap<u64, Position>,
    aborted: BTreeSet<u64>,
    pub confirmed: Position,
}

impl Source {
    pub fn head(&self) -> Position {
        Position(self.wal.len() as u64)
    }

    pub fn state_at(&self, position: Position) -> Database {
        self.history
            .range(..=position.0)
            .next_back()
            .map(|(_, state)| state.clone())
            .unwrap_or_default()
    }

    /// Whether a transaction had aborted by `position`, wholly or in part.
    pub fn was_doomed_at(&self, txn: u64, position: Position) -> bool {
        let mut records = (1..).zip(&self.wal).filter(|(_, (id, _))| *id == txn);
        records.any(|(at, (_, record))| {
            at <= position.0
                && matches!(
                    record,
                    Record::RollBack { .. } | Record::End(Kind::AbortTxn)
                )
        })
    }

    pub fn is_idle(&self) -> bool {
        self.open.is_empty()
    }

    fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// One statement of one session. When `winding_down`, transactions only end.
    pub fn step(&mut self, rng: &mut Rng, winding_down: bool) {
        if !winding_down && self.open.len() < 3 && rng.u8(..4) == 0 {
            let id = self.new_id();
            self.open.insert(id, Txn::default());
        }
        let Some(id) = rng.choice(self.open.keys().copied()) else {
            return;
        };
        let fresh_id = self.new_id();
        let Some(mut txn) = self.open.remove(&id) else {
            return;
        };
        let record = match rng.u8(if winding_down || txn.prepared {
            0..4
        } else {
            0..26
        }) {
            0 => Some(Record::End(Kind::AbortTxn)),
            1..=3 => Some(Record::End(Kind::CommitTxn)),
            4 => Some(Record::End(Kind::PrepareTxn)),
            5 | 6 => {
                txn.subtxn = fresh_id;
                None
            }
            7 if txn.subtxn != 0 => Some(Record::RollBack {
                subtxn: std::mem::take(&mut txn.subtxn),
            }),
            _ => self
                .choose_write(rng, &mut txn, fresh_id)
                .map(Record::Write),
        };
        self.wal.extend(record.map(|record| (id, record)));
        match record {
            Some(Record::End(Kind::CommitTxn)) => {
                self.committed = self.seen_by(&txn);
                self.history.insert(self.head().0, self.committed.clone());
                self.commits.insert(id, self.head());
                return;
            }
            Some(Record::End(Kind::AbortTxn)) => {
                self.aborted.insert(id);
                return;
            }
            Some(Record::End(_)) => txn.prepared = true,
            Some(Record::RollBack { subtxn }) => txn.writes.retain(|write| write.subtxn != subtxn),
            Some(Record::Write(write)) => txn.writes.push(write),
            None => {}
        }
        self.open.insert(id, txn);
    }

    fn seen_by(&self, txn: &Txn) -> Database {
        let mut state = self.committed.clone();
        txn.writes.iter().for_each(|write| {
            state
                .apply(write.table, write.change)
                .expect("it was possible once")
        });
        state
    }

    fn choose_write(&self, rng: &mut Rng, txn: &mut Txn, fresh_id: u64) -> Option<Write> {
        let state = self.seen_by(txn);
        let is_free = |table: &u64| self.open.values().all(|other| !other.locks.contains(table));
        let free: Vec<u64> = state.tables.keys().copied().filter(is_free).collect();
        let (table, change) = match rng
            .choice(free)
            .filter(|_| state.tables.len() > 3 || rng.u8(..4) > 0)
        {
            None => (fresh_id, Change::Create),
            Some(id) => {
                let (table, key, other) = (&state.tables[&id], rng.u8(..4), rng.u8(..4));
                let (shape, old) = (table.shape, table.rows.contains_key(&key).then_some(key));
                let new_key = if table.rows.contains_key(&other) {
                    key
                } else {
                    other
                };
                let change = match rng.u8(..16) {
                    0 => Change::Drop,
                    1 => Change::Truncate,
                    2 | 3 => Change::Refresh,
                    4 | 5 => Change::Alter { shape: rng.u8(..) },
                    6 | 7 if old.is_some() => Change::Row {
                        shape,
                        old,
                        new: None,
                    },
                    _ => Change::Row {
                        shape,
                        old,
                        new: Some((new_key, rng.u8(..))),
                    },
                };
                (id, change)
            }
        };
        txn.locks.insert(table);
        Some(Write {
            subtxn: txn.subtxn,
            table,
            change,
        })
    }
}

/// One connection's reading of the WAL.
pub struct Decoder {
    start: Position,
    read: usize,
    /// Each open transaction's writes that were not sent yet.
    held: BTreeMap<u64, Vec<Write>>,
    streamed: BTreeSet<u64>,
    prepared: BTreeSet<u64>,
}

impl Decoder {
    pub fn new(start: Position, out: &mut Block) -> Self {
        out.push(Event {
            position: start,
            ..Event::new(Kind::Resume, SourceTxnId(0))
        });
        Self {
            start,
            read: 0,
            held: BTreeMap::new(),
            streamed: BTreeSet::new(),
            prepared: BTreeSet::new(),
        }
    }

    /// Decodes the next record after the start, or says that there is none.
    pub fn step(&mut self, source: &Source, rng: &mut Rng, out: &mut Block) {
        while (self.read as u64) < self.start.0 {
            self.decode(source, rng, &mut Block::default(), false);
        }
        if self.read < source.wal.len() {
            return self.decode(source, rng, out, true);
        }
        for id in self
            .streamed
            .extract_if(.., |id| source.aborted.contains(id))
        {
            out.push(Event::new(Kind::AbortTxn, SourceTxnId(id)));
        }
        out.push(Event {
            position: source.head(),
            ..Event::new(Kind::Progress, SourceTxnId(0))
        });
    }

    fn decode(&mut self, source: &Source, rng: &mut Rng, out: &mut Block, may_stream: bool) {
        let (id, record) = source.wal[self.read];
        self.read += 1;
        let (txn, position) = (SourceTxnId(id), Position(self.read as u64));
        match record {
            Record::Write(write) => {
                self.held.entry(id).or_default().push(write);
                if may_stream && rng.u8(..3) == 0 {
                    self.send(id, out);
                }
            }
            Record::RollBack { subtxn } => {
                self.held
                    .entry(id)
                    .or_default()
                    .retain(|write| write.subtxn != subtxn);
                out.push(Event {
                    subtxn: SourceTxnId(subtxn),
                    ..Event::new(Kind::AbortSubtxn, txn)
                });
            }
            Record::End(kind) if self.prepared.remove(&id) => out.push(Event {
                position,
                ..Event::new(kind, txn)
            }),
            Record::End(Kind::AbortTxn) => {
                if rng.bool() && self.streamed.remove(&id) {
                    out.push(Event::new(Kind::AbortTxn, txn));
                }
            }
            Record::End(kind) => {
                // A prepared transaction that has been rolled back by now may lack changes.
                if kind == Kind::PrepareTxn && source.aborted.contains(&id) && rng.bool() {
                    self.held.remove(&id);
                }
                self.send(id, out);
                self.streamed.remove(&id);
                self.prepared
                    .extend((kind == Kind::PrepareTxn).then_some(id));
                out.push(Event {
                    position,
                    ..Event::new(kind, txn)
                });
            }
        }
    }

    fn send(&mut self, id: u64, out: &mut Block) {
        if self.streamed.insert(id) {
            out.push(Event::new(Kind::OpenTxn, SourceTxnId(id)));
        }
        for Write {
            subtxn,
            table,
            change,
        } in self.held.remove(&id).unwrap_or_default()
        {
            let ((kind, payload), subtxn) = (change.encode(), SourceTxnId(subtxn));
            out.push(Event {
                subtxn,
                object: ObjectId(table),
                payload: &payload,
                ..Event::new(kind, SourceTxnId(id))
            });
        }
    }
}
