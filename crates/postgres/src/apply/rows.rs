//! Writes one table's net changes: deletes, then updates, then inserts by COPY.

use std::collections::BTreeMap;

use txferry_core::{Error, Result};
use txferry_stream::catalog::TxnState;
use txferry_stream::model::Model;
use txferry_stream::netting::Order;
use txferry_stream::netting::rows::{NetChange, NetRows};
use txferry_stream::row::{Cell, Format, Row};
use txferry_stream::target::LoadedTable;

use super::copy;
use super::link::{Expected, KeyQuery, Link, Purpose};
use super::statements::{Identities, Statements, UpdateKind};

pub fn write(
    link: &mut Link,
    model: &Model,
    table: &LoadedTable,
    format: Format,
    rows: &NetRows,
) -> Result<()> {
    if format == Format::Binary && !table.shape.is_binary() {
        let name = model.name(table.id);
        return Err(Error::failed(format!(
            "values of {name} were captured in a form that holds OIDs"
        ))
        .with_help("make the table equal again with `txferry resync`"));
    }
    let (disable, enable) = model.schema.always_triggers(table.id);
    link.alter(disable)?;
    if rows.existing_rows() > 0 {
        let statements = &*link.statements(model, table)?;
        let mut sender = Sender {
            link,
            table,
            format,
            statements,
        };
        if table.shape.key.is_empty() {
            sender.delete_keyless(rows)?;
        } else {
            sender.change_keyed(rows)?;
        }
    }
    insert(link, model, table, format, rows)?;
    link.alter(enable)
}

fn insert(
    link: &mut Link,
    model: &Model,
    table: &LoadedTable,
    format: Format,
    rows: &NetRows,
) -> Result<()> {
    // An update of a keyless row is a delete and an insert.
    let is_insert = |change: &NetChange| change.key.is_none() || table.shape.key.is_empty();
    let mut inserted = rows
        .changes()
        .filter(is_insert)
        .filter_map(|change| change.row)
        .peekable();
    if inserted.peek().is_none() {
        return Ok(());
    }
    // An extension's table may have other types on the target, which COPY would not convert to.
    if table
        .shape
        .columns
        .iter()
        .any(|column| column.member_type.is_some())
    {
        let statements = &*link.statements(model, table)?;
        if statements.casts {
            let mut changes: Vec<_> = inserted.map(without_key).collect();
            let mut sender = Sender {
                link,
                table,
                format,
                statements,
            };
            return sender.send(&mut changes, &statements.content(), |rows| {
                statements.insert(rows)
            });
        }
    }
    let into = model.schema.load_name(table.id);
    copy::insert(
        link,
        table,
        into.as_ref().unwrap_or(&table.sql_name),
        format,
        inserted,
    )
}

/// A row as [`Sender::send`] takes it, for a statement that has no key among its parameters.
fn without_key(row: Row) -> NetChange {
    NetChange {
        key: None,
        row: Some(row),
        key_changed: false,
    }
}

/// Sends the statements that take a table's values as parameters.
struct Sender<'a> {
    link: &'a mut Link,
    table: &'a LoadedTable,
    format: Format,
    statements: &'a Statements,
}

impl Sender<'_> {
    fn change_keyed(&mut self, rows: &NetRows) -> Result<()> {
        let mut deletes = Vec::new();
        let mut updates: BTreeMap<UpdateKind, Vec<NetChange>> = BTreeMap::new();
        for change in rows.changes().filter(|change| change.key.is_some()) {
            let Some(row) = change.row else {
                deletes.push(change);
                continue;
            };
            let unchanged = row
                .cells()
                .enumerate()
                .filter(|(_, cell)| cell.is_unchanged());
            let kind = UpdateKind {
                key_changed: change.key_changed,
                unchanged: unchanged.map(|(index, _)| index).collect(),
            };
            updates.entry(kind).or_default().push(change);
        }
        let statements = self.statements;
        self.send(&mut deletes, &[], |rows| statements.delete(rows))?;

        // An update that changes an identity column finds no row, and comes here again in the
        // source's order.
        let has_identity = self
            .table
            .shape
            .columns
            .iter()
            .any(|column| column.identity_always);
        let identities = if has_identity && self.table.order == Order::Source {
            Identities::Written
        } else {
            Identities::Compared
        };
        for (kind, mut changes) in updates {
            let set = statements.set_list(&kind, identities);
            let cells = [&set.cells[..], &set.compared].concat();
            self.send(&mut changes, &cells, |rows| match identities {
                Identities::Written => statements.reinsert(&set),
                Identities::Compared => statements.update(&set, rows),
            })?;
        }
        Ok(())
    }

    fn delete_keyless(&mut self, rows: &NetRows) -> Result<()> {
        /// Up to here, searching for each row is quicker than taking every row's digest.
        const FEW: usize = 8;
        let statements = self.statements;
        let content = statements.content();
        let old_rows = rows.changes().filter_map(|change| change.key);
        let goes_row_by_row = self.table.state == TxnState::Uncommitted
            || statements.is_indexed
            || statements.is_routed
            || rows.existing_rows() <= FEW;
        if goes_row_by_row {
            for row in old_rows {
                let mut values = Vec::new();
                pick(row, &content, &mut Vec::new(), &mut values);
                let sql = statements.delete_like(|index| values[index].is_none());
                self.link.send(
                    &sql,
                    self.format,
                    &values,
                    Expected::of_table(self.table.id, Some(1)),
                )?;
            }
            return Ok(());
        }
        let mut listed: Vec<_> = old_rows.map(without_key).collect();
        self.send(&mut listed, &content, |rows| statements.list_digests(rows))?;
        let expected = Expected::of_table(self.table.id, Some(listed.len() as u64));
        self.link.with_table_scans(|link| {
            link.send(&statements.delete_listed(), Format::Text, &[], expected)
        })
    }

    /// Sends each change's key and these cells of its row. `sql` makes the statement for a number
    /// of rows.
    fn send(
        &mut self,
        changes: &mut [NetChange],
        cells: &[usize],
        sql: impl Fn(usize) -> String,
    ) -> Result<()> {
        // Keys that are near in the index are then near in time.
        changes.sort_unstable_by_key(|change| change.key);
        let mut rest = &*changes;
        let mut params = Vec::new();
        let mut scratch = Vec::new();
        for size in statement_sizes(changes, cells.len()) {
            if rest.len() < size {
                continue;
            }
            let sql = sql(size);
            let chunks = rest.chunks_exact(size);
            rest = chunks.remainder();
            for chunk in chunks {
                params.clear();
                for change in chunk {
                    if let Some(key) = change.key {
                        params.extend(key.cells().map(Cell::value));
                    }
                    if let Some(row) = change.row {
                        pick(row, cells, &mut scratch, &mut params);
                    }
                }
                let purpose = Purpose::Rows(self.table.id, self.key_query(chunk[0].key));
                self.link.send(
                    &sql,
                    self.format,
                    &params,
                    Expected {
                        rows: Some(size as u64),
                        purpose,
                    },
                )?;
            }
        }
        Ok(())
    }

    /// In the source's order a statement has one row, whose key can be named if it is missing.
    fn key_query(&self, key: Option<Row>) -> Option<Box<KeyQuery>> {
        if self.table.order != Order::Source {
            return None;
        }
        let values = key?
            .cells()
            .map(|cell| cell.value().map(<[u8]>::to_vec))
            .collect();
        Some(Box::new(KeyQuery {
            sql: self.statements.print_key(),
            format: self.format,
            values,
        }))
    }
}

/// How many rows a statement may take, largest first. There are only a few sizes, so that their
/// plans are reused.
fn statement_sizes(changes: &[NetChange], row_cells: usize) -> impl Iterator<Item = usize> + use<> {
    const SIZES: [usize; 3] = [128, 16, 1];
    const MAX_PARAMS: usize = 8192;
    const MAX_BYTES: usize = 16 << 20;
    let bytes = |change: &NetChange| {
        change.key.map_or(0, Row::byte_len) + change.row.map_or(0, Row::byte_len)
    };
    let widest = changes.iter().map(bytes).max().unwrap_or_default();
    let first_key = changes.first().and_then(|change| change.key);
    let params = row_cells + first_key.map_or(0, |key| key.cells().count());
    let fits = move |size: &usize| {
        *size == 1 || (size * params <= MAX_PARAMS && size * widest <= MAX_BYTES)
    };
    SIZES.into_iter().filter(fits)
}

/// Adds the values of some cells of a row to `out`.
fn pick<'a>(
    row: Row<'a>,
    cells: &[usize],
    scratch: &mut Vec<Cell<'a>>,
    out: &mut Vec<Option<&'a [u8]>>,
) {
    scratch.clear();
    scratch.extend(row.cells());
    out.extend(cells.iter().map(|cell| scratch[*cell].value()));
}
