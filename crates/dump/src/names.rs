//! The names of what a dump's place holds. Each starts with the number of an increment.

use txferry_store::Entry;

/// The ending of a manifest's name.
pub(crate) const MANIFEST: &str = ".manifest";
/// The ending of an empty file, which is named for the last increment that has been pruned.
pub(crate) const PRUNED: &str = ".pruned";

pub(crate) fn file(number: u64, ending: &str) -> String {
    format!("{number:08}{ending}")
}

/// The number for which [`file`] gives exactly this name.
pub(crate) fn file_number(name: &str, ending: &str) -> Option<u64> {
    let number = name.strip_suffix(ending)?.parse().ok()?;
    (file(number, ending) == name).then_some(number)
}

/// The numbers of the files with one ending, rising.
pub(crate) fn file_numbers(entries: &[Entry], ending: &str) -> Vec<u64> {
    let mut numbers: Vec<u64> = entries
        .iter()
        .filter_map(|entry| file_number(&entry.name, ending))
        .collect();
    numbers.sort_unstable();
    numbers
}

/// The folder of an increment's events and blobs.
pub(crate) fn folder(number: u64, token: &str) -> String {
    format!("{number:08}-{token}")
}

/// The increment that a folder of this name was written for, if [`folder`] can have given the name.
pub(crate) fn folder_number(name: &str) -> Option<u64> {
    let (number, token) = name.split_once('-')?;
    let is_token = token.len() == 16 && token.bytes().all(|byte| byte.is_ascii_hexdigit());
    if number.len() < 8 || !is_token {
        return None;
    }
    number.parse().ok()
}
