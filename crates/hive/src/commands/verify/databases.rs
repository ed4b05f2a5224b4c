//! Compares a database's own definition, and its functions.

use txferry_core::Result;

use super::folders;
use super::{Found, ONLY_ON_SOURCE, ONLY_ON_TARGET, Verifier, match_up};
use crate::apply::adapt;
use crate::capture::{DatabaseExtent, ObjectReader};
use crate::files::location;
use crate::image::{DatabaseImage, FunctionImage};
use crate::metastore::Metastore;
use crate::model::{self, Attributes, TxnSnapshot};

impl Verifier<'_> {
    /// Says in words how a database differs. Unless a policy covers all of it, it need only exist.
    pub(super) fn database(&mut self, db: &str) -> Result<Vec<String>> {
        let extent = DatabaseExtent::carried(self.selection, db);
        let files = self.files;
        let read = |metastore: &mut Metastore, name| {
            ObjectReader::new(metastore, files, TxnSnapshot::default()).database(name, extent)
        };
        let source = read(&mut self.source, db)?;
        let target = read(&mut self.target.metastore, self.selection.db_on_target(db))?;
        self.source_folders.extend(
            source
                .definition
                .iter()
                .map(|it| model::folder_of_database(it).to_owned()),
        );
        let (source_db, target_db) = match (&source.definition, &target.definition) {
            (Some(source), Some(target)) if self.selection.has_all_of(db) => (source, target),
            (Some(_), None) => return Ok(vec![ONLY_ON_SOURCE.to_owned()]),
            (None, Some(_)) => return Ok(vec![ONLY_ON_TARGET.to_owned()]),
            _ => return Ok(Vec::new()),
        };
        let mut details =
            Attributes::of_database(source_db).differences(&Attributes::of_database(target_db));
        let target_folder = location::resolve(model::folder_of_database(target_db), "");
        for (name, found) in match_up(functions_of(&source), functions_of(&target)) {
            let differences = match found {
                Found::Both(on_source, on_target) => {
                    self.function(on_source, on_target, &target.name, &target_folder)?
                }
                Found::SourceOnly => vec![ONLY_ON_SOURCE.to_owned()],
                Found::TargetOnly => vec![ONLY_ON_TARGET.to_owned()],
            };
            for detail in differences {
                details.push(format!("the function {name}: {detail}"));
            }
        }
        Ok(details)
    }

    fn function(
        &self,
        source: &FunctionImage,
        target: &FunctionImage,
        target_db: &str,
        target_db_folder: &str,
    ) -> Result<Vec<String>> {
        let wanted = Attributes::of_function(&adapt::function(source, target_db, target_db_folder));
        let mut details = wanted.differences(&Attributes::of_function(&target.definition));
        for (source, target) in source.resources.iter().zip(&target.resources) {
            details.extend(folders::compare(self.files, source, target, None)?);
        }
        Ok(details)
    }
}

fn functions_of(db: &DatabaseImage) -> impl Iterator<Item = (&str, &FunctionImage)> {
    let functions = db.functions.as_deref().unwrap_or_default().iter();
    functions.map(|function| (model::name_of_function(&function.definition), function))
}
