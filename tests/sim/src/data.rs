//! The simulated database, which refuses every impossible change, and its changes as events.

use std::collections::BTreeMap;

use txferry_core::event::{Event, Kind};
use txferry_stream::row::{Row, RowChange};

/// A promise that does not hold.
pub type Broken = String;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Table {
    /// Changes with each `Alter`, and is written into each row event.
    pub shape: u8,
    pub rows: BTreeMap<u8, u8>,
}

/// Each table has a materialized view, which outlives it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Database {
    pub tables: BTreeMap<u64, Table>,
    pub views: BTreeMap<u64, BTreeMap<u8, u8>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Create,
    Alter {
        shape: u8,
    },
    Drop,
    Truncate,
    Refresh,
    /// The key before, and the key and the value after.
    Row {
        shape: u8,
        old: Option<u8>,
        new: Option<(u8, u8)>,
    },
}

impl Database {
    pub fn apply(&mut self, id: u64, change: Change) -> Result<(), Broken> {
        let impossible = || format!("{change:?} is impossible on table {id}");
        if change == Change::Create {
            return self
                .tables
                .insert(id, Table::default())
                .map_or(Ok(()), |_| Err(impossible()));
        }
        let table = self.tables.get_mut(&id).ok_or_else(impossible)?;
        match change {
            Change::Create | Change::Drop => drop(self.tables.remove(&id)),
            Change::Alter { shape } => table.shape = shape,
            Change::Truncate => table.rows.clear(),
            Change::Refresh => drop(self.views.insert(id, table.rows.clone())),
            Change::Row { shape, old, new } => {
                let is_missing = old.is_some_and(|key| table.rows.remove(&key).is_none());
                if shape != table.shape
                    || is_missing
                    || new.is_some_and(|(k, v)| table.rows.insert(k, v).is_some())
                {
                    return Err(impossible());
                }
            }
        }
        Ok(())
    }
}

impl Change {
    pub fn encode(self) -> (Kind, Vec<u8>) {
        let row = |tag, cells: [u8; 3]| {
            [
                vec![tag, 0, 3],
                cells.map(|cell| [b'b', 0, 0, 0, 1, cell]).concat(),
            ]
            .concat()
        };
        match self {
            Change::Create => (Kind::Create, vec![0]),
            Change::Alter { shape } => (Kind::Alter, vec![shape]),
            Change::Drop => (Kind::Drop, Vec::new()),
            Change::Truncate => (Kind::Truncate, Vec::new()),
            Change::Refresh => (Kind::Append, Vec::new()),
            Change::Row { shape, old, new } => {
                let kind = old.map_or(Kind::Insert, |_| new.map_or(Kind::Delete, |_| Kind::Update));
                let (old, new) = (
                    old.map(|key| row(b'K', [key, 0, shape])),
                    new.map(|(k, v)| row(b'N', [k, v, shape])),
                );
                (kind, old.into_iter().chain(new).flatten().collect())
            }
        }
    }

    pub fn decode(event: &Event) -> Option<Self> {
        Some(match event.kind {
            Kind::Create => Change::Create,
            Kind::Alter => Change::Alter {
                shape: event.payload[0],
            },
            Kind::Drop => Change::Drop,
            Kind::Truncate => Change::Truncate,
            Kind::Append => Change::Refresh,
            kind => {
                let change = RowChange::decode(kind, event.payload).ok()?;
                let (old, new) = (change.old.map(cells), change.new.map(cells));
                let shape = old.as_ref().or(new.as_ref())?[2];
                Change::Row {
                    shape,
                    old: old.map(|old| old[0]),
                    new: new.map(|new| (new[0], new[1])),
                }
            }
        })
    }
}

pub fn cells(row: Row) -> Vec<u8> {
    row.cells()
        .filter_map(|cell| cell.value())
        .map(|value| value[0])
        .collect()
}
