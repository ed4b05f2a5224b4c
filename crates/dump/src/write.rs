//! Writing an increment. Its files go into a folder that no other writer uses, and its manifest is
//! published last.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::BufMut;
use txferry_core::event::Block;
use txferry_core::{Error, EventId, Position, Result};
use txferry_store::{Store, failure};

use super::manifest::{self, Manifest};
use super::stream::{ChunkWriter, Seal};

const EVENTS_FILE: u64 = 0;

/// An increment in the making, which threads can share. Dropped before its commit, it leaves
/// nothing.
pub struct IncrementWriter {
    store: Store,
    manifest: Manifest,
    events: Mutex<Events>,
    blobs: Arc<Mutex<BTreeMap<String, Seal>>>,
    next_file: AtomicU64,
    /// The manifest may have been published, so the files must stay.
    keep: bool,
}

struct Events {
    file: Option<ChunkWriter>,
    next_id: EventId,
}

impl IncrementWriter {
    pub(super) fn new(store: Store, manifest: Manifest) -> Self {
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
            keep: false,
        }
    }

    pub fn number(&self) -> u64 {
        self.manifest.number
    }

    /// Gives the id of the block's first event.
    pub fn append(&self, block: &Block) -> Result<EventId> {
        let (count, body) = (block.count(), block.bytes());
        let events = &mut *lock(&self.events);
        let first = events.next_id;
        if count > 0 {
            let file = match &mut events.file {
                Some(file) => file,
                none => none.insert(ChunkWriter::create(
                    &self.store,
                    &self.manifest.folder(),
                    EVENTS_FILE,
                )?),
            };
            let mut header = Vec::new();
            header.put_u32_le(count);
            header.put_u64_le(body.len() as u64);
            file.write_all(&header)
                .and_then(|()| file.write_all(body))
                .map_err(failure)?;
            events.next_id.0 += u64::from(count);
        }
        Ok(first)
    }

    /// Starts a blob, whose name can be any text. Once finished, it replaces any other of that
    /// name.
    pub fn blob(&self, name: &str) -> Result<BlobWriter> {
        let file = self.next_file.fetch_add(1, Ordering::Relaxed);
        let out = ChunkWriter::create(&self.store, &self.manifest.folder(), file)?;
        Ok(BlobWriter {
            out,
            name: name.to_owned(),
            blobs: self.blobs.clone(),
        })
    }

    /// Publishes the increment durably, with the blobs that have been finished.
    pub fn commit(mut self, position: Position, meta: serde_json::Value) -> Result<Manifest> {
        let (file, next_id) = {
            let mut events = lock(&self.events);
            (events.file.take(), events.next_id)
        };
        let events = file.map(ChunkWriter::finish).transpose()?;
        let blobs = std::mem::take(&mut *lock(&self.blobs));
        let manifest = Manifest {
            next_id,
            position,
            meta,
            events,
            blobs,
            ..self.manifest.clone()
        };
        let (number, content) = (manifest.number, manifest.encode()?);
        self.keep = true;
        // A request that was repeated, because its answer was lost, finds the name taken by its own
        // first try.
        if !self
            .store
            .put_new(&manifest::name(number, manifest::MANIFEST), &content)?
            && Manifest::read(&self.store, number)?.token != manifest.token
        {
            self.keep = false;
            return Err(Error::failed(format!(
                "another txferry wrote increment {number} of {} first",
                self.store.url("")
            ))
            .with_note("the dump is sound, and holds the other one's increment")
            .with_help("run one dump at a time for each place"));
        }
        if let Err(error) = self.remove_rivals() {
            tracing::warn!("{error}");
        }
        Ok(manifest)
    }

    /// Removes what killed or slower writers left under this number.
    fn remove_rivals(&self) -> Result<()> {
        let (entries, own) = (self.store.list("")?, self.manifest.folder());
        let is_rival =
            |name: &str| manifest::folder_number(name) == Some(self.manifest.number) && name != own;
        entries
            .iter()
            .filter(|entry| is_rival(&entry.name))
            .try_for_each(|entry| self.store.delete(&entry.name))
    }
}

impl Drop for IncrementWriter {
    fn drop(&mut self) {
        if !self.keep {
            lock(&self.events).file = None;
            let _ = self.store.delete(&self.manifest.folder());
        }
    }
}

/// [`txferry_store::failure`] turns its errors back into [`Error`]s.
pub struct BlobWriter {
    out: ChunkWriter,
    name: String,
    blobs: Arc<Mutex<BTreeMap<String, Seal>>>,
}

impl BlobWriter {
    /// Gives the blob's size in bytes.
    pub fn finish(self) -> Result<u64> {
        let seal = self.out.finish()?;
        lock(&self.blobs).insert(self.name, seal);
        Ok(seal.bytes)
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

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
