//! Reads a database's own definition, and its functions.

use txferry_core::{ErrorKind, Result};

use super::{ON_ANOTHER_MACHINE, ObjectReader};
use crate::capture::history::DatabaseExtent;
use crate::files::location;
use crate::image::{DatabaseImage, Folder, FunctionImage};
use crate::model::{self, Grant, TableSelection, database, function};
use crate::thrift::{Struct, Value};

const KEPT_FIELDS: [i16; 5] = [
    database::COMMENT,
    database::LOCATION,
    database::PROPERTIES,
    database::OWNER,
    database::OWNER_TYPE,
];

impl ObjectReader<'_> {
    pub fn database(&mut self, name: &str, extent: DatabaseExtent) -> Result<DatabaseImage> {
        let mut definition = self.metastore.database(name)?;
        if let Some(db) = &mut definition {
            let mut properties = db.properties(database::PROPERTIES);
            properties.retain(|key, _| !model::is_replicator_property(key));
            db.set(database::PROPERTIES, properties);
            db.retain(|id| KEPT_FIELDS.contains(&id));
        }
        let functions = match (extent, &definition) {
            (DatabaseExtent::Definition, _) => None,
            (DatabaseExtent::WithFunctions, None) => Some(Vec::new()),
            (DatabaseExtent::WithFunctions, Some(db)) => {
                Some(self.functions(name, model::folder_of_database(db))?)
            }
        };
        let mut access = None;
        // The folder of `default` is the whole warehouse's.
        if let Some(db) = definition.as_ref().filter(|_| name != "default") {
            // If that folder cannot be reached, the tables in it say so.
            let folder = self.files.stat(model::folder_of_database(db));
            access = folder.ok().flatten().and_then(|folder| folder.access);
        }
        Ok(DatabaseImage {
            name: name.to_owned(),
            definition,
            functions,
            access,
        })
    }

    /// The grants on all that is carried. If the source refuses to list them, this warns.
    pub fn grants(&mut self, selection: &TableSelection) -> Result<Option<Vec<Grant>>> {
        let mut grants = match self.metastore.grants() {
            Err(error) if error.kind() == ErrorKind::Failed => {
                self.files
                    .warn_once(format!("grants are not carried: {error}"));
                return Ok(None);
            }
            outcome => outcome?,
        };
        grants.retain(|grant| selection.has_grant(grant));
        grants.sort_by_cached_key(Grant::to_string);
        Ok(Some(grants))
    }

    fn functions(&mut self, db: &str, db_folder: &str) -> Result<Vec<FunctionImage>> {
        let mut functions = Vec::new();
        for definition in self.metastore.functions(db)? {
            functions.push(self.function(db, db_folder, definition)?);
        }
        Ok(functions)
    }

    /// Lists a function's resources that are files, and removes those that are not carried.
    fn function(&self, db: &str, db_folder: &str, mut definition: Struct) -> Result<FunctionImage> {
        let name = format!("{db}.{}", model::name_of_function(&definition));
        let mut kept = Vec::new();
        let mut folders = Vec::new();
        for mut resource in definition.take_children(function::RESOURCES) {
            if let Some(url) = resource.text(function::RESOURCE_URI)
                && location::is_file(url)
            {
                let url = location::resolve(url, db_folder);
                let Some(folder) = self.resource(&name, &url, db_folder)? else {
                    continue;
                };
                resource.set(function::RESOURCE_URI, url);
                folders.push(folder);
            }
            kept.push(resource);
        }
        Ok(FunctionImage {
            definition: definition.with(function::RESOURCES, Value::structs(kept)),
            resources: folders,
        })
    }

    /// Lists a resource's file. If it is not carried, this warns and returns `None`.
    fn resource(&self, function: &str, url: &str, db_folder: &str) -> Result<Option<Folder>> {
        let reason = if location::is_local(url) && !location::is_local(db_folder) {
            ON_ANOTHER_MACHINE
        } else if let Some(folder) = self.files.list_single(url)? {
            return Ok(Some(folder));
        } else {
            "it is missing"
        };
        self.files.warn_once(format!(
            "the resource {url} of the function {function} is not carried: {reason}"
        ));
        Ok(None)
    }
}
