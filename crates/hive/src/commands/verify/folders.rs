//! Compares the files of two folders, byte for byte.

use std::borrow::Cow;
use std::io::Read;

use txferry_core::Result;
use txferry_store::{NOT_FOUND, failure};

use super::{Found, ONLY_ON_SOURCE, ONLY_ON_TARGET, match_up};
use crate::files::Files;
use crate::image::acid::{self, AcidFolder};
use crate::image::{File, Folder};

/// What two folders hold.
#[derive(Clone, Copy)]
pub enum FolderContents {
    Plain,
    /// Bases and deltas, which each end compacts for itself.
    Transactional,
}

/// Says in words how the files differ.
pub fn compare(
    files: &Files,
    source: &Folder,
    target: &Folder,
    contents: FolderContents,
) -> Result<Vec<String>> {
    let compactions = match contents {
        FolderContents::Plain => Vec::new(),
        FolderContents::Transactional => [compactions_in(source), compactions_in(target)].concat(),
    };
    let mut details = Vec::new();
    let mut has_uncompared_files = false;
    for (name, found) in match_up(files_by_name(source), files_by_name(target)) {
        let detail = match found {
            Found::Both(a, b) if have_same_bytes(files, (source, a), (target, b))? => continue,
            Found::Both(..) => "its bytes differ",
            Found::SourceOnly => ONLY_ON_SOURCE,
            Found::TargetOnly => ONLY_ON_TARGET,
        };
        // Two compactions of the same rows need not give the same bytes, unless one is a copy of
        // the other.
        let is_copy = matches!(found, Found::Both(a, b) if a.modified == b.modified);
        if !is_copy && is_covered(&name, &compactions) {
            has_uncompared_files = true;
        } else {
            details.push(format!("the file {name}: {detail}"));
        }
    }
    if has_uncompared_files {
        tracing::warn!(
            "{} has been compacted differently at the two ends, \
             so only its write ids were compared there",
            source.location
        );
    }
    Ok(details)
}

fn files_by_name(folder: &Folder) -> impl Iterator<Item = (Cow<'_, str>, &File)> {
    let files = folder.files.iter().filter(|file| !file.is_folder());
    files.map(|file| (acid::portable(&file.name), file))
}

fn compactions_in(listing: &Folder) -> Vec<AcidFolder> {
    acid::folders(&listing.files)
        .into_iter()
        .filter(|(name, folder)| folder.is_compacted(name, &listing.files))
        .map(|(_, folder)| folder)
        .collect()
}

/// Whether one of the compactions holds a file's rows.
fn is_covered(file: &str, compactions: &[AcidFolder]) -> bool {
    match AcidFolder::parse(acid::top(file)) {
        Some(folder) => compactions.iter().any(|it| it.covers(&folder)),
        // The file is from before the table became transactional.
        None => compactions.iter().any(AcidFolder::is_base),
    }
}

/// A file that has gone since it was listed counts as different.
fn have_same_bytes(
    files: &Files,
    source: (&Folder, &File),
    target: (&Folder, &File),
) -> Result<bool> {
    if source.1.size != target.1.size {
        return Ok(false);
    }
    match read_alike(files, source, target) {
        Err(error) if error.code() == Some(NOT_FOUND) => Ok(false),
        outcome => outcome,
    }
}

/// Whether reading two files gives the same bytes.
fn read_alike(files: &Files, source: (&Folder, &File), target: (&Folder, &File)) -> Result<bool> {
    let open = |(folder, file): (&Folder, &File)| files.open(&folder.location)?.read(&file.name);
    let mut source = open(source)?;
    let mut target = open(target)?;
    loop {
        let from_source = read_chunk(&mut source)?;
        let from_target = read_chunk(&mut target)?;
        files.throttle(from_source.len() as u64)?;
        if from_source != from_target {
            return Ok(false);
        }
        if from_source.is_empty() {
            return Ok(true);
        }
    }
}

fn read_chunk(input: &mut dyn Read) -> Result<Vec<u8>> {
    const CHUNK_BYTES: u64 = 1 << 20;
    let mut chunk = Vec::new();
    input
        .take(CHUNK_BYTES)
        .read_to_end(&mut chunk)
        .map_err(failure)?;
    Ok(chunk)
}
