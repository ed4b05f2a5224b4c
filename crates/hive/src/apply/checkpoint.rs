//! Where a replication stands, kept on the target in the properties of a database, `txferry_NAME`.
//!
//! One call replaces all of them, so a checkpoint is never half written. It has a database of its
//! own because it must outlive the replicated one, and because two replications could not share one
//! without losing each other's writes.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use txferry_core::{Error, Result};

use super::mapping::LocationMap;
use crate::image::{Cursor, is_default};
use crate::metastore::Metastore;
use crate::model::{CATALOG, TableSelection, database};
use crate::thrift::{Properties, Struct, fields};

const FORMAT: &str = "txferry.format";
const VERSION: u32 = 2;
const DATABASE_PREFIX: &str = "txferry_";
/// A metastore's own database takes 4,000 characters for each property.
const CHUNK_BYTES: usize = 3900;

/// All that a target remembers of a replication. It is stored as JSON, so its serde names may not
/// change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    /// The identity of the source's metastore.
    pub source: String,
    pub selection: TableSelection,
    /// The position at which the bootstrap began.
    #[serde(rename = "since")]
    pub bootstrap_position: u64,
    /// Counts the bootstraps. The stamps of tables hold it, so a bootstrap knows the older ones.
    pub generation: u64,
    pub cursor: Cursor,
    /// The number and the token of the increment that was loaded last.
    pub increment: Option<(u64, String)>,
    pub events_read: u64,
    pub events_nullified: u64,
    /// The target holds all that was committed before this time, in seconds since 1970.
    #[serde(default, skip_serializing_if = "is_default")]
    pub as_of: Option<u64>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub locations: LocationMap,
    /// Modes, owners, ACLs and grants are left to the target.
    #[serde(default, skip_serializing_if = "is_default")]
    pub no_permissions: bool,
    /// All who have had a grant on the source. The grants of any other are the target's own.
    #[serde(default, skip_serializing_if = "is_default")]
    pub grantees: BTreeSet<String>,
    /// The machine and the state folder of the last `run`, if that was to follow the source.
    #[serde(default, skip_serializing_if = "is_default")]
    pub follower: Option<String>,
}

impl Checkpoint {
    /// The checkpoint at the start of a bootstrap, which replaces all that was copied `before`. It
    /// keeps the map of locations.
    pub fn for_bootstrap(
        source: String,
        selection: TableSelection,
        position: u64,
        before: Option<&Checkpoint>,
    ) -> Self {
        Self {
            source,
            selection,
            bootstrap_position: position,
            generation: before.map_or(1, |before| before.generation + 1),
            cursor: Cursor::before_bootstrap(position),
            increment: None,
            events_read: before.map_or(0, |before| before.events_read),
            events_nullified: before.map_or(0, |before| before.events_nullified),
            as_of: None,
            locations: before
                .map(|before| before.locations.clone())
                .unwrap_or_default(),
            no_permissions: false,
            grantees: before
                .map(|before| before.grantees.clone())
                .unwrap_or_default(),
            follower: None,
        }
    }

    /// The checkpoints of all replications into a warehouse, each with its replication's name.
    pub fn all_in(warehouse: &mut Metastore) -> Result<Vec<(String, Self)>> {
        let mut all = Vec::new();
        for name in warehouse.database_names()? {
            if let Some(replication) = name.strip_prefix(DATABASE_PREFIX)
                && let Some(db) = warehouse.database(&name)?
                && let Ok(checkpoint) = Self::decode(&name, &db.properties(database::PROPERTIES))
            {
                all.push((replication.to_owned(), checkpoint));
            }
        }
        Ok(all)
    }

    /// Fails unless the replication was started from the metastore with this identity.
    pub fn expect_source(&self, source: &str) -> Result<()> {
        if self.source != source {
            return Err(
                Error::failed("this replication was started from another source")
                    .with_note("nothing was changed")
                    .with_help("check --from or --in, or give this replication another --name"),
            );
        }
        Ok(())
    }

    fn encode(&self) -> Properties {
        let text = escape_to_ascii(&serde_json::json!(self).to_string());
        let mut properties = Properties::from([(FORMAT.to_owned(), VERSION.to_string())]);
        for (index, chunk) in text.as_bytes().chunks(CHUNK_BYTES).enumerate() {
            let chunk = String::from_utf8_lossy(chunk).into_owned();
            properties.insert(chunk_key(index), chunk);
        }
        properties
    }

    fn decode(database: &str, properties: &Properties) -> Result<Self> {
        let Some(version) = properties.get(FORMAT).and_then(|it| it.parse().ok()) else {
            return Err(Error::failed(format!(
                "the target has a database {database} that txferry did not make"
            ))
            .with_help("give this replication another --name"));
        };
        if version > VERSION {
            let what = format!("{database} on the target");
            return Err(Error::newer_format(what, version, VERSION));
        }
        let chunks = (0..).map_while(|index| properties.get(&chunk_key(index)));
        let text: String = chunks.map(String::as_str).collect();
        serde_json::from_str(&text).map_err(|error| {
            Error::failed(format!(
                "the properties of {database} on the target are damaged: {error}"
            ))
            .with_help("drop that database with CASCADE, and run with --reconcile")
        })
    }
}

fn chunk_key(index: usize) -> String {
    format!("txferry.state.{index}")
}

/// The same JSON in visible ASCII, since many a metastore's database has no other characters.
fn escape_to_ascii(json: &str) -> String {
    let mut text = String::new();
    for unit in json.encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte) if byte.is_ascii_graphic() => text.push(byte.into()),
            _ => text += &format!("\\u{unit:04x}"),
        }
    }
    text
}

/// The database that holds one replication's checkpoint.
pub(super) struct CheckpointStore {
    name: String,
    /// The checkpoint and the database's definition, as they were last read or saved.
    stored: Option<(Checkpoint, Struct)>,
}

impl CheckpointStore {
    pub fn new(replication: &str) -> Self {
        Self {
            name: format!("{DATABASE_PREFIX}{replication}"),
            stored: None,
        }
    }

    pub fn database_name(&self) -> &str {
        &self.name
    }

    pub fn checkpoint(&self) -> Option<&Checkpoint> {
        let (checkpoint, _) = self.stored.as_ref()?;
        Some(checkpoint)
    }

    /// The database's folder, once it has been read.
    pub fn folder(&self) -> Option<&str> {
        let (_, db) = self.stored.as_ref()?;
        db.text(database::LOCATION)
    }

    pub fn is_outdated(&self) -> bool {
        let format = self
            .stored
            .as_ref()
            .and_then(|(_, db)| db.property(database::PROPERTIES, FORMAT));
        format.is_some_and(|format| format != VERSION.to_string())
    }

    pub fn read(&mut self, target: &mut Metastore) -> Result<()> {
        self.stored = match target.database(&self.name)? {
            Some(db) => {
                let properties = db.properties(database::PROPERTIES);
                Some((Checkpoint::decode(&self.name, &properties)?, db))
            }
            None => None,
        };
        Ok(())
    }

    pub fn save(&mut self, target: &mut Metastore, checkpoint: &Checkpoint) -> Result<()> {
        const COMMENT: &str = "Where a replication by txferry stands. `txferry drop` removes it.";
        let mut db = match &self.stored {
            Some((_, db)) => db.clone(),
            None => fields!(
                database::NAME => &self.name,
                database::COMMENT => COMMENT,
                database::CATALOG => CATALOG,
            ),
        };
        db.set(database::PROPERTIES, checkpoint.encode());
        if self.stored.is_some() {
            target.alter_database(&self.name, db.clone())?;
        } else {
            target.create_database(db.clone())?;
        }
        self.stored = Some((checkpoint.clone(), db));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::image::{SyncExtent, SyncLevel};
    use crate::model::TableName;

    const VERSION_1: &str = r#"{
        "source": "u",
        "selection": {
            "scope": {"include": [{"db": "d", "table": null}], "exclude": []},
            "target_db": null
        },
        "since": 3, "generation": 1, "increment": [2, "ab"],
        "events_read": 5, "events_nullified": 4,
        "cursor": {
            "position": 9,
            "open": {"7": [[{"db": "d", "table": "t"}, 2]]},
            "owes_everything": false,
            "owed": [[
                {"db": "d", "table": "p"},
                {"all": "keep", "partitions": {"k=1": "replace"}, "constraints": false}
            ]]
        }
    }"#;

    const VERSION_2: &str = r#"{
        "source": "u",
        "selection": {
            "scope": {"include": [{"db": "d*", "table": null, "is_pattern": true}], "exclude": []},
            "target_db": null,
            "numbered": [{"db": "d", "table": "t"}, {"db": "d*", "table": null, "is_pattern": true}]
        },
        "since": 3, "generation": 2, "increment": null, "events_read": 5, "events_nullified": 4,
        "as_of": 1798600000, "locations": {"/lake": "s3a://new/lake"}, "no_permissions": true,
        "grantees": ["the role readers"], "follower": "host:/var/lib/txferry/d",
        "cursor": {
            "position": 9,
            "open": {"7": [[{"db": "d", "table": "t"}, 2]]},
            "owes_everything": true,
            "owed": [[
                {"db": "d", "table": "p"},
                {"all": "mirror", "partitions": {}, "constraints": true, "statistics": true, "repair": "bytes"}
            ]],
            "sweep": {
                "after": {"db": "d", "table": "t"}, "views": [{"db": "d", "table": "m"}],
                "copied": {"include": [{"db": "d", "table": "t"}], "exclude": []}, "repair": "takeover"
            },
            "written": [[7, {"db": "d", "table": "t"}, ["k=1"]]],
            "growing": [[{"db": "d", "table": "t"}, {"all": "add", "partitions": {}, "constraints": false}]],
            "unread": [{
                "table": {"db": "d", "table": "e"}, "partition": "k=2",
                "reason": "it is archived", "remedy": null, "repair": "gap"
            }]
        }
    }"#;

    fn sample(version: &str) -> Result<Checkpoint> {
        let properties = Properties::from([
            (FORMAT.to_owned(), version.to_owned()),
            (chunk_key(0), VERSION_1.to_owned()),
        ]);
        Checkpoint::decode("b", &properties)
    }

    #[test]
    fn version_1_is_read_and_a_newer_one_is_refused() {
        let checkpoint = sample("1").unwrap();
        assert_eq!(checkpoint.cursor.open[&7], [(TableName::new("d", "t"), 2)]);
        assert!(sample("3").unwrap_err().to_string().contains("version 3"));
    }

    #[test]
    fn each_version_is_read_whole_and_written_with_its_own_names() {
        for text in [VERSION_1, VERSION_2] {
            let stored: serde_json::Value = serde_json::from_str(text).unwrap();
            let read: Checkpoint = serde_json::from_str(text).unwrap();
            assert_eq!(serde_json::json!(read), stored);
        }
    }

    #[test]
    fn a_large_checkpoint_reads_back_from_short_ascii_properties() {
        let mut checkpoint = sample("1").unwrap();
        let extent = SyncExtent::of(Some(&"k=é 😀".repeat(900)), SyncLevel::Add);
        checkpoint
            .cursor
            .add_pending(&TableName::new("d", "t"), &extent);
        let properties = checkpoint.encode();
        for value in properties.values() {
            assert!(value.len() < 4000 && value.is_ascii());
        }
        assert_eq!(Checkpoint::decode("b", &properties).unwrap(), checkpoint);
    }
}
