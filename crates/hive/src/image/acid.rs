//! The folders of a transactional table: which of them a reader uses, and which of those a target
//! needs.
//!
//! A write leaves `delta_W_W_S`, `delete_delta_W_W_S` or `base_W`. A compaction leaves `delta_L_H`
//! or a `base_H` that stands for all before it, and the cleaner later removes what it covers.
//! Neither is logged.

use std::borrow::Cow;
use std::collections::BTreeSet;

use crate::image::File;
use crate::metastore::{TxnSnapshot, WriteIds};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Base,
    Delta,
    DeleteDelta,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AcidFolder {
    pub kind: Kind,
    /// A base starts at 0.
    pub low: u64,
    pub high: u64,
    /// In Hive 4, the transaction of the compaction that wrote it.
    pub written_by: Option<u64>,
}

impl AcidFolder {
    pub fn parse(name: &str) -> Option<Self> {
        let (name, written_by) = match name.rsplit_once("_v") {
            Some((name, txn)) => (name, Some(txn.parse().ok()?)),
            None => (name, None),
        };
        let kinds = [
            ("base_", Kind::Base),
            ("delta_", Kind::Delta),
            ("delete_delta_", Kind::DeleteDelta),
        ];
        let (kind, ids) = kinds
            .into_iter()
            .find_map(|(prefix, kind)| Some((kind, name.strip_prefix(prefix)?)))?;
        let ids: Vec<u64> = ids
            .split('_')
            .map(|id| id.parse().ok())
            .collect::<Option<_>>()?;
        match (kind, ids.as_slice()) {
            (Kind::Base, &[high]) => Some(Self {
                kind,
                low: 0,
                high,
                written_by,
            }),
            (Kind::Delta | Kind::DeleteDelta, &[low, high] | &[low, high, _]) if low <= high => {
                Some(Self {
                    kind,
                    low,
                    high,
                    written_by,
                })
            }
            _ => None,
        }
    }

    /// An `INSERT OVERWRITE` leaves a base too, which is only one write.
    pub fn is_compacted(&self, name: &str, files: &[File]) -> bool {
        let has = |marker: String| {
            files
                .binary_search_by(|file| file.name.cmp(&marker))
                .is_ok()
        };
        let is_wide = if self.kind == Kind::Base {
            has(format!("{name}/_metadata_acid"))
        } else {
            self.low < self.high
        };
        is_wide || self.written_by.is_some()
    }

    pub fn holds_any(&self, ids: &BTreeSet<u64>) -> bool {
        ids.range(self.low..=self.high).next().is_some()
    }

    pub fn covers(&self, other: &Self) -> bool {
        self.low <= other.low && other.high <= self.high
    }

    /// Whether it makes the other obsolete.
    fn replaces(&self, other: &Self) -> bool {
        self.covers(other) && !other.covers(self)
    }
}

/// The first part of a file's name.
pub fn top(name: &str) -> &str {
    name.split('/').next().unwrap_or(name)
}

/// A file's name without Hive 4's suffixes: a folder's `_v`, whose number means another transaction
/// on the target, and the attempt in `bucket_00000_0`, which Hive 3 cannot read.
pub fn portable(name: &str) -> Cow<'_, str> {
    let (folder, rest) = name.split_at(top(name).len());
    if AcidFolder::parse(folder).is_none() {
        return name.into();
    }
    let is_bucket = |it: &str| {
        it.strip_prefix("/bucket_")
            .is_some_and(|number| number.parse::<u32>().is_ok())
    };
    let attempt = rest
        .rsplit_once('_')
        .filter(|(bucket, attempt)| is_bucket(bucket) && attempt.parse::<u32>().is_ok());
    let folder = folder.rsplit_once("_v").map_or(folder, |(kept, _)| kept);
    format!("{folder}{}", attempt.map_or(rest, |(bucket, _)| bucket)).into()
}

pub fn folders(files: &[File]) -> Vec<(&str, AcidFolder)> {
    let tops = files
        .iter()
        .filter(|file| file.size.is_none() && !file.name.contains('/'));
    tops.filter_map(|file| Some((file.name.as_str(), AcidFolder::parse(&file.name)?)))
        .collect()
}

#[derive(Debug, Default)]
pub struct Visible {
    pub files: Vec<File>,
    /// A folder was left out that mixes committed writes with later ones.
    pub is_ahead: bool,
}

/// What a reader with these write ids would use. No file of an open or aborted write is among it.
pub fn visible(mut files: Vec<File>, ids: &WriteIds, txns: &TxnSnapshot) -> Visible {
    let (all, mut is_ahead) = (folders(&files), false);
    let mut usable = all.clone();
    usable.retain(|(name, folder)| {
        if !folder.is_compacted(name, &files) {
            return ids.is_committed(folder.high);
        }
        if folder
            .written_by
            .is_some_and(|txn| txns.aborted.contains(&txn))
        {
            return false;
        }
        let is_closed = folder.high <= ids.highest && !folder.holds_any(&ids.open);
        let is_early = !is_closed || folder.written_by.is_some_and(|txn| !txns.is_committed(txn));
        is_ahead |= is_early && folder.low <= ids.highest;
        let aborted = ids.aborted.range(folder.low..=folder.high).count() as u64;
        !is_early && aborted <= folder.high - folder.low && !is_half_written(folder, &all)
    });
    let is_current = |folder: &AcidFolder| {
        // A statement's delta may share the write id of the base that its transaction wrote.
        let is_beside = |base: &AcidFolder| base.kind == Kind::Base && folder.low == base.high;
        let wide = usable.iter().filter(|(_, other)| other.low < other.high);
        !wide
            .into_iter()
            .any(|(_, other)| other.replaces(folder) && !is_beside(other))
    };
    let current: BTreeSet<String> = usable
        .iter()
        .filter(|it| is_current(&it.1))
        .map(|it| it.0.to_owned())
        .collect();
    let has_base = usable.iter().any(|(_, folder)| folder.kind == Kind::Base);
    files.retain(|file| match AcidFolder::parse(top(&file.name)) {
        Some(_) => current.contains(top(&file.name)),
        // The files from before the table became transactional.
        None => !has_base && !file.name.starts_with('_'),
    });
    Visible { files, is_ahead }
}

/// A minor compaction publishes its two folders one after the other.
fn is_half_written(folder: &AcidFolder, all: &[(&str, AcidFolder)]) -> bool {
    let others = || {
        all.iter()
            .map(|it| &it.1)
            .filter(|other| ![Kind::Base, folder.kind].contains(&other.kind))
    };
    let is_single = |other: &&AcidFolder| other.low == other.high;
    folder.kind != Kind::Base
        && others()
            .filter(is_single)
            .any(|other| folder.replaces(other))
        && !others().any(|other| other.covers(folder))
}

/// The folders to add to a target for the writes that have `ended`. `None` if they do not fit
/// beside its own compactions, which would hide their rows or show some twice: the target must then
/// take the source's folders.
pub fn additions<'a>(
    source: &'a [File],
    target: &[File],
    ended: &BTreeSet<u64>,
) -> Option<BTreeSet<&'a str>> {
    let (ours, mut theirs) = (folders(source), folders(target));
    let is_there = |name: &str| {
        target
            .binary_search_by(|file| file.name.as_str().cmp(&portable(name)))
            .is_ok()
    };
    theirs.retain(|(name, folder)| {
        folder.low < folder.high && ours.iter().all(|it| portable(it.0) != *name)
    });
    let wanted: Vec<_> = ours
        .into_iter()
        .filter(|(_, folder)| folder.holds_any(ended))
        .collect();
    let clashes = |(name, ours): &(&str, AcidFolder)| {
        theirs.iter().any(|(_, theirs)| match theirs.covers(ours) {
            true => !is_there(name),
            false => theirs.low <= ours.high && ours.low <= theirs.high && !ours.covers(theirs),
        })
    };
    (!wanted.iter().any(clashes)).then(|| wanted.into_iter().map(|(name, _)| name).collect())
}

/// Whether a folder should be compacted, and if so whether into a base. The thresholds are Hive's
/// own defaults.
pub fn wants_compaction(files: &[File]) -> Option<bool> {
    const MAX_DELTAS: usize = 10;
    let all = folders(files);
    let wide: Vec<_> = all
        .iter()
        .filter(|(_, folder)| folder.low < folder.high)
        .collect();
    let current = all
        .iter()
        .filter(|(_, folder)| !wide.iter().any(|(_, other)| other.replaces(folder)));
    let (bases, deltas): (Vec<_>, Vec<_>) =
        current.partition(|(_, folder)| folder.kind == Kind::Base);
    let bytes = |among: &[&(&str, AcidFolder)]| -> u64 {
        let names: BTreeSet<&str> = among.iter().map(|it| it.0).collect();
        files
            .iter()
            .filter(|file| names.contains(top(&file.name)))
            .filter_map(|file| file.size)
            .sum()
    };
    (deltas.len() > MAX_DELTAS).then(|| bytes(&deltas) > bytes(&bases) / 10)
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
            let marker = File {
                name: format!("{folder}/_metadata_acid"),
                size: Some(1),
                ..File::default()
            };
            files.extend(name.ends_with('!').then_some(marker));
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
