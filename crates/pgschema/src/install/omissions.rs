//! What txferry does not carry, read from both ends so that `verify` can name what the target lacks
//! of it.

use std::collections::BTreeSet;

use txferry_core::Result;
use txferry_pgwire::Conn;

use super::looking;
use super::template::expand;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Omission {
    pub object: String,
    /// What is so on the source, and not on the target.
    pub fact: String,
    /// Whether it decides who may do what, or which rows are allowed. The rest is the server's own
    /// arrangement.
    pub is_difference: bool,
    role: Option<String>,
}

/// A fact about a role that the target lacks is left out: hosted services grant to roles of their
/// own.
pub fn omissions(source: &mut Conn, target: &mut Conn) -> Result<Vec<Omission>> {
    let (ours, theirs) = (read(source)?, read(target)?);
    let roles = target.simple("select rolname from pg_catalog.pg_roles")?;
    let has_role = |role: &String| roles.iter().any(|row| row.opt(0) == Some(role));
    Ok(ours
        .difference(&theirs)
        .filter(|omission| omission.role.as_ref().is_none_or(has_role))
        .cloned()
        .collect())
}

fn read(conn: &mut Conn) -> Result<BTreeSet<Omission>> {
    let sql = expand(include_str!("../../sql/omissions.sql"), conn.version());
    let mut facts = BTreeSet::new();
    for row in looking(conn, |conn| conn.simple(&sql))? {
        facts.insert(Omission {
            object: row.text(0)?.to_owned(),
            fact: row.text(1)?.to_owned(),
            role: row.opt(2).map(str::to_owned),
            is_difference: row.bool(3)?,
        });
    }
    Ok(facts)
}
