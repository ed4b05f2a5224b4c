//! The SQL for each thing that a loader does within a transaction.

use std::collections::BTreeSet;

use txferry_core::{ObjectId, Result};
use txferry_pgwire::literal;
use txferry_stream::catalog::TxnState;
use txferry_stream::lanes::Sharing;
use txferry_stream::model::{Model, SchemaChange};
use txferry_stream::netting::rows::NetRows;
use txferry_stream::payload::SequenceValue;
use txferry_stream::row::Format;
use txferry_stream::target::{Emptying, LoadedTable, Session};

use super::link::{Checker, Expected, Link, Purpose};
use super::sandbox::{Access, Intake};
use super::statements;
use crate::state::{made_roles, scheduled_jobs};

impl Session for Link {
    fn begin(&mut self) -> Result<()> {
        self.send_plain("begin")
    }

    fn begin_ahead(&mut self) -> Result<()> {
        // The backlog has ended.
        self.lanes.clear();
        self.checker = Checker::Server;
        self.begin()
    }

    fn commit_ahead(&mut self) -> Result<bool> {
        self.end_transaction_ahead()
    }

    fn await_answers(&mut self, at_most: usize) -> Result<usize> {
        self.conn.await_answers(at_most)
    }

    fn run_ddl(&mut self, statements: Vec<String>) -> Result<()> {
        self.alter_after_rows(statements)
    }

    fn change_schema(&mut self, model: &Model, change: SchemaChange) -> Result<()> {
        let SchemaChange {
            mut statements,
            objects,
            roles,
        } = change;
        statements.splice(..0, made_roles::stand_ins(&model.setup, &roles));
        if objects
            .iter()
            .any(|id| scheduled_jobs::is_their_table(&model.schema, *id))
        {
            statements.push(scheduled_jobs::pause().into());
        }
        self.alter_after_rows(statements)
    }

    fn sharing(&mut self, model: &Model, table: &LoadedTable) -> Result<Sharing> {
        self.sharing_of(model, table)
    }

    fn write_rows(
        &mut self,
        model: &Model,
        table: &LoadedTable,
        format: Format,
        rows: &NetRows,
    ) -> Result<()> {
        self.write_by_route(model, table, format, rows)
    }

    fn copy_rows(&mut self, model: &Model, id: ObjectId, rows: &[u8]) -> Result<()> {
        let (Some(table), Some(name)) = (model.schema.table(id), model.schema.load_name(id)) else {
            return Ok(());
        };
        let (disable, enable) = model.schema.always_triggers(id);
        self.alter(disable)?;
        let columns = table.stored_columns();
        let Intake { opening, closing } = match self.door(model, id, TxnState::Uncommitted)? {
            Some(door) => {
                let access = Access::through(door);
                self.ask(id, |conn| {
                    access.intake(conn, &access.loaded, columns, "text")
                })?
            }
            None => Intake {
                opening: vec![statements::copy_in(&name, columns, "text")],
                closing: Vec::new(),
            },
        };
        for sql in opening {
            self.send(&sql, Format::Text, &[], Expected::of_table(id, None))?;
        }
        self.conn.queue_copy_data(rows)?;
        self.conn.queue_copy_done()?;
        for sql in closing {
            self.send(&sql, Format::Text, &[], Expected::of_table(id, None))?;
        }
        self.alter(enable)
    }

    fn empty_tables(&mut self, model: &Model, tables: &[ObjectId], how: Emptying) -> Result<()> {
        // TRUNCATE would refuse a table that the target's own foreign keys refer to.
        if model.setup.rows_only {
            let deletes = tables
                .iter()
                .flat_map(|table| model.schema.delete_all(*table));
            return self.alter_after_rows(Vec::from_iter(BTreeSet::from_iter(deletes)));
        }
        let mut statements = Vec::new();
        let mut afterwards = Vec::new();
        for table in tables {
            let (disable, enable) = model.schema.always_triggers(*table);
            statements.extend(disable);
            afterwards.extend(enable);
        }
        match how {
            Emptying::Truncate => statements.extend(model.schema.truncate(tables)),
            Emptying::Delete => {
                statements.extend(tables.iter().filter_map(|id| model.schema.delete_rows(*id)))
            }
        }
        statements.extend(afterwards);
        self.alter_after_rows(statements)
    }

    fn set_sequence(&mut self, model: &Model, id: ObjectId, value: SequenceValue) -> Result<()> {
        let expected = Expected {
            rows: None,
            purpose: Purpose::Sequence(model.name(id)),
        };
        self.write(
            &statements::set_sequence(&model.schema, id, value),
            expected,
        )
    }

    fn savepoint(&mut self, depth: usize) -> Result<()> {
        // Then a rollback to it takes back all rows that are listed.
        self.delete_listed()?;
        self.send_plain(&format!("savepoint s{depth}"))
    }

    fn release_savepoint(&mut self, depth: usize) -> Result<()> {
        self.send_plain(&format!("release savepoint s{depth}"))
    }

    fn roll_back_to_savepoint(&mut self, depth: usize) -> Result<()> {
        self.abandon(&format!("rollback to savepoint s{depth}"))
    }

    fn wait(&mut self) -> Result<()> {
        self.check_answers()
    }

    fn commit(&mut self) -> Result<()> {
        self.end_transaction("commit")
    }

    fn prepare(&mut self, gid: &str) -> Result<()> {
        self.end_transaction(&format!("prepare transaction {}", literal(gid)))
    }

    fn roll_back(&mut self) -> Result<()> {
        // Closing their connections rolls the other lanes back.
        self.lanes.clear();
        self.abandon("rollback")?;
        self.forget_transaction();
        Ok(())
    }

    fn take_failed_table(&mut self) -> Option<ObjectId> {
        self.failed_table.take()
    }
}
