//! Creates and alters the tables of an image, once they have their names.

use std::collections::BTreeMap;

use txferry_core::{Error, ErrorKind, Result};

use super::txn_map::TxnMap;
use super::{Applier, adapt};
use crate::files::location;
use crate::files::sync::FileOrigin;
use crate::image::{SyncExtent, SyncLevel, TableContent, TableImage};
use crate::model::names::TableName;
use crate::model::{self, Constraint, EXTERNAL, MATERIALIZED_VIEW, TABLE, database, table};
use crate::thrift::Struct;

/// A table that is defined on the target as its image says.
pub(super) struct Defined<'a> {
    pub image: &'a TableImage,
    pub content: &'a TableContent,
    /// On the target.
    pub name: TableName,
    pub folder: Option<String>,
    pub is_new: bool,
    /// The least level of each of its parts.
    pub floor: SyncLevel,
    /// What it had on the target before it was made anew, where the image does not say.
    pub old_constraints: Option<Vec<Constraint>>,
}

impl<'a> Applier<'a> {
    pub(super) fn define_tables(
        &mut self,
        mut found: BTreeMap<usize, Struct>,
        txns: Option<&TxnMap>,
    ) -> Result<Vec<Defined<'a>>> {
        let image = self.image;
        let mut tables: Vec<_> = image
            .tables
            .iter()
            .enumerate()
            .filter_map(|(at, it)| Some((at, it, it.content.as_ref()?)))
            .collect();
        tables.sort_by_cached_key(|(_, _, content)| {
            model::is_type(&content.definition.unpack(), MATERIALIZED_VIEW)
        });
        let written = tables.iter().filter(|(at, ..)| found.contains_key(at));
        let written: Vec<_> = written
            .filter_map(|(_, it, content)| Some((&it.name, content.writes.as_ref()?)))
            .collect();
        let lost = txns
            .map(|txns| txns.lost_writes(self.metastore, &written, image))
            .transpose()?
            .unwrap_or_default();
        let mut defined = Vec::new();
        for (index, table, content) in tables {
            let outcome = self.define_table(
                table,
                content,
                found.remove(&index),
                lost.contains(&table.name),
            );
            defined.extend(
                outcome.map_err(|error| error.context(format!("cannot load {}", table.name)))?,
            );
        }
        Ok(defined)
    }

    fn define_table(
        &mut self,
        image: &'a TableImage,
        content: &'a TableContent,
        found: Option<Struct>,
        has_lost_writes: bool,
    ) -> Result<Option<Defined<'a>>> {
        let is_owed = |(name, want): &(TableName, SyncExtent)| {
            Some(name) == image.origin.as_ref() && want.all >= SyncLevel::Mirror
        };
        let floor = if content.is_complete && self.checkpoint.cursor.owed.iter().any(is_owed) {
            SyncLevel::Mirror
        } else {
            SyncLevel::Keep
        };
        let name = self.on_target(&image.name);
        let mut defined = Defined {
            image,
            content,
            name,
            folder: None,
            is_new: false,
            floor,
            old_constraints: None,
        };
        if let Some(found) = &found {
            defined.folder = self.own_folder(found, content)?;
            if !has_lost_writes && self.alter(&defined, found)? {
                return Ok(Some(defined));
            }
        }
        if !content.is_complete {
            self.next.owe(&image.name, &SyncExtent::whole());
            return Ok(None);
        }
        // Should the load be cut off, the next one must know that this table is not just short of
        // the batch.
        let is_expected = self.image.is_bootstrap || floor == SyncLevel::Mirror;
        if let Some(origin) = image.origin.as_ref().filter(|_| !is_expected) {
            self.checkpoint.cursor.owe(origin, &SyncExtent::whole());
            self.save_checkpoint()?;
        }
        match found {
            // Only a drop makes Hive forget a table's write ids, and in Hive 4 only one that takes
            // the files too.
            Some(found) if has_lost_writes => {
                tracing::warn!(
                    "a transaction on {} was aborted on the target alone, so the table is made anew",
                    defined.name
                );
                defined.old_constraints = Some(self.metastore.constraints(&defined.name)?);
                let with_files = self.metastore.is_hive4()?;
                self.metastore
                    .drop_table(&model::name_of(&found), with_files)?;
            }
            Some(found) => {
                self.drop_table(&found)?;
                defined.folder = None;
            }
            None => {}
        }
        (defined.is_new, defined.floor) = (true, SyncLevel::Mirror);
        self.create(&mut defined)?;
        Ok(Some(defined))
    }

    /// A table's folder, once it is certain that it is neither someone else's nor the source's.
    fn own_folder(&mut self, found: &Struct, content: &TableContent) -> Result<Option<String>> {
        let Some(folder) = TABLE.location(found) else {
            return Ok(None);
        };
        self.home_of(found)?;
        let definition = content.definition.unpack();
        let parts = content
            .parts
            .iter()
            .flat_map(|part| &part.folder)
            .map(|it| it.location.as_str());
        let mut sources = TABLE
            .location(&definition)
            .into_iter()
            .chain(parts)
            .filter(|_| matches!(self.supply, FileOrigin::Source));
        match sources.find(|source| location::overlap(source, folder)) {
            Some(source) => Err(same_place(source, folder)),
            None => Ok(Some(folder.to_owned())),
        }
    }

    fn wanted(&mut self, table: &Defined<'_>) -> Result<Struct> {
        let (selection, is_hive4) = (&self.checkpoint.selection, self.metastore.is_hive4()?);
        let mut wanted = adapt::table(
            table.content.definition.unpack(),
            selection,
            table.folder.as_deref(),
            is_hive4,
        );
        self.stamp(&mut wanted, self.position_of(table.image));
        Ok(wanted)
    }

    /// False if the target will not make the table transactional, which it then has to be created
    /// as.
    fn alter(&mut self, table: &Defined<'_>, found: &Struct) -> Result<bool> {
        let mut wanted = self.wanted(table)?;
        if TABLE
            .attributes(&wanted)
            .are_met_by(&TABLE.attributes(found))
        {
            return Ok(true);
        }
        let mut properties = wanted.properties(table::PROPERTIES);
        properties.extend(
            found
                .properties(table::PROPERTIES)
                .into_iter()
                .filter(|(key, _)| model::is_replicator_property(key)),
        );
        wanted.set(table::PROPERTIES, properties);
        if TABLE.columns(&wanted) != TABLE.columns(found) {
            self.metastore.allow_any_change_of_type()?;
        }
        let is_conversion = model::is_transactional(&wanted) != model::is_transactional(found);
        match self.metastore.alter_table(&table.name, wanted) {
            Err(error)
                if is_conversion && error.kind() == ErrorKind::Failed && error.code().is_some() =>
            {
                tracing::warn!("{error}; {} is made anew", table.name);
                Ok(false)
            }
            outcome => outcome.map(|()| true),
        }
    }

    fn create(&mut self, table: &mut Defined<'_>) -> Result<()> {
        let definition = table.content.definition.unpack();
        let is_placed_by_target =
            model::is_transactional(&definition) && self.metastore.is_hive4()?;
        if table.folder.is_none() && TABLE.location(&definition).is_some() && !is_placed_by_target {
            let db = self.existing_database(&table.name.db)?;
            let usual = location::join(
                db.text(database::LOCATION).unwrap_or_default(),
                &table.name.folder(),
            );
            // An external table keeps its folder through a rename, so it gets one that no later
            // table would choose.
            let is_usual = !model::is_type(&definition, EXTERNAL) && !self.files.exists(&usual)?;
            let unique = format!(
                "{usual}-{}-{}",
                self.checkpoint.generation,
                self.position_of(table.image)
            );
            table.folder = Some(if is_usual { usual } else { unique });
        }
        let wanted = self.wanted(table)?;
        if table.folder.is_some() {
            self.own_folder(&wanted, table.content)?;
        }
        self.metastore.create_table(wanted)?;
        if table.folder.is_none() && TABLE.location(&definition).is_some() {
            let found = self.read_back(&table.name)?;
            table.folder = self.own_folder(&found, table.content)?;
        }
        Ok(())
    }
}

pub(super) fn same_place(source: &str, target: &str) -> Error {
    Error::failed(format!(
        "the source's {source} and the target's {target} are the same place"
    ))
    .with_note("nothing there was changed")
    .with_help("check --from and --to, or copy into another database with --target-db")
}
