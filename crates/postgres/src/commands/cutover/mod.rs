//! `txferry cutover`: blocks writes on the source, and leaves the target exact and ready for the
//! application.
//!
//! Whatever can be done before writes are blocked is done then, so that the application waits as
//! little as possible. The write fence becomes permanent only when everything else has succeeded:
//! after a failure, a timeout or a crash, the source takes writes.
//!
//! This file has the order of the stages, which all databases of a server go through together.
//! [`steps`] has the work on one database, and [`ending`] what follows a success or a failure.

mod checks;
mod drain;
mod dry_run;
mod ending;
pub mod handover;
mod hooks;
mod large_objects;
mod sequences;
mod statistics;
mod steps;
mod undo;
mod unlogged;
pub mod way_back;

use std::time::{Duration, Instant};

use txferry_core::{Error, ErrorKind, Result, Stop};
use txferry_job::{Job, workers};
use txferry_pgwire::ConnInfo;

pub use self::dry_run::{Forecast, forecast};
use self::ending::Reopened;
use self::hooks::Hook;
pub use self::hooks::Hooks;
pub use self::large_objects::forget_large_objects;
use self::steps::Cutover;
pub use self::undo::{Undone, undo};
use crate::commands::run::Options;

/// What a cutover did, in all its databases.
#[derive(Clone, Debug, Default)]
pub struct Report {
    /// From when the source refused writes until the target was ready for them.
    pub blocked: Duration,
    pub databases: usize,
    pub sequences: usize,
    pub unlogged_tables: usize,
    pub large_objects: usize,
    pub settings: usize,
}

/// What the user has allowed a cutover, and asked of it.
#[derive(Clone, Debug, Default)]
pub struct Terms {
    pub timeout: Duration,
    /// It goes ahead although the target lacks what is skipped.
    pub allow_skipped: bool,
    /// It leaves a replication from the target to the source.
    pub reverse: bool,
    pub hooks: Hooks,
}

/// One database's replication.
pub struct Part {
    pub job: Job,
    pub from: ConnInfo,
    pub to: ConnInfo,
    pub options: Options,
    /// Its name, if a whole server is cut over.
    pub database: Option<String>,
}

impl Part {
    /// Runs `work` so that its log lines and its error name the database, if there are several.
    fn named<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some(name) = &self.database else {
            return work();
        };
        let outcome = tracing::error_span!("database", name).in_scope(work);
        outcome.map_err(|error| error.context(format!("database {name}")))
    }
}

/// Cuts over all of `parts` or none. Returns `None` if that was done already. Doing it again would
/// overwrite the application's work on the target.
///
/// `last_check` is called while writes are blocked, and can still call the cutover off.
pub fn cutover(
    stop: &Stop,
    parts: &[Part],
    terms: &Terms,
    last_check: &dyn Fn() -> Result<()>,
) -> Result<Option<Report>> {
    // This stop is requested by the user's, by a failure, and when the timeout has passed.
    let timed_stop = stop.child();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            if timed_stop.sleep(terms.timeout).is_ok() {
                timed_stop.request();
            }
        });
        let attempt = Attempt {
            stop,
            timed_stop: &timed_stop,
            terms,
            last_check,
        };
        let outcome = attempt.run(parts);
        // This ends the timer's thread.
        timed_stop.request();
        outcome
    })
}

struct Attempt<'a> {
    stop: &'a Stop,
    timed_stop: &'a Stop,
    terms: &'a Terms,
    last_check: &'a dyn Fn() -> Result<()>,
}

impl Attempt<'_> {
    fn run(&self, parts: &[Part]) -> Result<Option<Report>> {
        let mut all = Vec::new();
        for part in parts {
            let connected = part.named(|| Cutover::connect(part, self.timed_stop, self.terms));
            all.push(connected.map_err(|error| self.explain_timeout(error, "connecting"))?);
        }
        // No earlier cutover has a session left now, so what it has come to is settled.
        self.together(&mut all, Cutover::read_marks)?;
        let owes_hook = all.iter().any(|cutover| cutover.owes_hook);
        // Those that are still to be cut over come first.
        all.sort_by_key(|cutover| cutover.was_done);
        let due = all.partition_point(|cutover| !cutover.was_done);
        if due == 0 {
            // The earlier cutover may have ended before these last steps.
            self.finish(&mut all, owes_hook)?;
            return Ok(None);
        }
        if owes_hook {
            tracing::info!("an earlier cutover was cut short, and the source takes writes");
            self.terms.run_hook_after_failure();
            self.together(&mut all, Cutover::note_hook_run)?;
        }
        self.together(&mut all[..due], Cutover::expect_ready)
            .map_err(|error| self.explain_timeout(error, "checking"))?;
        match self.perform(&mut all[..due]) {
            Ok(report) => {
                self.finish(&mut all, true)?;
                Ok(Some(report))
            }
            Err(error) => {
                all.truncate(due);
                Err(self.call_off(all, error))
            }
        }
    }

    /// Takes the replications from following their sources to permanent fences and ready targets.
    fn perform(&self, due: &mut [Cutover]) -> Result<Report> {
        self.together(due, Cutover::prepare)?;
        // A way back's slot waits for every open transaction of its server, and these open some.
        self.together(due, Cutover::copy_ahead)?;
        self.together(due, Cutover::catch_up)?;
        if self.terms.hooks.any() {
            due[0].before_hook()?;
            self.terms.run_hook(Hook::BeforeBlock, self.timed_stop)?;
        }
        let blocked_at = Instant::now();
        self.together(due, Cutover::block)?;
        (self.last_check)()?;
        if let Some((first, others)) = due.split_first_mut() {
            first.seal(|deciding| self.together(others, |other| other.pledge(deciding)))?;
        }
        let sum = |count: fn(&Report) -> usize| due.iter().map(|one| count(&one.report)).sum();
        Ok(Report {
            blocked: blocked_at.elapsed(),
            databases: due.len(),
            sequences: sum(|report| report.sequences),
            unlogged_tables: sum(|report| report.unlogged_tables),
            large_objects: sum(|report| report.large_objects),
            settings: sum(|report| report.settings),
        })
    }

    /// Does what is left once the cutover is decided. The timeout no longer counts.
    fn finish(&self, all: &mut [Cutover], runs_hook: bool) -> Result<()> {
        let again = |what: &'static str| {
            move |error: Error| {
                error
                    .context(format!("the cutover is done, but {what}"))
                    .with_help("run the same `txferry cutover` again")
            }
        };
        // The application is waiting, so not even the user's stop cuts this short.
        all.iter_mut()
            .for_each(|one| one.set_stop(&Stop::default()));
        self.together(all, Cutover::hand_over)
            .map_err(again("the target is not ready yet"))?;
        if runs_hook {
            self.terms
                .run_hook(Hook::OnSuccess, &Stop::default())
                .map_err(again("the application may not have been moved"))?;
        }
        all.iter_mut().for_each(|one| one.set_stop(self.stop));
        self.together(all, Cutover::tidy)
            .map_err(again("it has not tidied up"))
    }

    /// Lets every source take writes, even if the user has asked to stop. Returns the error to show.
    fn call_off(&self, due: Vec<Cutover>, error: Error) -> Error {
        let activity = due.iter().find_map(Cutover::activity).unwrap_or_default();
        let error = self.explain_timeout(error, &activity);
        // Closing the connections is what opens the fences.
        let left = Vec::from_iter(due.into_iter().map(|one| (one.part, one.was_blocked)));
        let mut state = "the source takes writes; the application must stay there".to_owned();
        if left.iter().any(|(_, was_blocked)| *was_blocked) {
            state = "the source blocks writes, as it did before".to_owned();
        }
        let mut reopened = Vec::new();
        for (part, was_blocked) in left {
            match part.named(|| Reopened::open(part, was_blocked)) {
                Ok(source) => reopened.push((part, source)),
                Err(error) => {
                    state = format!(
                        "run `txferry cutover --undo` to be sure that the source takes writes ({error})"
                    );
                }
            }
        }
        self.terms.run_hook_after_failure();
        for (part, source) in reopened {
            if let Err(error) = part.named(|| source.tidy(part)) {
                tracing::warn!(
                    "the next cutover, or `txferry drop`, removes what is left: {error}"
                );
            }
        }
        add_to_note(error, &state)
    }

    /// Takes every database through a step at the same time. One failure stops the others.
    fn together<'a>(
        &self,
        cutovers: &mut [Cutover<'a>],
        step: impl Fn(&mut Cutover<'a>) -> Result<()> + Sync,
    ) -> Result<()> {
        let timed_stop = self.timed_stop;
        let take = |cutover: &mut Cutover<'a>| {
            let part = cutover.part;
            workers::stop_on_error(timed_stop, part.named(|| step(cutover)))
        };
        std::thread::scope(|scope| {
            let threads = cutovers.iter_mut().map(|one| scope.spawn(|| take(one)));
            let threads = Vec::from_iter(threads);
            let outcomes = threads.into_iter().map(|one| workers::joined(one.join()));
            workers::first_cause(Vec::from_iter(outcomes))
        })
    }

    /// Turns a stop that the user has not asked for into the error for a timeout.
    fn explain_timeout(&self, error: Error, activity: &str) -> Error {
        if error.kind() != ErrorKind::Stopped || self.stop.is_requested() {
            return error;
        }
        Error::failed(format!("the cutover passed its timeout while {activity}")).with_help(
            "clear what is in the way, let `txferry run` catch up first, or raise --timeout",
        )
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
