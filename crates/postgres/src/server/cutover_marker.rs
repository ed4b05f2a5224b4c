//! How any session can tell from the source that a replication has been cut over.
//!
//! The write fence has a schema of its own on the source. The last step of a cutover makes an
//! empty view in that schema, and undoing the cutover drops the view.

use txferry_core::Result;
use txferry_pgwire::Conn;

/// The view whose existence says that the cutover is done.
pub const VIEW: &str = "txferry_done";

/// The schema of a replication's write fence. The name needs no quotes.
pub fn fence_schema(replication: &str) -> String {
    format!("txferry_cutover_{replication}")
}

/// Whether the replication has been cut over, so that its target is the application's now.
pub fn is_set(source: &mut Conn, replication: &str) -> Result<bool> {
    has_view(source, &fence_schema(replication), VIEW)
}

/// Whether a view exists. Asking needs no right on its schema.
pub fn has_view(conn: &mut Conn, schema: &str, view: &str) -> Result<bool> {
    let sql = "
        select from pg_class c join pg_namespace n on n.oid = relnamespace
        where nspname = $1 and relname = $2";
    Ok(!conn.query(sql, &[schema, view])?.is_empty())
}
