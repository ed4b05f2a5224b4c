//! From a connection string to a connection that is ready: each host in turn, TLS, then
//! authentication.

use std::sync::Arc;
use std::time::Instant;

use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{
    ChannelBinding, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256,
};
use socket2::SockAddr;
use txferry_core::{Error, ErrorKind, Result};

use crate::conn::check_text;
use crate::conninfo::{Host, SessionAttrs, SslMode, Wish};
use crate::message::{self, Fields, unexpected};
use crate::socket::{self, Patience};
use crate::wire::Wire;
use crate::{Canceller, Conn, ConnInfo, Options, tls};

const NOT_LET_IN: &str = "28000";
const PROTOCOL_3_0: i32 = 3 << 16;
/// Until the server has shown that it is PostgreSQL, a longer message is taken for another
/// protocol's greeting.
const LONGEST_GREETING: usize = 30_000;

pub(crate) fn connect(info: &ConnInfo, options: &Options) -> Result<Conn> {
    let passes: &[SessionAttrs] = match &info.session_attrs {
        SessionAttrs::PreferStandby => &[SessionAttrs::Standby, SessionAttrs::Any],
        attrs => std::slice::from_ref(attrs),
    };
    let mut last = Error::failed("the connection string names no host");
    for (attrs, host) in passes
        .iter()
        .flat_map(|attrs| info.hosts.iter().map(move |host| (*attrs, host)))
    {
        match (Attempt {
            info,
            options,
            host,
        })
        .connect(attrs)
        {
            Ok(conn) => return Ok(conn),
            Err(error) if error.kind() == ErrorKind::Stopped => return Err(error),
            Err(error) => last = advise(error).context(format!("cannot connect to {host}")),
        }
        if last.kind() != ErrorKind::Transient {
            break;
        }
    }
    Err(last)
}

fn advise(error: Error) -> Error {
    let help = match (error.code(), error.kind()) {
        _ if error.help().is_some() => return error,
        (Some("28P01"), _) => {
            "check the user and the password in the connection string, PGPASSWORD or the pgpass file"
        }
        (Some(NOT_LET_IN), _) => {
            "check that the role exists and may log in, and that pg_hba.conf lets it in from here"
        }
        (Some("3D000"), _) => "check the database's name, or create it with CREATE DATABASE",
        (None, ErrorKind::Transient) => {
            "check the host and the port, and that the server is running"
        }
        _ => return error,
    };
    error.with_help(help)
}

struct Attempt<'a> {
    info: &'a ConnInfo,
    options: &'a Options,
    host: &'a Host,
}

impl Attempt<'_> {
    fn patience(&self) -> Patience {
        let deadline = self
            .info
            .connect_timeout
            .and_then(|timeout| Instant::now().checked_add(timeout));
        Patience {
            stop: self.options.stop.clone(),
            deadline,
        }
    }

    fn connect(&self, attrs: SessionAttrs) -> Result<Conn> {
        let mut last = Error::transient("the host's name has no address");
        for address in socket::resolve(self.host, &self.patience())? {
            match self.connect_to(&address) {
                Ok(conn) if attrs.accepts(&conn) => return Ok(conn),
                Ok(_) => {
                    last = Error::transient(
                        "the server is not of the kind that target_session_attrs asks for",
                    )
                }
                Err(error) if error.kind() == ErrorKind::Transient => last = error,
                Err(error) => return Err(error),
            }
        }
        Err(last)
    }

    /// `allow` and `prefer` try the other way if the first is turned down.
    fn connect_to(&self, address: &SockAddr) -> Result<Conn> {
        let mode = if address.is_unix() {
            SslMode::Disable
        } else {
            self.info.ssl.mode
        };
        let mut encrypted = false;
        let first = match self.connect_once(address, mode >= SslMode::Prefer, &mut encrypted) {
            Err(error)
                if error.kind() == ErrorKind::Failed
                    && matches!(error.code(), None | Some(NOT_LET_IN)) =>
            {
                error
            }
            outcome => return outcome,
        };
        if !matches!(
            (mode, encrypted),
            (SslMode::Allow, false) | (SslMode::Prefer, true)
        ) {
            return Err(first);
        }
        let second = self.connect_once(address, !encrypted, &mut encrypted);
        second.map_err(|error| {
            if error.code() == Some(NOT_LET_IN) {
                first
            } else {
                error
            }
        })
    }

    fn connect_once(
        &self,
        address: &SockAddr,
        asks_for_tls: bool,
        encrypted: &mut bool,
    ) -> Result<Conn> {
        let ssl = &self.info.ssl;
        let patience = self.patience();
        let mut wire = Wire::new(
            socket::connect(address, &self.info.tcp, &patience)?,
            patience,
        );
        *encrypted = asks_for_tls && (ssl.direct || tls::is_offered(&mut wire)?);
        if *encrypted {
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
        self.authenticate(&mut wire)?;
        let mut conn = Conn::new(
            wire,
            Canceller {
                address: Arc::new(address.clone()),
                key: Vec::new(),
            },
        );
        loop {
            let frame = conn.next()?;
            match frame.tag {
                b'K' => conn.canceller.key = conn.wire.body(&frame).to_vec(),
                b'E' => return Err(message::server_error(conn.wire.body(&frame))),
                b'Z' => break,
                tag => return Err(unexpected(tag)),
            }
        }
        conn.wire.patience.deadline = None;
        Ok(conn)
    }

    fn startup_packet(&self) -> Result<Vec<u8>> {
        let info = self.info;
        let mut pairs = vec![
            ("user", info.user.as_str()),
            ("database", &info.dbname),
            ("application_name", &info.application_name),
            ("client_encoding", "UTF8"),
        ];
        pairs.extend(info.options.as_deref().map(|options| ("options", options)));
        pairs.extend(
            self.options
                .replication
                .then_some(("replication", "database")),
        );
        for (name, value) in &self.options.settings {
            pairs.retain(|(earlier, _)| !earlier.eq_ignore_ascii_case(name));
            pairs.push((name, value));
        }
        let mut body = PROTOCOL_3_0.to_be_bytes().to_vec();
        for text in pairs.into_iter().flat_map(<[&str; 2]>::from) {
            check_text(text)?;
            body.extend(text.bytes().chain([0]));
        }
        Ok([&(body.len() as i32 + 5).to_be_bytes(), &body[..], b"\0"].concat())
    }

    fn authenticate(&self, wire: &mut Wire) -> Result<()> {
        let (request, data) = next_request(wire)?;
        let method = match request {
            0 => "none",
            3 => "password",
            5 => "md5",
            10 => "scram-sha-256",
            _ => {
                return Err(Error::failed(
                    "the server asks for GSSAPI or SSPI authentication, which txferry lacks",
                )
                .with_help("let this role in by scram-sha-256 or cert in pg_hba.conf"));
            }
        };
        if !self.info.allows_auth(method) {
            return Err(Error::failed(format!(
                "require_auth forbids the server's authentication method, {method}"
            )));
        }
        let binding = tls::channel_binding(wire)
            .filter(|_| request == 10 && self.info.channel_binding != Wish::Disable);
        let offers = |mechanism| message::strings(&data).any(|offered| offered == mechanism);
        if self.info.channel_binding == Wish::Require
            && !(binding.is_some() && offers(SCRAM_SHA_256_PLUS))
        {
            return Err(Error::failed(
                "channel_binding=require, but the server does not offer SCRAM over TLS",
            ));
        }
        if request == 0 {
            return Ok(());
        }
        let password = self.info.password_for(self.host).ok_or_else(|| {
            Error::failed(format!(
                "the server asks for the password of {:?}, and none was given",
                self.info.user
            ))
            .with_help("put it in the pgpass file, in PGPASSWORD or in the connection string")
        })?;
        let explain = |error: Error| match password.ends_with(b" ") && error.code().is_some() {
            true => {
                error.with_note("the password ends in a space, which counts, in a pgpass file too")
            }
            false => error,
        };
        match (request, binding) {
            (3, _) => wire.send(b'p', &[&password, b"\0"])?,
            (5, _) => {
                let hash = md5_hash(self.info.user.as_bytes(), &password, Fields(&data).array()?);
                wire.send(b'p', &[hash.as_bytes(), b"\0"])?;
            }
            (_, Some(hash)) if offers(SCRAM_SHA_256_PLUS) => {
                scram(
                    wire,
                    SCRAM_SHA_256_PLUS,
                    &password,
                    ChannelBinding::tls_server_end_point(hash),
                )
                .map_err(explain)?;
            }
            _ if !offers(SCRAM_SHA_256) => {
                return Err(Error::failed(
                    "the server offers no SASL mechanism of txferry's",
                ));
            }
            (_, Some(_)) => scram(
                wire,
                SCRAM_SHA_256,
                &password,
                ChannelBinding::unrequested(),
            )
            .map_err(explain)?,
            (_, None) => scram(
                wire,
                SCRAM_SHA_256,
                &password,
                ChannelBinding::unsupported(),
            )
            .map_err(explain)?,
        }
        expect_request(wire, 0).map(drop).map_err(explain)
    }
}

fn scram(wire: &mut Wire, mechanism: &str, password: &[u8], binding: ChannelBinding) -> Result<()> {
    let failed = |error| Error::failed(format!("SCRAM authentication failed: {error}"));
    let mut scram = ScramSha256::new(password, binding);
    wire.send(
        b'p',
        &[
            mechanism.as_bytes(),
            b"\0",
            &(scram.message().len() as i32).to_be_bytes(),
            scram.message(),
        ],
    )?;
    scram.update(&expect_request(wire, 11)?).map_err(failed)?;
    wire.send(b'p', &[scram.message()])?;
    scram.finish(&expect_request(wire, 12)?).map_err(failed)
}

fn expect_request(wire: &mut Wire, expected: i32) -> Result<Vec<u8>> {
    let (request, data) = next_request(wire)?;
    if request == expected {
        Ok(data)
    } else {
        Err(Error::failed("the server broke off authentication"))
    }
}

/// Sends what is buffered, and returns the code and the data of the next Authentication message.
fn next_request(wire: &mut Wire) -> Result<(i32, Vec<u8>)> {
    wire.flush()?;
    loop {
        match wire.header() {
            None => _ = wire.fill(None)?,
            Some((b'R' | b'E' | b'N' | b'v', ..=LONGEST_GREETING)) => {
                let frame = wire.next()?;
                let mut fields = Fields(wire.body(&frame));
                match frame.tag {
                    b'R' => return Ok((fields.i32()?, fields.0.to_vec())),
                    b'E' => return Err(message::server_error(fields.0)),
                    _ => {}
                }
            }
            Some(_) => return Err(not_postgres()),
        }
    }
}

pub(crate) fn not_postgres() -> Error {
    Error::failed("the server does not speak PostgreSQL's protocol")
        .with_help("check the host and the port")
}
