//! Compares one table: its definition, its constraints, its write ids and each of its parts.

use txferry_core::{Error, Result};
use txferry_job::Difference;

use super::folders;
use super::rows::RowFormat;
use super::{Found, ONLY_ON_SOURCE, ONLY_ON_TARGET, Verifier, match_up};
use crate::apply::adapt;
use crate::capture::{ObjectReader, TableReading};
use crate::files::Files;
use crate::image::{TableContent, TablePart, Writes};
use crate::metastore::Metastore;
use crate::model::{PARTITION, TABLE, TableName};

/// The most differences that are shown for one table.
const MAX_DETAILS: usize = 20;

impl Verifier<'_> {
    /// Takes the table's name on the source.
    pub(super) fn table(&mut self, name: &TableName) -> Result<Vec<Difference>> {
        let target_name = self.selection.on_target(name);
        let source = read_table(&mut self.source, self.files, name)?;
        let target = read_table(&mut self.target.metastore, self.files, &target_name)?;
        let uncompared = |end, error: &Error| format!("it was not compared: on the {end}, {error}");
        let mut all = Vec::new();
        let mut add = |detail: &str| all.push(difference(name, None, detail.to_owned()));
        if let Ok(Some(source)) = &source.content {
            let on_target = target.content.as_ref().ok().and_then(Option::as_ref);
            self.ties(&target_name, source, on_target)?
                .iter()
                .for_each(|it| add(it));
        }
        match (&source.content, &target.content) {
            (Err(error), _) => add(&uncompared("source", error)),
            (_, Err(error)) => add(&uncompared("target", error)),
            (Ok(Some(source)), Ok(Some(target))) => {
                all.extend(self.contents(name, source, target)?)
            }
            (Ok(Some(_)), Ok(None)) => add(ONLY_ON_SOURCE),
            _ if !source.is_absent => {
                add("its rows are kept by another system, so it is not carried")
            }
            _ if !target.is_absent => add(ONLY_ON_TARGET),
            _ => {}
        }
        for (end, reading) in [("source", &source), ("target", &target)] {
            for (partition, error) in &reading.unread_partitions {
                all.push(difference(name, Some(partition), uncompared(end, error)));
            }
        }
        if all.len() > MAX_DETAILS {
            let more = all.len() - MAX_DETAILS;
            all.truncate(MAX_DETAILS);
            all.push(difference(name, None, format!("and {more} more")));
        }
        Ok(all)
    }

    fn contents(
        &mut self,
        name: &TableName,
        source: &TableContent,
        target: &TableContent,
    ) -> Result<Vec<Difference>> {
        let mut details = self.definition(source, target)?;
        details.extend(self.constraints(source, target));
        if let (Some(source), Some(target)) = (&source.writes, &target.writes)
            && let Some(id) = first_uncommitted_write(source, target)
        {
            details.push(format!(
                "write id {id} has not been committed on the target"
            ));
        }
        let mut all = Vec::new();
        for detail in details {
            all.push(difference(name, None, detail));
        }
        all.extend(self.parts(name, source, target)?);
        Ok(all)
    }

    fn definition(&mut self, source: &TableContent, target: &TableContent) -> Result<Vec<String>> {
        let found = target.definition.unpack();
        let wanted = adapt::table(
            source.definition.unpack(),
            self.selection,
            TABLE.location(&found),
            self.target.metastore.version()?,
        );
        Ok(TABLE
            .attributes(&wanted)
            .differences(&TABLE.attributes(&found)))
    }

    fn constraints(&self, source: &TableContent, target: &TableContent) -> Vec<String> {
        let on_source = source.constraints.as_deref().unwrap_or_default();
        let on_target = target.constraints.as_deref().unwrap_or_default();
        let wanted = on_source
            .iter()
            .filter_map(|it| adapt::constraint(it, self.selection))
            .map(|it| (it.name.clone(), it));
        let found = on_target.iter().map(|it| (it.name.clone(), it.clone()));
        let mut details = Vec::new();
        for (name, found) in match_up(wanted, found) {
            details.push(match found {
                Found::Both(wanted, found) if wanted == found => continue,
                Found::Both(..) => format!("the constraint {name} differs"),
                Found::SourceOnly => format!("the constraint {name}: {ONLY_ON_SOURCE}"),
                Found::TargetOnly => format!("the constraint {name}: {ONLY_ON_TARGET}"),
            });
        }
        details
    }

    fn parts(
        &self,
        name: &TableName,
        source: &TableContent,
        target: &TableContent,
    ) -> Result<Vec<Difference>> {
        let files = self.files;
        let target_name = self.selection.on_target(name);
        let tables = [source, target].map(|it| it.definition.unpack());
        let folders = TABLE.location(&tables[0]).zip(TABLE.location(&tables[1]));
        let format = RowFormat::of(&tables[0]);
        let on_source = source.parts.iter().map(|part| (part.name(), part));
        let on_target = target.parts.iter().map(|part| (part.name(), part));
        let parts: Vec<_> = match_up(on_source, on_target).into_iter().collect();
        let details = files.in_parallel(&parts, |(_, found)| match found {
            Found::Both(source, target) => {
                compare_part(files, source, target, &target_name, folders, format)
            }
            Found::SourceOnly => Ok(vec![ONLY_ON_SOURCE.to_owned()]),
            Found::TargetOnly => Ok(vec![ONLY_ON_TARGET.to_owned()]),
        })?;
        let mut differences = Vec::new();
        for ((partition, _), details) in parts.iter().zip(details) {
            for detail in details {
                differences.push(difference(name, *partition, detail));
            }
        }
        Ok(differences)
    }
}

fn read_table(metastore: &mut Metastore, files: &Files, name: &TableName) -> Result<TableReading> {
    let txns = metastore.txn_snapshot()?;
    ObjectReader::new(metastore, files, txns).whole_table(name)
}

fn difference(table: &TableName, partition: Option<&str>, detail: String) -> Difference {
    let object = table.show(partition);
    Difference { object, detail }
}

/// A write id that has ended on the source, and that the target has open or does not have. Outside
/// a batch, only open ids have owners.
fn first_uncommitted_write(source: &Writes, target: &Writes) -> Option<u64> {
    let has_ended_on_source = |id: u64| id <= source.highest && !source.owners.contains_key(&id);
    let mut open_on_target = target.owners.keys().copied();
    if let Some(id) = open_on_target.find(|id| has_ended_on_source(*id)) {
        return Some(id);
    }
    let is_missing = source.highest > target.highest && has_ended_on_source(source.highest);
    is_missing.then_some(source.highest)
}

fn compare_part(
    files: &Files,
    source: &TablePart,
    target: &TablePart,
    target_table: &TableName,
    table_folders: adapt::TableFolders<'_>,
    format: Option<RowFormat>,
) -> Result<Vec<String>> {
    let mut details = Vec::new();
    if let (Some((_, on_source)), Some((_, on_target))) = (&source.partition, &target.partition) {
        let found = on_target.unpack();
        let wanted = adapt::partition(
            on_source.unpack(),
            target_table,
            PARTITION.location(&found),
            table_folders,
        );
        details = PARTITION
            .attributes(&wanted)
            .differences(&PARTITION.attributes(&found));
    }
    if let (Some(source), Some(target)) = (&source.folder, &target.folder) {
        details.extend(folders::compare(files, source, target, format)?);
    }
    Ok(details)
}
