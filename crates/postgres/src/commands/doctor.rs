//! `txferry doctor`: every check that `run` makes before it starts, and a few more. It changes
//! nothing, and goes on past each problem, so that one call lists them all.

use txferry_core::Result;
use txferry_job::{Finding, Findings, Job, Severity};
use txferry_pgschema::{Record, Roles, Schema};
use txferry_pgwire::sqlstate::INSUFFICIENT_PRIVILEGE;
use txferry_pgwire::{Conn, ConnInfo};
use txferry_stream::setup::{Setup, check_source};

use crate::commands::cutover::handover;
use crate::commands::run::Options;
use crate::commands::{availability, policy, trust};
use crate::server::session;
use crate::state::fence::WriteFence;
use crate::state::seal;
use crate::state::slot::{self, Slot};
use crate::state::store::{self, Stored};
use crate::sync::preflight::Held;
use crate::sync::{bootstrap, preflight, rehearsal, snapshot};

/// The remedy for a check that has failed with an error that brings no help of its own.
const SEE_LOG: &str = "see the server's log";

pub fn doctor(
    job: &Job,
    from: &ConnInfo,
    to: &ConnInfo,
    options: &Options,
) -> Result<Vec<Finding>> {
    let mut found = Findings::default();
    let mut source = found.attempt(SEE_LOG, |_| session::source(from, &job.stop))?;
    let mut target = found.attempt(SEE_LOG, |_| session::target(to, &job.stop))?;
    if let (Some(source), Some(target)) = (&mut source, &mut target) {
        // If the ends are mixed up, all other findings would mislead.
        let mixed_up = preflight::ends(source, target)?;
        if !mixed_up.is_empty() {
            return Ok(mixed_up);
        }
    }
    let mut stored = None;
    if let Some(target) = &mut target {
        let read = found.attempt(SEE_LOG, |_| store::read(target, &job.name))?;
        stored = read.flatten();
    }

    let mut planned = None;
    if let Some(source) = &mut source {
        found.check(SEE_LOG, replication_right(job, from, source))?;
        found.check(SEE_LOG, source_state(source, &job.name))?;
        found.check(SEE_LOG, availability::of_source(source))?;
        match &stored {
            Some(stored) => {
                found.check(SEE_LOG, existing_replication(job, from, source, stored))?
            }
            None => planned = check_new_source(&mut found, job, source, target.as_ref())?,
        }
    }
    if let Some(target) = &mut target {
        found.check(SEE_LOG, availability::of_target(target))?;
        if stored.is_none() {
            found.check(SEE_LOG, check_new_target(job, to, target, planned, options))?;
        }
        if let Some(source) = &mut source {
            found.check(
                SEE_LOG,
                database_differences(source, target, &options.roles),
            )?;
        }
    }
    Ok(found.0)
}

/// What a first copy would start from.
struct Planned {
    setup: Setup,
    records: Vec<Record>,
}

fn warning(problem: impl Into<String>, remedy: &str) -> Finding {
    Finding::new(Severity::Warning, problem, remedy)
}

fn note(problem: impl Into<String>, remedy: &str) -> Finding {
    Finding::new(Severity::Note, problem, remedy)
}

/// Checks the source for a replication that has not been set up. Returns `None` if its schema
/// cannot be read.
fn check_new_source(
    found: &mut Findings,
    job: &Job,
    source: &mut Conn,
    target: Option<&Conn>,
) -> Result<Option<Planned>> {
    found.check(SEE_LOG, preflight::source(source, &job.scope, None))?;
    let planned = found.attempt(SEE_LOG, |_| bootstrap::plan(job, source))?;
    // If the target is out of reach, a slot of this name may well be this replication's own.
    if let Some(setup) = &planned
        && target.is_some()
    {
        found.attempt(SEE_LOG, |_| {
            bootstrap::check_name_is_free(source, setup, &job.name)
        })?;
    }
    let records = found.attempt(SEE_LOG, |_| snapshot::read_present(source, &job.stop))?;
    let both = planned.zip(records);
    Ok(both.map(|(setup, records)| Planned { setup, records }))
}

/// Checks the target for a replication that has not been set up.
fn check_new_target(
    job: &Job,
    to: &ConnInfo,
    target: &mut Conn,
    planned: Option<Planned>,
    options: &Options,
) -> Result<Vec<Finding>> {
    let Some(Planned { mut setup, records }) = planned else {
        return preflight::target_rights(target);
    };
    setup.set_roles(&options.roles);
    setup.rows_only = options.rows_only;
    let schema = Schema::new(records, setup.settings(target.version()));
    let schema = store::states(target, &job.name)?.leave_out(&schema);
    let mut findings = preflight::target(target, &schema, Held::Only(&[]), &job.stop)?;
    // The rehearsal would only find the same errors again.
    if preflight::refuse(&findings).is_ok() {
        let conn = session::target(to, &job.stop)?;
        findings.extend(rehearsal::rehearse(conn, &setup, &schema)?);
    }
    Ok(findings)
}

/// Tries to open a replication connection. The role's attributes cannot tell whether it may, since
/// managed servers grant that right in other ways.
fn replication_right(job: &Job, from: &ConnInfo, source: &mut Conn) -> Result<Vec<Finding>> {
    let row = source.query_one("select quote_ident(current_user)", &[])?;
    let role = row.text(0)?;
    match session::replication(from, &job.stop) {
        Ok(_) => Ok(Vec::new()),
        Err(error) if error.code() == Some(INSUFFICIENT_PRIVILEGE) => {
            let problem = "the source's role may not open a replication connection";
            let remedy = format!(
                "run on the source: ALTER ROLE {role} REPLICATION; on RDS, grant it rds_replication"
            );
            Ok(vec![Finding::new(Severity::Error, problem, remedy)])
        }
        Err(error) => Err(error),
    }
}

/// Looks for WAL that is kept without limit, for old transactions, and for a write fence.
fn source_state(conn: &mut Conn, name: &str) -> Result<Vec<Finding>> {
    let sql = "
        select current_setting('max_slot_wal_keep_size') = '-1',
               (select string_agg(gid, ', ') from pg_prepared_xacts
                where prepared < now() - interval '1 minute'),
               (select string_agg(pid::text, ', ') from pg_stat_activity
                where backend_xid is not null and xact_start < now() - interval '1 minute')";
    let row = conn.query_one(sql, &[])?;
    let mut findings = Vec::new();
    if row.bool(0)? {
        findings.push(note(
            "while txferry is stopped, its slot makes the source keep WAL without limit",
            "watch `txferry status`, or set max_slot_wal_keep_size; end the replication with \
             `txferry drop`",
        ));
    }
    if let Some(gids) = row.opt(1) {
        findings.push(old_transactions("the prepared transactions", gids));
    }
    if let Some(pids) = row.opt(2) {
        findings.push(old_transactions("the transactions of the processes", pids));
    }
    // A role that may not read the fence's state gets no finding about it.
    if WriteFence::of(name).is_permanent(conn).unwrap_or(false) {
        findings.push(warning(
            "a cutover has blocked the source's writes",
            "`txferry cutover --undo` lifts that",
        ));
    }
    Ok(findings)
}

fn old_transactions(kind: &str, names: &str) -> Finding {
    warning(
        format!("a first copy or a cutover would wait for {kind} {names}, open for over a minute"),
        "commit them or roll them back",
    )
}

/// Checks the source for a replication that has been set up already.
fn existing_replication(
    job: &Job,
    from: &ConnInfo,
    source: &mut Conn,
    stored: &Stored,
) -> Result<Vec<Finding>> {
    let setup = &stored.setup;
    check_source(&job.name, setup, &session::identity(source)?)?;
    if stored.copied {
        let slot = Slot::of(&setup.source, &job.name);
        let Some(state) = slot.state(source)?.filter(|state| !state.lost) else {
            return Err(slot::gap(format!(
                "the source no longer has the replication slot {}",
                slot.name
            )));
        };
        seal::expect_installed(source, &job.name, setup)?;
        trust::expect_trusted(job, from, source, stored, &state)?;
    }
    let has_no_policy = job.scope.is_everything();
    let scope = if has_no_policy {
        &setup.scope
    } else {
        &job.scope
    };
    let mut findings = preflight::scope(source, scope)?;
    if let Some(finding) = preflight::release(source)? {
        findings.push(finding);
    }
    if has_no_policy && policy::would_widen(setup).is_some() {
        findings.push(warning(
            "without --policy and --exclude, `txferry run` will widen this replication to the \
             whole database",
            "give `run` the same ones as before, or --lock-policy once, unless that is meant",
        ));
    }
    if stored.cutover.is_some() {
        let refusal = handover::refusal();
        findings.push(warning(
            refusal.to_string(),
            refusal.help().unwrap_or_default(),
        ));
    }
    findings.push(note(
        format!("the replication {:?} exists already", job.name),
        "nothing: `txferry run` goes on where it stopped",
    ));
    Ok(findings)
}

/// What belongs to a database itself or to its server, and so is not carried.
struct DatabaseProperties {
    encoding: String,
    locale: String,
    owner: String,
    privileges: String,
    can_prepare: bool,
    /// Whether an ordinary role other than txferry's owns anything there.
    has_users_objects: bool,
    version: u32,
}

impl DatabaseProperties {
    fn read(conn: &mut Conn) -> Result<Self> {
        // Going through JSON serves for the columns that only some versions have.
        let sql = "
            select pg_encoding_to_char(encoding),
                   concat_ws(' ', datcollate, nullif(datctype, datcollate),
                             to_jsonb(d) ->> 'daticulocale', to_jsonb(d) ->> 'datlocale'),
                   pg_get_userbyid(datdba),
                   coalesce(datacl::text, 'the default'),
                   current_setting('max_prepared_transactions')::int > 0,
                   exists (select from pg_shdepend join pg_roles r on r.oid = refobjid
                           where dbid = d.oid and deptype = 'o' and not rolsuper
                             and rolname <> current_user)
            from pg_database d where datname = current_database()";
        let row = conn.query_one(sql, &[])?;
        Ok(Self {
            encoding: row.text(0)?.to_owned(),
            locale: row.text(1)?.to_owned(),
            owner: row.text(2)?.to_owned(),
            privileges: row.text(3)?.to_owned(),
            can_prepare: row.bool(4)?,
            has_users_objects: row.bool(5)?,
            version: conn.version(),
        })
    }
}

/// Names the [`DatabaseProperties`] that differ in a way that matters.
fn database_differences(
    source: &mut Conn,
    target: &mut Conn,
    roles: &Roles,
) -> Result<Vec<Finding>> {
    let source = DatabaseProperties::read(source)?;
    let target = DatabaseProperties::read(target)?;
    let mut findings = Vec::new();
    let mut compare = |what: &str, expected: &str, actual: &str, remedy: &str| {
        if expected != actual {
            let problem = format!(
                "the database's {what} is {expected} on the source and {actual} on the target"
            );
            findings.push(warning(problem, remedy));
        }
    };
    // UTF8 can hold the text of any other encoding, but not the arbitrary bytes of SQL_ASCII.
    if target.encoding != "UTF8" || source.encoding == "SQL_ASCII" {
        let remedy =
            "text that the target cannot hold stops the load: create it with the same encoding";
        compare("encoding", &source.encoding, &target.encoding, remedy);
    }
    let remedy =
        "text will sort differently: if that matters, create the target with the same locale";
    compare("locale", &source.locale, &target.locale, remedy);
    if !roles.no_owner {
        let expected = roles.on_target(&source.owner);
        let remedy = "run on the target: ALTER DATABASE … OWNER TO …";
        compare("owner", expected, &target.owner, remedy);
    }
    if *roles == Roles::default() {
        let what = "list of privileges";
        let remedy = "repeat GRANT and REVOKE … ON DATABASE on the target";
        compare(what, &source.privileges, &target.privileges, remedy);
    }
    if roles.no_owner && source.has_users_objects {
        findings.push(warning(
            "with --no-owner, the functions and checks of the source's users run with the rights of txferry's role on the target",
            "trust those users with that role, or use --map-role to a role without rights",
        ));
    }
    if source.can_prepare && !target.can_prepare {
        findings.push(note(
            "the target cannot prepare transactions, so prepared ones will arrive at their commit",
            "nothing, or raise max_prepared_transactions on the target",
        ));
    }
    if target.version < source.version {
        let problem = format!(
            "the target, PostgreSQL {}, is older than the source, {}",
            target.version, source.version
        );
        let remedy = "use no feature that the target lacks, or upgrade it";
        findings.push(warning(problem, remedy));
    }
    Ok(findings)
}
