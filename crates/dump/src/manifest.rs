//! A manifest: a line with the format's version and a checksum, then JSON. An increment exists once
//! its manifest does.

use std::collections::BTreeMap;
use std::io::Read;

use serde::{Deserialize, Serialize};
use txferry_core::{Error, EventId, Position, Result};
use txferry_store::{Store, failure};

use crate::chunks::FileDigest;
use crate::error::damaged;
use crate::names::{self, MANIFEST};

const MAGIC: &str = "txferry-dump";
const VERSION: u32 = 1;
const MAX_BYTES: u64 = 1 << 30;
const MAX_FIRST_LINE_BYTES: u64 = 64;

/// What an increment holds, and where it stands in its dump.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    /// The first increment is 1.
    pub number: u64,
    pub backend: String,
    /// Which source the dump was taken from, in the back end's own terms.
    pub origin: String,
    /// Its events are those from `first_id` up to, but not including, `next_id`.
    pub first_id: EventId,
    pub next_id: EventId,
    /// How far the source has been read.
    pub position: Position,
    /// Whatever else the back end wants to keep with the increment.
    pub meta: serde_json::Value,
    /// Drawn at random, so that no two increments have the same, even of one source under one
    /// number.
    pub token: String,
    /// The token of the increment before.
    pub(crate) previous: Option<String>,
    /// The token of the first increment. The first release did not write it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) root: Option<String>,
    /// The file of events, if there are any.
    pub(crate) events: Option<FileDigest>,
    pub(crate) blobs: BTreeMap<String, FileDigest>,
}

impl Manifest {
    /// Each blob's name and size in bytes.
    pub fn blobs(&self) -> impl Iterator<Item = (&str, u64)> {
        self.blobs
            .iter()
            .map(|(name, digest)| (name.as_str(), digest.bytes))
    }

    /// Every file of the increment.
    pub(crate) fn files(&self) -> impl Iterator<Item = FileDigest> {
        self.events.into_iter().chain(self.blobs.values().copied())
    }

    pub(crate) fn folder(&self) -> String {
        names::folder(self.number, &self.token)
    }

    /// Whether this increment was written after exactly that one. `None` is the start of a dump.
    pub(crate) fn follows(&self, before: Option<&Manifest>) -> bool {
        let is_linked = match before {
            Some(before) => {
                self.previous.as_ref() == Some(&before.token) && self.first_id == before.next_id
            }
            None => self.previous.is_none() && self.first_id == EventId(1),
        };
        is_linked && self.first_id <= self.next_id
    }

    pub(crate) fn encode(&self) -> Result<Vec<u8>> {
        let json =
            serde_json::to_string(self).map_err(|error| Error::failed(error.to_string()))? + "\n";
        if json.len() as u64 >= MAX_BYTES - MAX_FIRST_LINE_BYTES {
            return Err(Error::failed("the list of this dump's files is over 1 GB")
                .with_help("dump a narrower --policy"));
        }
        Ok((first_line(json.as_bytes()) + &json).into_bytes())
    }

    /// Reads and checks the manifest of an increment.
    pub(crate) fn read(store: &Store, number: u64) -> Result<Self> {
        let name = names::file(number, MANIFEST);
        let url = store.url(&name);
        let mut content = Vec::new();
        let mut file = store.read(&name)?.take(MAX_BYTES);
        file.read_to_end(&mut content)
            .map_err(|error| failure(error).context(format!("cannot read {url}")))?;
        let line_end = content.iter().position(|byte| *byte == b'\n');
        let (line, json) = content.split_at(line_end.map_or(0, |end| end + 1));
        let line = String::from_utf8_lossy(line);
        if let Some(version) = version_in(&line)
            && version > VERSION
        {
            return Err(Error::newer_format(url, version, VERSION)
                .with_note("or its first line is damaged"));
        }
        if line != first_line(json) {
            return Err(damaged(format!("{url} fails its checksum")));
        }
        serde_json::from_slice(json).map_err(|error| damaged(format!("{url} is corrupt: {error}")))
    }
}

fn first_line(json: &[u8]) -> String {
    format!("{MAGIC} {VERSION} {:08x}\n", crc32c::crc32c(json))
}

fn version_in(first_line: &str) -> Option<u32> {
    let mut words = first_line.strip_prefix(MAGIC)?.split(' ');
    words.nth(1)?.parse().ok()
}
