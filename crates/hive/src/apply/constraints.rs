//! Gives tables their constraints. Names are shared by a whole metastore, so all that go are
//! dropped first.

use txferry_core::Result;

use super::tables::Defined;
use super::{Applier, adapt};
use crate::model::Constraint;

impl Applier<'_> {
    pub(super) fn define_constraints(&mut self, tables: &[Defined<'_>]) -> Result<()> {
        let (mut extra, mut missing) = (Vec::<Constraint>::new(), Vec::new());
        for table in tables {
            let selection = &self.checkpoint.selection;
            let wanted: Vec<Constraint> = match (&table.content.constraints, &table.old_constraints)
            {
                (Some(all), _) => {
                    let left = all.iter().filter(|it| {
                        it.table == table.image.name && !adapt::is_carried(it, selection)
                    });
                    left.for_each(|it| {
                        tracing::warn!(
                            "the foreign key {} of {} is not carried: it leads out of the policy",
                            it.name,
                            it.table
                        )
                    });
                    all.iter()
                        .filter_map(|it| adapt::constraint(it, selection))
                        .collect()
                }
                (None, Some(old)) => old.clone(),
                (None, None) => continue,
            };
            let found = if table.is_new {
                Vec::new()
            } else {
                self.metastore.constraints(&table.name)?
            };
            // A foreign key of someone else's table on the target is not this replication's to
            // drop.
            let is_ours =
                |it: &&Constraint| adapt::is_replicated(&it.table, &self.checkpoint.selection);
            extra.extend(
                found
                    .iter()
                    .filter(is_ours)
                    .filter(|it| !wanted.contains(it))
                    .cloned(),
            );
            missing.extend(wanted.into_iter().filter(|it| !found.contains(it)));
        }
        for constraints in [&mut extra, &mut missing] {
            constraints
                .sort_by(|a, b| (a.kind, &a.table, &a.name).cmp(&(b.kind, &b.table, &b.name)));
            constraints.dedup();
        }
        extra
            .iter()
            .rev()
            .try_for_each(|constraint| self.metastore.drop_constraint(constraint))?;
        for constraint in missing {
            // Its other table is newer than this batch, and will bring it along.
            if let Some(parent) = constraint
                .parent
                .as_ref()
                .filter(|parent| **parent != constraint.table)
                && self.metastore.tables([parent, &constraint.table])?.len() < 2
            {
                continue;
            }
            match self.metastore.add_constraint(&constraint) {
                Err(error)
                    if error.to_string().contains("already exists")
                        || (constraint.parent.is_some() && error.code().is_some()) =>
                {
                    tracing::warn!(
                        "the constraint {} of {} is not carried: {error}",
                        constraint.name,
                        constraint.table
                    );
                }
                outcome => outcome?,
            }
        }
        Ok(())
    }
}
