//! What `doctor` has to say of standbys and failovers.

use txferry_core::{Position, Result};
use txferry_job::{Finding, Severity};
use txferry_pgwire::Conn;

use crate::server::standbys;

/// A standby shows as a physical slot, or as a walsender that belongs to no database.
const HAS_STANDBY: &str = "
    select exists (select from pg_replication_slots where slot_type = 'physical')
      or exists (select from pg_stat_activity where backend_type = 'walsender' and datid is null)";

fn setting(conn: &mut Conn, name: &str) -> Result<String> {
    let row = conn.query_one("select current_setting($1, true)", &[name])?;
    Ok(row.opt(0).unwrap_or_default().to_owned())
}

pub fn of_source(conn: &mut Conn) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    let mut warn = |problem: String, remedy: &str| {
        findings.push(Finding::new(Severity::Warning, problem, remedy));
    };
    if conn.query_one(HAS_STANDBY, &[])?.bool(0)? {
        if conn.version() < 17 {
            warn(
                "the source has a standby, and before PostgreSQL 17 a slot does not follow a failover".to_owned(),
                "after a failover, run `txferry run --reconcile` once",
            );
        } else if setting(conn, "synchronized_standby_slots")?.is_empty() {
            warn(
                "the source has a standby, and synchronized_standby_slots is empty, so the target can get ahead of it, and need a reconcile after a failover".to_owned(),
                "name the standby's slot in synchronized_standby_slots, and set sync_replication_slots and hot_standby_feedback on the standby",
            );
        }
    }
    if let Some(slots) = absent_standbys(conn)? {
        warn(
            format!(
                "synchronized_standby_slots names {slots}, which no standby is using, so the source sends txferry nothing"
            ),
            "start that standby, or take its slot out of the setting",
        );
    }
    let timeout = setting(conn, "idle_replication_slot_timeout")?;
    if !matches!(timeout.as_str(), "" | "0") {
        warn(
            format!(
                "idle_replication_slot_timeout is {timeout}, so the source gives up the slot if txferry is stopped, or no dump is made, for that long"
            ),
            "set it to 0, or be ready to run `txferry run --reconcile`",
        );
    }
    if standbys::may_match_us(conn)? {
        findings.push(Finding::new(
            Severity::Note,
            "synchronous_standby_names matches txferry, which never acts as a synchronous standby, and so reconnects now and then to move its slot",
            "nothing, or name the real standbys in that setting",
        ));
    }
    Ok(findings)
}

/// The slots of `synchronized_standby_slots` that do not exist, or are not in use.
fn absent_standbys(conn: &mut Conn) -> Result<Option<String>> {
    // No slot has come that far, so this lists them all.
    let Some(all) = standbys::behind(conn, Position(u64::MAX))? else {
        return Ok(None);
    };
    let sql = "
        select string_agg(name, ', ') from string_to_table($1, ', ') as name
        where not exists (select from pg_replication_slots where slot_name = name and active)";
    Ok(conn.query_one(sql, &[&all])?.opt(0).map(str::to_owned))
}

pub fn of_target(conn: &mut Conn) -> Result<Vec<Finding>> {
    let has_standby = conn.query_one(HAS_STANDBY, &[])?.bool(0)?;
    if !has_standby || !setting(conn, "synchronous_standby_names")?.is_empty() {
        return Ok(Vec::new());
    }
    Ok(vec![Finding::new(
        Severity::Warning,
        "the target's standby is not synchronous, so a failover there can lose changes that the source has discarded",
        "set synchronous_standby_names on the target, or run `txferry run --reconcile` after such a failover",
    )])
}
