//! The source's physical standbys, as far as they concern a capture.

use txferry_core::{Position, Result};
use txferry_pgwire::{Conn, format_lsn};

/// The slots in `synchronized_standby_slots` whose standbys have not received the WAL up to
/// `position`, for a message. A failover to one of those would lose it.
pub fn behind(conn: &mut Conn, position: Position) -> Result<Option<String>> {
    if conn.version() < 17 {
        return Ok(None);
    }
    let sql = r#"
        select string_agg(name, ', ')
        from regexp_split_to_table(lower(current_setting('synchronized_standby_slots')), '[\s,"]+')
          as name
        where name <> '' and not exists (
          select from pg_replication_slots where slot_name = name and restart_lsn >= $1::pg_lsn)"#;
    let row = conn.query_one(sql, &[&format_lsn(position.0)])?;
    Ok(row.opt(0).map(str::to_owned))
}

/// What a message says of a capture that waits for [`behind`].
pub fn waiting_for(slots: &str) -> String {
    format!(
        "the source holds changes back until its standby has them: the slot {slots} of synchronized_standby_slots is behind"
    )
}

/// Whether `synchronous_standby_names` may match a walsender of this session's name.
pub fn may_match_us(conn: &mut Conn) -> Result<bool> {
    let sql = "
        select names like '%*%' or (own <> '' and strpos(names, own) > 0)
        from lower(current_setting('synchronous_standby_names')) as names,
          lower(current_setting('application_name')) as own";
    conn.query_one(sql, &[])?.bool(0)
}
