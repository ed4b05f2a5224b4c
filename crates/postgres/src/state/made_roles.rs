//! Which of the target's roles are txferry's to alter and to drop.
//!
//! No event tells of a role, so a statement may name one that has not been carried yet, or is gone
//! from the source by now. The loader then makes a **stand-in**, which has no rights. Its comment
//! marks it, until [`crate::sync::roles`] takes it into the table `txferry.target_roles`.

use std::collections::BTreeSet;

use txferry_core::Result;
use txferry_pgschema::Ddl;
use txferry_pgwire::{Conn, Row, literal};
use txferry_stream::setup::Setup;

use crate::server::{array, session};

/// A row of `txferry.target_roles`.
#[derive(Clone, PartialEq, Eq)]
pub struct MadeRole {
    pub oid: u32,
    pub name: String,
    /// The source's role that it stands for, as [`origin`] writes that.
    pub origin: Option<String>,
}

/// What a role of the source is known by. `source` is an identity of one of its databases.
pub fn origin(source: &str, role: u32) -> String {
    format!("{}/{role}", session::server_of(source))
}

/// The comment of a stand-in for a role of this source.
pub fn mark(source: &str) -> String {
    let server = session::server_of(source);
    format!("txferry: stands in for a role of the server {server}")
}

/// The statement that makes a stand-in for each of these roles that the target lacks.
pub fn stand_ins(setup: &Setup, roles: &BTreeSet<String>) -> Option<Ddl> {
    if roles.is_empty() {
        return None;
    }
    let body = format!(
        "declare wanted pg_catalog.text[] := {}; mark pg_catalog.text := {};\n{}",
        literal(&array::of_texts(roles.iter().cloned())),
        literal(&mark(&setup.source)),
        include_str!("stand_ins.sql")
    );
    Some(format!("DO {}", literal(&body)).into())
}

/// The roles that are listed, and still have the names that txferry gave them.
pub fn read(conn: &mut Conn, name: &str) -> Result<Vec<MadeRole>> {
    let sql = "
        with listed as (
          select role, role_name, origin,
                 exists (select from pg_roles r where r.oid = role and rolname = role_name) as is_ours
          from txferry.target_roles where name = $1
        ), forgotten as (
          delete from txferry.target_roles
          where name = $1 and role in (select role from listed where not is_ours))
        select role, role_name, origin from listed where is_ours";
    let made = |row: &Row| {
        Ok(MadeRole {
            oid: row.parse(0)?,
            name: row.text(1)?.to_owned(),
            origin: row.opt(2).map(str::to_owned),
        })
    };
    conn.query(sql, &[name])?.iter().map(made).collect()
}

/// The statement that lists a role as txferry's, under its present name.
pub fn list(name: &str, role: &str, origin: Option<&str>) -> String {
    let (name, role) = (literal(name), literal(role));
    let origin = origin.map_or("null".to_owned(), literal);
    format!(
        "insert into txferry.target_roles
         select {name}, oid, rolname, {origin} from pg_roles where rolname = {role}
         on conflict (name, role) do update
         set role_name = excluded.role_name, origin = excluded.origin"
    )
}
