//! Gives each table of a batch its [lanes](crate::lanes), and leaves out what those have loaded.

use txferry_core::{Error, ObjectId, Result};

use super::Applier;
use crate::lanes::{Route, Sharing, Splitter};
use crate::row::RowChange;
use crate::target::{LoadedTable, Session};

impl<S: Session> Applier<'_, S> {
    /// A table keeps its route through a flush.
    pub(super) fn route(&mut self, table: &LoadedTable, lanes: u16) -> Result<Route> {
        if let Some(route) = self.out.applied.routes.get(&table.id) {
            return Ok(*route);
        }
        let splitter = Splitter::of(&table.shape, lanes, self.task.tuning.lane_run_bits);
        let route = match (self.out.session.sharing(self.out.model, table)?, splitter) {
            (Sharing::None, _) => Route::OWN,
            (Sharing::Rows { guarded }, Some(splitter)) if guarded.is_empty() => {
                Route::ByKey(splitter)
            }
            (Sharing::Rows { guarded }, Some(splitter)) if self.task.mode.shares_guarded => {
                self.guarded.insert(table.id, guarded);
                Route::ByKey(splitter)
            }
            (Sharing::Rows { .. }, _) => Route::whole(table.id, lanes),
        };
        self.out.applied.routes.insert(table.id, route);
        Ok(route)
    }

    /// Whether a change is still to be loaded. One that lanes cannot share gives its table to one.
    #[inline]
    pub(super) fn is_due_in_lanes(&mut self, id: ObjectId, change: &RowChange) -> Result<bool> {
        let Some(table) = self.netter.table(id) else {
            return Ok(true);
        };
        let mode = self.task.mode;
        if mode
            .loaded
            .iter()
            .any(|end| end.covers(id, &table.shape, change))
        {
            return Ok(false);
        }
        if let (Route::ByKey(splitter), Some(lanes)) = (table.route, mode.lanes)
            && (splitter.lane_of_event(change).is_none() || self.hides_guarded_value(id, change))
        {
            self.stop_sharing(id, lanes)?;
        }
        Ok(true)
    }

    /// Whether netting would keep the target from ever seeing some value of a unique index.
    #[inline]
    fn hides_guarded_value(&mut self, id: ObjectId, change: &RowChange) -> bool {
        let Some(guarded) = self.guarded.get(&id) else {
            return false;
        };
        let Some(held) = self.netter.replaced_by(id, change) else {
            return false;
        };
        change.new.is_none_or(|new| {
            let mut cells = held.cells().zip(new.cells()).enumerate();
            cells.any(|(place, (held, new))| {
                held != new && !new.is_unchanged() && guarded.contains(&place)
            })
        })
    }

    /// That is too late once some of the table's changes are written.
    fn stop_sharing(&mut self, id: ObjectId, lanes: u16) -> Result<()> {
        if self.out.applied.written.contains_key(&id) {
            return Err(Error::failed("a row's key or unique value has changed"));
        }
        let whole = Route::whole(id, lanes);
        self.out.applied.routes.insert(id, whole);
        if let Some(table) = self.netter.table_mut(id) {
            table.route = whole;
        }
        Ok(())
    }
}
