//! Writing an increment. Its files go into a folder that no other writer uses, and its manifest is
//! published last.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use txferry_core::event::Block;
use txferry_core::{Error, EventId, Position, Result};
use txferry_store::{Store, failure};

use crate::chunks::{ChunkWriter, FileDigest};
use crate::frames;
use crate::manifest::Manifest;
use crate::names::{self, MANIFEST};

/// The files of an increment are named by numbers. The blobs take those after this one.
const EVENTS_FILE: u64 = 0;

/// An increment in the making, which threads can share. Dropped before its commit, it leaves
/// nothing.
pub struct IncrementWriter {
    store: Store,
    manifest: Manifest,
    events: Mutex<Events>,
    blobs: Arc<Mutex<BTreeMap<String, FileDigest>>>,
    next_file: AtomicU64,
    /// The manifest may have been published, so the files must stay.
    keeps_files: bool,
}

struct Events {
    file: Option<ChunkWriter>,
    next_id: EventId,
}

impl IncrementWriter {
    pub(crate) fn new(store: Store, manifest: Manifest) -> Self {
        let events = Mutex::new(Events {
            file: None,
            next_id: manifest.first_id,
        });
        Self {
            store,
            manifest,
            events,
            blobs: Arc::default(),
            next_file: AtomicU64::new(EVENTS_FILE + 1),
            keeps_files: false,
        }
    }

    pub fn number(&self) -> u64 {
        self.manifest.number
    }

    /// Appends a block, and returns the id of its first event.
    pub fn append(&self, block: &Block) -> Result<EventId> {
        let mut events = self.events.lock();
        let first = events.next_id;
        if block.is_empty() {
            return Ok(first);
        }
        let file = match &mut events.file {
            Some(file) => file,
            None => events.file.insert(self.create_file(EVENTS_FILE)?),
        };
        frames::write(file, block).map_err(failure)?;
        events.next_id.0 += u64::from(block.count());
        Ok(first)
    }

    /// Starts a blob, whose name can be any text. Once finished, it replaces any other of that
    /// name.
    pub fn blob(&self, name: &str) -> Result<BlobWriter> {
        let file = self.next_file.fetch_add(1, Ordering::Relaxed);
        Ok(BlobWriter {
            out: self.create_file(file)?,
            name: name.to_owned(),
            blobs: self.blobs.clone(),
        })
    }

    /// Publishes the increment durably, with the blobs that have been finished.
    pub fn commit(mut self, position: Position, meta: serde_json::Value) -> Result<Manifest> {
        let events = self.events.get_mut();
        let events_file = events.file.take().map(ChunkWriter::finish).transpose()?;
        let manifest = Manifest {
            next_id: events.next_id,
            position,
            meta,
            events: events_file,
            blobs: std::mem::take(&mut *self.blobs.lock()),
            ..self.manifest.clone()
        };
        self.publish(&manifest)?;
        if let Err(error) = self.remove_rivals() {
            tracing::warn!("{error}");
        }
        Ok(manifest)
    }

    fn create_file(&self, file: u64) -> Result<ChunkWriter> {
        ChunkWriter::create(&self.store, &self.manifest.folder(), file)
    }

    /// Stores the manifest, unless another writer has stored one of this number first.
    fn publish(&mut self, manifest: &Manifest) -> Result<()> {
        let number = manifest.number;
        let content = manifest.encode()?;
        self.keeps_files = true;
        let name = names::file(number, MANIFEST);
        let was_free = self.store.put_new(&name, &content)?;
        // A request that was repeated, because its answer was lost, finds the name taken by its own
        // first try.
        if was_free || Manifest::read(&self.store, number)?.token == manifest.token {
            return Ok(());
        }
        self.keeps_files = false;
        let url = self.store.url("");
        let message = format!("another txferry wrote increment {number} of {url} first");
        Err(Error::failed(message)
            .with_note("the dump is sound, and holds the other one's increment")
            .with_help("run one dump at a time for each place"))
    }

    /// Removes what killed or slower writers left under this number.
    fn remove_rivals(&self) -> Result<()> {
        let own_folder = self.manifest.folder();
        for entry in self.store.list("")? {
            let has_our_number = names::folder_number(&entry.name) == Some(self.manifest.number);
            if has_our_number && entry.name != own_folder {
                self.store.delete(&entry.name)?;
            }
        }
        Ok(())
    }
}

impl Drop for IncrementWriter {
    fn drop(&mut self) {
        if !self.keeps_files {
            self.events.lock().file = None;
            // If this fails, the next writer to commit under this number removes the folder.
            let _ = self.store.delete(&self.manifest.folder());
        }
    }
}

/// Writes one blob. [`txferry_store::failure`] turns its errors back into [`Error`]s.
pub struct BlobWriter {
    out: ChunkWriter,
    name: String,
    blobs: Arc<Mutex<BTreeMap<String, FileDigest>>>,
}

impl BlobWriter {
    /// Adds the blob to the increment, and returns its size in bytes.
    pub fn finish(self) -> Result<u64> {
        let digest = self.out.finish()?;
        self.blobs.lock().insert(self.name, digest);
        Ok(digest.bytes)
    }
}

impl Write for BlobWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.out.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
