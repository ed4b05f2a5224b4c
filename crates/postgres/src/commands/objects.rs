//! Finds the object that a user means by a name, for `skip` and `resync`, and names those that do
//! not follow the source.

use std::collections::BTreeSet;

use txferry_core::{Error, Result};
use txferry_job::Job;
use txferry_pgschema::{Schema, Settings, install};
use txferry_pgwire::Conn;
use txferry_stream::model::{Model, States};
use txferry_stream::setup::Setup;

use crate::server::session::{self, End};
use crate::state::store::{self, Stored};
use crate::sync::snapshot;

/// All that a replication's objects are known from. The target may be behind the source, or have
/// refused an object, so neither end has every name.
pub struct Objects {
    schemas: Vec<Schema>,
    states: States,
    refused: Option<String>,
}

impl Objects {
    pub fn read(
        job: &Job,
        source: Option<&mut Conn>,
        target: &mut Conn,
        stored: Option<&Stored>,
    ) -> Result<Self> {
        let mut settings = Settings::default();
        let mut schemas = Vec::new();
        if let Some(stored) = stored {
            settings = stored.setup.settings(target.version());
            schemas.push(Schema::new(
                store::records(target, &job.name)?,
                settings.clone(),
            ));
        }
        if let Some(source) = source {
            schemas.push(Schema::new(
                snapshot::read_present(source, &job.stop)?,
                settings,
            ));
        }
        Ok(Self {
            schemas,
            states: store::states(target, &job.name)?,
            refused: stored.and_then(|stored| stored.refused.clone()),
        })
    }

    /// The object's name, as messages give it.
    pub fn find(&self, typed: &str) -> Result<String> {
        let is_exact = self.schemas.is_empty()
            || self.refused.as_deref() == Some(typed)
            || self.states.skipped_names().contains(typed)
            || self
                .schemas
                .iter()
                .any(|schema| !schema.named(typed).is_empty());
        if is_exact {
            return Ok(typed.to_owned());
        }
        let meanings = self
            .schemas
            .iter()
            .flat_map(|schema| schema.meanings(typed));
        let mut meanings = Vec::from_iter(BTreeSet::from_iter(meanings));
        if meanings.len() > 1 {
            let message = format!("{typed:?} may mean {}", install::some_of(&meanings));
            return Err(Error::failed(message).with_help("give one of those names"));
        }
        meanings.pop().ok_or_else(|| {
            Error::failed(format!("the replication carries no object named {typed:?}"))
                .with_help("write it as SCHEMA.NAME, as txferry's messages and `txferry verify` do")
        })
    }

    /// The names of what is newly set aside with an object, and its own.
    pub fn going_with(&self, name: &str) -> BTreeSet<String> {
        let mut states = self.states.clone();
        states.skips.insert(name.to_owned());
        for schema in &self.schemas {
            states.apply_skips(schema);
        }
        let mut names = &states.skipped_names() - &self.states.skipped_names();
        names.insert(name.to_owned());
        names
    }
}

/// The names of the objects that do not follow the source: those that are skipped, and those that
/// await a sync.
pub fn unfollowed(
    target: &mut Conn,
    name: &str,
    setup: &Setup,
) -> Result<(BTreeSet<String>, BTreeSet<String>)> {
    let states = store::states(target, name)?;
    if states == States::default() {
        return Ok(Default::default());
    }
    let records = store::records(target, name)?;
    let model = Model::new(setup.clone(), records, states, target.version());
    let states = model.states();
    let unsettled = states.objects.keys().filter(|id| !states.is_skipped(**id));
    let syncing = unsettled.filter_map(|id| match states.aside(*id) {
        Some(aside) => aside.name.clone(),
        None => Some(model.name(*id)),
    });
    Ok((states.skipped_names(), syncing.collect()))
}

/// An older `run` would take no notice of a request, and could not read the upgraded tables.
pub fn expect_no_older_run(target: &mut Conn, name: &str) -> Result<()> {
    if store::is_outdated(target)? && session::is_locked(target, End::Target, name)? {
        return Err(
            Error::failed("an older txferry is running this replication")
                .with_note("nothing was changed")
                .with_help("restart `txferry run` with this version first"),
        );
    }
    Ok(())
}
