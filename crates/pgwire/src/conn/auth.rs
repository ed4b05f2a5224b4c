//! Answering the server's request for a password: in the clear, as MD5, or by SCRAM.

use std::time::Instant;

use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{SCRAM_SHA_256, SCRAM_SHA_256_PLUS};
use txferry_core::{Error, Result};

use super::scram::{Binding, Scram};
use crate::conninfo::{BindingMode, ConnInfo, Host};
use crate::error::not_postgres;
use crate::message::{self, Fields};
use crate::tag::{backend, frontend};
use crate::tls;
use crate::wire::Wire;

// The codes of the server's Authentication messages.
const OK: i32 = 0;
const CLEARTEXT_PASSWORD: i32 = 3;
const MD5_PASSWORD: i32 = 5;
const SASL: i32 = 10;
const SASL_CONTINUE: i32 = 11;
const SASL_FINAL: i32 = 12;

/// Until the server has shown that it is PostgreSQL, a longer message is taken for another
/// protocol's greeting.
const LONGEST_GREETING: usize = 30_000;

/// An Authentication message.
struct Request {
    code: i32,
    data: Vec<u8>,
}

impl Request {
    /// The name that `require_auth` has for the method that is asked for.
    fn method(&self) -> Result<&'static str> {
        match self.code {
            OK => Ok("none"),
            CLEARTEXT_PASSWORD => Ok("password"),
            MD5_PASSWORD => Ok("md5"),
            SASL => Ok("scram-sha-256"),
            _ => Err(Error::failed(
                "the server asks for GSSAPI or SSPI authentication, which txferry lacks",
            )
            .with_help("let this role in by scram-sha-256 or cert in pg_hba.conf")),
        }
    }

    fn offers(&self, mechanism: &str) -> bool {
        self.code == SASL && message::strings(&self.data).any(|offered| offered == mechanism)
    }
}

/// Sends what is buffered, which is the startup packet, and goes on until the server has let the
/// user in.
pub(super) fn authenticate(wire: &mut Wire, info: &ConnInfo, host: &Host) -> Result<()> {
    let request = next_request(wire)?;
    let method = request.method()?;
    if !info.allows_auth(method) {
        return Err(Error::failed(format!(
            "require_auth forbids the server's authentication method, {method}"
        )));
    }
    let certificate_hash = match info.channel_binding {
        BindingMode::Disable => None,
        BindingMode::Prefer | BindingMode::Require => tls::channel_binding(wire),
    };
    let can_bind = certificate_hash.is_some() && request.offers(SCRAM_SHA_256_PLUS);
    if info.channel_binding == BindingMode::Require && !can_bind {
        return Err(Error::failed(
            "channel_binding=require, but the server does not offer SCRAM over TLS",
        ));
    }
    if request.code == OK {
        return Ok(());
    }
    let password = info.password_for(host).ok_or_else(|| no_password(info))?;
    match request.code {
        CLEARTEXT_PASSWORD => wire.send(frontend::PASSWORD_MESSAGE, &[&password, b"\0"])?,
        MD5_PASSWORD => {
            let salt = Fields(&request.data).array()?;
            let hash = md5_hash(info.user.as_bytes(), &password, salt);
            wire.send(frontend::PASSWORD_MESSAGE, &[hash.as_bytes(), b"\0"])?;
        }
        _ => {
            let (mechanism, binding) = choose_mechanism(&request, certificate_hash)?;
            scram(wire, mechanism, &password, binding)
                .map_err(|error| mention_trailing_space(error, &password))?;
        }
    }
    expect_request(wire, OK).map_err(|error| mention_trailing_space(error, &password))?;
    Ok(())
}

fn no_password(info: &ConnInfo) -> Error {
    let user = &info.user;
    Error::failed(format!(
        "the server asks for the password of {user:?}, and none was given"
    ))
    .with_help("put it in the pgpass file, in PGPASSWORD or in the connection string")
}

/// If the server has refused a password that ends in a space, says so, because that is hard to see.
fn mention_trailing_space(error: Error, password: &[u8]) -> Error {
    if password.ends_with(b" ") && error.code().is_some() {
        error.with_note("the password ends in a space, which counts, in a pgpass file too")
    } else {
        error
    }
}

/// SCRAM is bound to the server's certificate whenever both ends can do that.
fn choose_mechanism(
    request: &Request,
    certificate_hash: Option<Vec<u8>>,
) -> Result<(&'static str, Binding)> {
    let binding = match certificate_hash {
        Some(hash) if request.offers(SCRAM_SHA_256_PLUS) => {
            return Ok((SCRAM_SHA_256_PLUS, Binding::Certificate(hash)));
        }
        Some(_) => Binding::Unoffered,
        None => Binding::Unsupported,
    };
    if !request.offers(SCRAM_SHA_256) {
        return Err(Error::failed(
            "the server offers no SASL mechanism of txferry's",
        ));
    }
    Ok((SCRAM_SHA_256, binding))
}

fn scram(wire: &mut Wire, mechanism: &str, password: &[u8], binding: Binding) -> Result<()> {
    let scram = Scram::new(binding)?;
    let greeting = scram.greeting();
    let length = (greeting.len() as i32).to_be_bytes();
    wire.send(
        frontend::PASSWORD_MESSAGE,
        &[mechanism.as_bytes(), b"\0", &length, greeting.as_bytes()],
    )?;
    let challenge = expect_request(wire, SASL_CONTINUE)?;
    let hashing_began = Instant::now();
    let proof = scram.prove(password, &challenge)?;
    // The time limit is for the server, so the hashing does not count against it.
    if let Some(deadline) = &mut wire.patience.deadline {
        *deadline += hashing_began.elapsed();
    }
    wire.send(frontend::PASSWORD_MESSAGE, &[proof.message.as_bytes()])?;
    proof.verify(&expect_request(wire, SASL_FINAL)?)
}

/// The data of the next Authentication message, which must have this code.
fn expect_request(wire: &mut Wire, code: i32) -> Result<Vec<u8>> {
    let request = next_request(wire)?;
    if request.code != code {
        return Err(Error::failed("the server broke off authentication"));
    }
    Ok(request.data)
}

/// Sends what is buffered, and waits for the next Authentication message.
fn next_request(wire: &mut Wire) -> Result<Request> {
    const POSSIBLE_TAGS: [u8; 4] = [
        backend::AUTHENTICATION,
        backend::ERROR_RESPONSE,
        backend::NOTICE_RESPONSE,
        backend::NEGOTIATE_PROTOCOL_VERSION,
    ];
    wire.flush()?;
    loop {
        let Some((tag, length)) = wire.header() else {
            wire.fill(None)?;
            continue;
        };
        if !POSSIBLE_TAGS.contains(&tag) || length > LONGEST_GREETING {
            return Err(not_postgres());
        }
        let message = wire.next()?;
        let body = wire.body(&message);
        match tag {
            backend::AUTHENTICATION => {
                let mut fields = Fields(body);
                let code = fields.i32()?;
                let data = fields.0.to_vec();
                return Ok(Request { code, data });
            }
            backend::ERROR_RESPONSE => return Err(message::server_error(body)),
            _ => {}
        }
    }
}
