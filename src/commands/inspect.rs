//! The commands that only look: `events`, `status`, `verify` and `doctor`.

use std::time::Duration;

use txferry_core::{Error, EventId, Result, Stop};
use txferry_job::{Activity, EventQuery, Severity, State, Status};

use super::Verdict;
use super::job::{engine_and_job, new_job};
use super::server;
use crate::backends::{self, Engine};
use crate::cli::{DoctorArgs, EventsArgs, InspectArgs, Mapping, StatusArgs};
use crate::output::{Form, InDatabase, Output, counted, seconds};
use crate::{published, watch};

pub fn events(args: EventsArgs, stop: &Stop) -> Result<()> {
    let (engine, place) = events_source(args.from, args.place)?;
    let backend = engine.backend(&Mapping::default())?;
    let query = EventQuery {
        after: EventId(args.after),
        max: args.max,
        scope: args.scope.for_engine(engine)?,
        nullify: args.nullify || args.explain,
        stop: stop.clone(),
    };
    let mut output = Output::new(Form::from_json_flag(args.json));
    backend.events(&place, &query, &mut |line| {
        stop.check()?;
        if line.event.rule.is_none() || args.explain {
            output.item(&line)?;
        }
        Ok(())
    })?;
    output.finish()
}

/// Where to read events: the metastore of `--from`, or else the dump of `--in`.
fn events_source(from: Option<String>, dump: Option<String>) -> Result<(Engine, String)> {
    let Some(from) = from else {
        let dump = dump.ok_or_else(|| Error::usage("give --in"))?;
        return Ok((Engine::of_dump(&dump)?, dump));
    };
    match Engine::of(Some(&from), None)? {
        Engine::Hive => Ok((Engine::Hive, from)),
        Engine::Postgres => Err(Error::usage("events --from reads only a Hive metastore")
            .with_help("for PostgreSQL, run txferry dump and then txferry events --in PLACE")),
    }
}

pub fn status(args: StatusArgs, stop: &Stop) -> Result<Verdict> {
    let (from, to) = (args.from.as_deref(), &args.target.to);
    let engine = Engine::of(from, Some(to))?;
    let job = new_job(&args.identity, from.unwrap_or(to), stop)?;
    let output = Output::new(Form::from_json_flag(args.json));
    let options = backends::postgres(&args.mapping).options;
    if let Some(whole) = server::open(&args.server, &job, (from, Some(to)), &options)? {
        let status = server::status(&whole, &job)?;
        output.all(std::slice::from_ref(&status), None)?;
        return Ok(judge_lag(&status.total, args.max_lag));
    }
    let from_servers = match from {
        Some(from) => engine.backend(&args.mapping)?.status(&job, from, to),
        None => {
            let word = "status without --from";
            engine
                .expect_hive(word)
                .map_err(|error| error.with_help("give --from"))?;
            backends::hive(&args.mapping, &())?.status_of_target(&job, to)
        }
    };
    let process = published::read(&job.state);
    let mut status = match from_servers {
        Ok(status) => status,
        Err(error) => return Err(mention_process(error, process)),
    };
    if let Some(process) = process {
        published::merge(&mut status, process);
    }
    output.all(std::slice::from_ref(&status), None)?;
    Ok(judge_lag(&status, args.max_lag))
}

fn judge_lag(status: &Status, max_lag: Option<Duration>) -> Verdict {
    let Some(complaint) = max_lag.and_then(|max_lag| lag_complaint(status, max_lag)) else {
        return Verdict::Passed;
    };
    tracing::error!("{complaint}");
    Verdict::Failed
}

/// When the servers cannot be asked, says at least what `run` last said of itself.
fn mention_process(error: Error, process: Option<Activity>) -> Error {
    match process {
        Some(process) if error.note().is_none() => {
            let reason = match process.last_error {
                Some(last_error) => format!("; its last error: {last_error}"),
                None => String::new(),
            };
            error.with_note(format!("txferry run is {}{reason}", process.state))
        }
        _ => error,
    }
}

/// Why the replication does not meet `--max-lag`, if it does not.
fn lag_complaint(status: &Status, max_lag: Duration) -> Option<String> {
    if matches!(status.state, State::Blocked | State::Copying) {
        return Some(format!("the replication is {}", status.state));
    }
    if let Some(reason) = &status.unfit {
        return Some(reason.clone());
    }
    if status.lag_seconds <= max_lag.as_secs_f64() {
        return None;
    }
    let lag = seconds(status.lag_seconds);
    Some(format!(
        "the target is {lag} behind, which is more than --max-lag"
    ))
}

pub fn verify(args: InspectArgs, stop: &Stop) -> Result<Verdict> {
    let (engine, mut job) = engine_and_job(&args.ends, stop)?;
    job.scope = args.scope.for_engine(engine)?;
    let backend = engine.backend(&args.ends.mapping)?;
    let (from, to) = args.ends.urls();
    let options = backends::postgres(&args.ends.mapping).options;
    let differences = match server::of_ends(&args.ends, &job, &options)? {
        Some(whole) => server::verify(&whole)?,
        None => {
            let differences = watch::shown(&job, || backend.verify(&job, from, to))?;
            differences.into_iter().map(InDatabase::anywhere).collect()
        }
    };
    let output = Output::new(Form::from_json_flag(args.json));
    if differences.is_empty() {
        output.all(&differences, Some("the target equals the source"))?;
        return Ok(Verdict::Passed);
    }
    let count = counted(differences.len(), "difference");
    let closing = format!("the target differs from the source: {count}");
    output.all(&differences, Some(&closing))?;
    Ok(Verdict::Failed)
}

pub fn doctor(args: DoctorArgs, stop: &Stop) -> Result<Verdict> {
    let DoctorArgs {
        inspect: args,
        reverse,
    } = args;
    let (engine, mut job) = engine_and_job(&args.ends, stop)?;
    job.scope = args.scope.for_engine(engine)?;
    let (from, to) = args.ends.urls();
    let backend = engine.backend(&args.ends.mapping)?;
    let postgres = backends::postgres(&args.ends.mapping);
    let anywhere = |findings: Vec<_>| findings.into_iter().map(InDatabase::anywhere).collect();
    let mut findings = match server::of_ends(&args.ends, &job, &postgres.options)? {
        Some(whole) => server::doctor(&whole, reverse)?,
        None if reverse => {
            engine.expect_postgres("--reverse")?;
            anywhere(postgres.examine(&job, from, to, reverse)?)
        }
        None => anywhere(backend.doctor(&job, from, to)?),
    };
    findings.sort_by_key(|finding| finding.item.severity);
    let count = |severity| {
        findings
            .iter()
            .filter(|finding| finding.item.severity == severity)
            .count()
    };
    let verdict = match count(Severity::Error) {
        0 => Verdict::Passed,
        _ => Verdict::Failed,
    };
    let readiness = match verdict {
        Verdict::Passed => "ready to replicate",
        Verdict::Failed => "not ready to replicate",
    };
    let errors = counted(count(Severity::Error), "error");
    let warnings = counted(count(Severity::Warning), "warning");
    let notes = counted(count(Severity::Note), "note");
    let closing = format!("{readiness}: {errors}, {warnings}, {notes}");
    Output::new(Form::from_json_flag(args.json)).all(&findings, Some(&closing))?;
    Ok(verdict)
}
