//! Many statements, with their COPY data, in one round trip.
//!
//! After a statement fails the server skips the rest, so it is unknown which statements it then
//! holds prepared. All are forgotten, and no name is ever used twice.

use std::collections::HashMap;

use txferry_core::{Error, Result};

use crate::conn::check_text;
use crate::message::{self, unexpected};
use crate::{Conn, Row, encode};

const MAX_PREPARED: usize = 512;
/// The server holds each CopyData message whole.
const COPY_MESSAGE_BYTES: usize = 1 << 20;
const TEXT: u16 = 0;
const BINARY: u16 = 1;

#[derive(Clone, Debug, Default)]
pub struct Outcome {
    /// The number in the command tag, or 0.
    pub count: u64,
    pub rows: Vec<Row>,
}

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

#[derive(Default)]
pub(crate) struct Pipeline {
    statements: usize,
    copies_done: usize,
    /// Names by their SQL.
    prepared: HashMap<String, u64>,
    names_used: u64,
    to_close: Vec<u64>,
    /// Their Close is in the pipeline, and may yet be skipped.
    closing: Vec<u64>,
}

impl Pipeline {
    pub fn is_empty(&self) -> bool {
        self.statements == 0
    }
}

impl Conn {
    /// Queues one statement, with binary parameters whose types the server infers.
    pub fn queue(&mut self, sql: &str, params: &[Option<&[u8]>]) -> Result<()> {
        self.queue_statement(sql, false, BINARY, params)
    }

    /// Like [`Conn::queue`], but the server parses the statement only once.
    pub fn queue_prepared(&mut self, sql: &str, params: &[Option<&[u8]>]) -> Result<()> {
        self.queue_statement(sql, true, BINARY, params)
    }

    /// Like [`Conn::queue_prepared`], with the parameters in their text form.
    pub fn queue_prepared_text(&mut self, sql: &str, params: &[Option<&[u8]>]) -> Result<()> {
        self.queue_statement(sql, true, TEXT, params)
    }

    pub(crate) fn queue_text(&mut self, sql: &str, params: &[&str]) -> Result<()> {
        let encoded: Vec<_> = params.iter().map(|param| encode(param)).collect();
        let params: Vec<_> = encoded.iter().map(|param| Some(&**param)).collect();
        self.queue_statement(sql, false, TEXT, &params)
    }

    /// Call this when a table's columns change: a prepared statement keeps its parameters' types.
    pub fn forget_prepared(&mut self) {
        let pipeline = &mut self.pipeline;
        pipeline
            .to_close
            .extend(pipeline.prepared.drain().map(|(_, name)| name));
    }

    /// Queues data for the `COPY … FROM STDIN` that was queued last. It may be cut anywhere.
    pub fn queue_copy_data(&mut self, data: &[u8]) -> Result<()> {
        self.exchange(|conn| {
            data.chunks(COPY_MESSAGE_BYTES)
                .try_for_each(|chunk| conn.wire.send(b'd', &[chunk]))
        })
    }

    pub fn queue_copy_done(&mut self) -> Result<()> {
        self.pipeline.copies_done += 1;
        self.exchange(|conn| conn.wire.send(b'c', &[]))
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
        let Some(failure) = failure.or(exchanged.err().map(|error| Failure {
            index: outcomes.len(),
            error,
        })) else {
            return Ok(outcomes);
        };
        self.pipeline.to_close.extend(closing);
        self.forget_prepared();
        Err(Failure {
            index: failure.index.min(statements.saturating_sub(1)),
            ..failure
        })
    }

    fn read_outcomes(
        &mut self,
        outcomes: &mut Vec<Outcome>,
        failure: &mut Option<Failure>,
    ) -> Result<()> {
        let mut copies_done = std::mem::take(&mut self.pipeline.copies_done);
        self.wire.send(b'S', &[])?;
        self.wire.flush()?;
        let mut rows = Vec::new();
        loop {
            let frame = self.next()?;
            let body = self.wire.body(&frame);
            let mut fail = |error| {
                _ = failure.get_or_insert(Failure {
                    index: outcomes.len(),
                    error,
                })
            };
            match frame.tag {
                b'D' => Row::decode(body).map_or_else(fail, |row| rows.push(row)),
                b'E' => fail(message::server_error(body)),
                b'C' | b'I' => outcomes.push(Outcome {
                    count: message::row_count(body),
                    rows: std::mem::take(&mut rows),
                }),
                b'G' if copies_done > 0 => copies_done -= 1,
                // The server ignores a Sync while it waits for COPY data.
                b'G' => {
                    self.refuse_copy_in()?;
                    self.wire.send(b'S', &[])?;
                    self.wire.flush()?;
                }
                b'1' | b'2' | b'3' | b'H' | b'd' | b'c' => {}
                b'Z' => return Ok(()),
                tag => return Err(unexpected(tag)),
            }
        }
    }

    fn queue_statement(
        &mut self,
        sql: &str,
        keep: bool,
        format: u16,
        params: &[Option<&[u8]>],
    ) -> Result<()> {
        check_text(sql)?;
        let count = u16::try_from(params.len())
            .map_err(|_| Error::failed("a statement has too many parameters"))?;
        self.wire.patience.stop.check()?;
        self.exchange(|conn| {
            let name = conn.parse(sql, keep)?;
            let values: usize = params
                .iter()
                .map(|param| 4 + param.map_or(0, <[u8]>::len))
                .sum();
            let head: [&[u8]; 5] = [
                b"\0",
                name.as_bytes(),
                b"\0\0\x01",
                &format.to_be_bytes(),
                &count.to_be_bytes(),
            ];
            let all_results_as_text = [0; 2];
            conn.wire.begin(
                b'B',
                head.iter().map(|part| part.len()).sum::<usize>() + values + 2,
            )?;
            head.iter().try_for_each(|part| conn.wire.put(part))?;
            for param in params {
                conn.wire
                    .put(&param.map_or(-1, |value| value.len() as i32).to_be_bytes())?;
                conn.wire.put(param.unwrap_or_default())?;
            }
            conn.wire.put(&all_results_as_text)?;
            conn.pipeline.statements += 1;
            // The unnamed portal, and no limit on its rows.
            conn.wire.send(b'E', &[&[0; 5]])
        })
    }

    /// Queues a Parse unless the server already holds the statement, and returns its name.
    fn parse(&mut self, sql: &str, keep: bool) -> Result<String> {
        if keep && let Some(name) = self.pipeline.prepared.get(sql) {
            return Ok(name.to_string());
        }
        if keep && self.pipeline.prepared.len() >= MAX_PREPARED {
            self.forget_prepared();
        }
        while let Some(name) = self.pipeline.to_close.pop() {
            self.wire
                .send(b'C', &[b"S", name.to_string().as_bytes(), b"\0"])?;
            self.pipeline.closing.push(name);
        }
        let mut name = String::new();
        if keep {
            self.pipeline.names_used += 1;
            self.pipeline
                .prepared
                .insert(sql.to_owned(), self.pipeline.names_used);
            name = self.pipeline.names_used.to_string();
        }
        let no_types = [0; 2];
        self.wire.send(
            b'P',
            &[name.as_bytes(), b"\0", &encode(sql), b"\0", &no_types],
        )?;
        Ok(name)
    }
}
