//! A loader's or a worker's session on the simulated server.

use std::cell::Cell;

use txferry_core::{Error, ErrorKind, ObjectId, Result, TargetTxnId};
use txferry_pgschema::Column;
use txferry_stream::lanes::{Route, Sharing};
use txferry_stream::model::{Model, SchemaChange};
use txferry_stream::netting::rows::{NetChange, NetRows};
use txferry_stream::payload::SequenceValue;
use txferry_stream::row::{self, Format};
use txferry_stream::target::{Emptying, LoadedTable, Session};

use super::ddl;
use super::server::{Connection, Owner, Server, refused};
use crate::database::{Action, Database, Operation, Refusal, Row, has_unique_rank};
use crate::hazards::Hazard;

pub struct SimSession {
    pub connection: Connection,
    pub txn: Option<TargetTxnId>,
    failed_table: Option<ObjectId>,
    ahead: Ahead,
    polls: u32,
    /// The open transactions of the further lanes.
    pub lanes: Vec<SimSession>,
}

/// The transactions that are sent ahead. The server runs each at once, and only its answer is late.
#[derive(Default)]
struct Ahead {
    /// Whether the open transaction is one.
    is_open: bool,
    /// How many have committed and have no answer yet. Those that have failed come after them.
    committed: Cell<usize>,
    failed: usize,
    /// Once this is set, nothing more takes effect.
    is_doomed: Cell<bool>,
}

impl SimSession {
    pub fn new(connection: Connection) -> Self {
        Self {
            connection,
            txn: None,
            failed_table: None,
            ahead: Ahead::default(),
            polls: 0,
            lanes: Vec::new(),
        }
    }

    /// One round trip within the session's transaction.
    pub fn call<T>(&self, work: impl FnOnce(&mut Server, TargetTxnId) -> Result<T>) -> Result<T> {
        let txn = self
            .txn
            .ok_or_else(|| Error::failed("a write outside any transaction"))?;
        self.expect_answers()?;
        self.connection.call(|server| work(server, txn))
    }

    /// As [`SimSession::call`]. In a transaction that is sent ahead, a refusal is not heard yet.
    pub fn write(&self, work: impl FnOnce(&mut Server, TargetTxnId) -> Result<()>) -> Result<()> {
        let Some(txn) = self.txn.filter(|_| self.ahead.is_open) else {
            return self.call(work);
        };
        if self.ahead.is_doomed.get() {
            return Ok(());
        }
        match self.connection.call(|server| work(server, txn)) {
            Err(error) if error.kind() == ErrorKind::Failed => self.ahead.is_doomed.set(true),
            outcome => outcome?,
        }
        Ok(())
    }

    /// Any call that waits first hears of all that was sent ahead.
    pub fn expect_answers(&self) -> Result<()> {
        if self.ahead.is_doomed.get() {
            self.connection
                .server
                .borrow_mut()
                .hazards
                .meet(Hazard::BatchFailedAhead);
            return Err(Error::transient("a batch that was sent ahead has failed"));
        }
        self.ahead.committed.set(0);
        Ok(())
    }

    fn run(&self, operations: Vec<Operation>) -> Result<()> {
        if operations.is_empty() {
            return Ok(());
        }
        self.write(|server, txn| {
            let mut seen = server.seen_by(txn)?;
            for operation in operations {
                server.run(txn, &mut seen, operation)?;
            }
            Ok(())
        })
    }
}

impl Drop for SimSession {
    fn drop(&mut self) {
        let mut server = self.connection.server.borrow_mut();
        server
            .open
            .retain(|id, txn| Some(*id) != self.txn || txn.gid.is_some());
    }
}

fn number(text: &[u8]) -> Option<u8> {
    str::from_utf8(text).ok()?.parse().ok()
}

/// `row` with the cells that the source sent.
fn with_cells(mut row: Row, columns: &[Column], cells: row::Row) -> Row {
    for (column, cell) in columns.iter().zip(cells.cells()) {
        if cell.is_unchanged() {
            continue;
        }
        match (column.attnum, cell.value().and_then(number)) {
            (1, Some(id)) => row.id = id,
            (2, Some(rank)) => row.rank = rank,
            (attnum, Some(value)) => {
                row.values.insert(attnum, value);
            }
            (attnum, None) => {
                row.values.remove(&attnum);
            }
        }
    }
    row
}

/// The operation that a net change comes to.
fn write_of(seen: &Database, table: &LoadedTable, change: &NetChange) -> Result<Operation> {
    let oid = table.id.0 as u32;
    let stored = seen.tables.get(&oid).ok_or(refused(Refusal::Schema))?;
    let mut old = None;
    if let Some(key) = change.key {
        let id = key
            .cells()
            .next()
            .and_then(row::Cell::value)
            .and_then(number);
        let row = id.and_then(|id| stored.rows.get(&id));
        old = Some(row.ok_or(refused(Refusal::RowMissing))?.clone());
    }
    let new = change
        .row
        .map(|cells| with_cells(old.clone().unwrap_or_default(), &table.shape.columns, cells));
    Ok(Operation {
        table: oid,
        action: Action::Write { old, new },
    })
}

impl Session for SimSession {
    fn begin(&mut self) -> Result<()> {
        self.txn = Some(
            self.connection
                .call(|server| Ok(server.begin(Owner::Loader)))?,
        );
        Ok(())
    }

    fn begin_ahead(&mut self) -> Result<()> {
        self.ahead.is_open = true;
        self.begin()
    }

    fn commit_ahead(&mut self) -> Result<bool> {
        // Some never arrive, as if the connection had broken unnoticed.
        if self.txn.is_some_and(|txn| txn.0 % 23 == 0) {
            self.ahead.is_doomed.set(true);
        }
        self.write(Server::commit)?;
        let mut server = self.connection.server.borrow_mut();
        if self.ahead.committed.get() + self.ahead.failed > 0 {
            server.hazards.meet(Hazard::BatchesInFlight);
        }
        if self.ahead.is_doomed.get() {
            server.open.retain(|id, _| Some(*id) != self.txn);
            self.ahead.failed += 1;
        } else {
            self.ahead.committed.update(|count| count + 1);
        }
        (self.txn, self.ahead.is_open) = (None, false);
        Ok(true)
    }

    /// About every other call finds one more answer than it waits for.
    fn await_answers(&mut self, at_most: usize) -> Result<usize> {
        let Ahead {
            committed, failed, ..
        } = &self.ahead;
        self.polls += 1;
        let come = usize::from(self.polls.count_ones().is_multiple_of(2));
        let left = (committed.get() + failed).saturating_sub(come).min(at_most);
        if left < *failed {
            self.expect_answers()?;
        }
        self.connection.call(|_| Ok(()))?;
        committed.set(left - failed);
        Ok(left)
    }

    fn run_ddl(&mut self, statements: Vec<String>) -> Result<()> {
        for sql in statements {
            let operations = ddl::parse(&sql).unwrap_or_else(|| panic!("unknown DDL: {sql}"));
            self.run(operations)?;
        }
        Ok(())
    }

    fn change_schema(&mut self, _: &Model, change: SchemaChange) -> Result<()> {
        self.run_ddl(change.statements.into_iter().map(|ddl| ddl.sql).collect())
    }

    fn sharing(&mut self, _: &Model, table: &LoadedTable) -> Result<Sharing> {
        let rank = table
            .shape
            .columns
            .iter()
            .position(|column| column.name == "rank");
        let guarded = Vec::from_iter(rank.filter(|_| has_unique_rank(table.id.0 as u32)));
        Ok(Sharing::Rows { guarded })
    }

    /// Deletes, then updates, then inserts, with the unique indexes checked after each row.
    fn write_rows(
        &mut self,
        _: &Model,
        table: &LoadedTable,
        _: Format,
        rows: &NetRows,
    ) -> Result<()> {
        let mut changes: Vec<_> = rows.changes().collect();
        changes.sort_by_key(|change| (change.key.is_none(), change.row.is_some(), change.key));
        let lane_of = |change: &NetChange| match table.route {
            Route::Lane(lane) => lane,
            Route::ByKey(splitter) => splitter.lane_of(change),
        };
        let mut lanes = (0..).zip(std::iter::once(&*self).chain(&self.lanes));
        let written = lanes.try_for_each(|(lane, session)| {
            session.write(|server, txn| {
                let mut seen = server.seen_by(txn)?;
                for change in changes.iter().filter(|change| lane_of(change) == lane) {
                    let operation = write_of(&seen, table, change)?;
                    server.run(txn, &mut seen, operation)?;
                }
                Ok(())
            })
        });
        if written.is_err() {
            self.failed_table = Some(table.id);
        }
        written
    }

    fn copy_rows(&mut self, _: &Model, table: ObjectId, rows: &[u8]) -> Result<()> {
        let insert = |line: &[u8]| {
            let mut values = line
                .split(|byte| matches!(byte, b'\t' | b'\n'))
                .map_while(number);
            let new = Row {
                id: values.next()?,
                rank: values.next()?,
                ..Row::default()
            };
            Some(Operation {
                table: table.0 as u32,
                action: Action::Write {
                    old: None,
                    new: Some(new),
                },
            })
        };
        self.run(
            rows.split(|byte| *byte == b'\n')
                .filter_map(insert)
                .collect(),
        )
    }

    fn empty_tables(&mut self, _: &Model, tables: &[ObjectId], _: Emptying) -> Result<()> {
        let truncate = |table: &ObjectId| Operation {
            table: table.0 as u32,
            action: Action::Truncate,
        };
        self.run(tables.iter().map(truncate).collect())
    }

    fn set_sequence(&mut self, _: &Model, sequence: ObjectId, _: SequenceValue) -> Result<()> {
        Err(Error::failed(format!(
            "the simulated source has no sequence {sequence}"
        )))
    }

    fn savepoint(&mut self, depth: usize) -> Result<()> {
        self.call(|server, txn| {
            let txn = server.txn(txn)?;
            assert_eq!(
                txn.savepoints.len(),
                depth,
                "savepoints are numbered by depth"
            );
            txn.savepoints.push(txn.operations.len());
            Ok(())
        })
    }

    fn release_savepoint(&mut self, depth: usize) -> Result<()> {
        self.call(|server, txn| {
            server.txn(txn)?.savepoints.truncate(depth);
            Ok(())
        })
    }

    fn roll_back_to_savepoint(&mut self, depth: usize) -> Result<()> {
        self.call(|server, txn| {
            server.hazards.meet(Hazard::SavepointRolledBack);
            let txn = server.txn(txn)?;
            txn.operations.truncate(txn.savepoints[depth]);
            txn.savepoints.truncate(depth + 1);
            Ok(())
        })
    }

    fn wait(&mut self) -> Result<()> {
        self.connection.call(|_| Ok(()))
    }

    fn commit(&mut self) -> Result<()> {
        self.call(Server::commit)?;
        (self.txn, self.ahead.is_open) = (None, false);
        Ok(())
    }

    fn prepare(&mut self, gid: &str) -> Result<()> {
        self.call(|server, txn| {
            assert!(
                server.can_prepare && server.prepared(gid).is_none(),
                "cannot prepare {gid}"
            );
            server.txn(txn)?.gid = Some(gid.to_owned());
            Ok(())
        })?;
        self.txn = None;
        Ok(())
    }

    fn roll_back(&mut self) -> Result<()> {
        self.lanes.clear();
        self.call(|server, txn| {
            server.hazards.meet(Hazard::BatchRetried);
            server.open.remove(&txn);
            Ok(())
        })?;
        (self.txn, self.ahead.is_open) = (None, false);
        Ok(())
    }

    fn take_failed_table(&mut self) -> Option<ObjectId> {
        self.failed_table.take()
    }
}
