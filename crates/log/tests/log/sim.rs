//! A disk in memory that loses what a real one may, and fails when it is told to.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

use txferry_log::disk::{Disk, DiskFile};

const SECTOR_BYTES: usize = 512;

/// A handle on a simulated disk. Its clones share that disk, which outlives the logs opened on it.
#[derive(Clone, Default)]
pub struct SimDisk(pub Arc<Mutex<Platter>>);

/// What the disk holds, and the faults that it is to show.
#[derive(Default)]
pub struct Platter {
    names: BTreeMap<String, usize>,
    durable_names: BTreeMap<String, usize>,
    /// The contents of every file ever made. A name maps to an index here.
    files: Vec<Contents>,
    /// After this many more changes, every change fails: the process is as good as dead.
    pub fuse: Option<usize>,
    /// A write that would grow a file by more than this is cut short, and fails.
    pub free_bytes: Option<usize>,
    /// A planted fault: files whose names end so are never synced.
    pub never_sync: Option<&'static str>,
}

#[derive(Default)]
struct Contents {
    /// What a read sees.
    current: Vec<u8>,
    /// What the last sync saw.
    durable: Vec<u8>,
}

impl Platter {
    /// Counts one change against the fuse.
    fn change(&mut self) -> io::Result<()> {
        if let Some(left) = &mut self.fuse {
            *left = left
                .checked_sub(1)
                .ok_or_else(|| io::Error::other("the disk is gone"))?;
        }
        Ok(())
    }

    /// Keeps or loses each name, each sector and each length that was not synced, as the bits of
    /// `luck` say.
    pub fn cut_power(&mut self, mut luck: u64) {
        let mut keeps = || {
            luck = luck.rotate_left(1);
            luck & 1 == 1
        };
        for Contents { current, durable } in &mut self.files {
            if keeps() {
                durable.resize(current.len(), 0);
            }
            let sectors = durable.chunks_mut(SECTOR_BYTES);
            for (old, new) in sectors.zip(current.chunks(SECTOR_BYTES)) {
                if keeps() {
                    let length = old.len().min(new.len());
                    old[..length].copy_from_slice(&new[..length]);
                }
            }
            current.clone_from(durable);
        }
        self.durable_names
            .retain(|name, _| self.names.contains_key(name) || keeps());
        for (name, file) in &self.names {
            if keeps() {
                self.durable_names.insert(name.clone(), *file);
            }
        }
        // A rename is all or nothing, so no file ends with two names.
        let mut named_files = BTreeSet::new();
        self.durable_names
            .retain(|_, file| named_files.insert(*file));
        self.names = self.durable_names.clone();
    }
}

impl SimDisk {
    /// The platter, for one change. It fails once the fuse has blown.
    fn change(&self) -> io::Result<MutexGuard<'_, Platter>> {
        let mut platter = self.0.lock().unwrap();
        platter.change()?;
        Ok(platter)
    }
}

impl Disk for SimDisk {
    fn list(&self) -> io::Result<Vec<String>> {
        Ok(self.0.lock().unwrap().names.keys().cloned().collect())
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn DiskFile>> {
        let platter = self.0.lock().unwrap();
        let file = *platter.names.get(name).ok_or(io::ErrorKind::NotFound)?;
        let syncs = platter.never_sync.is_none_or(|end| !name.ends_with(end));
        Ok(Arc::new(SimFile {
            disk: self.clone(),
            file,
            syncs,
        }))
    }

    fn create(&self, name: &str) -> io::Result<Arc<dyn DiskFile>> {
        let mut platter = self.change()?;
        if !platter.names.contains_key(name) {
            let file = platter.files.len();
            platter.files.push(Contents::default());
            platter.names.insert(name.into(), file);
        }
        drop(platter);
        self.open(name)
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut platter = self.change()?;
        let file = platter.names.remove(from).ok_or(io::ErrorKind::NotFound)?;
        platter.names.insert(to.into(), file);
        Ok(())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let mut platter = self.change()?;
        platter.names.remove(name).ok_or(io::ErrorKind::NotFound)?;
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let mut platter = self.change()?;
        platter.durable_names = platter.names.clone();
        Ok(())
    }
}

struct SimFile {
    disk: SimDisk,
    file: usize,
    syncs: bool,
}

impl DiskFile for SimFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.disk.0.lock().unwrap().files[self.file].current.len() as u64)
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let platter = self.disk.0.lock().unwrap();
        let content = &platter.files[self.file].current;
        let mut rest = content.get(offset as usize..).unwrap_or_default();
        io::Read::read_exact(&mut rest, buffer)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let mut platter = self.disk.change()?;
        let start = offset as usize;
        let room = platter.free_bytes.unwrap_or(bytes.len());
        let content = &mut platter.files[self.file].current;
        let length = bytes.len().min(content.len().saturating_sub(start) + room);
        content.resize(content.len().max(start + length), 0);
        content[start..start + length].copy_from_slice(&bytes[..length]);
        if length == bytes.len() {
            Ok(())
        } else {
            Err(io::ErrorKind::StorageFull.into())
        }
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        let mut platter = self.disk.change()?;
        platter.files[self.file].current.resize(size as usize, 0);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let mut platter = self.disk.change()?;
        if self.syncs {
            let Contents { current, durable } = &mut platter.files[self.file];
            durable.clone_from(current);
        }
        Ok(())
    }
}
