//! The data at either end, and the operations that change it. It is too simple to be wrong.
//!
//! Each table has the key `id`, the column `rank`, which [`has_unique_rank`] in most, and any number
//! of further columns. One
//! materialized view holds the `id` and the `rank` of each row of [`BASE_TABLE`].

use std::collections::{BTreeMap, BTreeSet};

/// The table that the view reads. It is there from the start, and is never dropped.
pub const BASE_TABLE: u32 = 20_000;
pub const VIEW: u32 = 20_001;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Row {
    pub id: u8,
    pub rank: u8,
    /// The further columns that are not null, by attnum.
    pub values: BTreeMap<i16, u8>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Table {
    /// The attnums of the further columns.
    pub columns: BTreeSet<i16>,
    pub rows: BTreeMap<u8, Row>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Database {
    pub tables: BTreeMap<u32, Table>,
    pub view: Vec<(u8, u8)>,
}

#[derive(Clone, Debug)]
pub struct Operation {
    pub table: u32,
    pub action: Action,
}

#[derive(Clone, Debug)]
pub enum Action {
    Create,
    Drop,
    Truncate,
    AddColumn(i16),
    DropColumn(i16),
    /// An insert, an update or a delete.
    Write {
        old: Option<Row>,
        new: Option<Row>,
    },
    /// Fills the view from the table.
    Refresh,
}

/// Why a database refuses an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    RowMissing,
    Duplicate,
    /// A table or a column is missing, or is there already.
    Schema,
}

impl Operation {
    /// Whether two open transactions could not both hold these. Only writes of different rows share
    /// a table.
    pub fn conflicts_with(&self, other: &Operation) -> bool {
        if self.table != other.table {
            return false;
        }
        let (Action::Write { .. }, Action::Write { .. }) = (&self.action, &other.action) else {
            return true;
        };
        self.rows().any(|own| {
            other
                .rows()
                .any(|theirs| own.collides_with(theirs, self.table))
        })
    }

    fn rows(&self) -> impl Iterator<Item = &Row> {
        let rows = match &self.action {
            Action::Write { old, new } => [old.as_ref(), new.as_ref()],
            _ => [None, None],
        };
        rows.into_iter().flatten()
    }
}

impl Default for Database {
    fn default() -> Self {
        Self {
            tables: BTreeMap::from([(BASE_TABLE, Table::default())]),
            view: Vec::new(),
        }
    }
}

impl Database {
    /// After a refusal the database is to be thrown away.
    pub fn apply(&mut self, operation: &Operation) -> Result<(), Refusal> {
        if let Action::Create = operation.action {
            let earlier = self.tables.insert(operation.table, Table::default());
            return require(earlier.is_none(), Refusal::Schema);
        }
        let table = self
            .tables
            .get_mut(&operation.table)
            .ok_or(Refusal::Schema)?;
        match &operation.action {
            Action::Create => {}
            Action::Drop => {
                self.tables.remove(&operation.table);
            }
            Action::Truncate => table.rows.clear(),
            Action::AddColumn(attnum) => require(table.columns.insert(*attnum), Refusal::Schema)?,
            Action::DropColumn(attnum) => {
                require(table.columns.remove(attnum), Refusal::Schema)?;
                for row in table.rows.values_mut() {
                    row.values.remove(attnum);
                }
            }
            Action::Write { old, new } => {
                table.write(operation.table, old.as_ref(), new.as_ref())?
            }
            Action::Refresh => {
                self.view = table.rows.values().map(|row| (row.id, row.rank)).collect()
            }
        }
        Ok(())
    }

    /// The state that an open transaction with these operations sees.
    pub fn with<'a>(&self, operations: impl IntoIterator<Item = &'a Operation>) -> Database {
        let mut state = self.clone();
        for operation in operations {
            state
                .apply(operation)
                .expect("its locks keep an operation possible");
        }
        state
    }
}

/// The rows of the other tables can be spread over lanes.
pub fn has_unique_rank(table: u32) -> bool {
    table % 3 != 1
}

impl Row {
    fn collides_with(&self, other: &Row, table: u32) -> bool {
        self.id == other.id || (self.rank == other.rank && has_unique_rank(table))
    }
}

impl Table {
    fn write(&mut self, oid: u32, old: Option<&Row>, new: Option<&Row>) -> Result<(), Refusal> {
        if let Some(old) = old {
            self.rows.remove(&old.id).ok_or(Refusal::RowMissing)?;
        }
        if let Some(new) = new {
            require(
                new.values
                    .keys()
                    .all(|attnum| self.columns.contains(attnum)),
                Refusal::Schema,
            )?;
            let collides = |row: &Row| row.collides_with(new, oid);
            require(!self.rows.values().any(collides), Refusal::Duplicate)?;
            self.rows.insert(new.id, new.clone());
        }
        Ok(())
    }
}

fn require(holds: bool, refusal: Refusal) -> Result<(), Refusal> {
    if holds { Ok(()) } else { Err(refusal) }
}
