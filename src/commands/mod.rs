//! One short function for each command.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::CommandFactory;
use txferry_core::{Error, ErrorKind, EventId, Result, Scope, Stop};
use txferry_job::{EventQuery, Job, Monitor, Severity, State};

use crate::backends::{self, Kind};
use crate::cli::{self, Cli, Command, Ends, Identity, Mapping};
use crate::output::{self, Output};
use crate::{listen, published, watch};

pub fn perform(command: Command, stop: &Stop) -> Result<ExitCode> {
    let done = |()| true;
    let passed = match command {
        Command::Run(args) => run(args, stop).map(done),
        Command::Dump(args) => dump(args, stop).map(done),
        Command::Load(args) => load(args, stop).map(done),
        Command::Events(args) => events(args, stop).map(done),
        Command::Status(args) => status(args, stop),
        Command::Verify(args) => verify(args, stop),
        Command::Doctor(args) => doctor(args, stop),
        Command::Resync(args) => resync(args, stop).map(done),
        Command::Cutover(args) => cutover(args, stop).map(done),
        Command::Drop(args) => remove(args, stop).map(done),
        Command::Demo => crate::demo::run(stop).map(done),
        Command::Completions { shell } => completions(shell).map(done),
        Command::Man { folder } => man(folder.as_deref()).map(done),
    };
    Ok(if passed? {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

/// A job that ends by itself. By default each server and database has its own state folders.
fn job(identity: &Identity, end: &str, stop: &Stop) -> Result<Job> {
    let parent = match &identity.state {
        Some(folder) => folder.clone(),
        None => {
            let variable = |name| {
                std::env::var_os(name)
                    .map(PathBuf::from)
                    .filter(|path| path.is_absolute())
            };
            let home = variable("XDG_STATE_HOME")
                .or_else(|| Some(std::env::home_dir()?.join(".local/state")));
            let home = home.ok_or_else(|| {
                Error::usage("there is no home folder").with_help("give --state DIR")
            })?;
            home.join("txferry").join(backends::folder_name(end)?)
        }
    };
    Ok(Job {
        name: identity.name.clone(),
        state: parent.join(&identity.name),
        scope: Scope::default(),
        nullify: true,
        until_caught_up: true,
        stop: stop.clone(),
        monitor: Monitor::default(),
    })
}

fn kind_and_job(ends: &Ends, stop: &Stop) -> Result<(Kind, Job)> {
    let kind = Kind::of(Some(&ends.source.from), Some(&ends.target.to))?;
    Ok((kind, job(&ends.identity, &ends.source.from, stop)?))
}

fn run(args: cli::Run, stop: &Stop) -> Result<()> {
    let (kind, job) = kind_and_job(&args.ends, stop)?;
    let job = Job {
        scope: args.selection.into(),
        nullify: !args.no_nullify,
        until_caught_up: args.until_caught_up,
        ..job
    };
    let backend = kind.backend_with(&args.ends.mapping, &args.hive)?;
    let (from, to) = (&args.ends.source.from, &args.ends.target.to);
    job.monitor.update(|now| now.state = State::CatchingUp);
    if let Some(address) = args.listen {
        let (asker, asked) = (
            kind.backend(&args.ends.mapping)?,
            (job.clone(), from.clone(), to.clone()),
        );
        let ends = [backends::describe(from)?, backends::describe(to)?];
        listen::start(address, &job, ends, move || {
            asker.status(&asked.0, &asked.1, &asked.2)
        })?;
    }
    match watch::published(&job, || backend.run(&job, from, to)) {
        // Exit code 0 would say that the target has caught up.
        Ok(()) if job.until_caught_up => stop.check(),
        Err(error) if error.kind() == ErrorKind::Stopped && !job.until_caught_up => {
            tracing::info!("{error}");
            Ok(())
        }
        outcome => outcome,
    }
}

fn dump(args: cli::Dump, stop: &Stop) -> Result<()> {
    let from = &args.source.from;
    let backend = Kind::of(Some(from), None)?.backend_with(&Mapping::default(), &args.hive)?;
    let job = Job {
        scope: args.selection.into(),
        ..job(&args.identity, from, stop)?
    };
    watch::shown(&job, || backend.dump(&job, from, &args.out, args.compact))
}

fn load(args: cli::Load, stop: &Stop) -> Result<()> {
    let to = &args.target.to;
    let backend = Kind::of(None, Some(to))?.backend_with(&args.mapping, &args.hive)?;
    let job = Job {
        nullify: !args.no_nullify,
        ..job(&args.identity, to, stop)?
    };
    watch::shown(&job, || backend.load(&job, &args.place, to, args.prune))
}

fn events(args: cli::Events, stop: &Stop) -> Result<()> {
    let (kind, place) = match args.from {
        Some(from) if Kind::of(Some(&from), None)? == Kind::Hive => (Kind::Hive, from),
        Some(_) => {
            return Err(Error::usage("events --from reads only a Hive metastore")
                .with_help("for PostgreSQL, run txferry dump and then txferry events --in PLACE"));
        }
        None => args
            .place
            .map(|place| Kind::of_dump(&place).map(|kind| (kind, place)))
            .ok_or(Error::usage("give --in"))??,
    };
    let nullify = args.nullify || args.explain;
    let query = EventQuery {
        after: EventId(args.after),
        max: args.max,
        scope: args.selection.into(),
        nullify,
        stop: stop.clone(),
    };
    let mut output = Output::new(args.json);
    kind.backend(&Mapping::default())?
        .events(&place, &query, &mut |event| {
            stop.check()?;
            if event.rule.is_none() || args.explain {
                output.item(&event)
            } else {
                Ok(())
            }
        })?;
    output.finish()
}

fn status(args: cli::Status, stop: &Stop) -> Result<bool> {
    let (kind, job) = kind_and_job(&args.ends, stop)?;
    let asked = kind.backend(&args.ends.mapping)?.status(
        &job,
        &args.ends.source.from,
        &args.ends.target.to,
    );
    let status = match (asked, published::read(&job.state)) {
        (Ok(mut status), Some(process)) => {
            published::merge(&mut status, process);
            status
        }
        (Err(error), Some(process)) if error.note().is_none() => {
            let reason = process
                .last_error
                .map_or(String::new(), |error| format!("; its last error: {error}"));
            return Err(error.with_note(format!("txferry run is {}{reason}", process.state)));
        }
        (asked, _) => asked?,
    };
    Output::new(args.json).all(std::slice::from_ref(&status), None)?;
    let complaint = args.max_lag.and_then(|limit| match status.state {
        State::Blocked | State::Copying => Some(format!("the replication is {}", status.state)),
        _ if status.unfit.is_some() => status.unfit.map(str::to_owned),
        _ if status.lag_seconds <= limit.as_secs_f64() => None,
        _ => Some(format!(
            "the target is {} behind, which is more than --max-lag",
            output::seconds(status.lag_seconds)
        )),
    });
    Ok(complaint
        .inspect(|complaint| tracing::error!("{complaint}"))
        .is_none())
}

fn verify(args: cli::Inspect, stop: &Stop) -> Result<bool> {
    let (kind, job) = kind_and_job(&args.ends, stop)?;
    let (backend, job) = (
        kind.backend(&args.ends.mapping)?,
        Job {
            scope: args.selection.into(),
            ..job
        },
    );
    let differences = watch::shown(&job, || {
        backend.verify(&job, &args.ends.source.from, &args.ends.target.to)
    })?;
    let closing = match differences.len() {
        0 => "the target equals the source".to_owned(),
        count => format!(
            "the target differs from the source: {}",
            counted(count, "difference")
        ),
    };
    Output::new(args.json).all(&differences, Some(closing))?;
    Ok(differences.is_empty())
}

fn doctor(args: cli::Inspect, stop: &Stop) -> Result<bool> {
    let (kind, job) = kind_and_job(&args.ends, stop)?;
    let job = Job {
        scope: args.selection.into(),
        ..job
    };
    let mut findings = kind.backend(&args.ends.mapping)?.doctor(
        &job,
        &args.ends.source.from,
        &args.ends.target.to,
    )?;
    findings.sort_by_key(|finding| finding.severity);
    let count = |severity| {
        findings
            .iter()
            .filter(|finding| finding.severity == severity)
            .count()
    };
    let [errors, warnings, notes] = [Severity::Error, Severity::Warning, Severity::Note].map(count);
    let verdict = if errors == 0 {
        "ready to replicate"
    } else {
        "not ready to replicate"
    };
    let counts = [
        counted(errors, "error"),
        counted(warnings, "warning"),
        counted(notes, "note"),
    ];
    Output::new(args.json).all(&findings, Some(format!("{verdict}: {}", counts.join(", "))))?;
    Ok(errors == 0)
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn resync(args: cli::Resync, stop: &Stop) -> Result<()> {
    let (kind, job) = kind_and_job(&args.ends, stop)?;
    if kind != Kind::Postgres {
        return Err(Error::usage("resync is for PostgreSQL"));
    }
    let (from, to) = (&args.ends.source.from, &args.ends.target.to);
    watch::shown(&job, || {
        backends::postgres(&args.ends.mapping).resync(&job, from, to, &args.table)
    })
}

fn cutover(args: cli::Cutover, stop: &Stop) -> Result<()> {
    let from = &args.source.from;
    if Kind::of(Some(from), args.to.as_deref())? != Kind::Postgres {
        return Err(Error::usage("cutover is for PostgreSQL")
            .with_help("stop the writers, then run with --until-caught-up"));
    }
    let (postgres, job) = (
        backends::postgres(&args.mapping),
        job(&args.identity, from, stop)?,
    );
    let lines = match args.to.filter(|_| !args.undo) {
        None if postgres.undo_cutover(&job, from)? => vec![
            "the source takes writes again".to_owned(),
            "whatever was written to the target since the cutover is not on the source".to_owned(),
        ],
        None => vec![format!(
            "no cutover of the replication {} was blocking the source",
            job.name
        )],
        Some(to) => {
            confirm(
                args.yes,
                &format!("block all writes to {}", backends::describe(from)?),
                stop,
            )?;
            match watch::shown(&job, || postgres.cutover(&job, from, &to, args.timeout))? {
                None => {
                    vec!["this replication was cut over already; nothing was changed".to_owned()]
                }
                Some(report) => vec![
                    format!(
                        "writes were blocked for {:.3} s before the target was ready",
                        report.blocked.as_secs_f64()
                    ),
                    format!(
                        "brought across {}, {}, {} and {}",
                        counted(report.sequences, "sequence"),
                        counted(report.unlogged_tables, "unlogged table"),
                        counted(report.large_objects, "large object"),
                        counted(report.settings, "setting")
                    ),
                    format!(
                        "point the application at {}; the source goes on refusing writes",
                        backends::describe(&to)?
                    ),
                ],
            }
        }
    };
    Output::new(false).all(&lines, None)
}

fn remove(args: cli::Remove, stop: &Stop) -> Result<()> {
    let (from, to) = (args.from.as_deref(), args.to.as_deref());
    let backend = Kind::of(from, to)?.backend(&args.mapping)?;
    let job = job(&args.identity, from.or(to).unwrap_or_default(), stop)?;
    let ends: Vec<String> = from
        .into_iter()
        .chain(to)
        .map(backends::describe)
        .collect::<Result<_>>()?;
    confirm(
        args.yes,
        &format!(
            "remove the replication {} from {}",
            job.name,
            ends.join(" and ")
        ),
        stop,
    )?;
    backend.remove(&job, from, to)?;
    published::forget(&job.state);
    Ok(())
}

fn confirm(yes: bool, action: &str, stop: &Stop) -> Result<()> {
    if yes {
        return Ok(());
    }
    if !io::stdin().is_terminal() {
        return Err(Error::usage(format!("this would {action}"))
            .with_note("nothing was changed")
            .with_help("add --yes"));
    }
    write!(io::stderr(), "This will {action}. Go on? [y/N] ").map_err(output::write_error)?;
    // Reading cannot be interrupted, so Ctrl-C is awaited here and the answer on another thread.
    let answered = stop.child();
    let reader = std::thread::spawn({
        let answered = answered.clone();
        move || (io::stdin().lines().next(), answered.request()).0
    });
    while answered.sleep(std::time::Duration::from_secs(60)).is_ok() {}
    stop.check()?;
    match reader.join() {
        Ok(Some(Ok(answer))) if ["y", "yes"].contains(&answer.trim().to_lowercase().as_str()) => {
            Ok(())
        }
        _ => Err(Error::failed("not confirmed").with_note("nothing was changed")),
    }
}

fn completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "txferry", &mut script);
    io::stdout().write_all(&script).map_err(output::write_error)
}

fn man(folder: Option<&Path>) -> Result<()> {
    let written = match folder {
        Some(folder) => std::fs::create_dir_all(folder)
            .and_then(|()| clap_mangen::generate_to(Cli::command(), folder)),
        None => clap_mangen::Man::new(Cli::command()).render(&mut io::stdout()),
    };
    written.map_err(output::write_error)
}
