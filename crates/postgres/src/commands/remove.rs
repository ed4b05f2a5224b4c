//! `txferry drop`: removes what a replication has installed. The data of a finished copy stays.

use std::fs;

use txferry_core::{Error, Result};
use txferry_job::Job;
use txferry_pgschema::{Schema, install};
use txferry_pgwire::{Conn, ConnInfo};

use crate::commands::{cutover, reversal, run};
use crate::server::both_ends::BothEnds;
use crate::server::session::{self, End};
use crate::state::fence::WriteFence;
use crate::state::slot::Slot;
use crate::state::store::reversal::Reversal;
use crate::state::store::{self, Stored};
use crate::sync::mend::SORT_FOLDER;
use crate::sync::{bootstrap, first_copy};

/// Cleans each end that is given, and the state folder.
pub fn remove(job: &Job, from: Option<&ConnInfo>, to: Option<&ConnInfo>) -> Result<()> {
    // Both ends are reached, and found idle, before either is changed.
    let mut target = connect_and_lock(job, to, End::Target)?;
    let mut source = connect_and_lock(job, from, End::Source)?;
    if let (Some(source), Some(target)) = (&mut source, &mut target) {
        expect_one_replication(source, target, &job.name)?;
        reversal::abandon(job, BothEnds { source, target })?;
        reversal::retire_opposite(job, BothEnds { source, target })?;
    }
    let mut shares_folder = false;
    if let Some(mut target) = target {
        let stored = store::read(&mut target, &job.name)?;
        if let Some(stored) = stored.as_ref().filter(|stored| stored.reversal.is_some()) {
            shares_folder = run::last_source(job).is_some_and(|last| last != stored.setup.source);
            warn_of_way_back(&mut target, &job.name)?;
        }
        clean_target(&mut target, &job.name, stored)?;
    }
    if let Some(mut source) = source {
        clean_source(&mut source, job).map_err(|error| error.context("source"))?;
    }
    if shares_folder {
        return Ok(());
    }

    // Any of these may be absent, and one that cannot be removed does no harm.
    for folder in ["log", SORT_FOLDER] {
        let _ = fs::remove_dir_all(job.state.join(folder));
    }
    // Only the target's lock shows that no `load` is at work.
    if to.is_some() {
        let _ = fs::remove_dir_all(job.state.join("load"));
    }
    for file in [
        "setup.json",
        "passed.json",
        "undone.json",
        "text-values",
        "first-dump",
    ] {
        let _ = fs::remove_file(job.state.join(file));
    }
    Ok(())
}

fn connect_and_lock(job: &Job, info: Option<&ConnInfo>, end: End) -> Result<Option<Conn>> {
    let Some(info) = info else {
        return Ok(None);
    };
    let mut conn = session::connect(end, info, &job.stop)?;
    session::lock(&mut conn, end, &job.name, &job.stop)?;
    Ok(Some(conn))
}

/// Refuses two ends that each have a replication of this name, but not the same one.
fn expect_one_replication(source: &mut Conn, target: &mut Conn, name: &str) -> Result<()> {
    let refuse = |problem: String| {
        Err(Error::failed(problem)
            .with_note("nothing was changed")
            .with_help("check --from, --to and --name; to tidy one end alone, leave the other out"))
    };
    let Some(stored) = store::read(target, name)? else {
        let is_swapped = store::read(source, name)?.is_some_and(|stored| {
            session::identity(target).is_ok_and(|to| to == stored.setup.source)
        });
        if is_swapped {
            return refuse(format!(
                "--from is the target of {name:?} and --to its source, so the two look swapped"
            ));
        }
        return Ok(());
    };
    if stored.setup.source != session::identity(source)? {
        return refuse(format!(
            "the target's replication {name:?} belongs to another source"
        ));
    }
    let notes = source.query_one("select to_regclass('txferry.notes')::oid", &[])?;
    let is_installed_anew = (notes.opt(0).zip(stored.setup.installed.notes_table))
        .is_some_and(|(now, then)| now != then.to_string());
    let has_slot = Slot::of(&stored.setup.source, name)
        .state(source)?
        .is_some();
    if has_slot && (!stored.has_slot || (stored.copied && is_installed_anew)) {
        return refuse(format!(
            "the source's replication {name:?} goes to another target or dump"
        ));
    }
    Ok(())
}

fn warn_of_way_back(new_server: &mut Conn, name: &str) -> Result<()> {
    if install::replications(new_server)?
        .iter()
        .any(|other| other == name)
    {
        tracing::warn!(
            "the replication in the other direction stays, and its slot keeps WAL; `txferry drop` \
             with --from and --to swapped removes it"
        );
    }
    Ok(())
}

fn clean_target(conn: &mut Conn, name: &str, stored: Option<Stored>) -> Result<()> {
    if stored
        .as_ref()
        .is_some_and(|stored| stored.setup.is_way_back)
    {
        WriteFence::of(name).forget_way_back(conn)?;
    }
    match stored {
        // Its tables have their own identities already.
        Some(stored) if stored.reversal.is_some() => {}
        Some(stored) if stored.copied || stored.adopted => {
            reversal::set_identities(conn, name, Schema::own_identities)?
        }
        Some(unfinished) => first_copy::undo(conn, name, &unfinished)?,
        None => {}
    }
    cutover::forget_large_objects(conn, name).map_err(|error| error.context("target"))?;
    store::remove(conn, name).map_err(|error| error.context("target"))
}

fn clean_source(conn: &mut Conn, job: &Job) -> Result<()> {
    let name = &job.name;
    bootstrap::remove(conn, name, &job.stop)?;
    // What a way back has taken the place of goes with it.
    let is_retired = |stored: Stored| stored.reversal == Some(Reversal::Done);
    if store::read(conn, name).is_ok_and(|stored| stored.is_some_and(is_retired)) {
        cutover::forget_large_objects(conn, name)?;
        store::remove(conn, name)?;
    }
    WriteFence::of(name).leave(conn)
}
