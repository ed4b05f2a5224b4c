//! Cuts tables into the ranges of pages that workers copy in parallel.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};
use txferry_core::{ErrorKind, ObjectId, Result};
use txferry_pgschema::{Record, Schema, Table};
use txferry_pgwire::{Conn, Row};

use crate::server::array;
use crate::state::pages::Pages;

const MAX_RANGE_BYTES: u64 = 128 << 20;

/// Rows that are copied in one go: a table, or a range of its pages. Dumps store this.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CopyRange {
    pub table: ObjectId,
    /// Whether the rows are in COPY's binary format, and not in its text format.
    pub binary: bool,
    /// An estimate of the size on disk.
    pub bytes: u64,
    first_page: u64,
    /// The first page after the range. A table's last range has none.
    end_page: Option<u64>,
}

impl CopyRange {
    /// A whole table, of no known size.
    pub fn whole(table: ObjectId, binary: bool) -> Self {
        Self {
            table,
            binary,
            bytes: 0,
            first_page: 0,
            end_page: None,
        }
    }

    /// The value of COPY's option FORMAT.
    pub fn format(&self) -> &'static str {
        if self.binary { "binary" } else { "text" }
    }

    pub fn pages(&self) -> Pages {
        Pages {
            first: self.first_page,
            end: self.end_page,
        }
    }

    /// What is left of the range without these pages, which are [merged](Pages::merged).
    pub fn without(&self, taken: &[Pages]) -> Vec<CopyRange> {
        let left = self.pages().without(taken);
        let size = |pages: Pages| Some(pages.end? - pages.first);
        let part = |pages: &Pages| Self {
            bytes: match (size(*pages), size(self.pages())) {
                (Some(part), Some(whole)) => self.bytes * part / whole.max(1),
                _ => self.bytes / left.len() as u64,
            },
            first_page: pages.first,
            end_page: pages.end,
            ..*self
        };
        left.iter().map(part).collect()
    }
}

/// Cuts the logged ones of these tables into ranges, and returns them with the largest first.
pub fn plan(
    conn: &mut Conn,
    schema: &Schema,
    tables: impl Iterator<Item = ObjectId>,
) -> Result<Vec<CopyRange>> {
    let tables: Vec<Table> = tables
        .filter_map(|id| schema.table(id))
        .filter(|table| table.logged)
        .collect();
    let mut ranges = Vec::new();
    for (table, size) in tables.iter().zip(read_sizes(conn, &tables)?) {
        let bytes: u64 = size.parse(0)?;
        let page_bytes: u64 = size.parse(1)?;
        let toast_bytes: u64 = size.parse(2)?;
        let binary = can_copy_in_binary(schema, table);
        let count = bytes.div_ceil(MAX_RANGE_BYTES).max(1);
        let pages_each = (bytes / page_bytes.max(1)).div_ceil(count);
        for index in 0..count {
            let is_last = index + 1 == count;
            ranges.push(CopyRange {
                table: ObjectId(table.oid.into()),
                binary,
                bytes: (bytes + toast_bytes) / count,
                first_page: index * pages_each,
                end_page: (!is_last).then_some((index + 1) * pages_each),
            });
        }
    }
    ranges.sort_by_key(|range| Reverse(range.bytes));
    Ok(ranges)
}

fn can_copy_in_binary(schema: &Schema, table: &Table) -> bool {
    // The target's version of an extension may give its table's columns other types.
    let record = schema.get(ObjectId(table.oid.into()));
    let belongs_to_extension = record.is_some_and(Record::is_member);
    let may_have_other_types = belongs_to_extension || schema.settings().rows_only;
    !may_have_other_types && table.stored_columns().all(|column| column.binary)
}

/// A row for each table, with its size, that of a page and that of its TOAST table, in bytes.
///
/// The exact size needs a lock on the table. If one is not to be had soon, the planner's estimates
/// serve instead.
fn read_sizes(conn: &mut Conn, tables: &[Table]) -> Result<Vec<Row>> {
    let oids = array::of_numbers(tables.iter().map(|table| table.oid));
    let query = |size: &str, toast_size: &str| {
        format!(
            "select set_config('lock_timeout', '100ms', true);
             select coalesce({size}, 0), page, coalesce({toast_size}, 0)
             from unnest('{oids}'::oid[]) with ordinality as u(id, place)
               left join pg_class main on main.oid = id
               left join pg_class toast on toast.oid = main.reltoastrelid,
               cast(current_setting('block_size') as int8) as page
             order by place"
        )
    };
    let exact = query("pg_relation_size(id)", "pg_relation_size(toast.oid)");
    let estimated = query("main.relpages * page", "toast.relpages * page");
    match conn.simple(&exact) {
        Err(error) if error.kind() == ErrorKind::Failed => conn.simple(&estimated),
        outcome => outcome,
    }
}
