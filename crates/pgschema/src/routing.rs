//! Hash partitions whose rows lie otherwise on the target.
//!
//! An enum's value hashes by its OID, as a `regclass` does, and OIDs differ between servers. So the
//! rows of such a partition are written through the partitioned table, and only that table as a
//! whole is equal at both ends.

use txferry_core::ObjectId;
use txferry_pgwire::ident;

use crate::record::{Attribute, Def};
use crate::{Record, Schema, render};

/// The upper half of a type's id, which is the OID of `pg_type`.
const TYPES: u64 = 1247 << 32;

impl Schema {
    /// The table through which a partition's rows must be written, if they cannot be written to it.
    pub fn routing_root(&self, table: ObjectId) -> Option<ObjectId> {
        self.get(table)?.relation()?.bound.as_ref()?;
        let root = self
            .lineage(table)
            .into_iter()
            .skip(1)
            .rfind(|above| self.hashes_oids(above))?;
        // Logged rows must never be routed into an unlogged partition, which a crash or a cutover
        // empties.
        let leaves: Vec<_> = self
            .family(root.id)
            .into_iter()
            .filter_map(Record::table)
            .collect();
        leaves
            .windows(2)
            .all(|pair| pair[0].logged == pair[1].logged)
            .then_some(root.id)
    }

    /// The tables that can hold one of this table's rows on the target: itself, or all below its
    /// routing root.
    pub fn receivers(&self, table: ObjectId) -> Vec<ObjectId> {
        let Some(root) = self.routing_root(table) else {
            return vec![table];
        };
        self.family(root)
            .into_iter()
            .filter(|member| member.table().is_some())
            .map(Record::id)
            .collect()
    }

    /// The name to write a table's rows to.
    pub fn load_name(&self, table: ObjectId) -> Option<String> {
        self.sql_name(self.routing_root(table).unwrap_or(table))
    }

    /// SQL that deletes the rows of all of a table's receivers, whatever foreign keys there are.
    pub fn delete_all(&self, table: ObjectId) -> Vec<String> {
        let mut statements = Vec::new();
        for receiver in self.receivers(table) {
            let (off, on) = render::silence(self, receiver, |_| true);
            statements.extend(off);
            statements.extend(
                self.sql_name(receiver)
                    .map(|name| format!("DELETE FROM ONLY {name}")),
            );
            statements.extend(on);
        }
        statements
    }

    fn hashes_oids(&self, table: &Record) -> bool {
        let Some(relation) = table.relation() else {
            return false;
        };
        let Some(key) = relation
            .partition_key
            .as_ref()
            .filter(|key| key.starts_with("HASH"))
        else {
            return false;
        };
        relation
            .live()
            .any(|column| key.contains(&ident(&column.name)) && self.holds_oids(table, column))
    }

    fn holds_oids(&self, table: &Record, column: &Attribute) -> bool {
        if column.text_only && self.names_objects(table.id) {
            return true;
        }
        // An array type has no record, so any of the table's types may be its element.
        let is_array = column.type_name.ends_with("[]");
        let start = if is_array {
            table.id
        } else {
            ObjectId(TYPES | u64::from(column.type_key.0))
        };
        self.types_within(start)
            .iter()
            .any(|record| matches!(record.def, Def::Enum { .. }))
    }
}
