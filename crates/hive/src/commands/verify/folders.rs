//! Compares the files of two folders, byte for byte.

use std::borrow::Cow;

use txferry_core::Result;

use super::rows::{self, RowFormat};
use super::{Found, ONLY_ON_SOURCE, ONLY_ON_TARGET, match_up};
use crate::files::Files;
use crate::image::acid::{self, AcidFolder};
use crate::image::{File, Folder};

/// Says in words how the files differ. Only a transactional table has a `format`: each end compacts
/// its bases and deltas for itself.
pub fn compare(
    files: &Files,
    source: &Folder,
    target: &Folder,
    format: Option<RowFormat>,
) -> Result<Vec<String>> {
    if source.is_missing && target.has_files() {
        return Ok(vec![format!(
            "it was not compared: {} is missing",
            source.location
        )]);
    }
    let compactions = match format {
        None => Vec::new(),
        Some(_) => [compactions_in(source), compactions_in(target)].concat(),
    };
    let mut details = Vec::new();
    let mut is_compacted_differently = false;
    for (name, found) in match_up(files_by_name(source), files_by_name(target)) {
        let detail = match found {
            Found::Both(a, b) if are_alike(files, (source, a), (target, b))? => continue,
            Found::Both(..) => "its bytes differ",
            Found::SourceOnly => ONLY_ON_SOURCE,
            Found::TargetOnly => ONLY_ON_TARGET,
        };
        // Two compactions of the same rows need not give the same bytes, unless one is a copy of
        // the other.
        let is_copy = matches!(found, Found::Both(a, b) if a.modified == b.modified);
        if !is_copy && is_covered(&name, &compactions) {
            is_compacted_differently = true;
        } else {
            details.push(format!("the file {name}: {detail}"));
        }
    }
    if let Some(format) = format.filter(|_| is_compacted_differently && details.is_empty()) {
        details.extend(rows::compare(files, source, target, format)?);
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

fn are_alike(files: &Files, source: (&Folder, &File), target: (&Folder, &File)) -> Result<bool> {
    if let Some(text) = source.1.text() {
        return Ok(target.1.text() == Some(text));
    }
    if source.1.size != target.1.size {
        return Ok(false);
    }
    files.have_same_bytes(
        files.read(source.0, source.1),
        files.read(target.0, target.1),
    )
}
