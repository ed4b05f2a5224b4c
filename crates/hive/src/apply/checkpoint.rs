//! Where a replication stands, kept on the target in the properties of an empty database,
//! `txferry_NAME`.
//!
//! One call replaces all of them, so a checkpoint is never half written. It has a database of its own
//! because it must outlive the replicated one, and because two replications may not share one
//! without losing each other's writes.

use std::fmt::Write;

use serde::{Deserialize, Serialize};
use txferry_core::{Error, Result};

use crate::image::Cursor;
use crate::model::names::TableSelection;
use crate::thrift::Properties;

const FORMAT: &str = "txferry.format";
const VERSION: u32 = 1;
/// A metastore's own database takes 4,000 characters for each.
const CHUNK_BYTES: usize = 3900;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    /// The identity of the source's metastore.
    pub source: String,
    pub selection: TableSelection,
    /// The position at which the bootstrap began.
    pub since: u64,
    /// Counts the bootstraps, whose tables are told apart by it.
    pub generation: u64,
    pub cursor: Cursor,
    /// The number and the token of the increment that was loaded last.
    pub increment: Option<(u64, String)>,
    pub events_read: u64,
    pub events_nullified: u64,
}

pub fn database_of(name: &str) -> String {
    format!("txferry_{name}")
}

impl Checkpoint {
    /// For a bootstrap, which takes the place of all that was copied `before`.
    pub fn new(
        source: String,
        selection: TableSelection,
        since: u64,
        before: Option<&Checkpoint>,
    ) -> Self {
        let cursor = Cursor::before_bootstrap(since);
        let (generation, events_read, events_nullified) = before.map_or((1, 0, 0), |it| {
            (it.generation + 1, it.events_read, it.events_nullified)
        });
        Self {
            source,
            selection,
            since,
            generation,
            cursor,
            increment: None,
            events_read,
            events_nullified,
        }
    }

    pub fn expect_source(&self, source: &str) -> Result<()> {
        (self.source == source).then_some(()).ok_or_else(|| {
            Error::failed("this replication was started from another source")
                .with_note("nothing was changed")
                .with_help("check --from or --in, or give this replication another --name")
        })
    }

    pub fn encode(&self) -> Properties {
        // In ASCII, since many a metastore's database has no other characters.
        let mut text = String::new();
        for unit in serde_json::json!(self).to_string().encode_utf16() {
            let _ = if (33..127).contains(&unit) {
                text.write_char(char::from(unit as u8))
            } else {
                write!(text, "\\u{unit:04x}")
            };
        }
        let chunks = text
            .as_bytes()
            .chunks(CHUNK_BYTES)
            .map(|chunk| String::from_utf8_lossy(chunk).into_owned());
        (0..)
            .map(chunk_key)
            .zip(chunks)
            .chain([(FORMAT.to_owned(), VERSION.to_string())])
            .collect()
    }

    pub fn decode(database: &str, properties: &Properties) -> Result<Self> {
        match properties.get(FORMAT).and_then(|version| version.parse::<u32>().ok()) {
            None => Err(Error::failed(format!("the target has a database {database} that txferry did not make"))
                .with_help("give this replication another --name")),
            Some(version) if version > VERSION => Err(Error::failed(format!(
                "{database} on the target has format version {version}, and this txferry reads up to version {VERSION}"
            ))
            .with_help("use the newer txferry that wrote it")),
            Some(_) => {
                let text: String =
                    (0..).map_while(|index| properties.get(&chunk_key(index)).map(String::as_str)).collect();
                serde_json::from_str(&text).map_err(|error| {
                    Error::failed(format!("the properties of {database} on the target are damaged: {error}"))
                        .with_help("drop that database and the copied tables, and start again")
                })
            }
        }
    }
}

fn chunk_key(index: usize) -> String {
    format!("txferry.state.{index}")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::image::{SyncExtent, SyncLevel};
    use crate::model::names::TableName;

    const VERSION_1: &str = r#"{"source":"u","selection":{"scope":{"include":[{"db":"d","table":null}],"exclude":[]},
        "target_db":null},"since":3,"generation":1,"increment":[2,"ab"],"events_read":5,"events_nullified":4,
        "cursor":{"position":9,"open":{"7":[[{"db":"d","table":"t"},2]]},"owes_everything":false,
        "owed":[[{"db":"d","table":"p"},{"all":"keep","partitions":{"k=1":"replace"},"constraints":false}]]}}"#;

    fn sample(version: &str) -> Result<Checkpoint> {
        Checkpoint::decode(
            "b",
            &[
                (FORMAT.to_owned(), version.to_owned()),
                (chunk_key(0), VERSION_1.to_owned()),
            ]
            .into(),
        )
    }

    #[test]
    fn version_1_is_read_and_a_newer_one_is_refused() {
        assert_eq!(
            sample("1").unwrap().cursor.open[&7],
            [(TableName::new("d", "t"), 2)]
        );
        assert!(sample("2").unwrap_err().to_string().contains("version 2"));
    }

    #[test]
    fn a_large_checkpoint_reads_back_from_short_ascii_properties() {
        let mut checkpoint = sample("1").unwrap();
        let partitions = [("k=é 😀".repeat(900), SyncLevel::Add)].into();
        checkpoint.cursor.owe(
            &TableName::new("d", "t"),
            &SyncExtent {
                partitions,
                ..SyncExtent::default()
            },
        );
        let properties = checkpoint.encode();
        assert!(
            properties
                .values()
                .all(|value| value.len() < 4000 && value.is_ascii())
        );
        assert_eq!(Checkpoint::decode("b", &properties).unwrap(), checkpoint);
    }
}
