//! Which tables a loader's connection writes through the [sandbox](super::sandbox), and what its
//! open transaction has made there.

use std::sync::Arc;

use foldhash::HashMap;
use txferry_core::{ObjectId, Result};
use txferry_stream::catalog::TxnState;
use txferry_stream::model::Model;
use txferry_stream::row::Format;

use super::link::{Expected, Link, SearchPath};
use super::sandbox::{self, Door, Runner, Scanned, Stage, Use};

#[derive(Default)]
pub struct Confinement {
    runners: HashMap<ObjectId, Finding>,
    doors: HashMap<ObjectId, Door>,
    /// By table, and by the OIDs of the values' types.
    stages: HashMap<(ObjectId, Vec<u32>), Stage>,
    /// Whether the transaction may have made a sandbox. A rollback to a savepoint can bring back
    /// one that was dropped, so this holds until the transaction ends.
    may_be_open: bool,
    may_have_views: bool,
}

struct Finding {
    runner: Option<Arc<Runner>>,
    /// The loader makes every schema change itself, or hears of it between two batches. A streaming
    /// worker does not, and so can trust a finding only while it has the table locked.
    state: TxnState,
}

impl Confinement {
    /// For when the schema has changed, or may have.
    pub fn forget_tables(&mut self) {
        self.runners.clear();
        self.doors.clear();
        self.stages.clear();
    }

    pub fn may_have_views(&self) -> bool {
        self.may_have_views
    }

    /// For a rollback to a savepoint.
    pub fn undo_closing(&mut self) {
        self.may_have_views = self.may_be_open;
    }

    pub fn note_ddl(&mut self, sql: &str) {
        self.may_be_open |= sandbox::may_open(sql);
    }

    pub fn end_transaction(&mut self) {
        self.runners
            .retain(|_, finding| finding.state == TxnState::Committed);
        self.doors.clear();
        self.stages.clear();
        self.may_be_open = false;
        self.may_have_views = false;
    }
}

impl Link {
    /// Returns `None` if the table has no user's code, and so is written directly.
    pub(super) fn door(
        &mut self,
        model: &Model,
        table: ObjectId,
        state: TxnState,
    ) -> Result<Option<Door>> {
        if model.setup.rows_only {
            return Ok(None);
        }
        self.follow_generation(model);
        let runner = match self.confinement.runners.get(&table) {
            Some(finding) => finding.runner.clone(),
            None => self.find_runner(model, table, state)?,
        };
        let Some(runner) = runner else {
            return Ok(None);
        };
        if let Some(door) = self.confinement.doors.get(&table) {
            return Ok(Some(door.clone()));
        }
        self.confinement.may_be_open = true;
        self.confinement.may_have_views = true;
        let door = self.ask(table, |conn| Door::open(conn, runner))?;
        self.confinement.doors.insert(table, door.clone());
        Ok(Some(door))
    }

    fn find_runner(
        &mut self,
        model: &Model,
        id: ObjectId,
        state: TxnState,
    ) -> Result<Option<Arc<Runner>>> {
        let name = model.schema.load_name(id).unwrap_or_default();
        let table = Scanned {
            name: &name,
            with_partitions: model.schema.routing_root(id).is_some(),
        };
        let lock = format!("lock table {} in row exclusive mode", table.from());
        self.send(&lock, Format::Text, &[], Expected::of_table(id, None))?;
        let runner = self.ask(id, |conn| Runner::find(conn, table, Use::Writing))?;
        let runner = runner.map(Arc::new);
        let finding = Finding {
            runner: runner.clone(),
            state,
        };
        self.confinement.runners.insert(id, finding);
        Ok(runner)
    }

    pub(super) fn stage(&mut self, table: ObjectId, door: &Door, types: &[u32]) -> Result<Stage> {
        let key = (table, types.to_vec());
        if let Some(stage) = self.confinement.stages.get(&key) {
            return Ok(stage.clone());
        }
        let stage = self.ask(table, |conn| door.stage(conn, types))?;
        self.confinement.stages.insert(key, stage.clone());
        Ok(stage)
    }

    /// Drops the sandbox, whose views and stages would be in the way of a schema change.
    pub(super) fn close_sandbox(&mut self) -> Result<()> {
        if !self.confinement.may_be_open {
            return Ok(());
        }
        self.confinement.doors.clear();
        self.confinement.stages.clear();
        self.confinement.may_have_views = false;
        self.use_path(SearchPath::Neutral)?;
        self.send_plain(&sandbox::CLOSE)
    }
}
