//! Moves the bytes of one file, within the bandwidth limit, and counts them as progress.

use std::io::{Read, Write};

use txferry_core::{Error, Result};
use txferry_dump::{BlobReader, Dump};
use txferry_store::{NOT_FOUND, failure};

use super::Files;
use crate::image::{File, Folder};

const BUFFER_BYTES: u64 = 256 << 10;

/// Whether a copy is of the file that was listed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Copied {
    AsListed,
    /// The file has gone or changed since it was listed, so the copy must not be used.
    Changed,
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
        let outcome = match self.open(&folder.location)?.read(&file.name) {
            Ok(mut input) => self.copy_bytes(&mut input, out, file),
            Err(error) => Err(error),
        };
        let is_gone = matches!(&outcome, Err(error) if error.code() == Some(NOT_FOUND));
        // A file that is replaced while it is being read can fail in any way. So an error counts
        // only if the file is still as it was listed.
        if is_gone || !self.is_as_listed(folder, file)? {
            return Ok(Copied::Changed);
        }
        outcome
    }

    pub fn copy_from_dump(&self, dump: &Dump, file: &File, out: &mut dyn Write) -> Result<Copied> {
        self.copy_bytes(&mut open_blob(dump, file)?, out, file)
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
            let length = input.read(&mut buffer).map_err(failure)?;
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

fn open_blob(dump: &Dump, file: &File) -> Result<BlobReader> {
    if let Some((number, blob)) = file.blob
        && let Some(index) = number.checked_sub(1)
        && let Some(increment) = dump.increments().get(index as usize)
    {
        return dump.blob(increment, &blob.to_string());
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
