//! Hive's dumps. Each batch becomes an increment, with its events, its image, and the bytes of the
//! files that are new.
//!
//! An image names, for every file, the blob that holds it, which may be in an earlier increment.
//! The last increment's inventory says which files the dump has. So a dump needs no target, and no
//! local state.

mod blobs;
mod events;
mod format;
mod inventory;

use txferry_core::{Position, Result};
use txferry_dump::{Dump, IncrementWriter};
use txferry_job::State;

pub use self::events::decode_change;
pub use self::format::{
    BACKEND, Increment, IncrementKind, IncrementMeta, increments_back_to, last_full, read_merged,
};
use self::format::{IMAGE, read_json, write_json};
use self::inventory::Inventory;
use crate::capture::{self, BatchOptions, Scan, Source};
use crate::files::Files;
use crate::image::{Cursor, Image};
use crate::model::{Grant, TableSelection};

/// An image, of which only the grants are read.
#[derive(serde::Deserialize)]
struct StoredGrants {
    grants: Option<Vec<Grant>>,
}

/// Writes the batch that follows the increment `last`, or a bootstrap if there is none. Returns the
/// cursor after it. If nothing has changed, no increment is written.
pub fn add_increment(
    source: &mut Source<'_>,
    dump: &Dump,
    identity: &str,
    last: Option<Increment<'_>>,
) -> Result<Cursor> {
    let job = source.job;
    let files = source.files;
    let mut inventory = Inventory::default();
    let cursor = match &last {
        Some(last) => {
            inventory = Inventory::read(dump, last.manifest)?;
            let mut cursor = last.meta.next.clone();
            if source.selection != last.meta.selection {
                capture::bootstrap_position(source.metastore, &source.selection)?;
                cursor.widen(&last.meta.selection.scope);
            }
            cursor
        }
        None => Cursor::before_bootstrap(capture::bootstrap_position(
            source.metastore,
            &source.selection,
        )?),
    };
    let state = if cursor.needs_bootstrap {
        State::Copying
    } else {
        State::CatchingUp
    };
    job.monitor.update(|now| now.state = state);
    let options = BatchOptions {
        scan: Scan::Plain,
        scan_after: None,
        in_steps: false,
        keep_events: true,
    };
    let batch = source.batch(&cursor, &options)?;
    let mut image = batch.image;
    let writer = dump.begin(BACKEND, identity)?;

    // Even without events, files and grants may have changed.
    let has_no_events = image.next == cursor && image.events_read == 0;
    let inventory_before = has_no_events.then(|| inventory.clone());
    inventory.reuse_blobs(&mut image, dump.pruned());
    blobs::store(&writer, files, &mut image, 0, |folder, file, out| {
        files.copy_from_source(folder, file, out)
    })?;
    inventory.record(&image);
    if inventory_before.as_ref() == Some(&inventory)
        && image.next == cursor
        && let Some(last) = last
        && read_json::<StoredGrants>(dump, last.manifest, IMAGE)?.grants == image.grants
    {
        tracing::info!("the dump is up to date, at event {}", cursor.position);
        return Ok(cursor);
    }

    events::append(&writer, &batch.history, &image)?;
    let kind = if image.is_bootstrap {
        IncrementKind::Bootstrap
    } else {
        IncrementKind::Changes
    };
    commit(writer, &image, &inventory, &source.selection, kind)?;
    job.monitor
        .update(|now| now.count(image.events_read, &batch.tally));
    Ok(image.next)
}

/// Adds one increment that stands for all since the bootstrap, and deletes the others.
pub fn compact(files: &Files, place: &str) -> Result<()> {
    let dump = Dump::open_existing(place)?;
    let merged = &increments_back_to(&dump, |it| it.is_full())?[..];
    let [_, .., last] = merged else {
        // There is nothing to merge, but older increments may be left to delete.
        return dump.prune(dump.count() - 1);
    };
    let mut image = read_merged(&dump, merged)?;
    let writer = dump.begin(BACKEND, &last.manifest.origin)?;
    let oldest_kept = writer.number();
    blobs::store(&writer, files, &mut image, oldest_kept, |_, file, out| {
        files.copy_from_dump(&dump, file, out)
    })?;
    let mut inventory = Inventory::default();
    inventory.record(&image);
    let kind = IncrementKind::Compaction;
    commit(writer, &image, &inventory, &last.meta.selection, kind)?;
    Dump::open_existing(place)?.prune(last.manifest.number)
}

/// Writes an increment's image and inventory, and then its manifest.
fn commit(
    writer: IncrementWriter,
    image: &Image,
    inventory: &Inventory,
    selection: &TableSelection,
    kind: IncrementKind,
) -> Result<()> {
    write_json(&writer, IMAGE, image)?;
    inventory.write(&writer)?;
    let meta = IncrementMeta::new(image, selection, kind);
    let written = writer.commit(Position(image.next.position), serde_json::json!(meta))?;
    tracing::info!(
        "wrote increment {}, up to event {}",
        written.number,
        written.position
    );
    Ok(())
}
