//! Removes an unfinished first copy from the target.

use txferry_core::error::DAMAGED;
use txferry_core::{Error, Result, Stop};
use txferry_pgschema::install::quiet_transaction;
use txferry_pgschema::{Ddl, Schema};
use txferry_pgwire::{Conn, ConnInfo};

use crate::server::session;
use crate::state::copiers;
use crate::state::store::{self, Stored};
use crate::sync::ddl::{self, STATEMENTS_PER_TRANSACTION};

/// Drops what an unfinished first copy has made. One that began on a target with objects may have
/// made none of them, so there nothing is dropped.
pub fn undo(conn: &mut Conn, name: &str, stored: &Stored) -> Result<()> {
    if stored.adopted {
        return Ok(());
    }
    copiers::evict(conn, name, &Stop::default())?;
    store::upgrade(conn)?;
    let settings = stored.setup.settings(conn.version());
    let schema = Schema::new(store::records(conn, name)?, settings);
    let statements: Vec<Ddl> = schema.undo().into_iter().map(Ddl::from).collect();
    for chunk in statements.chunks(STATEMENTS_PER_TRANSACTION) {
        quiet_transaction(conn, |conn| ddl::run(conn, chunk))?;
    }
    // From here on, an object of the same name is the user's, and must not be dropped.
    let forget = "
        with ranges as (delete from txferry.target_ranges where name = $1)
        delete from txferry.target_records where name = $1";
    conn.query(forget, &[name])?;
    Ok(())
}

/// What is left on the target of a copy that has failed or was stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Remains {
    Nothing,
    /// The next copy goes on from it, with a new slot.
    Unfinished,
    /// It may have finished, so its slot must stay.
    Unknown,
}

/// Undoes a copy that has ended with `cause`, unless it has done work that is worth keeping.
///
/// A damaged dump may never be whole again, so it leaves no part of itself.
pub fn abandon(info: &ConnInfo, name: &str, cause: &Error) -> Remains {
    try_abandon(info, name, cause).unwrap_or_else(|error| {
        tracing::warn!("the unfinished copy stays until the next run or `txferry drop`: {error}");
        Remains::Unknown
    })
}

fn try_abandon(info: &ConnInfo, name: &str, cause: &Error) -> Result<Remains> {
    let stop = Stop::default();
    let mut conn = session::target(info, &stop)?;
    conn.execute("set lock_timeout = '10s'")?;
    copiers::evict(&mut conn, name, &stop)?;
    let Some(stored) = store::read(&mut conn, name)? else {
        return Ok(Remains::Nothing);
    };
    if stored.copied {
        return Ok(Remains::Unknown);
    }
    let can_go_on = cause.code() != Some(DAMAGED);
    if stored.adopted || (can_go_on && store::has_copied_rows(&mut conn, name)?) {
        return Ok(Remains::Unfinished);
    }
    undo(&mut conn, name, &stored)?;
    store::remove_copy(&mut conn, name)?;
    Ok(Remains::Nothing)
}
