//! What must hold after every step, and at the end.

use txferry_core::Position;

use crate::database::Database;
use crate::hazards::Hazard;
use crate::replica::server::Sighting;
use crate::world::{Ending, World};

impl World {
    pub fn check(&mut self) -> Result<(), Ending> {
        self.check_sightings()?;
        self.check_workers()?;
        self.check_freshness()
    }

    /// Once an abort has been read, its worker finds that out before it meets a definition that
    /// does not fit its rows. The loader hides a worker's failure, so only this shows the fault.
    fn check_workers(&self) -> Result<(), Ending> {
        match self.workers.take_misreading() {
            Some(error) => Err(Ending::broken(format!(
                "a worker misread an aborted transaction: {error}"
            ))),
            None => Ok(()),
        }
    }

    /// Consistent, once and exact: after each commit the target shows the source's state at one
    /// position, which never goes back.
    fn check_sightings(&mut self) -> Result<(), Ending> {
        let sightings = std::mem::take(&mut self.server.borrow_mut().sightings);
        for sighting in sightings {
            let mut position = sighting.position;
            for txn in &sighting.committed_entries {
                let Some(commit) = self.source.commit_position(*txn) else {
                    return Err(Ending::broken("an uncommitted write is visible"));
                };
                position = position.max(commit);
            }
            if position < self.seen {
                return Err(Ending::broken("the target went back in time"));
            }
            if sighting.data != self.expected(position, &sighting) {
                return Err(Ending::broken(format!(
                    "at position {position} the target has a state that the source did not"
                )));
            }
            self.seen = position;
        }
        Ok(())
    }

    /// The source's state at a position, but for what does not follow the stream. A table that
    /// needs a sync has the source's columns and any rows. A skipped table stays as it was.
    fn expected(&mut self, position: Position, sighting: &Sighting) -> Database {
        let mut expected = self.source.state_at(position);
        for oid in &sighting.needing_sync {
            if let Some(table) = expected.tables.get_mut(oid)
                && let Some(seen) = sighting.data.tables.get(oid)
            {
                table.rows = seen.rows.clone();
            }
        }
        if sighting.is_view_stale {
            expected.view = sighting.data.view.clone();
        }
        for (oid, frozen) in &self.server.borrow().frozen {
            let at_source = expected.tables.remove(oid);
            let Some(frozen) = frozen else { continue };
            if at_source.is_some_and(|table| table.columns != frozen.columns) {
                self.hazards.meet(Hazard::SkippedTableAltered);
            }
            expected.tables.insert(*oid, frozen.clone());
        }
        expected
    }

    /// The lag is true: the target lacks no commit from before the time that it is said to be
    /// current at.
    fn check_freshness(&self) -> Result<(), Ending> {
        let Some(loader) = self
            .process
            .as_ref()
            .and_then(|process| process.loader.as_ref())
        else {
            return Ok(());
        };
        // While only some lanes have committed a batch, the checkpoint moves without a sighting.
        let held = self.seen.max(self.target_position());
        match self.source.next_commit_time(held) {
            Some(missing) if missing < loader.current_at() => {
                Err(Ending::broken("the lag is understated"))
            }
            _ => Ok(()),
        }
    }

    /// Whether txferry has caught up with every table that is not skipped, and has let go of the
    /// source's WAL and of its transactions on the target.
    pub fn is_settled(&self) -> bool {
        let head = self.source.head();
        let server = self.server.borrow();
        self.source.is_idle()
            && self.target_position() == head
            && self.source.confirmed == head
            && server.stored.needing_sync().is_empty()
            && server.map.is_empty()
            && server.open.is_empty()
    }
}
