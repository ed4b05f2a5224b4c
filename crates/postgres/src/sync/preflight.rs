//! What is checked before anything is changed. `run` refuses on the errors, and `doctor` lists
//! everything.

use txferry_core::{Error, Result, Scope, Stop};
use txferry_job::{Finding, Severity};
use txferry_pgschema::{Schema, Settings, install as catalog};
use txferry_pgwire::Conn;

use crate::server::session;
use crate::state::store;
use crate::sync::snapshot;

const MAX_NAMED: usize = 10;

fn error(problem: impl Into<String>, remedy: impl Into<String>) -> Finding {
    Finding::new(Severity::Error, problem, remedy)
}

/// Fails if any finding is an error, naming them all.
pub fn refuse(findings: &[Finding]) -> Result<()> {
    let errors: Vec<_> = findings
        .iter()
        .filter(|finding| finding.severity == Severity::Error)
        .collect();
    let joined = |text: fn(&Finding) -> &str| {
        let mut texts: Vec<_> = errors
            .iter()
            .take(MAX_NAMED)
            .map(|finding| text(finding))
            .collect();
        texts.dedup();
        texts.join("; ")
    };
    if errors.is_empty() {
        return Ok(());
    }
    Err(Error::failed(joined(|finding| &finding.problem))
        .with_note("nothing was changed on either server; `txferry doctor` lists every problem")
        .with_help(joined(|finding| &finding.remedy)))
}

/// Whether these are two databases, the right way round.
pub fn ends(source: &mut Conn, target: &mut Conn) -> Result<Vec<Finding>> {
    // A copy of a cluster has the same identifier, so it is a lock that tells whether they are one.
    let token = txferry_stream::payload::Time::now().0.to_string();
    source.query("select pg_advisory_lock($1::int8)", &[&token])?;
    let is_same = !target
        .query_one("select pg_try_advisory_xact_lock($1::int8)", &[&token])?
        .bool(0)?;
    source.query("select pg_advisory_unlock($1::int8)", &[&token])?;
    if is_same {
        return Ok(vec![error(
            "--from and --to are the same database",
            "give --to another database",
        )]);
    }
    if store::sources(source)?.contains(&session::identity(target)?) {
        return Ok(vec![error(
            "--from is the target of a replication whose source is --to, so the two look swapped",
            "swap them; to replicate the other way on purpose, first run `txferry drop` on the old replication",
        )]);
    }
    Ok(Vec::new())
}

/// The source's settings and rights, and what a scope would alter or leave out there.
pub fn source(conn: &mut Conn, scope: &Scope) -> Result<Vec<Finding>> {
    let sql = "select current_setting('wal_level'), pg_is_in_recovery(),
                      (select count(*) from pg_replication_slots) >= current_setting('max_replication_slots')::int,
                      (select count(*) from pg_stat_replication) >= current_setting('max_wal_senders')::int";
    let row = conn.query_one(sql, &[])?;
    let raise = |setting: &str| format!("raise {setting} on the source, and restart it");
    let checks = [
        (
            row.text(0)? != "logical",
            format!("the source's wal_level is {}, not logical", row.text(0)?),
            "run on the source: ALTER SYSTEM SET wal_level = logical; then restart it".to_owned(),
        ),
        (
            row.bool(1)?,
            "the source is a standby".to_owned(),
            "give --from the primary".to_owned(),
        ),
        (
            row.bool(2)?,
            "the source has no free replication slot".to_owned(),
            raise("max_replication_slots"),
        ),
        (
            row.bool(3)?,
            "the source has no free walsender".to_owned(),
            raise("max_wal_senders"),
        ),
    ];
    let failed = checks.into_iter().filter(|(is_wrong, ..)| *is_wrong);
    let mut findings: Vec<_> = failed
        .map(|(_, problem, remedy)| error(problem, remedy))
        .collect();
    findings.extend(release(conn)?);
    findings.extend(self::scope(conn, scope)?);
    Ok(findings)
}

/// The known faults of the source's minor release.
pub fn release(conn: &mut Conn) -> Result<Option<Finding>> {
    Ok(crate::server::releases::known_faults(
        conn.query_one("select current_setting('server_version_num')", &[])?
            .parse(0)?,
    ))
}

pub fn scope(conn: &mut Conn, scope: &Scope) -> Result<Vec<Finding>> {
    let finding = |found: catalog::Problem| {
        let severity = match (found.fatal, found.alters_source) {
            (true, _) => Severity::Error,
            (false, true) => Severity::Note,
            (false, false) => Severity::Warning,
        };
        Finding {
            severity,
            problem: found.problem,
            remedy: found.remedy,
        }
    };
    Ok(catalog::inspect(conn, scope)?
        .into_iter()
        .map(finding)
        .collect())
}

/// Whether the target can take a first copy of `schema`.
pub fn target(conn: &mut Conn, schema: &Schema, stop: &Stop) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    if conn.query_one("select pg_is_in_recovery()", &[])?.bool(0)? {
        findings.push(error(
            "the target is a standby",
            "give --to a server that takes writes",
        ));
    }
    if conn
        .execute("select set_config('session_replication_role', 'replica', true)")
        .is_err()
    {
        findings.push(error(
            "the target's role may not set session_replication_role, which keeps triggers from firing twice",
            "connect as a superuser, or run on the target: GRANT SET ON PARAMETER session_replication_role TO that role",
        ));
    }
    if !conn
        .query_one(
            "select has_database_privilege(current_database(), 'create')",
            &[],
        )?
        .bool(0)?
    {
        findings.push(error(
            "the target's role may not create schemas",
            "run on the target: GRANT CREATE ON DATABASE … TO that role",
        ));
    }
    let version = conn.version();
    let settings = Settings {
        source_version: version,
        target_version: version,
        ..Settings::default()
    };
    let present = Schema::new(snapshot::read_present(conn, stop)?, settings);
    let clashes: Vec<_> = schema
        .clashes(&present)
        .iter()
        .map(ToString::to_string)
        .collect();
    if !clashes.is_empty() {
        findings.push(error(
            format!("the target already has {}", catalog::some_of(&clashes)),
            "give --to an empty database, drop these there, or leave them out with --exclude",
        ));
    }
    let roles = missing(conn, "select rolname from pg_roles", schema.roles_needed())?;
    if !roles.is_empty() {
        let remedy = "create them there (pg_dumpall --roles-only prints them), or use --map-role or --no-owner";
        findings.push(error(
            format!("the target lacks the roles {}", catalog::some_of(&roles)),
            remedy,
        ));
    }
    let extensions = missing(
        conn,
        "select name from pg_available_extensions",
        schema.extensions_needed(),
    )?;
    if !extensions.is_empty() {
        let problem = format!(
            "the target lacks the extensions {}",
            catalog::some_of(&extensions)
        );
        findings.push(error(
            problem,
            "install their packages on the target's server",
        ));
    }
    findings.extend(background_workers(conn, schema)?);
    Ok(findings)
}

/// Extensions whose workers act on a database by themselves.
fn background_workers(conn: &mut Conn, schema: &Schema) -> Result<Vec<Finding>> {
    let extensions = schema.extensions_needed();
    let mut findings = Vec::new();
    if !extensions.contains("pg_cron") && !extensions.contains("pg_partman") {
        return Ok(findings);
    }
    // Only some roles may see these settings, and the view leaves them out for the others.
    let sql = "select (select setting from pg_settings where name = 'cron.database_name') = current_database(),
                      current_setting('is_superuser'),
                      (select current_database() = any (regexp_split_to_array(setting, '\\s*,\\s*'))
                       from pg_settings where name = 'pg_partman_bgw.dbname')";
    let row = conn.query_one(sql, &[])?;
    if extensions.contains("pg_cron") {
        findings.push(if row.opt(0) == Some("f") || (row.opt(0).is_none() && row.bool(1)?) {
            error(
                "pg_cron is not set up for this database on the target's server",
                "add pg_cron to its shared_preload_libraries, set cron.database_name, and restart it",
            )
        } else {
            let problem = "pg_cron's jobs are kept inactive on the target";
            Finding::new(Severity::Note, problem, "nothing: `txferry cutover` activates them")
        });
    }
    if extensions.contains("pg_partman") && row.opt(2) == Some("t") {
        findings.push(Finding::new(
            Severity::Warning,
            "pg_partman's background worker would make and drop partitions on the target by itself",
            "leave this database out of the target's pg_partman_bgw.dbname until the cutover",
        ));
    }
    Ok(findings)
}

fn missing(
    conn: &mut Conn,
    sql: &str,
    mut needed: std::collections::BTreeSet<String>,
) -> Result<Vec<String>> {
    if !needed.is_empty() {
        conn.query(sql, &[])?
            .iter()
            .filter_map(|row| row.opt(0))
            .for_each(|name| _ = needed.remove(name));
    }
    Ok(needed.into_iter().collect())
}
