//! What a notification says beyond the names of its objects. Only listings need that.

use std::collections::{BTreeMap, BTreeSet};

use txferry_core::{Result, Scope};

use super::message::Message;
use crate::image::acid::AcidFolder;
use crate::metastore::Notification;
use crate::model::{self, Layout, PARTITION, TABLE, database, table};
use crate::thrift::{Struct, json};

/// What an ALTER has changed of a table or a partition, beside its statistics and its owner.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Altered {
    #[default]
    Nothing,
    /// The keys of properties that have no bearing on how its files are read.
    Properties(BTreeSet<String>),
    More,
}

#[derive(Clone, Debug, Default)]
pub struct Details {
    /// Hive's word, such as `VIRTUAL_VIEW`.
    pub table_type: Option<String>,
    pub is_transactional: bool,
    pub is_partitioned: bool,
    /// That of the table or the database.
    pub location: Option<String>,
    pub partition_locations: BTreeMap<String, String>,
    /// Its files are those of an `INSERT OVERWRITE` into a transactional table.
    pub writes_base: bool,
    pub altered: Altered,
}

impl Details {
    pub fn of(event: &Notification, scope: &Scope) -> Result<Self> {
        let message = Message::parse(event, scope)?;
        let object = |key: &str| message.object(key).ok();
        let Some(table) = object("tableObjAfterJson").or(object("tableObjJson")) else {
            let db = object("dbJson").or(object("dbObjAfterJson"));
            return Ok(Self {
                location: db.and_then(|db| db.text(database::LOCATION).map(str::to_owned)),
                ..Self::default()
            });
        };
        let texts = |key| message.list(key).iter().filter_map(|text| text.as_str());
        let partitions = ["partitionObjAfterJson", "ptnObjJson", "partitionObjJson"]
            .into_iter()
            .filter_map(object)
            .chain(texts("partitionListJson").filter_map(|text| json::decode(text).ok()));
        let locate = |partition: Struct| {
            let location = PARTITION.location(&partition)?.to_owned();
            Some((model::name_of_partition(&table, &partition), location))
        };
        let mut folders = texts("files")
            .flat_map(|file| file.split(['/', '#']))
            .filter_map(AcidFolder::parse);
        let altered = match (
            object("tableObjBeforeJson"),
            object("partitionObjBeforeJson").zip(object("partitionObjAfterJson")),
        ) {
            (Some(before), _) => altered(TABLE, &before, &table),
            (_, Some((before, after))) => altered(PARTITION, &before, &after),
            _ => Altered::Nothing,
        };
        Ok(Self {
            table_type: table.text(table::TYPE).map(str::to_owned),
            is_transactional: model::is_transactional(&table),
            is_partitioned: model::is_partitioned(&table),
            location: TABLE.location(&table).map(str::to_owned),
            partition_locations: partitions.filter_map(locate).collect(),
            writes_base: model::is_transactional(&table) && folders.any(|it| it.is_base()),
            altered,
        })
    }
}

fn altered(layout: Layout, before: &Struct, after: &Struct) -> Altered {
    const DECIDE_READING: [&str; 4] = ["transactional", "bucketing_", "avro.", "storage_handler"];
    let (before, after) = (layout.attributes(before), layout.attributes(after));
    let mut keys = BTreeSet::new();
    for name in before.differing(&after) {
        match name.strip_prefix("property ") {
            None if name == "owner" => {}
            Some("last_modified_by" | "last_modified_time") => {}
            Some(key) if !DECIDE_READING.iter().any(|start| key.starts_with(start)) => {
                keys.insert(key.to_owned());
            }
            _ => return Altered::More,
        }
    }
    if keys.is_empty() {
        Altered::Nothing
    } else {
        Altered::Properties(keys)
    }
}
