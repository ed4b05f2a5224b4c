//! Materialized views over tables whose rows were mended.

use txferry_core::{ErrorKind, ObjectId, Result, Stop};
use txferry_pgschema::{Schema, install};
use txferry_pgwire::{Conn, ConnInfo};

use crate::server::session;

/// Refreshes, through the session `loader`, each of these views whose rows are not the source's.
///
/// One that is equal stays, since the source's may be older than its tables.
pub fn refresh_differing(
    ends: [&ConnInfo; 2],
    loader: &mut Conn,
    schema: &Schema,
    mut views: Vec<ObjectId>,
    stop: &Stop,
) -> Result<()> {
    if views.is_empty() {
        return Ok(());
    }
    let mut source = session::source(ends[0], stop)?;
    let mut target = session::target(ends[1], stop)?;
    // A view has more requirements than any view that it reads.
    views.sort_by_cached_key(|view| schema.requirements([*view]).len());
    for view in views {
        let sql_name = schema.sql_name(view).unwrap_or_default();
        let name = schema.name(view).unwrap_or_default();
        let on_source = digest(&mut source, &sql_name)?;
        if on_source.is_some() && on_source == digest(&mut target, &sql_name)? {
            continue;
        }
        tracing::info!("refreshing the materialized view {name}");
        // The query runs as the view's owner, who sees what the policies let through.
        let refresh = format!(
            "select pg_catalog.set_config('row_security', 'on', true);
             refresh materialized view {sql_name}"
        );
        match loader.execute(&refresh) {
            Err(error) if error.kind() == ErrorKind::Failed => tracing::warn!(
                "the materialized view {name} could not be refreshed on the target ({error}); \
                 refresh it there once its query works"
            ),
            outcome => outcome?,
        }
    }
    Ok(())
}

/// `None` if the view cannot be read.
fn digest(conn: &mut Conn, view: &str) -> Result<Option<String>> {
    match conn.query_one(&install::digest_of(view), &[]) {
        Ok(row) => Ok(Some(row.text(0)?.to_owned())),
        Err(error) if error.kind() == ErrorKind::Failed => Ok(None),
        Err(error) => Err(error),
    }
}
