//! `load`: applies the increments of a dump that a target lacks. All of them are checked before the
//! target is changed.

use txferry_core::{Error, Result};
use txferry_dump::Dump;
use txferry_job::{Job, State, retry_transient};

use super::lock;
use crate::Hive;
use crate::apply::{Checkpoint, Target};
use crate::dump::{self, Increment, IncrementKind};
use crate::files::{FileOrigin, Files};

/// What becomes of a dump's increments once they have been loaded.
pub enum AfterLoad {
    KeepIncrements,
    Prune,
}

/// Where a load starts, as an index among the dump's increments.
#[derive(Clone, Copy)]
enum Start {
    /// It goes on from the target's checkpoint.
    Resume(usize),
    /// It replaces all that the target has.
    Bootstrap(usize),
}

pub fn load(hive: &Hive, job: &Job, place: &str, to: &str, after: AfterLoad) -> Result<()> {
    let dump = Dump::open_existing(place)?;
    let files = Files::new(job, &hive.copy);
    let increments = dump::increments(&dump)?;
    let _lock = lock::take(job)?;
    let mut target = Target::new(job, &files, to)?;
    target.metastore.connect()?;
    let mut wants_bootstrap = hive.bootstrap;
    let loaded = retry_transient(job, || {
        let found = target.read_checkpoint()?;
        target.expect_reachable()?;
        let last = &increments[increments.len() - 1];
        let identity = &last.manifest.origin;
        let selection = super::selection(hive, &last.meta.selection.scope, found.as_ref())?;
        let start = match &found {
            Some(found) if !wants_bootstrap => {
                found.expect_source(identity)?;
                start_after(found, &increments)?
            }
            _ => Start::Bootstrap(dump::last_full(&increments)),
        };
        let (Start::Resume(first) | Start::Bootstrap(first)) = start;
        let due = &increments[first..];
        files.in_parallel(due, |increment| dump.check(increment.manifest))?;
        let mut checkpoint = match (start, found) {
            (Start::Resume(_), Some(found)) => found,
            (_, found) => {
                let position = due[0].meta.from;
                let fresh = Checkpoint::for_bootstrap(
                    identity.clone(),
                    selection,
                    position,
                    found.as_ref(),
                );
                target.begin_bootstrap(&fresh)?;
                wants_bootstrap = false;
                fresh
            }
        };
        // Merging increments is what nullifies their changes.
        let batch_size = if job.nullify { usize::MAX } else { 1 };
        for batch in due.chunks(batch_size) {
            checkpoint = apply(job, &dump, &mut target, &checkpoint, batch)?;
        }
        tracing::info!(
            "loaded {} of {} increments, up to event {}",
            due.len(),
            increments.len(),
            checkpoint.cursor.position
        );
        Ok(checkpoint)
    })?;
    match (after, last_loaded(&loaded, &increments)) {
        // The last one stays, since the next dump starts from it.
        (AfterLoad::Prune, Some(index)) => dump.prune(index as u64),
        _ => Ok(()),
    }
}

/// The index of the increment that the target loaded last, if that was one of this dump's.
fn last_loaded(checkpoint: &Checkpoint, increments: &[Increment<'_>]) -> Option<usize> {
    let (number, token) = checkpoint.increment.as_ref()?;
    let mut manifests = increments.iter().map(|increment| increment.manifest);
    manifests.position(|manifest| manifest.number == *number && manifest.token == *token)
}

/// Where to start for a target that has a checkpoint.
fn start_after(checkpoint: &Checkpoint, increments: &[Increment<'_>]) -> Result<Start> {
    let position = checkpoint.cursor.position;
    let full = dump::last_full(increments);
    let full_kind = increments[full].meta.kind;
    let from_full = if increments[full].meta.from == checkpoint.bootstrap_position {
        Start::Resume(full)
    } else {
        Start::Bootstrap(full)
    };
    if checkpoint.cursor.needs_bootstrap {
        return Ok(from_full);
    }

    // A target may also have come to its position by `run`, or through another dump.
    let loaded = last_loaded(checkpoint, increments)
        .filter(|index| increments[*index].meta.next.position == position);
    let next = match loaded {
        Some(index) => index + 1,
        None => increments.partition_point(|it| it.meta.next.position <= position),
    };
    let Some(Increment { manifest, meta }) = increments.get(next) else {
        return Ok(Start::Resume(next));
    };
    if loaded.is_some() && next <= full {
        return Ok(match full_kind {
            // A target that has all that a compaction stands for can skip it.
            IncrementKind::Compaction if next == full => Start::Resume(next + 1),
            IncrementKind::Bootstrap => Start::Bootstrap(full),
            _ => from_full,
        });
    }
    if next > full && meta.from == position {
        return Ok(Start::Resume(next));
    }
    Err(Error::failed(format!(
        "there is a gap: the target is at event {position}, \
         and increment {} of this dump follows event {}",
        manifest.number, meta.from
    ))
    .with_note("nothing was changed")
    .with_help(
        "load the dump that the target came from, \
         or replace its tables from this one with --bootstrap",
    ))
}

/// Applies increments as one image, and saves the checkpoint after them.
fn apply(
    job: &Job,
    dump: &Dump,
    target: &mut Target<'_>,
    before: &Checkpoint,
    batch: &[Increment<'_>],
) -> Result<Checkpoint> {
    let mut image = dump::read_merged(dump, batch)?;
    if !job.nullify {
        image.events_nullified = 0;
    }
    let state = if image.is_bootstrap {
        State::Copying
    } else {
        State::CatchingUp
    };
    job.monitor.update(|now| now.state = state);
    let mut after = target.apply(before, &image, FileOrigin::Dump(dump))?;
    // Later increments bring what the dump has left pending, but not what the target has.
    let mut pending = after.cursor.pending.iter();
    if let Some((name, _)) = pending.find(|table| !image.next.pending.contains(table)) {
        return Err(Error::failed(format!(
            "the target lacks {name}, and these increments hold only its changes"
        ))
        .with_help("to copy every table again, load with --bootstrap"));
    }
    let last = batch[batch.len() - 1].manifest;
    after.increment = Some((last.number, last.token.clone()));
    target.save_checkpoint(&after)?;
    Ok(after)
}
