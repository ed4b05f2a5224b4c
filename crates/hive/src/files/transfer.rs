//! Moves the bytes of one file, within the bandwidth limit, and counts them as progress.

use std::io::{Read, Write};

use txferry_core::{Error, ErrorKind, Result};
use txferry_dump::{BlobReader, Dump};
use txferry_store::{NOT_FOUND, failure};

use super::Files;
use crate::image::{File, Folder};

const BUFFER_BYTES: u64 = 256 << 10;

/// Whether a copy is of the file that was listed.
#[derive(Debug)]
pub enum Copied {
    AsListed,
    /// The target had the same bytes already.
    NotNeeded,
    /// The file has gone or changed since it was listed, so the copy must not be used.
    Changed,
    /// The source will not give the file, so the copy must not be used.
    Unreadable(Error),
}

impl Copied {
    pub fn is_usable(&self) -> bool {
        matches!(self, Copied::AsListed | Copied::NotNeeded)
    }
}

impl Files {
    /// Adds to the bytes that the progress counts towards.
    pub fn expect_bytes(&self, bytes: u64) {
        self.monitor.update(|now| {
            if now.done >= now.total {
                now.done = 0;
                now.total = 0;
            }
            now.total += bytes;
        });
    }

    pub fn copy_from_source(
        &self,
        folder: &Folder,
        file: &File,
        out: &mut dyn Write,
    ) -> Result<Copied> {
        let outcome = match self.read(folder, file) {
            Ok(mut input) => self.copy_bytes(&mut input, out, file),
            Err(error) => unreadable(error),
        };
        let is_gone =
            matches!(&outcome, Ok(Copied::Unreadable(error)) if error.code() == Some(NOT_FOUND));
        // A file that is replaced while it is being read can fail in any way. So an error counts
        // only if the file is still as it was listed.
        if is_gone || !self.is_as_listed(folder, file)? {
            return Ok(Copied::Changed);
        }
        outcome
    }

    pub fn copy_from_dump(&self, dump: &Dump, file: &File, out: &mut dyn Write) -> Result<Copied> {
        match self.copy_bytes(&mut open_blob(dump, file)?, out, file)? {
            Copied::Unreadable(error) => Err(error),
            Copied::Changed => Err(Error::failed(format!(
                "the dump is damaged: {} has the wrong size there",
                file.name
            ))),
            copied => Ok(copied),
        }
    }

    /// Copies the input, which must have exactly the file's size.
    fn copy_bytes(&self, input: &mut dyn Read, out: &mut dyn Write, file: &File) -> Result<Copied> {
        let size = file.size.unwrap_or(0);
        // Under a bandwidth limit, each read takes at most an eighth of a second's share.
        let most = match self.limits.max_bytes_per_second {
            Some(rate) => (rate / 8).clamp(1, BUFFER_BYTES),
            None => BUFFER_BYTES,
        };
        let mut buffer = vec![0; most.min(size.saturating_add(1)) as usize];
        let mut total = 0;
        loop {
            let length = match input.read(&mut buffer) {
                Ok(length) => length,
                Err(error) => return unreadable(failure(error)),
            };
            total += length as u64;
            if length == 0 && total == size {
                return Ok(Copied::AsListed);
            }
            if length == 0 || total > size {
                return Ok(Copied::Changed);
            }
            self.throttle(length as u64)?;
            out.write_all(&buffer[..length]).map_err(failure)?;
        }
    }

    /// Counts bytes that have been read, and waits if they came too fast.
    pub fn throttle(&self, bytes: u64) -> Result<()> {
        self.monitor.update(|now| now.done += bytes);
        self.throttle.wait(bytes, &self.stop)
    }
}

/// An outage is an error of the whole batch, and not of one file.
fn unreadable(error: Error) -> Result<Copied> {
    match error.kind() {
        ErrorKind::Failed => Ok(Copied::Unreadable(error)),
        _ => Err(error),
    }
}

fn open_blob(dump: &Dump, file: &File) -> Result<BlobReader> {
    if let Some((number, blob)) = file.blob {
        return dump.blob(dump.increment(number)?, &blob.to_string());
    }
    let message = format!("the dump is damaged: it lacks {}", file.name);
    Err(Error::failed(message))
}

/// The error for a changed folder that cannot be left for a later batch: that of a transactional
/// table, or of a function. The whole batch is read again.
pub fn changed_while_copied(folder: &Folder) -> Error {
    Error::transient(format!(
        "the files in {} changed while they were being copied",
        folder.location
    ))
    .with_code("stale")
}
