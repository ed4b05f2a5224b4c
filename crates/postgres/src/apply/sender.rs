//! Sends the statements that take a table's values: as parameters, or through the sandbox.

use std::sync::Arc;

use txferry_core::Result;
use txferry_stream::model::Model;
use txferry_stream::netting::Order;
use txferry_stream::netting::rows::NetChange;
use txferry_stream::row::{Cell, Format, Row};
use txferry_stream::target::LoadedTable;

use super::copy::{CopyIn, format_name};
use super::link::{Expected, KeyQuery, Link, Purpose};
use super::sandbox::Door;
use super::statements::Statements;

pub struct Sender<'a> {
    pub link: &'a mut Link,
    pub table: &'a LoadedTable,
    pub statements: Arc<Statements>,
    /// Set if the table has a user's code.
    pub door: Option<&'a Door>,
    format: Format,
}

/// A row as [`Sender::send`] takes it, for a statement that has no key among its parameters.
pub fn without_key(row: Row) -> NetChange {
    NetChange {
        key: None,
        row: Some(row),
        key_changed: false,
    }
}

impl<'a> Sender<'a> {
    pub fn new(
        link: &'a mut Link,
        model: &Model,
        table: &'a LoadedTable,
        format: Format,
        door: Option<&'a Door>,
    ) -> Result<Self> {
        Ok(Self {
            statements: link.statements(model, table)?,
            link,
            table,
            door,
            format,
        })
    }

    /// Sends each change's key and these cells of its row. `sql` makes the statement for a number
    /// of rows, which must write as many.
    pub fn send(
        &mut self,
        changes: &mut [NetChange],
        cells: &[usize],
        sql: impl Fn(&Statements, usize) -> String,
    ) -> Result<()> {
        // Keys that are near in the index are then near in time.
        changes.sort_unstable_by_key(|change| change.key);
        if let Some(door) = self.door {
            return self.send_confined(door, changes, cells, sql);
        }
        if self.send_arrays(changes, cells, &sql)? {
            return Ok(());
        }
        let mut rest = &*changes;
        let mut params = Vec::new();
        let mut scratch = Vec::new();
        for size in statement_sizes(changes, cells.len()) {
            if rest.len() < size {
                continue;
            }
            let sql = sql(&self.statements, size);
            let chunks = rest.chunks_exact(size);
            rest = chunks.remainder();
            for chunk in chunks {
                params.clear();
                for change in chunk {
                    pick(change, cells, &mut scratch, &mut params);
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

    /// Sends many changes of keyed rows as set operations, with an array for each column. Returns
    /// false if they are too few, or their table does not allow it.
    fn send_arrays(
        &mut self,
        changes: &[NetChange],
        cells: &[usize],
        sql: impl Fn(&Statements, usize) -> String,
    ) -> Result<bool> {
        const MIN_CHANGES: usize = 512;
        const MIN_ROWS: usize = 128;
        const MAX_ROWS: usize = 8192;
        /// The server copies the values several times, which is cheap while they fit in a cache.
        const MAX_BYTES: usize = 256 << 10;
        if changes.len() < MIN_CHANGES || self.format != Format::Binary || changes[0].key.is_none()
        {
            return Ok(false);
        }
        let rows = MAX_ROWS.min(MAX_BYTES / widest(changes).max(1));
        let Some(statements) = self
            .statements
            .on_arrays(cells)
            .filter(|_| rows >= MIN_ROWS)
        else {
            return Ok(false);
        };
        let types = statements.types(&[&self.table.shape.key, cells].concat());
        let sql = sql(&statements, rows);
        let (mut scratch, mut values) = (Vec::new(), Vec::new());
        // A loop would scan the index once for each key, for all the keys.
        self.link.send_plain("set local enable_nestloop = off")?;
        for chunk in changes.chunks(rows) {
            let mut arrays =
                Vec::from_iter(types.iter().map(|oid| BinaryArray::new(*oid, chunk.len())));
            for change in chunk {
                values.clear();
                pick(change, cells, &mut scratch, &mut values);
                for (array, value) in arrays.iter_mut().zip(&values) {
                    array.push(*value);
                }
            }
            let params = Vec::from_iter(arrays.iter().map(|array| Some(array.bytes())));
            let expected = Expected::of_table(self.table.id, Some(chunk.len() as u64));
            self.link.send(&sql, Format::Binary, &params, expected)?;
        }
        self.link.send_plain("set local enable_nestloop = on")?;
        Ok(true)
    }

    /// Copies all the values into a stage, and runs one statement for them.
    fn send_confined(
        &mut self,
        door: &Door,
        changes: &[NetChange],
        cells: &[usize],
        sql: impl Fn(&Statements, usize) -> String,
    ) -> Result<()> {
        let Some(first) = changes.first() else {
            return Ok(());
        };
        let id = self.table.id;
        let key = first.key.map_or(&[][..], |_| &self.table.shape.key);
        let types = self.statements.types(&[key, cells].concat());
        let stage = self.link.stage(id, door, &types)?;
        let copy_in = stage.copy_in(format_name(self.format));
        let mut copy = CopyIn::start(self.link, &copy_in, id, self.format)?;
        let (mut scratch, mut values) = (Vec::new(), Vec::new());
        for change in changes {
            values.clear();
            pick(change, cells, &mut scratch, &mut values);
            copy.row(values.len(), values.iter().copied())?;
        }
        copy.end()?;
        let statement = sql(&self.statements.confined(door, &stage), changes.len());
        let run = format!("select where {} = {}", door.run(&statement), changes.len());
        self.link
            .send(&run, Format::Text, &[], Expected::of_table(id, Some(1)))?;
        self.link.send_plain(&door.clear(&stage))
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
    let widest = widest(changes);
    let first_key = changes.first().and_then(|change| change.key);
    let params = row_cells + first_key.map_or(0, |key| key.cells().count());
    let fits = move |size: &usize| {
        *size == 1 || (size * params <= MAX_PARAMS && size * widest <= MAX_BYTES)
    };
    SIZES.into_iter().filter(fits)
}

/// The bytes of the largest change.
fn widest(changes: &[NetChange]) -> usize {
    let bytes = |change: &NetChange| {
        change.key.map_or(0, Row::byte_len) + change.row.map_or(0, Row::byte_len)
    };
    changes.iter().map(bytes).max().unwrap_or_default()
}

/// An array of one dimension, in the form that the server's `array_recv` takes.
struct BinaryArray(Vec<u8>);

impl BinaryArray {
    fn new(element_type: u32, length: usize) -> Self {
        const DIMENSIONS: u32 = 1;
        const MAY_HAVE_NULLS: u32 = 1;
        const FIRST_INDEX: u32 = 1;
        let header = [
            DIMENSIONS,
            MAY_HAVE_NULLS,
            element_type,
            length as u32,
            FIRST_INDEX,
        ];
        Self(header.into_iter().flat_map(u32::to_be_bytes).collect())
    }

    #[inline]
    fn push(&mut self, value: Option<&[u8]>) {
        let length = value.map_or(-1, |value| value.len() as i32);
        self.0.extend_from_slice(&length.to_be_bytes());
        self.0.extend_from_slice(value.unwrap_or_default());
    }

    fn bytes(&self) -> &[u8] {
        &self.0
    }
}

/// Adds to `out` the values of a change's key, and those of some cells of its row.
#[inline]
fn pick<'a>(
    change: &NetChange<'a>,
    cells: &[usize],
    scratch: &mut Vec<Cell<'a>>,
    out: &mut Vec<Option<&'a [u8]>>,
) {
    if let Some(key) = change.key {
        out.extend(key.cells().map(Cell::value));
    }
    if let Some(row) = change.row {
        scratch.clear();
        scratch.extend(row.cells());
        out.extend(cells.iter().map(|cell| scratch[*cell].value()));
    }
}
