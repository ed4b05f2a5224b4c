//! pg_cron runs whatever its table `cron.job` holds, on any server. So on the target each job is
//! kept inactive until the cutover, by a trigger that sees every way in which a row arrives. It
//! notes which are active on the source.

use txferry_core::{ObjectId, Result};
use txferry_pgschema::Schema;
use txferry_pgschema::install::quiet_transaction;
use txferry_pgwire::{Conn, literal};

/// A job's `active` as the source has it, for a target on which jobs are paused.
pub const ACTIVE_ON_SOURCE: &str =
    "(active or jobid in (select paused.jobid from txferry.target_paused_jobs paused))";

pub fn is_their_table(schema: &Schema, id: ObjectId) -> bool {
    schema.is_extension_table(id, "pg_cron", "job")
}

pub fn are_carried(schema: &Schema) -> bool {
    schema.tables().any(|id| is_their_table(schema, id))
}

/// A statement that pauses every job, present and future. It can be repeated.
pub fn pause() -> String {
    format!("DO {}", literal(include_str!("pause_jobs.sql")))
}

pub fn are_paused(target: &mut Conn) -> Result<bool> {
    let sql = "select from pg_catalog.pg_tables where schemaname = 'txferry' and tablename = 'target_paused_jobs'";
    Ok(!target.query(sql, &[])?.is_empty())
}

/// Activates the jobs that are active on the source. Those that named the source's own port or
/// database get the target's.
pub fn resume(source: &mut Conn, target: &mut Conn) -> Result<()> {
    if !are_paused(target)? {
        return Ok(());
    }
    let old = source.query_one("select current_setting('port'), current_database()", &[])?;
    quiet_transaction(target, |target| {
        let paused = stop_pausing(target)?;
        if paused.is_empty() {
            return Ok(());
        }
        // pg_cron learns of a change from a trigger of its own, which does not fire for a replica.
        target.execute(
            "set local synchronous_commit = on; set local session_replication_role = origin",
        )?;
        let sql = "update cron.job set active = true,
                     nodeport = case when nodeport = $2::int then current_setting('port')::int else nodeport end,
                     database = case when database = $3 then current_database()::text else database end
                   where jobid = any (string_to_array($1, ', ')::int8[])";
        target.query(sql, &[&paused, old.text(0)?, old.text(1)?])?;
        tracing::info!("activated pg_cron's jobs on the target: {paused}");
        Ok(())
    })
}

/// For `drop` without a cutover, in the caller's transaction. The jobs stay inactive, since the
/// source still runs them.
pub fn leave(target: &mut Conn) -> Result<()> {
    if !are_paused(target)? {
        return Ok(());
    }
    let paused = stop_pausing(target)?;
    if !paused.is_empty() {
        tracing::warn!(
            "pg_cron's jobs stay inactive on the target; to start them, run there: \
             UPDATE cron.job SET active = true WHERE jobid IN ({paused})"
        );
    }
    Ok(())
}

/// Removes the trigger and its table, and returns the ids of the jobs that it kept inactive.
fn stop_pausing(target: &mut Conn) -> Result<String> {
    let mut paused = String::new();
    if target
        .query_one("select to_regclass('cron.job') is not null", &[])?
        .bool(0)?
    {
        let sql = "select string_agg(jobid::text, ', ' order by jobid) from txferry.target_paused_jobs join cron.job using (jobid)";
        paused = target
            .query_one(sql, &[])?
            .opt(0)
            .unwrap_or_default()
            .to_owned();
        target.execute("drop trigger if exists txferry_pause on cron.job")?;
    }
    target.execute(
        "drop function txferry.target_pause_job(); drop table txferry.target_paused_jobs",
    )?;
    Ok(paused)
}
