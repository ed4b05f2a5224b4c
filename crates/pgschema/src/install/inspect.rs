//! Says what would stop a replication, what it would alter on the source, and what it cannot carry.
//! Changes nothing.

use std::sync::Arc;

use txferry_core::{Result, Scope};
use txferry_pgwire::Conn;

use super::template::expand;
use super::{looking, read};
use crate::{Schema, Settings};

pub(super) const NO_TRIGGERS: &str = "this role may not create event triggers, so schema changes and new tables on the source are not carried";

/// How many names a message lists.
const NAMES_SHOWN: usize = 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// A new replication must not start.
    pub fatal: bool,
    /// It tells of a change that txferry would make to the user's own objects.
    pub alters_source: bool,
    pub problem: String,
    pub remedy: String,
}

impl Problem {
    fn notice(problem: impl Into<String>, remedy: &str) -> Problem {
        Problem {
            fatal: false,
            alters_source: false,
            problem: problem.into(),
            remedy: remedy.to_owned(),
        }
    }

    fn fatal(problem: impl Into<String>, remedy: &str) -> Problem {
        Problem {
            fatal: true,
            ..Problem::notice(problem, remedy)
        }
    }
}

pub fn inspect(conn: &mut Conn, scope: &Scope) -> Result<Vec<Problem>> {
    let version = conn.version();
    let mut problems = looking(conn, |conn| {
        let mut problems: Vec<Problem> = foreign_schema(conn)?.into_iter().collect();
        for policy in &scope.include {
            let sql = "select exists (select from pg_namespace n where nspname = $1 and ($2 = '' or exists (select \
                from pg_class where relnamespace = n.oid and relname = $2::name \
                and relkind in ('r', 'p', 'f', 'v', 'm', 'S'))))";
            if !conn
                .query_one(
                    sql,
                    &[&policy.db, policy.table.as_deref().unwrap_or_default()],
                )?
                .bool(0)?
            {
                let remedy = "check its spelling: a policy is schema.* or schema.table, and letter case counts";
                problems.push(Problem::fatal(
                    format!("the policy {policy} matches nothing on the source"),
                    remedy,
                ));
            }
        }
        let sql = "select exists (select from pg_roles where pg_has_role(oid, 'usage') \
            and ((rolsuper and rolname = current_user) or rolname in \
            ('rds_superuser', 'cloudsqlsuperuser', 'alloydbsuperuser', 'azure_pg_admin', 'neon_superuser')))";
        let mighty = conn.query_one(sql, &[])?.bool(0)?;
        if !mighty {
            problems.push(Problem::notice(
                NO_TRIGGERS,
                "connect as a superuser, or run no DDL until the replication is dropped",
            ));
        }
        let sql = expand(include_str!("../../sql/inspect.sql"), version);
        let rows = conn.query(&sql, &[&scope_json(scope), &mighty.to_string()])?;
        for group in rows.chunk_by(|a, b| a.opt(0) == b.opt(0)) {
            let names: Vec<String> = group
                .iter()
                .filter_map(|row| row.opt(1).map(str::to_owned))
                .collect();
            problems.extend(explain(group[0].text(0)?, &some_of(&names)));
        }
        Ok(problems)
    })?;
    if !scope.is_everything() {
        let mut schema = Schema::empty(Arc::new(Settings {
            scope: scope.clone(),
            ..Settings::default()
        }));
        read(conn)?
            .into_iter()
            .for_each(|record| schema.insert(record));
        let remedy = "widen the policy, or make it on the target by hand";
        problems.extend(
            schema
                .left_out()
                .into_iter()
                .map(|problem| Problem::notice(problem, remedy)),
        );
    }
    Ok(problems)
}

fn explain(what: &str, names: &str) -> Option<Problem> {
    let by_hand = "make them on the target by hand";
    Some(match what {
        "no identity" => Problem::fatal(
            format!(
                "no replica identity works for {names}: a table with a virtual generated column needs a key"
            ),
            "add a primary key, or choose the other tables with --policy",
        ),
        "not owned" => Problem::fatal(
            format!("this role does not own {names}, so it cannot publish them"),
            "connect as their owner or as a superuser, or leave them out with --exclude",
        ),
        "no create" => Problem::fatal(
            format!("this role may not create a schema or a publication in the database {names}"),
            "grant it CREATE on the database",
        ),
        "keyless" => Problem {
            alters_source: true,
            ..Problem::notice(
                format!(
                    "txferry will change the replica identity of {names}: to FULL, unless a primary key has to serve"
                ),
                "nothing: `txferry drop` restores it. A primary key makes updates and deletes faster at both ends",
            )
        },
        "unlogged" => Problem::notice(
            format!("the rows of unlogged tables are not replicated: {names}"),
            "`txferry cutover` copies them, or run ALTER TABLE … SET LOGGED",
        ),
        "large objects" => Problem::notice(
            format!("large objects are not replicated, and there are {names}"),
            "`txferry cutover` copies them",
        ),
        "publications" => {
            Problem::notice(format!("publications are not carried: {names}"), by_hand)
        }
        "publishes all" => Problem::notice(
            format!(
                "the publication {names} is FOR ALL TABLES, so its subscribers will be sent \
                 txferry's own tables, and stop"
            ),
            "make it list its schemas or tables, or create the tables of the schema txferry on its subscribers",
        ),
        "subscriptions" => {
            Problem::notice(format!("subscriptions are not carried: {names}"), by_hand)
        }
        "extension tables" => Problem::notice(
            format!(
                "the source's rows will replace any that the target has in the tables of extensions: {names}"
            ),
            "leave them out with --exclude, to keep the target's",
        ),
        "built-in privileges" => Problem::notice(
            format!("changed privileges on built-in objects are not carried: {names}"),
            by_hand,
        ),
        "labels" => Problem::notice(
            format!("security labels are not carried: those of {names}"),
            by_hand,
        ),
        "tablespaces" => Problem::notice(
            format!(
                "tablespaces are not carried, so what is in {names} goes to the target's default one"
            ),
            "move the tables on the target afterwards",
        ),
        "event triggers" => Problem::notice(
            format!("later changes to event triggers are not carried: {names}"),
            "repeat them on the target by hand; `txferry verify` names the differences",
        ),
        _ => return None,
    })
}

/// Whoever owns the schema `txferry` can change the functions in it, which run with their caller's
/// rights.
pub(super) fn foreign_schema(conn: &mut Conn) -> Result<Option<Problem>> {
    let sql = "select rolname from pg_namespace n join pg_roles r on r.oid = nspowner \
        where nspname = 'txferry' and not \
        (pg_has_role(r.oid, 'usage') and (rolsuper or pg_has_role(rolname, current_user, 'usage')))";
    let remedy = "connect as that role, or drop its replications and the schema first";
    let owner = conn
        .simple(sql)?
        .pop()
        .and_then(|row| row.opt(0).map(str::to_owned));
    Ok(owner.map(|owner| {
        Problem::fatal(
            format!("the schema txferry on the source belongs to another role, {owner}"),
            remedy,
        )
    }))
}

pub(super) fn scope_json(scope: &Scope) -> String {
    serde_json::to_string(scope).expect("a scope holds only strings")
}

/// The first few names, and how many more there are.
pub fn some_of(names: &[String]) -> String {
    match names.split_at_checked(NAMES_SHOWN) {
        Some((shown, rest)) if !rest.is_empty() => {
            format!("{} and {} more", shown.join(", "), rest.len())
        }
        _ => names.join(", "),
    }
}
