//! What the target holds, as far as a loader has come. It does no I/O: each change gives back the
//! SQL that makes it.
//!
//! A loader works on a copy, and keeps it only if its transaction commits.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use txferry_core::{Error, ObjectId, ObjectPath, Result, Scope};
use txferry_log::Log;
use txferry_pgschema::{Change, Record, Schema};
use txferry_stream::items::{self, Command, GO_ON, Item};
use txferry_stream::payload::Payload;
use txferry_stream::sequencer::EventRun;
use txferry_stream::setup::Setup;

use crate::capture::table_sync::SyncRequest;
use crate::state::scheduled_jobs;
use crate::state::store::Write;

#[derive(Clone)]
pub struct Model {
    pub schema: Schema,
    pub setup: Arc<Setup>,
    /// Two models with the same generation are alike, so what was learnt about the target's tables
    /// still holds.
    pub generation: u64,
    stale: BTreeSet<ObjectId>,
    /// Tables that a refresh was asked for, and did not bring.
    not_carried: BTreeSet<ObjectId>,
    /// Routed partitions that were emptied together, and whose rows are about to arrive.
    refilling: BTreeSet<ObjectId>,
    target_version: u32,
    edits: Edits,
}

/// What has changed since the model was last stored.
#[derive(Clone, Default)]
pub struct Edits {
    records: BTreeMap<ObjectId, Option<Record>>,
    stale: BTreeMap<ObjectId, bool>,
    pub adopted: bool,
    pub warnings: Vec<String>,
}

impl Model {
    pub fn new(
        setup: Setup,
        records: Vec<Record>,
        stale: BTreeSet<ObjectId>,
        target_version: u32,
    ) -> Self {
        let schema = Schema::new(records, setup.settings(target_version));
        let (setup, (not_carried, refilling, edits)) = (Arc::new(setup), Default::default());
        let mut model = Self {
            schema,
            setup,
            generation: 0,
            stale: BTreeSet::new(),
            not_carried,
            refilling,
            target_version,
            edits,
        };
        model.learn_stale(stale);
        model.change();
        model
    }

    fn change(&mut self) {
        static GENERATIONS: AtomicU64 = AtomicU64::new(1);
        self.generation = GENERATIONS.fetch_add(1, Ordering::Relaxed);
    }

    pub fn is_table(&self, id: ObjectId) -> bool {
        self.schema.get(id).and_then(Record::table).is_some()
    }

    /// Whether a table's changes are loaded.
    pub fn follows(&self, id: ObjectId) -> bool {
        self.is_table(id) && !self.stale.contains(&id)
    }

    /// An object's name, for messages.
    pub fn name(&self, id: ObjectId) -> String {
        self.schema.path(id).map_or_else(
            || format!("the object with OID {id}"),
            |path| path.to_string(),
        )
    }

    pub fn has_stale(&self) -> bool {
        !self.stale.is_empty()
    }

    pub fn first_stale(&self) -> Option<String> {
        self.stale.first().map(|id| self.name(*id))
    }

    pub fn is_exact(&self, scope: &Scope) -> bool {
        !self.has_stale() && self.setup.scope == *scope
    }

    /// What has to be copied anew before the target is exact in `scope`.
    pub fn refresh(&self, scope: &Scope) -> Option<SyncRequest> {
        (!self.is_exact(scope)).then(|| SyncRequest {
            stale: self.stale.clone(),
            held: self.setup.settings(self.target_version),
            scope: scope.clone(),
        })
    }

    /// Takes in the stale tables that are stored already.
    pub fn learn_stale(&mut self, stale: BTreeSet<ObjectId>) {
        for id in stale {
            self.set_needs_sync(id, true);
            self.edits.stale.remove(&id);
        }
    }

    /// Notes a table that has rows but was made in a way that fires no event trigger.
    pub fn found_unknown(&mut self, id: ObjectId, path: &ObjectPath) {
        if !self.stale.contains(&id) && !self.not_carried.contains(&id) {
            self.warn(match self.setup.dump {
                Some(_) => format!(
                    "{path} is not carried: no event trigger saw it being made; make a new dump"
                ),
                None => format!(
                    "{path} was made without any event trigger seeing it, and will be copied"
                ),
            });
            self.set_needs_sync(id, self.setup.dump.is_none());
        }
    }

    fn set_needs_sync(&mut self, id: ObjectId, stale: bool) {
        let changed = if stale {
            self.stale.insert(id)
        } else {
            self.stale.remove(&id)
        };
        if changed {
            self.schema.set_needs_sync(id, stale);
            self.edits.stale.insert(id, stale);
            self.change();
        }
    }

    pub fn command(&mut self, command: Command) -> Result<Vec<String>> {
        self.change();
        self.refilling.clear();
        let adopts = command.adopts.is_some();
        let changes = match command.adopts {
            Some(scope) => self.adopt(scope, command.changes),
            None => command.changes,
        };
        let before = self.schema.clone();
        let plan = self.schema.apply(&changes)?;
        let mut statements = Vec::new();
        for id in changes.iter().map(Change::id) {
            statements.extend(self.follow_rerouting(&before, id)?);
        }
        statements.extend(plan.statements);
        if changes
            .iter()
            .any(|change| scheduled_jobs::is_their_table(&self.schema, change.id()))
        {
            statements.push(scheduled_jobs::pause());
        }
        self.edits.records.extend(plan.stored);
        self.edits.warnings.extend(plan.warnings);
        if adopts {
            // No rows will come for these.
            let is_logged = |id: &ObjectId| {
                self.schema
                    .get(*id)
                    .and_then(Record::table)
                    .is_some_and(|t| t.logged)
            };
            let void: Vec<ObjectId> = self
                .stale
                .iter()
                .copied()
                .filter(|id| !is_logged(id))
                .collect();
            void.iter().for_each(|id| self.set_needs_sync(*id, false));
            self.not_carried.extend(void);
        }
        Ok(statements)
    }

    /// Where a table joins or leaves partitions whose rows are routed, the rows on the target
    /// cannot follow it. So they are all deleted before the command, by the SQL that this
    /// returns, and are copied anew.
    fn follow_rerouting(&mut self, before: &Schema, table: ObjectId) -> Result<Vec<String>> {
        let (old_root, new_root) = (before.routing_root(table), self.schema.routing_root(table));
        let leaves = old_root.is_some_and(|root| self.schema.get(root).is_some());
        // Through a dump a table can still join, if the target's server finds its rows in their
        // place.
        let joins = new_root.is_some() && before.get(table).is_some() && self.setup.dump.is_none();
        if old_root == new_root || !(leaves || joins) {
            return Ok(Vec::new());
        }
        self.expect_a_source(&before.path(table).unwrap_or_default().to_string())?;
        let tables: BTreeSet<_> = before
            .receivers(table)
            .into_iter()
            .chain(self.schema.receivers(table))
            .collect();
        let mut emptied = BTreeSet::new();
        let mut statements = Vec::new();
        for id in tables {
            if before.get(id).and_then(Record::table).is_some() && !emptied.contains(&id) {
                emptied.extend(before.receivers(id));
                statements.extend(before.delete_all(id));
            }
            self.set_needs_sync(id, self.is_table(id));
        }
        Ok(statements)
    }

    /// For a routed partition that is truncated without its siblings. Returns the SQL that empties
    /// them all meanwhile.
    pub fn copy_siblings_anew(&mut self, table: ObjectId) -> Result<Vec<String>> {
        self.expect_a_source(&self.name(table))?;
        Ok(self.empty_siblings(table))
    }

    fn empty_siblings(&mut self, table: ObjectId) -> Vec<String> {
        for sibling in self.schema.receivers(table) {
            self.set_needs_sync(sibling, true);
        }
        self.schema.delete_all(table)
    }

    fn expect_a_source(&self, table: &str) -> Result<()> {
        if self.setup.dump.is_none() {
            return Ok(());
        }
        Err(Error::failed(format!(
            "{table} is a hash partition of an enum, whose rows lie in other partitions on the target, so a dump \
             cannot truncate, detach or drop it by itself"
        ))
        .with_help("make a new dump and load it into an empty database"))
    }

    /// Widens the scope, and picks from all the source's records the changes that are news to the
    /// target.
    fn adopt(&mut self, scope: Scope, mut changes: Vec<Change>) -> Vec<Change> {
        self.edits.adopted = true;
        if scope != self.setup.scope {
            Arc::make_mut(&mut self.setup).scope = scope;
            self.schema = Schema::new(
                self.schema.records().cloned(),
                self.setup.settings(self.target_version),
            );
            self.stale
                .iter()
                .for_each(|id| self.schema.set_needs_sync(*id, true));
        }
        for change in &changes {
            if matches!(change, Change::Put { record, .. } if record.table().is_some())
                && !self.is_table(change.id())
            {
                self.set_needs_sync(change.id(), true);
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
                *reloaded = self.stale.contains(&record.id()) && self.is_table(record.id());
            }
        }
        changes.extend(
            self.schema
                .records()
                .filter(|record| !present.contains(&record.id()))
                .map(Change::drop_of),
        );
        changes
    }

    pub fn begin_sync(&mut self, table: ObjectId) -> Vec<String> {
        if !self.is_table(table) {
            return Vec::new();
        }
        let mut statements = Vec::new();
        // The first of a set of routed partitions empties them all. Any whose rows do not follow
        // stays stale.
        if self.schema.routing_root(table).is_some() && !self.refilling.remove(&table) {
            statements = self.empty_siblings(table);
            self.refilling = self
                .schema
                .receivers(table)
                .into_iter()
                .filter(|sibling| *sibling != table)
                .collect();
        }
        statements.extend(self.schema.begin_sync(table));
        statements
    }

    pub fn end_sync(&mut self, table: ObjectId) -> Vec<String> {
        self.set_needs_sync(table, false);
        if self.is_table(table) {
            self.schema.end_sync(table)
        } else {
            Vec::new()
        }
    }

    /// Follows events that another connection has loaded.
    pub fn rehearse(&mut self, log: &Log, parts: &[EventRun]) -> Result<()> {
        items::walk(log, parts, |_, item| {
            match item {
                Item::Command(command) => drop(self.command(command)?),
                Item::Payload(table, Payload::SyncBegin) => drop(self.begin_sync(table)),
                Item::Payload(table, Payload::SyncEnd) => drop(self.end_sync(table)),
                _ => {}
            }
            GO_ON
        })
    }

    pub fn warn(&mut self, warning: String) {
        self.edits.warnings.push(warning);
    }

    /// The statements that store the edits.
    pub fn writes(&self, name: &str) -> Result<Vec<Write>> {
        let records = self
            .edits
            .records
            .iter()
            .map(|(id, record)| Write::record(name, *id, record.as_ref()));
        let stale = self
            .edits
            .stale
            .iter()
            .map(|(id, stale)| Ok(Write::stale(name, *id, *stale)));
        records
            .chain(stale)
            .chain(self.edits.adopted.then(|| Write::setup(name, &self.setup)))
            .collect()
    }

    pub fn take_edits(&mut self) -> Edits {
        std::mem::take(&mut self.edits)
    }
}

/// Whether some table has to be captured as text.
pub fn needs_text(schema: &Schema) -> bool {
    schema.records().any(Record::needs_text)
}
