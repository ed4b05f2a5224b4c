//! What each start of a replication makes sure of. While nothing is amiss, it only reads.

use txferry_core::{ErrorKind, Result, Scope};
use txferry_pgwire::Conn;

use super::inspect::{scope_json, some_of};
use super::publication::{Publication, Reach, Unpublished};
use super::session::{holds, read_only};
use super::steps::{exclusively, step};
use super::{Installed, event_triggers, identities, shared};

/// What [`maintain`] has to do.
#[derive(Default)]
struct Due {
    /// The schema `txferry` is as another release left it.
    upgrade: bool,
    /// A published table has no replica identity.
    identities: bool,
    /// An index may have become valid unseen.
    indexes: bool,
}

impl Due {
    fn read(conn: &mut Conn, name: &str) -> Result<Due> {
        Ok(Due {
            upgrade: !shared::is_up_to_date(conn)?,
            identities: identities::any_is_missing(conn, name)?,
            indexes: !conn.query(event_triggers::REBUILT_INDEXES, &[])?.is_empty(),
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
        if !event_triggers::are_enabled_and_ours(conn)? {
            return Ok(false);
        }
        let at_best = Installed {
            triggers: true,
            generated_columns: conn.version() >= 18,
            ..Installed::default()
        };
        expect_intact(conn, name, &at_best)?;
        let due = Due::read(conn, name)?;
        Ok(!due.upgrade && !due.identities && !due.indexes)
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
    if due.indexes {
        event_triggers::resend_relations(conn, event_triggers::REBUILT_INDEXES)?;
    }
    if !due.identities {
        return Ok(Vec::new());
    }
    // Once such a table has an identity, only a row of it would tell that it was made.
    event_triggers::resend_relations(conn, &identities::missing(name))?;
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

/// The names of the tables in the scope whose changes the source does not send. A provider's
/// tables do not count, since they are not carried.
///
/// Those that are left after [`publish_new_tables`](super::publish_new_tables), or where there are
/// event triggers, cannot be published: the role does not own them, or no replica identity works.
pub fn unpublished(conn: &mut Conn, name: &str, scope: &Scope) -> Result<Vec<String>> {
    let tables = read_unpublished(conn, name, scope)?;
    Ok(tables.into_iter().map(|table| table.name).collect())
}

/// As [`unpublished`], with the tables' OIDs.
pub fn unpublished_oids(conn: &mut Conn, name: &str, scope: &Scope) -> Result<Vec<u32>> {
    let tables = read_unpublished(conn, name, scope)?;
    Ok(tables.into_iter().map(|table| table.oid).collect())
}

fn read_unpublished(conn: &mut Conn, name: &str, scope: &Scope) -> Result<Vec<Unpublished>> {
    let publication = Publication::of(name);
    read_only(conn, |conn| publication.lacks(conn, &scope_json(scope)))
}

fn expect_intact(conn: &mut Conn, name: &str, installed: &Installed) -> Result<()> {
    let publication = Publication::of(name);
    publication.expect_whole(conn, installed.generated_columns)?;
    if !installed.triggers {
        return Ok(());
    }
    event_triggers::expect_enabled(conn)?;
    if let Some(notes) = installed.notes_table {
        let is_same = format!("{notes}::regclass::text = 'txferry.notes'");
        if !holds(conn, &is_same)? {
            return Err(publication.tampered_error("has lost the table txferry.notes"));
        }
    }
    expect_every_table(conn, name, &publication)
}

/// Fails if the publication lacks a table that the event triggers should have put into it. They
/// have reported the tables that they could not.
fn expect_every_table(conn: &mut Conn, name: &str, publication: &Publication) -> Result<()> {
    if !shared::can_read(conn, "replications")? {
        return Ok(());
    }
    let sql = "select scope, reach from txferry.replications where name = $1 and ready";
    let rows = conn.query(sql, &[name])?;
    let Some(row) = rows.first() else {
        return Ok(());
    };
    if row.text(1)? == Reach::All.as_str() && !publication.is_for_all_tables(conn)? {
        return Err(publication.tampered_error("is no longer for all tables"));
    }
    let lacking = publication.lacks(conn, row.text(0)?)?.into_iter();
    let missing: Vec<String> = lacking
        .filter(|table| table.is_publishable)
        .map(|table| table.name)
        .collect();
    if missing.is_empty() {
        return Ok(());
    }
    let error = publication.tampered_error(&format!("lacks {}", some_of(&missing)));
    Err(error.with_help(
        "`txferry run --reconcile` publishes what is missing, and makes the target equal",
    ))
}
