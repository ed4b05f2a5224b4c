//! `txferry drop`: removes what a replication installed. The data of a finished copy stays.

use txferry_core::Result;
use txferry_job::Job;
use txferry_pgschema::Schema;
use txferry_pgschema::install::quiet_transaction;
use txferry_pgwire::{Conn, ConnInfo};

use crate::commands::cutover;
use crate::server::session::{self, End};
use crate::state::fence::WriteFence;
use crate::state::store;
use crate::sync::{bootstrap, first_copy};

pub fn remove(job: &Job, from: Option<&ConnInfo>, to: Option<&ConnInfo>) -> Result<()> {
    let (name, stop) = (&job.name, &job.stop);
    // Both ends are reached, and found idle, before either is changed.
    let locked = |mut conn: Conn, end| session::lock(&mut conn, end, name, stop).map(|()| conn);
    let target = to
        .map(|info| locked(session::target(info, stop)?, End::Target))
        .transpose()?;
    let source = from
        .map(|info| locked(session::source(info, stop)?, End::Source))
        .transpose()?;
    if let Some(mut conn) = target {
        match store::read(&mut conn, name)? {
            Some(unfinished) if !unfinished.copied => {
                first_copy::undo(&mut conn, name, &unfinished)?
            }
            Some(stored) => {
                let schema = Schema::new(
                    store::records(&mut conn, name)?,
                    stored.setup.settings(conn.version()),
                );
                for sql in schema.own_identities() {
                    quiet_transaction(&mut conn, |conn| conn.execute(&sql))?;
                }
            }
            None => {}
        }
        cutover::forget(&mut conn, name).map_err(|error| error.context("target"))?;
        store::remove(&mut conn, name).map_err(|error| error.context("target"))?;
    }
    if let Some(mut conn) = source {
        bootstrap::remove(&mut conn, name, stop).map_err(|error| error.context("source"))?;
        WriteFence::of(name)
            .leave(&mut conn)
            .map_err(|error| error.context("source"))?;
    }
    drop(std::fs::remove_dir_all(job.state.join("log")));
    // Only the target's lock shows that no load is at work.
    if to.is_some() {
        drop(std::fs::remove_dir_all(job.state.join("load")));
    }
    for file in ["setup.json", "text-values", "first-dump"] {
        drop(std::fs::remove_file(job.state.join(file)));
    }
    Ok(())
}
