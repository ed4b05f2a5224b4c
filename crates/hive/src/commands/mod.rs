//! One module for each command, and what several of them share.

pub mod doctor;
pub mod dump;
pub mod events;
pub mod load;
mod lock;
pub mod remove;
pub mod run;
pub mod status;
pub mod verify;

use txferry_core::{Error, Result, Scope};
use txferry_job::Job;

use crate::Hive;
use crate::apply::Checkpoint;
use crate::image::Cursor;
use crate::model::TableSelection;

/// A command that ends by itself reads another batch while tables are pending, up to so many.
const MAX_BATCHES: u32 = 20;

/// The tables to replicate. Once a target has a checkpoint, `scope` may repeat its selection but
/// not contradict it.
fn selection(
    hive: &Hive,
    scope: &Scope,
    checkpoint: Option<&Checkpoint>,
) -> Result<TableSelection> {
    let stored = checkpoint.map(|checkpoint| &checkpoint.selection);
    TableSelection::resolve(stored, scope, hive.target_db.as_deref())
}

/// The error for tables that are still pending after [`MAX_BATCHES`].
fn never_settles(cursor: &Cursor) -> Error {
    let first_few = cursor.pending.iter().take(5);
    let names: Vec<String> = first_few.map(|(name, _)| name.to_string()).collect();
    Error::failed(format!(
        "{} changed on the source each time that it was being copied",
        names.join(", ")
    ))
    .with_note("everything else has been carried")
    .with_help("run this again when it is quieter")
}

fn not_started(job: &Job) -> Error {
    Error::failed(format!("the target has no replication named {}", job.name))
        .with_help("check --name and --to")
}
