//! The roles that can log in to the source's database, and could not log in to the target's.

use std::collections::BTreeMap;

use txferry_core::Result;
use txferry_job::{Finding, Severity};
use txferry_pgschema::Roles;
use txferry_pgwire::Conn;

use super::read::{Catalog, Role, is_reserved};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Obstacle {
    Missing,
    NoLogin,
    Expired,
    NoPassword,
    NoConnect,
}

/// What is still to be made on the target, and so is not held against it.
#[derive(Clone, Copy, Default)]
pub struct ToCome {
    pub roles: bool,
    pub privileges: bool,
}

/// A warning for each obstacle, with the name of every role that meets it. No SQL shows what
/// `pg_hba.conf` would say of a client.
pub fn locked_out(
    source: &mut Conn,
    target: &mut Conn,
    mapping: &Roles,
    to_come: ToCome,
) -> Result<Vec<Finding>> {
    let (source, target) = (Catalog::read(source)?, Catalog::read(target)?);
    let knows_passwords = source.has_passwords && target.has_passwords;
    let logs_in = |role: &&Role| role.has("login") && role.may_connect && !role.is_expired;
    let mut locked_out: BTreeMap<Obstacle, Vec<&str>> = BTreeMap::new();
    for role in source.roles.values().filter(logs_in) {
        let name = mapping.on_target(&role.name);
        let obstacle = match target.roles.get(name) {
            _ if is_reserved(name) => continue,
            None if to_come.roles => continue,
            None => Obstacle::Missing,
            Some(held) if held.is_own => continue,
            Some(held) if !held.has("login") => Obstacle::NoLogin,
            Some(held) if held.is_expired => Obstacle::Expired,
            Some(held) if knows_passwords && role.password.is_some() && held.password.is_none() => {
                Obstacle::NoPassword
            }
            Some(held) if !held.may_connect && !to_come.privileges => Obstacle::NoConnect,
            Some(_) => continue,
        };
        locked_out.entry(obstacle).or_default().push(name);
    }
    let mut findings = Vec::from_iter(locked_out.into_iter().map(warning));
    if to_come.roles && !source.has_passwords {
        findings.push(Finding::new(
            Severity::Warning,
            "the source's role may not read pg_authid, so --roles carries no password",
            "connect to the source as a superuser, or set the passwords on the target",
        ));
    }
    Ok(findings)
}

fn warning((obstacle, roles): (Obstacle, Vec<&str>)) -> Finding {
    let (reason, remedy) = match obstacle {
        Obstacle::Missing => ("lacks them", "add --roles, or create them there"),
        Obstacle::NoLogin => ("has them without LOGIN", "run there: ALTER ROLE … LOGIN"),
        Obstacle::Expired => (
            "has let them expire",
            "run there: ALTER ROLE … VALID UNTIL …",
        ),
        Obstacle::NoPassword => ("has no password for them", "set the passwords there"),
        Obstacle::NoConnect => (
            "does not let them connect to the database",
            "run there: GRANT CONNECT ON DATABASE … TO …",
        ),
    };
    let roles = roles.join(", ");
    let problem = format!("these roles could not log in to the target, which {reason}: {roles}");
    Finding::new(Severity::Warning, problem, remedy)
}
