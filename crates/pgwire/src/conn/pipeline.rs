//! Many statements, with their COPY data, in one round trip.
//!
//! After a statement fails the server skips the rest, so it is unknown which statements it then
//! holds prepared. All are forgotten, and no name is ever used twice.

use std::collections::HashMap;

use txferry_core::{Error, Result};

use super::{Conn, check_text};
use crate::encoding::encode;
use crate::message::{self, unexpected};
use crate::row::Row;
use crate::tag::{backend, frontend};

const MAX_PREPARED: usize = 512;
/// The server holds each CopyData message whole.
const COPY_MESSAGE_BYTES: usize = 1 << 20;
const UNNAMED_PORTAL: &[u8] = b"\0";

/// How parameters are written. The numbers are the protocol's.
#[derive(Clone, Copy)]
enum Format {
    Text = 0,
    Binary = 1,
}

/// How long the server keeps a parsed statement.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Statement {
    /// Until the next unnamed one.
    Unnamed,
    /// Under a name, for later calls with the same SQL.
    Prepared,
}

/// What one statement of a pipeline gave.
#[derive(Clone, Debug, Default)]
pub struct Outcome {
    /// The number in the command tag, or 0.
    pub count: u64,
    pub rows: Vec<Row>,
}

/// Why a pipeline failed, and where.
#[derive(Clone, Debug)]
pub struct Failure {
    /// The statement that failed, counted from 0. A failure of the implicit commit counts as the
    /// last one's.
    pub index: usize,
    pub error: Error,
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Error {
        failure.error
    }
}

/// What has been queued since the last [`Conn::finish`], and which statements the server holds.
#[derive(Default)]
pub(super) struct Pipeline {
    statements: usize,
    /// How many of the statements are a `COPY … FROM STDIN` whose data is complete.
    copies_done: usize,
    /// The name of each prepared statement, by its SQL.
    prepared: HashMap<String, u64>,
    names_used: u64,
    /// Forgotten statements that the server may still hold.
    to_close: Vec<u64>,
    /// Those whose Close is in the pipeline, where the server may yet skip it.
    closing: Vec<u64>,
}

impl Pipeline {
    pub fn is_empty(&self) -> bool {
        self.statements == 0
    }

    /// For a pipeline whose failure would break the connection.
    pub(super) fn forget_statements(&mut self) {
        self.statements = 0;
        self.copies_done = 0;
        self.closing.clear();
    }

    /// Gives a statement a name that has never been used.
    fn add_prepared(&mut self, sql: &str) -> u64 {
        self.names_used += 1;
        self.prepared.insert(sql.to_owned(), self.names_used);
        self.names_used
    }
}

impl Conn {
    /// Queues one statement, with binary parameters whose types the server infers.
    pub fn queue(&mut self, sql: &str, params: &[Option<&[u8]>]) -> Result<()> {
        self.queue_statement(sql, Statement::Unnamed, Format::Binary, params)
    }

    /// Like [`Conn::queue`], but the server parses the statement only once.
    pub fn queue_prepared(&mut self, sql: &str, params: &[Option<&[u8]>]) -> Result<()> {
        self.queue_statement(sql, Statement::Prepared, Format::Binary, params)
    }

    /// Like [`Conn::queue_prepared`], with the parameters in their text form.
    pub fn queue_prepared_text(&mut self, sql: &str, params: &[Option<&[u8]>]) -> Result<()> {
        self.queue_statement(sql, Statement::Prepared, Format::Text, params)
    }

    /// Like [`Conn::queue`], with the parameters as text.
    pub(super) fn queue_text(&mut self, sql: &str, params: &[&str]) -> Result<()> {
        let encoded: Vec<_> = params.iter().map(|param| encode(param)).collect();
        let params: Vec<_> = encoded.iter().map(|param| Some(&**param)).collect();
        self.queue_statement(sql, Statement::Unnamed, Format::Text, &params)
    }

    /// Call this when a table's columns change: a prepared statement keeps its parameters' types.
    pub fn forget_prepared(&mut self) {
        for (_, name) in self.pipeline.prepared.drain() {
            self.pipeline.to_close.push(name);
        }
    }

    /// Queues data for the `COPY … FROM STDIN` that was queued last. It may be cut anywhere.
    pub fn queue_copy_data(&mut self, data: &[u8]) -> Result<()> {
        self.exchange(|conn| {
            for chunk in data.chunks(COPY_MESSAGE_BYTES) {
                conn.wire.send(frontend::COPY_DATA, &[chunk])?;
            }
            Ok(())
        })
    }

    /// Ends the data of the `COPY … FROM STDIN` that was queued last.
    pub fn queue_copy_done(&mut self) -> Result<()> {
        self.pipeline.copies_done += 1;
        self.exchange(|conn| conn.wire.send(frontend::COPY_DONE, &[]))
    }

    /// Writes what is buffered, so that the server works meanwhile.
    pub fn flush(&mut self) -> Result<()> {
        self.exchange(|conn| conn.wire.flush())
    }

    /// Waits for all that is queued. Outside a transaction block, the statements commit together
    /// here.
    pub fn finish(&mut self) -> Result<Vec<Outcome>, Failure> {
        let statements = std::mem::take(&mut self.pipeline.statements);
        let mut outcomes = Vec::with_capacity(statements);
        let mut failure = None;
        let exchanged = self.exchange(|conn| conn.read_outcomes(&mut outcomes, &mut failure));
        let closing = std::mem::take(&mut self.pipeline.closing);
        let mut failure = match (failure, exchanged) {
            (None, Ok(())) => return Ok(outcomes),
            (Some(failure), _) => failure,
            (None, Err(error)) => Failure {
                index: outcomes.len(),
                error,
            },
        };
        self.pipeline.to_close.extend(closing);
        self.forget_prepared();
        failure.index = failure.index.min(statements.saturating_sub(1));
        Err(failure)
    }

    /// Ends the pipeline and reads its answers. The first error that leaves the connection usable
    /// goes into `failure`.
    fn read_outcomes(
        &mut self,
        outcomes: &mut Vec<Outcome>,
        failure: &mut Option<Failure>,
    ) -> Result<()> {
        let mut copies_done = std::mem::take(&mut self.pipeline.copies_done);
        self.send_sync()?;
        self.await_answers(0)?;
        let mut rows = Vec::new();
        loop {
            let message = self.next()?;
            let body = self.wire.body(&message);
            let index = outcomes.len();
            let mut fail = |error| {
                if failure.is_none() {
                    *failure = Some(Failure { index, error });
                }
            };
            match message.tag {
                backend::DATA_ROW => match Row::decode(body) {
                    Ok(row) => rows.push(row),
                    Err(error) => fail(error),
                },
                backend::ERROR_RESPONSE => fail(message::server_error(body)),
                backend::COMMAND_COMPLETE | backend::EMPTY_QUERY_RESPONSE => {
                    outcomes.push(Outcome {
                        count: message::row_count(body),
                        rows: std::mem::take(&mut rows),
                    });
                }
                backend::COPY_IN_RESPONSE if copies_done > 0 => copies_done -= 1,
                backend::COPY_IN_RESPONSE => {
                    self.refuse_copy_in()?;
                    // The server ignored the first Sync, because it was waiting for COPY data.
                    self.send_sync()?;
                }
                backend::PARSE_COMPLETE
                | backend::BIND_COMPLETE
                | backend::CLOSE_COMPLETE
                | backend::COPY_OUT_RESPONSE
                | backend::COPY_DATA
                | backend::COPY_DONE => {}
                backend::READY_FOR_QUERY => return Ok(()),
                tag => return Err(unexpected(tag)),
            }
        }
    }

    pub(super) fn send_sync(&mut self) -> Result<()> {
        self.wire.send(frontend::SYNC, &[])?;
        self.wire.flush()
    }

    fn queue_statement(
        &mut self,
        sql: &str,
        statement: Statement,
        format: Format,
        params: &[Option<&[u8]>],
    ) -> Result<()> {
        check_text(sql)?;
        if params.len() > usize::from(u16::MAX) {
            return Err(Error::failed("a statement has too many parameters"));
        }
        self.wire.patience.stop.check()?;
        self.exchange(|conn| {
            let name = conn.parse(sql, statement)?;
            conn.bind(&name, format, params)?;
            conn.pipeline.statements += 1;
            let no_row_limit = [0; 4];
            conn.wire
                .send(frontend::EXECUTE, &[UNNAMED_PORTAL, &no_row_limit])
        })
    }

    /// Queues a Parse unless the server already holds the statement, and returns its name.
    fn parse(&mut self, sql: &str, statement: Statement) -> Result<String> {
        if statement == Statement::Prepared {
            if let Some(name) = self.pipeline.prepared.get(sql) {
                return Ok(name.to_string());
            }
            if self.pipeline.prepared.len() >= MAX_PREPARED {
                self.forget_prepared();
            }
        }
        self.close_forgotten()?;
        let name = match statement {
            Statement::Unnamed => String::new(),
            Statement::Prepared => self.pipeline.add_prepared(sql).to_string(),
        };
        let no_types = [0; 2];
        self.wire.send(
            frontend::PARSE,
            &[name.as_bytes(), b"\0", &encode(sql), b"\0", &no_types],
        )?;
        Ok(name)
    }

    /// Queues a Close for each statement that has been forgotten.
    fn close_forgotten(&mut self) -> Result<()> {
        const A_STATEMENT: &[u8] = b"S";
        while let Some(name) = self.pipeline.to_close.pop() {
            let text = name.to_string();
            self.wire
                .send(frontend::CLOSE, &[A_STATEMENT, text.as_bytes(), b"\0"])?;
            self.pipeline.closing.push(name);
        }
        Ok(())
    }

    /// Queues a Bind. It is written in pieces, so that a large value is not copied.
    fn bind(&mut self, name: &str, format: Format, params: &[Option<&[u8]>]) -> Result<()> {
        const ONE_FORMAT_FOR_ALL: [u8; 2] = [0, 1];
        const ALL_RESULTS_AS_TEXT: [u8; 2] = [0, 0];
        const NULL_LENGTH: i32 = -1;
        let head: [&[u8]; 6] = [
            UNNAMED_PORTAL,
            name.as_bytes(),
            b"\0",
            &ONE_FORMAT_FOR_ALL,
            &(format as u16).to_be_bytes(),
            &(params.len() as u16).to_be_bytes(),
        ];
        let head_bytes: usize = head.iter().map(|part| part.len()).sum();
        let value_bytes: usize = params
            .iter()
            .map(|param| size_of::<i32>() + param.map_or(0, <[u8]>::len))
            .sum();
        let body_bytes = head_bytes + value_bytes + ALL_RESULTS_AS_TEXT.len();
        self.wire.begin(frontend::BIND, body_bytes)?;
        for part in head {
            self.wire.put(part)?;
        }
        for param in params {
            let length = param.map_or(NULL_LENGTH, |value| value.len() as i32);
            self.wire.put(&length.to_be_bytes())?;
            self.wire.put(param.unwrap_or_default())?;
        }
        self.wire.put(&ALL_RESULTS_AS_TEXT)
    }
}
