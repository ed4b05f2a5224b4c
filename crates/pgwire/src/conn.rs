//! A connection, and the requests that wait for their answer.
//!
//! A server's error leaves the connection usable. Any failure that leaves an exchange half done
//! (the network, a stop) breaks it: every later call returns that same error.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use txferry_core::{Error, ErrorKind, Result, Stop};

use crate::message::{self, unexpected};
use crate::pipeline::Pipeline;
use crate::socket::Patience;
use crate::sqlstate::WARNING_FOR_USER;
use crate::wire::{Frame, Wire};
use crate::{Canceller, ConnInfo, Row, encode, literal, startup};

/// How long the rest of an unwanted answer may take.
pub(crate) const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_WARNINGS: usize = 1000;

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Connect to a logical walsender.
    pub replication: bool,
    /// These override the connection string's `options`, and the role's and the database's
    /// settings.
    pub settings: Vec<(String, String)>,
    pub stop: Stop,
}

pub struct Conn {
    pub(crate) wire: Wire,
    pub(crate) canceller: Canceller,
    pub(crate) pipeline: Pipeline,
    pub(crate) streaming: bool,
    parameters: HashMap<String, String>,
    warnings: BTreeSet<String>,
    pid: Option<i32>,
    in_transaction: bool,
    broken: Option<Error>,
}

impl Conn {
    pub fn connect(info: &ConnInfo, options: &Options) -> Result<Conn> {
        startup::connect(info, options)
    }

    pub(crate) fn new(wire: Wire, canceller: Canceller) -> Conn {
        let (pipeline, parameters, warnings) = Default::default();
        Conn {
            wire,
            canceller,
            pipeline,
            streaming: false,
            parameters,
            warnings,
            pid: None,
            in_transaction: false,
            broken: None,
        }
    }

    /// The server's major version.
    pub fn version(&self) -> u32 {
        let major = self
            .parameter("server_version")
            .and_then(|text| text.split(|c: char| !c.is_ascii_digit()).next());
        major.and_then(|digits| digits.parse().ok()).unwrap_or(0)
    }

    /// A setting that the server reports by itself, such as `server_encoding` or `is_superuser`.
    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.parameters.get(name).map(String::as_str)
    }

    pub fn backend_pid(&self) -> i32 {
        self.pid.unwrap_or_else(|| {
            self.canceller
                .key
                .first_chunk()
                .map_or(0, |pid| i32::from_be_bytes(*pid))
        })
    }

    /// Changes the session's settings by statements, which any proxy passes on, and makes sure that
    /// they hold.
    ///
    /// It also learns the server's real process id, where a proxy has given one of its own making.
    pub fn configure(&mut self, settings: &[(&str, &str)]) -> Result<()> {
        let (mut set, mut show) = (Vec::new(), Vec::new());
        for (name, value) in settings {
            set.push(format!(
                "pg_catalog.set_config({}, {}, false)",
                literal(name),
                literal(value)
            ));
            show.push(format!(
                "pg_catalog.current_setting({}, true)",
                literal(name)
            ));
        }
        let select = |items: Vec<String>| {
            format!("select {}, pg_catalog.pg_backend_pid()", items.join(", "))
        };
        let given = self
            .simple(&format!("set statement_timeout = 0; {}", select(set)))?
            .pop()
            .unwrap_or_default();
        let found = self.simple(&select(show))?.pop().unwrap_or_default();
        if let Some(column) =
            (0..=settings.len()).find(|column| given.opt(*column) != found.opt(*column))
        {
            let lost = settings
                .get(column)
                .map_or("server process".to_owned(), |(name, _)| {
                    format!("setting {name}")
                });
            return Err(Error::failed(format!(
                "the session did not keep its {lost} from one statement to the next"
            ))
            .with_help("connect to the server itself, or through a pooler in session mode"));
        }
        self.pid = Some(found.parse(settings.len())?);
        Ok(())
    }

    /// The distinct messages that statements have raised with the code [`WARNING_FOR_USER`] since
    /// the last call.
    pub fn take_warnings(&mut self) -> BTreeSet<String> {
        std::mem::take(&mut self.warnings)
    }

    /// Whether a transaction block, failed or not, was open after the last answer.
    pub fn in_transaction(&self) -> bool {
        self.in_transaction
    }

    pub fn canceller(&self) -> Canceller {
        self.canceller.clone()
    }

    /// Changes which stop the waits notice. With `Stop::default()`, an idle connection can tidy up
    /// after a stop.
    pub fn set_stop(&mut self, stop: Stop) {
        self.wire.patience.stop = stop;
    }

    /// Runs one or more statements.
    pub fn execute(&mut self, sql: &str) -> Result<()> {
        self.simple(sql).map(drop)
    }

    /// Runs one or more statements, and returns the rows of the last that returned any.
    pub fn simple(&mut self, sql: &str) -> Result<Vec<Row>> {
        self.send_query(sql)?;
        let (mut rows, mut fresh, mut failure) = (Vec::new(), true, None);
        self.exchange(|conn| {
            loop {
                let frame = conn.next()?;
                let body = conn.wire.body(&frame);
                match frame.tag {
                    b'D' => {
                        if std::mem::take(&mut fresh) {
                            rows.clear();
                        }
                        Row::decode(body)
                            .map_or_else(|error| failure = Some(error), |row| rows.push(row));
                    }
                    b'T' => fresh = true,
                    b'E' => failure = Some(message::server_error(body)),
                    b'G' => conn.refuse_copy_in().and_then(|()| conn.wire.flush())?,
                    b'C' | b'I' | b'H' | b'd' | b'c' => {}
                    b'Z' => return Ok(()),
                    tag => return Err(unexpected(tag)),
                }
            }
        })?;
        failure.map_or(Ok(rows), Err)
    }

    /// Runs one statement with text parameters.
    pub fn query(&mut self, sql: &str, params: &[&str]) -> Result<Vec<Row>> {
        self.check_idle()?;
        self.queue_text(sql, params)?;
        Ok(self
            .finish()?
            .pop()
            .map(|outcome| outcome.rows)
            .unwrap_or_default())
    }

    pub fn query_one(&mut self, sql: &str, params: &[&str]) -> Result<Row> {
        let [row] = <[Row; 1]>::try_from(self.query(sql, params)?).map_err(|rows| {
            Error::failed(format!(
                "a query returned {} rows instead of one",
                rows.len()
            ))
            .with_note(sql)
        })?;
        Ok(row)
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
        self.send_query(sql).inspect(|()| self.streaming = true)
    }

    pub fn finish_copy_out(&mut self, mut each: impl FnMut(&[u8]) -> Result<()>) -> Result<u64> {
        self.streaming = false;
        let (mut rows, mut copying, mut failure) = (0, false, None);
        let exchanged = self.exchange(|conn| {
            loop {
                let frame = conn.next()?;
                let body = conn.wire.body(&frame);
                match frame.tag {
                    b'd' => {
                        if let Err(error) = each(body) {
                            failure = Some(error);
                            conn.canceller.cancel();
                            return conn.drain();
                        }
                    }
                    b'H' => copying = true,
                    b'C' if std::mem::take(&mut copying) => rows += message::row_count(body),
                    b'E' => failure = Some(message::server_error(body)),
                    b'C' | b'c' | b'T' | b'D' | b'I' => {}
                    b'Z' => return Ok(()),
                    tag => return Err(unexpected(tag)),
                }
            }
        });
        failure.map_or(exchanged.map(|()| rows), Err)
    }

    pub(crate) fn send_query(&mut self, sql: &str) -> Result<()> {
        self.check_idle()?;
        check_text(sql)?;
        self.wire.patience.stop.check()?;
        self.exchange(|conn| {
            conn.wire
                .send(b'Q', &[&encode(sql), b"\0"])
                .and_then(|()| conn.wire.flush())
        })
    }

    pub(crate) fn refuse_copy_in(&mut self) -> Result<()> {
        self.wire.send(b'f', &[b"the client has no data to send\0"])
    }

    /// Discards the rest of an answer, in bounded time.
    pub(crate) fn drain(&mut self) -> Result<()> {
        let usual = std::mem::replace(&mut self.wire.patience, Patience::at_most(DRAIN_TIMEOUT));
        self.wire.flush()?;
        while self.next()?.tag != b'Z' {}
        self.wire.patience = usual;
        Ok(())
    }

    fn check_idle(&self) -> Result<()> {
        match &self.broken {
            Some(error) => Err(error.clone()),
            None if self.streaming || !self.pipeline.is_empty() => Err(Error::failed(
                "a statement was sent on a connection that is in a pipeline or a stream",
            )),
            None => Ok(()),
        }
    }

    /// Does work whose failure leaves the two ends out of step.
    #[inline]
    pub(crate) fn exchange<T>(&mut self, work: impl FnOnce(&mut Conn) -> Result<T>) -> Result<T> {
        if let Some(error) = &self.broken {
            return Err(error.clone());
        }
        work(self).inspect_err(|error| self.broken = Some(error.clone()))
    }

    /// The next message that answers a request.
    #[inline]
    pub(crate) fn next(&mut self) -> Result<Frame> {
        loop {
            let frame = self.wire.next()?;
            if frame.tag == b'd' || self.note(&frame)? {
                return Ok(frame);
            }
        }
    }

    /// Deals with what may come at any time, and says whether the message is also the caller's
    /// business.
    pub(crate) fn note(&mut self, frame: &Frame) -> Result<bool> {
        let body = self.wire.body(frame);
        match frame.tag {
            b'S' => {
                let mut strings = message::strings(body);
                self.parameters.extend(strings.next().zip(strings.next()));
            }
            b'N' => {
                let [code, text] =
                    ['C', 'M'].map(|kind| message::field(body, kind).unwrap_or_default());
                if code != WARNING_FOR_USER {
                    tracing::debug!("the server says: {text}");
                } else if self.warnings.len() < MAX_WARNINGS {
                    self.warnings.insert(text);
                }
            }
            b'A' => {}
            b'E' if message::is_fatal(body) => return Err(message::server_error(body)),
            b'Z' => {
                self.in_transaction = body != b"I";
                return Ok(true);
            }
            _ => return Ok(true),
        }
        Ok(false)
    }
}

/// A zero byte would end the text early, and the rest would be read as something else.
pub(crate) fn check_text(text: &str) -> Result<()> {
    if text.contains('\0') {
        Err(Error::failed("text for the server holds a zero byte"))
    } else {
        Ok(())
    }
}

impl Drop for Conn {
    fn drop(&mut self) {
        match &self.broken {
            // The server would go on with the statement, and keep its locks, until it next wrote to
            // the socket.
            Some(error) if error.kind() == ErrorKind::Stopped => self.canceller.cancel(),
            Some(_) => {}
            None => {
                self.wire.patience = Patience::at_most(Duration::ZERO);
                self.wire
                    .send(b'X', &[])
                    .and_then(|()| self.wire.flush())
                    .ok();
            }
        }
    }
}

impl std::fmt::Debug for Conn {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Conn")
            .field("backend_pid", &self.backend_pid())
            .finish_non_exhaustive()
    }
}
