//! What any command does about a cutover with `--reverse` that was cut short, or has succeeded.
//!
//! The cutover is decided by the commit that makes the old server's fence permanent. Before that,
//! what there is of the way back is **abandoned**. After it, the replication that was cut over is
//! **retired**: it loses its slot, so that what the way back writes is never read again.

use std::time::Duration;

use txferry_core::{Error, Result};
use txferry_job::{Finding, Job, Severity};
use txferry_pgschema::Schema;
use txferry_pgschema::install::{self, quiet_transaction};
use txferry_pgwire::Conn;

use crate::commands::cutover::forget_large_objects;
use crate::commands::cutover::handover::{self, CUT_OVER};
use crate::server::both_ends::BothEnds;
use crate::server::session::{self, End};
use crate::state::fence::WriteFence;
use crate::state::store::reversal::{Reversal, mark};
use crate::state::store::{self, Stored, commit_durably};
use crate::sync::bootstrap;

/// Whether a replication has been cut over with a way back.
pub fn is_reversed(source: &mut Conn, name: &str, stored: &Stored) -> Result<bool> {
    Ok(stored.reversal == Some(Reversal::Done) || WriteFence::of(name).guards_way_back(source)?)
}

/// The error for a command that was given the ends of a reversed replication.
pub fn refusal() -> Error {
    Error::failed("the replication has been cut over and reversed")
        .with_code(CUT_OVER)
        .with_note("nothing was changed")
        .with_help("swap --from and --to, which names the way back; to start afresh, drop that one")
}

/// What a cutover that was killed has left, if that may be so.
pub fn leftovers(stored: &Stored) -> Option<Finding> {
    let is_begun = stored.reversal == Some(Reversal::Begun) && stored.cutover.is_none();
    is_begun.then(|| {
        Finding::new(
            Severity::Warning,
            "a cutover with --reverse is under way, or has left a slot that keeps WAL on the target",
            "the next `txferry cutover` or `txferry drop` removes it",
        )
    })
}

/// Removes the way back of a cutover that was not decided, if there is one.
pub fn abandon(job: &Job, ends: BothEnds<&mut Conn>) -> Result<()> {
    let BothEnds {
        source: old,
        target: new,
    } = ends;
    let name = &job.name;
    let is_begun =
        store::read(new, name)?.is_some_and(|stored| stored.reversal == Some(Reversal::Begun));
    if !is_begun || WriteFence::of(name).guards_way_back(old)? {
        return Ok(());
    }
    // It is stored already if another database was to decide.
    let is_unused = |stored: Stored| stored.setup.is_way_back && stored.reversal.is_none();
    if store::read(old, name)?.is_none_or(is_unused) {
        forget_large_objects(old, name)?;
        store::remove(old, name)?;
    }
    bootstrap::remove(new, name, &job.stop)?;
    set_identities(new, name, Schema::lent_identities)?;
    commit_durably(new, &[mark(name, None)])
}

/// Ends a replication whose cutover has been decided with a way back.
pub fn retire(job: &Job, ends: BothEnds<&mut Conn>) -> Result<()> {
    /// A `run` notices within a second, and leaves by itself.
    const PATIENCE: Duration = Duration::from_secs(5);
    let BothEnds {
        source: old,
        target: new,
    } = ends;
    let name = &job.name;
    let identity = session::identity(old)?;
    if let Some(mut stored) =
        store::read(new, name)?.filter(|stored| stored.setup.source == identity)
    {
        handover::mark_late(new, name, &mut stored)?;
        commit_durably(new, &[mark(name, Some(Reversal::Done))])?;
    }
    session::wait_until(&job.stop, PATIENCE, || {
        Ok(!session::is_locked(old, End::Source, name)?)
    })?;
    bootstrap::remove(old, name, &job.stop)?;
    set_identities(old, name, Schema::lent_identities)?;
    // A cutover in the other direction may have been cut short, and its slot has just gone.
    commit_durably(old, &[mark(name, None)])
}

/// Retires the replication that this way back has taken the place of, unless that is done.
pub fn retire_opposite(job: &Job, ends: BothEnds<&mut Conn>) -> Result<()> {
    let BothEnds {
        source: new,
        target: old,
    } = ends;
    let name = &job.name;
    if !install::replications(old)?.contains(name) {
        return Ok(());
    }
    // What a cutover installs for the next way back comes after its mark, so this is read second.
    let is_live = |stored: Stored| stored.reversal.is_none() && stored.cutover.is_none();
    if store::read(old, name)?.is_some_and(is_live)
        && WriteFence::of(name).guards_way_back_from(old, &session::identity(new)?)?
    {
        retire(
            job,
            BothEnds {
                source: old,
                target: new,
            },
        )?;
    }
    Ok(())
}

/// Runs what `statements` says about the replica identities of a target's tables.
pub fn set_identities(
    target: &mut Conn,
    name: &str,
    statements: fn(&Schema) -> Vec<String>,
) -> Result<()> {
    let Some(stored) = store::read(target, name)? else {
        return Ok(());
    };
    let settings = stored.setup.settings(target.version());
    for sql in statements(&Schema::new(store::records(target, name)?, settings)) {
        quiet_transaction(target, |target| target.execute(&sql))?;
    }
    Ok(())
}
