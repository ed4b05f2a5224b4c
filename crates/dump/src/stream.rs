//! The files of a dump: chunks, each compressed if that helps, and checked before any of its bytes
//! is handed over.
//!
//! A chunk's checksum starts from the file's name and runs on through the chunks before it, and the
//! manifest holds the last one. So a chunk or a file that is sound, but in the wrong place, fails
//! too.

use std::io::{self, Read, Write};

use serde::{Deserialize, Serialize};
use txferry_core::{Error, Result};
use txferry_store::{NOT_FOUND, Store, failure};

use super::damaged;

/// Every chunk but the last holds this much.
const CHUNK_BYTES: usize = 256 << 10;
const HEADER_BYTES: usize = 8;

/// What a manifest says of a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Seal {
    pub file: u64,
    /// Before compression.
    pub bytes: u64,
    pub checksum: u32,
}

pub(super) struct ChunkWriter {
    out: txferry_store::Writer,
    seal: Seal,
    pending: Vec<u8>,
    /// A write failed, so the file lacks a part.
    broken: bool,
}

impl ChunkWriter {
    pub fn create(store: &Store, folder: &str, file: u64) -> Result<Self> {
        let name = format!("{folder}/{file}");
        let seal = Seal {
            file,
            bytes: 0,
            checksum: crc32c::crc32c(name.as_bytes()),
        };
        Ok(Self {
            out: store.create(&name)?,
            seal,
            pending: Vec::new(),
            broken: false,
        })
    }

    pub fn finish(mut self) -> Result<Seal> {
        if self.broken {
            return Err(Error::failed(
                "a file of a dump was finished after a write to it had failed",
            ));
        }
        if !self.pending.is_empty() {
            self.write_chunk().map_err(failure)?;
        }
        self.out
            .finish()
            .map(|()| self.seal)
            .map_err(|error| match error.code() {
                Some(NOT_FOUND) => error.context(
                    "another txferry wrote this increment first, or its folder was deleted",
                ),
                _ => error,
            })
    }

    fn write_chunk(&mut self) -> io::Result<()> {
        let packed = lz4_flex::block::compress(&self.pending);
        let stored = if packed.len() < self.pending.len() {
            &packed
        } else {
            &self.pending
        };
        self.seal.checksum = crc32c::crc32c_append(self.seal.checksum, stored);
        self.seal.bytes += self.pending.len() as u64;
        let header = [
            (stored.len() as u32).to_le_bytes(),
            self.seal.checksum.to_le_bytes(),
        ];
        let written = self
            .out
            .write_all(header.as_flattened())
            .and_then(|()| self.out.write_all(stored));
        self.broken |= written.is_err();
        self.pending.clear();
        written
    }
}

impl Write for ChunkWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.pending.len() == CHUNK_BYTES {
            self.write_chunk()?;
        }
        let taken = bytes.len().min(CHUNK_BYTES - self.pending.len());
        self.pending.extend_from_slice(&bytes[..taken]);
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Reads one file of a dump. [`txferry_store::failure`] turns its errors back into [`Error`]s.
pub struct BlobReader {
    input: txferry_store::Reader,
    url: String,
    seal: Seal,
    checksum: u32,
    bytes_checked: u64,
    chunk: io::Cursor<Vec<u8>>,
    error: Option<Error>,
}

impl BlobReader {
    pub(super) fn open(store: &Store, folder: &str, seal: Seal) -> Result<Self> {
        let name = format!("{folder}/{}", seal.file);
        let url = store.url(&name);
        let input = store.read(&name).map_err(|error| match error.code() {
            Some(NOT_FOUND) => damaged(format!("{url} is missing")),
            _ => error,
        })?;
        let checksum = crc32c::crc32c(name.as_bytes());
        Ok(Self {
            input,
            url,
            seal,
            checksum,
            bytes_checked: 0,
            chunk: io::Cursor::default(),
            error: None,
        })
    }

    fn next_chunk(&mut self) -> Result<()> {
        let size = (self.seal.bytes - self.bytes_checked).min(CHUNK_BYTES as u64) as usize;
        let mut header = [[0; HEADER_BYTES / 2]; 2];
        self.fill(header.as_flattened_mut())?;
        let [length, checksum] = header.map(u32::from_le_bytes);
        let mut stored = vec![0; size.min(length as usize)];
        self.fill(&mut stored)?;
        self.checksum = crc32c::crc32c_append(self.checksum, &stored);
        let is_last = self.bytes_checked + size as u64 == self.seal.bytes;
        let sound = length as usize <= size
            && checksum == self.checksum
            && (!is_last || checksum == self.seal.checksum);
        let chunk = match sound {
            true if stored.len() == size => Some(stored),
            true => lz4_flex::block::decompress(&stored, size)
                .ok()
                .filter(|chunk| chunk.len() == size),
            false => None,
        };
        self.chunk = io::Cursor::new(
            chunk.ok_or_else(|| damaged(format!("{} fails its checksum", self.url)))?,
        );
        self.bytes_checked += size as u64;
        Ok(())
    }

    fn fill(&mut self, buffer: &mut [u8]) -> Result<()> {
        self.input
            .read_exact(buffer)
            .map_err(|error| match error.kind() {
                io::ErrorKind::UnexpectedEof => damaged(format!("{} is truncated", self.url)),
                _ => failure(error).context(format!("cannot read {}", self.url)),
            })
    }
}

impl io::BufRead for BlobReader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.error.is_none()
            && self.chunk.fill_buf()?.is_empty()
            && self.bytes_checked < self.seal.bytes
        {
            self.error = self.next_chunk().err();
        }
        match &self.error {
            Some(error) => Err(io::Error::other(error.clone())),
            None => self.chunk.fill_buf(),
        }
    }

    fn consume(&mut self, amount: usize) {
        self.chunk.consume(amount);
    }
}

impl Read for BlobReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        io::BufRead::fill_buf(self)?;
        self.chunk.read(buffer)
    }
}
