//! The events of a batch, with the identity of each object: which table each name meant when.
//!
//! Hive's events know objects only by name. A name that the batch has not seen is taken for an
//! object that was there before it. That holds for a write id which comes before its table's
//! creation too: the creation then turns that supposed old table into the new one.

mod nullify;
mod written;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use txferry_core::ObjectId;
use txferry_core::nullify::Tally;
use txferry_core::nullify::objects::{Op, Task};

use self::written::WrittenPartitions;
use super::change::{Change, Record, Verb};
use crate::image::{Cursor, SyncExtent, SyncLevel, Unread};
use crate::model::{TableName, TableSelection};

/// An event, tied to its transaction and its table.
pub struct TrackedEvent {
    pub record: Record,
    pub txn: Option<u64>,
    /// An index into [`History::tables`].
    pub table: Option<usize>,
    /// What the nullifier sees of it. The start and the end of a transaction have none.
    task: Option<Task>,
}

/// One table, through all its names in the batch.
pub struct TrackedTable {
    id: ObjectId,
    pub name: TableName,
    /// Its name before the batch, unless the batch created it.
    pub name_before: Option<TableName>,
    /// The positions of the events that created or renamed it.
    pub named_at: Vec<u64>,
    pub is_alive: bool,
    /// What must be read of it even if the nullifier removes all its events.
    required: SyncExtent,
    /// The living partitions that events have named.
    partitions: HashMap<String, ObjectId>,
    /// The names that partitions have given up. Some may have been taken again.
    vacated: BTreeSet<String>,
    pub written: WrittenPartitions,
    /// What could not be read of it before the batch.
    pub unread: Vec<Unread>,
    /// Its parts whose files may have grown since they were copied.
    pub growing: Option<SyncExtent>,
}

impl TrackedTable {
    /// The names that partitions have given up, and that none has now.
    pub fn unused_partition_names(&self) -> Vec<String> {
        let is_unused = |name: &&String| !self.partitions.contains_key(*name);
        self.vacated.iter().filter(is_unused).cloned().collect()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TxnState {
    #[default]
    Open,
    Committed,
    Aborted,
}

/// A source transaction, as of the last event.
#[derive(Default)]
pub struct TrackedTxn {
    pub state: TxnState,
    /// It was open before the batch, so the target may have it open too.
    pub was_open_before: bool,
    pub writes: Vec<TableWrite>,
}

/// A write id in a table.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct TableWrite {
    /// An index into [`History::tables`].
    pub table: usize,
    pub id: u64,
}

/// How much of a database is read, beside its tables.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum DatabaseExtent {
    #[default]
    Definition,
    WithFunctions,
}

impl DatabaseExtent {
    /// How much of a database a replication carries.
    pub fn carried(selection: &TableSelection, db: &str) -> Self {
        if selection.has_all_of(db) {
            Self::WithFunctions
        } else {
            Self::Definition
        }
    }
}

/// The events of a batch, and the objects and transactions that they are about.
#[derive(Default)]
pub struct History {
    pub events: Vec<TrackedEvent>,
    pub tables: Vec<TrackedTable>,
    pub txns: BTreeMap<u64, TrackedTxn>,
    /// The names that tables have given up, and the temporary ones that they may have on a target.
    pub vacated: BTreeSet<TableName>,
    /// The databases that events were about, with how much of each may have changed.
    pub databases: BTreeMap<String, DatabaseExtent>,
    /// The events that [`History::forget_pointless`] has removed.
    pub forgotten: Tally,
    /// The index of each living table.
    by_name: HashMap<TableName, usize>,
    /// The living databases and functions. A database's key has no function.
    other_ids: HashMap<(String, Option<String>), ObjectId>,
    /// The transaction of each write id.
    writers: HashMap<TableWrite, u64>,
    last_id: u64,
}

impl History {
    /// A history with no events yet, which knows a cursor's open transactions and pending tables.
    pub fn after(cursor: &Cursor) -> Self {
        let mut history = Self::default();
        for (txn, writes) in &cursor.open {
            history.txns.entry(*txn).or_default().was_open_before = true;
            for (name, id) in writes {
                let table = history.table(name);
                history.add_write(*txn, table, *id);
            }
        }
        for (name, extent) in &cursor.pending {
            let table = history.table(name);
            history.tables[table].required.merge(extent);
        }
        for (txn, name, partitions) in &cursor.written {
            let table = history.table(name);
            history.tables[table]
                .written
                .begin(*txn, partitions.clone());
        }
        for (name, extent) in &cursor.growing {
            let table = history.table(name);
            history.tables[table].growing = Some(extent.clone());
        }
        for unread in &cursor.unread {
            let table = history.table(&unread.table);
            history.tables[table].unread.push(unread.clone());
        }
        history
    }

    /// The index of the table that has this name now. It is added if it is not known yet.
    pub fn table(&mut self, name: &TableName) -> usize {
        if let Some(index) = self.by_name.get(name) {
            return *index;
        }
        // A name that was given up in the batch cannot mean a table from before it.
        let is_old = !self.vacated.contains(name);
        let table = TrackedTable {
            id: self.new_id(),
            name: name.clone(),
            name_before: is_old.then(|| name.clone()),
            named_at: Vec::new(),
            is_alive: true,
            required: SyncExtent::default(),
            partitions: HashMap::new(),
            vacated: BTreeSet::new(),
            written: WrittenPartitions::default(),
            unread: Vec::new(),
            growing: None,
        };
        let index = self.tables.len();
        self.tables.push(table);
        self.by_name.insert(name.clone(), index);
        index
    }

    /// Gives a transaction a write id, unless it is known to have it.
    pub fn add_write(&mut self, txn: u64, table: usize, id: u64) {
        let write = TableWrite { table, id };
        let previous_writer = self.writers.insert(write, txn);
        if previous_writer != Some(txn) {
            self.txns.entry(txn).or_default().writes.push(write);
        }
    }

    pub fn is_open(&self, txn: u64) -> bool {
        self.txns
            .get(&txn)
            .is_some_and(|it| it.state == TxnState::Open)
    }

    pub fn has_writes(&self, txn: u64) -> bool {
        self.txns.get(&txn).is_some_and(|it| !it.writes.is_empty())
    }

    /// A transaction's write ids in the tables that have not been dropped.
    pub fn living_writes(&self, txn: &TrackedTxn) -> impl Iterator<Item = TableWrite> {
        let writes = txn.writes.iter().copied();
        writes.filter(|write| self.tables[write.table].is_alive)
    }

    /// Adds the next event, and returns it.
    pub fn add(&mut self, record: Record) -> &mut TrackedEvent {
        let mut txn = None;
        let mut table = None;
        let mut task = None;
        match &record.change {
            Change::Open { txn: id }
            | Change::Commit { txn: id, .. }
            | Change::Abort { txn: id } => {
                txn = Some(*id);
                let tracked = self.txns.entry(*id).or_default();
                tracked.state = match record.change {
                    Change::Commit { .. } => TxnState::Committed,
                    Change::Abort { .. } => TxnState::Aborted,
                    _ => TxnState::Open,
                };
                for write in tracked
                    .writes
                    .iter()
                    .filter(|_| tracked.state != TxnState::Open)
                {
                    self.tables[write.table].written.end(*id);
                }
            }
            Change::WriteId {
                txn: writer,
                table: name,
                id,
            } => {
                let index = self.table(name);
                if !self.writers.contains_key(&TableWrite {
                    table: index,
                    id: *id,
                }) {
                    self.tables[index].written.begin(*writer, BTreeSet::new());
                }
                self.add_write(*writer, index, *id);
                txn = Some(*writer);
                table = Some(index);
                task = Some(self.table_task(Op::Write, index));
            }
            Change::Database { db, verb } => task = Some(self.change_database(db, verb)),
            Change::Function { db, name, verb } => {
                task = Some(self.change_function(db, name, verb))
            }
            Change::Table {
                table: name,
                partition,
                verb,
            } => {
                let index = match verb {
                    Verb::RenameFrom(old_name) if partition.is_none() => self.table(old_name),
                    _ => self.table(name),
                };
                table = Some(index);
                task = Some(match partition {
                    Some(partition) => self.change_partition(index, partition, verb),
                    None => self.change_table(index, name, verb, record.position),
                });
                if let Verb::Write(Some(id)) = *verb {
                    txn = self.writers.get(&TableWrite { table: index, id }).copied();
                }
            }
        }
        self.events.push(TrackedEvent {
            record,
            txn,
            table,
            task,
        });
        self.events.last_mut().expect("one has just been added")
    }

    fn change_database(&mut self, db: &str, verb: &Verb) -> Task {
        let extent = self.databases.entry(db.to_owned()).or_default();
        if *verb != Verb::Describe {
            *extent = DatabaseExtent::WithFunctions;
        }
        let task = Task::new(op_of(verb), self.other_id(db, None));
        if *verb == Verb::Drop {
            let tables = self.by_name.keys().filter(|name| name.db == db);
            for name in tables.cloned().collect::<Vec<_>>() {
                self.end_table(&name);
            }
            self.other_ids.retain(|(other, _), _| other != db);
        }
        task
    }

    fn change_function(&mut self, db: &str, name: &str, verb: &Verb) -> Task {
        self.databases
            .insert(db.to_owned(), DatabaseExtent::WithFunctions);
        let task = Task {
            ancestors: vec![self.other_id(db, None)],
            ..Task::new(op_of(verb), self.other_id(db, Some(name)))
        };
        if *verb == Verb::Drop {
            self.other_ids
                .remove(&(db.to_owned(), Some(name.to_owned())));
        }
        task
    }

    /// `name` is the table's name after the change.
    fn change_table(&mut self, index: usize, name: &TableName, verb: &Verb, position: u64) -> Task {
        let table = &mut self.tables[index];
        match verb {
            Verb::Create => {
                table.name_before = None;
                table.named_at.push(position);
                table.required.merge(&SyncExtent::whole());
            }
            Verb::Drop => self.end_table(name),
            Verb::RenameFrom(old_name) => {
                table.name = name.clone();
                table.named_at.push(position);
                self.end_table(name);
                self.by_name.remove(old_name);
                self.by_name.insert(name.clone(), index);
                self.vacated.insert(old_name.clone());
                self.vacated.insert(name.temporary(position));
            }
            Verb::Reshape => {
                table.required.raise(None, SyncLevel::Add);
                table.required.constraints = true;
            }
            Verb::Rewrite => table.required.merge(&SyncExtent::whole()),
            Verb::Constrain => table.required.constraints = true,
            _ => {}
        }
        self.table_task(op_of(verb), index)
    }

    /// `name` is the partition's name after the change.
    fn change_partition(&mut self, index: usize, name: &str, verb: &Verb) -> Task {
        let old_name = match verb {
            Verb::RenamePartitionFrom(old_name) => old_name,
            _ => name,
        };
        let known_id = self.tables[index].partitions.remove(old_name);
        let id = known_id.unwrap_or_else(|| self.new_id());
        let table = &mut self.tables[index];
        if *verb == Verb::Drop || old_name != name {
            table.vacated.insert(old_name.to_owned());
        }
        if *verb != Verb::Drop {
            table.partitions.insert(name.to_owned(), id);
            table.written.name(name);
        }
        let mut task = self.table_task(op_of(verb), index);
        task.ancestors.insert(0, task.object);
        task.object = id;
        task
    }

    /// Marks the table that has this name as dropped, if there is one.
    fn end_table(&mut self, name: &TableName) {
        if let Some(index) = self.by_name.remove(name) {
            self.tables[index].is_alive = false;
            self.vacated.insert(name.clone());
        }
    }

    fn table_task(&mut self, op: Op, index: usize) -> Task {
        let db = self.tables[index].name.db.clone();
        Task {
            ancestors: vec![self.other_id(&db, None)],
            ..Task::new(op, self.tables[index].id)
        }
    }

    /// The id of a database, or of a function in it.
    fn other_id(&mut self, db: &str, function: Option<&str>) -> ObjectId {
        let key = (db.to_owned(), function.map(str::to_owned));
        let unused = self.new_id();
        *self.other_ids.entry(key).or_insert(unused)
    }

    fn new_id(&mut self) -> ObjectId {
        self.last_id += 1;
        ObjectId(self.last_id)
    }
}

/// What the nullifier calls a change.
fn op_of(verb: &Verb) -> Op {
    match verb {
        Verb::Create => Op::Create,
        Verb::Drop => Op::Drop,
        Verb::Describe => Op::Describe,
        Verb::RenameFrom(_) | Verb::RenamePartitionFrom(_) | Verb::Reshape => {
            Op::Alter { merges: true }
        }
        Verb::Constrain | Verb::Relocate | Verb::Rewrite => Op::Alter { merges: false },
        Verb::Truncate => Op::Truncate,
        Verb::Overwrite => Op::Overwrite,
        Verb::Append => Op::Append,
        Verb::Write(_) => Op::Write,
    }
}
