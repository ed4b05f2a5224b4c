//! Reads tables and databases from a warehouse as they are now, and leaves out what is not carried.

mod databases;
mod properties;
mod write_ids;

use std::collections::{BTreeSet, HashMap};

use txferry_core::{Error, ErrorKind, Result};

use self::write_ids::TableWriteIds;
use super::requests::ReadRequest;
use crate::files::Files;
use crate::image::{Folder, SyncLevel, TableContent, TablePart, Writes, acid};
use crate::metastore::{BATCH, Metastore};
use crate::model::{self, PARTITION, TABLE, TableName, TxnSnapshot, WriteIds};
use crate::model::{database, partition, table};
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
    pub is_transactional: bool,
    /// One of its compactions mixes committed writes with some that are later than the batch.
    pub is_ahead: bool,
}

/// Reads definitions from a metastore, and lists their files.
pub struct ObjectReader<'a> {
    metastore: &'a mut Metastore,
    files: &'a Files,
    txns: TxnSnapshot,
    /// The Avro schemas that have been read, by database and URL.
    avro_schemas: HashMap<(String, String), Option<String>>,
}

impl<'a> ObjectReader<'a> {
    /// The reader sees the writes that are committed in `txns`.
    pub fn new(metastore: &'a mut Metastore, files: &'a Files, txns: TxnSnapshot) -> Self {
        Self {
            metastore,
            files,
            txns,
            avro_schemas: HashMap::new(),
        }
    }

    /// Reads a table as a bootstrap would.
    pub fn whole_table(&mut self, name: &TableName) -> Result<Option<TableContent>> {
        let mut readings = self.tables(&[ReadRequest::whole(name)])?;
        readings.remove(0).content
    }

    /// Returns one reading for each request.
    pub(super) fn tables(&mut self, requests: &[ReadRequest]) -> Result<Vec<TableReading>> {
        let mut readings = Vec::new();
        for requests in requests.chunks(BATCH) {
            let mut definitions = self.metastore.tables(requests.iter().map(|it| &it.name))?;
            let is_transactional = |request: &&ReadRequest| {
                let definition = definitions.get(&request.name);
                definition.is_some_and(model::is_transactional)
            };
            let transactional: Vec<_> = requests.iter().filter(is_transactional).collect();
            let mut ids = write_ids::read(self.metastore, &self.txns, &transactional)?;
            for request in requests {
                let definition = definitions.remove(&request.name);
                readings.push(self.table(request, definition, ids.remove(&request.name))?);
            }
        }
        Ok(readings)
    }

    fn table(
        &mut self,
        request: &ReadRequest,
        definition: Option<Struct>,
        ids: Option<TableWriteIds>,
    ) -> Result<TableReading> {
        let mut reading = TableReading {
            content: Ok(None),
            is_transactional: ids.is_some(),
            is_ahead: false,
        };
        let Some(definition) = definition else {
            return Ok(reading);
        };
        let name = &request.name;
        if let Some(handler) = model::foreign_handler(&definition) {
            tracing::warn!("{name} is not carried: its rows are kept by {handler}");
            return Ok(reading);
        }
        match self.content(request, definition, ids, &mut reading.is_ahead) {
            Ok(content) => reading.content = Ok(Some(content)),
            Err(error) => {
                let error = error.context(format!("cannot read {name}"));
                if matches!(error.kind(), ErrorKind::Transient | ErrorKind::Stopped) {
                    return Err(error);
                }
                reading.content = Err(error);
            }
        }
        Ok(reading)
    }

    /// Reads what a request asks for. `is_ahead` is set as soon as it is known, since it can excuse
    /// an error that follows.
    fn content(
        &mut self,
        request: &ReadRequest,
        mut definition: Struct,
        ids: Option<TableWriteIds>,
        is_ahead: &mut bool,
    ) -> Result<TableContent> {
        let name = &request.name;
        let is_partitioned = model::is_partitioned(&definition);
        // No event says which partitions a transaction wrote to, so after one has ended all of them
        // are listed.
        let has_ended_writes = ids.as_ref().is_some_and(|it| !it.writes.ended.is_empty());
        let is_complete =
            request.extent.all > SyncLevel::Keep || has_ended_writes || !is_partitioned;
        let location = TABLE.location(&definition);
        if let Some(location) = location {
            self.expect_reachable(location, &name.db)?;
        }

        let mut parts = Vec::new();
        let mut vacated = request.vacated.clone();
        if is_partitioned {
            let names = if is_complete {
                self.metastore.partition_names(name)?
            } else {
                request.extent.partitions.keys().cloned().collect()
            };
            parts = self.partitions(request, &definition, &names)?;
            let present: BTreeSet<&str> = parts.iter().filter_map(TablePart::name).collect();
            vacated.extend(request.extent.partitions.keys().cloned());
            vacated.retain(|name| !present.contains(name.as_str()));
        } else if let Some(location) = location {
            // Only write ids can show that a folder has not changed.
            let least = match ids {
                Some(_) => SyncLevel::Keep,
                None => SyncLevel::Add,
            };
            parts.push(TablePart {
                partition: None,
                level: request.extent.all.max(least),
                folder: Some(unlisted_folder(location)),
            });
        }

        let visible_ids = ids.as_ref().map(|ids| &ids.visible);
        let listings = self.files.in_parallel(&parts, |part| {
            list_part(self.files, part, visible_ids, &self.txns)
        })?;
        let mut writes = ids.map(|ids| ids.writes);
        for (part, listing) in parts.iter_mut().zip(listings) {
            *is_ahead |= listing.is_ahead;
            if let Some(folder) = &mut part.folder {
                folder.files = listing.files;
            }
            if let Some(writes) = &mut writes {
                account_for_writes(part, writes);
            }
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
        })
    }

    /// Reads the definitions of those of the partitions that exist. Their files are not listed yet.
    fn partitions(
        &mut self,
        request: &ReadRequest,
        table: &Struct,
        names: &[String],
    ) -> Result<Vec<TablePart>> {
        let mut parts = Vec::new();
        for names in names.chunks(BATCH) {
            for mut definition in self.metastore.partitions(&request.name, names)? {
                let name = model::name_of_partition(table, &definition);
                let folder = PARTITION.location(&definition).map(unlisted_folder);
                definition.retain(|id| id <= partition::PROPERTIES);
                self.clean_properties(&request.name.db, PARTITION, &mut definition)?;
                parts.push(TablePart {
                    level: request.extent.level_of(&name),
                    partition: Some((name, definition.into())),
                    folder,
                });
            }
        }
        Ok(parts)
    }

    /// A table whose folder is missing has no rows. But if its database's folder is missing too,
    /// txferry runs on a machine that cannot see the source's files.
    fn expect_reachable(&mut self, folder: &str, db: &str) -> Result<()> {
        if self.files.exists(folder)? {
            return Ok(());
        }
        if let Some(db) = self.metastore.database(db)?
            && let Some(db_folder) = db.text(database::LOCATION)
            && self.files.exists(db_folder)?
        {
            return Ok(());
        }
        Err(Error::failed(format!(
            "neither {folder} nor its database's folder can be found from this machine"
        ))
        .with_help("run txferry where the source's files are mounted under the same path"))
    }
}

fn unlisted_folder(location: &str) -> Folder {
    Folder {
        location: location.to_owned(),
        files: Vec::new(),
    }
}

/// Lists the files that a reader of a part would use. Only a transactional table has `ids`.
fn list_part(
    files: &Files,
    part: &TablePart,
    ids: Option<&WriteIds>,
    txns: &TxnSnapshot,
) -> Result<acid::Visible> {
    let Some(folder) = &part.folder else {
        return Ok(acid::Visible::default());
    };
    Ok(match ids {
        Some(ids) => acid::visible(files.list_transactional(&folder.location)?, ids, txns),
        None => acid::Visible {
            files: files.list(&folder.location)?,
            is_ahead: false,
        },
    })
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
