//! What Hive adds to a dump: its part of each manifest, and the blobs of JSON.

use std::io::{BufWriter, Write};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use txferry_core::{Error, Result};
use txferry_dump::{BlobReader, Dump, IncrementWriter, Manifest};
use txferry_store::failure;

use crate::BACKEND;
use crate::image::{Cursor, File, Image};
use crate::model::names::TableSelection;

pub(super) const VERSION: u32 = 1;
pub(super) const IMAGE: &str = "image";
pub(super) const INVENTORY: &str = "inventory";

/// The back end's part of a manifest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct IncrementMeta {
    pub(super) version: u32,
    pub selection: TableSelection,
    pub from: u64,
    pub next: Cursor,
    pub kind: IncrementKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IncrementKind {
    Bootstrap,
    Changes,
    /// All increments since the last bootstrap, in one.
    Compaction,
}

impl IncrementMeta {
    pub fn of(increment: &Manifest) -> Result<Self> {
        if increment.backend != BACKEND {
            return Err(Error::failed(format!(
                "the dump is of {}, and not of Hive",
                increment.backend
            )));
        }
        if let Some(version) = increment.meta["version"]
            .as_u64()
            .filter(|version| *version > VERSION.into())
        {
            let message = format!(
                "the dump has Hive format version {version}, and this txferry reads up to version {VERSION}"
            );
            return Err(Error::failed(message).with_help("use the newer txferry that wrote it"));
        }
        Self::deserialize(&increment.meta).map_err(|error| corrupt("manifest", increment, error))
    }
}

fn corrupt(what: &str, increment: &Manifest, error: serde_json::Error) -> Error {
    match error.is_io() {
        true => failure(error.into()),
        false => Error::failed(format!(
            "the dump is damaged: the {what} of increment {} is corrupt: {error}",
            increment.number
        )),
    }
}

pub(super) fn read_json<T: DeserializeOwned>(
    dump: &Dump,
    increment: &Manifest,
    name: &str,
) -> Result<T> {
    serde_json::from_reader(dump.blob(increment, name)?)
        .map_err(|error| corrupt(name, increment, error))
}

pub(super) fn write_json(
    writer: &IncrementWriter,
    name: &str,
    value: &impl Serialize,
) -> Result<()> {
    let mut blob = writer.blob(name)?;
    let mut out = BufWriter::new(&mut blob);
    serde_json::to_writer(&mut out, value)
        .map_err(Into::into)
        .and_then(|()| out.flush())
        .map_err(failure)?;
    drop(out);
    blob.finish().map(drop)
}

pub fn read_image(dump: &Dump, increment: &Manifest) -> Result<Image> {
    read_json(dump, increment, IMAGE)
}

pub fn open_file(dump: &Dump, file: &File) -> Result<BlobReader> {
    let found = file.blob.and_then(|(number, blob)| {
        Some((
            dump.increments().get(number.checked_sub(1)? as usize)?,
            blob,
        ))
    });
    let (increment, blob) = found
        .ok_or_else(|| Error::failed(format!("the dump is damaged: it lacks {}", file.name)))?;
    dump.blob(increment, &blob.to_string())
}
