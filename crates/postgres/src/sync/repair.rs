//! The schema's part of a sync: makes the objects that `resync` names or a wider policy adds, in one
//! transaction with their records and their states.
//!
//! The loader must be between batches, and must have loaded every command before the snapshot and
//! none after it.

use std::collections::BTreeSet;

use txferry_core::{Error, ObjectId, Result};
use txferry_job::{Job, as_argument};
use txferry_pgschema::{Reconciler, Record, Schema, Settings};
use txferry_pgwire::{Conn, ConnInfo};
use txferry_stream::model::{Model, State, States};
use txferry_stream::setup::Setup;

use crate::apply::link::prepare_session;
use crate::apply::statements;
use crate::server::catalog::CatalogVersion;
use crate::server::{sequences, session};
use crate::state::scheduled_jobs;
use crate::state::store::requests::{self, Request};
use crate::state::store::{self, Write};
use crate::sync::ddl::{self, Cleared};

pub struct Repair<'a> {
    pub job: &'a Job,
    pub from: &'a ConnInfo,
    pub to: &'a ConnInfo,
    pub model: &'a Model,
    /// All the source's records.
    pub records: &'a [Record],
    /// The catalog that they are of, if the source has no event triggers.
    pub catalog: Option<&'a CatalogVersion>,
    /// With none, all is repaired that no request has asked for.
    pub requests: &'a [Request],
    /// The tables whose rows are to be synced next.
    pub tables: &'a BTreeSet<ObjectId>,
}

/// What a repair has changed of all that a loader knows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Repaired {
    Nothing,
    KnownObjects,
    WithNewObjects,
}

/// The two schemas that are reconciled, without what stays aside.
struct Schemas {
    source: Schema,
    known: Schema,
    /// The states without those of the objects that come back.
    states: States,
    /// The objects that were asked for or come back, with their dependents.
    asked: BTreeSet<ObjectId>,
}

impl Repair<'_> {
    /// Whether anything but a request calls for a repair.
    pub fn is_due(&self) -> bool {
        let states = self.model.states();
        let is_wanted_back = states.set_aside().iter().any(|id| !states.is_skipped(*id));
        let has_more_to_do = self.requests.is_empty() && is_wanted_back;
        has_more_to_do || self.widens() || !self.unfit_tables().is_empty()
    }

    /// Whether the source's schema has changed, and no event trigger has sent that.
    pub fn has_unseen_ddl(&self) -> bool {
        let held = self.model.setup.catalog.as_ref();
        self.catalog
            .is_some_and(|catalog| Some(&catalog.digest) != held)
    }

    fn widens(&self) -> bool {
        self.requests.is_empty() && self.model.setup.scope != self.job.scope
    }

    /// The objects to be synced that are no tables, or that the source defines otherwise than the
    /// target knows.
    fn unfit_tables(&self) -> BTreeSet<ObjectId> {
        let mut unfit = self.tables.clone();
        for record in self
            .records
            .iter()
            .filter(|record| self.tables.contains(&record.id()))
        {
            let known = self.model.schema.get(record.id());
            let is_logged = record.table().is_some_and(|table| table.logged);
            if is_logged && known.is_some_and(|known| known.has_layout_of(record)) {
                unfit.remove(&record.id());
            }
        }
        unfit.extend(self.redefined_tables());
        unfit
    }

    /// The stale tables that differ from what the target knows in any way, or whose parts do. A
    /// trigger that could not record a command tells only which tables it concerned.
    fn redefined_tables(&self) -> BTreeSet<ObjectId> {
        let states = self.model.states();
        let mut stale = self.tables.clone();
        stale.retain(|id| states.objects.get(id) == Some(&State::Stale));
        if stale.is_empty() || self.catalog.is_some() {
            return BTreeSet::new();
        }
        let settings = self.model.schema.settings().clone();
        let source = states.leave_out(&Schema::new(self.records.iter().cloned(), settings));
        let known = states.leave_out(&self.model.schema);
        let differing = BTreeSet::from_iter(source.unrecorded(&known).into_keys());
        let differs_in =
            |schema: &Schema, table| !schema.dependents([table]).is_disjoint(&differing);
        stale.retain(|id| differs_in(&source, *id) || differs_in(&known, *id));
        stale
    }

    pub fn run(&self) -> Result<Repaired> {
        let mut setup = Setup::clone(&self.model.setup);
        setup.catalog = self.catalog.map(|catalog| catalog.digest.clone());
        if self.widens() {
            setup.scope = self.job.scope.clone();
        }
        let schemas = self.schemas(&setup)?;
        let mut conn = session::target(self.to, &self.job.stop)?;
        session::end_with_client(&mut conn);
        prepare_session(&mut conn, &setup)?;
        conn.execute("begin")?;
        ddl::make_roles(&mut conn, &setup, &[&schemas.source])?;
        let restamped = match self.catalog {
            Some(catalog) => catalog.changed_since(&store::stamps(&mut conn, &self.job.name)?),
            None => BTreeSet::new(),
        };
        let target = ddl::read_target(&mut conn)?;
        let objects = self.objects(&schemas, &target);
        let left_out =
            &schemas.source.names_left_out(self.records) | &schemas.states.skipped_names();
        let reconciler = Reconciler {
            is_left_out: &|name| left_out.contains(name),
            source: &schemas.source,
            known: &schemas.known,
            only: Some(&objects),
            adopts: &|id| schemas.asked.contains(&id),
        };
        let mut cleared = if setup.rows_only {
            Cleared::from_nothing(&schemas.source)
        } else {
            Cleared::by(&reconciler, &mut conn, target)?
        };
        let states = self.new_states(&schemas, &objects, &cleared, &restamped);
        for (table, state) in &states.objects {
            if *state == State::Wanted {
                cleared.completion.leave_empty(*table);
            }
        }
        ddl::run(&mut conn, &cleared.completion.at_once())?;
        cleared.drop_leftovers(&reconciler, &mut conn)?;
        if scheduled_jobs::are_carried(&schemas.source) && !setup.rows_only {
            conn.execute(&scheduled_jobs::pause())?;
        }
        self.set_sequences(&mut conn, &schemas.source, &objects)?;

        let has_changed = !cleared.report.is_empty()
            || self.widens()
            || self.has_unseen_ddl()
            || states != *self.model.states()
            || self.has_other_records(&schemas, &objects);
        if has_changed {
            self.store(&mut conn, &setup, &schemas, &objects, &states)?;
            for view in schemas
                .source
                .populated_views()
                .filter(|id| restamped.contains(id))
            {
                let view = schemas.source.name(view).unwrap_or_default();
                requests::ask(&self.job.name, &view).run(&mut conn)?;
            }
        }
        conn.execute("commit")?;
        for line in &cleared.report {
            tracing::info!("{line}");
        }
        let is_new = |id: &ObjectId| {
            let (now, before) = (&schemas.source, &self.model.schema);
            (now.get(*id).is_some(), now.table(*id).is_some())
                > (before.get(*id).is_some(), before.table(*id).is_some())
        };
        Ok(match has_changed {
            true if objects.iter().any(is_new) => Repaired::WithNewObjects,
            true => Repaired::KnownObjects,
            false => Repaired::Nothing,
        })
    }

    fn schemas(&self, setup: &Setup) -> Result<Schemas> {
        let stored = &self.model.schema;
        let settings = Settings {
            scope: setup.scope.clone(),
            ..stored.settings().clone()
        };
        let present = Schema::new(self.records.iter().cloned(), settings);
        let names: BTreeSet<&str> = self
            .requests
            .iter()
            .map(|request| &*request.object)
            .collect();
        let mut states = self.model.states().clone();
        states.skips.retain(|name| !names.contains(name.as_str()));
        let mut asked = states.set_aside();
        asked.retain(|id| {
            let is_named = states
                .aside(*id)
                .is_some_and(|aside| names.contains(&*aside.cause));
            is_named || (names.is_empty() && !states.is_skipped(*id))
        });
        states.objects.retain(|id, _| !asked.contains(id));
        states.apply_skips(&present);
        let aside = present.dependents(states.set_aside());
        for name in names {
            for id in present.named(name).union(&stored.named(name)) {
                if aside.contains(id) {
                    return Err(still_aside(name, &states, &present, *id));
                }
                asked.insert(*id);
            }
        }
        let (source, known) = (present.without(&aside), stored.without(&aside));
        asked = &(&source.dependents(asked.clone()) | &known.dependents(asked)) - &aside;
        Ok(Schemas {
            source,
            known,
            states,
            asked,
        })
    }

    /// The objects to reconcile.
    fn objects(&self, schemas: &Schemas, target: &Schema) -> BTreeSet<ObjectId> {
        let Schemas { source, known, .. } = schemas;
        let ids = |schema: &Schema| BTreeSet::from_iter(schema.records().map(Record::id));
        // Without triggers this is the only way in which schema changes arrive.
        if !self.model.setup.installed.triggers {
            return &(&ids(source) | &ids(known)) | &self.unfit_tables();
        }
        let unfit = self.unfit_tables();
        let mut objects =
            &(&schemas.asked | &known.dependents(unfit.clone())) | &source.dependents(unfit);
        if self.widens() {
            objects.extend(&ids(source) - &ids(known));
            objects.extend(source.tables().filter(|id| known.table(*id).is_none()));
        }
        let lacking = &source.lacking_in(target) | &(&ids(source) - &ids(known));
        loop {
            let mut needed = &source.requirements(objects.clone()) - &objects;
            needed.retain(|id| lacking.contains(id));
            if needed.is_empty() {
                return objects;
            }
            objects.extend(source.dependents(needed).intersection(&lacking));
        }
    }

    fn new_states(
        &self,
        schemas: &Schemas,
        objects: &BTreeSet<ObjectId>,
        cleared: &Cleared,
        restamped: &BTreeSet<ObjectId>,
    ) -> States {
        let source = &schemas.source;
        let mut states = schemas.states.clone();
        let altered = cleared.completion.altered_tables();
        let has_rows = |id: &ObjectId| source.table(*id).is_some_and(|table| table.logged);
        for id in objects.union(&altered) {
            let is_new =
                self.model.schema.table(*id).is_none() || self.model.states().aside(*id).is_some();
            let is_made = cleared.completion.kept().get(*id).is_none();
            let state = if !has_rows(id) {
                states
                    .objects
                    .retain(|other, state| other != id || !state.needs_sync());
                continue;
            } else if source.settings().rows_only {
                let has_changed = is_new || source.has_new_values(&schemas.known, *id);
                (has_changed || restamped.contains(id)).then_some(State::Stale)
            } else if is_new || is_made {
                Some(State::Wanted)
            } else {
                (altered.contains(id) || restamped.contains(id)).then_some(State::Stale)
            };
            if state == Some(State::Wanted) {
                states.objects.insert(*id, State::Wanted);
            }
            if state.is_some() {
                for receiver in source.receivers(*id).into_iter().filter(has_rows) {
                    states.objects.entry(receiver).or_insert(State::Stale);
                }
            }
        }
        states
    }

    /// Whether the stored records would mislead the loader, although the target needed no DDL.
    fn has_other_records(&self, schemas: &Schemas, objects: &BTreeSet<ObjectId>) -> bool {
        let Schemas { source, known, .. } = schemas;
        let differs = |id: &ObjectId| {
            let has_same_layout = match (source.get(*id), known.get(*id)) {
                (Some(now), Some(before)) => now.has_layout_of(before),
                _ => source.table(*id) == known.table(*id),
            };
            source.name(*id) != known.name(*id) || !has_same_layout
        };
        objects.iter().any(differs)
            || !self.redefined_tables().is_empty()
            || (!self.model.setup.installed.triggers && !source.unrecorded(known).is_empty())
    }

    /// The capture sends a sequence's value only when that changes.
    fn set_sequences(
        &self,
        target: &mut Conn,
        schema: &Schema,
        objects: &BTreeSet<ObjectId>,
    ) -> Result<()> {
        let due: Vec<ObjectId> = schema
            .sequences()
            .filter(|id| objects.contains(id))
            .collect();
        if due.is_empty() {
            return Ok(());
        }
        let mut source = session::source(self.from, &self.job.stop)?;
        let values = sequences::read_for(&mut source, &self.job.name)?;
        let values = values.ok_or_else(|| Error::transient("a schema change holds a sequence"))?;
        for id in due {
            if let Some(value) = values.get(&id) {
                statements::set_sequence(schema, id, *value).run(target)?;
            }
        }
        Ok(())
    }

    fn store(
        &self,
        conn: &mut Conn,
        setup: &Setup,
        schemas: &Schemas,
        objects: &BTreeSet<ObjectId>,
        states: &States,
    ) -> Result<()> {
        let name = &self.job.name;
        let mut writes = vec![Write::setup(name, setup)?];
        if let Some(catalog) = self.catalog {
            writes.extend(Write::stamps(name, &catalog.stamps));
        }
        for id in objects {
            writes.push(Write::record(name, *id, schemas.source.get(*id))?);
        }
        writes.extend(Write::states(name, self.model.states(), states));
        writes.extend(
            self.requests
                .iter()
                .map(|request| requests::unskip(name, &request.object)),
        );
        for write in &writes {
            write.queue(conn)?;
        }
        conn.finish()?;
        Ok(())
    }
}

fn still_aside(name: &str, states: &States, schema: &Schema, id: ObjectId) -> Error {
    let required = schema.requirements([id]);
    let aside = required
        .into_iter()
        .chain([id])
        .find_map(|id| states.aside(id));
    let cause = aside.map_or("", |aside| &aside.cause);
    Error::failed(format!("{name} depends on {cause}, which is set aside")).with_help(format!(
        "`txferry resync {}` brings both back",
        as_argument(cause)
    ))
}
