//! Decides, before a batch is loaded, which of its events on whole objects survive, and which rows
//! with them.
//!
//! The events on whole objects cut a batch into stretches. All the writes to one table in one
//! stretch are one task of the nullifier, so a plan's size does not depend on the number of rows.
//!
//! `CREATE TABLE AS` sends its rows before its table. They are put off until the command that makes
//! it.

use foldhash::HashMap;
use txferry_core::nullify::Rule;
use txferry_core::nullify::objects::{self, Op, Task};
use txferry_core::{EventId, ObjectId, Result};
use txferry_log::Log;
use txferry_pgschema::{Change, Schema};

use crate::catalog::Catalog;
use crate::id_set::IdSet;
use crate::items::{self, Command, GO_ON, Item, Place};
use crate::payload::Payload;
use crate::sequencer::EventRun;
use crate::shape::Shape;

#[derive(Clone, Copy, Debug)]
pub struct Removal {
    pub rule: Rule,
    pub by: EventId,
}

/// A table's writes in the stretch that follows an event.
pub type Writes = (EventId, ObjectId);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Nullify,
    Plain,
    /// Plain, for a transaction that may yet abort.
    Uncommitted,
}

#[derive(Default)]
pub struct Plan {
    pub removed: HashMap<EventId, Removal>,
    pub removed_writes: HashMap<Writes, Removal>,
    /// For a command's last event, the tables that it made and their rows, which came before it.
    pub put_off: HashMap<EventId, Vec<(ObjectId, IdSet)>>,
}

impl Plan {
    pub fn new(
        log: &Log,
        parts: &[EventRun],
        schema: &Schema,
        catalog: &Catalog<Shape>,
        mode: Mode,
    ) -> Result<Self> {
        let mut planner = Planner::new(schema, catalog, mode);
        items::walk(log, parts, |place, item| {
            planner.add(place, item).and(GO_ON)
        })?;
        Ok(planner.finish())
    }

    /// Whether a table's first rows come before the command that makes it.
    pub fn puts_off(&self, table: ObjectId) -> bool {
        self.put_off
            .values()
            .flatten()
            .any(|(put_off, _)| *put_off == table)
    }
}

/// What a task stands for.
#[derive(Clone, Copy)]
enum Subject {
    Event(EventId),
    Writes(Writes),
}

struct Planner<'a> {
    schema: Schema,
    catalog: &'a Catalog<Shape>,
    mode: Mode,
    tasks: Vec<Task>,
    subjects: Vec<Subject>,
    stretch: EventId,
    /// The tables written in this stretch, and whether the catalog had them.
    written: HashMap<ObjectId, bool>,
    /// The present transaction's rows of tables that the catalog does not have yet.
    early_rows: HashMap<ObjectId, IdSet>,
    plan: Plan,
}

impl<'a> Planner<'a> {
    fn new(schema: &Schema, catalog: &'a Catalog<Shape>, mode: Mode) -> Self {
        let (tasks, subjects, stretch, written, early_rows, plan) = Default::default();
        Self {
            schema: schema.clone(),
            catalog,
            mode,
            tasks,
            subjects,
            stretch,
            written,
            early_rows,
            plan,
        }
    }

    fn add(&mut self, place: Place, item: Item) -> Result<()> {
        match item {
            Item::Row(event) => {
                if !self.write(place, event.object)? {
                    self.early_rows
                        .entry(event.object)
                        .or_default()
                        .push(place.id);
                }
            }
            Item::Payload(table, Payload::SyncRows(_) | Payload::SyncEnd) => {
                _ = self.write(place, table)?
            }
            Item::Payload(table, Payload::SyncBegin) => {
                self.cut(place.id);
                self.push(Subject::Event(place.id), Op::Append, table);
            }
            Item::Truncate(tables) => {
                self.cut(place.id);
                tables
                    .into_iter()
                    .for_each(|(id, table)| self.push(Subject::Event(id), Op::Truncate, table));
            }
            Item::Command(command) => self.command(place.id, command),
            Item::Boundary(_) if !self.early_rows.is_empty() => self.early_rows.clear(),
            Item::Boundary(_) | Item::Payload(..) => {}
        }
        Ok(())
    }

    fn cut(&mut self, at: EventId) {
        self.stretch = at;
        self.written.clear();
    }

    /// Returns whether the catalog has the table.
    #[inline]
    fn write(&mut self, place: Place, table: ObjectId) -> Result<bool> {
        if let Some(known) = self.written.get(&table) {
            return Ok(*known);
        }
        let snapshot = place.snapshot(self.mode == Mode::Uncommitted);
        let known = self.catalog.lookup(snapshot, table)?.is_some();
        self.written.insert(table, known);
        if known {
            self.push(Subject::Writes((self.stretch, table)), Op::Write, table);
        }
        Ok(known)
    }

    fn command(&mut self, last: EventId, command: Command) {
        self.cut(last);
        // What an adoption does depends on what the target holds by then.
        if command.adopts.is_some() {
            self.mode = Mode::Plain;
        }
        if self.mode == Mode::Nullify {
            self.tasks.extend(self.schema.tasks(&command.changes));
            self.subjects
                .extend(command.ids.into_iter().map(Subject::Event));
        }
        for change in &command.changes {
            let table = change.id();
            if let (
                Some(rows),
                Change::Put {
                    reloaded: false, ..
                },
            ) = (self.early_rows.remove(&table), change)
            {
                self.plan
                    .put_off
                    .entry(last)
                    .or_default()
                    .push((table, rows));
                self.written.insert(table, true);
                self.push(Subject::Writes((last, table)), Op::Write, table);
            }
        }
    }

    fn push(&mut self, subject: Subject, op: Op, table: ObjectId) {
        if self.mode == Mode::Nullify {
            // A reload ends by validating the foreign keys of its table.
            let reads = if op == Op::Append {
                self.schema.sync_reads(table)
            } else {
                Vec::new()
            };
            self.tasks.push(Task {
                reads,
                ..Task::new(op, table)
            });
            self.subjects.push(subject);
        }
    }

    fn finish(mut self) -> Plan {
        let removals = if self.mode == Mode::Nullify {
            objects::nullify(&self.tasks)
        } else {
            Vec::new()
        };
        for (subject, removal) in self.subjects.iter().zip(removals) {
            let Some(objects::Removal { rule, by }) = removal else {
                continue;
            };
            let (Subject::Event(by) | Subject::Writes((by, _))) = self.subjects[by];
            match *subject {
                Subject::Event(id) => self.plan.removed.insert(id, Removal { rule, by }),
                Subject::Writes(writes) => self
                    .plan
                    .removed_writes
                    .insert(writes, Removal { rule, by }),
            };
        }
        self.plan
    }
}
