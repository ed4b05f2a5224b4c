//! Compares the bytes of two files.

use std::io::Read;

use txferry_core::Result;
use txferry_store::{NOT_FOUND, Reader, failure};

use super::Files;

const CHUNK_BYTES: u64 = 1 << 20;

impl Files {
    /// Whether two files hold the same bytes. One that has gone counts as different.
    pub fn have_same_bytes(&self, source: Result<Reader>, target: Result<Reader>) -> Result<bool> {
        match source.and_then(|source| self.read_alike(source, target?)) {
            Err(error) if error.code() == Some(NOT_FOUND) => Ok(false),
            outcome => outcome,
        }
    }

    fn read_alike(&self, mut source: Reader, mut target: Reader) -> Result<bool> {
        loop {
            let from_source = read_chunk(&mut source)?;
            let from_target = read_chunk(&mut target)?;
            self.throttle(from_source.len() as u64)?;
            if from_source != from_target {
                return Ok(false);
            }
            if from_source.is_empty() {
                return Ok(true);
            }
        }
    }
}

fn read_chunk(input: &mut dyn Read) -> Result<Vec<u8>> {
    let mut chunk = Vec::new();
    let mut input = input.take(CHUNK_BYTES);
    input.read_to_end(&mut chunk).map_err(failure)?;
    Ok(chunk)
}
