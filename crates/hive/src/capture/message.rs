//! Reads the JSON message of a notification, for the objects in a scope.
//!
//! A rename into the scope is taken for a creation, and one out of it for a drop.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::Read;

use base64::Engine;
use parking_lot::Mutex;
use serde_json::Value as Json;
use txferry_core::{Error, ObjectPath, Result, Scope};

use super::change::{Change, Verb};
use crate::image::acid::AcidFolder;
use crate::metastore::Notification;
use crate::model::{self, CATALOG, FOREIGN_KEY, PARTITION, TABLE, TableName, partition_name};
use crate::thrift::{Struct, json, wire};

/// Events with one of these in their type change nothing that txferry carries. Compactions are
/// found in the files instead.
const IRRELEVANT: [&str; 5] = [
    "_COL_STAT_EVENT",
    "SCHEMA",
    "_CATALOG",
    "_DATACONNECTOR",
    "COMMIT_COMPACTION_EVENT",
];
/// A message that opens more transactions than this is damaged. Hive's default limit is 1,000.
const MAX_OPENED: u64 = 100_000;

/// The changes that a notification makes in a scope.
pub fn changes_in(event: &Notification, scope: &Scope) -> Result<Vec<Change>> {
    if can_be_skipped(event, scope) {
        return Ok(Vec::new());
    }
    let outcome = Message::parse(event, scope).and_then(|message| message.changes());
    let mut changes = outcome.map_err(|error| {
        let Notification { id, kind, .. } = event;
        let help = "to go on from the source's present state instead, run again with --bootstrap";
        error
            .context(format!("cannot read event {id} ({kind}) of the source"))
            .with_note("no event was skipped, and nothing was changed")
            .with_help(help)
    })?;
    changes.retain(|change| change.is_in(scope));
    Ok(changes)
}

/// Whether a notification is known to change nothing in the scope, without reading its message.
fn can_be_skipped(event: &Notification, scope: &Scope) -> bool {
    if IRRELEVANT.iter().any(|part| event.kind.contains(part)) {
        return true;
    }
    if event.kind.ends_with("_TXN") || event.kind.contains("WRITE_ID") {
        return false;
    }
    if !event.catalog.is_empty() && !event.catalog.eq_ignore_ascii_case(CATALOG) {
        return true;
    }
    // A rename and a foreign key can touch another database than the one that the event names.
    if event.kind == "ALTER_TABLE" || event.kind == "ADD_FOREIGNKEY" {
        return false;
    }
    !event.db.is_empty() && !scope.contains(&ObjectPath::db(event.db.to_lowercase()))
}

pub(super) struct Message<'a> {
    event: &'a Notification,
    body: Json,
    scope: &'a Scope,
}

impl<'a> Message<'a> {
    pub(super) fn parse(event: &'a Notification, scope: &'a Scope) -> Result<Self> {
        let body = if event.format.starts_with("gzip") {
            serde_json::from_slice(&decompress(&event.message)?)
        } else {
            serde_json::from_str(&event.message)
        };
        Ok(Self {
            event,
            body: body.map_err(malformed)?,
            scope,
        })
    }

    fn text(&self, key: &str) -> Result<&str> {
        self.body[key].as_str().ok_or_else(|| missing(key))
    }

    fn number(&self, key: &str) -> Result<u64> {
        self.body[key].as_u64().ok_or_else(|| missing(key))
    }

    fn is_true(&self, key: &str) -> bool {
        self.body[key] == "true" || self.body[key] == true
    }

    pub(super) fn list(&self, key: &str) -> &[Json] {
        self.body[key].as_array().map_or(&[], Vec::as_slice)
    }

    /// A Thrift struct, which a message holds as a string in Thrift's JSON protocol.
    pub(super) fn object(&self, key: &str) -> Result<Struct> {
        json::decode(self.text(key)?)
    }

    fn changes(&self) -> Result<Vec<Change>> {
        Ok(match self.event.kind.as_str() {
            "OPEN_TXN" => self.opened()?,
            "COMMIT_TXN" => vec![Change::Commit {
                txn: self.number("txnid")?,
                objects: Vec::new(),
            }],
            "ABORT_TXN" => vec![Change::Abort {
                txn: self.number("txnid")?,
            }],
            "ALLOC_WRITE_ID_EVENT" => self.write_ids()?,
            "CREATE_DATABASE" => vec![self.of_database(Verb::Create)],
            "ALTER_DATABASE" => vec![self.of_database(Verb::Describe)],
            "DROP_DATABASE" => vec![self.of_database(Verb::Drop)],
            "CREATE_FUNCTION" => {
                let function = self.object("functionObjJson")?;
                vec![self.of_function(model::name_of_function(&function), Verb::Create)]
            }
            "DROP_FUNCTION" => vec![self.of_function(self.text("functionName")?, Verb::Drop)],
            "CREATE_TABLE" => vec![self.of_table(Verb::Create)],
            "DROP_TABLE" => vec![self.of_table(Verb::Drop)],
            "ALTER_TABLE" => self.altered_table()?,
            "ADD_PARTITION" => self.partitions(Verb::Create)?,
            "DROP_PARTITION" => self.partitions(Verb::Drop)?,
            "ALTER_PARTITION" => vec![self.altered_partition()?],
            "INSERT" | "ACID_WRITE_EVENT" => vec![self.inserted()?],
            "ADD_FOREIGNKEY" => self.foreign_keys()?,
            "DROP_CONSTRAINT"
            | "ADD_PRIMARYKEY"
            | "ADD_UNIQUECONSTRAINT"
            | "ADD_NOTNULLCONSTRAINT"
            | "ADD_DEFAULTCONSTRAINT"
            | "ADD_CHECKCONSTRAINT" => vec![self.of_table(Verb::Constrain)],
            _ => self.unknown(),
        })
    }

    fn of_database(&self, verb: Verb) -> Change {
        let db = self.event.db.to_lowercase();
        Change::Database { db, verb }
    }

    fn of_function(&self, name: &str, verb: Verb) -> Change {
        Change::Function {
            db: self.event.db.to_lowercase(),
            name: name.to_lowercase(),
            verb,
        }
    }

    fn of_table(&self, verb: Verb) -> Change {
        Change::of_table(TableName::new(&self.event.db, &self.event.table), verb)
    }

    /// An event of an unknown type may have changed anything in the table that it names. So may
    /// `RELOAD`, which says just that, and needs no warning.
    fn unknown(&self) -> Vec<Change> {
        let Notification { id, kind, .. } = self.event;
        let mut changes = Vec::new();
        let mut outcome = "it is not carried";
        if !self.event.db.is_empty() && !self.event.table.trim().is_empty() {
            changes.push(self.of_table(Verb::Rewrite));
            outcome = "its table is read again whole";
        }
        if kind != "RELOAD" {
            tracing::warn!("event {id} of the source has the unknown type {kind:?}: {outcome}");
        }
        changes
    }

    /// The transactions come as a list or as a range.
    fn opened(&self) -> Result<Vec<Change>> {
        if let Some(listed) = self.body["txnIds"].as_array() {
            let txns = listed.iter().filter_map(Json::as_u64);
            return Ok(txns.map(|txn| Change::Open { txn }).collect());
        }
        let first = self.number("fromTxnId")?;
        let last = self.number("toTxnId")?;
        if last < first || last - first >= MAX_OPENED {
            return Err(missing("range of transactions"));
        }
        Ok((first..=last).map(|txn| Change::Open { txn }).collect())
    }

    fn write_ids(&self) -> Result<Vec<Change>> {
        let table = TableName::new(self.text("dbName")?, self.text("tableName")?);
        let unsound = || missing("list of write ids");
        let mut changes = Vec::new();
        for (txn, id) in self.list("txnIdList").iter().zip(self.list("writeIdList")) {
            changes.push(Change::WriteId {
                txn: txn.as_u64().ok_or_else(unsound)?,
                table: table.clone(),
                id: id.as_u64().ok_or_else(unsound)?,
            });
        }
        if changes.is_empty() {
            return Err(unsound());
        }
        if changes.len() > 1 && self.scope.contains(&table.path()) {
            warn_of_streaming(&table);
        }
        Ok(changes)
    }

    /// One event can both move a table and change its columns, which makes two changes.
    fn altered_table(&self) -> Result<Vec<Change>> {
        let before = self.object("tableObjBeforeJson")?;
        let after = self.object("tableObjAfterJson")?;
        let old_name = model::name_of(&before);
        let name = model::name_of(&after);
        let was_in_scope = self.scope.contains(&old_name.path());
        if was_in_scope && !self.scope.contains(&name.path()) {
            return Ok(vec![Change::of_table(old_name, Verb::Drop)]);
        }
        let has_moved = TABLE.location(&before) != TABLE.location(&after);
        let mut verbs = Vec::new();
        if !was_in_scope {
            verbs.push(Verb::Create);
        } else if old_name != name {
            verbs.push(Verb::RenameFrom(old_name));
        } else if self.is_true("isTruncateOp") {
            verbs.push(Verb::Truncate);
        } else if has_moved && !model::is_partitioned(&after) {
            verbs.push(Verb::Relocate);
        }
        if model::is_transactional(&before) != model::is_transactional(&after) {
            verbs.push(Verb::Rewrite);
        } else if TABLE.columns(&before) != TABLE.columns(&after) {
            verbs.push(Verb::Reshape);
        }
        if verbs.is_empty() {
            verbs.push(Verb::Describe);
        }
        let change = |verb| Change::of_table(name.clone(), verb);
        Ok(verbs.into_iter().map(change).collect())
    }

    fn partitions(&self, verb: Verb) -> Result<Vec<Change>> {
        let table = self.object("tableObjJson")?;
        let mut changes = Vec::new();
        for partition in self.list("partitions") {
            let values: Option<Vec<&str>> = model::partition_keys(&table)
                .map(|key| partition[key].as_str())
                .collect();
            let values = values.ok_or_else(|| missing("partitions"))?;
            let name = partition_name(model::partition_keys(&table), values.into_iter());
            changes.push(Change::Table {
                table: model::name_of(&table),
                partition: Some(name),
                verb: verb.clone(),
            });
        }
        Ok(changes)
    }

    fn altered_partition(&self) -> Result<Change> {
        let table = self.object("tableObjJson")?;
        let before = self.object("partitionObjBeforeJson")?;
        let after = self.object("partitionObjAfterJson")?;
        let old_name = model::name_of_partition(&table, &before);
        let name = model::name_of_partition(&table, &after);
        let verb = if old_name != name {
            Verb::RenamePartitionFrom(old_name)
        } else if self.is_true("isTruncateOp") {
            Verb::Truncate
        } else if PARTITION.location(&before) != PARTITION.location(&after) {
            Verb::Relocate
        } else {
            Verb::Describe
        };
        Ok(Change::Table {
            table: model::name_of(&table),
            partition: Some(name),
            verb,
        })
    }

    fn inserted(&self) -> Result<Change> {
        let table = self.object("tableObjJson")?;
        let partition_key = ["ptnObjJson", "partitionObjJson"]
            .into_iter()
            .find(|key| self.body[*key].is_string());
        let partition = match partition_key {
            Some(key) => Some(model::name_of_partition(&table, &self.object(key)?)),
            None => None,
        };
        let verb = if model::is_transactional(&table) {
            Verb::Write(self.write_id_of_files())
        } else if self.is_true("replace") {
            Verb::Overwrite
        } else {
            Verb::Append
        };
        Ok(Change::Table {
            table: model::name_of(&table),
            partition,
            verb,
        })
    }

    /// The write id in the name of the first base or delta among the message's files.
    fn write_id_of_files(&self) -> Option<u64> {
        let files = self.list("files").iter().filter_map(Json::as_str);
        let mut names = files.flat_map(|file| file.split(['/', '#']));
        Some(names.find_map(AcidFolder::parse)?.high)
    }

    /// The notification names the table that the keys refer to. Their own tables are in their rows.
    fn foreign_keys(&self) -> Result<Vec<Change>> {
        let mut changes = Vec::new();
        for row in self
            .list("foreignKeyListJson")
            .iter()
            .filter_map(Json::as_str)
        {
            let row = json::decode(row)?;
            let db = row.text(FOREIGN_KEY.db).unwrap_or_default();
            let table = row.text(FOREIGN_KEY.db + 1).unwrap_or_default();
            changes.push(Change::of_table(TableName::new(db, table), Verb::Constrain));
        }
        changes.dedup();
        Ok(changes)
    }
}

/// Undoes Hive 4's base64 and gzip, within the bound on a Thrift value.
fn decompress(message: &str) -> Result<Vec<u8>> {
    let compressed = base64::engine::general_purpose::STANDARD
        .decode(message)
        .map_err(malformed)?;
    let mut text = Vec::new();
    flate2::read::GzDecoder::new(compressed.as_slice())
        .take(wire::MAX_BYTES as u64)
        .read_to_end(&mut text)
        .map_err(malformed)?;
    Ok(text)
}

/// Warns once for each table.
fn warn_of_streaming(table: &TableName) {
    static WARNED: Mutex<BTreeSet<TableName>> = Mutex::new(BTreeSet::new());
    let is_first = WARNED.lock().insert(table.clone());
    if is_first {
        tracing::warn!(
            "{table} takes write ids in batches: if a streaming writer shares files between them, \
             the rows of an aborted transaction can become visible on the target; \
             give that writer a transaction batch size of 1"
        );
    }
}

fn malformed(error: impl Display) -> Error {
    Error::failed(format!("its message is malformed: {error}"))
}

fn missing(key: &str) -> Error {
    Error::failed(format!("its message has no sound {key}"))
}
