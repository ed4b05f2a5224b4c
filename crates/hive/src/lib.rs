//! The Hive back end. It speaks Thrift to both metastores and copies the files itself.
//!
//! ```text
//! notifications ─► history ─► nullifier ─► image ─┬──────────► target
//! (source::feed)   (identity)              (what  └─► dump ─► (names, write ids,
//!                                           is now)             files, commits)
//! ```
//!
//! Events say what to look at. What is found there makes an [`image`], which a target can apply any
//! number of times.

mod apply;
mod capture;
mod commands;
mod dump;
mod files;
mod image;
mod metastore;
mod model;
mod thrift;

use txferry_core::Result;
use txferry_job::{Backend, Difference, EventQuery, Finding, Job, ListedEvent, Status};

use crate::apply::Target;
use crate::apply::checkpoint::Checkpoint;
use crate::commands::lock::Lock;
use crate::commands::{doctor, events, load, run, status, verify};
use crate::files::Files;
use crate::model::names::TableSelection;

/// What a dump's manifests call this back end.
const BACKEND: &str = "hive";

#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Hive {
    /// The database's name on the target, if not the source's.
    pub target_db: Option<String>,
    /// Start again from the source's present state, in place of all that was copied before.
    pub bootstrap: bool,

    pub copy: CopyOptions,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CopyOptions {
    pub threads: usize,
    /// For all threads together.
    pub max_bytes_per_second: Option<u64>,
    /// A table's copies that come to more than this go to DistCp.
    pub distcp_above_bytes: Option<u64>,
    /// The program, and its first arguments.
    pub distcp_command: Vec<String>,
}

impl Default for CopyOptions {
    fn default() -> Self {
        let distcp_command = vec!["hadoop".to_owned(), "distcp".to_owned()];
        Self {
            threads: 8,
            max_bytes_per_second: None,
            distcp_above_bytes: None,
            distcp_command,
        }
    }
}

impl Hive {
    /// What the target remembers, which the command line may repeat but not contradict.
    fn selection(&self, job: &Job, checkpoint: Option<&Checkpoint>) -> Result<TableSelection> {
        match checkpoint {
            Some(checkpoint) => checkpoint
                .selection
                .clone()
                .confirm(&job.scope, self.target_db.as_deref()),
            None => TableSelection::new(&job.scope, self.target_db.as_deref()),
        }
    }
}

impl Backend for Hive {
    fn run(&self, job: &Job, from: &str, to: &str) -> Result<()> {
        run::run(self, job, from, to)
    }

    fn dump(&self, job: &Job, from: &str, place: &str, compact: bool) -> Result<()> {
        dump::dump(self, job, from, place, compact)
    }

    fn load(&self, job: &Job, place: &str, to: &str, prune: bool) -> Result<()> {
        load::load(self, job, place, to, prune)
    }

    fn events(
        &self,
        place: &str,
        query: &EventQuery,
        each: &mut dyn FnMut(ListedEvent) -> Result<()>,
    ) -> Result<()> {
        events::list(place, query, each)
    }

    fn status(&self, job: &Job, from: &str, to: &str) -> Result<Status> {
        status::status(self, job, from, to)
    }

    fn verify(&self, job: &Job, from: &str, to: &str) -> Result<Vec<Difference>> {
        verify::verify(self, job, from, to)
    }

    fn doctor(&self, job: &Job, from: &str, to: &str) -> Result<Vec<Finding>> {
        doctor::doctor(self, job, from, to)
    }

    /// Nothing is ever installed on a source.
    fn remove(&self, job: &Job, _from: Option<&str>, to: Option<&str>) -> Result<()> {
        let lock = Lock::take(job)?;
        let files = Files::new(job, &self.copy);
        to.into_iter()
            .try_for_each(|to| Target::new(job, &files, to)?.remove())?;
        lock.remove();
        Ok(())
    }
}
