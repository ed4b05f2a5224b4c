//! The flags of `run` and `load` that a target remembers.

use txferry_core::{Error, Result};

use crate::Hive;
use crate::apply::Checkpoint;
use crate::files::{Files, location};

/// Adds the command's flags to a checkpoint.
pub fn remember(hive: &Hive, files: &Files, checkpoint: &mut Checkpoint) -> Result<()> {
    checkpoint.no_permissions |= hive.no_permissions;
    if checkpoint.no_permissions {
        files.skip_acls();
    }
    for (old, new) in &hive.locations {
        let was_mapped = checkpoint.locations.leads_to(new);
        checkpoint.locations.add(old, new)?;
        if location::overlap(&location::resolve(old, new), new) && old.contains(":/") {
            return Err(Error::usage(format!(
                "--map-location: {old} and {new} are the same place"
            )));
        }
        // A sync deletes whatever the source's folder lacks.
        if !was_mapped && !hive.reconcile && !files.open(new)?.list("")?.is_empty() {
            return Err(Error::failed(format!("--map-location: {new} is not empty"))
                .with_note("nothing was changed")
                .with_help("give an empty folder, or run with --reconcile to make what is there equal to the source's"));
        }
    }
    Ok(())
}
