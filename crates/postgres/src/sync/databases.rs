//! What belongs to a database itself: its encoding, locale, owner, privileges, limit and comment.

use std::collections::BTreeSet;

use serde::Deserialize;
use txferry_core::{ErrorKind, Result};
use txferry_pgschema::Roles;
use txferry_pgwire::{Conn, ident, literal};
use txferry_stream::setup::{Setup, from_json};

use super::{ddl, settings};
use crate::state::made_roles;

#[derive(Deserialize)]
pub struct Properties {
    name: String,
    pub owner: String,
    encoding: String,
    collate: String,
    ctype: String,
    /// `c` for the C library, `i` for ICU, `b` for PostgreSQL's own.
    provider: String,
    locale: Option<String>,
    icu_rules: Option<String>,
    connection_limit: i32,
    comment: Option<String>,
    /// In the order of the server's list.
    grants: Vec<Grant>,
}

#[derive(PartialEq, Eq, Deserialize)]
struct Grant {
    grantor: String,
    /// `None` is PUBLIC.
    grantee: Option<String>,
    privilege: String,
    is_grantable: bool,
}

impl Properties {
    /// Those of the session's database.
    pub fn read(conn: &mut Conn) -> Result<Self> {
        let row = conn.query_one(include_str!("databases.sql"), &[])?;
        from_json("a database's properties", row.text(0)?.as_bytes())
    }

    /// Under the target's names for the roles. With `--no-owner`, `owner` takes the owner's place.
    fn on_target(mut self, roles: &Roles, owner: &str) -> Self {
        let former_owner = self.owner.clone();
        let rename = |role: &mut String| {
            let is_replaced = roles.no_owner && *role == former_owner;
            *role = if is_replaced {
                owner
            } else {
                roles.on_target(role)
            }
            .to_owned();
        };
        rename(&mut self.owner);
        for grant in &mut self.grants {
            rename(&mut grant.grantor);
            grant.grantee.iter_mut().for_each(rename);
        }
        self
    }

    /// Makes an empty database with this encoding and locale. [`align`] does the rest.
    pub fn create(&self, server: &mut Conn) -> Result<()> {
        let mut sql = format!(
            "create database {} template template0 encoding {} lc_collate {} lc_ctype {}",
            ident(&self.name),
            literal(&self.encoding),
            literal(&self.collate),
            literal(&self.ctype)
        );
        let locale = literal(self.locale.as_deref().unwrap_or_default());
        match self.provider.as_str() {
            "i" => sql += &format!(" locale_provider icu icu_locale {locale}"),
            "b" => sql += &format!(" locale_provider builtin builtin_locale {locale}"),
            _ if server.version() >= 15 => sql += " locale_provider libc",
            _ => {}
        }
        if let Some(rules) = &self.icu_rules {
            sql += &format!(" icu_rules {}", literal(rules));
        }
        server.execute(&sql).map_err(|error| {
            error
                .context("target: cannot create the database")
                .with_help(
                    "give txferry's role CREATEDB, install the locale on the target's machine, or \
                 create the database there yourself",
                )
        })
    }

    /// The statements that replace the privileges of `held`, which has the same owner.
    fn grant_in_place_of(&self, held: &Properties) -> String {
        let database = ident(&self.name);
        let grantee = |grant: &Grant| grant.grantee.as_deref().map_or("public".to_owned(), ident);
        let mut sql = String::new();
        for holder in BTreeSet::from_iter(held.grants.iter().map(grantee)) {
            sql += &format!("revoke all on database {database} from {holder} cascade;");
        }
        for grant in &self.grants {
            let option = if grant.is_grantable {
                "with grant option"
            } else {
                ""
            };
            sql += &format!(
                "set local role {}; grant {} on database {database} to {} {option};",
                ident(&grant.grantor),
                grant.privilege,
                grantee(grant)
            );
        }
        sql
    }
}

/// Gives the target's database the source's owner, privileges, limit and comment, and takes away
/// the settings that the source lacks. It warns of what the target refuses.
pub fn align(source: &mut Conn, target: &mut Conn, setup: &Setup) -> Result<()> {
    let roles = &setup.roles;
    let held = Properties::read(target)?;
    let wanted = Properties::read(source)?.on_target(roles, &held.owner);
    if setup.carries_roles {
        let grantees = wanted
            .grants
            .iter()
            .filter_map(|grant| grant.grantee.clone());
        let mut named = BTreeSet::from_iter(grantees.chain([wanted.owner.clone()]));
        named.extend(settings::roles_named(source, roles)?);
        ddl::run(target, made_roles::stand_ins(setup, &named).as_slice())?;
    }
    let database = ident(&held.name);
    if wanted.owner != held.owner {
        let owner = ident(&wanted.owner);
        change(
            target,
            "owner",
            &format!("alter database {database} owner to {owner}"),
        )?;
    }
    // A new owner takes the former one's place among the privileges.
    let held = Properties::read(target)?;
    if wanted.grants != held.grants && wanted.owner == held.owner {
        change(target, "privileges", &wanted.grant_in_place_of(&held))?;
    }
    if wanted.connection_limit != held.connection_limit {
        let limit = wanted.connection_limit;
        let sql = format!("alter database {database} connection limit {limit}");
        change(target, "connection limit", &sql)?;
    }
    if wanted.comment != held.comment {
        let comment = wanted.comment.as_deref().map_or("null".to_owned(), literal);
        change(
            target,
            "comment",
            &format!("comment on database {database} is {comment}"),
        )?;
    }
    settings::reset_others(source, target, roles)
}

/// The statements of `sql` commit together.
fn change(target: &mut Conn, part: &str, sql: &str) -> Result<()> {
    match target.execute(sql) {
        Err(error) if error.kind() == ErrorKind::Failed => {
            tracing::warn!("the target did not take the database's {part}: {error}");
            Ok(())
        }
        outcome => outcome,
    }
}
