//! The replication slot, and positions in the source's WAL.

use txferry_core::{Error, Position, Result, Stop};
use txferry_pgwire::sqlstate::CONFIGURATION_LIMIT_EXCEEDED;
use txferry_pgwire::{Conn, ConnInfo, Row, format_lsn, ident, literal, parse_lsn};

use crate::server::session::{self, TAKEOVER_PATIENCE};

/// The [`Error::code`] of [`gap`].
pub const GAP: &str = "gap";

/// A logical replication slot on the source, which may or may not exist.
pub struct Slot {
    pub name: String,
}

/// What `pg_replication_slots` says about a slot.
pub struct SlotState {
    /// The slot cannot send what committed before this position.
    pub confirmed: Position,
    /// Each decoding reads the WAL from here.
    pub restart: Position,
    /// How much WAL the source keeps for the slot.
    pub retained_bytes: u64,
    /// A session is using the slot.
    pub active: bool,
    /// The source has discarded WAL that the slot needs.
    pub lost: bool,
    /// The source gives the slot up if it keeps too much WAL.
    pub is_limited: bool,
}

impl Slot {
    /// The slot of a replication. `source` is the database's [`session::identity`].
    ///
    /// Slots belong to the whole cluster, so the name ends in the database's OID.
    pub fn of(source: &str, replication: &str) -> Self {
        let database_oid = source.rsplit('/').next().unwrap_or_default();
        Self {
            name: format!("txferry_{replication}_{database_oid}"),
        }
    }

    /// The name for a temporary slot of this session. The slot is not made.
    pub fn temporary(conn: &Conn) -> Slot {
        Slot {
            name: format!("txferry__{}", conn.backend_pid()),
        }
    }

    /// Returns `None` if the slot does not exist.
    pub fn state(&self, conn: &mut Conn) -> Result<Option<SlotState>> {
        let sql = "
            select coalesce(confirmed_flush_lsn, '0/0'),
                   greatest(pg_current_wal_lsn() - restart_lsn, 0),
                   active,
                   wal_status = 'lost' or restart_lsn is null,
                   coalesce(restart_lsn, '0/0'),
                   safe_wal_size is not null
            from pg_replication_slots where slot_name = $1";
        let rows = conn.query(sql, &[&self.name])?;
        let Some(row) = rows.first() else {
            return Ok(None);
        };
        Ok(Some(SlotState {
            confirmed: position(row, 0)?,
            restart: position(row, 4)?,
            retained_bytes: row.parse(1)?,
            active: row.bool(2)?,
            lost: row.bool(3)?,
            is_limited: row.bool(5)?,
        }))
    }

    /// How far a slot of this session has been read.
    pub fn confirmed(&self, conn: &mut Conn) -> Result<Position> {
        let gone = || Error::transient("a temporary slot is gone");
        Ok(self.state(conn)?.ok_or_else(gone)?.confirmed)
    }

    /// Waits for the slot's last user to leave, and returns the earliest position that the slot
    /// can send from.
    pub fn claim(&self, conn: &mut Conn, stop: &Stop) -> Result<Position> {
        let mut state = None;
        session::wait_until(stop, TAKEOVER_PATIENCE, || {
            state = self.state(conn)?;
            Ok(state.as_ref().is_none_or(|state| !state.active))
        })?;
        let name = &self.name;
        let Some(state) = state else {
            return Err(gap(format!(
                "the replication slot {name} is gone from the source, or has not followed a failover"
            )));
        };
        if state.active {
            return Err(Error::transient(format!("the slot {name} is in use")));
        }
        if state.lost {
            return Err(gap(format!(
                "the source has given up the replication slot {name}, as max_slot_wal_keep_size \
                 or idle_replication_slot_timeout lets it"
            )));
        }
        Ok(state.confirmed)
    }

    /// As [`Slot::claim`], but fails unless the slot can send everything that follows `wanted`.
    pub fn claim_from(&self, conn: &mut Conn, wanted: Position, stop: &Stop) -> Result<Position> {
        let confirmed = self.claim(conn, stop)?;
        if confirmed > wanted {
            return Err(self.has_passed(confirmed, wanted));
        }
        Ok(confirmed)
    }

    /// The error for a slot that is past the position that is needed.
    ///
    /// The server itself raises none. It would start at the slot's position, and the changes in
    /// between would be lost.
    pub fn has_passed(&self, confirmed: Position, wanted: Position) -> Error {
        let name = &self.name;
        let confirmed = format_lsn(confirmed.0);
        let wanted = format_lsn(wanted.0);
        gap(format!(
            "there is a gap: the slot {name} is at {confirmed}, but the changes from {wanted} are \
             needed"
        ))
    }

    /// Has the source's standbys keep a copy of an unused slot, where its version can.
    pub fn enable_failover(&self, conn: &mut Conn, info: &ConnInfo, stop: &Stop) -> Result<()> {
        let is_due = "select from pg_replication_slots where slot_name = $1 and not failover";
        if conn.version() < 17 || conn.query(is_due, &[&self.name])?.is_empty() {
            return Ok(());
        }
        let name = ident(&self.name);
        session::replication(info, stop)?
            .execute(&format!("ALTER_REPLICATION_SLOT {name} (FAILOVER true)"))
    }

    /// Lets the source discard what comes before `position`.
    pub fn advance(&self, conn: &mut Conn, position: Position) -> Result<()> {
        let sql = "
            select pg_replication_slot_advance(slot_name, $2::pg_lsn) from pg_replication_slots
            where slot_name = $1 and confirmed_flush_lsn < $2::pg_lsn";
        conn.query(sql, &[&self.name, &format_lsn(position.0)])?;
        Ok(())
    }

    /// Makes a copy that lasts as long as the session. Returns `None` if the source has no slot to
    /// spare.
    pub fn temporary_copy(&self, conn: &mut Conn) -> Result<Option<Slot>> {
        let copy = Slot::temporary(conn);
        // A replication connection takes no parameters.
        let (from, to) = (literal(&self.name), literal(&copy.name));
        match conn.execute(&format!(
            "select pg_copy_logical_replication_slot({from}, {to}, true)"
        )) {
            Ok(()) => Ok(Some(copy)),
            Err(error) if error.code() == Some(CONFIGURATION_LIMIT_EXCEEDED) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// As [`Slot::temporary_copy`], where there is no other way.
    pub fn needed_copy(&self, conn: &mut Conn) -> Result<Slot> {
        self.temporary_copy(conn)?.ok_or_else(|| {
            Error::failed(
                "reading past a transaction that was rolled back takes a spare replication slot",
            )
            .with_code(CONFIGURATION_LIMIT_EXCEEDED)
            .with_help("raise max_replication_slots on the source, or drop slots that are not used")
        })
    }

    /// As [`Slot::advance`], and also for a slot that is at `position`, whose restart point then
    /// follows. It does nothing if an open transaction holds that point far back, since moving the
    /// slot would then read all WAL from there, and free none.
    pub fn advance_if_it_frees(&self, conn: &mut Conn, position: Position) -> Result<()> {
        // No view has the position at which a transaction began, so its id must tell.
        let is_held = "
            select from pg_replication_slots, pg_current_snapshot() snapshot
            where slot_name = $1 and $2::pg_lsn - restart_lsn > 48 * 1024 * 1024
              and exists (select from pg_snapshot_xip(snapshot))
              and age(xid(pg_snapshot_xmin(snapshot))) >= 0.9 * age(catalog_xmin) - 5";
        let advance = "
            select pg_replication_slot_advance(slot_name, $2::pg_lsn) from pg_replication_slots
            where slot_name = $1 and confirmed_flush_lsn <= $2::pg_lsn";
        let params = [self.name.as_str(), &format_lsn(position.0)];
        if conn.query(is_held, &params)?.is_empty() {
            conn.query(advance, &params)?;
        }
        Ok(())
    }

    /// Drops a slot that no other session can be using.
    pub fn drop_own(&self, conn: &mut Conn) -> Result<()> {
        conn.query("select pg_drop_replication_slot($1)", &[&self.name])?;
        Ok(())
    }

    /// Drops the slot if it exists, after ending any session that a dead txferry has left on it.
    pub fn remove(&self, conn: &mut Conn, stop: &Stop) -> Result<()> {
        let end_its_session = "
            select pg_terminate_backend(active_pid) from pg_replication_slots
            where slot_name = $1 and active_pid <> pg_backend_pid()";
        session::wait_until(stop, TAKEOVER_PATIENCE, || {
            Ok(conn.query(end_its_session, &[&self.name])?.is_empty())
        })?;
        let drop_slot = "
            select pg_drop_replication_slot(slot_name) from pg_replication_slots
            where slot_name = $1";
        conn.query(drop_slot, &[&self.name])?;
        Ok(())
    }
}

/// The error for changes that the target needs and the source can no longer send.
pub fn gap(message: String) -> Error {
    Error::failed(message)
        .with_code(GAP)
        .with_note(
            "the changes since the last load cannot be read any more; the target is as it was",
        )
        .with_help(
            "`txferry run --reconcile` makes the target equal again, and writes only what differs; \
             for a dump, run `txferry drop --yes` and start a new one",
        )
}

/// A position that is on the source's disk, and past every commit that has been acknowledged to
/// any client.
///
/// Only WAL on disk can be decoded, so this makes a synchronous commit to get it there.
pub fn durable_position(conn: &mut Conn) -> Result<Position> {
    let sql = "
        select pg_logical_emit_message(true, 'txferry_mark', ''),
               set_config('synchronous_commit', 'local', true)";
    position(&conn.query_one(sql, &[])?, 0)
}

/// How far the WAL on disk goes, and a recent transaction id.
pub fn head(conn: &mut Conn) -> Result<(Position, u64)> {
    let sql = "select pg_current_wal_flush_lsn(), pg_snapshot_xmax(pg_current_snapshot())";
    let row = conn.query_one(sql, &[])?;
    Ok((position(&row, 0)?, row.parse(1)?))
}

/// Reads a column of the type `pg_lsn`.
pub fn position(row: &Row, column: usize) -> Result<Position> {
    parse_lsn(row.text(column)?).map(Position)
}
