//! Decides, before a batch is loaded, which of its events on whole objects survive, and which rows
//! with them.
//!
//! The events on whole objects cut a batch into runs of rows. All the writes to one table in one
//! run are one task of the nullifier, so a plan's size does not depend on the number of rows.
//!
//! `CREATE TABLE AS` sends its rows before its table. They are deferred until the command that
//! makes it.

use foldhash::HashMap;
use txferry_core::nullify::Rule;
use txferry_core::nullify::objects::{self, Op, Task};
use txferry_core::{EventId, ObjectId, Result};
use txferry_log::Log;
use txferry_pgschema::{Change, Schema};

use crate::batch::EventRun;
use crate::catalog::{Catalog, TxnState};
use crate::cursor::GO_ON;
use crate::id_set::IdSet;
use crate::items::{self, Command, Item, Place};
use crate::payload::Payload;
use crate::shape::Shape;

/// Why an event is not loaded.
#[derive(Clone, Copy, Debug)]
pub struct Removal {
    pub rule: Rule,
    /// The event that makes it pointless.
    pub by: EventId,
}

/// A table's writes in one run of rows.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Writes {
    /// The event on a whole object that the run follows, or 0 for the batch's first run.
    pub after: EventId,
    pub table: ObjectId,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// Remove what later events make pointless.
    Nullify,
    /// Remove nothing.
    Plain,
    /// Remove nothing, for a transaction that may yet abort.
    Uncommitted,
}

#[derive(Default)]
pub struct Plan {
    pub removed: HashMap<EventId, Removal>,
    pub removed_writes: HashMap<Writes, Removal>,
    /// For a command's last event, the tables that it made and their rows, which came before it.
    pub deferred: HashMap<EventId, Vec<(ObjectId, IdSet)>>,
}

impl Plan {
    pub fn new(
        log: &Log,
        runs: &[EventRun],
        schema: &Schema,
        catalog: &Catalog<Shape>,
        mode: Mode,
    ) -> Result<Self> {
        let mut planner = Planner {
            schema: schema.clone(),
            catalog,
            mode,
            tasks: Vec::new(),
            origins: Vec::new(),
            run_after: EventId(0),
            written: HashMap::default(),
            rows_without_table: HashMap::default(),
            plan: Plan::default(),
        };
        items::walk(log, runs, |place, item| {
            planner.add(place, item)?;
            GO_ON
        })?;
        Ok(planner.finish())
    }

    /// Whether a table's first rows come before the command that makes it.
    pub fn defers(&self, table: ObjectId) -> bool {
        self.deferred
            .values()
            .flatten()
            .any(|(deferred, _)| *deferred == table)
    }
}

/// What a task of the nullifier stands for.
#[derive(Clone, Copy)]
enum TaskOrigin {
    Event(EventId),
    Writes(Writes),
}

struct Planner<'a> {
    /// A scratch copy, which follows the batch's commands.
    schema: Schema,
    catalog: &'a Catalog<Shape>,
    mode: Mode,
    tasks: Vec<Task>,
    /// One for each task.
    origins: Vec<TaskOrigin>,
    /// The event that the present run of rows follows.
    run_after: EventId,
    /// The tables written in this run, and whether the catalog had them.
    written: HashMap<ObjectId, bool>,
    /// The present transaction's rows of tables that the catalog does not have yet.
    rows_without_table: HashMap<ObjectId, IdSet>,
    plan: Plan,
}

impl Planner<'_> {
    fn add(&mut self, place: Place, item: Item) -> Result<()> {
        match item {
            Item::Row(event) => {
                let is_known = self.add_write(place, event.object)?;
                if !is_known {
                    self.rows_without_table
                        .entry(event.object)
                        .or_default()
                        .push(place.id);
                }
            }
            Item::Payload(table, Payload::SyncRows(_) | Payload::SyncEnd) => {
                self.add_write(place, table)?;
            }
            Item::Payload(table, Payload::SyncBegin) => {
                self.start_run(place.id);
                self.add_task(TaskOrigin::Event(place.id), Op::Append, table);
            }
            Item::Truncate(tables) => {
                self.start_run(place.id);
                for (id, table) in tables {
                    self.add_task(TaskOrigin::Event(id), Op::Truncate, table);
                }
            }
            Item::Command(command) => self.add_command(place.id, command),
            Item::Boundary(_) if !self.rows_without_table.is_empty() => {
                self.rows_without_table.clear()
            }
            Item::Boundary(_) | Item::Payload(..) => {}
        }
        Ok(())
    }

    fn start_run(&mut self, after: EventId) {
        self.run_after = after;
        self.written.clear();
    }

    /// Returns whether the catalog has the table.
    #[inline]
    fn add_write(&mut self, place: Place, table: ObjectId) -> Result<bool> {
        if let Some(is_known) = self.written.get(&table) {
            return Ok(*is_known);
        }
        let state = match self.mode {
            Mode::Uncommitted => TxnState::Uncommitted,
            Mode::Nullify | Mode::Plain => TxnState::Committed,
        };
        let is_known = self.catalog.lookup(place.snapshot(state), table)?.is_some();
        self.written.insert(table, is_known);
        if is_known {
            self.add_writes_task(table);
        }
        Ok(is_known)
    }

    fn add_command(&mut self, last: EventId, command: Command) {
        self.start_run(last);
        // What the start of a table sync does depends on what the target holds by then.
        if command.sync_scope.is_some() {
            self.mode = Mode::Plain;
        }
        if self.mode == Mode::Nullify {
            self.tasks.extend(self.schema.tasks(&command.changes));
            self.origins
                .extend(command.ids.into_iter().map(TaskOrigin::Event));
        }
        for change in &command.changes {
            let table = change.id();
            let Some(rows) = self.rows_without_table.remove(&table) else {
                continue;
            };
            // If all the table's rows follow the command, the earlier ones are not needed.
            if matches!(
                change,
                Change::Put {
                    reloaded: false,
                    ..
                }
            ) {
                self.plan
                    .deferred
                    .entry(last)
                    .or_default()
                    .push((table, rows));
                self.written.insert(table, true);
                self.add_writes_task(table);
            }
        }
    }

    fn add_writes_task(&mut self, table: ObjectId) {
        let writes = Writes {
            after: self.run_after,
            table,
        };
        self.add_task(TaskOrigin::Writes(writes), Op::Write, table);
    }

    fn add_task(&mut self, origin: TaskOrigin, op: Op, table: ObjectId) {
        if self.mode != Mode::Nullify {
            return;
        }
        let mut task = Task::new(op, table);
        if op == Op::Append {
            // A table sync ends by validating the foreign keys of its table.
            task.reads = self.schema.sync_reads(table);
        }
        self.tasks.push(task);
        self.origins.push(origin);
    }

    fn finish(mut self) -> Plan {
        if self.mode != Mode::Nullify {
            return self.plan;
        }
        for (origin, removal) in self.origins.iter().zip(objects::nullify(&self.tasks)) {
            let Some(objects::Removal { rule, by }) = removal else {
                continue;
            };
            let by = match self.origins[by] {
                TaskOrigin::Event(id) => id,
                TaskOrigin::Writes(writes) => writes.after,
            };
            let removal = Removal { rule, by };
            match *origin {
                TaskOrigin::Event(id) => self.plan.removed.insert(id, removal),
                TaskOrigin::Writes(writes) => self.plan.removed_writes.insert(writes, removal),
            };
        }
        self.plan
    }
}
