//! What a notification says, for the objects in a scope.
//!
//! Only names are taken from it, and the kind of change. Definitions and files are read from the
//! source afterwards, since files have moved on by then anyway. A rename into the scope is a
//! creation, and one out of it a drop.

use std::collections::BTreeSet;
use std::io::Read;
use std::sync::Mutex;

use base64::Engine;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;
use txferry_core::{Error, ObjectPath, Result, Scope};

use crate::image::acid::AcidFolder;
use crate::metastore::Notification;
use crate::model::names::{TableName, partition_name};
use crate::model::{self, CATALOG, PARTITION, TABLE};
use crate::thrift::{Struct, json, wire};

/// Dumps hold these as JSON, so no name here may change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Open {
        txn: u64,
    },
    /// `objects` is filled in for listings.
    Commit {
        txn: u64,
        objects: Vec<String>,
    },
    Abort {
        txn: u64,
    },
    WriteId {
        txn: u64,
        table: TableName,
        id: u64,
    },
    Database {
        db: String,
        verb: Verb,
    },
    Function {
        db: String,
        name: String,
        verb: Verb,
    },
    Table {
        table: TableName,
        partition: Option<String>,
        verb: Verb,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verb {
    Create,
    Drop,
    /// Properties, statistics, formats or the text of a view.
    Describe,
    /// Columns, which may have changed in every partition too.
    Reshape,
    /// It has become transactional, or anything at all may have changed.
    Rewrite,
    Constrain,
    Relocate,
    RenameFrom(TableName),
    RenamePartitionFrom(String),
    Truncate,
    Overwrite,
    Append,
    /// Files of a transactional table, with their write id if their names show it.
    Write(Option<u64>),
}

impl Change {
    /// A transaction as such is in every scope.
    pub fn is_in(&self, scope: &Scope) -> bool {
        match self {
            Change::Open { .. } | Change::Commit { .. } | Change::Abort { .. } => true,
            Change::WriteId { table, .. } | Change::Table { table, .. } => {
                scope.contains(&table.path())
            }
            Change::Database { db, .. } => scope.contains(&ObjectPath::db(db)),
            // No table has this name, so only a policy for a whole database covers it.
            Change::Function { db, .. } => scope.contains(&ObjectPath::table(db, "")),
        }
    }
}

/// These change nothing that txferry carries. Compactions are found in the files.
const IRRELEVANT: [&str; 5] = [
    "_COL_STAT_EVENT",
    "SCHEMA",
    "_CATALOG",
    "_DATACONNECTOR",
    "COMMIT_COMPACTION_EVENT",
];
/// Hive opens at most 1,000 transactions at once by default.
const MAX_OPENED: u64 = 100_000;

pub fn changes(event: &Notification, scope: &Scope) -> Result<Vec<Change>> {
    let is_of_txn = event.kind.ends_with("_TXN") || event.kind.contains("WRITE_ID");
    let is_elsewhere =
        !is_of_txn && !event.catalog.is_empty() && !event.catalog.eq_ignore_ascii_case(CATALOG);
    let may_reach_in =
        is_of_txn || ["ALTER_TABLE", "ADD_FOREIGNKEY"].contains(&event.kind.as_str());
    let is_outside = !may_reach_in
        && !event.db.is_empty()
        && !scope.contains(&ObjectPath::db(event.db.to_lowercase()));
    if is_elsewhere || is_outside || IRRELEVANT.iter().any(|part| event.kind.contains(part)) {
        return Ok(Vec::new());
    }
    let mut changes = read_message(event)
        .and_then(|message| {
            Message {
                event,
                message,
                scope,
            }
            .changes()
        })
        .map_err(|error| {
            error
                .context(format!(
                    "cannot read event {} ({}) of the source",
                    event.id, event.kind
                ))
                .with_note("no event was skipped, and nothing was changed")
                .with_help(
                    "to go on from the source's present state instead, run again with --bootstrap",
                )
        })?;
    changes.retain(|change| change.is_in(scope));
    Ok(changes)
}

fn read_message(event: &Notification) -> Result<Json> {
    let unreadable =
        |error: &dyn std::fmt::Display| Error::failed(format!("its message is malformed: {error}"));
    if !event.format.starts_with("gzip") {
        return serde_json::from_str(&event.message).map_err(|error| unreadable(&error));
    }
    let packed = base64::engine::general_purpose::STANDARD
        .decode(&event.message)
        .map_err(|error| unreadable(&error))?;
    let mut text = Vec::new();
    let mut unpacked = flate2::read::GzDecoder::new(packed.as_slice()).take(wire::MAX_BYTES as u64);
    unpacked
        .read_to_end(&mut text)
        .map_err(|error| unreadable(&error))?;
    serde_json::from_slice(&text).map_err(|error| unreadable(&error))
}

struct Message<'a> {
    event: &'a Notification,
    message: Json,
    scope: &'a Scope,
}

/// Once for each table.
fn warn_of_streaming(table: &TableName) {
    static WARNED: Mutex<BTreeSet<TableName>> = Mutex::new(BTreeSet::new());
    if WARNED
        .lock()
        .is_ok_and(|mut warned| warned.insert(table.clone()))
    {
        tracing::warn!(
            "{table} takes write ids in batches: if a streaming writer shares files between them, the rows of an aborted \
             transaction can become visible on the target; give that writer a transaction batch size of 1"
        );
    }
}

fn missing(key: &str) -> Error {
    Error::failed(format!("its message has no sound {key}"))
}

impl Message<'_> {
    fn text(&self, key: &str) -> Result<&str> {
        self.message[key].as_str().ok_or_else(|| missing(key))
    }

    fn number(&self, key: &str) -> Result<u64> {
        self.message[key].as_u64().ok_or_else(|| missing(key))
    }

    fn is_true(&self, key: &str) -> bool {
        self.message[key] == "true" || self.message[key] == true
    }

    fn list(&self, key: &str) -> impl Iterator<Item = &Json> {
        self.message[key].as_array().into_iter().flatten()
    }

    fn object(&self, key: &str) -> Result<Struct> {
        json::decode(self.text(key)?)
    }

    fn changes(&self) -> Result<Vec<Change>> {
        let db = self.event.db.to_lowercase();
        let table = |verb| Change::Table {
            table: TableName::new(&db, &self.event.table),
            partition: None,
            verb,
        };
        let function = |name: &str, verb| Change::Function {
            db: db.clone(),
            name: name.to_lowercase(),
            verb,
        };
        Ok(vec![match self.event.kind.as_str() {
            "OPEN_TXN" => return self.opened(),
            "COMMIT_TXN" => Change::Commit {
                txn: self.number("txnid")?,
                objects: Vec::new(),
            },
            "ABORT_TXN" => Change::Abort {
                txn: self.number("txnid")?,
            },
            "ALLOC_WRITE_ID_EVENT" => return self.write_ids(),
            "CREATE_DATABASE" => Change::Database {
                db,
                verb: Verb::Create,
            },
            "ALTER_DATABASE" => Change::Database {
                db,
                verb: Verb::Describe,
            },
            "DROP_DATABASE" => Change::Database {
                db,
                verb: Verb::Drop,
            },
            "CREATE_FUNCTION" => function(
                self.object("functionObjJson")?
                    .text(model::function::NAME)
                    .unwrap_or_default(),
                Verb::Create,
            ),
            "DROP_FUNCTION" => function(self.text("functionName")?, Verb::Drop),
            "CREATE_TABLE" => table(Verb::Create),
            "DROP_TABLE" => table(Verb::Drop),
            "ALTER_TABLE" => return self.altered_table(),
            "ADD_PARTITION" => return self.partitions(Verb::Create),
            "DROP_PARTITION" => return self.partitions(Verb::Drop),
            "ALTER_PARTITION" => self.altered_partition()?,
            "INSERT" | "ACID_WRITE_EVENT" => self.inserted()?,
            "ADD_FOREIGNKEY" => return self.foreign_keys(),
            "DROP_CONSTRAINT"
            | "ADD_PRIMARYKEY"
            | "ADD_UNIQUECONSTRAINT"
            | "ADD_NOTNULLCONSTRAINT"
            | "ADD_DEFAULTCONSTRAINT"
            | "ADD_CHECKCONSTRAINT" => table(Verb::Constrain),
            kind => {
                let has_table = !db.is_empty() && !self.event.table.trim().is_empty();
                let outcome = if has_table {
                    "its table is read again whole"
                } else {
                    "it is not carried"
                };
                if kind != "RELOAD" {
                    tracing::warn!(
                        "event {} of the source has the unknown type {kind:?}: {outcome}",
                        self.event.id
                    );
                }
                return Ok(has_table
                    .then(|| table(Verb::Rewrite))
                    .into_iter()
                    .collect());
            }
        }])
    }

    fn opened(&self) -> Result<Vec<Change>> {
        if self.message["txnIds"].is_array() {
            return Ok(self
                .list("txnIds")
                .filter_map(Json::as_u64)
                .map(|txn| Change::Open { txn })
                .collect());
        }
        let (first, last) = (self.number("fromTxnId")?, self.number("toTxnId")?);
        last.checked_sub(first)
            .filter(|more| *more < MAX_OPENED)
            .ok_or_else(|| missing("range of transactions"))?;
        Ok((first..=last).map(|txn| Change::Open { txn }).collect())
    }

    fn write_ids(&self) -> Result<Vec<Change>> {
        let table = TableName::new(self.text("dbName")?, self.text("tableName")?);
        let pairs = self.list("txnIdList").zip(self.list("writeIdList"));
        let pairs: Option<Vec<_>> = pairs
            .map(|(txn, id)| txn.as_u64().zip(id.as_u64()))
            .collect();
        let pairs = pairs
            .filter(|pairs| !pairs.is_empty())
            .ok_or_else(|| missing("list of write ids"))?;
        if pairs.len() > 1 && self.scope.contains(&table.path()) {
            warn_of_streaming(&table);
        }
        Ok(pairs
            .into_iter()
            .map(|(txn, id)| Change::WriteId {
                txn,
                table: table.clone(),
                id,
            })
            .collect())
    }

    fn altered_table(&self) -> Result<Vec<Change>> {
        let (before, after) = (
            self.object("tableObjBeforeJson")?,
            self.object("tableObjAfterJson")?,
        );
        let (old, table) = (model::name_of(&before), model::name_of(&after));
        let change = |table: &TableName, verb| Change::Table {
            table: table.clone(),
            partition: None,
            verb,
        };
        let is_converted = model::is_transactional(&before) != model::is_transactional(&after);
        let is_reshaped = TABLE.columns(&before) != TABLE.columns(&after);
        let reshaped = if is_converted {
            Some(Verb::Rewrite)
        } else {
            is_reshaped.then_some(Verb::Reshape)
        };
        let verb = match (
            self.scope.contains(&old.path()),
            self.scope.contains(&table.path()),
        ) {
            (true, false) => return Ok(vec![change(&old, Verb::Drop)]),
            (false, _) => Verb::Create,
            _ if old != table => Verb::RenameFrom(old),
            _ if self.is_true("isTruncateOp") => Verb::Truncate,
            _ if TABLE.location(&before) != TABLE.location(&after)
                && !model::is_partitioned(&after) =>
            {
                Verb::Relocate
            }
            _ => return Ok(vec![change(&table, reshaped.unwrap_or(Verb::Describe))]),
        };
        Ok([verb]
            .into_iter()
            .chain(reshaped)
            .map(|verb| change(&table, verb))
            .collect())
    }

    fn partitions(&self, verb: Verb) -> Result<Vec<Change>> {
        let definition = self.object("tableObjJson")?;
        let change = |values: &Json| {
            let values: Option<Vec<&str>> = model::keys_of(&definition)
                .map(|key| values[key].as_str())
                .collect();
            let name = partition_name(
                model::keys_of(&definition),
                values.ok_or_else(|| missing("partitions"))?.into_iter(),
            );
            Ok(Change::Table {
                table: model::name_of(&definition),
                partition: Some(name),
                verb: verb.clone(),
            })
        };
        self.list("partitions").map(change).collect()
    }

    fn altered_partition(&self) -> Result<Change> {
        let definition = self.object("tableObjJson")?;
        let (before, after) = (
            self.object("partitionObjBeforeJson")?,
            self.object("partitionObjAfterJson")?,
        );
        let (old, name) = (
            model::partition_of(&definition, &before),
            model::partition_of(&definition, &after),
        );
        let verb = match () {
            () if old != name => Verb::RenamePartitionFrom(old),
            () if self.is_true("isTruncateOp") => Verb::Truncate,
            () if PARTITION.location(&before) != PARTITION.location(&after) => Verb::Relocate,
            () => Verb::Describe,
        };
        Ok(Change::Table {
            table: model::name_of(&definition),
            partition: Some(name),
            verb,
        })
    }

    fn inserted(&self) -> Result<Change> {
        let definition = self.object("tableObjJson")?;
        let partition = ["ptnObjJson", "partitionObjJson"]
            .into_iter()
            .find(|key| self.message[*key].is_string());
        let partition = partition.map(|key| self.object(key)).transpose()?;
        let mut parts = self
            .list("files")
            .filter_map(Json::as_str)
            .flat_map(|file| file.split(['/', '#']));
        let verb = match model::is_transactional(&definition) {
            true => Verb::Write(parts.find_map(AcidFolder::parse).map(|folder| folder.high)),
            false if self.is_true("replace") => Verb::Overwrite,
            false => Verb::Append,
        };
        let partition = partition.map(|partition| model::partition_of(&definition, &partition));
        Ok(Change::Table {
            table: model::name_of(&definition),
            partition,
            verb,
        })
    }

    /// The notification names the table that they refer to.
    fn foreign_keys(&self) -> Result<Vec<Change>> {
        let mut changes = Vec::new();
        for row in self
            .list("foreignKeyListJson")
            .filter_map(Json::as_str)
            .map(json::decode)
        {
            let row = row?;
            let table = TableName::new(
                row.text(4).unwrap_or_default(),
                row.text(5).unwrap_or_default(),
            );
            changes.push(Change::Table {
                table,
                partition: None,
                verb: Verb::Constrain,
            });
        }
        changes.dedup();
        Ok(changes)
    }
}
