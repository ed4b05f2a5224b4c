//! A batch of events, by identity: which table each name meant when, and which events the nullifier
//! removes.
//!
//! Hive's events know objects only by name. A name that the batch has not seen is taken for an
//! object that was there before it. So is the table of a write id that comes before its table's
//! creation, which then adopts it.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use txferry_core::ObjectId;
use txferry_core::nullify::objects::{self, Op, Removal, Task};
use txferry_core::nullify::{Rule, Tally};

use super::change::{Change, Verb};
use super::notifications::Record;
use crate::image::{Cursor, SyncExtent, SyncLevel};
use crate::model::names::TableName;

pub struct Event {
    pub record: Record,
    pub txn: Option<u64>,
    /// Its index among the [`History::tables`].
    pub table: Option<usize>,
    /// Events of transactions as such have none.
    task: Option<Task>,
}

pub struct Table {
    id: ObjectId,
    pub name: TableName,
    /// Its name before the batch, unless the batch created it.
    pub origin: Option<TableName>,
    pub namings: Vec<u64>,
    pub is_alive: bool,
    /// What must be read whichever of its events survive.
    pub want: SyncExtent,
    pub partitions: HashMap<String, ObjectId>,
    /// The names that partitions have given up. Some may have been taken again.
    pub vacated: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TxnState {
    #[default]
    Open,
    Committed,
    Aborted,
}

#[derive(Default)]
pub struct Txn {
    pub fate: TxnState,
    /// It was open before the batch, so the target may have it open too.
    pub is_carried: bool,
    /// Each table's index, and the write id there.
    pub writes: Vec<(usize, u64)>,
}

#[derive(Default)]
pub struct History {
    pub events: Vec<Event>,
    pub tables: Vec<Table>,
    pub txns: BTreeMap<u64, Txn>,
    /// The names that tables have given up, or may have waited under.
    pub vacated: BTreeSet<TableName>,
    /// The databases that events were about, and whether their functions may have changed.
    pub databases: BTreeMap<String, bool>,
    /// The events that [`History::forget_pointless`] has removed.
    pub forgotten: Tally,
    by_name: HashMap<TableName, usize>,
    /// Databases, and functions in them.
    others: HashMap<(String, Option<String>), ObjectId>,
    writers: HashMap<(usize, u64), u64>,
    last_id: u64,
}

impl History {
    pub fn after(cursor: &Cursor) -> Self {
        let mut history = Self::default();
        for (txn, writes) in &cursor.open {
            history.txns.entry(*txn).or_default().is_carried = true;
            for (name, id) in writes {
                let table = history.table(name);
                history.note_write(*txn, table, *id);
            }
        }
        for (name, want) in &cursor.owed {
            let table = history.table(name);
            history.tables[table].want.merge(want);
        }
        history
    }

    fn new_id(&mut self) -> ObjectId {
        self.last_id += 1;
        ObjectId(self.last_id)
    }

    /// The index of the table that has this name now.
    pub fn table(&mut self, name: &TableName) -> usize {
        if let Some(index) = self.by_name.get(name) {
            return *index;
        }
        // A name that was given up in the batch cannot mean a table from before it.
        let origin = (!self.vacated.contains(name)).then(|| name.clone());
        let (id, name, want) = (self.new_id(), name.clone(), SyncExtent::default());
        let (namings, partitions, vacated) = Default::default();
        self.by_name.insert(name.clone(), self.tables.len());
        self.tables.push(Table {
            id,
            name,
            origin,
            namings,
            is_alive: true,
            want,
            partitions,
            vacated,
        });
        self.tables.len() - 1
    }

    pub fn note_write(&mut self, txn: u64, table: usize, id: u64) {
        if self.writers.insert((table, id), txn) != Some(txn) {
            self.txns.entry(txn).or_default().writes.push((table, id));
        }
    }

    fn other(&mut self, db: &str, function: Option<&str>, verb: &Verb) -> ObjectId {
        let (key, fresh) = ((db.to_owned(), function.map(str::to_owned)), self.new_id());
        match verb {
            Verb::Drop => self.others.remove(&key).unwrap_or(fresh),
            _ => *self.others.entry(key).or_insert(fresh),
        }
    }

    pub fn add(&mut self, record: Record) {
        let (mut txn, mut table, mut task) = (None, None, None);
        match &record.change {
            Change::Open { txn: id }
            | Change::Commit { txn: id, .. }
            | Change::Abort { txn: id } => {
                txn = Some(*id);
                self.txns.entry(*id).or_default().fate = match record.change {
                    Change::Commit { .. } => TxnState::Committed,
                    Change::Abort { .. } => TxnState::Aborted,
                    _ => TxnState::Open,
                };
            }
            Change::WriteId {
                txn: id,
                table: name,
                id: write,
            } => {
                let index = self.table(name);
                self.note_write(*id, index, *write);
                (txn, table, task) = (Some(*id), Some(index), Some(self.task(Op::Write, index)));
            }
            Change::Database { db, verb } => {
                *self.databases.entry(db.clone()).or_default() |= *verb != Verb::Describe;
                task = Some(Task::new(op_of(verb), self.other(db, None, verb)));
                if *verb == Verb::Drop {
                    let names: Vec<_> = self
                        .by_name
                        .keys()
                        .filter(|name| name.db == *db)
                        .cloned()
                        .collect();
                    names.iter().for_each(|name| self.end(name));
                    self.others.retain(|(other, _), _| other != db);
                }
            }
            Change::Function { db, name, verb } => {
                self.databases.insert(db.clone(), true);
                let ancestors = vec![self.other(db, None, &Verb::Describe)];
                task = Some(Task {
                    ancestors,
                    ..Task::new(op_of(verb), self.other(db, Some(name), verb))
                });
            }
            Change::Table {
                table: name,
                partition,
                verb,
            } => {
                let (index, done) = match partition {
                    Some(partition) => self.change_partition(name, partition, verb),
                    None => self.change_table(name, verb, record.position),
                };
                (table, task) = (Some(index), Some(done));
                if let Verb::Write(Some(id)) = verb {
                    txn = self.writers.get(&(index, *id)).copied();
                }
            }
        }
        self.events.push(Event {
            record,
            txn,
            table,
            task,
        });
    }

    fn task(&mut self, op: Op, table: usize) -> Task {
        let db = self.tables[table].name.db.clone();
        Task {
            ancestors: vec![self.other(&db, None, &Verb::Describe)],
            ..Task::new(op, self.tables[table].id)
        }
    }

    fn end(&mut self, name: &TableName) {
        if let Some(index) = self.by_name.remove(name) {
            self.tables[index].is_alive = false;
            self.vacated.insert(name.clone());
        }
    }

    fn change_table(&mut self, name: &TableName, verb: &Verb, position: u64) -> (usize, Task) {
        let index = self.table(if let Verb::RenameFrom(old) = verb {
            old
        } else {
            name
        });
        match verb {
            Verb::Create => {
                let table = &mut self.tables[index];
                table.origin = None;
                table.namings.push(position);
                table.want.merge(&SyncExtent::whole());
            }
            Verb::Drop => self.end(name),
            Verb::RenameFrom(old) => {
                self.end(name);
                self.by_name.remove(old);
                self.by_name.insert(name.clone(), index);
                self.vacated
                    .extend([old.clone(), name.while_moving(position)]);
                self.tables[index].name = name.clone();
                self.tables[index].namings.push(position);
            }
            Verb::Reshape => self.tables[index].want.merge(&SyncExtent {
                all: SyncLevel::Add,
                ..SyncExtent::whole()
            }),
            Verb::Rewrite => self.tables[index].want.merge(&SyncExtent::whole()),
            Verb::Constrain => self.tables[index].want.constraints = true,
            _ => {}
        }
        (index, self.task(op_of(verb), index))
    }

    fn change_partition(
        &mut self,
        name: &TableName,
        partition: &str,
        verb: &Verb,
    ) -> (usize, Task) {
        let (index, fresh) = (self.table(name), self.new_id());
        let above = self.task(op_of(verb), index);
        let table = &mut self.tables[index];
        let old = if let Verb::RenamePartitionFrom(old) = verb {
            old
        } else {
            partition
        };
        let id = table.partitions.remove(old).unwrap_or(fresh);
        if *verb == Verb::Drop || old != partition {
            table.vacated.insert(old.to_owned());
        }
        if *verb != Verb::Drop {
            table.partitions.insert(partition.to_owned(), id);
        }
        (
            index,
            Task {
                ancestors: [vec![above.object], above.ancestors].concat(),
                ..Task::new(above.op, id)
            },
        )
    }

    /// For each event in the range, why it can go. A removal's `by` is the index of an event.
    pub fn nullify(&self, range: std::ops::Range<usize>) -> Vec<Option<Removal>> {
        let events = || {
            self.events
                .iter()
                .enumerate()
                .take(range.end)
                .skip(range.start)
        };
        let (mut opened, mut ends) = (BTreeSet::new(), HashMap::new());
        for (index, event) in events() {
            match event.record.change {
                Change::Open { txn } => _ = opened.insert(txn),
                Change::Commit { txn, .. } => {
                    _ = ends.insert(
                        txn,
                        Removal {
                            rule: Rule::Empty,
                            by: index,
                        },
                    )
                }
                Change::Abort { txn } => {
                    _ = ends.insert(
                        txn,
                        Removal {
                            rule: Rule::Aborted,
                            by: index,
                        },
                    )
                }
                _ => {}
            }
        }
        let end_of = |event: &Event| event.txn.and_then(|txn| ends.get(&txn)).copied();
        let mut removals = vec![None; range.len()];
        let (mut indexes, mut tasks) = (Vec::new(), Vec::new());
        for (index, event, task) in
            events().filter_map(|(index, event)| Some((index, event, event.task.as_ref()?)))
        {
            match end_of(event).filter(|end| end.rule == Rule::Aborted) {
                Some(abort) => removals[index - range.start] = Some(abort),
                None => {
                    indexes.push(index);
                    tasks.push(task.clone());
                }
            }
        }
        let mut writers = BTreeSet::new();
        for (index, removal) in indexes.iter().zip(objects::nullify(&tasks)) {
            // A write id outlasts its rows, and goes only with its table.
            let is_write_id = matches!(self.events[*index].record.change, Change::WriteId { .. });
            let removal = removal
                .filter(|it| !is_write_id || matches!(it.rule, Rule::Drop | Rule::CreateDrop));
            writers.extend(self.events[*index].txn.filter(|_| removal.is_none()));
            removals[index - range.start] = removal.map(|removal| Removal {
                by: indexes[removal.by],
                ..removal
            });
        }
        for (index, event) in events().filter(|(_, event)| event.task.is_none()) {
            let is_void = event
                .txn
                .is_some_and(|txn| opened.contains(&txn) && !writers.contains(&txn));
            removals[index - range.start] = end_of(event).filter(|_| is_void);
        }
        removals
    }

    /// Keeps a long backlog small. What the tables remember of the events stays.
    pub fn forget_pointless(&mut self) {
        let mut removals = self.nullify(0..self.events.len()).into_iter();
        self.events.retain(|event| {
            // The creation of what lives on is kept, for the sake of a drop that may still come.
            let Some(removal) = removals
                .next()
                .flatten()
                .filter(|it| it.rule != Rule::CreateAlter)
            else {
                return true;
            };
            self.forgotten.add(removal.rule, 1);
            if event.task.is_none() {
                event.txn.and_then(|txn| self.txns.remove(&txn));
            }
            false
        });
    }

    /// What must be read of each living table, by its index, for the sake of the events that
    /// survive.
    pub fn wants(&self, removals: &[Option<Removal>]) -> BTreeMap<usize, SyncExtent> {
        let mut wants = BTreeMap::new();
        let mut names = HashMap::new();
        for (index, table) in self
            .tables
            .iter()
            .enumerate()
            .filter(|(_, table)| table.is_alive)
        {
            if table.want != SyncExtent::default()
                || !table.vacated.is_empty()
                || !table.namings.is_empty()
            {
                wants.insert(index, table.want.clone());
            }
            names.extend(
                table
                    .partitions
                    .iter()
                    .map(|(name, id)| (*id, name.as_str())),
            );
        }
        for (event, _) in self
            .events
            .iter()
            .zip(removals)
            .filter(|(_, removal)| removal.is_none())
        {
            let (Some(index), Some(task)) = (event.table, &event.task) else {
                continue;
            };
            let (table, partition) = (&self.tables[index], names.get(&task.object).copied());
            if !table.is_alive || (partition.is_none() && task.object != table.id) {
                continue;
            }
            let level = match &event.record.change {
                Change::Table {
                    verb: Verb::Truncate | Verb::Overwrite | Verb::Relocate,
                    ..
                } => SyncLevel::Replace,
                _ if partition.is_some_and(|name| table.vacated.contains(name)) => {
                    SyncLevel::Replace
                }
                Change::Table {
                    verb: Verb::Create | Verb::RenamePartitionFrom(_),
                    ..
                } => SyncLevel::Mirror,
                Change::Table {
                    verb: Verb::Append, ..
                } => SyncLevel::Add,
                _ if partition.is_some() => SyncLevel::Add,
                _ => SyncLevel::Keep,
            };
            wants.entry(index).or_default().raise(partition, level);
        }
        wants
    }
}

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
