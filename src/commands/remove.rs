//! `txferry drop`.

use txferry_core::{Error, Result, Stop};
use txferry_job::Job;
use txferry_postgres::WholeServer;

use super::confirm::confirm;
use super::job::new_job;
use super::server;
use crate::backends::{self, Engine, describe};
use crate::cli::DropArgs;
use crate::published;

pub fn remove(args: DropArgs, stop: &Stop) -> Result<()> {
    let from = args.from.as_deref();
    let to = args.to.as_deref();
    let backend = Engine::of(from, to)?.backend(&args.mapping)?;
    let job = new_job(&args.identity, from.or(to).unwrap_or_default(), stop)?;
    let options = backends::postgres(&args.mapping).options;
    let whole = server::open(&args.server, &job, (from, to), &options)?;
    if !args.yes {
        let given_ends = [from, to].into_iter().flatten();
        let ends: Vec<String> = given_ends.map(describe).collect::<Result<_>>()?;
        let mut ends = ends.join(" and ");
        match &args.database.database {
            Some(database) => ends = format!("the database {database} on the servers of {ends}"),
            None if whole.is_some() => ends = format!("every database on the servers of {ends}"),
            None => {}
        }
        let action = format!("remove the replication {} from {ends}", job.name);
        confirm(&action, stop)?;
    }
    match whole {
        Some(whole) => remove_each(&whole, &job, args.database.database.as_deref()),
        None => {
            backend.remove(&job, from, to)?;
            published::forget(&job.state);
            Ok(())
        }
    }
}

/// The maintenance database comes first, so a `run` that is still going is found before any change.
fn remove_each(whole: &WholeServer, job: &Job, only: Option<&str>) -> Result<()> {
    let mut databases = whole.databases_at_either_end()?;
    if let Some(name) = only {
        databases.retain(|database| database.name == name);
        if databases.is_empty() {
            return Err(
                Error::failed(format!("neither server has a database named {name:?}"))
                    .with_help("check --database and --exclude-database"),
            );
        }
    }
    let outcomes = server::each(job, &databases, 1, |database| {
        database.remove()?;
        published::forget(&database.job.state);
        Ok(())
    })?;
    server::expect_no_failure(server::split(&databases, outcomes).1)
}
