//! The Hive back end. It speaks Thrift to both metastores and copies the files itself.
//!
//! ```text
//! source ─► capture ─► image ─┬───────────┬─► apply ─► target
//!                             └─► dump ───┘
//! ```
//!
//! Events only say what to look at. What is found there makes an image, which a target can apply
//! any number of times. `docs/internals/hive.md` describes the design.

mod apply;
mod capture;
mod commands;
mod dump;
mod files;
mod image;
mod metastore;
mod model;
pub mod tasks;
mod thrift;

use txferry_core::Result;
use txferry_job::{Backend, DetailedEvent, Difference, EventQuery, Finding, Job, Status};

use crate::commands::dump::AfterDump;
use crate::commands::load::AfterLoad;
pub use crate::files::CopyOptions;

/// The Hive back end, with the settings that only it has.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Hive {
    /// The database's name on the target, if not the source's.
    pub target_db: Option<String>,
    /// Start again from the source's present state, in place of all that was copied before.
    pub bootstrap: bool,
    /// First make the tables that the target has equal to the source's, in place.
    pub reconcile: bool,
    /// Folders of the source, each with the folder of the target for the external data in it.
    pub locations: Vec<(String, String)>,
    /// Leave modes, owners, ACLs and grants to the target.
    pub no_permissions: bool,
    pub copy: CopyOptions,
}

impl Hive {
    /// Sets a table or a partition aside, and returns its name as `status` lists it.
    pub fn skip(&self, job: &Job, from: Option<&str>, to: &str, object: &str) -> Result<String> {
        commands::repair::skip(self, job, from, to, object)
    }

    /// Makes a table or a partition equal again, and ends its being skipped.
    pub fn resync(&self, job: &Job, from: &str, to: &str, object: &str) -> Result<()> {
        commands::repair::resync(self, job, from, to, object)
    }

    /// What a target holds. Its lag is the age of that.
    pub fn status_of_target(&self, job: &Job, to: &str) -> Result<Status> {
        commands::status::status(self, job, None, to)
    }
}

impl Backend for Hive {
    fn run(&self, job: &Job, from: &str, to: &str) -> Result<()> {
        commands::run::run(self, job, from, to)
    }

    fn dump(&self, job: &Job, from: &str, place: &str, compact: bool) -> Result<()> {
        let after = if compact {
            AfterDump::Compact
        } else {
            AfterDump::KeepIncrements
        };
        commands::dump::dump(self, job, from, place, after)
    }

    fn load(&self, job: &Job, place: &str, to: &str, prune: bool) -> Result<()> {
        let after = if prune {
            AfterLoad::Prune
        } else {
            AfterLoad::KeepIncrements
        };
        commands::load::load(self, job, place, to, after)
    }

    fn events(
        &self,
        place: &str,
        query: &EventQuery,
        each: &mut dyn FnMut(DetailedEvent) -> Result<()>,
    ) -> Result<()> {
        commands::events::list(place, query, each)
    }

    fn status(&self, job: &Job, from: &str, to: &str) -> Result<Status> {
        commands::status::status(self, job, Some(from), to)
    }

    fn verify(&self, job: &Job, from: &str, to: &str) -> Result<Vec<Difference>> {
        commands::verify::verify(self, job, from, to)
    }

    fn doctor(&self, job: &Job, from: &str, to: &str) -> Result<Vec<Finding>> {
        commands::doctor::doctor(self, job, from, to)
    }

    fn remove(&self, job: &Job, _from: Option<&str>, to: Option<&str>) -> Result<()> {
        commands::remove::remove(self, job, to)
    }
}
