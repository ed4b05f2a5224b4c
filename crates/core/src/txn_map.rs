//! The rules of the map from source to target transactions. The map itself is stored on the target,
//! by the back end.
//!
//! Each rule is a table over what the back end found there, so that an event applied twice does
//! nothing the second time, and a committed write is never skipped.

/// What became of the target transaction that the map's entry names for a source transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EntryState {
    /// The map has no entry. `loaded` says whether the target's applied position has passed the
    /// transaction's end.
    Absent {
        loaded: bool,
    },
    /// Open or prepared.
    Valid,
    Committed,
    /// Aborted, or lost with its connection.
    Aborted,
}

/// What to do when the source opens a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnOpen {
    Nothing,
    /// Open a target transaction, store its entry over any old one, and load from the
    /// transaction's first event.
    Open,
}

/// What to do when the source commits a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnCommit {
    Nothing,
    /// Apply the rest, commit the target transaction and remove the entry.
    Commit,
    /// The target transaction has committed already, so only remove the entry.
    RemoveEntry,
    /// Remove any entry, and load the whole transaction from the log.
    Load,
}

/// What to do when the source aborts a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnAbort {
    Nothing,
    /// Abort the target transaction and remove the entry.
    Abort,
    /// The target transaction has ended already, so only remove the entry.
    RemoveEntry,
}

impl EntryState {
    pub fn on_open(self) -> OnOpen {
        match self {
            EntryState::Absent { loaded: true } | EntryState::Valid | EntryState::Committed => {
                OnOpen::Nothing
            }
            EntryState::Absent { loaded: false } | EntryState::Aborted => OnOpen::Open,
        }
    }

    pub fn on_commit(self) -> OnCommit {
        match self {
            EntryState::Absent { loaded: true } => OnCommit::Nothing,
            EntryState::Valid => OnCommit::Commit,
            EntryState::Committed => OnCommit::RemoveEntry,
            EntryState::Absent { loaded: false } | EntryState::Aborted => OnCommit::Load,
        }
    }

    pub fn on_abort(self) -> OnAbort {
        match self {
            EntryState::Absent { .. } => OnAbort::Nothing,
            EntryState::Valid => OnAbort::Abort,
            EntryState::Committed | EntryState::Aborted => OnAbort::RemoveEntry,
        }
    }
}
