//! What would not reach the target, or would read differently there.

use std::collections::BTreeSet;

use txferry_core::{Error, ErrorKind, Result};
use txferry_job::{Findings, Severity};

use crate::capture::ObjectReader;
use crate::files::{Files, missing_folder};
use crate::metastore::{BATCH, Metastore};
use crate::model::{self, TABLE, TableName, TableSelection, column};
use crate::thrift::{Struct, Value};

/// Reads a table as a bootstrap would, and names each part of it that cannot be read.
pub fn of_table(
    findings: &mut Findings,
    reader: &mut ObjectReader<'_>,
    files: &Files,
    name: &TableName,
    table: &Struct,
) -> Result<()> {
    if model::foreign_handler(table).is_some() || TABLE.location(table).is_none() {
        return Ok(());
    }
    let Some(reading) = findings.attempt("--exclude the tables that are kept there", |_| {
        reader.whole_table(name)
    })?
    else {
        return Ok(());
    };
    let mut report = |partition: Option<&str>, what: &str, error: &Error| {
        let remedy = error
            .help()
            .unwrap_or("put that right, or --exclude the table");
        findings.add(
            Severity::Warning,
            format!("{} {what}: {error}", name.show(partition)),
            remedy,
        );
    };
    for (partition, error) in &reading.unread_partitions {
        report(Some(partition), "would be set aside", error);
    }
    let content = match reading.content {
        Ok(Some(content)) => content,
        Ok(None) => return Ok(()),
        Err(error) => {
            report(None, "would be set aside", &error);
            return Ok(());
        }
    };
    for part in &content.parts {
        if let Some(folder) = part.folder.as_ref().filter(|it| it.is_missing) {
            report(
                part.name(),
                "would arrive without rows",
                &missing_folder(&folder.location),
            );
        }
    }
    // Only opening a file shows that it is encrypted, or that this user may not read it.
    let folders = content.parts.iter().filter_map(|part| part.folder.as_ref());
    let mut all = folders.flat_map(|folder| folder.files.iter().map(move |file| (folder, file)));
    if let Some((folder, file)) = all.find(|(_, file)| !file.is_folder())
        && let Err(error) = files.read(folder, file)
    {
        report(None, "would be set aside", &error);
    }
    Ok(())
}

/// Tries to write in a folder of the target.
pub fn of_target_folder(findings: &mut Findings, files: &Files, folder: &str) -> Result<()> {
    const REMEDY: &str = "let txferry write there, in a folder that is neither erasure-coded \
        (`hdfs ec -setPolicy -replicate`) nor in an encryption zone";
    findings.attempt(REMEDY, |_| files.open(folder)?.try_writing(""))?;
    Ok(())
}

/// What follows from the two warehouses together.
pub fn between(
    findings: &mut Findings,
    source: &mut Metastore,
    target: &mut Metastore,
    selection: &TableSelection,
) -> Result<()> {
    if target.is_hive4()? && !source.is_hive4()? {
        calendar(findings, source, selection)?;
    }
    match roles(findings, source, target, selection) {
        Err(error) if error.kind() == ErrorKind::Failed => {
            let remedy =
                "let this user list privileges and roles, or give them on the target by hand";
            findings.add(
                Severity::Warning,
                format!("grants are not carried: {error}"),
                remedy,
            );
        }
        outcome => outcome?,
    }
    findings.add(
        Severity::Note,
        "roles and their members, grants on the whole warehouse, and the policies of Ranger or Sentry stay behind",
        "set up on the target those that you use",
    );
    Ok(())
}

/// Names each role that has a carried grant, and that the target lacks.
fn roles(
    findings: &mut Findings,
    source: &mut Metastore,
    target: &mut Metastore,
    selection: &TableSelection,
) -> Result<()> {
    let grants = source.grants()?;
    let carried = grants.iter().filter(|grant| selection.has_grant(grant));
    let grantees = BTreeSet::from_iter(carried.filter_map(|grant| grant.role()));
    let on_target = target.role_names()?;
    for role in grantees
        .into_iter()
        .filter(|role| !on_target.iter().any(|it| it == role))
    {
        let problem =
            format!("the role {role} has grants on the source, and the target has no such role");
        findings.add(
            Severity::Warning,
            problem,
            "create it there, with its members",
        );
    }
    Ok(())
}

/// Names the tables whose old dates Hive 4 reads differently than Hive 3 wrote them.
fn calendar(
    findings: &mut Findings,
    source: &mut Metastore,
    selection: &TableSelection,
) -> Result<()> {
    const MAX_NAMES: usize = 5;
    let mut dated = Vec::new();
    for db in source.selected_databases(selection)? {
        let mut names = source.table_names(&db)?;
        names.retain(|name| selection.contains(name));
        for names in names.chunks(BATCH) {
            let tables = source.tables(names)?.into_iter();
            dated.extend(
                tables
                    .filter(|(_, it)| has_binary_dates(it))
                    .map(|(name, _)| name.to_string()),
            );
        }
    }
    if dated.is_empty() {
        return Ok(());
    }
    let mut names = dated[..dated.len().min(MAX_NAMES)].join(", ");
    if dated.len() > MAX_NAMES {
        names += &format!(" and {} more", dated.len() - MAX_NAMES);
    }
    findings.add(
        Severity::Warning,
        format!("Hive 4 reads dates before 1582 in Hive 3's files by another calendar, such as 0001-01-01 as 0001-01-03: {names}"),
        "on the target, set orc.proleptic.gregorian.default, hive.parquet.date.proleptic.gregorian.default \
         and hive.avro.proleptic.gregorian.default to true",
    );
    Ok(())
}

fn has_binary_dates(table: &Struct) -> bool {
    let is_binary = ["Orc", "Parquet", "Avro"]
        .iter()
        .any(|it| TABLE.input_format(table).contains(it));
    let columns = TABLE.columns(table).iter().filter_map(Value::as_struct);
    let mut words = columns
        .filter_map(|it| it.text(column::TYPE))
        .flat_map(|it| it.split(['<', '>', ',', ':', ' ']));
    is_binary && words.any(|word| word == "date" || word == "timestamp")
}
