//! The statements on one table.

use std::collections::BTreeSet;

use super::hiveql::{self, literal};
use crate::model::{self, TableName};
use crate::thrift::{Properties, Struct};

/// A table as the source has it now.
pub struct Present<'a> {
    pub name: &'a TableName,
    pub definition: &'a Struct,
    /// Quoted, at each end.
    pub on_source: String,
    pub on_target: String,
}

impl Present<'_> {
    pub fn is(&self, kind: &str) -> bool {
        model::is_type(self.definition, kind)
    }

    /// `partition` may be empty.
    pub fn export(&self, folder: &str, partition: &str) -> Vec<String> {
        const MERGING: [&str; 3] = ["mapfiles", "mapredfiles", "tezfiles"];
        let what = format!("{} {partition}", self.on_source);
        let export = format!("EXPORT TABLE {} TO '{folder}'", what.trim_end());
        if !model::is_transactional(self.definition) || model::is_insert_only(self.definition) {
            return vec![export];
        }
        // Hive 3 exports such a table through a query. If it merges that query's files, it puts them
        // into a delta folder, and IMPORT finds no rows. The last statement fails on such a folder.
        let mut statements = Vec::from(MERGING.map(|kind| format!("SET hive.merge.{kind}=false")));
        statements.push(export);
        statements.extend(MERGING.map(|kind| format!("RESET hive.merge.{kind}")));
        let levels = "/*".repeat(model::partition_keys(self.definition).count());
        statements.push(format!("dfs -rm -f {folder}{levels}/delta_0000000_*"));
        statements
    }

    pub fn import(&self, folder: &str) -> Vec<String> {
        const SETTING: &str = "hive.metastore.dml.events";
        let import = format!("IMPORT TABLE {} FROM '{folder}'", self.on_target);
        if !model::is_insert_only(self.definition) {
            return vec![import];
        }
        // Hive 3 fails as it logs a write to such a table.
        vec![
            format!("SET {SETTING}=false"),
            import,
            format!("RESET {SETTING}"),
        ]
    }

    pub fn alter(&self, clause: &str) -> String {
        format!("ALTER TABLE {} {clause}", self.on_target)
    }

    /// The statements that give these keys the values that they have in `properties`, or none.
    pub fn set_properties(
        &self,
        keys: &BTreeSet<String>,
        mut properties: Properties,
    ) -> Vec<String> {
        properties.retain(|key, _| keys.contains(key));
        let unset = Vec::from_iter(keys.iter().filter(|key| !properties.contains_key(*key)));
        let mut statements = Vec::new();
        if !properties.is_empty() {
            statements
                .push(self.alter(&format!("SET TBLPROPERTIES {}", hiveql::pairs(&properties))));
        }
        if !unset.is_empty() {
            let keys = hiveql::list(unset.into_iter().map(|key| literal(key)));
            statements.push(self.alter(&format!("UNSET TBLPROPERTIES IF EXISTS {keys}")));
        }
        statements
    }
}
