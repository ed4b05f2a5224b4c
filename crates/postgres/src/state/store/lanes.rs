//! The stored ends of the lanes of `--apply-jobs`.

use txferry_core::{Position, Result};
use txferry_pgwire::{Conn, Row};
use txferry_stream::lanes::LaneEnd;
use txferry_stream::setup::{from_json, to_json};

use super::{Write, format};

/// The first format that has their table.
const SINCE: u32 = 4;

/// The tables must have the present format.
pub fn read(conn: &mut Conn, name: &str) -> Result<Vec<LaneEnd>> {
    let sql = "select lane_end from txferry.target_lanes where name = $1";
    let end = |row: &Row| {
        from_json(
            "the target's table txferry.target_lanes",
            row.text(0)?.as_bytes(),
        )
    };
    conn.query(sql, &[name])?.iter().map(end).collect()
}

/// Whether some lane has committed a batch that the stored position has not passed.
pub fn are_ahead_of(conn: &mut Conn, name: &str, position: Position) -> Result<bool> {
    Ok(format(conn)? >= Some(SINCE) && read(conn, name)?.iter().any(|end| end.until > position))
}

pub fn write(name: &str, end: &LaneEnd) -> Result<Write> {
    let sql = "
        insert into txferry.target_lanes values ($1, $2, $3)
        on conflict (name, lane) do update set lane_end = excluded.lane_end";
    Ok(Write::new(sql, name, [end.lane.to_string(), to_json(end)?]))
}
