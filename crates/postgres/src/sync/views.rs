//! Materialized views over tables whose rows were mended.

use txferry_core::{ErrorKind, ObjectId, Result, Stop};
use txferry_pgschema::{Schema, install};
use txferry_pgwire::{Conn, ConnInfo, Row};

use crate::apply::sandbox::{Scanned, USERS_PATH};
use crate::server::{reading, session};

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
        let scanned = Scanned {
            name: &sql_name,
            with_partitions: false,
        };
        let on_source = digest(source.simple(&install::digest_of(&sql_name)))?;
        let on_target = reading::query(&mut target, scanned, "", install::digest_of);
        if on_source.is_some() && on_source == digest(on_target)? {
            continue;
        }
        tracing::info!("refreshing the materialized view {name}");
        // The query runs as the view's owner, who sees what the policies let through.
        let refresh = format!(
            "select pg_catalog.set_config('row_security', 'on', true); {USERS_PATH};
             refresh materialized view {sql_name}"
        );
        match loader.execute(&refresh) {
            Err(error) if error.kind() == ErrorKind::Failed => tracing::warn!(
                "the materialized view {name} could not be refreshed on the target ({error}); \
                 refresh it there once its query works"
            ),
            Err(error) => return Err(error),
            Ok(()) => {
                let refreshed = reading::query(&mut target, scanned, "", install::digest_of);
                if on_source.is_some() && on_source != digest(refreshed)? {
                    tracing::warn!(
                        "the materialized view {name} has other rows than the source's, which may \
                         be older than its tables; refresh it on the source"
                    );
                }
            }
        }
    }
    Ok(())
}

/// `None` if the view cannot be read.
fn digest(answer: Result<Vec<Row>>) -> Result<Option<Row>> {
    match answer {
        Ok(rows) => Ok(rows.into_iter().next()),
        Err(error) if error.kind() == ErrorKind::Failed => Ok(None),
        Err(error) => Err(error),
    }
}
