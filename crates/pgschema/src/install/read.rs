//! Reads a database's schema, with the same queries that the event triggers use.

use txferry_core::{ErrorKind, Result};
use txferry_pgwire::Conn;

use super::looking;
use super::template::{expand, kinds};
use crate::Record;
use crate::record::Sent;

/// The errors of an object that was dropped after the snapshot, while its definition was being
/// printed.
const VANISHED: [&str; 3] = ["XX000", "42P01", "42704"];

/// Every user object, as of the caller's snapshot. Fails as transient if DDL holds a lock that it
/// needs.
///
/// The server prints definitions from its newest catalogs. See [`fingerprint`] for how to know that
/// they agree.
pub fn read(conn: &mut Conn) -> Result<Vec<Record>> {
    read_records(conn, "false")
}

/// As [`read`], with every member of every extension, so that two databases' can be compared.
pub fn read_with_members(conn: &mut Conn) -> Result<Vec<Record>> {
    read_records(conn, "true")
}

fn read_records(conn: &mut Conn, all_members: &str) -> Result<Vec<Record>> {
    let version = conn.version();
    let records = looking(conn, |conn| {
        let settings = expand("{settings} {quoting}", version).replace("set ", "; set local ");
        conn.execute(&format!("set local enable_seqscan = off {settings}"))?;
        let listed = conn.simple(&expand(
            "select catalog, array_agg(oid) from ({every object}) o group by 1",
            version,
        ))?;
        let mut records = Vec::new();
        for kind in kinds() {
            let Some(oids) = listed.iter().find(|row| row.opt(0) == Some(kind.catalog)) else {
                continue;
            };
            for row in conn.query(&kind.query(version), &[oids.text(1)?, all_members])? {
                records.push(Record {
                    sent: Sent::Commented,
                    ..Record::from_json(row.text(0)?)?
                });
            }
        }
        Ok(records)
    });
    records.map_err(|error| match error.code() {
        Some(code) if VANISHED.contains(&code) => error
            .context("the schema changed")
            .with_kind(ErrorKind::Transient),
        _ => error,
    })
}

/// A digest of the catalogs as the caller's snapshot sees them. If a later snapshot gives the same,
/// no DDL came between. Temporary objects, VACUUM, ANALYZE and TRUNCATE do not move it.
pub fn fingerprint(conn: &mut Conn) -> Result<String> {
    let sql = expand(include_str!("../../sql/fingerprint.sql"), conn.version());
    looking(conn, |conn| {
        Ok(conn.query_one(&sql, &[])?.text(0)?.to_owned())
    })
}

/// The `search_path` under which the functions of the source's users find what they name without
/// its schema.
pub fn users_path(conn: &mut Conn) -> Result<String> {
    let sql = expand("select {users path}", conn.version());
    Ok(conn.query_one(&sql, &[])?.text(0)?.to_owned())
}
