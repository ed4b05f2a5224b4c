//! The rows of unlogged tables. They are not in the WAL, so the stream does not carry them.

use txferry_core::{ObjectId, Result};
use txferry_pgschema::{Schema, Table};
use txferry_pgwire::{Conn, ident};

use crate::apply::sandbox::{self, Access, Intake};

struct UnloggedTable {
    id: ObjectId,
    sql_name: String,
    table: Table,
    /// The stored columns in parentheses, or nothing if the table has none.
    column_list: String,
}

/// Replaces the rows of all unlogged tables, in the target's open transaction. Returns how many
/// tables there are.
pub fn copy(
    source: &mut Conn,
    target: &mut Conn,
    schema: &Schema,
    users_path: &str,
) -> Result<usize> {
    let tables = unlogged_tables(schema);
    if tables.is_empty() {
        return Ok(0);
    }
    sandbox::enlist(target, users_path)?;
    // Routed partitions can hold one another's rows, so all are emptied before any is filled.
    for table in &tables {
        for sql in schema.delete_all(table.id) {
            target.execute(&sql)?;
        }
    }
    for table in &tables {
        copy_rows(source, target, schema, table).map_err(|error| {
            error.context(format!("cannot copy the unlogged table {}", table.sql_name))
        })?;
    }
    target.execute(&sandbox::CLOSE)?;
    Ok(tables.len())
}

fn unlogged_tables(schema: &Schema) -> Vec<UnloggedTable> {
    let mut tables = Vec::new();
    for id in schema.tables() {
        if let Some(table) = schema.table(id)
            && !table.logged
            && let Some(sql_name) = schema.sql_name(id)
        {
            tables.push(UnloggedTable {
                id,
                sql_name,
                column_list: column_list(&table),
                table,
            });
        }
    }
    tables
}

fn column_list(table: &Table) -> String {
    let columns: Vec<String> = table
        .stored_columns()
        .map(|column| ident(&column.name))
        .collect();
    if columns.is_empty() {
        return String::new();
    }
    format!("({})", columns.join(", "))
}

/// Copies one table's rows, while its ALWAYS triggers and its checks are out of the way.
fn copy_rows(
    source: &mut Conn,
    target: &mut Conn,
    schema: &Schema,
    table: &UnloggedTable,
) -> Result<()> {
    let (disable_triggers, enable_triggers) = schema.always_triggers(table.id);
    let (lift_checks, restore_checks) = schema.lift_checks(table.id).unwrap_or_default();
    let columns = &table.column_list;

    for sql in disable_triggers.iter().chain(&lift_checks) {
        target.queue(sql, &[])?;
    }
    let access = Access::for_writing(target, schema, table.id)?;
    let Intake { opening, closing } =
        access.intake(target, &access.loaded, table.table.stored_columns(), "text")?;
    for sql in &opening {
        target.queue(sql, &[])?;
    }
    let copy_out = format!("copy {} {columns} to stdout", table.sql_name);
    source.copy_out(&copy_out, |row| target.queue_copy_data(row))?;
    target.queue_copy_done()?;
    for sql in closing
        .iter()
        .chain(&enable_triggers)
        .chain(&restore_checks)
    {
        target.queue(sql, &[])?;
    }
    target.finish()?;
    Ok(())
}
