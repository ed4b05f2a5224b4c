//! `txferry cutover`: blocks writes on the source, and leaves the target exact and ready for the
//! application.
//!
//! Whatever can be done before writes are blocked is done then, so that the application waits as
//! little as possible. The write fence becomes permanent only when everything else has succeeded:
//! after a failure, a timeout or a crash, the source takes writes.
//!
//! This file has the timeout and what follows a success or a failure. [`steps`] has the work.

mod drain;
pub mod handover;
mod large_objects;
mod sequences;
mod settings;
mod statistics;
mod steps;
mod undo;
mod unlogged;

use std::time::Duration;

use txferry_core::{Error, ErrorKind, Result, Stop};
use txferry_job::Job;
use txferry_pgschema::Roles;
use txferry_pgwire::ConnInfo;

pub use self::large_objects::forget_large_objects;
use self::steps::Cutover;
pub use self::undo::{Undone, undo};
use crate::server::session;
use crate::state::fence::WriteFence;

/// What a cutover did.
#[derive(Clone, Debug, Default)]
pub struct Report {
    /// From when the source refused writes until the target was ready for them.
    pub blocked: Duration,
    pub sequences: usize,
    pub unlogged_tables: usize,
    pub large_objects: usize,
    pub settings: usize,
}

/// What the user has allowed a cutover.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub timeout: Duration,
    /// It goes ahead although the target lacks what is skipped.
    pub allow_skipped: bool,
}

/// Returns `None` if the replication was cut over already. Doing it again would overwrite the
/// application's work on the target.
pub fn cutover(
    job: &Job,
    from: &ConnInfo,
    to: &ConnInfo,
    roles: &Roles,
    terms: Terms,
) -> Result<Option<Report>> {
    // This stop is requested by the user's, and also when the timeout has passed.
    let timed_stop = job.stop.child();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            if timed_stop.sleep(terms.timeout).is_ok() {
                timed_stop.request();
            }
        });
        let outcome = attempt(job, &timed_stop, from, to, roles, terms);
        // This ends the timer's thread.
        timed_stop.request();
        outcome
    })
}

fn attempt(
    job: &Job,
    timed_stop: &Stop,
    from: &ConnInfo,
    to: &ConnInfo,
    roles: &Roles,
    terms: Terms,
) -> Result<Option<Report>> {
    let timed_job = Job {
        stop: timed_stop.clone(),
        until_caught_up: true,
        ..job.clone()
    };
    let mut cutover = Cutover::connect(timed_job, from, to, roles)
        .map_err(|error| explain_timeout(error, job, "connecting"))?;
    if cutover.is_done()? {
        // The earlier cutover may have ended before these last steps.
        cutover.mark_target_late()?;
        cutover.resume_scheduled_jobs()?;
        return Ok(None);
    }
    cutover.expect_fit()?;
    let was_blocked = cutover.fence_is_permanent()?;
    match cutover.perform(terms) {
        Ok(report) => {
            finish(&mut cutover, job)?;
            Ok(Some(report))
        }
        Err(error) => {
            let error = explain_timeout(error, job, &cutover.activity());
            // Closing the connections is what opens the fence.
            drop(cutover);
            let source_state = if was_blocked {
                "the source blocks writes, as it did before".to_owned()
            } else {
                lift_after_failure(job, from)
            };
            Err(add_to_note(error, &source_state))
        }
    }
}

/// Does what is left once the application may use the target. The timeout no longer counts.
fn finish(cutover: &mut Cutover, job: &Job) -> Result<()> {
    cutover.set_stop(&job.stop);
    handover::Contents::forget(job);
    cutover.mark_target().map_err(|error| {
        error
            .context("the cutover is done, but the target does not say so yet")
            .with_help("run `txferry cutover` again")
    })?;
    let has_resumed = cutover.resume_scheduled_jobs().map_err(|error| {
        error
            .context("the cutover is done, but pg_cron's jobs are still inactive on the target")
            .with_help("run `txferry cutover` again")
    })?;
    // That has changed the target's schema, which an undo compares with the mark.
    if has_resumed {
        cutover.mark_target()?;
    }
    if let Err(error) = cutover.analyze_target() {
        tracing::warn!("the last changes were not analyzed: {error}; run ANALYZE on the target");
    }
    Ok(())
}

/// Turns a stop that the user has not asked for into the error for a timeout.
fn explain_timeout(error: Error, job: &Job, activity: &str) -> Error {
    if error.kind() != ErrorKind::Stopped || job.stop.is_requested() {
        return error;
    }
    Error::failed(format!("the cutover passed its timeout while {activity}"))
        .with_help("clear what is in the way, let `txferry run` catch up first, or raise --timeout")
}

/// Removes the fence, even if the user has asked to stop. Returns a sentence on the source's state.
fn lift_after_failure(job: &Job, from: &ConnInfo) -> String {
    let stop = Stop::default();
    let fence = WriteFence::of(&job.name);
    let lifted = session::source(from, &stop).and_then(|mut conn| {
        fence.claim(&mut conn, &stop)?;
        fence.lift(&mut conn)
    });
    match lifted {
        Ok(_) => "the source takes writes; the application must stay there".to_owned(),
        Err(error) => format!(
            "run `txferry cutover --undo` to be sure that the source takes writes ({error})"
        ),
    }
}

/// Adds a line to an error's note. A note which says that nothing was changed is replaced instead,
/// since that is true of the step that failed and not of the whole cutover.
fn add_to_note(error: Error, line: &str) -> Error {
    let note = match error.note() {
        Some(note) if !note.starts_with("nothing was changed") => format!("{note}\n{line}"),
        _ => line.to_owned(),
    };
    error.with_note(note)
}
