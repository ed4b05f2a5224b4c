//! `txferry doctor`: every check that `run` makes before it starts, and a few more. It changes
//! nothing, and goes on past each problem, so that one call lists them all.

use txferry_core::{Error, Result};
use txferry_job::{Finding, Findings, Job, Severity};
use txferry_pgschema::{Roles, Schema, Settings};
use txferry_pgwire::sqlstate::INSUFFICIENT_PRIVILEGE;
use txferry_pgwire::{Conn, ConnInfo};
use txferry_stream::setup::check_source;

use crate::server::session;
use crate::state::fence::WriteFence;
use crate::state::slot::Slot;
use crate::state::store::{self, Stored};
use crate::sync::{bootstrap, preflight, snapshot};

pub fn doctor(job: &Job, from: &ConnInfo, to: &ConnInfo, roles: &Roles) -> Result<Vec<Finding>> {
    const SEE_LOG: &str = "see the server's log";
    let (name, stop) = (&job.name, &job.stop);
    let mut found = Findings::default();
    let mut source = found.attempt(SEE_LOG, |_| session::source(from, stop))?;
    let mut target = found.attempt(SEE_LOG, |_| session::target(to, stop))?;
    if let (Some(source), Some(target)) = (&mut source, &mut target) {
        let mixed_up = preflight::ends(source, target)?;
        if !mixed_up.is_empty() {
            return Ok(mixed_up);
        }
    }
    let stored = found
        .attempt(SEE_LOG, |_| {
            target
                .as_mut()
                .map(|target| store::read(target, name))
                .transpose()
        })?
        .flatten()
        .flatten();
    let mut settings = Settings {
        scope: job.scope.clone(),
        roles: roles.clone(),
        ..Settings::default()
    };
    let mut records = Vec::new();
    if let Some(source) = &mut source {
        settings.source_version = source.version();
        found.check(SEE_LOG, may_replicate(job, from, source))?;
        found.check(SEE_LOG, source_settings(source, name))?;
        match &stored {
            Some(stored) => found.check(SEE_LOG, existing(job, source, stored))?,
            None => {
                found.check(SEE_LOG, preflight::source(source, &job.scope))?;
                let planned = found
                    .attempt(SEE_LOG, |_| bootstrap::plan(job, source))?
                    .filter(|_| target.is_some());
                found.attempt(SEE_LOG, |_| {
                    planned
                        .map(|setup| bootstrap::check_name_is_free(source, &setup, name))
                        .transpose()
                })?;
                records = found
                    .attempt(SEE_LOG, |_| snapshot::read_present(source, stop))?
                    .unwrap_or_default();
            }
        }
    }
    if let Some(target) = &mut target {
        settings.target_version = target.version();
        if stored.is_none() {
            found.check(
                SEE_LOG,
                preflight::target(target, &Schema::new(records, settings), stop),
            )?;
        }
        if let Some(source) = &mut source {
            found.check(SEE_LOG, unlike(source, target, roles))?;
        }
    }
    Ok(found.0)
}

/// Managed servers grant replication without the role attribute, so it is tried.
fn may_replicate(job: &Job, from: &ConnInfo, source: &mut Conn) -> Result<Vec<Finding>> {
    let role = source.query_one("select quote_ident(current_user)", &[])?;
    let remedy = format!(
        "run on the source: ALTER ROLE {} REPLICATION; on RDS, grant it rds_replication",
        role.text(0)?
    );
    match session::replication(from, &job.stop) {
        Err(error) if error.code() == Some(INSUFFICIENT_PRIVILEGE) => Ok(vec![Finding::new(
            Severity::Error,
            "the source's role may not open a replication connection",
            remedy,
        )]),
        outcome => outcome.map(|_| Vec::new()),
    }
}

fn source_settings(conn: &mut Conn, name: &str) -> Result<Vec<Finding>> {
    let sql = "select current_setting('max_slot_wal_keep_size') = '-1',
                      (select string_agg(gid, ', ') from pg_prepared_xacts where prepared < now() - interval '1 minute'),
                      (select string_agg(pid::text, ', ') from pg_stat_activity
                       where backend_xid is not null and xact_start < now() - interval '1 minute')";
    let row = conn.query_one(sql, &[])?;
    let mut findings = Vec::new();
    if row.bool(0)? {
        findings.push(Finding::new(
            Severity::Note,
            "while txferry is stopped, its slot makes the source keep WAL without limit",
            "watch `txferry status`, or set max_slot_wal_keep_size; end the replication with `txferry drop`",
        ));
    }
    for (column, whose) in [
        (1, "the prepared transactions"),
        (2, "the transactions of the processes"),
    ] {
        findings.extend(row.opt(column).map(|names| {
            let problem = format!(
                "a first copy or a cutover would wait for {whose} {names}, open for over a minute"
            );
            Finding::new(Severity::Warning, problem, "commit them or roll them back")
        }));
    }
    if matches!(WriteFence::of(name).is_sealed(conn), Ok(true)) {
        findings.push(Finding::new(
            Severity::Warning,
            "a cutover has blocked the source's writes",
            "`txferry cutover --undo` lifts that",
        ));
    }
    Ok(findings)
}

/// A replication that has been set up already.
fn existing(job: &Job, source: &mut Conn, stored: &Stored) -> Result<Vec<Finding>> {
    check_source(&job.name, &stored.setup, &session::identity(source)?)?;
    let slot = Slot::of(&stored.setup.source, &job.name);
    if stored.copied && slot.state(source)?.is_none_or(|state| state.lost) {
        return Err(crate::state::slot::gap(format!(
            "the source no longer has the replication slot {}",
            slot.name
        )));
    }
    if stored.copied {
        txferry_pgschema::install::check(source, &job.name, &stored.setup.installed)?;
    }
    let mut findings = preflight::scope(
        source,
        if job.scope.is_everything() {
            &stored.setup.scope
        } else {
            &job.scope
        },
    )?;
    findings.extend(preflight::release(source)?);
    if job.scope.is_everything() && !stored.setup.scope.is_everything() {
        let problem = "without --policy and --exclude, `txferry run` will widen this replication to the whole database";
        findings.push(Finding::new(
            Severity::Warning,
            problem,
            "give `run` the same ones as before, unless that is meant",
        ));
    }
    let problem = format!("the replication {:?} exists already", job.name);
    findings.push(Finding::new(
        Severity::Note,
        problem,
        "nothing: `txferry run` goes on where it stopped",
    ));
    Ok(findings)
}

/// What belongs to a database itself is chosen when it is created, and is not carried.
fn unlike(source: &mut Conn, target: &mut Conn, roles: &Roles) -> Result<Vec<Finding>> {
    let sql = "select pg_encoding_to_char(encoding),
                      concat_ws(' ', datcollate, nullif(datctype, datcollate), to_jsonb(d) ->> 'daticulocale', to_jsonb(d) ->> 'datlocale'),
                      pg_get_userbyid(datdba), coalesce(datacl::text, 'the default'),
                      current_setting('max_prepared_transactions')::int > 0
               from pg_database d where datname = current_database()";
    let (ours, theirs) = (source.query_one(sql, &[])?, target.query_one(sql, &[])?);
    let mut findings = Vec::new();
    let mut compare = |column, expected: &str, what: &str, remedy: &str| {
        let actual = theirs.text(column)?;
        if expected != actual {
            let problem = format!(
                "the database's {what} is {expected} on the source and {actual} on the target"
            );
            findings.push(Finding::new(Severity::Warning, problem, remedy));
        }
        Ok::<(), Error>(())
    };
    if theirs.text(0)? != "UTF8" || ours.text(0)? == "SQL_ASCII" {
        compare(
            0,
            ours.text(0)?,
            "encoding",
            "text that the target cannot hold stops the load: create it with the same encoding",
        )?;
    }
    compare(
        1,
        ours.text(1)?,
        "locale",
        "text will sort differently: if that matters, create the target with the same locale",
    )?;
    if !roles.no_owner {
        let owner = roles.on_target(ours.text(2)?);
        compare(
            2,
            owner,
            "owner",
            "run on the target: ALTER DATABASE … OWNER TO …",
        )?;
    }
    if *roles == Roles::default() {
        compare(
            3,
            ours.text(3)?,
            "list of privileges",
            "repeat GRANT and REVOKE … ON DATABASE on the target",
        )?;
    }
    if ours.bool(4)? && !theirs.bool(4)? {
        let problem =
            "the target cannot prepare transactions, so prepared ones will arrive at their commit";
        findings.push(Finding::new(
            Severity::Note,
            problem,
            "nothing, or raise max_prepared_transactions on the target",
        ));
    }
    if target.version() < source.version() {
        let problem = format!(
            "the target, PostgreSQL {}, is older than the source, {}",
            target.version(),
            source.version()
        );
        findings.push(Finding::new(
            Severity::Warning,
            problem,
            "use no feature that the target lacks, or upgrade it",
        ));
    }
    Ok(findings)
}
