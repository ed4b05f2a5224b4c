//! Finds the stored generated columns that the target has computed otherwise than the source.

use std::collections::BTreeSet;

use txferry_core::{ObjectId, Result};
use txferry_pgschema::Table;
use txferry_pgwire::Conn;

use crate::apply::sandbox::Scanned;
use crate::server::{generated, reading, session};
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
        let name = self.schema.sql_name(id).unwrap_or_default();
        let scanned = Scanned {
            name: &name,
            with_partitions: false,
        };
        let query = |from: &str| generated::sums(from, &[], &columns);
        let Some(on_source) = rows.ask(reader, table, &query(&scanned.from()))? else {
            return Ok(());
        };
        let on_target = reading::query(conn, scanned, &self.setup.search_path, query)?;
        let on_target = on_target.into_iter().next().unwrap_or_default();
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
