//! The folders of a transactional table: which of them a reader uses, and which of those a target
//! needs.
//!
//! A write leaves `delta_W_W_S`, `delete_delta_W_W_S` or `base_W`, where `W` is its write id and
//! `S` numbers its statements. A compaction leaves `delta_L_H` for the write ids `L` to `H`, or a
//! `base_H` that stands for all up to `H`. Hive's cleaner later removes what the compaction covers.
//! Neither the compaction nor the cleaner logs an event.

use std::borrow::Cow;
use std::collections::BTreeSet;

use super::file::File;
use crate::model::{CompactionKind, TxnSnapshot, WriteIds};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum FolderKind {
    Base,
    Delta,
    DeleteDelta,
}

/// What the name of a base or delta folder says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AcidFolder {
    kind: FolderKind,
    /// Its lowest write id, which is 0 for a base.
    low: u64,
    /// Its highest write id.
    pub high: u64,
    /// In Hive 4, the transaction of the compaction that wrote it.
    written_by: Option<u64>,
    /// Its name has the number of a statement, which that of a streaming writer lacks.
    has_statement: bool,
}

impl AcidFolder {
    /// Returns `None` for any other name.
    pub fn parse(name: &str) -> Option<Self> {
        let (name, written_by) = match name.rsplit_once("_v") {
            Some((name, txn)) => (name, Some(txn.parse().ok()?)),
            None => (name, None),
        };
        let kinds = [
            ("base_", FolderKind::Base),
            ("delta_", FolderKind::Delta),
            ("delete_delta_", FolderKind::DeleteDelta),
        ];
        let (kind, ids) = kinds
            .into_iter()
            .find_map(|(prefix, kind)| Some((kind, name.strip_prefix(prefix)?)))?;
        let ids: Option<Vec<u64>> = ids.split('_').map(|id| id.parse().ok()).collect();
        let is_base = kind == FolderKind::Base;
        let ids = ids?;
        let (low, high) = match ids[..] {
            [high] if is_base => (0, high),
            [low, high] | [low, high, _] if !is_base && low <= high => (low, high),
            _ => return None,
        };
        Some(Self {
            kind,
            low,
            high,
            written_by,
            has_statement: ids.len() == 3,
        })
    }

    pub fn is_base(&self) -> bool {
        self.kind == FolderKind::Base
    }

    /// Whether it stands for more than one write id, as a base does.
    pub fn is_range(&self) -> bool {
        self.low < self.high
    }

    /// Whether a compaction wrote it. `INSERT OVERWRITE` leaves a base too, but without the marker
    /// file that is looked for here.
    pub fn is_compacted(&self, name: &str, files: &[File]) -> bool {
        if self.written_by.is_some() {
            true
        } else if self.is_base() {
            File::find(files, &format!("{name}/_metadata_acid")).is_some()
        } else {
            self.is_range()
        }
    }

    /// Whether a statement of HiveQL wrote it, and not a streaming writer or a compaction.
    pub fn is_of_statement(&self, name: &str, files: &[File]) -> bool {
        (self.has_statement || self.is_base()) && !self.is_compacted(name, files)
    }

    pub fn holds_any(&self, ids: &BTreeSet<u64>) -> bool {
        ids.range(self.low..=self.high).next().is_some()
    }

    pub fn covers(&self, other: &Self) -> bool {
        self.low <= other.low && other.high <= self.high
    }

    fn overlaps(&self, other: &Self) -> bool {
        other.low <= self.high && self.low <= other.high
    }

    /// Whether it makes the other obsolete.
    fn replaces(&self, other: &Self) -> bool {
        self.covers(other) && !other.covers(self)
    }
}

/// The first part of a path.
pub fn top(name: &str) -> &str {
    name.split('/').next().unwrap_or(name)
}

/// A path without Hive 4's two suffixes. One is a folder's `_v`, whose number would mean another
/// transaction on the target. The other is the attempt in `bucket_00000_0`, which Hive 3 cannot
/// read.
pub fn portable(name: &str) -> Cow<'_, str> {
    let (mut folder, mut rest) = name.split_at(top(name).len());
    if AcidFolder::parse(folder).is_none() {
        return name.into();
    }
    if let Some((without_txn, _)) = folder.rsplit_once("_v") {
        folder = without_txn;
    }
    let is_number = |text: &str| text.parse::<u32>().is_ok();
    if let Some((bucket, attempt)) = rest.rsplit_once('_')
        && bucket.strip_prefix("/bucket_").is_some_and(is_number)
        && is_number(attempt)
    {
        rest = bucket;
    }
    format!("{folder}{rest}").into()
}

/// The bases and deltas in a listing, each with its name.
pub fn folders(files: &[File]) -> Vec<(&str, AcidFolder)> {
    files
        .iter()
        .filter(|file| file.is_folder() && !file.name.contains('/'))
        .filter_map(|file| Some((file.name.as_str(), AcidFolder::parse(&file.name)?)))
        .collect()
}

/// The folders whose files a streaming writer has not closed. Beside each such file lies one that
/// says how much of it has been flushed.
fn unclosed(files: &[File]) -> impl Iterator<Item = &str> {
    let side_files = files
        .iter()
        .filter(|file| file.name.ends_with("_flush_length"));
    side_files.map(|file| top(&file.name))
}

/// Whether a committed file may still grow. A streaming writer closes its files after its commit.
pub fn may_grow(files: &[File], ended: &BTreeSet<u64>) -> bool {
    let was_just_streamed = |(name, folder): &(&str, AcidFolder)| {
        folder.holds_any(ended) && !folder.is_range() && !folder.is_of_statement(name, files)
    };
    unclosed(files).next().is_some() || folders(files).iter().any(was_just_streamed)
}

/// The part of a listing that a reader would use.
#[derive(Debug, Default)]
pub struct Visible {
    pub files: Vec<File>,
    /// A compaction was left out because it mixes committed writes with later ones. The cleaner
    /// may have removed the folders that it covers, so `files` may lack rows.
    pub is_ahead: bool,
}

/// What a reader with these write ids would use. No file of an open or aborted write is among it.
pub fn visible(mut files: Vec<File>, ids: &WriteIds, txns: &TxnSnapshot) -> Visible {
    let all = folders(&files);
    let mut usable = Vec::new();
    let mut is_ahead = false;
    for &(name, folder) in &all {
        let is_usable = if !folder.is_compacted(name, &files) {
            ids.is_committed(folder.high)
        } else if folder
            .written_by
            .is_some_and(|txn| txns.aborted.contains(&txn))
        {
            false
        } else if is_later_than_reader(&folder, ids, txns) {
            is_ahead |= folder.low <= ids.highest;
            false
        } else {
            !has_only_aborted_writes(&folder, ids) && !is_half_written(&folder, &all)
        };
        if is_usable {
            usable.push((name, folder));
        }
    }
    let current: BTreeSet<String> = usable
        .iter()
        .filter(|(_, folder)| !is_obsolete(folder, &usable))
        .map(|(name, _)| (*name).to_owned())
        .collect();
    let has_base = usable.iter().any(|(_, folder)| folder.is_base());
    files.retain(|file| match AcidFolder::parse(top(&file.name)) {
        Some(_) => current.contains(top(&file.name)),
        // The files from before the table became transactional count until there is a base.
        None => !has_base && !file.name.starts_with(['_', '.']),
    });
    Visible { files, is_ahead }
}

/// Whether a compaction, or one of the writes in it, had not ended when the snapshots were taken.
fn is_later_than_reader(compaction: &AcidFolder, ids: &WriteIds, txns: &TxnSnapshot) -> bool {
    compaction.high > ids.highest
        || compaction.holds_any(&ids.open)
        || compaction
            .written_by
            .is_some_and(|txn| !txns.is_committed(txn))
}

fn has_only_aborted_writes(folder: &AcidFolder, ids: &WriteIds) -> bool {
    let aborted = ids.aborted.range(folder.low..=folder.high).count() as u64;
    aborted > folder.high - folder.low
}

/// A minor compaction publishes its delta and its delete delta one after the other. This says
/// whether a folder is one of the two, and the other is still missing.
fn is_half_written(folder: &AcidFolder, all: &[(&str, AcidFolder)]) -> bool {
    let other_kind = match folder.kind {
        FolderKind::Base => return false,
        FolderKind::Delta => FolderKind::DeleteDelta,
        FolderKind::DeleteDelta => FolderKind::Delta,
    };
    let others = || all.iter().filter(|(_, other)| other.kind == other_kind);
    let needs_other_half = others().any(|(_, other)| !other.is_range() && folder.replaces(other));
    needs_other_half && !others().any(|(_, other)| other.covers(folder))
}

fn is_obsolete(folder: &AcidFolder, usable: &[(&str, AcidFolder)]) -> bool {
    // A later statement of the transaction that wrote a base leaves a delta with the base's write
    // id, whose rows are not in the base.
    let follows = |base: &AcidFolder| base.is_base() && folder.low == base.high;
    usable
        .iter()
        .any(|(_, other)| other.replaces(folder) && !follows(other))
}

/// The source's folders to sync for the writes that have `ended`. With them come the folders of
/// older writes that the target has not compacted, since their files may have grown.
///
/// Returns `None` if they do not fit beside the target's own compactions, which would hide their
/// rows or show some twice. The target must then give up its folders for the source's.
pub fn additions<'a>(
    source: &'a [File],
    target: &[File],
    ended: &BTreeSet<u64>,
) -> Option<BTreeSet<&'a str>> {
    let on_source = folders(source);
    let mut own_compactions = folders(target);
    own_compactions.retain(|(name, folder)| {
        folder.is_range() && on_source.iter().all(|(other, _)| portable(other) != *name)
    });
    let streamed: BTreeSet<&str> = unclosed(source).chain(unclosed(target)).collect();
    let mut added = BTreeSet::new();
    for (name, folder) in on_source {
        if !folder.holds_any(ended) {
            let is_write = !folder.is_compacted(name, source) || streamed.contains(name);
            if is_write && !own_compactions.iter().any(|(_, it)| it.covers(&folder)) {
                added.insert(name);
            }
            continue;
        }
        for (_, compaction) in &own_compactions {
            let fits = if compaction.covers(&folder) {
                File::find(target, &portable(name)).is_some()
            } else {
                !compaction.overlaps(&folder) || folder.covers(compaction)
            };
            if !fits {
                return None;
            }
        }
        added.insert(name);
    }
    Some(added)
}

/// The compaction that a folder needs, if any. The thresholds are Hive's own defaults.
pub fn needed_compaction(files: &[File]) -> Option<CompactionKind> {
    const MAX_DELTAS: usize = 10;
    let all = folders(files);
    let ranges: Vec<_> = all.iter().filter(|(_, it)| it.is_range()).collect();
    let mut bases = BTreeSet::new();
    let mut deltas = BTreeSet::new();
    for (name, folder) in &all {
        if ranges.iter().any(|(_, range)| range.replaces(folder)) {
            continue;
        }
        if folder.is_base() {
            bases.insert(*name);
        } else {
            deltas.insert(*name);
        }
    }
    let bytes_in = |names: &BTreeSet<&str>| -> u64 {
        let inside = files.iter().filter(|file| names.contains(top(&file.name)));
        inside.filter_map(|file| file.size).sum()
    };
    if deltas.len() <= MAX_DELTAS {
        None
    } else if bytes_in(&deltas) > bytes_in(&bases) / 10 {
        Some(CompactionKind::Major)
    } else {
        Some(CompactionKind::Minor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A name that ends in `!` is a compacted base.
    fn listing(names: &str) -> Vec<File> {
        let mut files = Vec::new();
        for name in names.split_whitespace() {
            let folder = name.trim_end_matches('!');
            let size = AcidFolder::parse(folder).is_none().then_some(1);
            files.push(File {
                name: folder.to_owned(),
                size,
                ..File::default()
            });
            if name.ends_with('!') {
                files.push(File {
                    name: format!("{folder}/_metadata_acid"),
                    size: Some(1),
                    ..File::default()
                });
            }
        }
        files.sort_by(|a, b| a.name.cmp(&b.name));
        files
    }

    /// Write ids go up to 6, of which 2 has aborted and 5 is open. Transaction 70 is open and 71
    /// has aborted.
    fn seen(names: &str) -> (String, bool) {
        let ids = WriteIds {
            highest: 6,
            open: [5].into(),
            aborted: [2].into(),
        };
        let txns = TxnSnapshot {
            highest: 80,
            open: [70].into(),
            aborted: [71].into(),
        };
        let Visible { files, is_ahead } = visible(listing(names), &ids, &txns);
        let tops = files
            .iter()
            .filter(|file| !file.name.contains('/'))
            .map(|file| portable(&file.name));
        (tops.collect::<Vec<_>>().join(" "), is_ahead)
    }

    #[test]
    fn a_reader_uses_only_committed_and_current_folders() {
        for (names, wanted, is_ahead) in [
            (
                "000000_0 delta_1_1_0 delta_2_2_0 delta_5_5_0 delta_6_6_0 delta_7_7_0",
                "000000_0 delta_1_1_0 delta_6_6_0",
                false,
            ),
            (
                "000000_0 delta_1_1_0 base_3 delta_4_4_0 base_5",
                "base_3 delta_4_4_0",
                false,
            ),
            ("delta_1_1_0 base_2", "delta_1_1_0", false),
            ("delta_1_1_0 base_2!", "base_2", false),
            (
                "delta_1_1_0 delete_delta_3_3_0 delta_1_4 delete_delta_1_4",
                "delete_delta_1_4 delta_1_4",
                false,
            ),
            (
                "delta_1_1_0 delete_delta_3_3_0 delta_1_4",
                "delete_delta_3_3_0 delta_1_1_0",
                false,
            ),
            ("delta_1_1_0 base_6!", "delta_1_1_0", true),
            ("delta_1_1_0 base_3_v69 base_4_v71", "base_3", false),
            ("delta_1_1_0 base_3_v70", "delta_1_1_0", true),
        ] {
            assert_eq!(seen(names), (wanted.to_owned(), is_ahead), "{names}");
        }
    }

    #[test]
    fn folders_that_overlap_the_targets_own_compaction_are_not_added() {
        let added = |source, target| {
            additions(&listing(source), &listing(target), &[5].into()).map(|names| names.len())
        };
        assert_eq!(
            added("base_2! delta_5_5_0 delete_delta_5_5_0", "base_4!"),
            Some(2)
        );
        assert_eq!(added("base_6!", "base_4!"), Some(1));
        assert_eq!(added("base_2! delta_3_6", "base_4!"), None);
        assert_eq!(added("delta_5_5_0", "base_6!"), None);
        assert_eq!(added("delta_5_5_0", "base_6! delta_5_5_0"), Some(1));
    }
}
