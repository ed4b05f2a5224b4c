//! `txferry cutover`, with its `--dry-run` and its `--undo`.

use std::time::Duration;

use txferry_core::{Error, Result, Stop};
use txferry_job::Job;
use txferry_postgres::{
    CutoverReport, CutoverTerms, Database, Forecast, Hooks, Undone, WholeServer,
};

use super::confirm::confirm;
use super::job::new_job;
use super::server;
use crate::backends::{self, Engine, describe};
use crate::cli::CutoverArgs;
use crate::output::{Form, Output, bytes, counted, seconds};
use crate::watch;

const DONE_ALREADY: &str = "this replication was cut over already";

pub fn cutover(args: CutoverArgs, stop: &Stop) -> Result<()> {
    let (from, to) = (args.source.from.as_str(), args.to.as_deref());
    if Engine::of(Some(from), to)? != Engine::Postgres {
        return Err(Error::usage("cutover is for PostgreSQL")
            .with_help("stop the writers, then run with --until-caught-up"));
    }
    let postgres = backends::postgres(&args.mapping);
    let job = new_job(&args.identity, from, stop)?;
    let whole = server::open(&args.server, &job, (Some(from), to), &postgres.options)?;
    let terms = CutoverTerms {
        timeout: args.timeout,
        allow_skipped: args.allow_skipped,
        reverse: args.reverse,
        hooks: Hooks {
            before_block: args.before_block,
            on_success: args.on_success,
            on_failure: args.on_failure,
        },
    };
    let place = |url| match whole {
        Some(_) => describe(url).map(|url| format!("the server of {url}")),
        None => describe(url),
    };
    let lines = match (to.filter(|_| !args.undo), &whole) {
        (None, Some(whole)) => return undo_each(whole, &job),
        (None, None) => undone_lines(&postgres.undo_cutover(&job, from, to)?, &job.name),
        (Some(_), Some(whole)) if args.dry_run => plan_lines(&whole.forecast(&terms)?, &terms),
        (Some(to), None) if args.dry_run => {
            plan_lines(&[postgres.forecast(&job, from, to, &terms)?], &terms)
        }
        (Some(to), whole) => {
            if !args.yes {
                confirm(&format!("block all writes to {}", place(from)?), stop)?;
            }
            let report = match whole {
                Some(whole) => whole.cutover(&terms)?,
                None => watch::shown(&job, || postgres.cutover(&job, from, to, &terms))?,
            };
            match report {
                Some(report) => report_lines(&report, &terms, &place(to)?),
                None => vec![format!("{DONE_ALREADY}; no data was changed")],
            }
        }
    };
    Output::new(Form::Text).all(&lines, None)
}

fn report_lines(report: &CutoverReport, terms: &CutoverTerms, target: &str) -> Vec<String> {
    let blocked = report.blocked.as_secs_f64();
    let sequences = counted(report.sequences, "sequence");
    let tables = counted(report.unlogged_tables, "unlogged table");
    let large_objects = counted(report.large_objects, "large object");
    let mut settings = counted(report.settings, "setting");
    if report.databases > 1 {
        settings += &format!(", in {} databases", report.databases);
    }
    let mut lines = vec![
        format!("writes were blocked for {blocked:.3} s before the target was ready"),
        format!("brought across {sequences}, {tables}, {large_objects} and {settings}"),
        format!("point the application at {target}; the source goes on refusing writes"),
    ];
    if terms.reverse {
        lines.push(
            "start `txferry run` with --from and --to swapped: until it runs, the way back keeps \
             WAL on the new server"
                .to_owned(),
        );
    }
    lines
}

/// What `--dry-run` prints.
fn plan_lines(forecasts: &[Forecast], terms: &CutoverTerms) -> Vec<String> {
    let due = || forecasts.iter().filter(|forecast| !forecast.is_done);
    // The databases are blocked together, and share the servers' processors.
    let longest = due().map(|forecast| forecast.block).max();
    let Some(longest) = longest else {
        return vec![format!("{DONE_ALREADY}; nothing was changed")];
    };
    let block = (longest + due().map(|forecast| forecast.block).sum::<Duration>()) / 2;
    let sum = |count: fn(&Forecast) -> usize, noun| counted(due().map(count).sum(), noun);
    let lag = bytes(due().map(|forecast| forecast.lag_bytes).max().unwrap_or(0));
    let unlogged = bytes(due().map(|forecast| forecast.unlogged_bytes).sum());
    let Hooks {
        before_block,
        on_success,
        on_failure,
    } = &terms.hooks;
    let databases = Vec::from_iter(due().filter_map(|forecast| forecast.database.clone()));
    let oldest_writer = due()
        .map(|forecast| forecast.oldest_writer)
        .max()
        .unwrap_or_default();

    let mut lines = Vec::new();
    let mut add = |is_due: bool, line: &str| lines.extend(is_due.then(|| line.to_owned()));
    add(
        !databases.is_empty(),
        &format!("in the databases {}:", databases.join(", ")),
    );
    add(true, "before the block, the cutover would");
    add(
        true,
        &format!("  catch up with {lag} of WAL, check the schema, and analyze the target"),
    );
    add(
        due().any(|forecast| forecast.carries_roles),
        "  carry the roles",
    );
    add(
        terms.reverse,
        "  make a publication and a slot on the target, for the way back",
    );
    add(
        true,
        &format!(
            "  copy the settings and {}",
            sum(|one| one.large_objects, "large object")
        ),
    );
    add(
        true,
        &format!("  put a trigger on {}", sum(|one| one.tables, "table")),
    );
    add(
        before_block.is_some(),
        "  run the command of --before-block",
    );
    add(true, "with writes blocked, it would");
    add(
        true,
        "  wait for the transactions that are writing, and apply their changes",
    );
    let tables = sum(|one| one.unlogged_tables, "unlogged table");
    add(
        true,
        &format!(
            "  copy {} and {tables} ({unlogged})",
            sum(|one| one.sequences, "sequence")
        ),
    );
    add(terms.reverse, "  store the way back on the source");
    add(true, "after that the source would go on refusing writes");
    add(
        on_success.is_some(),
        "  and the command of --on-success would run",
    );
    add(
        on_failure.is_some(),
        "after a failure the command of --on-failure would run",
    );
    let age = seconds(oldest_writer.as_secs_f64());
    add(
        oldest_writer.as_secs() > 0,
        &format!("a transaction that has written has been open for {age}"),
    );
    add(
        !due().all(|one| one.is_followed),
        "no `txferry run` is going; with one, the block is shorter",
    );
    add(
        true,
        &format!(
            "estimate: writes would be blocked for about {:.2} s",
            block.as_secs_f64()
        ),
    );
    add(true, "nothing was changed");
    lines
}

/// Each undo compares its target after it has lifted its block, so none may wait for another.
fn undo_each(whole: &WholeServer, job: &Job) -> Result<()> {
    let databases = whole.databases()?;
    let outcomes = server::each(job, &databases, databases.len(), Database::undo_cutover)?;
    let (undone, failures) = server::split(&databases, outcomes);
    let mut lines = Vec::new();
    for one in undone {
        lines.extend(
            undone_lines(&one.item, &job.name)
                .iter()
                .map(|line| one.prefixed(line)),
        );
    }
    Output::new(Form::Text).all(&lines, None)?;
    server::expect_no_failure(failures)
}

fn undone_lines(undone: &Undone, name: &str) -> Vec<String> {
    const WAY_ON: &str = "nothing is written there; to give up what it holds, use `txferry run \
                          --reconcile --overwrite-target DATABASE`";
    let of_target = match undone {
        Undone::NothingWasBlocked => {
            let line = format!("no cutover of the replication {name} was blocking the source");
            return vec![line];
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
    vec!["the source takes writes again".to_owned(), of_target]
}
