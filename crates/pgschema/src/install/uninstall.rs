//! Removes what was installed, in steps that can be repeated. A table keeps its identity until it
//! is unpublished.
//!
//! The source is not upgraded first, so this may call only functions that every release has made.

use txferry_core::Result;
use txferry_pgwire::{Conn, literal};

use super::publication::Publication;
use super::steps::{exclusively, step};
use super::{event_triggers, identities, shared};

/// Removes a replication, however much of it there is. With the last one goes all that the
/// replications shared.
pub fn uninstall(conn: &mut Conn, name: &str) -> Result<()> {
    exclusively(conn, |conn| remove(conn, name))
}

/// As [`uninstall`], for a caller that already runs [`exclusively`].
pub(super) fn remove(conn: &mut Conn, name: &str) -> Result<()> {
    let schema_is_ours = step(conn, "drop the publication", |conn| {
        Publication::of(name).drop_if_exists(conn)?;
        let schema_is_ours = shared::is_ours(conn)?;
        if schema_is_ours {
            let name = literal(name);
            conn.execute(&format!(
                "delete from txferry.replications where name = {name}; \
                 delete from txferry.members where name = {name}"
            ))?;
        }
        Ok(schema_is_ours)
    })?;
    let was_last = shared::replications(conn)?.is_empty();
    if was_last {
        step(conn, "drop the event triggers", event_triggers::drop_all)?;
    }
    if schema_is_ours {
        identities::fix_all(conn)?;
        if was_last {
            step(conn, "drop the schema txferry", shared::remove)?;
        }
    }
    Ok(())
}
