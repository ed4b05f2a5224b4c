//! Gives tables and partitions the statistics of their columns.

use txferry_core::Result;

use super::Applier;
use super::planned_part::PlannedPart;
use super::tables::DefinedTable;
use crate::metastore::{BATCH, StatisticsByPart};

impl Applier<'_> {
    pub(super) fn define_statistics(
        &mut self,
        table: &DefinedTable<'_>,
        parts: &[PlannedPart<'_>],
    ) -> Result<()> {
        let parts = Vec::from_iter(parts.iter().filter(|part| part.image.statistics.is_some()));
        for parts in parts.chunks(BATCH) {
            if let Err(error) = self.set_statistics(table, parts) {
                return self.warn_of_refusal(
                    &format!("the column statistics of {} are not carried", table.name),
                    error,
                );
            }
        }
        Ok(())
    }

    fn set_statistics(
        &mut self,
        table: &DefinedTable<'_>,
        parts: &[&PlannedPart<'_>],
    ) -> Result<()> {
        let mut found = StatisticsByPart::new();
        if !table.is_new {
            let names = Vec::from_iter(parts.iter().filter_map(|part| part.image.name()));
            let definition = table.content.definition.unpack();
            found = self
                .metastore
                .column_statistics(&table.name, &definition, &names)?;
        }
        let mut changed = Vec::new();
        let mut partitions = Vec::new();
        for part in parts {
            let name = part.image.name();
            let present = found.get(&name.map(str::to_owned));
            if let Some(wanted) = part
                .image
                .statistics
                .as_ref()
                .filter(|it| Some(*it) != present)
            {
                changed.push((name, wanted));
                partitions.extend(part.wanted(table));
            }
        }
        if changed.is_empty() {
            return Ok(());
        }
        self.metastore
            .set_column_statistics(&table.name, &changed)?;
        // Hive has marked them as accurate, and would answer queries from them. This takes that back.
        if partitions.is_empty() {
            let marked = self.read_back(&table.name)?;
            self.alter(table, &marked)?;
            return Ok(());
        }
        self.metastore.alter_partitions(&table.name, partitions)
    }
}
