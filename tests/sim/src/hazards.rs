//! The things that a run must have met, if its passing is to mean anything.

use std::collections::BTreeMap;

macro_rules! hazards {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Hazard {
            $($(#[$doc])* $name,)*
        }

        #[cfg(test)]
        pub const ALL: &[Hazard] = &[$(Hazard::$name,)*];
    };
}

hazards! {
    Kill,
    PowerCut,
    /// The process dies within a write to its disk.
    DiskDeath,
    TargetOutage,
    /// A call takes effect on the target, and its answer does not arrive.
    AnswerLost,
    /// The source's slot goes back, so that it sends again what was confirmed.
    SourceCrash,
    /// Someone else rolls back a transaction of txferry's on the target.
    TargetTxnLost,
    StateFolderLost,
    /// A transaction stays prepared through an outage of the target, in which the log takes over.
    /// The target catches up, and then the state folder is lost.
    FolderLostAfterOutageWithPrepare,
    /// The state folder is lost while it holds the only copy, and txferry says so.
    LossRefused,
    StartFromLog,
    /// A run ends by itself when it has caught up.
    RunFinished,
    BatchRetried,
    /// A batch is sent while an earlier one has no answer yet.
    BatchesInFlight,
    /// A batch that was sent ahead is refused, or never arrives.
    BatchFailedAhead,
    /// A lane commits some of the rows of a table, and another lane the rest.
    TableSplitOverLanes,
    /// A loader starts when only some lanes have committed a batch.
    LanesUnfinished,
    LockConflict,
    /// A transaction commits in a target transaction of its own.
    StreamedCommit,
    PreparedCommit,
    SavepointRolledBack,
    /// A worker finds that its transaction has aborted under it.
    DecodeCutShort,
    /// A batch is spared a whole object, or all that was written to one.
    ObjectNullified,
    /// A loader starts with a table that an earlier one left in need of a sync.
    SyncOutlivedLoader,
    RowsTamperedWith,
    RowsMended,
    /// A mended table gets changes from the log, and goes live.
    MendedTableCaughtUp,
    /// A catch-up passes the commit of a transaction that was prepared before the snapshot.
    PrepareAcrossSnapshot,
    /// A resync fails before it has written a table, which gets the changes since it was marked.
    FailedResyncCaughtUp,
    /// An attempt at a sync cannot use its snapshot, and begins again.
    SyncOvertaken,
    /// The log is full, and what it kept for a sync is let go.
    FullLogReleased,
    /// A table needs a sync when the position passes a transaction that was loaded before.
    StreamedCommitDuringSync,
    /// The target passes a change of a skipped table's columns.
    SkippedTableAltered,
}

/// How often each hazard was met.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hazards(pub BTreeMap<Hazard, u64>);

impl Hazards {
    pub fn meet(&mut self, hazard: Hazard) {
        self.add(hazard, 1);
    }

    pub fn add(&mut self, hazard: Hazard, times: u64) {
        if times > 0 {
            *self.0.entry(hazard).or_default() += times;
        }
    }

    pub fn merge(&mut self, other: &Hazards) {
        for (hazard, times) in &other.0 {
            self.add(*hazard, *times);
        }
    }
}
