//! Inserts rows by COPY, in the form that they were captured in.

use txferry_core::{ObjectId, Result};
use txferry_pgschema::Generated;
use txferry_stream::row::{Format, Row};
use txferry_stream::target::LoadedTable;

use super::link::{Expected, Link};
use super::statements;

const BINARY_HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
const BINARY_TRAILER: &[u8] = &(-1i16).to_be_bytes();
const CHUNK_BYTES: usize = 128 << 10;

/// `into` is the table's name, or that of the partitioned table which routes its rows.
pub fn insert<'a>(
    link: &mut Link,
    table: &LoadedTable,
    into: &str,
    format: Format,
    rows: impl Iterator<Item = Row<'a>>,
) -> Result<()> {
    let shape = &table.shape;
    let columns = shape.writable().map(|(_, column)| column);
    let sql = statements::copy_in(into, columns, format_name(format));
    let mut copy = CopyIn::start(link, &sql, table.id, format)?;
    let width = shape.writable().count();
    for row in rows {
        let cells = row.cells().zip(&shape.columns);
        let values = cells
            .filter(|(_, column)| column.generated == Generated::No)
            .map(|(cell, _)| cell.value());
        copy.row(width, values)?;
    }
    copy.end()
}

/// The value of COPY's option FORMAT.
pub fn format_name(format: Format) -> &'static str {
    match format {
        Format::Binary => "binary",
        Format::Text => "text",
    }
}

/// A `COPY … FROM STDIN` that takes rows.
pub struct CopyIn<'a> {
    link: &'a mut Link,
    format: Format,
    chunk: Vec<u8>,
}

impl<'a> CopyIn<'a> {
    pub fn start(link: &'a mut Link, sql: &str, table: ObjectId, format: Format) -> Result<Self> {
        link.send(sql, format, &[], Expected::of_table(table, None))?;
        let chunk = match format {
            Format::Binary => BINARY_HEADER.to_vec(),
            Format::Text => Vec::new(),
        };
        Ok(Self {
            link,
            format,
            chunk,
        })
    }

    #[inline]
    pub fn row<'v>(
        &mut self,
        width: usize,
        values: impl Iterator<Item = Option<&'v [u8]>>,
    ) -> Result<()> {
        match self.format {
            Format::Binary => put_binary_row(&mut self.chunk, width as u16, values),
            Format::Text => put_text_row(&mut self.chunk, values),
        }
        if self.chunk.len() >= CHUNK_BYTES {
            self.link.conn.queue_copy_data(&self.chunk)?;
            self.chunk.clear();
        }
        Ok(())
    }

    pub fn end(mut self) -> Result<()> {
        if self.format == Format::Binary {
            self.chunk.extend_from_slice(BINARY_TRAILER);
        }
        self.link.conn.queue_copy_data(&self.chunk)?;
        self.link.conn.queue_copy_done()
    }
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
        if at > 0 {
            out.push(b'\t');
        }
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
