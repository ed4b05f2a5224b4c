//! A loader's connection to the target. Statements are sent without waiting, and each one's row
//! count is checked before the transaction may commit: here, or else by the server.

use std::sync::Arc;

use foldhash::HashMap;
use txferry_core::{Error, ErrorKind, ObjectId, Result};
use txferry_pgschema::Ddl;
use txferry_pgwire::{Conn, encode};
use txferry_stream::model::Model;
use txferry_stream::row::Format;
use txferry_stream::setup::Setup;
use txferry_stream::target::{LoadedTable, ROW_MISSING};

use super::confinement::Confinement;
use super::keyless::Keyless;
use super::refusal::{schema_error, sequence_error};
use super::sandbox;
use super::statements::{Statements, failing_unless};
use crate::state::store::Write;

pub struct Link {
    pub conn: Conn,
    /// The table whose rows caused the last failure.
    pub failed_table: Option<ObjectId>,
    pub(super) confinement: Confinement,
    pub(super) keyless: Keyless,
    pub(super) checker: Checker,
    /// The further connections of `--apply-jobs`, from lane 1 on.
    pub(super) lanes: Vec<Link>,
    /// The one that the next statement would run under. `None` if that is not known.
    search_path: Option<SearchPath>,
    /// One for each statement whose answer has not been read.
    expected: Vec<Expected>,
    /// The generation of the model for which `tables` holds.
    generation: Option<u64>,
    tables: HashMap<ObjectId, Arc<Statements>>,
}

/// Who compares the row counts of the open transaction with those that are expected.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Checker {
    Client,
    /// Each statement so far fails by itself, so the commit need not wait for any answer.
    Server,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SearchPath {
    /// No user's function or operator can stand in for a built-in one.
    Neutral,
    /// That of the source's users, which a table's functions may need. Only the statements that
    /// write rows run under it, and those name exactly what they mean.
    Users,
}

/// What a statement that has been sent must do.
#[derive(Default)]
pub struct Expected {
    pub rows: Option<u64>,
    pub purpose: Purpose,
}

impl Expected {
    pub fn of_table(table: ObjectId, rows: Option<u64>) -> Self {
        Self {
            rows,
            purpose: Purpose::Rows(table, None),
        }
    }
}

/// What a statement is for, which decides how its failure is explained.
#[derive(Default)]
pub enum Purpose {
    #[default]
    Other,
    /// It moves the stored position.
    Progress,
    /// It changes the schema.
    Schema(Ddl),
    /// It sets the sequence of this name.
    Sequence(String),
    /// It writes a table's rows. For a single row, there may be a query that prints the key.
    Rows(ObjectId, Option<Box<KeyQuery>>),
}

pub struct KeyQuery {
    pub sql: String,
    pub format: Format,
    pub values: Vec<Option<Vec<u8>>>,
}

/// Makes a connection fit for loading: the source's triggers, rules and foreign keys stay silent on
/// it. Its `search_path` stays neutral.
pub fn prepare_session(conn: &mut Conn, setup: &Setup) -> Result<()> {
    conn.execute("set session_replication_role = replica")
        .map_err(|error| {
            error.context("target").with_help(
                "connect as a superuser, or run on the target: \
             GRANT SET ON PARAMETER session_replication_role TO that role",
            )
        })?;
    // An index or a large batch may need more than the application's queries are allowed. Only
    // some roles may lift that limit.
    let _ = conn.execute("set temp_file_limit = -1");
    // A zone that the target does not know leaves UTC.
    let _ = conn.query(
        "select set_config('TimeZone', $1, false)",
        &[&setup.time_zone],
    );
    let sql = "
        select set_config('check_function_bodies', 'off', false),
               set_config('enable_memoize', 'off', false),
               set_config('maintenance_work_mem', '256MB', false),
               set_config('work_mem', '32MB', false),
               set_config('synchronous_commit',
                          regexp_replace(current_setting('synchronous_commit'), 'off', 'on'),
                          false)";
    conn.execute(sql)?;
    sandbox::enlist(conn, &setup.search_path)
}

impl Link {
    pub fn on(mut conn: Conn, setup: &Setup) -> Result<Self> {
        prepare_session(&mut conn, setup)?;
        // Rows are found by their keys, and a plan made while a table was small must still suit it
        // when it is large.
        conn.execute("set enable_seqscan = off; set plan_cache_mode = force_generic_plan")?;
        Ok(Self {
            conn,
            failed_table: None,
            confinement: Confinement::default(),
            keyless: Keyless::default(),
            checker: Checker::Client,
            lanes: Vec::new(),
            search_path: Some(SearchPath::Neutral),
            expected: Vec::new(),
            generation: None,
            tables: HashMap::default(),
        })
    }

    /// Queues a statement that is sent again and again, and so is kept prepared.
    pub fn send(
        &mut self,
        sql: &str,
        format: Format,
        params: &[Option<&[u8]>],
        mut expected: Expected,
    ) -> Result<()> {
        const MAX_UNANSWERED: usize = 4096;
        if matches!(expected.purpose, Purpose::Rows(..)) {
            self.use_path(SearchPath::Users)?;
        }
        if self.expected.len() >= MAX_UNANSWERED {
            self.check_answers()?;
        }
        let mut checked = None;
        if let (Checker::Server, Some(rows)) = (self.checker, expected.rows) {
            checked = failing_unless(sql, rows);
            match checked {
                Some(_) => expected.rows = None,
                None => self.checker = Checker::Client,
            }
        }
        let sql = checked.as_deref().unwrap_or(sql);
        self.expected.push(expected);
        match format {
            Format::Binary => self.conn.queue_prepared(sql, params),
            Format::Text => self.conn.queue_prepared_text(sql, params),
        }
    }

    pub fn send_plain(&mut self, sql: &str) -> Result<()> {
        self.send(sql, Format::Text, &[], Expected::default())
    }

    /// Sets the `search_path` for the rest of the open transaction.
    pub(super) fn use_path(&mut self, path: SearchPath) -> Result<()> {
        if self.search_path.replace(path) == Some(path) {
            return Ok(());
        }
        self.send_plain(match path {
            SearchPath::Neutral => sandbox::NEUTRAL_PATH,
            SearchPath::Users => sandbox::USERS_PATH,
        })
    }

    /// Waits for all that was sent, and then asks the target something for a table's sake.
    pub(super) fn ask<T>(
        &mut self,
        table: ObjectId,
        ask: impl FnOnce(&mut Conn) -> Result<T>,
    ) -> Result<T> {
        self.use_path(SearchPath::Neutral)?;
        self.check_answers()?;
        ask(&mut self.conn).inspect_err(|_| self.failed_table = Some(table))
    }

    pub fn write(&mut self, write: &Write, expected: Expected) -> Result<()> {
        self.use_path(SearchPath::Neutral)?;
        let encoded: Vec<_> = write.params.iter().map(|param| encode(param)).collect();
        let params: Vec<_> = encoded.iter().map(|param| Some(&**param)).collect();
        self.send(write.sql, Format::Text, &params, expected)
    }

    /// Queues statements that change the schema.
    pub fn alter(&mut self, statements: Vec<impl Into<Ddl>>) -> Result<()> {
        if statements.is_empty() {
            return Ok(());
        }
        // Only an answer that is waited for brings its warnings.
        self.checker = Checker::Client;
        self.use_path(SearchPath::Neutral)?;
        self.send_plain("set local enable_seqscan = on")?;
        for ddl in statements.into_iter().map(Into::into) {
            self.confinement.note_ddl(&ddl.sql);
            self.conn.queue(&ddl.sql, &[])?;
            self.expected.push(Expected {
                rows: None,
                purpose: Purpose::Schema(ddl),
            });
        }
        self.send_plain("set local enable_seqscan = off")
    }

    /// As [`Link::alter`], for statements that last, and so must find all earlier rows written.
    pub(super) fn alter_after_rows(&mut self, statements: Vec<impl Into<Ddl>>) -> Result<()> {
        if statements.is_empty() {
            return Ok(());
        }
        self.delete_listed()?;
        if self.confinement.may_have_views() {
            self.close_sandbox()?;
        }
        self.confinement.forget_tables();
        self.alter(statements)
    }

    /// Finishes what has been put off, and then runs the statement that commits or prepares.
    pub(super) fn end_transaction(&mut self, statement: &str) -> Result<()> {
        self.delete_listed()?;
        self.close_sandbox()?;
        self.check_answers()?;
        self.forget_transaction();
        self.conn.execute(statement)
    }

    /// Commits without waiting if the server has checked every statement. Returns whether it has.
    pub(super) fn end_transaction_ahead(&mut self) -> Result<bool> {
        self.delete_listed()?;
        self.close_sandbox()?;
        if self.checker == Checker::Client {
            return self.end_transaction("commit").map(|()| false);
        }
        self.send_plain("commit")?;
        self.expected.clear();
        self.forget_transaction();
        self.conn.send_ahead().map(|()| true)
    }

    pub(super) fn forget_transaction(&mut self) {
        self.checker = Checker::Client;
        self.confinement.end_transaction();
        self.keyless = Keyless::default();
        self.search_path = Some(SearchPath::Neutral);
    }

    /// Waits for all that was sent, and checks it.
    pub fn check_answers(&mut self) -> Result<()> {
        let expected = std::mem::take(&mut self.expected);
        if expected.is_empty() {
            return Ok(());
        }
        let outcomes = self.conn.finish();
        let warnings = self.conn.take_warnings();
        let outcomes = match outcomes {
            Ok(outcomes) => outcomes,
            Err(failure) => {
                let failed = expected.into_iter().nth(failure.index).unwrap_or_default();
                return Err(self.explain(failure.error, failed.purpose));
            }
        };
        for (expected, outcome) in expected.into_iter().zip(&outcomes) {
            if expected.rows.is_some_and(|rows| rows != outcome.count) {
                let error = Error::failed("a row is missing").with_code(ROW_MISSING);
                return Err(self.explain(error, expected.purpose));
            }
        }
        for warning in warnings {
            tracing::warn!("{warning}");
        }
        Ok(())
    }

    fn explain(&mut self, error: Error, purpose: Purpose) -> Error {
        if error.kind() != ErrorKind::Failed {
            return error;
        }
        let is_row_missing = error.code() == Some(ROW_MISSING);
        match purpose {
            Purpose::Progress if is_row_missing => Error::transient(
                "the target's position was moved by someone else, or it was cut over",
            ),
            Purpose::Other | Purpose::Progress => error,
            Purpose::Schema(ddl) => schema_error(error, &ddl),
            Purpose::Sequence(name) => sequence_error(error, &name),
            Purpose::Rows(table, key) => {
                self.failed_table = Some(table);
                if is_row_missing
                    && let Some(key) = key
                    && let Some(key) = self.print_key(&key)
                {
                    return Error::failed(format!("the row with {key} is missing"))
                        .with_code(ROW_MISSING);
                }
                error
            }
        }
    }

    fn print_key(&mut self, key: &KeyQuery) -> Option<String> {
        let values: Vec<_> = key.values.iter().map(Option::as_deref).collect();
        self.send(&key.sql, key.format, &values, Expected::default())
            .ok()?;
        self.expected.clear();
        let outcomes = self.conn.finish().ok()?;
        let row = outcomes.first()?.rows.first()?;
        row.opt(0).map(str::to_owned)
    }

    /// Runs a statement that rolls back, whatever has become of the statements that are still on
    /// their way.
    pub fn abandon(&mut self, rollback: &str) -> Result<()> {
        if let Err(error) = self.check_answers()
            && error.kind() != ErrorKind::Failed
        {
            return Err(error);
        }
        // The rollback may undo DDL.
        self.generation = None;
        self.confinement.undo_closing();
        self.keyless = Keyless::default();
        self.search_path = None;
        self.conn.execute(rollback)
    }

    /// Forgets what it knows of the tables, if the schema has changed.
    pub(super) fn follow_generation(&mut self, model: &Model) {
        if self.generation != Some(model.generation) {
            self.generation = Some(model.generation);
            self.tables.clear();
            self.confinement.forget_tables();
            self.conn.forget_prepared();
        }
    }

    /// The statements for a table's updates and deletes. They depend on the target's types and
    /// indexes.
    pub fn statements(&mut self, model: &Model, table: &LoadedTable) -> Result<Arc<Statements>> {
        self.follow_generation(model);
        if let Some(known) = self.tables.get(&table.id) {
            return Ok(known.clone());
        }
        let routing_root = model
            .schema
            .routing_root(table.id)
            .and_then(|root| model.schema.sql_name(root));
        // A target with its own schema need not have the source's partitions.
        let described = routing_root.as_ref().filter(|_| model.setup.rows_only);
        let described = described.unwrap_or(&table.sql_name).clone();
        let shape = table.shape.clone();
        let read = |conn: &mut Conn| Statements::read(conn, &described, routing_root, shape);
        let statements = Arc::new(self.ask(table.id, read)?);
        self.tables.insert(table.id, statements.clone());
        Ok(statements)
    }
}
