//! `load`: applies the increments of a dump that a target lacks. All are checked before the target
//! is touched.

use txferry_core::{Error, Result};
use txferry_dump::{Dump, Manifest};
use txferry_job::{Job, State, outlive};

use crate::Hive;
use crate::apply::Target;
use crate::apply::checkpoint::Checkpoint;
use crate::commands::lock::Lock;
use crate::dump::{IncrementKind, IncrementMeta, read_image};
use crate::files::Files;
use crate::files::sync::FileOrigin;
use crate::image::merge;
use crate::model::names::TableSelection;

pub fn load(hive: &Hive, job: &Job, place: &str, to: &str, prune: bool) -> Result<()> {
    let (dump, files) = (Dump::open_existing(place)?, Files::new(job, &hive.copy));
    let increments = dump
        .increments()
        .iter()
        .map(|it| Ok((it, IncrementMeta::of(it)?)))
        .collect::<Result<Vec<_>>>()?;
    let _lock = Lock::take(job)?;
    let mut target = Target::new(job, &files, to)?;
    target.metastore.connect()?;
    let mut wants_bootstrap = hive.bootstrap;
    let loaded = outlive(job, || {
        let found = target.checkpoint()?;
        target.expect_reachable()?;
        let (last, meta) = &increments[increments.len() - 1];
        let selection = match &found {
            Some(found) => found
                .selection
                .clone()
                .confirm(&meta.selection.scope, hive.target_db.as_deref())?,
            None => TableSelection::new(&meta.selection.scope, hive.target_db.as_deref())?,
        };
        let resumed = found.as_ref().filter(|_| !wants_bootstrap);
        resumed
            .into_iter()
            .try_for_each(|found| found.expect_source(&last.origin))?;
        let (first, is_afresh) = first_to_load(&increments, resumed)?;
        let pending = &increments[first..];
        files.in_parallel(pending, |(increment, _)| dump.check(increment))?;
        let mut checkpoint = match found {
            Some(found) if !is_afresh => found,
            found => {
                let checkpoint = Checkpoint::new(
                    last.origin.clone(),
                    selection,
                    pending[0].1.from,
                    found.as_ref(),
                );
                target.begin(&checkpoint)?;
                wants_bootstrap = false;
                checkpoint
            }
        };
        for batch in pending.chunks(if job.nullify { usize::MAX } else { 1 }) {
            checkpoint = apply(job, &dump, &mut target, &checkpoint, batch)?;
        }
        tracing::info!(
            "loaded {} of {} increments, up to event {}",
            pending.len(),
            increments.len(),
            checkpoint.cursor.position
        );
        Ok(checkpoint)
    })?;
    match loaded_number(&increments, &loaded) {
        // The last one stays, since the next dump starts from it.
        Some(number) if prune => dump.prune(number as u64 - 1),
        _ => Ok(()),
    }
}

/// The number of the increment that the target loaded last, if it was one of this dump's.
fn loaded_number(
    increments: &[(&Manifest, IncrementMeta)],
    checkpoint: &Checkpoint,
) -> Option<usize> {
    let (number, token) = checkpoint.increment.as_ref()?;
    increments
        .iter()
        .position(|(it, _)| it.number == *number && it.token == *token)
        .map(|index| index + 1)
}

/// Its index, and whether it takes the place of all that the target has.
fn first_to_load(
    increments: &[(&Manifest, IncrementMeta)],
    checkpoint: Option<&Checkpoint>,
) -> Result<(usize, bool)> {
    let whole = increments
        .iter()
        .rposition(|(_, meta)| meta.kind != IncrementKind::Changes)
        .unwrap_or(0);
    let Some(checkpoint) = checkpoint else {
        return Ok((whole, true));
    };
    let (position, is_same_bootstrap) = (
        checkpoint.cursor.position,
        increments[whole].1.from == checkpoint.since,
    );
    if checkpoint.cursor.owes_everything {
        return Ok((whole, !is_same_bootstrap));
    }
    let ours = loaded_number(increments, checkpoint)
        .filter(|number| increments[number - 1].1.next.position == position);
    let next = ours
        .unwrap_or_else(|| increments.partition_point(|(_, meta)| meta.next.position <= position));
    match increments.get(next) {
        None => Ok((next, false)),
        // A target that has all that a compaction stands for can skip it.
        Some((_, meta)) if next == whole && meta.kind == IncrementKind::Compaction && ours.is_some() => {
            Ok((next + 1, false))
        }
        Some(_) if next <= whole && ours.is_some() => {
            Ok((whole, !is_same_bootstrap || increments[whole].1.kind == IncrementKind::Bootstrap))
        }
        Some((_, meta)) if next > whole && meta.from == position => Ok((next, false)),
        Some((increment, meta)) => Err(Error::failed(format!(
            "there is a gap: the target is at event {position}, and increment {} of this dump follows event {}",
            increment.number, meta.from
        ))
        .with_note("nothing was changed")
        .with_help("load the dump that the target came from, or replace its tables from this one with --bootstrap")),
    }
}

fn apply(
    job: &Job,
    dump: &Dump,
    target: &mut Target<'_>,
    before: &Checkpoint,
    batch: &[(&Manifest, IncrementMeta)],
) -> Result<Checkpoint> {
    let mut image = read_image(dump, batch[0].0)?;
    for (increment, _) in &batch[1..] {
        merge::merge(&mut image, read_image(dump, increment)?);
    }
    image.events_nullified *= u64::from(job.nullify);
    job.monitor.update(|now| {
        now.state = if image.is_bootstrap {
            State::Copying
        } else {
            State::CatchingUp
        }
    });
    let mut after = target.apply(before, &image, FileOrigin::Dump(dump))?;
    if let Some((name, _)) = after
        .cursor
        .owed
        .iter()
        .find(|owed| !image.next.owed.contains(owed))
    {
        return Err(Error::failed(format!(
            "the target lacks {name}, and these increments hold only its changes"
        ))
        .with_help("to copy every table again, load with --bootstrap"));
    }
    after.increment = batch
        .last()
        .map(|(increment, _)| (increment.number, increment.token.clone()));
    target.save(&after).map(|()| after)
}
