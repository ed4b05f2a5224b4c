//! The bytes of `pgoutput`'s messages, in protocol 3 with values as text.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use txferry_core::Position;
use txferry_pgschema::FORMAT;
use txferry_stream::payload::Time;

use super::records::{self, CONTROL_TABLE};
use crate::database::Row;

/// A message within a transaction, without the xid that it has in a stream.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Content {
    tag: u8,
    body: Vec<u8>,
}

impl Content {
    pub fn encode(&self, stream_xid: Option<u32>) -> Vec<u8> {
        let mut bytes = vec![self.tag];
        if let Some(xid) = stream_xid {
            bytes.extend(xid.to_be_bytes());
        }
        bytes.extend(&self.body);
        bytes
    }
}

/// One change in the WAL, with the description that the decoder must have sent before it.
#[derive(Clone, Debug)]
pub struct Change {
    pub relation: Option<Content>,
    pub content: Content,
}

fn relation(table: u32, schema: &str, name: &str, columns: &[String]) -> Content {
    let mut body = table.to_be_bytes().to_vec();
    body.extend(format!("{schema}\0{name}\0d").bytes());
    body.extend((columns.len() as u16).to_be_bytes());
    for (index, column) in columns.iter().enumerate() {
        let is_key = index == 0;
        body.push(is_key.into());
        body.extend(format!("{column}\0").bytes());
        // The type is integer, without a modifier.
        body.extend([23, -1].map(i32::to_be_bytes).concat());
    }
    Content { tag: b'R', body }
}

enum Cell {
    Null,
    Unchanged,
    Text(String),
}

fn put_tuple(body: &mut Vec<u8>, tag: u8, cells: Vec<Cell>) {
    body.push(tag);
    body.extend((cells.len() as u16).to_be_bytes());
    for cell in cells {
        match cell {
            Cell::Null => body.push(b'n'),
            Cell::Unchanged => body.push(b'u'),
            Cell::Text(text) => {
                body.push(b't');
                body.extend((text.len() as u32).to_be_bytes());
                body.extend(text.bytes());
            }
        }
    }
}

/// An insert, an update or a delete. A further column that stays the same is not sent, as if it
/// were toasted.
pub fn write(table: u32, columns: &BTreeSet<i16>, old: Option<&Row>, new: Option<&Row>) -> Change {
    let text = |value: u8| Cell::Text(value.to_string());
    let mut body = table.to_be_bytes().to_vec();
    if let Some(old) = old
        && new.is_none_or(|new| new.id != old.id)
    {
        let mut key = vec![text(old.id), Cell::Null];
        key.extend(columns.iter().map(|_| Cell::Null));
        put_tuple(&mut body, b'K', key);
    }
    if let Some(new) = new {
        let mut cells = vec![text(new.id), text(new.rank)];
        cells.extend(columns.iter().map(|attnum| match new.values.get(attnum) {
            None => Cell::Null,
            Some(value) if old.is_some_and(|old| old.values.get(attnum) == Some(value)) => {
                Cell::Unchanged
            }
            Some(value) => text(*value),
        }));
        put_tuple(&mut body, b'N', cells);
    }
    let tag = match (old, new) {
        (None, _) => b'I',
        (_, None) => b'D',
        _ => b'U',
    };
    let names: Vec<_> = [1, 2]
        .iter()
        .chain(columns)
        .copied()
        .map(records::column_name)
        .collect();
    Change {
        relation: Some(relation(
            table,
            "public",
            &records::table_name(table),
            &names,
        )),
        content: Content { tag, body },
    }
}

pub fn truncate(table: u32) -> Change {
    let body = [&1u32.to_be_bytes()[..], &[0], &table.to_be_bytes()].concat();
    Change {
        relation: None,
        content: Content { tag: b'T', body },
    }
}

/// What an event trigger inserts.
pub fn control_event(event: Value) -> Change {
    let json = json!({"format": FORMAT, "note": event}).to_string();
    let mut body = CONTROL_TABLE.to_be_bytes().to_vec();
    put_tuple(&mut body, b'N', vec![Cell::Null, Cell::Text(json)]);
    let columns = ["id".to_owned(), "body".to_owned()];
    Change {
        relation: Some(relation(CONTROL_TABLE, "txferry", "notes", &columns)),
        content: Content { tag: b'I', body },
    }
}

/// One row of a rewritten table, as a logical message. Its further columns are null.
pub fn copied_row(row: &Row, further_columns: usize) -> Change {
    let line = format!(
        "{}\t{}{}\n",
        row.id,
        row.rank,
        "\t\\N".repeat(further_columns)
    );
    let length = (line.len() as u32).to_be_bytes();
    let body = [&[1][..], &[0; 8], b"txferry\0", &length, line.as_bytes()].concat();
    Change {
        relation: None,
        content: Content { tag: b'M', body },
    }
}

/// The record that prepares or ends a transaction.
#[derive(Clone, Copy)]
pub struct End {
    pub xid: u32,
    pub position: Position,
    pub time: Time,
}

impl End {
    /// The flags, the record's own position, the position after it, and the time.
    fn fields(&self) -> Vec<u8> {
        const YEAR_2000: i64 = 946_684_800_000_000;
        let time = (self.time.0 - YEAR_2000).to_be_bytes();
        [&[0; 9][..], &self.position.0.to_be_bytes(), &time].concat()
    }

    pub fn commit(&self) -> Vec<u8> {
        [b"C", &self.fields()[..]].concat()
    }

    pub fn stream_commit(&self) -> Vec<u8> {
        [b"c", &self.xid.to_be_bytes()[..], &self.fields()].concat()
    }

    /// `tag` is that of a prepare, a stream's prepare, or the commit of a prepared transaction.
    pub fn two_phase(&self, tag: u8) -> Vec<u8> {
        [
            &[tag][..],
            &self.fields(),
            &self.xid.to_be_bytes(),
            b"gid\0",
        ]
        .concat()
    }

    pub fn rollback_prepared(&self) -> Vec<u8> {
        let fields = self.fields();
        let time = &fields[fields.len() - 8..];
        [b"r", &fields[..], time, &self.xid.to_be_bytes(), b"gid\0"].concat()
    }

    pub fn begin(&self) -> Vec<u8> {
        [b"B", &[0; 16][..], &self.xid.to_be_bytes()].concat()
    }

    pub fn begin_prepare(&self) -> Vec<u8> {
        [b"b", &[0; 24][..], &self.xid.to_be_bytes(), b"gid\0"].concat()
    }
}

pub fn stream_start(xid: u32, is_first: bool) -> Vec<u8> {
    [b"S", &xid.to_be_bytes()[..], &[is_first.into()]].concat()
}

pub fn stream_stop() -> Vec<u8> {
    b"E".to_vec()
}

pub fn stream_abort(xid: u32, subxid: u32) -> Vec<u8> {
    [b"A", &xid.to_be_bytes()[..], &subxid.to_be_bytes()].concat()
}
