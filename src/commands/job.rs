//! From the flags that name a replication to its [`Job`].

use std::path::PathBuf;

use txferry_core::{Error, Result, Scope, Stop};
use txferry_job::{Job, Monitor};

use crate::backends::{self, Engine};
use crate::cli::{Ends, Identity};

/// A job that carries everything and ends by itself. Unless `--state` is given, its folder lies in
/// one that is named for the server and the database of `url`.
pub fn new_job(identity: &Identity, url: &str, stop: &Stop) -> Result<Job> {
    let parent = match &identity.state {
        Some(folder) => folder.clone(),
        None => state_home()?
            .join("txferry")
            .join(backends::folder_name(url)?),
    };
    Ok(Job {
        name: identity.name.clone(),
        state: parent.join(&identity.name),
        scope: Scope::default(),
        nullify: true,
        until_caught_up: true,
        copy_limits: Default::default(),
        stop: stop.clone(),
        monitor: Monitor::default(),
    })
}

/// The engine and the [`new_job`] of a command that takes both ends.
pub fn engine_and_job(ends: &Ends, stop: &Stop) -> Result<(Engine, Job)> {
    let (from, to) = ends.urls();
    let engine = Engine::of(Some(from), Some(to))?;
    if ends.server.all_databases {
        engine.expect_postgres("--all-databases")?;
    }
    let job = new_job(&ends.identity, from, stop)?;
    Ok((engine, job))
}

/// Where programs keep their state, by the XDG convention.
fn state_home() -> Result<PathBuf> {
    if let Some(folder) = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from)
        && folder.is_absolute()
    {
        return Ok(folder);
    }
    match std::env::home_dir() {
        Some(home) => Ok(home.join(".local/state")),
        None => Err(Error::usage("there is no home folder").with_help("give --state DIR")),
    }
}
