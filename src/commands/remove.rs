//! `txferry drop`.

use txferry_core::{Result, Stop};

use super::confirm::confirm;
use super::job::new_job;
use crate::backends::{Engine, describe};
use crate::cli::DropArgs;
use crate::published;

pub fn remove(args: DropArgs, stop: &Stop) -> Result<()> {
    let from = args.from.as_deref();
    let to = args.to.as_deref();
    let backend = Engine::of(from, to)?.backend(&args.mapping)?;
    let job = new_job(&args.identity, from.or(to).unwrap_or_default(), stop)?;
    if !args.yes {
        let given_ends = [from, to].into_iter().flatten();
        let ends: Vec<String> = given_ends.map(describe).collect::<Result<_>>()?;
        let ends = ends.join(" and ");
        let action = format!("remove the replication {} from {ends}", job.name);
        confirm(&action, stop)?;
    }
    backend.remove(&job, from, to)?;
    published::forget(&job.state);
    Ok(())
}
