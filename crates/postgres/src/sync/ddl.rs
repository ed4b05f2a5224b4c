//! Runs the DDL of a copy, and the steps that reconcile a schema.

use std::collections::BTreeSet;

use txferry_core::{ObjectId, Result};
use txferry_pgschema::{Completion, Ddl, Reconciler, Schema, Settings, install};
use txferry_pgwire::Conn;
use txferry_stream::setup::Setup;

use crate::apply::refusal::schema_error;
use crate::apply::sandbox;
use crate::state::made_roles;

/// A transaction holds a lock for each object that it makes or drops, and the server has room for
/// only so many locks.
pub const STATEMENTS_PER_TRANSACTION: usize = 100;

/// Cuts DDL into transactions. One object's statements stay together, so that no other session
/// finds it owned by txferry's role.
pub fn transactions(statements: &[Ddl]) -> impl Iterator<Item = &[Ddl]> {
    let mut rest = statements;
    std::iter::from_fn(move || {
        let may_end_before =
            |at: &usize| rest[*at].object.is_none() || rest[*at].object != rest[at - 1].object;
        let end = (STATEMENTS_PER_TRANSACTION..rest.len()).find(may_end_before);
        let (chunk, later) = rest.split_at(end.unwrap_or(rest.len()));
        rest = later;
        (!chunk.is_empty()).then_some(chunk)
    })
}

/// Runs DDL, and logs the warnings that it raises. Outside a transaction, several statements
/// commit together.
pub fn run(conn: &mut Conn, statements: &[Ddl]) -> Result<()> {
    for chunk in transactions(statements) {
        for ddl in chunk {
            conn.queue(&ddl.sql, &[])?;
        }
        if chunk.iter().any(|ddl| sandbox::may_open(&ddl.sql)) {
            conn.queue(&sandbox::CLOSE, &[])?;
        }
        conn.finish()
            .map_err(|failure| match chunk.get(failure.index) {
                Some(ddl) => schema_error(failure.error, ddl),
                None => failure.error,
            })?;
        for warning in conn.take_warnings() {
            tracing::warn!("{warning}");
        }
    }
    Ok(())
}

/// If roles are carried, makes those that the schemas name and the target lacks.
pub fn make_roles(conn: &mut Conn, setup: &Setup, schemas: &[&Schema]) -> Result<()> {
    if !setup.carries_roles || setup.rows_only {
        return Ok(());
    }
    let roles = schemas.iter().flat_map(|schema| schema.roles_needed());
    run(
        conn,
        made_roles::stand_ins(setup, &roles.collect()).as_slice(),
    )
}

/// All that the target has, under its own identities.
pub fn read_target(conn: &mut Conn) -> Result<Schema> {
    let settings = Settings {
        source_version: conn.version(),
        target_version: conn.version(),
        ..Settings::default()
    };
    Ok(Schema::new(install::read_with_members(conn)?, settings))
}

/// A target that has no object left in the way of the source's.
pub struct Cleared {
    /// Its drops have run, and the rest is for the caller to run.
    pub completion: Completion,
    /// What has been and will be done, in words.
    pub report: Vec<String>,
    leftovers: BTreeSet<ObjectId>,
}

impl Cleared {
    /// That of a target for which no DDL is made, or which has nothing of the schema.
    pub fn from_nothing(schema: &Schema) -> Self {
        Self {
            completion: Completion::from_nothing(schema),
            report: Vec::new(),
            leftovers: BTreeSet::new(),
        }
    }

    /// Renames and drops. `target` is what [`read_target`] has returned.
    pub fn by(reconciler: &Reconciler, conn: &mut Conn, mut target: Schema) -> Result<Self> {
        let mut report = Vec::new();
        let mut leftovers = BTreeSet::new();
        for step in [Reconciler::loosen, Reconciler::follow] {
            let clearing = step(reconciler, &target);
            if !clearing.statements.is_empty() {
                run(conn, &clearing.statements)?;
                target = read_target(conn)?;
            }
            report.extend(clearing.report);
            leftovers.extend(clearing.leftovers);
        }
        let mut completion = reconciler.complete(&target)?;
        run(conn, &completion.drops)?;
        report.append(&mut completion.report);
        Ok(Self {
            completion,
            report,
            leftovers,
        })
    }

    /// Drops what the source has dropped, and the tables needed until they were altered.
    pub fn drop_leftovers(&mut self, reconciler: &Reconciler, conn: &mut Conn) -> Result<()> {
        if self.leftovers.is_empty() {
            return Ok(());
        }
        let clearing = reconciler.drop_leftovers(&read_target(conn)?, &self.leftovers);
        self.report.extend(clearing.report);
        run(conn, &clearing.statements)
    }
}
