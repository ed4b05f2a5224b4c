//! Inserts rows by COPY, in the form that they were captured in.

use txferry_core::Result;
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
    let (format_name, mut chunk) = match format {
        Format::Binary => ("binary", BINARY_HEADER.to_vec()),
        Format::Text => ("text", Vec::new()),
    };
    let sql = statements::copy_in(
        into,
        shape.writable().map(|(_, column)| column),
        format_name,
    );
    link.send(&sql, format, &[], Expected::of_table(table.id, None))?;
    let width = shape.writable().count() as u16;
    for row in rows {
        let cells = row.cells().zip(&shape.columns);
        let values = cells
            .filter(|(_, column)| column.generated == Generated::No)
            .map(|(cell, _)| cell.value());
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
        chunk.extend_from_slice(BINARY_TRAILER);
    }
    link.conn.queue_copy_data(&chunk)?;
    link.conn.queue_copy_done()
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
