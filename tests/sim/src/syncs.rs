//! Stands in for the driver of table syncs, which takes turns with the loader. The catch-up is the
//! product's.
//!
//! Only the tables' states are stored. All that is here is lost with its loader.

use std::collections::BTreeSet;
use std::time::Instant;

use fastrand::Rng;
use txferry_core::{ErrorKind, ObjectId, Position, Result};
use txferry_log::Log;
use txferry_stream::loader::Loader;

use crate::hazards::{Hazard, Hazards};
use crate::replica::rows;
use crate::replica::target::SimTarget;
use crate::source::Source;

#[derive(Default)]
enum Stage {
    #[default]
    Idle,
    /// It holds the source's transactions that must end first.
    TakingSnapshot(Vec<u32>),
    AwaitingLoader(Position),
    Mending(Mend),
    /// A sync has failed, and the next one starts after this many steps.
    Paused(u8),
}

struct Mend {
    position: Position,
    tables: BTreeSet<ObjectId>,
    /// The tables whose turn has not come yet.
    left: BTreeSet<ObjectId>,
}

#[derive(Default)]
pub struct Syncs {
    stage: Stage,
    /// The tables that were live until this loader started, and have not been written since.
    untouched: BTreeSet<ObjectId>,
    /// The position whose rows those tables hold.
    marked_at: Position,
}

/// What one step works with.
pub struct Turn<'a> {
    pub loader: &'a mut Loader<SimTarget>,
    pub log: &'a Log,
    pub source: &'a Source,
    pub rng: &'a mut Rng,
    pub hazards: &'a mut Hazards,
    pub now: Instant,
}

impl Syncs {
    pub fn new(untouched: BTreeSet<ObjectId>, marked_at: Position) -> Self {
        Self {
            stage: Stage::Idle,
            untouched,
            marked_at,
        }
    }

    pub fn step(&mut self, turn: &mut Turn) -> Result<()> {
        if turn.log.is_full() && !matches!(self.stage, Stage::Mending(_)) {
            let bytes = turn.log.bytes();
            turn.loader.release_held_changes()?;
            if turn.log.bytes() < bytes {
                turn.hazards.meet(Hazard::FullLogReleased);
            }
        }
        self.stage = match std::mem::take(&mut self.stage) {
            Stage::Idle => begin(turn)?,
            Stage::Paused(0) => Stage::Idle,
            Stage::Paused(steps) => {
                turn.loader.release_held_changes()?;
                Stage::Paused(steps - 1)
            }
            _ if turn.rng.u8(..24) == 0 => self.fail(turn)?,
            Stage::TakingSnapshot(mut open) => {
                open.retain(|xid| turn.source.open_txns().contains(xid));
                if open.is_empty() {
                    Stage::AwaitingLoader(turn.source.head())
                } else {
                    Stage::TakingSnapshot(open)
                }
            }
            Stage::AwaitingLoader(position) => await_loader(turn, position),
            Stage::Mending(mend) => self.mend(turn, mend)?,
        };
        Ok(())
    }

    /// Gives one table the source's rows of the snapshot, or catches up when all have them.
    fn mend(&mut self, turn: &mut Turn, mut mend: Mend) -> Result<Stage> {
        if turn.rng.bool() {
            return Ok(Stage::Mending(mend));
        }
        let Some(table) = mend.left.pop_first() else {
            return finish(turn, mend);
        };
        let oid = table.0 as u32;
        let snapshot = turn.source.state_at(mend.position);
        let connection = turn.loader.target().connection();
        match rows::replace(connection, oid, &snapshot.tables[&oid].rows) {
            Ok(0) => {}
            Ok(_) => {
                self.untouched.remove(&table);
                turn.hazards.meet(Hazard::RowsMended);
            }
            // The table or one of its columns has been dropped since the snapshot.
            Err(error) if error.kind() == ErrorKind::Failed => return Ok(overtaken(turn)),
            Err(error) => return Err(error),
        }
        Ok(Stage::Mending(mend))
    }

    /// Lets the tables that the sync has not written follow again.
    fn fail(&mut self, turn: &mut Turn) -> Result<Stage> {
        let mut tables = std::mem::take(&mut self.untouched);
        tables.retain(|table| turn.loader.can_catch_up(*table, self.marked_at));
        if catch_up(turn, &tables, self.marked_at)? {
            turn.hazards.meet(Hazard::FailedResyncCaughtUp);
        }
        Ok(Stage::Paused(turn.rng.u8(..4)))
    }
}

fn begin(turn: &mut Turn) -> Result<Stage> {
    let is_due = turn.loader.model().first_needing_sync().is_some();
    turn.loader.set_syncing(is_due)?;
    if !is_due {
        return Ok(Stage::Idle);
    }
    // A real snapshot always waits. Here few would then come before the next fault, and the loader
    // must cope with transactions that are open across a snapshot in any case.
    let mut open = turn.source.open_txns();
    open.retain(|_| turn.rng.u8(..8) == 0);
    Ok(Stage::TakingSnapshot(open))
}

fn await_loader(turn: &mut Turn, position: Position) -> Stage {
    if turn.loader.progress().checkpoint.position < position {
        return Stage::AwaitingLoader(position);
    }
    let tables = turn.loader.model().states().needing_sync();
    let can_catch_up = |table: &ObjectId| turn.loader.can_catch_up(*table, position);
    if !tables.iter().all(can_catch_up) {
        return overtaken(turn);
    }
    Stage::Mending(Mend {
        position,
        left: tables.clone(),
        tables,
    })
}

/// Makes live those of the mended tables that nothing has overtaken.
fn finish(turn: &mut Turn, mend: Mend) -> Result<Stage> {
    let mut ready = mend.tables.clone();
    ready.retain(|table| turn.loader.can_catch_up(*table, mend.position));
    if catch_up(turn, &ready, mend.position)? {
        turn.hazards.meet(Hazard::MendedTableCaughtUp);
        let reached = turn.loader.progress().checkpoint.position;
        if turn.source.has_prepare_across(mend.position, reached) {
            turn.hazards.meet(Hazard::PrepareAcrossSnapshot);
        }
    }
    if ready != mend.tables {
        return Ok(overtaken(turn));
    }
    Ok(Stage::Idle)
}

/// Returns whether the tables lacked any change.
fn catch_up(turn: &mut Turn, tables: &BTreeSet<ObjectId>, position: Position) -> Result<bool> {
    turn.loader.catch_up(tables, position, turn.now)?;
    let reached = turn.loader.progress().checkpoint.position;
    let [before, after] = [position, reached].map(|position| turn.source.state_at(position));
    let mut oids = tables.iter().map(|table| table.0 as u32);
    Ok(oids.any(|oid| before.tables.get(&oid) != after.tables.get(&oid)))
}

fn overtaken(turn: &mut Turn) -> Stage {
    turn.hazards.meet(Hazard::SyncOvertaken);
    Stage::Idle
}
