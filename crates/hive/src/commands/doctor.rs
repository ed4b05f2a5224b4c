//! `doctor`: what would stop a replication, and what it cannot carry. It changes nothing at either
//! end.

use std::collections::BTreeSet;

use txferry_core::{Error, Result};
use txferry_job::{Finding, Findings, Job, Severity};

use crate::Hive;
use crate::apply::checkpoint::{self, Checkpoint};
use crate::apply::{self, Target};
use crate::capture::notifications;
use crate::files::{Files, location};
use crate::metastore::{BATCH, Metastore};
use crate::model::names::TableSelection;
use crate::model::{self, EXTERNAL, MATERIALIZED_VIEW, TABLE, database};

pub const LISTENER_REMEDY: &str = "set hive.metastore.transactional.event.listeners to \
    org.apache.hive.hcatalog.listener.DbNotificationListener on the source's metastore, and restart it";

pub fn has_listener(source: &mut Metastore) -> Result<bool> {
    let keys = [
        "hive.metastore.transactional.event.listeners",
        "hive.metastore.event.listeners",
    ];
    let settings = keys
        .into_iter()
        .map(|key| source.setting(key))
        .collect::<Result<Vec<_>>>()?;
    Ok(settings
        .iter()
        .any(|listeners| listeners.contains("NotificationListener")))
}

pub fn doctor(hive: &Hive, job: &Job, from: &str, to: &str) -> Result<Vec<Finding>> {
    const SEE_LOG: &str = "the metastore's log says why";
    let (files, mut findings) = (Files::new(job, &hive.copy), Findings::default());
    let (mut source, mut target) = (
        Metastore::new("source", from, &job.stop)?,
        Target::new(job, &files, to)?,
    );
    let has_source = findings.attempt(SEE_LOG, |_| source.connect())?.is_some();
    let checkpoint = findings.attempt(SEE_LOG, |_| target.checkpoint())?;
    let known = checkpoint.as_ref().and_then(Option::as_ref);
    let selection = findings.attempt("add --policy 'db.*'", |_| hive.selection(job, known))?;
    if has_source {
        let remedy = "make this user a Hadoop proxy user, or set hive.metastore.event.db.notification.api.auth to false";
        findings.attempt(remedy, |findings| check_log(findings, &mut source, known))?;
        for db in selection.iter().flat_map(|selection| {
            selection
                .databases()
                .into_iter()
                .map(move |db| (selection, db))
        }) {
            findings.attempt(SEE_LOG, |findings| {
                check_database(findings, &mut source, &files, db.0, db.1)
            })?;
        }
    }
    if let Some(selection) = selection.filter(|_| checkpoint.is_some()) {
        findings.attempt(SEE_LOG, |findings| {
            check_target(findings, &mut target, &files, &selection, job)
        })?;
    }
    Ok(findings.0)
}

fn check_log(
    findings: &mut Findings,
    source: &mut Metastore,
    checkpoint: Option<&Checkpoint>,
) -> Result<()> {
    let latest = source.latest_notification()?;
    if !has_listener(source)? {
        findings.add(
            Severity::Error,
            "the source keeps no notification log",
            LISTENER_REMEDY,
        );
    }
    if !source
        .setting("hive.metastore.dml.events")?
        .eq_ignore_ascii_case("true")
    {
        findings.add(
            Severity::Warning,
            "the source's metastore does not have hive.metastore.dml.events set, so an insert into a plain table is seen only if it updates statistics",
            "set it to true wherever queries run",
        );
    }
    if source.is_hive4()? {
        let problem =
            "the source is Hive 4, whose events txferry reads but has never been run against";
        findings.add(
            Severity::Warning,
            problem,
            "run txferry verify before you rely on the target",
        );
    }
    let Some(checkpoint) = checkpoint else {
        return Ok(());
    };
    checkpoint.expect_source(&source.identity()?)?;
    let position = checkpoint.cursor.position;
    let next = source
        .notifications(position, 1)?
        .first()
        .map_or(latest + 1, |event| event.id);
    if next > position + 1 {
        Err(notifications::expired(position + 1, next - 1))
    } else {
        Ok(())
    }
}

fn check_database(
    findings: &mut Findings,
    source: &mut Metastore,
    files: &Files,
    selection: &TableSelection,
    db: &str,
) -> Result<()> {
    let found = source.database(db)?.ok_or_else(|| {
        Error::failed(format!("the source has no database {db}")).with_help("check --policy")
    })?;
    let home = found.text(database::LOCATION).unwrap_or_default();
    let mut roots = BTreeSet::from([location::root(home)]);
    check_folder(findings, files, "source", home)?;
    let names: Vec<_> = source
        .table_names(db)?
        .into_iter()
        .filter(|name| selection.contains(name))
        .collect();
    for policy in selection
        .scope
        .include
        .iter()
        .filter(|it| it.db == db && it.table.is_some())
    {
        if names.iter().all(|name| !policy.covers(&name.path())) {
            findings.add(
                Severity::Warning,
                format!("the source has no table {policy} yet"),
                "check --policy",
            );
        }
    }
    let mut external = 0;
    for names in names.chunks(BATCH) {
        for (name, table) in source.tables(names)? {
            if let Some(handler) = model::foreign_handler(&table) {
                let problem = format!("{name} is not carried: its rows are kept by {handler}");
                findings.add(
                    Severity::Warning,
                    problem,
                    "replicate that system by its own means, and --exclude the table",
                );
            } else if model::is_type(&table, MATERIALIZED_VIEW) {
                let problem = format!(
                    "the materialized view {name} is carried with query rewriting turned off"
                );
                findings.add(
                    Severity::Warning,
                    problem,
                    "rebuild it and enable rewriting once the target takes over",
                );
            } else if let Some(folder) = TABLE
                .location(&table)
                .filter(|folder| roots.insert(location::root(folder)))
            {
                findings.attempt("--exclude the tables that are kept there", |_| {
                    files.exists(folder).map_err(|it| it.context(&name))
                })?;
            }
            external += usize::from(model::is_type(&table, EXTERNAL));
        }
    }
    if external > 0 {
        let problem = format!(
            "{db} has external tables ({external}), whose files are copied into the database's folder on the target"
        );
        findings.add(
            Severity::Note,
            problem,
            "make room for them there, or --exclude them",
        );
    }
    Ok(())
}

fn check_folder(findings: &mut Findings, files: &Files, end: &str, folder: &str) -> Result<()> {
    let remedy = "run txferry where those files can be reached: mounted under the same path, or through HADOOP_CONF_DIR or AWS_*";
    let found = findings.attempt(remedy, |_| files.exists(folder))?;
    if found == Some(false) && folder.starts_with("file:") {
        findings.add(
            Severity::Error,
            format!("the {end}'s folder {folder} cannot be found from this machine"),
            remedy,
        );
    }
    Ok(())
}

fn check_target(
    findings: &mut Findings,
    target: &mut Target<'_>,
    files: &Files,
    selection: &TableSelection,
    job: &Job,
) -> Result<()> {
    let folder = target
        .metastore
        .database("default")?
        .and_then(|db| db.text(database::LOCATION).map(str::to_owned));
    folder
        .into_iter()
        .try_for_each(|folder| check_folder(findings, files, "target", &folder))?;
    target.metastore.txn_snapshot()?;
    if target.stored().is_none() {
        for name in apply::tables_in(&mut target.metastore, selection)? {
            let remedy = "drop or --exclude it, or copy into another database with --target-db";
            findings.add(
                Severity::Error,
                format!("the target already has the table {name}"),
                remedy,
            );
        }
        let problem = format!(
            "the position will be kept on the target, in a database {}",
            checkpoint::database_of(&job.name)
        );
        findings.add(
            Severity::Note,
            problem,
            "txferry drop removes it; nothing is installed on the source",
        );
    }
    Ok(())
}
