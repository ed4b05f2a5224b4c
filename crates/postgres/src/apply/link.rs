//! A loader's connection to the target. Statements are sent without waiting, and each one's row
//! count is checked before the transaction may commit.

use std::sync::Arc;

use foldhash::HashMap;
use txferry_core::{Error, ErrorKind, ObjectId, Result, Stop};
use txferry_pgwire::{Conn, ConnInfo, encode, literal};
use txferry_stream::row::Format;
use txferry_stream::setup::Setup;
use txferry_stream::shape::Shape;

use crate::apply::model::Model;
use crate::apply::statements::Statements;
use crate::server::session;
use crate::state::store::Write;

/// The [`Error::code`] of an update or a delete that found no row.
pub const ROW_MISSING: &str = "row missing";

pub struct Link {
    pub conn: Conn,
    /// The table whose rows caused the last failure.
    pub culprit: Option<ObjectId>,
    search_path: String,
    expected: Vec<Expected>,
    generation: u64,
    tables: HashMap<ObjectId, Arc<Statements>>,
}

/// What a statement that has been sent must do.
#[derive(Default)]
pub struct Expected {
    pub rows: Option<u64>,
    pub subject: Subject,
}

#[derive(Default)]
pub enum Subject {
    #[default]
    Other,
    Progress,
    /// A statement that changes the schema.
    Schema(String),
    /// A table's rows, and for a single row a query that prints its key.
    Rows(ObjectId, Option<Box<KeyQuery>>),
}

pub struct KeyQuery {
    pub sql: String,
    pub format: Format,
    pub values: Vec<Option<Vec<u8>>>,
}

/// A connection for loading, on which the source's triggers, rules and foreign keys stay silent.
pub fn prepare_session(conn: &mut Conn, setup: &Setup) -> Result<()> {
    conn.execute("set session_replication_role = replica").map_err(|error| {
        error.context("target").with_help(
            "connect as a superuser, or run on the target: GRANT SET ON PARAMETER session_replication_role TO that role",
        )
    })?;
    // A zone that the target does not know leaves UTC.
    drop(conn.query(
        "select set_config('TimeZone', $1, false)",
        &[&setup.time_zone],
    ));
    let sql = "select set_config('check_function_bodies', 'off', false), set_config('enable_memoize', 'off', false),
                 set_config('maintenance_work_mem', '256MB', false), set_config('work_mem', '32MB', false),
                 set_config('synchronous_commit', regexp_replace(current_setting('synchronous_commit'), 'off', 'on'), false),
                 set_config('search_path', $1, false)";
    conn.query(sql, &[&setup.search_path]).map(drop)
}

impl Link {
    pub fn open(info: &ConnInfo, stop: &Stop, setup: &Setup) -> Result<Self> {
        Self::on(session::target(info, stop)?, setup)
    }

    pub fn on(mut conn: Conn, setup: &Setup) -> Result<Self> {
        prepare_session(&mut conn, setup)?;
        // Rows are found by their keys, and a plan made while a table was small must still suit it
        // when it is large.
        conn.execute("set enable_seqscan = off; set plan_cache_mode = force_generic_plan")?;
        let (search_path, expected, tables) =
            (setup.search_path.clone(), Vec::new(), HashMap::default());
        Ok(Self {
            conn,
            culprit: None,
            search_path,
            expected,
            generation: 0,
            tables,
        })
    }

    /// Queues a statement that is sent again and again.
    pub fn send(
        &mut self,
        sql: &str,
        format: Format,
        params: &[Option<&[u8]>],
        expected: Expected,
    ) -> Result<()> {
        const MAX_UNANSWERED: usize = 4096;
        if self.expected.len() >= MAX_UNANSWERED {
            self.wait()?;
        }
        self.expected.push(expected);
        match format {
            Format::Binary => self.conn.queue_prepared(sql, params),
            Format::Text => self.conn.queue_prepared_text(sql, params),
        }
    }

    pub fn send_plain(&mut self, sql: &str) -> Result<()> {
        self.send(sql, Format::Text, &[], Expected::default())
    }

    pub fn write(&mut self, write: &Write, expected: Expected) -> Result<()> {
        let encoded: Vec<_> = write.params.iter().map(|param| encode(param)).collect();
        let params: Vec<_> = encoded.iter().map(|param| Some(&**param)).collect();
        self.send(write.sql, Format::Text, &params, expected)
    }

    /// Queues statements that change the schema.
    pub fn alter(&mut self, statements: impl IntoIterator<Item = String>) -> Result<()> {
        let mut statements = statements.into_iter().peekable();
        if statements.peek().is_none() {
            return Ok(());
        }
        self.scanning(|link| {
            statements.try_for_each(|sql| {
                link.conn.queue(&sql, &[])?;
                link.expected.push(Expected {
                    rows: None,
                    subject: Subject::Schema(sql),
                });
                Ok(())
            })
        })
    }

    /// Runs `work` with the planner free to read whole tables.
    pub fn scanning<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.send_plain("set local enable_seqscan = on")?;
        let done = work(self)?;
        self.send_plain("set local enable_seqscan = off")
            .map(|()| done)
    }

    /// Waits for all that was sent, and checks it.
    pub fn wait(&mut self) -> Result<()> {
        let mut expected = std::mem::take(&mut self.expected);
        if expected.is_empty() {
            return Ok(());
        }
        let outcomes = self.conn.finish();
        let warnings = self.conn.take_warnings();
        let (index, error) = match outcomes {
            Err(failure) => (failure.index, failure.error),
            Ok(outcomes) => {
                let short = expected
                    .iter()
                    .zip(&outcomes)
                    .position(|(e, o)| e.rows.is_some_and(|rows| rows != o.count));
                let Some(index) = short else {
                    warnings
                        .iter()
                        .for_each(|warning| tracing::warn!("{warning}"));
                    return Ok(());
                };
                (
                    index,
                    Error::failed("a row is missing").with_code(ROW_MISSING),
                )
            }
        };
        if error.kind() != ErrorKind::Failed {
            return Err(error);
        }
        Err(
            match expected.drain(..).nth(index).unwrap_or_default().subject {
                Subject::Progress if error.code() == Some(ROW_MISSING) => {
                    Error::transient("the target's position was moved by someone else")
                }
                Subject::Other | Subject::Progress => error,
                Subject::Schema(sql) => schema_error(error, &sql),
                Subject::Rows(table, key) => {
                    self.culprit = Some(table);
                    match key
                        .filter(|_| error.code() == Some(ROW_MISSING))
                        .and_then(|key| self.print_key(&key))
                    {
                        Some(key) => Error::failed(format!("the row with {key} is missing"))
                            .with_code(ROW_MISSING),
                        None => error,
                    }
                }
            },
        )
    }

    fn print_key(&mut self, key: &KeyQuery) -> Option<String> {
        let values: Vec<_> = key.values.iter().map(Option::as_deref).collect();
        self.send(&key.sql, key.format, &values, Expected::default())
            .ok()?;
        self.expected.clear();
        Some(
            self.conn
                .finish()
                .ok()?
                .first()?
                .rows
                .first()?
                .opt(0)?
                .to_owned(),
        )
    }

    /// Gives up the transaction, with whatever is still on its way.
    pub fn roll_back(&mut self, sql: &str) -> Result<()> {
        if let Err(error) = self.wait()
            && error.kind() != ErrorKind::Failed
        {
            return Err(error);
        }
        self.generation = 0;
        self.conn.execute(sql)
    }

    /// The statements for a table's updates and deletes. They depend on the target's types and
    /// indexes.
    pub fn statements(
        &mut self,
        model: &Model,
        table: ObjectId,
        name: &str,
        shape: &Arc<Shape>,
    ) -> Result<Arc<Statements>> {
        if let Some(known) = self
            .tables
            .get(&table)
            .filter(|_| self.generation == model.generation)
        {
            return Ok(known.clone());
        }
        if std::mem::replace(&mut self.generation, model.generation) != model.generation {
            self.tables.clear();
            self.conn.forget_prepared();
        }
        self.send_plain("set local search_path = pg_catalog, pg_temp")?;
        self.wait()?;
        let routing_root = model
            .schema
            .routing_root(table)
            .and_then(|root| model.schema.sql_name(root));
        let statements = Arc::new(Statements::read(
            &mut self.conn,
            name,
            routing_root,
            shape.clone(),
        )?);
        self.send_plain(&format!(
            "select pg_catalog.set_config('search_path', {}, true)",
            literal(&self.search_path)
        ))?;
        self.tables.insert(table, statements.clone());
        Ok(statements)
    }
}

pub fn schema_error(error: Error, sql: &str) -> Error {
    const SHOWN_CHARS: usize = 200;
    if error.kind() != ErrorKind::Failed {
        return error;
    }
    // The options of a user mapping hold passwords.
    let head: String = sql
        .split(" OPTIONS")
        .next()
        .unwrap_or_default()
        .chars()
        .take(SHOWN_CHARS)
        .collect();
    let help = match error.to_string() {
        message if message.starts_with("role ") => {
            "create the role on the target, or use --map-role or --no-owner"
        }
        _ => encoding_help(&error)
            .unwrap_or("put that right on the target, and run again; nothing is lost meanwhile"),
    };
    error
        .context(format!("the target refused `{head}`"))
        .with_help(help)
}

/// The way out of text that the target's encoding cannot hold, if that is what the error is about.
pub fn encoding_help(error: &Error) -> Option<&'static str> {
    const NOT_IN_ENCODING: [&str; 2] = ["22021", "22P05"];
    let help = "the target's encoding cannot hold this text: create the target with the source's encoding, or correct \
        the text on the source and copy again";
    error
        .code()
        .is_some_and(|code| NOT_IN_ENCODING.contains(&code))
        .then_some(help)
}
