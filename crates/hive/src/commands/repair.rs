//! `skip` and `resync`. Both leave a request on the target, which a `run` at work takes up.

use std::time::{Duration, Instant};

use txferry_core::{Error, Result};
use txferry_job::Job;

use super::{expect_all_read, lock, not_started, run};
use crate::Hive;
use crate::apply::{Checkpoint, Request, RequestKind, Target};
use crate::files::Files;
use crate::image::{Cursor, Repair};
use crate::metastore::Metastore;
use crate::model::TableName;

const POLL: Duration = Duration::from_millis(250);
/// How long a `run` on another machine has to take up a request.
const PATIENCE: Duration = Duration::from_secs(15);

/// A table or a partition in the policies, by its name on the source.
struct Object<'a> {
    table: TableName,
    partition: Option<&'a str>,
}

impl<'a> Object<'a> {
    /// Takes the name that the object has at either end.
    fn parse(typed: &'a str, checkpoint: &Checkpoint) -> Result<Self> {
        let selection = &checkpoint.selection;
        let Some((name, partition)) = TableName::parse(typed) else {
            return Err(Error::usage(format!(
                "{typed:?} is not the name of a table or a partition"
            ))
            .with_help("write db.table, or db.table/key=value"));
        };
        let table = selection.on_source(&name).unwrap_or(name);
        if !selection.contains(&table) {
            let label = selection.scope.label();
            return Err(Error::failed(format!(
                "{table} is not replicated: the policies are {label}"
            )));
        }
        Ok(Self { table, partition })
    }

    fn name(&self) -> String {
        self.table.show(self.partition)
    }

    fn exists(&self, metastore: &mut Metastore, table: &TableName) -> Result<bool> {
        let has_table = !metastore.tables([table])?.is_empty();
        Ok(match self.partition {
            Some(name) if has_table => metastore
                .partition_names(table)?
                .iter()
                .any(|it| it == name),
            _ => has_table,
        })
    }

    fn expect_at_either_end(
        &self,
        source: &mut Metastore,
        target: &mut Target<'_>,
        checkpoint: &Checkpoint,
    ) -> Result<()> {
        checkpoint.expect_source(&source.identity()?)?;
        let on_target = checkpoint.selection.on_target(&self.table);
        if self.exists(source, &self.table)? || self.exists(&mut target.metastore, &on_target)? {
            return Ok(());
        }
        Err(Error::failed(format!("neither end has {}", self.name()))
            .with_note("nothing was changed"))
    }

    /// Whether a request is for this object, or for a partition of it.
    fn includes(&self, request: &Request) -> bool {
        TableName::parse(&request.object).is_some_and(|(table, partition)| {
            table == self.table && (self.partition.is_none() || partition == self.partition)
        })
    }

    fn expect_read(&self, cursor: &Cursor) -> Result<()> {
        let mut unread = cursor.unread.clone();
        unread.retain(|it| it.table == self.table);
        unread.retain(|it| {
            it.partition
                .as_deref()
                .zip(self.partition)
                .is_none_or(|(a, b)| a == b)
        });
        expect_all_read(&unread)
    }
}

pub fn skip(hive: &Hive, job: &Job, from: Option<&str>, to: &str, typed: &str) -> Result<String> {
    let files = Files::new(job, &hive.copy);
    let mut target = Target::new(job, &files, to)?;
    let checkpoint = target.read_checkpoint()?.ok_or_else(|| not_started(job))?;
    let object = Object::parse(typed, &checkpoint)?;
    if let Some(from) = from {
        let mut source = Metastore::new("source", from, &job.stop)?;
        object.expect_at_either_end(&mut source, &mut target, &checkpoint)?;
    }
    // An older txferry, which would pass over the request, refuses this format.
    target.upgrade_checkpoint()?;
    for request in target.read_requests()? {
        if request.kind == RequestKind::Resync && object.includes(&request) {
            target.remove_request(&request)?;
        }
    }
    if !target.skipped.contains(&object.table, object.partition) {
        target.add_request(RequestKind::Skip, &object.name())?;
    }
    Ok(object.name())
}

/// Does the work itself, unless a `run` is at work.
pub fn resync(hive: &Hive, job: &Job, from: &str, to: &str, typed: &str) -> Result<()> {
    let files = Files::new(job, &hive.copy);
    let mut target = Target::new(job, &files, to)?;
    let checkpoint = target.read_checkpoint()?.ok_or_else(|| not_started(job))?;
    let object = Object::parse(typed, &checkpoint)?;
    let mut skips = target.read_requests()?;
    skips.retain(|it| it.kind == RequestKind::Skip && object.includes(it));
    if object.partition.is_some() && target.skipped.contains(&object.table, None) {
        let table = &object.table;
        return Err(Error::failed(format!("all of {table} is skipped"))
            .with_help(format!("resync {table}")));
    }
    if skips.is_empty() {
        let mut source = Metastore::new("source", from, &job.stop)?;
        object.expect_at_either_end(&mut source, &mut target, &checkpoint)?;
    }
    // The request comes first, so that the object never follows events again without it.
    let request = target.add_request(RequestKind::Resync, &object.name())?;
    for skip in &skips {
        target.remove_request(skip)?;
    }

    let started = Instant::now();
    let cursor = loop {
        let is_taken = !target.read_requests()?.contains(&request);
        let checkpoint = target.read_checkpoint()?.ok_or_else(|| not_started(job))?;
        let mut pending = checkpoint.cursor.pending.iter();
        if is_taken
            && !pending.any(|(name, it)| *name == object.table && it.repair == Repair::Bytes)
        {
            break checkpoint.cursor;
        }
        match checkpoint
            .follower
            .filter(|place| *place != lock::place(job))
        {
            Some(place) if !is_taken && started.elapsed() > PATIENCE => {
                return Err(not_taken(&place));
            }
            Some(_) => job.stop.sleep(POLL)?,
            None => {
                if let Some(lock) = lock::try_take(job, POLL)? {
                    break run::run_with(&lock, hive, job, from, to)?;
                }
            }
        }
    };
    object.expect_read(&cursor)?;
    tracing::info!("{} is equal to the source's", object.name());
    Ok(())
}

fn not_taken(follower: &str) -> Error {
    Error::failed(format!(
        "the run with the state folder {follower} is busy, or has stopped"
    ))
    .with_note("the request stands, and the next batch of any run carries it out")
    .with_help("if it has stopped, start it again, or run with --until-caught-up")
}
