//! Reads tables and databases from the source as they are now, and leaves out what must not travel.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::Read;

use txferry_core::{Error, ErrorKind, Result};
use txferry_store::failure;

use super::history::TxnState;
use crate::files::{Files, location};
use crate::image::acid;
use crate::image::{
    DatabaseImage, Folder, FunctionImage, SyncExtent, SyncLevel, TableContent, TablePart, Writes,
};
use crate::metastore::{BATCH, Metastore, TxnSnapshot, WriteIds};
use crate::model::names::TableName;
use crate::model::{self, Layout, PARTITION, TABLE, database, function, partition, table};
use crate::thrift::{Struct, Value};

/// Only a database on `file:` shows that this machine has the source's files. Its own must not
/// travel in their place.
const ON_ANOTHER_MACHINE: &str =
    "it is a local file of the source's machine, and its database is not on file:";

/// A table to read.
pub struct ReadRequest {
    /// In the batch's history.
    pub index: usize,
    pub name: TableName,
    pub want: SyncExtent,
    pub vacated: Vec<String>,
    /// The write ids that events have told of, each with its transaction.
    pub writes: Vec<(u64, u64, TxnState)>,
    pub has_commits: bool,
}

pub struct Captured {
    /// `None` if there is no such table, or it cannot be carried. An error counts only if the
    /// table stood still.
    pub content: Result<Option<TableContent>>,
    pub is_transactional: bool,
    /// Its files mix committed writes with some that are later than the batch.
    pub is_ahead: bool,
}

pub struct Reader<'a> {
    source: &'a mut Metastore,
    files: &'a Files,
    txns: TxnSnapshot,
    /// By database and URL.
    avro_schemas: HashMap<(String, String), Option<String>>,
}

impl<'a> Reader<'a> {
    /// It sees the writes that are committed in `txns`.
    pub fn new(source: &'a mut Metastore, files: &'a Files, txns: TxnSnapshot) -> Self {
        Self {
            source,
            files,
            txns,
            avro_schemas: HashMap::new(),
        }
    }

    pub fn whole_table(&mut self, name: &TableName) -> Result<Option<TableContent>> {
        let (vacated, writes) = Default::default();
        let order = ReadRequest {
            index: 0,
            name: name.clone(),
            want: SyncExtent::whole(),
            vacated,
            writes,
            has_commits: false,
        };
        self.tables(&[order])?
            .pop()
            .map_or(Ok(None), |captured| captured.content)
    }

    pub(super) fn tables(&mut self, orders: &[ReadRequest]) -> Result<Vec<Captured>> {
        let mut all = Vec::new();
        for orders in orders.chunks(BATCH) {
            let mut definitions = self.source.tables(orders.iter().map(|order| &order.name))?;
            let is_transactional = |order: &&ReadRequest| {
                definitions
                    .get(&order.name)
                    .is_some_and(model::is_transactional)
            };
            let mut ids =
                self.write_ids(&orders.iter().filter(is_transactional).collect::<Vec<_>>())?;
            for order in orders {
                let ids = ids.remove(&order.name);
                let mut captured = Captured {
                    content: Ok(None),
                    is_transactional: ids.is_some(),
                    is_ahead: false,
                };
                if let Some(definition) = definitions.remove(&order.name) {
                    let content = self.table(order, definition, ids, &mut captured.is_ahead);
                    captured.content = match content
                        .map_err(|error| error.context(format!("cannot read {}", order.name)))
                    {
                        Err(error)
                            if matches!(
                                error.kind(),
                                ErrorKind::Transient | ErrorKind::Stopped
                            ) =>
                        {
                            return Err(error);
                        }
                        content => content,
                    };
                }
                all.push(captured);
            }
        }
        Ok(all)
    }

    /// Each table's write ids as of the batch, and the transactions of those that are open or have
    /// just committed.
    fn write_ids(
        &mut self,
        orders: &[&ReadRequest],
    ) -> Result<BTreeMap<TableName, (WriteIds, Writes)>> {
        let names: Vec<&TableName> = orders.iter().map(|order| &order.name).collect();
        let mut found = self.source.write_ids(&names, &self.txns)?;
        let mut all = BTreeMap::new();
        for (order, mut ids) in orders
            .iter()
            .filter_map(|order| Some((order, found.remove(&order.name)?)))
        {
            let mut writes = Writes::default();
            for &(id, txn, fate) in &order.writes {
                ids.highest = ids.highest.max(id);
                ids.open.remove(&id);
                ids.open.extend((fate == TxnState::Open).then_some(id));
                ids.aborted
                    .extend((fate == TxnState::Aborted).then_some(id));
                writes
                    .owners
                    .extend((fate != TxnState::Aborted).then_some((id, txn)));
                writes.ended.extend((fate != TxnState::Open).then_some(id));
            }
            all.insert(order.name.clone(), (ids, writes));
        }
        // A write from before the bootstrap had no event. Its id shows when only its own
        // transaction is called open.
        for txn in self.txns.open.clone() {
            let is_unowned = |(ids, writes): &(WriteIds, Writes)| {
                ids.open.iter().any(|id| !writes.owners.contains_key(id))
            };
            let is_asked = |order: &&&ReadRequest| {
                order.want.all >= SyncLevel::Mirror && all.get(&order.name).is_some_and(is_unowned)
            };
            let names: Vec<&TableName> = orders
                .iter()
                .filter(is_asked)
                .map(|order| &order.name)
                .collect();
            let alone = TxnSnapshot {
                open: [txn].into(),
                ..TxnSnapshot::all_committed()
            };
            for (name, theirs) in self.source.write_ids(&names, &alone)? {
                let Some((ids, writes)) = all.get_mut(&name) else {
                    continue;
                };
                writes
                    .owners
                    .extend(theirs.open.intersection(&ids.open).map(|id| (*id, txn)));
            }
        }
        for (ids, writes) in all.values_mut() {
            // Any other open id was taken after the batch, and so were all above it.
            if let Some(later) = ids
                .open
                .iter()
                .copied()
                .find(|id| !writes.owners.contains_key(id))
            {
                let has_committed_above =
                    (later..=ids.highest).rev().any(|id| ids.is_committed(id));
                ids.highest = if has_committed_above {
                    ids.highest
                } else {
                    later - 1
                };
            }
            // A transaction that Hive 4 has retried holds only the last of its ids.
            let last: BTreeMap<u64, u64> = writes
                .owners
                .range(..=ids.highest)
                .map(|(id, txn)| (*txn, *id))
                .collect();
            writes.owners = last.into_iter().map(|(txn, id)| (id, txn)).collect();
            writes.highest = (1..=ids.highest)
                .rev()
                .find(|id| !ids.aborted.contains(id))
                .unwrap_or(0);
        }
        Ok(all)
    }

    fn table(
        &mut self,
        order: &ReadRequest,
        mut definition: Struct,
        ids: Option<(WriteIds, Writes)>,
        is_ahead: &mut bool,
    ) -> Result<Option<TableContent>> {
        let name = &order.name;
        if let Some(handler) = model::foreign_handler(&definition) {
            tracing::warn!("{name} is not carried: its rows are kept by {handler}");
            return Ok(None);
        }
        let (ids, mut writes) = ids.unzip();
        let ended = writes
            .as_ref()
            .map(|writes| writes.ended.clone())
            .unwrap_or_default();
        // No event says which partitions a transaction wrote to.
        let is_complete = order.want.all > SyncLevel::Keep
            || !ended.is_empty()
            || !model::is_partitioned(&definition);
        let home = TABLE.location(&definition).map(str::to_owned);
        if let Some(home) = &home {
            self.expect_reachable(home, &name.db)?;
        }
        let (mut parts, mut vacated) = (Vec::new(), order.vacated.clone());
        if model::is_partitioned(&definition) {
            let listed = if is_complete {
                self.source.partition_names(name)?
            } else {
                Vec::new()
            };
            let wanted = if is_complete {
                listed.iter().collect()
            } else {
                Vec::from_iter(order.want.partitions.keys())
            };
            for names in wanted.chunks(BATCH) {
                for mut found in self.source.partitions(
                    name,
                    &names.iter().map(|it| it.as_str()).collect::<Vec<_>>(),
                )? {
                    let partition = model::partition_of(&definition, &found);
                    let folder = PARTITION.location(&found).map(|at| Folder {
                        location: at.into(),
                        files: Vec::new(),
                    });
                    found.retain(|id| id <= partition::PROPERTIES);
                    self.detach(&name.db, PARTITION, &mut found)?;
                    let level = order.want.level_of(Some(&partition));
                    parts.push(TablePart {
                        partition: Some((partition, found.into())),
                        level,
                        folder,
                    });
                }
            }
            let present: BTreeSet<&str> = parts.iter().filter_map(TablePart::name).collect();
            vacated.extend(order.want.partitions.keys().cloned());
            vacated.retain(|name| !present.contains(name.as_str()));
        } else if let Some(location) = home {
            let level = order.want.all.max(if ids.is_some() {
                SyncLevel::Keep
            } else {
                SyncLevel::Add
            });
            parts.push(TablePart {
                partition: None,
                level,
                folder: Some(Folder {
                    location,
                    files: Vec::new(),
                }),
            });
        }
        let listings = self.files.in_parallel(&parts, |part| {
            let Some(folder) = &part.folder else {
                return Ok(acid::Visible::default());
            };
            Ok(match &ids {
                Some(ids) => acid::visible(
                    self.files.list_transactional(&folder.location)?,
                    ids,
                    &self.txns,
                ),
                None => acid::Visible {
                    files: self.files.list(&folder.location)?,
                    is_ahead: false,
                },
            })
        })?;
        for (part, listing) in parts.iter_mut().zip(listings) {
            *is_ahead |= listing.is_ahead;
            if let Some(writes) = &mut writes {
                for (_, folder) in acid::folders(&listing.files) {
                    part.level = part.level.max(if folder.holds_any(&ended) {
                        SyncLevel::Add
                    } else {
                        SyncLevel::Keep
                    });
                    // A compaction may end at an aborted id, and is then of use only to a target
                    // that has that id.
                    writes.highest = writes.highest.max(folder.high);
                }
            }
            part.folder
                .iter_mut()
                .zip([listing.files])
                .for_each(|(folder, files)| folder.files = files);
        }
        let constraints = order
            .want
            .constraints
            .then(|| self.source.constraints(name))
            .transpose()?;
        definition.retain(|id| id <= table::OWNER_TYPE && id != table::GRANTS);
        self.detach(&name.db, TABLE, &mut definition)?;
        Ok(Some(TableContent {
            definition: definition.into(),
            constraints,
            is_complete,
            parts,
            vacated,
            writes,
        }))
    }

    /// A missing folder holds no rows. But where its database's is missing too, this is the wrong
    /// machine.
    fn expect_reachable(&mut self, folder: &str, db: &str) -> Result<()> {
        if self.files.exists(folder)? {
            return Ok(());
        }
        let home = self.source.database(db)?.unwrap_or_default();
        if home
            .text(database::LOCATION)
            .map(|home| self.files.exists(home))
            .transpose()?
            == Some(true)
        {
            return Ok(());
        }
        Err(Error::failed(format!(
            "neither {folder} nor its database's folder can be found from this machine"
        ))
        .with_help("run txferry where the source's files are mounted under the same path"))
    }

    /// Removes the properties that would tie the target to the source, or let it answer from
    /// statistics.
    fn detach(&mut self, db: &str, layout: Layout, object: &mut Struct) -> Result<()> {
        let (home, mut outcome) = (
            layout.location(object).unwrap_or_default().to_owned(),
            Ok(()),
        );
        layout.edit_properties(object, |properties| {
            properties.retain(|key, _| {
                !model::is_replicator_property(key) && key != "COLUMN_STATS_ACCURATE"
            });
            let is_file = |url: &&String| *url != "none" && location::is_file(url);
            let Some(url) = properties
                .get("avro.schema.url")
                .filter(is_file)
                .map(|url| location::resolve(url, &home))
            else {
                return;
            };
            properties.remove("avro.schema.url");
            if properties
                .get("avro.schema.literal")
                .is_none_or(|literal| literal == "none")
            {
                match self.avro_schema(db, url) {
                    Ok(schema) => properties
                        .extend(schema.map(|schema| ("avro.schema.literal".to_owned(), schema))),
                    Err(error) => outcome = Err(error),
                }
            }
        });
        outcome
    }

    fn avro_schema(&mut self, db: &str, url: String) -> Result<Option<String>> {
        let key = (db.to_owned(), url);
        if !self.avro_schemas.contains_key(&key) {
            let schema = self.read_avro_schema(db, &key.1)?;
            self.avro_schemas.insert(key.clone(), schema);
        }
        Ok(self.avro_schemas[&key].clone())
    }

    fn read_avro_schema(&mut self, db: &str, url: &str) -> Result<Option<String>> {
        const MAX_BYTES: u64 = 16 << 20;
        if location::is_local(url) {
            let found = self.source.database(db)?.unwrap_or_default();
            if !found
                .text(database::LOCATION)
                .is_some_and(location::is_local)
            {
                tracing::warn!("the Avro schema {url} is not carried: {ON_ANOTHER_MACHINE}");
                return Ok(None);
            }
        }
        let (store, mut text) = (self.files.open(url)?, String::new());
        if !store
            .stat("")?
            .is_some_and(|entry| !entry.is_folder && entry.size <= MAX_BYTES)
        {
            tracing::warn!(
                "the Avro schema {url} is not carried: it is missing, or no such schema"
            );
            return Ok(None);
        }
        store
            .read("")?
            .take(MAX_BYTES)
            .read_to_string(&mut text)
            .map_err(failure)?;
        Ok(Some(text))
    }

    pub fn database(&mut self, name: &str, with_functions: bool) -> Result<DatabaseImage> {
        let mut definition = self.source.database(name)?;
        let home = definition
            .as_ref()
            .and_then(|db| db.text(database::LOCATION))
            .unwrap_or_default()
            .to_owned();
        if let Some(db) = &mut definition {
            let mut properties = db.properties(database::PROPERTIES);
            properties.retain(|key, _| !model::is_replicator_property(key));
            db.set(database::PROPERTIES, properties);
            db.retain(|id| {
                [
                    database::COMMENT,
                    database::LOCATION,
                    database::PROPERTIES,
                    database::OWNER,
                    database::OWNER_TYPE,
                ]
                .contains(&id)
            });
        }
        let found = if with_functions && definition.is_some() {
            self.source.functions(name)?
        } else {
            Vec::new()
        };
        let functions = found
            .into_iter()
            .map(|it| self.function(name, it, &home))
            .collect::<Result<Vec<_>>>()?;
        Ok(DatabaseImage {
            name: name.to_owned(),
            definition,
            functions: with_functions.then_some(functions),
        })
    }

    fn function(&self, db: &str, mut definition: Struct, home: &str) -> Result<FunctionImage> {
        let (mut kept, mut resources) = (Vec::new(), Vec::new());
        for mut resource in definition.take_children(function::RESOURCES) {
            if let Some(url) = resource
                .text(function::RESOURCE_URI)
                .filter(|url| location::is_file(url))
            {
                let url = location::resolve(url, home);
                let is_foreign = location::is_local(&url) && !location::is_local(home);
                let Some(folder) = (if is_foreign {
                    None
                } else {
                    self.files.single(&url)?
                }) else {
                    let reason = if is_foreign {
                        ON_ANOTHER_MACHINE
                    } else {
                        "it is missing"
                    };
                    let name = definition.text(function::NAME).unwrap_or_default();
                    tracing::warn!(
                        "the resource {url} of the function {db}.{name} is not carried: {reason}"
                    );
                    continue;
                };
                resource.set(function::RESOURCE_URI, url);
                resources.push(folder);
            }
            kept.push(resource);
        }
        Ok(FunctionImage {
            definition: definition.with(function::RESOURCES, Value::structs(kept)),
            resources,
        })
    }
}
