//! Tables whose rows all arrive in the stream, between a `SyncBegin` and a `SyncEnd`, and routed
//! partitions, whose rows cannot be emptied or moved by themselves.

use std::collections::BTreeSet;

use txferry_core::{Error, ObjectId, Result};
use txferry_pgschema::{Change, Schema};

use super::Model;

impl Model {
    /// Where a table joins or leaves partitions whose rows are routed, the rows on the target
    /// cannot follow it. So they are all deleted before the command, by the SQL that this returns,
    /// and are synced.
    pub(super) fn follow_rerouting(
        &mut self,
        before: &Schema,
        table: ObjectId,
    ) -> Result<Vec<String>> {
        let old_root = before.routing_root(table);
        let new_root = self.schema.routing_root(table);
        let leaves = old_root.is_some_and(|root| self.schema.get(root).is_some());
        // Through a dump a table can still join, if the target's server finds its rows in their
        // place.
        let joins = new_root.is_some() && before.get(table).is_some() && self.setup.dump.is_none();
        if old_root == new_root || !(leaves || joins) {
            return Ok(Vec::new());
        }
        self.expect_a_source(&before.path(table).unwrap_or_default().to_string())?;
        let mut tables = BTreeSet::from_iter(before.receivers(table));
        tables.extend(self.schema.receivers(table));
        if self.setup.rows_only {
            return Ok(self.compare_rerouted(before, table, tables));
        }
        let mut emptied = BTreeSet::new();
        let mut statements = Vec::new();
        for id in tables {
            if before.table(id).is_some() && !emptied.contains(&id) {
                emptied.extend(before.receivers(id));
                statements.extend(before.delete_all(id));
            }
            if self.is_table(id) {
                self.want(id);
            } else {
                self.set_state(id, None);
            }
        }
        Ok(statements)
    }

    /// A target with its own schema keeps its rows until they are compared. Only where no partition
    /// is left to compare are they deleted, by the SQL that this returns.
    fn compare_rerouted(
        &mut self,
        before: &Schema,
        table: ObjectId,
        receivers: BTreeSet<ObjectId>,
    ) -> Vec<String> {
        for receiver in receivers {
            self.mark_stale(receiver);
        }
        let old_root = before.routing_root(table);
        let family = old_root.map(|root| self.schema.family(root));
        match family {
            Some(family) if family.iter().all(|member| member.table().is_none()) => {
                let name = old_root.and_then(|root| self.schema.sql_name(root));
                Vec::from_iter(name.map(|name| format!("DELETE FROM {name}")))
            }
            _ => Vec::new(),
        }
    }

    /// For a routed partition that is truncated without its siblings. Returns the SQL that empties
    /// them all until they are synced.
    pub fn sync_siblings(&mut self, table: ObjectId) -> Result<Vec<String>> {
        self.expect_a_source(&self.name(table))?;
        if self.setup.rows_only {
            self.mark_stale(table);
            return Ok(Vec::new());
        }
        Ok(self.empty_siblings(table))
    }

    fn empty_siblings(&mut self, table: ObjectId) -> Vec<String> {
        for sibling in self.schema.receivers(table) {
            self.want(sibling);
        }
        self.schema.delete_all(table)
    }

    /// A dump cannot be asked for a table sync.
    fn expect_a_source(&self, table: &str) -> Result<()> {
        if self.setup.dump.is_none() {
            return Ok(());
        }
        Err(Error::failed(format!(
            "{table} is a hash partition of an enum, whose rows lie in other partitions on the \
             target, so a dump cannot truncate, detach or drop it by itself"
        ))
        .with_help("make a new dump and load it into an empty database"))
    }

    /// Returns the SQL that empties a table, all of whose rows are about to arrive.
    pub fn begin_sync(&mut self, table: ObjectId) -> Vec<String> {
        self.passing_over = None;
        // A sync that is under way beside the stream must be the only writer of its table.
        let is_left_to_sync = self.setup.rows_only
            || (self.needs_sync(table)
                && self.setup.dump.is_none()
                && !self.refilling.contains(&table));
        if !self.is_table(table) || self.states.aside(table).is_some() || is_left_to_sync {
            self.mark_stale(table);
            self.passing_over = Some(table);
            return Vec::new();
        }
        let mut statements = Vec::new();
        // The first of a set of routed partitions empties them all. Any whose rows do not follow
        // still needs a sync.
        if self.schema.routing_root(table).is_some() {
            let is_empty_already = self.refilling.remove(&table);
            if !is_empty_already {
                statements = self.empty_siblings(table);
                self.refilling = BTreeSet::from_iter(self.schema.receivers(table));
                self.refilling.remove(&table);
            }
        }
        statements.extend(self.schema.begin_sync(table));
        statements
    }

    /// Returns the SQL that puts back the constraints of a table whose rows have all arrived.
    pub fn end_sync(&mut self, table: ObjectId) -> Vec<String> {
        if self.passing_over.take() == Some(table) {
            return Vec::new();
        }
        self.set_state(table, None);
        self.schema.end_sync(table)
    }

    /// Whether the rows of a table's reload are to be loaded.
    pub fn loads_reload(&self, table: ObjectId) -> bool {
        self.passing_over != Some(table)
    }

    /// SQL that empties the tables which need a sync, and whose rows must fit a command.
    pub fn delete_misfits(&mut self, changes: &[Change]) -> Vec<String> {
        let preview = self.schema.previewing(changes);
        let records = changes.iter().filter_map(|change| preview.get(change.id()));
        let mut tables: BTreeSet<ObjectId> = records
            .flat_map(|record| preview.tables_bound_by(record))
            .collect();
        tables.retain(|table| self.needs_sync(*table) && self.is_table(*table));
        let mut statements = Vec::new();
        for table in tables {
            self.mark_stale(table);
            statements.extend(self.schema.delete_all(table));
        }
        statements
    }
}
