//! What each start of a replication makes sure of. While nothing is amiss, it only reads.

use txferry_core::{ErrorKind, Result};
use txferry_pgwire::Conn;

use super::publication::Publication;
use super::session::read_only;
use super::steps::{exclusively, step};
use super::{Installed, event_triggers, identities, shared};

/// What [`maintain`] has to do.
#[derive(Default)]
struct Due {
    /// The schema `txferry` is as another release left it.
    upgrade: bool,
    /// A published table has no replica identity.
    identities: bool,
}

impl Due {
    fn read(conn: &mut Conn, name: &str) -> Result<Due> {
        Ok(Due {
            upgrade: !shared::is_up_to_date(conn)?,
            identities: identities::any_is_missing(conn, name)?,
        })
    }
}

/// Fails if the publication or an event trigger is no longer as it was installed.
pub fn check(conn: &mut Conn, name: &str, installed: &Installed) -> Result<()> {
    read_only(conn, |conn| expect_intact(conn, name, installed))
}

/// Whether [`maintain`] is sure to find nothing. This costs less, and can be asked before it is
/// known how the replication was set up.
pub fn is_sound(conn: &mut Conn, name: &str) -> bool {
    let answer = read_only(conn, |conn| {
        if !Publication::of(name).exists(conn)? || !event_triggers::are_enabled_and_ours(conn)? {
            return Ok(false);
        }
        let due = Due::read(conn, name)?;
        Ok(!due.upgrade && !due.identities)
    });
    answer.unwrap_or(false)
}

/// Makes the same check as [`check`], replaces another release's functions, and gives an identity
/// to each published table that lacks one. Returns warnings.
pub fn maintain(conn: &mut Conn, name: &str, installed: &Installed) -> Result<Vec<String>> {
    let due = read_only(conn, |conn| {
        expect_intact(conn, name, installed)?;
        // A role that may only read the slot leaves the rest to the schema's owner.
        if !shared::is_ours(conn)? {
            return Ok(Due::default());
        }
        Due::read(conn, name)
    })?;
    if due.upgrade {
        exclusively(conn, |conn| {
            step(conn, "update the schema txferry", shared::install)
        })?;
    }
    if !due.identities {
        return Ok(Vec::new());
    }
    let warning = match identities::fix_missing(conn, name) {
        Ok(changed) => identities::warning(&changed),
        // The table is no worse off than before, and the others must not wait for it.
        Err(error) if error.kind() == ErrorKind::Failed => {
            Some(format!("{error}; it refuses UPDATE and DELETE"))
        }
        Err(error) => return Err(error),
    };
    Ok(Vec::from_iter(warning))
}

fn expect_intact(conn: &mut Conn, name: &str, installed: &Installed) -> Result<()> {
    let publication = Publication::of(name);
    if !publication.exists(conn)? {
        return Err(publication.dropped_error());
    }
    if installed.triggers {
        event_triggers::expect_enabled(conn)?;
    }
    Ok(())
}
