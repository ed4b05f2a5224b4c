//! Gives the replicated databases and tables the grants that they have on the source.

use std::collections::BTreeMap;

use txferry_core::{Error, ErrorKind, Result};

use super::Applier;
use crate::metastore::{BATCH, GrantChange};
use crate::model::Grant;

impl Applier<'_> {
    /// One who has never had a grant on the source keeps theirs on the target.
    pub(super) fn define_grants(&mut self) -> Result<()> {
        let Some(on_source) = self
            .image
            .grants
            .as_ref()
            .filter(|_| !self.checkpoint.no_permissions)
        else {
            return Ok(());
        };
        self.checkpoint
            .grantees
            .extend(on_source.iter().map(Grant::grantee));
        if self.checkpoint.grantees.is_empty() {
            return Ok(());
        }
        let selection = self.selection;
        let mut missing = BTreeMap::new();
        for grant in on_source {
            let wanted = grant.in_database(selection.db_on_target(grant.db().unwrap_or_default()));
            missing.insert(wanted.to_string(), wanted);
        }
        let mut extra = match self.metastore.grants() {
            Ok(found) => found,
            Err(error) => return self.warn_of_refusal("grants are not carried", error),
        };
        extra.retain(|grant| {
            let db = grant.db().and_then(|db| selection.db_on_source(db));
            db.is_some_and(|db| selection.has_grant(&grant.in_database(db)))
                && missing.remove(&grant.to_string()).is_none()
                && self.checkpoint.grantees.contains(&grant.grantee())
        });
        self.change_grants(GrantChange::Revoke, extra)?;
        self.change_grants(GrantChange::Grant, missing.into_values().collect())
    }

    /// Passes over the grants on tables that are not this replication's.
    fn change_grants(&mut self, change: GrantChange, grants: Vec<Grant>) -> Result<()> {
        for grants in grants.chunks(BATCH) {
            let names = Vec::from_iter(grants.iter().filter_map(Grant::table));
            let mut tables = self.metastore.tables(&names)?;
            tables.retain(|name, table| {
                self.current_stamp(table).is_some() && !self.is_skipped(name)
            });
            let is_due = |grant: &&Grant| grant.table().is_none_or(|it| tables.contains_key(&it));
            let due = Vec::from_iter(grants.iter().filter(is_due));
            if due.is_empty() || self.metastore.change_grants(change, &due).is_ok() {
                continue;
            }
            for grant in due {
                if let Err(error) = self.metastore.change_grants(change, &[grant]) {
                    self.warn_of_refusal(
                        &format!("a change of the grant {grant} is not carried"),
                        error,
                    )?;
                }
            }
        }
        Ok(())
    }

    /// Goes on after the target has refused something that no row depends on.
    pub(super) fn warn_of_refusal(&self, loss: &str, error: Error) -> Result<()> {
        if error.kind() != ErrorKind::Failed {
            return Err(error);
        }
        self.files.warn_once(format!("{loss}: {error}"));
        Ok(())
    }
}
