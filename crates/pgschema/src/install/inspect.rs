//! Says what would stop a replication, what it would alter on the source, and what it cannot carry.
//! Changes nothing.

use std::sync::Arc;

use txferry_core::{Result, Scope};
use txferry_pgwire::Conn;

use super::read::read;
use super::session::{holds, read_only};
use super::templates;
use crate::{Schema, Settings};

pub(super) const NO_TRIGGERS: &str = "this role may not create event triggers, so txferry watches \
    the catalog instead: schema changes are found within seconds and the changed tables are \
    compared anew, which is slower and not in commit order";

/// How many names a message lists.
const NAMES_SHOWN: usize = 10;

/// Something that the user should know before a replication starts, and what to do about it.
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

/// The problems that a replication of this scope would have with this source.
pub fn inspect(conn: &mut Conn, scope: &Scope) -> Result<Vec<Problem>> {
    let mut problems = read_only(conn, |conn| {
        let mut problems = Vec::new();
        if let Some(problem) = foreign_schema(conn)? {
            problems.push(problem);
        }
        problems.extend(unmatched_policies(conn, scope)?);
        problems.extend(rights_and_objects(conn, scope)?);
        Ok(problems)
    })?;
    if !scope.is_everything() {
        problems.extend(left_out_of_scope(conn, scope)?);
    }
    Ok(problems)
}

fn unmatched_policies(conn: &mut Conn, scope: &Scope) -> Result<Vec<Problem>> {
    let matches = "select exists (select from pg_namespace n where nspname = $1 \
        and ($2 = '' or exists (select from pg_class where relnamespace = n.oid \
        and relname = $2::name and relkind in ('r', 'p', 'f', 'v', 'm', 'S'))))";
    let mut problems = Vec::new();
    for policy in &scope.include {
        let table = policy.table.as_deref().unwrap_or_default();
        if !conn.query_one(matches, &[&policy.db, table])?.bool(0)? {
            problems.push(Problem::fatal(
                format!("the policy {policy} matches nothing on the source"),
                "check its spelling: a policy is schema.* or schema.table, and letter case counts",
            ));
        }
    }
    Ok(problems)
}

/// Whether the role is a superuser, or a managed server's nearest equivalent.
pub fn is_administrator(conn: &mut Conn) -> Result<bool> {
    let condition = "exists (select from pg_roles where pg_has_role(oid, 'usage') \
        and ((rolsuper and rolname = current_user) or rolname in ('rds_superuser', \
        'cloudsqlsuperuser', 'alloydbsuperuser', 'azure_pg_admin', 'neon_superuser', \
        (select setting from pg_settings where name = 'supautils.privileged_role'))))";
    holds(conn, condition)
}

/// The rights that the role lacks, and the objects that would be altered or not carried.
fn rights_and_objects(conn: &mut Conn, scope: &Scope) -> Result<Vec<Problem>> {
    let mut problems = Vec::new();
    if !is_administrator(conn)? {
        let remedy = "connect as a superuser, if DDL must arrive in order with the rows";
        problems.push(Problem::notice(NO_TRIGGERS, remedy));
    }
    let is_superuser = holds(conn, "current_setting('is_superuser')::boolean")?;
    let sql = templates::INSPECT.render(conn.version())?;
    let rows = conn.query(&sql, &[&scope_json(scope), &is_superuser.to_string()])?;
    for group in rows.chunk_by(|a, b| a.opt(0) == b.opt(0)) {
        let names: Vec<String> = group
            .iter()
            .filter_map(|row| row.opt(1).map(str::to_owned))
            .collect();
        if let Some(problem) = explain(group[0].text(0)?, &some_of(&names)) {
            problems.push(problem);
        }
    }
    Ok(problems)
}

/// The objects that a narrow scope cannot carry, because they need something outside it.
fn left_out_of_scope(conn: &mut Conn, scope: &Scope) -> Result<Vec<Problem>> {
    let mut schema = Schema::empty(Arc::new(Settings {
        scope: scope.clone(),
        ..Settings::default()
    }));
    for record in read(conn)? {
        schema.insert(record);
    }
    let remedy = "widen the policy, or make it on the target by hand";
    let left_out = schema.left_out().into_iter();
    Ok(left_out
        .map(|problem| Problem::notice(problem, remedy))
        .collect())
}

/// The problem that `sql/queries/inspect.sql` calls `what`, for the objects with these names.
fn explain(what: &str, names: &str) -> Option<Problem> {
    let by_hand = "make them on the target by hand";
    Some(match what {
        "no identity" => Problem::fatal(
            format!(
                "no replica identity works for {names}: \
                 a table with a virtual generated column needs a key"
            ),
            "add a primary key, or leave it out with --exclude",
        ),
        "not owned" => Problem::fatal(
            format!("this role does not own {names}, so it cannot publish them"),
            "run on the source: GRANT their owner TO this role; or connect as their owner or as \
             a superuser, or leave them out with --exclude",
        ),
        "providers" => Problem::notice(
            format!(
                "the rows of extensions' tables that this role does not own are left out: {names}"
            ),
            "nothing, unless you keep rows of your own in them: copy those by hand",
        ),
        "unreadable" => Problem::fatal(
            format!("this role may not read {names}"),
            "run on the source: GRANT SELECT on them, or GRANT pg_read_all_data, TO this role",
        ),
        "no usage" => Problem::fatal(
            format!("this role may not use the schemas {names}"),
            "run on the source: GRANT USAGE ON SCHEMA … TO this role",
        ),
        "row security" => Problem::fatal(
            format!(
                "row security would hide rows of {names} from this role, which lacks BYPASSRLS"
            ),
            "run on the source: ALTER ROLE … BYPASSRLS; or leave them out with --exclude",
        ),
        "no create" => Problem::fatal(
            format!("this role may not create a schema or a publication in the database {names}"),
            "grant it CREATE on the database",
        ),
        "keyless" => Problem {
            alters_source: true,
            ..Problem::notice(
                format!(
                    "txferry will change the replica identity of {names}: to FULL, \
                     unless a primary key has to serve"
                ),
                "nothing: `txferry drop` restores it. \
                 A primary key makes updates and deletes faster at both ends",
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
            "make it list its schemas or tables, \
             or create the tables of the schema txferry on its subscribers",
        ),
        "subscriptions" => {
            Problem::notice(format!("subscriptions are not carried: {names}"), by_hand)
        }
        "extension tables" => Problem::notice(
            format!(
                "the source's rows will replace any that the target has \
                 in the tables of extensions: {names}"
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
                "tablespaces are not carried, so what \
                 is in {names} goes to the target's default one"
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

/// The problem that the schema `txferry` belongs to a role which this one cannot trust or act for.
/// Whoever owns the schema can change the functions in it, and they run with their caller's rights.
pub(super) fn foreign_schema(conn: &mut Conn) -> Result<Option<Problem>> {
    let owners = conn.simple(
        "select rolname from pg_namespace n join pg_roles r on r.oid = nspowner \
         where nspname = 'txferry' and not (pg_has_role(r.oid, 'usage') \
         and (rolsuper or pg_has_role(rolname, current_user, 'usage')))",
    )?;
    let Some(row) = owners.first() else {
        return Ok(None);
    };
    let owner = row.text(0)?;
    Ok(Some(Problem::fatal(
        format!("the schema txferry on the source belongs to another role, {owner}"),
        "connect as that role, or drop its replications and the schema first",
    )))
}

/// A scope as the SQL in `sql/macros/scope.sql` reads it.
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
