//! Removes the properties that would tie the target to the source, or let it answer queries from
//! the source's statistics.

use std::io::Read;

use txferry_core::Result;
use txferry_store::failure;

use super::{ON_ANOTHER_MACHINE, ObjectReader};
use crate::files::location;
use crate::model::{self, Layout};
use crate::thrift::{Properties, Struct};

const SCHEMA_URL: &str = "avro.schema.url";
const SCHEMA_LITERAL: &str = "avro.schema.literal";
/// Hive takes this value of either property to mean that it is not set.
const UNSET: &str = "none";

impl ObjectReader<'_> {
    /// Cleans the properties of a table or a partition, with those of its storage and its serde.
    pub fn clean_properties(
        &mut self,
        db: &str,
        layout: Layout,
        object: &mut Struct,
    ) -> Result<()> {
        let folder = layout.location(object).unwrap_or_default().to_owned();
        let mut outcome = Ok(());
        layout.edit_properties(object, |properties| {
            properties.retain(|key, _| !model::is_replicator_property(key));
            properties.remove("COLUMN_STATS_ACCURATE");
            if let Err(error) = self.inline_avro_schema(db, &folder, properties) {
                outcome = Err(error);
            }
        });
        outcome
    }

    /// Replaces the URL of an Avro schema file by the file's text.
    fn inline_avro_schema(
        &mut self,
        db: &str,
        folder: &str,
        properties: &mut Properties,
    ) -> Result<()> {
        let url = match properties.get(SCHEMA_URL) {
            Some(url) if url != UNSET && location::is_file(url) => location::resolve(url, folder),
            _ => return Ok(()),
        };
        properties.remove(SCHEMA_URL);
        if properties.get(SCHEMA_LITERAL).is_none_or(|it| it == UNSET)
            && let Some(schema) = self.avro_schema(db, &url)?
        {
            properties.insert(SCHEMA_LITERAL.to_owned(), schema);
        }
        Ok(())
    }

    /// Reads each schema once, since all partitions of a table often name the same one.
    fn avro_schema(&mut self, db: &str, url: &str) -> Result<Option<String>> {
        let key = (db.to_owned(), url.to_owned());
        if let Some(known) = self.avro_schemas.get(&key) {
            return Ok(known.clone());
        }
        let schema = self.read_avro_schema(db, url)?;
        self.avro_schemas.insert(key, schema.clone());
        Ok(schema)
    }

    fn read_avro_schema(&mut self, db: &str, url: &str) -> Result<Option<String>> {
        const MAX_BYTES: u64 = 16 << 20;
        if location::is_local(url) && !self.is_local_database(db)? {
            let warning = format!("the Avro schema {url} is not carried: {ON_ANOTHER_MACHINE}");
            self.files.warn_once(warning);
            return Ok(None);
        }
        let store = self.files.open(url)?;
        let entry = store.stat("")?;
        if entry.is_none_or(|entry| entry.is_folder || entry.size > MAX_BYTES) {
            self.files.warn_once(format!(
                "the Avro schema {url} is not carried: it is missing, or no such schema"
            ));
            return Ok(None);
        }
        let mut text = String::new();
        let mut input = store.read("")?.take(MAX_BYTES);
        input.read_to_string(&mut text).map_err(failure)?;
        Ok(Some(text))
    }
}
