//! The PostgreSQL back end: the engine of `txferry_stream`, between real servers.
//!
//! ```text
//! capture ──► feed (the log) ──► loader ──► apply      run
//! capture ──► dump                                     dump
//!             dump ──► feed ───► loader ──► apply      load
//! ```
//!
//! Each folder uses only those after it: `commands`, `capture`, `sync`, `apply`, `state`, `server`.
//! Schemas are the business of `txferry_pgschema`.

mod apply;
mod capture;
mod commands;
mod server;
mod state;
mod sync;

use txferry_core::Result;
use txferry_job::{Backend, DetailedEvent, Difference, EventQuery, Finding, Job, Status};
use txferry_pgwire::ConnInfo;

pub use commands::cutover::{
    Forecast, Hooks, Report as CutoverReport, Terms as CutoverTerms, Undone,
};
pub use commands::policy::PolicyLock;
pub use commands::run::Options;
pub use commands::whole_server::{COPIES_AT_ONCE, Database, WholeServer, plain_name};
pub use txferry_pgschema::Roles;

use crate::commands::{
    cutover, doctor, dump, events, load, policy, remove, resync, run, skip, status, verify,
};

#[derive(Clone, Debug, Default)]
pub struct Postgres {
    pub options: Options,
}

impl Postgres {
    /// Blocks the source's writes and makes the target ready. Returns `None` if that had been done
    /// already.
    pub fn cutover(
        &self,
        job: &Job,
        from: &str,
        to: &str,
        terms: &CutoverTerms,
    ) -> Result<Option<CutoverReport>> {
        cutover::cutover(&job.stop, &[self.part(job, from, to)?], terms, &|| Ok(()))
    }

    /// What [`Postgres::cutover`] would come to. It changes nothing.
    pub fn forecast(
        &self,
        job: &Job,
        from: &str,
        to: &str,
        terms: &CutoverTerms,
    ) -> Result<Forecast> {
        cutover::forecast(&self.part(job, from, to)?, terms)
    }

    fn part(&self, job: &Job, from: &str, to: &str) -> Result<cutover::Part> {
        Ok(cutover::Part {
            job: job.clone(),
            from: ConnInfo::parse(from)?,
            to: ConnInfo::parse(to)?,
            options: self.options.clone(),
            database: None,
        })
    }

    /// As [`Backend::doctor`]. With `reverse`, what would stop a way back is an error.
    pub fn examine(&self, job: &Job, from: &str, to: &str, reverse: bool) -> Result<Vec<Finding>> {
        let intent = doctor::Intent {
            reverse,
            whole_server: false,
        };
        let (from, to) = (ConnInfo::parse(from)?, ConnInfo::parse(to)?);
        doctor::doctor(job, &from, &to, &self.options, intent)
    }

    /// Lets the source take writes again.
    pub fn undo_cutover(&self, job: &Job, from: &str, to: Option<&str>) -> Result<Undone> {
        let to = to.map(ConnInfo::parse).transpose()?;
        cutover::undo(job, &ConnInfo::parse(from)?, to.as_ref())
    }

    /// The policy that a `run` without any would widen, in words.
    pub fn policy_at_stake_in_run(&self, job: &Job, to: &str) -> Result<Option<String>> {
        let mut target = server::session::target(&ConnInfo::parse(to)?, &job.stop)?;
        let stored = state::store::read(&mut target, &job.name)?;
        Ok(stored.and_then(|stored| policy::would_widen(&stored.setup)))
    }

    /// The policy that a `dump` without any would widen, in words.
    pub fn policy_at_stake_in_dump(&self, place: &str) -> Result<Option<String>> {
        Ok(dump::last_setup(place)?.and_then(|setup| policy::would_widen(&setup)))
    }

    /// Sets an object aside. Returns its name, and those of the objects that go with it.
    pub fn skip(
        &self,
        job: &Job,
        from: Option<&str>,
        to: &str,
        object: &str,
    ) -> Result<Vec<String>> {
        let from = from.map(ConnInfo::parse).transpose()?;
        skip::skip(job, from.as_ref(), &ConnInfo::parse(to)?, object)
    }

    /// Makes one object equal again, with `run` going or not.
    pub fn resync(&self, job: &Job, from: &str, to: &str, object: &str) -> Result<()> {
        resync::resync(
            job,
            &ConnInfo::parse(from)?,
            &ConnInfo::parse(to)?,
            &self.options,
            object,
        )
    }
}

impl Backend for Postgres {
    fn run(&self, job: &Job, from: &str, to: &str) -> Result<()> {
        run::run(
            job,
            &ConnInfo::parse(from)?,
            &ConnInfo::parse(to)?,
            &self.options,
        )
    }

    fn dump(&self, job: &Job, from: &str, place: &str, compact: bool) -> Result<()> {
        let request = dump::Request {
            place,
            compact,
            policy_lock: self.options.policy_lock,
        };
        dump::dump(job, &ConnInfo::parse(from)?, request)
    }

    fn load(&self, job: &Job, place: &str, to: &str, prune: bool) -> Result<()> {
        let to = ConnInfo::parse(to)?;
        load::load(job, place, &to, &self.options.roles)?;
        if prune {
            load::prune(job, place, &to)
        } else {
            Ok(())
        }
    }

    fn events(
        &self,
        place: &str,
        query: &EventQuery,
        each: &mut dyn FnMut(DetailedEvent) -> Result<()>,
    ) -> Result<()> {
        events::list(place, query, &mut |event| each(event.into()))
    }

    fn status(&self, job: &Job, from: &str, to: &str) -> Result<Status> {
        status::status(job, &ConnInfo::parse(from)?, &ConnInfo::parse(to)?)
    }

    fn verify(&self, job: &Job, from: &str, to: &str) -> Result<Vec<Difference>> {
        verify::verify(
            job,
            &ConnInfo::parse(from)?,
            &ConnInfo::parse(to)?,
            &self.options,
        )
    }

    fn doctor(&self, job: &Job, from: &str, to: &str) -> Result<Vec<Finding>> {
        self.examine(job, from, to, false)
    }

    fn remove(&self, job: &Job, from: Option<&str>, to: Option<&str>) -> Result<()> {
        remove::remove(
            job,
            from.map(ConnInfo::parse).transpose()?.as_ref(),
            to.map(ConnInfo::parse).transpose()?.as_ref(),
        )
    }
}
