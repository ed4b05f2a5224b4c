//! Reads a database's schema, with the same queries that the event triggers use. Nothing needs to
//! be installed in the database.

use txferry_core::{ErrorKind, Result};
use txferry_pgwire::Conn;

use super::kinds::KINDS;
use super::session::read_only;
use super::templates;
use crate::Record;
use crate::record::Sent;

/// The errors that the server gives when it prints the definition of an object that was dropped
/// after the snapshot: an internal error, an undefined table, or an undefined object.
const VANISHED: [&str; 3] = ["XX000", "42P01", "42704"];

/// Which members of extensions have records.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Members {
    /// Relations, schemas, and those that may no longer be as their scripts made them.
    Needed,
    All,
}

/// Every user object, as of the caller's snapshot. Fails as transient if DDL holds a lock that it
/// needs.
///
/// The server prints definitions from its newest catalogs, and not from the snapshot. See
/// [`fingerprint`] for how to know that the two agree.
pub fn read(conn: &mut Conn) -> Result<Vec<Record>> {
    read_records(conn, Members::Needed)
}

/// As [`read`], with every member of every extension, so that two databases' can be compared.
pub fn read_with_members(conn: &mut Conn) -> Result<Vec<Record>> {
    read_records(conn, Members::All)
}

fn read_records(conn: &mut Conn, members: Members) -> Result<Vec<Record>> {
    read_only(conn, |conn| query_each_kind(conn, members)).map_err(|error| match error.code() {
        Some(code) if VANISHED.contains(&code) => error
            .context("the schema changed")
            .with_kind(ErrorKind::Transient),
        _ => error,
    })
}

fn query_each_kind(conn: &mut Conn, members: Members) -> Result<Vec<Record>> {
    let version = conn.version();
    let all_members = (members == Members::All).to_string();
    conn.execute(&templates::RECORD_SETTINGS.render(version)?)?;
    let catalogs = conn.simple(&templates::OBJECTS.render(version)?)?;
    let mut records = Vec::new();
    for kind in KINDS {
        let Some(catalog) = catalogs.iter().find(|row| row.opt(0) == Some(kind.catalog)) else {
            continue;
        };
        let oids = catalog.text(1)?;
        let query = templates::records_query(kind, version)?;
        for row in conn.query(&query, &[oids, &all_members])? {
            let mut record = Record::from_json(row.text(0)?)?;
            record.sent = Sent::Commented;
            records.push(record);
        }
    }
    Ok(records)
}

/// A digest of the catalogs as the caller's snapshot sees them. If a later snapshot gives the same,
/// no DDL came between. Temporary objects, VACUUM, ANALYZE and TRUNCATE do not change it.
pub fn fingerprint(conn: &mut Conn) -> Result<String> {
    let sql = templates::FINGERPRINT.render(conn.version())?;
    let row = read_only(conn, |conn| conn.query_one(&sql, &[]))?;
    Ok(row.text(0)?.to_owned())
}

/// The `search_path` under which the functions of the source's users find what they name without
/// its schema.
pub fn users_path(conn: &mut Conn) -> Result<String> {
    let sql = templates::USERS_PATH.render(conn.version())?;
    Ok(conn.query_one(&sql, &[])?.text(0)?.to_owned())
}
