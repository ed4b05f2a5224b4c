//! What txferry does not carry, read from both ends so that `verify` can name what the target lacks
//! of it.

use std::collections::BTreeSet;

use txferry_core::Result;
use txferry_pgwire::Conn;

use super::session::read_only;
use super::templates;

/// A fact about an object that no record holds.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Omission {
    pub object: String,
    /// What is so on the source, and not on the target.
    pub fact: String,
    /// Whether it decides who may do what, or which rows are allowed. The rest is the server's own
    /// arrangement.
    pub is_difference: bool,
    /// The role that the fact is about, if any.
    role: Option<String>,
}

/// The facts that hold on the source and not on the target. One about a role that the target lacks
/// is left out, since hosted services grant to roles of their own.
pub fn omissions(source: &mut Conn, target: &mut Conn) -> Result<Vec<Omission>> {
    let on_source = read_facts(source)?;
    let on_target = read_facts(target)?;
    let roles = target.simple("select rolname from pg_catalog.pg_roles")?;
    let target_has = |role: &String| roles.iter().any(|row| row.opt(0) == Some(role));
    Ok(on_source
        .difference(&on_target)
        .filter(|omission| omission.role.as_ref().is_none_or(target_has))
        .cloned()
        .collect())
}

fn read_facts(conn: &mut Conn) -> Result<BTreeSet<Omission>> {
    let sql = templates::OMISSIONS.render(conn.version())?;
    let mut facts = BTreeSet::new();
    for row in read_only(conn, |conn| conn.simple(&sql))? {
        facts.insert(Omission {
            object: row.text(0)?.to_owned(),
            fact: row.text(1)?.to_owned(),
            role: row.opt(2).map(str::to_owned),
            is_difference: row.bool(3)?,
        });
    }
    Ok(facts)
}
