//! The checks that come before anything is changed. `run` refuses to start if one finds an error,
//! and `doctor` lists all that they find.

mod rights;

use std::collections::BTreeSet;

use txferry_core::{Error, Result, Scope, Stop};
use txferry_job::{Finding, Severity};
use txferry_pgschema::{Record, Schema, Settings, install};
use txferry_pgwire::Conn;
use txferry_stream::payload::Time;

pub use self::rights::target_rights;
use crate::server::{releases, session};
use crate::state::fence::WriteFence;
use crate::state::slot::Slot;
use crate::state::store;
use crate::sync::{own_schema, snapshot};

/// Fails if any finding is an error, naming the first few.
pub fn refuse(findings: &[Finding]) -> Result<()> {
    const MAX_NAMED: usize = 10;
    let errors: Vec<&Finding> = findings
        .iter()
        .filter(|finding| finding.severity == Severity::Error)
        .take(MAX_NAMED)
        .collect();
    if errors.is_empty() {
        return Ok(());
    }
    let problems = join_without_repeats(errors.iter().map(|error| error.problem.as_str()));
    let remedies = join_without_repeats(errors.iter().map(|error| error.remedy.as_str()));
    Err(Error::failed(problems)
        .with_note("nothing was changed on either server; `txferry doctor` lists every problem")
        .with_help(remedies))
}

fn join_without_repeats<'a>(texts: impl Iterator<Item = &'a str>) -> String {
    let mut texts: Vec<&str> = texts.collect();
    texts.dedup();
    texts.join("; ")
}

fn error(problem: impl Into<String>, remedy: impl Into<String>) -> Finding {
    Finding::new(Severity::Error, problem, remedy)
}

/// Checks that these are two databases, and that they are the right way round.
pub fn ends(source: &mut Conn, target: &mut Conn, name: &str) -> Result<Vec<Finding>> {
    let ends = Ends::read(source, target)?;
    if ends.are_same {
        return Ok(vec![error(
            "--from and --to are the same database",
            "give --to another database",
        )]);
    }
    let mut findings = Vec::new();
    if !ends.may_identify_source {
        findings.push(rights::cannot_identify(source, "source")?);
    }
    if !ends.may_identify_target {
        findings.push(rights::cannot_identify(target, "target")?);
    }
    if !findings.is_empty() {
        return Ok(findings);
    }
    if are_swapped(source, target, name)? {
        return Ok(vec![error(
            "--from is the target of a replication whose source is --to, so the two look swapped",
            "swap them; to replicate the other way on purpose, first run `txferry drop` on the \
             old replication",
        )]);
    }
    Ok(Vec::new())
}

/// A replication and its way back have the same name, and are the only two that may face each
/// other. Their cutover sees to it that only one of them loads.
fn are_swapped(source: &mut Conn, target: &mut Conn, name: &str) -> Result<bool> {
    let mut opposite = store::sources(source)?;
    if !opposite.is_empty() {
        let identity = session::identity(target)?;
        opposite.retain(|(_, source)| *source == identity);
    }
    if opposite.is_empty() || opposite.iter().any(|(other, _)| other != name) {
        return Ok(!opposite.is_empty());
    }
    let identity = session::identity(source)?;
    let Some(stored) = store::read(target, name)?.filter(|stored| stored.setup.source == identity)
    else {
        return Ok(true);
    };
    let is_way_back = WriteFence::of(name).guards_way_back_from(target, &identity)?;
    Ok(stored.reversal.is_none() && !is_way_back)
}

/// What each start asks of the two ends, in few round trips.
struct Ends {
    are_same: bool,
    may_identify_source: bool,
    may_identify_target: bool,
}

impl Ends {
    /// A physical copy of a cluster has the same identifier as the original, so that cannot tell.
    /// Two sessions are in the same database only if one's advisory lock blocks the other.
    fn read(source: &mut Conn, target: &mut Conn) -> Result<Ends> {
        const MAY_IDENTIFY: &str = "has_function_privilege('pg_control_system()', 'execute')";
        let key = Time::now().0.to_string();
        let lock = format!("select {MAY_IDENTIFY}, pg_advisory_lock($1::int8)");
        let on_source = source.query_one(&lock, &[&key])?;
        let try_lock = format!("select {MAY_IDENTIFY}, pg_try_advisory_xact_lock($1::int8)");
        let on_target = target.query_one(&try_lock, &[&key])?;
        source.query("select pg_advisory_unlock($1::int8)", &[&key])?;
        Ok(Ends {
            are_same: !on_target.bool(1)?,
            may_identify_source: on_source.bool(0)?,
            may_identify_target: on_target.bool(0)?,
        })
    }
}

/// Checks the source's settings and rights, and says what a scope would alter or leave out there.
/// `replaced` is a slot that is dropped before the new one is made.
pub fn source(conn: &mut Conn, scope: &Scope, replaced: Option<&Slot>) -> Result<Vec<Finding>> {
    let mut findings = decoding_prerequisites(conn, replaced)?;
    if let Some(finding) = release(conn)? {
        findings.push(finding);
    }
    findings.extend(self::scope(conn, scope)?);
    Ok(findings)
}

pub fn decoding_prerequisites(conn: &mut Conn, replaced: Option<&Slot>) -> Result<Vec<Finding>> {
    let sql = "
        select current_setting('wal_level'),
               pg_is_in_recovery(),
               (select count(*) from pg_replication_slots where slot_name <> $1)
                 >= current_setting('max_replication_slots')::int,
               (select count(*) from pg_stat_replication)
                 >= current_setting('max_wal_senders')::int";
    let row = conn.query_one(sql, &[replaced.map_or("", |slot| &slot.name)])?;
    let wal_level = row.text(0)?;
    let is_standby = row.bool(1)?;
    let lacks_slot = row.bool(2)?;
    let lacks_walsender = row.bool(3)?;

    let mut findings = Vec::new();
    if wal_level != "logical" {
        findings.push(error(
            format!("the source's wal_level is {wal_level}, not logical"),
            "run on the source: ALTER SYSTEM SET wal_level = logical; then restart it",
        ));
    }
    if is_standby {
        findings.push(error("the source is a standby", "give --from the primary"));
    }
    if lacks_slot {
        findings.push(error(
            "the source has no free replication slot",
            "raise max_replication_slots on the source, and restart it",
        ));
    }
    if lacks_walsender {
        findings.push(error(
            "the source has no free walsender",
            "raise max_wal_senders on the source, and restart it",
        ));
    }
    Ok(findings)
}

/// The known faults of the source's minor release.
pub fn release(conn: &mut Conn) -> Result<Option<Finding>> {
    let row = conn.query_one("select current_setting('server_version_num')", &[])?;
    Ok(releases::known_faults(row.parse(0)?))
}

/// What replicating a scope would alter or leave out on the source, and what forbids it.
pub fn scope(conn: &mut Conn, scope: &Scope) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    for found in install::inspect(conn, scope)? {
        let severity = if found.fatal {
            Severity::Error
        } else if found.alters_source {
            Severity::Note
        } else {
            Severity::Warning
        };
        findings.push(Finding::new(severity, found.problem, found.remedy));
    }
    Ok(findings)
}

/// What a target may have before a copy.
#[derive(Clone, Copy)]
pub enum Held<'a> {
    /// Only these objects, which an unfinished copy has made.
    Only(&'a [Record]),
    /// Anything, which is to be reconciled.
    Anything,
}

/// Checks that the target can take a first copy of `schema`.
pub fn target(conn: &mut Conn, schema: &Schema, held: Held, stop: &Stop) -> Result<Vec<Finding>> {
    let mut findings = target_rights(conn)?;
    if schema.settings().rows_only {
        findings.extend(own_tables(conn, schema, held)?);
        return Ok(findings);
    }
    if let Held::Only(records) = held {
        let made = Schema::new(records.iter().cloned(), Settings::default());
        let made = BTreeSet::from_iter(made.records().filter_map(|record| made.name(record.id())));
        let mut clashes = name_clashes(conn, schema, stop)?;
        clashes.retain(|name| !made.contains(name));
        if !clashes.is_empty() {
            findings.push(error(
                format!("the target already has {}", install::some_of(&clashes)),
                "give --to an empty database, drop these there, or leave them out with --exclude; \
                 if the target is a copy of the source, --reconcile makes it equal; if its schema \
                 is its own, use --rows-only",
            ));
        }
    }
    let roles = missing(conn, "select rolname from pg_roles", schema.roles_needed())?;
    if !roles.is_empty() && schema.settings().carries_roles {
        findings.extend(rights::to_make_roles(conn)?);
    } else if !roles.is_empty() {
        findings.push(error(
            format!("the target lacks the roles {}", install::some_of(&roles)),
            "add --roles, create them there (pg_dumpall --roles-only prints them), or use \
             --map-role or --no-owner",
        ));
    }
    let list_extensions = "select name from pg_available_extensions";
    let extensions = missing(conn, list_extensions, schema.extensions_needed())?;
    if !extensions.is_empty() {
        let names = install::some_of(&extensions);
        findings.push(error(
            format!("the target lacks the extensions {names}"),
            "install their packages on the target's server",
        ));
    }
    findings.extend(rights::to_make(conn, schema)?);
    findings.extend(background_workers(conn, schema)?);
    Ok(findings)
}

/// Checks the tables of a target whose schema is its owner's.
fn own_tables(conn: &mut Conn, schema: &Schema, held: Held) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    for (table, reason) in own_schema::misfits(conn, schema, schema.tables())? {
        findings.push(error(
            format!("{table}: {reason}"),
            "give the target each table with the source's columns, or leave it out with --exclude \
             or `txferry skip`",
        ));
    }
    findings.extend(rights::to_write(conn, schema)?);
    if findings.is_empty() && matches!(held, Held::Only(_)) {
        let tables = own_schema::tables_with_rows(conn, schema)?;
        if !tables.is_empty() {
            findings.push(error(
                format!("the target has rows in {}", install::some_of(&tables)),
                "empty them, or add --reconcile to make them equal to the source's",
            ));
        }
    }
    Ok(findings)
}

/// The objects of `schema` whose names are taken on the target.
fn name_clashes(conn: &mut Conn, schema: &Schema, stop: &Stop) -> Result<Vec<String>> {
    let settings = Settings {
        source_version: conn.version(),
        target_version: conn.version(),
        ..Settings::default()
    };
    let present = Schema::new(snapshot::read_present(conn, stop)?, settings);
    let clashes = schema.clashes(&present);
    Ok(clashes.iter().map(ToString::to_string).collect())
}

/// Those of the `needed` names that the query `list_names` does not return.
fn missing(conn: &mut Conn, list_names: &str, mut needed: BTreeSet<String>) -> Result<Vec<String>> {
    if needed.is_empty() {
        return Ok(Vec::new());
    }
    for row in conn.query(list_names, &[])? {
        if let Some(name) = row.opt(0) {
            needed.remove(name);
        }
    }
    Ok(needed.into_iter().collect())
}

/// Checks the target's setup of the extensions whose workers act on a database by themselves.
fn background_workers(conn: &mut Conn, schema: &Schema) -> Result<Vec<Finding>> {
    let extensions = schema.extensions_needed();
    let needs_cron = extensions.contains("pg_cron");
    let needs_partman = extensions.contains("pg_partman");
    let mut findings = Vec::new();
    if !needs_cron && !needs_partman {
        return Ok(findings);
    }
    // Only some roles may see these settings. For the others, pg_settings leaves them out.
    let sql = r"
        select (select setting = current_database()
                from pg_settings where name = 'cron.database_name'),
               current_setting('is_superuser'),
               (select current_database() = any (regexp_split_to_array(setting, '\s*,\s*'))
                from pg_settings where name = 'pg_partman_bgw.dbname')";
    let row = conn.query_one(sql, &[])?;
    let is_superuser = row.bool(1)?;
    let cron_is_not_set_up = match row.opt(0) {
        Some(serves_this_database) => serves_this_database == "f",
        // A superuser would see the setting if pg_cron were loaded.
        None => is_superuser,
    };
    let partman_serves_this_database = row.opt(2) == Some("t");

    if needs_cron && cron_is_not_set_up {
        findings.push(error(
            "pg_cron is not set up for this database on the target's server",
            "add pg_cron to its shared_preload_libraries, set cron.database_name, and restart it",
        ));
    } else if needs_cron {
        findings.push(Finding::new(
            Severity::Note,
            "pg_cron's jobs are kept inactive on the target",
            "nothing: `txferry cutover` activates them",
        ));
    }
    if needs_partman && partman_serves_this_database {
        findings.push(Finding::new(
            Severity::Warning,
            "pg_partman's background worker would make and drop partitions on the target by itself",
            "leave this database out of the target's pg_partman_bgw.dbname until the cutover",
        ));
    }
    Ok(findings)
}
