//! What the target holds, as far as a loader has come. It does no I/O: each change gives back the
//! SQL that makes it.
//!
//! A loader works on a copy, and keeps it only if its transaction commits.
//!
//! A table **needs a sync** when the target cannot get its rows from the stream alone. Its changes
//! are then ignored until all its rows arrive, between a `SyncBegin` and a `SyncEnd`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use txferry_core::{Error, ObjectId, ObjectPath, Result, Scope};
use txferry_log::Log;
use txferry_pgschema::{Change, Record, Schema, Settings};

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
    needs_sync: BTreeSet<ObjectId>,
    /// Tables that a sync was asked for, and did not bring.
    not_carried: BTreeSet<ObjectId>,
    /// Routed partitions that were emptied together, and whose rows are about to arrive.
    refilling: BTreeSet<ObjectId>,
    target_version: u32,
    edits: Edits,
}

/// What has changed since the model was last stored.
#[derive(Clone, Default)]
pub struct Edits {
    /// `None` for a record that has gone.
    pub records: BTreeMap<ObjectId, Option<Record>>,
    /// Whether each of these tables needs a sync now.
    pub needs_sync: BTreeMap<ObjectId, bool>,
    /// Whether a table sync has arrived, which may have widened the setup's scope.
    pub synced: bool,
    pub warnings: Vec<String>,
}

/// What one command of the source comes to on the target.
pub struct SchemaChange {
    pub statements: Vec<String>,
    /// The objects that the command names.
    pub objects: Vec<ObjectId>,
}

/// The tables that the capture is asked to sync.
#[derive(Clone, Debug)]
pub struct SyncRequest {
    pub tables: BTreeSet<ObjectId>,
    /// What the target holds. The tables that `scope` adds to it are synced too.
    pub held: Settings,
    pub scope: Scope,
}

fn next_generation() -> u64 {
    static GENERATIONS: AtomicU64 = AtomicU64::new(1);
    GENERATIONS.fetch_add(1, Ordering::Relaxed)
}

impl Model {
    pub fn new(
        setup: Setup,
        records: Vec<Record>,
        needs_sync: BTreeSet<ObjectId>,
        target_version: u32,
    ) -> Self {
        let mut model = Self {
            schema: Schema::new(records, setup.settings(target_version)),
            setup: Arc::new(setup),
            generation: next_generation(),
            needs_sync: BTreeSet::new(),
            not_carried: BTreeSet::new(),
            refilling: BTreeSet::new(),
            target_version,
            edits: Edits::default(),
        };
        model.learn_needs_sync(needs_sync);
        model
    }

    pub fn is_table(&self, id: ObjectId) -> bool {
        self.schema.table(id).is_some()
    }

    /// Whether a table's changes are loaded.
    pub fn follows(&self, id: ObjectId) -> bool {
        self.is_table(id) && !self.needs_sync.contains(&id)
    }

    /// An object's name, for messages.
    pub fn name(&self, id: ObjectId) -> String {
        match self.schema.path(id) {
            Some(path) => path.to_string(),
            None => format!("the object with OID {id}"),
        }
    }

    /// One of the tables that need a sync, if any does.
    pub fn first_needing_sync(&self) -> Option<ObjectId> {
        self.needs_sync.first().copied()
    }

    /// Whether the target has every table of `scope`, and none needs a sync.
    pub fn is_exact(&self, scope: &Scope) -> bool {
        self.needs_sync.is_empty() && self.setup.scope == *scope
    }

    /// What has to be synced before the target is exact in `scope`.
    pub fn sync_request(&self, scope: &Scope) -> Option<SyncRequest> {
        if self.is_exact(scope) {
            return None;
        }
        Some(SyncRequest {
            tables: self.needs_sync.clone(),
            held: self.setup.settings(self.target_version),
            scope: scope.clone(),
        })
    }

    /// Takes in the tables that are stored as needing a sync already.
    pub fn learn_needs_sync(&mut self, tables: BTreeSet<ObjectId>) {
        for id in tables {
            self.ask_for_sync(id);
            self.edits.needs_sync.remove(&id);
        }
    }

    /// Takes in a table that has rows, but was made in a way that fires no event trigger.
    pub fn found_unknown(&mut self, id: ObjectId, path: &ObjectPath) {
        if self.needs_sync.contains(&id) || self.not_carried.contains(&id) {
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
            self.ask_for_sync(id);
        }
    }

    fn ask_for_sync(&mut self, id: ObjectId) {
        if self.needs_sync.insert(id) {
            self.schema.set_needs_sync(id, true);
            self.edits.needs_sync.insert(id, true);
            self.generation = next_generation();
        }
    }

    fn stop_asking_for_sync(&mut self, id: ObjectId) {
        if self.needs_sync.remove(&id) {
            self.schema.set_needs_sync(id, false);
            self.edits.needs_sync.insert(id, false);
            self.generation = next_generation();
        }
    }

    /// Follows one command of the source.
    pub fn command(&mut self, command: Command) -> Result<SchemaChange> {
        self.generation = next_generation();
        self.refilling.clear();
        let starts_sync = command.sync_scope.is_some();
        let changes = match command.sync_scope {
            Some(scope) => self.sync_schema(scope, command.changes),
            None => command.changes,
        };
        let before = self.schema.clone();
        let update = self.schema.apply(&changes)?;
        let objects: Vec<ObjectId> = changes.iter().map(Change::id).collect();
        let mut statements = Vec::new();
        for id in &objects {
            statements.extend(self.follow_rerouting(&before, *id)?);
        }
        statements.extend(update.statements);
        self.edits.records.extend(update.stored);
        self.edits.warnings.extend(update.warnings);
        if starts_sync {
            self.give_up_on_tables_without_rows();
        }
        Ok(SchemaChange {
            statements,
            objects,
        })
    }

    /// A sync brings no rows for a table that is unlogged or has gone.
    fn give_up_on_tables_without_rows(&mut self) {
        for id in self.needs_sync.clone() {
            if !self.schema.table(id).is_some_and(|table| table.logged) {
                self.stop_asking_for_sync(id);
                self.not_carried.insert(id);
            }
        }
    }

    /// Where a table joins or leaves partitions whose rows are routed, the rows on the target
    /// cannot follow it. So they are all deleted before the command, by the SQL that this returns,
    /// and are synced.
    fn follow_rerouting(&mut self, before: &Schema, table: ObjectId) -> Result<Vec<String>> {
        let old_root = before.routing_root(table);
        let new_root = self.schema.routing_root(table);
        let leaves = old_root.is_some_and(|root| self.schema.get(root).is_some());
        // Through a dump a table can still join, if the target's server finds its rows in their
        // place.
        let joins = new_root.is_some() && before.get(table).is_some() && self.setup.dump.is_none();
        if old_root == new_root || !(leaves || joins) {
            return Ok(Vec::new());
        }
        self.expect_a_source(&before.path(table).unwrap_or_default().to_string())?;
        let mut tables = BTreeSet::from_iter(before.receivers(table));
        tables.extend(self.schema.receivers(table));
        let mut emptied = BTreeSet::new();
        let mut statements = Vec::new();
        for id in tables {
            if before.table(id).is_some() && !emptied.contains(&id) {
                emptied.extend(before.receivers(id));
                statements.extend(before.delete_all(id));
            }
            if self.is_table(id) {
                self.ask_for_sync(id);
            } else {
                self.stop_asking_for_sync(id);
            }
        }
        Ok(statements)
    }

    /// For a routed partition that is truncated without its siblings. Returns the SQL that empties
    /// them all until they are synced.
    pub fn sync_siblings(&mut self, table: ObjectId) -> Result<Vec<String>> {
        self.expect_a_source(&self.name(table))?;
        Ok(self.empty_siblings(table))
    }

    fn empty_siblings(&mut self, table: ObjectId) -> Vec<String> {
        for sibling in self.schema.receivers(table) {
            self.ask_for_sync(sibling);
        }
        self.schema.delete_all(table)
    }

    /// A dump cannot be asked for a table sync.
    fn expect_a_source(&self, table: &str) -> Result<()> {
        if self.setup.dump.is_none() {
            return Ok(());
        }
        Err(Error::failed(format!(
            "{table} is a hash partition of an enum, whose rows lie in other partitions on the \
             target, so a dump cannot truncate, detach or drop it by itself"
        ))
        .with_help("make a new dump and load it into an empty database"))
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
                self.ask_for_sync(change.id());
            }
        }
        if self.setup.installed.triggers {
            changes.retain(|change| self.schema.get(change.id()).is_none());
            return changes;
        }
        // Without triggers this is the only way in which schema changes arrive.
        let present: BTreeSet<ObjectId> = changes.iter().map(Change::id).collect();
        for change in &mut changes {
            if let Change::Put { record, reloaded } = change {
                *reloaded = self.needs_sync.contains(&record.id()) && self.is_table(record.id());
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
        for id in &self.needs_sync {
            self.schema.set_needs_sync(*id, true);
        }
    }

    /// Returns the SQL that empties a table, all of whose rows are about to arrive.
    pub fn begin_sync(&mut self, table: ObjectId) -> Vec<String> {
        if !self.is_table(table) {
            return Vec::new();
        }
        let mut statements = Vec::new();
        // The first of a set of routed partitions empties them all. Any whose rows do not follow
        // still needs a sync.
        if self.schema.routing_root(table).is_some() {
            let is_empty_already = self.refilling.remove(&table);
            if !is_empty_already {
                statements = self.empty_siblings(table);
                self.refilling = BTreeSet::from_iter(self.schema.receivers(table));
                self.refilling.remove(&table);
            }
        }
        statements.extend(self.schema.begin_sync(table));
        statements
    }

    /// Returns the SQL that puts back the constraints of a table whose rows have all arrived.
    pub fn end_sync(&mut self, table: ObjectId) -> Vec<String> {
        self.stop_asking_for_sync(table);
        if !self.is_table(table) {
            return Vec::new();
        }
        self.schema.end_sync(table)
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
    schema.records().any(Record::needs_text)
}
