//! The commands that move data: `run`, `dump`, `load` and `resync`.

use std::net::SocketAddr;

use txferry_core::{Error, ErrorKind, Result, Stop};
use txferry_job::{Job, State};

use super::job::{engine_and_job, new_job};
use crate::backends::{self, Engine};
use crate::cli::{DumpArgs, Ends, LoadArgs, Mapping, ResyncArgs, RunArgs};
use crate::{listen, watch};

pub fn run(args: RunArgs, stop: &Stop) -> Result<()> {
    let (engine, mut job) = engine_and_job(&args.ends, stop)?;
    job.scope = args.scope.into();
    job.nullify = !args.no_nullify;
    job.until_caught_up = args.until_caught_up;
    job.copy_limits = args.copy.into();
    let mut backend = engine.backend_with(&args.ends.mapping, &args.hive)?;
    if args.reconcile {
        engine.expect_postgres("--reconcile")?;
        let mut postgres = backends::postgres(&args.ends.mapping);
        postgres.options.reconcile = true;
        backend = Box::new(postgres);
    }
    job.monitor.update(|now| now.state = State::CatchingUp);
    if let Some(address) = args.listen {
        start_listening(address, engine, &job, &args.ends)?;
    }
    let (from, to) = args.ends.urls();
    match watch::published(&job, || backend.run(&job, from, to)) {
        // After a stop, exit code 0 would wrongly say that the target has caught up.
        Ok(()) if job.until_caught_up => stop.check(),
        // A stop is the normal end of a job that follows its source.
        Err(error) if error.kind() == ErrorKind::Stopped && !job.until_caught_up => {
            tracing::info!("{error}");
            Ok(())
        }
        outcome => outcome,
    }
}

/// Serves `--listen`, with a back end of its own for asking the servers.
fn start_listening(address: SocketAddr, engine: Engine, job: &Job, ends: &Ends) -> Result<()> {
    let backend = engine.backend(&ends.mapping)?;
    let from = ends.source.from.clone();
    let to = ends.target.to.clone();
    let described = [backends::describe(&from)?, backends::describe(&to)?];
    let own_job = job.clone();
    let ask_servers = move || backend.status(&own_job, &from, &to);
    listen::start(address, job, described, ask_servers)
}

pub fn dump(args: DumpArgs, stop: &Stop) -> Result<()> {
    let from = &args.source.from;
    let backend = Engine::of(Some(from), None)?.backend_with(&Mapping::default(), &args.hive)?;
    let mut job = new_job(&args.identity, from, stop)?;
    job.scope = args.scope.into();
    job.copy_limits = args.copy.into();
    watch::shown(&job, || backend.dump(&job, from, &args.out, args.compact))
}

pub fn load(args: LoadArgs, stop: &Stop) -> Result<()> {
    let to = &args.target.to;
    if args.mapping.rows_only {
        return Err(
            Error::usage("--rows-only needs the source, to compare with")
                .with_help("use `txferry run`"),
        );
    }
    let backend = Engine::of(None, Some(to))?.backend_with(&args.mapping, &args.hive)?;
    let mut job = new_job(&args.identity, to, stop)?;
    job.nullify = !args.no_nullify;
    job.copy_limits = args.copy.into();
    watch::shown(&job, || backend.load(&job, &args.place, to, args.prune))
}

pub fn resync(args: ResyncArgs, stop: &Stop) -> Result<()> {
    let (engine, mut job) = engine_and_job(&args.ends, stop)?;
    engine.expect_postgres("resync")?;
    job.copy_limits = args.copy.into();
    let postgres = backends::postgres(&args.ends.mapping);
    let (from, to) = args.ends.urls();
    watch::shown(&job, || postgres.resync(&job, from, to, &args.object))
}
