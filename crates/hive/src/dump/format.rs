//! What Hive adds to a dump: its part of each manifest, and the blobs of JSON.

use std::io::{BufWriter, Write};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use txferry_core::{Error, Result};
use txferry_dump::{Dump, IncrementWriter, Manifest};
use txferry_store::failure;

use crate::image::{Cursor, Image};
use crate::model::TableSelection;

/// What a dump's manifests call this back end.
pub const BACKEND: &str = "hive";
const VERSION: u32 = 2;
/// The name of the blob that holds an increment's image.
pub(super) const IMAGE: &str = "image";

/// Hive's part of a manifest. Its serde names may not change.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct IncrementMeta {
    version: u32,
    pub selection: TableSelection,
    /// The position that the increment follows.
    pub from: u64,
    /// Where the next increment starts.
    pub next: Cursor,
    pub kind: IncrementKind,
}

impl IncrementMeta {
    pub(super) fn new(image: &Image, selection: &TableSelection, kind: IncrementKind) -> Self {
        Self {
            version: VERSION,
            selection: selection.clone(),
            from: image.from,
            next: image.next.clone(),
            kind,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IncrementKind {
    Bootstrap,
    Changes,
    /// All increments since the last bootstrap, and that bootstrap, in one.
    Compaction,
}

/// An increment that is known to be Hive's, in a format that can be read.
pub struct Increment<'a> {
    pub manifest: &'a Manifest,
    pub meta: IncrementMeta,
}

impl<'a> Increment<'a> {
    /// Whether it needs none before it, as a bootstrap or a compaction does not.
    pub fn is_full(&self) -> bool {
        self.meta.kind != IncrementKind::Changes
    }

    pub fn of(manifest: &'a Manifest) -> Result<Self> {
        if manifest.backend != BACKEND {
            return Err(Error::failed(format!(
                "the dump is of {}, and not of Hive",
                manifest.backend
            )));
        }
        if let Some(version) = manifest.meta["version"].as_u64()
            && version > VERSION.into()
        {
            return Err(Error::failed(format!(
                "the dump has Hive format version {version}, \
                 and this txferry reads up to version {VERSION}"
            ))
            .with_help("use the newer txferry that wrote it"));
        }
        let meta = IncrementMeta::deserialize(&manifest.meta)
            .map_err(|error| corrupt("manifest", manifest, error))?;
        Ok(Self { manifest, meta })
    }
}

/// The newest increments, back to the first of them that `is_oldest` accepts.
pub fn increments_back_to(
    dump: &Dump,
    is_oldest: impl Fn(&Increment<'_>) -> bool,
) -> Result<Vec<Increment<'_>>> {
    let ends_search =
        |manifest: &Manifest| Increment::of(manifest).map_or(true, |it| is_oldest(&it));
    dump.back_to(ends_search)?
        .into_iter()
        .map(Increment::of)
        .collect()
}

/// The index of the last full increment, or 0.
pub fn last_full(increments: &[Increment<'_>]) -> usize {
    increments.iter().rposition(Increment::is_full).unwrap_or(0)
}

/// The images of one or more increments that follow one another, as one image.
pub fn read_merged(dump: &Dump, increments: &[Increment<'_>]) -> Result<Image> {
    let mut image: Image = read_json(dump, increments[0].manifest, IMAGE)?;
    for increment in &increments[1..] {
        image.merge(read_json(dump, increment.manifest, IMAGE)?);
    }
    Ok(image)
}

pub(super) fn read_json<T: DeserializeOwned>(
    dump: &Dump,
    manifest: &Manifest,
    name: &str,
) -> Result<T> {
    let blob = dump.blob(manifest, name)?;
    serde_json::from_reader(blob).map_err(|error| corrupt(name, manifest, error))
}

pub(super) fn write_json(
    writer: &IncrementWriter,
    name: &str,
    value: &impl Serialize,
) -> Result<()> {
    let mut blob = writer.blob(name)?;
    let mut out = BufWriter::new(&mut blob);
    serde_json::to_writer(&mut out, value).map_err(|error| failure(error.into()))?;
    out.flush().map_err(failure)?;
    drop(out);
    blob.finish()?;
    Ok(())
}

fn corrupt(what: &str, manifest: &Manifest, error: serde_json::Error) -> Error {
    if error.is_io() {
        return failure(error.into());
    }
    Error::failed(format!(
        "the dump is damaged: the {what} of increment {} is corrupt: {error}",
        manifest.number
    ))
}
