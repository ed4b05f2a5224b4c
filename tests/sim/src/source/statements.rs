//! Random statements: what each does to the data, and what it leaves in the WAL.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::messages::{self, Change, control_event};
use super::records::{self, FIRST_FURTHER_COLUMN};
use crate::database::{Action, BASE_TABLE, Database, Operation, Row, Table, VIEW};

/// There are few keys and few ranks, so that statements collide.
const KEYS: u8 = 6;
const MAX_TABLES: usize = 4;
const MAX_ATTNUM: i16 = 10;

pub struct Statement {
    pub table: u32,
    pub actions: Vec<Action>,
    pub changes: Vec<Change>,
}

impl Statement {
    fn new(table: u32, action: Action, change: Change) -> Self {
        Self {
            table,
            actions: vec![action],
            changes: vec![change],
        }
    }

    pub fn operations(&self) -> Vec<Operation> {
        let operation = |action: &Action| Operation {
            table: self.table,
            action: action.clone(),
        };
        self.actions.iter().map(operation).collect()
    }
}

/// Gives out OIDs and attnums. Like the server's OIDs, they are not taken back by an abort.
#[derive(Default)]
pub struct Author {
    /// For each table that was ever made, the last attnum.
    tables: BTreeMap<u32, i16>,
}

impl Author {
    /// A statement for a transaction that sees this state. The database may still refuse it.
    pub fn statement(&mut self, rng: &mut Rng, state: &Database) -> Statement {
        if state.tables.len() < MAX_TABLES && rng.u8(..12) == 0 {
            return self.create(rng);
        }
        let (&id, table) = rng.choice(&state.tables).expect("the base table stays");
        let last_attnum = self.tables.entry(id).or_insert(FIRST_FURTHER_COLUMN - 1);
        let mut columns = table.columns.clone();
        match rng.u8(..40) {
            0 | 1 if id != BASE_TABLE => {
                Statement::new(id, Action::Drop, control_event(records::drop_table(id)))
            }
            0..=2 if id == BASE_TABLE => Statement::new(
                id,
                Action::Refresh,
                control_event(records::put(records::refreshed_view())),
            ),
            3 => Statement::new(id, Action::Truncate, messages::truncate(id)),
            4..=6 if *last_attnum < MAX_ATTNUM => {
                *last_attnum += 1;
                columns.insert(*last_attnum);
                let record = records::table(id, &columns, *last_attnum);
                Statement::new(
                    id,
                    Action::AddColumn(*last_attnum),
                    control_event(records::put(record)),
                )
            }
            7 if let Some(attnum) = columns.pop_first() => {
                let record = records::table(id, &columns, *last_attnum);
                Statement::new(
                    id,
                    Action::DropColumn(attnum),
                    control_event(records::put(record)),
                )
            }
            8 => rewrite(id, table, *last_attnum),
            _ => write(rng, id, table),
        }
    }

    pub fn next_table(&self) -> u32 {
        VIEW + 1 + self.tables.len() as u32
    }

    /// Half are a `CREATE TABLE AS`, whose row is in the WAL before its table is.
    fn create(&mut self, rng: &mut Rng) -> Statement {
        let id = self.next_table();
        self.tables.insert(id, FIRST_FURTHER_COLUMN - 1);
        let table = Table::default();
        let mut statement = Statement {
            table: id,
            actions: vec![Action::Create],
            changes: Vec::new(),
        };
        if rng.bool() {
            let insert = write(rng, id, &table);
            statement.actions.extend(insert.actions);
            statement.changes = insert.changes;
        }
        statement
            .changes
            .push(control_event(records::put(records::table(
                id,
                &table.columns,
                0,
            ))));
        statement
    }
}

fn write(rng: &mut Rng, id: u32, table: &Table) -> Statement {
    let key = rng.u8(..KEYS);
    let old = table.rows.get(&key).cloned();
    let mut row = old.clone().unwrap_or(Row {
        id: key,
        rank: rng.u8(..KEYS),
        ..Row::default()
    });
    if let Some(attnum) = rng.choice(&table.columns) {
        row.values.insert(*attnum, rng.u8(..));
    }
    match rng.u8(..4) {
        0 => row.id = rng.u8(..KEYS),
        1 | 2 => row.rank = rng.u8(..KEYS),
        _ => {}
    }
    let is_delete = old.is_some() && rng.u8(..5) == 0;
    let new = if is_delete { None } else { Some(row) };
    let change = messages::write(id, &table.columns, old.as_ref(), new.as_ref());
    Statement::new(id, Action::Write { old, new }, change)
}

/// DDL that gives every row new values, after which the triggers send the whole table.
fn rewrite(id: u32, table: &Table, last_attnum: i16) -> Statement {
    let record = records::table(id, &table.columns, last_attnum);
    let mut statement = Statement::new(
        id,
        Action::Truncate,
        control_event(records::put_rewritten(record)),
    );
    statement
        .changes
        .push(control_event(records::rows_begin(id)));
    for old in table.rows.values() {
        let row = Row {
            id: old.rank,
            rank: old.id,
            ..Row::default()
        };
        statement
            .changes
            .push(messages::copied_row(&row, table.columns.len()));
        statement.actions.push(Action::Write {
            old: None,
            new: Some(row),
        });
    }
    statement.changes.push(control_event(records::rows_end(id)));
    statement
}
