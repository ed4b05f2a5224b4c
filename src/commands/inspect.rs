//! The commands that only look: `events`, `status`, `verify` and `doctor`.

use std::time::Duration;

use txferry_core::{Error, EventId, Result, Stop};
use txferry_job::{Activity, EventQuery, Severity, State, Status};

use super::Verdict;
use super::job::{engine_and_job, new_job};
use crate::backends::{self, Engine};
use crate::cli::{EventsArgs, InspectArgs, Mapping, StatusArgs};
use crate::output::{Form, Output, counted, seconds};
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
    let output = Output::new(Form::from_json_flag(args.json));
    output.all(std::slice::from_ref(&status), None)?;
    if let Some(max_lag) = args.max_lag
        && let Some(complaint) = lag_complaint(&status, max_lag)
    {
        tracing::error!("{complaint}");
        return Ok(Verdict::Failed);
    }
    Ok(Verdict::Passed)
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
    let differences = watch::shown(&job, || backend.verify(&job, from, to))?;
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

pub fn doctor(args: InspectArgs, stop: &Stop) -> Result<Verdict> {
    let (engine, mut job) = engine_and_job(&args.ends, stop)?;
    job.scope = args.scope.for_engine(engine)?;
    let (from, to) = args.ends.urls();
    let mut findings = engine.backend(&args.ends.mapping)?.doctor(&job, from, to)?;
    findings.sort_by_key(|finding| finding.severity);
    let count = |severity| {
        findings
            .iter()
            .filter(|finding| finding.severity == severity)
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
