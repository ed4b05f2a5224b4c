//! The jobs of pg_cron, which must not run at both ends.
//!
//! pg_cron runs whatever its table `cron.job` holds, on any server. So until the cutover, a
//! trigger on the target makes each job inactive, however its row arrives. The trigger lists the
//! jobs that are active on the source in `txferry.target_paused_jobs`.

use txferry_core::{ObjectId, Result};
use txferry_pgschema::Schema;
use txferry_pgschema::install::quiet_transaction;
use txferry_pgwire::{Conn, literal};

/// An SQL expression for a job's `active` as the source has it, on a target whose jobs are paused.
pub const ACTIVE_ON_SOURCE: &str =
    "(active or jobid in (select paused.jobid from txferry.target_paused_jobs paused))";

/// Activates the jobs `$1`. One that names the source's port `$2` or its database `$3` gets the
/// target's instead.
const ACTIVATE: &str = "
    update cron.job set
      active = true,
      nodeport = case when nodeport = $2::int then current_setting('port')::int else nodeport end,
      database = case when database = $3 then current_database()::text else database end
    where jobid = any (string_to_array($1, ', ')::int8[])";

/// Whether a table is pg_cron's `cron.job`.
pub fn is_their_table(schema: &Schema, id: ObjectId) -> bool {
    schema.is_extension_table(id, "pg_cron", "job")
}

/// Whether the replication carries the rows of `cron.job`.
pub fn are_carried(schema: &Schema) -> bool {
    schema.tables().any(|id| is_their_table(schema, id))
}

/// A statement that pauses every job, present and future. It can be repeated.
pub fn pause() -> String {
    format!("DO {}", literal(include_str!("pause_jobs.sql")))
}

/// Whether [`pause`] is in force on the target.
pub fn are_paused(target: &mut Conn) -> Result<bool> {
    let sql = "
        select from pg_catalog.pg_tables
        where schemaname = 'txferry' and tablename = 'target_paused_jobs'";
    Ok(!target.query(sql, &[])?.is_empty())
}

/// Activates the jobs on the target that are active on the source.
pub fn resume(source: &mut Conn, target: &mut Conn) -> Result<()> {
    if !are_paused(target)? {
        return Ok(());
    }
    let address = source.query_one("select current_setting('port'), current_database()", &[])?;
    let source_port = address.text(0)?;
    let source_database = address.text(1)?;
    quiet_transaction(target, |target| {
        let Some(job_ids) = stop_pausing(target)? else {
            return Ok(());
        };
        // pg_cron learns of a change from a trigger of its own, which does not fire for a replica.
        target.execute(
            "set local synchronous_commit = on; set local session_replication_role = origin",
        )?;
        target.query(ACTIVATE, &[&job_ids, source_port, source_database])?;
        tracing::info!("activated pg_cron's jobs on the target: {job_ids}");
        Ok(())
    })
}

/// Removes the trigger for a `drop` without a cutover, in the caller's transaction. The jobs stay
/// inactive, since the source still runs them.
pub fn leave(target: &mut Conn) -> Result<()> {
    if !are_paused(target)? {
        return Ok(());
    }
    if let Some(job_ids) = stop_pausing(target)? {
        tracing::warn!(
            "pg_cron's jobs stay inactive on the target; to start them, run there: \
             UPDATE cron.job SET active = true WHERE jobid IN ({job_ids})"
        );
    }
    Ok(())
}

/// Removes the trigger and its table. Returns the ids of the jobs that it kept inactive, with
/// commas between them, or `None` if there are none.
fn stop_pausing(target: &mut Conn) -> Result<Option<String>> {
    let has_job_table = "select to_regclass('cron.job') is not null";
    let list_paused = "
        select string_agg(jobid::text, ', ' order by jobid)
        from txferry.target_paused_jobs join cron.job using (jobid)";
    let mut job_ids = None;
    if target.query_one(has_job_table, &[])?.bool(0)? {
        job_ids = target.query_one(list_paused, &[])?.opt(0).map(String::from);
        target.execute("drop trigger if exists txferry_pause on cron.job")?;
    }
    target.execute(
        "drop function txferry.target_pause_job(); drop table txferry.target_paused_jobs",
    )?;
    Ok(job_ids)
}
