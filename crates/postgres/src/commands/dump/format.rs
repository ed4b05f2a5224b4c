//! What PostgreSQL adds to a dump: its part of each manifest, and the blobs of the first copy.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use txferry_core::{Error, ObjectId, Position, Result};
use txferry_dump::{Dump, Manifest};
use txferry_pgschema::Record;
use txferry_store::failure;
use txferry_stream::screen::Passed;
use txferry_stream::setup::{Setup, from_json};

use crate::capture::ResumePoint;
use crate::server::catalog::CatalogVersion;
use crate::sync::snapshot::CopyRange;

pub const BACKEND: &str = "postgres";
pub(super) const FORMAT: u32 = 1;
pub(super) const RECORDS_BLOB: &str = "records";

/// This back end's part of a manifest.
#[derive(Serialize, Deserialize)]
pub struct Meta {
    pub(super) format: u32,
    pub(super) setup: Setup,
    #[serde(rename = "bookmark")]
    pub(super) resume_point: ResumePoint,
    pub copy: Option<Copy>,
    /// The objects that the dump holds, if its scope is narrow.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) passed: Option<Passed>,
    /// The catalog that the dump holds, if the source has no event triggers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) catalog: Option<CatalogVersion>,
}

/// The first copy.
#[derive(Serialize, Deserialize)]
pub struct Copy {
    /// As it was then. The events tell of any wider scope.
    pub setup: Setup,
    pub position: Position,
    pub taken_at_micros: i64,
    #[serde(rename = "parts")]
    pub ranges: Vec<CopyRange>,
    /// The tables whose rows come as events instead.
    #[serde(rename = "stale")]
    pub needs_sync: BTreeSet<ObjectId>,
}

impl Meta {
    pub(super) fn of(manifest: &Manifest) -> Result<Self> {
        if manifest.backend != BACKEND {
            return Err(Error::failed(format!(
                "the dump is of {}, not of PostgreSQL",
                manifest.backend
            )));
        }
        let format = manifest
            .meta
            .get("format")
            .and_then(serde_json::Value::as_u64)
            .unwrap_or_default();
        if format > FORMAT.into() {
            return Err(Error::failed(format!(
                "the dump has format {format}, from a newer txferry"
            ))
            .with_help(format!("upgrade txferry: this one reads format {FORMAT}")));
        }
        from_json("the dump's manifest", manifest.meta.to_string().as_bytes())
    }
}

/// A dump's first increment, and the first copy that it holds.
pub fn first_copy(dump: &Dump) -> Result<(&Manifest, Copy)> {
    // The newest increment is the first to show that a newer txferry has written here.
    if let Some(last) = dump.last() {
        Meta::of(last)?;
    }
    let missing = || Error::failed("the dump's first copy is missing");
    let first = dump.increment(1)?;
    Ok((first, Meta::of(first)?.copy.ok_or_else(missing)?))
}

pub fn records(dump: &Dump, first: &Manifest) -> Result<Vec<Record>> {
    let mut json = Vec::new();
    std::io::Read::read_to_end(&mut dump.blob(first, RECORDS_BLOB)?, &mut json).map_err(failure)?;
    from_json("the dump's schema", &json)
}

pub fn rows_blob(range: usize) -> String {
    format!("rows-{range}")
}
