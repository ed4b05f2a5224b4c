//! The replication slot, and positions in the source's WAL.

use txferry_core::{Error, Position, Result, Stop};
use txferry_pgwire::{Conn, Row, format_lsn, parse_lsn};

use crate::server::session::{self, HANDOVER};

pub struct Slot {
    /// Slots belong to the whole cluster, so this ends in the database's OID.
    pub name: String,
}

pub struct SlotState {
    pub confirmed: Position,
    pub retained_bytes: u64,
    pub active: bool,
    pub lost: bool,
}

impl Slot {
    /// `source` is the database's identity.
    pub fn of(source: &str, replication: &str) -> Self {
        Self {
            name: format!(
                "txferry_{replication}_{}",
                source.rsplit('/').next().unwrap_or_default()
            ),
        }
    }

    pub fn state(&self, conn: &mut Conn) -> Result<Option<SlotState>> {
        let sql =
            "select coalesce(confirmed_flush_lsn, '0/0'), greatest(pg_current_wal_lsn() - restart_lsn, 0), active,
                          wal_status = 'lost' or restart_lsn is null
                   from pg_replication_slots where slot_name = $1";
        let state = |row: &Row| {
            let (confirmed, retained_bytes) = (position(row, 0)?, row.parse(1)?);
            Ok(SlotState {
                confirmed,
                retained_bytes,
                active: row.bool(2)?,
                lost: row.bool(3)?,
            })
        };
        conn.query(sql, &[&self.name])?
            .first()
            .map(state)
            .transpose()
    }

    /// Waits for the slot's last user to leave, and returns the earliest position that it can send
    /// from.
    pub fn claim(&self, conn: &mut Conn, stop: &Stop) -> Result<Position> {
        let mut state = None;
        session::wait_until(stop, HANDOVER, || {
            state = self.state(conn)?;
            Ok(state.as_ref().is_none_or(|state| !state.active))
        })?;
        let name = &self.name;
        match state {
            None => Err(gap(format!(
                "the replication slot {name} is gone from the source"
            ))),
            Some(SlotState { active: true, .. }) => {
                Err(Error::transient(format!("the slot {name} is in use")))
            }
            Some(SlotState { lost: true, .. }) => Err(gap(format!(
                "the source has given up the replication slot {name}, as max_slot_wal_keep_size lets it"
            ))),
            Some(state) => Ok(state.confirmed),
        }
    }

    /// As [`Slot::claim`], for one who needs all that follows `wanted`.
    pub fn claim_from(&self, conn: &mut Conn, wanted: Position, stop: &Stop) -> Result<()> {
        let confirmed = self.claim(conn, stop)?;
        if confirmed <= wanted {
            Ok(())
        } else {
            Err(self.has_passed(confirmed, wanted))
        }
    }

    /// The server would start at its own position without a word, and what lies between would be
    /// lost.
    pub fn has_passed(&self, confirmed: Position, wanted: Position) -> Error {
        let (name, confirmed, wanted) = (&self.name, format_lsn(confirmed.0), format_lsn(wanted.0));
        gap(format!(
            "there is a gap: the slot {name} is at {confirmed}, but the changes from {wanted} are needed"
        ))
    }

    /// Lets the source discard what comes before `position`.
    pub fn advance(&self, conn: &mut Conn, position: Position) -> Result<()> {
        let sql =
            "select pg_replication_slot_advance(slot_name, $2::pg_lsn) from pg_replication_slots
                   where slot_name = $1 and confirmed_flush_lsn < $2::pg_lsn";
        conn.query(sql, &[&self.name, &format_lsn(position.0)])
            .map(drop)
    }

    /// A copy that lasts as long as the session, or `None` if the source has no slot to spare.
    pub fn temporary_copy(&self, conn: &mut Conn) -> Result<Option<Slot>> {
        const TOO_MANY_SLOTS: &str = "53400";
        let copy = Slot::temporary(conn);
        match conn.query(
            "select pg_copy_logical_replication_slot($1, $2, true)",
            &[&self.name, &copy.name],
        ) {
            Err(error) if error.code() == Some(TOO_MANY_SLOTS) => Ok(None),
            done => done.map(|_| Some(copy)),
        }
    }

    pub fn temporary(conn: &Conn) -> Slot {
        Slot {
            name: format!("txferry__{}", conn.backend_pid()),
        }
    }

    /// Drops a slot that no other session can be using.
    pub fn drop_own(&self, conn: &mut Conn) -> Result<()> {
        conn.query("select pg_drop_replication_slot($1)", &[&self.name])
            .map(drop)
    }

    /// Drops the slot if it is there, ending any session that a dead runner left on it.
    pub fn remove(&self, conn: &mut Conn, stop: &Stop) -> Result<()> {
        let evict = "select pg_terminate_backend(active_pid) from pg_replication_slots
                     where slot_name = $1 and active_pid <> pg_backend_pid()";
        session::wait_until(stop, HANDOVER, || {
            Ok(conn.query(evict, &[&self.name])?.is_empty())
        })?;
        let sql = "select pg_drop_replication_slot(slot_name) from pg_replication_slots where slot_name = $1";
        conn.query(sql, &[&self.name]).map(drop)
    }
}

/// Changes that the target needs are not to be had any more.
pub fn gap(message: String) -> Error {
    Error::failed(message)
        .with_note(
            "the changes since the last load cannot be read any more; the target is as it was",
        )
        .with_help(
            "run `txferry drop --yes`, empty the target, and start again with a new first copy",
        )
}

/// A position that is on the source's disk, and past every commit that has been acknowledged to
/// anyone.
///
/// Only WAL on disk can be decoded, and a synchronous commit of our own is what gets it there.
pub fn mark(conn: &mut Conn) -> Result<Position> {
    let sql = "select pg_logical_emit_message(true, 'txferry_mark', ''), set_config('synchronous_commit', 'local', true)";
    position(&conn.query_one(sql, &[])?, 0)
}

/// How far the WAL on disk goes, and a recent transaction id.
pub fn head(conn: &mut Conn) -> Result<(Position, u64)> {
    let row = conn.query_one(
        "select pg_current_wal_flush_lsn(), pg_snapshot_xmax(pg_current_snapshot())",
        &[],
    )?;
    Ok((position(&row, 0)?, row.parse(1)?))
}

pub fn position(row: &Row, column: usize) -> Result<Position> {
    parse_lsn(row.text(column)?).map(Position)
}
