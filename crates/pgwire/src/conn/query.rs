//! The requests that wait for their answer: statements, and `COPY … TO STDOUT`.

use txferry_core::{Error, Result};

use super::Conn;
use crate::message::{self, unexpected};
use crate::row::Row;
use crate::tag::backend;
use crate::text::literal;

impl Conn {
    /// Runs one or more statements.
    pub fn execute(&mut self, sql: &str) -> Result<()> {
        self.simple(sql)?;
        Ok(())
    }

    /// Runs one or more statements, and returns the rows of the last that returned any.
    pub fn simple(&mut self, sql: &str) -> Result<Vec<Row>> {
        self.send_query(sql)?;
        let mut rows = Vec::new();
        let mut failure = None;
        self.exchange(|conn| conn.read_rows(&mut rows, &mut failure))?;
        match failure {
            Some(error) => Err(error),
            None => Ok(rows),
        }
    }

    /// Reads the answer to a simple query. An error that leaves the connection usable goes into
    /// `failure`.
    fn read_rows(&mut self, rows: &mut Vec<Row>, failure: &mut Option<Error>) -> Result<()> {
        let mut is_new_result = true;
        loop {
            let message = self.next()?;
            let body = self.wire.body(&message);
            match message.tag {
                backend::ROW_DESCRIPTION => is_new_result = true,
                backend::DATA_ROW => {
                    if is_new_result {
                        rows.clear();
                        is_new_result = false;
                    }
                    match Row::decode(body) {
                        Ok(row) => rows.push(row),
                        Err(error) => *failure = Some(error),
                    }
                }
                backend::ERROR_RESPONSE => *failure = Some(message::server_error(body)),
                backend::COPY_IN_RESPONSE => {
                    self.refuse_copy_in()?;
                    self.wire.flush()?;
                }
                backend::COMMAND_COMPLETE
                | backend::EMPTY_QUERY_RESPONSE
                | backend::COPY_OUT_RESPONSE
                | backend::COPY_DATA
                | backend::COPY_DONE => {}
                backend::READY_FOR_QUERY => return Ok(()),
                tag => return Err(unexpected(tag)),
            }
        }
    }

    /// Runs one statement with text parameters.
    pub fn query(&mut self, sql: &str, params: &[&str]) -> Result<Vec<Row>> {
        self.check_idle()?;
        self.queue_text(sql, params)?;
        let outcome = self.finish()?.pop().unwrap_or_default();
        Ok(outcome.rows)
    }

    /// As [`Conn::query`], for a statement that must return exactly one row.
    pub fn query_one(&mut self, sql: &str, params: &[&str]) -> Result<Row> {
        let mut rows = self.query(sql, params)?;
        if rows.len() != 1 {
            let message = format!("a query returned {} rows instead of one", rows.len());
            return Err(Error::failed(message).with_note(sql));
        }
        Ok(rows.remove(0))
    }

    /// Changes the session's settings by statements, which any proxy passes on, and makes sure that
    /// they hold.
    ///
    /// It also learns the server's real process id, where a proxy has given one of its own making.
    pub fn configure(&mut self, settings: &[(&str, &str)]) -> Result<()> {
        self.configure_where("true", settings).map(drop)
    }

    /// As [`Conn::configure`], but changes nothing and returns false behind a proxy that has made
    /// up a process id. That may be a pooler, which would hand the settings on to other clients.
    pub fn configure_if_direct(&mut self, settings: &[(&str, &str)]) -> Result<bool> {
        let pid = self.backend_pid();
        self.configure_where(&format!("pg_catalog.pg_backend_pid() = {pid}"), settings)
    }

    fn configure_where(&mut self, condition: &str, settings: &[(&str, &str)]) -> Result<bool> {
        let mut set = Vec::new();
        let mut show = Vec::new();
        for (name, value) in settings {
            let name = literal(name);
            let value = literal(value);
            set.push(format!("pg_catalog.set_config({name}, {value}, false)"));
            show.push(format!("pg_catalog.current_setting({name}, true)"));
        }
        let select =
            |items: &[String]| format!("select {}, pg_catalog.pg_backend_pid()", items.join(", "));
        let set = select(&set);
        let sql = format!("set local statement_timeout = 0; {set} where {condition}");
        let Some(given) = self.simple(&sql)?.pop() else {
            return Ok(false);
        };
        let found = self.simple(&select(&show))?.pop().unwrap_or_default();
        let pid_column = settings.len();
        for column in 0..=pid_column {
            if given.opt(column) != found.opt(column) {
                return Err(session_not_kept(settings.get(column)));
            }
        }
        self.pid = Some(found.parse(pid_column)?);
        Ok(true)
    }

    /// Runs `COPY … TO STDOUT`, hands over each message, and returns the number of rows.
    ///
    /// If `each` fails, the statement is cancelled, which may fail the transaction that it is in.
    pub fn copy_out(&mut self, sql: &str, each: impl FnMut(&[u8]) -> Result<()>) -> Result<u64> {
        self.start_copy_out(sql)?;
        self.finish_copy_out(each)
    }

    /// The first half of [`Conn::copy_out`]. The connection takes no other statement until the
    /// second.
    pub fn start_copy_out(&mut self, sql: &str) -> Result<()> {
        self.send_query(sql)?;
        self.streaming = true;
        Ok(())
    }

    /// The second half of [`Conn::copy_out`].
    pub fn finish_copy_out(&mut self, each: impl FnMut(&[u8]) -> Result<()>) -> Result<u64> {
        self.streaming = false;
        let mut failure = None;
        let rows = self.exchange(|conn| conn.read_copy_out(each, &mut failure));
        match failure {
            Some(error) => Err(error),
            None => rows,
        }
    }

    /// Reads the answer to a `COPY … TO STDOUT`, and returns the number of rows. An error of the
    /// server or of `each` goes into `failure`.
    fn read_copy_out(
        &mut self,
        mut each: impl FnMut(&[u8]) -> Result<()>,
        failure: &mut Option<Error>,
    ) -> Result<u64> {
        let mut rows = 0;
        // Other statements may come with the COPY, and their rows do not count.
        let mut is_copying = false;
        loop {
            let message = self.next()?;
            let body = self.wire.body(&message);
            match message.tag {
                backend::COPY_DATA => {
                    if let Err(error) = each(body) {
                        *failure = Some(error);
                        self.canceller.cancel();
                        self.drain()?;
                        return Ok(rows);
                    }
                }
                backend::COPY_OUT_RESPONSE => is_copying = true,
                backend::COMMAND_COMPLETE if is_copying => {
                    rows += message::row_count(body);
                    is_copying = false;
                }
                backend::ERROR_RESPONSE => *failure = Some(message::server_error(body)),
                backend::COMMAND_COMPLETE
                | backend::COPY_DONE
                | backend::ROW_DESCRIPTION
                | backend::DATA_ROW
                | backend::EMPTY_QUERY_RESPONSE => {}
                backend::READY_FOR_QUERY => return Ok(rows),
                tag => return Err(unexpected(tag)),
            }
        }
    }
}

/// The error for a session that lost a setting, or with `None` moved to another server process.
fn session_not_kept(setting: Option<&(&str, &str)>) -> Error {
    let lost = match setting {
        Some((name, _)) => format!("setting {name}"),
        None => "server process".to_owned(),
    };
    Error::failed(format!(
        "the session did not keep its {lost} from one statement to the next"
    ))
    .with_help("connect to the server itself, or through a pooler in session mode")
}
