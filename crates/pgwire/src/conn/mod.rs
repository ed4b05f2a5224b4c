//! A connection, and what every kind of exchange on it shares. The kinds are in the child modules.
//!
//! A server's error leaves the connection usable. Any failure that leaves an exchange half done
//! (the network, a stop) breaks it: every later call returns that same error.

mod ahead;
mod auth;
mod pipeline;
mod query;
mod replication;
mod scram;
mod startup;

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use txferry_core::{Error, ErrorKind, Result, Stop};

pub use self::ahead::FAILED_AHEAD;
use self::pipeline::Pipeline;
pub use self::pipeline::{Failure, Outcome};
pub use self::replication::StreamMessage;
use crate::cancel::Canceller;
use crate::encoding::encode;
use crate::message::{self, field};
use crate::socket::Patience;
use crate::sqlstate::WARNING_FOR_USER;
use crate::tag::{backend, frontend};
use crate::wire::{Message, Wire};

/// How long the rest of an unwanted answer may take.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_WARNINGS: usize = 1000;

/// How to connect, besides what the connection string says.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Connect to a logical walsender.
    pub replication: bool,
    /// These override the connection string's `options`, and the role's and the database's
    /// settings.
    pub settings: Vec<(String, String)>,
    pub stop: Stop,
}

/// A session on a PostgreSQL server.
pub struct Conn {
    wire: Wire,
    canceller: Canceller,
    pipeline: Pipeline,
    /// How many pipelines have been sent ahead, and not answered.
    unanswered: usize,
    /// A `COPY … TO STDOUT` or a replication stream has been started, and not ended.
    streaming: bool,
    parameters: HashMap<String, String>,
    warnings: BTreeSet<String>,
    /// The process id that the server itself has given, in [`Conn::configure`].
    pid: Option<i32>,
    in_transaction: bool,
    /// The failure that left an exchange half done.
    broken: Option<Error>,
}

/// Whom a message from the server is for.
#[derive(PartialEq, Eq)]
enum Addressee {
    /// It may come at any time, and has been dealt with.
    Connection,
    /// It is part of the answer to the request in hand.
    Request,
}

impl Conn {
    fn new(wire: Wire, canceller: Canceller) -> Conn {
        Conn {
            wire,
            canceller,
            pipeline: Pipeline::default(),
            unanswered: 0,
            streaming: false,
            parameters: HashMap::new(),
            warnings: BTreeSet::new(),
            pid: None,
            in_transaction: false,
            broken: None,
        }
    }

    /// The server's major version.
    pub fn version(&self) -> u32 {
        let text = self.parameter("server_version").unwrap_or_default();
        let major = text.split(|c: char| !c.is_ascii_digit()).next();
        major.and_then(|digits| digits.parse().ok()).unwrap_or(0)
    }

    /// A setting that the server reports by itself, such as `server_encoding` or `is_superuser`.
    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.parameters.get(name).map(String::as_str)
    }

    /// The id of the server's process for this session. Behind a proxy it is right only after
    /// [`Conn::configure`].
    pub fn backend_pid(&self) -> i32 {
        self.pid.or(self.canceller.pid()).unwrap_or(0)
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

    /// Sends statements by the simple protocol, and does not wait for their answer.
    fn send_query(&mut self, sql: &str) -> Result<()> {
        self.check_idle()?;
        check_text(sql)?;
        self.wire.patience.stop.check()?;
        self.exchange(|conn| {
            conn.wire.send(frontend::QUERY, &[&encode(sql), b"\0"])?;
            conn.wire.flush()
        })?;
        self.await_answers(0).map(drop)
    }

    /// Buffers the answer to a `COPY … FROM STDIN` for which there is no data, which fails it.
    fn refuse_copy_in(&mut self) -> Result<()> {
        let reason = b"the client has no data to send\0";
        self.wire.send(frontend::COPY_FAIL, &[reason])
    }

    /// Discards the rest of an answer, in bounded time.
    fn drain(&mut self) -> Result<()> {
        let usual = std::mem::replace(&mut self.wire.patience, Patience::at_most(DRAIN_TIMEOUT));
        self.wire.flush()?;
        while self.next()?.tag != backend::READY_FOR_QUERY {}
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

    /// Does work whose failure leaves the two ends out of step, and so breaks the connection.
    #[inline]
    fn exchange<T>(&mut self, work: impl FnOnce(&mut Conn) -> Result<T>) -> Result<T> {
        if let Some(error) = &self.broken {
            return Err(error.clone());
        }
        let outcome = work(self);
        if let Err(error) = &outcome {
            self.broken = Some(error.clone());
        }
        outcome
    }

    /// The next message that answers a request.
    #[inline]
    fn next(&mut self) -> Result<Message> {
        loop {
            let message = self.wire.next()?;
            // COPY data is the bulk of all messages, so it skips the call.
            if message.tag == backend::COPY_DATA || self.route(&message)? == Addressee::Request {
                return Ok(message);
            }
        }
    }

    /// Deals with what a message says about the session, and says whether it also answers a
    /// request.
    fn route(&mut self, message: &Message) -> Result<Addressee> {
        let body = self.wire.body(message);
        match message.tag {
            backend::PARAMETER_STATUS => {
                let mut strings = message::strings(body);
                if let Some(name) = strings.next()
                    && let Some(value) = strings.next()
                {
                    self.parameters.insert(name, value);
                }
                Ok(Addressee::Connection)
            }
            backend::NOTICE_RESPONSE => {
                let text = field(body, field::MESSAGE).unwrap_or_default();
                if field(body, field::CODE).as_deref() != Some(WARNING_FOR_USER) {
                    tracing::debug!("the server says: {text}");
                } else if self.warnings.len() < MAX_WARNINGS {
                    self.warnings.insert(text);
                }
                Ok(Addressee::Connection)
            }
            backend::NOTIFICATION_RESPONSE => Ok(Addressee::Connection),
            backend::ERROR_RESPONSE if message::is_fatal(body) => Err(message::server_error(body)),
            backend::READY_FOR_QUERY => {
                const IDLE: &[u8] = b"I";
                self.in_transaction = body != IDLE;
                Ok(Addressee::Request)
            }
            _ => Ok(Addressee::Request),
        }
    }

    /// Tells the server that the session is over, without waiting for anything.
    fn terminate(&mut self) -> Result<()> {
        self.wire.patience = Patience::at_most(Duration::ZERO);
        self.wire.send(frontend::TERMINATE, &[])?;
        self.wire.flush()
    }
}

/// A zero byte would end the text early, and the rest would be read as something else.
fn check_text(text: &str) -> Result<()> {
    if text.contains('\0') {
        return Err(Error::failed("text for the server holds a zero byte"));
    }
    Ok(())
}

impl Drop for Conn {
    fn drop(&mut self) {
        match &self.broken {
            // The server would go on with the statement, and keep its locks, until it next wrote to
            // the socket.
            Some(error) if error.kind() == ErrorKind::Stopped => self.canceller.cancel(),
            Some(_) => {}
            None => {
                self.terminate().ok();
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
