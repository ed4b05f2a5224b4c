//! `txferry drop`: removes what a replication has installed. The data of a finished copy stays.

use std::fs;

use txferry_core::{Error, Result};
use txferry_job::Job;
use txferry_pgschema::Schema;
use txferry_pgschema::install::quiet_transaction;
use txferry_pgwire::{Conn, ConnInfo};

use crate::commands::cutover;
use crate::server::session::{self, End};
use crate::state::fence::WriteFence;
use crate::state::slot::Slot;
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
    }
    if let Some(mut target) = target {
        clean_target(&mut target, &job.name)?;
    }
    if let Some(mut source) = source {
        clean_source(&mut source, job).map_err(|error| error.context("source"))?;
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

fn clean_target(conn: &mut Conn, name: &str) -> Result<()> {
    match store::read(conn, name)? {
        Some(stored) if stored.copied || stored.adopted => {
            restore_replica_identities(conn, name, &stored)?
        }
        Some(unfinished) => first_copy::undo(conn, name, &unfinished)?,
        None => {}
    }
    cutover::forget_large_objects(conn, name).map_err(|error| error.context("target"))?;
    store::remove(conn, name).map_err(|error| error.context("target"))
}

/// Gives the target's tables the replica identities that they had on the source before txferry
/// changed them.
fn restore_replica_identities(conn: &mut Conn, name: &str, stored: &Stored) -> Result<()> {
    let settings = stored.setup.settings(conn.version());
    let schema = Schema::new(store::records(conn, name)?, settings);
    for sql in schema.own_identities() {
        quiet_transaction(conn, |conn| conn.execute(&sql))?;
    }
    Ok(())
}

fn clean_source(conn: &mut Conn, job: &Job) -> Result<()> {
    bootstrap::remove(conn, &job.name, &job.stop)?;
    WriteFence::of(&job.name).leave(conn)
}
