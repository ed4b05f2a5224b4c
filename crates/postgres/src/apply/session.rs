//! The SQL for each thing that a loader does within a transaction.

use std::collections::BTreeSet;

use txferry_core::{ObjectId, Result};
use txferry_pgwire::literal;
use txferry_stream::model::{Model, SchemaChange};
use txferry_stream::netting::rows::NetRows;
use txferry_stream::payload::SequenceValue;
use txferry_stream::row::Format;
use txferry_stream::target::{Emptying, LoadedTable, Session};

use super::link::{Expected, Link, Purpose};
use super::{rows, statements};
use crate::state::scheduled_jobs;

impl Session for Link {
    fn begin(&mut self) -> Result<()> {
        self.send_plain("begin")
    }

    fn run_ddl(&mut self, statements: Vec<String>) -> Result<()> {
        self.alter(statements)
    }

    fn change_schema(&mut self, model: &Model, change: SchemaChange) -> Result<()> {
        let SchemaChange {
            mut statements,
            objects,
        } = change;
        if objects
            .iter()
            .any(|id| scheduled_jobs::is_their_table(&model.schema, *id))
        {
            statements.push(scheduled_jobs::pause().into());
        }
        self.alter(statements)
    }

    fn write_rows(
        &mut self,
        model: &Model,
        table: &LoadedTable,
        format: Format,
        rows: &NetRows,
    ) -> Result<()> {
        rows::write(self, model, table, format, rows)
    }

    fn copy_rows(&mut self, model: &Model, id: ObjectId, rows: &[u8]) -> Result<()> {
        let (Some(table), Some(name)) = (model.schema.table(id), model.schema.load_name(id)) else {
            return Ok(());
        };
        let (disable, enable) = model.schema.always_triggers(id);
        self.alter(disable)?;
        let sql = statements::copy_in(&name, table.stored_columns(), "text");
        self.send(&sql, Format::Text, &[], Expected::of_table(id, None))?;
        self.conn.queue_copy_data(rows)?;
        self.conn.queue_copy_done()?;
        self.alter(enable)
    }

    fn empty_tables(&mut self, model: &Model, tables: &[ObjectId], how: Emptying) -> Result<()> {
        // TRUNCATE would refuse a table that the target's own foreign keys refer to.
        if model.setup.rows_only {
            let deletes = tables
                .iter()
                .flat_map(|table| model.schema.delete_all(*table));
            return self.alter(Vec::from_iter(BTreeSet::from_iter(deletes)));
        }
        let mut names = Vec::new();
        let mut statements = Vec::new();
        let mut afterwards = Vec::new();
        for table in tables {
            if let Some(name) = model.schema.sql_name(*table) {
                names.push(format!("only {name}"));
            }
            let (disable, enable) = model.schema.always_triggers(*table);
            statements.extend(disable);
            afterwards.extend(enable);
        }
        match how {
            Emptying::Truncate if names.is_empty() => {}
            Emptying::Truncate => statements.push(format!("truncate {}", names.join(", "))),
            Emptying::Delete => {
                statements.extend(names.iter().map(|name| format!("delete from {name}")))
            }
        }
        statements.extend(afterwards);
        self.alter(statements)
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
        self.check_answers()?;
        self.conn.execute("commit")
    }

    fn prepare(&mut self, gid: &str) -> Result<()> {
        self.check_answers()?;
        self.conn
            .execute(&format!("prepare transaction {}", literal(gid)))
    }

    fn roll_back(&mut self) -> Result<()> {
        self.abandon("rollback")
    }

    fn take_failed_table(&mut self) -> Option<ObjectId> {
        self.failed_table.take()
    }
}
