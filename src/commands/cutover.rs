//! `txferry cutover`, and its `--undo`.

use txferry_core::{Error, Result, Stop};
use txferry_job::Job;
use txferry_postgres::{CutoverTerms, Postgres, Undone};

use super::confirm::confirm;
use super::job::new_job;
use crate::backends::{self, Engine, describe};
use crate::cli::CutoverArgs;
use crate::output::{Form, Output, counted};
use crate::watch;

pub fn cutover(args: CutoverArgs, stop: &Stop) -> Result<()> {
    let from = &args.source.from;
    if Engine::of(Some(from), args.to.as_deref())? != Engine::Postgres {
        return Err(Error::usage("cutover is for PostgreSQL")
            .with_help("stop the writers, then run with --until-caught-up"));
    }
    let postgres = backends::postgres(&args.mapping);
    let job = new_job(&args.identity, from, stop)?;
    let lines = match &args.to {
        Some(to) if !args.undo => {
            if !args.yes {
                confirm(&format!("block all writes to {}", describe(from)?), stop)?;
            }
            let terms = CutoverTerms {
                timeout: args.timeout,
                allow_skipped: args.allow_skipped,
            };
            cut_over(&postgres, &job, from, to, terms)?
        }
        _ => undo(&postgres, &job, from, args.to.as_deref())?,
    };
    Output::new(Form::Text).all(&lines, None)
}

/// Cuts over, and returns the lines that say what was done.
fn cut_over(
    postgres: &Postgres,
    job: &Job,
    from: &str,
    to: &str,
    terms: CutoverTerms,
) -> Result<Vec<String>> {
    let Some(report) = watch::shown(job, || postgres.cutover(job, from, to, terms))? else {
        let line = "this replication was cut over already; nothing was changed";
        return Ok(vec![line.to_owned()]);
    };
    let blocked = report.blocked.as_secs_f64();
    let sequences = counted(report.sequences, "sequence");
    let tables = counted(report.unlogged_tables, "unlogged table");
    let large_objects = counted(report.large_objects, "large object");
    let settings = counted(report.settings, "setting");
    let target = describe(to)?;
    Ok(vec![
        format!("writes were blocked for {blocked:.3} s before the target was ready"),
        format!("brought across {sequences}, {tables}, {large_objects} and {settings}"),
        format!("point the application at {target}; the source goes on refusing writes"),
    ])
}

/// Lets the source take writes again, and returns the lines that say what was done.
fn undo(postgres: &Postgres, job: &Job, from: &str, to: Option<&str>) -> Result<Vec<String>> {
    const WAY_ON: &str = "nothing is written there; to give up what it holds, use `txferry run \
                          --reconcile --overwrite-target DATABASE`";
    let of_target = match postgres.undo_cutover(job, from, to)? {
        Undone::NothingWasBlocked => {
            let name = &job.name;
            let line = format!("no cutover of the replication {name} was blocking the source");
            return Ok(vec![line]);
        }
        Undone::Lifted => {
            "whatever was written to the target since the cutover is not on the source".to_owned()
        }
        Undone::TargetIsUnchanged => "the target is unchanged, so `txferry run` goes on".to_owned(),
        Undone::TargetIsNotCompared => {
            "`txferry run` goes on if it finds the target unchanged since the cutover".to_owned()
        }
        Undone::TargetHasChanged(change) => {
            format!("the target has changed since the cutover ({change}), so {WAY_ON}")
        }
        Undone::CannotCompare(reason) => {
            format!("the target could not be proved unchanged ({reason}), so {WAY_ON}")
        }
    };
    Ok(vec!["the source takes writes again".to_owned(), of_target])
}
