//! Calls on the statistics of columns.

use std::collections::BTreeMap;

use txferry_core::Result;

use super::{BATCH, Metastore, named};
use crate::model::{self, CATALOG, TABLE, TableName, column};
use crate::thrift::{Binary, Struct, Value, fields};

/// Hive 4 keeps statistics for each engine. Hive 3 ignores the field.
const ENGINE: &str = "hive";
const COLUMNS: i16 = 1;

/// The statistics of each partition that has any. Those of a table without partitions are under
/// `None`.
pub type StatisticsByPart = BTreeMap<Option<String>, Binary>;

impl Metastore {
    /// The statistics of these partitions, or of the table itself if it has none. `name` is the
    /// table's name in this metastore.
    pub fn column_statistics(
        &mut self,
        name: &TableName,
        table: &Struct,
        partitions: &[&str],
    ) -> Result<StatisticsByPart> {
        let columns = TABLE.columns(table).iter().filter_map(Value::as_struct);
        let request = named(name).with(
            3,
            Value::texts(columns.filter_map(|it| it.text(column::NAME))),
        );
        let mut found = StatisticsByPart::new();
        if !model::is_partitioned(table) {
            let reply = self.request("get_table_statistics_req", request.with(6, ENGINE))?;
            found.extend(pack(reply.items(1)).map(|columns| (None, columns)));
            return Ok(found);
        }
        for names in partitions.chunks(BATCH) {
            let request = request.clone().with(4, Value::texts(names)).with(7, ENGINE);
            let reply = self.request("get_partitions_statistics_req", request)?;
            for (partition, columns) in reply.entries(1) {
                if let (Some(partition), Value::List(_, columns)) = (partition.as_text(), columns) {
                    found
                        .extend(pack(columns).map(|columns| (Some(partition.to_owned()), columns)));
                }
            }
        }
        Ok(found)
    }

    /// Hive then marks these statistics as accurate.
    pub fn set_column_statistics(
        &mut self,
        table: &TableName,
        parts: &[(Option<&str>, &Binary)],
    ) -> Result<()> {
        let mut all = Vec::new();
        for (partition, columns) in parts {
            let mut owner =
                fields!(1 => partition.is_none(), 2 => &table.db, 3 => &table.table, 6 => CATALOG);
            if let Some(partition) = partition {
                owner.set(4, *partition);
            }
            let columns = Value::structs(columns.0.unpack().take_children(COLUMNS));
            all.push(fields!(1 => owner, 2 => columns, 4 => ENGINE));
        }
        let request = fields!(1 => Value::structs(all), 2 => false, 5 => ENGINE);
        self.request("set_aggr_stats_for", request)?;
        Ok(())
    }
}

/// Sorts the columns by name, so that equal statistics compare equal. There may be none.
fn pack(columns: &[Value]) -> Option<Binary> {
    let mut columns = Vec::from_iter(columns.iter().filter_map(Value::as_struct).cloned());
    columns.sort_by(|a, b| a.text(column::NAME).cmp(&b.text(column::NAME)));
    (!columns.is_empty()).then(|| Binary(fields!(COLUMNS => Value::structs(columns)).into()))
}
