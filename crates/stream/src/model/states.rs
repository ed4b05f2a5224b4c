//! The state of each object that does not follow the stream.
//!
//! ```text
//! live ──► wanted or stale ──► (copied at a position) ──► (caught up from there) ──► live
//!   └────► set aside ──► (made again) ──► wanted
//! ```
//!
//! A table that is wanted or stale **needs a sync**. Its schema changes are loaded, and its rows
//! are not. Nothing is loaded of an object that is set aside, so its record stays as the target
//! last had it.

use std::collections::{BTreeMap, BTreeSet};

use txferry_core::{ObjectId, Scope};
use txferry_pgschema::{Change, Schema};

use super::{Model, next_generation};

/// An object that has no state is live.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum State {
    /// The table lacks its rows, and the constraints that it could not satisfy without them.
    Wanted,
    /// The table has its constraints, and rows that may differ from the source's.
    Stale,
    SetAside(Aside),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Aside {
    /// The object's name, or nothing for a part of a table that is set aside too.
    pub name: Option<String>,
    /// The name of the object that it went with. Unless that is skipped, both are wanted back.
    pub cause: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct States {
    pub objects: BTreeMap<ObjectId, State>,
    /// The names that the user has skipped. They hold for any object that gets one later, too.
    pub skips: BTreeSet<String>,
}

impl State {
    pub fn needs_sync(&self) -> bool {
        matches!(self, State::Wanted | State::Stale)
    }
}

impl States {
    fn with(&self, test: impl Fn(&State) -> bool) -> BTreeSet<ObjectId> {
        let passing = self.objects.iter().filter(|(_, state)| test(state));
        passing.map(|(id, _)| *id).collect()
    }

    pub fn needing_sync(&self) -> BTreeSet<ObjectId> {
        self.with(State::needs_sync)
    }

    pub fn any_is_stale(&self) -> bool {
        self.objects.values().any(|state| *state == State::Stale)
    }

    pub fn set_aside(&self) -> BTreeSet<ObjectId> {
        self.with(|state| !state.needs_sync())
    }

    pub fn aside(&self, id: ObjectId) -> Option<&Aside> {
        match self.objects.get(&id)? {
            State::SetAside(aside) => Some(aside),
            State::Wanted | State::Stale => None,
        }
    }

    pub fn is_skipped(&self, id: ObjectId) -> bool {
        self.aside(id)
            .is_some_and(|aside| self.skips.contains(&aside.cause))
    }

    /// Whether every object is live or skipped.
    pub fn are_settled(&self) -> bool {
        self.objects.keys().all(|id| self.is_skipped(*id))
    }

    /// The names that are skipped, and those of the objects that went with them.
    pub fn skipped_names(&self) -> BTreeSet<String> {
        let skipped = self.objects.keys().filter(|id| self.is_skipped(**id));
        let names = skipped.filter_map(|id| self.aside(*id)?.name.clone());
        names.chain(self.skips.iter().cloned()).collect()
    }

    /// The schema without what is skipped.
    pub fn leave_out(&self, schema: &Schema) -> Schema {
        let mut states = self.clone();
        states.apply_skips(schema);
        let skipped = states
            .set_aside()
            .into_iter()
            .filter(|id| states.is_skipped(*id));
        schema.without(&skipped.collect())
    }

    /// The states of the objects that go aside with `roots`, and are not skipped already.
    pub fn going_with(
        &self,
        schema: &Schema,
        roots: BTreeSet<ObjectId>,
        cause: &str,
    ) -> Vec<(ObjectId, State)> {
        // Routed partitions hold one another's rows, so they stay together.
        let dependents = schema.dependents(roots);
        let going = schema.dependents(dependents.iter().flat_map(|id| schema.receivers(*id)));
        let state = |id: ObjectId| {
            let whole = schema.get(id).and_then(|record| record.whole());
            let is_part =
                whole.is_some_and(|whole| going.contains(&whole) || self.aside(whole).is_some());
            let aside = Aside {
                name: schema.name(id).filter(|_| !is_part),
                cause: cause.to_owned(),
            };
            (id, State::SetAside(aside))
        };
        let news = going.iter().filter(|id| !self.is_skipped(**id));
        news.copied().map(state).collect()
    }

    /// Sets aside all of `schema` that is skipped by name, or depends on something that is skipped.
    /// Returns the objects that are new among those.
    pub fn apply_skips(&mut self, schema: &Schema) -> Vec<ObjectId> {
        let mut news = Vec::new();
        for name in self.skips.clone() {
            let mut roots = schema.named(&name);
            let has_this_cause =
                |id: &ObjectId| self.aside(*id).is_some_and(|aside| aside.cause == name);
            roots.extend(self.objects.keys().copied().filter(has_this_cause));
            for (id, state) in self.going_with(schema, roots, &name) {
                self.objects.insert(id, state);
                news.push(id);
            }
        }
        news
    }
}

impl Model {
    pub fn states(&self) -> &States {
        &self.states
    }

    /// Whether a table's changes are loaded.
    pub fn follows(&self, id: ObjectId) -> bool {
        self.is_table(id) && !self.states.objects.contains_key(&id)
    }

    pub fn needs_sync(&self, id: ObjectId) -> bool {
        self.states.objects.get(&id).is_some_and(State::needs_sync)
    }

    /// One of the tables that need a sync, if any does.
    pub fn first_needing_sync(&self) -> Option<ObjectId> {
        let mut ids = self.states.objects.keys().copied();
        ids.find(|id| self.needs_sync(*id))
    }

    /// Whether the target has every object of `scope`, and each is live or skipped.
    pub fn is_exact(&self, scope: &Scope) -> bool {
        self.states.are_settled() && self.setup.scope == *scope
    }

    pub(super) fn set_state(&mut self, id: ObjectId, state: Option<State>) {
        if self.states.objects.get(&id) == state.as_ref() {
            return;
        }
        self.schema.set_needs_sync(id, state == Some(State::Wanted));
        match &state {
            Some(state) => self.states.objects.insert(id, state.clone()),
            None => self.states.objects.remove(&id),
        };
        self.edits.states.insert(id, state);
        self.generation = next_generation();
    }

    /// Stops following a table, which is about to be empty.
    pub(super) fn want(&mut self, table: ObjectId) {
        if self.states.aside(table).is_none() {
            self.set_state(table, Some(State::Wanted));
            self.disturb(table);
        }
    }

    /// Stops following a table whose rows stay, and the tables that may hold some of them.
    pub fn mark_stale(&mut self, table: ObjectId) {
        for receiver in self.schema.receivers(table) {
            if self.follows(receiver) {
                self.set_state(receiver, Some(State::Stale));
            }
            self.disturb(receiver);
        }
    }

    /// Stops following objects of any kind, known or not, whose changes the stream has not told.
    pub fn read_again(&mut self, objects: &[ObjectId], reason: String) {
        let is_news = |id: &ObjectId| !self.states.objects.contains_key(id);
        if objects.iter().any(is_news) {
            self.warn(format!("{reason}; what it concerns is read again"));
        }
        for id in objects {
            if !self.states.objects.contains_key(id) {
                self.set_state(*id, Some(State::Stale));
            }
            self.mark_stale(*id);
        }
    }

    /// A sync writes all partitions whose rows are routed together, so none of them may be live
    /// while another needs one. To be called before each commit.
    pub(crate) fn keep_receivers_together(&mut self) {
        if self.setup.dump.is_some() {
            return;
        }
        for table in self.states.needing_sync() {
            if self
                .schema
                .receivers(table)
                .iter()
                .any(|id| self.follows(*id))
            {
                self.mark_stale(table);
            }
        }
    }

    /// Notes that a table which needs a sync has changed in a way that its row events do not tell.
    pub(crate) fn disturb(&mut self, table: ObjectId) {
        if self.needs_sync(table) {
            self.edits.disturbed.insert(table);
        }
    }

    /// Follows a table again, whose rows are the source's. Returns the SQL that puts back its
    /// constraints.
    pub(crate) fn go_live(&mut self, table: ObjectId) -> Vec<String> {
        let statements = match self.states.objects.get(&table) {
            Some(State::Wanted) => self.schema.restore_constraints(table),
            _ => Vec::new(),
        };
        self.set_state(table, None);
        statements
    }

    /// Stops loading the objects of this name, and all that depends on them, until they have been
    /// made again.
    pub fn set_aside(&mut self, name: &str) {
        let roots = self.schema.named(name);
        for (id, state) in self.states.going_with(&self.schema, roots, name) {
            self.set_state(id, Some(state));
        }
    }

    pub(super) fn apply_skips(&mut self) {
        for id in self.states.apply_skips(&self.schema) {
            self.schema.set_needs_sync(id, false);
            let state = self.states.objects.get(&id).cloned();
            self.edits.states.insert(id, state);
        }
    }

    /// Takes out of a command the changes of objects that are set aside, or go aside with it.
    pub(super) fn leave_out_set_aside(&mut self, changes: &mut Vec<Change>) {
        if self.states.skips.is_empty() && self.states.objects.values().all(State::needs_sync) {
            return;
        }
        let preview = self.schema.previewing(changes);
        for change in changes.iter() {
            let id = change.id();
            if self.states.aside(id).is_none()
                && let Some(cause) = self.cause_to_go_aside(&preview, id)
            {
                for (id, state) in self.states.going_with(&preview, [id].into(), &cause) {
                    self.set_state(id, Some(state));
                }
            }
        }
        changes.retain(|change| {
            let id = change.id();
            let is_aside = self.states.aside(id).is_some();
            // The target never had it, so nothing is left to bring back.
            if is_aside && matches!(change, Change::Drop { .. }) && self.schema.get(id).is_none() {
                self.set_state(id, None);
            }
            !is_aside
        });
    }

    fn cause_to_go_aside(&self, preview: &Schema, id: ObjectId) -> Option<String> {
        let name = preview.name(id)?;
        if self.states.skips.contains(&name) {
            return Some(name);
        }
        let record = preview.get(id)?;
        // The target still has an object that is set aside, although the source has replaced it.
        let is_replaced = |other: &ObjectId| {
            let known = self.schema.get(*other);
            known.is_some_and(|known| known.is_namesake_of(record))
        };
        let replaced = self.states.objects.keys().copied().filter(is_replaced);
        let mut others = record.requires().chain(replaced);
        others.find_map(|other| Some(self.states.aside(other)?.cause.clone()))
    }
}
