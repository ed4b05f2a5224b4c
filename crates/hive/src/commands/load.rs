//! `load`: applies the increments of a dump that a target lacks. All of them are checked before the
//! target is changed.

use txferry_core::{Error, Result};
use txferry_dump::Dump;
use txferry_job::{Job, State, retry_transient};

use super::{expect_all_read, lock, settings, warn_of_unread};
use crate::Hive;
use crate::apply::{Checkpoint, Target};
use crate::dump::{self, Increment, IncrementKind};
use crate::files::{FileOrigin, Files};
use crate::image::Cursor;

/// What becomes of a dump's increments once they have been loaded.
pub enum AfterLoad {
    KeepIncrements,
    Prune,
}

/// Where a load starts, as an index among the increments that have been read.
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
    // A dump that cannot be read is refused before the target is asked.
    dump.last().map(Increment::of).transpose()?;
    let _lock = lock::take(job)?;
    let mut target = Target::new(job, &files, to)?;
    target.metastore.connect()?;
    let mut wants_bootstrap = hive.bootstrap;
    let (loaded, number) = retry_transient(job, || {
        let found = target.read_checkpoint()?;
        target.expect_reachable()?;
        target.read_requests()?;
        let resumed = found.as_ref().filter(|_| !wants_bootstrap);
        let increments = dump::increments_back_to(&dump, |it| is_far_enough_back(it, resumed))?;
        let last = &increments[increments.len() - 1];
        let identity = &last.manifest.origin;
        let start = match resumed {
            Some(found) => {
                found.expect_source(identity)?;
                start_after(found, &increments)?
            }
            None => Start::Bootstrap(dump::last_full(&increments)),
        };
        let (Start::Resume(first) | Start::Bootstrap(first)) = start;
        let due = &increments[first..];
        // An older copy of the dump may have narrower policies, and changes nothing.
        let scope = due.last().map(|it| it.meta.selection.scope.clone());
        let selection = super::selection(hive, &scope.unwrap_or_default(), found.as_ref())?;
        files.in_parallel(due, |increment| dump.check(increment.manifest))?;
        let mut checkpoint = match (start, &found) {
            (Start::Resume(_), Some(found)) => Checkpoint {
                selection,
                ..found.clone()
            },
            _ => Checkpoint::for_bootstrap(
                identity.clone(),
                selection,
                due[0].meta.from,
                found.as_ref(),
            ),
        };
        settings::remember(hive, &files, &mut checkpoint)?;
        if found.as_ref() != Some(&checkpoint) {
            target.begin_bootstrap(&checkpoint)?;
        }
        wants_bootstrap = false;
        // Merging increments is what nullifies their changes.
        let batch_size = if job.nullify { usize::MAX } else { 1 };
        for batch in due.chunks(batch_size) {
            checkpoint = apply(job, &dump, &mut target, &checkpoint, batch)?;
        }
        tracing::info!(
            "loaded {} of {} increments, up to event {}",
            due.len(),
            dump.count(),
            checkpoint.cursor.position
        );
        let number = last_loaded(&checkpoint, &increments).map(|it| increments[it].manifest.number);
        Ok((checkpoint, number))
    })?;
    // The last one stays, since the next dump starts from it.
    if let (AfterLoad::Prune, Some(number)) = (after, number) {
        dump.prune(number - 1)?;
    }
    let mut cursor = loaded.cursor;
    cursor
        .unread
        .retain(|it| !target.skipped.contains(&it.table, it.partition.as_deref()));
    warn_of_unread(&files, &cursor);
    expect_all_read(&cursor.unread)
}

/// Whether a load needs to know of no increment before this one.
fn is_far_enough_back(increment: &Increment<'_>, checkpoint: Option<&Checkpoint>) -> bool {
    let Some(checkpoint) = checkpoint.filter(|it| !it.cursor.needs_bootstrap) else {
        return increment.is_full();
    };
    let loaded = checkpoint.increment.as_ref().map(|(number, _)| *number);
    increment.meta.next.position <= checkpoint.cursor.position
        && loaded.is_none_or(|loaded| increment.manifest.number <= loaded)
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
        // A bootstrap that `run` has taken some steps of may be ahead of the dump.
        let has_moved =
            checkpoint.cursor != Cursor::before_bootstrap(checkpoint.bootstrap_position);
        return Ok(if has_moved {
            Start::Bootstrap(full)
        } else {
            from_full
        });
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
    let mut after = target.apply(before, &mut image, FileOrigin::Dump(dump))?;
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
