//! The tables of other engines: where their files really are, and which keep more than partitions.

use txferry_core::{Error, Result};

use super::ObjectReader;
use crate::files::{has_format_metadata, location};
use crate::model::{self, PARTITION, TABLE, table};
use crate::thrift::Struct;

impl ObjectReader<'_> {
    /// Leaves a table with a `path` for Spark that is a full URL in its own folder, so that the
    /// target's is in the target's folder.
    pub(super) fn settle_spark_path(&mut self, definition: &mut Struct) -> Result<()> {
        let is_read_by_spark = model::spark_provider(definition).is_some();
        let (Some(stated), Some(path)) = (
            TABLE.stated_location(definition),
            TABLE.spark_path(definition),
        ) else {
            return Ok(());
        };
        if !is_read_by_spark && !TABLE.has_placeholder(definition) && !is_url_beside(path, stated) {
            return Ok(());
        }
        let path = location::resolve(path, stated);
        let is_in_folder = location::within(&path, stated).is_some();
        if !is_in_folder {
            model::reveal_spark_folder(definition);
        }
        let folder = TABLE
            .stated_location(definition)
            .unwrap_or_default()
            .to_owned();
        if is_in_folder || TABLE.has_placeholder(definition) {
            TABLE.set_spark_path(definition, &path);
            return Ok(());
        }
        // Hive has moved the table, or made it like another, and has left the `path` behind.
        if is_read_by_spark && self.files.exists(&path)? {
            return Err(Error::failed(format!(
                "Hive reads it from {folder}, and Spark from {path}"
            ))
            .with_help("make its location and its serde's property 'path' the same"));
        }
        TABLE.set_spark_path(definition, &folder);
        Ok(())
    }

    /// Whether a partitioned table's folder must be copied whole, because its readers find their
    /// files by the folder or by metadata in it.
    pub(super) fn is_read_by_folder(&self, definition: &Struct, folder: &str) -> Result<bool> {
        let finder = definition.property(table::PROPERTIES, "spark.sql.partitionProvider");
        let is_listed_by_spark =
            model::spark_provider(definition).is_some() && finder != Some("catalog");
        Ok(!TABLE.has_links(definition)
            && (is_listed_by_spark || has_format_metadata(self.files, folder)?))
    }
}

/// A partition inherits the `path` of its table, and keeps it when the table moves.
pub(super) fn settle_partition_path(partition: &mut Struct, table_folder: &str) {
    let own = PARTITION.location(partition).unwrap_or_default();
    if let Some(path) = PARTITION.spark_path(partition)
        && is_url_beside(path, table_folder)
        && location::within(path, own).is_none()
    {
        PARTITION.set_spark_path(partition, table_folder);
    }
}

/// Whether a property's value is a URL in the same file system as a folder.
fn is_url_beside(value: &str, folder: &str) -> bool {
    value.contains(":/") && location::root(value) == location::root(folder)
}
