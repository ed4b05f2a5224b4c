//! A disk in memory that loses what a real one may, and fails when it is told to.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex};

use txferry_log::disk::{Disk, DiskFile};

const SECTOR_BYTES: usize = 512;

#[derive(Clone, Default)]
pub struct SimDisk(pub Arc<Mutex<Platter>>);

#[derive(Default)]
pub struct Platter {
    names: BTreeMap<String, usize>,
    durable_names: BTreeMap<String, usize>,
    /// Each file's content, and what of it is durable.
    files: Vec<(Vec<u8>, Vec<u8>)>,
    /// After this many more changes, every change fails: the process is as good as dead.
    pub fuse: Option<usize>,
    /// A write that would grow a file by more than this is cut short, and fails.
    pub free_bytes: Option<usize>,
    /// A planted fault: files whose names end so are never synced.
    pub never_sync: Option<&'static str>,
}

impl Platter {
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
        for (content, durable) in &mut self.files {
            durable.resize(
                if keeps() {
                    content.len()
                } else {
                    durable.len()
                },
                0,
            );
            for (old, new) in durable
                .chunks_mut(SECTOR_BYTES)
                .zip(content.chunks(SECTOR_BYTES))
                .filter(|_| keeps())
            {
                old.iter_mut().zip(new).for_each(|(old, new)| *old = *new);
            }
            content.clone_from(durable);
        }
        self.durable_names
            .retain(|name, _| self.names.contains_key(name) || keeps());
        self.durable_names
            .extend(self.names.clone().into_iter().filter(|_| keeps()));
        // A rename is all or nothing, so no file ends with two names.
        let mut seen = Vec::new();
        self.durable_names
            .retain(|_, file| !seen.contains(file) && (seen.push(*file), true).1);
        self.names = self.durable_names.clone();
    }
}

impl SimDisk {
    fn change<T>(&self, change: impl FnOnce(&mut Platter) -> Option<T>) -> io::Result<T> {
        let mut platter = self.0.lock().unwrap();
        platter.change()?;
        change(&mut platter).ok_or(io::ErrorKind::NotFound.into())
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
        self.change(|platter| {
            platter.files.push(Default::default());
            Some(
                *platter
                    .names
                    .entry(name.into())
                    .or_insert(platter.files.len() - 1),
            )
        })?;
        self.open(name)
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.change(|platter| {
            platter
                .names
                .remove(from)
                .map(|file| platter.names.extend([(to.into(), file)]))
        })
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.change(|platter| platter.names.remove(name).map(drop))
    }

    fn sync(&self) -> io::Result<()> {
        self.change(|platter| {
            Some(std::mem::replace(
                &mut platter.durable_names,
                platter.names.clone(),
            ))
        })
        .map(drop)
    }
}

struct SimFile {
    disk: SimDisk,
    file: usize,
    syncs: bool,
}

impl DiskFile for SimFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.disk.0.lock().unwrap().files[self.file].0.len() as u64)
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let platter = self.disk.0.lock().unwrap();
        io::Read::read_exact(
            &mut platter.files[self.file]
                .0
                .get(offset as usize..)
                .unwrap_or_default(),
            buffer,
        )
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let (mut platter, start) = (self.disk.0.lock().unwrap(), offset as usize);
        platter.change()?;
        let room = platter.free_bytes.unwrap_or(bytes.len());
        let content = &mut platter.files[self.file].0;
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
        self.disk.change(|platter| {
            platter
                .files
                .get_mut(self.file)
                .map(|(content, _)| content.resize(size as usize, 0))
        })
    }

    fn sync(&self) -> io::Result<()> {
        self.disk.change(|platter| {
            let (content, durable) = platter.files.get_mut(self.file)?;
            self.syncs.then(|| durable.clone_from(content));
            Some(())
        })
    }
}
