//! `verify`: reads both ends as a bootstrap would, a table at a time, and compares definitions and
//! every byte.
//!
//! Where the two ends have compacted differently, their rows are compared. What can be compared in
//! neither way counts as a difference.

mod databases;
mod folders;
mod orc;
mod rows;
mod tables;
mod ties;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use txferry_core::Result;
use txferry_job::{Difference, Job};

use super::not_started;
use crate::Hive;
use crate::apply::{Checkpoint, Target};
use crate::files::Files;
use crate::metastore::Metastore;
use crate::model::{TableName, TableSelection};

/// While a `run` is at work, a table that differs is compared again after a pause, up to so many
/// times in all.
const MAX_ROUNDS: u32 = 5;
const PAUSE: Duration = Duration::from_secs(1);

struct Verifier<'a> {
    job: &'a Job,
    source: Metastore,
    target: Target<'a>,
    files: &'a Files,
    selection: &'a TableSelection,
    /// The folders of the source's databases.
    source_folders: Vec<String>,
}

pub fn verify(hive: &Hive, job: &Job, from: &str, to: &str) -> Result<Vec<Difference>> {
    let files = Files::new(job, &hive.copy);
    files.skip_acls();
    let source = Metastore::new("source", from, &job.stop)?;
    let mut target = Target::new(job, &files, to)?;
    let selection = selection_to_verify(hive, job, target.read_checkpoint()?)?;
    let mut verifier = Verifier {
        job,
        source,
        target,
        files: &files,
        selection: &selection,
        source_folders: Vec::new(),
    };
    let mut differences = Vec::new();
    let mut names = BTreeSet::new();
    verifier.target.read_requests()?;
    for object in verifier.target.skipped.0.clone() {
        if TableName::parse(&object).is_some_and(|(table, _)| selection.contains(&table)) {
            let detail = "it is skipped; `txferry resync` brings it back".to_owned();
            differences.push(Difference { object, detail });
        }
    }
    for db in &verifier.source.selected_databases(&selection)? {
        for detail in verifier.database(db)? {
            let object = db.to_owned();
            differences.push(Difference { object, detail });
        }
        let on_source = verifier.source.table_names(db)?;
        names.extend(on_source.into_iter().filter(|it| selection.contains(it)));
    }
    for name in verifier.target.selected_tables(&selection)? {
        names.insert(selection.on_source(&name).unwrap_or(name));
    }
    names.retain(|name| !verifier.target.skipped.contains(name, None));
    differences.extend(verifier.tables(names)?);
    Ok(differences)
}

/// Unlike other commands, `verify` takes any policies. Without them it takes the replication's.
fn selection_to_verify(
    hive: &Hive,
    job: &Job,
    checkpoint: Option<Checkpoint>,
) -> Result<TableSelection> {
    let stored = checkpoint.map(|checkpoint| checkpoint.selection);
    if job.scope.is_everything() {
        return stored.ok_or_else(|| not_started(job).with_help("give --policy"));
    }
    let stored_db = stored.and_then(|stored| stored.target_db);
    let target_db = hive.target_db.as_deref().or(stored_db.as_deref());
    TableSelection::new(&job.scope, target_db)
}

impl Verifier<'_> {
    /// Compares tables. Those that differ are compared again while a `run` is catching up.
    fn tables(&mut self, mut names: BTreeSet<TableName>) -> Result<Vec<Difference>> {
        let mut round = 1;
        loop {
            let before = self.target.read_checkpoint()?;
            let mut differing = BTreeMap::new();
            for name in names {
                let differences = self.table(&name)?;
                if !differences.is_empty() {
                    differing.insert(name, differences);
                }
            }
            if differing.is_empty() || round == MAX_ROUNDS || !self.is_catching_up(before)? {
                return Ok(differing.into_values().flatten().collect());
            }
            names = differing.into_keys().collect();
            round += 1;
        }
    }

    /// Whether the target was behind the source at a checkpoint, and has moved on after a pause.
    fn is_catching_up(&mut self, before: Option<Checkpoint>) -> Result<bool> {
        let Some(before) = before else {
            return Ok(false);
        };
        if self.source.latest_notification()? <= before.cursor.position {
            return Ok(false);
        }
        self.job.stop.sleep(PAUSE)?;
        Ok(self.target.read_checkpoint()? != Some(before))
    }
}

/// What the two ends have under one name.
enum Found<T> {
    Both(T, T),
    SourceOnly,
    TargetOnly,
}

const ONLY_ON_SOURCE: &str = "it is only on the source";
const ONLY_ON_TARGET: &str = "it is only on the target";

/// Matches the items of the two ends by their keys.
fn match_up<K: Ord, T>(
    source: impl IntoIterator<Item = (K, T)>,
    target: impl IntoIterator<Item = (K, T)>,
) -> BTreeMap<K, Found<T>> {
    let source: BTreeMap<K, T> = source.into_iter().collect();
    let mut target: BTreeMap<K, T> = target.into_iter().collect();
    let mut matched = BTreeMap::new();
    for (key, on_source) in source {
        let found = match target.remove(&key) {
            Some(on_target) => Found::Both(on_source, on_target),
            None => Found::SourceOnly,
        };
        matched.insert(key, found);
    }
    matched.extend(target.into_keys().map(|key| (key, Found::TargetOnly)));
    matched
}
