//! A manifest: a line with the format's version and a checksum, then JSON. An increment exists once
//! its manifest does.

use std::collections::BTreeMap;
use std::io::Read;

use serde::{Deserialize, Serialize};
use txferry_core::{Error, EventId, Position, Result};
use txferry_store::{Store, failure};

use super::damaged;
use super::stream::Seal;

pub(super) const MANIFEST: &str = ".manifest";
/// An empty file, named for the last increment that has been pruned.
pub(super) const PRUNED: &str = ".pruned";
const MAGIC: &str = "txferry-dump";
const VERSION: u32 = 1;
const MAX_BYTES: u64 = 1 << 30;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    /// The first increment is 1.
    pub number: u64,
    pub backend: String,
    /// What the dump is of.
    pub origin: String,
    /// Its events are those from `first_id` up to, but not including, `next_id`.
    pub first_id: EventId,
    pub next_id: EventId,
    /// How far the source has been read.
    pub position: Position,
    /// The back end's own.
    pub meta: serde_json::Value,
    /// Drawn at random, so that no two increments have the same, even of one source under one
    /// number.
    pub token: String,
    /// The token of the increment before.
    pub(super) previous: Option<String>,
    pub(super) events: Option<Seal>,
    pub(super) blobs: BTreeMap<String, Seal>,
}

impl Manifest {
    /// Each blob's name and size in bytes.
    pub fn blobs(&self) -> impl Iterator<Item = (&str, u64)> {
        self.blobs
            .iter()
            .map(|(name, seal)| (name.as_str(), seal.bytes))
    }

    pub(super) fn folder(&self) -> String {
        format!("{:08}-{}", self.number, self.token)
    }

    pub(super) fn encode(&self) -> Result<Vec<u8>> {
        let json =
            serde_json::to_string(self).map_err(|error| Error::failed(error.to_string()))? + "\n";
        if json.len() as u64 >= MAX_BYTES - 64 {
            return Err(Error::failed("the list of this dump's files is over 1 GB")
                .with_help("dump a narrower --policy"));
        }
        Ok((first_line(json.as_bytes()) + &json).into_bytes())
    }

    pub(super) fn read(store: &Store, number: u64) -> Result<Self> {
        let (name, mut content) = (name(number, MANIFEST), Vec::new());
        let url = store.url(&name);
        let read = store.read(&name)?.take(MAX_BYTES).read_to_end(&mut content);
        read.map_err(|error| failure(error).context(format!("cannot read {url}")))?;
        let (line, json) = content.split_at(
            content
                .iter()
                .position(|byte| *byte == b'\n')
                .map_or(0, |end| end + 1),
        );
        let line = String::from_utf8_lossy(line);
        let version = line
            .strip_prefix(MAGIC)
            .and_then(|rest| rest.split(' ').nth(1)?.parse().ok());
        if let Some(version) = version.filter(|version| *version > VERSION) {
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

pub(super) fn name(number: u64, kind: &str) -> String {
    format!("{number:08}{kind}")
}

pub(super) fn number(name: &str, kind: &str) -> Option<u64> {
    name.strip_suffix(kind)?
        .parse()
        .ok()
        .filter(|number| self::name(*number, kind) == name)
}

/// The increment that a folder of this name was written for.
pub(super) fn folder_number(name: &str) -> Option<u64> {
    let (number, token) = name.split_once('-')?;
    let ours = number.len() >= 8
        && token.len() == 16
        && token.bytes().all(|byte| byte.is_ascii_hexdigit());
    number.parse().ok().filter(|_| ours)
}
