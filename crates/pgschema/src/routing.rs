//! Tables whose rows may lie in other partitions on the target.
//!
//! An enum's value hashes by its OID, as a `regclass` does, and OIDs differ between servers. So the
//! rows of such a partition are written through the partitioned table, and only that table as a
//! whole is equal at both ends. The same goes for every table of a target that has its own schema.

use txferry_core::ObjectId;
use txferry_pgwire::ident;

use crate::record::{Attribute, Def};
use crate::{Record, Schema, render};

/// The upper half of a type's id, which is the OID of `pg_type`.
const TYPES: u64 = 1247 << 32;

impl Schema {
    /// The table through which a partition's rows must be written, if they cannot be written to it.
    pub fn routing_root(&self, table: ObjectId) -> Option<ObjectId> {
        if self.settings.rows_only {
            return self.root_by_name(table);
        }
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

    /// The table whose namesake takes the rows, where the target's partitions are its own. A table
    /// that others inherit from has none, since its rows must be told from theirs.
    fn root_by_name(&self, table: ObjectId) -> Option<ObjectId> {
        let record = self
            .get(table)
            .filter(|record| record.relkind() == Some('r'))?;
        if record.relation()?.bound.is_some() {
            return self.lineage(table).last().map(|root| root.id);
        }
        self.children(table).next().is_none().then_some(table)
    }

    /// What follows FROM to reach a table's rows on the target, with those of its other receivers.
    pub fn scan_name(&self, table: ObjectId) -> Option<String> {
        match self.routing_root(table) {
            Some(root) => self.sql_name(root),
            None => Some(format!("ONLY {}", self.sql_name(table)?)),
        }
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
        if self.settings.rows_only {
            let delete = |name| render::with_users_path(&format!("DELETE FROM {name}"));
            return Vec::from_iter(self.scan_name(table).map(delete));
        }
        let mut statements = Vec::new();
        for receiver in self.receivers(table) {
            let (off, on) = render::silence(self, receiver, |_| true);
            statements.extend(off);
            statements.extend(self.delete_rows(receiver));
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
