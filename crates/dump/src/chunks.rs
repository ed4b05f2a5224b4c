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

use crate::error::damaged;

/// Every chunk but the last holds this much.
const CHUNK_BYTES: usize = 256 << 10;
const HEADER_BYTES: usize = 8;

/// What a manifest says of a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct FileDigest {
    pub file: u64,
    /// Its size before compression.
    pub bytes: u64,
    /// The checksum of its last chunk.
    pub checksum: u32,
}

/// Writes one file of a dump.
pub(crate) struct ChunkWriter {
    out: txferry_store::Writer,
    digest: FileDigest,
    pending: Vec<u8>,
    /// A write failed, so the file lacks a part.
    broken: bool,
}

impl ChunkWriter {
    pub fn create(store: &Store, folder: &str, file: u64) -> Result<Self> {
        let name = format!("{folder}/{file}");
        let digest = FileDigest {
            file,
            bytes: 0,
            checksum: crc32c::crc32c(name.as_bytes()),
        };
        Ok(Self {
            out: store.create(&name)?,
            digest,
            pending: Vec::new(),
            broken: false,
        })
    }

    /// Publishes the file, and returns what the manifest is to say of it.
    pub fn finish(mut self) -> Result<FileDigest> {
        if self.broken {
            return Err(Error::failed(
                "a file of a dump was finished after a write to it had failed",
            ));
        }
        if !self.pending.is_empty() {
            self.write_chunk().map_err(failure)?;
        }
        match self.out.finish() {
            Ok(()) => Ok(self.digest),
            Err(error) if error.code() == Some(NOT_FOUND) => Err(error
                .context("another txferry wrote this increment first, or its folder was deleted")),
            Err(error) => Err(error),
        }
    }

    /// Writes the pending bytes, behind their stored length and the checksum so far.
    fn write_chunk(&mut self) -> io::Result<()> {
        let packed = lz4_flex::block::compress(&self.pending);
        let stored = if packed.len() < self.pending.len() {
            &packed
        } else {
            &self.pending
        };
        self.digest.checksum = crc32c::crc32c_append(self.digest.checksum, stored);
        self.digest.bytes += self.pending.len() as u64;
        let header = [
            (stored.len() as u32).to_le_bytes(),
            self.digest.checksum.to_le_bytes(),
        ];
        let written = self
            .out
            .write_all(header.as_flattened())
            .and_then(|()| self.out.write_all(stored));
        if written.is_err() {
            self.broken = true;
        }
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
    digest: FileDigest,
    checksum: u32,
    bytes_checked: u64,
    chunk: io::Cursor<Vec<u8>>,
    /// The first error, which every later read repeats.
    error: Option<Error>,
}

impl BlobReader {
    pub(crate) fn open(store: &Store, folder: &str, digest: FileDigest) -> Result<Self> {
        let name = format!("{folder}/{}", digest.file);
        let url = store.url(&name);
        let input = store.read(&name).map_err(|error| match error.code() {
            Some(NOT_FOUND) => damaged(format!("{url} is missing")),
            _ => error,
        })?;
        let checksum = crc32c::crc32c(name.as_bytes());
        Ok(Self {
            input,
            url,
            digest,
            checksum,
            bytes_checked: 0,
            chunk: io::Cursor::default(),
            error: None,
        })
    }

    /// Reads, checks and unpacks the next chunk.
    fn next_chunk(&mut self) -> Result<()> {
        let size = (self.digest.bytes - self.bytes_checked).min(CHUNK_BYTES as u64) as usize;
        let mut header = [[0; HEADER_BYTES / 2]; 2];
        self.fill(header.as_flattened_mut())?;
        let [length, checksum] = header.map(u32::from_le_bytes);
        let mut stored = vec![0; size.min(length as usize)];
        self.fill(&mut stored)?;
        self.checksum = crc32c::crc32c_append(self.checksum, &stored);
        let is_last = self.bytes_checked + size as u64 == self.digest.bytes;
        let is_sound = length as usize <= size
            && checksum == self.checksum
            && (!is_last || checksum == self.digest.checksum);
        let corrupt = || damaged(format!("{} fails its checksum", self.url));
        if !is_sound {
            return Err(corrupt());
        }
        let chunk = unpack(stored, size).ok_or_else(corrupt)?;
        self.chunk = io::Cursor::new(chunk);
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
            && self.bytes_checked < self.digest.bytes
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

/// The `size` bytes of a chunk. It was stored compressed only if that made it smaller.
fn unpack(stored: Vec<u8>, size: usize) -> Option<Vec<u8>> {
    if stored.len() == size {
        return Some(stored);
    }
    let chunk = lz4_flex::block::decompress(&stored, size).ok()?;
    (chunk.len() == size).then_some(chunk)
}
