//! `dump`: each batch becomes an increment, with its events, its image, and the bytes of the files
//! that are new.
//!
//! An image names, for every file, the blob that holds it, which may be in an earlier increment.
//! The last increment's inventory says which files those are. So a dump needs no target, and no
//! local state.

mod format;
mod inventory;

use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering};

use txferry_core::{Position, Result};
use txferry_dump::{Dump, IncrementWriter};
use txferry_job::{Job, State, outlive};

use self::format::{IMAGE, INVENTORY, VERSION, read_json, write_json};
use self::inventory::Inventory;
use crate::capture::{Request, Source};
use crate::commands::events;
use crate::commands::run::{MAX_PASSES, never_settles};
use crate::files::{Files, stale};
use crate::image::merge;
use crate::image::{Cursor, File, Folder, Image, SyncExtent, SyncLevel};
use crate::metastore::Metastore;
use crate::model::names::TableSelection;
use crate::{BACKEND, Hive};

pub use self::format::{IncrementKind, IncrementMeta, open_file, read_image};

pub fn dump(hive: &Hive, job: &Job, from: &str, place: &str, then_compact: bool) -> Result<()> {
    let (files, mut metastore) = (
        Files::new(job, &hive.copy),
        Metastore::new("source", from, &job.stop)?,
    );
    let identity = metastore.identity()?;
    for pass in 1.. {
        let wants_bootstrap = hive.bootstrap && pass == 1;
        let cursor = outlive(job, || {
            let dump = Dump::open(place)?;
            dump.expect(BACKEND, &identity)?;
            let last = dump
                .increments()
                .last()
                .map(IncrementMeta::of)
                .transpose()?;
            let selection = match &last {
                Some(last) => last.selection.clone().confirm(&job.scope, None)?,
                None => TableSelection::new(&job.scope, None)?,
            };
            let source = Source {
                metastore: &mut metastore,
                job,
                files: &files,
                selection,
            };
            add_increment(source, &dump, &identity, last.filter(|_| !wants_bootstrap))
        })?;
        match cursor.owes_nothing() {
            true => break,
            false if pass >= MAX_PASSES => return Err(never_settles(&cursor)),
            false => {}
        }
    }
    if then_compact {
        outlive(job, || compact(&files, place))
    } else {
        Ok(())
    }
}

fn add_increment(
    mut source: Source<'_>,
    dump: &Dump,
    identity: &str,
    last: Option<IncrementMeta>,
) -> Result<Cursor> {
    let (job, files) = (source.job, source.files);
    let (cursor, mut inventory) = match last.zip(dump.increments().last()) {
        Some((last, increment)) => (
            last.next,
            Inventory(
                read_json::<Vec<_>>(dump, increment, INVENTORY)?
                    .into_iter()
                    .collect(),
            ),
        ),
        None => (
            Cursor::before_bootstrap(source.start()?),
            Inventory::default(),
        ),
    };
    job.monitor.update(|now| {
        now.state = if cursor.owes_everything {
            State::Copying
        } else {
            State::CatchingUp
        }
    });
    let mut batch = source.batch(
        &cursor,
        Request {
            rescan_external: true,
            keep_events: true,
        },
    )?;
    let (writer, image) = (dump.begin(BACKEND, identity)?, &mut batch.image);
    let is_idle = image.next == cursor && image.events_read == 0;
    let before = is_idle.then(|| inventory.0.clone());
    inventory.lend(image, dump.pruned());
    store_files(&writer, files, image, 0, |folder, file, out| {
        files.copy_out(folder, file, out)
    })?;
    inventory.record(image);
    if before.is_some_and(|before| before == inventory.0) && image.next == cursor {
        tracing::info!("the dump is up to date, at event {}", cursor.position);
        return Ok(cursor);
    }
    events::append(&writer, &batch.history, image)?;
    let kind = if image.is_bootstrap {
        IncrementKind::Bootstrap
    } else {
        IncrementKind::Changes
    };
    commit(writer, image, &inventory, source.selection, kind)?;
    job.monitor
        .update(|now| now.count(image.events_read, &batch.tally));
    Ok(batch.image.next)
}

fn commit(
    writer: IncrementWriter,
    image: &Image,
    inventory: &Inventory,
    selection: TableSelection,
    kind: IncrementKind,
) -> Result<()> {
    write_json(&writer, IMAGE, image)?;
    write_json(&writer, INVENTORY, &inventory.0.iter().collect::<Vec<_>>())?;
    let meta = IncrementMeta {
        version: VERSION,
        selection,
        from: image.from,
        next: image.next.clone(),
        kind,
    };
    let written = writer.commit(Position(image.next.position), serde_json::json!(meta))?;
    tracing::info!(
        "wrote increment {}, up to event {}",
        written.number,
        written.position
    );
    Ok(())
}

/// Gives a blob to each file that has none since increment `oldest`. A folder that changes
/// meanwhile is left owed.
fn store_files(
    writer: &IncrementWriter,
    files: &Files,
    image: &mut Image,
    oldest: u64,
    copy: impl Fn(&Folder, &File, &mut dyn Write) -> Result<bool> + Sync,
) -> Result<()> {
    let mut folders = image.folders_mut();
    let is_due = |file: &File| {
        file.size.is_some() && file.blob.is_none_or(|(increment, _)| increment < oldest)
    };
    let due: Vec<(usize, usize)> = (folders.iter().enumerate())
        .flat_map(|(at, folder)| {
            folder
                .files
                .iter()
                .enumerate()
                .filter(|it| is_due(it.1))
                .map(move |it| (at, it.0))
        })
        .collect();
    files.expect_bytes(
        due.iter()
            .filter_map(|(folder, file)| folders[*folder].files[*file].size)
            .sum(),
    );
    let next_blob = AtomicU64::new(1);
    let blobs = files.in_parallel(&due, |(folder, file)| {
        let number = next_blob.fetch_add(1, Ordering::Relaxed);
        let mut blob = writer.blob(&number.to_string())?;
        let is_whole = copy(folders[*folder], &folders[*folder].files[*file], &mut blob)?;
        is_whole
            .then(|| blob.finish().map(|_| (writer.number(), number)))
            .transpose()
    })?;
    due.iter()
        .zip(blobs)
        .for_each(|((folder, file), blob)| folders[*folder].files[*file].blob = blob);
    let is_broken = |folder: &&Folder| {
        folder
            .files
            .iter()
            .any(|file| file.size.is_some() && file.blob.is_none())
    };
    for table in &mut image.tables {
        let Some(content) = table
            .content
            .as_mut()
            .filter(|content| content.writes.is_none())
        else {
            continue;
        };
        for part in content
            .parts
            .iter_mut()
            .filter(|part| part.folder.as_ref().filter(is_broken).is_some())
        {
            let mut want = SyncExtent::default();
            want.raise(part.name(), part.level.max(SyncLevel::Mirror));
            image.next.owe(&table.name, &want);
            (part.level, part.folder) = (SyncLevel::Keep, None);
        }
    }
    image
        .folders_mut()
        .into_iter()
        .map(|folder| &*folder)
        .find(is_broken)
        .map_or(Ok(()), |folder| Err(stale(folder)))
}

/// Adds one increment that stands for all since the bootstrap, and deletes the others.
fn compact(files: &Files, place: &str) -> Result<()> {
    let dump = Dump::open_existing(place)?;
    let metas = dump
        .increments()
        .iter()
        .map(IncrementMeta::of)
        .collect::<Result<Vec<_>>>()?;
    let first = metas
        .iter()
        .rposition(|meta| meta.kind != IncrementKind::Changes)
        .unwrap_or(0);
    let Some((last, meta)) = dump
        .increments()
        .last()
        .zip(metas.last())
        .filter(|_| first + 1 < metas.len())
    else {
        return dump.prune(first as u64);
    };
    let mut image = read_image(&dump, &dump.increments()[first])?;
    for increment in &dump.increments()[first + 1..] {
        merge::merge(&mut image, read_image(&dump, increment)?);
    }
    let writer = dump.begin(BACKEND, &last.origin)?;
    store_files(
        &writer,
        files,
        &mut image,
        writer.number(),
        |_, file, out| files.pour(&mut open_file(&dump, file)?, out, file.size.unwrap_or(0)),
    )?;
    let mut inventory = Inventory::default();
    inventory.record(&image);
    commit(
        writer,
        &image,
        &inventory,
        meta.selection.clone(),
        IncrementKind::Compaction,
    )?;
    Dump::open_existing(place)?.prune(last.number)
}
