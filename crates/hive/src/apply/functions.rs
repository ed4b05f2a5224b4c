//! Gives a database its functions, with copies of their resources.

use txferry_core::Result;

use super::{Applier, adapt};
use crate::files::{FolderSync, SyncOutcome, location};
use crate::image::{FunctionImage, Repair, SyncLevel};
use crate::model::{self, Attributes};
use crate::thrift::Struct;

impl Applier<'_> {
    /// Leaves a database with exactly these functions. One that has changed is made anew.
    pub(super) fn define_functions(
        &mut self,
        db: &str,
        db_folder: &str,
        functions: &[FunctionImage],
    ) -> Result<()> {
        self.copy_resources(db_folder, functions)?;
        let wanted: Vec<Struct> = functions
            .iter()
            .map(|image| adapt::function(image, db, db_folder))
            .collect();
        let found = self.metastore.functions(db)?;
        for function in found.iter().filter(|it| !is_among(it, &wanted)) {
            let name = name_of(function);
            self.metastore.drop_function(db, &name)?;
            if wanted.iter().all(|other| name_of(other) != name) {
                self.delete_resources(db_folder, &name)?;
            }
        }
        for function in wanted.into_iter().filter(|it| !is_among(it, &found)) {
            self.metastore.create_function(function)?;
        }
        Ok(())
    }

    /// Each resource gets a numbered folder in its function's, since two may have the same name.
    fn copy_resources(&self, db_folder: &str, functions: &[FunctionImage]) -> Result<()> {
        let mut syncs = Vec::new();
        for image in functions {
            let home = adapt::function_folder(db_folder, &name_of(&image.definition));
            for (index, source) in image.resources.iter().enumerate() {
                let folder = location::join(&home, &index.to_string());
                syncs.push(FolderSync {
                    source,
                    target: self.files.open(&folder)?,
                    home: home.clone(),
                    level: SyncLevel::Mirror,
                    writes: None,
                    repair: Repair::None,
                    with_access: !self.checkpoint.no_permissions,
                    may_wait: false,
                });
            }
        }
        for outcome in self.files.sync(self.origin, &syncs)? {
            if let SyncOutcome::Unreadable(error) = outcome {
                return Err(error);
            }
        }
        Ok(())
    }

    fn delete_resources(&self, db_folder: &str, function: &str) -> Result<()> {
        let folder = adapt::function_folder(db_folder, function);
        self.files.delete(&folder, db_folder)?;
        let all_functions = location::join(db_folder, adapt::FUNCTIONS_FOLDER);
        self.files.delete_if_empty(&all_functions)
    }
}

fn name_of(function: &Struct) -> String {
    model::name_of_function(function).to_lowercase()
}

/// Whether a list has a function with the same name, class and resources.
fn is_among(function: &Struct, others: &[Struct]) -> bool {
    others.iter().any(|other| {
        name_of(other) == name_of(function)
            && Attributes::of_function(other) == Attributes::of_function(function)
    })
}
