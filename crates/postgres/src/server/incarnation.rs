//! Which run of which server a session has reached.

use txferry_core::{Error, Result};
use txferry_pgwire::Conn;
use txferry_stream::lineage::Incarnation;
use txferry_stream::payload::Time;

/// Fails as transient on a standby, which may be about to be promoted.
pub fn expect_primary(conn: &Conn, end: &str) -> Result<()> {
    if conn.parameter("in_hot_standby") != Some("on") {
        return Ok(());
    }
    Err(Error::transient(format!("the {end} is a standby"))
        .with_help("give the primary's address, or all servers' with target_session_attrs=primary"))
}

/// The incarnation of the source.
pub fn read(conn: &mut Conn) -> Result<Incarnation> {
    expect_primary(conn, "source")?;
    // The name of a WAL file starts with the timeline.
    let sql = "
        select (extract(epoch from pg_postmaster_start_time()) * 1000000)::int8,
               ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::int8";
    let rows = conn.simple(sql)?;
    let row = rows
        .first()
        .ok_or_else(|| Error::failed("the source did not say when it was started"))?;
    Ok(Incarnation {
        started_at: Time(row.parse(0)?),
        timeline: row.parse(1)?,
    })
}
