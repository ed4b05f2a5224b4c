//! What the user asks for, which is taken up before a loader starts: `resync` and `skip`.

use std::collections::{BTreeMap, BTreeSet};

use txferry_core::{ErrorKind, ObjectId, Result};
use txferry_stream::model::Model;

use crate::database::{Row, VIEW};
use crate::hazards::Hazard;
use crate::replica::rows;
use crate::replica::target::SimTarget;
use crate::source::records;
use crate::world::World;

impl World {
    /// Sometimes skips a table, which may not have been made yet.
    pub fn request_skip(&mut self) {
        let mut server = self.server.borrow_mut();
        // A transaction in the txn map may have written the table already.
        let is_possible = self.makes_requests && server.frozen.is_empty() && server.map.is_empty();
        if !is_possible || self.rng.u8(..40) > 0 {
            return;
        }
        let mut tables = BTreeSet::from_iter(server.data.tables.keys().copied());
        tables.retain(|table| *table > VIEW);
        tables.insert(self.source.next_table());
        let table = self.rng.choice(tables).expect("one was just added");
        let name = format!("public.{}", records::table_name(table));
        server.stored.states.skips.insert(name);
        let as_it_is = server.data.tables.get(&table).cloned();
        server.frozen.insert(table, as_it_is);
    }

    /// Sometimes marks tables as stale, and stores the model's edits. Returns those of the tables
    /// that still have the source's rows of the target's position.
    pub fn request_resyncs(
        &mut self,
        target: &mut SimTarget,
        model: &mut Model,
    ) -> Result<BTreeSet<ObjectId>> {
        let mut tables = BTreeSet::new();
        if self.makes_requests && self.rng.u8(..4) == 0 {
            tables.extend(model.schema.tables());
            tables.retain(|table| model.follows(*table) && self.rng.bool());
        }
        for table in &tables {
            model.mark_stale(*table);
        }
        target.store_edits(model)?;
        for table in tables.clone() {
            if self.rng.u8(..3) == 0 {
                tables.remove(&table);
                self.tamper(target, table)?;
            }
        }
        Ok(tables)
    }

    /// Gives a table on the target rows that the source need never have had.
    fn tamper(&mut self, target: &SimTarget, table: ObjectId) -> Result<()> {
        let row = Row {
            id: self.rng.u8(..8),
            rank: self.rng.u8(..8),
            ..Row::default()
        };
        let wrong = BTreeMap::from([(row.id, row)]);
        match rows::replace(target.connection(), table.0 as u32, &wrong) {
            Ok(_) => self.hazards.meet(Hazard::RowsTamperedWith),
            // A streamed transaction has locked or dropped the table.
            Err(error) if error.kind() == ErrorKind::Failed => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}
