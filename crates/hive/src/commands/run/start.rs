//! The checkpoint that a `run` starts from: the target's own, a wider one, or that of a bootstrap.

use std::collections::BTreeSet;

use txferry_core::{Error, Result};
use txferry_job::Job;

use crate::Hive;
use crate::apply::{Checkpoint, Leftover, Target};
use crate::capture::{self, notifications};
use crate::commands::{self, lock, settings};
use crate::files::Files;
use crate::image::Repair;
use crate::metastore::Metastore;
use crate::model::{TableName, TableSelection};

/// Both ends, before the first batch.
pub struct Start<'a, 'b> {
    pub hive: &'a Hive,
    pub job: &'a Job,
    pub files: &'a Files,
    pub source: &'a mut Metastore,
    pub target: &'a mut Target<'b>,
    /// That of the source's metastore.
    pub identity: String,
}

impl Start<'_, '_> {
    /// Goes on from the target's checkpoint, with wider policies if the command gives them.
    pub fn resume(&mut self, found: Checkpoint) -> Result<Checkpoint> {
        found.expect_source(&self.identity)?;
        let mut checkpoint = found.clone();
        checkpoint.selection = commands::selection(self.hive, &self.job.scope, Some(&found))?;
        if checkpoint.selection != found.selection {
            capture::bootstrap_position(self.source, &checkpoint.selection)?;
            if !found.cursor.is_reconciling() {
                self.target
                    .expect_no_tables(&checkpoint.selection, Some(&found.selection))?;
            }
            checkpoint.cursor.widen(&found.selection.scope);
        }
        self.remember_command(&mut checkpoint)?;
        if checkpoint != found {
            self.target.save_checkpoint(&checkpoint)?;
        }
        Ok(checkpoint)
    }

    /// Begins a bootstrap, which takes over the target's tables if the command reconciles.
    pub fn afresh(&mut self, found: Option<Checkpoint>) -> Result<Checkpoint> {
        let Self { hive, job, .. } = *self;
        let selection = match &found {
            Some(found) if hive.reconcile => found
                .selection
                .changed_to(&job.scope, hive.target_db.as_deref())?,
            _ => commands::selection(hive, &job.scope, found.as_ref())?,
        };
        let position = capture::bootstrap_position(self.source, &selection)?;
        let mut fresh =
            Checkpoint::for_bootstrap(self.identity.clone(), selection, position, found.as_ref());
        if hive.reconcile {
            self.expect_source_is_no_replica(&fresh.selection)?;
            fresh.cursor.sweep.repair = Repair::Takeover;
            if found.is_none() {
                fresh.generation += self.target.last_generation(&fresh.selection)?;
            }
            // A transaction that is still open keeps its entry in the txn map. Any other entry
            // commits, without files unless the source shows some for its write ids.
            if let Some(found) =
                found.filter(|it| it.source == fresh.source && it.cursor.position <= position)
            {
                let open = self.source.txn_snapshot()?.open;
                fresh.cursor.open = found.cursor.open;
                fresh.cursor.open.retain(|txn, _| open.contains(txn));
                fresh.as_of = found.as_of;
            }
        }
        self.remember_command(&mut fresh)?;
        self.target.begin_bootstrap(&fresh)?;
        Ok(fresh)
    }

    fn remember_command(&self, checkpoint: &mut Checkpoint) -> Result<()> {
        checkpoint.follower = (!self.job.until_caught_up).then(|| lock::place(self.job));
        settings::remember(self.hive, self.files, checkpoint)
    }

    /// With `--from` and `--to` the wrong way round, a reconcile would undo the newest writes.
    fn expect_source_is_no_replica(&mut self, selection: &TableSelection) -> Result<()> {
        let target = self.target.metastore.identity()?;
        let databases = self.source.selected_databases(selection)?;
        for (name, other) in Checkpoint::all_in(self.source)? {
            let goes_back =
                |db: &String| other.selection.db_on_source(db) == Some(selection.db_on_target(db));
            if other.source == target && databases.iter().any(goes_back) {
                return Err(Error::failed(format!(
                    "the source is a replica of the target, by the replication {name}"
                ))
                .with_note("nothing was changed")
                .with_help(format!(
                    "check --from and --to; to fail back, first end that with \
                         `txferry drop --name {name} --to` and the source's URL"
                )));
            }
        }
        Ok(())
    }
}

/// Ends a reconcile. A table that the source lacks is dropped if this replication made it, or if
/// the source's log shows that it has gone there. Any other may hold the only copy of its rows.
pub fn clear_after_reconcile(
    source: &mut Metastore,
    target: &mut Target<'_>,
    checkpoint: &Checkpoint,
) -> Result<()> {
    let mut vacated: Option<BTreeSet<TableName>> = None;
    target.clear_leftovers(checkpoint, |name, was_made_here| {
        if !source.tables([name])?.is_empty() {
            return Ok(Leftover::Stays);
        }
        if !was_made_here && vacated.is_none() {
            vacated = Some(notifications::vacated_names(
                source,
                &checkpoint.selection.scope,
            )?);
        }
        let on_target = checkpoint.selection.on_target(name);
        if was_made_here || vacated.as_ref().is_some_and(|names| names.contains(name)) {
            tracing::info!("{on_target}: dropped");
            return Ok(Leftover::Dropped);
        }
        tracing::warn!(
            "{on_target} is only on the target, and stays: drop it there if it is not wanted"
        );
        Ok(Leftover::Stays)
    })
}
