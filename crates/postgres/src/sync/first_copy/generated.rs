//! Finds the stored generated columns that the target has computed otherwise than the source.

use std::collections::BTreeSet;

use txferry_core::{ObjectId, Result};
use txferry_pgschema::Table;
use txferry_pgwire::Conn;

use crate::server::reading::{self, NeededPath};
use crate::server::{generated, session};
use crate::sync::fill::{Filler, Rows};

impl Filler<'_> {
    /// Warns of each stored generated column for which the target has computed other values than
    /// the source has.
    pub(super) fn compare_generated_columns(
        &self,
        rows: &impl Rows,
        needs_sync: &BTreeSet<ObjectId>,
    ) -> Result<()> {
        let mut tables = Vec::new();
        for id in self.schema.tables() {
            // A routed partition may hold other rows on the target than on the source.
            let has_same_rows = !needs_sync.contains(&id) && self.schema.routing_root(id).is_none();
            if has_same_rows
                && let Some(table) = self.schema.table(id)
                && table.logged
                && !self.setup.rows_only
                && !generated::columns(&table).is_empty()
            {
                tables.push((id, table));
            }
        }
        self.meter.in_parallel(
            &tables,
            |stop| Ok((rows.open(stop)?, session::target(self.info, stop)?)),
            |(reader, conn), (id, table)| self.compare_generated_of(rows, reader, conn, *id, table),
        )
    }

    fn compare_generated_of<R: Rows>(
        &self,
        rows: &R,
        reader: &mut R::Reader,
        conn: &mut Conn,
        id: ObjectId,
        table: &Table,
    ) -> Result<()> {
        let columns = generated::columns(table);
        let from = format!("only {}", self.schema.sql_name(id).unwrap_or_default());
        let query = generated::sums(&from, &[], &columns);
        let Some(on_source) = rows.ask(reader, table, &query)? else {
            return Ok(());
        };
        conn.execute("begin")?;
        if reading::lock(conn, &from)? == NeededPath::Users {
            reading::use_path(conn, &self.setup.search_path)?;
        }
        let on_target = conn.query_one(&query, &[])?;
        conn.execute("rollback")?;
        for column in generated::differing(&columns, &on_source, &on_target) {
            tracing::warn!(
                "{}: {}",
                self.schema.name(id).unwrap_or_default(),
                generated::explain(column)
            );
        }
        Ok(())
    }
}
