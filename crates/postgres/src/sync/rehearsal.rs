//! Tries the DDL of a first copy on the target, in transactions that are rolled back. A copy makes
//! most objects after the rows, so it could take hours to meet the same refusal.

use std::collections::BTreeSet;

use txferry_core::{Error, ErrorKind, ObjectId, Result};
use txferry_job::{Finding, Severity};
use txferry_pgschema::{Rehearsal, Schema, Step};
use txferry_pgwire::sqlstate::{
    CLASS_DATA_EXCEPTION, INTERNAL_ERROR, INVALID_FOREIGN_KEY, INVALID_SCHEMA_NAME,
    LOCK_NOT_AVAILABLE, OUT_OF_MEMORY, UNDEFINED_FUNCTION, UNDEFINED_OBJECT, UNDEFINED_TABLE,
    UNSAFE_NEW_ENUM_VALUE_USAGE,
};
use txferry_pgwire::{Conn, Failure};
use txferry_stream::loader::retry::offer_skip;
use txferry_stream::setup::Setup;

use crate::apply::link::prepare_session;
use crate::apply::refusal;
use crate::server::session;
use crate::sync::ddl;

const STATEMENTS_PER_ROUND_TRIP: usize = 100;
/// The rehearsal ends when it has found this many things.
const MAX_FINDINGS: usize = 10;

/// Names the objects that the target would refuse. `conn` is set up for loading, and so is of no
/// use afterwards.
pub fn rehearse(mut conn: Conn, setup: &Setup, schema: &Schema) -> Result<Vec<Finding>> {
    let plan = Rehearsal::new(schema, round_size(&mut conn)?);
    session::end_with_client(&mut conn);
    prepare_session(&mut conn, setup)?;
    conn.execute("set lock_timeout = '2s'")?;
    let mut attempt = Attempt {
        conn,
        schema,
        plan: &plan,
        set_aside: BTreeSet::new(),
        findings: Vec::new(),
    };
    for round in plan.rounds() {
        attempt.conn.execute("begin")?;
        ddl::make_roles(&mut attempt.conn, setup, &[schema])?;
        for steps in round.chunks(STATEMENTS_PER_ROUND_TRIP) {
            attempt.try_steps(steps.to_vec())?;
        }
        attempt.conn.execute("rollback")?;
    }
    Ok(attempt.findings)
}

/// How many objects leave at least half of the server's locks to other sessions.
fn round_size(conn: &mut Conn) -> Result<usize> {
    /// A table also has a type, a TOAST table and an index on that.
    const LOCKS_PER_OBJECT: usize = 4;
    let sql = "
        select current_setting('max_locks_per_transaction')::int8
               * current_setting('max_connections')::int8";
    let locks: usize = conn.query_one(sql, &[])?.parse(0)?;
    Ok(locks / 2 / LOCKS_PER_OBJECT)
}

struct Attempt<'a> {
    conn: Conn,
    schema: &'a Schema,
    plan: &'a Rehearsal<'a>,
    /// The objects that have failed, and all that depend on them.
    set_aside: BTreeSet<ObjectId>,
    findings: Vec<Finding>,
}

impl Attempt<'_> {
    /// Runs the steps. After a failure it runs them again, without the object that failed.
    fn try_steps(&mut self, mut steps: Vec<&Step>) -> Result<()> {
        while self.findings.len() < MAX_FINDINGS {
            steps.retain(|step| step.object.is_none_or(|id| !self.set_aside.contains(&id)));
            self.conn.execute("savepoint steps")?;
            for step in &steps {
                self.conn.queue(&step.sql, &[])?;
            }
            let Err(Failure { index, error }) = self.conn.finish() else {
                return self.conn.execute("release steps");
            };
            let is_lock_timeout = error.code() == Some(LOCK_NOT_AVAILABLE);
            if steps.is_empty() || (error.kind() != ErrorKind::Failed && !is_lock_timeout) {
                return Err(error);
            }
            self.conn.execute("rollback to steps; release steps")?;
            let failed = steps.remove(index);
            self.findings.extend(self.judge(failed, &error));
            if let Some(id) = failed.object {
                self.set_aside.extend(self.plan.with_dependents(id));
            }
        }
        Ok(())
    }

    /// What a failure says about the first copy, if anything.
    fn judge(&self, step: &Step, error: &Error) -> Option<Finding> {
        let record = step.object.and_then(|id| self.schema.get(id));
        let object = match record {
            Some(record) => self.schema.label(record),
            None => "the schema".to_owned(),
        };
        let code = error.code().unwrap_or_default();
        let is_missing = matches!(
            code,
            UNDEFINED_TABLE
                | UNDEFINED_OBJECT
                | UNDEFINED_FUNCTION
                | INVALID_SCHEMA_NAME
                | INVALID_FOREIGN_KEY
        );
        if is_missing && record.is_some_and(|record| self.plan.may_need_another_round(record)) {
            return None;
        }
        // A copy would wait for a lock, and would commit before it met the other two errors.
        let is_due_to_rehearsal = matches!(
            code,
            LOCK_NOT_AVAILABLE | OUT_OF_MEMORY | UNSAFE_NEW_ENUM_VALUE_USAGE
        );
        let is_extensions_error = code == INTERNAL_ERROR || code.starts_with(CLASS_DATA_EXCEPTION);
        let may_lack_rows =
            is_extensions_error && record.is_some_and(|record| self.plan.may_need_rows(record));
        Some(if is_due_to_rehearsal || may_lack_rows {
            Finding::new(
                Severity::Warning,
                format!("{object} and what needs it could not be tried on the target: {error}"),
                "nothing: the first copy may make it all the same",
            )
        } else {
            let mut refused = error.clone().with_help(refusal::remedy(error));
            if let Some(name) = step.object.and_then(|id| self.schema.name(id)) {
                refused = offer_skip(refused, &name);
            }
            Finding::new(
                Severity::Error,
                format!("the target would refuse {object}: {error}"),
                refused.help().unwrap_or_default(),
            )
        })
    }
}
