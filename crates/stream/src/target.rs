//! All that the loader asks of a target.
//!
//! A [`Session`] writes data within one transaction. The [`Target`] owns the loader's session,
//! keeps the replication's stored state, and gives out further sessions for streaming workers.

use std::sync::Arc;

use txferry_core::{ObjectId, Result, SourceTxnId, TargetTxnId};
use txferry_job::MapEntry;

use crate::batch::Checkpoint;
use crate::catalog::TxnState;
use crate::lanes::{LaneEnd, Route, Sharing};
use crate::lineage::Landmark;
use crate::model::{Model, SchemaChange};
use crate::netting::Order;
use crate::netting::rows::NetRows;
use crate::payload::{SequenceValue, Time};
use crate::row::Format;
use crate::shape::Shape;

/// The error code of an update or a delete that found no row.
pub const ROW_MISSING: &str = "row missing";

/// What a target stores with each batch.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    pub checkpoint: Checkpoint,
    /// When the source was at that checkpoint.
    pub current_at: Time,
    /// The last commit that the target may hold changes of.
    pub last_commit: Landmark,
    pub events_read: u64,
    pub events_nullified: u64,
    pub decodes_cut_short: u64,
}

/// A table whose rows are being written.
pub struct LoadedTable {
    pub id: ObjectId,
    /// Quoted and qualified.
    pub sql_name: String,
    pub shape: Arc<Shape>,
    pub order: Order,
    /// An uncommitted transaction stays open for long, so it may lock no row but those it changes.
    pub state: TxnState,
    pub route: Route,
}

/// How tables are emptied.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Emptying {
    #[default]
    Truncate,
    /// A foreign key can forbid a TRUNCATE of partitions that the source made through their
    /// parents.
    Delete,
}

/// One connection to the target.
///
/// A write may return before the target has answered. Its failure is then returned by a later call,
/// at the latest by [`Session::wait`].
pub trait Session {
    /// Begins the transaction of a batch.
    fn begin(&mut self) -> Result<()>;

    /// As [`Session::begin`], for a transaction that [`Session::commit_ahead`] may end. The target
    /// checks its writes itself, so a failure says less about its cause.
    fn begin_ahead(&mut self) -> Result<()>;

    /// Commits without waiting, if the target can check all that was written. Otherwise it waits, and
    /// returns false.
    ///
    /// A failure comes from a later call, as a transient error. No later transaction commits then.
    fn commit_ahead(&mut self) -> Result<bool>;

    /// Waits until at most so many commits that were sent ahead lack their answers. Returns how many
    /// do. Any call that waits for an answer of its own waits for all of them.
    fn await_answers(&mut self, at_most: usize) -> Result<usize>;

    /// Runs statements that the schema's renderer has made.
    fn run_ddl(&mut self, statements: Vec<String>) -> Result<()>;

    /// Runs what one command of the source comes to. `model` has followed it already.
    fn change_schema(&mut self, model: &Model, change: SchemaChange) -> Result<()>;

    /// `table` has no route yet.
    fn sharing(&mut self, model: &Model, table: &LoadedTable) -> Result<Sharing>;

    /// Writes a table's net changes, each in the lane of its route. Each update and delete must find
    /// its row.
    fn write_rows(
        &mut self,
        model: &Model,
        table: &LoadedTable,
        format: Format,
        rows: &NetRows,
    ) -> Result<()>;

    /// Inserts rows of a table sync, which are in COPY's text format.
    fn copy_rows(&mut self, model: &Model, table: ObjectId, rows: &[u8]) -> Result<()>;

    fn empty_tables(&mut self, model: &Model, tables: &[ObjectId], how: Emptying) -> Result<()>;

    fn set_sequence(
        &mut self,
        model: &Model,
        sequence: ObjectId,
        value: SequenceValue,
    ) -> Result<()>;

    /// Sets a savepoint. They are numbered by their depth.
    fn savepoint(&mut self, depth: usize) -> Result<()>;

    fn release_savepoint(&mut self, depth: usize) -> Result<()>;

    fn roll_back_to_savepoint(&mut self, depth: usize) -> Result<()>;

    /// Waits for the answers to all that was written.
    fn wait(&mut self) -> Result<()>;

    /// Commits, if all that was written has succeeded.
    fn commit(&mut self) -> Result<()>;

    /// Prepares the transaction, if all that was written has succeeded.
    fn prepare(&mut self, gid: &str) -> Result<()>;

    /// Rolls back in every lane.
    fn roll_back(&mut self) -> Result<()>;

    /// The table whose rows caused the last failure.
    fn take_failed_table(&mut self) -> Option<ObjectId>;
}

/// What has become of a target transaction that no worker of this process holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Committed,
    Aborted,
    Prepared {
        gid: String,
    },
    /// It is so old that the target has forgotten.
    Unknown,
}

/// A new entry of the txn map.
pub struct NewEntry {
    pub source_txn: SourceTxnId,
    pub target_txn: TargetTxnId,
    pub policy: String,
    pub bytes: u64,
}

/// What is stored in the transaction of a batch.
pub struct BatchEnd<'a> {
    /// Its edits are stored.
    pub model: &'a Model,
    /// The commit fails if the stored position is no longer this one.
    pub before: &'a Progress,
    pub after: &'a Progress,
    /// The entry of the txn map that the new position passes.
    pub passed_entry: Option<SourceTxnId>,
}

/// One replication on the target, for as long as the loader's connection lasts.
///
/// All but [`Target::store_batch_end`] and [`Target::commit_lanes`] is called outside any transaction, and commits by itself.
pub trait Target {
    type Session: Session;

    /// The loader's own session.
    fn session(&mut self) -> &mut Self::Session;

    /// Writes the model's edits and the progress in the open transaction of the loader's session.
    fn store_batch_end(&mut self, end: BatchEnd) -> Result<()>;

    /// Begins a batch in the loader's session, and in one more for each further lane. None may wait
    /// long for a lock, since another lane may hold it until all have finished.
    fn begin_lanes(&mut self, lanes: u16, model: &Model) -> Result<()>;

    /// If all that was written in every lane has succeeded, commits each further lane with its end,
    /// and with `progress`, whose checkpoint must still be the stored one. The loader's own
    /// transaction stays open. Once a commit may have happened, any failure is transient.
    fn commit_lanes(&mut self, ends: &[LaneEnd], progress: &Progress) -> Result<()>;

    /// The last end of each lane, once no lane of an earlier loader can commit any more.
    fn lane_ends(&mut self) -> Result<Vec<LaneEnd>>;

    /// Stores a new time, at the same checkpoint.
    fn store_time(&mut self, progress: &Progress) -> Result<()>;

    /// Hears that a batch has started, and how fresh the target is until it ends.
    fn batch_started(&mut self, current_at: Time);

    fn batch_ended(&mut self);

    /// Begins a transaction for a streaming worker, on an idle session or a new one. It must not
    /// wait long for any lock, since whoever holds that may be waiting for this transaction.
    fn begin_streaming(
        &mut self,
        idle: Option<Self::Session>,
        model: &Model,
    ) -> Result<(Self::Session, TargetTxnId)>;

    /// What the GIDs of this replication start with. `None` if the target cannot prepare.
    fn gid_prefix(&mut self) -> Result<Option<String>>;

    /// A transaction that is still open has lost its worker, and is aborted first.
    fn outcome(&mut self, txn: TargetTxnId) -> Result<Outcome>;

    /// It is no error if someone else has just ended the transaction.
    fn commit_prepared(&mut self, gid: &str) -> Result<()>;

    /// It is no error if someone else has just ended the transaction.
    fn roll_back_prepared(&mut self, gid: &str) -> Result<()>;

    /// All entries of the txn map.
    fn entries(&mut self) -> Result<Vec<(SourceTxnId, TargetTxnId)>>;

    /// The entries whose target transaction is open or prepared, as `status` shows them.
    fn open_entries(&mut self) -> Result<Vec<MapEntry>>;

    fn insert_entry(&mut self, entry: NewEntry) -> Result<()>;

    fn resize_entry(&mut self, txn: SourceTxnId, bytes: u64) -> Result<()>;

    fn remove_entry(&mut self, txn: SourceTxnId) -> Result<()>;
}
