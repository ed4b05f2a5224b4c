//! `doctor`: what would stop a replication, and what it cannot carry. It changes nothing at either
//! end.

mod left_behind;

use std::collections::BTreeSet;

use txferry_core::{Error, Result};
use txferry_job::{Finding, Findings, Job, Severity};

use crate::Hive;
use crate::apply::{Checkpoint, Target};
use crate::capture::{ObjectReader, notifications};
use crate::files::Files;
use crate::metastore::{BATCH, LISTENER_REMEDY, Metastore};
use crate::model::{
    self, EXTERNAL, MATERIALIZED_VIEW, TableName, TableSelection, TxnSnapshot, database,
};

pub fn doctor(hive: &Hive, job: &Job, from: &str, to: &str) -> Result<Vec<Finding>> {
    const SEE_LOG: &str = "the metastore's log says why";
    const ALLOW_LOG: &str = "make this user a Hadoop proxy user, \
        or set hive.metastore.event.db.notification.api.auth to false";
    let files = Files::new(job, &hive.copy);
    files.skip_acls();
    let mut source = Metastore::new("source", from, &job.stop)?;
    let mut target = Target::new(job, &files, to)?;
    let mut findings = Findings::default();

    let has_source = findings.attempt(SEE_LOG, |_| source.connect())?.is_some();
    let answer = findings.attempt(SEE_LOG, |_| target.read_checkpoint())?;
    let has_target = answer.is_some();
    let checkpoint = answer.flatten();
    let selection = findings.attempt("add --policy 'db.*'", |_| {
        super::selection(hive, &job.scope, checkpoint.as_ref())
    })?;
    if has_source {
        findings.attempt(ALLOW_LOG, |findings| {
            check_log(findings, &mut source, checkpoint.as_ref())
        })?;
    }
    let Some(selection) = selection else {
        return Ok(findings.0);
    };
    if has_source {
        let databases = findings.attempt(SEE_LOG, |_| source.selected_databases(&selection))?;
        if databases.as_ref().is_some_and(Vec::is_empty) {
            let problem = format!(
                "no database of the source matches {} yet",
                selection.scope.label()
            );
            findings.add(Severity::Warning, problem, "check --policy");
        }
        for db in databases.iter().flatten() {
            findings.attempt(SEE_LOG, |findings| {
                check_database(findings, &mut source, &files, &selection, db)
            })?;
        }
    }
    if has_source && has_target {
        findings.attempt(SEE_LOG, |findings| {
            left_behind::between(findings, &mut source, &mut target.metastore, &selection)
        })?;
    }
    if has_target {
        findings.attempt(SEE_LOG, |findings| {
            check_target(findings, &mut target, &files, &selection)
        })?;
    }
    Ok(findings.0)
}

/// Checks that the source logs what is needed, and still has every event that the target lacks.
fn check_log(
    findings: &mut Findings,
    source: &mut Metastore,
    checkpoint: Option<&Checkpoint>,
) -> Result<()> {
    let latest = source.latest_notification()?;
    if !source.has_notification_listener()? {
        findings.add(
            Severity::Error,
            "the source keeps no notification log",
            LISTENER_REMEDY,
        );
    }
    let logs_inserts = source.setting("hive.metastore.dml.events")?;
    if !logs_inserts.eq_ignore_ascii_case("true") {
        findings.add(
            Severity::Warning,
            "the source's metastore does not have hive.metastore.dml.events set, \
             so an insert into a plain table is seen only if it updates statistics",
            "set it to true wherever queries run",
        );
    }
    if source.is_hive4()? {
        findings.add(
            Severity::Warning,
            "the source is Hive 4, whose events txferry reads but has never been run against",
            "run txferry verify before you rely on the target",
        );
    }
    let Some(checkpoint) = checkpoint else {
        return Ok(());
    };
    checkpoint.expect_source(&source.identity()?)?;
    let position = checkpoint.cursor.position;
    let next = source.notifications(position, 1)?;
    let next_id = next.first().map_or(latest + 1, |event| event.id);
    notifications::expect_no_gap(position, next_id)
}

/// Checks one database of the source, and its selected tables.
fn check_database(
    findings: &mut Findings,
    source: &mut Metastore,
    files: &Files,
    selection: &TableSelection,
    db: &str,
) -> Result<()> {
    let definition = source.database(db)?.ok_or_else(|| {
        Error::failed(format!("the source has no database {db}")).with_help("check --policy")
    })?;
    let db_folder = model::folder_of_database(&definition);
    check_folder(findings, files, "source", db_folder)?;
    let mut names = source.table_names(db)?;
    names.retain(|name| selection.contains(name));
    check_table_policies(findings, selection, db, &names);

    let mut external = 0;
    let mut reader = ObjectReader::new(source, files, TxnSnapshot::default());
    for names in names.chunks(BATCH) {
        for (name, table) in reader.metastore().tables(names)? {
            left_behind::of_table(findings, &mut reader, files, &name, &table)?;
            if model::is_type(&table, EXTERNAL) {
                external += 1;
            }
            if let Some(handler) = model::foreign_handler(&table) {
                findings.add(
                    Severity::Warning,
                    format!("{name} is not carried: its rows are kept by {handler}"),
                    "replicate that system by its own means, and --exclude the table",
                );
            } else if model::is_type(&table, MATERIALIZED_VIEW) {
                findings.add(
                    Severity::Warning,
                    format!(
                        "the materialized view {name} is carried with query rewriting turned off"
                    ),
                    "rebuild it and enable rewriting once the target takes over",
                );
            }
        }
    }
    if external > 0 {
        findings.add(
            Severity::Note,
            format!(
                "{db} has external tables ({external}), \
                 whose files are copied into the database's folder on the target"
            ),
            "make room for them there, place them with --map-location, or --exclude them",
        );
    }
    Ok(())
}

/// Warns of each policy for a single table of `db` that none of its `tables` matches.
fn check_table_policies(
    findings: &mut Findings,
    selection: &TableSelection,
    db: &str,
    tables: &[TableName],
) {
    for policy in &selection.scope.include {
        let is_for_a_table = policy.db == db && policy.table.is_some();
        if is_for_a_table && !tables.iter().any(|name| policy.covers(&name.path())) {
            findings.add(
                Severity::Warning,
                format!("the source has no table {policy} yet"),
                "check --policy",
            );
        }
    }
}

/// Checks that this machine reaches a folder of the `source` or the `target`.
fn check_folder(findings: &mut Findings, files: &Files, end: &str, folder: &str) -> Result<()> {
    const REMEDY: &str = "run txferry where those files can be reached: \
        mounted under the same path, or through HADOOP_CONF_DIR or AWS_*";
    let exists = findings.attempt(REMEDY, |_| files.exists(folder))?;
    if exists == Some(false) && folder.starts_with("file:") {
        findings.add(
            Severity::Error,
            format!("the {end}'s folder {folder} cannot be found from this machine"),
            REMEDY,
        );
    }
    if exists == Some(true) && end == "target" {
        left_behind::of_target_folder(findings, files, folder)?;
    }
    Ok(())
}

fn check_target(
    findings: &mut Findings,
    target: &mut Target<'_>,
    files: &Files,
    selection: &TableSelection,
) -> Result<()> {
    let selected = target.metastore.selected_databases(selection)?;
    let mut databases = BTreeSet::from_iter(selected.iter().map(|db| selection.db_on_target(db)));
    databases.insert("default");
    for name in databases {
        if let Some(db) = target.metastore.database(name)?
            && let Some(folder) = db.text(database::LOCATION)
        {
            // Hive 4 makes the folder of `default` only when it needs it.
            let is_unmade = name == "default" && !files.exists(folder).unwrap_or(true);
            let parent = folder.rsplit_once('/').filter(|_| is_unmade);
            check_folder(findings, files, "target", parent.map_or(folder, |it| it.0))?;
        }
    }
    // This fails on a metastore that is not set up for transactions.
    target.metastore.txn_snapshot()?;
    if target.stored_checkpoint().is_some() {
        return Ok(());
    }
    for name in target.selected_tables(selection)? {
        findings.add(
            Severity::Error,
            format!("the target already has the table {name}"),
            "run with --reconcile, drop or --exclude it, or copy into another database with --target-db",
        );
    }
    let db = target.checkpoint_database();
    findings.add(
        Severity::Note,
        format!("the position will be kept on the target, in a database {db}"),
        "txferry drop removes it; nothing is installed on the source",
    );
    Ok(())
}
