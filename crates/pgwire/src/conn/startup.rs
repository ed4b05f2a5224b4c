//! From a connection string to a connection that is ready: each host in turn, TLS, then
//! authentication.

use std::sync::Arc;
use std::time::Instant;

use socket2::SockAddr;
use txferry_core::{Error, ErrorKind, Result};

use super::auth::authenticate;
use super::{Conn, Options, check_text};
use crate::cancel::Canceller;
use crate::conninfo::{ConnInfo, Host, SessionAttrs, SslMode};
use crate::message::{self, unexpected};
use crate::socket::{self, Patience};
use crate::sqlstate::{
    INVALID_AUTHORIZATION_SPECIFICATION, INVALID_CATALOG_NAME, INVALID_PASSWORD,
};
use crate::tag::backend;
use crate::tls;
use crate::wire::Wire;

const PROTOCOL_3_0: i32 = 3 << 16;

impl Conn {
    /// Connects to the first host of the connection string that can be reached and is of the kind
    /// wanted. A host that refuses the login ends the search.
    pub fn connect(info: &ConnInfo, options: &Options) -> Result<Conn> {
        let passes: &[SessionAttrs] = match &info.session_attrs {
            SessionAttrs::PreferStandby => &[SessionAttrs::Standby, SessionAttrs::Any],
            attrs => std::slice::from_ref(attrs),
        };
        let mut last_error = Error::failed("the connection string names no host");
        for attrs in passes {
            for host in &info.hosts {
                let attempt = Attempt {
                    info,
                    options,
                    host,
                };
                last_error = match attempt.connect(*attrs) {
                    Ok(conn) => return Ok(conn),
                    Err(error) if error.kind() == ErrorKind::Stopped => return Err(error),
                    Err(error) => advise(error).context(format!("cannot connect to {host}")),
                };
                if !last_error.is_transient() {
                    return Err(last_error);
                }
            }
        }
        Err(last_error)
    }

    /// What the server is, if that is not the kind that `target_session_attrs` asks for.
    fn wrong_kind(&mut self, attrs: SessionAttrs) -> Result<Option<&'static str>> {
        const IS_STANDBY: &str = "select pg_catalog.pg_is_in_recovery()";
        const IS_READ_ONLY: &str =
            "select pg_catalog.current_setting('transaction_read_only')::pg_catalog.bool";
        let standby = ["in_hot_standby"];
        let read_only = ["in_hot_standby", "default_transaction_read_only"];
        Ok(match attrs {
            SessionAttrs::Any | SessionAttrs::PreferStandby => None,
            SessionAttrs::ReadWrite => self
                .is_any_on(&read_only, IS_READ_ONLY)?
                .then_some("read-only"),
            SessionAttrs::ReadOnly => {
                (!self.is_any_on(&read_only, IS_READ_ONLY)?).then_some("writable")
            }
            SessionAttrs::Primary => self.is_any_on(&standby, IS_STANDBY)?.then_some("a standby"),
            SessionAttrs::Standby => {
                (!self.is_any_on(&standby, IS_STANDBY)?).then_some("a primary")
            }
        })
    }

    /// Whether one of these parameters is on. As in libpq, the query tells instead if they have not
    /// all been reported, which a pooler may fail to do.
    fn is_any_on(&mut self, names: &[&str], query: &str) -> Result<bool> {
        if names.iter().all(|name| self.parameter(name).is_some()) {
            return Ok(names.iter().any(|name| self.parameter(name) == Some("on")));
        }
        let rows = self.simple(query)?;
        Ok(rows.first().and_then(|row| row.opt(0)) == Some("t"))
    }
}

/// Adds help to the usual failures to connect.
fn advise(error: Error) -> Error {
    if error.help().is_some() {
        return error;
    }
    let help = match error.code() {
        Some(INVALID_PASSWORD) => {
            "check the user and the password in the connection string, PGPASSWORD or the pgpass \
             file"
        }
        Some(INVALID_AUTHORIZATION_SPECIFICATION) => {
            "check that the role exists and may log in, and that pg_hba.conf lets it in from here"
        }
        Some(INVALID_CATALOG_NAME) => {
            "check the database's name, or create it with CREATE DATABASE"
        }
        None if error.is_transient() => {
            "check the host and the port, and that the server is running"
        }
        _ => return error,
    };
    error.with_help(help)
}

/// Whether a connection is encrypted.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Transport {
    Plain,
    Tls,
}

/// The attempt to connect to one host.
struct Attempt<'a> {
    info: &'a ConnInfo,
    options: &'a Options,
    host: &'a Host,
}

impl Attempt<'_> {
    /// A new `connect_timeout`, from now.
    fn patience(&self) -> Patience {
        let timeout = self.info.connect_timeout;
        Patience {
            stop: self.options.stop.clone(),
            deadline: timeout.and_then(|timeout| Instant::now().checked_add(timeout)),
        }
    }

    /// Tries each of the host's addresses.
    fn connect(&self, attrs: SessionAttrs) -> Result<Conn> {
        let mut last_error = Error::transient("the host's name has no address");
        for address in socket::resolve(self.host, &self.patience())? {
            let outcome = self.connect_to(&address).and_then(|mut conn| {
                let wrong_kind = conn.wrong_kind(attrs)?;
                conn.wire.patience.deadline = None;
                Ok((conn, wrong_kind))
            });
            last_error = match outcome {
                Ok((conn, None)) => return Ok(conn),
                // A failover may be under way, so this is worth another try.
                Ok((_, Some(kind))) => Error::transient(format!(
                    "the server is {kind}, which is not what target_session_attrs asks for"
                ))
                .with_help("list a server of that kind in the connection string, or promote one"),
                Err(error) if error.is_transient() => error,
                Err(error) => return Err(error),
            };
        }
        Err(last_error)
    }

    /// Connects with or without TLS, as `sslmode` says. The modes `allow` and `prefer` try the
    /// other way if the first is turned down.
    fn connect_to(&self, address: &SockAddr) -> Result<Conn> {
        let mode = if address.is_unix() {
            SslMode::Disable
        } else {
            self.info.ssl.mode
        };
        let mut transport = if mode >= SslMode::Prefer {
            Transport::Tls
        } else {
            Transport::Plain
        };
        let first_error = match self.connect_once(address, &mut transport) {
            Err(error) if may_be_due_to_transport(&error) => error,
            outcome => return outcome,
        };
        let mut other = match (mode, transport) {
            (SslMode::Allow, Transport::Plain) => Transport::Tls,
            (SslMode::Prefer, Transport::Tls) => Transport::Plain,
            _ => return Err(first_error),
        };
        match self.connect_once(address, &mut other) {
            // That pg_hba.conf does not allow the second way says less than why the first failed.
            Err(error) if error.code() == Some(INVALID_AUTHORIZATION_SPECIFICATION) => {
                Err(first_error)
            }
            outcome => outcome,
        }
    }

    /// Opens one socket and logs in. `transport` comes in as what to ask for. It is changed to
    /// `Plain` if things do not get as far as a TLS handshake.
    fn connect_once(&self, address: &SockAddr, transport: &mut Transport) -> Result<Conn> {
        let ssl = &self.info.ssl;
        let asks_for_tls = *transport == Transport::Tls;
        *transport = Transport::Plain;
        let patience = self.patience();
        let socket = socket::connect(address, &self.info.tcp, &patience)?;
        let mut wire = Wire::new(socket, patience);
        if asks_for_tls && (ssl.direct || tls::is_offered(&mut wire)?) {
            *transport = Transport::Tls;
            tls::handshake(&mut wire, ssl, &self.host.name)?;
        } else if asks_for_tls && ssl.mode >= SslMode::Require {
            return Err(
                Error::failed("sslmode requires TLS, and the server does not offer it")
                    .with_help("set ssl = on on the server, or use sslmode=prefer"),
            );
        }
        self.log_in(wire, address)
    }

    fn log_in(&self, mut wire: Wire, address: &SockAddr) -> Result<Conn> {
        wire.put(&self.startup_packet()?)?;
        authenticate(&mut wire, self.info, self.host)?;
        let canceller = Canceller {
            address: Arc::new(address.clone()),
            key: Vec::new(),
        };
        let mut conn = Conn::new(wire, canceller);
        loop {
            let message = conn.next()?;
            let body = conn.wire.body(&message);
            match message.tag {
                backend::BACKEND_KEY_DATA => conn.canceller.key = body.to_vec(),
                backend::ERROR_RESPONSE => return Err(message::server_error(body)),
                backend::READY_FOR_QUERY => break,
                tag => return Err(unexpected(tag)),
            }
        }
        Ok(conn)
    }

    fn startup_packet(&self) -> Result<Vec<u8>> {
        let mut body = PROTOCOL_3_0.to_be_bytes().to_vec();
        for (name, value) in self.startup_parameters() {
            for text in [name, value] {
                check_text(text)?;
                body.extend_from_slice(text.as_bytes());
                body.push(0);
            }
        }
        body.push(0);
        let length = (size_of::<i32>() + body.len()) as i32;
        Ok([&length.to_be_bytes(), &body[..]].concat())
    }

    fn startup_parameters(&self) -> Vec<(&str, &str)> {
        let info = self.info;
        let mut parameters = vec![
            ("user", info.user.as_str()),
            ("database", &info.dbname),
            ("application_name", &info.application_name),
            ("client_encoding", "UTF8"),
        ];
        if let Some(options) = &info.options {
            parameters.push(("options", options));
        }
        if self.options.replication {
            parameters.push(("replication", "database"));
        }
        for (name, value) in &self.options.settings {
            parameters.retain(|(earlier, _)| !earlier.eq_ignore_ascii_case(name));
            parameters.push((name, value));
        }
        parameters
    }
}

/// Whether the failure is one of TLS itself, or a refusal by `pg_hba.conf`.
fn may_be_due_to_transport(error: &Error) -> bool {
    let code = error.code();
    error.kind() == ErrorKind::Failed
        && matches!(code, None | Some(INVALID_AUTHORIZATION_SPECIFICATION))
}
