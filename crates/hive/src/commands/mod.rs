//! One module for each command, and what several of them share.

pub mod doctor;
pub mod dump;
pub mod events;
pub mod load;
mod lock;
pub mod remove;
pub mod repair;
pub mod run;
mod settings;
pub mod status;
pub mod verify;

use txferry_core::{Error, Result, Scope};
use txferry_job::Job;

use crate::Hive;
use crate::apply::Checkpoint;
use crate::files::Files;
use crate::image::{Cursor, Unread};
use crate::model::TableSelection;

/// A command that ends by itself reads another batch while tables are pending, up to so many.
const MAX_BATCHES: u32 = 20;

/// The tables to replicate. Once a target has a checkpoint, `scope` may repeat or widen its
/// selection.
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

/// Fails if something has been set aside because it cannot be read.
fn expect_all_read(unread: &[Unread]) -> Result<()> {
    let [first, others @ ..] = unread else {
        return Ok(());
    };
    let mut note = "everything else has been carried".to_owned();
    if !others.is_empty() {
        note += &format!(", but for {} more that cannot be read", others.len());
    }
    let remedy = first
        .remedy
        .as_deref()
        .unwrap_or("put that right on the source");
    let help = format!(
        "{remedy}; or leave it out with `txferry skip {}`",
        first.object()
    );
    Err(Error::failed(first.to_string())
        .with_note(note)
        .with_help(help))
}

/// Warns of each object that cannot be read, once.
fn warn_of_unread(files: &Files, cursor: &Cursor) {
    for unread in &cursor.unread {
        files.warn_once(unread.to_string());
    }
}

fn not_started(job: &Job) -> Error {
    Error::failed(format!("the target has no replication named {}", job.name))
        .with_help("check --name and --to")
}
