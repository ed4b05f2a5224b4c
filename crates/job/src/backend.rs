//! The commands that every back end serves, with their settings and answers.

use std::path::PathBuf;

use serde::Serialize;
use txferry_core::nullify::Rule;
use txferry_core::{EventId, Result, Scope, SourceTxnId, Stop, TargetTxnId};

use crate::{CopyLimits, CopyProgress, Monitor, State, TableProgress};

/// The checked settings of one replication.
#[derive(Clone)]
pub struct Job {
    /// Lower-case letters, digits and `_`.
    pub name: String,
    /// This replication's own folder, which need not exist yet.
    pub state: PathBuf,
    pub scope: Scope,
    pub nullify: bool,
    pub until_caught_up: bool,
    pub copy_limits: CopyLimits,
    pub stop: Stop,
    pub monitor: Monitor,
}

/// An engine, as the command line sees it: each method serves the command of its name.
///
/// `from` and `to` are connection strings, which may hold a password. `place` is a folder or an S3
/// URL.
pub trait Backend {
    fn run(&self, job: &Job, from: &str, to: &str) -> Result<()>;
    /// With `compact`, the dump is made smaller by what later events undo.
    fn dump(&self, job: &Job, from: &str, place: &str, compact: bool) -> Result<()>;
    /// With `prune`, it then deletes the increments that this target no longer needs.
    fn load(&self, job: &Job, place: &str, to: &str, prune: bool) -> Result<()>;
    /// Hands over each event of the batch in order, with the removed ones marked if the query
    /// nullifies.
    fn events(
        &self,
        place: &str,
        query: &EventQuery,
        each: &mut dyn FnMut(DetailedEvent) -> Result<()>,
    ) -> Result<()>;
    fn status(&self, job: &Job, from: &str, to: &str) -> Result<Status>;
    fn verify(&self, job: &Job, from: &str, to: &str) -> Result<Vec<Difference>>;
    fn doctor(&self, job: &Job, from: &str, to: &str) -> Result<Vec<Finding>>;
    fn remove(&self, job: &Job, from: Option<&str>, to: Option<&str>) -> Result<()>;
}

/// A batch of events: those after an id, at most so many, in a scope.
#[derive(Clone, Debug, Default)]
pub struct EventQuery {
    pub after: EventId,
    pub max: Option<u64>,
    pub scope: Scope,
    pub nullify: bool,
    pub stop: Stop,
}

/// What an event of either back end has. Programs build these, so it can get no more fields.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct ListedEvent {
    pub id: EventId,
    #[serde(rename = "type")]
    pub kind: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub txn: Option<SourceTxnId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub object: Option<String>,
    /// On a commit, the tables and partitions that it changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub objects: Option<Vec<String>>,
    /// On a removed event, the rule that removed it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<Rule>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nullified_by: Option<EventId>,
}

/// One line of `txferry events`. Only Hive's events have the details.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct DetailedEvent {
    #[serde(flatten)]
    pub event: ListedEvent,
    /// `database`, `function`, `table`, `view`, `materialized_view` or `partition`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub object_type: Option<&'static str>,
    /// On a rename, the name before it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub old_object: Option<String>,
    /// On a write, whether it replaces the rows that were there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub overwrites: Option<bool>,
    /// The object's folder at the time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub location: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub write_id: Option<u64>,
}

impl From<ListedEvent> for DetailedEvent {
    fn from(event: ListedEvent) -> Self {
        Self {
            event,
            ..Self::default()
        }
    }
}

/// What `txferry status` reports.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Status {
    pub name: String,
    pub state: State,
    pub last_event_id: EventId,
    pub events_read: u64,
    pub events_nullified: u64,
    /// How often a transaction turned out to have aborted while it was being decoded.
    pub decodes_cut_short: u64,
    pub lag_seconds: f64,
    pub lag_bytes: Option<u64>,
    pub wal_retained_bytes: Option<u64>,
    pub last_error: Option<String>,
    pub blocked_by: Option<String>,
    pub txn_map: Vec<MapEntry>,
    pub tables: Vec<TableProgress>,
    pub copy: Option<CopyProgress>,
    /// The objects that were set aside on request, with those that depend on them.
    pub skipped: Vec<String>,
    /// The objects that do not follow the source until they have been made equal again.
    pub syncing: Vec<String>,
    /// Whether a reader of the target may see rows of different commits, because of `--apply-jobs`.
    pub mixed_commits: bool,
    /// In Hive, the policies that the target holds.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub policies: Vec<String>,
    /// In Hive, the time before which all commits are on the target, as RFC 3339 has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub as_of: Option<String>,
    /// Why the target is no working replica, however small its lag.
    #[serde(skip)]
    pub unfit: Option<String>,
}

impl Status {
    /// A reason for [`Status::unfit`].
    pub const NOT_COPIED: &str = "the first copy has not finished";
}

/// A txn map entry: a source transaction that has not ended, and its transaction on the target.
#[derive(Clone, Debug, Default, PartialEq, Serialize, serde::Deserialize)]
pub struct MapEntry {
    pub policy: String,
    pub source_txn: SourceTxnId,
    pub target_txn: TargetTxnId,
    /// `open` or `prepared`.
    pub state: String,
    pub age_seconds: Option<f64>,
    pub bytes: Option<u64>,
}

/// An object that is not the same at both ends.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Difference {
    pub object: String,
    pub detail: String,
}

/// Something that `doctor` has to say, and what to do about it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub severity: Severity,
    pub problem: String,
    pub remedy: String,
}

/// How much a finding matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// The replication would not start.
    Error,
    /// Something would not be carried.
    Warning,
    /// txferry would alter something on the source.
    Note,
}
