//! Turns a stretch of the notification log into HiveQL and copies, which another tool carries out.
//!
//! ```text
//! log ─► batch, and what follows it ─► touched names ─► plan ─► tasks
//! ```
//!
//! HiveQL has no conditions, and txferry knows nothing of the target. So no task repeats an event.
//! Each replaces whatever the target has under one name by what the source has under it now. That
//! can be done twice, and does not depend on where a batch ends.
//!
//! Invariant: after a batch, the target has a table only under a name that was taken at the batch's
//! last event. So a name that a batch takes and gives up again needs no task.

mod adapt;
mod constraints;
mod hiveql;
mod log;
mod partitions;
mod plan;
mod present;
mod staging;
mod tables;
mod touched;

use serde::Serialize;
use txferry_core::{EventId, Result, Scope, Stop};

use self::plan::Planner;
use self::staging::Staging;
use self::touched::Touched;
use crate::files::Files;
use crate::metastore::Metastore;
use crate::model::TableSelection;

/// Which tasks to list.
#[derive(Clone, Debug, Default)]
pub struct TaskQuery {
    pub scope: Scope,
    pub target_db: Option<String>,
    pub staging: String,
    pub target_staging: String,
    /// 0 stands for the start of the log.
    pub after: EventId,
    pub max: Option<u64>,
    /// Copy every object. Without `after`, the batch has no events, and lies at the log's end.
    pub bootstrap: bool,
    /// An earlier batch from the same event may have been run, wholly or in part.
    pub again: bool,
    /// Copy every external table too, since other programs write there and log nothing.
    pub with_external: bool,
    /// Give each event its own tasks.
    pub no_nullify: bool,
    pub stop: Stop,
}

/// One step: run `source` on the source, make each `copy`, and then run `target` on the target.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Task {
    /// The last event that it stands for.
    pub id: EventId,
    /// `CREATE`, `ALTER`, `APPEND`, `OVERWRITE` or `DROP`.
    #[serde(rename = "type")]
    pub kind: &'static str,
    /// The source's name for what it concerns.
    pub object: String,
    pub source: Vec<String>,
    pub copy: Vec<FolderCopy>,
    pub target: Vec<String>,
}

/// A folder to copy. `to` does not exist yet, and must come to hold what `from` holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct FolderCopy {
    pub from: String,
    pub to: String,
}

/// The tasks of some events, in the order in which they must be run.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TaskBatch {
    pub tasks: Vec<Task>,
    /// Where to go on from, once all the tasks have been run.
    pub checkpoint: EventId,
    /// Whether the log had more events.
    pub has_more: bool,
}

/// Lists one batch of the metastore at `from`.
pub fn list(from: &str, query: &TaskQuery) -> Result<TaskBatch> {
    let selection = TableSelection::new(&query.scope, query.target_db.as_deref())?;
    let staging = Staging::new(&query.staging, &query.target_staging)?;
    let mut source = Metastore::new("source", from, &query.stop)?;
    let batch = if query.bootstrap && query.after.0 == 0 {
        log::empty_batch_at_end(&mut source, &selection)?
    } else {
        log::batch(&mut source, &selection, query)?
    };
    let mut stretches = if query.no_nullify {
        Vec::from_iter(batch.notices.iter().map(|notice| Touched::by([notice])))
    } else {
        vec![Touched::by(&batch.notices)]
    };
    stretches.resize_with(stretches.len().max(1), Touched::default);

    let mut planner = Planner {
        source: &mut source,
        files: Files::for_reading(&query.stop),
        selection: &selection,
        staging,
        query,
        later: Touched::default(),
    };
    if let Some(last) = stretches.last_mut() {
        planner.add_unlogged(last, batch.end)?;
    }
    if stretches.iter().any(|touched| !touched.is_empty()) {
        planner.later = log::later(planner.source, &selection, batch.end)?;
    }
    // Each stretch is planned as a batch of its own, so those after it count as later events.
    let mut tasks = Vec::new();
    for touched in stretches.into_iter().rev() {
        tasks.push(planner.tasks(touched.clone())?);
        planner.later.precede_with(touched);
    }
    Ok(TaskBatch {
        tasks: tasks.into_iter().rev().flatten().collect(),
        checkpoint: EventId(batch.end),
        has_more: batch.has_more,
    })
}
