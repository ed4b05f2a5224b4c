//! What the target holds, as far as a loader has come. It does no I/O: each change gives back the
//! SQL that makes it.
//!
//! A loader works on a copy, and keeps it only if its transaction commits.
//!
//! [`states`] says which objects do not follow the stream.

mod reloads;
mod states;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use txferry_core::{ObjectId, ObjectPath, Result, Scope};
use txferry_log::Log;
use txferry_pgschema::{Change, Ddl, Record, Schema};

pub use self::states::{Aside, State, States};
use crate::batch::EventRun;
use crate::cursor::GO_ON;
use crate::items::{self, Command, Item};
use crate::payload::Payload;
use crate::setup::Setup;

#[derive(Clone)]
pub struct Model {
    pub schema: Schema,
    pub setup: Arc<Setup>,
    /// Two models with the same generation are alike, so what was learnt about the target's tables
    /// still holds.
    pub generation: u64,
    states: States,
    /// Tables that a sync was asked for, and did not bring.
    not_carried: BTreeSet<ObjectId>,
    /// Routed partitions that were emptied together, and whose rows are about to arrive.
    refilling: BTreeSet<ObjectId>,
    /// The table whose reload is being passed over.
    passing_over: Option<ObjectId>,
    target_version: u32,
    edits: Edits,
}

/// What has changed since the model was last stored.
#[derive(Clone, Default)]
pub struct Edits {
    /// `None` for a record that has gone.
    pub records: BTreeMap<ObjectId, Option<Record>>,
    /// `None` for an object that is live again.
    pub states: BTreeMap<ObjectId, Option<State>>,
    /// The tables that need a sync, and have changed in a way that their row events do not tell.
    pub disturbed: BTreeSet<ObjectId>,
    pub has_commands: bool,
    /// Whether a table sync has arrived, which may have widened the setup's scope.
    pub synced: bool,
    pub warnings: Vec<String>,
}

impl Edits {
    pub fn is_empty(&self) -> bool {
        self.records.is_empty() && self.states.is_empty() && !self.has_commands && !self.synced
    }
}

/// What one command of the source comes to on the target.
pub struct SchemaChange {
    pub statements: Vec<Ddl>,
    /// The objects that the command names.
    pub objects: Vec<ObjectId>,
    /// If roles are carried, those that the statements may name.
    pub roles: BTreeSet<String>,
}

fn next_generation() -> u64 {
    static GENERATIONS: AtomicU64 = AtomicU64::new(1);
    GENERATIONS.fetch_add(1, Ordering::Relaxed)
}

impl Model {
    pub fn new(setup: Setup, records: Vec<Record>, states: States, target_version: u32) -> Self {
        let mut schema = Schema::new(records, setup.settings(target_version));
        for (id, state) in &states.objects {
            schema.set_needs_sync(*id, *state == State::Wanted);
        }
        let mut model = Self {
            schema,
            setup: Arc::new(setup),
            generation: next_generation(),
            states,
            not_carried: BTreeSet::new(),
            refilling: BTreeSet::new(),
            passing_over: None,
            target_version,
            edits: Edits::default(),
        };
        model.apply_skips();
        model.keep_receivers_together();
        model
    }

    pub fn is_table(&self, id: ObjectId) -> bool {
        self.schema.table(id).is_some()
    }

    /// An object's name, for messages.
    pub fn name(&self, id: ObjectId) -> String {
        match self.schema.path(id) {
            Some(path) => path.to_string(),
            None => format!("the object with OID {id}"),
        }
    }

    /// Takes in a table that was made in a way that fires no event trigger.
    pub fn found_unknown(&mut self, id: ObjectId, path: &ObjectPath) {
        if self.states.objects.contains_key(&id) || self.not_carried.contains(&id) {
            return;
        }
        if self.setup.dump.is_some() {
            self.warn(format!(
                "{path} is not carried: no event trigger saw it being made; make a new dump"
            ));
        } else {
            self.warn(format!(
                "{path} was made without any event trigger seeing it, and will be copied"
            ));
            self.want(id);
        }
    }

    /// Follows one command of the source.
    pub fn command(&mut self, command: Command) -> Result<SchemaChange> {
        self.generation = next_generation();
        self.edits.has_commands = true;
        self.refilling.clear();
        let starts_sync = command.sync_scope.is_some();
        let mut changes = match command.sync_scope {
            Some(scope) => self.sync_schema(scope, command.changes),
            None => command.changes,
        };
        self.leave_out_set_aside(&mut changes);
        let before = self.schema.clone();
        let update = self.schema.apply(&changes)?;
        let objects: Vec<ObjectId> = changes.iter().map(Change::id).collect();
        let mut statements = Vec::new();
        for id in &objects {
            let emptying = self.follow_rerouting(&before, *id)?;
            statements.extend(emptying.into_iter().map(Ddl::from));
            self.follow_columns(&before, *id);
        }
        statements.extend(update.statements);
        let changed = update.stored.iter().map(|(id, _)| *id);
        self.follow_tables_needing_sync(&before, &changed.collect());
        self.edits.records.extend(update.stored);
        self.edits.warnings.extend(update.warnings);
        objects.iter().for_each(|id| self.settle_ambiguous(*id));
        for change in &changes {
            if let Change::Put { record, .. } = change {
                self.find_unseen_index(record);
                if let Some(path) = self.schema.unseen_table(record) {
                    self.found_unknown(record.id(), &path);
                }
            }
        }
        if starts_sync {
            self.give_up_on_tables_without_rows();
        }
        let mut roles = BTreeSet::new();
        if self.setup.carries_roles && !statements.is_empty() {
            roles = &before.roles_needed_by(&objects) | &self.schema.roles_needed_by(&objects);
        }
        Ok(SchemaChange {
            statements,
            objects,
            roles,
        })
    }

    /// Hears that rows with these enums' former labels may be yet to come.
    pub(crate) fn contest(&mut self, enums: &[ObjectId]) {
        for id in enums {
            self.schema.contest(*id);
            self.edits
                .records
                .insert(*id, self.schema.get(*id).cloned());
            self.settle_ambiguous(*id);
        }
    }

    fn find_unseen_index(&mut self, sent: &Record) {
        let Some(index) = self.schema.unseen_index(sent) else {
            return;
        };
        let reason =
            format!("the index {index} has become valid, and no event trigger told of that");
        if self.setup.dump.is_some() {
            self.warn(format!("{reason}; make it on the target"));
        } else {
            self.read_again(&[sent.id()], reason);
        }
    }

    fn settle_ambiguous(&mut self, id: ObjectId) {
        if let Some(tables) = self.schema.take_ambiguous(id) {
            self.edits.records.insert(id, self.schema.get(id).cloned());
            let name = self.name(id);
            self.read_again(
                &tables,
                format!("a label of {name} was renamed under a writer, and used again"),
            );
        }
    }

    /// No DDL gives the rows of a target with its own schema the values of a new or retyped column.
    fn follow_columns(&mut self, before: &Schema, table: ObjectId) {
        if self.setup.rows_only && self.schema.has_new_values(before, table) {
            self.mark_stale(table);
        }
    }

    fn follow_tables_needing_sync(&mut self, before: &Schema, changed: &BTreeSet<ObjectId>) {
        for table in self.states.needing_sync() {
            let has_rows = |schema: &Schema| schema.table(table).is_some_and(|table| table.logged);
            if has_rows(before) && !has_rows(&self.schema) {
                self.set_state(table, None);
            } else if !before.layout_of(table).is_disjoint(changed) {
                self.disturb(table);
            }
        }
    }

    /// A sync brings no rows for a table that is unlogged or has gone.
    fn give_up_on_tables_without_rows(&mut self) {
        for id in self.states.needing_sync() {
            if !self.schema.table(id).is_some_and(|table| table.logged) {
                self.set_state(id, None);
                self.not_carried.insert(id);
            }
        }
    }

    /// Passes over these tables, which have row events although a sync found no such table.
    pub fn give_up_on(&mut self, tables: &BTreeSet<ObjectId>) {
        self.not_carried.extend(tables);
    }

    /// Widens the scope, and picks from all the source's records the changes that are news to the
    /// target.
    fn sync_schema(&mut self, scope: Scope, mut changes: Vec<Change>) -> Vec<Change> {
        self.edits.synced = true;
        if scope != self.setup.scope {
            self.widen(scope);
        }
        for change in &changes {
            let puts_table =
                matches!(change, Change::Put { record, .. } if record.table().is_some());
            if puts_table && !self.is_table(change.id()) {
                self.want(change.id());
            }
        }
        let has_unrecorded = self.states().any_is_stale();
        if self.setup.installed.triggers && !has_unrecorded {
            changes.retain(|change| self.schema.get(change.id()).is_none());
            return changes;
        }
        // This is the only way in which the schema changes arrive that no trigger has recorded.
        let present: BTreeSet<ObjectId> = changes.iter().map(Change::id).collect();
        for change in &mut changes {
            if let Change::Put { record, reloaded } = change {
                *reloaded = self.needs_sync(record.id()) && self.is_table(record.id());
            }
        }
        let gone = self
            .schema
            .records()
            .filter(|record| !present.contains(&record.id()));
        changes.extend(gone.map(Change::drop_of));
        changes
    }

    fn widen(&mut self, scope: Scope) {
        Arc::make_mut(&mut self.setup).scope = scope;
        let settings = self.setup.settings(self.target_version);
        self.schema = Schema::new(self.schema.records().cloned(), settings);
        for (id, state) in &self.states.objects {
            self.schema.set_needs_sync(*id, *state == State::Wanted);
        }
    }

    /// Follows events that another session has loaded, so their SQL is not needed.
    pub fn follow_loaded(&mut self, log: &Log, runs: &[EventRun]) -> Result<()> {
        items::walk(log, runs, |_, item| {
            match item {
                Item::Command(command) => {
                    self.command(command)?;
                }
                Item::Payload(table, Payload::SyncBegin) => {
                    self.begin_sync(table);
                }
                Item::Payload(table, Payload::SyncEnd) => {
                    self.end_sync(table);
                }
                _ => {}
            }
            GO_ON
        })
    }

    /// The warning is logged if the transaction commits.
    pub fn warn(&mut self, warning: String) {
        self.edits.warnings.push(warning);
    }

    pub fn edits(&self) -> &Edits {
        &self.edits
    }

    pub fn take_edits(&mut self) -> Edits {
        std::mem::take(&mut self.edits)
    }
}

/// Whether some table has to be captured as text.
pub fn needs_text(schema: &Schema) -> bool {
    // Text can be read into a column of another type.
    schema.settings().rows_only || schema.records().any(Record::needs_text)
}
