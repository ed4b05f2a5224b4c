//! Installs the schema `txferry`, the event triggers, publications and replica identities.
//!
//! Every step is a short transaction that can be repeated. A table has a working identity before it
//! is published, and keeps it until it no longer is, so the application's statements work whenever
//! a run is cut short.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use txferry_core::{Error, ErrorKind, Result, Scope};
use txferry_pgwire::sqlstate::LOCK_NOT_AVAILABLE;
use txferry_pgwire::{Conn, ident, literal};

use super::template::{expand, functions};
use super::uninstall::remove;
use super::{PINNED, attempt, inspect, looking, without_event_triggers};
use crate::FORMAT;

pub(super) const TRIGGERS: [(&str, &str); 4] = [
    ("ddl_command_start", "command_started"),
    ("sql_drop", "objects_dropped"),
    ("table_rewrite", "table_rewriting"),
    ("ddl_command_end", "command_ended"),
];

const IS_RECORDING: &str =
    "exists (select from pg_event_trigger where evtname = 'txferry_command_ended')";
pub(super) const IS_SHARED_WITH_OWNER: &str =
    "has_table_privilege('pg_database_owner', 'txferry.notes', 'select')";

/// How long one step keeps asking for its lock.
const PATIENCE: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(250);
/// The advisory lock under which one process at a time installs or removes. It spells "txferry".
const LOCK_KEY: i64 = 0x74_7866_6572_7279;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Installed {
    /// Whether schema changes are recorded.
    pub triggers: bool,
    /// Whether stored generated columns are in the rows.
    pub generated_columns: bool,
    pub notes_table: Option<u32>,
    pub warnings: Vec<String>,
}

/// The names of the replications that this database is the source of.
pub fn replications(conn: &mut Conn) -> Result<Vec<String>> {
    looking(conn, |conn| {
        let mut sql =
            r"select substr(pubname, 9) from pg_publication where pubname like 'txferry\_%'"
                .to_owned();
        if can_read(conn, "replications")? {
            sql += " union select name from txferry.replications";
        }
        conn.simple(&format!("{sql} order by 1"))?
            .iter()
            .map(|row| row.text(0).map(str::to_owned))
            .collect()
    })
}

/// Sets the source up for a replication, or brings that up to date with its scope. If a first call
/// fails, it leaves nothing behind.
pub fn install(conn: &mut Conn, name: &str, scope: &Scope) -> Result<Installed> {
    exclusively(conn, |conn| {
        let is_new = !replications(conn)?.iter().any(|known| known == name);
        let installed = Installer { conn, name, scope }.install();
        if installed.is_err() && is_new {
            // The first error says more than any that this meets.
            let _ = remove(conn, name);
        }
        installed
    })
}

/// Notes every record again, which carries what fires no event trigger: CLUSTER's mark, REASSIGN
/// OWNED, and new or changed event triggers. Does nothing where there are no triggers.
pub fn resend(conn: &mut Conn) -> Result<()> {
    // It runs no DDL, and must see the user's event triggers as they are.
    transaction(conn, "record the schema again", |conn| {
        if holds(conn, IS_RECORDING)? {
            conn.execute("select txferry.resend()")
        } else {
            Ok(())
        }
    })
}

pub(super) fn exclusively<T>(
    conn: &mut Conn,
    work: impl FnOnce(&mut Conn) -> Result<T>,
) -> Result<T> {
    let locking = format!("select pg_advisory_lock({LOCK_KEY})");
    step(
        conn,
        "wait for another txferry to finish setting up",
        |conn| conn.execute(&locking),
    )?;
    let result = work(conn);
    let unlocked = conn.execute(&format!("select pg_catalog.pg_advisory_unlock({LOCK_KEY})"));
    result.and_then(|value| unlocked.map(|()| value))
}

/// One transaction, tried again while it cannot get a lock. It does not fire the user's event
/// triggers.
pub(super) fn step<T>(
    conn: &mut Conn,
    purpose: &str,
    work: impl Fn(&mut Conn) -> Result<T>,
) -> Result<T> {
    transaction(conn, purpose, |conn| without_event_triggers(conn, &work))
}

fn transaction<T>(
    conn: &mut Conn,
    purpose: &str,
    work: impl Fn(&mut Conn) -> Result<T>,
) -> Result<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let begun = conn.execute(&format!(
            "begin isolation level read committed read write; {PINNED}"
        ));
        let error = match begun
            .and_then(|()| work(conn))
            .and_then(|value| conn.execute("commit").map(|()| value))
        {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        if conn.execute("rollback").is_err() || error.code() != Some(LOCK_NOT_AVAILABLE) {
            return Err(error.context(format!("cannot {purpose}")));
        }
        if Instant::now() > deadline {
            let message = format!("cannot {purpose}: another transaction holds a lock");
            let help =
                "end that transaction (see pg_stat_activity and pg_prepared_xacts), and try again";
            return Err(Error::new(ErrorKind::Failed, message).with_help(help));
        }
        std::thread::sleep(PAUSE);
    }
}

/// Whether this table of the schema `txferry` exists and is ours to read.
pub(super) fn can_read(conn: &mut Conn, table: &str) -> Result<bool> {
    let sql = "select exists (select from pg_catalog.pg_class c join pg_catalog.pg_namespace n on n.oid = relnamespace \
        where nspname = 'txferry' and relname = $1 and pg_catalog.has_schema_privilege(n.oid, 'usage') \
        and pg_catalog.has_table_privilege(c.oid, 'select'))";
    conn.query_one(sql, &[table])?.bool(0)
}

pub(super) fn holds(conn: &mut Conn, condition: &str) -> Result<bool> {
    conn.query_one(&format!("select coalesce({condition}, false)"), &[])?
        .bool(0)
}

/// Runs a function on each relation that a query lists, each in a transaction of its own.
pub(super) fn for_each_relation(
    conn: &mut Conn,
    purpose: &str,
    relations: &str,
    call: &str,
) -> Result<Vec<String>> {
    let listing = expand(
        &format!(
            "select c.oid, c.oid::regclass from pg_class c where {{user relation}} and {relations}"
        ),
        conn.version(),
    );
    let mut names = Vec::new();
    for row in step(conn, "list the tables", |conn| conn.simple(&listing))? {
        let (sql, name) = (
            format!(
                "select {call} from pg_class c where c.oid = {}",
                row.parse::<u32>(0)?
            ),
            row.text(1)?,
        );
        step(conn, &format!("{purpose} {name}"), |conn| {
            conn.execute(&sql)
        })?;
        names.push(name.to_owned());
    }
    Ok(names)
}

/// Returns the tables whose identity it changed.
pub(super) fn fix_identities(conn: &mut Conn) -> Result<Vec<String>> {
    let due = "case when c.relkind = 'r' then (txferry.identity_due(c.oid)).due <> '?' end";
    for_each_relation(
        conn,
        "set the replica identity of",
        due,
        "txferry.fix_identity(c.oid)",
    )
}

pub(super) fn identity_warning(changed: &[String]) -> Option<String> {
    let tables = inspect::some_of(changed);
    (!changed.is_empty())
        .then(|| format!("set REPLICA IDENTITY FULL on {tables}, for want of a usable key; `txferry drop` restores it"))
}

pub(super) fn publication_dropped(name: &str) -> Error {
    Error::failed(format!(
        "the publication txferry_{name} has been dropped, so changes may be missing"
    ))
    .with_help("run `txferry drop`, and start the replication afresh")
}

pub(super) fn trigger_disabled(name: &str) -> Error {
    Error::failed(format!(
        "the event trigger {name} has been disabled, so schema changes may be missing"
    ))
    .with_help(format!(
        "run `alter event trigger {name} enable always` on the source, then `txferry verify`"
    ))
}

pub(super) fn create_trigger(event: &str, function: &str) -> String {
    format!(
        "create event trigger txferry_{function} on {event} execute function txferry.{function}(); \
         alter event trigger txferry_{function} enable always"
    )
}

struct Installer<'a> {
    conn: &'a mut Conn,
    name: &'a str,
    scope: &'a Scope,
}

impl Installer<'_> {
    fn install(&mut self) -> Result<Installed> {
        let triggers = step(self.conn, "install the schema txferry", install_shared)?;
        let mut warnings: Vec<String> = (!triggers)
            .then(|| inspect::NO_TRIGGERS.to_owned())
            .into_iter()
            .collect();
        let (name, scope) = (
            literal(self.name),
            literal(&inspect::scope_json(self.scope)),
        );
        let publication = literal(&format!("txferry_{}", self.name));
        let published =
            format!("exists (select from pg_publication where pubname = {publication})");
        let ready = format!("(select ready from txferry.replications where name = {name})");
        if looking(self.conn, |conn| {
            holds(conn, &format!("{ready} and not {published}"))
        })? {
            return Err(publication_dropped(self.name));
        }
        let known = format!(
            "{ready} and (select scope = {scope} from txferry.replications where name = {name})"
        );
        let is_known = looking(self.conn, |conn| holds(conn, &known))?;
        let reach = if is_known {
            None
        } else {
            Some(self.register(&name, &scope, &publication)?)
        };

        let changed = fix_identities(self.conn)?;
        warnings.extend(identity_warning(&changed));
        if let Some(reach) = reach {
            self.publish(reach, &name, &publication)?;
        }
        // Without the triggers, nothing would tell the target of a table that was published later.
        if triggers || !is_known {
            let row = format!("(select r from txferry.replications r where name = {name})");
            let due = format!(
                "c.relkind = 'r' and c.relpersistence = 'p' and exists (select from txferry.replications r \
                 where r.name = {name} and not txferry.publishes(r.name, c.oid) and {{wants r.scope c.oid}})"
            );
            for_each_relation(
                self.conn,
                "publish",
                &due,
                &format!("txferry.follow_scope({row}, c.oid)"),
            )?;
        }
        let notes = looking(self.conn, |conn| {
            conn.query_one("select 'txferry.notes'::regclass::oid", &[])?
                .parse(0)
        })?;
        Ok(Installed {
            triggers,
            generated_columns: self.conn.version() >= 18,
            notes_table: triggers.then_some(notes),
            warnings,
        })
    }

    /// Records the scope, with the way in which the role's rights let a publication reach it.
    fn register(&mut self, name: &str, scope: &str, publication: &str) -> Result<&'static str> {
        let whole_schemas = self
            .scope
            .include
            .iter()
            .any(|policy| policy.table.is_none());
        let by_schema = self.conn.version() >= 15 && whole_schemas;
        let all = self.scope.include.is_empty() || (whole_schemas && !by_schema);
        step(self.conn, "record the replication", |conn| {
            let is_all = holds(
                conn,
                &format!("(select puballtables from pg_publication where pubname = {publication})"),
            )?;
            // No replication's publication can have this name.
            let probe = r#"create publication "txferry probe" for all tables; drop publication "txferry probe""#;
            let reach = match is_all || ((all || by_schema) && attempt(conn, probe)?) {
                true if is_all || all => "all",
                true => "schemas",
                false => "listed",
            };
            conn.execute(&format!(
                "insert into txferry.replications values ({name}, {scope}, '{reach}') \
                 on conflict (name) do update set (scope, reach, ready) = (excluded.scope, excluded.reach, false)"
            ))?;
            Ok(reach)
        })
    }

    fn publish(&mut self, reach: &str, name: &str, publication: &str) -> Result<()> {
        let quoted = ident(&format!("txferry_{}", self.name));
        let options = if self.conn.version() >= 18 {
            " with (publish_generated_columns = stored)"
        } else {
            ""
        };
        let members = expand(
            &format!(
                "delete from txferry.members where name = {name}; \
                 insert into txferry.members select c.oid, r.name from txferry.replications r, pg_class c \
                 where r.name = {name} and {} and c.relkind in ('r', 'p', 'f', 'v', 'm', 'S') and {{user relation}} \
                 and {{wants r.scope c.oid}} on conflict do nothing; \
                 update txferry.replications set ready = true where name = {name}",
                !self.scope.is_everything()
            ),
            self.conn.version(),
        );
        let schemas: Vec<&str> = self
            .scope
            .include
            .iter()
            .filter(|p| p.table.is_none())
            .map(|p| p.db.as_str())
            .collect();
        step(self.conn, "create the publication", |conn| {
            let all = conn.simple(&format!(
                "select puballtables from pg_publication where pubname = {publication}"
            ))?;
            let all = all.first().map(|row| row.bool(0)).transpose()?;
            match (all, reach) {
                // Within one transaction, so that no change is ever decoded without it.
                (None | Some(false), "all") => conn.execute(&format!(
                    "drop publication if exists {quoted}; create publication {quoted} for all tables{options}"
                ))?,
                (None, _) => conn.execute(&format!("create publication {quoted} for table txferry.notes{options}"))?,
                _ => {}
            }
            for schema in schemas.iter().filter(|_| reach == "schemas") {
                let lacks = format!(
                    "exists (select from pg_namespace n where nspname = {} and not exists \
                     (select from pg_publication p join pg_publication_namespace on pnpubid = p.oid \
                     where pubname = {publication} and pnnspid = n.oid))",
                    literal(schema)
                );
                if holds(conn, &lacks)? {
                    conn.execute(&format!(
                        "alter publication {quoted} add tables in schema {}",
                        ident(schema)
                    ))?;
                }
            }
            conn.execute(&members)
        })
    }
}

/// Makes or updates what all replications share. Returns whether the event triggers are there.
fn install_shared(conn: &mut Conn) -> Result<bool> {
    install_schema(conn)?;
    for (event, function) in TRIGGERS {
        let name = format!("txferry_{function}");
        let state = conn.simple(&format!(
            "select evtenabled from pg_event_trigger where evtname = '{name}'"
        ))?;
        match state.first().map(|row| row.text(0)).transpose()? {
            None if !attempt(conn, &create_trigger(event, function))? => return Ok(false),
            None | Some("A") => {}
            Some(_) => return Err(trigger_disabled(&name)),
        }
    }
    Ok(true)
}

/// What `txferry.installed` knows a set of functions by.
pub(super) fn digest(functions: &str) -> String {
    Sha256::digest(functions)
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

/// Makes the schema `txferry`, or replaces its functions if they are another release's.
pub(super) fn install_schema(conn: &mut Conn) -> Result<()> {
    if let Some(problem) = inspect::foreign_schema(conn)? {
        return Err(Error::failed(problem.problem).with_help(problem.remedy));
    }
    let functions = functions(conn.version());
    let digest = digest(&functions);
    if holds(conn, "to_regnamespace('txferry') is null")? {
        conn.execute("create schema txferry")?;
    }
    if holds(conn, "to_regclass('txferry.installed') is null")? {
        conn.execute(include_str!("../../sql/tables.sql"))?;
    }
    let mut former_format = FORMAT;
    for row in conn.simple("select format from txferry.installed")? {
        former_format = row.parse(0)?;
        crate::record::check_format(former_format)?;
    }
    if !holds(
        conn,
        &format!("(select digest = '{digest}' from txferry.installed)"),
    )? {
        conn.execute(&functions)?;
        conn.execute(include_str!("../../sql/revoke.sql"))?;
        conn.execute(&format!(
            "delete from txferry.installed; insert into txferry.installed values ({FORMAT}, '{digest}')"
        ))?;
    }
    if former_format == 1 && holds(conn, IS_RECORDING)? {
        conn.execute("select txferry.send_since_format_1()")?;
    }
    share_with_owner(conn)
}

/// A transaction that has run DDL holds a lock on the tables. It may be a prepared one, so a later
/// start tries again.
fn share_with_owner(conn: &mut Conn) -> Result<()> {
    if holds(conn, IS_SHARED_WITH_OWNER)? {
        return Ok(());
    }
    match conn.execute(concat!(
        "savepoint sharing;",
        include_str!("../../sql/owner.sql"),
        "release sharing"
    )) {
        Err(error) if error.code() == Some(LOCK_NOT_AVAILABLE) => {
            conn.execute("rollback to sharing")
        }
        outcome => outcome,
    }
}
