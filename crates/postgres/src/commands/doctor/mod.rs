//! `txferry doctor`: every check that `run` makes before it starts, and a few more. It changes
//! nothing, and goes on past each problem, so that one call lists them all.

mod database;

use txferry_core::Result;
use txferry_job::{Finding, Findings, Job, Severity};
use txferry_pgschema::{Record, Schema};
use txferry_pgwire::sqlstate::INSUFFICIENT_PRIVILEGE;
use txferry_pgwire::{Conn, ConnInfo};
use txferry_stream::setup::{Setup, check_source};

use crate::commands::cutover::{handover, way_back};
use crate::commands::run::Options;
use crate::commands::{availability, policy, reversal, trust};
use crate::server::both_ends::BothEnds;
use crate::server::session;
use crate::state::fence::WriteFence;
use crate::state::seal;
use crate::state::slot::{self, Slot};
use crate::state::store::{self, Stored};
use crate::sync::preflight::Held;
use crate::sync::roles::{self, ToCome};
use crate::sync::{bootstrap, preflight, rehearsal, snapshot};

/// The remedy for a check that has failed with an error that brings no help of its own.
pub const SEE_LOG: &str = "see the server's log";

/// What is to be done with the replication, beyond what its options say.
#[derive(Clone, Copy, Debug, Default)]
pub struct Intent {
    /// It will be cut over with `--reverse`.
    pub reverse: bool,
    /// It is one of a whole server's.
    pub whole_server: bool,
}

pub fn doctor(
    job: &Job,
    from: &ConnInfo,
    to: &ConnInfo,
    options: &Options,
    intent: Intent,
) -> Result<Vec<Finding>> {
    let mut found = Findings::default();
    let mut source = found.attempt(SEE_LOG, |_| session::source(from, &job.stop))?;
    let mut target = found.attempt(SEE_LOG, |_| session::target(to, &job.stop))?;
    if let (Some(source), Some(target)) = (&mut source, &mut target) {
        // If the ends are mixed up, all other findings would mislead.
        let mixed_up = preflight::ends(source, target, &job.name)?;
        if !mixed_up.is_empty() {
            return Ok(mixed_up);
        }
    }
    let mut stored = None;
    if let Some(target) = &mut target {
        let read = found.attempt(SEE_LOG, |_| store::read(target, &job.name))?;
        stored = read.flatten();
    }
    if let (Some(source), Some(stored)) = (&mut source, &stored)
        && reversal::is_reversed(source, &job.name, stored).unwrap_or(false)
    {
        let refusal = reversal::refusal();
        let remedy = refusal.help().unwrap_or_default();
        return Ok(vec![warning(refusal.to_string(), remedy)]);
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
            let setup = with_options(stored.map(|stored| stored.setup), job, options);
            let is_aligned = intent.whole_server;
            found.check(
                SEE_LOG,
                database::differences(source, target, &setup.roles, is_aligned),
            )?;
            let to_come = ToCome {
                roles: setup.carries_roles,
                privileges: is_aligned,
            };
            found.check(
                SEE_LOG,
                roles::locked_out(source, target, &setup.roles, to_come),
            )?;
            let ends = BothEnds { source, target };
            found.check(SEE_LOG, check_way_back(job, to, ends, &setup, intent))?;
        }
    }
    Ok(found.0)
}

/// As [`doctor`], for a database that `run` is yet to create. `server` is another of the target's.
pub fn without_target(
    job: &Job,
    from: &ConnInfo,
    server: &ConnInfo,
    options: &Options,
) -> Result<Vec<Finding>> {
    let mut found = Findings::default();
    let mut source = session::source(from, &job.stop)?;
    let mut server = session::target(server, &job.stop)?;
    found.check(SEE_LOG, replication_right(job, from, &mut source))?;
    found.check(SEE_LOG, source_state(&mut source, &job.name))?;
    let planned = check_new_source(&mut found, job, &mut source, Some(&server))?;
    let Some(Planned { setup, records }) = planned else {
        return Ok(found.0);
    };
    let setup = with_options(Some(setup), job, options);
    let schema = Schema::new(records, setup.settings(server.version()));
    found.check(
        SEE_LOG,
        preflight::target(&mut server, &schema, Held::Anything, &job.stop),
    )?;
    let to_come = ToCome {
        roles: setup.carries_roles,
        privileges: true,
    };
    found.check(
        SEE_LOG,
        roles::locked_out(&mut source, &mut server, &setup.roles, to_come),
    )?;
    Ok(found.0)
}

/// The setup that `run` would go on with.
fn with_options(setup: Option<Setup>, job: &Job, options: &Options) -> Setup {
    let mut setup = setup.unwrap_or_else(|| Setup {
        scope: job.scope.clone(),
        ..Setup::default()
    });
    setup.set_roles(&options.roles);
    setup.rows_only |= options.rows_only;
    setup.carries_roles |= options.carries_roles;
    setup
}

/// What stands in the way of `cutover --reverse` is an error only for one who wants it.
fn check_way_back(
    job: &Job,
    to: &ConnInfo,
    ends: BothEnds<&mut Conn>,
    setup: &Setup,
    intent: Intent,
) -> Result<Vec<Finding>> {
    let (old, new) = (ends.source.version(), ends.target.version());
    let mut findings = way_back::obstacles(job, to, ends, setup)?;
    if !intent.reverse {
        for finding in &mut findings {
            finding.severity = Severity::Warning;
            finding
                .remedy
                .insert_str(0, "only for `txferry cutover --reverse`: ");
        }
    } else if old < new {
        findings.push(note(
            format!("the way back goes from PostgreSQL {new} to {old}, and stops at a feature that {old} lacks"),
            "use no such feature while you may want to go back",
        ));
    }
    Ok(findings)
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
    let Some(Planned { setup, records }) = planned else {
        return preflight::target_rights(target);
    };
    let setup = with_options(Some(setup), job, options);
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
pub fn replication_right(job: &Job, from: &ConnInfo, source: &mut Conn) -> Result<Vec<Finding>> {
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
    findings.extend(reversal::leftovers(stored));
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
