//! Gathers one table's row changes, and writes their net effect: deletes, then updates, then
//! inserts by COPY.

use std::collections::BTreeMap;
use std::sync::Arc;

use txferry_core::event::{Event, Kind};
use txferry_core::nullify::Tally;
use txferry_core::{Error, EventId, ObjectId, Result};
use txferry_pgschema::Generated;
use txferry_stream::netting::rows::{NetChange, NetRows};
use txferry_stream::row::{Cell, Format, Row, RowChange};
use txferry_stream::shape::Shape;

use crate::apply::link::{Expected, KeyQuery, Link, Subject};
use crate::apply::model::Model;
use crate::apply::statements::{self, Statements};

pub struct TableRows {
    id: ObjectId,
    name: String,
    shape: Arc<Shape>,
    pub net: NetRows,
    format: Option<Format>,
    /// Whether each change is written by itself, in the source's order, in which no unique index
    /// can object.
    in_order: bool,
    /// Whether the transaction stays open, so that it may lock no row but those it changes.
    lingers: bool,
    pub written: u64,
}

impl TableRows {
    pub fn new(
        id: ObjectId,
        name: String,
        shape: Arc<Shape>,
        in_order: bool,
        lingers: bool,
    ) -> Self {
        Self {
            id,
            name,
            net: NetRows::new(shape.key.clone()),
            shape,
            format: None,
            in_order,
            lingers,
            written: 0,
        }
    }

    #[inline]
    pub fn add(
        &mut self,
        id: EventId,
        event: &Event,
        tally: &mut Tally,
        link: &mut Link,
        model: &Model,
    ) -> Result<()> {
        let change = RowChange::decode(event.kind, event.payload)?;
        if change.width != self.shape.columns.len() {
            return Err(changed_unseen(&model.name(self.id)));
        }
        let alone = self.in_order && event.kind != Kind::Insert;
        if alone || (change.format.is_some() && change.format != self.format) {
            self.flush(link, model)?;
            self.format = change.format.or(self.format);
        }
        self.net
            .add(id, &change, |rule, _, _| tally.add(rule, 1))
            .map_err(|error| error.context(model.name(self.id)))?;
        if alone {
            self.flush(link, model)
        } else {
            Ok(())
        }
    }

    pub fn flush(&mut self, link: &mut Link, model: &Model) -> Result<()> {
        self.write(link, model).inspect(|()| self.net.clear())
    }

    pub fn flush_for_more(&mut self, link: &mut Link, model: &Model) -> Result<()> {
        self.write(link, model)
            .inspect(|()| self.net.clear_for_more())
    }

    fn write(&mut self, link: &mut Link, model: &Model) -> Result<()> {
        if self.net.is_empty() {
            return Ok(());
        }
        let format = self.format.unwrap_or(Format::Text);
        if format == Format::Binary && !self.shape.is_binary() {
            return Err(Error::failed(format!(
                "values of {} were captured in a form that holds OIDs",
                model.name(self.id)
            ))
            .with_help("copy the table anew with `txferry resync`"));
        }
        let (silence, restore) = model.schema.always_triggers(self.id);
        link.alter(silence)?;
        if self.net.existing_rows() > 0 {
            let statements = link.statements(model, self.id, &self.name, &self.shape)?;
            let mut sender = Sender {
                link,
                table: self.id,
                format,
                statements: &statements,
                names_keys: self.in_order,
            };
            if self.shape.key.is_empty() {
                self.delete_keyless(&mut sender)
            } else {
                self.change_keyed(&mut sender)
            }?;
        }
        self.insert(link, model, format)?;
        link.alter(restore)?;
        self.written += self.net.changes().count() as u64;
        Ok(())
    }

    fn change_keyed(&self, sender: &mut Sender) -> Result<()> {
        let mut deletes = Vec::new();
        let mut updates: BTreeMap<(bool, Vec<usize>), Vec<NetChange>> = BTreeMap::new();
        for change in self.net.changes().filter(|change| change.key.is_some()) {
            let Some(row) = change.row else {
                deletes.push(change);
                continue;
            };
            let unchanged = row
                .cells()
                .enumerate()
                .filter(|(_, cell)| cell.is_unchanged())
                .map(|(at, _)| at)
                .collect();
            updates
                .entry((change.key_changed, unchanged))
                .or_default()
                .push(change);
        }
        let statements = sender.statements;
        sender.send(&mut deletes, &[], |rows| statements.delete(rows))?;
        let reinserts = self.in_order
            && self
                .shape
                .columns
                .iter()
                .any(|column| column.identity_always);
        for ((key_changed, unchanged), mut changes) in updates {
            let assignment = statements.assignment(&unchanged, key_changed, reinserts);
            let cells = [&assignment.cells[..], &assignment.compared].concat();
            let sql = |rows| {
                if reinserts {
                    statements.reinsert(&assignment)
                } else {
                    statements.update(&assignment, rows)
                }
            };
            sender.send(&mut changes, &cells, sql)?;
        }
        Ok(())
    }

    /// An update of a keyless row is a delete here, and an insert afterwards.
    fn delete_keyless(&self, sender: &mut Sender) -> Result<()> {
        /// Up to here, searching for each row is quicker than taking every row's digest.
        const FEW: usize = 8;
        let (statements, content) = (sender.statements, sender.statements.content());
        let old_rows = self.net.changes().filter_map(|change| change.key);
        if self.lingers
            || statements.is_indexed
            || statements.is_routed
            || self.net.existing_rows() <= FEW
        {
            for row in old_rows {
                let mut values = Vec::new();
                pick(row, &content, &mut Vec::new(), &mut values);
                let sql = statements.delete_like(|at| values[at].is_none());
                sender
                    .link
                    .send(&sql, sender.format, &values, self.expect(1))?;
            }
            return Ok(());
        }
        let mut notes: Vec<_> = old_rows
            .map(|row| NetChange {
                key: None,
                row: Some(row),
                key_changed: false,
            })
            .collect();
        sender.send(&mut notes, &content, |rows| statements.note(rows))?;
        let expected = self.expect(notes.len());
        sender
            .link
            .scanning(|link| link.send(&statements.delete_noted(), Format::Text, &[], expected))
    }

    fn expect(&self, rows: usize) -> Expected {
        Expected {
            rows: Some(rows as u64),
            subject: Subject::Rows(self.id, None),
        }
    }

    fn inserted(&self) -> impl Iterator<Item = Row<'_>> {
        let is_insert = |change: &NetChange| change.key.is_none() || self.shape.key.is_empty();
        self.net
            .changes()
            .filter(is_insert)
            .filter_map(|change| change.row)
    }

    fn insert(&self, link: &mut Link, model: &Model, format: Format) -> Result<()> {
        if self.inserted().next().is_none() {
            return Ok(());
        }
        if self
            .shape
            .columns
            .iter()
            .any(|column| column.member_type.is_some())
        {
            let statements = link.statements(model, self.id, &self.name, &self.shape)?;
            if statements.casts {
                let mut rows: Vec<_> = self
                    .inserted()
                    .map(|row| NetChange {
                        key: None,
                        row: Some(row),
                        key_changed: false,
                    })
                    .collect();
                let mut sender = Sender {
                    link,
                    table: self.id,
                    format,
                    statements: &statements,
                    names_keys: false,
                };
                return sender.send(&mut rows, &statements.content(), |rows| {
                    statements.insert(rows)
                });
            }
        }
        self.copy_inserts(
            link,
            model
                .schema
                .load_name(self.id)
                .as_ref()
                .unwrap_or(&self.name),
            format,
        )
    }

    fn copy_inserts(&self, link: &mut Link, table: &str, format: Format) -> Result<()> {
        const BINARY_HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
        const CHUNK_BYTES: usize = 128 << 10;
        let (format_name, mut chunk) = match format {
            Format::Binary => ("binary", BINARY_HEADER.to_vec()),
            Format::Text => ("text", Vec::new()),
        };
        let sql = statements::copy_in(
            table,
            self.shape.writable().map(|(_, column)| column),
            format_name,
        );
        link.send(
            &sql,
            format,
            &[],
            Expected {
                rows: None,
                subject: Subject::Rows(self.id, None),
            },
        )?;
        let width = self.shape.writable().count() as u16;
        for row in self.inserted() {
            let cells = row
                .cells()
                .zip(&self.shape.columns)
                .filter(|(_, column)| column.generated == Generated::No);
            let values = cells.map(|(cell, _)| cell.value());
            match format {
                Format::Binary => put_binary_row(&mut chunk, width, values),
                Format::Text => put_text_row(&mut chunk, values),
            }
            if chunk.len() >= CHUNK_BYTES {
                link.conn.queue_copy_data(&chunk)?;
                chunk.clear();
            }
        }
        if format == Format::Binary {
            chunk.extend_from_slice(&(-1i16).to_be_bytes());
        }
        link.conn.queue_copy_data(&chunk)?;
        link.conn.queue_copy_done()
    }
}

struct Sender<'a> {
    link: &'a mut Link,
    table: ObjectId,
    format: Format,
    statements: &'a Statements,
    names_keys: bool,
}

impl Sender<'_> {
    /// Sends each change's key and these cells of its row, in statements of a few sizes so that
    /// their plans are reused.
    fn send(
        &mut self,
        changes: &mut [NetChange],
        cells: &[usize],
        sql: impl Fn(usize) -> String,
    ) -> Result<()> {
        const SIZES: [usize; 3] = [128, 16, 1];
        const MAX_PARAMS: usize = 8192;
        const MAX_BYTES: usize = 16 << 20;
        // Keys that are near in the index are then near in time.
        changes.sort_unstable_by_key(|change| change.key);
        let bytes = |change: &NetChange| {
            change
                .key
                .into_iter()
                .chain(change.row)
                .map(Row::byte_len)
                .sum::<usize>()
        };
        let widest = changes.iter().map(bytes).max().unwrap_or_default();
        let width = cells.len()
            + changes
                .first()
                .and_then(|change| change.key)
                .map_or(0, |key| key.cells().count());
        let (mut rest, mut params, mut scratch) = (&*changes, Vec::new(), Vec::new());
        for size in SIZES
            .into_iter()
            .filter(|size| *size == 1 || (size * width <= MAX_PARAMS && size * widest <= MAX_BYTES))
        {
            if rest.len() < size {
                continue;
            }
            let (sql, chunks) = (sql(size), rest.chunks_exact(size));
            rest = chunks.remainder();
            for chunk in chunks {
                params.clear();
                for change in chunk {
                    params.extend(change.key.into_iter().flat_map(Row::cells).map(Cell::value));
                    change
                        .row
                        .inspect(|row| pick(*row, cells, &mut scratch, &mut params));
                }
                let key = chunk[0]
                    .key
                    .filter(|_| self.names_keys)
                    .map(|key| self.key_query(key));
                let expected = Expected {
                    rows: Some(size as u64),
                    subject: Subject::Rows(self.table, key),
                };
                self.link.send(&sql, self.format, &params, expected)?;
            }
        }
        Ok(())
    }

    fn key_query(&self, key: Row) -> Box<KeyQuery> {
        let values = key
            .cells()
            .map(|cell| cell.value().map(<[u8]>::to_vec))
            .collect();
        Box::new(KeyQuery {
            sql: self.statements.print_key(),
            format: self.format,
            values,
        })
    }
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

#[inline]
fn put_binary_row<'a>(
    out: &mut Vec<u8>,
    width: u16,
    values: impl Iterator<Item = Option<&'a [u8]>>,
) {
    out.extend_from_slice(&width.to_be_bytes());
    for value in values {
        out.extend_from_slice(&value.map_or(-1, |value| value.len() as i32).to_be_bytes());
        out.extend_from_slice(value.unwrap_or_default());
    }
}

fn put_text_row<'a>(out: &mut Vec<u8>, values: impl Iterator<Item = Option<&'a [u8]>>) {
    for (at, value) in values.enumerate() {
        out.extend((at > 0).then_some(b'\t'));
        let Some(value) = value else {
            out.extend_from_slice(b"\\N");
            continue;
        };
        for byte in value {
            match byte {
                b'\\' => out.extend_from_slice(b"\\\\"),
                b'\n' => out.extend_from_slice(b"\\n"),
                b'\r' => out.extend_from_slice(b"\\r"),
                b'\t' => out.extend_from_slice(b"\\t"),
                byte => out.push(*byte),
            }
        }
    }
    out.push(b'\n');
}

pub fn changed_unseen(table: &str) -> Error {
    Error::failed(format!(
        "the columns of {table} have changed on the source, and no event trigger told of that DDL"
    ))
    .with_note("the target is as it was before the first row of the new shape")
    .with_help(format!(
        "run `txferry resync {table}`, which brings the schema across and copies the table anew"
    ))
}
