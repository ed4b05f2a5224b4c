//! After a cutover the target is the application's, and may hold the only copy of its writes.
//!
//! The target stores that, so it holds whatever becomes of the source's fence. It is given back to
//! the replication only if it is proved unchanged: it has the schema and the sequences that it had
//! at the cutover, and the rows that the source had while its writes were still blocked.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use txferry_core::{Error, ErrorKind, ObjectId, Result};
use txferry_job::Job;
use txferry_pgschema::{Schema, Settings, install};
use txferry_pgwire::Conn;
use txferry_stream::setup::{from_json, to_json};
use xxhash_rust::xxh3::xxh3_64;

use crate::server::catalog::CatalogVersion;
use crate::server::sequences;
use crate::state::store::{self, Stored, Write, commit_durably};

/// The [`Error::code`] of [`refusal`].
pub const CUT_OVER: &str = "cut over";

/// What a target was like when it was handed over.
#[derive(PartialEq, Eq, Serialize, Deserialize)]
struct Handover {
    catalog: String,
    sequences: u64,
    large_objects: String,
}

impl Handover {
    fn read(target: &mut Conn, name: &str) -> Result<Self> {
        let values = sequences::read(target)?;
        let large_objects = "
            select count(*) || ':' || coalesce(max(oid), 0) from pg_largeobject_metadata";
        Ok(Self {
            catalog: CatalogVersion::read(target, name)?.digest,
            sequences: xxh3_64(to_json(&sequence_numbers(values.unwrap_or_default()))?.as_bytes()),
            large_objects: target.query_one(large_objects, &[])?.text(0)?.to_owned(),
        })
    }
}

fn sequence_numbers(values: sequences::Values) -> BTreeMap<ObjectId, (i64, bool)> {
    let pairs = values.into_iter();
    pairs
        .map(|(id, value)| (id, (value.last_value, value.is_called)))
        .collect()
}

/// Stores that the target is the application's from this moment.
pub fn mark(target: &mut Conn, name: &str) -> Result<()> {
    store::upgrade(target)?;
    let handover = to_json(&Handover::read(target, name)?)?;
    commit_durably(target, &[Write::cutover(name, Some(handover))])
}

/// Marks a target whose cutover has left no mark there, since it was killed or an older txferry
/// made it. What the target was like then is not known.
pub fn mark_late(target: &mut Conn, name: &str, stored: &mut Stored) -> Result<()> {
    if stored.cutover.is_some() {
        return Ok(());
    }
    store::upgrade(target)?;
    stored.cutover = Some(to_json(&None::<Handover>)?);
    commit_durably(target, &[Write::cutover(name, stored.cutover.clone())])
}

/// The error for anything that would write to a target which is the application's.
pub fn refusal() -> Error {
    Error::failed(
        "the replication has been cut over, so the target may hold the only copy of the \
         application's writes",
    )
    .with_code(CUT_OVER)
    .with_note("nothing was changed")
    .with_help(
        "`txferry cutover --undo` lets it go on if the target is unchanged; to give up the \
         target's writes after that, use `txferry run --reconcile --overwrite-target DATABASE`",
    )
}

pub fn expect_none(stored: &Stored) -> Result<()> {
    stored.cutover.as_ref().map_or(Ok(()), |_| Err(refusal()))
}

/// Compares the target with what `cutover --undo` has left in the state folder, if anything.
/// Returns whether it is the replication's again.
pub fn take_back(job: &Job, target: &mut Conn) -> Result<bool> {
    let Some(contents) = Contents::saved(job) else {
        return Ok(false);
    };
    let change = contents.take_back(target, &job.name)?;
    Contents::forget(job);
    match &change {
        Some(change) => tracing::warn!("the target has changed since the cutover: {change}"),
        None => tracing::info!("the target is unchanged since the cutover, and follows again"),
    }
    Ok(change.is_none())
}

/// What the source held when its writes were let in again.
#[derive(Serialize, Deserialize)]
pub struct Contents {
    /// A digest of each table's rows.
    tables: BTreeMap<ObjectId, String>,
    sequences: BTreeMap<ObjectId, (i64, bool)>,
}

/// A snapshot of a source whose writes are blocked, which can be read after they are let in.
pub struct BlockedSource {
    conn: Conn,
    schema: Schema,
    sequences: sequences::Values,
}

impl BlockedSource {
    /// `None` if the replication has been dropped.
    pub fn take(mut conn: Conn, name: &str) -> Result<Option<Self>> {
        if !install::replications(&mut conn)?
            .iter()
            .any(|own| own == name)
        {
            return Ok(None);
        }
        let scope = "select scope from txferry.replications where name = $1";
        let scope = conn.query_one(scope, &[name])?;
        let settings = Settings {
            scope: from_json("the source's scope", scope.text(0)?.as_bytes())?,
            ..Settings::default()
        };
        let sequences = sequences::read(&mut conn)?.unwrap_or_default();
        conn.execute("begin isolation level repeatable read read only; savepoint records")?;
        conn.execute("set local lock_timeout = '1s'")?;
        let schema = Schema::new(install::read(&mut conn)?, settings);
        conn.execute("rollback to records")?;
        Ok(Some(Self {
            conn,
            schema,
            sequences,
        }))
    }

    pub fn contents(mut self) -> Result<Contents> {
        Ok(Contents {
            tables: digests(&mut self.conn, &self.schema)?,
            sequences: sequence_numbers(self.sequences),
        })
    }
}

/// Reads every table, in the caller's transaction, and holds one lock at a time. A table that cannot
/// be read is left out.
fn digests(conn: &mut Conn, schema: &Schema) -> Result<BTreeMap<ObjectId, String>> {
    let mut digests = BTreeMap::new();
    let mut of_roots = BTreeMap::new();
    conn.execute("savepoint digest")?;
    for table in schema.tables() {
        // The rows of routed partitions may lie in any of them, so their root is read once.
        let root = schema.routing_root(table);
        if let Some(digest) = of_roots.get(&root) {
            digests.insert(table, String::clone(digest));
            continue;
        }
        let name = schema.load_name(table).unwrap_or_default();
        let only = if root.is_some() { "" } else { "only " };
        let outcome = conn.query_one(&install::digest_of(&format!("{only}{name}")), &[]);
        conn.execute("rollback to digest")?;
        match outcome {
            Ok(row) => {
                digests.insert(table, row.text(0)?.to_owned());
                of_roots.extend(root.map(|_| (root, digests[&table].clone())));
            }
            Err(error) if error.kind() == ErrorKind::Failed => tracing::debug!("{name}: {error}"),
            Err(error) => return Err(error),
        }
    }
    Ok(digests)
}

impl Contents {
    fn file(job: &Job) -> PathBuf {
        job.state.join("undone.json")
    }

    /// Leaves the comparison to the next `run` with this state folder.
    pub fn save(&self, job: &Job) -> Result<()> {
        let json = to_json(self)?;
        let file = Self::file(job);
        std::fs::create_dir_all(&job.state)
            .and_then(|()| std::fs::write(&file, json))
            .map_err(|error| Error::failed(format!("cannot write {}: {error}", file.display())))
    }

    fn saved(job: &Job) -> Option<Self> {
        from_json("", &std::fs::read(Self::file(job)).ok()?).ok()
    }

    /// A file that stays is only compared in vain.
    pub fn forget(job: &Job) {
        let _ = std::fs::remove_file(Self::file(job));
    }

    /// Gives an unchanged target back to the replication. Otherwise returns what has changed.
    pub fn take_back(&self, target: &mut Conn, name: &str) -> Result<Option<String>> {
        let Some(stored) = store::read(target, name)? else {
            return Ok(None);
        };
        let Some(handover) = &stored.cutover else {
            return Ok(None);
        };
        let handover: Option<Handover> = from_json("the target's cutover", handover.as_bytes())?;
        let settings = stored.setup.settings(target.version());
        let schema = Schema::new(store::records(target, name)?, settings);
        let schema = store::states(target, name)?.leave_out(&schema);

        let mut change = self.changed_table(target, &schema)?;
        if change.is_none() {
            change = match handover {
                Some(then) => changed_part(&then, &Handover::read(target, name)?),
                None => self.changed_sequence(target, &schema)?,
            };
        }
        if change.is_none() {
            commit_durably(target, &[Write::cutover(name, None)])?;
        }
        Ok(change)
    }

    fn changed_table(&self, target: &mut Conn, schema: &Schema) -> Result<Option<String>> {
        target.execute("begin isolation level repeatable read read only")?;
        let digests = digests(target, schema)?;
        target.execute("rollback")?;
        // An extension's tables may differ by its version, and pg_cron's by its runs.
        let is_users = |id: &ObjectId| schema.get(*id).is_some_and(|table| !table.is_member());
        let differs =
            |id: &ObjectId| !digests.contains_key(id) || digests.get(id) != self.tables.get(id);
        let changed: BTreeSet<_> = schema.tables().filter(is_users).filter(differs).collect();
        let names: Vec<_> = changed.iter().filter_map(|id| schema.name(*id)).collect();
        Ok((!names.is_empty()).then(|| format!("the rows of {}", install::some_of(&names))))
    }

    fn changed_sequence(&self, target: &mut Conn, schema: &Schema) -> Result<Option<String>> {
        for (id, value) in &self.sequences {
            let Some(name) = schema.sql_name(*id) else {
                continue;
            };
            let row =
                target.query_one(&format!("select last_value, is_called from {name}"), &[])?;
            if (row.parse(0)?, row.bool(1)?) != *value {
                return Ok(Some(format!("the sequence {name}")));
            }
        }
        Ok(None)
    }
}

fn changed_part(then: &Handover, now: &Handover) -> Option<String> {
    let part = if then.catalog != now.catalog {
        "its schema"
    } else if then.sequences != now.sequences {
        "its sequences"
    } else if then.large_objects != now.large_objects {
        "its large objects"
    } else {
        return None;
    };
    Some(part.to_owned())
}
