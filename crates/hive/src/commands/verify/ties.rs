//! Looks for anything of a target's table that leads into the source. It uses none of the code that
//! adapts definitions, so it also finds what that code has missed.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};

use txferry_core::Result;
use txferry_store::failure;

use super::Verifier;
use crate::files::location;
use crate::image::{Content, Folder, TableContent};
use crate::metastore::BATCH;
use crate::model::{self, TABLE, TableName, table};
use crate::thrift::{Struct, Value};

impl Verifier<'_> {
    /// Says in words what leads into the source's folders, or out of the table's own. `name` is the
    /// target's.
    pub(super) fn ties(
        &mut self,
        name: &TableName,
        source: &TableContent,
        target: Option<&TableContent>,
    ) -> Result<Vec<String>> {
        let metastore = &mut self.target.metastore;
        let Some(mut table) = metastore.tables([name])?.remove(name) else {
            return Ok(Vec::new());
        };
        let db = metastore.database(&name.db)?.unwrap_or_default();
        let home = model::folder_of_database(&db);
        let definition = source.definition.unpack();
        let own = source
            .parts
            .iter()
            .filter_map(|it| Some(it.folder.as_ref()?.location.as_str()));
        // One warehouse may be both ends, with the target's database in a folder of the source's.
        let databases = self.source_folders.iter().map(String::as_str);
        let databases = databases.filter(|folder| location::within(home, folder).is_none());
        let mut forbidden =
            Vec::from_iter(TABLE.location(&definition).into_iter().chain(databases));
        for folder in own {
            if !forbidden
                .iter()
                .any(|it| location::within(folder, it).is_some())
            {
                forbidden.push(folder);
            }
        }

        let mut urls = BTreeSet::new();
        let is_partitioned = model::is_partitioned(&table);
        table.retain(|id| [table::STORAGE, table::PROPERTIES].contains(&id));
        urls_in_struct(&table, &mut urls);
        if is_partitioned {
            for names in metastore.partition_names(name)?.chunks(BATCH) {
                metastore
                    .partitions(name, names)?
                    .iter()
                    .for_each(|it| urls_in_struct(it, &mut urls));
            }
        }
        urls.retain(|url| {
            forbidden
                .iter()
                .any(|folder| location::within(url, folder).is_some())
        });
        let mut details = Vec::from_iter(
            urls.iter()
                .map(|url| format!("it points into the source: {url}")),
        );
        for folder in target
            .iter()
            .flat_map(|it| &it.parts)
            .filter_map(|it| it.folder.as_ref())
        {
            details.extend(self.first_way_out(folder)?);
        }
        Ok(details)
    }

    /// A file that makes readers go outside its folder.
    fn first_way_out(&self, folder: &Folder) -> Result<Option<String>> {
        for file in &folder.files {
            let leads_out = match file.content.as_deref() {
                Some(Content::At(url)) if !location::is_same(url, &folder.location) => {
                    return Ok(Some(format!("a link on the target leads to {url}")));
                }
                Some(Content::Text(pieces)) => pieces.iter().any(|piece| piece.contains(":/")),
                _ if file.name.starts_with("_delta_log/") && file.name.ends_with(".json") => {
                    let mut lines = BufReader::new(self.files.read(folder, file)?).lines();
                    let found = lines.find(|line| line.as_deref().map_or(true, adds_full_path));
                    found.transpose().map_err(failure)?.is_some()
                }
                _ => false,
            };
            if leads_out {
                return Ok(Some(format!(
                    "the file {} on the target names files outside its table",
                    file.name
                )));
            }
        }
        Ok(None)
    }
}

/// Whether a line of Delta's log adds a file by its full path, as that of a shallow clone does.
fn adds_full_path(line: &str) -> bool {
    let action: serde_json::Value = serde_json::from_str(line).unwrap_or_default();
    action["add"]["path"]
        .as_str()
        .is_some_and(|path| path.starts_with('/') || path.contains(":/"))
}

fn urls_in_struct(fields: &Struct, urls: &mut BTreeSet<String>) {
    for (_, value) in fields.fields() {
        urls_in(value, urls);
    }
}

fn urls_in(value: &Value, urls: &mut BTreeSet<String>) {
    match value {
        Value::Struct(fields) => urls_in_struct(fields, urls),
        Value::List(_, items) | Value::Set(_, items) => {
            items.iter().for_each(|it| urls_in(it, urls))
        }
        Value::Map(_, _, entries) => entries.iter().for_each(|(_, it)| urls_in(it, urls)),
        _ => {
            let words = value
                .as_text()
                .into_iter()
                .flat_map(|text| text.split([',', '"']));
            urls.extend(words.filter(|word| word.contains(":/")).map(str::to_owned));
        }
    }
}
