//! The commands that move data: `run`, `dump`, `load` and `resync`.

use txferry_core::{Error, ErrorKind, Result, Stop};
use txferry_job::{Job, State};
use txferry_postgres::{PolicyLock, Postgres};

use super::confirm::{can_ask, confirm};
use super::job::{engine_and_job, new_job};
use super::{server, supervisor};
use crate::backends::{self, Engine};
use crate::cli::{DumpArgs, Ends, LoadArgs, Mapping, PolicyLockArgs, ResyncArgs, RunArgs};
use crate::listen::{self, Board};
use crate::progress::Progress;
use crate::watch;

pub fn run(args: RunArgs, stop: &Stop) -> Result<()> {
    let (engine, mut job) = engine_and_job(&args.ends, stop)?;
    job.scope = args.scope.for_engine(engine)?;
    job.nullify = !args.no_nullify;
    job.until_caught_up = args.until_caught_up;
    job.copy_limits = args.copy.into();
    let mut backend = engine.backend_with(&args.ends.mapping, &args.hive)?;
    if args.overwrite_target.is_some() {
        engine.expect_postgres("--overwrite-target")?;
    }
    if args.apply_jobs.is_some() {
        engine.expect_postgres("--apply-jobs")?;
    }
    let mut whole_server = None;
    if let Some(mut postgres) = with_policy_lock(engine, &args.ends.mapping, args.lock)? {
        postgres.options.reconcile = args.reconcile;
        postgres.options.apply_jobs = args.apply_jobs;
        postgres.options.overwrite_target = args.overwrite_target;
        whole_server = server::of_ends(&args.ends, &job, &postgres.options)?;
        let at_stake = || postgres.policy_at_stake_in_run(&job, &args.ends.target.to);
        ask_before_widening(&job, args.lock, at_stake)?;
        backend = Box::new(postgres);
    } else if args.reconcile {
        let mut hive = backends::hive(&args.ends.mapping, &args.hive)?;
        hive.reconcile = true;
        backend = Box::new(hive);
    }
    job.monitor.update(|now| now.state = State::CatchingUp);
    let (from, to) = args.ends.urls();
    let described = [backends::describe(from)?, backends::describe(to)?];
    let board = args
        .listen
        .map(|address| listen::start(address, &job.name, described));
    let board = board.transpose()?;
    let outcome = if let Some(whole_server) = &whole_server {
        supervisor::run(whole_server, &job, board.as_deref())
    } else {
        if let Some(board) = &board {
            show_on(board, engine, &job, &args.ends)?;
        }
        watch::published(&job, Progress::new(true), || backend.run(&job, from, to))
    };
    match outcome {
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

/// PostgreSQL's back end with these flags, or `None` for the other engine, which has no such flags.
fn with_policy_lock(
    engine: Engine,
    mapping: &Mapping,
    args: PolicyLockArgs,
) -> Result<Option<Postgres>> {
    if args.lock_policy || args.unlock_policy {
        engine.expect_postgres("locking a policy")?;
    }
    let mut postgres = backends::postgres(mapping);
    postgres.options.policy_lock = PolicyLock {
        locks: args.lock_policy,
        unlocks: args.unlock_policy,
    };
    Ok((engine == Engine::Postgres).then_some(postgres))
}

/// Someone at a terminal may have forgotten the flags. `at_stake` gives the policy that would be lost.
fn ask_before_widening(
    job: &Job,
    args: PolicyLockArgs,
    at_stake: impl FnOnce() -> Result<Option<String>>,
) -> Result<()> {
    let has_said = !job.scope.is_everything() || args.lock_policy || args.unlock_policy;
    if has_said || !can_ask() {
        return Ok(());
    }
    // The command itself reports a place that cannot be read.
    let Ok(Some(policy)) = at_stake() else {
        return Ok(());
    };
    let action = format!("widen the replication from {policy} to the whole database");
    confirm(&action, &job.stop).map_err(|error| {
        error.with_help("give the same --policy and --exclude as before, or --lock-policy once")
    })
}

/// Shows one replication under `--listen`, with a back end of its own for asking the servers.
fn show_on(board: &Board, engine: Engine, job: &Job, ends: &Ends) -> Result<()> {
    let backend = engine.backend(&ends.mapping)?;
    let from = ends.source.from.clone();
    let to = ends.target.to.clone();
    let own_job = job.clone();
    board.add(None, job, move || backend.status(&own_job, &from, &to));
    Ok(())
}

pub fn dump(args: DumpArgs, stop: &Stop) -> Result<()> {
    let from = &args.source.from;
    let engine = Engine::of(Some(from), None)?;
    let mut backend = engine.backend_with(&Mapping::default(), &args.hive)?;
    let mut job = new_job(&args.identity, from, stop)?;
    job.scope = args.scope.for_engine(engine)?;
    if let Some(postgres) = with_policy_lock(engine, &Mapping::default(), args.lock)? {
        ask_before_widening(&job, args.lock, || {
            postgres.policy_at_stake_in_dump(&args.out)
        })?;
        backend = Box::new(postgres);
    }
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
    if args.mapping.roles {
        return Err(
            Error::usage("--roles needs the source, since a dump holds no roles")
                .with_help("use `txferry run`, or pg_dumpall --roles-only"),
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
    job.copy_limits = args.copy.into();
    let mapping = &args.ends.mapping;
    if let Some(whole) = server::of_ends(&args.ends, &job, &backends::postgres(mapping).options)? {
        let database = server::one_database(&whole, &args.database)?;
        return watch::shown(&database.job, || database.resync(&args.object));
    }
    let (from, to) = args.ends.urls();
    watch::shown(&job, || match engine {
        Engine::Postgres => backends::postgres(mapping).resync(&job, from, to, &args.object),
        Engine::Hive => backends::hive(mapping, &())?.resync(&job, from, to, &args.object),
    })
}
