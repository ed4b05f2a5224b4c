//! Sets up the [`Screen`] of a capture.

use txferry_core::{ObjectId, ObjectPath, Result, Scope};
use txferry_pgwire::Conn;
use txferry_stream::screen::{Passed, Screen};
use txferry_stream::setup::Setup;

/// Whether a capture of this scope needs a screen. Without event triggers it does not: no DDL is
/// sent, and the publication lists the tables in scope.
pub fn is_needed(setup: &Setup, scope: &Scope) -> bool {
    setup.installed.triggers && !scope.is_everything()
}

/// `passed` must have every object that a target may hold at the capture's position.
pub fn screen(conn: &mut Conn, scope: &Scope, mut passed: Passed) -> Result<Screen> {
    let ancestors = "
        select c.oid, n.nspname, above.relname
        from pg_class c, pg_partition_ancestors(c.oid) a
        join pg_class above on above.oid = a.relid
        join pg_namespace n on n.oid = above.relnamespace
        where c.relispartition and c.relkind = 'r' and above.oid <> c.oid";
    if !scope.exclude.is_empty() {
        for row in conn.query(ancestors, &[])? {
            let path = ObjectPath::table(row.text(1)?, row.text(2)?);
            if scope.exclude.iter().any(|policy| policy.covers(&path)) {
                passed.excluded_partitions.insert(ObjectId(row.parse(0)?));
            }
        }
    }
    Ok(Screen::new(scope.clone(), passed))
}
