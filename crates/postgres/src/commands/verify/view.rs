//! One end as it was at one moment. A view holds no lock between reads, so it holds up no schema
//! change.

use txferry_core::{Error, Result, Stop};
use txferry_pgwire::sqlstate::LOCK_NOT_AVAILABLE;
use txferry_pgwire::{Conn, ConnInfo, literal};

use crate::commands::verify::subject::Subject;
use crate::server::reading;

/// The code of a table whose rows are no longer those of a view.
const MOVED: &str = "moved";

#[derive(Clone, Copy)]
pub struct End<'a> {
    pub info: &'a ConnInfo,
    pub connect: fn(&ConnInfo, &Stop) -> Result<Conn>,
    /// The `search_path` of the source's users.
    pub users_path: &'a str,
}

pub struct View<'a> {
    end: End<'a>,
    snapshot: String,
    /// The snapshot lasts as long as this connection's transaction.
    keeper: std::sync::Mutex<Conn>,
}

impl<'a> View<'a> {
    pub fn take(end: End<'a>, stop: &Stop) -> Result<Self> {
        let mut keeper = (end.connect)(end.info, stop)?;
        keeper.execute("begin isolation level repeatable read read only")?;
        let snapshot = keeper
            .query_one("select pg_export_snapshot()", &[])?
            .text(0)?
            .to_owned();
        Ok(Self {
            end,
            snapshot,
            keeper: keeper.into(),
        })
    }

    /// Reads the catalogs. This may take many locks, so it waits for none long enough to make
    /// anyone a deadlock's victim.
    pub fn read<T>(&mut self, read: impl FnOnce(&mut Conn) -> Result<T>) -> Result<T> {
        let keeper = self
            .keeper
            .get_mut()
            .unwrap_or_else(std::sync::PoisonError::into_inner);
        keeper.execute("savepoint reading; set local lock_timeout = '100ms'")?;
        let outcome = read(keeper)?;
        keeper.execute("rollback to reading")?;
        Ok(outcome)
    }

    /// A connection that can [`enter`](View::enter) this view.
    pub fn connect(&self, stop: &Stop) -> Result<Conn> {
        (self.end.connect)(self.end.info, stop)
    }

    /// Starts a transaction under this view. The subject's relation is locked and checked, because
    /// one that has been truncated or rewritten since would read as empty.
    pub fn enter(&self, conn: &mut Conn, subject: &Subject) -> Result<()> {
        let snapshot = literal(&self.snapshot);
        let begin = format!(
            "begin isolation level repeatable read read only; set transaction snapshot {snapshot};
             set local lock_timeout = '2s'"
        );
        let Some(relation) = &subject.relation else {
            return conn.execute(&begin);
        };
        let oid = format!("to_regclass({})", literal(relation));
        let (only, tables) = if subject.is_routed {
            (
                "",
                format!("select relid from pg_partition_tree({oid}) where isleaf"),
            )
        } else {
            ("only", format!("select {oid}"))
        };
        conn.execute(&begin)?;
        let needs_path = reading::lock(conn, &format!("{only} {relation}"))?;
        // pg_class is read under the snapshot, while the functions see the present.
        let moved = conn.simple(&format!(
            "select bool_or(relfilenode is distinct from pg_relation_filenode(id) or oid is null)
             from ({tables}) as tables (id) left join pg_class on oid = id"
        ))?;
        if moved.iter().any(|row| row.opt(0) == Some("t")) {
            return Err(Error::failed("it was rewritten meanwhile").with_code(MOVED));
        }
        if needs_path {
            reading::use_path(conn, self.end.users_path)
        } else {
            Ok(())
        }
    }
}

/// Whether a schema change may have caused an error: a lock was held, or a name has gone.
pub fn is_disturbance(error: &Error) -> bool {
    matches!(
        error.code(),
        Some(
            MOVED | LOCK_NOT_AVAILABLE | "42P01" | "3F000" | "42703" | "42704" | "55000" | "XX000"
        )
    )
}
