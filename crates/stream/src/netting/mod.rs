//! Netting: many changes of a row become one, or none.
//!
//! A [`Netter`] gathers the row events of any number of tables, and hands their net changes to an
//! [`Output`]. The loader's output writes them to the target, that of `dump --compact` writes them
//! as events, and that of `events --explain` only listens for what was removed.

pub mod rows;

use foldhash::HashMap;
use txferry_core::event::Kind;
use txferry_core::nullify::Rule;
use txferry_core::{Error, EventId, ObjectId, Result};

use self::rows::NetRows;
use crate::row::{Format, Row, RowChange};

/// Where net changes go. `T` is what the output needs to know of a table.
pub trait Output<T> {
    /// Hears that `event` has become pointless because of the event `by`.
    fn removed(&mut self, rule: Rule, event: EventId, by: EventId);

    /// Takes one table's net changes, of which there may be none.
    fn write(&mut self, table: &T, format: Format, rows: &NetRows) -> Result<()>;

    /// Names the table in an error about one of its events.
    fn blame(&self, _table: &T, error: Error) -> Error {
        error
    }
}

/// How a table's changes reach the output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// As one net change for each row.
    Netted,
    /// Each update and delete by itself, in the source's order, to which no unique index can
    /// object.
    Source,
}

pub struct Netter<T> {
    tables: HashMap<ObjectId, NetTable<T>>,
    bytes: usize,
    changed_rows: usize,
}

struct NetTable<T> {
    info: T,
    order: Order,
    /// The form of the values that are held. Keys of different forms cannot be compared.
    format: Option<Format>,
    rows: NetRows,
}

impl<T> NetTable<T> {
    fn write(&self, output: &mut impl Output<T>) -> Result<()> {
        if self.rows.is_empty() {
            return Ok(());
        }
        output.write(&self.info, self.format.unwrap_or(Format::Text), &self.rows)
    }

    fn flush(&mut self, output: &mut impl Output<T>) -> Result<()> {
        self.write(output)?;
        self.rows.clear();
        Ok(())
    }

    #[inline]
    fn add(&mut self, id: EventId, change: &RowChange, output: &mut impl Output<T>) -> Result<()> {
        let goes_alone = self.order == Order::Source && change.kind != Kind::Insert;
        let has_other_format = change.format.is_some() && change.format != self.format;
        if goes_alone || has_other_format {
            self.flush(output)?;
            self.format = change.format.or(self.format);
        }
        let added = self.rows.add(id, change, |rule, event, by| {
            output.removed(rule, event, by)
        });
        added.map_err(|error| output.blame(&self.info, error))?;
        if goes_alone {
            self.flush(output)?;
        }
        Ok(())
    }
}

impl<T> Default for Netter<T> {
    fn default() -> Self {
        Self {
            tables: HashMap::default(),
            bytes: 0,
            changed_rows: 0,
        }
    }
}

impl<T> Netter<T> {
    /// What was said of a table when it was opened. `None` if it is not open.
    #[inline]
    pub fn table(&self, table: ObjectId) -> Option<&T> {
        self.tables.get(&table).map(|table| &table.info)
    }

    pub fn table_mut(&mut self, table: ObjectId) -> Option<&mut T> {
        self.tables.get_mut(&table).map(|table| &mut table.info)
    }

    /// The values that are held of the row which an update or a delete is about to replace.
    #[inline]
    pub fn replaced_by(&mut self, table: ObjectId, change: &RowChange) -> Option<Row<'_>> {
        let row = change
            .old
            .or(change.new)
            .filter(|_| change.kind != Kind::Insert)?;
        let rows = &mut self.tables.get_mut(&table)?.rows;
        // A lookup indexes the rows, whose keys then take memory.
        let bytes_before = rows.bytes();
        rows.index_all();
        self.bytes += rows.bytes() - bytes_before;
        rows.held(row)
    }

    /// Starts to take the changes of a table that is not open. `key` is the cells that name a row.
    pub fn open(&mut self, table: ObjectId, key: Vec<usize>, order: Order, info: T) {
        let rows = NetRows::new(key);
        self.tables.insert(
            table,
            NetTable {
                info,
                order,
                format: None,
                rows,
            },
        );
    }

    /// Takes the next change of an open table.
    #[inline]
    pub fn add(
        &mut self,
        table: ObjectId,
        id: EventId,
        change: &RowChange,
        output: &mut impl Output<T>,
    ) -> Result<()> {
        let not_open = || Error::failed("a row has no table, which is a bug");
        let table = self.tables.get_mut(&table).ok_or_else(not_open)?;
        let bytes_before = table.rows.bytes();
        let existing_before = table.rows.existing_rows();
        table.add(id, change, output)?;
        self.bytes = self.bytes + table.rows.bytes() - bytes_before;
        self.changed_rows += table.rows.existing_rows().saturating_sub(existing_before);
        Ok(())
    }

    /// The memory that the net changes take.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// How many of the target's rows have been updated or deleted, over all flushes.
    #[inline]
    pub fn changed_rows(&self) -> usize {
        self.changed_rows
    }

    /// Whether this table has all the net changes that are held.
    pub fn holds_only(&self, table: ObjectId) -> bool {
        self.tables
            .get(&table)
            .is_some_and(|table| table.rows.bytes() == self.bytes)
    }

    /// Writes out every table's net changes, in the order of the tables' ids, and closes the
    /// tables.
    pub fn flush(&mut self, output: &mut impl Output<T>) -> Result<()> {
        let mut tables: Vec<_> = self.tables.drain().collect();
        tables.sort_unstable_by_key(|(id, _)| *id);
        self.bytes = 0;
        for (_, table) in tables {
            table.write(output)?;
        }
        Ok(())
    }

    /// Writes out one table's net changes. The table stays open.
    pub fn flush_table(&mut self, table: ObjectId, output: &mut impl Output<T>) -> Result<()> {
        let Some(table) = self.tables.get_mut(&table) else {
            return Ok(());
        };
        self.bytes -= table.rows.bytes();
        table.flush(output)
    }

    /// As [`Netter::flush_table`], but the table keeps its memory for as many changes again.
    pub fn flush_table_for_more(
        &mut self,
        table: ObjectId,
        output: &mut impl Output<T>,
    ) -> Result<()> {
        let Some(table) = self.tables.get_mut(&table) else {
            return Ok(());
        };
        self.bytes -= table.rows.bytes();
        table.write(output)?;
        table.rows.clear_for_more();
        Ok(())
    }

    /// Closes a table without writing its net changes.
    pub fn discard(&mut self, table: ObjectId) {
        if let Some(table) = self.tables.remove(&table) {
            self.bytes -= table.rows.bytes();
        }
    }
}
