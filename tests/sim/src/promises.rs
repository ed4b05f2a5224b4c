//! What must hold after every step, and at the end.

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
            for txn in sighting.committed_entries {
                let Some(commit) = self.source.commit_position(txn) else {
                    return Err(Ending::broken("an uncommitted write is visible"));
                };
                position = position.max(commit);
            }
            if position < self.seen {
                return Err(Ending::broken("the target went back in time"));
            }
            if !self.source.had_state_at(position, &sighting.data) {
                return Err(Ending::broken(format!(
                    "at position {position} the target has a state that the source did not"
                )));
            }
            self.seen = position;
        }
        Ok(())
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
        match self.source.next_commit_time(self.seen) {
            Some(missing) if missing < loader.current_at() => {
                Err(Ending::broken("the lag is understated"))
            }
            _ => Ok(()),
        }
    }

    /// Whether txferry has caught up, and has let go of the source's WAL and of its transactions on
    /// the target.
    pub fn is_settled(&self) -> bool {
        let head = self.source.head();
        let server = self.server.borrow();
        self.source.is_idle()
            && self.target_position() == head
            && self.source.confirmed == head
            && server.map.is_empty()
            && server.open.is_empty()
    }
}
