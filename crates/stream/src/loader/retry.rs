//! How a batch that has failed is tried again.
//!
//! Net changes can collide on a unique index although no statement on the source did, and a CHECK
//! can fail on the target although it held on the source. So each attempt gives up one more
//! shortcut, down to each event by itself in the source's order. What fails even then is the
//! target's fault, and stops the load.

use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use txferry_core::{Error, ObjectId};
use txferry_job::as_argument;
use txferry_pgwire::sqlstate::{
    CHARACTER_NOT_IN_REPERTOIRE, CLASS_DATA_EXCEPTION, CLASS_INTEGRITY_VIOLATION,
    FEATURE_NOT_SUPPORTED, OUT_OF_MEMORY, UNIQUE_VIOLATION, UNTRANSLATABLE_CHARACTER,
};

use crate::lanes::LaneEnd;
use crate::model::Model;
use crate::target::{Emptying, ROW_MISSING};

/// Past this many tables in the source's order, the whole batch goes so.
const MAX_TABLES_IN_ORDER: usize = 8;
/// For how many more batches a table whose net changes have collided goes in the source's order.
const BATCHES_IN_ORDER: u32 = 4;
/// For how long after a check has failed its table is loaded without it, rather than trying it
/// again in each batch.
const UNCHECKED_FOR: Duration = Duration::from_secs(10);

/// How one attempt goes about a batch.
#[derive(Clone, Default)]
pub(super) struct RetryMode {
    pub nullify: bool,
    /// The tables whose changes are not netted.
    pub in_order: HashSet<ObjectId>,
    /// The tables whose CHECK constraints are lifted while their rows are written.
    pub unchecked: HashSet<ObjectId>,
    pub emptying: Emptying,
    /// A table that needs a sync is emptied before DDL that its rows might not fit.
    pub deletes_misfits: bool,
    /// Set if the batch is spread over so many lanes.
    pub lanes: Option<u16>,
    /// Whether lanes may share a table that has more than one unique index.
    pub shares_guarded: bool,
    /// What the lanes of an earlier loader have committed of this batch.
    pub loaded: Vec<LaneEnd>,
}

/// What earlier batches have shown of the tables.
#[derive(Default)]
pub(super) struct RetryHistory {
    /// Tables whose net changes have collided, and for how many more batches they go in order.
    colliding: HashMap<ObjectId, u32>,
    /// Tables whose rows have broken a CHECK on the target, and when one last did.
    unchecked: HashMap<ObjectId, Instant>,
}

/// The attempts at one batch.
pub(super) struct Attempts {
    pub mode: RetryMode,
    /// Whether the job nullifies.
    nullify: bool,
    /// The tables whose checks these attempts have lifted, each with the error that led to it.
    broken_checks: Vec<(ObjectId, Error)>,
}

/// A failed attempt.
pub(super) struct Failure<'a> {
    pub error: Error,
    /// The table whose rows caused it.
    pub table: Option<ObjectId>,
    /// The model as far as the attempt came.
    pub model: &'a Model,
}

impl RetryHistory {
    pub fn start_batch(&mut self, nullify: bool, now: Instant) -> Attempts {
        self.colliding.retain(|_, batches| *batches > 0);
        for batches in self.colliding.values_mut() {
            *batches -= 1;
        }
        let mut mode = RetryMode {
            nullify,
            in_order: self.colliding.keys().copied().collect(),
            ..RetryMode::default()
        };
        for (table, since) in &self.unchecked {
            if now.saturating_duration_since(*since) < UNCHECKED_FOR {
                mode.unchecked.insert(*table);
            }
        }
        Attempts {
            mode,
            nullify,
            broken_checks: Vec::new(),
        }
    }

    /// The mode of a first attempt, unless some table has given trouble of late.
    pub fn plain_mode(&self, nullify: bool, now: Instant) -> Option<RetryMode> {
        let is_recent = |since: &Instant| now.saturating_duration_since(*since) < UNCHECKED_FOR;
        let is_plain = self.colliding.is_empty() && !self.unchecked.values().any(is_recent);
        is_plain.then(|| RetryMode {
            nullify,
            ..RetryMode::default()
        })
    }

    /// Chooses the mode of the next attempt. If nothing is left to try, it returns the error for
    /// the user.
    pub fn retry(&mut self, attempts: &mut Attempts, failure: Failure) -> Result<(), Error> {
        let suspect = failure.table.filter(|table| {
            !is_drift(&failure.error)
                && !attempts.mode.unchecked.contains(table)
                && failure.model.schema.lift_checks(*table).is_some()
        });
        // A check may only need its table's rows in the source's order, so lifting it is the last
        // resort. Once one check has had to be lifted, the next is lifted at once.
        let lifts_at_once = suspect.is_some() && !attempts.mode.unchecked.is_empty();
        if !lifts_at_once && self.give_up_a_shortcut(&mut attempts.mode, &failure) {
            tracing::debug!("loading a batch again, with more care: {}", failure.error);
            return Ok(());
        }
        let Some(table) = suspect else {
            return Err(explain(failure));
        };
        attempts.mode.unchecked.insert(table);
        attempts.mode.nullify = attempts.nullify;
        attempts.broken_checks.push((table, failure.error));
        Ok(())
    }

    /// Returns whether there was one left to give up.
    fn give_up_a_shortcut(&mut self, mode: &mut RetryMode, failure: &Failure) -> bool {
        if let Some(table) = failure.table
            && mode.nullify
            && !mode.in_order.contains(&table)
            && mode.in_order.len() < MAX_TABLES_IN_ORDER
        {
            self.colliding.insert(table, BATCHES_IN_ORDER);
            mode.in_order.insert(table);
        } else if failure.error.code() == Some(FEATURE_NOT_SUPPORTED)
            && mode.emptying == Emptying::Truncate
        {
            mode.emptying = Emptying::Delete;
        } else if failure.table.is_none()
            && !mode.deletes_misfits
            && is_about_rows(&failure.error)
            && failure.model.first_needing_sync().is_some()
        {
            mode.deletes_misfits = true;
        } else if mode.nullify {
            mode.nullify = false;
        } else {
            return false;
        }
        true
    }

    /// Remembers the checks that a batch had to lift, and warns once of each table.
    pub fn finish_batch(&mut self, attempts: Attempts, model: &Model, now: Instant) {
        for (table, error) in attempts.broken_checks {
            let is_first = self.unchecked.insert(table, now).is_none();
            if is_first {
                let table = model.name(table);
                tracing::warn!(
                    "a CHECK of {table} does not hold on the target ({error}), so its rows are \
                     loaded unchecked"
                );
            }
        }
    }
}

/// Whether the target lacks a row that the source had, or has one that it had not.
fn is_drift(error: &Error) -> bool {
    matches!(error.code(), Some(ROW_MISSING | UNIQUE_VIOLATION))
}

/// The server has one code for a full table of locks and for a lack of memory.
pub(super) fn is_out_of_room(error: &Error) -> bool {
    error.code() == Some(OUT_OF_MEMORY)
}

/// Whether a value has not fitted its type or a constraint.
pub fn is_about_rows(error: &Error) -> bool {
    let code = error.code().unwrap_or_default();
    code.starts_with(CLASS_INTEGRITY_VIOLATION) || code.starts_with(CLASS_DATA_EXCEPTION)
}

/// Adds `skip` to the ways out of an error that is about one object.
pub fn offer_skip(error: Error, object: &str) -> Error {
    let skip = format!("`txferry skip {}`", as_argument(object));
    let help = match error.help() {
        Some(help) => format!("{help}; or go on without it: {skip}"),
        None => format!("remove the cause and run again, or go on without it: {skip}"),
    };
    error.with_help(help).about(object)
}

fn explain(
    Failure {
        error,
        table,
        model,
    }: Failure,
) -> Error {
    if is_out_of_room(&error) {
        return error.with_help(
            "one transaction of the source's takes more than the target has room for: raise \
             max_locks_per_transaction there, or free memory, and run again",
        );
    }
    let Some(table) = table else { return error };
    let table = model.name(table);
    let what = if is_drift(&error) {
        format!("{table} has drifted on the target")
    } else {
        format!("cannot load {table}")
    };
    let resync = format!("`txferry resync {}`", as_argument(&table));
    let help = match encoding_help(&error) {
        Some(help) => help.to_owned(),
        None if is_drift(&error) => format!(
            "put the target right and run again, or make the table equal again with {resync}; \
             `txferry verify` lists what differs"
        ),
        None if model.setup.rows_only => format!(
            "give the target a table of that name which can hold the source's columns, and run \
             again; if the source no longer has the row, {resync} gets past it"
        ),
        None => format!(
            "remove the cause that the server names, such as a setting that one of the table's \
             functions needs, and run again; if the table was changed or dropped on the target, or \
             the source no longer has the row, {resync} gets past it"
        ),
    };
    offer_skip(error.context(what).with_help(help), &table)
}

/// The way out of text that the target's encoding cannot hold, if that is what the error is about.
pub fn encoding_help(error: &Error) -> Option<&'static str> {
    const HELP: &str = "the target's encoding cannot hold this text: create the target with the \
        source's encoding, or correct the text on the source and copy again";
    matches!(
        error.code(),
        Some(CHARACTER_NOT_IN_REPERTOIRE | UNTRANSLATABLE_CHARACTER)
    )
    .then_some(HELP)
}
