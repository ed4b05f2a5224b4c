//! Reads tables and databases from a warehouse as they are now, and leaves out what is not carried.

mod databases;
mod engines;
mod parts;
mod properties;
mod write_ids;

use std::collections::{BTreeSet, HashMap};

use txferry_core::{Error, ErrorKind, Result};

use self::parts::{Parts, expect_no_local_file, is_of_one_object};
use self::write_ids::TableWriteIds;
use super::requests::{ReadRequest, Urgency};
use crate::files::{Files, location, missing_folder};
use crate::image::{SyncLevel, TableContent, TablePart, Writes, acid};
use crate::metastore::{BATCH, Metastore};
use crate::model::{self, TABLE, TableName, TxnSnapshot, table};
use crate::thrift::Struct;

/// Why a `file:` location in a definition is not read. Only a database on `file:` shows that this
/// machine has the source's local files. Otherwise a file of this machine would be copied instead.
const ON_ANOTHER_MACHINE: &str =
    "it is a local file of the source's machine, and its database is not on file:";

/// The answer to a [`ReadRequest`].
pub struct TableReading {
    /// `None` if there is no such table, or it is not carried. An error counts only if the table
    /// turns out not to have changed while it was read.
    pub content: Result<Option<TableContent>>,
    pub unread_partitions: Vec<(String, Error)>,
    pub is_absent: bool,
    /// It is left for the next step.
    pub is_put_off: bool,
    pub is_transactional: bool,
    /// One of its compactions mixes committed writes with some that are later than the batch.
    pub is_ahead: bool,
}

impl Default for TableReading {
    fn default() -> Self {
        Self {
            content: Ok(None),
            unread_partitions: Vec::new(),
            is_absent: false,
            is_put_off: false,
            is_transactional: false,
            is_ahead: false,
        }
    }
}

/// How much a step has read. Its tables are held in memory together, and copied together.
#[derive(Default)]
struct Load {
    entries: usize,
    bytes: u64,
}

impl Load {
    fn add(&mut self, content: &TableContent) {
        for part in &content.parts {
            let files = part.folder.as_ref().map_or(&[][..], |it| &it.files);
            self.entries += 1 + files.len();
            if part.level >= SyncLevel::Mirror {
                self.bytes += files.iter().filter_map(|file| file.size).sum::<u64>();
            }
        }
    }

    fn is_full(&self) -> bool {
        self.entries >= 2000 || self.bytes >= 256 << 20
    }
}

/// Reads definitions from a metastore, and lists their files.
pub struct ObjectReader<'a> {
    metastore: &'a mut Metastore,
    files: &'a Files,
    txns: TxnSnapshot,
    /// The Avro schemas that have been read, by database and URL.
    avro_schemas: HashMap<(String, String), Option<String>>,
    /// Whether each database that has been looked up is on `file:`.
    local_databases: HashMap<String, bool>,
}

impl<'a> ObjectReader<'a> {
    /// The reader sees the writes that are committed in `txns`.
    pub fn new(metastore: &'a mut Metastore, files: &'a Files, txns: TxnSnapshot) -> Self {
        Self {
            metastore,
            files,
            txns,
            avro_schemas: HashMap::new(),
            local_databases: HashMap::new(),
        }
    }

    pub fn metastore(&mut self) -> &mut Metastore {
        self.metastore
    }

    /// Reads a table as a bootstrap would.
    pub fn whole_table(&mut self, name: &TableName) -> Result<TableReading> {
        Ok(self.tables(&[ReadRequest::whole(name)])?.remove(0))
    }

    /// Returns one reading for each request.
    pub(super) fn tables(&mut self, requests: &[ReadRequest]) -> Result<Vec<TableReading>> {
        let mut readings = Vec::new();
        let mut load = Load::default();
        for requests in requests.chunks(BATCH) {
            let due = || requests.iter().filter(|it| it.urgency != Urgency::NotNow);
            let mut definitions = self.metastore.tables(due().map(|it| &it.name))?;
            let is_transactional = |request: &&ReadRequest| {
                let definition = definitions.get(&request.name);
                definition.is_some_and(model::is_transactional)
            };
            let transactional: Vec<_> = due().filter(is_transactional).collect();
            let mut ids = write_ids::read(self.metastore, &self.txns, &transactional)?;
            for request in requests {
                let mut reading = TableReading::default();
                match (request.urgency, definitions.remove(&request.name)) {
                    (Urgency::NotNow, _) => {}
                    (Urgency::IfRoom, _) if load.is_full() => reading.is_put_off = true,
                    (_, None) => reading.is_absent = true,
                    (_, Some(definition)) => {
                        reading = self.table(request, definition, ids.remove(&request.name))?;
                    }
                }
                if let (Urgency::IfRoom, Ok(Some(content))) = (request.urgency, &reading.content) {
                    load.add(content);
                }
                readings.push(reading);
            }
        }
        Ok(readings)
    }

    fn table(
        &mut self,
        request: &ReadRequest,
        definition: Struct,
        ids: Option<TableWriteIds>,
    ) -> Result<TableReading> {
        let name = &request.name;
        let mut reading = TableReading {
            is_transactional: ids.is_some(),
            ..TableReading::default()
        };
        if let Some(handler) = model::foreign_handler(&definition) {
            self.files.warn_once(format!(
                "{name} is not carried: its rows are kept by {handler}"
            ));
            return Ok(reading);
        }
        match self.content(request, definition, ids, &mut reading) {
            Ok(content) => reading.content = Ok(Some(content)),
            // A location that cannot be used came from the source, not from the command line.
            Err(error) if is_of_one_object(&error) => {
                reading.content = Err(error.with_kind(ErrorKind::Failed))
            }
            Err(error) => return Err(error.context(format!("cannot read {name}"))),
        }
        Ok(reading)
    }

    /// Reads what a request asks for. The `reading` learns that the table is ahead as soon as that
    /// is known, since it can excuse an error that follows.
    fn content(
        &mut self,
        request: &ReadRequest,
        mut definition: Struct,
        ids: Option<TableWriteIds>,
        reading: &mut TableReading,
    ) -> Result<TableContent> {
        let name = &request.name;
        self.settle_spark_path(&mut definition)?;
        let mut own_folder = None;
        if let Some(folder) = TABLE.location(&definition) {
            expect_no_local_file(
                folder,
                !location::is_local(folder) || self.is_local_database(&name.db)?,
            )?;
            own_folder = self.files.stat(folder)?;
        }
        let Parts {
            mut parts,
            is_complete,
            unread,
            is_ahead,
        } = self.parts(request, &definition, ids.as_ref())?;
        reading.is_ahead = is_ahead;
        reading.unread_partitions = unread;
        self.check_missing_folders(name, &definition, own_folder.is_some(), &mut parts)?;

        let mut writes = ids.map(|ids| ids.writes);
        if let Some(writes) = &mut writes {
            parts
                .iter_mut()
                .for_each(|part| account_for_writes(part, writes));
        }
        let present: BTreeSet<&str> = parts.iter().filter_map(TablePart::name).collect();
        let mut vacated = request.vacated.clone();
        vacated.extend(request.extent.partitions.keys().cloned());
        vacated.retain(|name| !present.contains(name.as_str()));
        if request.extent.statistics && TABLE.location(&definition).is_some() {
            self.add_statistics(name, &definition, &mut parts)?;
        }
        let constraints = if request.extent.constraints {
            Some(self.metastore.constraints(name)?)
        } else {
            None
        };
        definition.retain(|id| id <= table::OWNER_TYPE && id != table::GRANTS);
        self.clean_properties(&name.db, TABLE, &mut definition)?;
        Ok(TableContent {
            definition: definition.into(),
            constraints,
            is_complete,
            parts,
            vacated,
            writes,
            access: own_folder
                .filter(|it| it.is_folder())
                .and_then(|it| it.access),
        })
    }

    /// Fails if files are missing because a table's whole folder is, as when a disk is not mounted.
    /// Other missing folders are common, and matter only to a target that has files there.
    fn check_missing_folders(
        &self,
        name: &TableName,
        table: &Struct,
        has_own_folder: bool,
        parts: &mut [TablePart],
    ) -> Result<()> {
        let own = TABLE.location(table).unwrap_or_default();
        for part in parts {
            let object = name.show(part.name());
            let Some(folder) = part.folder.as_mut().filter(|it| it.is_missing) else {
                continue;
            };
            let is_own = location::within(&folder.location, own).is_some();
            // Spark deletes the placeholder of a table that has no files at all, such as one on JDBC.
            if TABLE.has_placeholder(table) && TABLE.spark_path(table).is_none() {
                folder.is_missing = false;
            } else if is_own && !has_own_folder && self.files.open(own)?.keeps_times() {
                return Err(missing_folder(own));
            } else {
                self.files.warn_once(format!(
                    "the folder of {object} is missing: {}",
                    folder.location
                ));
            }
        }
        Ok(())
    }

    fn add_statistics(
        &mut self,
        name: &TableName,
        table: &Struct,
        parts: &mut [TablePart],
    ) -> Result<()> {
        let partitions = Vec::from_iter(parts.iter().filter_map(TablePart::name));
        match self.metastore.column_statistics(name, table, &partitions) {
            Ok(mut found) => {
                for part in parts {
                    part.statistics = found.remove(&part.name().map(str::to_owned));
                }
            }
            Err(error) if is_of_one_object(&error) => {
                self.files.warn_once(format!(
                    "the column statistics of {name} are not carried: {error}"
                ));
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn is_local_database(&mut self, db: &str) -> Result<bool> {
        if !self.local_databases.contains_key(db) {
            let found = self.metastore.database(db)?.unwrap_or_default();
            let is_local = location::is_local(model::folder_of_database(&found));
            self.local_databases.insert(db.to_owned(), is_local);
        }
        Ok(self.local_databases[db])
    }
}

/// Marks a part to be synced if it holds a write that has ended, and makes sure that the target
/// gets every write id that its folders name.
fn account_for_writes(part: &mut TablePart, writes: &mut Writes) {
    let Some(listing) = &part.folder else {
        return;
    };
    for (_, folder) in acid::folders(&listing.files) {
        if folder.holds_any(&writes.ended) {
            part.level = part.level.max(SyncLevel::Add);
        }
        // A compaction may end at an aborted id, and is then of use only to a target that has that
        // id.
        writes.highest = writes.highest.max(folder.high);
    }
}
